//! Inline data for a network that cannot order two writes.
//!
//! A message's word must not be seen before its data, and such a network would need a round trip
//! between the two. So the data travels in *tagged words* instead, which are sent at once and may
//! arrive in any order. Each has 7 bytes of data, and a tag that is never 0: the number of words.
//! The receiver waits for them all, and clears them as it takes the message. It does so even if it
//! is in another call by mistake, so no word is ever left over for a later message.

use core::ptr::NonNull;

use crate::memory::{copy, load, store};

const DATA_BYTES: usize = 7;

/// How many bytes of data fit in `room` bytes of tagged words.
#[inline(always)]
pub(in crate::collective) fn capacity(room: usize) -> usize {
    room / 8 * DATA_BYTES
}

pub(in crate::collective) fn words_for(len: usize) -> usize {
    len.div_ceil(DATA_BYTES)
}

fn tag(word: u64) -> usize {
    word.to_le_bytes()[DATA_BYTES].into()
}

/// The `nth` word for the `len` bytes at `data`.
///
/// # Safety
///
/// Those are valid for reads, and need more than `nth` words.
pub(in crate::collective) unsafe fn word(data: NonNull<u8>, len: usize, nth: usize) -> u64 {
    let (mut bytes, skipped) = ([words_for(len) as u8; 8], nth * DATA_BYTES);
    let part = DATA_BYTES.min(len - skipped);
    // SAFETY: the part is within the data, and shorter than a word.
    unsafe { copy(data.add(skipped), NonNull::from(&mut bytes).cast(), part) };
    u64::from_le_bytes(bytes)
}

/// Whether all the words of a message have arrived.
///
/// # Safety
///
/// `words` is the place of a message's inline data, in `room` bytes.
#[cold]
pub(super) unsafe fn have_arrived(words: NonNull<u8>, room: usize) -> bool {
    // SAFETY: the word is aligned, and within the room.
    let tag_of = |nth: usize| tag(unsafe { load(words.add(8 * nth), 8) });
    let count = tag_of(0).min(room / 8);
    count > 0 && (1..count).all(|nth| tag_of(nth) != 0)
}

/// Clears the words of a message, and copies as much of their data as `buffer` asks for.
///
/// # Safety
///
/// As for [`have_arrived`], which has said yes. The buffer is valid for writes.
#[cold]
pub(super) unsafe fn take(words: NonNull<u8>, room: usize, buffer: super::InlineData) {
    // SAFETY: each word is aligned and within the room, and each part is within the buffer.
    unsafe {
        for nth in 0..tag(load(words, 8)).min(room / 8) {
            let (word, skipped) = (words.add(8 * nth), nth * DATA_BYTES);
            let bytes = load(word, 8).to_le_bytes();
            store(word, 0, 8);
            if let Some((to, len)) = buffer.filter(|&(_, len)| skipped < len) {
                copy(NonNull::from(&bytes).cast(), to.add(skipped), DATA_BYTES.min(len - skipped));
            }
        }
    }
}
