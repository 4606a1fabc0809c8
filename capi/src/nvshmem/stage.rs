//! How far start-up has come. `lifecycle` changes it.

use std::sync::{Arc, PoisonError, RwLock};

use super::library::Library;
use crate::shared_job::SharedJob;
use crate::shmem::call::Call;

#[derive(Clone)]
pub(super) enum Stage {
    /// The PEs have met, and know their numbers.
    Met(SharedJob),
    Running(Arc<Library>),
}

static STAGE: RwLock<Option<Stage>> = RwLock::new(None);

impl Stage {
    pub fn get() -> Option<Self> {
        STAGE.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn replace(next: Option<Self>) -> Option<Self> {
        std::mem::replace(&mut STAGE.write().unwrap_or_else(PoisonError::into_inner), next)
    }

    pub fn require(call: Call) -> Self {
        Self::get()
            .unwrap_or_else(|| call.fail("the library is not initialised: call nvshmem_init first"))
    }

    pub fn job(&self) -> &SharedJob {
        match self {
            Self::Met(job) => job,
            Self::Running(library) => &library.job,
        }
    }
}
