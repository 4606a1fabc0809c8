//! A job's GPU, and the addresses at which that reaches device memory.

use std::sync::Arc;

use farput_core::{Element, Slice};
use farput_gpu::Platform;
#[cfg(feature = "cuda")]
use farput_gpu::cuda::Cuda;
#[cfg(feature = "hip")]
use farput_gpu::hip::Hip;

use super::gpu::Gpu;
use crate::{Job, Result};

impl Job {
    /// Once the program has the GPU or its memory, kernels may change variables at any time.
    pub(crate) fn gpu_for_program(&self) -> &Gpu {
        self.instance.liveness.expect_kernels();
        &self.instance.gpu
    }

    /// This PE's GPU, as [`Builder::gpu`](crate::Builder::gpu) selects it.
    pub fn gpu(&self) -> Result<Arc<dyn Platform>> {
        self.gpu_for_program().platform()
    }

    /// The same as an NVIDIA GPU, which can compile and launch kernels too.
    #[cfg(feature = "cuda")]
    pub fn cuda(&self) -> Result<Arc<Cuda>> {
        self.gpu_for_program().cuda()
    }

    /// Makes the NVIDIA GPU with this number this PE's, for a program that chooses one only after its
    /// job has started. It fails if the PE has used another already.
    #[cfg(feature = "cuda")]
    pub fn choose_cuda(&self, ordinal: usize) -> Result<Arc<Cuda>> {
        let cuda = self.gpu_for_program().choose_cuda(ordinal)?;
        let (one, other) = (cuda.ordinal() as u64, ordinal as u64);
        let what = "the GPU that a PE has opened and the one that it now chooses";
        (one == other).then_some(cuda).ok_or(crate::Error::Mismatch { what, one, other })
    }

    /// The same as an AMD GPU, which can load and run kernels too. Not run on hardware.
    #[cfg(feature = "hip")]
    pub fn hip(&self) -> Result<Arc<Hip>> {
        self.gpu_for_program().hip()
    }

    /// Where this PE's GPU reaches `pe`'s part of an array in device memory, or `None` if it has
    /// not mapped that PE. This PE's own part is always mapped.
    ///
    /// It is an ordinary device pointer in the GPU's primary context, which any CUDA or HIP library
    /// can use in place until the array is freed. For host memory, see
    /// [`Device::address`](crate::Device::address).
    pub fn device_address<'s, T: Element>(
        &self,
        array: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> Result<Option<u64>> {
        let (array, context) = (array.into(), self.context());
        context.address(array, pe)?;
        self.instance.kernel_memory.device_address(array.offset(), pe)
    }
}
