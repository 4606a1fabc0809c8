//! Operations on all the transports that a process has open.

use std::sync::{Arc, Weak};
use std::time::Duration;

use farput_core::Result;
use parking_lot::Mutex;

use super::turn::{GiveUp, Guard};

/// How long a process that ends MPI in the middle of a job waits for the other ranks to end theirs.
const GRACE: Duration = Duration::from_secs(1);

/// A transport that is open.
pub(super) trait Open: Send + Sync {
    /// Sends what MPI has buffered, and returns whether all was sent.
    fn send_held(&self, turn: &Guard) -> Result<bool>;

    /// Serves peers until all have closed theirs, and frees the windows.
    fn close(&self, give_up: GiveUp<'_>) -> Result<()>;
}

static TRANSPORTS: Mutex<Vec<Weak<dyn Open>>> = Mutex::new(Vec::new());

pub(super) fn remember(transport: Arc<dyn Open>) {
    let mut transports = TRANSPORTS.lock();
    transports.retain(|known| known.strong_count() > 0);
    transports.push(Arc::downgrade(&transport));
}

fn all() -> Vec<Arc<dyn Open>> {
    TRANSPORTS.lock().iter().filter_map(Weak::upgrade).collect()
}

/// Whether a job may still use MPI. If the list is locked, it assumes that one does.
pub(super) fn is_any_open() -> bool {
    TRANSPORTS.try_lock().is_none_or(|all| all.iter().any(|known| known.strong_count() > 0))
}

/// Closes all transports, and returns whether their other ranks closed them too.
pub(super) fn close_all() -> bool {
    all().iter().all(|transport| transport.close(&|waited| waited > GRACE).is_ok())
}

/// Pauses farput's MPI calls until the guard is dropped, so that the application can make its own.
///
/// Below `MPI_THREAD_MULTIPLE`, every MPI call that the application makes while a job runs must be
/// inside one. Peers' operations arrive only while the holder is within MPI, so keep it short.
pub fn pause() -> Guard {
    let turn = Guard::wait();
    // A peer may need operations that MPI has buffered before it can join the application's call.
    for transport in all() {
        // Errors are ignored here: the next flush reports them again, to a caller who can act.
        while transport.send_held(&turn) == Ok(false) {}
    }
    while turn.ready() == Ok(false) {}
    turn
}
