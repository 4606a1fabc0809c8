//! What PEs say to each other, as bytes.
//!
//! A frame is a 32-bit length, then that many bytes: a kind and its fields. Numbers are
//! little-endian. Versions of farput that differ must still get far enough to say so, and so the
//! layout of a kind never changes.

#![allow(missing_docs)]

use std::io;
use std::time::Duration;

use crate::liveness::Notice;

/// The longest frame from a peer that has proved itself, and from one that has not yet.
pub const LONGEST_FRAME: usize = 64 << 10;
pub const LONGEST_GREETING: usize = 1 << 10;

pub type Nonce = [u8; 16];
pub type Proof = [u8; 32];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// The first frame, from the side that listens.
    Challenge(Nonce),
    /// The answer, with `body` for whoever the caller is let in to.
    Hello { rank: u32, nonce: Nonce, proof: Proof, body: Vec<u8> },
    /// The caller is let in, and the listener proves itself in turn.
    Welcome { rank: u32, proof: Proof },
    /// The caller's proof is wrong.
    Refused,
    /// A guest has waited as long as it may: the host is to say who is missing.
    GiveUp { after: Duration },
    /// The meeting is off.
    Off(Verdict),
    /// A piece of the roster or of an all-gather.
    Part(Vec<u8>),
    /// How or why a PE stops.
    Notice(Notice),
    /// The last frame of a PE that leaves.
    Goodbye { failed: bool, cause: Option<u32> },
    /// The same, from one that asks all PEs to exit with `status`.
    Exit { status: i32, cause: Option<u32> },
}

/// Why a meeting is off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Missing {
        after: Duration,
        pes: Vec<u32>,
    },
    Failed {
        pe: u32,
    },
    /// Two PEs, each with the job size that it was told.
    Sizes([(u32, u32); 2]),
    Duplicate {
        pe: u32,
    },
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let le = u32::to_le_bytes;
        let millis =
            |time: &Duration| time.as_millis().try_into().unwrap_or(u64::MAX).to_le_bytes();
        let frame = |kind: u8, fields: &[&[u8]]| {
            let fields = fields.concat();
            [&le(fields.len() as u32 + 1)[..], &[kind], &fields].concat()
        };
        match self {
            Self::Challenge(nonce) => frame(1, &[nonce]),
            Self::Hello { rank, nonce, proof, body } => frame(2, &[&le(*rank), nonce, proof, body]),
            Self::Welcome { rank, proof } => frame(3, &[&le(*rank), proof]),
            Self::Refused => frame(4, &[]),
            Self::GiveUp { after } => frame(5, &[&millis(after)]),
            Self::Part(bytes) => frame(6, &[bytes]),
            Self::Goodbye { failed, cause } => {
                frame(7, &[&[u8::from(*failed)], &le(cause.unwrap_or(u32::MAX))])
            }
            Self::Off(Verdict::Missing { after, pes }) => {
                frame(8, &[&millis(after), &to_bits(pes)])
            }
            Self::Off(Verdict::Failed { pe }) => frame(9, &[&le(*pe)]),
            Self::Off(Verdict::Sizes([one, other])) => {
                frame(10, &[&le(one.0), &le(one.1), &le(other.0), &le(other.1)])
            }
            Self::Off(Verdict::Duplicate { pe }) => frame(11, &[&le(*pe)]),
            Self::Notice(notice) => frame(20, &[&le(notice.pe() as u32), &[notice.code()]]),
            Self::Exit { status, cause } => {
                frame(12, &[&status.to_le_bytes(), &le(cause.unwrap_or(u32::MAX))])
            }
        }
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let f = &mut Fields(bytes);
        let frame = match f.take()? {
            [1] => Self::Challenge(f.take()?),
            [2] => {
                Self::Hello { rank: f.u32()?, nonce: f.take()?, proof: f.take()?, body: f.rest() }
            }
            [3] => Self::Welcome { rank: f.u32()?, proof: f.take()? },
            [4] => Self::Refused,
            [5] => Self::GiveUp { after: f.time()? },
            [6] => Self::Part(f.rest()),
            [7] => Self::Goodbye {
                failed: f.take()? != [0],
                cause: Some(f.u32()?).filter(|pe| *pe != u32::MAX),
            },
            [8] => Self::Off(Verdict::Missing { after: f.time()?, pes: from_bits(&f.rest()) }),
            [9] => Self::Off(Verdict::Failed { pe: f.u32()? }),
            [10] => Self::Off(Verdict::Sizes([(f.u32()?, f.u32()?), (f.u32()?, f.u32()?)])),
            [11] => Self::Off(Verdict::Duplicate { pe: f.u32()? }),
            [12] => Self::Exit {
                status: i32::from_le_bytes(f.take()?),
                cause: Some(f.u32()?).filter(|pe| *pe != u32::MAX),
            },
            [20] => Self::Notice(Notice::decode(f.u32()? as usize, u8::from_le_bytes(f.take()?))?),
            _ => return None,
        };
        f.0.is_empty().then_some(frame)
    }
}

/// One bit for each PE, so that every PE of the largest job fits one frame.
fn to_bits(pes: &[u32]) -> Vec<u8> {
    let mut bits = vec![0; pes.iter().max().map_or(0, |last| *last as usize / 8 + 1)];
    pes.iter().for_each(|pe| bits[*pe as usize / 8] |= 1 << (pe % 8));
    bits
}

fn from_bits(bits: &[u8]) -> Vec<u32> {
    (0..bits.len() as u32 * 8).filter(|pe| bits[*pe as usize / 8] >> (pe % 8) & 1 == 1).collect()
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn time(&mut self) -> Option<Duration> {
        self.take().map(u64::from_le_bytes).map(Duration::from_millis)
    }

    fn rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0).into()
    }
}

/// Cuts a stream into frames. It keeps only bytes that have arrived, whatever a length claims.
#[derive(Debug)]
pub struct Decoder {
    bytes: Vec<u8>,
    pub longest: usize,
}

impl Decoder {
    pub fn new(longest: usize) -> Self {
        Self { bytes: Vec::new(), longest }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// The next frame, if all of it has been fed. After an error the stream is of no more use.
    pub fn next_frame(&mut self) -> io::Result<Option<Frame>> {
        let invalid = |text: String| io::Error::new(io::ErrorKind::InvalidData, text);
        let mut fields = Fields(&self.bytes);
        let Some(len) = fields.u32().map(|len| len as usize) else { return Ok(None) };
        if len > self.longest {
            return Err(invalid(format!("a frame of {len} bytes, above {}", self.longest)));
        }
        let Some(body) = fields.0.get(..len) else { return Ok(None) };
        let frame = Frame::parse(body).ok_or_else(|| invalid("a malformed frame".into()))?;
        self.bytes.drain(..size_of::<u32>() + len);
        Ok(Some(frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_survives_arriving_a_byte_at_a_time() {
        let after = Duration::from_millis(1500);
        let frames = [
            Frame::Challenge([1; 16]),
            Frame::Hello { rank: 7, nonce: [2; 16], proof: [3; 32], body: vec![4, 5] },
            Frame::Welcome { rank: 0, proof: [6; 32] },
            Frame::Refused,
            Frame::GiveUp { after },
            Frame::Part(vec![]),
            Frame::Goodbye { failed: true, cause: Some(3) },
            Frame::Goodbye { failed: false, cause: None },
            Frame::Notice(Notice::Cause { pe: 5 }),
            Frame::Notice(Notice::Farewell { pe: 4, farewell: farput_core::Farewell::TimedOut }),
            Frame::Exit { status: -3, cause: Some(1) },
            Frame::Off(Verdict::Missing { after, pes: vec![0, 9, 65535] }),
            Frame::Off(Verdict::Failed { pe: 2 }),
            Frame::Off(Verdict::Sizes([(0, 2), (1, 3)])),
            Frame::Off(Verdict::Duplicate { pe: 1 }),
        ];
        let mut decoder = Decoder::new(LONGEST_FRAME);
        let decoded = frames.iter().flat_map(Frame::encode).filter_map(|byte| {
            decoder.feed(&[byte]);
            decoder.next_frame().unwrap()
        });
        assert_eq!(decoded.collect::<Vec<_>>(), frames);
    }

    #[test]
    fn the_layout_is_fixed() {
        let goodbye = Frame::Goodbye { failed: true, cause: Some(0x0102) };
        assert_eq!(goodbye.encode(), [6, 0, 0, 0, 7, 1, 2, 1, 0, 0]);
    }

    #[test]
    fn nonsense_is_refused_without_waiting_for_more() {
        let too_long = (LONGEST_GREETING as u32 + 1).to_le_bytes();
        let (empty, unknown) = ([0, 0, 0, 0], [1, 0, 0, 0, 99]);
        let (short, long) = ([2, 0, 0, 0, 9, 0], [2, 0, 0, 0, 4, 0]);
        for bytes in [&too_long[..], b"GET / HTTP/1.1", &empty, &unknown, &short, &long] {
            let mut decoder = Decoder::new(LONGEST_GREETING);
            decoder.feed(bytes);
            assert!(decoder.next_frame().is_err(), "{bytes:?}");
        }
    }
}
