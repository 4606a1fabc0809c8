//! Gather, scatter and scatter-add: one element at each of a list of places.
//!
//! A call goes through its list in rounds. In each it reaches mapped PEs directly, packs the places
//! on other PEs into [requests](crate::emulate::lists), sends those and waits for their answers. It
//! waits for a lane only while it holds none, and only while the calls that have them get on, since
//! their futures may never be polled. Where it gets no lane, it uses an operation for each element.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use super::loan::Loan;
use super::task::{Obstacle, Task};
use super::{Context, Nonblocking};
use crate::element::sealed::{AtomicScalar as _, Scalar as _};
use crate::emulate::ListLane;
use crate::emulate::lists::{
    Access, Header, INDEX_BYTES, LANES, Layout, REFUSED, is_word, word_at,
};
use crate::error::fits;
use crate::link::Work;
use crate::reactor::Words;
use crate::route::Place;
use crate::{
    Addend, Atomic, Awaited, CallKind, Completion, Element, Error, Peers, Result, Slice, Traffic,
    Transfer, World,
};

impl Context<'_> {
    /// Sets `into[i]` to element `index` of `from` on `pe`, where `places[i]` is `(pe, index)`.
    ///
    /// Over a network it sends each PE one request, which that PE's CPU answers in
    /// [`World::progress`]. A list that has a bad place is refused whole.
    ///
    /// ```
    /// # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
    /// let (table, mut rows) = (pe.alloc_zeroed::<[f32; 16]>(1000)?, [[0.0; 16]; 3]);
    /// let places = [7, 512, 90].map(|key| (key % pe.size(), key / pe.size()));
    /// pe.gather(&mut rows, &table, &places)?;
    /// pe.scatter_add(&table, &[[0.5; 16]; 3], &places)
    /// # }
    /// ```
    pub fn gather<'s, T: Element>(
        &self,
        into: &mut [T],
        from: impl Into<Slice<'s, T>>,
        places: &[(usize, usize)],
    ) -> Result<()> {
        // SAFETY: `into` is borrowed until the future has been dropped.
        unsafe { self.block_on_list(Access::Gather, from.into(), into.into(), places) }
    }

    /// Sets element `index` of `to` on `pe` to `data[i]`, where `places[i]` is `(pe, index)`, and
    /// completes that. A place that is listed twice is written in either order. See
    /// [`gather`](Self::gather).
    pub fn scatter<'s, T: Element>(
        &self,
        to: impl Into<Slice<'s, T>>,
        data: &[T],
        places: &[(usize, usize)],
    ) -> Result<()> {
        // SAFETY: `data` is borrowed until the future has been dropped, and is only read.
        unsafe { self.block_on_list(Access::Scatter, to.into(), data.into(), places) }
    }

    /// A [`scatter`](Self::scatter) that adds. Each number is added as by [`add`](Self::add), so
    /// PEs may list the same place, and one list may have it twice.
    ///
    /// Where only the network may execute atomics on the array, each number is an operation.
    pub fn scatter_add<'s, T: Addend>(
        &self,
        to: impl Into<Slice<'s, T>>,
        data: &[T],
        places: &[(usize, usize)],
    ) -> Result<()> {
        // SAFETY: `data` is borrowed until the future has been dropped, and is only read.
        unsafe { self.block_on_list(addition::<T>(), to.into(), data.into(), places) }
    }

    /// # Safety
    ///
    /// As for [`Task::access_list`].
    #[inline(always)]
    unsafe fn block_on_list<T: Element>(
        &self,
        access: Access,
        array: Slice<'_, T>,
        values: NonNull<[T]>,
        places: &[(usize, usize)],
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.block(async |task| unsafe { task.access_list(access, array, values, places) }.await)
            .map_err(|error| self.blame_transfer(error))
    }
}

impl Nonblocking<'_> {
    /// [`Context::gather`] as a future, which gives `into` back filled.
    pub fn gather<'s, T: Element, B: AsMut<[T]> + Send + 'static>(
        self,
        mut into: B,
        from: impl Into<Slice<'s, T>>,
        places: &[(usize, usize)],
    ) -> impl Future<Output = Result<B>> + Send {
        let from = from.into();
        self.context.drive(async move |task| {
            // SAFETY: this pinned future owns `into`, which borrows nothing.
            unsafe { task.access_list(Access::Gather, from, into.as_mut().into(), places) }.await?;
            Ok(into)
        })
    }

    /// [`Context::scatter`] as a future, which gives `data` back.
    pub fn scatter<'s, T: Element, B: AsRef<[T]> + Send + 'static>(
        self,
        to: impl Into<Slice<'s, T>>,
        data: B,
        places: &[(usize, usize)],
    ) -> impl Future<Output = Result<B>> + Send {
        self.write_list(Access::Scatter, to.into(), data, places)
    }

    /// [`Context::scatter_add`] as a future, which gives `data` back.
    pub fn scatter_add<'s, T: Addend, B: AsRef<[T]> + Send + 'static>(
        self,
        to: impl Into<Slice<'s, T>>,
        data: B,
        places: &[(usize, usize)],
    ) -> impl Future<Output = Result<B>> + Send {
        self.write_list(addition::<T>(), to.into(), data, places)
    }

    fn write_list<T: Element, B: AsRef<[T]> + Send + 'static>(
        self,
        access: Access,
        to: Slice<'_, T>,
        data: B,
        places: &[(usize, usize)],
    ) -> impl Future<Output = Result<B>> + Send {
        self.context.drive(async move |task| {
            // SAFETY: this pinned future owns `data`, which borrows nothing, and is only read.
            unsafe { task.access_list(access, to, data.as_ref().into(), places) }.await?;
            Ok(data)
        })
    }
}

fn addition<T: Addend>() -> Access {
    Access::Atomic(T::Scalar::ADD, T::Scalar::WIDTH)
}

/// How long other calls may leave all lanes to a PE idle before a call goes on without them.
const IDLE_LANES: Duration = Duration::from_millis(20);

/// The stages of a lane that a call holds: it takes entries, its put has been begun, and its peer
/// has been told.
const OPEN: u8 = 0;
const PUT: u8 = 1;
const ANNOUNCED: u8 = 2;

/// Ends the chain of a call's lanes, which are numbered `pe * LANES + lane`.
const NO_LANE: u32 = u32::MAX;

/// One call's progress through its list. Dropping it frees its lanes.
struct ListCall<'c, T> {
    task: &'c Task<'c>,
    access: Access,
    offset: u64,
    len: usize,
    values: NonNull<T>,
    places: &'c [(usize, usize)],
    /// Whether the CPU may do this to the array, here and on the peers.
    is_for_cpu: bool,
    layout: Layout,
    /// The position in the list at which this round began.
    round_start: usize,
    /// Whether it still waits for lanes that other calls have.
    is_patient: bool,
    /// The lane that it took last.
    newest: u32,
    /// Where the places on recent PEs go, by the PE's number modulo their count.
    targets: [Option<Target<'c>>; 16],
}

/// Where the places on one PE go.
#[derive(Clone, Copy)]
struct Target<'c> {
    pe: usize,
    /// The lane that the call is filling, if the PE is not mapped.
    lane: Option<(usize, &'c ListLane)>,
    /// That lane's buffer, or else the PE's array.
    memory: NonNull<u8>,
}

/// Why packing has stopped before a position in the list.
enum Stop {
    /// The list has ended, or this round has no room for more.
    RoundIsOver,
    /// The place needs operations of its own.
    NeedsOperations,
    /// Other calls have all lanes to this PE.
    NoLane(usize),
    /// This lane to this PE has just been filled.
    Full(usize, usize),
}

impl Task<'_> {
    /// # Safety
    ///
    /// `values` stays valid until the future is dropped, for writes too if this is a gather.
    #[inline]
    pub(super) async unsafe fn access_list<T: Element>(
        &self,
        access: Access,
        array: Slice<'_, T>,
        values: NonNull<[T]>,
        places: &[(usize, usize)],
    ) -> Result<()> {
        let world = self.context.world;
        self.begin(if access == Access::Gather { CallKind::Gather } else { CallKind::Scatter });
        if values.len() != places.len() {
            let (one, other) = (values.len() as u64, places.len() as u64);
            return Err(Error::Mismatch {
                what: "the length of a list and of its values",
                one,
                other,
            });
        }
        let (last_pe, last_index) =
            places.iter().fold((0, 0), |last, &(pe, index)| (pe.max(last.0), index.max(last.1)));
        let offset = array.offset_in(world, 0)?;
        if places.is_empty() {
            return Ok(());
        }
        world.check_pe(last_pe).and(fits(last_index.saturating_add(1), array.len()))?;
        let is_for_cpu = match access {
            Access::Atomic(_, width) => world.routes.cpu_atomics(offset, width),
            _ => true,
        };
        let mut call = ListCall {
            task: self,
            access,
            offset,
            len: array.len(),
            values: values.cast::<T>(),
            places,
            is_for_cpu,
            layout: Layout::new(world.control.list_lane_bytes, access, size_of::<T>()),
            round_start: 0,
            is_patient: true,
            newest: NO_LANE,
            targets: [None; 16],
        };
        let (mut next, mut loan, mut idle_since) = (0, None, None);
        while next < places.len() {
            (call.round_start, call.targets) = (next, [None; 16]);
            loop {
                match call.pack(&mut next) {
                    Stop::RoundIsOver => break,
                    // The peer can work on this request while the next is being packed.
                    Stop::Full(pe, lane) => {
                        call.put(pe, lane).await?;
                        if call.fence(pe)? {
                            call.announce(pe, lane, false).await?;
                        }
                    }
                    Stop::NoLane(pe) => {
                        call.is_patient = call.may_get_lane(pe, &mut idle_since);
                        self.awaited.set(Awaited::Completion { pe });
                        self.obstacle.set(Obstacle::Room { pe });
                        self.pause().await;
                    }
                    Stop::NeedsOperations => {
                        let first = values.addr().get();
                        let addresses = first..first + values.len() * size_of::<T>();
                        loan.get_or_insert_with(|| {
                            Loan::new(self.context, Peers::All, Some(addresses))
                        });
                        // SAFETY: the loan lasts until the operations have let go of the values.
                        unsafe { call.start_operations(next) }.await?;
                        next += 1;
                    }
                }
            }
            call.send().await?;
            call.receive().await?;
        }
        if loan.is_none() {
            return Ok(());
        }
        self.flush(Peers::All, Completion::Remote).await?;
        core::mem::forget(loan);
        // Operations that were lost with a peer count as flushed.
        places
            .iter()
            .take_while(|_| world.gone_count() > 0)
            .try_for_each(|&(pe, _)| world.check_pe(pe))
    }
}

impl<'c, T: Element> ListCall<'c, T> {
    /// Does or packs the places from `next` on, as far as it can.
    fn pack(&mut self, next: &mut usize) -> Stop {
        // Each kind of access gets a loop of its own.
        match self.access {
            Access::Gather => self.pack_for(Access::Gather, next),
            Access::Scatter => self.pack_for(Access::Scatter, next),
            access => self.pack_for(access, next),
        }
    }

    #[inline(always)]
    fn pack_for(&mut self, access: Access, next: &mut usize) -> Stop {
        let Self { places, values, round_start, layout, .. } = *self;
        // A gather records positions within its round in 32 bits.
        let end = places.len().min(round_start.saturating_add(u32::MAX as usize));
        for (position, &(pe, index)) in (*next..).zip(&places[*next..end]) {
            let slot = pe % self.targets.len();
            let target = match self.targets[slot].filter(|target| target.pe == pe) {
                Some(target) => target,
                None => match self.find_target(pe) {
                    Ok(target) => *self.targets[slot].insert(target),
                    Err(stop) => {
                        *next = position;
                        return stop;
                    }
                },
            };
            // SAFETY: there is a value for each place.
            let value = unsafe { values.add(position) };
            let Some((lane, state)) = target.lane else {
                // SAFETY: the array is mapped and aligned, and the index has been checked.
                unsafe {
                    access.execute(
                        target.memory.cast::<T>().add(index).cast(),
                        value.cast(),
                        size_of::<T>(),
                    )
                };
                continue;
            };
            let count = state.count.load(Relaxed) as usize;
            // SAFETY: this call holds the lane, which has room for this entry, and which no peer
            // writes before it is announced.
            unsafe {
                let entry = target.memory.add(layout.entry(count));
                entry.cast().write_unaligned(index as u32);
                if access == Access::Gather {
                    let record = target.memory.add(layout.positions + count * INDEX_BYTES);
                    record.cast().write_unaligned((position - round_start) as u32);
                } else {
                    entry.add(INDEX_BYTES).cast().write_unaligned(value.read_unaligned());
                }
            }
            state.count.store(count as u32 + 1, Relaxed);
            if count + 1 == layout.capacity {
                (*next, self.targets[slot]) = (position + 1, None);
                return Stop::Full(pe, lane);
            }
        }
        *next = end;
        Stop::RoundIsOver
    }

    #[inline(never)]
    fn find_target(&mut self, pe: usize) -> Result<Target<'c>, Stop> {
        let array = self.task.context.mapped(pe, self.offset, self.len * size_of::<T>());
        if let Some(memory) = array.filter(|_| self.is_for_cpu) {
            return Ok(Target { pe, lane: None, memory });
        }
        let is_open = |&lane: &usize| {
            let state = self.state(pe, lane);
            state.holder.load(Relaxed) == self.id() && state.stage.load(Relaxed) == OPEN
        };
        let lane = (0..LANES).find(is_open).map_or_else(|| self.take_lane(pe), Ok)?;
        Ok(Target { pe, lane: Some((lane, self.state(pe, lane))), memory: self.buffer(pe, lane) })
    }

    /// Takes an empty lane to `pe`.
    fn take_lane(&mut self, pe: usize) -> Result<usize, Stop> {
        let world = self.world();
        let is_remote =
            |offset, len: usize| world.routes.find(pe, offset, len as u64) == Place::Remote;
        let is_served = self.is_for_cpu
            && self.layout.capacity > 0
            && u32::try_from(self.len).is_ok()
            && is_remote(0, 0)
            && is_remote(self.offset, self.len * size_of::<T>())
            // All members of a segment have the same kind of memory, and a CPU cannot serve a GPU's.
            && world.routes.mapped(world.pe, self.offset, 0).is_some();
        let mut holds_one = false;
        for lane in (0..LANES).filter(|_| is_served) {
            let state = self.state(pe, lane);
            match state.holder.compare_exchange(0, self.id(), Acquire, Relaxed) {
                Ok(_) if self.is_empty(pe, lane) => {
                    state.orphan_of.store(0, Relaxed);
                    state.count.store(0, Relaxed);
                    state.stage.store(OPEN, Relaxed);
                    state.previous.store(self.newest, Relaxed);
                    self.newest = (pe * LANES + lane) as u32;
                    return Ok(lane);
                }
                Ok(_) => state.holder.store(0, Release),
                Err(holder) => holds_one |= holder == self.id(),
            }
        }
        Err(match is_served && self.is_patient {
            _ if holds_one => Stop::RoundIsOver,
            true if self.newest != NO_LANE => Stop::RoundIsOver,
            true => Stop::NoLane(pe),
            false => Stop::NeedsOperations,
        })
    }

    /// Whether the lanes to `pe` are in use, so that one will be free soon. `idle_since` keeps the sum
    /// of their requests' numbers, and since when that has stood with no answer to come.
    fn may_get_lane(&self, pe: usize, idle_since: &mut Option<(usize, Duration)>) -> bool {
        let (world, now) = (self.world(), self.world().wait.now());
        let numbers =
            (0..LANES).map(|lane| usize::from(self.state(pe, lane).number.load(Relaxed))).sum();
        let awaits_answer = (0..LANES).any(|lane| world.list_answer(pe, lane).is_none());
        idle_since.take_if(|&mut (before, _)| awaits_answer || before != numbers);
        now.saturating_sub(idle_since.get_or_insert((numbers, now)).1) < IDLE_LANES
    }

    /// Whether nothing of an earlier call, which was dropped or timed out, is still on its way.
    fn is_empty(&self, pe: usize, lane: usize) -> bool {
        let (world, state) = (self.world(), self.state(pe, lane));
        if let Some(stray_link) = state.stray_link.load(Relaxed).checked_sub(1) {
            let ticket = state.stray_ticket.load(Relaxed);
            let has_arrived = self.task.context.state.locked(|shared| {
                shared.link.id() == stray_link
                    && shared.link.reached(world, Peers::One(pe), ticket, Completion::Remote)
                        == Ok(true)
            });
            if !has_arrived {
                return false;
            }
            state.stray_link.store(0, Relaxed);
        }
        world.list_answer(pe, lane).is_some()
    }

    /// Starts the put, get or atomics of one place.
    ///
    /// # Safety
    ///
    /// Its value stays valid until they are locally complete.
    async unsafe fn start_operations(&self, position: usize) -> Result<()> {
        let ((pe, index), len) = (self.places[position], size_of::<T>());
        let offset = self.offset + (index * len) as u64;
        let step =
            if let Access::Atomic(_, width) = self.access { width.bytes() } else { len.max(1) };
        for skip in (0..len).step_by(step) {
            // SAFETY: there is a value for each place, and the caller keeps it valid.
            unsafe {
                let value = self.values.add(position).cast::<u8>().add(skip);
                let transfer = match self.access {
                    Access::Gather => Transfer::Get { destination: value, len },
                    Access::Scatter if is_word(offset, len) => {
                        Transfer::Store { value: word_at(value, len), len }
                    }
                    Access::Scatter => Transfer::Put { source: value, len },
                    Access::Atomic(op, width) => Transfer::Atomic {
                        atomic: Atomic::new(op, width, word_at(value, step)),
                        result: None,
                    },
                };
                self.task.start(Work::new(pe, offset + skip as u64, transfer), true).await?;
            }
        }
        Ok(())
    }

    /// Sends what is left. It puts all requests before it announces any, so that the waits between
    /// the two overlap.
    async fn send(&self) -> Result<()> {
        let in_stage = |stage| {
            self.chain(self.newest)
                .filter(move |&(pe, lane)| self.state(pe, lane).stage.load(Relaxed) == stage)
        };
        for (pe, lane) in in_stage(OPEN) {
            self.put(pe, lane).await?;
        }
        let (mut unannounced, mut last_put) = (in_stage(PUT).peekable(), None);
        while let Some((pe, lane)) = unannounced.next() {
            if !self.fence(pe)? {
                let last = || self.task.context.state.locked(|shared| shared.link.last());
                let last_put = *last_put.get_or_insert_with(last);
                self.task.reach(Peers::One(pe), last_put, Completion::Remote).await?;
            }
            self.announce(pe, lane, unannounced.peek().is_some()).await?;
        }
        Ok(())
    }

    async fn put(&self, pe: usize, lane: usize) -> Result<()> {
        let (world, state, source) = (self.world(), self.state(pe, lane), self.buffer(pe, lane));
        let count = state.count.load(Relaxed) as usize;
        let header = Header::new(self.access, self.offset, self.len, size_of::<T>(), count);
        let put = Transfer::Put { source, len: self.layout.entry(count) };
        state.stage.store(PUT, Relaxed);
        let (bytes, is_get) = ((count * size_of::<T>()) as u64, self.access == Access::Gather);
        self.task.count_traffic(Traffic::by_transport(pe, count as u64, bytes, is_get));
        // SAFETY: this call holds the lane, which is longer than a header and lasts as long as the world.
        unsafe {
            source.cast().write_unaligned(header);
            self.task
                .start(Work::new(pe, world.control.list_inbox(pe, world.pe, lane), put), true)
                .await?;
        }
        Ok(())
    }

    /// Orders the puts to `pe` before their announcements, if the transport can do that by itself.
    fn fence(&self, pe: usize) -> Result<bool> {
        self.task.context.state.locked(|shared| shared.link.fence_endpoint(self.world(), pe))
    }

    async fn announce(&self, pe: usize, lane: usize, more: bool) -> Result<()> {
        let (world, state) = (self.world(), self.state(pe, lane));
        let number = state.number.load(Relaxed).wrapping_add(1) & !REFUSED;
        let store = Transfer::Store { value: number.into(), len: 2 };
        let work = Work::new(pe, world.control.list_words(world.pe, lane).asked, store);
        // SAFETY: there is no buffer, and the word is aligned.
        unsafe { self.task.start(work, more) }.await?;
        state.number.store(number, Relaxed);
        state.stage.store(ANNOUNCED, Relaxed);
        Ok(())
    }

    /// Waits for each answer, takes its values, and frees its lane.
    async fn receive(&mut self) -> Result<()> {
        let (task, world) = (self.task, self.world());
        for (pe, lane) in self.chain(self.newest) {
            let state = self.state(pe, lane);
            task.awaited.set(Awaited::Completion { pe });
            let answer = task.until(|| {
                if let Some(answer) = world.list_answer(pe, lane) {
                    return Ok(Some(answer));
                }
                let offset = world.control.list_words(pe, lane).answered;
                task.obstacle.set(Obstacle::Variables(Words { offset, size: 2, count: 1 }));
                let check = |shared: &mut super::Shared| shared.link.check_running(world);
                world.check_pe(pe).and_then(|()| task.context.state.locked(check)).map(|()| None)
            });
            if answer.await? & REFUSED != 0 {
                let len = (self.len * size_of::<T>()) as u64;
                return Err(Error::NotSymmetric { pe, offset: self.offset, len });
            }
            if self.access == Access::Gather {
                self.unpack(self.buffer(pe, lane), state.count.load(Relaxed) as usize);
            }
            self.newest = state.previous.load(Relaxed);
            state.holder.store(0, Release);
        }
        Ok(())
    }

    fn unpack(&self, buffer: NonNull<u8>, count: usize) {
        let Self { places, values, round_start, layout, .. } = *self;
        for nth in 0..count {
            // SAFETY: the lane has `count` positions and values, and the peer has finished writing
            // those. Each position is within the list, for each place of which there is a value.
            unsafe {
                let record = buffer.add(layout.positions).cast::<u32>().add(nth).read_unaligned();
                let position = round_start + record as usize;
                assert!(position < places.len());
                let value = buffer.add(layout.values).cast::<T>().add(nth).read_unaligned();
                values.add(position).write_unaligned(value);
            }
        }
    }
}

impl<'c, T> ListCall<'c, T> {
    #[inline(always)]
    fn world(&self) -> &'c World<'c> {
        self.task.context.world
    }

    #[inline(always)]
    fn id(&self) -> usize {
        self.task.id()
    }

    #[inline(always)]
    fn state(&self, pe: usize, lane: usize) -> &'c ListLane {
        &self.world().routes.peers[pe].list_lanes[lane]
    }

    #[inline(always)]
    fn buffer(&self, pe: usize, lane: usize) -> NonNull<u8> {
        let world = self.world();
        world.control_address(world.control.list_outbox(world.pe, pe, lane))
    }

    /// This call's lanes from `first` on, each as its PE and number. One may be freed once it is given.
    fn chain(&self, mut first: u32) -> impl Iterator<Item = (usize, usize)> + use<'c, T> {
        let peers = self.world().routes.peers;
        core::iter::from_fn(move || {
            let (pe, lane) =
                (first != NO_LANE).then_some((first as usize / LANES, first as usize % LANES))?;
            first = peers[pe].list_lanes[lane].previous.load(Relaxed);
            Some((pe, lane))
        })
    }
}

impl<T> Drop for ListCall<'_, T> {
    fn drop(&mut self) {
        for (pe, lane) in self.chain(self.newest) {
            let (state, context) = (self.state(pe, lane), self.task.context.state);
            match state.stage.load(Relaxed) {
                // No answer will show that this request has arrived, and it must not overtake the next.
                PUT => context.locked(|shared| {
                    state.stray_link.store(shared.link.id() + 1, Relaxed);
                    state.stray_ticket.store(shared.link.last(), Relaxed);
                }),
                // The peer may still carry a write out, so fences and quiets must now wait for that.
                ANNOUNCED if self.access != Access::Gather => context.locked(|shared| {
                    state.orphan_of.store(shared.link.id() + 1, Relaxed);
                    shared.link.adopt_orphan(pe);
                }),
                _ => {}
            }
            state.holder.store(0, Release);
        }
    }
}
