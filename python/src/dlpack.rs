//! The structures of DLPack 1, by which Python's array libraries lend each other memory.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use crate::dtype::Dtype;

/// `DLDevice`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Device {
    /// One of the constants below, or another of `DLDeviceType`.
    pub kind: i32,
    /// A GPU's number.
    pub id: i32,
}

impl Device {
    /// Ordinary memory.
    pub const CPU: Self = Self { kind: 1, id: 0 };
    /// The kind of an NVIDIA GPU.
    pub const CUDA: i32 = 2;
    /// The kind of an AMD GPU.
    pub const ROCM: i32 = 10;

    /// Whether this is the host's memory, which may be pinned.
    pub fn is_host(self) -> bool {
        matches!(self.kind, 1 | 3 | 11)
    }

    /// Whether this is a GPU's memory, which may be managed.
    pub fn is_gpu(self) -> bool {
        matches!(self.kind, Self::CUDA | Self::ROCM | 13)
    }
}

/// `DLTensor`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Description {
    pub data: *mut c_void,
    pub device: Device,
    pub ndim: i32,
    pub dtype: Dtype,
    pub shape: *const i64,
    /// In elements. Null means that the array is contiguous.
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensor`, which libraries from before DLPack 1 use.
#[repr(C)]
pub(crate) struct Unversioned {
    pub tensor: Description,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub(crate) struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Description,
}

pub(crate) const UNVERSIONED: &CStr = c"dltensor";
pub(crate) const VERSIONED: &CStr = c"dltensor_versioned";
const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// `DLPackExchangeAPI`: a library's C functions, which are many times as fast as its `__dlpack__`.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    older: *const c_void,
    allocate: *const c_void,
    export: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int,
    import: *const c_void,
    describe: *const c_void,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// An array that another library has lent. Dropping it gives the array back.
#[derive(Debug)]
pub(crate) struct Loan {
    pub tensor: Description,
    pub is_read_only: bool,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    /// A capsule that is not renamed calls the deleter itself.
    Capsule(#[expect(dead_code)] Py<PyAny>),
    Exported(NonNull<Versioned>),
}

impl Loan {
    /// Borrows `array`. If it is on a GPU, its library orders `stream` after the work that it has
    /// queued so far. `stream` is asked only then.
    pub fn of(
        array: &Bound<'_, PyAny>,
        stream: impl Fn() -> PyResult<Option<usize>>,
    ) -> PyResult<Self> {
        let py = array.py();
        if let Some(loan) = Self::by_exchange(array, &stream)? {
            return Ok(loan);
        }
        let (kind, id) = array.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
        let options = PyDict::new(py);
        if (Device { kind, id }).is_gpu() {
            // The protocol has -1 for no ordering, and 1 for CUDA's default stream.
            let number = match stream()? {
                None => -1,
                Some(0) if kind != Device::ROCM => 1,
                Some(stream) => stream as i64,
            };
            options.set_item(intern!(py, "stream"), number)?;
        }
        let export = || array.call_method(intern!(py, "__dlpack__"), (), Some(&options));
        options.set_item(intern!(py, "max_version"), (1, 0))?;
        let capsule = export().or_else(|error| {
            if !error.is_instance_of::<pyo3::exceptions::PyTypeError>(py) {
                return Err(error);
            }
            // The library is from before DLPack 1.
            options.del_item(intern!(py, "max_version"))?;
            export()
        })?;
        let capsule = capsule.cast_into::<PyCapsule>()?;
        // SAFETY: the protocol says what a capsule of each name points to.
        let (tensor, flags) = unsafe {
            if capsule.is_valid_checked(Some(VERSIONED)) {
                let lent = capsule.pointer_checked(Some(VERSIONED))?.cast::<Versioned>().as_ref();
                (lent.tensor, lent.flags)
            } else {
                let lent = capsule.pointer_checked(Some(UNVERSIONED))?.cast::<Unversioned>();
                (lent.as_ref().tensor, 0)
            }
        };
        Ok(Self::new(tensor, flags, Owner::Capsule(capsule.into_any().unbind())))
    }

    /// Gives `None` if the library has no such functions, or if streams have to be ordered.
    fn by_exchange(
        array: &Bound<'_, PyAny>,
        stream: impl Fn() -> PyResult<Option<usize>>,
    ) -> PyResult<Option<Self>> {
        let py = array.py();
        let table = array.getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))?;
        let Some(Ok(table)) = table.map(Bound::cast_into::<PyCapsule>) else { return Ok(None) };
        let table = table.pointer_checked(Some(c"dlpack_exchange_api"))?;
        // SAFETY: the table lasts as long as the process, and every version begins with its number.
        // Its functions are called with the GIL, and leave an exception if they fail.
        unsafe {
            if table.cast::<u32>().read() != 1 {
                return Ok(None);
            }
            let (table, mut lent) = (table.cast::<Exchange>().as_ref(), ptr::null_mut());
            let status = (table.export)(array.as_ptr(), &mut lent);
            let lent =
                NonNull::new(lent).filter(|_| status == 0).ok_or_else(|| PyErr::fetch(py))?;
            let loan = Self::new(lent.as_ref().tensor, lent.as_ref().flags, Owner::Exported(lent));
            let (device, mut current) = (loan.tensor.device, ptr::null_mut());
            if device.is_gpu()
                && let Some(wanted) = stream()?
            {
                if (table.current_stream)(device.kind, device.id, &mut current) != 0 {
                    return Err(PyErr::fetch(py));
                }
                return Ok((current.addr() == wanted).then_some(loan));
            }
            Ok(Some(loan))
        }
    }

    fn new(tensor: Description, flags: u64, owner: Owner) -> Self {
        // What is written to a copy would be lost.
        Self { tensor, is_read_only: flags & (READ_ONLY | IS_COPY) != 0, owner }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Owner::Exported(lent) = self.owner {
            // SAFETY: this loan owns it. A deleter takes the GIL itself if it needs it.
            unsafe { lent.as_ref().deleter.inspect(|delete| delete(lent.as_ptr())) };
        }
    }
}
