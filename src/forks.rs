//! Keeps a forked child from using its parent's jobs. It shares their memory, so its barrier would
//! be taken for the parent's.

use std::sync::{Arc, Mutex, Once, Weak};

use crate::instance::Instance;
use crate::liveness::lock;

static INSTANCES: Mutex<Vec<Weak<Instance>>> = Mutex::new(Vec::new());

/// Makes every call on `instance` an error in children that this process forks from now on.
pub(crate) fn disable_in_children(instance: &Arc<Instance>) {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler only loads and stores, and its code stays loaded.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    let mut instances = lock(&INSTANCES);
    instances.retain(|instance| instance.strong_count() > 0);
    instances.push(Arc::downgrade(instance));
}

extern "C" fn in_child() {
    // If another thread held the lock at the fork, that thread does not exist in the child. Waiting
    // for the lock would then never end.
    if let Ok(instances) = INSTANCES.try_lock() {
        instances.iter().filter_map(Weak::upgrade).for_each(|instance| instance.world().disown());
    }
}
