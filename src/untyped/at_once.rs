//! The usual case of the smallest calls, for bindings to try first: the main heap, a mapped PE, and
//! nothing to wait for.
//!
//! Each returns `None`, having done nothing, in every other case and for any bad argument. The full
//! call then does the work or names the fault. With no error to build, and no function to call but
//! the copy, these take about two nanoseconds.

use std::ptr::NonNull;

use farput_core::{Atomic, Compare, SignalOp, Transfer, Width};
use farput_gpu::is_known_host_memory;

use super::host::Host;

/// Whether `seen` compares so with `value`. It has no branch, since `compare` is not a constant.
#[inline(always)]
fn holds(seen: u64, compare: Compare, value: u64) -> bool {
    let if_greater_equal_less: u8 = match compare {
        Compare::Eq => 0b010,
        Compare::Ne => 0b101,
        Compare::Gt => 0b100,
        Compare::Ge => 0b110,
        Compare::Lt => 0b001,
        Compare::Le => 0b011,
    };
    if_greater_equal_less >> (u8::from(seen >= value) + u8::from(seen > value)) & 1 == 1
}

impl Host<'_> {
    #[inline(always)]
    fn host_memory(&self, local: *const u8, len: usize) -> Option<NonNull<u8>> {
        // A device heap may lie where the host's memory once did.
        let is_hosts =
            is_known_host_memory(local.addr() as u64, len) && !self.is_in_second_heap(local.addr());
        NonNull::new(local.cast_mut()).filter(|_| is_hosts)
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
        let target = self.mapped.target(to, len, pe)?;
        let put = Transfer::Put { source: self.host_memory(from, len)?, len };
        let signal = match signal {
            Some((address, op, value)) => {
                Some((self.mapped.word(address, Width::Bits64, pe)?, op.with(value)))
            }
            None => None,
        };
        // SAFETY: both targets are mapped, the signal is aligned, and the caller vouches for the
        // source. A signal is a release, so it follows the data.
        unsafe {
            put.execute(target);
            if let Some((word, update)) = signal {
                update.execute(word);
            }
        }
        Some(())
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
        let source = self.mapped.target(from, len, pe)?;
        // SAFETY: the source is mapped, and the caller vouches for the destination.
        unsafe { Transfer::Get { destination: self.host_memory(to, len)?, len }.execute(source) };
        Some(())
    }

    /// As [`fetch_atomic`](Self::fetch_atomic).
    ///
    /// # Safety
    ///
    /// `on` is in a live object.
    #[inline(always)]
    pub unsafe fn fetch_atomic_at_once(&self, on: usize, atomic: Atomic, pe: usize) -> Option<u64> {
        // SAFETY: the word is aligned and mapped.
        self.mapped.word(on, atomic.width, pe).map(|word| unsafe { atomic.execute(word) })
    }

    /// As [`atomic`](Self::atomic).
    ///
    /// # Safety
    ///
    /// `on` is in a live object.
    #[inline(always)]
    pub unsafe fn atomic_at_once(&self, on: usize, atomic: Atomic, pe: usize) -> Option<()> {
        let word = self.mapped.word(on, atomic.width, pe)?;
        // SAFETY: the word is aligned and mapped.
        unsafe { Transfer::Atomic { atomic, result: None }.execute(word) };
        Some(())
    }

    /// As [`test`](Self::test) on a `u64`.
    #[inline(always)]
    pub fn test_at_once(&self, variable: usize, compare: Compare, value: u64) -> Option<bool> {
        self.mapped.observe_for_test(variable).map(|seen| holds(seen, compare, value))
    }

    /// As [`wait_until`](Self::wait_until) on a `u64` that satisfies it already.
    #[inline(always)]
    pub fn wait_at_once(&self, variable: usize, compare: Compare, value: u64) -> Option<u64> {
        self.mapped.observe(variable).filter(|&seen| holds(seen, compare, value))
    }

    /// As [`Context::address`](farput_core::Context::address), for a PE that is mapped.
    #[inline(always)]
    pub fn address_at_once(&self, address: usize, pe: usize) -> Option<NonNull<u8>> {
        self.mapped.address(address, 1, pe)
    }
}

#[test]
fn each_comparison_holds_where_its_operator_does() {
    use Compare::{Eq, Ge, Gt, Le, Lt, Ne};
    for (a, b) in [(0, u64::MAX), (7, 7), (u64::MAX, 0)] {
        let found = [Eq, Ne, Gt, Ge, Lt, Le].map(|compare| holds(a, compare, b));
        assert_eq!(found, [a == b, a != b, a > b, a >= b, a < b, a <= b]);
    }
}
