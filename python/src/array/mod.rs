//! The class `Array`: a symmetric array, or a view of one.

mod allocation;
mod export;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use allocation::Holder;
pub(crate) use allocation::{Allocation, Borrow};
use farput::HeapKind;
use pyo3::exceptions::{PyIndexError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};

use crate::arguments::{self, number_below, show_shape};
use crate::dlpack::Device;
use crate::dtype::Dtype;
use crate::error::{Result, wrong_value};

/// A contiguous array that every PE has at the same place. `Job.zeros` and `Job.empty` make one.
///
/// To read or write its elements, share its memory with `numpy.asarray(array)`,
/// `torch.from_dlpack(array)` or `cupy.from_dlpack(array)`. Those stay valid after the job has ended.
/// Indexing, as in `array[2]` or `array[2, 8:16]`, gives a contiguous view.
#[pyclass(frozen, module = "farput")]
#[derive(Debug)]
pub struct Array {
    allocation: Arc<Allocation>,
    /// Where its first element is in this process: a host pointer, or a pointer of this PE's GPU.
    #[pyo3(get)]
    pub(crate) address: usize,
    /// How many bytes of the allocation come before that element.
    offset: usize,
    pub(crate) shape: Vec<i64>,
    pub(crate) dtype: Dtype,
}

impl Holder for Py<Array> {
    fn borrows(&self) -> &AtomicUsize {
        self.get().allocation.borrows()
    }
}

impl Array {
    /// The whole of `allocation`, which is at `address`.
    pub(crate) fn new(
        allocation: Allocation,
        address: usize,
        shape: Vec<i64>,
        dtype: Dtype,
    ) -> Self {
        Self { allocation: Arc::new(allocation), address, offset: 0, shape, dtype }
    }

    /// Its allocation, unless it is only a part of that.
    pub(crate) fn whole(&self) -> Option<&Allocation> {
        let is_whole =
            self.offset == 0 && self.nbytes().max(1) == self.allocation.bytes.get().len();
        is_whole.then_some(&self.allocation)
    }

    /// Keeps it from being freed, unless it has been.
    fn lend(&self) -> PyResult<Borrow<Arc<Allocation>>> {
        let borrow = Borrow::of(self.allocation.clone());
        borrow.ok_or_else(|| PyValueError::new_err("this array has been freed"))
    }

    pub(crate) fn device(&self) -> Device {
        self.allocation.device
    }

    /// The view of this `shape` that begins at element `first`.
    fn view(&self, first: i64, shape: Vec<i64>) -> Self {
        let skipped = first as usize * self.dtype.size();
        let (address, offset) = (self.address + skipped, self.offset + skipped);
        Self { allocation: self.allocation.clone(), address, offset, shape, dtype: self.dtype }
    }
}

#[pymethods]
impl Array {
    /// Its length in each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The name of its elements' type, such as "float32".
    #[getter]
    fn dtype(&self) -> String {
        self.dtype.to_string()
    }

    /// How many elements it has.
    #[getter]
    pub(crate) fn size(&self) -> usize {
        self.shape.iter().product::<i64>() as usize
    }

    /// How many bytes it has.
    #[getter]
    fn nbytes(&self) -> usize {
        self.size() * self.dtype.size()
    }

    /// The heap that it is on: "host" or "device".
    #[getter]
    fn heap(&self) -> &'static str {
        if self.allocation.heap == HeapKind::Host { "host" } else { "device" }
    }

    /// A view of the same elements on `pe`, or None if this process or its GPU has not mapped that
    /// PE. Loads and stores reach the peer's memory directly.
    fn peer(&self, pe: i64) -> Result<Option<Self>> {
        let (_borrow, Allocation { bytes, heap, .. }) = (self.lend()?, &*self.allocation);
        let job = bytes.owner();
        let pe = number_below("pe", pe, job.context().size())?;
        let start = match heap {
            HeapKind::Host => {
                job.context().address(bytes.get(), pe)?.map(|it| it.as_ptr().expose_provenance())
            }
            _ => job.device_address(bytes.get(), pe)?.map(|address| address as usize),
        };
        let view =
            |start| Self { address: start + self.offset, ..self.view(0, self.shape.clone()) };
        Ok(start.map(view))
    }

    /// A view of the same elements with another shape.
    fn reshape(&self, shape: &Bound<'_, PyAny>) -> Result<Self> {
        let shape = arguments::shape(shape)?;
        // The product must not overflow even without the zeros, since strides are parts of it.
        let mut lengths = shape.iter().filter(|&&len| len > 0);
        let size = lengths.try_fold(1_i64, |size, &len| size.checked_mul(len));
        match size.map(|size| if shape.contains(&0) { 0 } else { size as usize }) {
            Some(size) if size == self.size() => Ok(self.view(0, shape)),
            _ => Err(wrong_value("shape", format!("must have {} elements", self.size()))),
        }
    }

    fn __len__(&self) -> PyResult<usize> {
        let len = self.shape.first().map(|&len| len as usize);
        len.ok_or_else(|| PyTypeError::new_err("this array is a single element, and has no length"))
    }

    fn __getitem__(&self, index: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (mut first, mut rest, mut sliced) = (0, &self.shape[..], None);
        let mut select = |index: Bound<'_, PyAny>| {
            let [len, inner @ ..] = rest else {
                return Err(PyIndexError::new_err("too many indices"));
            };
            let not_contiguous = || {
                PyIndexError::new_err(
                    "a view must be contiguous: end with one slice, without a step",
                )
            };
            let position = if sliced.is_some() {
                return Err(not_contiguous());
            } else if let Ok(slice) = index.cast::<PySlice>() {
                let range = slice.indices(*len as isize)?;
                sliced = Some(range.slicelength as i64);
                (range.step == 1).then_some(range.start as i64).ok_or_else(not_contiguous)?
            } else {
                let given: i64 = index.extract()?;
                let outside =
                    || PyIndexError::new_err(format!("index {given} is not within {len}"));
                (-len..*len).contains(&given).then(|| given.rem_euclid(*len)).ok_or_else(outside)?
            };
            first += position * inner.iter().product::<i64>();
            rest = inner;
            Ok(())
        };
        match index.cast::<PyTuple>() {
            Ok(indices) => indices.iter().try_for_each(select)?,
            Err(_) => select(index.clone())?,
        }
        Ok(self.view(first, sliced.iter().chain(rest).copied().collect()))
    }

    /// `array[0] == 1` would otherwise be false, whatever the element holds.
    fn __eq__(&self, other: &Bound<'_, PyAny>) -> PyResult<bool> {
        if other.extract::<f64>().is_ok() {
            return Err(PyTypeError::new_err("to read an element, use numpy.asarray(array)"));
        }
        let key = |array: &Self| (array.address, array.dtype, array.shape.clone());
        Ok(other.cast::<Self>().is_ok_and(|other| key(other.get()) == key(self)))
    }

    fn __hash__(&self) -> usize {
        self.address
    }

    fn __repr__(&self) -> String {
        let (shape, heap) = (show_shape(&self.shape), self.heap());
        format!("<farput.Array: {shape} of {} on the {heap} heap>", self.dtype)
    }
}
