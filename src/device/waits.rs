//! Kernels' waits, for reports and for the messages of timeouts.

use std::sync::Arc;

use farput_core::queue::Format;
use farput_gpu::{KernelWait, WaitEnd};
use farput_status::KernelWatch;

use super::context::OwnedDeviceContext;
use crate::Error;
use crate::instance::Instance;

/// Includes the waits of the kernels of `context` in its PE's reports, until the result is dropped.
pub(super) fn watch<F: Format + 'static>(context: &Arc<OwnedDeviceContext<F>>) -> KernelWatch {
    let (instance, shared) = (context.owner(), context.clone());
    let mapped = (0..instance.world().size()).filter(|&pe| context.get().maps(pe));
    instance.reports.note_direct_paths(mapped);
    instance.reports.watch_kernels(move || {
        shared.get().waits().iter().filter(|wait| wait.end.is_none()).map(for_report).collect()
    })
}

/// If `error` is the timeout of one of `waits`, has its message describe that one.
pub(super) fn explain_timeout(
    instance: &Instance,
    error: &Error,
    waits: impl FnOnce() -> Vec<KernelWait>,
) {
    let &Error::Timeout { awaited, after } = error else { return };
    let is_it = |wait: &&KernelWait| wait.end == Some(WaitEnd::Timeout) && wait.awaited == awaited;
    if let Some(wait) = waits().iter().find(is_it) {
        instance.reports.kernel_timed_out(for_report(wait), after);
    }
}

fn for_report(wait: &KernelWait) -> farput_status::KernelWait {
    farput_status::KernelWait {
        call: None,
        block_and_thread: Some((wait.block, wait.thread)),
        awaited: wait.awaited,
        until: wait.until.map(|(compare, wanted)| (compare, wanted, wait.seen)),
        waited: wait.waited,
    }
}
