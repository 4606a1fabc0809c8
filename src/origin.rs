//! What a job remembers of its start, so that it can be shrunk.

use std::fmt;
use std::sync::{Arc, Mutex};

use farput_gpu::Platform;
use farput_rendezvous::Network;

use crate::backend::Factory;
use crate::mlx5::Connect;
use crate::shrink::agreement::Note;

/// What a job starts with beside its settings. A shrunk job inherits all of it.
#[derive(Clone, Default)]
pub(crate) struct Equipment {
    pub transport: Option<Factory>,
    pub platform: Option<Arc<dyn Platform>>,
    pub mlx5_model: Option<Connect>,
    /// What [`Builder::growing_heap`](crate::Builder::growing_heap) was given.
    pub fixed_heap_size: Option<usize>,
    /// The local rank that this PE had before any shrinking. It chooses the default GPU.
    pub first_local_rank: Option<usize>,
}

pub(crate) struct Origin {
    pub equipment: Equipment,
    pub network: Network,
    /// What this PE last published in a call of `shrink`. It is locked during that call.
    pub note: Mutex<Note>,
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Origin").field("network", &self.network).finish_non_exhaustive()
    }
}
