//! A device's operations in the order of a CUDA or HIP stream. `farput-gpu` implements them.

use std::ffi::c_void;

use farput_core::{Slice, Team, World};
use farput_gpu::{Handle, OnStream, StreamDevice, StreamKernels, TeamId};

use super::Device;
use crate::Result;

impl Device<'_> {
    /// Compiles the kernels that [`on_stream`](Self::on_stream) needs, with NVRTC or hipRTC, and
    /// loads them all. That takes seconds, and may wait for running kernels: do it once, before any
    /// PE on this GPU launches a kernel that waits.
    pub fn stream_kernels(&self) -> Result<StreamKernels> {
        StreamKernels::compile(&self.platform, self.compiler_options())
    }

    /// Operations on `stream`: a `CUstream`, `cudaStream_t` or `hipStream_t`, or null for the default.
    ///
    /// # Safety
    ///
    /// The stream, `kernels` and each [`Buffer`](farput_gpu::Buffer) that an operation names are on
    /// this device's GPU, and the stream outlives the result. The device, the kernels, and each
    /// array and team that an operation names stay alive until that operation has run for the last
    /// time, in a graph too.
    pub unsafe fn on_stream<'a>(
        &'a self,
        kernels: &'a StreamKernels,
        stream: *mut c_void,
    ) -> OnStream<'a> {
        // SAFETY: the caller's promise is passed on.
        unsafe { OnStream::new(self, kernels, stream) }
    }
}

// SAFETY: each method asks the device's own context, which it keeps until it is dropped.
unsafe impl StreamDevice for Device<'_> {
    fn world(&self) -> &World<'_> {
        self.instance.world()
    }

    fn handle(&self) -> Handle {
        Device::handle(self)
    }

    fn address(&self, array: Slice<'_, u8>) -> Result<u64> {
        Device::address(self, array)
    }

    fn team(&self, team: &Team<'_>) -> Result<TeamId> {
        Device::team(self, team)
    }

    fn check_running(&self) -> Result<()> {
        Device::check_running(self)
    }
}
