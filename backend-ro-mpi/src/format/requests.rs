//! The collectives that have been taken from the ring, and have not ended.

use alloc::vec::Vec;

use farput_core::{Action, Command, Error, Peers, Result};

use super::decode::Addresses;
use super::element::{Element, Kind};
use super::reply::Notice;

/// How many collectives a ring can have in progress: one for each team that a PE can have. A
/// further one stalls the ring.
const AT_ONCE: usize = 64;

pub(super) const UNSERVED: Error = Error::Unsupported {
    what: "a collective in a ring that a plain RingProxy drains",
    remedy: "wrap it in a CollectiveProxy",
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    /// The element, with offsets in place of its addresses.
    pub element: Element,
    pub status: Option<u32>,
}

/// What the format and its [`CollectiveProxy`](super::CollectiveProxy) tell each other.
#[derive(Debug, Default)]
pub(super) struct Requests {
    /// The collectives that are waiting for earlier commands, each with its number.
    held: Vec<(u32, Request)>,
    pub ready: Vec<Request>,
    admitted: u32,
    pub unfinished: usize,
    /// Why a collective has failed. The next read of the ring reports it, and so stops the ring.
    pub failure: Option<Error>,
}

impl Requests {
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.map_or(Ok(()), Err)
    }

    /// Takes a collective if there is room, and returns the command that must end before it begins.
    #[cold]
    pub fn admit(&mut self, element: Element, addresses: Addresses) -> Result<Option<Command>> {
        if self.unfinished == AT_ONCE {
            return Ok(None);
        }
        let [src, dst] = [element.src, element.dst].map(|at| at.wrapping_sub(addresses.bias));
        let status = addresses.replies.status(element.status)?;
        (self.admitted, self.unfinished) = (self.admitted.wrapping_add(1), self.unfinished + 1);
        self.held
            .push((self.admitted, Request { element: Element { src, dst, ..element }, status }));
        let before =
            if element.kind == Kind::Barrier as i32 { Action::Quiet } else { Action::Fence };
        Ok(Some(Command::new(before(Peers::All), Some(Notice::Collective(self.admitted).token()))))
    }

    pub fn release(&mut self, number: u32) {
        let released = self.held.extract_if(.., |(held, _)| *held == number);
        self.ready.extend(released.map(|(_, request)| request));
    }
}
