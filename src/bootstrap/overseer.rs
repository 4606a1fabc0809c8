//! What `farput run` and its PEs tell each other, through local datagram sockets.
//!
//! Only the launcher sees a PE end before it has called anyone, and only the PEs know which of
//! several failures caused the others.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::wire::{Address, digest, random};

fn address(job: &str, topic: &[u8]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(Address::Local(digest(&[job.as_bytes(), topic])).to_string())
}

fn reach(job: &str, topic: &[u8]) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.connect_addr(&address(job, topic)?)?;
    Ok(socket)
}

const FAILURES: &[u8] = b"failures";

/// Whether the launcher of `job`, if it has one, says that the process of `pe` has ended.
pub(super) fn has_ended(job: &str, pe: usize) -> bool {
    reach(job, &pe.to_le_bytes()).is_ok()
}

/// Tells the launcher of `job`, if it has one, that `pe` has failed.
pub(super) fn report_failure(job: &str, pe: usize) {
    let _ = reach(job, FAILURES).and_then(|socket| socket.send(&pe.to_le_bytes()));
}

/// The launcher's side.
#[derive(Debug)]
pub struct Overseer {
    job: String,
    failures: UnixDatagram,
    first_failure: Option<usize>,
    /// A socket whose mere name says which PE ended first.
    first_end: Option<UnixDatagram>,
}

impl Overseer {
    /// One for a new job.
    pub fn new() -> io::Result<Self> {
        let job = hex::encode(random::<16>()?);
        let failures = UnixDatagram::bind_addr(&address(&job, FAILURES)?)?;
        failures.set_nonblocking(true)?;
        Ok(Self { job, failures, first_failure: None, first_end: None })
    }

    /// The job's name, for `FARPUT_JOB`.
    pub fn job(&self) -> &str {
        &self.job
    }

    /// Ends the wait of any PE that expects `pe` at start-up, unless `pe` only left because
    /// another failed.
    pub fn note_end(&mut self, pe: usize) -> io::Result<()> {
        if self.first_end.is_none() && self.first_failure().is_none_or(|failed| failed == pe) {
            self.first_end =
                Some(UnixDatagram::bind_addr(&address(&self.job, &pe.to_le_bytes())?)?);
        }
        Ok(())
    }

    /// The first PE that a peer saw fail.
    pub fn first_failure(&mut self) -> Option<usize> {
        let mut bytes = [0; size_of::<usize>()];
        if self.first_failure.is_none() && self.failures.recv(&mut bytes).is_ok() {
            self.first_failure = Some(usize::from_le_bytes(bytes));
        }
        self.first_failure
    }
}
