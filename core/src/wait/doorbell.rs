//! The protocol by which a waiter sleeps without missing a wake-up. It is an event count.
//!
//! A waiter [arms](arm) a doorbell, polls once more, and sleeps unless the word has changed. A
//! sender stores its news and then [rings](ring). Either the poll sees the news, or the sender sees
//! that the doorbell is armed. `tests/loom.rs` checks the same code on `loom`'s atomics.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, fence};

/// The low bit of the word. The other bits count the rings that found it set.
const ARMED: u32 = 1;

/// Defines the protocol on the `AtomicU32` and `fence` that are in scope.
macro_rules! protocol {
    () => {
        /// Asks to be woken. Returns the value that the word keeps until the next ring.
        pub fn arm(doorbell: &AtomicU32) -> u32 {
            let armed = doorbell.fetch_or(ARMED, Relaxed) | ARMED;
            // Orders the request before the waiter's next poll, for a sender that passes the fence below.
            fence(SeqCst); // arming
            armed
        }

        /// Says whether the caller must wake those who sleep on the word.
        #[inline(always)]
        pub fn ring(doorbell: &AtomicU32) -> bool {
            // Orders the sender's news before its load, for a waiter that passes the fence above.
            fence(SeqCst); // ringing
            let seen = doorbell.load(Relaxed);
            // If the exchange fails, another sender has rung meanwhile, and that one wakes them.
            seen & ARMED != 0
                && doorbell.compare_exchange(seen, seen.wrapping_add(1), Relaxed, Relaxed).is_ok()
        }
    };
}

protocol!();

/// The doorbell's protocol, for the model checker.
#[cfg(loom)]
pub mod modelled_doorbell {
    use loom::sync::atomic::{AtomicU32, fence};

    use super::{ARMED, Relaxed, SeqCst};

    protocol!();
}
