//! Puts and gets of blocks that lie evenly apart.
//!
//! On a mapped peer they are a plain loop. Over a network a message for each block would cost far
//! more than its bytes, so blocks are packed: as one range where the peer's side allows that, and
//! otherwise as a [gather or scatter](super::lists), which the peer's CPU carries out.

use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Acquire;
use core::sync::atomic::fence;

use super::Context;
use super::loan::Loan;
use super::task::Task;
use crate::emulate::lists::Access;
use crate::error::{fits, span};
use crate::link::Work;
use crate::memory::copy_strided;
use crate::{CallKind, Completion, Element, Peers, Result, Slice, Transfer};

/// The stack in which a call packs its blocks.
const BOUNCE_BYTES: usize = 32 << 10;

/// Up to this distance between blocks, fetching the gaps too costs less than a gather.
const WIDEST_FETCHED_STEP: usize = 64;
/// A longer block than this is not worth copying to save its message.
const LONGEST_PACKED: usize = 512;

/// A scatter ends with a round trip, which costs about as much as starting this many small puts.
const FEWEST_SCATTERED: usize = 128;
/// A block of more words than this is worth a message of its own.
const MOST_LISTED_WORDS: usize = 16;

/// `count` blocks of `len` bytes, on `pe` and in local memory. A step is the distance in bytes from
/// the start of one block to the next, and is at least `len`.
#[derive(Clone, Copy, Debug)]
pub struct Strided {
    /// The peer.
    pub pe: usize,
    /// Where the first block is on the peer.
    pub offset: u64,
    /// The step on the peer.
    pub remote_step: usize,
    /// Where the first block is here.
    pub local: NonNull<u8>,
    /// The step here.
    pub local_step: usize,
    /// The size of a block.
    pub len: usize,
    /// How many there are.
    pub count: usize,
}

// SAFETY: it only names memory; whoever touches that needs `unsafe`.
unsafe impl Send for Strided {}
// SAFETY: as for `Send`.
unsafe impl Sync for Strided {}

/// The room that a word's place and value take while it is in a list.
const LIST_ENTRY: usize = size_of::<(usize, usize)>() + 8;

/// Memory to pack blocks in, which is aligned to 8, and its size.
type Bounce = (NonNull<u8>, usize);

impl Strided {
    /// How many bytes `count` blocks span on the peer.
    #[inline(always)]
    fn extent(&self, count: usize) -> usize {
        let span = |last: usize| last.saturating_mul(self.remote_step).saturating_add(self.len);
        count.checked_sub(1).map_or(0, span)
    }

    /// Where block `nth` is on the peer, and here.
    fn block(&self, nth: usize) -> (u64, NonNull<u8>) {
        let local = self.local.map_addr(|first| first.saturating_add(nth * self.local_step));
        (self.offset + (nth * self.remote_step) as u64, local)
    }

    /// Does it with a loop if `context` has the peer mapped, and says whether it did.
    ///
    /// # Safety
    ///
    /// The local blocks are valid.
    #[inline(always)]
    unsafe fn try_mapped(&self, context: &Context<'_>, is_put: bool) -> bool {
        let Some(remote) = context.mapped(self.pe, self.offset, self.extent(self.count)) else {
            return false;
        };
        let (local, remote) = ((self.local, self.local_step), (remote, self.remote_step));
        let (from, to) = if is_put { (local, remote) } else { (remote, local) };
        // SAFETY: the remote blocks are mapped, and the caller vouches for the local ones.
        unsafe { copy_strided(from, to, self.len, self.count) };
        // Orders a get's reads before this thread's later accesses, for the peer that owns the source.
        fence(Acquire);
        true
    }
}

impl Task<'_> {
    /// Starts a strided get.
    ///
    /// # Safety
    ///
    /// The local blocks and `bounce` are disjoint. They stay valid, and nothing else uses them, until
    /// this context's operations on the peer are locally complete, even if this fails.
    pub(crate) async unsafe fn get_strided(&self, blocks: &Strided, bounce: Bounce) -> Result<()> {
        let &Strided { pe, remote_step, local_step, len, count, .. } = blocks;
        // SAFETY: the caller vouches for all buffers, and each piece fits in `bounce`.
        unsafe {
            if count == 0 || blocks.try_mapped(&self.context, false) {
                return Ok(());
            }
            if remote_step > WIDEST_FETCHED_STEP && blocks.extent(count) > bounce.1 {
                return self.list_or_start_each(blocks, false, bounce).await;
            }
            let at_once = (bounce.1 - len) / remote_step.max(1) + 1;
            for first in (0..count).step_by(at_once) {
                let ((offset, local), count) = (blocks.block(first), at_once.min(count - first));
                let get = Transfer::Get { destination: bounce.0, len: blocks.extent(count) };
                self.start(Work::new(pe, offset, get), false).await?;
                self.flush(Peers::One(pe), Completion::Local).await?;
                copy_strided((bounce.0, remote_step), (local, local_step), len, count);
            }
        }
        Ok(())
    }

    /// Starts a strided put.
    ///
    /// # Safety
    ///
    /// As for [`get_strided`](Self::get_strided).
    async unsafe fn put_strided(&self, blocks: &Strided, bounce: Bounce) -> Result<()> {
        let &Strided { pe, remote_step, local_step, len, count, .. } = blocks;
        // SAFETY: the caller vouches for all buffers, and each piece fits in `bounce`.
        unsafe {
            if remote_step > len || len > LONGEST_PACKED {
                return self.list_or_start_each(blocks, true, bounce).await;
            }
            let at_once = bounce.1 / len.max(1);
            for first in (0..count).step_by(at_once) {
                let ((offset, local), count) = (blocks.block(first), at_once.min(count - first));
                copy_strided((local, local_step), (bounce.0, len), len, count);
                let put = Transfer::Put { source: bounce.0, len: count * len };
                self.start(Work::new(pe, offset, put), false).await?;
                self.flush(Peers::One(pe), Completion::Local).await?;
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`get_strided`](Self::get_strided).
    async unsafe fn list_or_start_each(
        &self,
        blocks: &Strided,
        is_put: bool,
        bounce: Bounce,
    ) -> Result<()> {
        let word = 1 << (blocks.len | blocks.remote_step | 8).trailing_zeros();
        let is_worth_it = blocks.count >= if is_put { FEWEST_SCATTERED } else { 2 }
            && (1..=MOST_LISTED_WORDS).contains(&(blocks.len / word))
            && bounce.1 >= MOST_LISTED_WORDS * LIST_ENTRY;
        // SAFETY: the caller's promise is passed on, and `word` divides the length and the step.
        unsafe {
            match word {
                _ if !is_worth_it => self.start_each(blocks, is_put).await,
                8 => self.by_list::<8>(blocks, is_put, bounce).await,
                4 => self.by_list::<4>(blocks, is_put, bounce).await,
                2 => self.by_list::<2>(blocks, is_put, bounce).await,
                _ => self.by_list::<1>(blocks, is_put, bounce).await,
            }
        }
    }

    /// Gathers or scatters the blocks as a list of words, in as many pieces as `bounce` needs.
    ///
    /// # Safety
    ///
    /// As for [`get_strided`](Self::get_strided). `WORD` divides a block's length and its remote step,
    /// and `bounce` has a [`LIST_ENTRY`] for each word of a block.
    async unsafe fn by_list<const WORD: usize>(
        &self,
        blocks: &Strided,
        is_put: bool,
        bounce: Bounce,
    ) -> Result<()> {
        let &Strided { pe, remote_step, local_step, len, count, .. } = blocks;
        let (words, step) = (len / WORD, remote_step / WORD);
        let at_once = bounce.1 / LIST_ENTRY / words;
        for first in (0..count).step_by(at_once) {
            let ((offset, local), count) = (blocks.block(first), at_once.min(count - first));
            let array =
                Slice::<[u8; WORD]>::new(self.context.world, offset, blocks.extent(count) / WORD);
            let access = if is_put { Access::Scatter } else { Access::Gather };
            // SAFETY: the places and then the values fit in `bounce`, which is aligned and which
            // nothing else uses. The places are written before they are borrowed.
            unsafe {
                let places = bounce.0.cast::<(usize, usize)>();
                for (nth, word) in
                    (0..count).flat_map(|nth| (0..words).map(move |word| (nth, word)))
                {
                    places.add(nth * words + word).write((pe, nth * step + word));
                }
                let packed = places.add(count * words).cast::<u8>();
                let values = NonNull::slice_from_raw_parts(packed.cast(), count * words);
                let places = NonNull::slice_from_raw_parts(places, count * words).as_ref();
                if is_put {
                    copy_strided((local, local_step), (packed, len), len, count);
                }
                self.access_list(access, array, values, places).await?;
                if !is_put {
                    copy_strided((packed, len), (local, local_step), len, count);
                }
            }
        }
        Ok(())
    }

    /// Starts a transfer for each block, as one batch.
    ///
    /// # Safety
    ///
    /// As for [`get_strided`](Self::get_strided).
    async unsafe fn start_each(&self, blocks: &Strided, is_put: bool) -> Result<()> {
        let &Strided { pe, len, count, .. } = blocks;
        for nth in 0..count {
            let (offset, local) = blocks.block(nth);
            let transfer = match is_put {
                true => Transfer::Put { source: local, len },
                false => Transfer::Get { destination: local, len },
            };
            // SAFETY: the caller vouches for the block.
            unsafe { self.start(Work::new(pe, offset, transfer), nth + 1 < count) }.await?;
        }
        Ok(())
    }
}

impl Context<'_> {
    /// A strided put or get on raw memory, for bindings. It returns once the local blocks are free.
    ///
    /// # Safety
    ///
    /// The local blocks are valid for this call, and no step is less than a block's length.
    #[inline]
    pub unsafe fn transfer_strided(&self, blocks: &Strided, is_put: bool) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if blocks.try_mapped(self, is_put) {
                return Ok(());
            }
            self.spilled().strided_remote(*blocks, is_put)
        }
    }

    /// # Safety
    ///
    /// As for [`transfer_strided`](Self::transfer_strided).
    #[cold]
    #[inline(never)]
    unsafe fn strided_remote(self, blocks: Strided, is_put: bool) -> Result<()> {
        self.check_pe(blocks.pe)?;
        let whole = Transfer::Put { source: blocks.local, len: blocks.extent(blocks.count) };
        self.admit(&Work::new(blocks.pe, blocks.offset, whole))?;
        let mut buffer = MaybeUninit::<[u64; BOUNCE_BYTES / 8]>::uninit();
        let bounce = (NonNull::from(&mut buffer).cast(), BOUNCE_BYTES);
        // SAFETY: both the blocks and the buffer are lent for as long as operations use them.
        Loan::new(self, Peers::One(blocks.pe), None).block(async |task| unsafe {
            task.begin(if is_put { CallKind::PutStrided } else { CallKind::GetStrided });
            match is_put {
                true => task.put_strided(&blocks, bounce).await,
                false => task.get_strided(&blocks, bounce).await,
            }
        })
    }

    /// Copies `data[i * data_stride]` to `to[i * to_stride]` on `pe`, for each `i` below `count`.
    #[inline]
    pub fn put_strided<'s, T: Element>(
        &self,
        to: impl Into<Slice<'s, T>>,
        to_stride: usize,
        data: &[T],
        data_stride: usize,
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let blocks =
            self.elements((to.into(), to_stride), (data.into(), data_stride), count, pe)?;
        // SAFETY: `data` outlives the call, and each element is within it, as just checked.
        unsafe { self.transfer_strided(&blocks, true) }
    }

    /// Copies `from[i * from_stride]` on `pe` to `into[i * into_stride]`, for each `i` below `count`.
    #[inline]
    pub fn get_strided<'s, T: Element>(
        &self,
        into: &mut [T],
        into_stride: usize,
        from: impl Into<Slice<'s, T>>,
        from_stride: usize,
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let blocks =
            self.elements((from.into(), from_stride), (into.into(), into_stride), count, pe)?;
        // SAFETY: `into` outlives the call, each element is within it, and any bytes are a `T`.
        unsafe { self.transfer_strided(&blocks, false) }
    }

    /// Checks that both arrays have `count` elements at their strides.
    #[inline(always)]
    fn elements<T: Element>(
        &self,
        (remote, remote_stride): (Slice<'_, T>, usize),
        (local, local_stride): (NonNull<[T]>, usize),
        count: usize,
        pe: usize,
    ) -> Result<Strided> {
        fits(span(count, local_stride)?, local.len())?;
        let (offset, len) =
            (remote.offset_in(self.world, span(count, remote_stride)?)?, size_of::<T>());
        // Only the stride of a single element can overflow, and that is never used.
        let [remote_step, local_step] =
            [remote_stride, local_stride].map(|it| it.saturating_mul(len));
        Ok(Strided { pe, offset, remote_step, local: local.cast(), local_step, len, count })
    }
}
