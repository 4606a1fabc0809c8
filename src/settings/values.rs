//! The value of every setting.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::{HeapKind, NicSettings, RingFormat, Spin};
use crate::Backend;

/// Every setting's value. A new one needs a field here and a row in the table, which gives its
/// meaning and its default.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub backend: Option<Backend>,
    pub heap_size: usize,
    /// If not, a device heap grows where it can.
    pub is_heap_size_set: bool,
    pub heap: HeapKind,
    pub timeout: Option<Duration>,
    pub start_timeout: Duration,
    pub gpu: Option<usize>,
    pub proxy_threads: usize,
    pub proxy_cores: Vec<usize>,
    pub spin: Spin,
    pub ring_size: usize,
    pub ring_format: RingFormat,
    pub ring_memory: HeapKind,
    pub direct: bool,
    pub shared_memory: bool,
    pub topology: crate::Topology,
    pub nic: NicSettings,
    pub interface: Option<String>,
    pub root_address: Option<(String, Option<u16>)>,
    pub secret: Option<Secret>,
    pub log: Option<log::Level>,
    pub profile: bool,
    pub backtrace: bool,
    pub rank: Option<usize>,
    pub size: Option<usize>,
    pub job: Option<String>,
    /// The text of each backend's own setting that has been given, by its name.
    pub of_backends: BTreeMap<&'static str, String>,
}

/// Text that is never shown.
#[derive(Clone)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}
