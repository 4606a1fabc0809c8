//! `farput.h`, which documents each call.
//!
//! Handles and pointers for results are checked as they arrive, in `arguments`. That a buffer is as
//! long as the header says is the caller's promise, as everywhere in C.

mod arguments;
mod atomic;
mod collective;
mod communicator;
mod context;
mod device;
mod error;
mod job;
mod memory;
#[cfg(feature = "nvshmem-compat")]
mod nvshmem;
mod start;
mod stream;
mod team;
mod transfer;

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn farput_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
