//! The settings that are a choice among a few things.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use farput_gpu::Topology;

use super::parse::{self, Parsed};
use crate::Error;
use crate::error::bad_setting;

/// Where the symmetric heap, or other memory that the GPU and the CPU share, lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HeapKind {
    /// In host memory, which the GPU maps.
    #[default]
    Host,
    /// In the GPU's memory.
    Device,
}

impl HeapKind {
    pub(super) fn parse(text: &str) -> Parsed<Self> {
        match parse::word(text).as_str() {
            "host" | "cpu" => Ok(Self::Host),
            "device" | "gpu" => Ok(Self::Device),
            _ => Err("is not a kind of memory".into()),
        }
    }
}

impl FromStr for HeapKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text)
            .map_err(|problem| bad_setting("FARPUT_HEAP", text, problem, "host or device"))
    }
}

impl fmt::Display for HeapKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "host",
            Self::Device => "device",
        })
    }
}

/// The format of the rings that proxies drain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RingFormat {
    /// farput's own, which is the fastest.
    #[default]
    Native,
    /// rocSHMEM's. Kernels include `farput/reverse_offload.hpp`.
    ReverseOffload,
    /// HSA's, for host threads only. An idle proxy sleeps until its doorbell rings.
    Aql,
    /// NVSHMEM's, for host threads, with the feature `nvshmem-compat`. Kernels that were built against
    /// NVSHMEM use it whatever this setting says.
    Nvshmem,
}

impl RingFormat {
    pub(super) fn parse(text: &str) -> Parsed<Self> {
        match parse::word(text).as_str() {
            "native" => Ok(Self::Native),
            "reverseoffload" | "ro" => Ok(Self::ReverseOffload),
            "aql" | "hsa" => Ok(Self::Aql),
            "nvshmem" | "nvshmemcompat" => Ok(Self::Nvshmem),
            _ => Err("is not a ring format".into()),
        }
    }
}

impl fmt::Display for RingFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Native => "native",
            Self::ReverseOffload => "reverse-offload",
            Self::Aql => "aql",
            Self::Nvshmem => "nvshmem",
        })
    }
}

impl FromStr for RingFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text).map_err(|problem| {
            bad_setting("ring format", text, problem, "native, reverse-offload, aql or nvshmem")
        })
    }
}

/// How long an idle proxy, or a wait, keeps its core before it starts to sleep between polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Spin {
    /// This long.
    For(Duration),
    /// It never sleeps.
    Forever,
}

impl Default for Spin {
    fn default() -> Self {
        Self::For(Duration::from_millis(2))
    }
}

impl Spin {
    pub(super) fn parse(text: &str) -> Parsed<Self> {
        match parse::word(text).as_str() {
            "forever" | "always" | "inf" | "infinite" => Ok(Self::Forever),
            "never" | "none" | "off" => Ok(Self::For(Duration::ZERO)),
            _ => parse::duration(text, None).map(Self::For),
        }
    }
}

impl fmt::Display for Spin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::For(time) => write!(f, "{time:?}"),
            Self::Forever => f.write_str("forever"),
        }
    }
}

/// A topology's name, or its two numbers.
pub(super) fn topology(text: &str) -> Parsed<Topology> {
    if let Some(named) = Topology::named(&parse::word(text)) {
        return Ok(named);
    }
    let (mapped, machine) = text.split_once(',').ok_or("is not a topology")?;
    let run = |text: &str| parse::count(text.trim(), 1..=farput_core::MAX_PES);
    Ok(Topology::runs(run(mapped)?, run(machine)?))
}
