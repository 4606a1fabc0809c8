//! Expert parallelism: the dispatch and combine steps of a mixture-of-experts layer.
//!
//! Each rank has some tokens and some experts. *Dispatch* sends every token to the experts that it
//! has chosen, and *combine* brings their results back and sums them. A [`Buffer`] does both, on
//! ordinary device arrays, with the calls and layouts of DeepEP. The manual's page on mixtures of
//! experts has a whole example.
//!
//! | Mode | For | Calls |
//! |---|---|---|
//! | Low latency | Decoding: few tokens, fixed shapes, graphs | [`LowLatencyDispatch`], [`LowLatencyCombine`] |
//! | Normal | Prefill and training: any number of tokens | [`Layout`], [`Plan`], [`Dispatch`], [`Combine`] |
//!
//! It uses only farput's public interface. Start reading at `buffer.rs`, and then at
//! `kernels/exchange.hpp`, which has the protocol.

mod abi;
mod arguments;
mod buffer;
mod calls;
mod cpu;
mod kernels;
mod low_latency;
mod members;
mod memory;
mod normal;
mod report;
mod sizes;

pub use buffer::{Buffer, Pending};
pub use calls::{Address, Combine, Counts, Dispatch, Format, Layout, Plan, Route, Shape};
pub use calls::{LowLatencyCombine, LowLatencyDispatch};
pub use members::Options;
pub use sizes::Sizes;

/// Takes a lock whose data a panic cannot leave half changed.
fn locked<T>(lock: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    lock.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
