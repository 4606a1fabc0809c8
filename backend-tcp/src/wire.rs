//! Requests and replies as bytes. All are made of little-endian 64-bit words.
//!
//! Both ends number a connection's requests from 1. A request's first word holds its kind (3 bits),
//! a detail (5), its sender's tag (16) and the offset (40).
//!
//! | Request | Detail | What follows |
//! |---|---|---|
//! | 1: store | The length | The value |
//! | 2: put | 0 | The length, and then that many bytes |
//! | 3: get | 0 | The length |
//! | 4: atomic | The operation, +8 for 64 bits, +16 to fetch | The operand, and any comparand |
//!
//! A reply's first word holds its kind (8 bits) and a request's number (56).
//!
//! | Reply | Meaning | What follows |
//! |---|---|---|
//! | 1: done | All requests up to this one have been executed or refused | |
//! | 2: data | What this request fetches | Those bytes |
//! | 3: refused | It names no symmetric memory | Its tag (16 bits) and offset (40); its length |

use std::io;

use farput_core::{Atomic, AtomicOp, Width};

use crate::limits::LARGEST_TRANSFER;

/// The longest request or reply, without the bytes of a put or get.
pub const LONGEST_HEADER: usize = 24;

/// The error for bytes that no PE would send.
#[cold]
pub fn malformed(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Store { value: u64, len: usize },
    Put { len: usize },
    Get { len: usize },
    Atomic { atomic: Atomic, fetches: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Tells the sender which of its endpoints a refusal is for.
    pub tag: u16,
    pub offset: u64,
    pub action: Action,
}

impl Request {
    /// How many bytes of the target it touches.
    #[inline]
    pub fn len(&self) -> usize {
        match self.action {
            Action::Store { len, .. } | Action::Put { len } | Action::Get { len } => len,
            Action::Atomic { atomic, .. } => atomic.width.bytes(),
        }
    }

    #[inline]
    pub fn emit(&self, bytes: &mut Vec<u8>) {
        let (kind, detail, argument) = match self.action {
            Action::Store { value, len } => (1, len as u64, value),
            Action::Put { len } => (2, 0, len as u64),
            Action::Get { len } => (3, 0, len as u64),
            Action::Atomic { atomic, fetches } => {
                let detail = atomic.op as u64 | (atomic.width as u64) << 3;
                (4, detail | u64::from(fetches) << 4, atomic.operand)
            }
        };
        let first = kind | detail << 3 | u64::from(self.tag) << 8 | self.offset << 24;
        bytes.extend_from_slice([first.to_le_bytes(), argument.to_le_bytes()].as_flattened());
        if let Action::Atomic { atomic, .. } = self.action
            && atomic.op == AtomicOp::CompareSwap
        {
            bytes.extend_from_slice(&atomic.comparand.to_le_bytes());
        }
    }

    /// The request at the start of `bytes` and its size, or `None` if more bytes are needed.
    /// Its length and alignment are checked, but not its bounds.
    #[inline]
    pub fn parse(bytes: &[u8]) -> io::Result<Option<(Self, usize)>> {
        let (Some(first), Some(argument)) = (word(bytes, 0), word(bytes, 1)) else {
            return Ok(None);
        };
        let (kind, detail) = (first & 7, first as u8 >> 3);
        let (tag, offset) = ((first >> 8) as u16, first >> 24);
        let (is_length, mut size) = ((1..=LARGEST_TRANSFER as u64).contains(&argument), 16);
        let action = match (kind, detail) {
            (1, 1 | 2 | 4 | 8) => Action::Store { value: argument, len: detail.into() },
            (2, 0) if is_length => Action::Put { len: argument as usize },
            (3, 0) if is_length => Action::Get { len: argument as usize },
            (4, _) => {
                let width = if detail & 8 == 0 { Width::Bits32 } else { Width::Bits64 };
                let op = AtomicOp::ALL[usize::from(detail & 7)];
                let mut atomic = Atomic::new(op, width, argument);
                if op == AtomicOp::CompareSwap {
                    let Some(comparand) = word(bytes, 2) else { return Ok(None) };
                    (atomic, size) = (atomic.expecting(comparand), 24);
                }
                Action::Atomic { atomic, fetches: detail & 16 != 0 }
            }
            _ => return Err(malformed("a request of an unknown kind or length")),
        };
        let request = Self { tag, offset, action };
        if matches!(action, Action::Store { .. } | Action::Atomic { .. })
            && offset & (request.len() as u64 - 1) != 0
        {
            return Err(malformed("a misaligned store or atomic"));
        }
        Ok(Some((request, size)))
    }
}

/// A request that named no symmetric memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub number: u64,
    pub tag: u16,
    pub offset: u64,
    pub len: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Done { number: u64 },
    Data { number: u64 },
    Refused(Refusal),
}

impl Reply {
    #[inline]
    pub fn emit(&self, bytes: &mut Vec<u8>) {
        match *self {
            Self::Done { number } => bytes.extend_from_slice(&(1 | number << 8).to_le_bytes()),
            Self::Data { number } => bytes.extend_from_slice(&(2 | number << 8).to_le_bytes()),
            Self::Refused(Refusal { number, tag, offset, len }) => {
                let words = [3 | number << 8, u64::from(tag) | offset << 16, len];
                bytes.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
            }
        }
    }

    /// The reply at the start of `bytes` and its size, or `None` if more bytes are needed.
    #[inline]
    pub fn parse(bytes: &[u8]) -> io::Result<Option<(Self, usize)>> {
        let Some(first) = word(bytes, 0) else { return Ok(None) };
        let number = first >> 8;
        match first as u8 {
            1 => Ok(Some((Self::Done { number }, 8))),
            2 => Ok(Some((Self::Data { number }, 8))),
            3 => Ok(word(bytes, 1).zip(word(bytes, 2)).map(|(place, len)| {
                (Self::Refused(Refusal { number, tag: place as u16, offset: place >> 16, len }), 24)
            })),
            _ => Err(malformed("a reply of an unknown kind")),
        }
    }
}

#[inline]
fn word(bytes: &[u8], index: usize) -> Option<u64> {
    bytes.get(8 * index..)?.first_chunk().copied().map(u64::from_le_bytes)
}
