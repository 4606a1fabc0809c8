//! Errors as C sees them: a status, and a description that the thread keeps.

use std::cell::RefCell;
use std::ffi::c_char;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use farput::gpu::DeviceStop;
use farput::{Error, Loss};

/// `farput_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    Ok,
    Invalid,
    Unsupported,
    Limit,
    Mismatch,
    PeerFailed,
    PeerFinished,
    Timeout,
    Stopped,
    Start,
    System,
    Internal,
}

/// `farput_loss`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Lost {
    Call,
    Peer,
    Team,
    Context,
    Job,
}

/// Why a call failed.
#[derive(Debug)]
pub struct Failure {
    status: Status,
    loss: Loss,
    /// The PE that has gone, or that has left the team.
    pe: Option<usize>,
    cause: String,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    /// An argument is wrong.
    #[cold]
    pub fn invalid(cause: impl Into<String>) -> Self {
        Self { status: Status::Invalid, loss: Loss::Call, pe: None, cause: cause.into() }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use Error as E;
        match error.details::<DeviceStop>().map_or(error, |stop| stop.cause) {
            E::Unsupported { .. } => Self::Unsupported,
            E::Limit { .. } | E::HeapFull { .. } => Self::Limit,
            E::Mismatch { .. } | E::CallMismatch { .. } | E::FailedElsewhere { .. } => {
                Self::Mismatch
            }
            E::Disagreement(_) => Self::Mismatch,
            E::PeerFailed { .. } => Self::PeerFailed,
            E::PeerFinished { .. } | E::TeamAbandoned { .. } => Self::PeerFinished,
            E::Timeout { .. } | E::UnlockTimedOut { .. } | E::Missing(_) => Self::Timeout,
            E::Stopped | E::TeamLost | E::Left | E::GlobalExit { .. } | E::DeviceStopped(_) => {
                Self::Stopped
            }
            E::Start(_) | E::Compile(_) => Self::Start,
            E::System { .. } | E::Refused { .. } | E::Os(_) => Self::System,
            _ => Self::Invalid,
        }
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let pe = match (error, error.loss()) {
            (Error::TeamAbandoned { pe }, _) | (_, Loss::Peer(pe)) => Some(pe),
            _ => None,
        };
        Self { status: error.into(), loss: error.loss(), pe, cause: error.to_string() }
    }
}

/// The thread's last failure. It has no destructor, so it still works in `atexit` handlers and while a thread ends.
struct Last {
    loss: Loss,
    pe: Option<usize>,
    message: [u8; 2048],
}

thread_local! {
    static LAST: RefCell<Last> = const { RefCell::new(Last { loss: Loss::Call, pe: None, message: [0; _] }) };
}

/// Runs the body of the C function `name`, which no panic leaves.
#[inline]
pub fn call(name: &str, body: impl FnOnce() -> Result<()>) -> Status {
    let _ordered = farput_os::sanitizer::Ordered::begin();
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::Ok,
        Ok(Err(failure)) => record(name, &failure),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            let cause = format!("a fault in farput itself: {text}");
            record(
                name,
                &Failure { status: Status::Internal, loss: Loss::Instance, pe: None, cause },
            )
        }
    }
}

/// Writes a C string. What does not fit is cut, at the end of a character.
pub fn write_text(buffer: &mut [u8], text: impl Display) {
    let text = text.to_string();
    let fits = |&end: &usize| text.is_char_boundary(end);
    let end = (0..buffer.len()).rfind(fits).unwrap_or(0);
    buffer[..end].copy_from_slice(&text.as_bytes()[..end]);
    buffer[end] = 0;
}

/// The Rust functions that messages advise, and their counterparts in `farput.h`.
const C_NAMES: &[(&str, &str)] = &[
    ("UniqueId::networked", "farput_id_networked"),
    ("Device::address", "farput_device_address"),
    ("Device::team", "farput_device_team"),
];

#[cold]
fn record(name: &str, failure: &Failure) -> Status {
    let translate = |cause: String, (rust, c): &(&str, &str)| cause.replace(rust, c);
    let cause = C_NAMES.iter().fold(failure.cause.clone(), translate);
    LAST.with_borrow_mut(|Last { loss, pe, message }| {
        (*loss, *pe) = (failure.loss, failure.pe);
        write_text(message, format_args!("{name}: {cause}"));
    });
    failure.status
}

/// The message of this thread's last failure. It stays valid until the thread's next.
pub fn last_message() -> *const c_char {
    LAST.with_borrow(|last| last.message.as_ptr().cast())
}

pub fn last_loss() -> Lost {
    LAST.with_borrow(|last| match last.loss {
        Loss::Call => Lost::Call,
        Loss::Peer(_) => Lost::Peer,
        Loss::Team => Lost::Team,
        Loss::Context => Lost::Context,
        _ => Lost::Job,
    })
}

pub fn last_pe() -> Option<usize> {
    LAST.with_borrow(|last| last.pe)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn message() -> String {
        // SAFETY: the message ends with a zero, and this thread is not changing it.
        unsafe { CStr::from_ptr(last_message()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(call("f", || panic!("at {}", 3)), Status::Internal);
        assert_eq!(message(), "f: a fault in farput itself: at 3");
        assert_eq!(last_loss(), Lost::Job);
    }

    #[test]
    fn advice_names_the_function_that_c_has() {
        call("f", || Err(Failure::invalid("make it with `UniqueId::networked`")));
        assert_eq!(message(), "f: make it with `farput_id_networked`");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        assert_eq!(call("fn", || Err(Failure::invalid("é".repeat(5000)))), Status::Invalid);
        assert_eq!(message(), format!("fn: {}", "é".repeat(1021)));
    }
}
