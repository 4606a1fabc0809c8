//! farput for C and C++.

mod shmem;
