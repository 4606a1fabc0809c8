//! farput's transport over MPI, and the reverse-offload ring format.
//!
//! The transport needs an MPI library and is behind the feature `transport`, which is on by
//! default. The ring format builds without it.
