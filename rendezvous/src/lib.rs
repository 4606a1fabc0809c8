//! How the processes of a farput job find each other, and learn of each other's end.
//!
//! Programs use this crate through `farput`. It may use `farput-core` and `farput-os`, and knows no
//! backend and no GPU. Start reading at [`Joiner`], which takes a PE through these steps:
//!
//! | Step | Modules |
//! |---|---|
//! | Learn its rank and the meeting place, from `mpirun`, `srun` and the like or from a [`UniqueId`] | [`launcher`], `launched`, `place` |
//! | Meet the others, and get the list of all PEs and their addresses | `card`, `meeting`, `roster` |
//! | Connect to a few of them | `connect`, `call` |
//! | Exchange what its transports need, through [`Membership::bootstrap`] | `tree` |
//! | Learn, for as long as the job runs, which peers have left or died | `monitor`, [`Liveness`] |
//! | Ask running peers a question | `request`, `survey` |
//!
//! `wire` has the sockets, frames and handshake that all steps use. PEs that are threads of one
//! process skip all of this, and use a [`ThreadSeat`].

mod call;
mod card;
mod config;
mod connect;
mod deadline;
mod error;
mod interfaces;
mod join;
mod launched;
pub mod launcher;
mod liveness;
mod meeting;
mod membership;
mod monitor;
mod network;
pub mod overseer;
mod place;
mod request;
mod roster;
mod survey;
#[cfg(test)]
mod tests;
mod threads;
mod tree;
mod unique_id;
mod wire;

pub use config::Config;
pub use error::{Error, Result, check_size, require_same};
pub use join::Joiner;
pub use launched::{Launched, MpiChoice, MpiRanks, Outcome, check_program_mpi};
pub use liveness::{Liveness, Pause, lock};
pub use membership::Membership;
pub use network::Network;
pub use request::{Request, Requests};
pub use survey::Reply;
pub use threads::ThreadSeat;
pub use unique_id::UniqueId;
#[cfg(fuzzing)]
pub use wire::frame;
