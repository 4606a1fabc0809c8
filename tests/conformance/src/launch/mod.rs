//! Starting PEs within this process.

mod crew;
mod pages;
mod pe;
mod threads;

pub use threads::{Threads, check_transport};
