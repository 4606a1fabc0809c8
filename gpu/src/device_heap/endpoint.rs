//! The host's operations on device segments.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use farput_core::{Completion, Endpoint, Error, Operation, Peers, Result, Start, Ticket, Transfer};

use super::copy::{LocalSide, copy};
use super::host_atomics::{HostAtomics, PendingAtomic};
use super::{DeviceHeap, NO_PEER_ATOMICS, locate};

/// An endpoint. It keeps operations in order by starting none while one is in flight.
pub(super) struct CopyEndpoint<'a> {
    transport: &'a DeviceHeap,
    pending: Option<Pending>,
}

struct Pending {
    operation: Operation,
    local: LocalSide,
    /// Receives the result of the worker's driver calls. It is `None` once that has arrived.
    calls: Option<Receiver<Result<()>>>,
    in_flight: Option<Arc<PendingAtomic>>,
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.local.cancel();
    }
}

impl<'a> CopyEndpoint<'a> {
    pub fn new(transport: &'a DeviceHeap) -> Self {
        Self { transport, pending: None }
    }

    fn atomics(&self, is_allowed: bool) -> Result<Arc<HostAtomics>> {
        let loaded = self.transport.state.atomics.get().filter(|_| is_allowed);
        loaded.ok_or(NO_PEER_ATOMICS)?.clone()
    }
}

// SAFETY: a copy is complete when `start` returns, or else reaches its buffer only through
// `LocalSide`, as an atomic does. That is cancelled as soon as the operation is no longer pending.
unsafe impl Endpoint for CopyEndpoint<'_> {
    unsafe fn start(&mut self, &operation: &Operation) -> Result<Start> {
        self.progress()?;
        if self.pending.is_some() {
            return Ok(Start::Busy);
        }
        let (Operation { pe, offset, transfer, .. }, transport) = (operation, self.transport);
        let attached = transport.attached();
        let (target, has_atomics) = locate(&attached, pe, offset, transfer.bytes())?;
        let (platform, worker) = (transport.platform()?, transport.worker()?);
        // SAFETY: the target has been checked, and the caller vouches for the buffer. Detaching the
        // segment waits for the lock, for the worker and for atomics.
        unsafe {
            let Transfer::Atomic { atomic, .. } = transfer else {
                let Some(worker) = worker else {
                    return copy(&**platform, target, transfer).map(|()| Start::Started);
                };
                let local = LocalSide::new(transfer);
                let (platform, lent) = (platform.clone(), local.clone());
                let calls = Some(worker.run(move || lent.copy_in_pieces(&*platform, target)));
                self.pending = Some(Pending { operation, local, calls, in_flight: None });
                return Ok(Start::Started);
            };
            let Some(in_flight) = self.atomics(has_atomics)?.reserve().map(Arc::new) else {
                return Ok(Start::Busy);
            };
            let launched = in_flight.clone();
            let launch = move || launched.start(target, atomic);
            let calls = match worker {
                Some(worker) => Some(worker.run(launch)),
                None => launch().map(|()| None)?,
            };
            let (local, in_flight) = (LocalSide::new(transfer), Some(in_flight));
            self.pending = Some(Pending { operation, local, calls, in_flight });
        }
        Ok(Start::Started)
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, _: Completion) -> Result<bool> {
        self.progress()?;
        let matters = |Pending { operation, .. }: &Pending| {
            peers.contains(operation.pe) && operation.ticket <= ticket
        };
        Ok(!self.pending.as_ref().is_some_and(matters))
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        self.pending.take_if(|pending| peers.contains(pending.operation.pe));
        true
    }

    fn release_buffer(&mut self, buffer: Range<usize>) -> bool {
        self.pending.iter().for_each(|pending| pending.local.release(&buffer));
        true
    }

    fn progress(&mut self) -> Result<()> {
        let Some(pending) = &mut self.pending else { return Ok(()) };
        match pending.calls.as_ref().map_or(Ok(Ok(())), Receiver::try_recv) {
            Err(TryRecvError::Empty) => return Ok(()),
            returned => returned.or(Err(Error::Stopped))??,
        }
        pending.calls = None;
        if let Some(in_flight) = &pending.in_flight {
            let Some(value) = in_flight.answer()? else { return Ok(()) };
            pending.local.answer(value);
        }
        self.pending = None;
        Ok(())
    }
}
