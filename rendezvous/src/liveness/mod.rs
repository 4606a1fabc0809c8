//! Which peers have gone, and how to wait for those that have not.

mod farewell;
mod notice;
mod pause;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use farewell::Farewells;
use farput_core::{Departures, Farewell, PeerState, Wait};
use farput_os::thread::{are_others_stuck, note_waiting};
pub use notice::Notice;
pub use pause::Pause;
use rustix::thread::futex;

/// How long news of a peer's end may take.
const NEWS: Duration = Duration::from_secs(1);

type Listener = Box<dyn Fn() + Send + Sync>;
type Goodbye = Box<dyn FnOnce(Departure) + Send>;
type Announcer = Box<dyn Fn(Notice) + Send>;

/// What a PE tells its peers as it leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Departure {
    pub state: PeerState,
    /// The first peer that it knew to have failed, which may be why it leaves.
    pub cause: Option<usize>,
    /// The status with which it asks all PEs to exit.
    pub exit: Option<i32>,
}

impl Departure {
    /// That of a PE that left without a word.
    pub const DIED: Self = Self { state: PeerState::Failed, cause: None, exit: None };
}

/// One PE's knowledge of its peers.
pub struct Liveness {
    /// Empty while the PE runs.
    gone: Box<[OnceLock<PeerState>]>,
    failures: AtomicUsize,
    first_failure: OnceLock<usize>,
    exit: OnceLock<i32>,
    pause: Pause,
    /// Whether waits only spin and yield.
    awake: AtomicBool,
    left_failed: AtomicBool,
    epoch: Instant,
    /// `None` once this PE has left.
    listeners: Mutex<Option<Vec<Listener>>>,
    goodbye: Mutex<Option<Goodbye>>,
    /// `None` once this PE has left.
    announcer: Mutex<Option<Announcer>>,
    farewells: Farewells,
    passes_on_failure: AtomicBool,
    /// Whether kernels may be running, which can change this PE's variables at any time.
    has_kernels: AtomicBool,
    tell_kernels: OnceLock<Listener>,
    process: u32,
}

/// Locks `mutex` even if a holder panicked: a PE's panic must still reach its peers.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Liveness {
    pub(crate) fn new(size: usize, pause: Pause) -> Self {
        Self {
            gone: (0..size).map(|_| OnceLock::new()).collect(),
            failures: AtomicUsize::new(0),
            first_failure: OnceLock::new(),
            exit: OnceLock::new(),
            pause,
            awake: AtomicBool::new(false),
            left_failed: AtomicBool::new(false),
            epoch: Instant::now(),
            listeners: Mutex::new(Some(Vec::new())),
            goodbye: Mutex::new(None),
            announcer: Mutex::new(None),
            farewells: Farewells::new(size),
            passes_on_failure: AtomicBool::new(false),
            has_kernels: AtomicBool::new(false),
            tell_kernels: OnceLock::new(),
            process: std::process::id(),
        }
    }

    /// Calls `listener` after each peer leaves `Running` or says farewell, and at once if one
    /// already has.
    ///
    /// It runs on another thread, never after [`leave`](Self::leave) has returned, and must not
    /// call `leave` or `on_change`.
    pub fn on_change(&self, listener: Listener) {
        if let Some(listeners) = lock(&self.listeners).as_mut() {
            if self.departures().all > 0 {
                listener();
            }
            listeners.push(listener);
        }
    }

    /// Calls `listener` whenever the program acknowledges a peer's end. Only the first one counts.
    pub fn on_acknowledgement(&self, listener: Listener) {
        self.tell_kernels.get_or_init(|| listener);
    }

    /// Tells the peers that this PE has gone, and stops watching them. Only the first call counts,
    /// and none in a forked child, which does not speak for its parent.
    pub fn leave(&self, state: PeerState) {
        if self.is_forked() {
            return;
        }
        self.left_failed.fetch_or(state == PeerState::Failed, Ordering::Relaxed);
        let listeners = lock(&self.listeners).take();
        drop(listeners);
        lock(&self.announcer).take();
        let goodbye = lock(&self.goodbye).take();
        if let Some(goodbye) = goodbye {
            goodbye(Departure { state, cause: self.first_failure(), exit: self.exit_status() });
        }
    }

    /// Whether this PE is still in the job, so that peers answer it: it has not left, and this is
    /// not a forked child.
    pub fn is_member(&self) -> bool {
        !self.is_forked() && lock(&self.listeners).is_some()
    }

    /// Whether the caller is a forked child of the process that holds this PE.
    pub fn is_forked(&self) -> bool {
        std::process::id() != self.process
    }

    /// The PE that failed first, once the news about `pe` has come, which may only have given up
    /// because of it. A transport can miss a peer before that news arrives.
    pub fn trace(&self, pe: usize) -> Option<usize> {
        let since = Instant::now();
        while self.peer(pe) == PeerState::Running && since.elapsed() < NEWS {
            std::thread::sleep(NEWS / 1000);
        }
        self.first_failure()
    }

    /// Whether this PE has left as failed, or knows of a peer that has.
    pub fn has_any_failed(&self) -> bool {
        self.left_failed.load(Ordering::Relaxed) || self.first_failure().is_some()
    }

    /// True unless this machine's PEs outnumber the cores that they may use.
    pub fn has_own_core(&self) -> bool {
        self.pause.has_own_core()
    }

    /// Keeps waits from sleeping. A wait cannot see that its polls are serving peers, each of whose
    /// operations would take a sleep.
    pub fn stay_awake(&self) {
        self.awake.store(true, Ordering::Relaxed);
    }

    /// Notes that this PE may run kernels from now on.
    pub fn expect_kernels(&self) {
        self.has_kernels.store(true, Ordering::Relaxed);
    }

    /// Sets how [`announce`](Self::announce) and [`leave`](Self::leave) tell the peers.
    pub(crate) fn connect(&self, announcer: Announcer, goodbye: Goodbye) {
        *lock(&self.announcer) = Some(announcer);
        *lock(&self.goodbye) = Some(goodbye);
    }

    /// Tells every peer, unless this PE has left or this is a forked child.
    pub fn announce(&self, notice: Notice) {
        if !self.is_forked() {
            lock(&self.announcer).iter().for_each(|announce| announce(notice));
        }
    }

    /// Tells the peers that this PE is stopping because of `pe`, which has failed or left early.
    pub fn name_cause(&self, pe: usize) {
        if let Some(farewell) = self.farewell(pe).filter(|farewell| farewell.is_early()) {
            self.announce(Notice::Farewell { pe, farewell });
        }
        self.announce(Notice::Cause { pe });
    }

    /// Names `pe` as the cause ahead of time, if this PE has started and has not done so yet.
    pub(crate) fn pass_on_failure(&self, pe: usize) {
        if self.passes_on_failure.swap(false, Ordering::Relaxed) {
            self.name_cause(pe);
        }
    }

    /// Notes that start-up has stopped sending, so that notices cannot get in between its frames.
    pub fn note_started(&self) {
        self.passes_on_failure.store(true, Ordering::Relaxed);
    }

    /// The cause that `pe` has named, whether or not it has stopped.
    pub(crate) fn named_cause(&self, pe: usize) -> Option<usize> {
        self.farewells.named_cause(pe)
    }

    /// Takes in what the peer `from` has announced.
    pub(crate) fn hear(&self, from: usize, notice: Notice) {
        match notice {
            Notice::Cause { pe } => self.farewells.note_cause(from, pe),
            Notice::Farewell { pe, farewell } => {
                if pe == from {
                    self.adopt_cause(pe);
                }
                self.farewells.record(pe, farewell);
                self.tell_listeners();
            }
        }
    }

    /// `pe` is stopping, so the cause that it has named now holds.
    pub(crate) fn adopt_cause(&self, pe: usize) {
        if let Some(cause) = self.farewells.confirm_cause(pe)
            && !self.farewells.of(cause).is_some_and(Farewell::is_early)
        {
            self.record(cause, PeerState::Failed);
        }
    }

    /// Records that a PE has asked all to exit with `status`. The first request counts, and
    /// [`leave`](Self::leave) passes it on, so no peer takes this PE's exit for a new failure.
    pub fn record_exit(&self, status: i32) {
        self.exit.get_or_init(|| status);
    }

    /// The status with which a PE has asked all to exit, if one has.
    pub fn exit_status(&self) -> Option<i32> {
        self.exit.get().copied()
    }

    /// Records that `pe` has gone, unless that is known.
    pub fn record(&self, pe: usize, state: PeerState) {
        let mut is_news = false;
        self.gone[pe].get_or_init(|| {
            is_news = true;
            if state == PeerState::Failed {
                // Whoever sees the state also sees which failure came first.
                self.first_failure.get_or_init(|| pe);
            }
            state
        });
        if !is_news {
            return;
        }
        if state == PeerState::Failed {
            // Release: a waiter that sees the count rise also sees the state.
            self.failures.fetch_add(1, Ordering::Release);
        }
        self.farewells.count(pe);
        self.tell_listeners();
    }

    fn tell_listeners(&self) {
        for listener in lock(&self.listeners).iter().flatten() {
            listener();
        }
    }
}

impl Wait for Liveness {
    #[inline]
    fn pause(&self, rounds: u32) {
        if self.awake.load(Ordering::Relaxed) {
            self.pause.pause_awake(rounds);
        } else {
            self.pause.pause(rounds);
        }
    }

    #[inline]
    fn pause_unless_sleepy(&self, rounds: u32) -> bool {
        if self.awake.load(Ordering::Relaxed) {
            self.pause.pause_awake(rounds);
            return true;
        }
        self.pause.pause_unless_sleepy(rounds)
    }

    fn sleep(&self, word: &AtomicU32, value: u32, limit: Duration) {
        // However it ends, the caller polls again.
        let _ = futex::wait(word, futex::Flags::empty(), value, limit.try_into().ok().as_ref());
    }

    fn wake(&self, word: &AtomicU32) {
        // If it fails, the sleepers wake a little later by themselves.
        let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
    }

    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    #[inline]
    fn peer(&self, pe: usize) -> PeerState {
        self.gone.get(pe).and_then(OnceLock::get).copied().unwrap_or(PeerState::Running)
    }

    #[inline]
    fn failures(&self) -> usize {
        self.failures.load(Ordering::Acquire)
    }

    #[inline]
    fn bad_news(&self) -> usize {
        self.failures() + self.farewells.departures().early
    }

    fn first_failure(&self) -> Option<usize> {
        self.first_failure.get().copied()
    }

    #[inline]
    fn farewell(&self, pe: usize) -> Option<Farewell> {
        // The state is read first, since a farewell comes before it.
        let has_finished = self.peer(pe) == PeerState::Finished;
        self.farewells.of(pe).or(has_finished.then_some(Farewell::Ended))
    }

    #[inline]
    fn departures(&self) -> Departures {
        self.farewells.departures()
    }

    fn cause(&self, pe: usize) -> Option<usize> {
        self.farewells.cause(pe)
    }

    fn is_only_active_thread(&self, has_deadline: bool) -> bool {
        if self.has_kernels.load(Ordering::Relaxed) {
            return false;
        }
        if !has_deadline {
            note_waiting();
        }
        are_others_stuck()
    }

    fn after_acknowledgement(&self) {
        self.tell_kernels.get().inspect(|tell| tell());
    }
}

impl fmt::Debug for Liveness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gone = self.gone.iter().enumerate().filter_map(|(pe, state)| Some((pe, state.get()?)));
        f.debug_map().entries(gone).finish()
    }
}
