//! `farput._farput`, the native module of the Python package. `python/farput` has the rest of it.
//!
//! | Module | Its job |
//! |---|---|
//! | `job`, `start` | The class `Job`, and the ways to start one |
//! | `calls`, `arguments` | A job's operations, and the checks of their arguments |
//! | `array`, `team`, `device` | The classes of those names |
//! | `gpu` | The little that is needed of CUDA or HIP |
//! | `tensor`, `dlpack`, `dtype` | Borrowing the memory of another library's array |
//! | `blocking` | Waiting without the GIL, until Ctrl-C |
//! | `error` | Turning errors into exceptions |
//! | `ep`, `torch` | The native halves of `farput.ep` and `farput.torch` |

// A test program would need Python's library to link.
#![cfg(not(test))]

mod arguments;
mod array;
pub mod blocking;
mod calls;
mod device;
pub mod dlpack;
pub mod dtype;
mod ep;
pub mod error;
mod gpu;
pub mod job;
mod start;
mod team;
pub mod tensor;
mod torch;

use pyo3::prelude::*;

/// The Cargo features that this module was built with.
fn features() -> Vec<&'static str> {
    let backends = farput::Backend::ALL.iter().map(|it| (it.name(), it.is_compiled_in()));
    let others = [
        ("cuda", cfg!(feature = "cuda")),
        ("hip", cfg!(feature = "hip")),
        ("nvshmem-compat", cfg!(feature = "nvshmem-compat")),
    ];
    backends.chain(others).filter_map(|(name, is_on)| is_on.then_some(name)).collect()
}

#[pymodule(gil_used = true)]
fn _farput(module: &Bound<'_, PyModule>) -> PyResult<()> {
    farput::log_to_stderr();
    farput::command::interrupt_when(blocking::is_interrupted);
    #[cfg(feature = "cuda")]
    {
        let path = module.py().import("sys")?.getattr("path")?.try_iter()?;
        farput::gpu::cuda::search_python_packages(path.filter_map(|it| it.ok()?.extract().ok()));
    }
    module.add("FEATURES", pyo3::types::PyTuple::new(module.py(), features())?)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<array::Array>()?;
    module.add_class::<device::Device>()?;
    module.add_class::<team::Team>()?;
    module.add_function(wrap_pyfunction!(job::leave_all, module)?)?;
    module.add_class::<job::Job>()?;
    start::register(module)?;
    ep::register(module)?;
    torch::register(module)?;
    Ok(())
}
