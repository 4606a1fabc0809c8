//! A stream of messages from each member to each other.
//!
//! Each has a ring in the receiver's memory. The sender puts bytes there, and signals how many it
//! has written in all. The receiver reads them in place, and now and then tells the sender how many
//! it has consumed. A message is a header and then its data, each padded to whole cache lines, so
//! no element is misaligned or cut by the ring's end.

use std::ops::ControlFlow::{Break, Continue};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, fence};

use farput_core::{Awaited, Context, SignalOp, Slice, Var};

use crate::{Error, Owned, OwnedTeam, Result, TeamSegment};

pub const LINE: usize = 64;

/// A message up to this size travels in one put with its header, which saves a packet.
const LONGEST_JOINED: usize = 15 << 10;

/// What precedes a message's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the message is for.
    pub label: u64,
    pub len: usize,
}

/// The words that a member has for each other, which only that other writes.
#[derive(Clone, Copy)]
enum Word {
    /// How many bytes it has written to this member.
    Written,
    /// How many of this member's bytes it has consumed.
    Consumed,
    /// Why it has given up, or 0.
    Stop,
}

const WORDS: usize = 3;

/// One set of rings. Any thread may watch it for news.
#[derive(Debug)]
pub struct Rings {
    segment: Arc<Owned<TeamSegment<'static>, OwnedTeam>>,
    /// Where this set begins in the segment, as an offset and in this process.
    start: usize,
    address: NonNull<u8>,
    /// The size of a ring, which is a power of two.
    capacity: usize,
    pub rank: usize,
    pub pes: Vec<usize>,
    /// How often this member has [announced](Self::announce) work for its own threads.
    announced: AtomicU64,
}

// SAFETY: the address is of memory that the segment keeps. Only `Pipes` reads more than its atomics.
unsafe impl Send for Rings {}
// SAFETY: as for `Send`.
unsafe impl Sync for Rings {}

impl Rings {
    pub fn context(&self) -> Context<'_> {
        self.segment.owner().owner().context()
    }

    fn word_offset(sender: usize, word: Word) -> usize {
        (sender * WORDS + word as usize) * LINE
    }

    fn ring_offset(&self, sender: usize) -> usize {
        self.pes.len() * WORDS * LINE + sender * self.capacity
    }

    /// Reads a word that `sender` writes. What it had put before that is visible afterwards.
    fn load(&self, sender: usize, word: Word) -> u64 {
        assert!(sender < self.pes.len());
        // SAFETY: an aligned word of the segment, which peers write only as a whole.
        unsafe { self.address.add(Self::word_offset(sender, word)).cast::<AtomicU64>().as_ref() }
            .load(Acquire)
    }

    /// Names the word that this member writes on the others.
    fn own_word(&self, word: Word) -> Var<'_, u64> {
        self.segment.get().as_slice().at((self.start + Self::word_offset(self.rank, word)) / 8)
    }

    /// Names the ring that this member writes on the others, from the byte at `place` on.
    fn own_ring(&self, place: usize) -> Result<Slice<'_, u8>> {
        let start = self.start + self.ring_offset(self.rank);
        self.segment.get().as_slice().slice(start + place..start + self.capacity)
    }

    /// Sets this member's word on `rank`, after all that it has written there or read from there.
    fn tell(&self, rank: usize, word: Word, value: u64) -> Result<()> {
        let (context, pe) = (self.context(), self.pes[rank]);
        // Orders this thread's reads of the ring before the word, for the sender that will reuse it.
        fence(Release);
        context.fence()?;
        context.p(self.own_word(word), value, pe).map(|()| context.wake(pe))
    }

    /// A number that changes whenever a member writes or consumes something, or this one announces.
    pub fn news(&self) -> u64 {
        let of =
            |rank| self.load(rank, Word::Written).wrapping_add(self.load(rank, Word::Consumed));
        (0..self.pes.len()).map(of).fold(self.announced.load(Acquire), u64::wrapping_add)
    }

    /// Ends this member's waits for news, since there is work that no other member will bring up.
    pub fn announce(&self) {
        self.announced.fetch_add(1, Release);
        self.context().wake(self.pes[self.rank]);
    }

    /// `Ok` unless `rank` will neither write nor consume any more, or this PE has itself failed.
    pub fn check(&self, rank: usize) -> Result<()> {
        self.context().check_active(self.pes[self.rank])?;
        let stop = self.load(rank, Word::Stop);
        let pe = stop as u32 as usize;
        match stop >> 32 {
            0 => self.context().check_active(self.pes[rank]),
            1 => Err(Error::PeerFailed { pe }),
            2 => Err(Error::PeerFinished { pe }),
            3 => Err(Error::CallMismatch { pe }),
            _ => Err(Error::FailedElsewhere { pe }),
        }
    }

    /// Tells the others that this member has given up because of `error`, so that none waits for it.
    pub fn stop(&self, error: Error) {
        let (kind, pe) = match error {
            Error::PeerFailed { pe } => (1, pe),
            Error::PeerFinished { pe } => (2, pe),
            Error::CallMismatch { pe } => (3, pe),
            Error::FailedElsewhere { pe } => (4, pe),
            _ => (4, self.pes[self.rank]),
        };
        for rank in 0..self.pes.len() {
            // A member that cannot be told is not waiting either.
            let _ = self.tell(rank, Word::Stop, kind << 32 | pe as u64);
        }
    }

    /// Waits until the news is no longer `seen`. Meanwhile `awaited` says what for, or gives the
    /// error by which that will never come, or `None` if there is no need to wait any more.
    pub fn wait(
        &self,
        context: Context<'_>,
        seen: u64,
        awaited: impl Fn() -> Result<Option<Awaited>>,
    ) -> Result<()> {
        context.wait_for(|| {
            // What a member wrote before it went must still be found, so the news is read last.
            let awaited = awaited();
            if self.news() != seen {
                return Ok(Break(()));
            }
            Ok(awaited?.map_or(Break(()), Continue))
        })
    }
}

/// This member's counts for the two streams between it and another.
#[derive(Debug)]
struct Ends {
    written: u64,
    consumed: u64,
    /// What the other has last been told of `consumed`.
    told: u64,
    /// The most bytes that are written or consumed in one go, so that both sides work at once.
    piece: usize,
}

/// The reading and writing ends of one set of rings.
#[derive(Debug)]
pub struct Pipes {
    pub rings: Arc<Rings>,
    ends: Vec<Ends>,
    joined: Vec<u8>,
}

impl Pipes {
    /// Opens two sets that do not depend on each other. All of `team` calls it together.
    pub fn open(team: Arc<OwnedTeam>) -> Result<[Self; 2]> {
        let (rank, pes) = (team.get().rank(), team.get().pes().collect::<Vec<_>>());
        let capacity = ((8 << 20) / pes.len().next_power_of_two()).clamp(64 << 10, 2 << 20);
        let bytes = pes.len() * (WORDS * LINE + capacity);
        let segment = Arc::new(Owned::<TeamSegment, _>::new(team.clone(), |team| {
            team.owner().add_segment(team.get(), 2 * bytes)
        })?);
        let (context, all) = (team.owner().context(), segment.get().as_slice::<u8>());
        let open = |start: usize| -> Result<Self> {
            let address = context.address(all.slice(start..)?, context.pe())?;
            let rule = "a host communicator needs memory that the CPU can address";
            let address = address.ok_or(Error::Invalid { rule })?;
            let ends = |&pe: &usize| {
                let is_mapped = matches!(context.address(all, pe), Ok(Some(_)));
                let piece = (capacity / 4).min(if is_mapped { 128 << 10 } else { 512 << 10 });
                Ends { written: 0, consumed: 0, told: 0, piece }
            };
            let (ends, segment, pes) =
                (pes.iter().map(ends).collect(), segment.clone(), pes.clone());
            let announced = AtomicU64::new(0);
            let rings = Arc::new(Rings { segment, start, address, capacity, rank, pes, announced });
            Ok(Self { rings, ends, joined: Vec::new() })
        };
        Ok([open(0)?, open(bytes)?])
    }

    /// Writes the next part of a message to `rank`, and says whether there was room. `sent` counts
    /// the bytes of `data` that have gone, and is `None` until the header has.
    pub fn write(
        &mut self,
        rank: usize,
        label: u64,
        data: &[u8],
        sent: &mut Option<usize>,
    ) -> Result<bool> {
        let (rings, ends) = (&*self.rings, &mut self.ends[rank]);
        let place = ends.written as usize & (rings.capacity - 1);
        let in_ring = (ends.written - rings.load(rank, Word::Consumed)) as usize;
        let room = (rings.capacity - in_ring.max(place)).min(ends.piece);
        if room == 0 {
            return Ok(false);
        }
        let (part, done) = match *sent {
            Some(done) => {
                let len = room.min(data.len() - done);
                (&data[done..][..len], done + len)
            }
            None => {
                let fits = data.len() <= LONGEST_JOINED.min(room - LINE);
                self.joined.clear();
                self.joined.extend(bytemuck::bytes_of(&[
                    label,
                    data.len() as u64,
                    0,
                    0,
                    0,
                    0,
                    0,
                    0,
                ]));
                self.joined.extend(if fits { data } else { &[] });
                (&self.joined[..], self.joined.len() - LINE)
            }
        };
        let written = ends.written + part.len().next_multiple_of(LINE) as u64;
        let (context, pe, signal) =
            (rings.context(), rings.pes[rank], rings.own_word(Word::Written));
        // The signal also vouches for the earlier parts, so it must not overtake them.
        context.fence()?;
        let put =
            context.put_signal(rings.own_ring(place)?, part, signal, SignalOp::Set, written, pe);
        // If the receiver has gone, it may have said why.
        put.or_else(|error| rings.check(rank).and(Err(error)))?;
        context.wake(pe);
        (ends.written, *sent) = (written, Some(done));
        Ok(true)
    }

    /// The next bytes from `rank`, as far as they have arrived. They are whole cache lines.
    pub fn readable(&self, rank: usize) -> &[u8] {
        let (rings, ends) = (&*self.rings, &self.ends[rank]);
        let place = ends.consumed as usize & (rings.capacity - 1);
        let arrived = (rings.load(rank, Word::Written) - ends.consumed) as usize;
        let len = arrived.min(rings.capacity - place).min(ends.piece);
        // SAFETY: they lie within the ring, and are complete. The sender does not write there again
        // until `consume`, which ends this borrow, has told it so.
        unsafe {
            std::slice::from_raw_parts(
                rings.address.add(rings.ring_offset(rank) + place).as_ptr(),
                len,
            )
        }
    }

    /// The header of the next message from `rank`, if that has arrived. All earlier ones have been
    /// consumed. The header itself takes one [`LINE`].
    pub fn header(&self, rank: usize) -> Option<Header> {
        let [label, len]: [u64; 2] = bytemuck::pod_read_unaligned(self.readable(rank).get(..16)?);
        Some(Header { label, len: len as usize })
    }

    /// Frees `len` bytes that were [readable](Self::readable), with the padding after them.
    pub fn consume(&mut self, rank: usize, len: usize) {
        let ends = &mut self.ends[rank];
        ends.consumed += len.next_multiple_of(LINE) as u64;
        if ends.consumed - ends.told >= self.rings.capacity as u64 / 4 {
            ends.told = ends.consumed;
            // The sender may have left after its last write. If it is still needed, a wait says so.
            let _ = self.rings.tell(rank, Word::Consumed, ends.told);
        }
    }

    /// Fills the start of `to` with what has arrived from `rank`, and returns how much that is.
    pub fn read(&mut self, rank: usize, to: &mut [u8]) -> usize {
        let arrived = self.readable(rank);
        let len = arrived.len().min(to.len());
        to[..len].copy_from_slice(&arrived[..len]);
        self.consume(rank, len);
        len
    }
}
