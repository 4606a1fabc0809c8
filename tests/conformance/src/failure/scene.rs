//! The job on which one failure case runs: a transport and a segment for each PE, and a helper
//! thread that makes progress for every PE that is not stalled.

use std::alloc::Layout;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use farput_core::{
    Allocator, Bootstrap, Completion, Endpoint, Operation, Peers, Region, Result, Segment, Start,
    Ticket, Transfer, Transport,
};

use crate::launch::{Roster, Scheduler};
use crate::suite::panic_text;
use crate::trial::pattern;

pub(super) const SEGMENT_BYTES: usize = 4 << 20;

pub(super) const VICTIM: usize = 1;

/// The lengths of puts and gets. A transport may copy short buffers and use long ones in place.
pub(super) const LENGTHS: [usize; 4] = [8, 1000, 100_000, 1 << 20];

/// Gets read the second half of a segment, and puts write the first.
pub(super) const SECOND_HALF: usize = SEGMENT_BYTES / 2;

/// How long to watch for something that must not happen.
pub(super) const WATCH: Duration = Duration::from_millis(200);

/// The window of the segment. The core uses it for the first segment that a team adds.
const WINDOW: usize = 2;

/// The most local buffers that a case uses.
const BUFFERS: usize = 6;

/// Why a case ended early.
pub(super) enum Stop {
    Skipped(&'static str),
    Failed(String),
}

impl From<farput_core::Error> for Stop {
    #[track_caller]
    fn from(error: farput_core::Error) -> Self {
        Self::Failed(format!("{error} (at {})", std::panic::Location::caller()))
    }
}

pub(super) type Checked<T = ()> = Result<T, Stop>;

pub(super) fn ensure(holds: bool, otherwise: impl Display) -> Checked {
    if holds { Ok(()) } else { Err(Stop::Failed(otherwise.to_string())) }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// [`SEGMENT_BYTES`] of memory that a transport may touch at any time, so it is only ever copied.
pub(super) struct Memory(Region);

impl Memory {
    fn at(&self, at: usize, len: usize) -> NonNull<u8> {
        assert!(at + len <= self.0.len);
        // SAFETY: the offset is within the region, as just checked.
        unsafe { self.0.host.expect("the allocator gives host memory").add(at) }
    }

    pub(super) fn put(&self, at: usize, len: usize) -> Transfer {
        Transfer::Put { source: self.at(at, len), len }
    }

    pub(super) fn get(&self, at: usize, len: usize) -> Transfer {
        Transfer::Get { destination: self.at(at, len), len }
    }

    pub(super) fn read(&self, at: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: both sides have `len` bytes, and the region is never behind a reference.
        unsafe { self.put(at, len).execute(NonNull::from(&mut bytes[..]).cast()) };
        bytes
    }

    pub(super) fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: as in `read`, and a get only reads its target.
        unsafe { self.get(at, bytes.len()).execute(NonNull::from(bytes).cast()) };
    }
}

/// Stalls a PE's transport, or lets it go on.
pub(crate) type StallHook<'a, T> = dyn Fn(&T, bool) + Sync + 'a;

/// What it takes to set up a [`Scene`].
pub(crate) struct Stage<'a, T> {
    pub(crate) pes: usize,
    pub(crate) scheduler: &'a dyn Scheduler,
    pub(crate) allocator: &'a dyn Allocator,
    pub(crate) connect: &'a (dyn Fn(&mut dyn Bootstrap) -> Result<T> + Sync),
    pub(crate) stall: Option<&'a StallHook<'a, T>>,
    pub(crate) deadline: Duration,
}

impl<T: Transport> Stage<'_, T> {
    /// Runs `case` on a new job.
    pub(super) fn play(&self, case: fn(&Scene<'_, T>) -> Checked) -> Checked {
        if self.pes < 3 {
            return Err(Stop::Skipped("it needs 3 PEs"));
        }
        let layout = Layout::from_size_align(SEGMENT_BYTES, 4096).expect("a small size");
        let regions = (0..self.pes + BUFFERS).map(|_| self.allocator.allocate(layout).map(Memory));
        let memory: Vec<Memory> = regions.collect::<Result<_>>()?;
        let outcome = self.play_with(&memory, case);
        // A transport that has failed a case may go on touching the memory, so that is leaked.
        if !matches!(outcome, Err(Stop::Failed(_))) {
            // SAFETY: the regions are this allocator's, and the transports have been dropped.
            memory.iter().for_each(|memory| unsafe { self.allocator.release(memory.0) });
        }
        outcome
    }

    fn play_with(&self, memory: &[Memory], case: fn(&Scene<'_, T>) -> Checked) -> Checked {
        let (segments, buffers) = memory.split_at(self.pes);
        let mut transports = self.start(segments)?.into_iter();
        let first = transports.next().expect("there are 3 PEs");
        let scene = Scene {
            stage: self,
            max_transfer: first.capabilities().max_transfer,
            first,
            victim: Mutex::new(transports.next()),
            bystanders: transports.collect(),
            segments,
            buffers,
            used_buffers: AtomicUsize::new(0),
            stalled_since: Mutex::new(None),
            victim_is: Flags::default(),
            has_ended: AtomicBool::new(false),
        };
        if scene.first.mapped(&Segment::new(WINDOW, segments[0].0), VICTIM).is_some() {
            return Err(Stop::Skipped("the transport maps its peers, so no endpoint is used"));
        }
        let (mut outcome, served) = (Ok(()), OnceLock::new());
        self.scheduler.beside(&|| _ = served.set(scene.serve()), &mut || {
            outcome = catch_unwind(AssertUnwindSafe(|| case(&scene)))
                .unwrap_or_else(|panic| Err(Stop::Failed(panic_text(&*panic))));
            scene.resume_victim();
            scene.has_ended.store(true, SeqCst);
        });
        served.into_inner().unwrap_or(Ok(())).and(outcome)
    }

    /// Makes each PE's transport, and attaches its segment.
    fn start(&self, segments: &[Memory]) -> Checked<Vec<T>> {
        let roster = Roster::new(self.scheduler, self.pes);
        let started: Vec<OnceLock<Result<T>>> = segments.iter().map(|_| OnceLock::new()).collect();
        self.scheduler.concurrently(self.pes, &|pe| {
            segments[pe].write(SECOND_HALF, &pattern(pe + 1, SECOND_HALF));
            let mut member = roster.member(pe);
            let transport = (self.connect)(&mut member).and_then(|transport| {
                // SAFETY: the memory is only ever copied, and outlives the transport.
                unsafe { transport.attach(&Segment::new(WINDOW, segments[pe].0), &mut member) }?;
                member.leave(|| ());
                Ok(transport)
            });
            started[pe].get_or_init(|| transport);
        });
        Ok(started.into_iter().filter_map(OnceLock::into_inner).collect::<Result<_>>()?)
    }
}

/// What the case and the helper thread tell each other about the victim.
#[derive(Default)]
struct Flags {
    /// The helper is in a call of the victim's endpoint, or about to make one.
    being_served: AtomicBool,
    doomed: AtomicBool,
    /// The helper has dropped the victim's endpoint.
    closed: AtomicBool,
}

pub(super) struct Scene<'a, T> {
    stage: &'a Stage<'a, T>,
    pub(super) max_transfer: usize,
    first: T,
    victim: Mutex<Option<T>>,
    bystanders: Vec<T>,
    segments: &'a [Memory],
    buffers: &'a [Memory],
    used_buffers: AtomicUsize,
    stalled_since: Mutex<Option<Duration>>,
    victim_is: Flags,
    has_ended: AtomicBool,
}

impl<T: Transport> Scene<'_, T> {
    pub(super) fn pes(&self) -> usize {
        self.stage.pes
    }

    /// The memory of `pe`'s segment. Its first half starts as zeros.
    pub(super) fn memory(&self, pe: usize) -> &Memory {
        &self.segments[pe]
    }

    /// Zeroed memory of PE 0's, which outlives every transport.
    pub(super) fn new_buffer(&self) -> &Memory {
        &self.buffers[self.used_buffers.fetch_add(1, SeqCst)]
    }

    /// Opens an endpoint of PE 0, and uses it once with each peer, so that connections are made.
    pub(super) fn connect(&self) -> Checked<Caller<'_>> {
        let Stage { scheduler, deadline, .. } = *self.stage;
        let mut caller =
            Caller { endpoint: Box::new(self.first.open()?), last: 0, scheduler, deadline };
        let buffer = self.new_buffer();
        for pe in 1..self.pes() {
            for len in LENGTHS.map(|len| len.min(self.max_transfer)) {
                let get = buffer.get(0, len);
                caller.wait_for("a get to start", |caller| caller.try_start(pe, 0, get))??;
                caller.complete(Peers::One(pe), "a get to complete before any failure")?;
            }
        }
        Ok(caller)
    }

    /// Whether [`stall_victim`](Self::stall_victim) has any effect. If not, a case can only race
    /// with the transport.
    pub(super) fn can_stall(&self) -> bool {
        self.stage.stall.is_some() || self.first.capabilities().target_progress
    }

    fn call_stall_hook(&self, stalled: bool) {
        if let (Some(hook), Some(victim)) = (self.stage.stall, &*lock(&self.victim)) {
            hook(victim, stalled);
        }
    }

    fn pause_until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.stage.scheduler.pause(u32::MAX);
        }
    }

    pub(super) fn stall_victim(&self) {
        *lock(&self.stalled_since) = Some(self.stage.scheduler.now());
        self.pause_until(|| !self.victim_is.being_served.load(SeqCst));
        self.call_stall_hook(true);
    }

    pub(super) fn resume_victim(&self) {
        if lock(&self.stalled_since).take().is_some() {
            self.call_stall_hook(false);
        }
    }

    /// Drops the victim's endpoint and transport, without detaching its segment.
    pub(super) fn kill_victim(&self) {
        self.victim_is.doomed.store(true, SeqCst);
        self.pause_until(|| self.victim_is.closed.load(SeqCst));
        *lock(&self.victim) = None;
    }

    /// Detaches the segment on the stalled victim alone.
    pub(super) fn detach_on_victim(&self) {
        // A transport may need its own threads in order to detach.
        self.call_stall_hook(false);
        let victim = lock(&self.victim);
        let victim = victim.as_ref().expect("the victim is alive");
        victim.detach(&Segment::new(WINDOW, self.segments[VICTIM].0));
    }

    /// Lets `time` pass, and makes progress on `caller` whatever errors that reports.
    pub(super) fn watch(&self, mut caller: Option<&mut Caller<'_>>, time: Duration) {
        let scheduler = self.stage.scheduler;
        let end = scheduler.now() + time;
        while scheduler.now() < end {
            if let Some(caller) = &mut caller {
                let _ = caller.endpoint.progress();
            }
            scheduler.pause(u32::MAX);
        }
    }

    /// Makes progress for all PEs until the case ends. It also ends a stall that has lasted for
    /// twice the deadline, since a call of the case must then be waiting for the victim.
    fn serve(&self) -> Checked {
        let victim = lock(&self.victim).as_ref().map(NonNull::from).expect("the victim is alive");
        let outcome = (|| {
            // SAFETY: `kill_victim` leaves the transport in place until `closed` is set.
            let mut victim = Some(unsafe { victim.as_ref() }.open()?);
            let others = std::iter::once(&self.first).chain(&self.bystanders);
            let mut others = others.map(T::open).collect::<Result<Vec<_>>>()?;
            let (scheduler, mut outcome) = (self.stage.scheduler, Ok(()));
            while !self.has_ended.load(SeqCst) {
                // These endpoints start nothing, so their errors can only be about other PEs.
                others.iter_mut().for_each(|endpoint| _ = endpoint.progress());
                if self.victim_is.doomed.load(SeqCst) {
                    victim = None;
                    self.victim_is.closed.store(true, SeqCst);
                }
                self.victim_is.being_served.store(true, SeqCst);
                let stalled_since = *lock(&self.stalled_since);
                if let (Some(endpoint), None) = (&mut victim, stalled_since) {
                    let _ = endpoint.progress();
                }
                self.victim_is.being_served.store(false, SeqCst);
                let limit = 2 * self.stage.deadline;
                if stalled_since.is_some_and(|since| scheduler.now() > since + limit) {
                    outcome = ensure(false, "a call blocks for as long as a peer is stalled");
                    self.resume_victim();
                }
                scheduler.pause(16);
            }
            outcome
        })();
        self.victim_is.closed.store(true, SeqCst);
        outcome
    }
}

/// An endpoint of PE 0.
pub(super) struct Caller<'a> {
    endpoint: Box<dyn Endpoint + 'a>,
    last: Ticket,
    scheduler: &'a dyn Scheduler,
    deadline: Duration,
}

impl Caller<'_> {
    /// Starts a transfer of a [`Memory`] at byte `at` of `pe`'s segment. Returns false if the
    /// endpoint stays busy. A healthy peer is given until the deadline, and the victim a moment.
    pub(super) fn try_start(&mut self, pe: usize, at: usize, transfer: Transfer) -> Result<bool> {
        let offset = Segment::new(WINDOW, Region::on_device(0, 0)).start + at as u64;
        let operation = Operation::new(pe, offset, transfer, self.last + 1);
        let end = self.scheduler.now() + if pe == VICTIM { WATCH } else { self.deadline };
        // SAFETY: the operation is within the segment, and a `Memory` outlives every transport.
        while unsafe { self.endpoint.start(&operation) }? == Start::Busy {
            if self.scheduler.now() > end {
                return Ok(false);
            }
            self.endpoint.progress()?;
            self.scheduler.pause(16);
        }
        self.last += 1;
        Ok(true)
    }

    pub(super) fn test(&mut self, peers: Peers, level: Completion) -> Result<bool> {
        self.endpoint.test(peers, self.last, level)
    }

    /// Makes progress until `is_done` gives true or the endpoint gives an error, which it returns.
    /// The case fails if the deadline passes first.
    pub(super) fn wait_for(
        &mut self,
        what: &str,
        mut is_done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Checked<Result<()>> {
        let end = self.scheduler.now() + self.deadline;
        loop {
            match is_done(self).and_then(|done| self.endpoint.progress().map(|()| done)) {
                Ok(false) => self.pause_before(end, what)?,
                ended => return Ok(ended.map(drop)),
            }
        }
    }

    fn pause_before(&self, end: Duration, what: &str) -> Checked {
        self.scheduler.pause(16);
        let in_time = self.scheduler.now() < end;
        ensure(in_time, format_args!("timed out after {:?} waiting for {what}", self.deadline))
    }

    pub(super) fn complete(&mut self, peers: Peers, what: &str) -> Checked {
        let outcome = self.wait_for(what, |caller| caller.test(peers, Completion::Remote))?;
        outcome.map_err(|error| Stop::Failed(format!("while waiting for {what}: {error}")))
    }

    /// Calls `abandon` until it returns true, and nothing else meanwhile, as the core does.
    pub(super) fn abandon(&mut self, peers: Peers) -> Checked {
        let end = self.scheduler.now() + self.deadline;
        while !self.endpoint.abandon(peers) {
            self.pause_before(end, "`abandon` to return true")?;
        }
        Ok(())
    }

    pub(super) fn release_buffer(&mut self, buffer: &Memory) -> bool {
        let start = buffer.at(0, 0).addr().get();
        self.endpoint.release_buffer(start..start + SEGMENT_BYTES)
    }
}
