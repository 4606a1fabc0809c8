//! Ending a job, and asking about its PEs.

use std::ffi::c_int;

use farput::{Error, PeerState};

use super::arguments::{close_unowned, non_negative, or_minus_one, required};
use super::error::{Result, Status, call};
use super::export::c_functions;
use super::handles::Job;
use crate::Handle;

/// Completes all that this PE has started, and waits for the others to have done so.
fn complete(job: &Job) -> farput::Result<()> {
    // Every step is taken whatever fails, and the first error is kept.
    let mut outcomes = vec![farput::command::check_program_mpi()];
    job.expert_buffers.for_each(|ep| outcomes.push(ep.buffer.get().quiet()));
    job.devices.for_each(|open| outcomes.push(open.device.get().quiet()));
    #[cfg(feature = "nvshmem-compat")]
    job.modules.for_each(|module| outcomes.push(module.get().synchronize()));
    job.contexts.for_each(|host| outcomes.push(host.get().context().quiet()));
    if outcomes
        .iter()
        .any(|outcome| outcome.is_err_and(|error| Status::from(error) == Status::Timeout))
    {
        // Peers must not take this PE's operations for complete.
        job.job.fail();
    }
    outcomes.push(job.job.finish());
    outcomes.into_iter().collect()
}

c_functions!(
    fn farput_finish(job: Handle<Job>) -> Result<()> {
        // SAFETY: a job's handle is leaked, and the header forbids other calls beside this one.
        Ok(unsafe { close_unowned(job, "job") }?.map_or(Ok(()), |job| complete(&job))?)
    }

    fn farput_fail(job: Handle<Job>) -> () {
        call("farput_fail", move || {
            // The PE fails before its devices close, since freeing their memory waits for the kernels
            // of peers on the same GPU.
            // SAFETY: as in `farput_finish`.
            unsafe { close_unowned(job, "job") }?.inspect(|job| job.job.fail());
            Ok(())
        });
    }

    fn farput_rank(job: Handle<Job>) -> c_int {
        or_minus_one(job.get().map(|job| job.rank))
    }

    fn farput_size(job: Handle<Job>) -> c_int {
        or_minus_one(job.get().map(|job| job.host().context().size()))
    }

    fn farput_local_rank(job: Handle<Job>) -> c_int {
        or_minus_one(job.get().map(|job| job.job.local_rank()))
    }

    fn farput_check_peer(job: Handle<Job>, pe: c_int) -> Result<()> {
        let pe = non_negative(pe, "pe")?;
        match required(&job, "job")?.job.context().peer_state(pe)? {
            PeerState::Running => Ok(()),
            PeerState::Finished => Err(Error::PeerFinished { pe }.into()),
            _ => Err(Error::PeerFailed { pe }.into()),
        }
    }

    fn farput_acknowledge_failure(job: Handle<Job>, pe: c_int) -> Result<()> {
        Ok(required(&job, "job")?.job.context().acknowledge_failure(non_negative(pe, "pe")?)?)
    }
);
