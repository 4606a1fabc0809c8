//! The text of Linux's error codes. The core has no C library to ask for it.

use core::fmt;

/// Shows ": " and what the code of an [`Error::System`](crate::Error::System) from this source
/// means, if that is known.
pub(crate) struct Meaning<'a>(pub &'a str, pub i32);

impl fmt::Display for Meaning<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = text(self.1).filter(|_| self.0 == "OS" && cfg!(target_os = "linux"));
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
