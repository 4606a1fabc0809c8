//! Frames arbitrary bytes in a ring, seven to a word, like NVSHMEM's `channel_bounce_buffer`.

use farput_core::{Error, Result};

use super::parse::BAD_FLAG;
use super::{Position, Region};

/// In a flag byte: another word follows.
const MORE: u64 = 0x10;

/// Packs up to seven bytes into a word, leaving the flag byte 0.
fn pack(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[1..=bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

fn unpack(word: u64, bytes: &mut [u8]) {
    bytes.copy_from_slice(&word.to_le_bytes()[1..=bytes.len()]);
}

/// Gives `store` the words of a frame at `start`, in order. An empty payload takes one.
pub fn emit(payload: &[u8], start: Position, mut store: impl FnMut(u64)) {
    let last = payload.len().saturating_sub(1) / 7;
    for (nth, bytes) in (0..).zip(payload[..7 * last].chunks(7)) {
        store(pack(bytes) | MORE | start.flag(nth));
    }
    store(pack(&payload[7 * last..]) | start.flag(last as u64));
}

/// Copies out the frame at `start`, whose `nth` word `load` gives, if all of it has arrived.
///
/// A frame does not state its length, so the payload is padded to a multiple of seven bytes. It is
/// an error if `buffer` has no room for that.
pub fn parse(
    start: Position,
    mut load: impl FnMut(u64) -> u64,
    buffer: &mut [u8],
) -> Result<Option<&[u8]>> {
    let room = buffer.len();
    for (nth, bytes) in buffer.chunks_exact_mut(7).enumerate() {
        let word = load(nth as u64);
        match (word ^ start.flag(nth as u64)) & 0xff & !MORE {
            0 => unpack(word, bytes),
            flag if flag & 1 == 1 => return Ok(None),
            _ => return Err(BAD_FLAG),
        }
        if word & MORE == 0 {
            return Ok(Some(&buffer[..7 * (nth + 1)]));
        }
    }
    Err(Error::OutOfBounds { need: room / 7 * 7 + 7, len: room })
}

impl Region {
    /// Encodes the region like a frame, but without lap flags or continuation bits.
    pub fn to_words(self) -> [u64; Self::WORDS] {
        let mut bytes = [0; 7 * Self::WORDS];
        bytes[..8].copy_from_slice(&self.issuer.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.id.to_le_bytes());
        bytes[16..20].copy_from_slice(&self.hints.to_le_bytes());
        core::array::from_fn(|nth| pack(&bytes[7 * nth..][..7]))
    }

    /// The reverse of [`to_words`](Self::to_words). Flags are ignored.
    pub fn from_words(words: [u64; Self::WORDS]) -> Self {
        let mut bytes = [0; 7 * Self::WORDS];
        words.into_iter().zip(bytes.chunks_mut(7)).for_each(|(word, bytes)| unpack(word, bytes));
        let [issuer, id, hints] = [0, 1, 2].map(|nth| u64::from_le_bytes(bytes.as_chunks().0[nth]));
        Self { issuer, id, hints: hints as u32 }
    }
}
