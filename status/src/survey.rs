//! Asking the PEs of a job. Those of this process are read directly, and the others are sent a
//! request, which the thread that watches their peers answers.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use farput_core::{PeerState, Wait as _};
use farput_os::PerProcess;
use farput_os::thread::with_signals_blocked;
use farput_rendezvous::Reply;
use serde::de::DeserializeOwned;

use crate::profile::Profile;
use crate::recorder::Recorder;
use crate::status::Status;
use crate::wait::{Account, State};

/// How long a PE has to answer for a report.
const PATIENCE: Duration = Duration::from_secs(2);

/// The same for its profile, when all PEs are finishing.
pub(crate) const PROFILE_PATIENCE: Duration = Duration::from_secs(10);

const FOR_ACCOUNT: &[u8] = b"account";
const FOR_PROFILE: &[u8] = b"profile";

/// This process's PEs, by their jobs and numbers.
static LOCAL: PerProcess<BTreeMap<(u64, usize), Weak<Recorder>>> = PerProcess::new();

/// A PE of `job` in this process, if one is left.
pub(crate) fn any_of(job: u64) -> Option<Arc<Recorder>> {
    LOCAL.lock().range((job, 0)..=(job, usize::MAX)).find_map(|(_, recorder)| recorder.upgrade())
}

impl Recorder {
    /// From now on, this PE answers surveys.
    pub(crate) fn enrol(self: &Arc<Self>) {
        LOCAL.lock().insert((self.job, self.pe), Arc::downgrade(self));
        let own = Arc::downgrade(self);
        let answer = move |question: &[u8]| Some(own.upgrade()?.answer(question));
        self.requests.as_ref().inspect(|requests| requests.serve_surveys(answer));
    }

    pub(crate) fn withdraw(&self) {
        LOCAL.lock().remove(&(self.job, self.pe));
    }

    fn answer(&self, question: &[u8]) -> Vec<u8> {
        let encoded = match question {
            FOR_PROFILE => {
                let encoded = postcard::to_allocvec(&self.profile());
                self.is_collected.store(true, Relaxed);
                encoded
            }
            _ => postcard::to_allocvec(&self.account()),
        };
        encoded.expect("each type has a known length")
    }

    /// Puts `question` to each of `pes`. A PE that gives no answer gets the reason in its place.
    fn ask<T: DeserializeOwned>(
        &self,
        pes: &[usize],
        question: &[u8],
        patience: Duration,
    ) -> Vec<Result<T, Account>> {
        let liveness = self.liveness.upgrade();
        let gone = |pe| match liveness.as_ref().map(|liveness| liveness.peer(pe)) {
            Some(PeerState::Running) => None,
            Some(PeerState::Failed) => Some(State::Failed),
            _ => Some(State::Finished),
        };
        let mut replies = BTreeMap::new();
        for &pe in pes.iter().filter(|&&pe| gone(pe).is_none()) {
            let local = LOCAL.lock().get(&(self.job, pe)).and_then(Weak::upgrade);
            replies.extend(local.map(|local| (pe, Reply::Answer(local.answer(question)))));
        }
        if let Some((requests, liveness)) = self.requests.as_ref().zip(liveness.as_ref()) {
            let others = pes.iter().copied().filter(|pe| !replies.contains_key(pe));
            // A PE that leaves waits for this survey, so that ends it.
            let is_wanted = |pe| gone(pe).is_none() && liveness.is_member();
            let answers = requests.survey(others, question, patience, is_wanted);
            replies.extend(answers);
        }
        let outcome = |&pe: &usize| {
            let silent = || Account::of_absent(gone(pe).unwrap_or(State::Silent), None);
            match replies.remove(&pe) {
                Some(Reply::Answer(bytes)) => postcard::from_bytes(&bytes).map_err(|_| silent()),
                Some(Reply::Stopped { process }) => {
                    Err(Account::of_absent(State::Stopped, Some(process)))
                }
                None => Err(silent()),
            }
        };
        pes.iter().map(outcome).collect()
    }

    /// What each of `pes` is doing, as far as it says within `patience`.
    pub(crate) fn accounts(&self, pes: &[usize], patience: Duration) -> Vec<Account> {
        let answers = self.ask(pes, FOR_ACCOUNT, patience).into_iter();
        answers.map(|answer| answer.unwrap_or_else(|absent| absent)).collect()
    }

    /// Asks every PE of the job what it is doing.
    pub fn status(&self) -> Status {
        let pes = Vec::from_iter(0..self.size);
        Status::new(self.backend.clone(), with_signals_blocked(|| self.accounts(&pes, PATIENCE)))
    }

    /// Takes the profiles of all PEs that are still in the job, this one included.
    pub(crate) fn collect_profiles(&self) -> Vec<Profile> {
        let answers = self.ask(&Vec::from_iter(0..self.size), FOR_PROFILE, PROFILE_PATIENCE);
        answers.into_iter().filter_map(|answer| answer.ok().flatten()).collect()
    }
}
