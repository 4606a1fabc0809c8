//! How the processes of a farput job find each other, and learn of each other's end.
//!
//! Programs use this crate through `farput`. It may use `farput-core` and `farput-os`, and knows no
//! backend and no GPU.
//!
//! Start reading at [`Joiner`], which gives a PE its [`Membership`] of a job, and at [`Liveness`],
//! which says what has become of its peers. [`launcher`] finds a PE's rank and its meeting place in
//! the environment of `mpirun`, `srun` and the like.

mod card;
mod config;
mod deadline;
mod error;
mod gather;
mod join;
mod launched;
pub mod launcher;
mod liveness;
mod machine;
mod meeting;
#[cfg(test)]
mod meeting_tests;
mod membership;
mod mesh;
mod monitor;
mod network;
pub mod overseer;
mod place;
#[cfg(test)]
mod tests;
mod threads;
mod unique_id;
mod wire;

pub use config::Config;
pub use error::{Error, Result, check_size, require_same};
pub use join::Joiner;
pub use launched::{Launched, MpiChoice, MpiRanks, Outcome, check_program_mpi};
pub use liveness::{Liveness, Notice, Pause, lock};
pub use membership::Membership;
pub use network::Network;
pub use threads::ThreadSeat;
pub use unique_id::UniqueId;
pub use wire::frame;
