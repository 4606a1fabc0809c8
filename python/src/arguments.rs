//! Checks the arguments that are not arrays.

use std::time::Duration;

use farput::{Compare, Reduction, SignalOp};
use pyo3::intern;
use pyo3::prelude::*;

use crate::dtype::Dtype;
use crate::error::{Result, wrong_type, wrong_value};

/// A PE's number or a rank, of which there are `count`.
pub(crate) fn number_below(name: &str, number: i64, count: usize) -> Result<usize> {
    match usize::try_from(number) {
        Ok(number) if number < count => Ok(number),
        _ => Err(wrong_value(name, format!("must be from 0 to {}, not {number}", count - 1))),
    }
}

/// What `word` stands for among `choices`, in any case.
pub(crate) fn one_of<T: Copy>(name: &str, word: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(word.trim()));
    found.map(|choice| choice.1).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        wrong_value(name, format!("must be one of {words:?}, not {word:?}"))
    })
}

pub(crate) fn comparison(word: &str) -> Result<Compare> {
    use Compare::{Eq, Ge, Gt, Le, Lt, Ne};
    one_of("compare", word, &[(">=", Ge), ("==", Eq), ("!=", Ne), (">", Gt), ("<", Lt), ("<=", Le)])
}

pub(crate) fn signal_op(word: &str) -> Result<SignalOp> {
    one_of("op", word, &[("set", SignalOp::Set), ("add", SignalOp::Add)])
}

pub(crate) fn reduction(word: &str) -> Result<Reduction> {
    use Reduction::{And, Max, Min, Or, Product, Sum, Xor};
    const ALL: [(&str, Reduction); 7] = [
        ("sum", Sum),
        ("product", Product),
        ("min", Min),
        ("max", Max),
        ("and", And),
        ("or", Or),
        ("xor", Xor),
    ];
    one_of("op", word, &ALL)
}

/// A deadline in seconds. Infinity means that there is none.
pub(crate) fn deadline(seconds: f64) -> Result<Option<Duration>> {
    match seconds >= 0.0 {
        true => Ok(Duration::try_from_secs_f64(seconds).ok()),
        false => Err(wrong_value("timeout", format!("must be at least 0, not {seconds}"))),
    }
}

/// An element type, given by its name or as NumPy, PyTorch or CuPy have it.
pub(crate) fn dtype(given: &Bound<'_, PyAny>) -> Result<Dtype> {
    let text = given.getattr_opt("__name__")?.unwrap_or_else(|| given.clone()).str()?.to_string();
    let name = match text.trim().trim_start_matches("torch.").to_lowercase().as_str() {
        "int" => "int64".into(),
        "float" => "float64".into(),
        "bool_" => "bool".into(),
        name => name.to_owned(),
    };
    let unknown =
        || wrong_type("dtype", format!("must be a type such as \"float32\", not {text:?}"));
    Dtype::named(&name).ok_or_else(unknown)
}

/// The lengths of an array's dimensions: a sequence of them, or only one.
pub(crate) fn shape(given: &Bound<'_, PyAny>) -> Result<Vec<i64>> {
    let lengths = given.extract::<Vec<i64>>().or_else(|_| given.extract().map(|len| vec![len]));
    match lengths {
        Ok(lengths) if lengths.iter().all(|&len| len >= 0) => Ok(lengths),
        Ok(_) => Err(wrong_value("shape", format!("has a negative length: {given}"))),
        Err(_) => {
            Err(wrong_type("shape", format!("must be an int or a tuple of ints, not {given}")))
        }
    }
}

/// The handle of a stream of PyTorch's or CuPy's, or of one that has `__cuda_stream__`, or the handle
/// itself.
pub(crate) fn stream(given: &Bound<'_, PyAny>) -> Result<usize> {
    let py = given.py();
    let handle = || {
        if given.is_instance_of::<pyo3::types::PyInt>() {
            return given.extract();
        }
        for name in [intern!(py, "cuda_stream"), intern!(py, "ptr")] {
            if let Some(handle) = given.getattr_opt(name)? {
                return handle.extract();
            }
        }
        given.call_method0(intern!(py, "__cuda_stream__"))?.get_item(1)?.extract()
    };
    handle().map_err(|_| wrong_type("stream", format!("must be a CUDA or HIP stream, not {given}")))
}

/// The bits of the number `value` as an element of `dtype`, which is an integer or a float of 4 or 8 bytes.
pub(crate) fn to_bits(name: &str, value: &Bound<'_, PyAny>, dtype: Dtype) -> Result<u64> {
    let wrong = |_| wrong_type(name, format!("must be a number that {dtype} holds, not {value}"));
    let bits = u32::from(dtype.bits);
    let (wide, fits) = match dtype.code {
        Dtype::FLOAT => {
            let wide: f64 = value.extract().map_err(wrong)?;
            return Ok(if bits == 32 { (wide as f32).to_bits().into() } else { wide.to_bits() });
        }
        Dtype::INT => {
            let wide: i64 = value.extract().map_err(wrong)?;
            (wide as u64, matches!(wide >> (bits - 1), 0 | -1))
        }
        _ => {
            let wide: u64 = value.extract().map_err(wrong)?;
            (wide, wide >> (bits - 1) <= 1)
        }
    };
    match fits {
        true => Ok(wide & (u64::MAX >> (64 - bits))),
        false => Err(wrong_value(name, format!("is {value}, which {dtype} cannot hold"))),
    }
}

/// The reverse of [`to_bits`].
pub(crate) fn from_bits(py: Python<'_>, bits: u64, dtype: Dtype) -> Bound<'_, PyAny> {
    use pyo3::types::{PyFloat, PyInt};
    let spare = 64 - u32::from(dtype.bits);
    match dtype.code {
        Dtype::FLOAT if spare > 0 => {
            PyFloat::new(py, f32::from_bits(bits as u32).into()).into_any()
        }
        Dtype::FLOAT => PyFloat::new(py, f64::from_bits(bits)).into_any(),
        Dtype::INT => PyInt::new(py, (bits as i64) << spare >> spare).into_any(),
        _ => PyInt::new(py, bits << spare >> spare).into_any(),
    }
}

/// A shape as Python prints it.
pub(crate) fn show_shape(shape: &[i64]) -> String {
    match shape {
        [len] => format!("({len},)"),
        _ => format!("{shape:?}").replace('[', "(").replace(']', ")"),
    }
}
