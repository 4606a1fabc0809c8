//! The [`Transport`] and its [`Endpoint`]s.

use std::ops::Range;
use std::sync::{Mutex, TryLockError};

use bytemuck::{Pod, Zeroable};
use farput_core::{
    Bootstrap, Capabilities, Completion, Endpoint, Error, Operation, Peers, Result, Segment, Start,
    Ticket, Transport, Width,
};
use farput_os::descriptor::{self, StandardHeld, fork_depth};
use farput_os::error::cannot_start;

use crate::engine::Engine;
use crate::port::Target;
use crate::raw::Domain;
use crate::sys::{FI_ORDER_WAW, FI_PROGRESS_AUTO};
use crate::{Options, Provider, atomics, lock, staging};

/// What one PE's provider can do. The job declares what all have in common.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Abilities {
    /// The provider's name, or zeros if this PE has none.
    provider: [u8; 32],
    /// This PE's process, if it must be the only PE there, or else 0.
    process: u32,
    address_format: u32,
    max_transfer: u32,
    orders_writes: u32,
    needs_progress: u32,
    atomics32: u32,
    atomics64: u32,
}

impl Abilities {
    fn of(domain: &Domain, options: &Options) -> Result<Self> {
        let (provider, mut name) = (domain.provider(), [0; 32]);
        let (endpoint, attributes, traits) =
            (provider.ep_attr(), provider.domain_attr(), provider.traits());
        if !traits.writes_words_whole && !atomics::has_atomic_stores(domain) {
            return Err(Error::Unsupported {
                what: "a libfabric provider that cannot write a word all at once",
                remedy: "choose another with FI_PROVIDER",
            });
        }
        name.iter_mut().zip(provider.name().bytes()).for_each(|(to, byte)| *to = byte);
        let max_transfer = endpoint.max_msg_size.min(staging::LARGEST);
        let order = provider.tx_attr().msg_order & provider.rx_attr().msg_order;
        let progress = [attributes.data_progress, attributes.control_progress];
        // Atomics in software reach a GPU's memory by driver calls, which a waiting kernel can block.
        let has_atomics =
            (options.gpu.is_none() || traits.has_nic_atomics) && !traits.fetching_is_broken;
        let atomics = |width| if has_atomics { atomics::supported(domain, width) } else { 0 };
        Ok(Self {
            provider: name,
            process: if traits.needs_process_per_pe { std::process::id() } else { 0 },
            address_format: provider.info().addr_format,
            max_transfer: max_transfer as u32,
            orders_writes: (order & FI_ORDER_WAW != 0
                && endpoint.max_order_waw_size >= max_transfer)
                .into(),
            needs_progress: (progress != [FI_PROGRESS_AUTO; 2]).into(),
            atomics32: atomics(Width::Bits32),
            atomics64: atomics(Width::Bits64),
        })
    }

    fn common(all: &[Self]) -> Result<Capabilities> {
        if let Some(pe) = all.iter().position(|it| it.provider == [0; 32]) {
            return Err(Error::FailedElsewhere { pe });
        }
        let kind = |it: &Self| (it.provider, it.address_format);
        if let Some(pe) = all.iter().position(|it| kind(it) != kind(&all[0])) {
            let [first, other] = [all[0], all[pe]].map(|it| {
                let name = String::from_utf8_lossy(&it.provider);
                format!("{} with address format {}", name.trim_end_matches('\0'), it.address_format)
            });
            return Err(cannot_start(format!(
                "PE 0 has chosen the libfabric provider {first}, but PE {pe} has {other}: \
                 give all PEs the same FI_PROVIDER, and interfaces of the same IP version"
            )));
        }
        let mut processes = std::collections::BTreeSet::new();
        if all.iter().any(|it| it.process != 0 && !processes.insert(it.process)) {
            return Err(Error::Unsupported {
                what: "libfabric's shm provider between PEs that are threads of one process",
                remedy: "start the PEs as processes, or use the ipc backend",
            });
        }
        let shared = |bits: fn(&Self) -> u32| all.iter().map(bits).fold(u32::MAX, |a, b| a & b);
        let mut capabilities = Capabilities::MINIMAL;
        capabilities.fences = shared(|it| it.orders_writes) == 1;
        capabilities.max_transfer =
            all.iter().map(|it| it.max_transfer).min().unwrap_or(0) as usize;
        capabilities.atomics32 = atomics::to_set(shared(|it| it.atomics32));
        capabilities.atomics64 = atomics::to_set(shared(|it| it.atomics64));
        capabilities.target_progress = all.iter().any(|it| it.needs_progress == 1);
        Ok(capabilities)
    }
}

/// Gives each member's `mine`, where one that has an error gives zeros. Then it returns that error.
fn gather<T: Pod>(members: &mut dyn Bootstrap, mine: Result<T>) -> Result<Vec<T>> {
    let mut all = vec![T::zeroed(); members.size()];
    let sent = mine.unwrap_or(T::zeroed());
    let gathered =
        members.all_gather(bytemuck::bytes_of(&sent), bytemuck::cast_slice_mut(&mut all));
    mine.and(gathered).map(|()| all)
}

/// The [`Transport`] over a provider of libfabric.
///
/// ```no_run
/// use farput_backend_libfabric::{Libfabric, Options};
///
/// let transport = Libfabric::connect(&Options::default(), &mut farput_core::Solo)?;
/// println!("over {}", transport.provider());
/// # Ok::<(), farput_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Libfabric {
    engine: Mutex<Engine>,
    capabilities: Capabilities,
    provider: String,
    is_rdma: bool,
    pes: usize,
    fork_depth: u32,
    /// Providers open sockets whenever a peer connects.
    _standard_descriptors: StandardHeld,
}

impl Libfabric {
    /// Opens the provider that [`Provider::choose`] gives. All PEs call this together, and it fails
    /// on all if it fails on one.
    pub fn connect(options: &Options, pes: &mut dyn Bootstrap) -> Result<Self> {
        Self::connect_to(Provider::choose(options), options, pes)
    }

    pub(crate) fn connect_to(
        provider: Result<Provider, String>,
        options: &Options,
        pes: &mut dyn Bootstrap,
    ) -> Result<Self> {
        let (pe, size) = (pes.rank(), pes.size());
        let domain = provider.map_err(cannot_start).and_then(|provider| {
            // Over sockets, each peer may have a connection in each direction on two lanes.
            descriptor::make_room(if provider.is_rdma() { 32 } else { 32 + 4 * size })?;
            Domain::open(provider)
        });
        let mine = domain.as_deref().map_err(|error| *error);
        let all = gather(pes, mine.and_then(|domain| Abilities::of(domain, options)))?;
        let (capabilities, domain) = (Abilities::common(&all)?, domain?);
        let (provider, is_rdma) = (domain.provider().to_string(), domain.provider().is_rdma());
        log::info!("PE {pe} uses {provider}, with {capabilities:?}");
        Ok(Self {
            engine: Mutex::new(Engine::new(domain, pe, size, options)),
            capabilities,
            provider,
            is_rdma,
            pes: size,
            fork_depth: fork_depth(),
            _standard_descriptors: descriptor::hold_standard(),
        })
    }

    /// The provider and the NIC in use, such as `efa on rdmap0s6-rdm`.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// See [`Provider::is_rdma`]. Such a provider pins the memory of the segments.
    pub fn is_rdma(&self) -> bool {
        self.is_rdma
    }

    /// A forked child shares its parent's connections, so it must leave libfabric alone. No provider
    /// touches the child's memory.
    fn is_forked(&self) -> bool {
        fork_depth() != self.fork_depth
    }
}

// SAFETY: only segments are registered for peers, and `detach` closes the endpoint that serves one.
// Nothing is mapped.
unsafe impl Transport for Libfabric {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(Client { transport: self, number: lock(&self.engine).open_account() })
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        // SAFETY: the memory stays valid until it is detached or the engine is dropped.
        let mine = unsafe { lock(&self.engine).attach(segment) };
        // The gather may go through this transport, so the lock is not held meanwhile.
        let offers = gather(members, mine).inspect_err(|_| self.detach(segment))?;
        let mut targets = vec![Target::zeroed(); self.pes];
        for (rank, offer) in offers.into_iter().enumerate() {
            targets[members.pe(rank)] = offer;
        }
        lock(&self.engine).set_targets(segment, targets);
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        if !self.is_forked() {
            lock(&self.engine).detach(segment);
        }
    }
}

/// A farput endpoint: an account with the engine.
struct Client<'a> {
    transport: &'a Libfabric,
    number: usize,
}

// SAFETY: a buffer is touched only while a request names it. `test` waits for those, `release_buffer`
// and `abandon` return true only once none does, and `drop` abandons everything.
unsafe impl Endpoint for Client<'_> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        // SAFETY: the caller's promise is passed on.
        unsafe { lock(&self.transport.engine).start(self.number, operation) }
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool> {
        if self.transport.is_forked() {
            return Err(Error::Stopped);
        }
        lock(&self.transport.engine).test(self.number, peers, ticket, level)
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        self.transport.is_forked() || lock(&self.transport.engine).abandon(self.number, peers)
    }

    fn release_buffer(&mut self, addresses: Range<usize>) -> bool {
        lock(&self.transport.engine).release_buffer(self.number, &addresses)
    }

    fn fence(&mut self, _: Peers) -> Result<()> {
        lock(&self.transport.engine).fence(self.number);
        Ok(())
    }

    fn progress(&mut self) -> Result<()> {
        match self.transport.engine.try_lock() {
            _ if self.transport.is_forked() => Err(Error::Stopped),
            Ok(mut engine) => engine.progress(self.number),
            Err(TryLockError::Poisoned(_)) => Err(Error::Stopped),
            // Whoever holds the lock is at work already, and the caller will poll again.
            Err(TryLockError::WouldBlock) => Ok(()),
        }
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        while !self.abandon(Peers::All) {
            std::thread::yield_now();
        }
        if !self.transport.is_forked() {
            lock(&self.transport.engine).close_account(self.number);
        }
    }
}
