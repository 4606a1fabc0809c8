//! How a pending future has its task woken.
//!
//! Nothing announces that a put has arrived or a get has completed, so something must poll. A
//! [`Reactor`] does that for all of a PE's tasks at once.

use core::task::Waker;
use core::time::Duration;

use crate::memory::load;
use crate::{Segment, World};

/// Wakes the tasks of [`Nonblocking`](crate::Nonblocking) calls. See [`Parts::reactor`](crate::Parts::reactor).
///
/// Without one, a pending future wakes its own task at once, which works on any executor but keeps
/// it busy. While tasks wait, a reactor must also call [`World::progress`] now and then.
pub trait Reactor: Sync {
    /// Wakes `waker` once `cause` suggests it, and after `limit` at the latest. Waking it early is
    /// harmless. This replaces any earlier request under the same `id`.
    fn wake_later(&self, id: usize, cause: Cause, limit: Duration, waker: &Waker);

    /// Forgets the request under `id`, whose future has ended or was dropped.
    fn forget(&self, id: usize);
}

/// What a pending future is waiting for. It borrows nothing, so its future may even be leaked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A change of this PE's memory, which the reactor can look for by itself.
    Change(Watch),
    /// Something that only a poll of the future can see. Futures in one line get on roughly in the
    /// order of their places, so it is enough to poll the first, and the next when one has left.
    Turn {
        /// Tells lines apart.
        line: [u64; 3],
        /// Lower places come first.
        place: u64,
    },
}

/// Some words of this PE's memory, and a digest of what they held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watch {
    words: Words,
    digest: u64,
}

impl Watch {
    /// `None` for memory that the CPU cannot read, or that may go before the world does.
    pub(crate) fn new(world: &World<'_>, words: Words) -> Option<Self> {
        Some(Self { words, digest: words.digest(world)? })
    }

    /// Whether the words now hold something else. `world` is that of the future.
    pub fn has_changed(&self, world: &World<'_>) -> bool {
        self.words.digest(world) != Some(self.digest)
    }
}

/// `count` aligned words of `size` bytes each: 1, 2, 4 or 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Words {
    pub(crate) offset: u64,
    pub(crate) size: u8,
    pub(crate) count: usize,
}

impl Words {
    fn digest(&self, world: &World<'_>) -> Option<u64> {
        let size = usize::from(self.size);
        let is_lasting = Segment::window_of(self.offset) < world.heap().windows().end;
        let first = world.routes.mapped(world.pe, self.offset, size * self.count);
        let first = first.filter(|_| is_lasting)?;
        Some((0..self.count).fold(0_u64, |digest, nth| {
            // SAFETY: an aligned word of the heap or the control segment, which last as long as the world.
            let word = unsafe { load(first.add(nth * size), size) };
            (digest.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        }))
    }
}
