//! The thin layer over libibverbs. It is a set of traits, so that tests can run the rest of the crate
//! on a simulated NIC.

pub(crate) mod device;
mod domain;
pub(crate) mod extended;
mod library;
pub(crate) mod mlx5;
pub(crate) mod null;
mod queues;
pub(crate) mod survey;

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use farput_core::{Error, Result};
use rdma_sys::{ibv_ah_attr, ibv_send_wr, ibv_wc};

/// The work requests that a queue pair holds.
pub(crate) const DEPTH: usize = 128;

/// How often a packet is sent again. Verbs allows 7, but Soft-RoCE takes that to mean for ever.
pub(crate) const RETRIES: u8 = 6;

/// The `what` of the error when the kernel has no route from this port to a peer's.
pub(crate) const NO_ROUTE: &str =
    "finding a route to a peer's GID (see FARPUT_NIC and FARPUT_GID_INDEX)";

/// What a NIC can do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NicLimits {
    pub(crate) atomics: bool,
    /// How many reads and atomics may be in flight on a queue pair, in either direction.
    pub(crate) fetches: u8,
    /// How many queue pairs it has, for all its users together.
    pub(crate) queue_pairs: u64,
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory<'a> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    /// The dma-buf that holds it, and its offset there.
    pub(crate) dma_buf: Option<(BorrowedFd<'a>, u64)>,
    /// Whether peers may read and write it.
    pub(crate) remote: bool,
}

/// Registered memory, until this is dropped.
pub(crate) struct Keys {
    pub(crate) local: u32,
    pub(crate) remote: u32,
    pub(crate) _registration: Box<dyn Send + Sync>,
}

/// All that is needed to connect to one peer's queue pair.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) address: ibv_ah_attr,
    pub(crate) queue_pair: u32,
    /// The index of this side's partition key.
    pub(crate) partition: u16,
    pub(crate) mtu: usize,
    /// The first packet sequence numbers of this side and of the other.
    pub(crate) sequence: (u32, u32),
    pub(crate) fetches: u8,
    /// One try lasts 4.096 µs times two to this power.
    pub(crate) timeout: u8,
}

pub(crate) trait Nic: Send + Sync {
    fn limits(&self) -> NicLimits;

    /// # Safety
    ///
    /// The NIC may touch the memory until the keys are dropped.
    unsafe fn register(&self, memory: Memory<'_>) -> Result<Keys>;

    /// A completion queue, with room for what `pes` queue pairs send. It has no queue pair yet.
    fn create_queues(&self, pes: usize) -> Result<Box<dyn Queues>>;

    /// For each of `pes` PEs an unconnected queue pair and a completion queue, in mlx5's format.
    fn create_mlx5_queues(&self, _pes: usize) -> Result<Box<dyn Mlx5Queues>> {
        Err(NOT_MLX5)
    }
}

pub(crate) const NOT_MLX5: Error = Error::Unsupported {
    what: "posting from kernels to a NIC whose driver is not mlx5",
    remedy: "name a ConnectX-4 or later in FARPUT_NIC, or set FARPUT_MLX5=off",
};

/// One queue pair's memory, as the driver has mapped it.
#[derive(Clone, Copy, Debug)]
pub struct Mlx5Queue {
    /// The queue pair's number.
    pub number: u32,
    /// The send queue, and its slots.
    pub entries: (NonNull<u64>, u32),
    /// The completion queue, and its slots.
    pub completions: (NonNull<u64>, u32),
    /// The count of entries posted.
    pub send_record: NonNull<u32>,
    /// The count of completions taken.
    pub completion_record: NonNull<u32>,
    /// The register, and the bytes from it to the one with which it alternates.
    pub doorbell: (NonNull<u64>, u32),
}

// SAFETY: it only describes memory; whoever dereferences its addresses needs `unsafe`.
unsafe impl Send for Mlx5Queue {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mlx5Queue {}

/// Queue pairs whose memory kernels write and poll.
pub(crate) trait Mlx5Queues: Send + Sync {
    fn queues(&self) -> &[Mlx5Queue];

    /// Takes one path for each PE.
    fn connect(&self, paths: &[Path]) -> Result<()>;

    /// Moves a queue pair to the state in which every request fails.
    fn fail(&self, pe: usize);
}

/// Queue pairs on one completion queue, each known by the PE that it leads to. Dropping them ends all
/// that they have in flight.
pub(crate) trait Queues: Send {
    /// Makes the queue pair to `pe`, and gives the number by which its partner addresses it.
    fn create(&mut self, pe: usize) -> Result<u32>;

    /// Connects one that has been made.
    fn connect(&mut self, pe: usize, path: &Path) -> Result<()>;

    /// The most bytes that a work request may carry inline.
    fn max_inline(&self) -> usize;

    /// Posts a chain behind one doorbell.
    ///
    /// # Safety
    ///
    /// The chain is well formed and fits the queue. Its buffers stay valid until it completes.
    unsafe fn post(&mut self, pe: usize, chain: *mut ibv_send_wr) -> Result<()>;

    /// Fills the start of `completions`, and says how many there are.
    fn poll(&mut self, completions: &mut [MaybeUninit<ibv_wc>]) -> Result<usize>;

    /// Stops a queue pair for good, if it has been made. On return the NIC has let go of its buffers.
    fn reset(&mut self, pe: usize);
}

/// A C structure with all its fields zero.
///
/// # Safety
///
/// `T` is one of libibverbs's plain structures, in which zero is valid everywhere.
pub(crate) const unsafe fn zeroed<T>() -> T {
    // SAFETY: the caller vouches for the type.
    unsafe { std::mem::zeroed() }
}
