//! Waits for protocols that are built above the core.

use core::ops::ControlFlow;

use super::Doorbell;
use crate::{Awaited, CallKind, Context, Result};

impl Context<'_> {
    /// Calls `poll` until it breaks with a value or gives an error. Each time that it continues, it
    /// says what it is waiting for, which a timeout then names.
    ///
    /// The transport runs meanwhile. A long wait may sleep for 10 ms between polls, so a peer that
    /// has written what `poll` looks for calls [`wake`](Self::wake).
    pub fn wait_for<T>(
        &self,
        mut poll: impl FnMut() -> Result<ControlFlow<T, Awaited>>,
    ) -> Result<T> {
        self.block(async |task| {
            task.begin(CallKind::WaitFor);
            let step = || match poll()? {
                ControlFlow::Break(value) => Ok(Some(value)),
                ControlFlow::Continue(awaited) => {
                    task.awaited.set(awaited);
                    task.sleeper.expect(doorbell_of(self.pe()));
                    Ok(None)
                }
            };
            task.until(step).await
        })
    }

    /// Has `pe`'s threads in [`wait_for`](Self::wait_for) poll again, after a put or a store to it.
    #[inline]
    pub fn wake(&self, pe: usize) {
        if pe < self.size() {
            self.world.ring(doorbell_of(pe));
        }
    }

    /// `Ok` unless `pe` has failed, has left or is finishing, so that it will write nothing more.
    #[inline]
    pub fn check_active(&self, pe: usize) -> Result<()> {
        let outcome =
            self.world.check_pe(pe).and_then(|()| self.world.absence(pe).map_or(Ok(()), Err));
        outcome.map_err(|error| self.world.report(error))
    }
}

/// These waits may be for several peers at once, so all of those ring the same doorbell.
fn doorbell_of(pe: usize) -> Doorbell {
    Doorbell::of_message(pe, pe)
}
