//! Making a new job of a job's survivors.

use std::ffi::c_int;

use super::arguments::{cleared, non_negative, optional, or_minus_one, required};
use super::error::{Failure, Result};
use super::export::c_functions;
use super::handles::Job;
use crate::shared_job::SharedJob;
use crate::{Handle, Out};

/// The PEs that C has listed, or `None` for the default.
///
/// # Safety
///
/// `list` is null, or points to `count` numbers.
unsafe fn read_left_out(list: *const c_int, count: usize) -> Result<Option<Vec<usize>>> {
    if list.is_null() && count == 0 {
        return Ok(None);
    }
    if list.is_null() || !list.is_aligned() || count > farput::farput_core::MAX_PES {
        return Err(Failure::invalid(format!(
            "`left_out`, {list:p}, is not an array of {count} PEs"
        )));
    }
    // SAFETY: the pointer is aligned, and the caller vouches for the length.
    let list = unsafe { std::slice::from_raw_parts(list, count) };
    list.iter().map(|&pe| non_negative(pe, "left_out")).collect::<Result<_>>().map(Some)
}

c_functions!(
    fn farput_shrink(
        job: Handle<Job>,
        left_out: *const c_int,
        count: usize,
        shrunk: Out<Handle<Job>>,
        new_ranks: Out<c_int>,
    ) -> Result<()> {
        let shrunk = cleared(shrunk, "shrunk");
        let job = &required(&job, "job")?.job;
        let ranks = new_ranks.as_ptr();
        // SAFETY: the header asks the caller for an array of that length.
        let left_out = unsafe { read_left_out(left_out, count) };
        let checked = optional(new_ranks, "new_ranks").and_then(|_| Ok((shrunk?, left_out?)));
        // Naming a PE that does not exist fails the call on every survivor, so none waits for this one.
        let (shrunk, left_out) = checked.inspect_err(|_| drop(job.shrink(Some(&[usize::MAX]))))?;

        let new = job.shrink(left_out.as_deref())?;
        *shrunk = Job::open(SharedJob::new(new.job))?;
        for (pe, rank) in new.new_ranks.into_iter().enumerate().filter(|_| !ranks.is_null()) {
            // SAFETY: the pointer is aligned, and the header asks for room for each PE of the job.
            unsafe { ranks.add(pe).write(or_minus_one(rank)) };
        }
        Ok(())
    }
);
