//! The conformance suite for farput's backends, and a simulated network.
//!
//! Each case is a function of one PE's [`Context`](farput_core::Context), so it runs on any
//! transport and through any ring format.
//!
//! | You have | Use |
//! |---|---|
//! | A [`Transport`](farput_core::Transport) whose PEs can be threads | [`check_transport`], or [`Threads`] for more control |
//! | A `farput::Job` | `fixture::check` of the crate `farput-test-support` |
//! | A job of the bare core | [`Suite::run`] on every PE, with a [`Fixture`] |
//! | A program that may lack a fence | [`Simulator::explore`] |
//!
//! The core reaches mapped peers with loads and stores, so a run tests a transport's endpoints only
//! between PEs that do not map each other. [`Report::unmapped_peers`] says whether there were any.
//!
//! The crate uses no part of farput but the core. To read it, start with `cases/`, which holds the
//! cases for a healthy job, and `failure.rs`, which holds those that break one. `suite.rs` runs the
//! former, `launch/` starts PEs as threads, and `sim/` is the simulated network.

mod cases;
mod copying;
mod failure;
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
