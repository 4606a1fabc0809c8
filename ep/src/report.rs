//! What kernels and the host tell each other: failures, bad input and counts.

use std::alloc::Layout;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use farput::farput_core::{Allocator, Farewell, Region};
use farput::gpu::{CommunicatorJob, Pinned, Platform, awaited_rank};
use farput::{Awaited, Error, Job, PeerState, Result};

use crate::Counts;
use crate::abi::{BAD_ROUTE, DROPPED, FAILED, FINISHED, MISMATCH, NO_FAILURE, Report, TIMEOUT};

/// A [`Report`] in pinned memory.
#[derive(Debug)]
pub struct PinnedReport {
    allocator: Pinned,
    region: Region,
    /// Each rank's PE.
    pes: Vec<usize>,
}

impl PinnedReport {
    /// For as long as it exists, it tells kernels when one of `pes` fails, leaves or starts to finish.
    pub fn new(job: &Job, pes: &[usize], gpu: &Arc<dyn Platform>) -> Result<Arc<Self>> {
        let allocator = Pinned(gpu.clone());
        let region = allocator.allocate(Layout::new::<Report>())?;
        let report = Arc::new(Self { allocator, region, pes: pes.into() });
        let watched = Arc::downgrade(&report);
        job.on_departure(Box::new(move |liveness| {
            let Some(report) = watched.upgrade() else { return };
            for (rank, &pe) in report.pes.iter().enumerate() {
                match (liveness.peer(pe), liveness.farewell(pe)) {
                    (PeerState::Running, None) => {}
                    (PeerState::Failed, _) | (_, Some(Farewell::TimedOut)) => {
                        report.tell_gone(rank, FAILED)
                    }
                    _ => report.tell_gone(rank, FINISHED),
                }
            }
        }));
        Ok(report)
    }

    pub fn address(&self) -> u64 {
        self.region.device.expect("the GPU reaches pinned memory")
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < size_of::<Report>());
        // SAFETY: the word is within the region, and the host only uses that through atomics.
        unsafe { self.region.host.expect("it is pinned").add(offset).cast().as_ref() }
    }

    fn tell_gone(&self, rank: usize, cause: usize) {
        self.word(offset_of!(Report, gone) + 8 * rank).store(cause as u64, Release);
    }

    /// The PE that a kernel has long been waiting for, and for how long.
    pub fn awaited(&self) -> Option<(usize, Duration)> {
        let (rank, time) = awaited_rank(self.word(offset_of!(Report, waiting)))?;
        Some((*self.pes.get(rank)?, time))
    }

    /// Ends every wait of this rank's kernels.
    pub fn end_waits(&self) {
        (0..self.pes.len()).for_each(|rank| self.tell_gone(rank, FINISHED));
    }

    /// The failure that has ended the buffer's use, if there is one.
    pub fn check_failure(&self, timeout: Duration) -> Result<()> {
        let word = self.word(offset_of!(Report, failure)).load(Acquire);
        let pe = self.pes[word as u32 as usize];
        Err(match (word >> 32) as usize {
            NO_FAILURE => return Ok(()),
            FAILED => Error::PeerFailed { pe },
            FINISHED => Error::PeerFinished { pe },
            TIMEOUT => Error::Timeout { awaited: Awaited::Collective { pe }, after: timeout },
            DROPPED => Error::FailedElsewhere { pe },
            MISMATCH => Error::CallMismatch { pe },
            BAD_ROUTE => Error::Invalid {
                rule: "a route's rows must fit the capacity, and every rank's tokens for each rank \
                       must agree with its token_in_rank, which cannot change after the plan",
            },
            cause => unreachable!("kernels report no cause {cause}"),
        })
    }

    /// A choice that kernels have had to drop since the last call of this.
    pub fn check_choices(&self) -> Result<()> {
        let take = |offset| match self.word(offset).load(Relaxed) {
            0 => 0,
            _ => self.word(offset).swap(0, Acquire),
        };
        match (take(offset_of!(Report, bad_expert)), take(offset_of!(Report, changed_choice))) {
            (0, 0) => Ok(()),
            (0, _) => Err(Error::Invalid {
                rule: "each choice in a combine must be the one in its dispatch, or -1",
            }),
            (expert, _) if (expert as i64) < 0 => Err(Error::Invalid {
                rule: "a token chose a negative expert: the only such number allowed is -1, for none",
            }),
            (expert, _) => Err(Error::Limit {
                what: "experts",
                need: expert + 1,
                limit: self.word(offset_of!(Report, experts)).load(Relaxed),
                remedy: "a token chose an expert that is out of range; use -1 to choose none",
            }),
        }
    }

    /// The counts of the plan with this number, once that has ended.
    pub fn counts(&self, plan: u64, local_experts: usize) -> Option<Counts> {
        let count = |expert: usize| {
            let pair = self.word(offset_of!(Report, per_expert) + expert / 2 * 8).load(Relaxed);
            bytemuck::cast::<u64, [u32; 2]>(pair)[expert % 2] as usize
        };
        (self.word(offset_of!(Report, plan)).load(Acquire) == plan).then(|| Counts {
            rows: self.word(offset_of!(Report, rows)).load(Relaxed) as usize,
            per_expert: (0..local_experts).map(count).collect(),
        })
    }
}

impl Drop for PinnedReport {
    fn drop(&mut self) {
        // SAFETY: the region is this allocator's, and freeing it waits for kernels.
        unsafe { self.allocator.release(self.region) }
    }
}
