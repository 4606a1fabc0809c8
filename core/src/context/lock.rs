//! Distributed locks: a ticket lock in one symmetric word, on one PE that is its *home*.
//!
//! A caller draws a ticket. When that is served it claims its turn with a compare-and-swap, and
//! only that decides who holds the lock. So anyone may pass over a turn that has not been claimed:
//! if its owner is waiting after all, it draws another ticket.
//!
//! A caller that gives up leaves a [`Note`] at the home, and its turn is then passed over at once.
//! Any other is passed over after [`STALL`]. Notes are hints: a lost or stale one costs time or a
//! place in line, but never lets two callers in.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use spin::mutex::SpinMutex;

use super::atomic::atomic;
use super::{Context, Shared, scatter};
use crate::error::require;
use crate::link::Work;
use crate::wait::{Doorbell, Stopwatch};
use crate::{
    Atomic, AtomicOp, Awaited, Completion, Error, Farewell, Peers, Result, Start, Transfer, Var,
    World,
};

/// How long a turn may stay unclaimed, or a release may be overdue, before waiters act on it.
const STALL: Duration = Duration::from_secs(2);

/// The least time allowed for one atomic on the word. One that times out may or may not have
/// happened, which a short deadline must not bring about.
const SLOWEST_ATOMIC: Duration = Duration::from_secs(1);

/// How many tickets a context remembers that it gave up.
const KEPT_TICKETS: usize = 64;

/// From the top: the next ticket, the ticket being served, and the holder's PE plus 1. The next
/// ticket overflows out of the word.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Word(u64);

impl Word {
    const HOLDER_BITS: u32 = 20;
    const TICKET_BITS: u32 = 22;
    const TICKETS: u64 = 1 << Self::TICKET_BITS;
    const TAKE_TICKET: u64 = Self::TICKETS << Self::HOLDER_BITS;
    /// A word that stays invalid however many tickets are drawn from it.
    const SPOILT: u64 = u64::MAX;

    fn next(self) -> u64 {
        self.0 / Self::TAKE_TICKET
    }

    fn serving(self) -> u64 {
        (self.0 >> Self::HOLDER_BITS) % Self::TICKETS
    }

    fn holder(self) -> Option<usize> {
        ((self.0 % (1 << Self::HOLDER_BITS)) as usize).checked_sub(1)
    }

    /// The ticket being served and its holder, which stay the same while others join the line.
    fn turn(self) -> u64 {
        self.0 % Self::TAKE_TICKET
    }

    /// How many tickets come before `ticket`, counting the one being served.
    fn ahead_of(self, ticket: u64) -> u64 {
        ticket.wrapping_sub(self.serving()) % Self::TICKETS
    }

    fn line_length(self) -> u64 {
        self.ahead_of(self.next())
    }

    fn is_free(self) -> bool {
        self.turn() == self.next() << Self::HOLDER_BITS
    }

    /// Whether `ticket` is still to be served, or to be claimed.
    fn awaits(self, ticket: u64) -> bool {
        (self.holder().is_some().into()..self.line_length()).contains(&self.ahead_of(ticket))
    }

    /// Whether it could have come from 0, in a job of `pes`.
    fn is_valid(self, pes: usize) -> bool {
        self.line_length() < Self::TICKETS / 8
            && self.holder().is_none_or(|pe| pe < pes && self.line_length() > 0)
    }

    fn with_ticket_taken(self) -> Self {
        Self(self.0.wrapping_add(Self::TAKE_TICKET))
    }

    fn claimed_by(self, pe: usize) -> Self {
        Self(self.0 + pe as u64 + 1)
    }

    /// The word once the present turn is over.
    fn passed_on(self) -> Self {
        let following = (self.serving() + 1) % Self::TICKETS;
        Self(self.0 - self.turn() + (following << Self::HOLDER_BITS))
    }
}

/// What a ticket's owner tells other callers, through a table in the home's control segment.
#[derive(Clone, Copy)]
enum Note {
    /// Erases an earlier note.
    Nothing,
    /// It will not claim its turn.
    GaveUp,
    /// This PE meant to release the lock, but timed out. A claim that timed out may not have
    /// happened, so the same ticket can come to another PE, which is not overdue.
    Overdue { pe: usize },
}

/// How long a caller has seen the same turn of the same lock.
#[derive(Clone, Copy, Default)]
struct Stall {
    offset_and_turn: (u64, u64),
    stopwatch: Stopwatch,
}

/// What a context remembers of locks from one call to the next.
#[derive(Default)]
pub(super) struct LockMemory {
    /// Whether `tickets` has any, so that an uncontended call need not lock it.
    has_tickets: AtomicBool,
    /// The offsets and tickets of calls that gave up. The next call on that lock takes the ticket
    /// back, so that a caller which keeps timing out neither starves nor lengthens the line.
    tickets: SpinMutex<heapless::Vec<(u64, u64), KEPT_TICKETS>>,
    /// What `try_lock` has seen, by a hash of the offset.
    stalls: SpinMutex<[Stall; 4]>,
}

/// One call's view of a lock.
#[derive(Clone, Copy, Debug)]
struct Lock<'a> {
    /// The caller's context, with a deadline of at least [`SLOWEST_ATOMIC`].
    patient: Context<'a>,
    word: Var<'a, u64>,
    offset: u64,
    home: usize,
}

/// A held lock. Dropping it releases the lock too, but loses any error.
#[derive(Debug)]
#[must_use = "the lock is released when the guard is dropped"]
pub struct LockGuard<'a> {
    context: Context<'a>,
    word: Var<'a, u64>,
    ticket: u64,
}

impl<'a> Context<'a> {
    /// Takes the lock that `word` stands for. The word starts as 0 on every PE, and is used for
    /// nothing else.
    ///
    /// Callers are served in the order of arrival, with a deadline or without. One that timed out
    /// gets its place back if it calls again before its turn. One that does not run for 2 s when
    /// its turn has come goes to the end of the line.
    pub fn lock(&self, word: Var<'a, u64>) -> Result<LockGuard<'a>> {
        let lock = Lock::new(self, word)?;
        let mut ticket = match lock.take_ticket_back() {
            Some(ticket) => ticket,
            None => {
                let seen = lock.draw_ticket()?;
                if seen.is_free() && lock.claim(seen.with_ticket_taken())? {
                    return Ok(LockGuard { context: *self, word, ticket: seen.next() });
                }
                seen.next()
            }
        };
        lock.wait_for_turn(self, &mut ticket).inspect_err(|_| lock.give_up(ticket))?;
        Ok(LockGuard { context: *self, word, ticket })
    }

    /// Takes the lock if it is free, and nobody is waiting for it.
    ///
    /// A holder that is finishing is an error only once tries have failed for 2 s. A loop of tries
    /// is a wait, but a single one may only ask who came first.
    pub fn try_lock(&self, word: Var<'a, u64>) -> Result<Option<LockGuard<'a>>> {
        let lock = Lock::new(self, word)?;
        loop {
            let seen = lock.read()?;
            if seen.is_free() {
                let taken = lock.take(seen, seen.with_ticket_taken().claimed_by(self.pe()))?;
                return Ok(taken.then(|| LockGuard { context: *self, word, ticket: seen.next() }));
            }
            self.progress()?;
            let stalled = {
                let stalls = &mut *self.world.lock(&self.state.locks.stalls);
                lock.time(seen, &mut stalls[scatter(lock.offset / 8, stalls.len())])
            };
            let is_finishing = |pe| self.world.wait.farewell(pe) == Some(Farewell::Finishing);
            match lock.review(seen, stalled) {
                Ok(true) => {}
                Ok(false) => return Ok(None),
                Err(Error::PeerFinished { pe }) if stalled < STALL && is_finishing(pe) => {
                    return Ok(None);
                }
                Err(error) => return Err(self.world.report(error)),
            }
        }
    }
}

impl<'a> Lock<'a> {
    #[inline]
    fn new(context: &Context<'a>, word: Var<'a, u64>) -> Result<Self> {
        let offset = word.offset_in(context.world)?;
        // Homes are spread, so that no PE serves all locks. Objects begin at multiples of 64, so
        // the offset is scrambled.
        let home = scatter(offset / 8, context.size());
        Ok(Self { patient: context.allowing_at_least(SLOWEST_ATOMIC), word, offset, home })
    }

    fn read(&self) -> Result<Word> {
        self.validate(Word(self.patient.fetch(self.word, self.home)?))
    }

    /// Returns the word as it was before, whose next ticket is now the caller's.
    #[inline(always)]
    fn draw_ticket(&self) -> Result<Word> {
        self.validate(Word(self.patient.fetch_add(self.word, Word::TAKE_TICKET, self.home)?))
    }

    #[inline]
    fn validate(&self, seen: Word) -> Result<Word> {
        if seen.is_free() || seen.is_valid(self.patient.size()) { Ok(seen) } else { self.spoil() }
    }

    /// Makes every caller see that the word is invalid, which a ticket drawn from it could hide.
    #[cold]
    fn spoil<T>(&self) -> Result<T> {
        self.patient.swap(self.word, Word::SPOILT, self.home)?;
        Err(Error::LockNotZeroed { pe: self.home })
    }

    /// Claims the turn that `seen` is serving, and says whether the word was still that.
    #[inline(always)]
    fn claim(&self, seen: Word) -> Result<bool> {
        self.take(seen, seen.claimed_by(self.patient.pe()))
    }

    /// Changes the word from `seen` to `held`, and says whether it did.
    #[inline(always)]
    fn take(&self, seen: Word, held: Word) -> Result<bool> {
        let found = self.patient.compare_swap(self.word, seen.0, held.0, self.home);
        if let Err(Error::Timeout { .. }) = found {
            // This PE may yet come to hold the lock without knowing it.
            let undo = atomic(AtomicOp::CompareSwap, held.passed_on().0).expecting(held.0);
            self.release_later(held.serving(), undo);
        }
        Ok(found? == seen.0)
    }

    #[inline(never)]
    fn wait_for_turn(&self, caller: &Context<'_>, ticket: &mut u64) -> Result<()> {
        let (world, mut stall) = (caller.world, Stall::default());
        caller.block(async |task| {
            task.until(|| {
                let mut seen = self.read()?;
                while seen.awaits(*ticket) && seen.serving() == *ticket {
                    if self.claim(seen)? {
                        return Ok(Some(()));
                    }
                    seen = self.read()?;
                }
                task.awaited.set(Awaited::Lock { holder: seen.holder() });
                if !seen.awaits(*ticket) {
                    *ticket = self.draw_ticket()?.next();
                    return Ok(None);
                }
                let stalled = self.time(seen, &mut stall);
                // A turn that is seen for the first time is most likely about to move on.
                if !stalled.is_zero() && self.review(seen, stalled)? {
                    return Ok(None);
                }
                require(
                    !(stalled >= STALL
                        && seen.holder() == Some(world.pe())
                        && world.wait.is_only_active_thread(caller.timeout.is_some())),
                    "this PE holds the lock already, and has no other thread that could release it",
                )?;
                task.sleeper.expect(self.doorbell(*ticket));
                Ok(None)
            })
            .await
        })
    }

    /// The doorbell that rings when the turn of `ticket` has come.
    #[inline]
    fn doorbell(&self, ticket: u64) -> Doorbell {
        Doorbell::of_turn(self.home, self.offset / 8 + ticket)
    }

    /// How long the turn has been as in `seen`.
    fn time(&self, seen: Word, stall: &mut Stall) -> Duration {
        let offset_and_turn = (self.offset, seen.turn());
        if stall.offset_and_turn != offset_and_turn {
            *stall = Stall { offset_and_turn, ..Stall::default() };
        }
        stall.stopwatch.read(self.patient.world.wait.now())
    }

    /// Looks into another caller's turn. Says whether it was passed over, and gives an error if it
    /// may never end.
    fn review(&self, seen: Word, stalled: Duration) -> Result<bool> {
        let world = self.patient.world;
        let Some(pe) = seen.holder() else {
            let gave_up = self.has_note(seen.serving(), Note::GaveUp)?;
            if !gave_up && stalled < STALL {
                return world.check_acknowledged().map(|()| false);
            }
            // A long line that nobody is in is what was left in the word before it became a lock.
            if !gave_up && seen.line_length() > (KEPT_TICKETS * world.size()) as u64 {
                return self.spoil();
            }
            let found =
                self.patient.compare_swap(self.word, seen.0, seen.passed_on().0, self.home)?;
            if found == seen.0 {
                self.leave_note(seen.serving(), Note::Nothing);
                world.ring(self.doorbell(seen.serving() + 1));
            }
            return Ok(true);
        };
        world.check_acknowledged()?;
        let trouble = match world.absence(pe) {
            None if stalled >= STALL && self.has_note(seen.serving(), Note::Overdue { pe })? => {
                Some(Error::UnlockTimedOut { pe })
            }
            absence => absence,
        };
        match trouble {
            // A holder releases before it leaves, so the word is read again after its state.
            Some(error) if self.read()?.turn() == seen.turn() => Err(error),
            _ => Ok(false),
        }
    }

    /// Where the note about `ticket` is at the home, and what it is if it says `note`.
    fn note(&self, ticket: u64, note: Note) -> (u64, u64) {
        let first = scatter(self.offset / 8, Word::TICKETS as usize) as u64;
        let about = (self.offset / 8 * Word::TICKETS + ticket) << 2;
        let says = match note {
            Note::Nothing => 0,
            Note::GaveUp => 1,
            Note::Overdue { pe } => 2 | (pe as u64) << 48,
        };
        (self.patient.world.control.lock_note(first + ticket), about ^ says)
    }

    fn has_note(&self, ticket: u64, note: Note) -> Result<bool> {
        let (offset, value) = self.note(ticket, note);
        Ok(self.patient.g_at::<u64>(offset, self.home)? == value)
    }

    #[cold]
    fn leave_note(&self, ticket: u64, note: Note) {
        let (offset, value) = self.note(ticket, note);
        let store = Work::new(self.home, offset, Transfer::Store { value, len: 8 });
        // SAFETY: there is no buffer, and a note is aligned. It is a hint, so an error is ignored.
        let _ = unsafe { self.patient.perform(store) };
    }

    #[cold]
    fn give_up(&self, ticket: u64) {
        self.leave_note(ticket, Note::GaveUp);
        let memory = &self.patient.state.locks;
        let mut tickets = self.patient.world.lock(&memory.tickets);
        if tickets.is_full() {
            tickets.remove(0);
        }
        let _ = tickets.push((self.offset, ticket));
        memory.has_tickets.store(true, Relaxed);
    }

    /// A ticket that this context gave up earlier. It may have been passed over since.
    #[inline]
    fn take_ticket_back(&self) -> Option<u64> {
        let memory = &self.patient.state.locks;
        if !memory.has_tickets.load(Relaxed) {
            return None;
        }
        let (_, ticket) = {
            let mut tickets = self.patient.world.lock(&memory.tickets);
            let index = tickets.iter().position(|&(offset, _)| offset == self.offset)?;
            memory.has_tickets.store(tickets.len() > 1, Relaxed);
            tickets.remove(index)
        };
        // The fence keeps this store behind the note that it erases.
        let _ = self.patient.fence();
        self.leave_note(ticket, Note::Nothing);
        Some(ticket)
    }

    /// Has the context start `release` once all that it now has in flight is complete. Until then
    /// a note makes other callers give up, in case this PE makes no more calls.
    #[cold]
    fn release_later(&self, ticket: u64, release: Atomic) {
        let work =
            Work::new(self.home, self.offset, Transfer::Atomic { atomic: release, result: None });
        // With no room for it, the lock stays held and the note stands.
        self.patient.state.locked(|shared| _ = shared.releases.push((shared.link.last(), work)));
        self.leave_note(ticket, Note::Overdue { pe: self.patient.pe() });
    }
}

impl Shared {
    /// Starts each put-off release whose holder's operations are complete.
    pub(super) fn release_locks(&mut self, world: &World<'_>) {
        let Self { link, releases, .. } = self;
        releases.retain_mut(|(after, work)| {
            match link.reached(world, Peers::All, *after, Completion::Remote) {
                // SAFETY: it is an atomic without a result, on a word that earlier ones reached.
                Ok(true) => (unsafe { link.start(world, work, false) }) == Ok(Start::Busy),
                Ok(false) => true,
                Err(_) => false,
            }
        });
    }
}

impl LockGuard<'_> {
    /// Completes the context's operations, and then releases the lock.
    ///
    /// If they do not complete by the deadline, the context's later waits and quiets release the
    /// lock once they have. Until then, other callers get an error after 2 s.
    pub fn unlock(self) -> Result<()> {
        core::mem::ManuallyDrop::new(self).release()
    }

    fn release(&self) -> Result<()> {
        let (context, lock) = (&self.context, Lock::new(&self.context, self.word)?);
        let held = Word(self.ticket << Word::HOLDER_BITS).claimed_by(context.pe());
        let change = held.passed_on().0.wrapping_sub(held.0);
        let quiet = context.quiet();
        let started = match quiet {
            // The next holder would miss writes that are still in flight.
            Err(Error::Timeout { .. }) => quiet,
            // An atomic without a result times out only if it has not been started.
            _ => lock.patient.add(self.word, change, lock.home),
        };
        if let Err(Error::Timeout { .. }) = started {
            lock.release_later(self.ticket, atomic(AtomicOp::Add, change));
        }
        started?;
        if !context.is_idle() {
            lock.patient.quiet_pe(lock.home)?;
        }
        context.world.ring(lock.doorbell(self.ticket + 1));
        quiet
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
