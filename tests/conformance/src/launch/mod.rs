//! Starting PEs within this process.

mod pages;
mod pe;
mod roster;
mod threads;

pub(crate) use pages::Pages;
pub(crate) use pe::{Pe, Sizes};
pub(crate) use roster::{Roster, Scheduler};
pub(crate) use threads::worst_report;
pub use threads::{Threads, check_transport};
