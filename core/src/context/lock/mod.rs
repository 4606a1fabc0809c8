//! Distributed locks: a ticket lock in one symmetric word, on one PE that is its *home*.
//!
//! A caller draws a ticket. When that is served it claims its turn with a compare-and-swap, and
//! only that decides who holds the lock. So anyone may pass over a turn that has not been claimed:
//! if its owner is waiting after all, it draws another ticket.
//!
//! A caller that gives up leaves a [`Note`] at the home, and its turn is then passed over at once.
//! Any other is passed over after [`STALL`]. Notes are hints: a lost or stale one costs time or a
//! place in line, but never lets two callers in.

mod deferred;
mod nonblocking;
mod word;

use core::cell::Cell;
use core::ptr::NonNull;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use spin::mutex::SpinMutex;

use super::atomic::atomic;
use super::task::{Obstacle, Task};
use super::{Context, scatter};
use crate::error::require;
use crate::link::Work;
use crate::memory::{claim, load};
use crate::wait::{Doorbell, Stopwatch};
use crate::{
    Atomic, AtomicOp, Awaited, CallKind, Completion, Error, Farewell, Peers, Result, Subject,
    Transfer, Var, Width,
};
pub(crate) use deferred::CLAIM_CELLS;
pub(super) use deferred::DeferredRelease;
use deferred::{ClaimCell, UnsettledClaim};
use word::{Word, passing_on, swap};

/// How long a turn may stay unclaimed, or a release may be overdue, before waiters act on it.
const STALL: Duration = Duration::from_secs(2);

/// The least time allowed for one atomic on the word. One that times out may or may not have
/// happened, which a short deadline must not bring about.
const SLOWEST_ATOMIC: Duration = Duration::from_secs(1);

/// How many tickets a context remembers that it gave up.
const KEPT_TICKETS: usize = 64;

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
#[derive(Debug)]
struct Lock<'a> {
    /// The caller's context, with a deadline of at least [`SLOWEST_ATOMIC`].
    patient: Context<'a>,
    word: Var<'a, u64>,
    offset: u64,
    home: usize,
    /// The caller's ticket while it waits in line.
    ticket: Cell<Option<u64>>,
    /// Whether an atomic that changes the word is in flight.
    is_changing: Cell<bool>,
}

/// Calls its function when it is dropped, as it is with a future that is given up.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)()
    }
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
        // The word is about to change either way, so its cache line is fetched only once.
        lock.mapped_word().into_iter().for_each(claim);
        match lock.take_if_mapped_and_free() {
            Some(ticket) => Ok(LockGuard { context: *self, word, ticket }),
            None => self.block_in_line(&lock),
        }
    }

    #[inline(never)]
    fn block_in_line(&self, lock: &Lock<'a>) -> Result<LockGuard<'a>> {
        self.block(async |task| lock.acquire(task).await)
    }

    /// Takes the lock if it is free, and nobody is waiting for it.
    ///
    /// A holder that is finishing is an error only once tries have failed for 2 s. A loop of tries
    /// is a wait, but a single one may only ask who came first.
    pub fn try_lock(&self, word: Var<'a, u64>) -> Result<Option<LockGuard<'a>>> {
        let lock = Lock::new(self, word)?;
        match lock.take_if_mapped_and_free() {
            Some(ticket) => Ok(Some(LockGuard { context: *self, word, ticket })),
            None => self.block(async |task| lock.try_acquire(task).await),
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
        let (ticket, is_changing) = Default::default();
        Ok(Self {
            patient: context.allowing_at_least(SLOWEST_ATOMIC),
            word,
            offset,
            home,
            ticket,
            is_changing,
        })
    }

    /// The word's address, if the CPU may execute atomics on it.
    #[inline(always)]
    fn mapped_word(&self) -> Option<NonNull<u8>> {
        let is_for_cpu = self.patient.world.routes.cpu_atomics(self.offset, Width::Bits64);
        self.patient.mapped(self.home, self.offset, 8).filter(|_| is_for_cpu)
    }

    /// The shortcut for a lock that nobody else wants: one atomic, and no future. Gives the ticket.
    #[inline(always)]
    fn take_if_mapped_and_free(&self) -> Option<u64> {
        let Context { world, state, .. } = self.patient;
        let word = self.mapped_word().filter(|_| !state.locks.has_tickets.load(Relaxed))?;
        // SAFETY: a variable is aligned, and this one is mapped.
        let seen = Some(Word(unsafe { load(word, 8) })).filter(|seen| seen.is_free())?;
        let held = seen.with_ticket_taken().claimed_by(world.pe());
        // SAFETY: as above.
        (unsafe { swap(seen, held).execute(word) } == seen.0).then_some(seen.next())
    }

    /// Executes an atomic on the word, and returns the word as it was. A blocking caller's deadline
    /// does not cut it short.
    #[inline(always)]
    async fn execute(&self, task: &Task<'_>, atomic: Atomic) -> Result<Word> {
        if task.blocks {
            return self.patient.exchange(self.word, atomic, self.home).map(Word);
        }
        self.is_changing.set(atomic.op != AtomicOp::Fetch);
        let old = task.exchange(self.word, atomic, self.home).await;
        self.is_changing.set(false);
        old.map(Word)
    }

    async fn read(&self, task: &Task<'_>) -> Result<Word> {
        self.validate(self.execute(task, atomic(AtomicOp::Fetch, 0_u64)).await?)
    }

    /// Returns the word as it was before, whose next ticket is now the caller's.
    async fn draw_ticket(&self, task: &Task<'_>) -> Result<Word> {
        self.validate(self.execute(task, atomic(AtomicOp::Add, Word::TAKE_TICKET)).await?)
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

    /// Changes the word from `seen` to `taken` with this PE as its holder, and says whether it did.
    async fn claim(&self, task: &Task<'_>, seen: Word, taken: Word) -> Result<bool> {
        let held = taken.claimed_by(self.patient.pe());
        if let Some(word) = self.mapped_word() {
            // SAFETY: a variable is aligned, and this one is mapped.
            return Ok(unsafe { swap(seen, held).execute(word) } == seen.0);
        }
        if task.blocks {
            return self.patient.block(async |task| self.claim_remotely(task, seen, held).await);
        }
        self.is_changing.set(true);
        let is_won = self.claim_remotely(task, seen, held).await;
        self.is_changing.set(false);
        is_won
    }

    /// If this future is dropped in flight, the claim may yet win. So its result goes to a cell that
    /// outlives the call, and the context releases the lock later if the cell says so.
    async fn claim_remotely(&self, task: &Task<'_>, seen: Word, held: Word) -> Result<bool> {
        let world = self.patient.world;
        task.awaited.set(Awaited::Completion { pe: self.home });
        let take_cell = || {
            task.obstacle.set(Obstacle::Room { pe: self.home });
            Ok(ClaimCell::take(world))
        };
        let cell = task.until(take_cell).await?;
        let free_cell = OnDrop(|| cell.free(world));
        let claim =
            Transfer::Atomic { atomic: swap(seen, held), result: Some(cell.address(world)) };
        // SAFETY: a variable is aligned, and the cell lasts as long as the world.
        let started =
            unsafe { task.start(Work::new(self.home, self.offset, claim), false) }.await?;
        core::mem::forget(free_cell);
        let settle_later = OnDrop(|| {
            // A claim that draws its ticket too has none if it loses.
            let has_ticket = seen.next() == held.next();
            let if_lost = self
                .note_work(held.serving(), if has_ticket { Note::GaveUp } else { Note::Nothing });
            self.ticket.set(None);
            self.release_later(
                held.serving(),
                Some(UnsettledClaim { cell, expected: seen.0, if_lost }),
            );
        });
        let ended = task.reach(Peers::One(self.home), started, Completion::Local).await;
        core::mem::forget(settle_later);
        let found = cell.read(world);
        cell.free(world);
        ended.map(|()| found == seen.0)
    }

    /// Spins briefly for the turn of `ticket`, if that is next in `seen`, and says whether it has
    /// claimed it. It polls with the claim itself, which saves a cache miss after the turn has come.
    fn claim_if_soon_next(&self, mut seen: Word, ticket: u64) -> bool {
        let (Some(word), world) = (self.mapped_word(), self.patient.world) else { return false };
        let poll = || {
            let due = match seen.ahead_of(ticket) {
                0 if seen.awaits(ticket) => seen,
                1 if seen.awaits(ticket) => seen.passed_on(),
                _ => return Some(false),
            };
            // SAFETY: a variable is aligned, and this one is mapped.
            seen = Word(unsafe { swap(due, due.claimed_by(world.pe())).execute(word) });
            (seen == due).then_some(true)
        };
        world.spin_before_sleep(poll) == Some(true)
    }

    async fn acquire(&self, task: &Task<'a>) -> Result<LockGuard<'a>> {
        task.begin(CallKind::Lock);
        task.describe(|| Subject::Lock(self.offset));
        let guard = |ticket| LockGuard { context: task.context, word: self.word, ticket };
        let ticket = match self.take_ticket_back() {
            Some(ticket) => ticket,
            None => {
                let seen = self.draw_ticket(task).await?;
                let drawn = seen.with_ticket_taken();
                if seen.is_free() && self.claim(task, drawn, drawn).await?
                    || task.blocks && self.claim_if_soon_next(drawn, seen.next())
                {
                    return Ok(guard(seen.next()));
                }
                seen.next()
            }
        };
        let _give_up =
            OnDrop(|| self.ticket.take().into_iter().for_each(|ticket| self.give_up(ticket)));
        let ticket = self.wait_for_turn(task, ticket).await?;
        self.ticket.set(None);
        Ok(guard(ticket))
    }

    /// Returns the ticket with which it has claimed the lock. That is a new one if it was passed over.
    async fn wait_for_turn(&self, task: &Task<'_>, mut ticket: u64) -> Result<u64> {
        let (world, mut stall) = (task.context.world, Stall::default());
        loop {
            self.ticket.set(Some(ticket));
            let seen = self.read(task).await?;
            if !seen.awaits(ticket) {
                ticket = self.draw_ticket(task).await?.next();
                self.ticket.set(Some(ticket));
            } else if seen.serving() == ticket {
                match self.claim(task, seen, seen).await? {
                    true => return Ok(ticket),
                    false => continue,
                }
            } else {
                let stalled = self.time(seen, &mut stall);
                // A turn that is seen for the first time is most likely about to move on.
                if stalled.is_zero() || !self.review(task, seen, stalled).await? {
                    require(
                        !(task.blocks
                            && stalled >= STALL
                            && seen.holder() == Some(world.pe())
                            && world.wait.is_only_active_thread(task.context.timeout.is_some())),
                        "this PE holds the lock already, and has no other thread that could release it",
                    )?;
                    task.sleeper.expect(self.doorbell(ticket));
                }
            }
            task.awaited.set(Awaited::Lock { holder: seen.holder() });
            task.pause().await;
        }
    }

    async fn try_acquire(&self, task: &Task<'a>) -> Result<Option<LockGuard<'a>>> {
        let context = task.context;
        task.begin(CallKind::TryLock);
        loop {
            let seen = self.read(task).await?;
            if seen.is_free() {
                let is_taken = self.claim(task, seen, seen.with_ticket_taken()).await?;
                return Ok(is_taken.then(|| LockGuard {
                    context,
                    word: self.word,
                    ticket: seen.next(),
                }));
            }
            context.progress()?;
            let stalled = {
                let stalls = &mut *context.world.lock(&context.state.locks.stalls);
                self.time(seen, &mut stalls[scatter(self.offset / 8, stalls.len())])
            };
            let is_finishing = |pe| context.world.wait.farewell(pe) == Some(Farewell::Finishing);
            match self.review(task, seen, stalled).await {
                Ok(true) => {}
                Ok(false) => return Ok(None),
                Err(Error::PeerFinished { pe }) if stalled < STALL && is_finishing(pe) => {
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
        }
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
    async fn review(&self, task: &Task<'_>, seen: Word, stalled: Duration) -> Result<bool> {
        let world = self.patient.world;
        let Some(pe) = seen.holder() else {
            let gave_up = self.has_note(task, seen.serving(), Note::GaveUp).await?;
            if !gave_up && stalled < STALL {
                return world.check_acknowledged().map(|()| false);
            }
            // A long line that nobody is in is what was left in the word before it became a lock.
            if !gave_up && seen.line_length() > (KEPT_TICKETS * world.size()) as u64 {
                return self.spoil();
            }
            if self.execute(task, swap(seen, seen.passed_on())).await? == seen {
                self.leave_note(seen.serving(), Note::Nothing);
                world.ring(self.doorbell(seen.serving() + 1));
            }
            return Ok(true);
        };
        world.check_acknowledged()?;
        let trouble = match world.absence(pe) {
            None if stalled >= STALL
                && self.has_note(task, seen.serving(), Note::Overdue { pe }).await? =>
            {
                Some(Error::UnlockTimedOut { pe })
            }
            absence => absence,
        };
        match trouble {
            // A holder releases before it leaves, so the word is read again after its state.
            Some(error) if self.read(task).await?.turn() == seen.turn() => Err(error),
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

    async fn has_note(&self, task: &Task<'_>, ticket: u64, note: Note) -> Result<bool> {
        let (offset, value) = self.note(ticket, note);
        let found: u64 = match task.blocks {
            true => self.patient.g_at(offset, self.home)?,
            false => task.load(offset, self.home).await?,
        };
        Ok(found == value)
    }

    /// The store that leaves a note.
    fn note_work(&self, ticket: u64, note: Note) -> Work {
        let (offset, value) = self.note(ticket, note);
        Work::new(self.home, offset, Transfer::Store { value, len: 8 })
    }

    #[cold]
    fn leave_note(&self, ticket: u64, note: Note) {
        // SAFETY: there is no buffer, and a note is aligned. It is a hint, so an error is ignored.
        let _ = unsafe { self.patient.perform(self.note_work(ticket, note)) };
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

    /// Has the context end the turn of `ticket` once all that it now has in flight is complete,
    /// unless that shows that a `claim` was lost. Until then a note makes other callers give up, in
    /// case this PE makes no more calls.
    #[cold]
    fn release_later(&self, ticket: u64, claim: Option<UnsettledClaim>) {
        let pe = self.patient.pe();
        let pass_on = Transfer::Atomic {
            atomic: atomic(AtomicOp::Add, passing_on(ticket, pe)),
            result: None,
        };
        let work = Work::new(self.home, self.offset, pass_on);
        self.patient.state.locked(|shared| shared.defer_release(work, claim));
        self.leave_note(ticket, Note::Overdue { pe });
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
        let _counted = context.counted(CallKind::Unlock);
        let change = passing_on(self.ticket, context.pe());
        let quiet = context.quiet();
        let started = match quiet {
            // The next holder would miss writes that are still in flight.
            Err(Error::Timeout { .. }) => quiet,
            // An atomic without a result times out only if it has not been started.
            _ => lock.patient.add(self.word, change, lock.home),
        };
        if let Err(Error::Timeout { .. }) = started {
            lock.release_later(self.ticket, None);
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
