//! A short question to a running peer, for a transport that connects on first use.

use std::sync::{Arc, Mutex};

use farput_core::{Error, Result};

use crate::call::{Answer, Call, Directory, FOR_REQUEST};
use crate::deadline::Deadline;
use crate::liveness::lock;
use crate::wire::frame::Frame;
use crate::wire::{Arrival, Connection};

type Handler = Arc<dyn Fn(usize, &[u8]) -> Vec<u8> + Send + Sync>;

/// Sends requests to the job's PEs, and answers theirs. Each takes a connection of its own, for as
/// long as it is under way.
#[derive(Clone)]
pub struct Requests {
    directory: Arc<Directory>,
    handler: Arc<Mutex<Option<Handler>>>,
}

/// A request that is under way. It makes progress only while it is [polled](Self::poll).
pub struct Request {
    call: Call,
    connection: Option<Connection>,
}

impl Requests {
    pub(crate) fn new(directory: Arc<Directory>) -> Self {
        Self { directory, handler: Arc::default() }
    }

    /// From now on, answers each request with what `handler` makes of its sender and its bytes. The
    /// handler runs on the thread that listens for news of peers, so it must not wait for a PE.
    pub fn serve(&self, handler: impl Fn(usize, &[u8]) -> Vec<u8> + Send + Sync + 'static) {
        *lock(&self.handler) = Some(Arc::new(handler));
    }

    /// Starts a request of at most 512 bytes to `pe`, which may be this PE.
    pub fn send(&self, pe: usize, request: &[u8]) -> Request {
        Request {
            call: self.directory.call(pe, &[FOR_REQUEST, request].concat()),
            connection: None,
        }
    }

    pub(crate) fn answer(&self, Arrival { rank, body, connection }: Arrival) {
        let handler = lock(&self.handler).clone();
        if let Some((handler, request)) = handler.zip(body.strip_prefix(FOR_REQUEST)) {
            let answer = Frame::Part { bytes: handler(rank, request), is_last: true };
            // If it fails, the sender finds the connection closed.
            let _ = connection.send(&answer, &Deadline::now());
        }
    }
}

impl Request {
    /// The answer, once it has come. A peer that is stopped gives it when it goes on. One that has
    /// gone, cannot be reached or serves no requests gives `PeerFailed`. It never waits.
    pub fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        let failed = Error::PeerFailed { pe: self.call.pe };
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => match self.call.advance()? {
                Answer::Connected(connection) => none.insert(connection),
                Answer::NotYet if !self.call.is_unreachable() => return Ok(None),
                Answer::NotYet | Answer::Refused => return Err(failed),
            },
        };
        match connection.receive() {
            Ok(None) => Ok(None),
            Ok(Some(Frame::Part { bytes, .. })) => Ok(Some(bytes)),
            _ => Err(failed),
        }
    }
}

impl std::fmt::Debug for Requests {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Requests").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").field("pe", &self.call.pe).finish_non_exhaustive()
    }
}
