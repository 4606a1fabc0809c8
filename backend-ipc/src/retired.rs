//! The addresses of removed segments.
//!
//! An operation that is still in flight may use them, so they are never unmapped before the job
//! ends. Later segments take them over, which keeps the number of mappings bounded.

use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use farput_core::Result;

use crate::mapping::Mapping;

/// Blank mappings, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Retired(Mutex<Vec<Mapping>>);

impl Retired {
    fn mappings(&self) -> MutexGuard<'_, Vec<Mapping>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Addresses for `len` bytes at a multiple of `align`: the smallest retired mapping that fits,
    /// or else new ones.
    pub(crate) fn take(&self, len: usize, align: usize) -> Result<Mapping> {
        let mut retired = self.mappings();
        let fitting = retired.iter().enumerate().filter(|(_, mapping)| mapping.fits(len, align));
        if let Some((index, _)) = fitting.min_by_key(|(_, mapping)| mapping.len()) {
            return Ok(retired.remove(index));
        }
        // Without this room to spare, segments that keep growing would each leave a mapping behind.
        let roomy = len.checked_next_power_of_two().filter(|_| !retired.is_empty());
        Mapping::reserve(roomy.unwrap_or(len), align)
    }

    /// Maps the first `len` bytes of `file` at addresses from [`take`](Self::take). Core dumps leave
    /// them out.
    pub(crate) fn map(&self, file: impl AsFd, len: usize, align: usize) -> Result<Mapping> {
        let mapping = self.take(len, align)?;
        if let Err(error) = mapping.share(0, file, len) {
            self.release(mapping);
            return Err(error);
        }
        mapping.skip_in_dumps();
        Ok(mapping)
    }

    /// Lets go of the mapping's file, but keeps its addresses valid: they lead to private pages.
    pub(crate) fn keep(&self, mut mapping: Mapping) {
        mapping.retire();
        self.mappings().push(mapping);
    }

    /// Unmaps a mapping that nobody uses, unless its addresses were a removed segment's before.
    pub(crate) fn release(&self, mapping: Mapping) {
        if mapping.was_retired {
            self.keep(mapping);
        }
    }
}
