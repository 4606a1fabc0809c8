//! Heaps in the memory of one machine's GPUs.

use std::ptr::NonNull;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use bytemuck::Zeroable;
use farput_core::{
    Bootstrap, Capabilities, Completion, Endpoint, Error, Operation, Peers, Result, Segment, Start,
    Ticket, Transfer, Transport,
};

use crate::host_atomics::{Flight, HostAtomics};
use crate::{Exported, Platform};

/// What a PE tells the others of its heap. It is all zeros if there is nothing to open.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
struct Offer {
    machine: u64,
    exported: Exported,
}

/// This GPU's address for a PE's heap, or 0, and what was imported to get it.
type Mapping = (u64, Option<Exported>);

#[derive(Debug)]
struct Heaps {
    segment: Segment,
    peers: Vec<Mapping>,
    /// If the kernel could not be loaded, all but atomics still works.
    atomics: Result<Arc<HostAtomics>>,
}

impl Heaps {
    /// This GPU's address for an offset on `pe`, if it has one.
    fn address(&self, pe: usize, offset: u64) -> Option<u64> {
        let (heap, _) = *self.peers.get(pe)?;
        (heap != 0 && self.segment.windows().contains(&Segment::window_of(offset)))
            .then(|| heap + (offset - self.segment.start))
    }
}

/// A [`Transport`] for a device heap whose PEs are all on one machine. Host segments are left to a
/// shared-memory transport beside it.
///
/// Kernels reach these heaps with loads, stores and the GPU's atomics. Host puts and gets are copies
/// by the driver, and each host atomic is a kernel of one thread, since all atomics on a word must
/// be the GPU's. A PE must outlive other processes' use of its heap. A clone is another handle to
/// the same heaps.
#[derive(Clone, Debug)]
pub struct DeviceHeap {
    platform: Arc<dyn Platform>,
    heaps: Arc<RwLock<Option<Heaps>>>,
    /// Beside a network, the number of this PE's machine.
    machine: Option<u64>,
}

impl DeviceHeap {
    /// A transport with nothing attached.
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self { platform, heaps: Arc::default(), machine: None }
    }

    /// One that only maps heaps for kernels, beside a network transport that reaches them all and
    /// executes every atomic. It maps those PEs that give the same `machine` and that it can open.
    pub fn nearby(platform: Arc<dyn Platform>, machine: u64) -> Self {
        Self { machine: Some(machine), ..Self::new(platform) }
    }

    /// This GPU's address for each PE's heap, once that is attached: 0 if it is not mapped.
    pub fn addresses(&self) -> Option<Vec<u64>> {
        Some(self.heaps().as_ref()?.peers.iter().map(|&(address, _)| address).collect())
    }

    /// Whether atomics on these heaps are a network's, and not the GPU's.
    pub fn is_nearby(&self) -> bool {
        self.machine.is_some()
    }

    fn heaps(&self) -> RwLockReadGuard<'_, Option<Heaps>> {
        self.heaps.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn import(&self, pe: usize, Offer { machine, exported }: Offer) -> Result<Mapping> {
        let mapping = match self.machine {
            Some(own) if own != machine => Ok((0, None)),
            _ if exported.address == 0 => Err(Error::FailedElsewhere { pe }),
            _ => self.platform.import(&exported).map(|address| (address, Some(exported))),
        };
        // The network reaches whom the GPU cannot.
        if self.is_nearby() { mapping.or(Ok((0, None))) } else { mapping }
    }

    fn load_atomics(&self) -> Result<Arc<HostAtomics>> {
        if self.is_nearby() {
            return Err(Error::Invalid { rule: "beside a network, only the network has atomics" });
        }
        HostAtomics::new(&self.platform, self.platform.clone().atomic_unit()?)
    }

    fn close(&self, peers: &[Mapping]) {
        for (address, exported) in peers {
            // SAFETY: the heap is detached, so nothing uses the address again.
            exported.inspect(|exported| unsafe { self.platform.close(exported, *address) });
        }
    }
}

// SAFETY: only the device segment is exported, and nothing is mapped for the CPU.
unsafe impl Transport for DeviceHeap {
    fn capabilities(&self) -> Capabilities {
        Capabilities::SHARED_MEMORY
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(Copies { transport: self, pending: None })
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        let attached = self.heaps().is_some();
        if attached && self.is_nearby() {
            return Ok(());
        }
        let (None, Some(own)) = (segment.region.host, segment.region.device) else { return Ok(()) };
        let second =
            Error::Unsupported { what: "a second device segment", remedy: "allocate on the heap" };
        let mine = if attached { Err(second) } else { self.platform.export(own) };
        let machine = self.machine.unwrap_or(0);
        let offer = mine.map_or(Offer::zeroed(), |exported| Offer { machine, exported });
        let mut all = vec![Offer::zeroed(); members.size()];
        members.all_gather(bytemuck::bytes_of(&offer), bytemuck::cast_slice_mut(&mut all))?;
        if !self.is_nearby() {
            mine?;
        }
        let mut peers = Vec::new();
        for (pe, offer) in all.into_iter().enumerate() {
            let peer = if pe == members.rank() { Ok((own, None)) } else { self.import(pe, offer) };
            peers.push(peer.inspect_err(|_| self.close(&peers))?);
        }
        let heaps = Heaps { segment: *segment, peers, atomics: self.load_atomics() };
        *self.heaps.write().unwrap_or_else(PoisonError::into_inner) = Some(heaps);
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        let mut heaps = self.heaps.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(Heaps { peers, atomics, .. }) = heaps.take_if(|h| h.segment == *segment) {
            // This waits for atomics that were abandoned, which still name the heaps.
            drop(atomics);
            self.close(&peers);
        }
    }

    unsafe fn copy_unmapped(
        &self,
        from: (usize, u64),
        to: (usize, u64),
        len: usize,
    ) -> Result<bool> {
        let heaps = self.heaps();
        let address = |(pe, offset): (usize, u64)| heaps.as_ref()?.address(pe, offset);
        let Some((to, from)) = address(to).zip(address(from)) else { return Ok(false) };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.platform.copy_between(to, from, len) }.map(|()| true)
    }
}

/// An endpoint. It keeps operations in order by starting none while an atomic is in flight.
struct Copies<'a> {
    transport: &'a DeviceHeap,
    pending: Option<(Operation, Flight)>,
}

// SAFETY: each copy is complete when `start` returns. An atomic's result is written by `progress`,
// and only while the atomic is pending.
unsafe impl Endpoint for Copies<'_> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        self.progress()?;
        if self.pending.is_some() {
            return Ok(Start::Busy);
        }
        let (platform, heaps) = (&self.transport.platform, self.transport.heaps());
        let target = heaps.as_ref().and_then(|heaps| heaps.address(operation.pe, operation.offset));
        let (heaps, target) = heaps.as_ref().zip(target).ok_or(Error::Unsupported {
            what: "a device heap without shared memory between all PEs",
            remedy: "set FARPUT_HEAP=host",
        })?;
        // SAFETY: the core has checked the target, and the caller vouches for the buffer.
        let copied = unsafe {
            match operation.transfer {
                Transfer::Store { value, len } => {
                    platform.upload(target, NonNull::from(&value.to_le_bytes()).cast(), len)
                }
                Transfer::Put { source, len } => platform.upload(target, source, len),
                Transfer::Get { destination, len } => platform.download(destination, target, len),
                Transfer::Atomic { atomic, .. } => {
                    let flight = heaps.atomics.clone()?.start(target, atomic)?;
                    self.pending = flight.map(|flight| (*operation, flight));
                    return Ok(if self.pending.is_some() { Start::Started } else { Start::Busy });
                }
                _ => Err(Error::Unsupported {
                    what: "this operation on a device heap",
                    remedy: "set FARPUT_HEAP=host",
                }),
            }
        };
        copied.map(|()| Start::Started)
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, _: Completion) -> Result<bool> {
        self.progress()?;
        let matters =
            |operation: &Operation| peers.contains(operation.pe) && operation.ticket <= ticket;
        Ok(!self.pending.as_ref().is_some_and(|(operation, _)| matters(operation)))
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        self.pending.take_if(|(operation, _)| peers.contains(operation.pe));
        true
    }

    fn progress(&mut self) -> Result<()> {
        let Some((Operation { transfer, .. }, flight)) = &self.pending else { return Ok(()) };
        let Some(value) = flight.answer()? else { return Ok(()) };
        if let Transfer::Atomic { result: Some(result), .. } = *transfer {
            // SAFETY: whoever started the atomic keeps this aligned buffer valid while it is pending.
            unsafe { Transfer::Store { value, len: transfer.bytes() }.execute(result) };
        }
        self.pending = None;
        Ok(())
    }
}
