//! Connecting to a peer: its addresses are tried in turn, until one leads to it or it has failed.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use mio::{Registry, Token};

use crate::handshake::{self, Arriving, Challenge, Hello, Key, Nonce, PROTOCOL, Proof};
use crate::socket::{Readiness, Socket};
use crate::wire::malformed;

/// How long one address has to answer before the next is tried.
const PER_ADDRESS: Duration = Duration::from_secs(2);

/// The pause after all addresses have been tried.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(50);

/// Whom to call.
pub struct Callee {
    pub addresses: Vec<SocketAddr>,
    pub key: Key,
    /// The token of the socket's events.
    pub token: Token,
}

enum Stage {
    Challenge(Arriving<Challenge>),
    Welcome(Nonce, Hello, Arriving<Proof>),
}

struct Attempt {
    socket: Socket,
    began: Instant,
    stage: Stage,
}

pub struct Dial {
    callee: Callee,
    own_pe: usize,
    link_timeout: Duration,
    attempt: Option<Attempt>,
    /// How many attempts have failed, and how many of the last were refused in a row.
    failures: usize,
    refusals: usize,
    next_attempt: Instant,
    /// When the peer's machine last showed that it is there.
    last_heard: Instant,
    /// How long a connection may be silent while there are other addresses to try.
    patience: Duration,
}

impl Dial {
    pub fn new(callee: Callee, own_pe: usize, link_timeout: Duration) -> Self {
        let now = Instant::now();
        Self {
            callee,
            own_pe,
            link_timeout,
            attempt: None,
            failures: 0,
            refusals: 0,
            next_attempt: now,
            last_heard: now,
            patience: PER_ADDRESS,
        }
    }

    /// Goes on, after an event or because time has passed. It returns the socket once both ends
    /// have proved themselves. An error is final.
    pub fn advance(
        &mut self,
        registry: &Registry,
        mut readiness: Option<Readiness>,
    ) -> io::Result<Option<Socket>> {
        let count = self.callee.addresses.len();
        if count == 0 {
            return Err(io::Error::other("it has no address that leads off this machine"));
        }
        loop {
            let (address, now) = (self.callee.addresses[self.failures % count], Instant::now());
            let error = match self.try_address(address, registry, readiness.take(), now) {
                Ok(socket) => return Ok(socket),
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(error),
                Err(error) => io::Error::new(error.kind(), format!("{address}: {error}")),
            };
            log::debug!("PE {} could not connect to {error}", self.own_pe);
            // A PE listens for as long as it lives, so one that refuses at every address has gone.
            let is_refusal =
                matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::InvalidData);
            self.refusals = if is_refusal { self.refusals + 1 } else { 0 };
            self.failures += 1;
            self.attempt = None;
            if self.failures.is_multiple_of(count) {
                self.next_attempt = now + BETWEEN_ROUNDS;
            }
            if self.refusals == count || now - self.last_heard >= self.link_timeout {
                return Err(error);
            }
        }
    }

    /// Starts or continues the attempt on `address`. An error ends only that attempt.
    fn try_address(
        &mut self,
        address: SocketAddr,
        registry: &Registry,
        readiness: Option<Readiness>,
        now: Instant,
    ) -> io::Result<Option<Socket>> {
        let Some(Attempt { socket, began, stage }) = &mut self.attempt else {
            if now >= self.next_attempt {
                let mut socket = Socket::connect(address, self.link_timeout)?;
                socket.register(registry, self.callee.token)?;
                let stage = Stage::Challenge(Arriving::zeroed());
                self.attempt = Some(Attempt { socket, began: now, stage });
            }
            return Ok(None);
        };
        readiness.inspect(|&readiness| socket.note(readiness));
        if let Stage::Challenge(arriving) = stage
            && let Some(Challenge { protocol, nonce }) = arriving.receive(socket)?
        {
            if protocol != PROTOCOL {
                return Err(malformed("another program listens there"));
            }
            self.last_heard = now;
            let hello = self.callee.key.hello(&nonce, self.own_pe)?;
            handshake::send(socket, &hello)?;
            *stage = Stage::Welcome(nonce, hello, Arriving::zeroed());
        }
        if let Stage::Welcome(challenge, hello, arriving) = stage
            && let Some(proof) = arriving.receive(socket)?
        {
            if !self.callee.key.is_welcome(challenge, hello, &proof) {
                return Err(malformed("what listens there does not hold this job's secret"));
            }
            return Ok(self.attempt.take().map(|attempt| attempt.socket));
        }
        let has_expired = if !socket.is_connected() {
            now - *began >= PER_ADDRESS || now - self.last_heard >= self.link_timeout
        } else if socket.is_cut(self.link_timeout) {
            self.last_heard = now.checked_sub(self.link_timeout).unwrap_or(self.last_heard);
            true
        } else {
            // The peer may be stopped or busy, for however long. But the address may also lead to
            // another machine, so the others get their turn, with ever more patience.
            self.last_heard = now;
            let moves_on = self.callee.addresses.len() > 1 && now - *began >= self.patience;
            self.patience *= if moves_on { 2 } else { 1 };
            moves_on
        };
        if has_expired { Err(ErrorKind::TimedOut.into()) } else { Ok(None) }
    }
}
