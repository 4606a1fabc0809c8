//! The usual case of the smallest calls, for bindings to try first: the main heap, a mapped PE, and
//! nothing to wait for.
//!
//! Each returns `None`, having done nothing, in every other case and for any bad argument. The full
//! call then does the work or names the fault. With no error to build, these take a few nanoseconds.

use std::ptr::NonNull;

use farput_core::{Atomic, Compare, Signal, SignalOp, Transfer};
use farput_gpu::is_gpu_memory;

use super::host::Host;
use crate::HeapKind;

impl Host<'_> {
    /// The offset of an aligned word of `len` bytes at `address` in the main heap.
    #[inline(always)]
    fn main_word(&self, address: usize, len: usize) -> Option<u64> {
        self.main_offset(address, len).filter(|offset| offset & (len as u64 - 1) == 0)
    }

    #[inline(always)]
    fn host_memory(&self, local: *const u8, len: usize) -> Option<NonNull<u8>> {
        let address = local.addr();
        NonNull::new(local.cast_mut()).filter(|_| {
            self.heap_at(address) != Some(HeapKind::Device) && !is_gpu_memory(address as u64, len)
        })
    }

    /// As [`put`](Self::put). A signal is its address, what to do to it, and the value.
    ///
    /// # Safety
    ///
    /// `to` is in a live object, and `from` is null or valid for reads of `len` bytes.
    #[inline(always)]
    pub unsafe fn put_at_once(
        &self,
        (to, from, len): (usize, *const u8, usize),
        signal: Option<(usize, SignalOp, u64)>,
        pe: usize,
    ) -> Option<()> {
        let transfer = Transfer::Put { source: self.host_memory(from, len)?, len };
        let signal = match signal {
            Some((address, op, value)) => {
                Some(Signal { offset: self.main_word(address, 8)?, op, value })
            }
            None => None,
        };
        // SAFETY: the caller vouches for the source, and the signal is aligned.
        unsafe { self.context().try_transfer(pe, self.main_offset(to, len)?, transfer, signal) }
            .then_some(())
    }

    /// As [`get`](Self::get).
    ///
    /// # Safety
    ///
    /// `from` is in a live object, and `to` is null or valid for writes of `len` bytes.
    #[inline(always)]
    pub unsafe fn get_at_once(
        &self,
        (to, from, len): (*mut u8, usize, usize),
        pe: usize,
    ) -> Option<()> {
        let transfer = Transfer::Get { destination: self.host_memory(to, len)?, len };
        // SAFETY: the caller vouches for the destination.
        unsafe { self.context().try_transfer(pe, self.main_offset(from, len)?, transfer, None) }
            .then_some(())
    }

    /// As [`fetch_atomic`](Self::fetch_atomic).
    ///
    /// # Safety
    ///
    /// `on` is in a live object.
    #[inline(always)]
    pub unsafe fn atomic_at_once(&self, on: usize, atomic: Atomic, pe: usize) -> Option<u64> {
        // SAFETY: the word is aligned.
        unsafe { self.context().try_atomic(pe, self.main_word(on, atomic.width.bytes())?, atomic) }
    }

    /// As [`test`](Self::test) on a `u64`. It also gives the value that it saw.
    #[inline(always)]
    pub fn test_at_once(
        &self,
        variable: usize,
        compare: Compare,
        value: u64,
    ) -> Option<(bool, u64)> {
        self.main_word(variable, 8).filter(|_| self.is_main_heap_on_host())?;
        let variable = NonNull::new(std::ptr::with_exposed_provenance_mut(variable))?;
        // SAFETY: it is an aligned word of the host's heap.
        unsafe { self.context().try_test(variable, compare, value) }
    }

    /// As [`Context::address`](farput_core::Context::address), for a PE that is mapped.
    #[inline(always)]
    pub fn address_at_once(&self, address: usize, pe: usize) -> Option<NonNull<u8>> {
        self.context().try_address(pe, self.main_offset(address, 1)?)
    }
}
