//! Waiting on several descriptors at once.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::deadline::Deadline;

/// The descriptors of one wait.
#[derive(Default)]
pub struct Poll<'a>(Vec<PollFd<'a>>);

/// The descriptors that ended a wait.
pub struct Ready(BTreeSet<RawFd>);

impl<'a> Poll<'a> {
    /// Waits for something to read on each of `sources`, or for its end.
    pub fn read<F: AsFd + 'a>(&mut self, sources: impl IntoIterator<Item = &'a F>) -> &mut Self {
        self.0.extend(sources.into_iter().map(|source| PollFd::new(source, PollFlags::IN)));
        self
    }

    /// Waits for room to write on each of `sinks`.
    pub fn write<F: AsFd + 'a>(&mut self, sinks: impl IntoIterator<Item = &'a F>) -> &mut Self {
        self.0.extend(sinks.into_iter().map(|sink| PollFd::new(sink, PollFlags::OUT)));
        self
    }

    /// Waits for up to `limit`. A signal only cuts the wait short.
    pub fn wait(&mut self, limit: Duration) -> io::Result<Ready> {
        match rustix::event::poll(&mut self.0, limit.try_into().ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let ready = self.0.iter().filter(|polled| !polled.revents().is_empty());
        Ok(Ready(ready.map(|polled| polled.as_fd().as_raw_fd()).collect()))
    }
}

impl Ready {
    pub fn has(&self, source: impl AsFd) -> bool {
        self.0.contains(&source.as_fd().as_raw_fd())
    }
}

/// Waits for `event` on one descriptor.
pub fn await_event(source: impl AsFd, event: PollFlags, deadline: &Deadline) -> io::Result<()> {
    while !Poll(vec![PollFd::new(&source, event)]).wait(deadline.next_look())?.has(&source) {
        if deadline.has_passed() {
            return Err(io::ErrorKind::TimedOut.into());
        }
    }
    Ok(())
}
