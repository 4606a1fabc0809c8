//! The books: what each farput endpoint is waiting for, and which peers have stopped answering.
//! Nothing here calls libfabric.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use farput_core::{Completion, Error, Peers, Result, Stopwatch, Ticket};

/// The clock is read once in this many polls.
const POLLS_PER_READING: u32 = 16;

/// How often the peers are checked for silence.
const CHECK_PERIOD: Duration = Duration::from_millis(250);

/// Operations on the same path stay in order, if the provider orders writes at all. A path is a
/// port's window and a lane's index. Atomics that fetch are on none, since they are also reads.
pub(crate) type Path = Option<(usize, usize)>;

/// An operation that `test` does not yet count as complete.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pending {
    pub(crate) ticket: Ticket,
    pub(crate) pe: usize,
    pub(crate) path: Path,
    pub(crate) holds_buffer: bool,
}

/// The record of one farput endpoint.
#[derive(Debug, Default)]
pub(crate) struct Account {
    /// In the order of their tickets. One that has failed stays until it is abandoned.
    pending: VecDeque<Pending>,
    /// How many of them hold a buffer of the caller's.
    buffers: usize,
    /// Whether they may be on different paths.
    is_mixed: bool,
    /// The last ticket that a fence follows.
    fenced: Ticket,
    /// An error that is no peer's fault.
    pub(crate) error: Option<Error>,
}

impl Account {
    #[inline]
    pub(crate) fn add(&mut self, operation: Pending) {
        let differs = |last: &Pending| self.is_mixed || last.path != operation.path;
        self.is_mixed = self.pending.back().is_some_and(differs);
        self.buffers += usize::from(operation.holds_buffer);
        self.pending.push_back(operation);
    }

    #[inline]
    fn position(&self, ticket: Ticket) -> Option<usize> {
        match self.pending.front() {
            Some(oldest) if oldest.ticket == ticket => Some(0),
            _ => self.pending.binary_search_by_key(&ticket, |it| it.ticket).ok(),
        }
    }

    #[inline]
    pub(crate) fn complete(&mut self, ticket: Ticket) {
        let done = self.position(ticket).and_then(|index| self.pending.remove(index));
        self.buffers -= usize::from(done.is_some_and(|done| done.holds_buffer));
    }

    pub(crate) fn release_buffer(&mut self, ticket: Ticket) {
        if let Some(index) = self.position(ticket) {
            self.buffers -= usize::from(std::mem::take(&mut self.pending[index].holds_buffer));
        }
    }

    pub(crate) fn abandon(&mut self, peers: Peers) {
        self.pending.retain(|it| !peers.contains(it.pe));
        self.buffers = self.pending.iter().filter(|it| it.holds_buffer).count();
    }

    #[inline]
    fn up_to(&self, ticket: Ticket) -> impl Iterator<Item = &Pending> {
        self.pending.iter().take_while(move |it| it.ticket <= ticket)
    }

    #[inline]
    pub(crate) fn has_reached(&self, peers: Peers, ticket: Ticket, level: Completion) -> bool {
        let is_remote = level == Completion::Remote;
        let is_awaited = |it: &Pending| peers.contains(it.pe) && (is_remote || it.holds_buffer);
        (!is_remote && self.buffers == 0) || !self.up_to(ticket).any(is_awaited)
    }

    pub(crate) fn fence(&mut self) {
        self.fenced = self.pending.back().map_or(0, |last| last.ticket);
    }

    /// Whether a write to `pe` on `path` could overtake an operation from before the last fence.
    #[inline]
    pub(crate) fn could_overtake(&self, pe: usize, path: Path) -> bool {
        let is_same = |it: &Pending| path.is_some() && it.path == path;
        (self.is_mixed || !self.pending.back().is_some_and(is_same))
            && self.up_to(self.fenced).any(|it| it.pe == pe && !is_same(it))
    }

    /// The error that this endpoint must report, if there is one.
    #[inline]
    pub(crate) fn check(&self, health: &Health) -> Result<()> {
        if let Some(error) = self.error {
            return Err(error);
        }
        let lost =
            health.has_failures.then(|| self.pending.iter().find(|it| health.has_failed(it.pe)));
        lost.flatten().map_or(Ok(()), |it| Err(Error::PeerFailed { pe: it.pe }))
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Peer {
    in_flight: u32,
    /// Since the last check, whether an operation has had to wait for it, and whether one completed.
    was_refused: bool,
    has_answered: bool,
    silent_for: Duration,
    has_failed: bool,
}

/// Which peers have failed. Several providers retry forever, so a peer also fails by leaving
/// operations unanswered for the link timeout.
#[derive(Debug)]
pub(crate) struct Health {
    peers: Vec<Peer>,
    has_failures: bool,
    own_pe: usize,
    link_timeout: Duration,
    polls: u32,
    began: Instant,
    /// It leaves out the time for which this process was suspended.
    stopwatch: Stopwatch,
    last_check: Duration,
}

impl Health {
    pub(crate) fn new(own_pe: usize, pes: usize, link_timeout: Duration) -> Self {
        Self {
            peers: vec![Peer::default(); pes],
            has_failures: false,
            own_pe,
            link_timeout,
            polls: 0,
            began: Instant::now(),
            stopwatch: Stopwatch::default(),
            last_check: Duration::ZERO,
        }
    }

    #[inline]
    pub(crate) fn has_failed(&self, pe: usize) -> bool {
        self.peers[pe].has_failed
    }

    /// Records that `pe` has failed, and says so, unless that is this PE itself.
    #[cold]
    pub(crate) fn fail(&mut self, pe: usize, cause: impl std::fmt::Display) -> bool {
        if pe != self.own_pe && !std::mem::replace(&mut self.peers[pe].has_failed, true) {
            log::info!("PE {pe} counts as failed: {cause}");
            self.has_failures = true;
        }
        pe != self.own_pe
    }

    #[inline]
    pub(crate) fn note_start(&mut self, pe: usize) {
        self.peers[pe].in_flight += 1;
    }

    pub(crate) fn note_refusal(&mut self, pe: usize) {
        self.peers[pe].was_refused = true;
    }

    #[inline]
    pub(crate) fn note_end(&mut self, pe: usize) {
        let peer = &mut self.peers[pe];
        (peer.in_flight, peer.has_answered) = (peer.in_flight - 1, true);
    }

    /// Counts a poll. Returns true once in a while, when occasional work is due.
    #[inline]
    pub(crate) fn tick(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        let is_due = self.polls.is_multiple_of(POLLS_PER_READING);
        if is_due {
            self.fail_silent_peers();
        }
        is_due
    }

    fn fail_silent_peers(&mut self) {
        let now = self.stopwatch.read(self.began.elapsed());
        let passed = now - self.last_check;
        if passed < CHECK_PERIOD {
            return;
        }
        self.last_check = now;
        for pe in 0..self.peers.len() {
            let peer = &mut self.peers[pe];
            let is_silent = (peer.in_flight > 0 || peer.was_refused) && !peer.has_answered;
            // An operation may have been started just now, so the first period does not count.
            let has_timed_out = is_silent && peer.silent_for > self.link_timeout;
            peer.silent_for = if is_silent { peer.silent_for + passed } else { Duration::ZERO };
            (peer.was_refused, peer.has_answered) = (false, false);
            if has_timed_out && !peer.has_failed {
                log::warn!(
                    "PE {pe} has not answered for {:?} (FARPUT_LINK_TIMEOUT)",
                    self.link_timeout
                );
                self.fail(pe, "it does not answer");
            }
        }
    }
}
