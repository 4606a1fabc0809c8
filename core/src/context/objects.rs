//! Collective allocation on the symmetric heap. Every PE makes the same calls in the same order.

use super::Context;
use crate::collective::{Call, Run};
use crate::error::require;
use crate::heap::GRAIN;
use crate::link::check_aligned;
use crate::{Element, Error, HeapUsage, Result, Slice, Symmetric};

const HUGE_PAGE_BITS: u32 = 21;
const SIZES: &str = "the size in bytes of a symmetric allocation";

fn bytes<T>(len: usize) -> u64 {
    (len as u64).saturating_mul(size_of::<T>() as u64)
}

impl<'a> Context<'a> {
    /// Allocates an array of `len` elements on every PE. They hold whatever the heap last held.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Symmetric<'a, T>> {
        self.allocate(len, GRAIN as usize, false)
    }

    /// Allocates an array of zeros. Peers may write to it as soon as their own call has returned.
    pub fn alloc_zeroed<T: Element>(&self, len: usize) -> Result<Symmetric<'a, T>> {
        self.allocate(len, GRAIN as usize, true)
    }

    /// Allocates an array whose address is a multiple of `align`, a power of two.
    pub fn alloc_aligned<T: Element>(&self, len: usize, align: usize) -> Result<Symmetric<'a, T>> {
        self.allocate(len, align, false)
    }

    fn allocate<T: Element>(
        &self,
        len: usize,
        align: usize,
        zeroed: bool,
    ) -> Result<Symmetric<'a, T>> {
        let offset = self.allocate_bytes(bytes::<T>(len), align, zeroed)?;
        Ok(Symmetric { whole: Slice::new(self.world, offset, len), align })
    }

    fn allocate_bytes(&self, len: u64, align: usize, zeroed: bool) -> Result<u64> {
        self.collective(
            &self.team_world(),
            Call::Allocate,
            [align as u64, zeroed.into()],
            async |run| {
                run.agree(self.check_align(align), SIZES, len).await?;
                let block = self.reserve(len, align);
                let mut outcome = block;
                if let Ok(offset) = block
                    && zeroed
                {
                    outcome = run.zero(offset, len as usize).await.and(block);
                }
                self.keep_if_all_succeeded(run, block.ok(), len, outcome).await
            },
        )
    }

    fn check_align(&self, align: usize) -> Result<()> {
        require(align.is_power_of_two(), "an alignment must be a power of two")?;
        let (need, limit) = (align as u64, self.largest_align());
        let too_large =
            Error::Limit { what: "bytes of alignment", need, limit, remedy: "ask for less" };
        if need <= limit { Ok(()) } else { Err(too_large) }
    }

    fn largest_align(&self) -> u64 {
        let (region, asked) = (self.world.heap().region, self.world.heap_align as u64);
        // A GPU's driver promises little alignment, but gives a large heap much more.
        let given = region.device.filter(|_| region.host.is_none()).map_or(0, u64::trailing_zeros);
        asked.max(1 << given.min(HUGE_PAGE_BITS))
    }

    /// Takes a block of this PE's heap and backs it with memory.
    fn reserve(&self, len: u64, align: usize) -> Result<u64> {
        let world = self.world;
        let offset = world.heap().start + world.lock(&world.heap).allocate(len, align as u64)?;
        world
            .commit(offset, len)
            .or_else(|error| self.undo_reserve(offset, len).and(Err(error)))?;
        Ok(offset)
    }

    /// Also frees the memory, since its lack may be why the allocation failed.
    fn undo_reserve(&self, offset: u64, len: u64) -> Result<()> {
        self.world.decommit(offset, len);
        self.release(offset)
    }

    fn release(&self, offset: u64) -> Result<()> {
        self.world.lock(&self.world.heap).free(offset.wrapping_sub(self.world.heap().start))
    }

    /// Keeps the heaps alike: if any PE's `outcome` is an error, each gives its `block` back.
    async fn keep_if_all_succeeded(
        &self,
        run: &Run<'_>,
        block: Option<u64>,
        len: u64,
        outcome: Result<u64>,
    ) -> Result<u64> {
        let outcome = run.sync(outcome).await;
        if let (Err(_), Some(offset)) = (outcome, block) {
            self.undo_reserve(offset, len)?;
        }
        outcome
    }

    /// Changes an array's length on every PE, keeping the elements that both lengths have. It may
    /// move. After an error it is as it was.
    pub fn resize<T: Element>(&self, array: &mut Symmetric<'a, T>, len: usize) -> Result<()> {
        let (old, old_len, new_len) = (array.offset(), array.whole.bytes() as u64, bytes::<T>(len));
        let in_place =
            |len| self.world.lock(&self.world.heap).resize(old - self.world.heap().start, len);
        let offset = self.collective(&self.team_world(), Call::Resize, [old], async |run| {
            let ready = array.whole.offset_in(self.world, 0).and(run.quiet().await);
            run.agree(ready, SIZES, new_len).await?;
            if in_place(new_len)? {
                let outcome = run.sync(self.world.commit(old, new_len)).await;
                if outcome.is_err() && new_len > old_len {
                    self.world.decommit(old + old_len, new_len - old_len);
                }
                return outcome.map(|()| old).or_else(|error| in_place(old_len).and(Err(error)));
            }
            let block = self.reserve(new_len, array.align);
            let mut outcome = block;
            if let Ok(new) = block {
                outcome = run.copy_locally(old, new, old_len as usize).await.and(block);
            }
            let new = self.keep_if_all_succeeded(run, block.ok(), new_len, outcome).await?;
            self.release(old).map(|()| new)
        })?;
        array.whole = Slice::new(self.world, offset, len);
        Ok(())
    }

    /// Frees an array on every PE, after a barrier on this context. Quiet other contexts first.
    pub fn free<T: Element>(&self, array: Symmetric<'a, T>) -> Result<()> {
        self.collective(&self.team_world(), Call::Free, [array.offset()], async |run| {
            let offset = array.whole.offset_in(self.world, 0);
            self.release(run.sync(run.quiet().await.and(offset)).await?)
        })
    }

    /// How full the heap is. It is the same on every PE.
    pub fn heap_usage(&self) -> HeapUsage {
        self.world.lock(&self.world.heap).usage()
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
        self.world.locate(pe, offset, size)?;
        check_aligned(offset, align_of::<T>())?;
        Ok(Slice::new(self.world, offset, len))
    }
}
