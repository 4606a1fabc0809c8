//! The memory of a symmetric array, which is freed only when nothing borrows it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use farput::{HeapKind, OwnedArray};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use crate::blocking::{Detached, blocking};
use crate::dlpack::Device;
use crate::error::{Result, wrong_value};

/// The count of borrows of an allocation that is freed, or is being freed.
const FREED: usize = usize::MAX;

/// What an array shares with its views. It keeps the job's memory mapped.
#[derive(Debug)]
pub(crate) struct Allocation {
    pub bytes: Detached<OwnedArray<u8>>,
    pub heap: HeapKind,
    pub device: Device,
    /// How many calls and other libraries' arrays are using the memory.
    borrows: AtomicUsize,
}

impl Allocation {
    pub fn new(bytes: OwnedArray<u8>, heap: HeapKind, device: Device) -> Self {
        Self { bytes: Detached::new(bytes), heap, device, borrows: AtomicUsize::new(0) }
    }

    /// Refuses all borrows from now on, unless there is one.
    pub fn claim(&self) -> Result<Claim<'_>> {
        match self.borrows.compare_exchange(0, FREED, Acquire, Acquire) {
            Ok(_) => Ok(Claim(self)),
            Err(FREED) => Err(wrong_value("array", "has been freed")),
            Err(_) => Err(PyBufferError::new_err(
                "argument 'array' is still in use: delete the NumPy, PyTorch or CuPy arrays that \
                 share its memory",
            )
            .into()),
        }
    }
}

/// The right to free an allocation.
pub(crate) struct Claim<'a>(&'a Allocation);

impl Claim<'_> {
    /// All PEs call it together. If it fails, the memory can be borrowed again.
    pub fn free(self, py: Python<'_>) -> Result<()> {
        let Allocation { bytes, borrows, .. } = self.0;
        blocking(py, || {
            // SAFETY: every use takes a `Borrow` first, and none is given from now on.
            let freed = unsafe { bytes.owner().context().free_borrowed(bytes.get()) };
            freed.inspect_err(|_| borrows.store(0, Release))
        })
    }
}

/// Keeps an allocation from being freed, and holds it by an `H`.
///
/// A call holds the Python object, which is cheaper. Another library holds the allocation itself,
/// since it may give that back without the GIL.
#[derive(Debug)]
pub(crate) struct Borrow<H: Holder>(pub H);

pub(crate) trait Holder {
    fn borrows(&self) -> &AtomicUsize;
}

impl Holder for Arc<Allocation> {
    fn borrows(&self) -> &AtomicUsize {
        &self.borrows
    }
}

impl<H: Holder> Borrow<H> {
    /// Gives `None` if it has been freed.
    pub fn of(holder: H) -> Option<Self> {
        let counted = holder.borrows().fetch_update(Acquire, Acquire, |n| n.checked_add(1));
        counted.ok().map(|_| Self(holder))
    }
}

impl<H: Holder> Drop for Borrow<H> {
    fn drop(&mut self) {
        // Release: a thread that goes on to free the memory sees that this one is done with it.
        self.0.borrows().fetch_sub(1, Release);
    }
}
