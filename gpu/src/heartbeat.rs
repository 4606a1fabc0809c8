//! How a collective's kernel says whom it is waiting for, at no cost to a wait that ends.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long a kernel that still waits may take to write again. It may be taking turns on its GPU.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// The rank that a kernel is waiting for, and for how long, if one is.
///
/// A kernel in a long wait writes the pinned `word` about once a millisecond: its time in units of
/// 2²⁰ ns in the upper half, and the rank plus 1 in the lower. It does nothing as the wait ends. So
/// this clears the word, and sees whether it is written again.
pub fn awaited_rank(word: &AtomicU64) -> Option<(usize, Duration)> {
    let since = Instant::now();
    (word.swap(0, Relaxed) != 0).then_some(())?;
    while word.load(Relaxed) == 0 && since.elapsed() < LONGEST_PAUSE {
        std::thread::sleep(LONGEST_PAUSE / 100);
    }
    let beat = word.load(Relaxed);
    Some(((beat as u32 as usize).checked_sub(1)?, Duration::from_nanos(beat >> 32 << 20)))
}
