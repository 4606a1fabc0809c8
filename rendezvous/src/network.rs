//! What a transport needs of start-up to make its own connections.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use crate::interfaces::Interfaces;
use crate::request::Requests;

/// How this PE and its peers reach each other, for a transport that makes its own connections.
#[derive(Clone)]
pub struct Network {
    /// The same on every PE of the job, and unknown to anyone who could not have joined it. Prove
    /// it, and never send it.
    pub secret: [u8; 32],
    /// The address to listen at, or `None` for every one. It is loopback if the job is on one machine.
    pub listen_at: Option<IpAddr>,
    /// Up to four addresses at which peers may reach this PE, the likeliest first.
    pub addresses: Vec<IpAddr>,
    /// For exchanging more with one peer later. PEs that are threads in seats have none.
    pub requests: Option<Requests>,
    /// This machine's, if the job spans several.
    pub(crate) interfaces: Option<Arc<Interfaces>>,
}

impl Network {
    pub(crate) fn on_one_machine(secret: [u8; 32]) -> Self {
        let loopback = Ipv4Addr::LOCALHOST.into();
        Self {
            secret,
            listen_at: Some(loopback),
            addresses: vec![loopback],
            requests: None,
            interfaces: None,
        }
    }

    /// A number that is the same on every PE of the job, and tells it from other jobs. It may be shown.
    pub fn job_number(&self) -> u64 {
        u128::from_le_bytes(crate::wire::digest(&[b"job number", &self.secret])) as u64
    }

    /// Whether some PEs need a network to reach others.
    pub fn spans_machines(&self) -> bool {
        self.interfaces.is_some()
    }

    /// A peer's [`addresses`](Self::addresses), in the order in which to try them.
    ///
    /// Machines often have a private address in common, such as that of a container bridge. So
    /// this machine's own addresses are left out, unless the peer has no other.
    pub fn order(&self, addresses: &[IpAddr]) -> Vec<IpAddr> {
        let remote = self.interfaces.as_ref().map(|own| own.lead_away(addresses.iter().copied()));
        remote.filter(|remote| !remote.is_empty()).unwrap_or_else(|| addresses.into())
    }
}

impl fmt::Debug for Network {
    /// Leaves out the secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}
