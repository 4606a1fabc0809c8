//! NVSHMEM's proxy ring as a ring format, so that kernels built against NVSHMEM run on farput's
//! proxy, over any transport. Most programs use it through `farput::nvshmem`.
//!
//! | Item | Its job |
//! |---|---|
//! | [`wire`] | Requests and their words, in both directions |
//! | [`Nvshmem`] | The format: it turns requests into commands, and answers them |
//! | [`Counters`] | What kernels and the proxy tell each other beside the ring |
//! | `include/farput/nvshmem.cuh` | The header that lets the host attach a compiled module |
//! | `attach` | The host's side of that header, with the feature `attach` |
//!
//! The format uses only the core, and needs no `std`. Attaching uses `farput-gpu` too. Start reading
//! at `wire/mod.rs`. NVSHMEM's sources call the ring a "channel", which in farput means something else.
#![cfg_attr(not(feature = "attach"), no_std)]

#[cfg(feature = "attach")]
pub mod attach;
mod counters;
mod format;
mod version;
pub mod wire;

pub use counters::{Counters, Notice, TimeoutRecord};
pub use format::Nvshmem;
pub use version::Version;
