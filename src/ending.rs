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

/// Lets a PE end its whole job, and hear when another PE does. It may outlive the [`Job`].
#[derive(Clone, Debug)]
pub struct Ending(Arc<Liveness>);

impl Ending {
    /// The ending of `job`.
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
        // A peer's request to exit is recorded before its failure. Reading the failure first means
        // that such a peer is never mistaken for one that has only failed.
        let failure = self.0.first_failure().map(End::Failure);
        self.0.exit_status().map(End::Exit).or(failure)
    }

    /// Calls `listener` whenever a peer goes or says farewell, and at once if one already has.
    pub fn on_departure(&self, listener: fn()) {
        self.0.on_change(Box::new(listener));
    }

    /// Calls `listener` whenever a peer goes and there is [`news`](Self::news). [`announce`](Self::announce)
    /// waits for the listener's thread, so the listener must not call it.
    pub fn watch(&self, listener: fn(End)) {
        // `Liveness::leave` drops the listener, and with it this copy.
        let ending = self.clone();
        self.0.on_change(Box::new(move || ending.news().into_iter().for_each(listener)));
    }
}
