//! Where a communicator's kernels and the host tell each other of failures.

use std::sync::Arc;

use farput_core::Result;

use crate::allocators::Owned;
use crate::layout::collective::CommunicatorReport;
use crate::{Pinned, Platform};

/// A [`CommunicatorReport`] in pinned memory.
#[derive(Debug)]
pub struct PinnedReport(Owned<Pinned>);

impl PinnedReport {
    pub fn new(platform: &Arc<dyn Platform>) -> Result<Self> {
        Owned::array::<CommunicatorReport>(Pinned(platform.clone()), 1).map(Self)
    }

    pub fn address(&self) -> u64 {
        self.0.address()
    }

    pub fn get(&self) -> &CommunicatorReport {
        // SAFETY: the region holds a zeroed report, all of whose fields are atomics.
        unsafe { self.0.region.host.expect("it is pinned").cast().as_ref() }
    }
}
