//! `farput._farput`, the native module of the Python package. `python/farput` has the rest of it.
//!
//! | Module | Its job |
//! |---|---|
//! | `job`, `start` | The class `Job`, and the ways to start one |
//! | `tensor`, `dlpack`, `dtype` | Borrowing the memory of another library's array |
//! | `blocking` | Waiting without the GIL, until Ctrl-C |
//! | `error` | Turning errors into exceptions |
//! | `torch` | The native half of `farput.torch` |

pub mod blocking;
pub mod dlpack;
pub mod dtype;
pub mod error;
pub mod job;
mod start;
pub mod tensor;
mod torch;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _farput(module: &Bound<'_, PyModule>) -> PyResult<()> {
    farput::log_to_stderr();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<job::Job>()?;
    start::register(module)?;
    torch::register(module)?;
    Ok(())
}
