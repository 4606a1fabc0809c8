//! Allocating symmetric arrays, and freeing them only when nothing borrows their memory.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use farput::{HeapKind, Owned, OwnedArray};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use super::Array;
use crate::arguments::{self, one_of};
use crate::blocking::{Detached, blocking};
use crate::dlpack::Device;
use crate::error::{Result, wrong_value};
use crate::job::Job;

/// The count of borrows of an allocation that is freed, or is being freed.
const FREED: usize = usize::MAX;

/// What an array shares with its views. It keeps the job's memory mapped.
#[derive(Debug)]
pub(super) struct Allocation {
    pub bytes: Detached<OwnedArray<u8>>,
    pub heap: HeapKind,
    pub device: Device,
    /// How many calls and other libraries' arrays are using the memory.
    borrows: AtomicUsize,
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

impl Holder for Py<Array> {
    fn borrows(&self) -> &AtomicUsize {
        &self.get().allocation.borrows
    }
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

impl Job {
    fn allocate(
        &self,
        (shape, dtype): (&Bound<'_, PyAny>, &Bound<'_, PyAny>),
        heap: Option<&str>,
        zeroed: bool,
    ) -> Result<Array> {
        let py = shape.py();
        let (shape, dtype, len, heap, device) = self.together(py, &self.world, || {
            let (shape, dtype) = (arguments::shape(shape)?, arguments::dtype(dtype)?);
            // Dimensions of length 0 are left out, so that no stride can overflow either.
            let mut lengths = shape.iter().filter(|&&len| len > 0);
            let len = lengths.try_fold(dtype.size() as i64, |bytes, &len| bytes.checked_mul(len));
            let len = len.ok_or_else(|| wrong_value("shape", "is too large"))? as usize;
            let len = if shape.contains(&0) { 1 } else { len };
            let kinds = [("host", HeapKind::Host), ("device", HeapKind::Device)];
            let heap = heap.map_or(Ok(self.hold().heap_kind()), |it| one_of("heap", it, &kinds))?;
            let device =
                if heap == HeapKind::Host { Device::CPU } else { self.open_gpu(py)?.device };
            Ok((shape, dtype, len, heap, device))
        })?;
        let bytes: OwnedArray<u8> = blocking(py, || {
            Owned::new(self.hold().clone(), |job| match zeroed {
                true => job.heap(heap)?.alloc_zeroed(len),
                false => job.heap(heap)?.alloc(len),
            })
        })?;
        let address = self.host().address_of(bytes.get().into()).expect("it is on a heap");
        let allocation =
            Allocation { bytes: Detached::new(bytes), heap, device, borrows: AtomicUsize::new(0) };
        Ok(Array { allocation: Arc::new(allocation), address, offset: 0, shape, dtype })
    }
}

#[pymethods]
impl Job {
    /// Allocates a symmetric array of zeros. All PEs call it, with the same arguments.
    ///
    /// `shape` is an int or a tuple of ints. `dtype` is a name such as "float32" or "bfloat16", or a
    /// type of NumPy's or PyTorch's. `heap` is "host" or "device", and by default the job's setting.
    /// The memory stays allocated until `free`, or until the job and its arrays are gone.
    #[pyo3(signature = (shape, dtype, *, heap = None))]
    fn zeros(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: &Bound<'_, PyAny>,
        heap: Option<&str>,
    ) -> Result<Array> {
        self.allocate((shape, dtype), heap, true)
    }

    /// The same as `zeros`, but the elements are whatever the heap last held.
    #[pyo3(signature = (shape, dtype, *, heap = None))]
    fn empty(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: &Bound<'_, PyAny>,
        heap: Option<&str>,
    ) -> Result<Array> {
        self.allocate((shape, dtype), heap, false)
    }

    /// Frees a whole `array`, after a barrier. All PEs call it, once their kernels are done with it.
    ///
    /// It raises BufferError while another library's array still shares the memory.
    fn free(&self, py: Python<'_>, array: &Array) -> Result<()> {
        let Allocation { bytes, borrows, .. } = &*array.allocation;
        self.together(py, &self.world, || {
            if !Arc::ptr_eq(bytes.owner(), self.hold()) {
                return Err(wrong_value("array", "belongs to another job or PE"));
            }
            if array.offset != 0 || array.nbytes().max(1) != bytes.get().len() {
                return Err(wrong_value("array", "must be a whole array, not a part of one"));
            }
            // Puts that were only started may borrow it.
            self.complete(py, || self.context().quiet())?;
            match borrows.compare_exchange(0, FREED, Acquire, Acquire) {
                Ok(_) => Ok(()),
                Err(FREED) => Err(wrong_value("array", "has been freed")),
                Err(_) => Err(PyBufferError::new_err(
                    "argument 'array' is still in use: delete the NumPy, PyTorch or CuPy arrays \
                     that share its memory",
                )
                .into()),
            }
        })?;
        blocking(py, || {
            // SAFETY: every use takes a `Borrow` first, and none is given from now on.
            let freed = unsafe { self.context().free_borrowed(bytes.get()) };
            freed.inspect_err(|_| borrows.store(0, Release))
        })
    }
}
