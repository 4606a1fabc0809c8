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
    !is_known_host_memory(address, len) && ask(address)
}

/// Whether [`is_gpu_memory`] would say no without asking the driver.
#[inline]
pub fn is_known_host_memory(address: u64, len: usize) -> bool {
    entry_of(address).load(Relaxed) == address / GRANULE as u64 && len < ALWAYS_ASK
}

#[inline]
fn entry_of(address: u64) -> &'static AtomicU64 {
    &ON_HOST[(address / GRANULE as u64) as usize % ON_HOST.len()]
}

#[inline(never)]
fn ask(address: u64) -> bool {
    let drivers: &[fn(u64) -> bool] = &[
        #[cfg(feature = "cuda")]
        crate::cuda::is_device_memory,
        #[cfg(feature = "hip")]
        crate::hip::is_device_memory,
    ];
    let is_gpus = drivers.iter().any(|has| has(address));
    entry_of(address).store(if is_gpus { u64::MAX } else { address / GRANULE as u64 }, Relaxed);
    is_gpus
}
