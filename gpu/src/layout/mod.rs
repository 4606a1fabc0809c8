//! The structures that kernels share with the host. `farput/detail/layout.hpp` is generated from them.

pub mod collective;
#[cfg(test)]
mod generate;
pub mod stream;

use std::sync::atomic::AtomicU64;

use farput_core::{Compare, Reduction, Segment, shared_constants, shared_struct};

/// The version of all that the device header shares with the host. A kernel that was built with
/// another one does nothing but report it.
pub const LAYOUT_VERSION: u64 = 3;

/// Every comparison. Kernels number them as Rust does.
pub(crate) const COMPARES: [Compare; 6] =
    [Compare::Eq, Compare::Ne, Compare::Gt, Compare::Ge, Compare::Lt, Compare::Le];

/// The reductions, in the order in which kernels number them. The last three are for integers.
pub const REDUCTIONS: [Reduction; 7] = {
    use Reduction::{And, Max, Min, Or, Product, Sum, Xor};
    [Sum, Max, Min, Product, And, Or, Xor]
};

shared_constants! { HANDLE_CODES:
    FORMAT_SHIFT = 16;
    /// In `Report::header_version`: the kernel has only the direct path, which this job cannot use.
    NEEDS_DIRECT = 1 << 63;
    /// This flag and the next two describe a segment, or in `Handle::options` the main heap. This
    /// one means host memory, which the proxy can read and write.
    FLAG_ON_HOST = 1;
    /// Every PE's part is device memory that this GPU has mapped, and no proxy touches it.
    FLAG_DIRECT = 2;
    /// The segment is direct, but the GPUs cannot do atomics on each other's memory.
    FLAG_NO_ATOMICS = 4;
    /// The proxy completes commands as it takes them, so a quiet need not ask it to.
    FLAG_EAGER = 8;
    /// Kernels may post to an mlx5 NIC.
    FLAG_NIC = 16;
    /// A fence or quiet need not cover the kernel's plain stores.
    FLAG_NO_STORE = 32;
    /// Signals and atomics follow earlier puts.
    FLAG_ORDERED = 64;
    /// `Handle::options` has the number of rings in the byte at this shift. The next byte is 0 if
    /// each block picks a ring by its block number, and otherwise the only ring to use, plus 1.
    RINGS_SHIFT = 16;
    ONLY_RING_SHIFT = 24;
    MOST_RINGS = 64;
    /// How many fetches and blocking transfers each ring has in flight.
    REPLY_SLOTS = 4096;
    /// How many staging buffers a context has, over all its rings.
    STAGING_SLOTS = 128;
    MOST_SEGMENTS = Segment::WINDOWS as u64;
    /// The size of one staging buffer.
    STAGING_BYTES = 32 << 10;
    /// Values of `Report::awaited`. `AWAITED_MEMBER + pe` is a PE that has not joined a collective.
    /// Larger values are a variable's offset.
    AWAITED_PROXY = 1;
    AWAITED_MEMBER = 2;
    /// In `Report::awaited`: an operation on a stream met a PE that is gone. The status is in the
    /// bits from 32 up. The low half is the PE, or all ones if the operation had no single peer.
    AWAITED_GONE = 1 << 63;
    /// How many blocks have a `WaitRecord` of their own.
    WAIT_RECORDS = 256;
    /// In `WaitRecord::compare`: no comparison. Other values are a `Compare` plus 1.
    NO_COMPARE = 0;
    /// How many teams a PE can have, and the bytes of the heap's reserve that each takes.
    TEAMS = 64;
    TEAM_BYTES = 1024;
    /// The rules that a call can break. One is the first detail of the status `BAD_CALL`.
    RULE_SAME_CALL = 0;
    RULE_TEAM_IN_STEP = 1;
    RULE_NO_OVERLAP = 2;
    RULE_INTEGERS = 3;
    RULE_FEW_MEMBERS = 4;
    RULE_OWN_TEAM = 5;
    RULE_MEMBER_GAVE_UP = 6;
    RULE_PEER_ATOMICS = 7;
    RULE_NEEDS_PROXY = 8;
}

shared_struct! {
    /// What a kernel takes by value: all that a direct call needs. The first two fields never move,
    /// so that a kernel of any version can report a mismatch.
    #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
    pub(crate) struct Handle {
        /// A 32-bit value: `LAYOUT_VERSION`, with the ring format's tag from bit `FORMAT_SHIFT` up.
        pub version: u64,
        /// A `Report`, in pinned memory.
        pub report: u64,
        /// A `ContextState`, in device memory.
        pub state: u64,
        pub pe: u64,
        pub size: u64,
        /// Flags, and the rings to use.
        pub options: u64,
        pub timeout_ns: u64,
        /// This PE's main heap: its address, and its symmetric offset.
        pub heap: u64,
        pub heap_offset: u64,
        /// How many of its bytes were mapped when the handle was made, rounded down to 16.
        pub heap_size: u64,
        /// `size` if the heap is direct and evenly spaced, and else 0. One comparison then checks
        /// both the PE and the path.
        pub spaced_pes: u64,
        /// Like `spaced_pes`, for atomics. It is also 0 if the GPUs have no peer atomics, and on a
        /// channel.
        pub atomic_pes: u64,
        /// The heap of such a PE is at `heap + to_first_heap + pe * heap_stride`, which may wrap.
        pub to_first_heap: u64,
        pub heap_stride: u64,
        /// For each PE, the address of its main heap or 0, in device memory.
        pub peers: u64,
        /// The address of the teams' words, or 0 if the heap has no reserve for them.
        pub teams: u64,
    }
}

shared_struct! {
    /// Symmetric memory that kernels can name.
    #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
    pub(crate) struct SegmentEntry {
        /// This PE's part. The length is 0 if the entry is free.
        pub address: u64,
        pub len: u64,
        pub offset: u64,
        pub flags: u64,
        /// For each PE, the address of its part or 0, in device memory.
        pub peers: u64,
        pub padding: [u64; 3],
    }
}

shared_struct! {
    /// A team as a kernel knows it: the PEs `start + rank * stride`.
    #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
    pub struct Members {
        pub start: u64,
        pub stride: u64,
        pub size: u64,
        pub rank: u64,
        /// Which words of the heap's reserve the team uses, and the number that distinguishes it
        /// from earlier teams that used them.
        pub slot: u64,
        pub serial: u64,
    }
}

shared_struct! {
    /// One wait of one block.
    #[derive(Debug)]
    pub(crate) struct WaitRecord {
        /// When the record was written. It is 0 while the other fields change, and if there is no
        /// wait.
        pub stamp: AtomicU64,
        /// The block's number in the upper half, and the thread's in the lower.
        pub who: AtomicU64,
        /// As in `Report`.
        pub awaited: AtomicU64,
        pub compare: AtomicU64,
        pub value: AtomicU64,
        pub seen: AtomicU64,
        pub waited_ns: AtomicU64,
        /// What ended it, or `OK` while it goes on.
        pub status: AtomicU64,
    }
}

shared_struct! {
    /// What kernels tell the host. The first field never moves. Two arrays of `WAIT_RECORDS`
    /// records follow it: one for waits in progress, and one for waits that failed.
    #[derive(Debug)]
    pub(crate) struct Report {
        /// The layout version of a kernel that was built with another header.
        pub header_version: AtomicU64,
        /// The status with which a kernel stopped the context, written after its details.
        pub code: AtomicU64,
        pub details: [AtomicU64; 3],
        /// What a wait was for when it timed out. It is written after `timeout_ns`.
        pub awaited: AtomicU64,
        pub timeout_ns: AtomicU64,
        /// The host writes these: how many failed PEs it has acknowledged, how many that dropped their
        /// job, and each ring's count of losses when it last did so.
        pub acknowledged: AtomicU64,
        pub acknowledged_drops: AtomicU64,
        pub acknowledged_losses: [AtomicU64; MOST_RINGS as usize],
    }
}

shared_struct! {
    /// Where a ring's parts are. All are in pinned memory.
    #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
    pub(crate) struct RingMemory {
        pub cells: u64,
        /// How many units the ring holds: a power of two.
        pub capacity: u64,
        pub replies: u64,
        pub status: u64,
        pub descriptor: u64,
        pub staging: u64,
        pub staging_slots: u64,
        /// The ring's number.
        pub index: u64,
    }
}

shared_struct! {
    /// What a ring's producers share, in device memory.
    pub(crate) struct RingState {
        /// Cells reserved. Every command adds to it, so it has a cache line to itself.
        write_index: u64,
        write_padding: [u64; 15],
        /// Copies of the proxy's read index and of its `completed` word. They may lag.
        read_index: u64,
        completed: u64,
        /// The index after the last quiet that was posted, and that of the last fence.
        asked: u64,
        fenced: u64,
        acknowledged_losses: u64,
        read_padding: [u64; 11],
        /// Each is set while one thread refreshes the corresponding copy on behalf of all.
        polling_read: u64,
        polling_completed: u64,
        polling_status: u64,
        polling_padding: [u64; 13],
        pub memory: RingMemory,
        memory_padding: [u64; 8],
        /// For each reply slot, its last generation shifted left by one. The low bit is set while a
        /// thread holds the slot.
        locks: [u64; (REPLY_SLOTS + STAGING_SLOTS) as usize],
    }
}

shared_struct! {
    /// What all threads of a context share, in device memory. A `RingState` for each ring follows
    /// it, and then each segment's table of peers.
    pub(crate) struct ContextState {
        /// Bits that say why a fence, quiet or signal must leave the direct path.
        slow_path_bits: u64,
        /// Until this time, a quiet that has nothing to wait for need not read the proxy's status.
        status_due_ns: u64,
        /// The status with which the context has stopped, or `OK`.
        stopped: u64,
        /// How many PEs are known to have failed, and how many of those are acknowledged.
        failures: u64,
        acknowledged: u64,
        /// How many PEs have dropped their job, and how many of those are acknowledged.
        drops: u64,
        acknowledged_drops: u64,
        padding: [u64; 9],
        /// As in the `Handle`.
        pub report: u64,
        pub pe: u64,
        pub size: u64,
        /// The table with which kernels post to an mlx5 NIC, in device memory, or 0.
        pub mlx5: u64,
        /// Entries of `segments` from this index on have never been used.
        pub segments_used: u64,
        /// 1 if device memory has been added beside the main heap.
        pub has_device_segment: u64,
        constant_padding: [u64; 10],
        /// The first is the main heap.
        pub segments: [SegmentEntry; MOST_SEGMENTS as usize],
        /// Set while a thread has the `WaitRecord` with this number.
        recording: [u64; 2 * WAIT_RECORDS as usize],
    }
}
