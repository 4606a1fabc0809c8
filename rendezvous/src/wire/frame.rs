//! What PEs say to each other, as bytes.
//!
//! A frame is a 32-bit little-endian length, then that many bytes in `postcard`'s format. Versions
//! of farput that differ must still get far enough to say so. So the frames of the handshake and
//! the meeting keep their fields and their places in [`Frame`], and new kinds go at the end.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::liveness::News;

/// The longest frame from a peer that has proved itself.
pub const LONGEST_FRAME: usize = 64 << 10;
/// The longest frame from one that has not yet.
pub const LONGEST_GREETING: usize = 1 << 10;
/// The most bytes of a message that go in one frame.
pub const LONGEST_PART: usize = 32 << 10;

pub type Nonce = [u8; 16];
pub type Proof = [u8; 32];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame {
    /// The first frame, from the side that listens.
    Challenge(Nonce),
    /// The answer, with `body` for whoever the caller is let in to.
    Hello {
        rank: u32,
        nonce: Nonce,
        proof: Proof,
        #[serde(with = "serde_bytes")]
        body: Vec<u8>,
    },
    /// The caller is let in, and the listener proves itself in turn.
    Welcome { rank: u32, proof: Proof },
    /// The caller's proof is wrong.
    Refused,
    /// A piece of a message of any length: the meeting's outcome, or a step of an all-gather.
    Part {
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        is_last: bool,
    },
    /// From a machine's host to the root: a PE has come to it.
    Arrived(Guest),
    /// From a machine's host to the root: it has lost one of those.
    Lost { pe: usize },
    /// The job already has a PE with this rank, so the newcomer is turned away.
    Duplicate { pe: usize },
    /// A guest has waited as long as it may, and asks who is missing.
    GiveUp { after: Duration },
    /// The same in all-gather number `round`. The sender waits for the answer for `patience`.
    WhoIsLate { round: u32, after: Duration, patience: Duration },
    /// An all-gather has failed.
    Abort(Abort),
    /// It carries the descriptors of the machine's board.
    Board,
    /// One record of the job's news.
    News(Record),
    /// Asks whether the peer is passing news on, which a stopped process is not.
    Ping,
    /// Says that it is.
    Pong,
}

/// How a PE introduces itself at the meeting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guest {
    pub rank: usize,
    /// The size that it takes the job to have.
    pub size: usize,
    pub version: String,
    /// A number that is the same for PEs of one machine exactly if they run as the same user.
    pub user: u32,
    /// Its encoded card, whose layout may differ between versions.
    #[serde(with = "serde_bytes")]
    pub card: Vec<u8>,
}

/// Why an all-gather has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Abort {
    Failed {
        pe: usize,
    },
    Finished {
        pe: usize,
    },
    Late {
        pe: usize,
        after: Duration,
    },
    /// These two PEs gave different lengths.
    Mismatch([usize; 2]),
}

/// News of one PE.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub pe: usize,
    /// Counts from 1 what `pe` has said, so that a second copy is recognised. A death has 0.
    pub number: u32,
    pub news: News,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("each type has a known length")
}

/// `None` unless `bytes` are one whole value and no more.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes)
        .ok()
        .filter(|(_, rest)| rest.is_empty())
        .map(|(value, _)| value)
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let body = encode(self);
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }

    /// The encoded parts that carry `message`.
    pub fn parts_of(message: &[u8]) -> Vec<u8> {
        // The last part is always short, and may be empty.
        let part = |start: usize| {
            let bytes = message[start..message.len().min(start + LONGEST_PART)].to_vec();
            Self::Part { is_last: bytes.len() < LONGEST_PART, bytes }.encode()
        };
        (0..=message.len()).step_by(LONGEST_PART).map(part).collect::<Vec<_>>().concat()
    }
}

/// Cuts a stream into frames. It keeps only bytes that have arrived, whatever a length claims.
#[derive(Debug)]
pub struct Decoder {
    bytes: Vec<u8>,
    /// How many of them have been decoded.
    taken: usize,
    pub longest: usize,
}

impl Decoder {
    pub fn new(longest: usize) -> Self {
        Self { bytes: Vec::new(), taken: 0, longest }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.extend_from_slice(bytes);
    }

    /// The next frame, if all of it has been fed. After an error the stream is of no more use.
    pub fn next_frame(&mut self) -> io::Result<Option<Frame>> {
        let invalid = |text: String| io::Error::new(io::ErrorKind::InvalidData, text);
        let Some((len, rest)) = self.bytes[self.taken..].split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*len) as usize;
        if len > self.longest {
            return Err(invalid(format!("a frame of {len} bytes, above {}", self.longest)));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let frame = decode(body).ok_or_else(|| invalid("a malformed frame".into()))?;
        self.taken += size_of::<u32>() + len;
        Ok(Some(frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_arriving_a_byte_at_a_time() {
        let left = News::Left { failed: true, cause: Some(65535), exit: Some(-3) };
        let frames = [
            Frame::Hello { rank: 7, nonce: [2; 16], proof: [3; 32], body: vec![4, 5] },
            Frame::Refused,
            Frame::Part { bytes: vec![], is_last: true },
            Frame::Abort(Abort::Late { pe: 3, after: Duration::MAX }),
            Frame::News(Record { pe: 300, number: 2, news: left }),
        ];
        let mut decoder = Decoder::new(LONGEST_FRAME);
        let decoded = frames.iter().flat_map(Frame::encode).filter_map(|byte| {
            decoder.feed(&[byte]);
            decoder.next_frame().unwrap()
        });
        assert_eq!(decoded.collect::<Vec<_>>(), frames);
    }

    #[test]
    fn the_layout_that_versions_share_is_fixed() {
        let guest = Guest { rank: 1, size: 300, version: "v".into(), user: 2, card: vec![9] };
        assert_eq!(Frame::Arrived(guest).encode(), [9, 0, 0, 0, 5, 1, 172, 2, 1, b'v', 2, 1, 9]);
    }

    #[test]
    fn nonsense_is_refused_without_waiting_for_more() {
        let too_long = (LONGEST_GREETING as u32 + 1).to_le_bytes();
        let (empty, unknown) = ([0, 0, 0, 0], [1, 0, 0, 0, 99]);
        let (short, long) = ([2, 0, 0, 0, 0, 0], [2, 0, 0, 0, 3, 0]);
        let claims_gigabytes = [6, 0, 0, 0, 4, 255, 255, 255, 255, 15];
        for bytes in
            [&too_long[..], b"GET / HTTP/1.1", &empty, &unknown, &short, &long, &claims_gigabytes]
        {
            let mut decoder = Decoder::new(LONGEST_GREETING);
            decoder.feed(bytes);
            assert!(decoder.next_frame().is_err(), "{bytes:?}");
        }
    }
}
