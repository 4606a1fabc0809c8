//! What a PE's transport is opened with.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

/// Given the addresses that a peer offers, returns those to try, in order.
pub type AddressOrder = Box<dyn Fn(&[IpAddr]) -> Vec<IpAddr> + Send + Sync>;

/// How to open a [`Tcp`](crate::Tcp). The default suits PEs on one machine.
#[non_exhaustive]
pub struct Options {
    /// Bytes that only the job's PEs know. A connection proves that it holds them, and also a
    /// random token that the listener hands out through the bootstrap.
    pub secret: [u8; 32],
    /// The address to listen on, or `None` for all of this machine's. The kernel picks the port.
    pub listen_at: Option<IpAddr>,
    /// Where peers may reach this PE, the likeliest first. Only the first four are offered.
    pub addresses: Vec<IpAddr>,
    /// Chooses among a peer's addresses.
    pub order: AddressOrder,
    /// How long a peer's machine may be silent before the peer counts as failed.
    pub link_timeout: Duration,
    /// How long to wait before reporting a peer that has closed its connection. A job that watches
    /// its PEs hears meanwhile whether that peer finished, or which failure made it leave.
    pub report_delay: Duration,
    /// Called by a thread that polls, if bytes have moved since the last such call. A wait that
    /// would soon sleep can then go on polling, which serves peers faster. It must not use the transport.
    pub on_traffic: fn(),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            secret: [0; 32],
            listen_at: Some(Ipv4Addr::LOCALHOST.into()),
            addresses: vec![Ipv4Addr::LOCALHOST.into()],
            order: Box::new(<[IpAddr]>::to_vec),
            link_timeout: Duration::from_secs(35),
            report_delay: Duration::ZERO,
            on_traffic: || (),
        }
    }
}

impl fmt::Debug for Options {
    /// Leaves out the secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("listen_at", &self.listen_at)
            .field("addresses", &self.addresses)
            .field("link_timeout", &self.link_timeout)
            .finish_non_exhaustive()
    }
}
