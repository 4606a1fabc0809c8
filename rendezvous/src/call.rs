//! Connecting to a PE that is on the roster, without ever waiting for it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crate::deadline::{Deadline, TICK};
use crate::interfaces::Interfaces;
use crate::roster::Roster;
use crate::wire::{Address, Connection, Greeting, Handshake, Key, Poll, SILENCE, Socket};
use crate::{Error, Result};

/// How long one of a peer's addresses has to answer before the next is tried.
const PER_ADDRESS: Duration = Duration::from_secs(2);

/// What a connection is for. It is the body of the caller's greeting.
pub(crate) const FOR_TREE: &[u8] = b"tree";
pub(crate) const FOR_NEWS: &[u8] = b"news";
/// The request itself follows this one.
pub(crate) const FOR_REQUEST: &[u8] = b"request";

/// All that one PE needs to call any other.
pub(crate) struct Directory {
    pub roster: Roster,
    pub rank: usize,
    pub key: Key,
    /// Only where there are other machines.
    pub interfaces: Option<Arc<Interfaces>>,
}

impl Directory {
    /// The key to the door of `pe`, in this job alone.
    pub fn key_of(&self, pe: usize) -> Key {
        self.key.narrowed(&self.roster.pes[pe].token.0.to_le_bytes())
    }

    /// Where `pe` may be reached, the likeliest first.
    fn addresses_of(&self, pe: usize) -> Vec<Address> {
        let (contact, site) = (&self.roster.pes[pe], self.roster.site(pe));
        match &self.interfaces {
            Some(own) if site.machine != self.roster.site(self.rank).machine => {
                let ips = own.lead_away(site.addresses.iter().copied()).into_iter();
                ips.map(|ip| Address::Tcp((ip, contact.port).into())).collect()
            }
            _ => vec![contact.token.door()],
        }
    }

    /// The process of `pe`, if that is on this machine and is stopped.
    pub fn stopped_process(&self, pe: usize) -> Option<u32> {
        let door = self.roster.pes.get(pe)?.token.door();
        (self.roster.site(pe).machine == self.roster.site(self.rank).machine).then_some(())?;
        // The kernel answers for a listener whose process cannot.
        let process = farput_os::machine::peer_of(Socket::connect(door).ok()?)?.pid as u32;
        farput_os::machine::is_stopped(process).then_some(process)
    }

    pub fn call(&self, pe: usize, purpose: &[u8]) -> Call {
        Call {
            pe,
            greeting: Greeting { key: self.key_of(pe), rank: self.rank, body: purpose.into() },
            addresses: self.addresses_of(pe),
            attempt: None,
            troubles: Vec::new(),
            next_round: Deadline::now(),
            unreachable: Deadline::after(SILENCE),
            takes_files: purpose == FOR_TREE,
        }
    }
}

/// Tries each of a PE's addresses in turn, and then again.
pub(crate) struct Call {
    pub pe: usize,
    greeting: Greeting,
    addresses: Vec<Address>,
    /// The handshake at the first address without a trouble, and by when it must have connected.
    attempt: Option<(Handshake, Deadline)>,
    /// What went wrong at each address that has been tried in this round.
    troubles: Vec<io::Error>,
    next_round: Deadline,
    unreachable: Deadline,
    takes_files: bool,
}

pub(crate) enum Answer {
    NotYet,
    Connected(Connection),
    /// A PE listens for as long as it is in the job, so it has left or died.
    Refused,
}

impl Call {
    /// Adds its socket to `poll`, and gives the longest that may be waited for that.
    pub fn add_to<'a>(&'a self, poll: &mut Poll<'a>) -> Duration {
        poll.read(self.attempt.iter().map(|(handshake, _)| handshake));
        if self.is_connected() { Duration::MAX } else { TICK }
    }

    /// Whether the peer's kernel has answered. A stopped process gets no further.
    fn is_connected(&self) -> bool {
        self.attempt.as_ref().is_some_and(|(shake, _)| shake.connection.socket.is_connected())
    }

    /// Whether the peer's machine has not answered for so long that it counts as failed.
    pub fn is_unreachable(&self) -> bool {
        self.unreachable.has_passed() && !self.is_connected()
    }

    /// Goes on as far as it can without waiting. It fails if trying again cannot help.
    pub fn advance(&mut self) -> Result<Answer> {
        if self.troubles.len() == self.addresses.len() && self.next_round.has_passed() {
            self.troubles.clear();
        }
        while let Some(&address) = self.addresses.get(self.troubles.len()) {
            match self.try_at(address) {
                Ok(None) => return Ok(Answer::NotYet),
                Ok(Some(connection)) => return Ok(Answer::Connected(connection)),
                Err(error) => self.troubles.push(error),
            }
            self.next_round = Deadline::after(TICK / 2);
        }
        let any = |kind| self.troubles.iter().any(|error| error.kind() == kind);
        // A port that answers with another key has been taken over by another job. One refusal is
        // not enough, since that address may lead elsewhere while the right one is briefly down.
        let refusals = [io::ErrorKind::ConnectionRefused, io::ErrorKind::PermissionDenied];
        let is_refusal = |error: &io::Error| refusals.contains(&error.kind());
        if !self.troubles.is_empty() && self.troubles.iter().all(is_refusal) {
            log::debug!("PE {} has stopped listening ({})", self.pe, self.describe_troubles());
            return Ok(Answer::Refused);
        }
        if self.addresses.is_empty() || any(io::ErrorKind::QuotaExceeded) {
            return Err(self.failure());
        }
        Ok(Answer::NotYet)
    }

    fn try_at(&mut self, address: Address) -> io::Result<Option<Connection>> {
        let (mut handshake, connect_by) = match self.attempt.take() {
            Some(attempt) => attempt,
            None => {
                let mut handshake = Handshake::start(address, self.greeting.clone())?;
                let is_local = matches!(address, Address::Local(_));
                handshake.connection.files = (self.takes_files && is_local).then(Vec::new);
                (handshake, Deadline::after(PER_ADDRESS))
            }
        };
        if connect_by.has_passed() {
            if !handshake.connection.socket.is_connected() {
                return handshake.advance().and(Err(io::ErrorKind::TimedOut.into()));
            }
            // The peer is stopped or slow, but its machine answers.
            self.unreachable = self.unreachable.renewed();
        }
        if handshake.advance()?.is_some() {
            return Ok(Some(handshake.connection));
        }
        self.attempt = Some((handshake, connect_by));
        Ok(None)
    }

    /// The error of a start-up that has no more time for this call.
    pub fn overdue(&self, deadline: &Deadline) -> Error {
        match self.is_connected() {
            true => Error::Missing { pes: vec![self.pe], after: deadline.limit },
            false => self.failure(),
        }
    }

    fn failure(&self) -> Error {
        Error::Start(format!(
            "PE {} could not connect to PE {} ({}); across machines, FARPUT_INTERFACE names a \
             network that they all share",
            self.greeting.rank,
            self.pe,
            self.describe_troubles()
        ))
    }

    fn describe_troubles(&self) -> String {
        if self.addresses.is_empty() {
            return "it has no address that leads off this machine".into();
        }
        let describe = |(nth, address): (usize, &Address)| match self.troubles.get(nth) {
            Some(error) => format!("{address}: {error}"),
            None => format!("{address}: no answer"),
        };
        self.addresses.iter().enumerate().map(describe).collect::<Vec<_>>().join("; ")
    }
}
