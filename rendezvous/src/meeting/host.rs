//! A PE's part in the meeting, once it has called whom it must. Arrivals go up to the root, and the
//! outcome comes down.

use std::collections::BTreeMap;
use std::time::Duration;

use super::verdict::Verdict;
use crate::deadline::{Deadline, TICK};
use crate::place::Place;
use crate::roster::Roster;
use crate::wire::frame::{self, Frame, Guest};
use crate::wire::{Arrival, Connection, Door, Poll, Socket, random};
use crate::{Error, Result, overseer};

/// How long the root has to say who is missing, once a PE's deadline has passed.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// How a meeting ends.
type Outcome = std::result::Result<Roster, Verdict>;

pub(super) struct Host<'a> {
    place: &'a Place,
    me: Guest,
    deadline: &'a Deadline,
    door: Door,
    /// The guests that have called here, by rank. At the root, some are other machines' hosts.
    callers: BTreeMap<usize, Connection>,
    /// A caller that was not seated, and is still owed the verdict.
    unseated: Vec<Connection>,
    role: Role,
}

enum Role {
    /// Every PE that has arrived, on any machine.
    Root(BTreeMap<usize, Guest>),
    Below {
        host: Arrival,
        /// The parts of the outcome that have come.
        outcome: Vec<u8>,
        /// When to stop waiting for it, once this PE has given up.
        last_wait: Option<Deadline>,
    },
}

/// The encoded [`Outcome`], once there is one.
type Step = Option<Vec<u8>>;

fn call_off(verdict: Verdict) -> Step {
    Some(frame::encode(&Outcome::Err(verdict)))
}

impl<'a> Host<'a> {
    /// `above` is the host that this PE has called. Only the root has none.
    pub fn new(
        place: &'a Place,
        me: Guest,
        listeners: Vec<Socket>,
        above: Option<Arrival>,
        deadline: &'a Deadline,
    ) -> Self {
        let door = Door::new(listeners, place.key.clone(), me.rank, me.size);
        let role = match above {
            Some(host) => Role::Below { host, outcome: Vec::new(), last_wait: None },
            None => Role::Root([(me.rank, me.clone())].into()),
        };
        Self { place, me, deadline, door, callers: BTreeMap::new(), unseated: Vec::new(), role }
    }

    pub fn run(mut self) -> Result<Roster> {
        let encoded = self.await_outcome()?;
        // Closed before anyone goes on, so that a PE's next job cannot call at this one's door.
        drop(self.door);
        let foreign = || Err(Verdict::Other("the root has another build of farput".into()));
        let outcome = frame::decode::<Outcome>(&encoded).unwrap_or_else(foreign);
        if let (Err(Verdict::Failed { pe }), Some(job)) = (&outcome, &self.place.overseen) {
            overseer::report_failure(job, *pe);
        }
        let frames = Frame::parts_of(&encoded);
        // In rank order, so that no PE has the roster unless its leader has too.
        for caller in self.callers.values().chain(&self.unseated) {
            // A guest that has died meanwhile is found out when the PEs connect.
            let _ = caller.send_encoded(&frames, self.deadline);
        }
        Ok(outcome?)
    }

    fn await_outcome(&mut self) -> Result<Vec<u8>> {
        let mut next_look = Deadline::after(TICK);
        loop {
            // The handshake may have read past its own last frame, so this comes before any wait.
            if let Some(outcome) = self.hear_from_above().or_else(|| self.check_deadline()) {
                return Ok(outcome);
            }
            if next_look.has_passed() {
                if let Some(outcome) = self.look_for_ended_pe() {
                    return Ok(outcome);
                }
                next_look = Deadline::after(TICK);
            }
            let mut poll = Poll::default();
            self.door.add_to(poll.read(self.callers.values()));
            let limit = match &self.role {
                Role::Root(_) => self.deadline.next_look().min(TICK),
                Role::Below { host, last_wait, .. } => {
                    poll.read([&host.connection]);
                    last_wait.as_ref().unwrap_or(self.deadline).next_look()
                }
            };
            let failed = || Error::os("wait for the other PEs");
            let (ready, mut arrivals) = (poll.wait(limit).map_err(failed())?, Vec::new());
            let callers = self.callers.iter().filter(|(_, caller)| ready.has(caller));
            let speakers: Vec<usize> = callers.map(|(pe, _)| *pe).collect();
            self.door.admit(&ready, &mut arrivals).map_err(failed())?;
            let mut step = None;
            for arrival in arrivals {
                step = step.or(self.welcome(arrival));
            }
            for pe in speakers {
                step = step.or_else(|| self.hear_from(pe));
            }
            if let Some(outcome) = step {
                return Ok(outcome);
            }
        }
    }

    fn welcome(&mut self, Arrival { body, connection, .. }: Arrival) -> Step {
        let mut guest: Guest = frame::decode(&body)?;
        // Users' numbers differ between user namespaces, so one PE's view of them must serve.
        guest.user = connection.socket.user().unwrap_or(guest.user);
        if guest.size != self.me.size && matches!(self.role, Role::Root(_)) {
            self.unseated.push(connection);
        } else if self.has_arrived(guest.rank) {
            let _ = connection.send(&Frame::Duplicate { pe: guest.rank }, self.deadline);
            return None;
        } else {
            self.callers.insert(guest.rank, connection);
        }
        self.seat(guest)
    }

    fn has_arrived(&self, pe: usize) -> bool {
        match &self.role {
            Role::Root(arrived) => arrived.contains_key(&pe),
            Role::Below { .. } => pe == self.me.rank || self.callers.contains_key(&pe),
        }
    }

    fn seat(&mut self, guest: Guest) -> Step {
        let Role::Root(arrived) = &mut self.role else {
            return self.send_up(&Frame::Arrived(guest));
        };
        if guest.size != self.me.size || guest.rank >= guest.size {
            let told = [(self.me.rank, self.me.size), (guest.rank, guest.size)];
            return call_off(Verdict::sizes(told));
        }
        arrived.insert(guest.rank, guest);
        if arrived.len() < self.me.size {
            return None;
        }
        let guests: Vec<Guest> = arrived.values().cloned().collect();
        let salt = random().map_err(Error::os("get random bytes"));
        let roster = salt.and_then(|salt| Roster::new(&guests, salt));
        Some(frame::encode(&roster.map_err(Verdict::from)))
    }

    /// A failure to send is ignored, since reading from the same connection then tells of it.
    fn send_up(&self, frame: &Frame) -> Step {
        if let Role::Below { host, .. } = &self.role {
            let _ = host.connection.send(frame, self.deadline);
        }
        None
    }

    fn hear_from(&mut self, caller: usize) -> Step {
        loop {
            let step = match self.callers.get_mut(&caller)?.receive() {
                Ok(None) => return None,
                Ok(Some(Frame::Arrived(Guest { rank: pe, .. }))) if self.has_arrived(pe) => {
                    let _ = self.callers[&caller].send(&Frame::Duplicate { pe }, self.deadline);
                    None
                }
                Ok(Some(Frame::Arrived(guest))) => self.seat(guest),
                Ok(Some(Frame::GiveUp { after })) => self.give_up(after),
                Ok(Some(Frame::Lost { pe })) => self.lose(pe),
                _ => {
                    self.callers.remove(&caller);
                    self.lose(caller)
                }
            };
            if step.is_some() {
                return step;
            }
        }
    }

    fn hear_from_above(&mut self) -> Step {
        let Role::Below { host, outcome, .. } = &mut self.role else { return None };
        loop {
            match host.connection.receive() {
                Ok(None) => return None,
                Ok(Some(Frame::Part { bytes, is_last })) => {
                    outcome.extend(bytes);
                    if is_last {
                        return Some(std::mem::take(outcome));
                    }
                }
                Ok(Some(Frame::Duplicate { pe })) => match self.callers.remove(&pe) {
                    Some(caller) => _ = caller.send(&Frame::Duplicate { pe }, self.deadline),
                    None if pe == self.me.rank => return call_off(Verdict::duplicate(pe)),
                    None => {}
                },
                _ => return call_off(Verdict::Failed { pe: host.rank }),
            }
        }
    }

    fn lose(&self, pe: usize) -> Step {
        match self.role {
            Role::Root(_) => call_off(Verdict::Failed { pe }),
            Role::Below { .. } => self.send_up(&Frame::Lost { pe }),
        }
    }

    fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.me.size).filter(|pe| !self.has_arrived(*pe))
    }

    /// Some PE has waited for `after`, which is as long as it may.
    fn give_up(&self, after: Duration) -> Step {
        match self.role {
            Role::Root(_) => call_off(Verdict::Missing { pes: self.missing().collect(), after }),
            Role::Below { .. } => self.send_up(&Frame::GiveUp { after }),
        }
    }

    fn check_deadline(&mut self) -> Step {
        let after = self.deadline.limit;
        match &mut self.role {
            Role::Below { host, last_wait: Some(wait), .. } if wait.has_passed() => {
                return call_off(Verdict::Missing { pes: vec![host.rank], after });
            }
            Role::Below { last_wait: Some(_), .. } => return None,
            _ if !self.deadline.has_passed() => return None,
            Role::Below { last_wait, .. } => *last_wait = Some(Deadline::after(LAST_WAIT)),
            Role::Root(_) => {}
        }
        self.give_up(after)
    }

    /// Only the launcher sees a PE end that has not called yet.
    fn look_for_ended_pe(&self) -> Step {
        let job = self.place.overseen.as_ref().filter(|_| matches!(self.role, Role::Root(_)))?;
        call_off(Verdict::Failed { pe: self.missing().find(|pe| overseer::has_ended(job, *pe))? })
    }
}
