//! A [`DeviceHeap`] as a [`Transport`].

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farput_core::{
    Bootstrap, Capabilities, Endpoint, Result, Segment, Transport, UnmappedReduction,
};

use super::endpoint::CopyEndpoint;
use super::reduce::Reducing;
use super::{Attached, DeviceHeap, DevicePeers, locate};
use crate::locked;

// SAFETY: only device segments are exported, and nothing is mapped for the CPU.
unsafe impl Transport for DeviceHeap {
    fn capabilities(&self) -> Capabilities {
        Capabilities::SHARED_MEMORY
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(CopyEndpoint::new(self))
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        let (None, Some(own)) = (segment.region.host, segment.region.device) else { return Ok(()) };
        let even = locked(&self.state.offered).take_if(|heaps| heaps.own_address() == own);
        let (by_rank, has_atomics, whole) = match &even {
            Some(heaps) => (heaps.addresses().collect(), heaps.has_atomics, None),
            None => {
                let whole = self.open_whole(own, members)?;
                (whole.addresses.clone(), whole.has_atomics, Some(whole))
            }
        };
        let mut addresses = Vec::new();
        for (rank, address) in by_rank.into_iter().enumerate() {
            addresses.resize(addresses.len().max(members.pe(rank) + 1), 0);
            addresses[members.pe(rank)] = address;
        }
        let (platform, peers) = (self.platform()?, DevicePeers { addresses, has_atomics });
        self.state.atomics.get_or_init(|| self.load_atomics(platform));
        // With a network transport, reductions go through the network and need no kernel.
        self.state
            .reducing
            .get_or_init(|| Some(platform).filter(|_| !self.is_nearby()).and_then(Reducing::load));
        let attached = Attached { segment: *segment, peers, even, _whole: whole };
        self.change_attached().push(attached);
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        let is_it = |one: &mut Attached| one.segment == *segment;
        let Some(gone) = self.change_attached().extract_if(.., is_it).next() else { return };
        // Abandoned copies and atomics may still use the segment's memory, so wait for them.
        if let Some(Ok(worker)) = self.state.worker.get() {
            let _ = worker.run(|| ()).recv();
        }
        if let Some(Ok(atomics)) = self.state.atomics.get() {
            atomics.finish();
        }
        drop(gone);
    }

    fn expect_deadlines(&self) {
        self.state.has_deadlines.store(true, Relaxed);
    }

    unsafe fn copy_unmapped(
        &self,
        from: (usize, u64),
        to: (usize, u64),
        len: usize,
        limit: Option<Duration>,
    ) -> Result<bool> {
        let attached = self.attached();
        let [source, target] = [from, to].map(|(pe, offset)| locate(&attached, pe, offset, len));
        let (Ok((source, _)), Ok((target, _))) = (source, target) else { return Ok(false) };
        let platform = self.platform()?.clone();
        // SAFETY: the caller vouches for both ranges, and `detach` waits for the worker.
        let copy = move || unsafe { platform.copy_between(target, source, len) }.map(|()| true);
        self.within(limit, to.0, copy)
    }

    unsafe fn reduce_unmapped(&self, request: &UnmappedReduction<'_>) -> Result<bool> {
        let (attached, len) = (self.attached(), request.len);
        let address = |pe, offset| Some(locate(&attached, pe, offset, len).ok()?.0);
        let kernel = self.state.reducing.get().cloned().flatten();
        let Some((kernel, fold)) = kernel.zip(Reducing::arrays(request, address)) else {
            return Ok(false);
        };
        // SAFETY: the caller vouches for the ranges, and `detach` waits for the worker.
        let reduce = move || unsafe { kernel.run(&fold, len) }.map(|()| true);
        self.within(request.limit, request.team.pe(request.team.rank())?, reduce)
    }
}
