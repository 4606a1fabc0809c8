//! One-sided communication (put, get, atomics, signals, collectives) from GPU kernels and host threads.
//!
//! A job is a set of *processing elements* (PEs). Each owns symmetric memory with the same layout,
//! which the others read and write without its taking part.
//!
//! ```
//! let received = farput::spawn(4, |job| {
//!     let pe = job.context();
//!     let inbox = pe.alloc::<usize>(1)?;
//!     pe.p(inbox.at(0), pe.pe(), (pe.pe() + 1) % pe.size())?;
//!     pe.barrier_all()?;
//!     pe.g(inbox.at(0), pe.pe())
//! })?;
//! assert_eq!(received, [3, 0, 1, 2]);
//! # Ok::<(), farput::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Start a job of processes or threads, and change its settings | [`Job::start`], [`spawn`], [`Builder`] |
//! | Communicate from the host | [`Context`] |
//! | Communicate from tasks, without blocking | [`Nonblocking`] |
//! | Communicate from a kernel | [`Job::device`], and the header `farput/device.hpp` in [`gpu`] |
//! | Communicate in the order of a stream or a graph | [`Device::on_stream`] |
//! | Run collectives on any device arrays | [`Job::communicator`] |
//! | Send, receive and run collectives on any host arrays | [`HostCommunicator`] |
//! | Go on after a PE has died | [`Job::shrink`] |
//! | See what a stuck job waits for, or where time goes | [`status`] |
//! | Keep handles without borrowing their job | [`Job::own`], [`Owned`] |
//! | Write a binding to another language | [`untyped`] |
//! | Add a backend | [`backend`] |
//! | Embed the bare core | [`farput_core`] |

mod agreement;
pub mod backend;
mod bootstrap;
mod builder;
pub mod command;
mod communicator;
mod context;
mod device;
mod ending;
mod error;
mod forks;
mod heap;
mod heap_memory;
mod hold;
mod host_communicator;
#[cfg(feature = "hip")]
pub mod hsa;
mod info;
mod instance;
mod job;
mod limits;
mod liveness;
mod logging;
#[cfg(doctest)]
mod manual;
mod membership;
mod mlx5;
#[cfg(feature = "nvshmem-compat")]
pub mod nvshmem;
mod origin;
mod owned;
mod proxy_threads;
mod reactor;
mod segment;
mod settings;
mod shrink;
mod spawn;
pub mod status;
mod unique_id;
pub mod untyped;

pub use backend::Backend;
#[cfg(feature = "ro-mpi")]
pub use backend::mpi;
pub use builder::Builder;
pub use context::OwnedContext;
pub use device::Device;
pub use error::{Error, Result};
pub use farput_backend_ro_mpi::format as reverse_offload;
pub use farput_core::{
    self, Addend, AtomicInteger, AtomicScalar, Awaited, Batch, Bootstrap, Combiner, Compare,
    Condition, Context, ContextOptions, Element, Error as CoreError, HeapUsage, LockGuard, Loss,
    Nonblocking, Number, PeerState, Reduction, Scalar, Scan, SharedCell, SignalOp, Slice,
    Symmetric, Team, Var, bf16, f16,
};
pub use farput_gpu::{
    self as gpu, Communicator, CommunicatorOnStream, CommunicatorOptions, Float16, GpuArray,
    OnStream, StreamKernels, Topology,
};
pub use farput_rendezvous::ThreadSeat;
pub use heap::Heap;
pub use hold::{OwnedArray, OwnedDevice, OwnedTeam};
pub use host_communicator::{HostCommunicator, Request};
pub use job::Job;
pub use logging::log_to_stderr;
pub use owned::{Borrower, Owned};
pub use segment::TeamSegment;
pub use settings::{HeapKind, RingFormat, Spin};
pub use shrink::Shrunk;
pub use spawn::spawn;
pub use unique_id::UniqueId;
