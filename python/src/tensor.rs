//! Borrows the memory of any library's array, and checks it.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use farput::untyped::Host;
use farput::{GpuArray, Slice};
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::array::{Array, Borrow};
use crate::dlpack::{Device, Loan};
use crate::dtype::Dtype;
use crate::error::{Result, wrong_type, wrong_value};

/// The memory of an argument: a NumPy, PyTorch or CuPy array, or any other that has DLPack or the
/// buffer protocol. It keeps the array alive, and may go to another thread.
#[derive(Debug)]
pub struct Tensor {
    /// The argument's name, for errors.
    pub name: &'static str,
    /// Where its first element is. It may be 0 if it has none.
    pub address: usize,
    /// How many elements it has.
    pub len: usize,
    /// Their type.
    pub dtype: Dtype,
    /// Whose memory it is.
    pub device: Device,
    /// Whether its elements follow each other in C's order, without gaps.
    pub is_contiguous: bool,
    is_read_only: bool,
    lender: Lender,
}

#[derive(Debug)]
enum Lender {
    Buffer(Buffer),
    Dlpack(Loan),
    Array(Borrow<Py<Array>>),
}

// SAFETY: a lender's description does not change, and each kind may be given back by any thread.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// Borrows a contiguous array, to read it. It orders no streams.
    pub fn input(name: &'static str, array: &Bound<'_, PyAny>) -> Result<Self> {
        Self::borrow(name, array, || Ok(None))?.contiguous()
    }

    /// Borrows a contiguous array, to write it. It orders no streams.
    pub fn output(name: &'static str, array: &Bound<'_, PyAny>) -> Result<Self> {
        Self::input(name, array)?.writable()
    }

    /// Borrows an array with any strides. If it is on a GPU and `stream` gives a stream, that is
    /// ordered after the work which the array's library has queued on its current stream.
    pub fn borrow(
        name: &'static str,
        array: &Bound<'_, PyAny>,
        stream: impl Fn() -> PyResult<Option<usize>>,
    ) -> Result<Self> {
        let py = array.py();
        if let Ok(array) = array.cast_exact::<Array>() {
            return Self::of_array(name, array);
        }
        if let Some(tensor) = Buffer::of(array).and_then(|buffer| Self::of_buffer(name, buffer)) {
            return Ok(tensor);
        }
        let loan = Loan::of(array, stream).map_err(|cause| {
            if !cause.is_instance_of::<pyo3::exceptions::PyException>(py) {
                return cause.into();
            }
            let kind = array.get_type().name().map(|name| name.to_string()).unwrap_or_default();
            match array.hasattr(intern!(py, "__dlpack__")) {
                Ok(true) => wrong_type(name, format!("cannot be borrowed: {}", cause.value(py))),
                _ => wrong_type(name, format!("must be an array of numbers, not {kind}")),
            }
        })?;
        let (lent, is_read_only) = (loan.tensor, loan.is_read_only);
        let mut tensor = Self {
            name,
            address: lent.data.expose_provenance() + lent.byte_offset as usize,
            len: 0,
            dtype: lent.dtype,
            device: lent.device,
            is_contiguous: true,
            is_read_only,
            lender: Lender::Dlpack(loan),
        };
        tensor.len = tensor.shape().iter().product::<i64>() as usize;
        // SAFETY: the lender has a stride for each dimension, or none.
        let strides = unsafe { list(lent.strides, lent.ndim) };
        tensor.is_contiguous = tensor.has_dense(strides, 1);
        if !lent.device.is_host() && !lent.device.is_gpu() {
            return Err(wrong_value(name, "is neither in host memory nor on a CUDA or HIP GPU"));
        }
        // PyTorch's C functions ignore that a view is conjugated or negated. A negated view is the
        // imaginary part of a conjugated one, so it is contiguous only as a single element.
        let flag = match lent.dtype.code {
            Dtype::COMPLEX => Some(intern!(py, "is_conj")),
            Dtype::FLOAT if tensor.len == 1 => Some(intern!(py, "is_neg")),
            _ => None,
        };
        if let Some(flag) = flag
            && let Some(is_set) = array.getattr_opt(flag)?
            && is_set.call0()?.is_truthy()?
        {
            return Err(wrong_value(name, "is a lazy view: use resolve_conj() or resolve_neg()"));
        }
        if lent.data.is_null() && tensor.len > 0 {
            return Err(wrong_value(name, "has no memory of its own"));
        }
        Ok(tensor)
    }

    #[inline(always)]
    pub(crate) fn of_array(name: &'static str, object: &Bound<'_, Array>) -> Result<Self> {
        let array = object.get();
        let borrow = Borrow::of(object.clone().unbind());
        let borrow = borrow.ok_or_else(|| wrong_value(name, "has been freed"))?;
        Ok(Self {
            name,
            address: array.address,
            len: array.size(),
            dtype: array.dtype,
            device: array.device(),
            is_contiguous: true,
            is_read_only: false,
            lender: Lender::Array(borrow),
        })
    }

    fn of_buffer(name: &'static str, buffer: Buffer) -> Option<Self> {
        let view = *buffer.0;
        let format = match view.format.is_null() {
            true => c"B",
            // SAFETY: a format is a C string.
            false => unsafe { CStr::from_ptr(view.format) },
        };
        let dtype = Dtype::of_format(format.to_bytes(), view.itemsize as usize)?;
        let mut tensor = Self {
            name,
            address: view.buf.expose_provenance(),
            len: view.len as usize / dtype.size().max(1),
            dtype,
            device: Device::CPU,
            is_contiguous: true,
            is_read_only: view.readonly != 0,
            lender: Lender::Buffer(buffer),
        };
        // SAFETY: the view has a stride for each dimension, or none.
        let strides = unsafe { list(view.strides.cast(), view.ndim) };
        tensor.is_contiguous = tensor.has_dense(strides, view.itemsize as i64);
        Some(tensor)
    }

    /// Whether `strides`, in which one element counts as `unit`, are those of C's order.
    fn has_dense(&self, strides: &[i64], unit: i64) -> bool {
        let mut dimensions = self.shape().iter().zip(strides).rev();
        let dense = dimensions.try_fold(unit, |expected, (&len, &stride)| {
            (len == 1 || stride == expected).then(|| expected * len)
        });
        self.len == 0 || dense.is_some()
    }

    /// Its length in each dimension.
    #[inline]
    pub fn shape(&self) -> &[i64] {
        // SAFETY: the lender keeps the list until it is given the array back.
        unsafe {
            match &self.lender {
                Lender::Buffer(buffer) => list(buffer.0.shape.cast(), buffer.0.ndim),
                Lender::Dlpack(loan) => list(loan.tensor.shape, loan.tensor.ndim),
                Lender::Array(borrow) => &borrow.0.get().shape,
            }
        }
    }

    /// Its size in bytes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }

    /// Its address as a pointer, which dangles if it is empty.
    #[inline]
    pub fn pointer(&self) -> NonNull<u8> {
        let pointer = NonNull::new(std::ptr::with_exposed_provenance_mut(self.address));
        pointer.unwrap_or(NonNull::<u128>::dangling().cast())
    }

    /// Refuses it unless it is contiguous.
    #[inline(always)]
    pub fn contiguous(self) -> Result<Self> {
        match self.is_contiguous {
            true => Ok(self),
            false => Err(wrong_value(self.name, "must be contiguous, in C's order")),
        }
    }

    /// Refuses it if it is read-only.
    #[inline(always)]
    pub fn writable(self) -> Result<Self> {
        if self.is_read_only { Err(wrong_value(self.name, "is read-only")) } else { Ok(self) }
    }

    /// Refuses it unless its elements are of this type.
    pub fn of_type(self, dtype: Dtype) -> Result<Self> {
        self.check_type(dtype).map(|()| self)
    }

    #[inline]
    pub(crate) fn check_type(&self, dtype: Dtype) -> Result<()> {
        match self.dtype == dtype {
            true => Ok(()),
            false => Err(wrong_type(self.name, format!("must hold {dtype}, not {}", self.dtype))),
        }
    }

    /// The symmetric memory that it lies in.
    #[inline]
    pub(crate) fn symmetric<'a>(&'a self, host: &Host<'a>) -> Result<Slice<'a, u8>> {
        // SAFETY: only an `Array` gives out addresses on a heap, and it is not freed while it is borrowed.
        unsafe { host.bytes_at(self.address, self.bytes()) }.ok_or_else(|| {
            let problem = "must be symmetric: an array from this job's zeros() or empty(), or a view \
                           of this PE's part of one";
            wrong_value(self.name, problem)
        })
    }

    /// Its bytes, for a call on a stream. It must be contiguous, and on the GPU with this number.
    pub fn on_gpu(&self, gpu: usize) -> Result<GpuArray<'_, u8>> {
        if !self.device.is_gpu() {
            return Err(wrong_value(self.name, format!("must be on GPU {gpu}, not on the host")));
        }
        if self.device.id as usize != gpu || !self.is_contiguous {
            let problem = format!("must be contiguous and on GPU {gpu}, which is this PE's");
            return Err(wrong_value(self.name, problem));
        }
        // SAFETY: its library says that these bytes are on that GPU.
        Ok(unsafe { GpuArray::from_raw(self.address as u64, self.bytes()) })
    }
}

/// # Safety
///
/// `first` is null, or points to `len` numbers that outlive the result.
unsafe fn list<'a>(first: *const i64, len: i32) -> &'a [i64] {
    // SAFETY: the caller's promise is passed on.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, len as usize) } }
}

/// A view by the buffer protocol. It is boxed, since it may point into itself.
struct Buffer(Box<ffi::Py_buffer>);

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Buffer").finish_non_exhaustive()
    }
}

impl Buffer {
    fn of(array: &Bound<'_, PyAny>) -> Option<Self> {
        // SAFETY: this thread has the GIL, and the view is filled if the call succeeds.
        unsafe {
            if ffi::PyObject_CheckBuffer(array.as_ptr()) == 0 {
                return None;
            }
            let mut view = Box::new(MaybeUninit::uninit());
            if ffi::PyObject_GetBuffer(array.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_RECORDS_RO)
                != 0
            {
                // DLPack may still describe it.
                ffi::PyErr_Clear();
                return None;
            }
            Some(Self(view.assume_init()))
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the view is released once, with the GIL.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}
