//! Contexts for kernels.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use farput::gpu::{KernelWait, WaitEnd};

use super::arguments::{cleared, close, fill, non_negative, required, symmetric};
use super::error::{Failure, Result, Status, write_text};
use super::export::{c_functions, c_struct};
use super::handles::{Device, Job, Team, host_of};
use crate::{Handle, Out};

/// The number of the GPU that `Job::gpu` opens.
fn ordinal_of(job: &farput::Job) -> Result<usize> {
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

c_struct! {
    "farput_wait": struct Wait { block: u32, thread: u32, waited_ns: u64, end: Status, text: [u8; 236] }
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

c_functions!(
    fn farput_gpu(job: Handle<Job>, ordinal: Out<c_int>) -> Result<()> {
        let ordinal = required(ordinal, "ordinal")?.write(-1);
        *ordinal = ordinal_of(&required(&job, "job")?.job)? as c_int;
        Ok(())
    }

    fn farput_device_open(job: Handle<Job>, device: Out<Handle<Device>>) -> Result<()> {
        let (handle, job) = (cleared(device, "device")?, required(&job, "job")?);
        let device = job.job.own::<farput::Device>(|job| job.device())?;
        *handle = job.devices.add(Device { device, kernels: OnceLock::new() })?;
        Ok(())
    }

    fn farput_device_close(job: Handle<Job>, device: Handle<Device>) -> Result<()> {
        let closed = close(&required(&job, "job")?.devices, device, "device")?;
        Ok(closed.map_or(Ok(()), |closed| closed.device.get().quiet())?)
    }

    fn farput_device_handle(
        device: Handle<Device>,
        handle: *mut c_void,
        size: usize,
    ) -> Result<()> {
        let ours = required(&device, "device")?.device.get().handle();
        // SAFETY: the header asks that of the caller.
        unsafe { fill((handle, size), "handle", "farput::Context", ours.as_bytes()) }
    }

    fn farput_device_team(
        device: Handle<Device>,
        team: Handle<Team>,
        id: *mut c_void,
        size: usize,
    ) -> Result<()> {
        let ours =
            required(&device, "device")?.device.get().team(required(&team, "team")?.get())?;
        // SAFETY: the header asks that of the caller.
        unsafe { fill((id, size), "id", "farput::TeamId", ours.as_bytes()) }
    }

    fn farput_device_handle_size() -> usize {
        size_of::<farput::gpu::Handle>()
    }

    fn farput_device_team_id_size() -> usize {
        size_of::<farput::gpu::TeamId>()
    }

    fn farput_peer_address(
        job: Handle<Job>,
        address: *const c_void,
        pe: c_int,
        on_gpu: Out<*const c_void>,
    ) -> Result<()> {
        let (out, job) = (cleared(on_gpu, "on_gpu")?, required(&job, "job")?);
        let object = symmetric(job.host(), address, 1, "address")?;
        let mapped = job.job.device_address(object, non_negative(pe, "pe")?)?;
        *out = std::ptr::with_exposed_provenance(mapped.unwrap_or(0) as usize);
        Ok(())
    }

    fn farput_device_waits(
        device: Handle<Device>,
        waits: *mut Wait,
        capacity: usize,
        count: Out<usize>,
    ) -> Result<()> {
        let count = required(count, "count")?.write(0);
        let found = required(&device, "device")?.device.get().waits();
        for (index, &wait) in found.iter().enumerate().take(capacity) {
            // SAFETY: the caller's array has room for `capacity`.
            unsafe { required(NonNull::new(waits), "waits")?.add(index).write(wait.into()) };
        }
        *count = found.len();
        Ok(())
    }

    fn farput_device_address(
        device: Handle<Device>,
        address: *const c_void,
        for_kernels: Out<*const c_void>,
    ) -> Result<()> {
        let (out, device) =
            (cleared(for_kernels, "for_kernels")?, &required(&device, "device")?.device);
        let address = device.get().address(symmetric(&host_of(device), address, 1, "address")?)?;
        *out = std::ptr::with_exposed_provenance(address as usize);
        Ok(())
    }

    fn farput_device_check(device: Handle<Device>) -> Result<()> {
        Ok(required(&device, "device")?.device.get().check()?)
    }

    fn farput_device_quiet(device: Handle<Device>) -> Result<()> {
        Ok(required(&device, "device")?.device.get().quiet()?)
    }
);
