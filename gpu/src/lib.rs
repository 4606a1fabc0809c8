//! What farput needs of a GPU, and what a kernel needs of farput.
//!
//! | Item | Its job |
//! |---|---|
//! | [`Platform`] | One GPU's memory: `cuda::Cuda` or `hip::Hip`, each with its feature, or [`Cpu`] for threads that stand in for a kernel |
//! | [`Pinned`], [`Registered`], [`DeviceMemory`] | [`Allocator`](farput_core::Allocator)s on any platform |
//! | [`Channel`] | The rings and tables of one device context, and the [`Handle`] that kernels take |
//! | [`DeviceHeap`] | A transport between heaps in the memory of one machine's GPUs |
//! | [`HEADERS`] | The device API, `farput/device.hpp`, for run-time compilers |

mod allocators;
mod channel;
#[doc(hidden)]
pub mod collective;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device_heap;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod driver;
#[cfg(test)]
mod generate;
mod header;
#[cfg(feature = "hip")]
pub mod hip;
mod launch;
mod layout;
#[doc(hidden)]
pub mod mlx5;
mod pinned_part;
mod platform;
mod pointer;
#[doc(hidden)]
pub mod reach;
mod report;
mod ring_allocator;
mod segments;
mod sharing;
#[doc(hidden)]
pub mod stream_calls;
mod team;
mod worker;

pub use allocators::{Buffer, DeviceMemory, Pinned, Registered};
pub use channel::{Channel, ChannelOptions, ChannelRings, Handle};
pub use cpu::{Cpu, HostMemory};
pub use device_heap::host_atomics::{AtomicRequest, AtomicUnit};
pub use device_heap::reduce::REDUCE_SOURCE;
pub use device_heap::{DeviceHeap, DevicePeers};
#[cfg(any(feature = "cuda", feature = "hip"))]
pub use driver::{Gpu, Program, Stream};
pub use header::HEADERS;
pub use launch::{CompileError, Grid, Kernels};
pub use layout::LAYOUT_VERSION;
#[doc(hidden)]
pub use layout::REDUCTIONS;
pub use pinned_part::PinnedPart;
pub use platform::Platform;
pub use pointer::is_gpu_memory;
pub use report::{DeviceStop, KernelWait, WaitEnd};
pub use ring_allocator::RingAllocator;
pub use segments::{Atomics, KernelSegment};
#[doc(hidden)]
pub use sharing::{
    EvenHeaps, Exported, GRANULE, GpuId, Link, SharedBuffer, VirtualMemory, fail_together,
};
pub use team::{TeamId, heap_reserve};

/// Takes a lock whose data a panic cannot leave half changed.
fn locked<T>(lock: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    lock.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
