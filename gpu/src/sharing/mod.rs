//! Device memory that the PEs of one machine reach in each other's GPUs.

pub(crate) mod even;
mod range;
pub(crate) mod sharers;
pub(crate) mod whole;
