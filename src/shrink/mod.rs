//! Making a new job out of the PEs that survive in an old one.
//!
//! The survivors [agree](agreement) through the old job's liveness links, which work whoever has
//! died. The first of them makes a unique id, with which they start the new job as any other.

pub(crate) mod agreement;
mod notes;

use std::cell::RefCell;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use agreement::{Attempt, Board, Reason};
use farput_core::checks::require;
use farput_rendezvous::overseer::Reprieve;
use farput_rendezvous::{UniqueId, lock};
use notes::Notes;

use crate::bootstrap::{self, Rendezvous};
use crate::error::failed_peer;
use crate::origin::Origin;
use crate::{Awaited, Backend, Error, Job, Loss, PeerState, Result};

/// How long a PE whose start has failed waits to hear the cause from the member that it names.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(2);

/// What [`Job::shrink`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// The survivors' job. It has a heap of its own, which starts empty.
    pub job: Job,
    /// For each PE of the old job, its number in the new one, or `None` if it was left out. The
    /// survivors keep their order.
    pub new_ranks: Vec<Option<usize>>,
}

impl Job {
    /// Starts a new job of all PEs but those that are `left_out`: by default, those that this PE
    /// knows to have failed or left. All the others call it together. It needs no launcher.
    ///
    /// The new job has this one's settings and GPU, and an empty heap. This job stays open, so copy
    /// what you need from it, and then drop it.
    ///
    /// All survivors get the new job, or all get an error and can call again. The error is
    /// `Disagreement` if they left out different PEs, and `PeerFailed` if another died meanwhile.
    /// PEs that cannot reach each other may each shrink to a job of their own: this call does not
    /// decide which side of a partition goes on.
    ///
    /// ```
    /// let sizes = farput::spawn(3, |job| {
    ///     if job.context().pe() == 0 {
    ///         job.fail();
    ///         return Ok(0);
    ///     }
    ///     assert!(job.context().barrier_all().is_err());
    ///     let shrunk = job.shrink(None)?;
    ///     assert_eq!(shrunk.new_ranks, [None, Some(0), Some(1)]);
    ///     let size = shrunk.job.context().size();
    ///     shrunk.job.finish().map(|()| size)
    /// })?;
    /// assert_eq!(sizes, [0, 2, 2]);
    /// # Ok::<(), farput::Error>(())
    /// ```
    pub fn shrink(&self, left_out: Option<&[usize]>) -> Result<Shrunk> {
        if !self.instance.liveness.is_member() {
            return Err(Error::Left);
        }
        let mut last = lock(&self.origin().note);
        require(!last.is_committed(), "this job has been shrunk already: shrink the new one")?;
        // Without this, `farput run` would stop the survivors once its grace time is over.
        let reprieve = Reprieve::ask();

        let (me, notes) = (self.context().pe(), self.notes());
        let members = self.members_without(left_out);
        let mut attempt = Attempt::new(*last, me, members.as_deref().unwrap_or_default());
        let started = match &members {
            Ok(members) => self.start_among(members, &attempt),
            Err(error) => Err(Failure::Own(*error)),
        };
        let outcome = match started {
            Ok(job) => self.vote_for(job, &mut attempt),
            Err(Failure::Shared(reason)) => {
                attempt.give_up(reason);
                Err(self.error_for(reason))
            }
            Err(Failure::Own(error)) => {
                attempt.give_up(Reason::CallFailed(me));
                Err(error)
            }
        };
        notes.publish(&attempt.note, None);
        *last = attempt.note;

        let (job, members) = (outcome?, members?);
        // The survivors stay spared until they exit, since they may have work to do after the job.
        std::mem::forget(reprieve);
        let new_ranks = (0..self.context().size()).map(|pe| members.binary_search(&pe).ok());
        Ok(Shrunk { job, new_ranks: new_ranks.collect() })
    }

    fn notes(&self) -> Notes {
        Notes::new(self.instance.liveness.clone(), self.origin().network.secret)
    }

    /// The PEs of the new job, in rising order.
    fn members_without(&self, left_out: Option<&[usize]>) -> Result<Vec<usize>> {
        let (context, notes) = (self.context(), self.notes());
        let size = context.size();
        let mut stays =
            Vec::from_iter((0..size).map(|pe| left_out.is_some() || !notes.is_gone(pe)));
        let failed = Vec::from_iter(context.failed_pes());
        for &pe in left_out.unwrap_or(&failed) {
            *stays.get_mut(pe).ok_or(Error::BadPe { pe, size })? = false;
        }
        require(stays[context.pe()], "a PE that is left out does not call shrink")?;
        Ok((0..size).filter(|&pe| stays[pe]).collect())
    }

    /// Waits until all `members` have made the same call, and then starts their job.
    fn start_among(&self, members: &[usize], attempt: &Attempt) -> Result<Job, Failure> {
        let (Origin { equipment, network, .. }, notes) = (self.origin(), self.notes());
        let mut settings = self.instance.settings.clone();
        // The old root may be on the machine that was lost, and MPI cannot make a communicator
        // without a dead rank's help.
        settings.root_address = None;
        settings.backend.take_if(|backend| *backend == Backend::RoMpi);

        let rank = members.partition_point(|&pe| pe < self.context().pe());
        let make_id = || match network.spans_machines() {
            true => UniqueId::networked(&bootstrap::config(&settings)),
            false => UniqueId::local(),
        };
        let own_id = (rank == 0).then(make_id).transpose().map_err(Error::from)?;
        notes.publish(&attempt.note, own_id);
        self.instance.wait_for(|| {
            notes.check_room()?;
            let absent = attempt.absent(&notes).filter(|_| attempt.obstacle(&notes).is_none());
            Ok(absent.map(|pe| Awaited::Collective { pe }))
        })?;

        // The first member withdraws its id only as it gives up, so the id is read before the check.
        let id = own_id.or_else(|| notes.id(members[0]));
        let check =
            || attempt.obstacle(&notes).map_or(Ok(()), |reason| Err(Failure::Shared(reason)));
        check()?;
        let id = id.ok_or(Error::FailedElsewhere { pe: members[0] })?;
        let (watched, board) = (attempt.clone(), notes.clone());
        let give_up = Arc::new(move || watched.obstacle(&board).is_some());
        let rendezvous = Rendezvous::Survivors { id, rank, size: members.len(), give_up };
        equipment.start(settings, rendezvous).or_else(|error| {
            // This error uses the new numbers. The old job's news names the first cause.
            let Some(pe) = failed_peer(error).and_then(|rank| members.get(rank).copied()) else {
                return check().and(Err(error.into()));
            };
            let is_unknown = || Ok(check().is_ok().then_some(Awaited::Collective { pe }));
            let _ = self.instance.wait_within(Some(WAIT_FOR_CAUSE), is_unknown);
            check().and(Err(Error::FailedElsewhere { pe }.into()))
        })
    }

    /// Returns `job` if all survivors have started it.
    fn vote_for(&self, job: Job, attempt: &mut Attempt) -> Result<Job> {
        let notes = self.notes();
        attempt.vote();
        notes.publish(&attempt.note, None);
        let attempt = RefCell::new(attempt);
        let decided = self.instance.wait_for(|| {
            let attempt = &mut *attempt.borrow_mut();
            let before = attempt.note;
            if let Poll::Ready(outcome) = attempt.decide(&notes) {
                return outcome.map(|()| None).map_err(|reason| self.error_for(reason));
            }
            notes.check_room()?;
            if attempt.note != before {
                notes.publish(&attempt.note, None);
            }
            let pe = attempt.undecided(&notes).unwrap_or(self.context().pe());
            Ok(Some(Awaited::Collective { pe }))
        });
        let Err(error) = decided else { return Ok(job) };
        job.fail();
        // The others may yet count this PE's vote, so it cannot simply call again. As a failed PE,
        // it is one that their agreement allows for.
        if matches!(error, Error::Timeout { .. }) || notes.check_room() == Err(error) {
            self.fail();
        }
        Err(error)
    }

    fn error_for(&self, reason: Reason) -> Error {
        match reason {
            Reason::DifferentSets(one, other) => Error::Disagreement(farput_os::details(
                format!(
                    "PEs {} and {} leave out different PEs as they shrink the job: call it again, \
                     with the same set on every survivor",
                    one.min(other),
                    one.max(other)
                ),
                Loss::Call,
            )),
            Reason::Gone(pe) => {
                // Another member may have had the news first. Waiting for it here makes the next
                // call's default leave that PE out.
                let notes = self.notes();
                let is_unknown = || Ok((!notes.is_gone(pe)).then_some(Awaited::Collective { pe }));
                let _ = self.instance.wait_within(Some(WAIT_FOR_CAUSE), is_unknown);
                match self.context().peer_state(pe) {
                    Ok(PeerState::Failed) => Error::PeerFailed { pe },
                    _ => Error::PeerFinished { pe },
                }
            }
            Reason::CallFailed(pe) => Error::FailedElsewhere { pe },
        }
    }
}

/// Why this PE gives up before it has voted.
enum Failure {
    /// For a reason that the notes or the news have told it.
    Shared(Reason),
    /// For an error of its own, which the others hear of as [`Reason::CallFailed`].
    Own(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}
