//! Who polls the connections.
//!
//! A thread that waits for anything polls them itself, which is fastest. The service thread sleeps
//! on them, and so serves peers while the PE computes. But a thread that sleeps on a socket is woken
//! by each message, even by one that another thread takes first. So while traffic keeps coming and
//! the program's threads keep polling, the service thread *stands by*: it sleeps on the clock, and
//! takes over again at the first look that finds nobody polling.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use farput_core::{Error, Result};
use farput_os::descriptor::{self, Unforked, fork_depth};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::retry_on_intr;

use crate::engine::Engine;
use crate::lock::{Guard, Lock};

/// How often a service thread that stands by looks. A request that comes just as the PE begins to
/// compute waits for this long.
const STAND_BY: Duration = Duration::from_micros(500);

/// How many polls in a row must find traffic before the service thread stands by.
const STREAK: u32 = 8;

/// A PE that was active this recently is polling.
const POLLING: Duration = Duration::from_micros(40);

/// How often a thread that only starts operations polls too.
const STREAMING_PERIOD: Duration = Duration::from_micros(200);

/// What the program's threads and the service thread share. The atomics only decide who polls, so
/// they need no ordering: the lock protects all the data.
pub struct Shared {
    engine: Lock<Engine>,
    epoch: Instant,
    /// When a program's thread last polled, and when it last polled or streamed requests, in
    /// nanoseconds since `epoch`.
    last_poll: AtomicU64,
    last_active: AtomicU64,
    /// How many polls in a row have found traffic while a program's thread was polling.
    streak: AtomicU32,
    /// Whether the service thread must take a turn even if it would stand by.
    is_summoned: AtomicBool,
    is_stopping: AtomicBool,
    wakeup: Unforked,
    fork_depth: u32,
}

impl Shared {
    pub fn new(engine: Engine) -> io::Result<Self> {
        let open = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self {
            engine: Lock::new(engine),
            epoch: Instant::now(),
            last_poll: 0.into(),
            last_active: 0.into(),
            streak: 0.into(),
            is_summoned: false.into(),
            is_stopping: false.into(),
            wakeup: Unforked::new(|| descriptor::open(open))?,
            fork_depth: fork_depth(),
        })
    }

    /// Whether this is a forked child's copy. A thread that the child lacks may hold the lock, and
    /// a poll would take the parent's events.
    #[inline]
    pub fn is_forked(&self) -> bool {
        fork_depth() != self.fork_depth
    }

    #[inline]
    pub fn lock(&self) -> Result<Guard<'_, Engine>> {
        if self.is_forked() {
            return Err(Error::Invalid { rule: "a forked child cannot use its parent's job" });
        }
        Ok(self.engine.lock())
    }

    /// The engine, unless another thread has it or is waiting for it.
    #[inline]
    pub fn lock_if_free(&self) -> Option<Guard<'_, Engine>> {
        if self.is_forked() { None } else { self.engine.lock_if_free() }
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    /// Whether a program's thread is polling. One that is moving a large transfer keeps the lock for
    /// longer than the time between two polls.
    fn is_polled(&self) -> bool {
        let limit = if self.engine.is_held() { 2 * STAND_BY } else { POLLING };
        self.now().saturating_sub(self.last_active.load(Relaxed)) < limit.as_nanos() as u64
    }

    /// Notes that a program's thread would have polled, had the lock been free.
    pub fn note_attempt(&self) {
        self.last_active.store(self.now(), Relaxed);
    }

    /// Polls for one of the program's threads, which is waiting.
    #[inline]
    pub fn poll(&self, engine: &mut Engine) -> Result<()> {
        let now = self.now();
        self.last_poll.store(now, Relaxed);
        self.last_active.store(now, Relaxed);
        engine.end_burst();
        if engine.poll_eagerly()? {
            self.last_active.store(self.now(), Relaxed);
            self.extend_streak(1);
        }
        engine.report_traffic();
        self.summon_if_needed(engine);
        Ok(())
    }

    /// Notes that a thread is starting requests in quick succession. It takes over the polling,
    /// since the service thread would send each few requests by themselves.
    pub fn note_streaming(&self, engine: &mut Engine) {
        let now = self.now();
        self.last_active.store(now, Relaxed);
        self.extend_streak(STREAK);
        if now.saturating_sub(self.last_poll.load(Relaxed)) >= STREAMING_PERIOD.as_nanos() as u64 {
            self.last_poll.store(now, Relaxed);
            // An error shows again at the next wait.
            let _ = engine.poll();
        }
    }

    /// The caller holds the lock.
    fn extend_streak(&self, more: u32) {
        let before = self.streak.load(Relaxed);
        if before < STREAK {
            self.streak.store(before + more, Relaxed);
            if before + more >= STREAK {
                self.wake();
            }
        }
    }

    #[inline]
    pub fn summon_if_needed(&self, engine: &Engine) {
        if engine.needs_check && !self.is_summoned.swap(true, Relaxed) {
            self.wake();
        }
    }

    fn wake(&self) {
        // It fails only if the counter is full, and then the thread has been woken already.
        let _ = retry_on_intr(|| rustix::io::write(&self.wakeup, &1_u64.to_ne_bytes()));
    }

    /// Makes [`serve`](Self::serve) return.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.wake();
    }

    /// The service thread's work.
    pub fn serve(&self) {
        let Ok(descriptor) = self.lock().map(|engine| engine.descriptor()) else { return };
        // SAFETY: the engine keeps its descriptor open for as long as `self` lasts.
        let events = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let mut next_check = Instant::now();
        while !self.is_stopping.load(Relaxed) {
            let (now, is_polled) = (Instant::now(), self.is_polled());
            if self.streak.load(Relaxed) >= STREAK
                && is_polled
                && now < next_check
                && !self.is_summoned.load(Relaxed)
            {
                std::thread::sleep(STAND_BY);
                continue;
            }
            let Ok(mut engine) = self.lock() else { return };
            self.is_summoned.store(false, Relaxed);
            // The program's threads meet an error too, and can report it.
            let has_moved = engine.poll().unwrap_or(false);
            // A full streak starts afresh, so that the next one wakes this thread. Traffic counts
            // whoever takes it, since this thread may displace the very thread that is polling.
            let streak = Some(self.streak.load(Relaxed)).filter(|&s| s < STREAK).unwrap_or(0);
            let streak = if is_polled { streak + u32::from(has_moved) } else { 0 };
            self.streak.store(streak, Relaxed);
            if engine.needs_check || now >= next_check {
                next_check = engine.check_time(now);
            }
            drop(engine);
            if streak < STREAK {
                self.sleep(events, next_check.saturating_duration_since(now));
            }
        }
    }

    /// Sleeps until there are events, this thread is woken, or `limit` has passed.
    fn sleep(&self, events: BorrowedFd<'_>, limit: Duration) {
        let mut awaited = [events, std::os::fd::AsFd::as_fd(&self.wakeup)]
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
        // An error only ends the sleep early.
        let _ = poll(&mut awaited, limit.try_into().ok().as_ref());
        if !awaited[1].revents().is_empty() {
            let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        }
    }
}
