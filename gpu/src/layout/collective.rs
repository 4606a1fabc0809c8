//! What a communicator's kernels share with the host. `farput/detail/collective` explains the protocols.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};
use farput_core::{shared_constants, shared_struct};

use super::stream::shared_enum;

shared_constants! { COLLECTIVE_CODES:
    /// The most members of a communicator. Each block has a table of them in its shared memory.
    MOST_MEMBERS = 128;
    /// The threads of each block.
    COLLECTIVE_THREADS = 256;
    /// The bytes that a warp copies at once. Slots and pieces are multiples of it.
    RUN_BYTES = 4096;
    /// Slices begin at multiples of this.
    SLICE_ALIGN = 128;
    /// Headers and flags have the number of their call or step above this bit.
    TAG_SHIFT = 40;
    /// The width of the two lengths in a flag. From the low bits up, a flag holds the bytes that
    /// its step wrote to the mailbox's slot, the bytes written to the outbox's slot, which of the
    /// outbox's two slots that was, and the tag.
    LENGTH_BITS = 19;
    /// Packets are xored with this. It is a NaN in every format of float.
    PACKET_MASK = 0xfff5_ffc9_7ff1_7fe7;
    /// In a send or receive: there is no such partner.
    NO_RANK = 0xffff_ffff;
}

shared_enum! {
    /// `Uneven` is an all-to-all whose blocks differ in length.
    Collective: AllReduce, Reduce, ReduceScatter, AllGather, Broadcast, AllToAll, Uneven, SendReceive
}

shared_enum! {
    /// Why a communicator has stopped. A failure word holds this in its upper half, and a member's
    /// rank in its lower half.
    Failure: None, Failed, Finished, Timeout, Mismatch, BadCall, Rebuild
}

shared_struct! {
    /// What a kernel takes by value, as `farput::Communicator`. The first two fields never move.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct CommunicatorHandle {
        pub version: u64,
        /// A `CommunicatorReport`, in pinned memory.
        pub report: u64,
        pub rank: u64,
        pub size: u64,
        /// A `MemberRoute` for each member, and a `CommunicatorState`, in device memory.
        pub routes: u64,
        pub state: u64,
        pub timeout_ns: u64,
        /// This member's device heap. Its length is 0 unless all members map each other's.
        pub heap: u64,
        pub heap_bytes: u64,
        /// The most blocks of a call. Each has two slots in every mailbox and outbox.
        pub stripes: u64,
        pub slot_bytes: u64,
        /// About how much a stripe of an all-reduce takes of its array in one step.
        pub step_bytes: u64,
        /// Pieces shrink until each stripe has this many of them, to keep both directions of the
        /// bus busy.
        pub least_rounds: u64,
        /// The longest piece that can go in packets. A mailbox has room for eight times as much: two
        /// sets of two legs, and then their escapes.
        pub packet_bytes: u64,
        /// Where a mailbox's packets and slots begin.
        pub packets_at: u64,
        pub slots_at: u64,
        /// The outbox that members read if they have mapped this GPU, and the one that the others
        /// read. The second is 0 if there are no others.
        pub device_outbox: u64,
        pub host_outbox: u64,
        pub has_mapped_peers: u64,
        /// Whether all members run on this GPU, in this process, and meet in its memory.
        pub is_on_one_gpu: u64,
    }
}

shared_struct! {
    /// How one member's GPU reaches another member.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct MemberRoute {
        /// The mailboxes to that member and from it.
        pub send: u64,
        pub receive: u64,
        /// That member's outbox, or a copy of it, and its device heap if that is mapped.
        pub outbox: u64,
        pub heap: u64,
    }
}

shared_struct! {
    /// The start of the area that one member writes for one other. A `StripeFlags` for each stripe
    /// follows.
    #[derive(Debug)]
    pub struct Mailbox {
        /// Two headers, for even and odd calls. Each holds the signature, a gap, and the heap
        /// offsets of the call's source and destination.
        pub headers: [u64; 8],
        /// The sender's `Failure`, once it has any.
        pub sender_failure: u64,
        padding: [u64; 7],
    }
}

shared_struct! {
    /// A stripe's last even step and its last odd one.
    #[derive(Debug)]
    pub struct StripeFlags {
        steps: [u64; 2],
        padding: [u64; 6],
    }
}

shared_struct! {
    /// What a member's kernels keep from call to call. It is in device memory so that a graph can
    /// replay them. Each stripe's count of steps with each member follows it.
    #[derive(Debug)]
    pub struct CommunicatorState {
        has_failure: u64,
        /// When a failure check last ran, for waits without signatures and for those with them.
        /// Then, for each of the two, whether a thread is checking now.
        last_looks: [u64; 4],
        padding: [u64; 11],
        /// A copy of the `CommunicatorHandle`, so that rarely run code need not keep it in
        /// registers.
        pub handle: [u64; 32],
        /// Counters for `take_ticket`: of a grid's barriers, of calls in packets, and of the calls
        /// with each member.
        barriers: [u64; 16],
        packet_tickets: [u64; 16],
        tickets: [u64; MOST_MEMBERS as usize],
    }
}

shared_struct! {
    /// What the host and a communicator's kernels tell each other. The first field never moves.
    #[derive(Debug)]
    pub struct CommunicatorReport {
        pub failure: AtomicU64,
        /// For each member, `Failure::Failed` or `Finished` once it has gone.
        pub gone: [AtomicU64; MOST_MEMBERS as usize],
        /// Whom a long wait is for, as [`awaited_rank`](crate::awaited_rank) reads it.
        pub waiting: AtomicU64,
    }
}

shared_struct! {
    /// The arguments of one call.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct CollectiveCall {
        /// A `Collective`, and for a reduction an `ElementType` and a `Reduction`.
        pub collective: u64,
        pub element: u64,
        pub reduction: u64,
        pub to: u64,
        pub from: u64,
        /// The size of the array, of one member's block if the array has blocks, or of what is
        /// sent.
        pub bytes: u64,
        /// The length of the longest slice or block.
        pub longest: u64,
        /// The root, or the member to receive from.
        pub root: u64,
        /// For a send and receive: the member to send to, and the length of what is received.
        pub destination: u64,
        pub receive_bytes: u64,
        /// In packets: `1 << shift` threads serve each member, and each has `depth` packets at once.
        pub shift: u64,
        pub depth: u64,
        /// Whether the next kernel may be launched while this one runs.
        pub overlaps: u64,
    }
}

shared_struct! {
    /// A collective kernel's first argument.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct CollectiveArguments {
        pub handle: CommunicatorHandle,
        pub call: CollectiveCall,
    }
}

shared_struct! {
    /// For an uneven all-to-all, how many bytes into the two arrays each member's block ends.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct UnevenEnds {
        pub sent: [u64; MOST_MEMBERS as usize],
        pub received: [u64; MOST_MEMBERS as usize],
    }
}

shared_struct! {
    /// Arrays to reduce, in order, and arrays that each get the result. The targets are all equally
    /// far from a multiple of 16, and one of them may be one of the sources.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct Fold {
        pub element: u64,
        pub reduction: u64,
        pub source_count: u64,
        pub target_count: u64,
        pub sources: [u64; MOST_MEMBERS as usize],
        pub targets: [u64; MOST_MEMBERS as usize],
    }
}
