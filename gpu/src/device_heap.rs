//! Heaps in the memory of one machine's GPUs.

use std::ptr::NonNull;
use std::sync::{Arc, PoisonError, RwLock};

use bytemuck::Zeroable;
use farput_core::{
    Bootstrap, Capabilities, Completion, Endpoint, Error, Operation, Peers, Result, Segment, Start,
    Ticket, Transfer, Transport,
};

use crate::{Exported, Platform};

#[derive(Debug)]
struct Heaps {
    segment: Segment,
    /// Each PE's address, and what was imported to get it.
    peers: Vec<(u64, Option<Exported>)>,
}

/// A [`Transport`] for a device heap whose PEs are all on one machine. Host segments are left to a
/// shared-memory transport beside it.
///
/// Kernels reach these heaps with loads, stores and the GPU's atomics. Host puts and gets are copies
/// by the driver, and host atomics are refused, since all atomics on a word must be the GPU's. A PE
/// must outlive other processes' use of its heap. A clone is another handle to the same heaps.
#[derive(Clone, Debug)]
pub struct DeviceHeap {
    platform: Arc<dyn Platform>,
    heaps: Arc<RwLock<Option<Heaps>>>,
}

impl DeviceHeap {
    /// A transport with nothing attached.
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self { platform, heaps: Arc::default() }
    }

    /// This GPU's address for each PE's heap, once that is attached.
    pub fn addresses(&self) -> Option<Vec<u64>> {
        let heaps = self.heaps.read().unwrap_or_else(PoisonError::into_inner);
        Some(heaps.as_ref()?.peers.iter().map(|&(address, _)| address).collect())
    }

    fn close(&self, peers: &[(u64, Option<Exported>)]) {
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
        Ok(Copies(self))
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        let (None, Some(own)) = (segment.region.host, segment.region.device) else { return Ok(()) };
        let mine = match self.addresses() {
            None => self.platform.export(own),
            Some(_) => Err(Error::Unsupported {
                what: "a second device segment",
                remedy: "allocate on the heap",
            }),
        };
        let mut all = vec![Exported::zeroed(); members.size()];
        members.all_gather(
            bytemuck::bytes_of(&mine.unwrap_or(Exported::zeroed())),
            bytemuck::cast_slice_mut(&mut all),
        )?;
        mine?;
        let mut peers = Vec::new();
        for (pe, exported) in all.into_iter().enumerate() {
            let peer = match exported.address {
                _ if pe == members.rank() => Ok((own, None)),
                0 => Err(Error::FailedElsewhere { pe }),
                _ => self.platform.import(&exported).map(|address| (address, Some(exported))),
            };
            peers.push(peer.inspect_err(|_| self.close(&peers))?);
        }
        *self.heaps.write().unwrap_or_else(PoisonError::into_inner) =
            Some(Heaps { segment: *segment, peers });
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        let mut heaps = self.heaps.write().unwrap_or_else(PoisonError::into_inner);
        heaps.take_if(|heaps| heaps.segment == *segment).inspect(|heaps| self.close(&heaps.peers));
    }
}

struct Copies<'a>(&'a DeviceHeap);

// SAFETY: each copy is complete when `start` returns.
unsafe impl Endpoint for Copies<'_> {
    unsafe fn start(
        &mut self,
        &Operation { pe, offset, transfer, .. }: &Operation,
    ) -> Result<Start> {
        let heaps = self.0.heaps.read().unwrap_or_else(PoisonError::into_inner);
        let heaps = heaps
            .as_ref()
            .filter(|heaps| heaps.segment.windows().contains(&Segment::window_of(offset)));
        let heaps = heaps.ok_or(Error::Unsupported {
            what: "a device heap without shared memory between all PEs",
            remedy: "set FARPUT_HEAP=host",
        })?;
        let (platform, target) =
            (&self.0.platform, heaps.peers[pe].0 + (offset - heaps.segment.start));
        // SAFETY: the core has checked the target, and the caller vouches for the buffer.
        let copied = unsafe {
            match transfer {
                Transfer::Store { value, len } => {
                    platform.upload(target, NonNull::from(&value.to_le_bytes()).cast(), len)
                }
                Transfer::Put { source, len } => platform.upload(target, source, len),
                Transfer::Get { destination, len } => platform.download(destination, target, len),
                _ => Err(Error::Unsupported {
                    what: "a host atomic on a device heap",
                    remedy: "do it in a kernel, or set FARPUT_HEAP=host",
                }),
            }
        };
        copied.map(|()| Start::Started)
    }

    fn test(&mut self, _: Peers, _: Ticket, _: Completion) -> Result<bool> {
        Ok(true)
    }

    fn abandon(&mut self, _: Peers) -> bool {
        true
    }
}
