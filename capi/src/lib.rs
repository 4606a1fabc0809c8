//! farput for C and C++.

mod native;
mod shmem;
