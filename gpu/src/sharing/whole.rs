//! Whole allocations, which peers open by the vendor's IPC handles, or within a process by address.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use farput_core::{Bootstrap, Error, Result};

use crate::agree::{all_agree, fail_together, gather};
use crate::allocators::Owned;
use crate::peer::{Exported, GpuId};
use crate::{DeviceMemory, Platform};

/// What a member tells the others of its allocation. It is all zeros if there is nothing to open.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    machine: u64,
    gpu: GpuId,
    exported: Exported,
}

/// The members' allocations, as far as this GPU could open them. Dropping it closes them.
#[derive(Debug)]
pub(crate) struct PeerMappings {
    platform: Arc<dyn Platform>,
    imported: Vec<(Exported, u64)>,
    /// By rank, this GPU's address for each allocation, or 0.
    pub addresses: Vec<u64>,
    /// The error for the first allocation that could not be offered or opened.
    pub refusal: Option<Error>,
    /// Whether every member's GPU has atomics on all that it has opened.
    pub has_atomics: bool,
}

impl PeerMappings {
    /// Offers the allocation at `own`, and opens those of the members that give the same `machine`.
    /// All members call it together.
    pub fn open(
        platform: &Arc<dyn Platform>,
        own: Result<u64>,
        machine: u64,
        members: &mut dyn Bootstrap,
    ) -> Result<Self> {
        let offer =
            |own| Ok(Offer { machine, gpu: platform.id()?, exported: platform.export(own)? });
        let mine = own.and_then(offer);
        let mut this = Self {
            platform: platform.clone(),
            imported: Vec::new(),
            addresses: Vec::new(),
            refusal: mine.err(),
            has_atomics: true,
        };
        let offers = gather(members, mine.unwrap_or(Offer::zeroed()))?;
        for (rank, offer) in offers.iter().enumerate() {
            let address = match offer.exported.address {
                _ if rank == members.rank() => own,
                0 => Err(Error::FailedElsewhere { pe: members.pe(rank) }),
                _ if offer.machine != machine => Ok(0),
                _ => this.import(offer),
            };
            this.refusal = this.refusal.or(address.err());
            this.addresses.push(address.unwrap_or(0));
        }
        // This also keeps every allocation alive until all members have opened it.
        this.has_atomics = all_agree(members, this.has_atomics)?;
        Ok(this)
    }

    fn import(&mut self, offer: &Offer) -> Result<u64> {
        let address = self.platform.import(&offer.exported)?;
        self.imported.push((offer.exported, address));
        self.has_atomics &= self.platform.link_to(offer.gpu).atomics;
        Ok(address)
    }
}

impl Drop for PeerMappings {
    fn drop(&mut self) {
        for (exported, address) in &self.imported {
            // SAFETY: whoever held the mappings has stopped using their addresses.
            unsafe { self.platform.close(exported, *address) };
        }
    }
}

/// Zeroed device memory on each member of a group, which the others' GPUs map where they can.
/// Kernels that use it must end before it is dropped.
#[derive(Debug)]
pub struct SharedBuffer {
    peers: PeerMappings,
    _own: Owned<DeviceMemory>,
}

impl SharedBuffer {
    /// All members call it together. It fails on all if one has no memory.
    pub fn new(
        platform: &Arc<dyn Platform>,
        len: usize,
        members: &mut dyn Bootstrap,
    ) -> Result<Self> {
        let own = Owned::array::<u8>(DeviceMemory(platform.clone()), len);
        let own = own.and_then(|own| Ok((own, farput_backend_ipc::machine_id()?)));
        let (own, machine) = fail_together(members, own)?;
        let peers = PeerMappings::open(platform, Ok(own.address()), machine, members)?;
        Ok(Self { peers, _own: own })
    }

    /// By rank, this GPU's address for each member's part, or 0 if it cannot map that.
    pub fn addresses(&self) -> &[u64] {
        &self.peers.addresses
    }
}
