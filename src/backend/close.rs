//! Closing a job's transport.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use super::Backend;
use crate::instance::Instance;

/// How long the end of a job waits for the other PEs once one has failed.
const GRACE: Duration = Duration::from_secs(2);

/// Lets the backend serve its peers as the job ends.
///
/// After a failure or a timeout they may never finish. The instance is then leaked, since they can
/// still write to its memory.
pub(crate) fn close(instance: &Arc<Instance>) {
    let failed_at = OnceCell::new();
    // A PE that is merely done early serves the others for however long they work.
    let timeout = instance.settings.timeout.filter(|_| instance.world().has_timed_out());
    let give_up = |waited: Duration| {
        timeout.is_some_and(|timeout| waited > timeout.max(GRACE))
            || (instance.liveness.has_any_failed()
                && waited.saturating_sub(*failed_at.get_or_init(|| waited)) > GRACE)
    };
    let must_leak = if instance.liveness.is_forked() {
        // A forked child must not touch its parent's connections, as dropping them would.
        instance.backend.and_then(Backend::plugin).is_none_or(|plugin| plugin.is_network())
    } else {
        instance.transport().close(&give_up).is_err()
    };
    if must_leak {
        std::mem::forget(instance.clone());
    }
}
