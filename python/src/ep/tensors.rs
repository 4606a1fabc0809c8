//! Checks the tensors that a call is given, and has PyTorch allocate those that it returns.

use farput_ep::Address;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use crate::dtype::Dtype;
use crate::error::{Result, wrong_type, wrong_value};
use crate::tensor::Tensor;

pub type Object<'py> = Bound<'py, PyAny>;

/// In a shape, a dimension that may have any length.
pub const ANY: usize = usize::MAX;

/// The element types that the calls know.
#[derive(Clone, Copy)]
pub enum Kind {
    Bf16,
    Fp8,
    F32,
    I32,
    I64,
    Bool,
}

/// Each kind's name in PyTorch.
const NAMES: [&str; 6] = ["bfloat16", "float8_e4m3fn", "float32", "int32", "int64", "bool"];

/// A tensor that has been checked.
#[derive(Clone, Copy)]
pub struct Given<const N: usize> {
    pub address: Address,
    pub shape: [usize; N],
    pub element_bytes: usize,
}

/// A tensor that has just been allocated.
pub struct Made<'py> {
    pub address: Address,
    pub tensor: Object<'py>,
}

impl<'py> Made<'py> {
    fn new(tensor: Object<'py>) -> Result<Self> {
        let address = tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()?;
        Ok(Self { address, tensor })
    }

    /// An uninitialised tensor of `model`'s type, on its device.
    pub fn like(model: &Object<'py>, shape: [usize; 2]) -> Result<Self> {
        Self::new(model.call_method1(intern!(model.py(), "new_empty"), (shape,))?)
    }

    /// The address and the tensor of a result that a call may lack.
    pub fn split(made: Option<Self>) -> (Address, Option<Object<'py>>) {
        made.map_or((0, None), |made| (made.address, Some(made.tensor)))
    }
}

/// The tensors of one device.
pub struct Tensors {
    /// `None` stands for the CPU.
    gpu: Option<i32>,
    empty: Py<PyAny>,
    /// For each kind, its type and the keyword arguments of `empty`.
    kinds: Vec<(Option<Dtype>, Py<PyDict>)>,
}

impl Tensors {
    /// `device` is a `torch.device`, which has an index if it is a GPU.
    pub fn on(device: &Object<'_>) -> PyResult<Self> {
        let (py, torch) = (device.py(), device.py().import("torch")?);
        let kind = |name| {
            let options =
                [("dtype", &torch.getattr(name)?), ("device", device)].into_py_dict(py)?;
            Ok((Dtype::named(name), options.unbind()))
        };
        Ok(Self {
            gpu: device.getattr("index")?.extract()?,
            empty: torch.getattr("empty")?.unbind(),
            kinds: NAMES.into_iter().map(kind).collect::<PyResult<_>>()?,
        })
    }

    /// An uninitialised tensor.
    pub fn make<'py, const N: usize>(
        &self,
        py: Python<'py>,
        kind: Kind,
        shape: [usize; N],
    ) -> Result<Made<'py>> {
        let options = self.kinds[kind as usize].1.bind(py);
        Made::new(self.empty.bind(py).call(PyTuple::new(py, shape)?, Some(options))?)
    }

    /// Checks a contiguous tensor. A `kind` of `None` allows any type.
    pub fn given<const N: usize>(
        &self,
        name: &'static str,
        object: &Object<'_>,
        kind: impl Into<Option<Kind>>,
        shape: [usize; N],
    ) -> Result<Given<N>> {
        let tensor = Tensor::input(name, object)?;
        match kind.into().and_then(|kind| self.kinds[kind as usize].0) {
            Some(dtype) => self.placed(&tensor.of_type(dtype)?, shape),
            None => self.placed(&tensor, shape),
        }
    }

    /// The address of a tensor that may be left out, or else 0.
    pub fn optional<const N: usize>(
        &self,
        name: &'static str,
        object: Option<&Object<'_>>,
        kind: Kind,
        shape: [usize; N],
    ) -> Result<Address> {
        object.map_or(Ok(0), |object| Ok(self.given(name, object, kind, shape)?.address))
    }

    /// Checks the scales of FP8 rows, which may have any strides. It returns those too.
    pub fn scales(&self, object: &Object<'_>, rows: usize) -> Result<(Given<2>, [usize; 2])> {
        let tensor = Tensor::borrow("x[1]", object, || Ok(None))?;
        if tensor.dtype.size() != 4 {
            return Err(wrong_type(
                "x[1]",
                format!("must hold float32 or int32, not {}", tensor.dtype),
            ));
        }
        let given = self.placed(&tensor, [rows, ANY])?;
        Ok((given, object.call_method0(intern!(object.py(), "stride"))?.extract()?))
    }

    fn placed<const N: usize>(&self, tensor: &Tensor, wanted: [usize; N]) -> Result<Given<N>> {
        if tensor.device.is_gpu().then_some(tensor.device.id) != self.gpu {
            let place = self.gpu.map_or("the CPU".into(), |gpu| format!("GPU {gpu}"));
            return Err(wrong_value(tensor.name, format!("must be on {place}, as the buffer is")));
        }
        let actual = tensor.shape();
        let fits = |(&len, wanted): (&i64, usize)| wanted == ANY || wanted == len as usize;
        if actual.len() != N || !actual.iter().zip(wanted).all(fits) {
            let text = wanted.map(|len| if len == ANY { "any".into() } else { len.to_string() });
            let problem = format!("must have the shape [{}], not {actual:?}", text.join(", "));
            return Err(wrong_value(tensor.name, problem));
        }
        Ok(Given {
            address: if tensor.len == 0 { 0 } else { tensor.address as Address },
            shape: std::array::from_fn(|nth| actual[nth] as usize),
            element_bytes: tensor.dtype.size(),
        })
    }
}
