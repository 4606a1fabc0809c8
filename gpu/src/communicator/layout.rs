//! How a workspace is divided, and which algorithm and grid a call uses. Every member computes the
//! same answers. The sizes here were measured on an H100.

use std::ffi::CStr;

use farput_core::{Error, Result};

use super::group::Group;
use super::kernels;
use super::topology::Link;
use crate::Grid;
use crate::layout::collective::{
    COLLECTIVE_THREADS, Collective, CollectiveCall, Mailbox, StripeFlags,
};
use crate::layout::collective::{RUN_BYTES, SLICE_ALIGN};

const RUN: usize = RUN_BYTES as usize;
const LARGEST_SLOT: usize = 64 << 10;
const MAILBOX_ALIGN: usize = 256;

/// An all-reduce that moves at most this much per stripe uses only half of the GPU's room, so that
/// the next call can be launched while it runs. Many members gain more from that, and other calls
/// less.
const SHORT_STRIPE: usize = 64 << 10;

/// A workspace holds a mailbox from each other member, and then an outbox. If some members are on
/// other machines, the host workspace also holds a mailbox to each member, and a copy of that
/// member's outbox.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    size: usize,
    room: usize,
    /// An array of up to this many bytes goes whole to each member, and not slice by slice.
    whole_bytes: usize,
    /// This field and the following ones are as in `CommunicatorHandle`.
    pub stripes: usize,
    pub slot_bytes: usize,
    pub step_bytes: usize,
    pub least_rounds: usize,
    pub packet_bytes: usize,
    pub packets_at: usize,
    pub slots_at: usize,
}

/// The kernel that a call takes, and its grid.
pub(super) struct Launch {
    pub kernel: &'static CStr,
    pub grid: Grid,
}

impl Layout {
    /// For a group whose worst link is `slowest`, in a workspace of `bytes`.
    pub fn new(group: &Group, slowest: Link, bytes: usize) -> Result<Self> {
        let size = group.size();
        let (most_stripes, packets, whole_bytes) = match slowest {
            Link::Device => {
                let packets = ((2 << 20) / size).min((4 << 20) / size.pow(2));
                // Between two members, slices would save no traffic.
                (usize::MAX, packets, if size == 2 { packets } else { (1 << 20) / size.pow(2) })
            }
            // A few stripes saturate the bus, and polling across it is slow.
            Link::Host => (16, (64 << 10) / size, (32 << 10) / size),
            // No packets, since the forwarder needs flags to know what to send.
            Link::Network => (8, 0, (64 << 10) / size),
        };
        // Packets take at most a quarter of the workspace.
        let packets = packets.min(bytes / 32 / (size - 1).max(1)) / MAILBOX_ALIGN * MAILBOX_ALIGN;
        let (mailboxes, outboxes) =
            if slowest == Link::Network { (2 * (size - 1), size) } else { (size - 1, 1) };
        let with = |stripes: usize| {
            // A call in packets needs one more stripe, for the headers.
            let packet_bytes = if stripes > 1 { packets } else { 0 };
            let flags = size_of::<Mailbox>() + stripes * size_of::<StripeFlags>();
            let packets_at = flags.next_multiple_of(MAILBOX_ALIGN);
            let slots_at = packets_at + 8 * packet_bytes;
            let slots = 2 * stripes * (mailboxes + outboxes);
            let slot = bytes.saturating_sub(mailboxes * slots_at) / slots;
            let slot_bytes = slot.min(LARGEST_SLOT) / RUN * RUN;
            Self {
                size,
                room: group.room,
                whole_bytes: if size == 1 { usize::MAX } else { whole_bytes },
                stripes,
                slot_bytes,
                // Small steps keep data in the GPU's cache, which helps only with device memory.
                step_bytes: if slowest == Link::Device { 32 << 10 } else { size * slot_bytes },
                least_rounds: if slowest == Link::Host { size.pow(2).min(16) } else { 1 },
                packet_bytes,
                packets_at,
                slots_at,
            }
        };
        let too_small = Error::Limit {
            what: "bytes of a communicator's workspace",
            need: (mailboxes + outboxes) as u64 * 4 * RUN_BYTES,
            limit: bytes as u64,
            remedy: "give it a larger one",
        };
        let stripes = group.budget.min(most_stripes);
        (1..=stripes).rev().map(with).find(|layout| layout.slot_bytes > 0).ok_or(too_small)
    }

    /// Where one of a stripe's two slots is, from the first slot of a mailbox or an outbox.
    pub fn slot(&self, stripe: usize, parity: usize) -> usize {
        (2 * stripe + parity) * self.slot_bytes
    }

    fn mailbox_bytes(&self) -> usize {
        self.slots_at + self.slot(self.stripes, 0)
    }

    /// Which of `owner`'s mailboxes is for the member `other`.
    fn index(&self, owner: usize, other: usize) -> usize {
        (other + self.size - owner - 1) % self.size
    }

    /// Where in `owner`'s workspace the mailbox from the member `sender` is.
    pub fn incoming(&self, owner: usize, sender: usize) -> usize {
        self.index(owner, sender) * self.mailbox_bytes()
    }

    pub fn outbox(&self) -> usize {
        (self.size - 1) * self.mailbox_bytes()
    }

    /// Where in `owner`'s host workspace the mailbox to a member on another machine is.
    pub fn outgoing(&self, owner: usize, receiver: usize) -> usize {
        let (outbox_bytes, index) = (self.slot(self.stripes, 0), self.index(owner, receiver));
        self.outbox() + outbox_bytes + index * (self.mailbox_bytes() + outbox_bytes)
    }

    /// Where in `owner`'s host workspace the copy of that member's outbox is.
    pub fn outbox_copy(&self, owner: usize, other: usize) -> usize {
        self.outgoing(owner, other) + self.mailbox_bytes()
    }

    /// Chooses a call's algorithm and grid, and records them in `call`. For a call between pairs,
    /// the caller has already set `longest`.
    pub fn plan(&self, collective: Collective, call: &mut CollectiveCall) -> Launch {
        use Collective::{AllReduce, Broadcast, Reduce, SendReceive, Uneven};
        let bytes = call.bytes as usize;
        let longest = match collective {
            Uneven | SendReceive => call.longest as usize,
            AllReduce | Reduce | Broadcast if bytes > self.whole_bytes => {
                bytes.div_ceil(self.size).next_multiple_of(SLICE_ALIGN as usize)
            }
            _ => bytes,
        };
        let is_between_pairs = matches!(collective, Uneven | SendReceive);
        let in_packets = !is_between_pairs && longest <= self.packet_bytes;
        let is_of_two = in_packets && collective == AllReduce && self.size == 2 && longest == bytes;
        let blocks = if in_packets {
            let served = if is_of_two { 1 } else { self.size.next_power_of_two() };
            let each = COLLECTIVE_THREADS as usize / served;
            let wanted = longest.div_ceil(16 * each);
            call.shift = each.ilog2().into();
            call.depth = if wanted < self.stripes { 1 } else { 2 };
            self.stripes.min(1 + wanted.div_ceil(call.depth as usize))
        } else if is_between_pairs {
            longest.div_ceil(self.slot_bytes).clamp(1, self.stripes)
        } else {
            let short = match collective {
                AllReduce if self.size >= 8 => 2 * SHORT_STRIPE,
                AllReduce => SHORT_STRIPE,
                _ => SHORT_STRIPE / 4,
            };
            let is_short = longest.saturating_mul(self.size) <= short * self.room;
            let most = if is_short { self.stripes.min(self.room / 2) } else { self.stripes };
            longest.div_ceil(RUN / 2).min(most).max(1)
        };
        // A kernel that is launched early occupies room while it waits, which PEs that share the
        // GPU may need. A block of a packet kernel takes half the room of any other.
        let overlaps = if in_packets { blocks } else { 2 * blocks } <= self.room;
        (call.longest, call.overlaps) = (longest as u64, overlaps.into());
        let grid = Grid::new(blocks as u32, COLLECTIVE_THREADS as u32);
        let kernel = match collective {
            Uneven => kernels::UNEVEN,
            SendReceive => kernels::SEND_RECEIVE,
            _ if is_of_two => kernels::ALL_REDUCE_OF_TWO,
            _ if in_packets => kernels::IN_PACKETS[collective as usize],
            AllReduce => kernels::LARGE_ALL_REDUCE,
            _ => kernels::LARGE,
        };
        Launch { kernel, grid: if overlaps { grid.overlapping() } else { grid } }
    }
}

#[test]
fn every_layout_fits_its_workspace() {
    for (size, slowest) in [1, 2, 3, 8, 33, 128]
        .into_iter()
        .flat_map(|size| [Link::Device, Link::Host, Link::Network].map(|slowest| (size, slowest)))
    {
        let all: Vec<usize> = (0..size).collect();
        let group = Group {
            rank: 0,
            in_team: all.clone(),
            pes: all,
            room: 264,
            budget: 132,
            is_on_one_gpu: false,
        };
        let Err(Error::Limit { need, .. }) = Layout::new(&group, slowest, 1) else {
            panic!("one byte is too little");
        };
        for bytes in [need as usize, 32 << 20, 1 << 32] {
            let layout = Layout::new(&group, slowest, bytes).unwrap();
            let is_far = slowest == Link::Network && size > 1;
            let last = if is_far { layout.outbox_copy(0, size - 1) } else { layout.outbox() };
            assert!(last + layout.slot(layout.stripes, 0) <= bytes, "{layout:?} in {bytes}");
            assert!(
                layout.stripes > 1 || layout.packet_bytes == 0,
                "{layout:?} has no stripe for data"
            );
        }
    }
}
