//! farput's calls for GPU kernels that are written in Rust, for the target `nvptx64-nvidia-cuda`.
//!
//! The crate has no protocol of its own, and may use only `core` and `bytemuck`. Each call is a
//! function of the C++ header `farput/c_linkage.hpp`, which the host's `Cuda::link` compiles and
//! links to the kernel's PTX. Start reading at [`Context`].
//!
//! ```
//! use farput_kernel::{Context, Result, Symmetric};
//!
//! fn greet(pe: &Context, inbox: Symmetric<u64>) -> Result<()> {
//!     pe.p(inbox, 42, (pe.pe() + 1) % pe.size())?;
//!     pe.barrier()
//! }
//! ```
#![no_std]

mod context;
mod sys;
mod values;

pub use context::Context;
pub use values::{
    AtomicInteger, AtomicScalar, Compare, Error, Result, Scalar, SignalOp, Symmetric,
};
