//! The host's large reductions, as a kernel that reads and writes the members' arrays.

use std::ffi::CStr;
use std::sync::Arc;

use bytemuck::Zeroable;
use farput_core::{Result, UnmappedReduction};

use crate::layout::collective::{COLLECTIVE_THREADS, Fold, MOST_MEMBERS};
use crate::layout::stream::ElementType;
use crate::{Grid, Kernels, Platform};

const NAME: &CStr = c"farput_reduce";
/// A block takes at least this much of the slice.
const BYTES_PER_BLOCK: usize = 8 << 10;

/// The source of the kernel behind the host's large reductions. [`Platform::kernels`] is asked to
/// compile it.
pub const REDUCE_SOURCE: &str = include_str!("reduce.cuh");

/// The kernel, loaded.
#[derive(Debug)]
pub(super) struct Reducing {
    kernel: Box<dyn Kernels>,
    most_blocks: u32,
}

impl Reducing {
    /// Loads the kernel, or returns `None` if there is no run-time compiler, in which case the CPU
    /// reduces. This is done at start-up, since loading may wait for running kernels.
    pub fn load(platform: &Arc<dyn Platform>) -> Option<Arc<Self>> {
        let kernel = platform.clone().kernels(REDUCE_SOURCE, &[]).ok()?;
        kernel.load_now(NAME).ok()?;
        let reducing = Self { kernel, most_blocks: platform.multiprocessors().ok()? };
        // The first run makes a stream, and that too may wait for running kernels.
        // SAFETY: it touches no array.
        unsafe { reducing.run(&Fold::zeroed(), 0) }.ok()?;
        Some(Arc::new(reducing))
    }

    /// The kernel's table of arrays, unless the members are too many or `address` fails for one.
    pub fn arrays(
        request: &UnmappedReduction<'_>,
        address: impl Fn(usize, u64) -> Option<u64>,
    ) -> Option<Fold> {
        let (team, element) = (request.team, ElementType::with(request.kind, request.unit));
        let mut fold = Fold {
            element: element as u64,
            reduction: element.operator(request.reduction).ok()?,
            source_count: Some(team.size() as u64).filter(|&size| size <= MOST_MEMBERS)?,
            ..Zeroable::zeroed()
        };
        for (rank, pe) in team.pes().enumerate() {
            fold.sources[rank] = address(pe, request.from)?;
            if request.is_for_everyone || rank == team.rank() {
                fold.targets[fold.target_count as usize] = address(pe, request.to)?;
                fold.target_count += 1;
            }
        }
        Some(fold)
    }

    /// # Safety
    ///
    /// Each of the arrays has `bytes`, and stays mapped until this returns.
    pub unsafe fn run(&self, fold: &Fold, bytes: usize) -> Result<()> {
        let blocks = bytes.div_ceil(BYTES_PER_BLOCK).clamp(1, self.most_blocks as usize);
        let arguments =
            [bytemuck::cast_slice(std::slice::from_ref(fold)), &[bytes as u64][..]].concat();
        // SAFETY: these are the kernel's arguments, and the caller vouches for the arrays.
        unsafe {
            self.kernel.complete(
                NAME,
                Grid::new(blocks as u32, COLLECTIVE_THREADS as u32),
                &arguments,
            )
        }
    }
}
