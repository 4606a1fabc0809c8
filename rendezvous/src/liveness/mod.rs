//! Which peers have gone, and how to wait for those that have not.

mod farewell;
mod news;
mod pause;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use farewell::Farewells;
use farput_core::{Departures, Error, Farewell, Observer, PeerState, Wait};
use farput_os::thread::{are_others_stuck, note_waiting};
use news::farewell_of;
pub(crate) use news::{News, code_of};
pub use pause::Pause;
use rustix::thread::futex;

/// How long news of a peer's end may take.
const LONGEST_DELAY: Duration = Duration::from_secs(1);

type Listener = Box<dyn Fn() + Send + Sync>;

/// How a PE's own news reaches its peers.
struct Outlet {
    announce: Box<dyn FnMut(News) + Send>,
    /// Ends the PE's monitor, once it has delivered the last news.
    stop: Box<dyn FnOnce() + Send>,
}

/// One PE's knowledge of its peers.
pub struct Liveness {
    rank: usize,
    /// For each PE, how it has gone. It is empty while that PE runs.
    gone: Box<[OnceLock<PeerState>]>,
    failures: AtomicUsize,
    first_failure: OnceLock<usize>,
    exit: OnceLock<i32>,
    pause: Pause,
    /// Whether waits only spin and yield.
    awake: AtomicBool,
    /// Whether each poll of a wait makes system calls.
    polls_sockets: AtomicBool,
    left_failed: AtomicBool,
    epoch: Instant,
    /// `None` once this PE has left.
    listeners: Mutex<Option<Vec<Listener>>>,
    /// `None` once this PE has left.
    outlet: Mutex<Option<Outlet>>,
    notes: Mutex<BTreeMap<usize, Arc<[u8]>>>,
    farewells: Farewells,
    has_lost_notes: AtomicBool,
    has_started: AtomicBool,
    has_passed_on_failure: AtomicBool,
    /// Whether kernels may be running, which can change this PE's variables at any time.
    has_kernels: AtomicBool,
    /// See [`on_acknowledgement`](Self::on_acknowledgement).
    tell_kernels: OnceLock<Listener>,
    observer: OnceLock<Arc<dyn Observer + Send>>,
    /// The id of the process that holds the PE.
    process: u32,
}

/// Locks `mutex` even if a holder panicked: a PE's panic must still reach its peers.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Liveness {
    pub(crate) fn new(rank: usize, size: usize, pause: Pause) -> Arc<Self> {
        Arc::new(Self {
            rank,
            gone: (0..size).map(|_| OnceLock::new()).collect(),
            failures: AtomicUsize::new(0),
            first_failure: OnceLock::new(),
            exit: OnceLock::new(),
            pause,
            awake: AtomicBool::new(false),
            polls_sockets: AtomicBool::new(false),
            left_failed: AtomicBool::new(false),
            epoch: Instant::now(),
            listeners: Mutex::new(Some(Vec::new())),
            outlet: Mutex::new(None),
            notes: Mutex::default(),
            farewells: Farewells::new(size),
            has_lost_notes: AtomicBool::new(false),
            has_started: AtomicBool::new(false),
            has_passed_on_failure: AtomicBool::new(false),
            has_kernels: AtomicBool::new(false),
            tell_kernels: OnceLock::new(),
            observer: OnceLock::new(),
            process: std::process::id(),
        })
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

    /// Sets what is told of this PE's long waits. Only the first one counts.
    pub fn set_observer(&self, observer: Arc<dyn Observer + Send>) {
        self.observer.get_or_init(|| observer);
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
        let outlet = lock(&self.outlet).take();
        if let Some(Outlet { mut announce, stop }) = outlet {
            let failed = state != PeerState::Finished;
            announce(News::Left { failed, cause: self.first_failure(), exit: self.exit_status() });
            stop();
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
        while self.peer(pe) == PeerState::Running && since.elapsed() < LONGEST_DELAY {
            std::thread::sleep(LONGEST_DELAY / 1000);
        }
        self.first_failure()
    }

    /// Whether this PE has left as failed, or knows of a peer that has.
    pub fn has_any_failed(&self) -> bool {
        self.left_failed.load(Ordering::Relaxed) || self.first_failure().is_some()
    }

    /// Keeps waits from sleeping. A wait cannot see that its polls are serving peers, each of whose
    /// operations would take a sleep.
    pub fn stay_awake(&self) {
        self.awake.store(true, Ordering::Relaxed);
    }

    /// Notes that each poll of a wait makes system calls, and that another thread serves peers
    /// while a wait sleeps.
    pub fn expect_socket_polls(&self) {
        self.polls_sockets.store(true, Ordering::Relaxed);
    }

    /// Notes that this PE may run kernels from now on.
    pub fn expect_kernels(&self) {
        self.has_kernels.store(true, Ordering::Relaxed);
    }

    /// Sets how this PE's news reaches its peers, and what [`leave`](Self::leave) does last.
    pub(crate) fn connect(
        &self,
        announce: Box<dyn FnMut(News) + Send>,
        stop: Box<dyn FnOnce() + Send>,
    ) {
        *lock(&self.outlet) = Some(Outlet { announce, stop });
    }

    /// Tells every peer, unless this PE has left or this is a forked child.
    fn announce(&self, news: News) {
        if !self.is_forked()
            && let Some(outlet) = &mut *lock(&self.outlet)
        {
            (outlet.announce)(news);
        }
    }

    /// Tells the peers that this PE's operations are complete, and that it will start no more.
    pub fn say_farewell(&self, farewell: Farewell) {
        self.announce(News::Farewell(code_of(farewell)));
    }

    /// Tells the peers that if this PE stops, that is because `pe` has failed or left early.
    pub fn name_cause(&self, pe: usize) {
        self.announce(News::Cause(pe));
    }

    /// Replaces this PE's [`note`](Self::note), which should have at most a few hundred bytes. Every
    /// PE that is still in the job gets it, and gets it before the news that this one has left.
    pub fn publish(&self, note: &[u8]) {
        lock(&self.notes).insert(self.rank, note.into());
        if !self.has_lost_notes() {
            self.announce(News::Note(note.into()));
        }
    }

    /// Whether the job has used up its room for notes, which holds some 500 for each PE. From then
    /// on, [`note`](Self::note) may never give a peer's latest.
    pub fn has_lost_notes(&self) -> bool {
        self.has_lost_notes.load(Ordering::Relaxed)
    }

    /// The latest that `pe` has [published](Self::publish).
    pub fn note(&self, pe: usize) -> Option<Arc<[u8]>> {
        lock(&self.notes).get(&pe).cloned()
    }

    /// Names `pe` as the cause ahead of time, in case this PE exits without a goodbye when its
    /// program learns of that failure. It does so once, and not during start-up.
    pub(crate) fn pass_on_failure(&self, pe: usize) {
        if self.has_started() && !self.has_passed_on_failure.swap(true, Ordering::Relaxed) {
            self.name_cause(pe);
        }
    }

    /// Notes that start-up is over.
    pub fn note_started(&self) {
        self.has_started.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_started(&self) -> bool {
        self.has_started.load(Ordering::Relaxed)
    }

    /// The cause that `pe` has named, whether or not it has stopped.
    pub(crate) fn named_cause(&self, pe: usize) -> Option<usize> {
        self.farewells.named_cause(pe)
    }

    /// Takes in news of the peer `pe`. News that came before it has been taken in already.
    pub(crate) fn hear(&self, pe: usize, news: News) {
        // Before a PE counts as gone, its cause counts as failed. So errors name the PE that died,
        // and not one that left because of it.
        match news {
            // A peer that blames this PE tells it nothing.
            News::Cause(cause) if cause == self.rank => {}
            News::Cause(cause) => self.farewells.note_cause(pe, cause),
            News::Note(note) => _ = lock(&self.notes).insert(pe, note.into()),
            News::NoteLost => self.has_lost_notes.store(true, Ordering::Relaxed),
            News::Farewell(code) => {
                self.adopt_cause(pe);
                farewell_of(code).inspect(|farewell| self.farewells.record(pe, *farewell));
                self.tell_listeners();
            }
            News::Left { failed, cause, exit } => {
                exit.inspect(|status| self.record_exit(*status));
                self.adopt_cause(pe);
                cause.inspect(|cause| self.hear(pe, News::Cause(*cause)));
                self.adopt_cause(pe);
                self.record(pe, if failed { PeerState::Failed } else { PeerState::Finished });
            }
            News::Died => {
                self.adopt_cause(pe);
                self.record(pe, PeerState::Failed);
            }
        }
    }

    /// `pe` is stopping, so the cause that it has named now holds.
    fn adopt_cause(&self, pe: usize) {
        if let Some(cause) = self.farewells.confirm_cause(pe)
            && !self.farewells.of(cause).is_some_and(Farewell::is_early)
        {
            self.record(cause, PeerState::Failed);
        }
    }

    /// Refuses an all-gather of start-up with the wrong length, or in a forked child.
    pub(crate) fn check_all_gather(&self, mine: &[u8], all: &[u8]) -> farput_core::Result<()> {
        let need = mine.len() * self.gone.len();
        if all.len() != need {
            return Err(Error::OutOfBounds { need, len: all.len() });
        }
        match self.is_forked() {
            true => Err(Error::Invalid { rule: "a forked child cannot use its parent's job" }),
            false => Ok(()),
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
        } else if self.polls_sockets.load(Ordering::Relaxed) {
            self.pause.pause_between_socket_polls(rounds);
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

    fn pes_per_core(&self) -> u32 {
        self.pause.pes_per_core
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

    fn is_interrupted(&self) -> bool {
        farput_os::interrupt::is_interrupted()
    }

    fn observer(&self) -> Option<&dyn Observer> {
        self.observer.get().map(|observer| &**observer as _)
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
