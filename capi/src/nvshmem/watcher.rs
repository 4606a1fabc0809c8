//! A thread that ends the job when kernels cannot go on.
//!
//! NVSHMEM's kernels wait without a deadline, and the program waits for them inside CUDA, where no
//! call of ours could report an error. A peer's failure needs no watching here: `ending` hears of it.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use farput::{Loss, PeerState, Result};
use farput_os::error::could_not;

use super::library::Library;
use crate::shmem::call::Call;
use crate::shmem::ending;

const PERIOD: Duration = Duration::from_millis(50);
/// How long this PE may go on after another has exited without finalising. Programs that leave that
/// call out end together, whereas a kernel that waits for such a PE would wait for ever.
const ALONE: Duration = Duration::from_secs(10);

/// Dropping it stops the thread.
pub(super) struct Watcher(Option<(Sender<()>, JoinHandle<()>)>);

impl Watcher {
    pub fn start(library: Arc<Library>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let mut first_to_leave = None;
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                look(&library, &mut first_to_leave);
            }
        };
        let thread = farput_os::thread::spawn("farput-watcher", watch);
        Ok(Self(Some((stop, thread.map_err(could_not("start a thread", Loss::Instance))?))))
    }
}

fn look(library: &Library, first_to_leave: &mut Option<(usize, Instant)>) {
    let (call, context) = (Call::named(c"a kernel"), library.context());
    call.check(library.check());
    let has_left = |&pe: &usize| context.peer_state(pe) == Ok(PeerState::Finished);
    *first_to_leave =
        first_to_leave.or_else(|| Some(((0..context.size()).find(has_left)?, Instant::now())));
    if let Some((pe, _)) = first_to_leave.filter(|(_, since)| since.elapsed() >= ALONE) {
        let me = context.pe();
        ending::fail(|| {
            ending::say(format_args!(
                "PE {me} ends because PE {pe} has exited without nvshmem_finalize"
            ))
        });
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
