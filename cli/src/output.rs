//! The command's own messages, and the PEs' output with each line marked by its PE.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::process::Child;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr, write};

/// A longer line is cut into several, so that a PE cannot fill the launcher's memory.
const LONGEST_LINE: u64 = 1 << 20;

/// One of the launcher's outputs, and the lock that keeps its lines whole.
#[derive(Clone, Copy)]
struct Output(BorrowedFd<'static>, &'static Mutex<()>);

impl Output {
    /// Standard output and standard error. They have one lock if they are one file.
    fn both() -> [Self; 2] {
        static LOCKS: [Mutex<()>; 2] = [const { Mutex::new(()) }; 2];
        static STREAMS: LazyLock<(io::Stdout, io::Stderr, bool)> = LazyLock::new(|| {
            let file = |path| std::fs::metadata(path).ok().map(|facts| (facts.dev(), facts.ino()));
            (io::stdout(), io::stderr(), file("/proc/self/fd/1") != file("/proc/self/fd/2"))
        });
        let (out, err, are_two) = &*STREAMS;
        [Self(out.as_fd(), &LOCKS[0]), Self(err.as_fd(), &LOCKS[usize::from(*are_two)])]
    }

    /// Writes the whole line. It waits for a slow reader even if the descriptor is non-blocking.
    fn write_all(self, mut line: &[u8]) -> io::Result<()> {
        let _turn = self.1.lock().unwrap_or_else(PoisonError::into_inner);
        while !line.is_empty() {
            match retry_on_intr(|| write(self.0, line)) {
                Err(Errno::AGAIN) => {
                    retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], None))?;
                }
                written => line = &line[written?..],
            }
        }
        Ok(())
    }
}

/// Writes a message to standard error, between the lines of the PEs. That stream may be closed.
pub fn say(message: impl Display) {
    say_as("farput", message);
}

/// The same, for the command under another `name`.
pub fn say_as(name: &str, message: impl Display) {
    let _ = Output::both()[1].write_all(format!("{name}: {message}\n").as_bytes());
}

/// Starts to copy whichever outputs of `child` are piped. The threads end when the pipes do.
pub fn relay_labelled(pe: usize, child: &mut Child) -> io::Result<Vec<JoinHandle<io::Result<()>>>> {
    let ([out, err], name) = (Output::both(), "farput-label");
    let out =
        child.stdout.take().map(|from| farput_os::thread::spawn(name, move || copy(pe, from, out)));
    let err =
        child.stderr.take().map(|from| farput_os::thread::spawn(name, move || copy(pe, from, err)));
    out.into_iter().chain(err).collect()
}

fn copy(pe: usize, from: impl Read, to: Output) -> io::Result<()> {
    let mut from = BufReader::new(from);
    let mut line = format!("[{pe}] ").into_bytes();
    let label = line.len();
    while (&mut from).take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
        if line.last() != Some(&b'\n') {
            line.push(b'\n');
        }
        to.write_all(&line)?;
        line.truncate(label);
    }
    Ok(())
}
