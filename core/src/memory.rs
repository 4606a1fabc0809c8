//! Access to memory that a peer or a GPU may be changing at the same moment.
//!
//! A program with a missing wait races with its peers. That must give it wrong numbers and nothing
//! worse, so all such memory is reached through these functions and [`Atomic`](crate::Atomic).

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::element::Merge;

/// Writes the low `len` bytes of `value` at once, after this thread's earlier writes.
///
/// # Safety
///
/// `len` is 1, 2, 4 or 8, and `target` is aligned to it and valid for writes.
#[inline(always)]
pub(crate) unsafe fn store(target: NonNull<u8>, value: u64, len: usize) {
    let target = target.as_ptr();
    // SAFETY: the caller vouches for the address, and each arm matches the length.
    unsafe {
        match len {
            8 => AtomicU64::from_ptr(target.cast()).store(value, Release),
            4 => AtomicU32::from_ptr(target.cast()).store(value as u32, Release),
            2 => AtomicU16::from_ptr(target.cast()).store(value as u16, Release),
            _ => AtomicU8::from_ptr(target).store(value as u8, Release),
        }
    }
}

/// Reads `len` bytes at once, before this thread's later reads, and zero-extends them.
///
/// # Safety
///
/// `len` is 1, 2, 4 or 8, and `source` is aligned to it and valid for reads and writes.
#[inline(always)]
pub(crate) unsafe fn load(source: NonNull<u8>, len: usize) -> u64 {
    let source = source.as_ptr();
    // SAFETY: the caller vouches for the address, and each arm matches the length.
    unsafe {
        match len {
            8 => AtomicU64::from_ptr(source.cast()).load(Acquire),
            4 => AtomicU32::from_ptr(source.cast()).load(Acquire).into(),
            2 => AtomicU16::from_ptr(source.cast()).load(Acquire).into(),
            _ => AtomicU8::from_ptr(source).load(Acquire).into(),
        }
    }
}

/// A [`copy`] out of shared memory, before this thread's later accesses. An aligned scalar is read
/// whole.
///
/// # Safety
///
/// As for [`copy`], and `source` is valid for writes too.
#[inline(always)]
pub(crate) unsafe fn fetch(source: NonNull<u8>, destination: NonNull<u8>, len: usize) {
    // SAFETY: the caller vouches for both ranges, and `load` gets an aligned scalar.
    unsafe {
        if matches!(len, 2 | 4 | 8) && source.addr().get() & (len - 1) == 0 {
            let bytes = load(source, len).to_ne_bytes();
            let skipped = if cfg!(target_endian = "big") { 8 - len } else { 0 };
            return copy(NonNull::from(&bytes[skipped..]).cast(), destination, len);
        }
        copy(source, destination, len);
    }
    // Orders these reads before this thread's later accesses, for the peer that owns the source.
    core::sync::atomic::fence(Acquire);
}

/// Calls a C function of three or four words, which may race with peers.
///
/// Rust has no atomic `memmove` or vector loads, and plain ones that race are undefined behaviour.
/// Calling a routine from assembly keeps its speed and hides it from the optimiser: what the machine
/// then does is what some order of relaxed byte accesses would do.
macro_rules! call_racing {
    ($routine:ident($a:expr, $b:expr, $c:expr $(, $d:expr)?)) => {
        cfg_if::cfg_if! {
            if #[cfg(all(target_arch = "x86_64", not(windows)))] {
                core::arch::asm!("call {}", in(reg) $routine, in("rdi") $a, in("rsi") $b,
                    in("rdx") $c, $(in("rcx") $d,)? clobber_abi("C"));
            } else if #[cfg(target_arch = "aarch64")] {
                core::arch::asm!("blr {}", in(reg) $routine, in("x0") $a, in("x1") $b,
                    in("x2") $c, $(in("x3") $d,)? clobber_abi("C"));
            } else {
                // The volatile read hides which routine this is.
                (&raw const $routine).read_volatile()($a, $b, $c $(, $d)?);
            }
        }
    };
}

/// Copies `len` bytes as if each were a relaxed atomic. The ranges may overlap.
///
/// # Safety
///
/// `source` is valid for reads and `destination` for writes of `len` bytes.
#[inline(always)]
pub(crate) unsafe fn copy(source: NonNull<u8>, destination: NonNull<u8>, len: usize) {
    unsafe extern "C" {
        fn memmove(destination: *mut u8, source: *const u8, len: usize) -> *mut u8;
    }
    let routine: unsafe extern "C" fn(*mut u8, *const u8, usize) -> *mut u8 = memmove;
    let (source, destination) = (source.as_ptr(), destination.as_ptr());
    #[cfg(target_arch = "x86_64")]
    if len == 8 {
        // SAFETY: both are valid for 8 bytes, and these moves need no alignment.
        return unsafe {
            core::arch::asm!("mov {0}, [{1}]", "mov [{2}], {0}", out(reg) _, in(reg) source,
                in(reg) destination, options(nostack, preserves_flags));
        };
    }
    // SAFETY: a C call with valid ranges; `clobber_abi` covers what it may change.
    unsafe {
        call_racing!(routine(destination, source, len));
    }
}

/// Runs a [`Merge`] as if each byte that it touches were a relaxed atomic.
///
/// # Safety
///
/// The arguments are as `Merge` requires.
#[inline]
pub(crate) unsafe fn merge(
    routine: Merge,
    to: NonNull<u8>,
    [left, right]: [NonNull<u8>; 2],
    count: usize,
) {
    // SAFETY: a C call with valid ranges; `clobber_abi` covers what it may change.
    unsafe {
        call_racing!(routine(to.as_ptr(), left.as_ptr(), right.as_ptr(), count));
    }
}

/// Starts taking the cache line of `address` away from the other cores that hold it. A plain
/// prefetch would leave them their copies, and the write to wait for those.
#[inline(always)]
pub(crate) fn claim(address: NonNull<u8>) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, which the few CPUs that lack this one ignore.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) address.addr().get(), options(nostack, nomem, preserves_flags));
    }
    let _ = address;
}
