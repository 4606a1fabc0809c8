//! What a PE tells the others of itself at start-up.

use std::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

use crate::handshake::Nonce;

/// How to reach a PE. Each PE has every other's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Card {
    /// Makes the listener's key its own.
    pub token: Nonce,
    port: [u8; 2],
    /// As IPv6 addresses. Those that are not used are zeros.
    addresses: [[u8; 16]; 4],
}

impl Card {
    pub fn new(token: Nonce, port: u16, addresses: &[IpAddr]) -> Self {
        let mut card = Self { token, port: port.to_le_bytes(), ..Self::zeroed() };
        for (slot, address) in card.addresses.iter_mut().zip(addresses) {
            *slot = match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            };
        }
        card
    }

    pub fn port(&self) -> u16 {
        u16::from_le_bytes(self.port)
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        let all = self.addresses.into_iter().map(Ipv6Addr::from);
        all.filter(|address| !address.is_unspecified()).map(|ip| ip.to_canonical()).collect()
    }
}
