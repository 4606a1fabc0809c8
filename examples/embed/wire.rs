//! A hand-written transport, and the little else that the core asks of its embedder.

use std::ptr::NonNull;
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use farput_core::{
    Bootstrap, Capabilities, Completion, Endpoint, Error, Operation, Peers, Result, Segment, Start,
    Ticket, Transport, Wait,
};

use crate::PES;

/// Each PE's segments by window. It stands for a device that can reach them all.
static SEGMENTS: Mutex<[[Option<Segment>; Segment::WINDOWS]; PES]> =
    Mutex::new([[None; Segment::WINDOWS]; PES]);

/// Puts and gets of up to 256 bytes, and nothing else. The core adds splitting, order and atomics.
pub struct Wire {
    pub pe: usize,
}

impl Wire {
    fn record(&self, segment: &Segment, entry: Option<Segment>) {
        SEGMENTS.lock().expect("no holder panics")[self.pe][segment.windows()].fill(entry);
    }
}

// SAFETY: it maps nothing, and reaches only what is in `SEGMENTS`.
unsafe impl Transport for Wire {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::MINIMAL;
        capabilities.max_transfer = 256;
        capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(Port)
    }

    unsafe fn attach(&self, segment: &Segment, _: &mut dyn Bootstrap) -> Result<()> {
        self.record(segment, Some(*segment));
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        self.record(segment, None);
    }
}

struct Port;

// SAFETY: each operation is complete when `start` returns, so no buffer is ever kept.
unsafe impl Endpoint for Port {
    unsafe fn start(
        &mut self,
        &Operation { pe, offset, transfer, .. }: &Operation,
    ) -> Result<Start> {
        let segments = SEGMENTS.lock().expect("no holder panics");
        let segment = segments[pe][Segment::window_of(offset)].ok_or(Error::PeerFailed { pe })?;
        let base: NonNull<u8> = segment.region.host.expect("all memory here is the host's");
        // SAFETY: the core has checked the range, and the lock keeps the segment attached.
        unsafe { transfer.execute(base.add((offset - segment.start) as usize)) };
        Ok(Start::Started)
    }

    fn test(&mut self, _: Peers, _: Ticket, _: Completion) -> Result<bool> {
        Ok(true)
    }

    fn abandon(&mut self, _: Peers) -> bool {
        true
    }
}

/// How a PE passes the time, and how it meets the others.
#[derive(Clone, Copy)]
pub struct Platform {
    pub pe: usize,
    pub booted: Instant,
}

impl Wait for Platform {
    fn pause(&self, _rounds: u32) {
        std::thread::yield_now();
    }

    fn now(&self) -> Duration {
        self.booted.elapsed()
    }
}

impl Bootstrap for Platform {
    fn rank(&self) -> usize {
        self.pe
    }

    fn size(&self) -> usize {
        PES
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        static BOARD: Mutex<[u8; 256]> = Mutex::new([0; 256]);
        static GATE: Barrier = Barrier::new(PES);
        let board = || BOARD.lock().expect("start-up gathers less than the board holds");
        board()[self.pe * mine.len()..][..mine.len()].copy_from_slice(mine);
        GATE.wait();
        all.copy_from_slice(&board()[..all.len()]);
        GATE.wait();
        Ok(())
    }
}
