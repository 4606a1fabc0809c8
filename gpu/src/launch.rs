//! The vendor-independent types for compiling and launching kernels.

use std::ffi::{CStr, c_void};

use farput_core::{Error, Result};

/// The shape of a launch.
///
/// ```
/// use farput_gpu::Grid;
///
/// let tiles = Grid::in_3d([8, 4, 1], [16, 16, 1]).shared_memory(64 << 10);
/// assert_eq!((tiles.block_count(), Grid::new(132, 256).block_count()), (32, 132));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grid {
    /// The blocks along x, y and z.
    pub blocks: [u32; 3],
    /// The threads of a block along x, y and z.
    pub threads: [u32; 3],
    /// The bytes of dynamic shared memory that each block has.
    pub shared_bytes: u32,
    /// Whether it may start before the kernel ahead of it on its stream has ended.
    pub overlaps: bool,
}

fn product(extent: [u32; 3]) -> u64 {
    extent.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

impl Grid {
    /// `blocks` blocks of `threads` threads, with no dynamic shared memory.
    pub const fn new(blocks: u32, threads: u32) -> Self {
        Self::in_3d([blocks, 1, 1], [threads, 1, 1])
    }

    /// Like `new`, with counts along x, y and z.
    pub const fn in_3d(blocks: [u32; 3], threads: [u32; 3]) -> Self {
        Self { blocks, threads, shared_bytes: 0, overlaps: false }
    }

    /// Gives each block this many bytes of dynamic shared memory.
    #[must_use]
    pub const fn shared_memory(self, bytes: u32) -> Self {
        Self { shared_bytes: bytes, ..self }
    }

    /// Makes this a programmatic dependent launch, on NVIDIA's GPUs from compute capability 9.0.
    /// The kernel must run `griddepcontrol.wait` before it touches what earlier kernels use.
    #[must_use]
    pub const fn overlapping(self) -> Self {
        Self { overlaps: true, ..self }
    }

    /// How many blocks it has in all.
    pub fn block_count(&self) -> u64 {
        product(self.blocks)
    }
}

#[cfg(any(feature = "cuda", feature = "hip", test))]
impl Grid {
    /// How many blocks of this shape each of `pes` PEs can keep resident. `occupancy` gives the
    /// blocks that fit on one multiprocessor, from the threads of each.
    pub(crate) fn resident_blocks(
        &self,
        pes: usize,
        multiprocessors: u32,
        occupancy: impl FnOnce(i32) -> Result<i32>,
    ) -> Result<u64> {
        let threads = i32::try_from(product(self.threads)).unwrap_or(i32::MAX);
        if pes == 0 || threads == 0 {
            return Err(Error::Invalid { rule: "a launch needs at least one PE and one thread" });
        }
        Ok(u64::from(occupancy(threads)?.unsigned_abs()) * u64::from(multiprocessors) / pes as u64)
    }

    /// Refuses a grid of more than `limit` blocks.
    pub(crate) fn check_resident(&self, limit: u64) -> Result<()> {
        let remedy = "blocks that wait for each other would deadlock; launch at most that many, \
                      or give each fewer threads, registers or bytes of shared memory";
        let (what, need) = ("blocks resident at once", self.block_count());
        if need <= limit { Ok(()) } else { Err(Error::Limit { what, need, limit, remedy }) }
    }
}

/// Why source text did not become kernels.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CompileError {
    /// NVRTC is not installed.
    #[error("NVRTC was not found: install the CUDA toolkit, or add its folder to LD_LIBRARY_PATH")]
    NoCompiler,
    /// The compiler refused the source, with this log.
    #[error("the kernel does not compile:\n{0}")]
    Rejected(String),
    /// The driver refused.
    #[error(transparent)]
    Driver(#[from] Error),
}

impl From<CompileError> for Error {
    fn from(error: CompileError) -> Self {
        match error {
            CompileError::Driver(error) => error,
            other => Self::Compile(farput_os::details(other, farput_core::Loss::Call)),
        }
    }
}

#[test]
fn a_failed_compilation_loses_only_the_call() {
    for failure in [CompileError::NoCompiler, CompileError::Rejected(String::new())] {
        assert_eq!(Error::from(failure).loss(), farput_core::Loss::Call);
    }
}

/// Loaded kernels.
pub trait Kernels: Send + Sync + std::fmt::Debug {
    /// Loads a kernel's code now, so that its first launch waits for no other kernel.
    fn load_now(&self, name: &CStr) -> Result<()>;

    /// Queues a kernel on a stream of the vendor's.
    ///
    /// # Safety
    ///
    /// The stream is one of this GPU's. `arguments` are the kernel's, laid out as the fields of a C
    /// structure, and it is sound with them until it ends.
    unsafe fn enqueue(
        &self,
        stream: *mut c_void,
        name: &CStr,
        grid: Grid,
        arguments: &[u64],
    ) -> Result<()>;

    /// Runs a kernel to its end, on a stream that waits for no other.
    ///
    /// # Safety
    ///
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn complete(&self, name: &CStr, grid: Grid, arguments: &[u64]) -> Result<()>;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grid_is_refused_past_its_share_of_the_gpu() {
        let limit = |grid: Grid, pes| grid.resident_blocks(pes, 132, |threads| Ok(2048 / threads));
        let grid = Grid::in_3d([11, 8, 1], [32, 16, 2]);
        assert_eq!([1, 3, 4].map(|pes| limit(grid, pes)), [Ok(264), Ok(88), Ok(66)]);
        assert_eq!(grid.check_resident(88), Ok(()));
        assert!(matches!(grid.check_resident(87), Err(Error::Limit { need: 88, limit: 87, .. })));
        assert!(limit(grid, 0).is_err() && limit(Grid::new(1, 0), 1).is_err());
        let huge = Grid::in_3d([u32::MAX; 3], [u32::MAX; 3]);
        assert_eq!((huge.block_count(), limit(huge, 1)), (u64::MAX, Ok(0)));
    }
}
