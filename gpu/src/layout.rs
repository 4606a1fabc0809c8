//! The structures that kernels share with the host. `farput/detail/layout.hpp` is generated from them.

use std::sync::atomic::AtomicU64;

use farput_core::{shared_constants, shared_struct};

/// The version of all that the device header shares with the host. A kernel that was built with
/// another does nothing but report it.
pub const LAYOUT_VERSION: u64 = 1;

shared_constants! { HANDLE_CODES:
    /// The heap is host memory, which the proxy can read and write.
    FLAG_HOST_HEAP = 1;
    /// Every PE's heap is device memory that this GPU has mapped, so nothing needs the proxy.
    FLAG_DEVICE_PEERS = 2;
    /// The proxy completes commands as it takes them, so a quiet need not ask it to.
    FLAG_EAGER = 4;
    /// A fence or quiet need not cover the kernel's plain stores.
    FLAG_NO_STORE = 8;
    /// The size of one staging buffer.
    STAGING_BYTES = 32 << 10;
    /// In `Report::awaited`, where other values are a variable's offset.
    AWAITED_PROXY = 1;
}

shared_struct! {
    /// What a kernel takes by value. The first two fields never move.
    #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
    pub(crate) struct Handle {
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
        /// Room for later versions, so that a kernel's other arguments stay where they are.
        pub spare: [u64; 10],
    }
}

shared_struct! {
    /// What kernels tell the host. The first field never moves.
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
        /// When a quiet last fetched the proxy's news.
        news_ns: u64,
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
    }
}
