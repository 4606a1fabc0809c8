//! Where time goes: the counts that `FARPUT_PROFILE` asks for, and their table.

mod counters;
mod report;

pub(crate) use counters::Counters;
pub use counters::Metered;
pub use report::{CallRow, PathRow, Profile, ProxyKind, ProxyRow};
