//! Commands as agent-dispatch packets.

use super::{AgentDispatch, Header, PacketType, Scope};
use crate::{Action, Atomic, AtomicOp, Error, Peers, Result, Width};

/// The function of an agent-dispatch packet. Its first two arguments are a PE and an offset.
///
/// | Function | Third argument | Fourth | Return address |
/// |---|---|---|---|
/// | `Store` | value | length | |
/// | `Load` | | length | where the value goes |
/// | `Put`, `Get` | local address | length | |
/// | `Fence`, `Quiet` | | | |
/// | `Atomic`, plus twice the [`AtomicOp`], plus 1 for 64 bits | operand | comparand | where the old value goes, or 0 |
///
/// The PE of a fence or quiet may be `u64::MAX`, for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Function {
    /// Writes a scalar.
    Store = 1,
    /// Reads a scalar.
    Load,
    /// Copies bytes to the PE.
    Put,
    /// Copies bytes from the PE.
    Get,
    /// Orders earlier writes before later ones.
    Fence,
    /// Completes earlier commands.
    Quiet,
    /// The first of the atomics.
    Atomic = 16,
}

const STORE: u16 = Function::Store as u16;
const LOAD: u16 = Function::Load as u16;
const PUT: u16 = Function::Put as u16;
const GET: u16 = Function::Get as u16;
const FENCE: u16 = Function::Fence as u16;
const QUIET: u16 = Function::Quiet as u16;
const ATOMIC: u16 = Function::Atomic as u16;

impl AgentDispatch {
    /// The packet for an action, with no completion signal. It leaves out a put's own signal, which
    /// takes two more packets, and a load's return address.
    #[inline(always)]
    pub fn of(action: &Action) -> Self {
        let whom = |peers: Peers| match peers {
            Peers::One(pe) => [pe as u64, 0, 0, 0],
            Peers::All => [u64::MAX, 0, 0, 0],
        };
        let (function, arg, result) = match *action {
            Action::Store { pe, offset, value, len } => {
                (STORE, [pe as u64, offset, value, len as u64], None)
            }
            Action::Load { pe, offset, len } => (LOAD, [pe as u64, offset, 0, len as u64], None),
            Action::Put { pe, offset, source, len, .. } => {
                (PUT, [pe as u64, offset, source, len], None)
            }
            Action::Get { pe, offset, destination, len } => {
                (GET, [pe as u64, offset, destination, len], None)
            }
            Action::Atomic { pe, offset, atomic, result } => (
                ATOMIC + 2 * atomic.op as u16 + atomic.width as u16,
                [pe as u64, offset, atomic.operand, atomic.comparand],
                result,
            ),
            Action::Fence(peers) => (FENCE, whom(peers), None),
            Action::Quiet(peers) => (QUIET, whom(peers), None),
        };
        let header = Header::new(PacketType::AgentDispatch, Scope::System, Scope::Agent);
        Self { header, function, arg, return_address: result.unwrap_or(0), ..Self::default() }
    }

    /// Decodes the packet's action. `replied` says that a fetched value goes into the reply, not to
    /// a buffer.
    #[inline(always)]
    pub(super) fn action(&self, replied: bool) -> Result<Action> {
        let [whom, offset, third, fourth] = self.arg;
        let (pe, len) = (whom as usize, fourth as usize);
        let peers = if whom == u64::MAX { Peers::All } else { Peers::One(pe) };
        let get = |destination: u64| Action::Get { pe, offset, destination, len: fourth };
        Ok(match self.function {
            STORE => Action::Store { pe, offset, value: third, len },
            LOAD if replied => Action::Load { pe, offset, len },
            LOAD => get(self.return_address),
            PUT => Action::Put { pe, offset, source: third, len: fourth, signal: None },
            GET => get(third),
            FENCE => Action::Fence(peers),
            QUIET => Action::Quiet(peers),
            function => {
                let kind = usize::from(function.wrapping_sub(ATOMIC));
                let op = AtomicOp::ALL
                    .get(kind / 2)
                    .ok_or(Error::BadOpcode { opcode: function.into() })?;
                let width = if kind % 2 == 0 { Width::Bits32 } else { Width::Bits64 };
                let atomic = Atomic::new(*op, width, third).expecting(fourth);
                let result = Some(self.return_address).filter(|&at| at != 0 && !replied);
                Action::Atomic { pe, offset, atomic, result }
            }
        })
    }
}
