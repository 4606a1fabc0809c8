//! What the caller may choose.

use std::net::IpAddr;
use std::time::Duration;

/// How to choose and use a provider. libfabric's own variables, such as `FI_PROVIDER`, apply too.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The provider to use, such as `"efa"`. Without it, the best that libfabric offers is used.
    pub provider: Option<String>,
    /// Whether some PEs are on other machines, which rules out `shm`. True at first.
    pub spans_machines: bool,
    /// The NICs to choose among, which libfabric calls domains. Empty means all.
    pub nics: Vec<String>,
    /// Picks among equally good NICs: give the PE's rank on its machine, to spread the load.
    pub turn: usize,
    /// For providers that use sockets, this PE's addresses in order of preference.
    pub addresses: Vec<IpAddr>,
    /// How long a peer may leave operations unanswered before it counts as failed. 35 s at first.
    pub link_timeout: Duration,
    /// The GPU whose memory segments may lie in. It rules out providers that cannot reach it.
    pub gpu: Option<Gpu>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            provider: None,
            spans_machines: true,
            nics: Vec::new(),
            turn: 0,
            addresses: Vec::new(),
            link_timeout: Duration::from_secs(35),
            gpu: None,
        }
    }
}

/// A GPU, by its number in its vendor's runtime. Not run on hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gpu {
    /// NVIDIA's.
    Cuda(u32),
    /// AMD's.
    Hip(u32),
}
