//! A job, and the handles that it owns.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use farput::{CoreError, Job, PeerState, Symmetric, Team};

use super::arguments::{given, natural, or_none};
use super::context::ContextHandle;
use super::device::DeviceHandle;
use super::error::{Failure, Result, Status, call};
use crate::locked;

/// The open handles of one kind. Closing one twice is an error, since it is looked up and not read.
pub struct Handles<T>(Mutex<Vec<Arc<T>>>);

impl<T> Handles<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn add(&self, value: T) -> *const T {
        let value = Arc::new(value);
        locked(&self.0).push(value.clone());
        Arc::as_ptr(&value)
    }

    /// Takes out what the argument `name` points at. Null is nothing, as for `free`.
    pub fn remove(&self, handle: *const T, name: &str) -> Result<Option<Arc<T>>> {
        let mut open = locked(&self.0);
        match open.iter().position(|value| Arc::as_ptr(value) == handle) {
            Some(index) => Ok(Some(open.swap_remove(index))),
            None if handle.is_null() => Ok(None),
            None => Err(Failure::invalid(format!(
                "`{name}` is closed already, is another job's, or is one that the job keeps"
            ))),
        }
    }

    /// Does `step` for each, whatever fails, and gives the first error.
    fn for_each(&self, step: impl Fn(&T) -> Result<()>) -> Result<()> {
        locked(&self.0).iter().map(|value| step(value)).fold(Ok(()), Result::and)
    }
}

/// `farput_job`. Its fields borrow from the last, and are dropped before it.
pub struct JobHandle {
    #[cfg(feature = "nvshmem-compat")]
    pub modules: Handles<super::nvshmem::ModuleHandle>,
    pub devices: Handles<DeviceHandle>,
    pub contexts: Handles<ContextHandle>,
    pub teams: Handles<Team<'static>>,
    /// What has been allocated, by address.
    pub objects: Mutex<HashMap<usize, Symmetric<'static, u8>>>,
    pub world: Team<'static>,
    pub shared: Team<'static>,
    pub default: ContextHandle,
    job: Arc<Job>,
}

impl JobHandle {
    pub fn new(job: Arc<Job>) -> Self {
        // SAFETY: the fields that borrow the job are dropped before the hold on it.
        let context = unsafe { &*Arc::as_ptr(&job) }.context();
        Self {
            #[cfg(feature = "nvshmem-compat")]
            modules: Handles::new(),
            devices: Handles::new(),
            contexts: Handles::new(),
            teams: Handles::new(),
            objects: Mutex::default(),
            world: context.team_world(),
            shared: context.team_shared(),
            default: ContextHandle::new(context),
            job,
        }
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    /// # Safety
    ///
    /// Whatever borrows it is kept only in this handle's fields.
    pub unsafe fn lend(&self) -> &'static Job {
        // SAFETY: those fields are dropped before the hold on the job.
        unsafe { &*Arc::as_ptr(&self.job) }
    }

    /// Completes all that this PE has started, and waits for the others to have done so.
    fn complete(&self) -> Result<()> {
        let devices = self.devices.for_each(DeviceHandle::quiet);
        #[cfg(feature = "nvshmem-compat")]
        let devices = devices.and(self.modules.for_each(super::nvshmem::ModuleHandle::quiet));
        let contexts = self.contexts.for_each(|handle| Ok(handle.context.quiet()?));
        let barrier = self.default.context.barrier_all();
        devices.and(contexts).and(barrier.map_err(Failure::from))
    }
}

#[unsafe(no_mangle)]
extern "C" fn farput_finish(job: Option<Box<JobHandle>>) -> Status {
    call("farput_finish", move || job.map_or(Ok(()), |job| job.complete()))
}

#[unsafe(no_mangle)]
extern "C" fn farput_fail(job: Option<Box<JobHandle>>) {
    call("farput_fail", move || {
        // Before the devices go: freeing their memory waits for peers' kernels on the same GPU.
        if let Some(job) = job {
            farput::command::mark_failed(job.job());
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn farput_rank(job: Option<&JobHandle>) -> c_int {
    or_none(job.map(|job| job.world.rank()))
}

#[unsafe(no_mangle)]
extern "C" fn farput_size(job: Option<&JobHandle>) -> c_int {
    or_none(job.map(|job| job.world.size()))
}

#[unsafe(no_mangle)]
extern "C" fn farput_local_rank(job: Option<&JobHandle>) -> c_int {
    or_none(job.map(|job| job.job.local_rank()))
}

#[unsafe(no_mangle)]
extern "C" fn farput_check_peer(job: Option<&JobHandle>, pe: c_int) -> Status {
    call("farput_check_peer", || {
        let pe = natural(pe, "pe")?;
        match given(job, "job")?.default.context.peer_state(pe)? {
            PeerState::Running => Ok(()),
            PeerState::Finished => Err(CoreError::PeerFinished { pe }.into()),
            _ => Err(CoreError::PeerFailed { pe }.into()),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_acknowledge_failure(job: Option<&JobHandle>, pe: c_int) -> Status {
    call("farput_acknowledge_failure", || {
        Ok(given(job, "job")?.default.context.acknowledge_failure(natural(pe, "pe")?)?)
    })
}
