//! Mapping peers' segments.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use farput_core::{
    Bootstrap, Capabilities, Completion, Endpoint, Error, Operation, Peers, Result, Segment, Start,
    Ticket, Transport,
};
use rustix::fs;
use rustix::io::retry_on_intr;

use crate::exchange::exchange;
use crate::mapping::Mapping;
use crate::os;
use crate::retired::Retired;

/// Huge pages, where the system gives them to shared memory, need this alignment.
const HUGE_PAGE: usize = 2 << 20;

#[derive(Debug)]
struct Attached {
    segment: Segment,
    /// One range of addresses for all the peers. A page takes a page table entry at its first use.
    slots: Option<Mapping>,
    /// The peers that are mapped, in rising order, each with its offset in `slots`.
    peers: Vec<(usize, usize)>,
    me: usize,
}

#[derive(Debug, Default)]
struct Table {
    attached: Vec<Attached>,
}

impl Table {
    fn address(&self, pe: usize, offset: u64) -> Option<NonNull<u8>> {
        let window = Segment::window_of(offset);
        let Attached { segment, slots, peers, me } =
            self.attached.iter().find(|a| a.segment.windows().contains(&window))?;
        let start = match peers.binary_search_by_key(&pe, |(pe, _)| *pe) {
            Ok(index) => slots.as_ref()?.start.map_addr(|at| at.saturating_add(peers[index].1)),
            Err(_) => segment.region.host.filter(|_| pe == *me)?,
        };
        Some(start.map_addr(|start| start.saturating_add((offset - segment.start) as usize)))
    }
}

/// The shared-memory [`Transport`]. Its segments come from [`SharedMemory`](crate::SharedMemory).
///
/// PEs pass each other their files with [`exchange_descriptors`](crate::exchange_descriptors).
/// A peer that dies leaves its memory
/// mapped, and so cannot make this process fault.
#[derive(Debug, Default)]
pub struct Ipc {
    table: RwLock<Table>,
    retired: Retired,
    partial: bool,
}

impl Ipc {
    /// A job's only transport. Attaching fails unless it can map every member.
    pub fn new() -> Self {
        Self::default()
    }

    /// A transport for [`Parts::nearby`](farput_core::Parts::nearby), which maps whom it can.
    pub fn nearby() -> Self {
        Self { partial: true, ..Self::default() }
    }

    fn table(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Attached {
    /// Maps the `file` of `pe` in the next free slot. The first call takes addresses for `slots`.
    fn map(&mut self, pe: usize, file: OwnedFd, slots: usize, retired: &Retired) -> Result<()> {
        let len = self.segment.region.len;
        let size = retry_on_intr(|| fs::fstat(&file)).map_err(os("fstat"))?.st_size as u64;
        if size < len as u64 {
            let what = "a segment's length";
            return Err(Error::Mismatch { what, one: len as u64, other: size });
        }
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { rustix::param::page_size() };
        let stride = len.max(1).next_multiple_of(align);
        let slots = match &mut self.slots {
            Some(slots) => slots,
            none => none.insert(retired.take(stride.saturating_mul(slots), align)?),
        };
        let offset = self.peers.len() * stride;
        // Nothing uses the part beyond the file's end, and a gap there would be a second mapping.
        slots.share(offset, file, stride)?;
        self.peers.push((pe, offset));
        Ok(())
    }
}

// SAFETY: only a segment's own file is offered. Mappings are page-aligned, as long as the segment,
// and are retired rather than unmapped until the transport is dropped.
unsafe impl Transport for Ipc {
    fn capabilities(&self) -> Capabilities {
        Capabilities::SHARED_MEMORY
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(Direct(self))
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        // SAFETY: a region's descriptor is open for as long as its memory is valid.
        let mine = segment.region.descriptor.map(|file| unsafe { BorrowedFd::borrow_raw(file) });
        let pes: Vec<_> = (0..members.size()).map(|rank| members.pe(rank)).collect();
        let me = pes[members.rank()];
        let mut attached = Attached { segment: *segment, slots: None, peers: Vec::new(), me };
        let exchanged = exchange(members, mine, &mut |rank, file, slots| match mine {
            Some(_) => attached.map(pes[rank], file, slots, &self.retired),
            None => Ok(()),
        });
        let whole = (self.partial || attached.peers.len() + 1 == pes.len()).then_some(()).ok_or(Error::Unsupported {
            what: "the ipc backend across machines, users or network namespaces, or on memory that cannot be shared",
            remedy: "set FARPUT_BACKEND to a network backend",
        });
        if let Err(error) = exchanged.and(whole) {
            attached.slots.into_iter().for_each(|slots| self.retired.release(slots));
            return Err(error);
        }
        attached.slots.iter().for_each(Mapping::skip_in_dumps);
        attached.peers.sort_unstable();
        self.table.write().unwrap_or_else(PoisonError::into_inner).attached.push(attached);
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        let attached = &mut self.table.write().unwrap_or_else(PoisonError::into_inner).attached;
        for gone in attached.extract_if(.., |attached| attached.segment == *segment) {
            gone.slots.into_iter().for_each(|slots| self.retired.keep(slots));
        }
    }

    fn mapped(&self, segment: &Segment, pe: usize) -> Option<NonNull<u8>> {
        self.table().address(pe, segment.start)
    }
}

/// The core reaches mapped peers by itself, so this serves only transports that wrap [`Ipc`].
struct Direct<'a>(&'a Ipc);

// SAFETY: each operation is complete when `start` returns.
unsafe impl Endpoint for Direct<'_> {
    unsafe fn start(
        &mut self,
        &Operation { pe, offset, transfer, .. }: &Operation,
    ) -> Result<Start> {
        let table = self.0.table();
        let target = table.address(pe, offset).ok_or(Error::NotSymmetric {
            pe,
            offset,
            len: transfer.bytes() as u64,
        })?;
        // SAFETY: the operation is within the segment, and the caller vouches for its buffer.
        unsafe { transfer.execute(target) };
        Ok(Start::Started)
    }

    fn test(&mut self, _: Peers, _: Ticket, _: Completion) -> Result<bool> {
        // Makes this thread's stores visible to every PE before it reports them complete.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        Ok(true)
    }

    fn abandon(&mut self, _: Peers) -> bool {
        true
    }
}
