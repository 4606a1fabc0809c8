//! The kernels of `kernels.cuh`, and how each is launched.

use std::ffi::{CStr, c_void};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::{io, thread};

use farput_core::{Error, Loss, NumberKind, Result, Scalar};
use farput_os::error::could_not;

use crate::layout::stream::ElementType;
use crate::layout::stream::{STREAM_BYTES_PER_BLOCK, STREAM_MOST_BLOCKS, STREAM_THREADS};
use crate::{CompileError, Grid, Handle, Kernels, Platform};

/// A kernel for one thread.
pub(super) const ONE_THREAD: Grid = Grid::new(1, 1);

/// As many whole blocks as suit `bytes`, and at least one.
pub(super) fn grid_for(bytes: u64) -> Grid {
    Grid::new(
        bytes.div_ceil(STREAM_BYTES_PER_BLOCK).clamp(1, STREAM_MOST_BLOCKS) as u32,
        STREAM_THREADS as u32,
    )
}

/// How many parts the source has.
const PARTS: usize = 4;

/// A kernel's name, and the part that has it.
#[derive(Clone, Copy)]
pub(super) struct Kernel(&'static CStr, usize);

macro_rules! kernels {
    ($($constant:ident = $name:literal in $part:literal,)*) => {
        impl Kernel {
            $(pub const $constant: Self = Self($name, $part);)*
            const ALL: &[Self] = &[$(Self::$constant),*];
        }
    };
}

kernels! {
    PUT = c"farput_put" in 0,
    GET = c"farput_get" in 0,
    SIGNAL = c"farput_signal" in 0,
    PUT_STRIDED = c"farput_put_strided" in 1,
    GET_STRIDED = c"farput_get_strided" in 1,
    ATOMIC = c"farput_atomic" in 1,
    WAIT = c"farput_wait" in 2,
    QUIET = c"farput_quiet" in 2,
    MEETING = c"farput_meeting" in 2,
    TEAM = c"farput_team" in 3,
}

/// The type argument for a kernel that moves bytes or handles only one type.
pub(super) const BYTES: ElementType = ElementType::U8;

/// The unsigned integer of `T`'s size.
pub(super) fn bits_of<T: Scalar>() -> ElementType {
    ElementType::with(NumberKind::Unsigned, size_of::<T>())
}

/// The kernels behind [`OnStream`](super::OnStream), loaded on one GPU for one ring format. PEs that
/// share both may share these, and a clone is another handle to them.
#[derive(Clone, Debug)]
pub struct StreamKernels(Arc<[Box<dyn Kernels>]>);

impl StreamKernels {
    /// Compiles them for `gpu` with these options, and loads them.
    pub fn compile(gpu: &Arc<dyn Platform>, options: &[&str]) -> Result<Self> {
        Self::from_parts(Self::compile_parts(|source, part| {
            gpu.clone().kernels(source, &[options, &[part]].concat())
        })?)
    }

    /// For another compiler than the GPU's own. The kernels come in a few parts, and this calls
    /// `compile` for all of them in parallel, with the source and the option that selects a part.
    pub fn compile_parts<T: Send>(
        compile: impl Fn(&str, &str) -> Result<T, CompileError> + Sync,
    ) -> Result<Vec<T>> {
        let one = |part: usize| compile(include_str!("kernels.cuh"), &format!("-DPART={part}"));
        thread::scope(|scope| {
            // A compiler's recursion needs as much stack as a main thread has.
            let start = |part| {
                let builder = thread::Builder::new().stack_size(8 << 20);
                farput_os::thread::with_signals_blocked(|| {
                    builder.spawn_scoped(scope, move || one(part))
                })
            };
            let threads: io::Result<Vec<_>> = (0..PARTS).map(start).collect();
            let threads = threads.map_err(could_not("start a compiler's thread", Loss::Call))?;
            let parts = threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
            parts.collect::<Result<_, _>>().map_err(Error::from)
        })
    }

    /// Loads what [`compile_parts`](Self::compile_parts) made.
    pub fn from_parts(parts: Vec<Box<dyn Kernels>>) -> Result<Self> {
        farput_core::checks::require(parts.len() == PARTS, "stream kernels need all their parts")?;
        Kernel::ALL.iter().try_for_each(|&Kernel(name, part)| parts[part].load_now(name))?;
        Ok(Self(parts.into()))
    }

    /// # Safety
    ///
    /// The stream is this GPU's, `call` has the fields of the kernel's call, and all that they and
    /// the handle name outlives the kernel.
    pub(super) unsafe fn enqueue(
        &self,
        (stream, handle): (*mut c_void, Handle),
        (Kernel(name, part), element): (Kernel, ElementType),
        grid: Grid,
        call: &[u64],
    ) -> Result<()> {
        let arguments = [&handle.to_words()[..], &[element as u64], call].concat();
        // SAFETY: these are the fields of `Arguments`, and the caller vouches for the rest.
        unsafe { self.0[part].enqueue(stream, name, grid, &arguments) }
    }
}
