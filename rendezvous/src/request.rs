//! A short question to a running peer, for a transport that connects on first use or for a survey.

use std::sync::{Arc, Mutex};

use farput_core::{Error, Result};

use crate::call::{Answer, Call, Directory, FOR_REQUEST};
use crate::deadline::Deadline;
use crate::liveness::lock;
use crate::wire::frame::Frame;
use crate::wire::{Arrival, Connection};

type Handler = Arc<dyn Fn(usize, &[u8]) -> Option<Vec<u8>> + Send + Sync>;

/// Who answers a request. It is the request's first byte.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Transport,
    Survey,
    /// Asks for the process of the PE in the request, if that is stopped.
    IsStopped,
}

/// Sends requests to the job's PEs, and answers theirs. Each takes a connection of its own, for as
/// long as it is under way.
#[derive(Clone)]
pub struct Requests {
    pub(crate) directory: Arc<Directory>,
    /// One for each [`Topic`].
    handlers: Arc<Mutex<[Option<Handler>; 3]>>,
}

/// A request that is under way. It makes progress only while it is [polled](Self::poll).
pub struct Request {
    call: Call,
    connection: Option<Connection>,
}

impl Requests {
    pub(crate) fn new(directory: Arc<Directory>) -> Self {
        let requests = Self { directory: directory.clone(), handlers: Arc::default() };
        requests.serve_topic(Topic::IsStopped, move |_, pe| {
            let process = directory.stopped_process(usize::from_le_bytes(pe.try_into().ok()?))?;
            Some(process.to_le_bytes().into())
        });
        requests
    }

    /// From now on, answers each request with what `handler` makes of its sender and its bytes. The
    /// handler runs on the thread that listens for news of peers, so it must not wait for a PE.
    pub fn serve(&self, handler: impl Fn(usize, &[u8]) -> Vec<u8> + Send + Sync + 'static) {
        self.serve_topic(Topic::Transport, move |pe, request| Some(handler(pe, request)));
    }

    pub(crate) fn serve_topic(
        &self,
        topic: Topic,
        handler: impl Fn(usize, &[u8]) -> Option<Vec<u8>> + Send + Sync + 'static,
    ) {
        lock(&self.handlers)[topic as usize] = Some(Arc::new(handler));
    }

    /// Starts a request of at most 512 bytes to `pe`, which may be this PE.
    pub fn send(&self, pe: usize, request: &[u8]) -> Request {
        self.send_on(Topic::Transport, pe, request)
    }

    pub(crate) fn send_on(&self, topic: Topic, pe: usize, request: &[u8]) -> Request {
        Request {
            call: self.directory.call(pe, &[FOR_REQUEST, &[topic as u8], request].concat()),
            connection: None,
        }
    }

    pub(crate) fn answer(&self, Arrival { rank, body, connection }: Arrival) {
        let Some([topic, request @ ..]) = body.strip_prefix(FOR_REQUEST) else { return };
        let handler = lock(&self.handlers).get(usize::from(*topic)).cloned().flatten();
        if let Some(bytes) = handler.and_then(|handler| handler(rank, request)) {
            let answer = Frame::Part { bytes, is_last: true };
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
