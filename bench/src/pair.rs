//! Two PEs, and the plain loads, stores and copies that are the floor between them.

use std::hint::{black_box, spin_loop};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use anyhow::{Result, ensure};
use farput::{Context, Slice};

/// The PE that PE 0 is measured against: the last, which is on another machine if any is.
pub fn partner(context: Context<'_>) -> usize {
    context.size() - 1
}

/// `pe`'s part of `array` as plain atomics, if this process maps it.
pub fn words<'a>(
    context: Context<'_>,
    array: impl Into<Slice<'a, u64>>,
    pe: usize,
) -> Result<Option<&'a [AtomicU64]>> {
    let array = array.into();
    // SAFETY: the array is mapped for as long as it is borrowed, and atomics may be shared.
    let view = |first: NonNull<u64>| unsafe {
        NonNull::slice_from_raw_parts(first.cast(), array.len()).as_ref()
    };
    Ok(context.address(array, pe)?.map(view))
}

/// Copies `count` times, with `memcpy` unless it is a single word, and calls `after` after each.
///
/// # Safety
///
/// Both sides have `words` words, are disjoint, and are not in use by anyone else.
#[inline(always)]
pub unsafe fn copy(from: *const u64, to: *mut u64, words: usize, count: u64, after: impl Fn()) {
    let words = black_box(words);
    if words == 1 {
        // SAFETY: the caller vouches for both sides.
        return (0..count)
            .map(|_| unsafe { to.write_volatile(from.read_volatile()) })
            .for_each(|()| after());
    }
    for _ in 0..count {
        // SAFETY: the caller vouches for both sides.
        unsafe { from.copy_to_nonoverlapping(black_box(to), words) };
        after();
    }
}

/// The address of the first of `words`, through which all may be written.
pub fn first(words: &[AtomicU64]) -> *mut u64 {
    words.as_ptr().cast_mut().cast()
}

/// Spins until `attempt` gives a value, with the CPU's pause hint or without. Once in a long
/// while it lets other threads run, and calls `check`, whose error ends the wait.
#[inline(always)]
pub fn poll<const PAUSE: bool, T>(
    mut attempt: impl FnMut() -> Option<T>,
    check: impl Fn() -> Result<()>,
) -> Result<T> {
    loop {
        for _ in 0..if PAUSE { 1 << 10 } else { 1 << 15 } {
            if let Some(value) = attempt() {
                return Ok(value);
            }
            if PAUSE {
                spin_loop();
            }
        }
        check()?;
        std::thread::yield_now();
    }
}

/// `len` words, none of them 0, that differ from each other and from those of any other `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u64> {
    (1..=len as u64).map(|nth| (seed as u64) << 32 | nth).collect()
}

/// Checks that `pe`'s part of `array` begins with `expected`.
pub fn verify<'a>(
    context: Context<'_>,
    array: impl Into<Slice<'a, u64>>,
    pe: usize,
    expected: &[u64],
) -> Result<()> {
    let mut found = vec![0; expected.len()];
    context.get(&mut found, array, pe)?;
    ensure!(found == expected, "PE {pe} holds wrong data in {} words", expected.len());
    Ok(())
}
