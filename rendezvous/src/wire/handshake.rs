//! The handshake, from both sides. Each proves that it holds the key, over the other's fresh
//! nonce, so the key never travels and an overheard proof is of no use.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;

use super::connection::Connection;
use super::frame::{Frame, LONGEST_FRAME, Nonce};
use super::key::{Key, random};
use super::poll::{Poll, Ready, await_event};
use super::socket::{Address, Socket};
use crate::deadline::Deadline;

/// How many strangers may wait at a door, beside the job's own PEs, before the oldest is dropped.
const STRANGERS: usize = 64;

/// How many callers are accepted before those that wait are heard again.
const BATCH: usize = 16;

/// A peer that has proved itself.
pub struct Arrival {
    pub rank: usize,
    /// The [`Greeting::body`] of a caller.
    pub body: Vec<u8>,
    pub connection: Connection,
}

/// The listening side: listeners, and the callers that have yet to prove themselves. It never waits
/// for a caller.
pub struct Door {
    listeners: Vec<Socket>,
    waiting: VecDeque<(Connection, Nonce)>,
    key: Key,
    rank: u32,
    most_waiting: usize,
}

impl Door {
    /// A door at which up to `expected` PEs may call at once.
    pub fn new(listeners: Vec<Socket>, key: Key, rank: usize, expected: usize) -> Self {
        let (rank, most_waiting) = (rank as u32, expected + STRANGERS);
        Self { listeners, waiting: VecDeque::new(), key, rank, most_waiting }
    }

    pub fn add_to<'a>(&'a self, poll: &mut Poll<'a>) {
        poll.read(&self.listeners).read(self.waiting.iter().map(|(connection, _)| connection));
    }

    /// Takes each handshake that is `ready` one step further, and adds those that are complete to
    /// `arrivals`. It fails if the process is out of descriptors.
    pub fn admit(&mut self, ready: &Ready, arrivals: &mut Vec<Arrival>) -> io::Result<()> {
        for (mut connection, nonce) in std::mem::take(&mut self.waiting) {
            match if ready.has(&connection) { connection.receive() } else { Ok(None) } {
                Ok(None) => self.waiting.push_back((connection, nonce)),
                Ok(Some(frame)) => arrivals.extend(self.check_proof(connection, &nonce, frame)),
                Err(error) => log::debug!("dropped a caller that had not proved itself: {error}"),
            }
        }
        for listener in self.listeners.iter().filter(|listener| ready.has(listener)) {
            for _ in 0..BATCH {
                let Some(socket) = listener.accept()? else { break };
                let (connection, nonce) = (Connection::new(socket), random()?);
                if (self.key.is_secret || connection.socket.is_to_this_user())
                    && connection.send(&Frame::Challenge(nonce), &Deadline::now()).is_ok()
                {
                    self.waiting.push_back((connection, nonce));
                }
                if self.waiting.len() > self.most_waiting {
                    self.waiting.pop_front();
                }
            }
        }
        Ok(())
    }

    fn check_proof(
        &self,
        mut connection: Connection,
        ours: &Nonce,
        frame: Frame,
    ) -> Option<Arrival> {
        let Frame::Hello { rank, nonce, proof, body } = frame else { return None };
        if !self.key.accepts(&[b"hello", ours, &nonce, &rank.to_le_bytes(), &body], &proof) {
            log::warn!("refused a caller that does not hold this job's secret");
            let _ = connection.send(&Frame::Refused, &Deadline::now());
            return None;
        }
        let proof = self.key.prove(&[b"welcome", ours, &nonce, &self.rank.to_le_bytes()]);
        // A caller that is already dead is still let in: its death is then seen like any other.
        let _ = connection.send(&Frame::Welcome { rank: self.rank, proof }, &Deadline::now());
        connection.decoder.longest = LONGEST_FRAME;
        Some(Arrival { rank: rank as usize, body, connection })
    }
}

/// What a caller proves and says at a door.
#[derive(Clone)]
pub struct Greeting {
    pub key: Key,
    pub rank: usize,
    /// What it has come for.
    pub body: Vec<u8>,
}

/// The calling side. A wrong key, on either side, gives `PermissionDenied`.
pub struct Handshake {
    pub connection: Connection,
    greeting: Greeting,
    /// The door's nonce and the caller's, once the door has sent its challenge.
    nonces: Option<(Nonce, Nonce)>,
}

impl AsFd for Handshake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}

fn denied<T>(text: &str) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::PermissionDenied, text))
}

impl Handshake {
    /// Starts to connect to the door at `address`, without waiting.
    pub fn start(address: Address, greeting: Greeting) -> io::Result<Self> {
        let socket = Socket::connect(address)?;
        if !greeting.key.is_secret && !socket.is_to_this_user() {
            return denied("another user's process listens there");
        }
        Ok(Self { connection: Connection::new(socket), greeting, nonces: None })
    }

    /// Answers what the door has sent so far. Gives the door's rank once it has let the caller in.
    pub fn advance(&mut self) -> io::Result<Option<usize>> {
        let Greeting { key, rank, body } = &self.greeting;
        while let Some(frame) = self.connection.receive()? {
            match (frame, self.nonces) {
                (Frame::Challenge(theirs), None) => {
                    let (rank, nonce) = (*rank as u32, random()?);
                    let proof = key.prove(&[b"hello", &theirs, &nonce, &rank.to_le_bytes(), body]);
                    let hello = Frame::Hello { rank, nonce, proof, body: body.clone() };
                    self.connection.send(&hello, &Deadline::now())?;
                    self.nonces = Some((theirs, nonce));
                }
                (_, None) => return Err(io::ErrorKind::InvalidData.into()),
                (Frame::Welcome { rank, proof }, Some((theirs, ours)))
                    if key.accepts(&[b"welcome", &theirs, &ours, &rank.to_le_bytes()], &proof) =>
                {
                    self.connection.decoder.longest = LONGEST_FRAME;
                    return Ok(Some(rank as usize));
                }
                _ => {
                    return denied(
                        "the job that listens there has another FARPUT_SECRET or FARPUT_JOB",
                    );
                }
            }
        }
        Ok(None)
    }

    /// Waits for the rest of it. What listens has until `challenged` to show that it is a door.
    pub fn finish(mut self, challenged: &Deadline, deadline: &Deadline) -> io::Result<Arrival> {
        loop {
            let limit = if self.nonces.is_some() { deadline } else { challenged };
            await_event(&self, PollFlags::IN, limit)?;
            if let Some(rank) = self.advance()? {
                return Ok(Arrival { rank, body: Vec::new(), connection: self.connection });
            }
        }
    }
}
