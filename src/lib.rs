//! One-sided communication from GPU kernels and host threads.
