//! The addresses at which other machines reach this one.

use std::net::{IpAddr, Ipv6Addr, UdpSocket};

use if_addrs::{IfAddr, Interface};

use crate::{Error, Result};

/// Interfaces that as a rule lead only to this machine's containers and guests.
const INWARD: &[&str] = &["docker", "br-", "virbr", "cni", "podman", "lxc", "lxd"];

/// A few addresses in a fixed number of bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct Addresses([[u8; 16]; 4]);

impl Addresses {
    pub fn iter(&self) -> impl Iterator<Item = IpAddr> {
        let all = self.0.into_iter().map(Ipv6Addr::from);
        all.filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_canonical())
    }
}

impl FromIterator<IpAddr> for Addresses {
    /// Keeps as many as fit.
    fn from_iter<I: IntoIterator<Item = IpAddr>>(ips: I) -> Self {
        let mut packed = Self::default();
        for (slot, ip) in packed.0.iter_mut().zip(ips) {
            *slot = match ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            };
        }
        packed
    }
}

/// This machine's network interfaces, an entry for each address.
pub(crate) struct Interfaces(Vec<Interface>);

impl Interfaces {
    pub fn list() -> Result<Self> {
        let _held = farput_os::descriptor::hold_standard();
        let all = if_addrs::get_if_addrs().map_err(Error::os("list the network interfaces"))?;
        Ok(Self(all))
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.0.iter().any(|interface| interface.ip() == ip)
    }

    /// Those of `ips` that are not this machine's, with the ones that need no router first.
    pub fn lead_away(&self, ips: impl Iterator<Item = IpAddr>) -> Vec<IpAddr> {
        let mut ips: Vec<_> = ips.filter(|ip| !self.has(*ip)).collect();
        ips.sort_by_key(|ip| !self.is_next_to(*ip));
        ips
    }

    /// Whether `ip` is reached without a router.
    pub fn is_next_to(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|interface| match (&interface.addr, ip) {
            (IfAddr::V4(own), IpAddr::V4(ip)) => own.ip & own.netmask == ip & own.netmask,
            (IfAddr::V6(own), IpAddr::V6(ip)) => own.ip & own.netmask == ip & own.netmask,
            _ => false,
        })
    }

    /// The address of the interface that the user `chose`, if any.
    pub fn chosen(&self, chose: Option<&str>) -> Result<Option<IpAddr>> {
        let Some(text) = chose else { return Ok(None) };
        let named =
            |i: &&Interface| i.name.eq_ignore_ascii_case(text) || text.parse() == Ok(i.ip());
        let best =
            self.0.iter().filter(named).min_by_key(|i| (i.is_link_local(), i.ip().is_ipv6()));
        best.map(|interface| Some(interface.ip())).ok_or_else(|| {
            let known: Vec<_> = self.0.iter().map(|i| format!("{} {}", i.name, i.ip())).collect();
            Error::Setting {
                name: "FARPUT_INTERFACE".into(),
                value: text.into(),
                problem: format!("is no interface with an address here ({})", known.join(", ")),
                form: "one of those names or addresses",
            }
        })
    }

    /// Where other machines may reach this one, the likeliest first: that is the address from
    /// which it reaches `root`.
    pub fn offered(&self, root: Option<IpAddr>) -> Addresses {
        let towards_root = root.and_then(source_towards).filter(|ip| !ip.is_loopback());
        let mut usable: Vec<_> = self.0.iter().filter(|i| !i.is_link_local()).collect();
        if usable.iter().any(|interface| !interface.is_loopback()) {
            usable.retain(|interface| !interface.is_loopback());
        }
        usable.sort_by_key(|i| {
            let inward = INWARD.iter().any(|prefix| i.name.starts_with(prefix));
            (Some(i.ip()) != towards_root, !i.is_oper_up(), inward, i.ip().is_ipv6())
        });
        usable.into_iter().map(Interface::ip).collect()
    }
}

/// Asks the routing table. Connecting a datagram socket sends nothing.
fn source_towards(ip: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((if ip.is_ipv4() { "0.0.0.0" } else { "::" }, 0)).ok()?;
    socket.connect((ip, 1)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
