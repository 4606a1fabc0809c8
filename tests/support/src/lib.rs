//! What farput's tests share with each other and with `farput check`.
//!
//! | To | Use |
//! |---|---|
//! | Run a test's PEs as processes, and kill or stop them | [`pes`] (start reading here) |
//! | Run the conformance suite in a job | [`fixture`], or [`suite`] to assert that it passes |
//! | Stand in for a GPU that has little memory or no peer atomics | [`altered`] |
//! | Stand in for several machines with GPUs | [`mixed`] |
//!
//! It uses only public interfaces. Helpers that need no `Job` are in `farput-conformance`.

pub mod altered;
pub mod fixture;
pub mod mixed;
pub mod pes;
pub mod suite;
