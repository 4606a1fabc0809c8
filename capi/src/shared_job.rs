//! A job that `shmem.h` and `farput.h` may both have open.

use std::ops::Deref;
use std::sync::Arc;

use farput::{Borrower, Job, Owned, OwnedTeam, Result, Team};

/// One interface's share of a job. The outer `Arc` counts the interfaces. The inner one is also held
/// by every owned handle, so the PE leaves only after the last of those has closed.
#[derive(Clone)]
#[expect(clippy::redundant_allocation, reason = "the two count different things")]
pub struct SharedJob(Arc<Arc<Job>>);

impl SharedJob {
    pub fn new(job: Job) -> Self {
        Self(Arc::new(Arc::new(job)))
    }

    /// What an owned handle keeps.
    pub fn owner(&self) -> Arc<Job> {
        Arc::clone(&self.0)
    }

    pub fn own<H: Borrower>(
        &self,
        make: impl for<'j> FnOnce(&'j Job) -> Result<H::At<'j>>,
    ) -> Result<Owned<H, Job>> {
        Owned::new(self.owner(), make)
    }

    pub fn own_team(&self, team: Team<'_>) -> Result<OwnedTeam> {
        self.own::<Team>(|job| team.rebind(job.context().world()))
    }

    /// Finishes the job. If the other interface still has it open, this is only a barrier.
    pub fn finish(&self) -> Result<()> {
        match Arc::strong_count(&self.0) {
            1 => self.finish_shared(),
            _ => self.context().barrier_all(),
        }
    }
}

impl Deref for SharedJob {
    type Target = Job;

    #[inline]
    fn deref(&self) -> &Job {
        &self.0
    }
}
