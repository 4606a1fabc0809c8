//! The transport: its pool of queue sets, and its segments.

use std::fmt;
use std::net::Ipv6Addr;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use farput_core::{
    AtomicOp, AtomicSet, Bootstrap, Capabilities, Endpoint, Error, Region, Result, Segment,
    Transport,
};

use crate::connect::{self, PortInfo, agree, gather};
use crate::creator::Creator;
use crate::endpoint::{Pool, VerbsEndpoint};
use crate::error::ConnectError;
use crate::first_use::Acceptor;
use crate::keys::{Name, Registry, SegmentKeys, Target};
use crate::nic::Nic;
use crate::nic::device::Device;
use crate::nic::null::NullNic;
use crate::options::Options;
use crate::port::{Gid, Link, Port};
use crate::queue_set::{AtomicCounters, BLOCK, Counters, QueueSet};
use crate::search::{Found, Open, search};

/// About what a driver locks for one queue pair and its share of the completion queue.
const DRIVER_BYTES: usize = 64 << 10;

/// The [`Transport`] over InfiniBand or RoCE.
///
/// The first endpoint that it opens should be the world's own
/// ([`Parts::endpoint`](farput_core::Parts::endpoint)): that one also probes idle peers, so that a PE
/// which only waits learns of a cut link.
///
/// ```no_run
/// use farput_backend_ibverbs::{Options, Verbs};
///
/// let verbs = Verbs::connect(Options::default(), &mut farput_core::Solo)?;
/// println!("on {}", verbs.port());
/// # Ok::<(), farput_backend_ibverbs::ConnectError>(())
/// ```
pub struct Verbs {
    // The queue pairs are dropped first, which ends all that is in flight in either direction.
    _acceptor: Option<Acceptor>,
    pub(crate) pool: Pool,
    pub(crate) nic: Arc<dyn Nic>,
    port: Port,
    pub(crate) port_infos: Arc<[PortInfo]>,
    size: usize,
    /// Whether every PE's NIC has atomics.
    atomics: bool,
    /// How many queue sets have been made for kernels to post to.
    pub(crate) kernel_queue_sets: AtomicUsize,
    endpoints: AtomicU64,
    counters: Vec<Arc<AtomicCounters>>,
}

impl fmt::Debug for Verbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verbs").field("port", &self.port).finish_non_exhaustive()
    }
}

fn check(options: &Options) -> Result<()> {
    let rules = [
        (
            (1..=128).contains(&options.queue_pairs),
            "the number of queue pairs must be from 1 to 128",
        ),
        (options.service_level < 16, "the service level must be from 0 to 15"),
        (
            options.mtu.is_none_or(|mtu| mtu.is_power_of_two() && (256..=4096).contains(&mtu)),
            "the MTU must be 256, 512, 1024, 2048 or 4096",
        ),
    ];
    rules
        .into_iter()
        .try_for_each(|(holds, rule)| holds.then_some(()).ok_or(Error::Invalid { rule }))
}

impl Verbs {
    /// Opens a port and connects it to every PE's. If a port does not reach them all, the next is
    /// tried. All PEs call this together, and it fails on all if it fails on one.
    pub fn connect(options: Options, pes: &mut dyn Bootstrap) -> Result<Self, ConnectError> {
        let open = |port: &Port| Ok(Box::new(Device::open(port)?) as Box<dyn Nic>);
        Self::connect_among(Port::candidates(&options), &open, options, pes)
    }

    /// A transport whose NIC moves no data and completes everything at once. It is for measuring
    /// the CPU time that an operation costs apart from the NIC.
    pub fn with_null_nic(pes: &mut dyn Bootstrap) -> Result<Self, ConnectError> {
        let open = |_: &Port| Ok(Box::new(NullNic::default()) as Box<dyn Nic>);
        Self::connect_among(Ok(vec![null_port()]), &open, Options::default(), pes)
    }

    pub(crate) fn connect_among(
        ports: Result<Vec<Port>, ConnectError>,
        open: Open<'_>,
        options: Options,
        pes: &mut dyn Bootstrap,
    ) -> Result<Self, ConnectError> {
        let (pe, size) = (pes.rank(), pes.size());
        let ports = check(&options).map_err(ConnectError::from).and(ports);
        let locked = QueueSet::registered_bytes(size) + size * DRIVER_BYTES;
        let registry =
            Registry::new(options.queue_pairs.saturating_mul(locked), options.expected_bytes);
        let Found { queue_set: shared, acceptor, nic, port, port_infos } =
            search(ports, open, &options, &registry, pes)?;
        let queue_sets = (1..options.queue_pairs).map(|_| {
            let queue_set = connect::connect_queue_set(&*nic, &port, &port_infos, &options, pes)?;
            agree(pes, queue_set)
        });
        let queue_sets: Vec<QueueSet> =
            queue_sets.collect::<Result<_>>().map_err(|error| registry.explain(error, 0))?;
        let counters = queue_sets
            .iter()
            .chain([&shared])
            .map(|queue_set| queue_set.counters.clone())
            .collect();
        log::info!("PE {pe} uses {port}");
        Ok(Self {
            _acceptor: acceptor,
            pool: Pool {
                shared: Mutex::new(shared),
                spare: Mutex::new(queue_sets),
                registry,
                options,
                pe,
                creator: Creator::here(),
            },
            nic: nic.into(),
            port,
            size,
            atomics: port_infos.iter().all(|info| info.atomics == 1),
            port_infos,
            kernel_queue_sets: AtomicUsize::new(0),
            endpoints: AtomicU64::new(0),
            counters,
        })
    }

    /// The memory that each PE of a job of `pes` registers besides its segments: for each of
    /// [`Options::queue_pairs`], 2 MiB and 8 KiB a PE.
    pub fn staging_bytes(options: &Options, pes: usize) -> usize {
        options.queue_pairs * QueueSet::registered_bytes(pes)
    }

    /// The port in use, with its GID and MTU.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// What has been asked of the NIC so far.
    pub fn counters(&self) -> Counters {
        self.counters.iter().fold(Counters::default(), |sum, counters| counters.add_to(sum))
    }

    /// Lets puts and gets use `len` bytes of host memory in place, not through a copy. Peers get no
    /// access to it.
    ///
    /// # Safety
    ///
    /// The memory stays allocated, at the same pages, until the registration is dropped.
    pub unsafe fn register(&self, buffer: NonNull<u8>, len: usize) -> Result<Registration<'_>> {
        let region = Region::on_host(buffer, len);
        // SAFETY: the NIC touches it only for operations that name it, while it is allocated.
        let (_, keys) = unsafe { self.pool.registry.register(&*self.nic, &region, false, None) }?;
        let name = Name::Buffer { key: keys.local };
        self.pool.registry.insert(name, &region, keys, None);
        Ok(Registration { verbs: self, name })
    }
}

/// A buffer that the NIC may use in place. Complete the operations on it before dropping this.
#[derive(Debug)]
#[must_use = "the buffer is registered only until this is dropped"]
pub struct Registration<'a> {
    verbs: &'a Verbs,
    name: Name,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.verbs.pool.registry.remove(self.name);
    }
}

// SAFETY: only segments are registered for remote access, until they are detached. Nothing is mapped.
unsafe impl Transport for Verbs {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::MINIMAL;
        capabilities.fences = true;
        capabilities.max_transfer = BLOCK;
        if self.atomics {
            capabilities.atomics64 = AtomicSet::NONE
                .with(AtomicOp::Fetch)
                .with(AtomicOp::Add)
                .with(AtomicOp::CompareSwap);
        }
        capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(VerbsEndpoint::new(&self.pool, self.endpoints.fetch_add(1, Relaxed)))
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        let (start, region) = (segment.start, &segment.region);
        let gpu = self.pool.options.device_memory.as_deref();
        // SAFETY: the memory stays valid until it is detached or `self` is dropped, with the keys.
        let registered = unsafe { self.pool.registry.register(&*self.nic, region, true, gpu) };
        let mine = registered.as_ref().map(|(address, keys)| vec![[*address, keys.remote.into()]]);
        let offers: Vec<[u64; 2]> = gather(members, 1, mine.map_err(|error| *error))?;
        let mut window =
            SegmentKeys { start, on_device: region.host.is_none(), members: vec![None; self.size] };
        for (rank, [address, key]) in offers.into_iter().enumerate() {
            window.members[members.pe(rank)] = Some(Target { address, key: key as u32 });
        }
        self.pool.registry.insert(Name::Segment { start }, region, registered?.1, Some(window));
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        self.pool.registry.remove(Name::Segment { start: segment.start });
    }
}

/// The port of a NIC that is not real.
pub(crate) fn null_port() -> Port {
    Port {
        device: "none".into(),
        number: 1,
        active: true,
        link: Link::InfiniBand,
        mtu: 4096,
        rate: 0,
        gids: vec![Gid { index: 0, address: Ipv6Addr::LOCALHOST, roce_v2: false }],
        lid: 1,
        partitions: Vec::new(),
        needs_header: false,
        place: None,
    }
}
