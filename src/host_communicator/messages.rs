//! Sends and receives that go on in the background.
//!
//! A thread that waits for one request moves all of them on. While none waits, the communicator's
//! own thread does.

use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use farput_core::{Awaited, Loss};

use super::matching::{Matcher, Posted, Transfer, check_peer};
use super::pipes::{Header, Pipes, Rings};
use crate::error::could_not;
use crate::liveness::lock;
use crate::{Error, Result};

/// How long the background thread leaves requests alone. Most are waited for at once.
const DELAY: Duration = Duration::from_micros(500);

/// After this long with no news, the background thread looks for members that have gone.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

#[derive(Debug)]
struct Shared {
    rings: Arc<Rings>,
    matcher: Mutex<Matcher>,
    /// How many of the program's threads are waiting for a request.
    waiters: AtomicUsize,
    is_closed: AtomicBool,
}

impl Shared {
    /// Moves requests on until none can, or `is_enough`. Returns the news from before the last look.
    fn advance(&self, is_enough: impl Fn() -> bool) -> u64 {
        loop {
            let seen = self.rings.news();
            if is_enough() || !lock(&self.matcher).step() {
                return seen;
            }
        }
    }

    fn run_in_background(&self) {
        let (rings, is_closed) = (&self.rings, || self.is_closed.load(Acquire));
        let is_relieved = || is_closed() || self.waiters.load(Acquire) > 0;
        let awaited = Awaited::Completion { pe: rings.pes[rings.rank] };
        while !is_closed() {
            if lock(&self.matcher).is_idle() {
                std::thread::park();
            }
            std::thread::sleep(DELAY);
            loop {
                let seen = self.advance(is_relieved);
                if is_relieved() || lock(&self.matcher).is_idle() {
                    break;
                }
                // This wait must not time out, which would count against the PE as it leaves.
                let began = Instant::now();
                let goes_on = || !is_relieved() && began.elapsed() < LOOK_AGAIN;
                let waited = rings
                    .wait(rings.context().within(None), seen, || Ok(goes_on().then_some(awaited)));
                // The requests that an error concerns get it in the next step.
                if waited.is_err() {
                    break;
                }
            }
        }
    }
}

#[derive(Debug)]
pub struct Messages {
    shared: Arc<Shared>,
    /// It starts with the first request.
    thread: OnceLock<Result<JoinHandle<()>>>,
}

impl Messages {
    pub fn new(pipes: Pipes) -> Self {
        let (rings, matcher) = (pipes.rings.clone(), Mutex::new(Matcher::new(pipes)));
        let (waiters, is_closed) = Default::default();
        Self {
            shared: Arc::new(Shared { rings, matcher, waiters, is_closed }),
            thread: OnceLock::new(),
        }
    }

    pub fn send<B>(&self, data: B, rank: usize, tag: u64) -> Result<Request<B>>
    where
        B: AsRef<[u8]> + Send + 'static,
    {
        let header = Header { label: tag, len: data.as_ref().len() };
        let (buffer, outcome) = (Mutex::new(data), OnceLock::new());
        let slot = Slot { buffer, read: B::as_ref, write: |_| &mut [], outcome };
        self.post(slot, (Some(rank), header), |matcher, send| matcher.post_send(rank, send))
    }

    pub fn receive<B>(&self, mut buffer: B, rank: Option<usize>, tag: u64) -> Result<Request<B>>
    where
        B: AsMut<[u8]> + Send + 'static,
    {
        let header = Header { label: tag, len: buffer.as_mut().len() };
        let (buffer, outcome) = (Mutex::new(buffer), OnceLock::new());
        let slot = Slot { buffer, read: |_| &[], write: B::as_mut, outcome };
        self.post(slot, (rank, header), Matcher::post_receive)
    }

    fn post<B: Send + 'static>(
        &self,
        slot: Slot<B>,
        (rank, header): (Option<usize>, Header),
        post: impl FnOnce(&mut Matcher, Posted),
    ) -> Result<Request<B>> {
        let thread = self.thread.get_or_init(|| {
            let shared = self.shared.clone();
            farput_os::thread::spawn("farput-messages", move || shared.run_in_background())
                .map_err(could_not("start the thread that moves messages", Loss::Call))
        });
        let (thread, slot) = (thread.as_ref().map_err(|&error| error)?, Arc::new(slot));
        post(&mut lock(&self.shared.matcher), Posted { transfer: slot.clone(), header, rank });
        if slot.outcome.get().is_none() {
            // The thread that moves requests on may be waiting for news of others.
            self.shared.rings.announce();
            thread.thread().unpark();
        }
        Ok(Request { shared: self.shared.clone(), slot, rank })
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Release);
        if let Some(Ok(thread)) = self.thread.get() {
            thread.thread().unpark();
        }
    }
}

/// A request's buffer, the way to its bytes, and how the request has ended.
struct Slot<B> {
    buffer: Mutex<B>,
    read: fn(&B) -> &[u8],
    write: fn(&mut B) -> &mut [u8],
    outcome: OnceLock<Result<usize>>,
}

impl<B: Send> Transfer for Slot<B> {
    fn read(&self, with: &mut dyn FnMut(&[u8])) {
        with((self.read)(&lock(&self.buffer)));
    }

    fn write(&self, with: &mut dyn FnMut(&mut [u8])) {
        with((self.write)(&mut lock(&self.buffer)));
    }

    fn outcome(&self) -> &OnceLock<Result<usize>> {
        &self.outcome
    }
}

impl<B> fmt::Debug for Slot<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.outcome.fmt(f)
    }
}

/// A send or a receive that has begun. It goes on if this is dropped, for as long
/// as the communicator lasts.
#[derive(Debug)]
pub struct Request<B> {
    shared: Arc<Shared>,
    slot: Arc<Slot<B>>,
    rank: Option<usize>,
}

impl<B> Request<B> {
    /// What [`wait`](Self::wait) would return, if the request has ended.
    pub fn outcome(&self) -> Option<Result<usize>> {
        self.slot.outcome.get().copied()
    }

    /// Waits until it has ended, and returns the other member's rank. With no `timeout`, the job's
    /// applies. After a timeout the request goes on, and may be waited for again.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<usize> {
        self.shared.waiters.fetch_add(1, AcqRel);
        let outcome = self.wait_within(timeout);
        self.shared.waiters.fetch_sub(1, AcqRel);
        match (outcome, timeout) {
            (Err(Error::Timeout { awaited, .. }), Some(after)) => {
                Err(Error::Timeout { awaited, after })
            }
            _ => outcome,
        }
    }

    fn wait_within(&self, timeout: Option<Duration>) -> Result<usize> {
        let (rings, limit) = (&self.shared.rings, timeout.map(|timeout| (timeout, Instant::now())));
        let awaited = Awaited::Completion { pe: rings.pes[self.rank.unwrap_or(rings.rank)] };
        loop {
            let seen = self.shared.advance(|| self.outcome().is_some());
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
            // If the other member has gone, the next step ends the request.
            let goes_on = || self.outcome().is_none() && check_peer(rings, self.rank).is_ok();
            // News of other requests must not start the caller's timeout again.
            let left = limit.map(|(timeout, began)| timeout.saturating_sub(began.elapsed()));
            let context = left.map_or(rings.context(), |left| rings.context().within(left));
            rings.wait(context, seen, || Ok(goes_on().then_some(awaited)))?;
        }
    }

    /// The buffer, for use after the request has ended.
    pub fn buffer(&self) -> MutexGuard<'_, B> {
        lock(&self.slot.buffer)
    }
}
