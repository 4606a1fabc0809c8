//! Gather, scatter and scatter-add: one element at each of a list of places.
//!
//! A call goes through its list in rounds. In each it reaches mapped PEs directly, packs the places
//! on other PEs into [requests](crate::emulate::lists), sends those and waits for their answers. It
//! never waits for a lane that another call has, since that call's future may not be polled. Where
//! it gets no lane, it uses an operation for each element.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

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
use crate::memory::{copy, read, write};
use crate::reactor::Words;
use crate::route::Place;
use crate::{
    Addend, Atomic, Awaited, Completion, Element, Error, Peers, Result, Slice, Transfer, World,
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
    /// The lane that it took last, and the first in the chain that is not yet announced.
    newest: u32,
    unannounced: u32,
}

/// Why packing has stopped before a position in the list.
enum Stop {
    /// The list has ended, or this round has no room for more.
    RoundIsOver,
    /// The place needs operations of its own.
    NeedsOperations,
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
            newest: NO_LANE,
            unannounced: NO_LANE,
        };
        let (mut next, mut loan) = (0, None);
        while next < places.len() {
            call.round_start = next;
            while let Stop::NeedsOperations = call.pack(&mut next) {
                let first = values.addr().get();
                let addresses = first..first + values.len() * size_of::<T>();
                loan.get_or_insert_with(|| Loan::new(self.context, Peers::All, Some(addresses)));
                // SAFETY: the loan lasts until the operations have let go of the values.
                unsafe { call.start_operations(next) }.await?;
                next += 1;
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
        let (context, size) = (self.task.context, size_of::<T>());
        // A gather records positions within its round in 32 bits.
        let end = self.places.len().min(self.round_start.saturating_add(u32::MAX as usize));
        for position in *next..end {
            let (pe, index) = self.places[position];
            // SAFETY: there is a value for each place.
            let value = unsafe { self.values.add(position) }.cast::<u8>();
            if let Some(element) = context.mapped(pe, self.offset + (index * size) as u64, size)
                && self.is_for_cpu
            {
                // SAFETY: the element is mapped, and aligned as its type is.
                unsafe { access.execute(element, value, size) };
                continue;
            }
            let (lane, count) = match self.open_lane(pe).map_or_else(|| self.take_lane(pe), Ok) {
                Ok(open) => open,
                Err(stop) => {
                    *next = position;
                    return stop;
                }
            };
            let buffer = self.buffer(pe, lane);
            // SAFETY: this call holds the lane, which has room for this entry.
            unsafe {
                let entry = buffer.add(self.layout.entry(count));
                write(entry, index as u32);
                if access == Access::Gather {
                    let record = buffer.add(self.layout.positions + count * INDEX_BYTES);
                    write(record, (position - self.round_start) as u32);
                } else {
                    copy(value, entry.add(INDEX_BYTES), size);
                }
            }
            self.state(pe, lane).count.store(count as u32 + 1, Relaxed);
        }
        *next = end;
        Stop::RoundIsOver
    }

    /// A lane to `pe` that this call holds and has not filled, and how many entries it has.
    #[inline(always)]
    fn open_lane(&self, pe: usize) -> Option<(usize, usize)> {
        (0..LANES).find_map(|lane| {
            let state = self.state(pe, lane);
            let count = state.count.load(Relaxed) as usize;
            (state.holder.load(Relaxed) == self.id() && count < self.layout.capacity)
                .then_some((lane, count))
        })
    }

    /// Takes an empty lane to `pe`.
    #[inline(never)]
    fn take_lane(&mut self, pe: usize) -> Result<(usize, usize), Stop> {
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
                    state.previous.store(self.newest, Relaxed);
                    self.newest = (pe * LANES + lane) as u32;
                    return Ok((lane, 0));
                }
                Ok(_) => state.holder.store(0, Release),
                Err(holder) => holds_one |= holder == self.id(),
            }
        }
        Err(if holds_one { Stop::RoundIsOver } else { Stop::NeedsOperations })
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

    /// Puts all requests, and only then announces each, so that the waits between the two overlap.
    async fn send(&mut self) -> Result<()> {
        let (task, world) = (self.task, self.world());
        self.unannounced = self.newest;
        let mut last_put = 0;
        for (pe, lane) in self.chain(self.newest) {
            let (source, count) =
                (self.buffer(pe, lane), self.state(pe, lane).count.load(Relaxed) as usize);
            // SAFETY: this call holds the lane, which is longer than a header.
            unsafe {
                write(
                    source,
                    Header::new(self.access, self.offset, self.len, size_of::<T>(), count),
                )
            };
            let put = Transfer::Put { source, len: self.layout.entry(count) };
            let work = Work::new(pe, world.control.list_inbox(pe, world.pe, lane), put);
            // SAFETY: the lane lasts as long as the world.
            last_put = unsafe { task.start(work, true) }.await?;
        }
        for (pe, lane) in self.chain(self.newest) {
            if !task.context.state.locked(|shared| shared.link.fence_endpoint(world, pe))? {
                task.reach(Peers::One(pe), last_put, Completion::Remote).await?;
            }
            let state = self.state(pe, lane);
            let number = state.number.load(Relaxed).wrapping_add(1) & !REFUSED;
            let store = Transfer::Store { value: number.into(), len: 2 };
            let previous = state.previous.load(Relaxed);
            let work = Work::new(pe, world.control.list_words(world.pe, lane).asked, store);
            // SAFETY: there is no buffer, and the word is aligned.
            unsafe { task.start(work, previous != NO_LANE) }.await?;
            state.number.store(number, Relaxed);
            self.unannounced = previous;
        }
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
        for nth in 0..count {
            // SAFETY: the lane has `count` positions and values. Peers can write to it, so each
            // position is checked against the list, for each place of which there is a value.
            unsafe {
                let record = read::<u32>(buffer.add(self.layout.positions + nth * INDEX_BYTES));
                let position = self.round_start + record as usize;
                assert!(position < self.places.len());
                let value = buffer.add(self.layout.values + nth * size_of::<T>());
                copy(value, self.values.add(position).cast(), size_of::<T>());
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
        core::ptr::from_ref(self.task).addr()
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
        for (pe, lane) in self.chain(self.unannounced) {
            // No answer will show that this request has arrived, and it must not overtake the next.
            let (id, last) =
                self.task.context.state.locked(|shared| (shared.link.id(), shared.link.last()));
            self.state(pe, lane).stray_link.store(id + 1, Relaxed);
            self.state(pe, lane).stray_ticket.store(last, Relaxed);
        }
        for (pe, lane) in self.chain(self.newest) {
            // The peer may still carry a write out, so fences and quiets must now wait for that.
            if self.access != Access::Gather && self.world().list_answer(pe, lane).is_none() {
                self.task.context.state.locked(|shared| {
                    self.state(pe, lane).orphan_of.store(shared.link.id() + 1, Relaxed);
                    shared.link.adopt_orphan(pe);
                });
            }
            self.state(pe, lane).holder.store(0, Release);
        }
    }
}
