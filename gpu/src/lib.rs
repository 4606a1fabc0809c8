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
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device_heap;
mod header;
#[cfg(feature = "hip")]
pub mod hip;
mod host_atomics;
mod launch;
mod layout;
#[doc(hidden)]
pub mod mlx5;
mod platform;
#[doc(hidden)]
pub mod reach;
mod report;
mod sharers;
mod team;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod vendor;

pub use allocators::{Buffer, DeviceMemory, Pinned, Registered};
pub use channel::{Channel, ChannelOptions, ChannelRings, Handle};
pub use cpu::{Cpu, HostMemory};
pub use device_heap::DeviceHeap;
pub use header::HEADERS;
pub use host_atomics::{AtomicRequest, AtomicUnit};
pub use launch::{CompileError, Grid, Kernels};
pub use layout::LAYOUT_VERSION;
pub use platform::{Exported, Platform};
pub use report::{KernelWait, WaitEnd};
pub use team::{TeamId, heap_reserve};
