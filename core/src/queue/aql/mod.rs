//! HSA's Architected Queuing Language: a ring format, and a producer for HSA's own queues.
//!
//! A producer writes a packet's body, then its header with release order, and then rings the
//! doorbell with the packet's id. The consumer marks the slot INVALID before it gives it back.

mod attached;
mod dispatch;
mod encode;
mod packet;
mod signal;

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::format::PlainStore;
use super::{Format, Ring, Word};
use crate::{Action, Command, Error, Peers, Result};
pub use attached::{Attached, HsaQueue, Runtime};
pub use dispatch::Function;
pub use packet::{AgentDispatch, Barrier, Header, KernelDispatch, Packet, PacketType, Scope};
pub use signal::Signal;
use signal::Words;

/// The first word of an empty slot.
const EMPTY: u64 = (PacketType::Invalid as u64).to_le();
/// The token of the quiet that a barrier bit asks for. Other tokens hold a signal's number in their
/// low half, and a result word's number plus 1 in their high half.
const DRAINED: u64 = u64::MAX;

/// How far the packet at the read index has been processed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Fresh,
    /// It has the barrier bit, and earlier packets are not complete yet.
    Draining,
    Drained,
    /// Its command has been taken, and a quiet for its signal is next.
    Issued,
}

/// The AQL format, and the state of one ring's consumer.
///
/// Agent-dispatch packets carry commands: see [`Function`]. A completion signal says that the
/// command's buffer is free or its value fetched; if the packet releases at [`Scope::System`], also
/// that it is complete at its target.
///
/// ```
/// use farput_core::queue::aql::{Aql, Barrier, Header, PacketType, Scope, Signal};
/// use farput_core::queue::{Queues, Shape};
///
/// let (mut memory, signals) = ([0; 4096], [Signal::new(1), Signal::new(1)]);
/// let allocator = farput_core::StaticAllocator::new(&mut memory);
/// let queues = Queues::new(&allocator, Shape::new(1, 8))?;
/// let mut consumer = queues.consumer(0, Aql::with_signals(&signals))?;
/// queues.producer(0)?.submit(Barrier {
///     header: Header::new(PacketType::BarrierAnd, Scope::System, Scope::System),
///     dep_signal: [signals[0].handle(), 0, 0, 0, 0],
///     completion_signal: signals[1].handle(),
///     ..Barrier::default()
/// })?;
/// assert_eq!((consumer.pop()?, signals[1].load()), (None, 1));
/// signals[0].store(0);
/// consumer.pop()?;
/// assert_eq!(signals[1].load(), 0);
/// # Ok::<(), farput_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Aql<'a> {
    signals: &'a [Signal],
    stage: Stage,
}

impl<'a> Aql<'a> {
    /// For a ring whose only signals are its own reply slots.
    pub fn new() -> Self {
        Self::default()
    }

    /// For a ring whose packets may name these signals too. Several rings may share them. Changing
    /// one rings no doorbell, so a consumer must keep polling while a barrier waits.
    pub fn with_signals(signals: &'a [Signal]) -> Self {
        Self { signals, ..Self::default() }
    }

    #[inline(always)]
    fn dispatch(&mut self, words: Words<'_>, packet: AgentDispatch) -> Result<(Command, u64)> {
        let signal = words.signal(packet.completion_signal)?;
        let result = signal.and_then(|_| words.find(packet.return_address));
        let action = packet.action(result.is_some())?;
        let token = |result: Option<u32>| {
            signal.map(|signal| u64::from(result.map_or(0, |at| at + 1)) << 32 | u64::from(signal))
        };
        let sends = match action {
            Action::Store { pe, .. } | Action::Put { pe, .. } => Some(pe),
            Action::Atomic { pe, .. } if packet.return_address == 0 => Some(pe),
            _ => None,
        };
        Ok(match sends.filter(|_| signal.is_some() && packet.header.releases_to_system()) {
            None => (Command::new(action, token(result)), 1),
            Some(pe) if self.stage == Stage::Issued => {
                (Command::new(Action::Quiet(Peers::One(pe)), token(None)), 1)
            }
            Some(_) => {
                self.stage = Stage::Issued;
                (action.into(), 0)
            }
        })
    }
}

#[inline(always)]
fn load(words: &[Word], flush: impl FnOnce()) -> Option<Packet> {
    // Acquires the producer's writes of the body.
    let mut packet = Packet([words[0].load(Acquire); 8]);
    if packet.header().is(PacketType::Invalid) {
        return None;
    }
    // Flushes again, since an earlier flush may have run before the producer wrote the body.
    flush();
    packet.0[1..].iter_mut().zip(&words[1..]).for_each(|(copy, word)| *copy = word.load(Relaxed));
    Some(packet)
}

/// Completes a barrier packet if its dependencies are met, and returns whether it did. An AND fails
/// as soon as one of its signals has failed, and an OR once all have.
#[cold]
fn pass(ring: &Ring<'_>, words: Words<'_>, packet: Barrier) -> Result<bool> {
    let completion = words.signal(packet.completion_signal)?;
    let (mut met, mut pending, mut failure) = (false, false, None);
    for handle in packet.dep_signal {
        match words.signal(handle)?.map(|number| signal::outcome(words.get(number))) {
            None => {}
            Some(None) => pending = true,
            Some(Some(Ok(()))) => met = true,
            Some(Some(Err(error))) => failure = failure.or(Some(error)),
        }
    }
    let outcome = match (packet.header.is(PacketType::BarrierAnd), failure) {
        (true, Some(error)) => Err(error),
        (true, None) if !pending => Ok(()),
        (false, _) if met => Ok(()),
        (false, Some(error)) if !pending => Err(error),
        _ => return Ok(false),
    };
    completion.inspect(|&number| signal::complete(words.get(number), outcome));
    ring.flush();
    Ok(true)
}

impl Format for Aql<'_> {
    const UNIT_WORDS: usize = 8;
    /// A put with a signal takes three.
    const LONGEST: usize = 4;
    const HAS_DOORBELL: bool = true;

    fn prepare(ring: &Ring<'_>, _first_index: u64) {
        (0..ring.units()).for_each(|index| ring.unit::<8>(index)[0].store(EMPTY, Relaxed));
    }

    #[inline(always)]
    fn read(&mut self, ring: &Ring<'_>, index: u64) -> Result<Option<(Command, u64)>> {
        let Some(packet) = load(ring.unit::<8>(index), || ring.flush()) else { return Ok(None) };
        let (header, words) = (packet.header(), Words::of(ring, self.signals));
        match self.stage {
            Stage::Fresh if header.has_barrier() => {
                self.stage = Stage::Draining;
                Ok(Some((Command::new(Action::Quiet(Peers::All), Some(DRAINED)), 0)))
            }
            Stage::Draining => Ok(None),
            _ if header.is(PacketType::AgentDispatch) => {
                self.dispatch(words, bytemuck::cast(packet)).map(Some)
            }
            _ if header.is(PacketType::BarrierAnd) || header.is(PacketType::BarrierOr) => {
                let passed = pass(ring, words, bytemuck::cast(packet))?;
                Ok(passed.then(|| (Action::Fence(Peers::All).into(), 1)))
            }
            _ => Err(Error::Unsupported {
                what: "a kernel dispatch, or a packet of an unknown type, in a proxy's ring",
                remedy: "send it agent-dispatch and barrier packets only",
            }),
        }
    }

    #[inline(always)]
    fn peek_store(&self, unit: &[Word], _lap: u64) -> Option<PlainStore> {
        let packet: AgentDispatch = bytemuck::cast(load(unit, || ())?);
        let ([pe, offset, value, len], header) = (packet.arg, packet.header);
        let plain = header.is(PacketType::AgentDispatch) && !header.has_barrier();
        (plain
            && (packet.function, len, packet.completion_signal) == (Function::Store as u16, 8, 0))
            .then_some(PlainStore { pe: pe as usize, offset, value })
    }

    #[inline(always)]
    fn retire(&mut self, ring: &Ring<'_>, index: u64, units: u64) {
        if units > 0 {
            self.stage = Stage::Fresh;
            (0..units)
                .for_each(|nth| ring.unit::<8>(index.wrapping_add(nth))[0].store(EMPTY, Release));
            // Without this flush, a producer could see the read index first and write a new header, which
            // this store would then overwrite.
            ring.flush();
        }
    }

    #[inline]
    fn reply(&mut self, ring: &Ring<'_>, token: u64, outcome: Result<u64>) {
        if token == DRAINED {
            self.stage = if self.stage == Stage::Draining { Stage::Drained } else { self.stage };
            return;
        }
        let words = Words::of(ring, self.signals);
        if let (Some(result), Ok(value)) = (((token >> 32) as u32).checked_sub(1), outcome) {
            words.get(result).store(value, Relaxed);
            ring.flush();
        }
        signal::complete(words.get(token as u32), outcome.map(drop));
    }
}
