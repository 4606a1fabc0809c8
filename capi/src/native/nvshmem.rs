//! `farput_nvshmem.h`: modules of kernels that were built against NVSHMEM.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use farput::nvshmem::{Nvshmem, Options};

use super::arguments::{cleared, close, required, symmetric};
use super::error::Result;
use super::export::c_functions;
use super::handles::{Job, Module, host_of};
use crate::{Handle, Out};

c_functions!(
    fn farput_nvshmem_open(
        job: Handle<Job>,
        kernel: *mut c_void,
        direct: c_int,
        module: Out<Handle<Module>>,
    ) -> Result<()> {
        let (handle, job) = (cleared(module, "module")?, required(&job, "job")?);
        let (kernel, mut options) = (required(NonNull::new(kernel), "kernel")?, Options::default());
        options.direct = direct != 0;
        // SAFETY: the caller vouches for the kernel.
        let program = unsafe { job.job.cuda()?.program_of(kernel.as_ptr()) }?;
        *handle = job.modules.add(job.job.own::<Nvshmem>(|job| job.nvshmem(program, options))?)?;
        Ok(())
    }

    fn farput_nvshmem_close(job: Handle<Job>, module: Handle<Module>) -> Result<()> {
        let closed = close(&required(&job, "job")?.modules, module, "module")?;
        Ok(closed.map_or(Ok(()), |module| module.consume(|_, module| module.detach()))?)
    }

    fn farput_nvshmem_address(
        module: Handle<Module>,
        address: *const c_void,
        for_kernels: Out<*const c_void>,
    ) -> Result<()> {
        let (out, module) = (cleared(for_kernels, "for_kernels")?, required(&module, "module")?);
        let address = module.get().address(symmetric(&host_of(module), address, 1, "address")?)?;
        *out = std::ptr::with_exposed_provenance(address as usize);
        Ok(())
    }

    fn farput_nvshmem_synchronize(module: Handle<Module>, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        Ok(unsafe { required(&module, "module")?.get().synchronize_stream(stream) }?)
    }
);
