//! Which GPU a PE uses.

use std::sync::{Arc, OnceLock};

use farput_gpu::Platform;
#[cfg(feature = "cuda")]
use farput_gpu::cuda::Cuda;
#[cfg(feature = "hip")]
use farput_gpu::hip::Hip;

use crate::settings::Settings;

/// The GPU that a PE's settings select. It is opened when it is first needed.
#[derive(Debug)]
pub(crate) struct Gpu {
    ordinal: Option<usize>,
    local_rank: usize,
    #[cfg(feature = "cuda")]
    cuda: OnceLock<farput_core::Result<Arc<Cuda>>>,
    #[cfg(feature = "hip")]
    hip: OnceLock<farput_core::Result<Arc<Hip>>>,
    platform: OnceLock<farput_core::Result<Arc<dyn Platform>>>,
}

impl Gpu {
    /// `named` is the builder's platform, if it has one. That is then used instead of a GPU.
    pub fn new(settings: &Settings, local_rank: usize, named: Option<Arc<dyn Platform>>) -> Self {
        Self {
            ordinal: settings.gpu,
            local_rank,
            #[cfg(feature = "cuda")]
            cuda: OnceLock::new(),
            #[cfg(feature = "hip")]
            hip: OnceLock::new(),
            platform: named.map(Ok).map(OnceLock::from).unwrap_or_default(),
        }
    }

    /// The GPU that the settings name. By default the machine's PEs take its `count` GPUs in turn.
    #[cfg_attr(
        not(any(feature = "cuda", feature = "hip")),
        expect(dead_code, reason = "no vendor is compiled in")
    )]
    fn ordinal(&self, count: usize) -> usize {
        self.ordinal.unwrap_or(self.local_rank % count.max(1))
    }

    #[cfg(feature = "cuda")]
    pub fn cuda(&self) -> farput_core::Result<Arc<Cuda>> {
        self.cuda.get_or_init(|| Cuda::new(self.ordinal(Cuda::count()?))).clone()
    }

    /// Opens the NVIDIA GPU with this number, unless one is open already, and returns the open one.
    #[cfg(feature = "cuda")]
    pub fn choose_cuda(&self, ordinal: usize) -> farput_core::Result<Arc<Cuda>> {
        self.cuda.get_or_init(|| Cuda::new(ordinal)).clone()
    }

    #[cfg(feature = "hip")]
    pub fn hip(&self) -> farput_core::Result<Arc<Hip>> {
        self.hip.get_or_init(|| Hip::new(self.ordinal(Hip::count()?))).clone()
    }

    pub fn platform(&self) -> farput_core::Result<Arc<dyn Platform>> {
        let open = || {
            // Whoever has built with HIP asked for it. So if there is no NVIDIA GPU, report HIP's error.
            #[cfg(feature = "cuda")]
            if !cfg!(feature = "hip") || Cuda::count().is_ok_and(|count| count > 0) {
                return Ok(self.cuda()? as Arc<dyn Platform>);
            }
            #[cfg(feature = "hip")]
            return Ok(self.hip()? as Arc<dyn Platform>);
            #[cfg(not(feature = "hip"))]
            Err(farput_core::Error::Unsupported {
                what: "a GPU in this build",
                remedy: "build with the feature \"cuda\" or \"hip\"",
            })
        };
        self.platform.get_or_init(open).clone()
    }
}
