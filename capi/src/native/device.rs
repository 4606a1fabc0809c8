//! Contexts for kernels.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::OnceLock;

use farput::gpu::{KernelWait, WaitEnd};
use farput::{Device, Job, StreamKernels, Team};

use super::arguments::{cleared, close, given, natural};
use super::error::{Failure, Result, Status, call, write_text};
use super::job::JobHandle;
use super::memory::Heap;
use crate::handle::{Handled, Kind};
use crate::{Handle, Out};

/// `farput_device`.
pub struct DeviceHandle {
    pub device: Device<'static>,
    pub heap: Heap,
    /// Those of its operations on streams, once they are loaded.
    pub kernels: OnceLock<StreamKernels>,
}

// SAFETY: no other type has this kind.
unsafe impl Handled for DeviceHandle {
    const KIND: Kind = Kind::Device;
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
extern "C" fn farput_gpu(job: Handle<JobHandle>, ordinal: Out<c_int>) -> Status {
    call("farput_gpu", || {
        let ordinal = given(ordinal, "ordinal")?.write(-1);
        *ordinal = ordinal_of(given(job, "job")?.job())? as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_open(
    job: Handle<JobHandle>,
    device: Out<Handle<DeviceHandle>>,
) -> Status {
    call("farput_device_open", || {
        let (handle, job) = (cleared(device, "device")?, given(job, "job")?);
        // SAFETY: the device is kept in the job's handle.
        let device = unsafe { job.lend() }.device()?;
        *handle = job.devices.add(DeviceHandle {
            device,
            heap: job.default.heap,
            kernels: OnceLock::new(),
        })?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_close(job: Handle<JobHandle>, device: Handle<DeviceHandle>) -> Status {
    call("farput_device_close", || {
        close(&given(job, "job")?.devices, device, "device")?
            .map_or(Ok(()), |device| device.quiet())
    })
}

/// Fills the C++ object at the argument `name` with `bytes`, if `size` says that it is of `class`.
///
/// # Safety
///
/// `object` is null, or valid for writes of `size` bytes.
pub unsafe fn fill(
    (object, size): (*mut u8, usize),
    name: &str,
    class: &str,
    bytes: &[u8],
) -> Result<()> {
    let (object, right) = (given(NonNull::new(object), name)?, bytes.len());
    if size != right {
        return Err(Failure::invalid(format!("`size` is {size}, but a {class} has {right} bytes")));
    }
    // SAFETY: the caller's promise is passed on.
    unsafe { object.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), size) };
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_device_handle(
    device: Handle<DeviceHandle>,
    handle: *mut u8,
    size: usize,
) -> Status {
    call("farput_device_handle", || {
        let ours = given(device, "device")?.device.handle();
        // SAFETY: the header asks that of the caller.
        unsafe { fill((handle, size), "handle", "farput::Context", ours.as_bytes()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_device_team(
    device: Handle<DeviceHandle>,
    team: Handle<Team<'static>>,
    id: *mut u8,
    size: usize,
) -> Status {
    call("farput_device_team", || {
        let ours = given(device, "device")?.device.team(given(team, "team")?)?;
        // SAFETY: the header asks that of the caller.
        unsafe { fill((id, size), "id", "farput::TeamId", ours.as_bytes()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_handle_size() -> usize {
    size_of::<farput::gpu::Handle>()
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_team_id_size() -> usize {
    size_of::<farput::gpu::TeamId>()
}

#[unsafe(no_mangle)]
extern "C" fn farput_peer_address(
    job: Handle<JobHandle>,
    address: *const u8,
    pe: c_int,
    on_gpu: Out<*const u8>,
) -> Status {
    call("farput_peer_address", || {
        let (out, job) = (cleared(on_gpu, "on_gpu")?, given(job, "job")?);
        let object = job.default.heap.slice(address, 1, "address")?;
        let mapped = job.job().device_address(object, natural(pe, "pe")?)?;
        *out = std::ptr::with_exposed_provenance(mapped.unwrap_or(0) as usize);
        Ok(())
    })
}

/// `farput_wait`.
#[repr(C)]
struct Wait {
    block: u32,
    thread: u32,
    waited_ns: u64,
    end: Status,
    text: [u8; 236],
}

impl From<KernelWait> for Wait {
    fn from(wait: KernelWait) -> Self {
        let end = match wait.end {
            None => Status::Ok,
            Some(WaitEnd::Timeout) => Status::Timeout,
            Some(WaitEnd::PeerFailed) => Status::PeerFailed,
            Some(_) => Status::Stopped,
        };
        let mut text = [0; _];
        write_text(&mut text, wait);
        let waited_ns = wait.waited.as_nanos() as u64;
        Self { block: wait.block, thread: wait.thread, waited_ns, end, text }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_device_waits(
    device: Handle<DeviceHandle>,
    waits: *mut Wait,
    capacity: usize,
    count: Out<usize>,
) -> Status {
    call("farput_device_waits", || {
        let count = given(count, "count")?.write(0);
        let found = given(device, "device")?.device.waits();
        for (index, &wait) in found.iter().enumerate().take(capacity) {
            // SAFETY: the caller's array has room for `capacity`.
            unsafe { given(NonNull::new(waits), "waits")?.add(index).write(wait.into()) };
        }
        *count = found.len();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_address(
    device: Handle<DeviceHandle>,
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
extern "C" fn farput_device_check(device: Handle<DeviceHandle>) -> Status {
    call("farput_device_check", || Ok(given(device, "device")?.device.check()?))
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_quiet(device: Handle<DeviceHandle>) -> Status {
    call("farput_device_quiet", || given(device, "device")?.quiet())
}
