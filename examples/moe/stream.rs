//! What the example needs of whatever runs its kernels: a GPU, or CPU threads.

use std::sync::Arc;

use anyhow::Result;
use farput::gpu::Platform;

/// The files of the kernels. Each includes the one after it.
pub const SOURCES: [(&str, &str); 4] = [
    ("cpu.cpp", include_str!("cpu.cpp")),
    ("example.cu", include_str!("example.cu")),
    ("moe.cu", include_str!("moe.cu")),
    ("layer.hpp", include_str!("layer.hpp")),
];

/// A kernel's parameters: `Context`, `Layer` and `Staging`. Some kernels lack the last.
#[derive(Clone, Copy)]
pub struct Arguments(pub [u64; 32], pub [u64; 9], pub [u64; 2]);

/// Queues some work.
pub type Work<'a> = Box<dyn Fn() -> Result<()> + 'a>;

pub trait Machine: Sync {
    fn name(&self) -> String;

    fn platform(&self) -> Arc<dyn Platform>;

    /// How many blocks of `dispatch` or `combine` can wait at once, and leave room for others.
    fn resident_blocks(&self) -> u32;

    /// A stream for one of `pes` PEs.
    fn stream(&self, pe: usize, pes: usize) -> Result<Box<dyn Stream + '_>>;
}

pub trait Stream {
    /// # Safety
    ///
    /// The arguments are as layer.hpp describes them, and what they name outlives the kernel.
    unsafe fn launch(&self, kernel: &str, grid: (u32, u32), arguments: Arguments) -> Result<()>;

    /// `cudaMemcpyAsync`.
    ///
    /// # Safety
    ///
    /// Both ranges stay valid until the copy has ended.
    unsafe fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()>;

    /// Records this PE's event number 0 or 1.
    fn record(&self, event: usize) -> Result<()>;

    /// Holds the stream until every PE's event of that number has happened.
    fn follow(&self, event: usize) -> Result<()>;

    /// Captures `work` as a graph, and returns what replays it.
    fn capture<'a>(&'a self, work: Work<'a>) -> Result<Work<'a>>;

    /// Waits for all that is queued. Unless it `spins`, it leaves its core to the proxies.
    fn synchronize(&self, spins: bool) -> Result<()>;
}
