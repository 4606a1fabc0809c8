//! Collective allocation on the symmetric heap. Every PE makes the same calls in the same order.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use super::Context;
use crate::collective::{Call, Fold, MAX_PAYLOAD, Run};
use crate::heap::GRAIN;
use crate::link::check_aligned;
use crate::{Element, Error, HeapUsage, Result, Slice, Symmetric, SymmetricHeap};

const SIZES: &str = "the size in bytes of a symmetric allocation";

fn bytes<T>(len: usize) -> u64 {
    (len as u64).saturating_mul(size_of::<T>() as u64)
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

    /// Allocates on any heap of this world. Not a promised interface.
    #[doc(hidden)]
    pub fn alloc_in<T: Element>(
        &self,
        heap: &'a SymmetricHeap<'a>,
        len: usize,
        align: Option<usize>,
        zeroed: bool,
    ) -> Result<Symmetric<'a, T>> {
        let (size, align, first) =
            (bytes::<T>(len), align.unwrap_or(GRAIN as usize), heap.segment.start);
        let (world, arguments) = (self.team_world(), [first, align as u64, zeroed.into()]);
        let start = self.collective(&world, Call::Allocate, arguments, async |run| {
            run.agree(heap.check_align(align), SIZES, size).await?;
            self.take_block(run, heap, size, align).await
        })?;
        let zero = async |run: &Run<'_>| run.zero(first + start, size as usize).await;
        self.make_ready(heap, start..start + size, zeroed.then_some(zero))
            .inspect_err(|_| self.give_back(heap, start, size))?;
        Ok(Symmetric { whole: Slice::new(self.world, first + start, len), heap, align })
    }

    /// Takes the same block on every PE, backs it with memory, and returns its place in the heap. It
    /// is the first that crosses no PE's [seam](crate::Growth::seam), or else the first of all.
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
            let commit = |start| if seam == u64::MAX { heap.commit(start, len) } else { Ok(()) };
            let verdict = run.fold(block.and_then(commit), Fold::Min, seam).await;
            if let Ok((MAX_PAYLOAD, ())) = verdict {
                return block;
            }
            block.into_iter().for_each(|start| self.give_back(heap, start, len));
            (past, ()) = verdict?;
        }
    }

    /// Undoes [`take_block`](Self::take_block). It also frees the memory, since its lack may be why
    /// the allocation failed.
    fn give_back(&self, heap: &SymmetricHeap<'_>, start: u64, len: u64) {
        heap.decommit(start, len);
        self.world.lock(&heap.blocks).free(start).expect("the block has just been taken");
    }

    /// Grows every PE's heap to hold `object`, and then runs `fill`. It fails on all if on one.
    fn make_ready(
        &self,
        heap: &SymmetricHeap<'_>,
        object: Range<u64>,
        fill: Option<impl AsyncFnOnce(&Run<'_>) -> Result<()>>,
    ) -> Result<()> {
        let (world, end) = (self.team_world(), object.end);
        if let Some(growth) = heap.growth.filter(|_| end > heap.usable.load(Relaxed)) {
            let grown = growth.grow(&heap.segment, object, &mut self.bootstrap(&world));
            // If the growth has put the team out of step, its own error says why.
            let verdict =
                self.collective(&world, Call::Allocate, [end], async |run| run.sync(grown).await);
            heap.usable.store(grown.and(verdict)?, Relaxed);
        }
        let Some(fill) = fill else { return Ok(()) };
        self.collective(&world, Call::Allocate, [end], async |run| run.sync(fill(run).await).await)
    }

    /// Changes an array's length on every PE, keeping the elements that both lengths have. It may
    /// move. After an error it is as it was.
    pub fn resize<T: Element>(&self, array: &mut Symmetric<'a, T>, len: usize) -> Result<()> {
        let (heap, first) = (array.heap, array.heap.segment.start);
        let (old, old_len, new_len) =
            (array.offset() - first, array.whole.bytes() as u64, bytes::<T>(len));
        let in_place = |len| self.world.lock(&heap.blocks).resize(old, len);
        let undo_in_place = || {
            heap.decommit(old + old_len, new_len.saturating_sub(old_len));
            in_place(old_len).expect("the block is live");
        };
        let new =
            self.collective(&self.team_world(), Call::Resize, [first + old], async |run| {
                let ready = array.whole.offset_in(self.world, 0).and(run.quiet().await);
                run.agree(ready, SIZES, new_len).await?;
                let (seam, ()) = run.fold(Ok(()), Fold::Min, heap.seam(old, new_len)).await?;
                let should_move = seam != MAX_PAYLOAD
                    && new_len > old_len
                    && new_len.saturating_add(array.align as u64)
                        <= self.usage_of(heap).largest_free;
                if !should_move && in_place(new_len)? {
                    let outcome = run.sync(heap.commit(old, new_len)).await;
                    return outcome.map(|()| old).inspect_err(|_| undo_in_place());
                }
                self.take_block(run, heap, new_len, array.align).await
            })?;
        let has_moved = new != old;
        let copy = async |run: &Run<'_>| {
            run.copy_locally(first + old, first + new, old_len as usize).await
        };
        match self.make_ready(heap, new..new + new_len, has_moved.then_some(copy)) {
            Ok(()) if has_moved => self.world.lock(&heap.blocks).free(old)?,
            Ok(()) => {}
            Err(error) => {
                if has_moved {
                    self.give_back(heap, new, new_len)
                } else {
                    undo_in_place()
                }
                return Err(error);
            }
        }
        array.whole = Slice::new(self.world, first + new, len);
        Ok(())
    }

    /// Frees an array on every PE, after a barrier on this context. Quiet other contexts first.
    pub fn free<T: Element>(&self, array: Symmetric<'a, T>) -> Result<()> {
        self.collective(&self.team_world(), Call::Free, [array.offset()], async |run| {
            let offset = array.whole.offset_in(self.world, 0);
            let offset = run.sync(run.quiet().await.and(offset)).await?;
            self.world.lock(&array.heap.blocks).free(offset - array.heap.segment.start)
        })
    }

    /// How full the heap is. It is the same on every PE. One that grows counts all that it can reach.
    pub fn heap_usage(&self) -> HeapUsage {
        self.usage_of(&self.world.heap)
    }

    /// The same for any heap of this world. Not a promised interface.
    #[doc(hidden)]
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
