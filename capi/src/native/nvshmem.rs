//! `farput_nvshmem.h`: modules of kernels that were built against NVSHMEM.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use farput::nvshmem::{Nvshmem, Options};

use super::arguments::{cleared, close, given};
use super::error::{Result, Status, call};
use super::job::JobHandle;
use super::memory::Heap;
use crate::handle::{Handled, Kind};
use crate::{Handle, Out};

/// `farput_nvshmem`.
pub struct ModuleHandle {
    module: Nvshmem<'static>,
    heap: Heap,
}

// SAFETY: no other type has this kind.
unsafe impl Handled for ModuleHandle {
    const KIND: Kind = Kind::NvshmemModule;
}

impl ModuleHandle {
    pub fn quiet(&self) -> Result<()> {
        Ok(self.module.synchronize()?)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_nvshmem_open(
    job: Handle<JobHandle>,
    kernel: Option<NonNull<c_void>>,
    direct: c_int,
    module: Out<Handle<ModuleHandle>>,
) -> Status {
    call("farput_nvshmem_open", || {
        let (handle, job) = (cleared(module, "module")?, given(job, "job")?);
        let (kernel, mut options) = (given(kernel, "kernel")?.as_ptr(), Options::default());
        options.direct = direct != 0;
        // SAFETY: the caller vouches for the kernel, and the module is kept in the job's handle.
        let module = unsafe { job.lend().nvshmem(job.job().cuda()?.program_of(kernel)?, options) }?;
        *handle = job.modules.add(ModuleHandle { module, heap: job.default.heap })?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_nvshmem_close(job: Handle<JobHandle>, module: Handle<ModuleHandle>) -> Status {
    call("farput_nvshmem_close", || {
        let handle = close(&given(job, "job")?.modules, module, "module")?;
        Ok(handle.map_or(Ok(()), |handle| handle.module.detach())?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_nvshmem_address(
    module: Handle<ModuleHandle>,
    address: *const u8,
    for_kernels: Out<*const u8>,
) -> Status {
    call("farput_nvshmem_address", || {
        let (out, handle) = (cleared(for_kernels, "for_kernels")?, given(module, "module")?);
        let address = handle.module.address(handle.heap.slice(address, 1, "address")?)?;
        *out = std::ptr::with_exposed_provenance(address as usize);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_nvshmem_synchronize(
    module: Handle<ModuleHandle>,
    stream: *mut c_void,
) -> Status {
    call("farput_nvshmem_synchronize", || {
        // SAFETY: the caller vouches for the stream.
        Ok(unsafe { given(module, "module")?.module.synchronize_stream(stream) }?)
    })
}
