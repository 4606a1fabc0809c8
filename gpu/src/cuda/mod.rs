//! NVIDIA GPUs, through the driver API. Nothing is loaded before it is asked for.

mod driver;
mod link;
mod module;
mod nvrtc;
mod rdma;
mod sys;
mod turn;
mod virtual_memory;
mod wheels;

use driver::CudaDriver;
pub(crate) use driver::is_device_memory;
use farput_core::Result;
pub use wheels::search_python_packages;

pub use crate::CompileError;
use crate::Grid;
use crate::driver::c_string;

/// One NVIDIA GPU, through its primary context.
pub type Cuda = crate::Gpu<CudaDriver>;
/// Kernels that are loaded on an NVIDIA GPU.
pub type Program = crate::Program<CudaDriver>;
/// A queue of kernels on an NVIDIA GPU.
pub type Stream = crate::Stream<CudaDriver>;

impl Program {
    /// The most blocks of the kernel `name`, with `grid`'s threads and shared memory, that can be
    /// resident at once, if `pes` PEs each launch as many on this GPU and nothing else runs on it.
    pub fn resident_blocks(&self, name: &str, grid: Grid, pes: usize) -> Result<u64> {
        self.most_resident(&c_string(name)?, grid, pes)
    }
}

impl Cuda {
    /// Whether NVRTC is installed, so that [`compile`](Self::compile) can work.
    pub fn has_compiler() -> bool {
        nvrtc::is_installed()
    }

    /// Compiles C++17 source, which may include `farput/device.hpp`, for GPUs of a compute
    /// capability such as 90: to machine code, or to PTX if they are newer than NVRTC. It needs no GPU.
    pub fn compile_for(
        capability: u32,
        source: &str,
        options: &[&str],
    ) -> Result<Vec<u8>, CompileError> {
        nvrtc::compile(capability, i32::MAX, source, options)
    }
}
