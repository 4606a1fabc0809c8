//! OpenSHMEM: what the typed C functions of `shmem.h` call.
