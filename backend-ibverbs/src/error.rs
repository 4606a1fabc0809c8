//! Why the transport could not start.

/// Why [`Verbs::connect`](crate::Verbs::connect) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The system refused, the PEs disagree, or another PE failed.
    #[error(transparent)]
    Core(#[from] farput_core::Error),
    /// No port fits, for the reason in the text.
    #[error("{0}")]
    NoPort(String),
    /// A first packet to a peer got no answer.
    #[error(
        "PE {pe} does not answer from {from}: see that both are on one fabric, \
         or choose with FARPUT_NIC and FARPUT_GID_INDEX"
    )]
    Unreachable {
        /// The peer.
        pe: usize,
        /// The port that the packet left by.
        from: String,
    },
    /// Another PE's port does not lead to all its peers.
    #[error(
        "PE {pe} cannot reach all its peers: see that all are on one fabric, \
         or choose with FARPUT_NIC and FARPUT_GID_INDEX"
    )]
    CutOff {
        /// That PE.
        pe: usize,
    },
}
