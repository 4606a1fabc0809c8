//! Contexts for kernels.

use std::ffi::c_int;

use farput::{Device, Job};

use super::arguments::{Out, cleared, given};
use super::error::{Failure, Result, Status, call};
use super::job::JobHandle;
use super::memory::Heap;

/// `farput_device`.
pub struct DeviceHandle {
    pub device: Device<'static>,
    pub heap: Heap,
}

impl DeviceHandle {
    pub fn quiet(&self) -> Result<()> {
        Ok(self.device.quiet()?)
    }
}

/// The number of the GPU that `Job::gpu` opens.
fn ordinal_of(job: &Job) -> Result<usize> {
    job.gpu()?;
    #[cfg(feature = "cuda")]
    if let Ok(cuda) = job.cuda() {
        return Ok(cuda.ordinal());
    }
    #[cfg(feature = "hip")]
    if let Ok(hip) = job.hip() {
        return Ok(hip.ordinal());
    }
    Err(Failure::invalid("this job has no GPU: CPU threads stand in for it"))
}

#[unsafe(no_mangle)]
extern "C" fn farput_gpu(job: Option<&JobHandle>, ordinal: Out<c_int>) -> Status {
    call("farput_gpu", || {
        let ordinal = given(ordinal, "ordinal")?.write(-1);
        *ordinal = ordinal_of(given(job, "job")?.job())? as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_open(
    job: Option<&JobHandle>,
    device: Out<*const DeviceHandle>,
) -> Status {
    call("farput_device_open", || {
        let (handle, job) = (cleared(device, "device")?, given(job, "job")?);
        // SAFETY: the device is kept in the job's handle.
        let device = unsafe { job.lend() }.device()?;
        *handle = job.devices.add(DeviceHandle { device, heap: job.default.heap });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_close(job: Option<&JobHandle>, device: *const DeviceHandle) -> Status {
    call("farput_device_close", || {
        given(job, "job")?.devices.remove(device, "device")?.map_or(Ok(()), |device| device.quiet())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_device_handle(
    device: Option<&DeviceHandle>,
    handle: *mut u8,
    size: usize,
) -> Status {
    call("farput_device_handle", || {
        let ours = given(device, "device")?.device.handle();
        let (bytes, handle) = (ours.as_bytes(), given(std::ptr::NonNull::new(handle), "handle")?);
        if size != bytes.len() {
            return Err(Failure::invalid(format!(
                "`size` is {size}, but a farput::Context has {} bytes",
                bytes.len()
            )));
        }
        // SAFETY: the caller's buffer is that long.
        unsafe { handle.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), size) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_address(
    device: Option<&DeviceHandle>,
    address: *const u8,
    for_kernels: Out<*const u8>,
) -> Status {
    call("farput_device_address", || {
        let (out, handle) = (cleared(for_kernels, "for_kernels")?, given(device, "device")?);
        let address = handle.device.address(handle.heap.slice(address, 1, "address")?)?;
        *out = std::ptr::with_exposed_provenance(address as usize);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_check(device: Option<&DeviceHandle>) -> Status {
    call("farput_device_check", || Ok(given(device, "device")?.device.check()?))
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_quiet(device: Option<&DeviceHandle>) -> Status {
    call("farput_device_quiet", || given(device, "device")?.quiet())
}
