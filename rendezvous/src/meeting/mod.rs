//! The PEs meet once, and each leaves with the roster.
//!
//! The first PE to ask on each machine is its *host*, and the others there are its guests. The host
//! on the root machine is the *root*. Every other host calls the root, tells it of each arrival,
//! and hands its answer on. No rank is special, so whichever is missing can be named.

mod host;
mod verdict;

use std::io;
use std::time::Duration;

use host::Host;

use crate::deadline::Deadline;
use crate::place::Place;
use crate::roster::Roster;
use crate::wire::frame::{self, Guest};
use crate::wire::{Address, Arrival, Greeting, Handshake};
use crate::{Error, Result};

/// How long a host has to answer a call, at first.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);

/// Attends the meeting at `place`. Gives the roster, and the rank of this machine's host.
pub(crate) fn attend(place: &Place, me: Guest, deadline: &Deadline) -> Result<(Roster, usize)> {
    let greeting = Greeting { key: place.key.clone(), rank: me.rank, body: frame::encode(&me) };
    let mut caller = Caller { place, greeting, deadline, patience: FIRST_PATIENCE, trouble: None };
    let rank = me.rank;
    let listeners = loop {
        if let Some(listeners) = place.claim()? {
            break listeners;
        }
        if let Some(host) = caller.try_each(&[place.local_door()])? {
            // A guest is a host that nobody calls, and that answers to another.
            let host_rank = host.rank;
            return Ok((Host::new(place, me, Vec::new(), Some(host), deadline).run()?, host_rank));
        }
    };
    log::debug!("PE {rank} hosts the meeting on its machine");
    let (root_doors, mut root) = (place.root_doors(), None);
    while !root_doors.is_empty() && root.is_none() {
        root = caller.try_each(&root_doors)?;
    }
    Ok((Host::new(place, me, listeners, root, deadline).run()?, rank))
}

/// Calls a host that may not be listening yet.
struct Caller<'a> {
    place: &'a Place,
    greeting: Greeting,
    deadline: &'a Deadline,
    patience: Duration,
    /// The most telling of the failed calls so far.
    trouble: Option<(Address, io::Error)>,
}

impl Caller<'_> {
    /// Calls at each of `doors` once. If none answers, it pauses, or fails if the deadline has passed.
    fn try_each(&mut self, doors: &[Address]) -> Result<Option<Arrival>> {
        for &door in doors {
            let answered = self.deadline.within(self.patience);
            let call = Handshake::start(door, self.greeting.clone());
            let error = match call.and_then(|call| call.finish(&answered, self.deadline)) {
                Ok(host) => return Ok(Some(host)),
                Err(error) => error,
            };
            // Among several doors, one may be another job's.
            let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
            if is_denied && doors.len() == 1 || error.kind() == io::ErrorKind::QuotaExceeded {
                return Err(Error::os(format!("join the job at {door}"))(error));
            }
            if error.kind() == io::ErrorKind::TimedOut {
                self.patience += FIRST_PATIENCE / 4;
            }
            if is_denied || matches!(self.trouble, None | Some((Address::Local(_), _))) {
                self.trouble = Some((door, error));
            }
        }
        if self.deadline.has_passed() {
            return Err(self.unanswered());
        }
        self.deadline.back_off();
        Ok(None)
    }

    fn unanswered(&self) -> Error {
        let trouble = match (&self.trouble, self.place.root_doors().first()) {
            // This machine's host answers only once it has reached the root.
            (Some((Address::Local(_), _)), Some(root)) => format!(" at {root}"),
            (Some((door, error)), _) => format!(" at {door} ({error})"),
            (None, _) => String::new(),
        };
        Error::Start(format!(
            "no PE of the root machine, which is normally PE 0's, answered within {:?}{trouble}: see \
             that they were started and that FARPUT_ROOT_ADDRESS is right, or raise \
             FARPUT_START_TIMEOUT",
            self.deadline.limit,
        ))
    }
}
