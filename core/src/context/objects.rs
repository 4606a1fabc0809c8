//! Collective allocation on the symmetric heap. Every PE makes the same calls in the same order.
//!
//! An allocation that reuses memory takes one exchange: each PE takes its block first, and then
//! learns whether all could, and asked for the same. Only if not do they go through it step by step.

use core::cell::Cell;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use super::Context;
use crate::collective::{Call, Fold, MAX_FOLDED, Run};
use crate::heap::GRAIN;
use crate::link::check_aligned;
use crate::{CallKind, Element, Error, HeapUsage, Result, Slice, Symmetric, SymmetricHeap};

const SIZES: &str = "the size in bytes of a symmetric allocation";

fn bytes<T>(len: usize) -> u64 {
    (len as u64).saturating_mul(size_of::<T>() as u64)
}

/// Reserves a block, and says whether it crosses no seam and needs no more memory.
fn is_reuse(heap: &SymmetricHeap<'_>, start: u64, len: u64) -> bool {
    heap.seam(start, len) == u64::MAX && heap.reserve(start, len) == Ok(false)
}

impl<'a> Context<'a> {
    /// Allocates an array of `len` elements on every PE. They hold whatever the heap last held.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Symmetric<'a, T>> {
        self.alloc_in(&self.world.heap, len, None, false)
    }

    /// Allocates an array of zeros. Peers may write to it as soon as their own call has returned.
    pub fn alloc_zeroed<T: Element>(&self, len: usize) -> Result<Symmetric<'a, T>> {
        self.alloc_in(&self.world.heap, len, None, true)
    }

    /// Allocates an array whose address is a multiple of `align`, a power of two.
    pub fn alloc_aligned<T: Element>(&self, len: usize, align: usize) -> Result<Symmetric<'a, T>> {
        self.alloc_in(&self.world.heap, len, Some(align), false)
    }

    /// Allocates on `heap`, which is the world's main heap or one that the embedder has added.
    pub fn alloc_in<T: Element>(
        &self,
        heap: &'a SymmetricHeap<'a>,
        len: usize,
        align: Option<usize>,
        zeroed: bool,
    ) -> Result<Symmetric<'a, T>> {
        let _counted = self.counted(CallKind::Alloc);
        let (size, first) = (bytes::<T>(len), heap.segment.start);
        let asked = align.unwrap_or(GRAIN as usize);
        let align = asked.max(align_of::<T>());
        let is_aligned = heap.check_align(asked).and(heap.check_align(align));
        let arguments = [first, align as u64, zeroed.into(), size_of::<T>() as u64];
        let (start, is_ready) =
            self.collective_now(&self.team_world(), Call::Allocate, arguments, |run| {
                let allocate =
                    || self.world.lock(&heap.blocks).allocate_past(0, size, align as u64);
                let block = is_aligned.and_then(|()| allocate()).ok();
                let is_ready =
                    |start| is_reuse(heap, start, size) && (!zeroed || heap.zero(start, size));
                let verdict = run.all_ready(block.is_some_and(is_ready), size);
                if let (Ok(true), Some(start)) = (verdict, block) {
                    return Ok((start, true));
                }
                block.into_iter().for_each(|start| self.give_back(heap, start));
                verdict?;
                run.block(async {
                    run.agree(is_aligned, SIZES, size).await?;
                    Ok((self.take_block(run, heap, size, align).await?, false))
                })
            })?;
        if !is_ready || start + size > heap.usable.load(Relaxed) {
            let zero = async |run: &Run<'_>| match heap.zero(start, size) {
                true => Ok(()),
                false => run.zero(first + start, size as usize).await,
            };
            self.make_ready(
                heap,
                start..start + size,
                is_ready,
                (zeroed && !is_ready).then_some(zero),
            )
            .inspect_err(|_| self.give_back(heap, start))?;
        }
        Ok(Symmetric { whole: Slice::new(self.world, first + start, len), heap, align })
    }

    /// Takes the same block on every PE, reserves memory for it, and returns its place in the heap.
    /// It is the first that crosses no PE's [seam](crate::Growth::seam), or else the first of all.
    async fn take_block(
        &self,
        run: &Run<'_>,
        heap: &SymmetricHeap<'_>,
        len: u64,
        align: usize,
    ) -> Result<u64> {
        let (mut past, mut avoids_seams) = (0, true);
        loop {
            let block = self.world.lock(&heap.blocks).allocate_past(past, len, align as u64);
            if block.is_err() && past > 0 {
                (past, avoids_seams) = (0, false);
                continue;
            }
            let seam = block.ok().filter(|_| avoids_seams).map(|start| heap.seam(start, len));
            let seam = seam.unwrap_or(u64::MAX);
            let reserve =
                |start| if seam == u64::MAX { heap.reserve(start, len).map(drop) } else { Ok(()) };
            let verdict = run.fold(block.and_then(reserve), Fold::Min, seam).await;
            if let Ok((MAX_FOLDED, ())) = verdict {
                return block;
            }
            block.into_iter().for_each(|start| self.give_back(heap, start));
            (past, ()) = verdict?;
        }
    }

    /// The quiet that begins `run`. The outer error ends the run, and the inner one is for the other
    /// members to hear of.
    #[inline]
    fn quiet_in(&self, run: &Run<'_>) -> Result<Result<()>> {
        // Among mapped PEs, the exchange's own releases and acquires publish all earlier stores.
        if (self.is_idle() && !self.world.is_networked()) || self.is_quiet_for_program() {
            return Ok(Ok(()));
        }
        run.block(async { Ok(run.quiet().await) })
    }

    /// Frees a live block on this PE.
    fn give_back(&self, heap: &SymmetricHeap<'_>, start: u64) {
        let gap = self.world.lock(&heap.blocks).free(start).expect("the block is live");
        heap.unreserve(gap);
    }

    /// Checks that there is room for `object` unless it reuses memory, grows every PE's heap to hold
    /// it, and then runs `fill`. It fails on all if on one.
    #[inline(never)]
    fn make_ready(
        &self,
        heap: &SymmetricHeap<'_>,
        object: Range<u64>,
        is_reuse: bool,
        fill: Option<impl AsyncFnOnce(&Run<'_>) -> Result<()>>,
    ) -> Result<()> {
        let (world, end) = (self.team_world(), object.end);
        let fold = |outcome: Result<()>, number| {
            let fold = async |run: &Run<'_>| run.fold(outcome, Fold::Max, number).await;
            self.collective(&world, Call::Allocate, [end], fold).map(|(largest, ())| largest)
        };
        // If a step has put the team out of step, its own error says why.
        let on_all = |outcome: Result<()>| outcome.and(fold(outcome, 0));
        if !is_reuse {
            let largest = |number| fold(Ok(()), number);
            on_all(heap.allocator.check_reserved(&mut self.bootstrap(&world), &largest))?;
        }
        if let Some(growth) = heap.growth.filter(|_| end > heap.usable.load(Relaxed)) {
            let grown = growth.grow(&heap.segment, object, &mut self.bootstrap(&world));
            on_all(grown.map(drop))?;
            heap.usable.store(grown?, Relaxed);
        }
        let Some(fill) = fill else { return Ok(()) };
        self.collective(&world, Call::Allocate, [end], async |run| run.sync(fill(run).await).await)
    }

    /// Changes an array's length on every PE, keeping the elements that both lengths have. It may
    /// move. After an error it is as it was.
    pub fn resize<T: Element>(&self, array: &mut Symmetric<'a, T>, len: usize) -> Result<()> {
        let _counted = self.counted(CallKind::Realloc);
        let (heap, first) = (array.heap, array.heap.segment.start);
        let (old, old_len, new_len) =
            (array.offset() - first, array.whole.bytes() as u64, bytes::<T>(len));
        let has_tried = Cell::new(false);
        let in_place = |len| {
            has_tried.set(true);
            self.world.lock(&heap.blocks).resize(old, len)
        };
        let undo_in_place = || assert_eq!(in_place(old_len), Ok(true), "the block had this length");
        let resized = self.collective_now(&self.team_world(), Call::Resize, [first + old], |run| {
            let ready = array.whole.offset_in(self.world, 0).and(self.quiet_in(run)?);
            let fits = ready.is_ok() && in_place(new_len)?;
            let verdict = run.all_ready(fits && is_reuse(heap, old, new_len), new_len);
            if verdict == Ok(true) {
                return Ok((old, true));
            }
            fits.then(undo_in_place);
            verdict?;
            run.block(async {
                run.agree(ready, SIZES, new_len).await?;
                let (seam, ()) = run.fold(Ok(()), Fold::Min, heap.seam(old, new_len)).await?;
                let should_move = seam != MAX_FOLDED
                    && new_len > old_len
                    && new_len.saturating_add(array.align as u64)
                        <= self.usage_of(heap).largest_free;
                if !should_move && in_place(new_len)? {
                    let outcome = run.sync(heap.reserve(old, new_len)).await;
                    return outcome.map(|_| (old, false)).inspect_err(|_| undo_in_place());
                }
                Ok((self.take_block(run, heap, new_len, array.align).await?, false))
            })
        });
        // A try at growing in place may have reserved what is now the gap after the block.
        let unreserve_gap = || {
            let gap = self.world.lock(&heap.blocks).gap_after(old);
            gap.into_iter().for_each(|gap| heap.unreserve(gap));
        };
        let (new, is_reuse) = resized.inspect_err(|_| {
            // A timeout may have come while the block had its new length.
            if has_tried.get() {
                undo_in_place();
                unreserve_gap();
            }
        })?;
        let has_moved = new != old;
        let copy = async |run: &Run<'_>| {
            run.copy_locally(first + old, first + new, old_len as usize).await
        };
        // Shrinking needs no room, so it works also on a machine that is full.
        let is_reuse = is_reuse || new_len <= old_len;
        let ready = self.make_ready(heap, new..new + new_len, is_reuse, has_moved.then_some(copy));
        match (ready, has_moved) {
            (Ok(()), true) => self.give_back(heap, old),
            (Err(_), true) => self.give_back(heap, new),
            (Err(_), false) => undo_in_place(),
            (Ok(()), false) => {}
        }
        unreserve_gap();
        ready?;
        array.whole = Slice::new(self.world, first + new, len);
        Ok(())
    }

    /// Frees an array on every PE, after a barrier on this context. Quiet other contexts first.
    pub fn free<T: Element>(&self, array: Symmetric<'a, T>) -> Result<()> {
        // SAFETY: the handle ends here.
        unsafe { self.free_borrowed(&array) }
    }

    /// A [`free`](Self::free) after whose failure the caller still has the array, for bindings.
    ///
    /// # Safety
    ///
    /// Once it has succeeded, the array is not used again.
    pub unsafe fn free_borrowed<T: Element>(&self, array: &Symmetric<'_, T>) -> Result<()> {
        let _counted = self.counted(CallKind::Free);
        self.collective_now(&self.team_world(), Call::Free, [array.offset()], |run| {
            let offset = match self.quiet_in(run)?.and(array.whole.offset_in(self.world, 0)) {
                Ok(offset) => run.sync_now().map(|()| offset),
                error => run.block(run.sync(error)),
            }?;
            let gap =
                self.world.lock(&array.heap.blocks).free(offset - array.heap.segment.start)?;
            array.heap.unreserve(gap);
            Ok(())
        })
    }

    /// How full the heap is. It is the same on every PE. One that grows counts all that it can reach.
    pub fn heap_usage(&self) -> HeapUsage {
        self.usage_of(&self.world.heap)
    }

    /// The same for any heap of this world.
    pub fn usage_of(&self, heap: &SymmetricHeap<'_>) -> HeapUsage {
        self.world.lock(&heap.blocks).usage()
    }

    /// Names `len` elements at a symmetric offset, for bindings to other languages.
    ///
    /// # Safety
    ///
    /// The slice borrows no object, so the caller must stop using it before its segment is removed.
    pub unsafe fn slice_at<T: Element>(&self, offset: u64, len: usize) -> Result<Slice<'a, T>> {
        let (pe, size) = (self.pe(), bytes::<T>(len));
        if offset < self.world.heap().start {
            return Err(Error::NotSymmetric { pe, offset, len: size });
        }
        self.world.locate(pe, offset, size).map_err(|error| self.world.report(error))?;
        check_aligned(offset, align_of::<T>())?;
        Ok(Slice::new(self.world, offset, len))
    }
}
