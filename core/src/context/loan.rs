//! Lending the caller's memory to operations, and getting it back when they take too long.

use core::ops::Range;
use core::time::Duration;

use super::Context;
use super::task::Task;
use crate::wait::Stopwatch;
use crate::{Awaited, Completion, Error, Peers, Result};

/// How long a peer may keep a buffer after the deadline, before it counts as failed.
const GRACE: Duration = Duration::from_secs(5);

/// Memory of the caller's that operations on `peers` may be using. Dropping this waits until it is
/// free, since it is about to go.
pub(crate) struct Loan<'a> {
    context: Context<'a>,
    peers: Peers,
    /// Its addresses, if it is one buffer.
    buffer: Option<Range<usize>>,
}

impl<'a> Loan<'a> {
    #[inline(always)]
    pub(crate) fn new(context: Context<'a>, peers: Peers, buffer: Option<Range<usize>>) -> Self {
        Self { context, peers, buffer }
    }

    /// Runs `body`, and waits until the memory is free. However this ends, nothing touches the
    /// memory afterwards.
    pub(crate) fn block<T>(self, body: impl AsyncFnOnce(&Task<'a>) -> Result<T>) -> Result<T> {
        let (context, peers) = (self.context, self.peers);
        let ended = context.block(async |task| {
            let outcome = body(task).await;
            let flushed = task.flush(peers, Completion::Local).await;
            Ok(outcome.and_then(|value| flushed.map(|()| value)))
        });
        // Only a timeout or a failure of progress ends `block` with operations in flight.
        let lost = if ended.is_err() { self.recover() } else { None };
        core::mem::forget(self);
        match (ended, lost) {
            (Err(Error::Timeout { after, .. }), Some(pe)) => {
                Err(Error::Timeout { awaited: Awaited::Transfer { pe }, after })
            }
            (ended, _) => ended?.map_err(|error| context.world.report(error)),
        }
    }

    /// Waits until the memory is free. Returns a peer that had to be given up for that.
    #[cold]
    fn recover(&self) -> Option<usize> {
        let Context { world, state, .. } = self.context;
        let no_unwinding = NoUnwinding;
        let (ticket, mut lost) = (state.locked(|shared| shared.link.last()), None);
        for pe in (0..world.size()).filter(|&pe| self.peers.contains(pe)) {
            let is_free = || {
                state.locked(|shared| {
                    shared.link.try_release_buffer(world, pe, ticket, &self.buffer)
                })
            };
            let (mut stopwatch, mut rounds) = (Stopwatch::default(), 0_u32);
            while !is_free() {
                // Links abandon what they have in flight to a peer that is marked gone.
                if stopwatch.read(world.wait.now()) >= GRACE
                    && pe != world.pe()
                    && !world.is_gone(pe)
                {
                    world.mark_gone(pe);
                    lost = lost.or(Some(pe));
                }
                // The call is failing already, and the link reports its own errors to `is_free`.
                let _ = self.context.progress();
                world.wait.pause(rounds);
                rounds = rounds.saturating_add(1);
            }
        }
        core::mem::forget(no_unwinding);
        lost
    }
}

impl Context<'_> {
    /// Makes a timeout say so if its future's loan had to give the peer up as it was dropped.
    #[cold]
    pub(crate) fn blame_transfer(&self, error: Error) -> Error {
        match error {
            Error::Timeout { awaited: Awaited::Completion { pe }, after }
                if self.world.is_gone(pe) =>
            {
                Error::Timeout { awaited: Awaited::Transfer { pe }, after }
            }
            other => other,
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.recover();
    }
}

/// Turns a panic into an abort, by a second panic, where unwinding would free a lent buffer.
struct NoUnwinding;

impl Drop for NoUnwinding {
    fn drop(&mut self) {
        panic!("a `Wait` or an `Endpoint` panicked while a transport still held a buffer");
    }
}
