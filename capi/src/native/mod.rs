//! `farput.h`, which documents each call.
//!
//! C's pointers arrive as `Option`s of references, so a null one is an error and not a crash. That
//! any other points at what the header says is the caller's promise, as everywhere in C.

mod arguments;
mod atomic;
mod collective;
mod context;
mod device;
mod error;
mod job;
mod memory;
#[cfg(feature = "nvshmem-compat")]
mod nvshmem;
mod start;
mod team;
mod transfer;

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn farput_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
