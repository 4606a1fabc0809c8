//! Building a [`World`] together with the other PEs.

use core::alloc::Layout;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use spin::mutex::SpinMutex;

use super::control::{Control, MAX_TEAMS};
use super::{OwnedSegment, Transports};
use crate::emulate::Agent;
use crate::error::{EMPTY_HEAP, HEAP_BYTES, HEAP_SIZE, fits, require};
use crate::lent::Lent;
use crate::route::Routes;
use crate::segment::WINDOW_BITS;
use crate::team::BUILT_IN_TEAMS;
use crate::{
    Allocator, Block, Bootstrap, Endpoint, Error, Growth, MAX_PES, Peer, Reactor, Result, Segment,
    SymmetricHeap, Team, Transport, Wait, World,
};

/// What a [`World`] is built from. [`Parts::new`] takes what is needed; the other fields can then be set.
#[non_exhaustive]
pub struct Parts<'a> {
    /// Reaches every PE.
    pub transport: &'a dyn Transport,
    /// An endpoint of that transport, for [`World::progress`].
    pub endpoint: &'a mut dyn Endpoint,
    /// A second transport that maps the PEs of this machine. Only its `attach`, `detach` and
    /// `mapped` are used. Puts and gets to those PEs become loads and stores. Atomics do so only where
    /// the CPU's are atomic with the main transport's. Either all PEs have one or none has.
    pub nearby: Option<&'a dyn Transport>,
    /// Gives the host memory that the library uses for synchronisation.
    pub allocator: &'a dyn Allocator,
    /// Gives the heap. It starts out as `allocator`.
    pub heap_allocator: &'a dyn Allocator,
    /// The heap's size in bytes.
    pub heap_size: usize,
    /// How many zeroed symmetric bytes follow the heap for the embedder's own use, 0 at first. No
    /// object takes them. [`World::heap_and_reserve`] says where they are.
    pub heap_reserve: usize,
    /// Called before objects use more of the heap. It is `None` at first, for a heap that is all
    /// usable from the start.
    pub heap_growth: Option<&'a dyn Growth>,
    /// The alignment of the heap, and so the largest of any object: a power of two from 64, 4096 at first.
    pub heap_align: usize,
    /// How a call waits, and learns of failed peers.
    pub wait: &'a dyn Wait,
    /// What wakes the tasks of pending futures. Without one, each wakes its own task at once.
    pub reactor: Option<&'a dyn Reactor>,
    /// The routing table. It needs at least one entry for each PE.
    pub peers: &'a mut [Peer],
    /// The heap's records. It needs one for each symmetric object that is live at once.
    pub blocks: &'a mut [Block],
    /// The most teams that a PE is in at once, counting the world and the shared team: 2 to 64, 64 at first.
    pub teams: usize,
    /// The most bytes that a collective gathers along with its synchronisation: a multiple of 128
    /// up to 16 MiB, 8192 at first. Each team takes about ten times as much.
    pub scratch: usize,
}

impl core::fmt::Debug for Parts<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Parts").field("heap_size", &self.heap_size).finish_non_exhaustive()
    }
}

impl<'a> Parts<'a> {
    /// Gathers the parts that have no default.
    pub fn new(
        transport: &'a dyn Transport,
        endpoint: &'a mut dyn Endpoint,
        allocator: &'a dyn Allocator,
        wait: &'a dyn Wait,
        peers: &'a mut [Peer],
        blocks: &'a mut [Block],
        heap_size: usize,
    ) -> Self {
        Self {
            transport,
            endpoint,
            nearby: None,
            allocator,
            heap_allocator: allocator,
            heap_size,
            heap_reserve: 0,
            heap_growth: None,
            heap_align: 4096,
            wait,
            reactor: None,
            peers,
            blocks,
            teams: MAX_TEAMS,
            scratch: 8192,
        }
    }

    /// Sets the sizes for a small machine: no teams but the world and the shared one, and the least
    /// scratch. With these, 64 KiB from the allocator are enough for 16 PEs and a heap of 16 KiB.
    #[must_use]
    pub fn small(self) -> Self {
        Self { teams: BUILT_IN_TEAMS, scratch: 128, heap_align: 64, ..self }
    }

    /// A [`scratch`](Self::scratch) with which a job of `pes` gathers a few words from each in one
    /// exchange: 8 KiB up to 128 PEs, and at most 64 KiB.
    pub fn scratch_for(pes: usize) -> usize {
        (64 * pes.clamp(128, 1024)).next_multiple_of(128)
    }

    /// How many bytes the library takes from `allocator` in a job of `pes`, beside the heap.
    pub fn control_bytes(&self, pes: usize) -> usize {
        Control::new(pes.max(1), self.teams, self.scratch).len()
    }

    /// The same with 64 teams and the scratch of [`scratch_for`](Self::scratch_for).
    pub fn most_control_bytes(pes: usize) -> usize {
        Control::new(pes.max(1), MAX_TEAMS, Self::scratch_for(pes)).len()
    }

    /// Allocates the control segment and the heap.
    fn allocate(&self, size: usize) -> Result<(OwnedSegment<'a>, OwnedSegment<'a>)> {
        require(
            (BUILT_IN_TEAMS..=MAX_TEAMS).contains(&self.teams),
            "the number of teams must be from 2 to 64",
        )?;
        require(
            (128..=1 << 24).contains(&self.scratch) && self.scratch.is_multiple_of(128),
            "the scratch size must be a multiple of 128, up to 16 MiB",
        )?;
        require(
            self.heap_align >= 64 && self.heap_align.is_power_of_two(),
            "the heap's alignment must be a power of two, at least 64",
        )?;
        require(self.heap_size > 0, EMPTY_HEAP)?;
        require(
            self.transport.capabilities().max_transfer >= 8,
            "a transport must carry at least 8 bytes at once",
        )?;
        let limit = (Segment::WINDOWS as u64 - 1) << WINDOW_BITS;
        let whole = self.heap_size.saturating_add(self.heap_reserve);
        let need = whole as u64;
        let too_large =
            Error::Limit { what: HEAP_BYTES, need, limit, remedy: "make the heap smaller" };
        let owned = |window: usize, allocator: &'a dyn Allocator, len: usize, align: usize| {
            let layout = Layout::from_size_align(len, align).ok().filter(|_| need <= limit);
            let region = allocator.allocate(layout.ok_or(too_large)?)?;
            Ok(OwnedSegment { segment: Segment::new(window, region), allocator })
        };
        let control = owned(0, self.allocator, self.control_bytes(size), 128)?;
        require(control.segment.region.host.is_some(), "the main allocator must give host memory")?;
        Ok((control, owned(1, self.heap_allocator, whole, self.heap_align)?))
    }
}

/// The fields drop in this order: segments are detached before their memory is released.
pub(super) struct Memory<'a> {
    pub(super) transports: Transports<'a>,
    pub(super) control: OwnedSegment<'a>,
    pub(super) heap: OwnedSegment<'a>,
}

/// A new world numbers its PEs by rank, even if they are a team within another job.
struct ByRank<'b>(&'b mut dyn Bootstrap);

impl Bootstrap for ByRank<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.0.all_gather(mine, all)
    }
}

/// What each PE tells the others after a step of start-up: 1 if the step succeeded, and then up to
/// four numbers.
type Report = [u64; 5];

/// Gathers every PE's report, and fails on all of them if one has failed. `table` is overwritten.
fn gather<'t, T>(
    bootstrap: &mut dyn Bootstrap,
    table: &'t mut [Report],
    outcome: Result<T>,
    [a, b, c, d]: [u64; 4],
) -> Result<(T, &'t [Report])> {
    let mine: Report = [outcome.is_ok().into(), a, b, c, d];
    let gathered = bootstrap.all_gather(bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(table));
    let value = outcome?;
    gathered?;
    match table.iter().position(|report| report[0] == 0) {
        Some(pe) => Err(Error::FailedElsewhere { pe }),
        None => Ok((value, table)),
    }
}

/// Keeps the lowest PE that each has mapped, which stands for its machine.
fn note_first_neighbours(control: &Segment, reports: &[Report]) {
    let base = control.region.host.expect("checked when it was allocated");
    for (pe, report) in reports.iter().enumerate() {
        let offset = Control::first_neighbours(reports.len()) as usize + 4 * pe;
        // SAFETY: an aligned word of the control segment.
        unsafe { crate::memory::store(base.add(offset), report[2].min(pe as u64), 4) };
    }
}

impl<'a> World<'a> {
    /// Builds this PE's world. All PEs call it together, and it fails on all if it fails on one.
    ///
    /// # Safety
    ///
    /// The world must be dropped, not leaked, unless its parts live for ever: only dropping it
    /// stops peers from writing to the allocators' memory.
    pub unsafe fn new(parts: Parts<'a>, bootstrap: &mut dyn Bootstrap) -> Result<Self> {
        let bootstrap = &mut ByRank(bootstrap);
        let (pe, size) = (bootstrap.rank(), bootstrap.size());
        if size > MAX_PES {
            let (need, limit) = (size as u64, MAX_PES as u64);
            return Err(Error::Limit { what: "PEs", need, limit, remedy: "start fewer" });
        }
        require(pe < size, "a bootstrap's rank must be below its size")?;
        fits(size, parts.peers.len())?;
        let allocated = parts.allocate(size);
        let peers = &mut parts.peers[..size];
        peers.fill_with(Peer::default);

        // The gathered reports need room for each PE. The routing table is the only storage of that
        // size, and is not in use yet, so they borrow it.
        const { assert!(size_of::<Report>() <= size_of::<Peer>() && align_of::<Peer>() >= 8) };
        let (memory, all_mapped) = {
            let mut table = Table(peers);
            let shape = [
                (HEAP_SIZE, parts.heap_size as u64),
                ("the number of teams", parts.teams as u64),
                ("the scratch size", parts.scratch as u64),
                ("the use of shared memory beside the transport", parts.nearby.is_some().into()),
            ];
            let ((control, heap), reports) =
                gather(bootstrap, table.reports(), allocated, shape.map(|(_, value)| value))?;
            for (column, (what, one)) in shape.into_iter().enumerate() {
                if let Some(other) =
                    reports.iter().map(|r| r[column + 1]).find(|&other| other != one)
                {
                    return Err(Error::Mismatch { what, one, other });
                }
            }
            let attached = SpinMutex::new([None; Segment::WINDOWS]);
            let transports =
                Transports { pe, main: parts.transport, nearby: parts.nearby, attached };
            let memory = Memory { transports, control, heap };
            let mut all_mapped = [false; 2];
            for (owned, all_mapped) in
                [&memory.control, &memory.heap].into_iter().zip(&mut all_mapped)
            {
                // SAFETY: `memory` detaches before it releases, and our caller will not leak it.
                let outcome = unsafe { memory.transports.attach(&owned.segment, bootstrap) };
                let mapped =
                    outcome.is_ok() && memory.transports.maps_all(&owned.segment, bootstrap);
                let is_mapped =
                    |&other: &usize| memory.transports.mapped(&owned.segment, other).is_some();
                let first = outcome.ok().and_then(|()| (0..pe).find(is_mapped));
                let report = [mapped.into(), first.unwrap_or(pe) as u64, 0, 0];
                let ((), reports) = gather(bootstrap, table.reports(), outcome, report)?;
                if owned.segment == memory.control.segment {
                    note_first_neighbours(&owned.segment, reports);
                }
                *all_mapped = reports.iter().all(|report| report[1] == 1);
            }
            (memory, all_mapped)
        };

        let mut world = Self {
            routes: Routes::new(peers),
            pe,
            wait: parts.wait,
            reactor: parts.reactor,
            capabilities: parts.transport.capabilities(),
            control: Control::new(size, parts.teams, parts.scratch),
            networked: false.into(),
            serves_lists: !all_mapped[0],
            // SAFETY: the world holds the borrow for `'a`.
            agent: SpinMutex::new(Agent::new(unsafe { Lent::endpoint(parts.endpoint) })),
            // SAFETY: the world owns the region, and every PE has attached it.
            heap: unsafe {
                SymmetricHeap::new(
                    memory.heap.segment,
                    parts.heap_size,
                    parts.heap_align,
                    parts.heap_allocator,
                    parts.heap_growth,
                    parts.blocks,
                )
            },
            heap_size: parts.heap_size,
            slots: core::array::from_fn(|_| Default::default()),
            keys: SpinMutex::default(),
            used_slots: AtomicU64::new((1 << BUILT_IN_TEAMS) - 1),
            used_windows: AtomicU64::new((1 << memory.heap.segment.windows().end) - 1),
            shared: (0, 0),
            has_machines: false,
            is_large_work_taken: false.into(),
            links: AtomicUsize::new(0),
            losses: Default::default(),
            memory,
        };
        world.open_routes(&world.memory.control.segment, bootstrap, all_mapped[0]);
        world.open_routes(&world.memory.heap.segment, bootstrap, all_mapped[1]);
        world.shared = world.list_shared_team();
        let has_machines = Team::of_all(&world).list_machines();
        world.has_machines = has_machines;
        Ok(world)
    }

    /// Lists the PEs whose heaps are mapped, and returns their number and this PE's rank among them.
    fn list_shared_team(&self) -> (usize, usize) {
        let shared =
            || (0..self.size()).filter(|&pe| pe == self.pe || self.mapped_heap(pe).is_some());
        for (entry, pe) in self.routes.peers.iter().zip(shared()) {
            entry.nth_shared.store(pe as u32, Relaxed);
        }
        (shared().count(), shared().take_while(|&pe| pe != self.pe).count())
    }
}

/// The memory of the routing table, borrowed to hold reports. It is left zeroed, which is a table
/// of default peers.
struct Table<'t>(&'t mut [Peer]);

impl Table<'_> {
    fn reports(&mut self) -> &mut [Report] {
        let (start, len) = (self.0.as_mut_ptr().cast::<Report>(), self.0.len());
        // SAFETY: a peer is larger than a report and as aligned. The bytes are initialised here,
        // and are not read as peers until `drop` has zeroed them again.
        unsafe {
            start.write_bytes(0, len);
            core::slice::from_raw_parts_mut(start, len)
        }
    }
}

impl Drop for Table<'_> {
    fn drop(&mut self) {
        self.reports().fill([0; 5]);
    }
}
