//! Addresses, atomics, waits and reductions, from the host.

use std::ptr::NonNull;
use std::sync::OnceLock;

use farput_core::{
    Atomic, Compare, Context, Element, Error, MappedHeap, Reduction, Scalar, Scan, Segment, Slice,
    Team, Transfer, Width,
};

use super::data_type::{DataType, with_number, with_scalar};
use crate::instance::SecondHeap;
use crate::{HeapKind, Job, Result};

/// Where this PE's part of a heap lies, by host addresses or else by its GPU's.
#[derive(Clone, Copy, Debug)]
struct HeapRange {
    address: usize,
    len: usize,
    offset: u64,
    kind: HeapKind,
}

impl HeapRange {
    fn of(Segment { start, region, .. }: Segment) -> Self {
        let (address, kind) = match region.host {
            Some(host) => (host.as_ptr().expose_provenance(), HeapKind::Host),
            None => (region.device.unwrap_or(0) as usize, HeapKind::Device),
        };
        Self { address, len: region.len, offset: start, kind }
    }

    /// The symmetric offset of `len` bytes at `address`, if they lie within the heap.
    #[inline]
    fn offset_of(&self, address: usize, len: usize) -> Option<u64> {
        let within = address.wrapping_sub(self.address);
        (within.saturating_add(len) <= self.len).then(|| self.offset + within as u64)
    }
}

/// The untyped operations of one context. It is cheap to copy.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    job: &'a Job,
    context: Context<'a>,
    /// A copy, so that finding an address in the main heap loads nothing else.
    main_heap: HeapRange,
    pub(super) mapped: MappedHeap<'a>,
    second_heap: &'a OnceLock<SecondHeap>,
}

impl std::fmt::Debug for Host<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Host").field("context", &self.context).finish_non_exhaustive()
    }
}

impl<'a> Host<'a> {
    /// The untyped operations of `context`, which is one of `job`'s.
    pub fn new(job: &'a Job, context: Context<'a>) -> Self {
        let (main_heap, mapped) = (HeapRange::of(context.world().heap()), context.mapped_heap());
        Self { job, context, main_heap, mapped, second_heap: &job.instance.memory().second_heap }
    }

    /// Its job.
    #[inline]
    pub fn job(&self) -> &'a Job {
        self.job
    }

    /// Its context, for the calls that need no element type.
    #[inline]
    pub fn context(&self) -> Context<'a> {
        self.context
    }

    /// Whether `address` is in a device heap beside the main one.
    #[inline(always)]
    pub(super) fn is_in_second_heap(&self, address: usize) -> bool {
        self.second_heap.get().is_some_and(|heap| {
            let region = heap.get().segment().region;
            (address as u64).wrapping_sub(region.device.unwrap_or(0)) < region.len as u64
        })
    }

    #[inline]
    fn second_heap(&self) -> Option<HeapRange> {
        let heap = self.second_heap.get()?;
        // Nothing has checked yet that the context is this job's.
        let is_ours = std::ptr::eq(self.context.world(), self.job.instance.world());
        is_ours.then(|| HeapRange::of(heap.get().segment()))
    }

    /// The kind of the heap that `address` lies in, if it lies in one.
    #[inline]
    pub fn heap_at(&self, address: usize) -> Option<HeapKind> {
        let kind = |heap: HeapRange| heap.offset_of(address, 1).map(|_| heap.kind);
        kind(self.main_heap).or_else(|| kind(self.second_heap()?))
    }

    /// The address of this PE's part of `bytes`, if that is on a heap. It is a host pointer on a
    /// host heap, and a pointer of this PE's GPU on a device heap.
    pub fn address_of(&self, bytes: Slice<'_, u8>) -> Option<usize> {
        let offset = bytes.offset_in(self.context.world(), 0).ok()?;
        [Some(self.main_heap), self.second_heap()].into_iter().flatten().find_map(|heap| {
            let within = offset.checked_sub(heap.offset).filter(|&within| within < heap.len as u64);
            Some(heap.address + within? as usize)
        })
    }

    /// The `len` bytes at `address`, or `None` unless they lie within one heap. No bytes may be at
    /// any address.
    ///
    /// # Safety
    ///
    /// Only the heap's bounds are checked. The bytes belong to objects that stay allocated for as
    /// long as the slice is used.
    #[inline]
    pub unsafe fn bytes_at(&self, address: usize, len: usize) -> Option<Slice<'a, u8>> {
        let elsewhere = || {
            let in_second = self.second_heap().and_then(|heap| heap.offset_of(address, len));
            in_second.or((len == 0).then_some(self.main_heap.offset))
        };
        let offset = self.main_heap.offset_of(address, len).or_else(elsewhere);
        // SAFETY: the bytes lie within a heap of the context's world.
        offset.map(|offset| unsafe { self.context.heap_bytes(offset, len) })
    }

    /// Does `atomic` to the word at the start of `on`. It may finish as late as the next quiet.
    #[inline]
    pub fn atomic(&self, on: Slice<'_, u8>, atomic: Atomic, pe: usize) -> Result<()> {
        let transfer = Transfer::Atomic { atomic, result: None };
        // SAFETY: there is no buffer, and the word is aligned.
        unsafe { self.context.transfer(pe, self.word(on, atomic.width)?, transfer, None) }
    }

    /// Does `atomic` to the word at the start of `on`, and returns the old value.
    #[inline]
    pub fn fetch_atomic(&self, on: Slice<'_, u8>, atomic: Atomic, pe: usize) -> Result<u64> {
        let (mut narrow, mut wide) = (0_u32, 0_u64);
        let result = Some(match atomic.width {
            Width::Bits32 => NonNull::from(&mut narrow).cast(),
            Width::Bits64 => NonNull::from(&mut wide).cast(),
        });
        let offset = self.word(on, atomic.width)?;
        // SAFETY: the result is of the atomic's width and outlives the call. The word is aligned.
        unsafe { self.context.transfer(pe, offset, Transfer::Atomic { atomic, result }, None) }?;
        Ok(u64::from(narrow) | wide)
    }

    /// The offset of `on`, if that begins with an aligned word.
    #[inline]
    fn word(&self, on: Slice<'_, u8>, width: Width) -> Result<u64> {
        let (offset, align) = (on.offset_in(self.context.world(), width.bytes())?, width.bytes());
        match offset & (align as u64 - 1) {
            0 => Ok(offset),
            _ => Err(Error::Misaligned { offset, align }),
        }
    }

    /// As [`Context::wait_until`], on the first element of `variable`.
    #[inline]
    pub fn wait_until(
        &self,
        variable: Slice<'_, u8>,
        data_type: DataType,
        compare: Compare,
        value: u64,
    ) -> Result<u64> {
        with_scalar!(data_type, T => {
            let seen = self.context.wait_until(variable.cast::<T>()?.at(0), compare, from_bits(value));
            seen.map(to_bits)
        })
    }

    /// As [`Context::test`], on the first element of `variable`.
    #[inline]
    pub fn test(
        &self,
        variable: Slice<'_, u8>,
        data_type: DataType,
        compare: Compare,
        value: u64,
    ) -> Result<bool> {
        with_scalar!(data_type, T => self.context.test(variable.cast::<T>()?.at(0), compare, from_bits(value)))
    }

    /// Passes on the outcome of checking a collective's arguments. If that is an error, this PE
    /// still meets the team, so that the others' call fails too and none waits for it.
    #[inline]
    pub fn fail_together<T, E>(&self, team: &Team<'_>, checked: Result<T, E>) -> Result<T, E> {
        if checked.is_err() {
            // The others learn that this PE's part has failed. Its own error says why.
            let refusal = Err(Error::Invalid { rule: "an argument is wrong" });
            let _ = self.context.block_on_team(async |task| task.fcollect(team, refusal).await);
        }
        checked
    }

    /// Runs a collective on the two arrays as `T`s. It is kept out of line, so that the caller's
    /// stack frame does not hold the state of twelve collectives.
    #[inline(never)]
    fn typed<'s, T: Element>(
        &self,
        team: &Team<'_>,
        [to, from]: [Slice<'s, u8>; 2],
        run: impl FnOnce(Slice<'s, T>, Slice<'s, T>) -> Result<()>,
    ) -> Result<()> {
        match (to.cast(), from.cast()) {
            (Ok(to), Ok(from)) => run(to, from),
            (Err(error), _) | (_, Err(error)) => self.fail_together(team, Err(error)),
        }
    }

    /// As [`Context::reduce`].
    pub fn reduce(
        &self,
        team: &Team<'_>,
        to: Slice<'_, u8>,
        from: Slice<'_, u8>,
        data_type: DataType,
        reduction: Reduction,
    ) -> Result<()> {
        with_number!(data_type, T => {
            self.typed::<T>(team, [to, from], |to, from| {
                self.context.reduce(team, to, from, reduction)
            })
        })
    }

    /// As [`Context::reduce_scatter`].
    pub fn reduce_scatter(
        &self,
        team: &Team<'_>,
        to: Slice<'_, u8>,
        from: Slice<'_, u8>,
        data_type: DataType,
        reduction: Reduction,
    ) -> Result<()> {
        with_number!(data_type, T => {
            self.typed::<T>(team, [to, from], |to, from| {
                self.context.reduce_scatter(team, to, from, reduction)
            })
        })
    }

    /// As [`Context::scan`].
    pub fn scan(
        &self,
        team: &Team<'_>,
        to: Slice<'_, u8>,
        from: Slice<'_, u8>,
        data_type: DataType,
        reduction: Reduction,
        scan: Scan,
    ) -> Result<()> {
        with_number!(data_type, T => {
            self.typed::<T>(team, [to, from], |to, from| {
                self.context.scan(team, to, from, reduction, scan)
            })
        })
    }
}

#[inline]
pub(super) fn from_bits<T: Scalar>(bits: u64) -> T {
    T::from_word(bits)
}

#[inline]
fn to_bits<T: Scalar>(value: T) -> u64 {
    value.into_word()
}
