//! The sizes of frames and buffers. The manual's page on TCP states them too.

/// The most bytes in one put or get. The core splits larger ones.
pub const LARGEST_TRANSFER: usize = 4 << 20;

/// A put or get up to this size goes through the connection's buffer, where it can share a write
/// with others. A larger one goes straight from the memory that holds it.
pub const LARGEST_COPIED: usize = 16 << 10;

/// The most bytes that one end of a connection keeps for sending.
pub const SEND_BUFFER: usize = 256 << 10;

/// The most bytes that one end of a connection reads ahead.
pub const RECEIVE_BUFFER: usize = 64 << 10;

/// The most large puts that wait for one connection.
pub const QUEUED_PUTS: usize = 4;

/// The most gets and fetching atomics that are in flight on one connection.
pub const FETCHES: usize = 4096;
