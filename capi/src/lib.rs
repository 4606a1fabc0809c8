//! farput for C and C++. It uses only the public API of `farput` and of its crates.
//!
//! | Start reading at | For |
//! |---|---|
//! | [`native`] | `farput.h`: any number of jobs, and errors as return values |
//! | [`shmem`] | OpenSHMEM's `shmem.h`: one job for the process, which any error ends |
//! | `nvshmem` | NVSHMEM's host library, likewise, with the feature `nvshmem-compat` |
//! | [`handle`] | The table of checked handles, which both give out |

mod allocator;
mod handle;
mod native;
#[cfg(feature = "nvshmem-compat")]
mod nvshmem;
mod out;
mod shared_job;
mod shmem;
mod sync;

use handle::Handle;
use out::Out;
use sync::locked;
