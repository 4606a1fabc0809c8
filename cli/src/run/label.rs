//! Output with each line marked by its PE.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::Child;
use std::thread::JoinHandle;

/// A longer line is cut into several, so that a PE cannot fill the launcher's memory.
const LONGEST_LINE: u64 = 1 << 20;

/// Starts to copy whichever outputs of `child` are piped. The threads end when the pipes do.
pub fn relay(pe: usize, child: &mut Child) -> io::Result<Vec<JoinHandle<io::Result<()>>>> {
    let thread = std::thread::Builder::new;
    let out = child.stdout.take().map(|from| thread().spawn(move || copy(pe, from, io::stdout())));
    let err = child.stderr.take().map(|from| thread().spawn(move || copy(pe, from, io::stderr())));
    out.into_iter().chain(err).collect()
}

fn copy(pe: usize, from: impl Read, mut to: impl Write) -> io::Result<()> {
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
