//! The conformance suite for farput's backends, and a simulated network.
//!
//! Each case is a function of one PE's [`Context`](farput_core::Context), so it runs on any
//! transport and through any ring format.
//!
//! | You have | Use |
//! |---|---|
//! | A [`Transport`](farput_core::Transport) whose PEs can be threads | [`check_transport`], or [`Threads`] for more control |
//! | A job that is running already | [`Suite::run`] on every PE, with a [`Fixture`] |
//! | A program that may lack a fence | [`Simulator::explore`] |
//!
//! The core reaches mapped peers with loads and stores, so a run tests a transport's endpoints only
//! between PEs that do not map each other. [`Report::unmapped_peers`] says whether there were any.

mod cases;
mod copying;
mod fixture;
mod launch;
mod report;
mod sim;
mod suite;
mod trial;

pub use copying::Copying;
pub use fixture::Fixture;
pub use launch::{Threads, check_transport};
pub use report::{Outcome, Report, Verdict};
pub use sim::{Failure, Node, Simulator, Traffic};
pub use suite::Suite;
