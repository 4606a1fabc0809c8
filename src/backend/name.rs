//! The names of backends. `list` says which of them this program has.

use std::fmt;

/// What carries data between PEs.
///
/// ```
/// use farput::Backend;
///
/// assert_eq!("RO_MPI".parse::<Backend>()?, Backend::RoMpi);
/// assert_eq!(Backend::RoMpi.to_string(), "ro-mpi");
/// # Ok::<(), farput::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Shared mappings, on one machine.
    Ipc,
    /// InfiniBand or RoCE.
    Ibverbs,
    /// A provider of libfabric, such as EFA or Slingshot.
    Libfabric,
    /// MPI windows.
    RoMpi,
    /// TCP sockets.
    Tcp,
    /// One that [`register`](super::register) has added, by its name.
    Registered(&'static str),
}

impl Backend {
    /// farput's own backends, compiled in or not, in the order in which a job tries them.
    pub const ALL: &[Self] = &[Self::Ipc, Self::Ibverbs, Self::Libfabric, Self::RoMpi, Self::Tcp];

    /// What `FARPUT_BACKEND` calls it. For one of farput's own, that is also its Cargo feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ipc => "ipc",
            Self::Ibverbs => "ibverbs",
            Self::Libfabric => "libfabric",
            Self::RoMpi => "ro-mpi",
            Self::Tcp => "tcp",
            Self::Registered(name) => name,
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
