//! The proxy: it drains a ring into a transport.

mod backlog;
mod check;

use core::mem::MaybeUninit;
use core::ptr::NonNull;

use crate::error::require;
use crate::lent::Lent;
use crate::link::Link;
use crate::memory::{claim, copy_past_cache, load, store};
use crate::queue::{Consumer, Format, Ring};
use crate::route::Place;
use crate::{
    Action, Command, Completion, Endpoint, Error, Peers, Profiler, Result, Traffic, Transfer, World,
};
pub use backlog::Pending;
use backlog::{Backlog, Ended, Stage};
pub use check::Buffers;
use check::{Checked, check};

/// The most commands that one step takes.
const BATCH: usize = 1024;
/// A put or get counts as one more command for each this many bytes, so that a ring full of large
/// copies does not keep the thread from its other rings.
const BYTES_PER_COMMAND: u64 = 1024;

/// How many short puts are decoded before the first is copied.
const PUT_RUN: usize = 128;

/// A staged put of at least this many bytes uses stores that bypass the cache.
const BULK_BYTES: usize = 16 << 10;

/// What a [`Proxy::step`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// Nothing to do.
    Idle,
    /// Nothing new, but operations are in flight.
    Waiting,
    /// Work, so there may be more.
    Worked,
}

/// Work that a CPU must keep doing on behalf of others. The embedder owns the loop and the thread.
///
/// This example serves several proxies in turn:
///
/// ```
/// use farput_core::{Proxy, Result, Step};
///
/// struct All<'a>(Vec<Box<dyn Proxy + 'a>>);
///
/// impl Proxy for All<'_> {
///     fn step(&mut self) -> Result<Step> {
///         self.0.iter_mut().try_fold(Step::Idle, |most, proxy| Ok(most.max(proxy.step()?)))
///     }
/// }
///
/// assert_eq!(All(Vec::new()).step(), Ok(Step::Idle));
/// ```
pub trait Proxy {
    /// Does a bounded amount of work, and never waits. After an error the proxy has stopped for
    /// good.
    fn step(&mut self) -> Result<Step>;

    /// Whether all work that earlier steps started is complete. If not, keep stepping and asking,
    /// and it becomes true.
    fn quiet(&mut self) -> Result<bool> {
        Ok(true)
    }
}

/// Calls [`World::progress`].
impl Proxy for &World<'_> {
    fn step(&mut self) -> Result<Step> {
        Ok(if self.progress()? { Step::Worked } else { Step::Idle })
    }
}

/// Drains one ring. It copies each command out, checks it, and only then acts.
///
/// A bad command touches no memory: it stops the ring, with a [`Fault`](crate::queue::Fault) that
/// both producers and host can read. A failed peer affects only the commands aimed at it.
pub struct RingProxy<'a, F: Format> {
    world: &'a World<'a>,
    consumer: Consumer<'a, F>,
    link: Link,
    backlog: Backlog<'a>,
    buffers: Buffers<'a>,
    profiler: Option<&'a dyn Profiler>,
    /// How many failed or finished peers the producers have been told of.
    reported: usize,
    /// What the producers were last told of peers that left without finishing.
    reported_drops: (usize, Option<usize>),
    /// Where and why it is stopping, and whether the producers have been told.
    stopping: Option<(u64, Error, bool)>,
}

impl<F: Format> core::fmt::Debug for RingProxy<'_, F> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("RingProxy").field("index", &self.consumer.index()).finish_non_exhaustive()
    }
}

impl<'a, F: Format> RingProxy<'a, F> {
    /// A proxy that keeps up to `backlog.len()` commands for slow peers while it serves the others.
    ///
    /// # Safety
    ///
    /// The endpoint was opened by the world's transport and has not been used. The memory that
    /// `buffers` allows is valid, and not behind a plain reference, while a command names it. The
    /// proxy is dropped, not leaked.
    pub unsafe fn new(
        world: &'a World<'a>,
        consumer: Consumer<'a, F>,
        endpoint: &'a mut dyn Endpoint,
        buffers: Buffers<'a>,
        backlog: &'a mut [Pending],
    ) -> Result<Self> {
        require(!backlog.is_empty(), "a proxy needs a backlog of at least one command")?;
        // SAFETY: the proxy holds the borrow for `'a`.
        let link = Link::new(world, unsafe { Lent::endpoint(endpoint) }, world.capabilities, true);
        Ok(Self {
            world,
            consumer,
            link,
            backlog: Backlog::new(backlog),
            buffers,
            profiler: world.wait.observer().and_then(|observer| observer.profiler()),
            reported: 0,
            reported_drops: (0, None),
            stopping: None,
        })
    }

    /// Its format's state, and its ring's memory, for a proxy that is built around this one.
    #[inline]
    pub fn format(&mut self) -> (&mut F, &Ring<'a>) {
        self.consumer.format()
    }

    /// Whether nothing in the link or the backlog must come first, so that loads and stores may go
    /// straight to mapped peers.
    #[inline(always)]
    fn can_bypass(&self) -> bool {
        self.link.is_open() && !self.backlog.has_unstarted(Peers::All)
    }

    /// Executes a run of plain stores to mapped peers, and returns how many. It leaves a bad store
    /// in the ring, for [`execute`](Self::execute) to report.
    #[inline(never)]
    fn store_run(&mut self, most: usize) -> usize {
        let (routes, lowest_offset) = (&self.world.routes, self.buffers.lowest_offset(self.world));
        // Decoding the whole run first gives its targets time to reach the cache.
        let mut run = [const { MaybeUninit::<(NonNull<u8>, u64)>::uninit() }; BATCH];
        let (mut taken, mut looked_up_singly) = (0, 1);
        loop {
            let mut last = None;
            let found = self.consumer.take_stores(looked_up_singly.min(most - taken), |plain| {
                last =
                    routes.window(plain.pe, plain.offset).filter(|_| plain.offset >= lowest_offset);
                let word = last.and_then(|window| window.word(plain.word_from(window.start)));
                let Some(target) = word else { return false };
                claim(target);
                run[taken].write((target, plain.value));
                taken += 1;
                true
            });
            let Some(window) = last.filter(|_| found > 0) else { break };
            let same_pe = self.consumer.take_words(&window, &mut run[taken..most]);
            taken += same_pe;
            // `take_words` does not pay off when the PE keeps changing, so then take more stores
            // singly.
            looked_up_singly = if same_pe < 2 { 32 } else { 1 };
            if let Some(profiler) = self.profiler {
                // With one store looked up at a time, all that were just taken are for one PE.
                looked_up_singly = 1;
                profiler.traffic(Traffic::of_stores(window.pe, found + same_pe, true));
            }
        }
        for entry in &run[..taken] {
            // SAFETY: the first `taken` entries were written, each with an aligned, mapped word.
            unsafe {
                let (target, value) = entry.assume_init();
                store(target, value, 8);
            }
        }
        taken
    }

    /// Executes a run of short puts to mapped peers, and returns how many. Like
    /// [`store_run`](Self::store_run), it leaves a bad one in the ring.
    #[inline(never)]
    fn put_run(&mut self, most: usize) -> usize {
        let (routes, buffers) = (&self.world.routes, self.buffers);
        let lowest_offset = buffers.lowest_offset(self.world);
        // Decoding the whole run first gives its targets time to reach the cache.
        let mut run = heapless::Vec::<_, PUT_RUN>::new();
        self.consumer.take_puts(most.min(PUT_RUN), |put| {
            let Place::Mapped(target) = routes.find(put.pe, put.offset, put.len) else {
                return false;
            };
            let is_fit = put.len <= BYTES_PER_COMMAND && put.offset >= lowest_offset;
            let source = buffers.resolve(put.source, put.len).ok().filter(|_| is_fit);
            claim(target);
            source.is_some_and(|source| run.push((source, target, put.len as usize)).is_ok())
        });
        for &(source, target, len) in &run {
            // SAFETY: both ranges have just been checked.
            unsafe { Transfer::Put { source, len }.execute(target) };
        }
        run.len()
    }

    /// Sends a run of plain stores to unmapped peers, and returns how many.
    #[inline(never)]
    fn send_run(&mut self, most: usize) -> usize {
        let (world, link, lowest_offset) =
            (self.world, &mut self.link, self.buffers.lowest_offset(self.world));
        let profiler = self.profiler;
        self.consumer.take_stores(most, |plain| {
            let is_sent = plain.offset >= lowest_offset
                && plain.offset.is_multiple_of(8)
                && world.routes.find(plain.pe, plain.offset, 8) == Place::Remote
                // SAFETY: the word has just been checked, and a run ends at the first refusal.
                && unsafe { link.try_store(world, plain.pe, plain.offset, plain.value) };
            if let Some(profiler) = profiler.filter(|_| is_sent) {
                profiler.traffic(Traffic::of_stores(plain.pe, 1, false));
            }
            is_sent
        })
    }

    #[inline(always)]
    fn execute(&mut self, Command { action, reply }: Command) -> Result<()> {
        let stage = match action {
            Action::Fence(peers) => {
                self.check_peers(peers)?;
                self.backlog.fence(peers);
                self.link.fence(self.world, peers)?;
                return self.end(Ended {
                    reply,
                    outcome: Ok(0),
                    completes: None,
                    reports_as_loss: false,
                });
            }
            Action::Quiet(peers) => {
                self.check_peers(peers)?;
                Stage::Quiet { peers, ticket: None, end: self.consumer.index() }
            }
            _ => match check(self.world, &self.buffers, &action, reply.is_some()) {
                Ok(checked) => match self.execute_mapped(self.counted(checked)) {
                    Some(value) => {
                        return self.end(Ended {
                            reply,
                            outcome: Ok(value),
                            completes: None,
                            reports_as_loss: false,
                        });
                    }
                    None => Stage::Starting { checked, fenced: false },
                },
                Err(error) => {
                    let fetches =
                        matches!(action, Action::Load { .. } | Action::Atomic { result: None, .. })
                            && reply.is_some();
                    return self.end(Ended {
                        reply,
                        outcome: Err(error),
                        completes: None,
                        reports_as_loss: !fetches,
                    });
                }
            },
        };
        let ended = self.backlog.admit(self.world, &mut self.link, stage, reply);
        ended.map_or(Ok(()), |ended| self.end(ended))
    }

    /// Tells the profiler of `checked`, if there is one.
    #[inline(always)]
    fn counted(&self, checked: Checked) -> Checked {
        if let Some(profiler) = self.profiler {
            profiler.traffic(Traffic::of(self.world, &{ checked.work }, true));
        }
        checked
    }

    fn check_peers(&self, peers: Peers) -> Result<()> {
        match peers {
            Peers::One(pe) if pe >= self.world.size() => self.world.check_pe(pe),
            _ => Ok(()),
        }
    }

    /// Executes the command with loads and stores if that is allowed, and returns what it fetched.
    #[inline(always)]
    fn execute_mapped(&self, mut checked: Checked) -> Option<u64> {
        let mut fetched = 0_u64;
        let cell = NonNull::from(&mut fetched).cast();
        checked.fetch_into(cell);
        if let Transfer::Put { source, len: len @ BULK_BYTES.. } = checked.work.transfer
            && self.put_staged(&checked, source, len)
        {
            // Only its signal is left.
            checked.work.transfer = Transfer::Put { source, len: 0 };
        }
        // SAFETY: the command is checked, and its buffer is vouched for or is `cell`, an aligned word.
        unsafe {
            let done = self.can_bypass() && checked.work.try_mapped(self.world);
            done.then(|| if checked.fetches == 0 { 0 } else { load(cell, checked.fetches) })
        }
    }

    /// Copies the data of a put that a kernel has staged, if its peer is mapped, and returns
    /// whether it did. It bypasses the cache, since this core has not read the data and will not
    /// read it again.
    #[inline(never)]
    fn put_staged(&self, checked: &Checked, source: NonNull<u8>, len: usize) -> bool {
        let within = |start: NonNull<u8>, size: usize| {
            source.addr().get().wrapping_sub(start.addr().get()) < size
        };
        let Some(target) = checked.work.mapped(self.world) else { return false };
        let heap = self.world.heap().region;
        let is_staged = matches!(self.buffers, Buffers::Within(_))
            && !heap.host.is_some_and(|start| within(start, heap.len))
            && source.addr().get().abs_diff(target.addr().get()) >= len;
        // SAFETY: the command is checked, and the ranges are disjoint.
        (is_staged && self.can_bypass())
            .then(|| unsafe { copy_past_cache(source, target, len) })
            .is_some()
    }

    #[inline(always)]
    fn end(&mut self, ended: Ended) -> Result<()> {
        report_end(&mut self.consumer, &mut self.link, ended)
    }

    fn drain(&mut self) -> Result<Step, (u64, Error)> {
        let world = self.world;
        let mut step = Step::Idle;
        self.consumer.refresh();
        self.report_failures();
        let here = self.consumer.index();
        if self.consumer.is_halted() {
            return Err((here, Error::Stopped));
        }
        if !self.backlog.is_empty() {
            let (before, mut fault) = (self.link.last(), Ok(()));
            self.backlog.retry(world, &mut self.link, |link, ended| {
                fault = fault.and_then(|()| report_end(&mut self.consumer, link, ended));
                step = Step::Worked;
            });
            fault.map_err(|error| (here, error))?;
            step = step.max(if self.link.last() == before { Step::Waiting } else { Step::Worked });
        }
        let mut taken = 0;
        while taken < BATCH && self.backlog.has_room() {
            if self.can_bypass() {
                taken += self.store_run(BATCH - taken);
                if F::PUT_UNITS > 0 {
                    taken += self.put_run(BATCH - taken);
                }
            }
            if world.is_networked()
                && self.link.takes_stores(world)
                && !self.backlog.has_unstarted(Peers::All)
            {
                taken += self.send_run(BATCH - taken);
            }
            if taken == BATCH {
                break;
            }
            let index = self.consumer.index();
            let Some(command) = self.consumer.next().map_err(|error| (index, error))? else {
                break;
            };
            self.execute(command).map_err(|error| (index, error))?;
            taken += weight(&command.action);
        }
        if !self.link.is_idle() {
            self.link.progress(world).map_err(|error| (self.consumer.index(), error))?;
            report_loss(&mut self.consumer, &mut self.link);
        } else if self.backlog.is_empty() {
            self.consumer.complete(self.consumer.index());
        }
        self.consumer.release();
        Ok(if taken > 0 { Step::Worked } else { step })
    }

    #[inline]
    fn report_failures(&mut self) {
        self.world.notice_failures();
        let gone = self.world.gone_count();
        if gone != self.reported {
            self.reported = gone;
            if let Some(pe) = self.world.newest_failure() {
                self.consumer.report_failures(self.world.failed().count(), pe);
            }
        }
        let early = self.world.early_count();
        if early > 0 {
            let drops = (early, self.world.early_leaver());
            if core::mem::replace(&mut self.reported_drops, drops) != drops {
                self.consumer.report_drops(drops.0, drops.1);
            }
        }
    }

    /// Stops the proxy. It releases every buffer before it tells the producers, who may then free
    /// them.
    #[cold]
    fn stop(&mut self, index: u64, error: Error) -> Result<Step> {
        let (index, error, told) = *self.stopping.get_or_insert((index, error, false));
        if !told {
            self.link.stop(error);
            if self.link.reached(self.world, Peers::All, 0, Completion::Local).is_ok() {
                return Ok(Step::Waiting);
            }
            self.consumer.report_fault(index, error);
            self.stopping = Some((index, error, true));
        }
        Err(error)
    }
}

/// How much of a step's [`BATCH`] a command uses.
#[inline(always)]
fn weight(action: &Action) -> usize {
    match *action {
        Action::Put { len, .. } | Action::Get { len, .. } => {
            1 + (len / BYTES_PER_COMMAND).min(BATCH as u64) as usize
        }
        _ => 1,
    }
}

fn report_loss<F: Format>(consumer: &mut Consumer<'_, F>, link: &mut Link) {
    if let Some(pe) = link.take_lost() {
        consumer.report_loss(pe);
    }
}

/// Reports a command's outcome to its producer. An error other than a peer's failure or departure
/// is returned instead, and stops the ring.
#[inline(always)]
fn report_end<F: Format>(
    consumer: &mut Consumer<'_, F>,
    link: &mut Link,
    ended: Ended,
) -> Result<()> {
    // Losses are published first, so that a producer whose quiet has ended sees them.
    report_loss(consumer, link);
    match ended.outcome {
        Ok(_) => ended.completes.into_iter().for_each(|index| consumer.complete(index)),
        Err(Error::PeerFailed { pe } | Error::PeerFinished { pe }) if ended.reports_as_loss => {
            consumer.report_loss(pe)
        }
        Err(Error::PeerFailed { .. } | Error::PeerFinished { .. }) => {}
        Err(error) => return Err(error),
    }
    if let Some(token) = ended.reply {
        consumer.reply(token, ended.outcome);
    }
    Ok(())
}

impl<F: Format> Proxy for RingProxy<'_, F> {
    #[inline]
    fn step(&mut self) -> Result<Step> {
        let outcome = match self.stopping {
            None => self.drain(),
            Some((index, error, _)) => Err((index, error)),
        };
        outcome.or_else(|(index, error)| self.stop(index, error))
    }

    fn quiet(&mut self) -> Result<bool> {
        let complete =
            self.link.reached(self.world, Peers::All, self.link.last(), Completion::Remote);
        report_loss(&mut self.consumer, &mut self.link);
        match complete {
            Ok(complete) => Ok(complete && self.backlog.is_empty()),
            Err(error) => self.stop(self.consumer.index(), error).map(|_| false),
        }
    }
}

impl<F: Format> Drop for RingProxy<'_, F> {
    fn drop(&mut self) {
        let mut rounds = 0_u32;
        while self.stop(self.consumer.index(), Error::Stopped).is_ok() {
            self.world.wait.pause(rounds);
            rounds = rounds.saturating_add(1);
        }
    }
}
