//! What a transport and its endpoints share.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use farput_core::{Completion, Error, Region, Result};
use farput_os::clock::Moment;
use parking_lot::Mutex;

use super::calls::Calls;
use super::communicator::Communicator;
use super::engine::Engine;
use super::open::Open;
use super::turn::{GiveUp, Guard, Guarded};

#[derive(Debug)]
pub(super) struct Shared {
    pub ranks: Communicator,
    pub engine: Guarded<Engine>,
    /// Whether MPI's atomics are used. If not, the core has the target's CPU execute atomics.
    pub atomics: bool,
    pub reaches_gpus: bool,
    pub has_deadlines: AtomicBool,
    /// The segments that could not be detached, since the worker was inside MPI.
    pub kept: Mutex<Vec<Region>>,
    /// The result of closing, once it has been tried.
    pub closed: Mutex<Option<Result<()>>>,
}

impl Shared {
    /// Runs `action` on the engine's calls, once the worker is idle.
    pub fn with_calls<T>(&self, action: impl FnOnce(&mut Calls) -> Result<T>) -> Result<T> {
        let turn = Guard::idle(&self.ranks.too_long())?;
        action(self.engine.get(&turn).idle_calls(&turn)?)
    }
}

impl Open for Shared {
    fn send_held(&self, turn: &Guard) -> Result<bool> {
        self.engine.get(turn).send_held(turn)
    }

    fn close(&self, give_up: GiveUp<'_>) -> Result<()> {
        let began = Moment::now();
        // Never blocks on this lock for good: another closing thread may hold it while it waits for
        // the turn, which this thread may have.
        let mut closed = loop {
            match self.closed.try_lock_for(Duration::from_millis(10)) {
                Some(closed) => break closed,
                None if give_up(began.elapsed()) => return Err(Error::Stopped),
                None => {}
            }
        };
        *closed.get_or_insert_with(|| {
            // Peers may need operations that MPI has buffered before they can finish.
            while !self.send_held(&Guard::idle(&|_| give_up(began.elapsed()))?)? {
                if give_up(began.elapsed()) {
                    return Err(Error::Stopped);
                }
            }
            self.ranks.together(&|_| give_up(began.elapsed()), |turn| {
                let (mut calls, ranks) = (self.engine.get(turn).close(turn)?, self.ranks.handle());
                self.ranks.on_worker(turn, move || {
                    // SAFETY: the worker may call MPI, and the engine has checked that no operation
                    // uses a caller's buffer.
                    unsafe {
                        calls.make_queued()?;
                        (0..calls.traffic.len())
                            .try_for_each(|pe| calls.flush(pe, Completion::Remote))?;
                    }
                    let windows = std::mem::take(&mut calls.windows);
                    windows.into_iter().flatten().try_for_each(|window| window.free(ranks))
                })
            })
        })
    }
}
