//! The text of error codes. The core has no C library to ask for Linux's, so it has a table of those.
//! The text of a driver's codes comes from whoever calls that driver.

use core::fmt;
use core::ptr::{from_ref, null_mut};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

/// The name of a source of error codes, and the function that gives the text of a code.
type Source = (&'static str, fn(i32) -> Option<&'static str>);

/// The sources that have been described, and then nulls. A fork could leave a lock held, so there is
/// none.
static SOURCES: [AtomicPtr<Source>; 8] = [const { AtomicPtr::new(null_mut()) }; 8];

impl crate::Error {
    /// From now on, a [`System`](Self::System) or [`Refused`](Self::Refused) error with this
    /// `source_name` is shown with the text that the function gives for its code. The function is
    /// called only when such an error is shown. A process has room for eight sources.
    ///
    /// ```
    /// use farput_core::Error;
    ///
    /// Error::describe_codes(&("wire", |code| (code == 3).then_some("the cable is out")));
    /// let shown = |code| Error::System { what: "send", source_name: "wire", code }.to_string();
    /// assert_eq!(shown(3), "send failed with wire error 3: the cable is out");
    /// assert_eq!(shown(4), "send failed with wire error 4");
    /// ```
    pub fn describe_codes(source: &'static Source) {
        let new = from_ref(source).cast_mut();
        SOURCES.iter().any(|slot| match slot.compare_exchange(null_mut(), new, AcqRel, Acquire) {
            Ok(_) => true,
            Err(present) => present == new,
        });
    }
}

/// Shows ": " and what the code of an [`Error::System`](crate::Error::System) from this source
/// means, if that is known.
pub(crate) struct Meaning<'a>(pub &'a str, pub i32);

impl fmt::Display for Meaning<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: each pointer is null, or came from a `&'static` in `describe_codes`.
        let mut sources = SOURCES.iter().map_while(|slot| unsafe { slot.load(Acquire).as_ref() });
        let text = match sources.find(|(name, _)| *name == self.0) {
            Some((_, text)) => text(self.1),
            None => text(self.1).filter(|_| self.0 == "OS" && cfg!(target_os = "linux")),
        };
        text.map_or(Ok(()), |text| write!(f, ": {text}"))
    }
}

fn text(errno: i32) -> Option<&'static str> {
    Some(match errno {
        1 => "Operation not permitted",
        2 => "No such file or directory",
        3 => "No such process",
        4 => "Interrupted system call",
        5 => "Input/output error",
        6 => "No such device or address",
        7 => "Argument list too long",
        9 => "Bad file descriptor",
        11 => "Resource temporarily unavailable",
        12 => "Cannot allocate memory",
        13 => "Permission denied",
        14 => "Bad address",
        16 => "Device or resource busy",
        17 => "File exists",
        19 => "No such device",
        20 => "Not a directory",
        21 => "Is a directory",
        22 => "Invalid argument",
        23 => "Too many open files in system",
        24 => "Too many open files (raise `ulimit -n`)",
        25 => "Inappropriate ioctl for device",
        27 => "File too large",
        28 => "No space left on device",
        30 => "Read-only file system",
        32 => "Broken pipe",
        34 => "Numerical result out of range",
        36 => "File name too long",
        38 => "Function not implemented",
        61 => "No data available",
        71 => "Protocol error",
        75 => "Value too large for defined data type",
        90 => "Message too long",
        93 => "Protocol not supported",
        95 => "Operation not supported",
        97 => "Address family not supported by protocol",
        98 => "Address already in use",
        99 => "Cannot assign requested address",
        100 => "Network is down",
        101 => "Network is unreachable",
        104 => "Connection reset by peer",
        105 => "No buffer space available",
        107 => "Transport endpoint is not connected",
        109 => "Too many references: cannot splice",
        110 => "Connection timed out",
        111 => "Connection refused",
        113 => "No route to host",
        122 => "Disk quota exceeded",
        _ => return None,
    })
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
#[test]
fn each_text_begins_with_that_of_the_c_library() {
    extern crate std;
    use std::string::ToString;

    for (errno, ours) in (0..200).filter_map(|errno| Some((errno, text(errno)?))) {
        let theirs = std::io::Error::from_raw_os_error(errno).to_string();
        assert_eq!(ours.split(" (").next(), theirs.split(" (").next());
    }
    let error = crate::Error::os("mmap", 12);
    assert_eq!(error.to_string(), "mmap failed with OS error 12: Cannot allocate memory");
}
