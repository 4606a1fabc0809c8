//! Symmetric segments in the memory of one machine's GPUs.

mod copy;
mod endpoint;
mod host_atomics;
pub(crate) mod reduce;
mod transport;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use farput_core::checks::require;
use farput_core::{Awaited, Bootstrap, Error, Region, Result, Segment};
use host_atomics::HostAtomics;

use self::reduce::Reducing;
use crate::sharing::whole::PeerMappings;
use crate::worker::Worker;
use crate::{EvenHeaps, Platform, locked};

pub(crate) const NO_PEER_ATOMICS: Error = Error::Unsupported {
    what: "an atomic on device memory, between GPUs that lack native peer atomics (as over PCIe),",
    remedy: "use signals that set, keep such words in host memory, or set FARPUT_HEAP=host",
};

/// How a GPU reaches the members' parts of a device segment.
#[derive(Clone, Debug)]
pub struct DevicePeers {
    /// By PE, this GPU's address for its part, or 0. PEs past the end are not members.
    pub addresses: Vec<u64>,
    /// Whether different GPUs' atomics on the segment are atomic with respect to each other.
    pub has_atomics: bool,
}

#[derive(Debug)]
struct Attached {
    segment: Segment,
    peers: DevicePeers,
    /// Whichever of these two is set keeps the addresses valid.
    even: Option<Arc<EvenHeaps>>,
    _whole: Option<PeerMappings>,
}

#[derive(Debug, Default)]
struct State {
    platform: OnceLock<Arc<dyn Platform>>,
    attached: RwLock<Vec<Attached>>,
    /// Heaps that are mapped already, and yet to be attached.
    offered: Mutex<Option<Arc<EvenHeaps>>>,
    /// If the kernel could not be loaded, everything but atomics still works.
    atomics: OnceLock<Result<Arc<HostAtomics>>>,
    reducing: OnceLock<Option<Arc<Reducing>>>,
    /// Whether calls may have deadlines. Any driver call can block behind running kernels, so a
    /// worker thread then makes the driver calls.
    has_deadlines: AtomicBool,
    worker: OnceLock<Result<Worker>>,
}

/// A [`Transport`](farput_core::Transport) for device segments whose PEs are all on one machine. Host segments are left to a
/// shared-memory transport beside it.
///
/// Kernels reach these segments with loads, stores and the GPU's atomics. Host puts and gets are
/// copies by the driver, and each host atomic is a kernel of one thread, since all atomics on a word
/// must be the GPU's. A PE must outlive other processes' use of its memory. A clone is another
/// handle to the same segments.
#[derive(Clone, Debug)]
pub struct DeviceHeap {
    state: Arc<State>,
    /// This PE's machine, if the transport is used alongside a network transport.
    machine: Option<u64>,
}

impl DeviceHeap {
    /// A transport with nothing attached.
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        let heap = Self::unopened(None);
        heap.use_platform(&platform);
        heap
    }

    /// A transport that only maps memory for kernels, alongside a network transport that reaches
    /// every PE and executes every atomic. It maps the PEs that give the same `machine`, where it
    /// can.
    pub fn nearby(platform: Arc<dyn Platform>, machine: u64) -> Self {
        Self { machine: Some(machine), ..Self::new(platform) }
    }

    /// A transport that has no GPU until [`use_platform`](Self::use_platform), for a job that may
    /// never need one. With a `machine` it is like [`nearby`](Self::nearby), and without one like
    /// [`new`](Self::new).
    pub fn unopened(machine: Option<u64>) -> Self {
        Self { state: Arc::default(), machine }
    }

    /// Names the GPU, before a device segment is attached. Only the first call counts.
    pub fn use_platform(&self, platform: &Arc<dyn Platform>) {
        self.state.platform.get_or_init(|| platform.clone());
    }

    /// Says that the next segment to be attached may be one of `heaps`.
    pub fn offer(&self, heaps: &Arc<EvenHeaps>) {
        *locked(&self.state.offered) = Some(heaps.clone());
    }

    /// How this GPU reaches the attached segment that begins at the offset `start`.
    pub fn peers(&self, start: u64) -> Option<DevicePeers> {
        let attached = self.attached();
        attached.iter().find(|one| one.segment.start == start).map(|one| one.peers.clone())
    }

    /// This GPU's address for each PE's heap, once that is attached: 0 if it is not mapped.
    pub fn addresses(&self) -> Option<Vec<u64>> {
        self.peers_of_heap().map(|peers| peers.addresses)
    }

    /// Whether every GPU has native atomics on the heaps that it maps. It is the same on all PEs.
    pub fn has_peer_atomics(&self) -> bool {
        self.peers_of_heap().is_some_and(|peers| peers.has_atomics)
    }

    fn peers_of_heap(&self) -> Option<DevicePeers> {
        // A world's heap starts at its second window of symmetric offsets.
        self.peers(Segment::new(1, Region::on_device(0, 0)).start)
    }

    /// Whether a network transport, and not the GPU, executes atomics on these segments.
    pub fn is_nearby(&self) -> bool {
        self.machine.is_some()
    }

    fn platform(&self) -> Result<&Arc<dyn Platform>> {
        self.state.platform.get().ok_or(Error::Invalid { rule: "device memory needs a GPU" })
    }

    fn worker(&self) -> Result<Option<&Worker>> {
        let worker = || self.state.worker.get_or_init(|| Worker::start("farput-copy"));
        let is_needed = self.state.has_deadlines.load(Relaxed) && self.platform()?.may_block();
        let worker = is_needed.then(worker);
        worker.map(|worker| worker.as_ref().map_err(|&error| error)).transpose()
    }

    /// The segments stay attached while this is held.
    fn attached(&self) -> RwLockReadGuard<'_, Vec<Attached>> {
        self.state.attached.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn change_attached(&self) -> RwLockWriteGuard<'_, Vec<Attached>> {
        self.state.attached.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs driver calls that concern `pe`, and stops waiting for them after `limit`.
    fn within(
        &self,
        limit: Option<Duration>,
        pe: usize,
        calls: impl FnOnce() -> Result<bool> + Send + 'static,
    ) -> Result<bool> {
        let (Some(worker), Some(after)) = (self.worker()?, limit) else { return calls() };
        worker.run(calls).recv_timeout(after).map_err(|error| match error {
            RecvTimeoutError::Timeout => {
                Error::Timeout { awaited: Awaited::Completion { pe }, after }
            }
            RecvTimeoutError::Disconnected => Error::Stopped,
        })?
    }

    fn load_atomics(&self, platform: &Arc<dyn Platform>) -> Result<Arc<HostAtomics>> {
        require(!self.is_nearby(), "beside a network, only the network has atomics")?;
        HostAtomics::new(platform, platform.clone().atomic_unit()?)
    }

    /// Opens the members' parts of a whole allocation.
    fn open_whole(&self, own: u64, members: &mut dyn Bootstrap) -> Result<PeerMappings> {
        let platform = self.platform()?;
        let rule = "a DeviceHeap must have the platform whose memory the heap is";
        let own = require(platform.owns(own), rule).map(|()| own);
        let peers = PeerMappings::open(platform, own, self.machine.unwrap_or(0), members)?;
        // With a network transport, a peer that the GPU cannot open is no error: the network
        // reaches it.
        own.and(peers.refusal.filter(|_| !self.is_nearby()).map_or(Ok(peers), Err))
    }
}

/// This GPU's address for a range on `pe`, and whether it may execute atomics there.
fn locate(attached: &[Attached], pe: usize, offset: u64, len: usize) -> Result<(u64, bool)> {
    let window = Segment::window_of(offset);
    let found = attached.iter().find(|one| one.segment.windows().contains(&window));
    let start = found.and_then(|one| one.peers.addresses.get(pe)).filter(|&&start| start != 0);
    let (Attached { segment, peers, even, .. }, start) =
        found.zip(start).ok_or(Error::Unsupported {
            what: "a device heap without shared memory between all PEs",
            remedy: "set FARPUT_HEAP=host",
        })?;
    let within = offset - segment.start;
    if even.as_ref().is_some_and(|heaps| !heaps.holds(within, len)) {
        return Err(Error::Unsupported {
            what: "reaching a part of the device heap that has never been allocated",
            remedy: "keep within the array",
        });
    }
    Ok((start + within, peers.has_atomics))
}
