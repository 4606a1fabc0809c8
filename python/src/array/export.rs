//! Lends an array's memory to other libraries, by DLPack and by the buffer protocol.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::{Allocation, Array, Borrow};
use crate::dlpack::{Description, UNVERSIONED, Unversioned, VERSIONED, Versioned};

/// What a borrower's description points to. It holds no Python object, so any thread may drop it.
struct Lent {
    shape: Vec<i64>,
    strides: Vec<i64>,
    _borrow: Borrow<Arc<Allocation>>,
}

impl Array {
    /// One element counts as `unit` in the strides.
    fn lent(&self, unit: usize) -> PyResult<Box<Lent>> {
        let stride =
            |axis| self.shape[axis + 1..].iter().fold(unit as i64, |a, &b| a.saturating_mul(b));
        Ok(Box::new(Lent {
            shape: self.shape.clone(),
            strides: (0..self.shape.len()).map(stride).collect(),
            _borrow: self.lend()?,
        }))
    }

    /// Its format in the buffer protocol, or why it has none.
    fn format(&self) -> Result<&'static CStr, String> {
        let advice = "use torch.from_dlpack or cupy.from_dlpack";
        match self.dtype.format() {
            _ if self.device().is_gpu() => Err(format!("this array is on a GPU: {advice}")),
            format => format.ok_or_else(|| format!("NumPy has no {}: {advice}", self.dtype)),
        }
    }
}

/// One of DLPack's two structures that own a description.
trait Managed: Sized {
    const NAME: &'static CStr;

    fn new(tensor: Description, context: *mut c_void) -> Self;

    fn context(&self) -> *mut c_void;
}

impl Managed for Versioned {
    const NAME: &'static CStr = VERSIONED;

    fn new(tensor: Description, context: *mut c_void) -> Self {
        Self { version: [1, 1], context, deleter: Some(delete), flags: 0, tensor }
    }

    fn context(&self) -> *mut c_void {
        self.context
    }
}

impl Managed for Unversioned {
    const NAME: &'static CStr = UNVERSIONED;

    fn new(tensor: Description, context: *mut c_void) -> Self {
        Self { tensor, context, deleter: Some(delete) }
    }

    fn context(&self) -> *mut c_void {
        self.context
    }
}

/// # Safety
///
/// `managed` is from [`capsule`], and is not used again.
unsafe extern "C" fn delete<M: Managed>(managed: *mut M) {
    // SAFETY: `capsule` made both from boxes.
    drop(unsafe { Box::from_raw(Box::from_raw(managed).context().cast::<Lent>()) });
}

/// # Safety
///
/// Python calls it as it destroys a capsule from [`capsule`].
unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a library that takes the array renames the capsule, and calls the deleter itself.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

fn capsule<'py, M: Managed>(py: Python<'py>, array: &Array) -> PyResult<Bound<'py, PyAny>> {
    let lent = array.lent(1)?;
    let tensor = Description {
        data: ptr::with_exposed_provenance_mut(array.address),
        device: array.device(),
        ndim: lent.shape.len() as i32,
        dtype: array.dtype,
        shape: lent.shape.as_ptr(),
        strides: lent.strides.as_ptr(),
        byte_offset: 0,
    };
    let managed = Box::into_raw(Box::new(M::new(tensor, Box::into_raw(lent).cast())));
    // SAFETY: the name is static. The capsule owns `managed`, unless it could not be made.
    unsafe {
        let made =
            ffi::PyCapsule_New(managed.cast(), M::NAME.as_ptr(), Some(delete_unless_taken::<M>));
        Bound::from_owned_ptr_or_err(py, made).inspect_err(|_| delete(managed))
    }
}

#[pymethods]
impl Array {
    /// Lends the memory by DLPack. It never copies, and waits for no stream.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // farput queues work only on streams that the program names, and so orders itself.
        let _ = stream;
        if copy == Some(true) || dl_device.is_some_and(|it| it != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err(
                "a symmetric array is lent in place: copy the result",
            ));
        }
        match max_version {
            Some((1.., _)) => capsule::<Versioned>(py, self),
            _ => capsule::<Unversioned>(py, self),
        }
    }

    /// DLPack's kind and number of the device that it is on.
    fn __dlpack_device__(&self) -> (i32, i32) {
        (self.device().kind, self.device().id)
    }

    /// NumPy tries the buffer protocol first. Where that has failed, this says why.
    #[pyo3(signature = (*args, **kwargs))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        this.get().format().map_err(PyTypeError::new_err)?;
        let buffer = pyo3::types::PyMemoryView::from(this)?.into_any();
        let args = PyTuple::new(this.py(), Vec::from_iter([buffer].into_iter().chain(args)))?;
        this.py().import("numpy")?.call_method("asarray", args, kwargs)
    }

    /// # Safety
    ///
    /// `view` is a buffer for this call to fill.
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (array, asks) = (this.get(), |flag| flags & flag == flag);
        let format = array.format().map_err(PyBufferError::new_err)?;
        if asks(ffi::PyBUF_F_CONTIGUOUS) && array.shape.iter().filter(|&&len| len > 1).count() > 1 {
            return Err(PyBufferError::new_err("a symmetric array is in C's order"));
        }
        let mut lent = array.lent(array.dtype.size())?;
        let (memory, len) = (ptr::with_exposed_provenance_mut(array.address), array.nbytes());
        // SAFETY: the caller vouches for the view. `lent` keeps the memory and the lists until its release.
        unsafe {
            if ffi::PyBuffer_FillInfo(view, this.as_ptr(), memory, len as isize, 0, flags) != 0 {
                return Err(PyErr::fetch(this.py()));
            }
            let view = &mut *view;
            // Whoever does not ask for the shape gets the bytes.
            if asks(ffi::PyBUF_ND) {
                (view.ndim, view.itemsize) =
                    (lent.shape.len() as c_int, array.dtype.size() as isize);
                view.shape = lent.shape.as_mut_ptr().cast();
                if asks(ffi::PyBUF_STRIDES) {
                    view.strides = lent.strides.as_mut_ptr().cast();
                }
                if asks(ffi::PyBUF_FORMAT) {
                    view.format = format.as_ptr().cast_mut();
                }
            }
            view.internal = Box::into_raw(lent).cast();
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `__getbuffer__` has filled `view`.
    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python releases each view once.
        drop(unsafe { Box::from_raw((*view).internal.cast::<Lent>()) });
    }
}
