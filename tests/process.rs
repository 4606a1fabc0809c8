//! A Rust job beside its program's descriptors and signals. The test changes the whole process, so
//! it is the only one here.

use std::fs;
use std::os::fd::AsFd;

use farput::{Builder, ContextOptions};

/// The signal masks of the library's threads.
fn masks() -> Vec<u64> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let statuses =
        tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let mask = |status: String| {
        let line = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(line.trim(), 16).unwrap()
    };
    statuses.filter(|status| status.starts_with("Name:\tfarput-")).map(mask).collect()
}

#[test]
fn a_job_takes_no_standard_descriptor_and_no_signal() {
    let saved = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
    // SAFETY: nothing reads standard input, and it is put back below.
    unsafe { libc::close(0) };
    let job = Builder::new().heap_size(1 << 20).start().unwrap();
    let world = job.context().team_world();
    let _segment = job.add_segment(&world, 4096).unwrap();
    let _ring = job.new_ring_context(ContextOptions::default()).unwrap();
    // SAFETY: both calls take any number.
    let is_closed = unsafe {
        let is_closed = libc::fcntl(0, libc::F_GETFD) == -1;
        libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&saved), 0);
        is_closed
    };
    assert!(is_closed);

    let masks = masks();
    // Nobody can block SIGKILL, SIGSTOP, or the two signals that the C library keeps for itself.
    assert!(!masks.is_empty() && masks.iter().all(|mask| mask.count_zeros() <= 4), "{masks:x?}");
}
