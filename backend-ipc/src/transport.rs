//! Mapping peers' segments.

use std::ptr::NonNull;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use farput_core::{
    Bootstrap, Capabilities, Completion, Endpoint, Error, Operation, Peers, Result, Segment, Start,
    Ticket, Transport,
};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::mapping::Mapping;
use crate::{machine_id, os};

/// Huge pages, where the system gives them to shared memory, need this alignment.
const HUGE_PAGE: usize = 2 << 20;

/// Where a PE's file can be opened: its machine, process, descriptor and inode. All are 0 if it
/// has nothing to offer.
type Offer = [u64; 4];

#[derive(Debug)]
struct Attached {
    segment: Segment,
    /// The peers that are mapped, in rising order.
    peers: Vec<(usize, Mapping)>,
    me: usize,
}

#[derive(Debug, Default)]
struct Table {
    attached: Vec<Attached>,
    /// Mappings of detached segments, whose addresses must stay valid.
    retired: Vec<Mapping>,
}

impl Table {
    fn address(&self, pe: usize, offset: u64) -> Option<NonNull<u8>> {
        let window = Segment::window_of(offset);
        let Attached { segment, peers, me } =
            self.attached.iter().find(|a| a.segment.windows().contains(&window))?;
        let start = match peers.binary_search_by_key(&pe, |(pe, _)| *pe) {
            Ok(index) => peers[index].1.start,
            Err(_) => segment.region.host.filter(|_| pe == *me)?,
        };
        Some(start.map_addr(|start| start.saturating_add((offset - segment.start) as usize)))
    }
}

/// The shared-memory [`Transport`]. Its segments come from [`SharedMemory`](crate::SharedMemory).
///
/// A PE opens a peer's file through `/proc`, so no socket or name is needed. A peer that dies leaves
/// its memory mapped, and so cannot make this process fault.
#[derive(Debug, Default)]
pub struct Ipc {
    table: RwLock<Table>,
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

fn offer(segment: &Segment) -> Result<Offer> {
    let Some(descriptor) = segment.region.descriptor else { return Ok([0; 4]) };
    // This process's number as `/proc` knows it, which need not be `getpid`'s.
    let link = fs::readlink("/proc/self", Vec::new()).map_err(os("reading /proc/self"))?;
    let process = link.to_string_lossy().parse().or(Err(os("reading /proc/self")(Errno::INVAL)))?;
    let inode = fs::stat(format!("/proc/self/fd/{descriptor}"))
        .map_err(os("reading /proc/self/fd"))?
        .st_ino;
    Ok([machine_id()?, process, descriptor as u64, inode])
}

fn accept(pe: usize, [_, process, descriptor, inode]: Offer, len: usize) -> Result<Mapping> {
    let file = fs::open(
        format!("/proc/{process}/fd/{descriptor}"),
        OFlags::RDWR | OFlags::CLOEXEC,
        Mode::empty(),
    );
    let file = file.map_err(|errno| match errno {
        Errno::NOENT => Error::PeerFailed { pe },
        Errno::ACCESS | Errno::PERM => Error::Unsupported {
            what: "sharing memory with a process whose /proc/PID/fd is closed to its own user",
            remedy: "run the program without set-user-ID or file capabilities",
        },
        _ => os("opening a peer's shared memory")(errno),
    })?;
    let stat = fs::fstat(&file).map_err(os("fstat"))?;
    // Another file here means that the peer has gone, and its numbers have been reused.
    if stat.st_ino != inode || (stat.st_size as u64) < len as u64 {
        return Err(Error::PeerFailed { pe });
    }
    Mapping::shared(
        file,
        len,
        if len >= HUGE_PAGE { HUGE_PAGE } else { rustix::param::page_size() },
    )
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
        let mine = offer(segment);
        let mut offers = vec![Offer::default(); members.size()];
        members.all_gather(
            bytemuck::bytes_of(&mine.unwrap_or_default()),
            bytemuck::cast_slice_mut(&mut offers),
        )?;
        let ([machine, ..], me) = (mine?, members.rank());
        let mut peers = Vec::new();
        for (rank, theirs) in offers.into_iter().enumerate().filter(|&(rank, _)| rank != me) {
            let pe = members.pe(rank);
            if machine != 0 && theirs[0] == machine {
                peers.push((pe, accept(pe, theirs, segment.region.len)?));
            } else if !self.partial {
                return Err(Error::Unsupported {
                    what: "the ipc backend across machines, users or containers, or on memory that cannot be shared",
                    remedy: "set FARPUT_BACKEND to a network backend",
                });
            }
        }
        peers.sort_by_key(|(pe, _)| *pe);
        let attached = Attached { segment: *segment, peers, me: members.pe(me) };
        self.table.write().unwrap_or_else(PoisonError::into_inner).attached.push(attached);
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        let Table { attached, retired } =
            &mut *self.table.write().unwrap_or_else(PoisonError::into_inner);
        for gone in attached.extract_if(.., |attached| attached.segment == *segment) {
            retired.extend(
                gone.peers.into_iter().map(|(_, mapping)| mapping).inspect(Mapping::retire),
            );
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
