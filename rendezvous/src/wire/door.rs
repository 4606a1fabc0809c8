//! The handshake, from both sides. Each proves that it holds the key, over the other's fresh
//! nonce, so the key never travels and an overheard proof is of no use.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use super::frame::{Frame, LONGEST_FRAME, Nonce};
use super::{Connection, Key, Socket, random};
use crate::deadline::Deadline;

/// How many strangers may wait at a door, beside the job's own PEs, before the oldest is dropped.
const STRANGERS: usize = 64;

/// How many callers are accepted before those that wait are heard again.
const BATCH: usize = 16;

/// A peer that has proved itself.
pub struct Arrival {
    pub rank: usize,
    pub body: Vec<u8>,
    pub connection: Connection,
}

/// Listeners, and the callers that have yet to prove themselves. No caller is ever waited for.
pub struct Door {
    listeners: Vec<Socket>,
    waiting: VecDeque<(Connection, Nonce)>,
    key: Key,
    rank: u32,
    room: usize,
}

impl Door {
    pub fn new(listeners: Vec<Socket>, key: Key, rank: usize, size: usize) -> Self {
        Self { listeners, waiting: VecDeque::new(), key, rank: rank as u32, room: size + STRANGERS }
    }

    /// Waits for up to `limit` for news here or on `others`, and lets in whoever can be.
    /// Also says which of `others` have something to read.
    pub fn admit(
        &mut self,
        others: &[&Socket],
        limit: Duration,
    ) -> io::Result<(Vec<Arrival>, Vec<bool>)> {
        let waiting = self.waiting.iter().map(|(connection, _)| &*connection.socket);
        let sockets = waiting.chain(others.iter().copied()).chain(&self.listeners);
        let mut ready = Socket::readable(sockets, limit)?.into_iter();
        let mut arrivals = Vec::new();
        for (mut connection, nonce) in std::mem::take(&mut self.waiting) {
            let heard = if ready.next() == Some(true) { connection.receive() } else { Ok(None) };
            match heard {
                Ok(None) => self.waiting.push_back((connection, nonce)),
                Ok(Some(frame)) => arrivals.extend(self.judge(connection, &nonce, frame)),
                Err(error) => log::debug!("dropped a caller that had not proved itself: {error}"),
            }
        }
        self.challenge_callers()?;
        Ok((arrivals, ready.take(others.len()).collect()))
    }

    fn challenge_callers(&mut self) -> io::Result<()> {
        for listener in &self.listeners {
            for _ in 0..BATCH {
                let Some(socket) = listener.accept()? else { break };
                let nonce = random()?;
                if (self.key.is_secret || socket.is_to_this_user())
                    && socket.send(&Frame::Challenge(nonce), &Deadline::now()).is_ok()
                {
                    self.waiting.push_back((Connection::new(socket), nonce));
                }
                if self.waiting.len() > self.room {
                    self.waiting.pop_front();
                }
            }
        }
        Ok(())
    }

    fn judge(&self, mut connection: Connection, ours: &Nonce, frame: Frame) -> Option<Arrival> {
        let Frame::Hello { rank, nonce, proof, body } = frame else { return None };
        if !self.key.accepts(&[b"hello", ours, &nonce, &rank.to_le_bytes(), &body], &proof) {
            log::warn!("refused a caller that does not hold this job's secret");
            let _ = connection.socket.send(&Frame::Refused, &Deadline::now());
            return None;
        }
        let proof = self.key.prove(&[b"welcome", ours, &nonce, &self.rank.to_le_bytes()]);
        // A caller that is already dead is still let in: its death is then seen like any other.
        let _ =
            connection.socket.send(&Frame::Welcome { rank: self.rank, proof }, &Deadline::now());
        connection.decoder.longest = LONGEST_FRAME;
        Some(Arrival { rank: rank as usize, body, connection })
    }
}

/// What a caller says at a door.
pub struct Knock<'a> {
    pub key: &'a Key,
    pub rank: usize,
    pub body: &'a [u8],
}

/// Calls at the door that `socket` is connected to. What answers there has until `challenged` to
/// show that it is a door. A wrong key, on either side, gives `PermissionDenied`.
pub fn knock(
    socket: Socket,
    &Knock { key, rank, body }: &Knock<'_>,
    challenged: &Deadline,
    deadline: &Deadline,
) -> io::Result<Arrival> {
    let denied = |text: &str| Err(io::Error::new(io::ErrorKind::PermissionDenied, text));
    if !key.is_secret && !socket.is_to_this_user() {
        return denied("another user's process listens there");
    }
    let mut connection = Connection::new(socket);
    let Frame::Challenge(theirs) = connection.await_frame(challenged)? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let (rank, nonce) = (rank as u32, random()?);
    let proof = key.prove(&[b"hello", &theirs, &nonce, &rank.to_le_bytes(), body]);
    connection.socket.send(&Frame::Hello { rank, nonce, proof, body: body.into() }, deadline)?;
    match connection.await_frame(deadline)? {
        Frame::Welcome { rank, proof }
            if key.accepts(&[b"welcome", &theirs, &nonce, &rank.to_le_bytes()], &proof) =>
        {
            connection.decoder.longest = LONGEST_FRAME;
            Ok(Arrival { rank: rank as usize, body: Vec::new(), connection })
        }
        _ => denied("the job that listens there has another FARPUT_SECRET or FARPUT_JOB"),
    }
}
