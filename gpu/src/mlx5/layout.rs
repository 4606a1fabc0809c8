//! What kernels that post to a NIC share with the host. It is part of `farput/detail/layout.hpp`.

use farput_core::{shared_constants, shared_struct};

shared_constants! { MLX5_CODES:
    /// The opcodes of work requests.
    MLX5_WRITE = 0x08;
    MLX5_READ = 0x10;
    MLX5_COMPARE_SWAP = 0x11;
    MLX5_FETCH_ADD = 0x12;
    /// The flags of work requests, and the bit of a length that marks inline data.
    MLX5_SIGNALLED = 0x08;
    MLX5_FENCED = 0x80;
    MLX5_INLINE = 1 << 31;
    /// The opcodes of a successful completion, and of a slot that has never held a completion.
    MLX5_COMPLETED = 0;
    MLX5_NO_COMPLETION = 15;
    /// Kernels need room for this many entries in flight.
    MLX5_SMALLEST_WINDOW = 256;
}

shared_struct! {
    /// What a handle points to, in device memory. An `Mlx5Queue` for each PE follows it.
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    pub(crate) struct Mlx5Table {
        /// The most bytes of one write or read.
        pub largest: u64,
        /// The NIC's addresses and keys for this PE's heap and for the context's staging buffers.
        pub heap_address: u64,
        pub heap_key: u64,
        pub staging_address: u64,
        pub staging_key: u64,
        /// Pinned words for fetched values: one for discarded results, then one for each reply
        /// slot.
        pub results: u64,
        pub results_address: u64,
        pub results_key: u64,
        /// 1 unless the fabric is known to place writes in order.
        pub reorders_writes: u64,
        constant_padding: [u64; 7],
        /// How many fences there have been.
        fences: u64,
        fence_padding: [u64; 15],
    }
}

shared_struct! {
    /// One queue pair. Counts are of entries, and never wrap.
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    pub(crate) struct Mlx5Queue {
        /// The send queue, or 0 for a PE that is reached another way.
        pub entries: u64,
        pub slots: u64,
        pub completions: u64,
        pub completion_slots: u64,
        /// How many entries may be in flight.
        pub window: u64,
        pub send_record: u64,
        pub completion_record: u64,
        /// The doorbell register, and the distance to the second register that it alternates with.
        pub doorbell: u64,
        pub doorbell_step: u64,
        pub number: u64,
        /// The peer's heap.
        pub remote_address: u64,
        pub remote_key: u64,
        /// The address of a pinned word, where the host writes the status of a failed entry.
        pub verdict: u64,
        constant_padding: [u64; 3],
        pub reserved: u64,
        reserved_padding: [u64; 15],
        /// Entries below this are written, and their doorbell has been rung or is about to be.
        pub published: u64,
        pub doorbells: u64,
        /// The value that the table's `fences` had before the last fenced entry was reserved.
        fences_obeyed: u64,
        published_padding: [u64; 13],
        /// The number of entries known to be complete, shifted left by one. The low bit is set
        /// while one thread polls on behalf of all.
        pub completed: u64,
        /// The verdict, once a kernel has met the failed entry.
        broken: u64,
        /// Entries below this are lost, and a kernel has acknowledged that.
        pub acknowledged_lost: u64,
        completed_padding: [u64; 13],
    }
}
