//! AMD GPUs, through the HIP runtime. Not run on hardware.

mod compile;
mod driver;

use std::ffi::CStr;

use driver::HipDriver;
pub(crate) use driver::is_device_memory;
use farput_core::Result;

use crate::{CompileError, Grid};

/// One AMD GPU. All the memory that it allocates is fine-grained, so the CPU and other GPUs see a
/// running kernel's writes, and it theirs.
pub type Hip = crate::Gpu<HipDriver>;
/// The kernels of one code object.
pub type Module = crate::Program<HipDriver>;
/// A queue of kernels on an AMD GPU.
pub type Stream = crate::Stream<HipDriver>;

impl Module {
    /// The most blocks of `kernel`, with `grid`'s threads and shared memory, that can be resident
    /// at once, if `pes` PEs each launch as many on this GPU and nothing else runs on it.
    pub fn resident_blocks(&self, kernel: &CStr, grid: Grid, pes: usize) -> Result<u64> {
        self.most_resident(kernel, grid, pes)
    }
}

impl Hip {
    /// Compiles C++17 source, which may include `farput/device.hpp`, to a code object for an
    /// architecture such as "gfx90a". It needs hipRTC, but no GPU.
    pub fn compile_for(
        architecture: &str,
        source: &str,
        options: &[&str],
    ) -> Result<Vec<u8>, CompileError> {
        let target = format!("--gpu-architecture={architecture}");
        compile::compile("", source, &[&[target.as_str()], options].concat())
    }
}

#[test]
#[ignore = "it needs ROCm's device libraries: scripts/checks/55-amd runs it"]
fn the_librarys_kernels_compile() {
    let streams = include_str!("../stream/kernels.cuh");
    for (architecture, source) in [("gfx90a", include_str!("atomic.hip")), ("gfx1030", streams)] {
        let image =
            Hip::compile_for(architecture, source, &["-O1"]).unwrap_or_else(|e| panic!("{e}"));
        assert!(image.windows(7).any(|name| name == b"farput_"));
    }
    let refusal = Hip::compile_for("gfx90a", "nonsense", &[]).unwrap_err();
    assert!(refusal.to_string().contains("nonsense"), "{refusal}");
}
