//! What the caller may choose.

use std::fmt::Debug;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use farput_core::{Region, Result};

/// How to choose and use a NIC. The defaults leave everything to farput.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The devices to choose among, each perhaps with a port. Empty means all.
    pub nics: Vec<(String, Option<u8>)>,
    /// The PCI address of this PE's GPU, such as `0000:3b:00.0`. The nearest NIC is preferred.
    pub gpu_pci_address: Option<String>,
    /// The PE's rank on its machine, by which a machine's PEs spread over equally good ports.
    pub local_rank: usize,
    /// The index of the GID to send from.
    pub gid_index: Option<u8>,
    /// The InfiniBand partition, whose membership bit is ignored. Without it, the port's first key
    /// with full membership is used.
    pub partition_key: Option<u16>,
    /// The largest packet, in bytes: a power of two from 256 to 4096. Each pair of PEs uses the
    /// smaller of their two.
    pub mtu: Option<usize>,
    /// The service level, from 0 to 15.
    pub service_level: u8,
    /// The traffic class: on RoCE v2, the IP header's DSCP times 4.
    pub traffic_class: u8,
    /// How many queue pairs lead to each PE, from 1 to 128, and the same on every PE. One is shared;
    /// each of the others serves a single endpoint. 4 at first.
    pub queue_pairs: usize,
    /// How long the NIC tries before a peer counts as failed. It is rounded down to what NICs can
    /// count: 7.5 s times a power of two. 35 s at first, which makes 30 s.
    pub link_timeout: Duration,
    /// Whether the fabric places each queue pair's writes in order, which saves a write after a
    /// fence one round trip. Under adaptive routing it does not, and no call of verbs tells. False at
    /// first.
    pub ordered_writes: bool,
    /// How many bytes of host segments will be attached, so that an error about the locked-memory
    /// limit can give the whole need.
    pub expected_bytes: usize,
    /// Help with segments in GPU memory. Without it they need the GPU driver's peer-memory module.
    pub device_memory: Option<Arc<dyn DeviceMemory>>,
    /// With it, a job of more than 8 PEs connects each queue pair at its first use. Without it, all
    /// are connected at start. Either all PEs have one or none has.
    pub side_channel: Option<Arc<dyn SideChannel>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            nics: Vec::new(),
            gpu_pci_address: None,
            local_rank: 0,
            gid_index: None,
            partition_key: None,
            mtu: None,
            service_level: 0,
            traffic_class: 0,
            queue_pairs: 4,
            link_timeout: Duration::from_secs(35),
            ordered_writes: false,
            expected_bytes: 0,
            device_memory: None,
            side_channel: None,
        }
    }
}

/// Up to this many PEs, connecting every queue pair at start costs little, and saves each first use
/// its delay.
const CONNECTED_AT_START: usize = 8;

impl Options {
    /// The side channel, if a job of `pes` connects on first use.
    pub(crate) fn first_use_channel(&self, pes: usize) -> Option<&Arc<dyn SideChannel>> {
        self.side_channel.as_ref().filter(|_| pes > CONNECTED_AT_START)
    }
}

/// Makes the answer to a request, from its sender and its bytes.
pub type Handler = Box<dyn Fn(usize, &[u8]) -> Vec<u8> + Send + Sync>;

/// Gives the answer to a request once it has come, without waiting; or `PeerFailed` if none can.
pub type PendingAnswer = Box<dyn FnMut() -> Result<Option<Vec<u8>>> + Send>;

/// Carries a few bytes to a running PE and back, without the NIC and without that PE's program.
pub trait SideChannel: Debug + Send + Sync {
    /// From now on, has `handler` answer the requests to this PE, on a thread of the channel's.
    fn serve(&self, handler: Handler);

    /// Starts a request to `pe`, which may be this PE.
    fn request(&self, pe: usize, request: &[u8]) -> PendingAnswer;
}

/// What the transport needs from a GPU's driver. Not run on hardware.
pub trait DeviceMemory: Debug + Send + Sync {
    /// A dma-buf that holds `region`, and the region's offset in it; or none, to register the
    /// region's address through the peer-memory module instead.
    fn export(&self, region: &Region) -> Option<(OwnedFd, u64)>;

    /// Makes what NICs have written to the GPU visible to its running kernels.
    ///
    /// A kernel that has seen a flag asks for this with a get from its own PE's device segment.
    /// That get is a read through the NIC, which pushes the NIC's earlier writes ahead of it, so
    /// this need do nothing unless the platform asks for more.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
}
