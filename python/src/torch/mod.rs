//! `farput._torch`, the native half of the PyTorch backend. `python/farput/torch` has the half that
//! knows PyTorch's classes and streams.
//!
//! | File | Its job |
//! |---|---|
//! | `group` | A process group's job and communicators, and its messages |
//! | `call`, `block` | Checking a collective's tensors, and cutting them into a block for each rank |
//! | `run` | Running that on the host, or queueing it on a stream |

mod block;
mod call;
mod group;
mod run;

use pyo3::prelude::*;

pub(crate) fn register(parent: &Bound<'_, PyModule>) -> PyResult<()> {
    let module = PyModule::new(parent.py(), "farput._torch")?;
    module.add_class::<call::Call>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<group::Request>()?;
    parent.py().import("sys")?.getattr("modules")?.set_item("farput._torch", module)
}
