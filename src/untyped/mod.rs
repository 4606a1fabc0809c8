//! Operations on bytes, an element type and an operation, for bindings to other languages.
//!
//! A binding learns its element types at run time, and often knows memory only by address. This
//! layer checks such arguments and makes the typed call. `farput.h` is written on it.
//!
//! | To | Use |
//! |---|---|
//! | Keep jobs, teams and arrays in the other language's objects | [`Job::own`](crate::Job::own) |
//! | Name symmetric memory | A [`Slice<u8>`](crate::Slice), from an array or from [`Host::bytes_at`] |
//! | Put, get, do atomics, wait and reduce from the host | [`Host`] |
//! | Do the same on a stream | [`stream`] |
//! | Reduce any device arrays, or any host arrays | [`communicator`], [`host_communicator`] |
//! | Do what needs no element type, such as a broadcast or a barrier | The typed call, on bytes |
//!
//! A single value is passed as its bits, in the low bytes of a `u64`.
//!
//! ```
//! use farput::untyped::{DataType, Host};
//!
//! let sums = farput::spawn(3, |job| {
//!     let (pe, host) = (job.context(), Host::new(job, job.context()));
//!     let bytes = pe.alloc::<u8>(4)?;
//!     pe.write(&bytes, &1.5_f32.to_ne_bytes())?;
//!     let (array, sum) = ((&bytes).into(), farput::Reduction::Sum);
//!     host.reduce(&pe.team_world(), array, array, DataType::F32, sum)?;
//!     pe.g(array.cast::<f32>()?.at(0), pe.pe())
//! })?;
//! assert_eq!(sums, [4.5; 3]);
//! # Ok::<(), farput::Error>(())
//! ```

mod at_once;
pub mod communicator;
mod data_type;
mod host;
pub mod host_communicator;
pub mod stream;
mod transfer;

pub use data_type::DataType;
pub use farput_core::{Atomic, AtomicOp, Width};
pub use host::Host;
pub use transfer::{Returns, Signal};
