//! What the launcher that started this process says about the job.

mod claim;
mod detect;
mod kinds;
mod launch;
mod lineage;
mod nesting;
mod pmi;
mod pmix;
pub mod program_mpi;
#[cfg(test)]
mod tests;

pub(crate) use detect::{Incomplete, Origin, origin};
pub use detect::{Rank, detect, may_span_as_mpi_ranks, outer_tags, reserve_rank};
pub(crate) use launch::{Launch, MpiFallback};
pub use pmix::end_session as end_pmix_session;
