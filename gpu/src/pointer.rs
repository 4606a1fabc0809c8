//! Telling a GPU's memory from the host's, for interfaces that take any pointer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::GRANULE;

/// Asking the driver takes half a microsecond, which matters little from this length on.
const ALWAYS_ASK: usize = 256 << 10;

/// A direct-mapped cache of the granules that the driver last said were host memory.
static ON_HOST: [AtomicU64; 1024] = [const { AtomicU64::new(u64::MAX) }; 1024];

/// Whether the `len` bytes at `address` are GPU memory that the CPU cannot touch. For a short range
/// it trusts an earlier answer that the granule was host memory.
#[inline]
pub fn is_gpu_memory(address: u64, len: usize) -> bool {
    let granule = address / GRANULE as u64;
    let known = &ON_HOST[granule as usize % ON_HOST.len()];
    (known.load(Relaxed) != granule || len >= ALWAYS_ASK) && ask(address, known)
}

#[inline(never)]
fn ask(address: u64, known: &AtomicU64) -> bool {
    let drivers: &[fn(u64) -> bool] = &[
        #[cfg(feature = "cuda")]
        crate::cuda::is_device_memory,
        #[cfg(feature = "hip")]
        crate::hip::is_device_memory,
    ];
    let is_gpus = drivers.iter().any(|has| has(address));
    known.store(if is_gpus { u64::MAX } else { address / GRANULE as u64 }, Relaxed);
    is_gpus
}
