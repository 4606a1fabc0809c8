//! `farput.h`, which documents each call.
//!
//! Each function checks what C has passed (`arguments`), finds its [`handles`], and makes one call
//! of [`farput::untyped`] or of the typed API. That a buffer is as long as the header says is the
//! caller's promise, as everywhere in C. To add a function, declare it in the header and define it
//! inside a `c_functions!`.

mod arguments;
mod atomic;
mod collective;
mod communicator;
mod context;
mod device;
mod enums;
mod ep;
mod ep_structures;
mod error;
pub(crate) mod export;
mod handles;
#[cfg(test)]
mod header;
mod job;
mod memory;
#[cfg(feature = "nvshmem-compat")]
mod nvshmem;
mod shrink;
mod start;
mod stream;
mod team;
mod transfer;

use std::ffi::c_int;

use error::Lost;
use export::{Text, c_functions};

c_functions!(
    fn farput_version() -> Text {
        Text(concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast())
    }

    fn farput_error_message() -> Text {
        Text(error::last_message())
    }

    fn farput_error_loss() -> Lost {
        error::last_loss()
    }

    fn farput_error_pe() -> c_int {
        arguments::or_minus_one(error::last_pe())
    }
);
