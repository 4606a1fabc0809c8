//! Submitting [AQL packets](farput_core::queue::aql) to a queue of AMD's HSA runtime. Not run on
//! hardware.

use std::sync::OnceLock;

use farput_core::Error;
use farput_core::queue::aql::{Attached, HsaQueue, Runtime};

use crate::Result;

/// A producer for `queue`, which finds the runtime's functions by itself. `examples/hsa.rs` uses one.
///
/// # Safety
///
/// The queue is a live one of this process's `libhsa-runtime64.so.1`. If it takes a single producer,
/// it has no other.
pub unsafe fn attach(queue: &HsaQueue) -> Result<Attached<'_>> {
    static RUNTIME: OnceLock<Option<Runtime>> = OnceLock::new();
    let runtime = RUNTIME.get_or_init(|| load().inspect_err(|error| log::warn!("{error}")).ok());
    let runtime = runtime.ok_or(Error::Unsupported {
        what: "an HSA queue without libhsa-runtime64.so.1",
        remedy: "install ROCm's runtime, or give your runtime's functions to `Attached::new`",
    })?;
    // SAFETY: the caller's promise is passed on.
    unsafe { Attached::new(queue, runtime) }
}

/// Whoever made the queue has loaded the library, so this finds the same copy by its name.
fn load() -> Result<Runtime, libloading::Error> {
    // SAFETY: loading it starts nothing, and these are the types in `hsa.h`.
    unsafe {
        // It is never unloaded, so its functions stay valid.
        let library =
            std::mem::ManuallyDrop::new(libloading::Library::new("libhsa-runtime64.so.1")?);
        Ok(Runtime {
            load_read_index: *library.get(b"hsa_queue_load_read_index_scacquire")?,
            load_write_index: *library.get(b"hsa_queue_load_write_index_relaxed")?,
            cas_write_index: *library.get(b"hsa_queue_cas_write_index_relaxed")?,
            store_signal: *library.get(b"hsa_signal_store_screlease")?,
        })
    }
}
