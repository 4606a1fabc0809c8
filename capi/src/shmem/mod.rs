//! OpenSHMEM, over one [`farput::Job`] that the process shares.
//!
//! The C files in `c/` define the standard's functions from the table in `farput/shmem/types.h`.
//! They do loads and stores on mapped peers themselves, and call the `farputi_` functions of these
//! modules for all else. Those trust that a local buffer is as long as the call says. A panic cannot
//! leave an `extern "C"` function: it aborts the PE, which ends the job.
//!
//! Start reading at `lifecycle` (init and finalize), `library` (what exists between them) and `call`
//! (the checks that every function makes). `exit` and `ending` handle the other ways to end.

mod area;
mod atomic;
pub(crate) mod call;
mod collective;
mod constants;
mod context;
pub(crate) mod ending;
mod environment;
mod exit;
mod heap;
mod library;
mod lifecycle;
mod lock;
mod mapped;
mod open;
mod output;
mod piece;
mod rma;
mod signal_frame;
mod state;
mod statics;
mod symbols;
mod team;
mod types;
mod wait;

use crate::shared_job::SharedJob;

/// The process's job, for `farput.h`, or why there is none.
pub(crate) fn shared_job() -> Result<SharedJob, &'static str> {
    library::Library::get().map(|library| library.job.clone()).ok_or_else(state::why_not_running)
}
