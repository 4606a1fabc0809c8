//! Ending a whole job from one PE, for bindings whose programs do not outlive a failure.

use std::sync::Arc;

use farput_core::{PeerState, Wait};

use crate::Job;
use crate::liveness::Liveness;

/// Why a job cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// A PE has asked all to exit with this status.
    Exit(i32),
    /// This PE has failed.
    Failure(usize),
}

/// A PE's part in ending its job. It may outlive the [`Job`].
#[derive(Clone, Debug)]
pub struct Ending(Arc<Liveness>);

impl Ending {
    /// That of `job`.
    pub fn of(job: &Job) -> Self {
        Self(job.instance.liveness.clone())
    }

    /// Leaves the job as failed, and asks every peer to exit with `status`.
    pub fn announce(&self, status: i32) {
        self.0.record_exit(status);
        self.0.leave(PeerState::Failed);
    }

    /// Why the job cannot go on, if that is known.
    pub fn news(&self) -> Option<End> {
        // Read first: a peer's request is recorded before its failure.
        let failure = self.0.first_failure().map(End::Failure);
        self.0.exit_status().map(End::Exit).or(failure)
    }

    /// Calls `listener` whenever a peer goes and there is [`news`](Self::news). It runs on a thread
    /// that [`announce`](Self::announce) waits for, so it must leave that call to another.
    pub fn watch(&self, listener: fn(End)) {
        // `Liveness::leave` drops the listener, and with it this copy.
        let ending = self.clone();
        self.0.on_change(Box::new(move || ending.news().into_iter().for_each(listener)));
    }
}
