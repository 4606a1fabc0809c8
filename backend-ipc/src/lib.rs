//! farput's transport over shared memory, for PEs on one Linux machine.
//!
//! [`SharedMemory`] allocates `memfd` mappings, which have no name and end with their last user.
//! [`Ipc`] maps each peer's into this process, so that the core reaches them with plain loads, stores
//! and atomics. PEs may be processes of one user, threads of one process, or both.

mod available;
mod backing;
mod exchange;
mod inbox;
mod mapping;
mod memory;
mod reserved;
mod retired;
mod transport;

pub use backing::check_file_size;
pub use exchange::exchange_descriptors;
pub use farput_os::machine::id as machine_id;
pub use memory::SharedMemory;
pub use reserved::{GUARD_BYTES, keep_pages};
pub use transport::Ipc;

/// Names the system call that an error came from.
fn os(what: &'static str) -> impl Fn(rustix::io::Errno) -> farput_core::Error {
    move |errno| farput_core::Error::os(what, errno.raw_os_error())
}
