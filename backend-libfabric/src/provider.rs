//! Asking libfabric what its providers can do, and choosing one.

use std::ffi::{CStr, c_char, c_int};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::ptr::{self, NonNull};

use crate::Options;
use crate::library::{Library, contained};
use crate::sys::*;

/// The registration rules that this crate can follow. A provider keeps those that it needs.
const MR_MODES: c_int =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;

/// What matters about a provider, and `fi_getinfo` does not say. The defaults are safe for any.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traits {
    /// Its NIC moves data without the kernel.
    pub(crate) is_rdma: bool,
    /// Its NIC executes atomics, so they need no driver call even in a GPU's memory.
    pub(crate) has_nic_atomics: bool,
    /// An aligned write of up to 8 bytes lands all at once, and only once. Elsewhere a store must be
    /// an atomic write: `tcp` copies whatever part has arrived, and EFA may deliver a write twice.
    pub(crate) writes_words_whole: bool,
    /// Closing an endpoint ends all use of its operations' buffers. With `shm` it does not, because
    /// the target reads and writes them itself.
    pub(crate) closing_frees_buffers: bool,
    /// It hands peers on the same machine to `shm`, unless it is told not to.
    pub(crate) delegates_to_shm: bool,
    /// An endpoint's operations complete in order even across peers, so that one stalled peer would
    /// hold up the others.
    pub(crate) needs_endpoint_per_peer: bool,
    /// Endpoints in one process use each other's mappings, so one crashes when another closes early.
    pub(crate) needs_process_per_pe: bool,
    /// An atomic without a result must be sent as one with. In 1.x, `shm` frees the buffer of such an
    /// atomic twice when it is asked for `FI_DELIVERY_COMPLETE`.
    pub(crate) atomics_must_fetch: bool,
    /// It claims atomics with a result, but they are broken. Before 2.5, `ofi_rxd` completes them
    /// before the result has come, and then crashes.
    pub(crate) fetching_is_broken: bool,
}

impl Traits {
    fn of(name: &str, library: u32) -> Self {
        let sockets = Self { closing_frees_buffers: true, ..Self::default() };
        let rdma = Self { is_rdma: true, ..sockets };
        let traits = match name.split_once(';').unwrap_or((name, "")) {
            ("efa", _) => Self { delegates_to_shm: true, ..rdma },
            ("cxi", _) => Self { has_nic_atomics: true, writes_words_whole: true, ..rdma },
            ("verbs", layer) => Self { writes_words_whole: layer == "ofi_rxm", ..rdma },
            ("opx" | "psm2" | "gni", _) => Self { closing_frees_buffers: false, ..rdma },
            ("tcp" | "net" | "udp", _) => sockets,
            ("shm", _) => Self {
                needs_endpoint_per_peer: true,
                needs_process_per_pe: true,
                atomics_must_fetch: library < version(2, 0),
                ..Self::default()
            },
            _ => Self::default(),
        };
        Self { fetching_is_broken: name.ends_with("ofi_rxd") && library < version(2, 5), ..traits }
    }
}

/// One provider on one NIC or network interface: an owned `fi_info`.
pub struct Provider {
    pub(crate) library: Library,
    info: NonNull<fi_info>,
}

// SAFETY: the record is owned, and nothing writes to it once it has been returned.
unsafe impl Send for Provider {}
// SAFETY: as for `Send`.
unsafe impl Sync for Provider {}

impl Drop for Provider {
    fn drop(&mut self) {
        // SAFETY: the record came from this library, and is owned.
        unsafe { (self.library.freeinfo)(self.info.as_ptr()) };
    }
}

macro_rules! attributes {
    ($($name:ident: $type:ty),*) => {$(
        pub(crate) fn $name(&self) -> &$type {
            // SAFETY: libfabric allocates these with the record, and frees them with it.
            unsafe { &*self.info().$name }
        }
    )*};
}

impl Provider {
    /// The provider that [`Libfabric::connect`](crate::Libfabric::connect) would use on this PE, or
    /// why there is none. The first call loads libfabric.
    pub fn choose(options: &Options) -> Result<Self, String> {
        Self::choose_from(Library::get()?, options)
    }

    pub(crate) fn choose_from(library: Library, options: &Options) -> Result<Self, String> {
        // A provider reports only the features that it is asked for, and only if it has them all.
        let wishes = [(FI_ATOMIC, FI_ORDER_WAW), (FI_ATOMIC, 0), (0, FI_ORDER_WAW), (0, 0)];
        let ask = |(caps, order)| Self::offers(library, options, caps, order);
        let mut offers: Vec<Self> = contained(|| wishes.into_iter().flat_map(ask).collect());
        let mut keep = |is_usable: &dyn Fn(&Self) -> bool, otherwise: &str| {
            offers.retain(is_usable);
            if !offers.is_empty() {
                return Ok(());
            }
            let filter = options.provider.clone().or(std::env::var("FI_PROVIDER").ok());
            let among = filter.map(|names| format!(" among {names:?} (FI_PROVIDER)"));
            let (version, among) = (library.version(), among.unwrap_or_default());
            Err(format!("libfabric {version} has no provider{among} {otherwise}"))
        };
        let is_named = |it: &Self| options.provider.as_ref().is_none_or(|name| it.is(name));
        keep(
            &|it| is_named(it) && (it.has(FI_ATOMIC) || it.traits().writes_words_whole),
            if options.gpu.is_some() {
                "that reaches GPU memory: set FARPUT_HEAP=host"
            } else {
                "with reliable RMA on this machine: `fi_info -c FI_RMA -t FI_EP_RDM` lists them"
            },
        )?;
        keep(
            &|it| options.gpu.is_none() || it.is_rdma(),
            "whose NIC reaches GPU memory: set FARPUT_HEAP=host",
        )?;
        keep(&|it| !options.spans_machines || !it.is("shm"), "that leaves this machine")?;
        keep(
            &|it| options.nics.is_empty() || options.nics.iter().any(|nic| it.is_on(nic)),
            &format!("on {} (FARPUT_NIC): `fi_info` lists the domains", options.nics.join(" or ")),
        )?;
        // The sort is stable, so the offer with the most features stays first for each NIC.
        offers.sort_by_key(|it| it.rank(options));
        let (name, rank) = (offers[0].name().to_owned(), offers[0].rank(options));
        let mut nics = std::collections::BTreeSet::new();
        offers.retain(|it| {
            it.name() == name && it.rank(options) == rank && nics.insert(it.nic().to_owned())
        });
        let turn = if offers[0].is_rdma() { options.turn % offers.len() } else { 0 };
        Ok(offers.swap_remove(turn))
    }

    /// All that libfabric offers with these extra capabilities and this order.
    fn offers(library: Library, options: &Options, caps: u64, order: u64) -> Vec<Self> {
        // SAFETY: it takes null or a valid record, and returns null or an owned one.
        let copy = |info| NonNull::new(unsafe { (library.dupinfo)(info) });
        let Some(hints) = copy(ptr::null()).map(|info| Self { library, info }) else {
            return Vec::new();
        };
        let (hmem, mr_hmem) = if options.gpu.is_some() { (FI_HMEM, FI_MR_HMEM) } else { (0, 0) };
        let (mut list, mut offers) = (ptr::null_mut(), Vec::new());
        // SAFETY: `hints` is a fresh record with all its attributes, and `list` is freed once.
        unsafe {
            let info = &mut *hints.info.as_ptr();
            info.caps = FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
            info.caps |= caps | hmem;
            info.mode = FI_CONTEXT | FI_CONTEXT2;
            (*info.ep_attr).r#type = FI_EP_RDM;
            (*info.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
            ((*info.tx_attr).msg_order, (*info.rx_attr).msg_order) = (order, order);
            let domain = &mut *info.domain_attr;
            (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_ENABLED);
            // Otherwise some providers start a thread, where the job has one for this already.
            domain.data_progress = FI_PROGRESS_MANUAL;
            domain.mr_mode = MR_MODES | mr_hmem;
            let (interface, none) = (library.interface(), ptr::null());
            if (library.getinfo)(interface, none, none, 0, info, &mut list) == 0 {
                let all = std::iter::successors(list.as_ref(), |info| info.next.as_ref());
                offers.extend(all.filter_map(|info| copy(info)).map(|info| Self { library, info }));
                (library.freeinfo)(list);
            }
        }
        offers
    }

    /// Lower is better. Reliability in software (`ofi_rxd`) is the slowest kind of either class.
    fn rank(&self, options: &Options) -> impl Ord + use<> {
        let place = ["tcp", "net", "shm"].iter().position(|name| self.is(name));
        let address = self.address().filter(|_| !self.is_rdma());
        let liked = options.addresses.iter().position(|&liked| Some(liked) == address);
        let is_unwanted = address.is_some_and(|it| it.is_loopback() == options.spans_machines);
        let (place, liked) = (place.unwrap_or(usize::MAX), liked.unwrap_or(usize::MAX));
        (!self.is_rdma(), self.name().ends_with("ofi_rxd"), place, liked, is_unwanted)
    }

    fn is(&self, name: &str) -> bool {
        self.name().split(';').next().is_some_and(|core| core.eq_ignore_ascii_case(name))
    }

    /// EFA's domains are named like `rdmap0s6-rdm`, and users name the device.
    fn is_on(&self, nic: &str) -> bool {
        self.nic().strip_prefix(nic).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    }

    fn address(&self) -> Option<IpAddr> {
        let address = NonNull::new(self.info().src_addr)?;
        // SAFETY: the format says what the address is.
        unsafe {
            match self.info().addr_format {
                FI_SOCKADDR_IN => {
                    let bits = address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                    Some(Ipv4Addr::from(bits.to_ne_bytes()).into())
                }
                FI_SOCKADDR_IN6 => Some(
                    address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into(),
                ),
                _ => None,
            }
        }
    }

    pub(crate) fn as_ptr(&self) -> *mut fi_info {
        self.info.as_ptr()
    }

    pub(crate) fn info(&self) -> &fi_info {
        // SAFETY: the record is owned.
        unsafe { self.info.as_ref() }
    }

    attributes!(tx_attr: fi_tx_attr, rx_attr: fi_rx_attr, ep_attr: fi_ep_attr);
    attributes!(domain_attr: fi_domain_attr, fabric_attr: fi_fabric_attr);

    fn text(&self, text: *const c_char) -> &str {
        // SAFETY: it is null or a string that this record owns.
        (!text.is_null())
            .then(|| unsafe { CStr::from_ptr(text) }.to_str().ok())
            .flatten()
            .unwrap_or("")
    }

    /// Its name, followed by that of any layer above it, such as `tcp;ofi_rxm`.
    pub fn name(&self) -> &str {
        self.text(self.fabric_attr().prov_name)
    }

    /// The NIC or network interface, which libfabric calls a domain.
    pub fn nic(&self) -> &str {
        self.text(self.domain_attr().name)
    }

    /// The version of libfabric, such as `2.6`.
    pub fn library_version(&self) -> String {
        self.library.version()
    }

    /// Whether its NIC moves data without the kernel, as on EFA, Slingshot and InfiniBand.
    pub fn is_rdma(&self) -> bool {
        self.traits().is_rdma
    }

    pub(crate) fn traits(&self) -> Traits {
        Traits::of(self.name(), self.library.version)
    }

    pub(crate) fn has(&self, capability: u64) -> bool {
        self.info().caps & capability != 0
    }

    /// Whether it needs this `FI_MR_` rule followed.
    pub(crate) fn needs(&self, mr_mode: c_int) -> bool {
        self.domain_attr().mr_mode & mr_mode != 0
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name(), self.nic())?;
        self.address().map_or(Ok(()), |address| write!(f, " ({address})"))
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
