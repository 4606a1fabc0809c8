//! The memory that a lane hands to the provider: a context for each operation, and buffers through
//! which data is copied.

use std::ptr::NonNull;

use farput_core::Region;

use crate::raw::Context;

/// The most operations that a lane has in flight.
pub(crate) const SLOTS: usize = 256;

/// The largest put or get.
pub(crate) const LARGEST: usize = 512 << 10;

/// The size of the buffers of each class, and how many there are. Every operation takes one of the
/// first class, which serves as its slot, and a larger one too if its data does not fit.
const CLASSES: [(usize, usize); 4] = [(64, SLOTS), (4 << 10, 128), (32 << 10, 32), (LARGEST, 8)];

/// Where the buffers of `class` begin. The contexts come first.
const fn start_of(class: usize) -> usize {
    match class {
        0 => SLOTS * size_of::<Context>(),
        _ => start_of(class - 1) + CLASSES[class - 1].0 * CLASSES[class - 1].1,
    }
}

const STARTS: [usize; 4] = [start_of(0), start_of(1), start_of(2), start_of(3)];
pub(crate) const BYTES: usize = start_of(CLASSES.len());

/// What one operation has taken.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lease {
    pub(crate) slot: usize,
    /// The class and number of the buffer for its data.
    class: usize,
    index: usize,
}

#[derive(Debug)]
pub(crate) struct Staging {
    memory: NonNull<[u64]>,
    free: [Vec<u16>; CLASSES.len()],
    /// How many buffers of each class the operations to each PE hold.
    held: Vec<[u16; CLASSES.len()]>,
    /// Whether the memory is to be leaked, because a peer may still touch it.
    pub(crate) must_leak: bool,
}

impl Staging {
    pub(crate) fn new(pes: usize) -> Self {
        Self {
            // Zeroed pages cost nothing until they are used.
            memory: NonNull::from(Box::leak(vec![0_u64; BYTES / 8].into_boxed_slice())),
            free: CLASSES.map(|(_, count)| (0..count as u16).rev().collect()),
            held: vec![[0; CLASSES.len()]; pes],
            must_leak: false,
        }
    }

    pub(crate) fn region(&self) -> Region {
        Region::on_host(self.memory.cast(), BYTES)
    }

    /// Takes a slot, and a buffer for `len` bytes. A PE gets one only while it holds fewer than are
    /// left, so that one which has stalled always leaves some for the others.
    #[inline]
    pub(crate) fn take(&mut self, pe: usize, len: usize) -> Option<Lease> {
        let class = CLASSES.iter().position(|&(size, _)| len <= size)?;
        let has_room = |class: usize| usize::from(self.held[pe][class]) < self.free[class].len();
        if !has_room(0) || !has_room(class) {
            return None;
        }
        let mut pop = |class: usize| {
            self.held[pe][class] += 1;
            self.free[class].pop().map(usize::from)
        };
        let slot = pop(0)?;
        Some(Lease { slot, class, index: if class == 0 { slot } else { pop(class)? } })
    }

    #[inline]
    pub(crate) fn give_back(&mut self, pe: usize, Lease { slot, class, index }: Lease) {
        let mut push = |class: usize, index: usize| {
            self.held[pe][class] -= 1;
            self.free[class].push(index as u16);
        };
        push(0, slot);
        if class > 0 {
            push(class, index);
        }
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.free[0].len() == SLOTS
    }

    /// The lease's buffer, which is aligned to 8.
    #[inline]
    pub(crate) fn buffer(&self, Lease { class, index, .. }: Lease) -> NonNull<u8> {
        // SAFETY: a lease names one of the buffers, which all lie within the memory.
        unsafe { self.memory.cast::<u8>().add(STARTS[class] + index * CLASSES[class].0) }
    }

    #[inline]
    pub(crate) fn context(&self, lease: Lease) -> NonNull<Context> {
        // SAFETY: the memory begins with a context for each slot.
        unsafe { self.memory.cast::<Context>().add(lease.slot) }
    }

    /// The slot whose context this is, if it is any slot's.
    #[inline]
    pub(crate) fn slot_of(&self, context: *mut Context) -> Option<usize> {
        let slot = context.addr().checked_sub(self.memory.addr().get())? / size_of::<Context>();
        (slot < SLOTS).then_some(slot)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.must_leak {
            // SAFETY: this is the box that `new` leaked, and nothing touches it any more.
            drop(unsafe { Box::from_raw(self.memory.as_ptr()) });
        }
    }
}
