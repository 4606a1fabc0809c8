//! The producer of farput's own AQL rings.

use core::sync::atomic::Ordering::{Relaxed, Release};

use super::{AgentDispatch, Aql, Packet, signal};
use crate::error::require;
use crate::queue::{Encode, Producer, Ring};
use crate::{Action, Atomic, AtomicOp, Command, Peers, Result, SignalOp, Start, Width};

impl Producer<'_, Aql<'_>> {
    /// Writes any packet and rings the doorbell, or says `Busy` if the ring is full.
    pub fn submit(&mut self, packet: impl Into<Packet>) -> Result<Start> {
        let packet = packet.into();
        packet.check()?;
        let Some(id) = self.reserve(1) else { return Ok(Start::Busy) };
        publish(&self.ring, id, packet);
        self.announce(id);
        Ok(Start::Started)
    }
}

#[inline(always)]
fn publish(ring: &Ring<'_>, id: u64, Packet([first, body @ ..]): Packet) {
    let [header, words @ ..] = ring.unit::<8>(id);
    words.iter().zip(body).for_each(|(word, value)| word.store(value, Relaxed));
    // A flush does not order the writes that it carries, so flush the body before storing the
    // header.
    ring.flush();
    // Orders the body before the header, for the consumer.
    header.store(first, Release);
}

/// A token is 1 more than the number of a reply slot, whose words are a signal and a result.
// SAFETY: `read` gives back the packet's addresses, and only `reply` completes a signal.
unsafe impl Encode for Aql<'_> {
    #[inline(always)]
    fn units(command: &Command) -> Result<u64> {
        require(command.reply != Some(0), "a reply's token cannot be 0")?;
        let lost = matches!(command.action, Action::Load { .. }) && command.reply.is_none();
        require(!lost, "a load needs a reply")?;
        Ok(if matches!(command.action, Action::Put { signal: Some(_), .. }) { 3 } else { 1 })
    }

    #[inline(always)]
    fn write(ring: &Ring<'_>, index: u64, command: &Command) {
        let mut packet = AgentDispatch::of(&command.action);
        if let Some(token) = command.reply {
            let address = |word: u64| ring.replies.as_ptr().wrapping_add(word as usize).addr();
            let first = (token - 1).wrapping_mul(2);
            packet.completion_signal = address(first) as u64;
            if let Action::Load { .. } | Action::Atomic { result: None, .. } = command.action {
                packet.return_address = address(first + 1) as u64;
            }
        }
        publish(ring, index, packet.into());
        if let Action::Put { pe, signal: Some(crate::Signal { offset, op, value }), .. } =
            command.action
        {
            let atomic = Atomic::new(AtomicOp::Add, Width::Bits64, value);
            let update = match op {
                SignalOp::Set => Action::Store { pe, offset, value, len: 8 },
                SignalOp::Add => Action::Atomic { pe, offset, atomic, result: None },
            };
            for (nth, action) in (1..).zip([Action::Fence(Peers::One(pe)), update]) {
                publish(ring, index.wrapping_add(nth), AgentDispatch::of(&action).into());
            }
        }
    }

    fn expect(ring: &Ring<'_>, slot: usize) -> u64 {
        ring.replies[2 * slot].store(1, Relaxed);
        ring.replies[2 * slot + 1].store(0, Relaxed);
        slot as u64 + 1
    }

    fn answer(ring: &Ring<'_>, token: u64) -> Option<Result<u64>> {
        let [done, result] = ring.replies.as_chunks().0.get(token.checked_sub(1)? as usize)?;
        Some(signal::outcome(done)?.map(|()| result.load(Relaxed)))
    }
}
