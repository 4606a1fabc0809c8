//! Describing ports, and choosing a port, a GID and an MTU.

use std::cmp::Reverse;
use std::fmt;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use crate::options::Options;

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// An InfiniBand fabric.
    InfiniBand,
    /// Ethernet, and so RoCE.
    Ethernet,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "RoCE",
        })
    }
}

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the port's table.
    pub index: u8,
    /// The address. On RoCE v2 it is an IP address, and an IPv4 one is mapped.
    pub address: Ipv6Addr,
    /// Whether it is for RoCE v2, which IP routers carry.
    pub roce_v2: bool,
}

impl Gid {
    /// Lower is better: routable before link-local, and IPv4, which RoCE fabrics mostly route, first.
    fn rank(&self) -> u8 {
        match self.address.to_ipv4_mapped() {
            _ if !self.roce_v2 => 4,
            Some(v4) if !v4.is_link_local() => 0,
            None if !self.address.is_unicast_link_local() => 1,
            Some(_) => 2,
            None => 3,
        }
    }
}

/// The "floating" LID by which InfiniBand routers reach a port from other subnets, if its GID has one.
pub(crate) fn router_lid(gid: [u8; 16]) -> Option<u16> {
    Some(u16::from_be_bytes([gid[4], gid[5]])).filter(|&lid| lid != 0)
}

/// An entry of an InfiniBand port's table of partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Partition {
    pub(crate) index: u16,
    pub(crate) key: u16,
}

impl Partition {
    /// The bit of a key that says full membership. Two limited members cannot talk to each other.
    pub(crate) const FULL_MEMBER: u16 = 0x8000;
    /// Full membership of the default partition.
    const USUAL: u16 = 0xffff;
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.roce_v2 { ", RoCE v2" } else { "" };
        write!(f, "GID {} ({}{kind})", self.index, self.address.to_canonical())
    }
}

/// A port of a NIC.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The NIC's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// Whether it is up and can carry traffic.
    pub active: bool,
    /// What it is plugged into.
    pub link: Link,
    /// Its largest packet, in bytes.
    pub mtu: usize,
    /// Its speed in Gbit/s, or 0 if that is unknown.
    pub rate: u32,
    /// Its addresses. A port from [`Port::choose`] has only the chosen one.
    pub gids: Vec<Gid>,
    pub(crate) lid: u16,
    /// None on RoCE. A chosen port has only the one to use.
    pub(crate) partitions: Vec<Partition>,
    /// Whether even packets within the subnet need a global header.
    pub(crate) needs_header: bool,
    pub(crate) place: Option<PciLocation>,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, number, link, mtu, .. } = self;
        let state = if self.active { "up" } else { "down" };
        write!(f, "{device}:{number}, {link}, {state}, MTU {mtu}")?;
        self.gids.iter().try_for_each(|gid| write!(f, ", {gid}"))?;
        let mut unusual = self.partitions.iter().filter(|known| known.key != Partition::USUAL);
        unusual.try_for_each(|partition| write!(f, ", partition key {:#06x}", partition.key))
    }
}

/// Where a device hangs in the PCI tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PciLocation {
    pub(crate) path: PathBuf,
    pub(crate) numa_node: Option<u32>,
}

impl PciLocation {
    /// From a link to the device's folder in sysfs.
    pub(crate) fn of(link: &Path) -> Option<Self> {
        let path = link.canonicalize().ok()?;
        let node = std::fs::read_to_string(path.join("numa_node")).unwrap_or_default();
        Some(Self { path, numa_node: node.trim().parse().ok() })
    }

    /// Higher is nearer: the more bridges two devices share, the less their traffic crosses.
    fn nearness(&self, other: &Self) -> (usize, bool) {
        let shared = self.path.iter().zip(&other.path).take_while(|(a, b)| a == b).count();
        (shared, self.numa_node.is_some() && self.numa_node == other.numa_node)
    }
}

impl Port {
    fn is_named(&self, (device, number): &(String, Option<u8>)) -> bool {
        self.device.eq_ignore_ascii_case(device) && number.is_none_or(|n| n == self.number)
    }

    /// This port with the GID, the partition and the MTU to use, or why it cannot be used.
    fn configure(&self, options: &Options) -> Result<Self, String> {
        let refusal = |why: String| Err(format!("{self} {why}"));
        if !self.active {
            return refusal(
                "cannot be used: check its cable and, on InfiniBand, the subnet manager".into(),
            );
        }
        let gid = match options.gid_index {
            Some(index) => self.gids.iter().find(|gid| gid.index == index),
            // The subnet manager puts the address for routers at index 1.
            None if self.link == Link::InfiniBand => {
                let routed =
                    |gid: &&Gid| gid.index == 1 && router_lid(gid.address.octets()).is_some();
                self.gids.iter().find(routed).or(self.gids.first())
            }
            None => self.gids.iter().min_by_key(|gid| gid.rank()),
        };
        let Some(&gid) = gid else {
            return refusal(match options.gid_index {
                Some(index) => format!("has no GID {index}: change FARPUT_GID_INDEX"),
                None => "has no GID: give its network interface an address".into(),
            });
        };
        let is_wanted = |known: &&Partition| {
            options.partition_key.is_none_or(|key| (key ^ known.key) & !Partition::FULL_MEMBER == 0)
        };
        let wanted = self.partitions.iter().filter(is_wanted);
        let partition = wanted.min_by_key(|known| known.key & Partition::FULL_MEMBER == 0);
        if let (None, Some(key), Link::InfiniBand) = (partition, options.partition_key, self.link) {
            return refusal(format!("is not in partition {key:#06x}: change FARPUT_PKEY"));
        }
        let partitions = partition.into_iter().copied().collect();
        match options.mtu.unwrap_or(self.mtu) {
            mtu if mtu > self.mtu => refusal(format!("cannot carry {mtu} bytes: lower FARPUT_MTU")),
            mtu => Ok(Self { gids: vec![gid], partitions, mtu, ..self.clone() }),
        }
    }
}

/// The usable ports in the order in which to try them. There is at least one.
pub(crate) fn candidates(
    ports: &[Port],
    options: &Options,
    gpu: Option<&PciLocation>,
) -> Result<Vec<Port>, String> {
    if ports.is_empty() {
        return Err("this machine has no InfiniBand or RoCE device that can be opened: see that \
            `ibv_devinfo` lists one, and that a container is given /dev/infiniband"
            .into());
    }
    let unknown = |name: &&(String, Option<u8>)| !ports.iter().any(|port| port.is_named(name));
    if let Some((device, number)) = options.nics.iter().find(unknown) {
        let number = number.map_or(String::new(), |number| format!(":{number}"));
        let known: Vec<String> =
            ports.iter().map(|p| format!("{}:{}", p.device, p.number)).collect();
        let known = known.join(", ");
        return Err(format!(
            "there is no NIC {device:?}{number}: set FARPUT_NIC to one of {known}"
        ));
    }
    let allowed = |port: &&Port| {
        options.nics.is_empty() || options.nics.iter().any(|name| port.is_named(name))
    };
    let (mut usable, mut refusals) = (Vec::new(), Vec::new());
    for port in ports.iter().filter(allowed) {
        match port.configure(options) {
            Ok(port) => usable.push(port),
            Err(why) => refusals.push(why),
        }
    }
    if usable.is_empty() {
        return Err(refusals.join("; "));
    }
    // A machine with both kinds mostly keeps Ethernet for storage, so InfiniBand comes first.
    let (infiniband, roce) = usable.into_iter().partition(|port| port.link == Link::InfiniBand);
    Ok([infiniband, roce]
        .into_iter()
        .flat_map(|ports| in_order_of_trial(ports, options.local_rank, gpu))
        .collect())
}

/// The best of `ports` for this PE comes first. If the PEs' best ports do not reach each other, the rails
/// may be separate networks, so all ports follow in an order that is the same for every PE.
fn in_order_of_trial(
    mut ports: Vec<Port>,
    local_rank: usize,
    gpu: Option<&PciLocation>,
) -> Vec<Port> {
    let sort_key = |port: &Port, gpu: Option<&PciLocation>| {
        let nearness = gpu.zip(port.place.as_ref()).map(|(gpu, nic)| gpu.nearness(nic));
        (port.gids[0].rank() > 1, Reverse((nearness, port.rate)))
    };
    ports.sort_by_key(|port| sort_key(port, None));
    if ports.len() > 1 {
        let least = ports.iter().map(|port| sort_key(port, gpu)).min();
        let best: Vec<&Port> = ports.iter().filter(|p| Some(sort_key(p, gpu)) == least).collect();
        ports.insert(0, best[local_rank % best.len()].clone());
    }
    ports
}
