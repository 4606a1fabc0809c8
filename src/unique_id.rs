//! A job's meeting place and secret, for the application to pass round.

use std::fmt;
use std::str::FromStr;

use crate::settings::{Overrides, Settings, parse};
use crate::{Error, Result, bootstrap};

/// Names a job that no launcher describes. One PE makes it, and the application gives it to the
/// others, as bytes or as text. Whoever has it can join the job, so treat it as a secret.
///
/// It holds no socket or thread, and serves again once its job has started. At least one PE must
/// run on the machine that made it.
///
/// ```
/// use farput::UniqueId;
///
/// let id = UniqueId::local()?;
/// assert_eq!(UniqueId::from_bytes(&id.to_bytes())?, id);
/// assert_eq!(id.to_string().parse::<UniqueId>()?, id);
/// # Ok::<(), farput::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId(pub(crate) farput_rendezvous::UniqueId);

impl UniqueId {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = farput_rendezvous::UniqueId::LEN;

    /// A new id for a job on this machine alone, which opens no network port.
    pub fn local() -> Result<Self> {
        Ok(Self(farput_rendezvous::UniqueId::local()?))
    }

    /// A new id for a job that may span machines. It holds this machine's addresses, or the one
    /// that `FARPUT_ROOT_ADDRESS` or `FARPUT_INTERFACE` selects.
    pub fn networked() -> Result<Self> {
        let config = bootstrap::config(&Settings::resolve(&Overrides::default())?);
        Ok(Self(farput_rendezvous::UniqueId::networked(&config)?))
    }

    /// The id as bytes, for [`from_bytes`](Self::from_bytes).
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0.to_bytes()
    }

    /// The id that [`to_bytes`](Self::to_bytes) gave. Any other bytes are refused.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self(farput_rendezvous::UniqueId::from_bytes(bytes)?))
    }
}

impl fmt::Debug for UniqueId {
    /// Leaves out the secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl fmt::Display for UniqueId {
    /// The whole id in hexadecimal, for [`str::parse`].
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(parse::bare(text).parse()?))
    }
}
