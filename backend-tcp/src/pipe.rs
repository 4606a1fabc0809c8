//! A stream in memory, and memory to aim requests at. The tests and the fuzz target use them.

use std::collections::VecDeque;
use std::io;
use std::ptr::NonNull;

use farput_core::{Region, Segment};

use crate::segments::Segments;
use crate::stream::{Piece, Stream};

/// One end of a connection.
#[derive(Default)]
pub struct Pipe {
    pub arrived: VecDeque<u8>,
    pub sent: Vec<u8>,
    /// How many more bytes it takes.
    pub room: usize,
}

// SAFETY: each call copies no more than it was given.
unsafe impl Stream for Pipe {
    unsafe fn receive(&mut self, into: NonNull<u8>, len: usize) -> io::Result<usize> {
        // SAFETY: the caller vouches for the memory, and nothing else runs meanwhile.
        let into = unsafe { NonNull::slice_from_raw_parts(into, len).as_mut() };
        io::Read::read(&mut self.arrived, into)
    }

    unsafe fn send(&mut self, pieces: &[Piece]) -> io::Result<usize> {
        let before = self.room;
        for piece in pieces {
            let len = piece.iov_len.min(self.room);
            // SAFETY: the caller vouches for the piece.
            self.sent.extend(unsafe { std::slice::from_raw_parts(piece.iov_base.cast(), len) });
            self.room -= len;
        }
        Ok(before - self.room)
    }
}

/// A segment at window 1, between two stretches of memory that must never change.
pub struct Target {
    words: Vec<u64>,
    pub segment: Segment,
    pub segments: Segments,
}

impl Target {
    const GUARD: usize = 64;

    pub fn new(len: usize) -> Self {
        let mut words = vec![0; len / 8 + 2 * Self::GUARD];
        let start = NonNull::new(words.as_mut_ptr().wrapping_add(Self::GUARD).cast()).unwrap();
        let segment = Segment::new(1, Region::on_host(start, len));
        let mut segments = Segments::default();
        // SAFETY: the words are aligned, and last as long as the table.
        unsafe { segments.attach(&segment) };
        Self { words, segment, segments }
    }

    /// The segment's bytes. It panics if any around them have been written.
    pub fn bytes(&self) -> Vec<u8> {
        let (before, rest) = self.words.split_at(Self::GUARD);
        let (inside, after) = rest.split_at(rest.len() - Self::GUARD);
        assert!(before.iter().chain(after).all(|&word| word == 0), "a write left the segment");
        inside.iter().flat_map(|word| word.to_ne_bytes()).collect()
    }
}
