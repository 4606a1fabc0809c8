//! Allocating and freeing symmetric arrays.

use std::sync::Arc;

use farput::{HeapKind, Owned, OwnedArray};
use pyo3::prelude::*;

use crate::arguments::{self, one_of};
use crate::array::{Allocation, Array};
use crate::blocking::blocking;
use crate::dlpack::Device;
use crate::error::{Result, wrong_value};
use crate::job::Job;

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
        Ok(Array::new(Allocation::new(bytes, heap, device), address, shape, dtype))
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
        let claim = self.together(py, &self.world, || {
            let part = || wrong_value("array", "must be a whole array, not a part of one");
            let allocation = array.whole().ok_or_else(part)?;
            if !Arc::ptr_eq(allocation.bytes.owner(), self.hold()) {
                return Err(wrong_value("array", "belongs to another job or PE"));
            }
            // Puts that were only started may borrow it.
            self.complete(py, || self.context().quiet())?;
            allocation.claim()
        });
        claim?.free(py)
    }
}
