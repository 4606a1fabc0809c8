//! A job, and the handles that it owns.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use farput::{CoreError, Job, PeerState, Symmetric, Team};

use super::arguments::{given, natural, or_none, reclaim};
use super::context::ContextHandle;
use super::device::DeviceHandle;
use super::error::{Failure, Result, Status, call};
use crate::Handle;
use crate::handle::{Handled, Handles, Kind, Owned};

/// `farput_job`. Its fields borrow from the last, and are dropped before it.
pub struct JobHandle {
    #[cfg(feature = "nvshmem-compat")]
    pub modules: Handles<super::nvshmem::ModuleHandle>,
    pub communicators: Handles<farput::Communicator<'static>>,
    pub devices: Handles<DeviceHandle>,
    pub contexts: Handles<ContextHandle>,
    pub teams: Handles<Team<'static>>,
    /// What has been allocated, by address.
    pub objects: Mutex<BTreeMap<usize, Symmetric<'static, u8>>>,
    pub world: Owned<Team<'static>>,
    pub shared: Owned<Team<'static>>,
    pub default: Owned<ContextHandle>,
    job: Arc<Job>,
}

// SAFETY: no other type has this kind.
unsafe impl Handled for JobHandle {
    const KIND: Kind = Kind::Job;
}

impl JobHandle {
    /// Gives `job` to C, which owns the handle from then on.
    pub fn open(job: Arc<Job>) -> Result<Handle<Self>> {
        // SAFETY: the fields that borrow the job are dropped before the hold on it.
        let lent = unsafe { &*Arc::as_ptr(&job) };
        let context = lent.context();
        let job = Self {
            #[cfg(feature = "nvshmem-compat")]
            modules: Handles::new(),
            communicators: Handles::new(),
            devices: Handles::new(),
            contexts: Handles::new(),
            teams: Handles::new(),
            objects: Mutex::default(),
            world: Owned::new(context.team_world())?,
            shared: Owned::new(context.team_shared())?,
            default: Owned::new(ContextHandle::new(lent, context))?,
            job,
        };
        Ok(Owned::new(job)?.leak())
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
        // Every step is taken whatever fails, and the first error is kept.
        let mut outcomes = vec![farput::command::check_program_mpi().map_err(Failure::from)];
        self.devices.for_each(|device| outcomes.push(device.quiet()));
        #[cfg(feature = "nvshmem-compat")]
        self.modules.for_each(|module| outcomes.push(module.quiet()));
        self.contexts.for_each(|open| outcomes.push(open.context.quiet().map_err(Failure::from)));
        if outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(Failure::is_timeout)) {
            // Peers must not take this PE's operations for complete.
            self.job.fail();
        }
        outcomes.push(crate::finish(&self.job).map_err(Failure::from));
        outcomes.into_iter().collect()
    }
}

#[unsafe(no_mangle)]
extern "C" fn farput_finish(job: Handle<JobHandle>) -> Status {
    call("farput_finish", || {
        // SAFETY: a job's handle is leaked, and the header forbids other calls beside this one.
        unsafe { reclaim(job, "job") }?.map_or(Ok(()), |job| job.complete())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_fail(job: Handle<JobHandle>) {
    call("farput_fail", move || {
        // Before the devices go: freeing their memory waits for peers' kernels on the same GPU.
        // SAFETY: as in `farput_finish`.
        if let Some(job) = unsafe { reclaim(job, "job") }? {
            job.job().fail();
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn farput_rank(job: Handle<JobHandle>) -> c_int {
    or_none(job.get().map(|job| job.world.rank()))
}

#[unsafe(no_mangle)]
extern "C" fn farput_size(job: Handle<JobHandle>) -> c_int {
    or_none(job.get().map(|job| job.world.size()))
}

#[unsafe(no_mangle)]
extern "C" fn farput_local_rank(job: Handle<JobHandle>) -> c_int {
    or_none(job.get().map(|job| job.job.local_rank()))
}

#[unsafe(no_mangle)]
extern "C" fn farput_check_peer(job: Handle<JobHandle>, pe: c_int) -> Status {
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
extern "C" fn farput_acknowledge_failure(job: Handle<JobHandle>, pe: c_int) -> Status {
    call("farput_acknowledge_failure", || {
        Ok(given(job, "job")?.default.context.acknowledge_failure(natural(pe, "pe")?)?)
    })
}
