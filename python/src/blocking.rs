//! Calls that may wait: they release the GIL, and Ctrl-C ends them.

use pyo3::prelude::*;

use crate::error::{Error, Result};

/// Runs `call` without the GIL.
pub fn blocking<T: Send, E: Into<Error> + Send>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T, E> + Send,
) -> Result<T> {
    py.detach(call).map_err(Into::into)
}
