//! Keeping each measured thread on a core of its own.

use anyhow::{Context as _, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores that were `asked` for, or else all that this thread may use. In the second case,
/// sibling hyperthreads come last, since two threads on one core give very different figures.
pub fn choose(asked: Option<&[usize]>) -> Result<Vec<usize>> {
    let mut cores = crate::launch::usable_cores(asked)?;
    if asked.is_none() {
        cores.sort_by_cached_key(|&core| rank_among_siblings(core));
    }
    Ok(cores)
}

fn rank_among_siblings(core: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list");
    let siblings = farput::command::cores(std::fs::read_to_string(path).ok()?.trim()).ok()?;
    siblings.iter().position(|&sibling| sibling == core)
}

/// Gives a thread its earlier cores back when dropped.
pub struct Bound(CpuSet);

/// Binds the calling thread, and so the threads that it starts, to `core`.
pub fn bind(core: usize) -> Result<Bound> {
    let (before, mut only) = (sched_getaffinity(None)?, CpuSet::new());
    only.set(core);
    sched_setaffinity(None, &only).with_context(|| format!("binding to core {core}"))?;
    Ok(Bound(before))
}

impl Drop for Bound {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.0);
    }
}
