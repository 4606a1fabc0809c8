//! The PEs meet once, at one of them, and each leaves with the cards of all.

use std::io;
use std::time::Duration;

use farput_core::Error as Core;

use crate::card::Card;
use crate::deadline::{Deadline, TICK};
use crate::gather::LONGEST_PART;
use crate::overseer;
use crate::place::Place;
use crate::wire::frame::{Frame, Verdict};
use crate::wire::{Address, Arrival, Connection, Door, Knock, Socket, knock};
use crate::{Error, Result};

/// How long a host has to answer, at first, and to give its verdict once the deadline has passed.
const ANSWER: Duration = Duration::from_secs(1);

/// One PE on its way to the meeting.
pub(crate) struct Meeting<'a> {
    pub place: &'a Place,
    pub rank: usize,
    pub size: usize,
    pub card: Card,
    pub deadline: &'a Deadline,
}

/// What a PE leaves the meeting with.
pub(crate) struct Roster {
    /// Every PE's, in rank order.
    pub cards: Vec<Card>,
    /// The peer that handed them out, if one did.
    pub host: Option<usize>,
}

impl From<Verdict> for Error {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Missing { after, pes } => {
                Self::Missing { pes: pes.into_iter().map(|pe| pe as usize).collect(), after }
            }
            Verdict::Failed { pe } => Core::PeerFailed { pe: pe as usize }.into(),
            Verdict::Sizes(told) => {
                let [one, other] = told.map(|(pe, size)| (pe as usize, size.to_string()));
                Self::Disagreement { what: "the number of PEs".into(), one, other }
            }
            Verdict::Duplicate { pe } => Self::Start(format!(
                "this job already has a PE {pe}: give each PE its own rank, \
                 and each job its own FARPUT_JOB"
            )),
        }
    }
}

impl Meeting<'_> {
    pub fn attend(&self) -> Result<Roster> {
        let mut patience = ANSWER;
        let mut trouble: Option<(Address, io::Error)> = None;
        loop {
            if let Some(listeners) = self.place.claim()? {
                log::debug!("PE {} hosts the meeting", self.rank);
                return self.host(Door::new(
                    listeners,
                    self.place.key.clone(),
                    self.rank,
                    self.size,
                ));
            }
            for door in self.place.doors() {
                let error = match self.call_at(door, patience) {
                    Ok(host) => return self.visit(host),
                    Err(error) => error,
                };
                let denied = error.kind() == io::ErrorKind::PermissionDenied;
                if denied && self.place.is_exact() || error.kind() == io::ErrorKind::QuotaExceeded {
                    return Err(Error::os(format!("join the job at {door}"))(error));
                }
                if error.kind() == io::ErrorKind::TimedOut {
                    patience += ANSWER / 4;
                }
                if denied || trouble.is_none() {
                    trouble = Some((door, error));
                }
            }
            if self.deadline.has_passed() {
                return Err(self.unanswered(trouble));
            }
            self.deadline.back_off();
        }
    }

    fn unanswered(&self, trouble: Option<(Address, io::Error)>) -> Error {
        let trouble = trouble.map(|(door, error)| format!(" at {door} ({error})"));
        Error::Start(format!(
            "no PE of the root machine, which is normally PE 0's, answered within {:?}{}: see that \
             they were started and that FARPUT_ROOT_ADDRESS is right, or raise FARPUT_START_TIMEOUT",
            self.deadline.limit,
            trouble.unwrap_or_default(),
        ))
    }

    fn call_at(&self, door: Address, patience: Duration) -> io::Result<Arrival> {
        let body = [&(self.size as u32).to_le_bytes(), bytemuck::bytes_of(&self.card)].concat();
        let hello = Knock { key: &self.place.key, rank: self.rank, body: &body };
        let answered = &self.deadline.within(patience);
        knock(Socket::connect(door, answered)?, &hello, answered, self.deadline)
    }

    fn visit(&self, Arrival { rank: host, mut connection, .. }: Arrival) -> Result<Roster> {
        let mut roster = Vec::new();
        let mut last_call = None;
        while roster.len() != self.size * size_of::<Card>() {
            match connection.await_frame(last_call.as_ref().unwrap_or(self.deadline)) {
                Ok(Frame::Part(part)) => roster.extend(part),
                Ok(Frame::Off(verdict)) => return Err(verdict.into()),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    let after = self.deadline.limit;
                    if last_call.replace(Deadline::after(ANSWER)).is_some() {
                        return Err(Error::Missing { pes: vec![host], after });
                    }
                    let _ = connection.socket.send(&Frame::GiveUp { after }, &Deadline::now());
                }
                _ => {
                    self.place.overseen.iter().for_each(|job| overseer::report_failure(job, host));
                    return Err(Core::PeerFailed { pe: host }.into());
                }
            }
        }
        Ok(Roster { cards: bytemuck::cast_slice(&roster).into(), host: Some(host) })
    }

    fn host(&self, mut door: Door) -> Result<Roster> {
        let mut hall = Hall { cards: vec![None; self.size], guests: Vec::new() };
        hall.cards[self.rank] = Some(self.card);
        let verdict = self.await_guests(&mut door, &mut hall)?;
        // Closed before anyone goes on, so that a PE's next job cannot call at this one's door.
        drop(door);
        let roster: Vec<Card> = hall.cards.iter().flatten().copied().collect();
        if let (Some(Verdict::Failed { pe }), Some(job)) = (&verdict, &self.place.overseen) {
            overseer::report_failure(job, *pe as usize);
        }
        let frames = match &verdict {
            Some(verdict) => vec![Frame::Off(verdict.clone())],
            None => {
                let parts = bytemuck::cast_slice(&roster).chunks(LONGEST_PART);
                parts.map(|part| Frame::Part(part.into())).collect()
            }
        };
        for (_, guest) in &hall.guests {
            // A guest that has died meanwhile is found out when the PEs connect.
            let _ = frames.iter().try_for_each(|frame| guest.socket.send(frame, self.deadline));
        }
        verdict.map_or(Ok(Roster { cards: roster, host: None }), |verdict| Err(verdict.into()))
    }

    /// Returns when all have come, or with the reason why they will not.
    fn await_guests(&self, door: &mut Door, hall: &mut Hall) -> Result<Option<Verdict>> {
        let mut next_look = Deadline::after(TICK);
        while hall.missing().next().is_some() {
            if self.deadline.has_passed() {
                return Ok(Some(hall.give_up(self.deadline.limit)));
            }
            if next_look.has_passed() {
                if let Some(pe) = hall.missing().find(|pe| self.has_ended(*pe)) {
                    return Ok(Some(Verdict::Failed { pe }));
                }
                next_look = Deadline::after(TICK);
            }
            let sockets: Vec<_> = hall.guests.iter().map(|(_, guest)| &*guest.socket).collect();
            let (arrivals, spoke) = door
                .admit(&sockets, self.deadline.next_look().min(TICK))
                .map_err(Error::os("wait for the other PEs"))?;
            let mut verdict = None;
            for arrival in arrivals {
                verdict = verdict.or(self.seat(arrival, hall));
            }
            for guest in (0..spoke.len()).filter(|guest| spoke[*guest]) {
                verdict = verdict.or(hall.hear(guest));
            }
            if verdict.is_some() {
                return Ok(verdict);
            }
        }
        Ok(None)
    }

    fn has_ended(&self, pe: u32) -> bool {
        self.place.overseen.as_ref().is_some_and(|job| overseer::has_ended(job, pe as usize))
    }

    fn seat(
        &self,
        Arrival { rank, body, connection }: Arrival,
        hall: &mut Hall,
    ) -> Option<Verdict> {
        let (size, card) = body.split_first_chunk()?;
        let (pe, size) = (rank as u32, u32::from_le_bytes(*size));
        if size as usize != self.size {
            hall.guests.push((pe, connection));
            let mut told = [(self.rank as u32, self.size as u32), (pe, size)];
            told.sort_unstable();
            return Some(Verdict::Sizes(told));
        }
        match hall.cards.get_mut(rank)? {
            Some(_) => {
                let _ =
                    connection.socket.send(&Frame::Off(Verdict::Duplicate { pe }), self.deadline);
            }
            seat => {
                *seat = Some(bytemuck::try_pod_read_unaligned(card).ok()?);
                hall.guests.push((pe, connection));
            }
        }
        None
    }
}

/// Those that have come.
struct Hall {
    cards: Vec<Option<Card>>,
    guests: Vec<(u32, Connection)>,
}

impl Hall {
    fn missing(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.cards).filter(|(_, card)| card.is_none()).map(|(pe, _)| pe)
    }

    fn give_up(&self, after: Duration) -> Verdict {
        Verdict::Missing { after, pes: self.missing().collect() }
    }

    /// What it means for the meeting that a guest has spoken or hung up.
    fn hear(&mut self, guest: usize) -> Option<Verdict> {
        let (pe, connection) = &mut self.guests[guest];
        let pe = *pe;
        match connection.receive() {
            Ok(None) => None,
            Ok(Some(Frame::GiveUp { after })) => self.missing().next().map(|_| self.give_up(after)),
            _ => Some(Verdict::Failed { pe }),
        }
    }
}
