//! Starting PEs within this process.

mod crew;
mod pages;
mod pe;
mod threads;

pub(crate) use crew::{Crew, Scheduler};
pub(crate) use pages::Pages;
pub(crate) use pe::{Pe, Sizes};
pub(crate) use threads::most_telling;
pub use threads::{Threads, check_transport};
