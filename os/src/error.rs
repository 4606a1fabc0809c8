//! Makes an [`Error`] from a cause whose text is only known at run time.
//!
//! `Error` is `Copy` and the core cannot allocate, so such a cause is kept here for the life of the
//! process. An error that comes up again reuses the first copy, and the total has a limit.

use std::collections::HashMap;
use std::{fmt, io};

use farput_core::{Details, Error, Loss};

use crate::PerProcess;

type Cause = dyn std::error::Error + Send + Sync;

/// The most bytes of text that are kept: enough for some ten thousand different errors.
const MOST_BYTES: usize = 4 << 20;

#[derive(Default)]
struct Causes {
    /// The causes kept so far, keyed by their type and text.
    kept: HashMap<(&'static str, String), &'static Cause>,
    bytes: usize,
}

impl Causes {
    fn keep(&mut self, type_name: &'static str, cause: Box<Cause>) -> &'static Cause {
        let key = (type_name, format!("{cause}{cause:?}"));
        if let Some(&known) = self.kept.get(&key) {
            return known;
        }
        if self.bytes >= MOST_BYTES {
            log::error!("{cause}");
            return &TooMany;
        }
        self.bytes += key.1.len();
        let cause = &*Box::leak(cause);
        self.kept.insert(key, cause);
        cause
    }
}

#[derive(Debug)]
struct TooMany;

impl fmt::Display for TooMany {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("this process has had too many different errors to keep this one: see the log")
    }
}

impl std::error::Error for TooMany {}

/// The details of an error, from any standard error or from a message.
///
/// ```
/// use farput_core::{Error, Loss};
///
/// let error = Error::Os(farput_os::details(std::io::Error::other("no socket"), Loss::Call));
/// assert_eq!((error.to_string(), error.loss()), ("no socket".into(), Loss::Call));
/// assert!(error.details::<std::io::Error>().is_some());
/// ```
pub fn details<C: Into<Box<Cause>>>(cause: C, loss: Loss) -> Details {
    static CAUSES: PerProcess<Causes> = PerProcess::new();
    Details::new(CAUSES.lock().keep(std::any::type_name::<C>(), cause.into()), loss)
}

/// The job cannot start, for this reason.
pub fn cannot_start(reason: impl Into<String>) -> Error {
    Error::Start(details(reason.into(), Loss::Instance))
}

/// For `map_err`: the operating system refused to do `action`, such as "start a thread". The
/// details are an [`io::Error`] of the same kind.
pub fn could_not<E: Into<io::Error>>(
    action: impl fmt::Display,
    loss: Loss,
) -> impl FnOnce(E) -> Error {
    move |cause| {
        let cause: io::Error = cause.into();
        let message = format!("could not {action}: {cause}");
        Error::Os(details(io::Error::new(cause.kind(), message), loss))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_error_is_kept_once() {
        assert_eq!(cannot_start("the same"), cannot_start("the same"));
        assert_ne!(cannot_start("the same"), cannot_start("another"));
    }

    #[test]
    fn the_kept_text_has_a_limit() {
        let mut causes = Causes::default();
        let mut keep = |n: usize| causes.keep("", format!("{n:1000}").into()).to_string();
        let messages: Vec<_> = (0..MOST_BYTES / 1000).map(&mut keep).collect();
        assert_eq!(messages[1000].trim(), "1000");
        assert_eq!(messages.last(), Some(&TooMany.to_string()));
        assert_eq!(keep(7).trim(), "7");
        assert!(causes.bytes < MOST_BYTES + 3000);
    }
}
