//! Finding this machine's ports.

use std::net::Ipv6Addr;
use std::path::Path;

use rdma_sys::*;

use super::domain::{self, Owned};
use super::library::{self, verbs};
use super::zeroed;
use crate::error::ConnectError;
use crate::options::Options;
use crate::port::{self, Gid, Link, Partition, PciLocation, Port};

/// `IBV_LINK_LAYER_ETHERNET` and `IBV_QPF_GRH_REQUIRED`, which the bindings lack.
pub(crate) const ETHERNET: u8 = 2;
pub(crate) const HEADER_REQUIRED: u8 = 1;

impl Port {
    /// Every InfiniBand and RoCE port of this machine that this process may open.
    pub fn all() -> Vec<Self> {
        survey()
    }

    /// The port that [`Verbs::connect`](crate::Verbs::connect) tries first, with its GID and MTU.
    pub fn choose(options: &Options) -> Result<Self, ConnectError> {
        Self::candidates(options).map(|mut ports| ports.swap_remove(0))
    }

    /// The ports to try, in order.
    pub(crate) fn candidates(options: &Options) -> Result<Vec<Self>, ConnectError> {
        library::load().map_err(|why| ConnectError::NoPort(why.into()))?;
        let gpu = options.gpu_pci_address.as_ref().and_then(|address| {
            PciLocation::of(&Path::new("/sys/bus/pci/devices").join(address.to_lowercase()))
        });
        port::candidates(&survey(), options, gpu.as_ref()).map_err(ConnectError::NoPort)
    }
}

fn survey() -> Vec<Port> {
    let mut ports = Vec::new();
    for (name, context) in domain::open(|_| true) {
        match context.and_then(|context| Ok((domain::attributes(&context)?, context))) {
            Ok((attributes, context)) => ports.extend(
                (1..=attributes.phys_port_cnt)
                    .filter_map(|number| describe(&name, &context, number)),
            ),
            Err(error) => log::warn!("{name} is left out: {error}"),
        }
    }
    ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
    ports
}

fn describe(name: &str, context: &Owned<ibv_context>, number: u8) -> Option<Port> {
    // SAFETY: a plain structure, filled in from an open device.
    let port = unsafe {
        let mut port: ibv_port_attr = zeroed();
        // The exported call fills in the structure as far as `flags`, which is all that is used.
        ((verbs().ibv_query_port)(context.get(), number, (&raw mut port).cast()) == 0)
            .then_some(port)?
    };
    let folder = Path::new("/sys/class/infiniband").join(name);
    let read = |file: &str| {
        std::fs::read_to_string(folder.join(format!("ports/{number}/{file}"))).unwrap_or_default()
    };
    let gid = |index: u8| {
        let mut gid = ibv_gid { raw: [0; 16] };
        // SAFETY: the device is open, and any bytes are a GID. An empty entry stays zero.
        let address = Ipv6Addr::from(unsafe {
            (verbs().ibv_query_gid)(context.get(), number, index.into(), &mut gid);
            gid.raw
        });
        // InfiniBand's unused entries keep the subnet's prefix.
        let used = address.to_bits() as u64 != 0
            || port.link_layer == ETHERNET && !address.is_unspecified();
        used.then(|| Gid {
            index,
            address,
            roce_v2: read(&format!("gid_attrs/types/{index}")).contains("v2"),
        })
    };
    let partition = |index: u16| {
        let mut key = 0;
        // SAFETY: the device is open. An entry that cannot be read stays zero, like an empty one.
        unsafe { (verbs().ibv_query_pkey)(context.get(), number, index.into(), &mut key) };
        let key = u16::from_be(key);
        (key & !Partition::FULL_MEMBER != 0).then_some(Partition { index, key })
    };
    let partitions = if port.link_layer == ETHERNET { 0 } else { port.pkey_tbl_len };
    // As in "100 Gb/sec (4X EDR)".
    let rate = read("rate").split([' ', '.']).next().and_then(|rate| rate.parse().ok());
    Some(Port {
        device: name.into(),
        number,
        active: port.state == ibv_port_state::IBV_PORT_ACTIVE,
        link: if port.link_layer == ETHERNET { Link::Ethernet } else { Link::InfiniBand },
        mtu: 128 << port.active_mtu,
        rate: rate.unwrap_or(0),
        gids: (0..=u8::MAX).take(port.gid_tbl_len as usize).filter_map(gid).collect(),
        lid: port.lid,
        partitions: (0..partitions).filter_map(partition).collect(),
        needs_header: port.flags & HEADER_REQUIRED != 0,
        place: PciLocation::of(&folder.join("device")),
    })
}
