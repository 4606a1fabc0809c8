//! The kernels of `kernels.cuh`.

use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use farput_core::Result;

use crate::{GpuId, Kernels, Platform};

/// In the order of `Collective`.
pub(super) const IN_PACKETS: [&CStr; 6] = [
    c"farput_small_all_reduce",
    c"farput_small_reduce",
    c"farput_small_reduce_scatter",
    c"farput_small_all_gather",
    c"farput_small_broadcast",
    c"farput_small_all_to_all",
];
pub(super) const ALL_REDUCE_OF_TWO: &CStr = c"farput_small_all_reduce_of_two";
pub(super) const LARGE: &CStr = c"farput_large";
pub(super) const LARGE_ALL_REDUCE: &CStr = c"farput_large_all_reduce";
pub(super) const SEND_RECEIVE: &CStr = c"farput_send_receive";
pub(super) const UNEVEN: &CStr = c"farput_uneven";

pub(super) const SOURCE: &str = include_str!("kernels.cuh");

/// Compiles and loads them, unless another communicator of this process has them on that GPU.
pub(super) fn load(gpu: &Arc<dyn Platform>) -> Result<Arc<dyn Kernels>> {
    static LOADED: Mutex<Vec<(GpuId, Weak<dyn Kernels>)>> = Mutex::new(Vec::new());
    let (id, mut loaded) = (gpu.id()?, LOADED.lock().unwrap_or_else(PoisonError::into_inner));
    if let Some(kernels) =
        loaded.iter().find(|known| known.0 == id).and_then(|known| known.1.upgrade())
    {
        return Ok(kernels);
    }
    let kernels: Arc<dyn Kernels> = gpu.clone().kernels(SOURCE, &[])?.into();
    IN_PACKETS
        .into_iter()
        .chain([ALL_REDUCE_OF_TWO, LARGE, LARGE_ALL_REDUCE, SEND_RECEIVE, UNEVEN])
        .try_for_each(|name| kernels.load_now(name))?;
    loaded.retain(|known| known.0 != id);
    loaded.push((id, Arc::downgrade(&kernels)));
    Ok(kernels)
}
