//! One PE's share of a job: its routes, segments, heap and teams.

pub(crate) mod control;
mod failure;
mod start;

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::collective::Keys;
use crate::emulate::Agent;
use crate::route::{Place, Routes};
use crate::team::Slot;
use crate::{
    Allocator, AtomicOp, Bootstrap, Capabilities, Error, Reactor, Result, Segment, SymmetricHeap,
    Transport, Wait, Width,
};
use control::{Control, MAX_LANES, MAX_TEAMS};
pub use start::Parts;

/// One PE's share of a job. Threads share it, and reach peers through [`Context`](crate::Context)s.
///
/// It borrows all its storage, and nothing about it is global: a process can hold many.
pub struct World<'a> {
    pub(crate) routes: Routes<'a>,
    pub(crate) pe: usize,
    pub(crate) wait: &'a dyn Wait,
    pub(crate) reactor: Option<&'a dyn Reactor>,
    pub(crate) capabilities: Capabilities,
    pub(crate) control: Control,
    /// Whether any segment has ever had a member that is not mapped. Waits must then keep the
    /// transport running.
    networked: AtomicBool,
    serves_lists: bool,
    pub(crate) agent: SpinMutex<Agent>,
    pub(crate) heap: SymmetricHeap<'a>,
    heap_size: usize,
    pub(crate) slots: [Slot; MAX_TEAMS + MAX_LANES],
    pub(crate) keys: SpinMutex<Keys>,
    /// One bit for each team slot that is taken, and one for each window.
    pub(crate) used_slots: AtomicU64,
    pub(crate) used_windows: AtomicU64,
    /// The size of the shared team, and this PE's rank in it.
    pub(crate) shared: (usize, usize),
    /// Whether the team of all PEs has several machines, some with several PEs.
    pub(crate) has_machines: bool,
    /// Whether a collective has borrowed [`Control::large_work`].
    pub(crate) is_large_work_taken: AtomicBool,
    pub(crate) links: AtomicUsize,
    losses: failure::Losses,
    memory: start::Memory<'a>,
}

impl core::fmt::Debug for World<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("World")
            .field("pe", &self.pe)
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

impl World<'_> {
    /// This PE's number.
    #[inline]
    pub fn pe(&self) -> usize {
        self.pe
    }

    /// How many PEs the job has.
    #[inline]
    pub fn size(&self) -> usize {
        self.routes.peers.len()
    }

    /// What the job's transport declares.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// This PE's part of the symmetric heap.
    pub fn heap(&self) -> Segment {
        let mut heap = self.heap_and_reserve();
        heap.region.len = self.heap_size;
        heap
    }

    /// The heap together with the [reserve](Parts::heap_reserve) that follows it.
    pub fn heap_and_reserve(&self) -> Segment {
        self.memory.heap.segment
    }

    /// The allocator of that heap, for [`Context::alloc_in`](crate::Context::alloc_in).
    pub fn main_heap(&self) -> &SymmetricHeap<'_> {
        &self.heap
    }

    /// Where this process has `pe`'s part of the symmetric heap mapped, if it has.
    pub fn mapped_heap(&self, pe: usize) -> Option<NonNull<u8>> {
        self.routes.mapped(pe, self.heap().start, self.heap().region.len)
    }

    /// Whether any PE of the job reaches any heap through an endpoint, not by loads and stores.
    pub fn is_networked(&self) -> bool {
        self.networked.load(Relaxed)
    }

    /// Whether peers depend on calls of [`progress`](Self::progress) while this PE computes.
    /// Adding a segment that some member cannot map may make it so.
    pub fn needs_progress(&self) -> bool {
        let by_mail = |width| by_mail(&self.capabilities, width);
        self.networked.load(Relaxed)
            && (self.capabilities.target_progress
                || by_mail(Width::Bits32)
                || by_mail(Width::Bits64))
    }

    /// Whether peers may send this PE their [gathers](crate::Context::gather) and scatters, which it
    /// answers only in [`progress`](Self::progress). PEs that all map each other send none.
    pub fn serves_lists(&self) -> bool {
        self.serves_lists
    }

    /// Does a bounded amount of what peers need from this PE: it lets the transport run and
    /// executes the atomics that the transport lacks. Every wait calls it. Returns whether it found
    /// work.
    pub fn progress(&self) -> Result<bool> {
        self.notice_failures();
        self.check_owned()?;
        match self.is_networked().then(|| self.agent.try_lock()).flatten() {
            Some(mut agent) => agent.step(self),
            None => Ok(false),
        }
    }

    /// Takes a spin lock, pausing as the embedder's [`Wait`] says. No holder may wait for a peer.
    #[inline]
    pub(crate) fn lock<'l, T>(&self, lock: &'l SpinMutex<T>) -> SpinMutexGuard<'l, T> {
        let mut rounds = 0_u32;
        loop {
            match lock.try_lock() {
                Some(guard) => return guard,
                None => self.wait.pause(rounds),
            }
            rounds = rounds.saturating_add(1);
        }
    }

    /// Checks a range, and gives its address if it is mapped.
    #[inline(always)]
    pub(crate) fn locate(&self, pe: usize, offset: u64, len: u64) -> Result<Option<NonNull<u8>>> {
        match self.routes.find(pe, offset, len) {
            Place::Mapped(address) => Ok(Some(address)),
            Place::Remote => Ok(None),
            Place::Nowhere => {
                Err(self.check_pe(pe).err().unwrap_or(Error::NotSymmetric { pe, offset, len }))
            }
        }
    }

    /// The address of an offset in this PE's control segment.
    #[inline]
    pub(crate) fn control_address(&self, offset: u64) -> NonNull<u8> {
        let region = &self.memory.control.segment.region;
        assert!(offset <= region.len as u64);
        // SAFETY: the offset is within the region, as just checked.
        unsafe { region.host.expect("checked at start").add(offset as usize) }
    }

    /// Backs part of the control segment with memory.
    pub(crate) fn commit(&self, offset: u64, len: u64) -> Result<()> {
        let OwnedSegment { segment, allocator } = &self.memory.control;
        assert!(offset + len <= segment.region.len as u64);
        // SAFETY: the region is live and this allocator's, and the range was just checked.
        unsafe { allocator.commit(&segment.region, offset as usize, len as usize) }
            .map_err(Error::losing_only_the_call)
    }

    pub(crate) fn transports(&self) -> &Transports<'_> {
        &self.memory.transports
    }

    /// Opens the routes to an attached segment. `all_mapped` says that every member maps every other.
    pub(crate) fn open_routes(&self, segment: &Segment, members: &dyn Bootstrap, all_mapped: bool) {
        self.networked.fetch_or(!all_mapped, Relaxed);
        for width in [Width::Bits32, Width::Bits64] {
            let cpu = self.capabilities.atomics_match_cpu || by_mail(&self.capabilities, width);
            self.routes.set_cpu_atomics(segment, width, all_mapped || cpu);
        }
        for pe in (0..members.size()).map(|rank| members.pe(rank)) {
            self.routes.peers[pe].open(segment, self.transports().mapped(segment, pe));
        }
    }
}

/// Whether the transport lacks atomics of this width, so that they are sent to the target's mailbox
/// and executed by its CPU.
pub(crate) fn by_mail(capabilities: &Capabilities, width: Width) -> bool {
    !capabilities.atomics(width).contains(AtomicOp::CompareSwap)
}

/// A job's transport, the shared-memory one beside it, and the segments attached to both.
pub(crate) struct Transports<'a> {
    pe: usize,
    pub(crate) main: &'a dyn Transport,
    nearby: Option<&'a dyn Transport>,
    attached: SpinMutex<[Option<Attached>; Segment::WINDOWS]>,
}

/// A segment, and whether each of the main and the nearby transport has attached it.
type Attached = (Segment, [bool; 2]);

impl Transports<'_> {
    /// Attaches to both transports. After an error the caller must still detach the segment, but only
    /// once the other members know of the error, because a transport may wait for them as it detaches.
    ///
    /// # Safety
    ///
    /// As for [`Transport::attach`], until the segment is detached or `self` is dropped.
    pub(crate) unsafe fn attach(
        &self,
        segment: &Segment,
        members: &mut dyn Bootstrap,
    ) -> Result<()> {
        // The second is called even if the first fails, since the other members wait in both.
        // SAFETY: the caller's promise is passed on, and `drop` detaches.
        let outcomes = [Some(self.main), self.nearby]
            .map(|transport| transport.map(|t| unsafe { t.attach(segment, members) }));
        let held = outcomes.map(|outcome| outcome == Some(Ok(())));
        self.attached.lock()[Segment::window_of(segment.start)] = Some((*segment, held));
        outcomes.into_iter().flatten().collect()
    }

    /// Detaches the segment that begins at `window`, if one does.
    pub(crate) fn detach(&self, window: usize) {
        let Some((segment, held)) = self.attached.lock()[window].take() else { return };
        for (transport, held) in [Some(self.main), self.nearby].into_iter().zip(held) {
            transport.filter(|_| held).inspect(|transport| transport.detach(&segment));
        }
    }

    fn mapped(&self, segment: &Segment, pe: usize) -> Option<NonNull<u8>> {
        if pe == self.pe {
            return segment.region.host;
        }
        self.nearby.and_then(|t| t.mapped(segment, pe)).or_else(|| self.main.mapped(segment, pe))
    }

    pub(crate) fn maps_all(&self, segment: &Segment, members: &dyn Bootstrap) -> bool {
        (0..members.size()).all(|rank| self.mapped(segment, members.pe(rank)).is_some())
    }
}

impl Drop for Transports<'_> {
    fn drop(&mut self) {
        (0..Segment::WINDOWS).rev().for_each(|window| self.detach(window));
    }
}

/// A segment that returns its region to the allocator when it is dropped.
struct OwnedSegment<'a> {
    segment: Segment,
    allocator: &'a dyn Allocator,
}

impl Drop for OwnedSegment<'_> {
    fn drop(&mut self) {
        // SAFETY: the region is this allocator's. `Memory` drops its transports first, and all
        // that borrowed the world is gone.
        unsafe { self.allocator.release(self.segment.region) }
    }
}
