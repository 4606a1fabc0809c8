//! The listening socket, and the connections that others have made to it.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use mio::Registry;

use crate::handshake::{self, Arriving, Challenge, Hello, Key, Nonce, PROTOCOL};
use crate::responder::Responder;
use crate::segments::Segments;
use crate::socket::{Readiness, Socket, Source};

/// The most callers that have yet to prove themselves. One more drops the oldest, and a PE that is
/// dropped so calls again.
pub const UNPROVEN_CALLERS: usize = 128;

/// How long an unproven caller may keep a descriptor that another is waiting for.
const TIME_TO_PROVE: Duration = Duration::from_secs(2);

/// How many callers are accepted before other connections have a turn.
const ACCEPTS_PER_TURN: usize = 16;

enum Standing {
    Unproven { challenge: Nonce, hello: Arriving<Hello> },
    Member { pe: usize, responder: Responder },
}

struct Caller {
    socket: Socket,
    standing: Standing,
}

pub struct Listener {
    socket: Socket,
    key: Key,
    link_timeout: Duration,
    callers: Vec<Option<Caller>>,
    /// Indices into `callers`: those that are free, and the unproven, in order of their arrival.
    free: Vec<usize>,
    unproven: VecDeque<(usize, Instant)>,
    /// Since when there has been no descriptor for the next caller.
    starved_since: Option<Instant>,
}

impl Listener {
    pub fn new(socket: Socket, key: Key, link_timeout: Duration) -> Self {
        let (callers, free, unproven) = Default::default();
        Self { socket, key, link_timeout, callers, free, unproven, starved_since: None }
    }

    /// For how long callers have been kept waiting by the limit on open files, if they are.
    #[inline]
    pub fn starved_for(&self) -> Option<Duration> {
        self.starved_since.map(|since| since.elapsed())
    }

    /// Accepts and challenges some of the callers that are waiting.
    pub fn accept(&mut self, registry: &Registry) -> io::Result<()> {
        for _ in 0..ACCEPTS_PER_TURN {
            let accepted = self.socket.accept(self.link_timeout);
            match accepted.and_then(|socket| self.challenge(socket, registry)) {
                Ok(()) => self.starved_since = None,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.starved_since = None;
                    return Ok(());
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    self.note_lack_of_descriptors();
                    return Ok(());
                }
                // This may be the caller's doing, so it must not end the job.
                Err(error) => log::debug!("could not accept a caller: {error}"),
            }
        }
        self.socket.ask_again(registry)
    }

    /// The engine's periodic check tries again for as long as a caller is kept waiting.
    fn note_lack_of_descriptors(&mut self) {
        // Linux refuses for want of a descriptor even if nobody is calling.
        let since = self.starved_since.unwrap_or_else(Instant::now);
        self.starved_since = self.socket.has_caller().then_some(since);
        if let Some(&(oldest, accepted)) = self.unproven.front()
            && self.starved_since.is_some()
            && accepted.elapsed() >= TIME_TO_PROVE
        {
            self.drop_caller(oldest);
        }
    }

    fn challenge(&mut self, mut socket: Socket, registry: &Registry) -> io::Result<()> {
        if self.unproven.len() == UNPROVEN_CALLERS {
            self.drop_caller(self.unproven[0].0);
        }
        let nonce = handshake::random()?;
        handshake::send(&mut socket, &Challenge { protocol: PROTOCOL, nonce })?;
        let index = self.free.last().copied().unwrap_or(self.callers.len());
        socket.register(registry, Source::Caller(index).token())?;
        if self.free.pop().is_none() {
            self.callers.push(None);
        }
        let standing = Standing::Unproven { challenge: nonce, hello: Arriving::zeroed() };
        self.callers[index] = Some(Caller { socket, standing });
        self.unproven.push_back((index, Instant::now()));
        Ok(())
    }

    /// Gives a caller its turn, and says whether any bytes moved. One that has hung up or broken
    /// the protocol is dropped.
    pub fn serve(
        &mut self,
        index: usize,
        readiness: Readiness,
        segments: &Segments,
        registry: &Registry,
    ) -> bool {
        let error = match self.try_serve(index, readiness, segments, registry) {
            Ok(has_moved) => return has_moved,
            Err(error) => error,
        };
        if let Some(Caller { standing: Standing::Member { pe, .. }, .. }) = self.callers[index]
            && error.kind() == io::ErrorKind::InvalidData
        {
            log::warn!("closed the connection from PE {pe}, which sent {error}");
        }
        self.drop_caller(index);
        false
    }

    fn try_serve(
        &mut self,
        index: usize,
        readiness: Readiness,
        segments: &Segments,
        registry: &Registry,
    ) -> io::Result<bool> {
        let Some(Caller { socket, standing }) = &mut self.callers[index] else { return Ok(false) };
        socket.note(readiness);
        if let Standing::Unproven { challenge, hello } = standing
            && let Some(hello) = hello.receive(socket)?
        {
            // A wrong proof tells the caller that it has the wrong secret, and need not try again.
            let welcome = self.key.welcome(challenge, &hello);
            handshake::send(socket, &welcome.unwrap_or_default())?;
            if welcome.is_none() {
                log::warn!("refused a caller that does not hold this job's secret");
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            let pe = u32::from_le_bytes(hello.pe) as usize;
            *standing = Standing::Member { pe, responder: Responder::default() };
            self.unproven.retain(|&(other, _)| other != index);
        }
        if let Standing::Member { responder, .. } = standing {
            responder.serve(socket, segments)?;
        }
        socket.end_turn(registry)
    }

    /// Drops the callers whose machines have been silent for `limit`, and returns the PEs among them.
    pub fn drop_cut(&mut self, limit: Duration) -> Vec<usize> {
        let mut pes = Vec::new();
        for index in 0..self.callers.len() {
            if let Some(caller) = self.callers[index].as_ref().filter(|c| c.socket.is_cut(limit)) {
                if let Standing::Member { pe, .. } = caller.standing {
                    pes.push(pe);
                }
                self.drop_caller(index);
            }
        }
        pes
    }

    fn drop_caller(&mut self, index: usize) {
        self.callers[index] = None;
        self.unproven.retain(|&(other, _)| other != index);
        self.free.push(index);
    }
}
