//! The pages that have Rust in them, as doctests. `scripts/snippets.py` checks that none is missing.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/async.md")]
struct Async;

#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

#[doc = include_str!("../docs/backends.md")]
struct Backends;

#[cfg(feature = "cuda")]
#[doc = include_str!("../docs/device-heaps.md")]
struct DeviceHeaps;

#[doc = include_str!("../docs/failure.md")]
struct Failure;

#[doc = include_str!("../docs/host-api.md")]
struct HostApi;

#[doc = include_str!("../docs/messages.md")]
struct Messages;

#[cfg(feature = "cuda")]
#[doc = include_str!("../docs/moe.md")]
struct Moe;

#[cfg(feature = "ro-mpi")]
#[doc = include_str!("../docs/mpi.md")]
struct Mpi;

#[doc = include_str!("../docs/starting.md")]
struct Starting;

#[doc = include_str!("../docs/bindings.md")]
struct Bindings;

#[cfg(feature = "cuda")]
#[doc = include_str!("../docs/collectives.md")]
struct Collectives;
#[cfg(feature = "cuda")]
#[doc = include_str!("../docs/rust-kernels.md")]
struct RustKernels;
#[cfg(feature = "cuda")]
#[doc = include_str!("../docs/streams.md")]
struct Streams;
