//! Gathers and scatters as one request to each PE, which that PE's CPU carries out.
//!
//! A PE has [`LANES`] buffers for its requests to each peer, and the peer as many for receiving
//! them. The sender puts a request, and then stores its number in the peer's word for that lane.
//! The peer puts back what it has gathered, and then stores the same number in the sender's word.
//! A lane carries one request at a time.
//!
//! A request is a [`Header`] and its entries. A scatter's entry is a 32-bit index and a value. A
//! gather's is only the index, and the values come back in the part of the lane after the indices.

use core::ptr::NonNull;

use bytemuck::{Pod, Zeroable};

use super::Agent;
use crate::memory::{self, copy, load, read, store};
use crate::{Atomic, AtomicOp, Completion, Peers, Result, Ticket, Transfer, Width, World};

/// How many requests a PE can have in flight to one peer.
pub(crate) const LANES: usize = 4;

/// Set beside a request's number in the answer, if the request made no sense to its receiver.
pub(crate) const REFUSED: u16 = 1 << 15;

pub(crate) const INDEX_BYTES: usize = size_of::<u32>();

/// What is done to each element of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Gather,
    Scatter,
    /// This atomic, on each word of the element.
    Atomic(AtomicOp, Width),
}

impl Access {
    fn encode(self) -> u64 {
        match self {
            Self::Gather => 0,
            Self::Scatter => 1,
            Self::Atomic(op, width) => 2 + 2 * op as u64 + width as u64,
        }
    }

    fn decode(code: u64) -> Option<Self> {
        let width = if code.is_multiple_of(2) { Width::Bits32 } else { Width::Bits64 };
        Some(match code {
            0 => Self::Gather,
            1 => Self::Scatter,
            _ => Self::Atomic(AtomicOp::from_index(code as usize / 2 - 1)?, width),
        })
    }

    /// Does it to an element of `size` bytes, with the CPU. An aligned scalar is accessed whole.
    ///
    /// # Safety
    ///
    /// `element` is mapped symmetric memory, made of aligned words if this is an atomic. `value` is
    /// valid for reads of as many bytes, and for writes if this is a gather. Nothing else uses it.
    #[inline(always)]
    pub(crate) unsafe fn execute(self, element: NonNull<u8>, value: NonNull<u8>, size: usize) {
        // SAFETY: the caller vouches for both, and each word lies within them.
        unsafe {
            match self {
                Self::Gather if size == 8 && is_word(element.addr().get() as u64, size) => {
                    value.cast().write_unaligned(load(element, size))
                }
                Self::Gather => memory::fetch(element, value, size),
                Self::Scatter if is_word(element.addr().get() as u64, size) => {
                    store(element, word_at(value, size), size)
                }
                Self::Scatter => copy(value, element, size),
                Self::Atomic(op, width) => {
                    for skip in (0..size).step_by(width.bytes()) {
                        let operand = word_at(value.add(skip), width.bytes());
                        Atomic::new(op, width, operand).execute(element.add(skip));
                    }
                }
            }
        }
    }
}

/// Whether `size` bytes at this address or offset can be stored at once.
#[inline(always)]
pub(crate) fn is_word(place: u64, size: usize) -> bool {
    matches!(size, 2 | 4 | 8) && place.is_multiple_of(size as u64)
}

/// The integer of 2, 4 or 8 bytes at `place`, at any alignment.
///
/// # Safety
///
/// `place` is valid for reads of `size` bytes, which nothing is writing.
#[inline(always)]
pub(crate) unsafe fn word_at(place: NonNull<u8>, size: usize) -> u64 {
    // SAFETY: the caller vouches for the bytes, and each arm reads `size` of them.
    unsafe {
        match size {
            8 => place.cast::<u64>().read_unaligned(),
            4 => place.cast::<u32>().read_unaligned().into(),
            _ => place.cast::<u16>().read_unaligned().into(),
        }
    }
}

/// What all entries of a request have in common.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// The array's offset, its length in elements, and their size.
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) size: u32,
    /// How many entries follow.
    pub(crate) count: u32,
    access: u64,
}

impl Header {
    pub(crate) fn new(access: Access, offset: u64, len: usize, size: usize, count: usize) -> Self {
        let (len, size, count) = (len as u64, size as u32, count as u32);
        Self { offset, len, size, count, access: access.encode() }
    }
}

/// Where the parts of a request are, in bytes from the start of its lane.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    /// How many entries fit.
    pub(crate) capacity: usize,
    /// From one entry to the next.
    stride: usize,
    /// A gather's values, and the sender's record of where each belongs in its list.
    pub(crate) values: usize,
    pub(crate) positions: usize,
}

impl Layout {
    #[inline]
    pub(crate) fn new(lane_bytes: usize, access: Access, size: usize) -> Self {
        let room = lane_bytes - size_of::<Header>();
        if access != Access::Gather {
            let stride = INDEX_BYTES + size;
            return Self { capacity: room / stride, stride, values: 0, positions: 0 };
        }
        let capacity = room / (2 * INDEX_BYTES + size);
        let positions = size_of::<Header>() + capacity * INDEX_BYTES;
        Self {
            capacity,
            stride: INDEX_BYTES,
            values: positions + capacity * INDEX_BYTES,
            positions,
        }
    }

    /// Where entry `nth` begins, and so the length of a request with `nth` entries.
    #[inline(always)]
    pub(crate) fn entry(&self, nth: usize) -> usize {
        size_of::<Header>() + nth * self.stride
    }
}

/// Checks and carries out the request at `lane`. Returns where its answer's values are in the lane.
fn execute(world: &World<'_>, lane: NonNull<u8>) -> Option<core::ops::Range<usize>> {
    // SAFETY: a lane is longer than a header.
    let Header { offset, len, size, count, access } = unsafe { read(lane) };
    let (access, size, count) = (Access::decode(access)?, size as usize, count as usize);
    let layout = Layout::new(world.control.list_lane_bytes, access, size);
    let array =
        world.routes.mapped(world.pe, offset, usize::try_from(len).ok()?.checked_mul(size)?)?;
    if let Access::Atomic(_, width) = access {
        let is_aligned = (offset | size as u64).is_multiple_of(width.bytes() as u64);
        (is_aligned && world.routes.cpu_atomics(offset, width)).then_some(())?;
    }
    (count <= layout.capacity).then_some(())?;
    let request = Received { lane, layout, array, len, count };
    // SAFETY: the array, its alignment and the count have just been checked. The common cases get
    // loops of their own, in which the size is a constant.
    unsafe {
        match (access, size) {
            (Access::Gather, 8) => request.execute(Access::Gather, 8),
            (Access::Scatter, 8) => request.execute(Access::Scatter, 8),
            (Access::Atomic(AtomicOp::Add, Width::Bits64), 8) => {
                request.execute(Access::Atomic(AtomicOp::Add, Width::Bits64), 8)
            }
            _ => request.execute(access, size),
        }
    }?;
    Some(layout.values..layout.values + if access == Access::Gather { count * size } else { 0 })
}

/// A request whose header has been read.
struct Received {
    lane: NonNull<u8>,
    layout: Layout,
    array: NonNull<u8>,
    len: u64,
    count: usize,
}

impl Received {
    /// Stops at an index that is out of bounds.
    ///
    /// # Safety
    ///
    /// The array is mapped with `len` elements of `size` bytes, and aligned as `access` needs. The
    /// layout is that of `access` and `size`, and has room for `count` entries.
    #[inline(always)]
    unsafe fn execute(&self, access: Access, size: usize) -> Option<()> {
        let Self { lane, layout, array, len, count } = *self;
        for nth in 0..count {
            // SAFETY: the entry and its value are within the lane, which its sender leaves alone
            // until it has the answer. The index is checked.
            unsafe {
                let entry = lane.add(layout.entry(nth));
                let index = Some(entry.cast::<u32>().read_unaligned())
                    .filter(|&index| u64::from(index) < len)?;
                let value = match access {
                    Access::Gather => lane.add(layout.values + nth * size),
                    _ => entry.add(INDEX_BYTES),
                };
                access.execute(array.add(index as usize * size), value, size);
            }
        }
        Some(())
    }
}

/// An answer that is being sent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    pe: usize,
    lane: usize,
    /// The request's number, perhaps with [`REFUSED`].
    word: u16,
    /// The part of the lane that is still to be put.
    unsent: (usize, usize),
    /// The last put, until the word is sure to arrive after it.
    put: Option<Ticket>,
}

impl Agent {
    /// Carries out the new requests of `pe`, and says whether there were any.
    #[inline]
    pub(super) fn serve_lists(&mut self, world: &World<'_>, pe: usize) -> bool {
        let mut worked = false;
        for lane in 0..LANES {
            let words = world.control.list_words(pe, lane);
            let (asked, served) =
                (world.control_address(words.asked), world.control_address(words.served));
            // SAFETY: both are aligned words of the control segment.
            let (number, last) = unsafe { (load(asked, 2), load(served, 2)) };
            if number == last || self.answers.is_full() {
                continue;
            }
            // SAFETY: as above.
            unsafe { store(served, number, 2) };
            let values =
                execute(world, world.control_address(world.control.list_inbox(world.pe, pe, lane)));
            let word = number as u16 | if values.is_some() { 0 } else { REFUSED };
            let unsent = values.map_or((0, 0), |values| (values.start, values.end));
            self.answers
                .push(Answer { pe, lane, word, unsent, put: None })
                .expect("there was room");
            worked = true;
        }
        worked
    }

    /// Sends as much of each answer as the endpoint takes.
    pub(super) fn send_answers(&mut self, world: &World<'_>) -> Result<()> {
        for index in (0..self.answers.len()).rev() {
            if world.is_gone(self.answers[index].pe) || self.send_answer(world, index)? {
                self.answers.swap_remove(index);
            }
        }
        Ok(())
    }

    /// Says whether all of the answer has gone.
    fn send_answer(&mut self, world: &World<'_>, index: usize) -> Result<bool> {
        let Answer { pe, lane, word, unsent: (mut next, end), .. } = self.answers[index];
        let (here, there) = (
            world.control.list_inbox(world.pe, pe, lane),
            world.control.list_outbox(pe, world.pe, lane),
        );
        while next < end {
            let (source, len) = (
                world.control_address(here + next as u64),
                (end - next).min(world.capabilities.max_transfer),
            );
            if !self.send_with(
                world,
                pe,
                there + next as u64,
                Transfer::Put { source, len },
                true,
            )? {
                return Ok(false);
            }
            (next, self.has_lent) = (next + len, true);
            (self.answers[index].unsent.0, self.answers[index].put) = (next, Some(self.last));
        }
        if let Some(put) = self.answers[index].put {
            if world.capabilities.fences {
                self.endpoint.fence(Peers::One(pe))?;
            } else if !self.endpoint.test(Peers::One(pe), put, Completion::Remote)? {
                return Ok(false);
            }
            self.answers[index].put = None;
        }
        let answered = world.control.list_words(world.pe, lane).answered;
        self.send(world, pe, answered, Transfer::Store { value: word.into(), len: 2 })
    }
}
