//! NVSHMEM's proxy channel as a ring format, so that kernels built against NVSHMEM run on farput's
//! proxy, over any transport. Most programs use it through `farput::nvshmem`.
//!
//! | Item | Its job |
//! |---|---|
//! | [`wire`] | Requests and their words, in both directions |
//! | [`Nvshmem`] | The format: it turns requests into commands, and answers them |
//! | [`Counters`] | What kernels and the proxy tell each other beside the ring |
//! | [`HEADER`] | `farput/nvshmem.cuh`, which lets the host attach a compiled module |
#![no_std]

mod counters;
mod format;
mod version;
pub mod wire;

pub use counters::{Counters, Notice, TimeoutRecord};
pub use format::Nvshmem;
pub use version::Version;

/// The path of the attach header below the include folder, and its text.
pub const HEADER: (&str, &str) =
    ("farput/nvshmem.cuh", include_str!("../include/farput/nvshmem.cuh"));
