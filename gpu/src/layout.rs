//! The structures that kernels share with the host. `farput/detail/layout.hpp` is generated from them.

use std::sync::atomic::AtomicU64;

use farput_core::{shared_constants, shared_struct};

/// The version of all that the device header shares with the host. A kernel that was built with a
/// later one does nothing but report it.
pub const LAYOUT_VERSION: u64 = 2;

shared_constants! { HANDLE_CODES:
    /// Later versions have only added to this one, so kernels that were built with it still work.
    OLDEST_LAYOUT = 1;
    /// In `Report::header_version`: the kernel has only the direct path, which is not enough.
    NEEDS_DIRECT = 1 << 63;
    /// The heap is host memory, which the proxy can read and write.
    FLAG_HOST_HEAP = 1;
    /// Every PE's heap is device memory that this GPU has mapped, so nothing needs the proxy.
    FLAG_DEVICE_PEERS = 2;
    /// The proxy completes commands as it takes them, so a quiet need not ask it to.
    FLAG_EAGER = 4;
    /// A fence or quiet need not cover the kernel's plain stores.
    FLAG_NO_STORE = 8;
    /// Signals and atomics follow earlier puts.
    FLAG_ORDERED = 16;
    /// The size of one staging buffer.
    STAGING_BYTES = 32 << 10;
    /// In `Report::awaited`: the proxy, or the second plus a PE that has not joined a collective.
    /// Larger values are a variable's offset.
    AWAITED_PROXY = 1;
    AWAITED_MEMBER = 2;
    /// Also there: an operation on a stream met a PE that is gone. Its status is in the bits from 32
    /// on, and the PE below them, or all ones if the operation had no one peer.
    AWAITED_GONE = 1 << 63;
    /// How many blocks have a `WaitRecord` of their own.
    WAIT_RECORDS = 256;
    /// In `WaitRecord::compare`, where other values are 1 more than a `Compare`.
    NO_COMPARE = 0;
    /// How many teams a PE can have, and the bytes of the heap's reserve that each takes.
    TEAMS = 64;
    TEAM_BYTES = 1024;
    /// What a call broke, in the first detail of the status `BAD_CALL`.
    RULE_SAME_CALL = 0;
    RULE_TEAM_IN_STEP = 1;
    RULE_NO_OVERLAP = 2;
    RULE_INTEGERS = 3;
    RULE_FEW_MEMBERS = 4;
    RULE_OWN_TEAM = 5;
    RULE_MEMBER_GAVE_UP = 6;
}

shared_struct! {
    /// What a kernel takes by value. The first two fields never move.
    #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
    pub(crate) struct Handle {
        /// `OLDEST_LAYOUT`, and above it the tag of the ring format.
        pub version: u64,
        /// A `Report`, in pinned memory.
        pub report: u64,
        pub pe: u64,
        pub size: u64,
        pub flags: u64,
        pub timeout_ns: u64,
        /// This PE's heap: its address, its length and its symmetric offset.
        pub heap: u64,
        pub heap_size: u64,
        pub heap_offset: u64,
        /// For each PE, the address of its heap or 0, in device memory.
        pub peers: u64,
        /// How many rings there are, and what each has.
        pub rings: u64,
        pub ring_cells: u64,
        pub reply_slots: u64,
        pub staging_slots: u64,
        /// Arrays in pinned memory, ring after ring.
        pub descriptors: u64,
        pub statuses: u64,
        pub cells: u64,
        pub replies: u64,
        pub staging: u64,
        /// Arrays in device memory, ring after ring: a `RingState`, and a word for each slot.
        pub ring_states: u64,
        pub locks: u64,
        /// A `ContextState`, in device memory.
        pub state: u64,
        /// The library's `LAYOUT_VERSION`, or 0 for version 1.
        pub newest: u64,
        /// Where the teams' words are, from the heap's start, or 0 if it has no reserve.
        pub teams: u64,
        /// 0 if each block takes a ring by its number, or else 1 more than the only ring to use.
        pub only_ring: u64,
        /// `size` with `FLAG_DEVICE_PEERS`, and else 0, so that one comparison checks both.
        pub direct_pes: u64,
        /// The table with which kernels post to an mlx5 NIC, in device memory, or 0.
        pub mlx5: u64,
        /// Room for later versions, so that a kernel's other arguments stay where they are.
        pub spare: [u64; 5],
    }
}

shared_struct! {
    /// A team as a kernel knows it: the PEs `start + rank * stride`.
    #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
    pub(crate) struct Members {
        pub start: u64,
        pub stride: u64,
        pub size: u64,
        pub rank: u64,
        /// Which words of the heap's reserve it uses, and what tells it from their earlier users.
        pub slot: u64,
        pub serial: u64,
    }
}

shared_struct! {
    /// One wait of one block.
    #[derive(Debug)]
    pub(crate) struct WaitRecord {
        /// When it was written. It is 0 while the rest changes, and if there is no such wait.
        pub stamp: AtomicU64,
        /// The block's number, and below it in 32 bits the thread's.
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
    /// What kernels tell the host. The first field never moves. Twice `WAIT_RECORDS` records follow
    /// it: of waits that go on, and then of those that failed.
    #[derive(Debug)]
    pub(crate) struct Report {
        /// The layout version of a kernel that was built with another header.
        pub header_version: AtomicU64,
        /// The status with which a kernel stopped the context, written after its details.
        pub code: AtomicU64,
        pub details: [AtomicU64; 3],
        /// What a wait was for when it timed out, written after how long it took.
        pub awaited: AtomicU64,
        pub timeout_ns: AtomicU64,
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
        /// Kernels that were built with an earlier header write here.
        taken: u64,
        read_padding: [u64; 10],
        /// Set while a thread refreshes a copy for all.
        polling_read: u64,
        polling_completed: u64,
        polling_news: u64,
        polling_padding: [u64; 13],
    }
}

shared_struct! {
    /// What all threads of a context share, in device memory.
    pub(crate) struct ContextState {
        /// Set by the first thread to stop the context, which then stores the status.
        stopping: u64,
        stopped: u64,
        /// How many PEs are known to have failed, and how many of those are acknowledged.
        failures: u64,
        acknowledged: u64,
        /// Until when a quiet that has nothing to wait for need not fetch the proxy's news.
        calm_until_ns: u64,
        padding: [u64; 11],
        /// A copy of the `Handle`, for code that is called too rarely to be worth registers.
        pub handle: [u64; 32],
        /// Set while a thread has the `WaitRecord` with this number.
        recording: [u64; 2 * WAIT_RECORDS as usize],
    }
}
