//! The releases of NVSHMEM whose ring format is known.

use core::fmt;
use core::str::FromStr;

use farput_core::{Error, Result};

/// A release of NVSHMEM. NVSHMEM does not promise to keep its ring format, so each is named exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Version {
    /// 3.4.5.
    V3_4_5,
    /// 3.8.0, which adds queue pairs, a fused put-signal, floating-point atomics and regions.
    V3_8_0,
    /// 3.9.1, whose format is that of 3.8.0.
    V3_9_1,
}

const UNKNOWN: Error = Error::Unsupported {
    what: "this version of NVSHMEM",
    remedy: "the known versions are 3.4.5, 3.8.0 and 3.9.1",
};

impl Version {
    /// Every known version, oldest first.
    pub const KNOWN: &'static [Self] = &[Self::V3_4_5, Self::V3_8_0, Self::V3_9_1];

    /// The version with this major, minor and patch number, or an error that lists the known ones.
    pub fn new(numbers: [u32; 3]) -> Result<Self> {
        Self::KNOWN.iter().copied().find(|known| known.numbers() == numbers).ok_or(UNKNOWN)
    }

    /// Its major, minor and patch number.
    pub const fn numbers(self) -> [u32; 3] {
        match self {
            Self::V3_4_5 => [3, 4, 5],
            Self::V3_8_0 => [3, 8, 0],
            Self::V3_9_1 => [3, 9, 1],
        }
    }

    #[inline(always)]
    pub(crate) fn is_extended(self) -> bool {
        self != Self::V3_4_5
    }

    /// How many PEs a request can name. Later versions keep the top bit for "all".
    #[inline(always)]
    pub const fn max_pes(self) -> usize {
        match self {
            Self::V3_4_5 => 1 << 16,
            _ => 1 << 15,
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.numbers();
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// Takes `3.4.5`, also as `v3.4.5` or with a package number, `3.4.5-0`.
impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().trim_start_matches(['v', 'V']);
        let mut parts = text.strip_suffix("-0").unwrap_or(text).split('.');
        let mut numbers = [0; 3];
        for (number, part) in numbers.iter_mut().zip(&mut parts) {
            *number = part.parse().or(Err(UNKNOWN))?;
        }
        if parts.all(|part| part == "0") { Self::new(numbers) } else { Err(UNKNOWN) }
    }
}
