//! Where symmetric memory lies in the program's address space.

use std::ops::Range;

/// A segment of symmetric memory, at the addresses by which the program knows it.
#[derive(Clone, Debug)]
pub(super) struct Area {
    pub addresses: Range<usize>,
    pub offset: u64,
}
