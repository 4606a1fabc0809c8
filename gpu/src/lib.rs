//! What farput needs of a GPU, and what a kernel needs of farput.
//!
//! | Item | Its job |
//! |---|---|
//! | [`Platform`] | One GPU's memory: `cuda::Cuda` or `hip::Hip`, each with its feature, or [`Cpu`] for threads that stand in for a kernel |
//! | [`Pinned`], [`Registered`], [`DeviceMemory`] | [`Allocator`](farput_core::Allocator)s on any platform |
//! | [`DeviceContext`] | The rings and tables of one device context, and the [`Handle`] that kernels take |
//! | [`DeviceHeap`] | A transport between heaps in the memory of one machine's GPUs |
//! | [`OnStream`] | One-sided operations in the order of a stream |
//! | [`Communicator`] | Collectives on any device arrays |
//! | [`SharedBuffer`], [`Links`] | The memory and the links on which such a library is built |
//! | [`mlx5`] | Kernels that post to a NIC themselves |
//! | [`HEADERS`] | The device API, `farput/device.hpp`, for run-time compilers |
//!
//! This crate uses the core, `farput-os`, and `farput-backend-ipc` to pass descriptors. It knows no job:
//! `farput` implements [`StreamDevice`] and [`CommunicatorJob`], and runs the proxies.
//!
//! Start reading at `platform.rs`, and then `context.rs`. `layout/` has every structure that kernels
//! share with the host, and `include/farput/context.hpp` is where the kernels' side begins.

mod agree;
mod allocators;
mod atomic_unit;
mod communicator;
mod context;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device_heap;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod driver;
mod header;
mod heartbeat;
#[cfg(feature = "hip")]
pub mod hip;
mod launch;
mod layout;
mod links;
pub mod mlx5;
mod peer;
mod pinned_part;
mod platform;
mod pointer;
mod report;
mod ring_allocator;
mod segments;
mod sharing;
mod stream;
mod team;
mod worker;

pub use agree::fail_together;
pub use allocators::{Buffer, DeviceMemory, Pinned, Registered};
pub use atomic_unit::{AtomicRequest, AtomicUnit};
pub use communicator::Communicator;
pub use communicator::calls::CommunicatorOnStream;
pub use communicator::job::{
    CommunicatorJob, CommunicatorOptions, DepartureListener, ThreadContext, WaitReader,
};
pub use communicator::topology::{Link as LinkKind, Topology};
pub use context::{DeviceContext, DeviceContextOptions, DeviceRings, Handle};
pub use cpu::{Cpu, HostMemory};
pub use device_heap::reduce::REDUCE_SOURCE;
pub use device_heap::{DeviceHeap, DevicePeers};
#[cfg(any(feature = "cuda", feature = "hip"))]
pub use driver::{Gpu, Program, Stream};
pub use header::HEADERS;
pub use heartbeat::awaited_rank;
pub use launch::{CompileError, Grid, Kernels};
pub use layout::LAYOUT_VERSION;
pub use links::Links;
pub use peer::{Exported, GRANULE, GpuId, Link, VirtualMemory};
pub use pinned_part::PinnedPart;
pub use platform::Platform;
pub use pointer::{is_gpu_memory, is_known_host_memory};
pub use report::{DeviceStop, KernelWait, WaitEnd};
pub use ring_allocator::RingAllocator;
pub use segments::{Atomics, KernelSegment};
pub use sharing::even::EvenHeaps;
pub use sharing::whole::SharedBuffer;
pub use stream::array::{Float16, GpuArray};
pub use stream::kernels::StreamKernels;
pub use stream::{OnStream, StreamDevice};
pub use team::{TeamId, heap_reserve};

/// Takes a lock whose data a panic cannot leave half changed.
fn locked<T>(lock: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    lock.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
