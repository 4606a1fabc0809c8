//! Keeping each measured thread on a core of its own.

use anyhow::{Context as _, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores that were `asked` for, or else all that this thread may use. Of those, the ones that
/// share their hardware with an earlier one come last, since their floors are unlike the others'.
pub fn choose(asked: Option<&[usize]>) -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).context("finding the allowed cores")?;
    let mut allowed: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect();
    let Some(asked) = asked.filter(|asked| !asked.is_empty()) else {
        allowed.sort_by_cached_key(|&core| rank_among_siblings(core));
        return Ok(allowed);
    };
    if let Some(core) = asked.iter().find(|core| !allowed.contains(core)) {
        bail!("this process may not use core {core}: give --cores some of {allowed:?}");
    }
    Ok(asked.to_vec())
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
