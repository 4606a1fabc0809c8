//! The reactor's thread, from its first waiter to the end of the job.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use farput_core::Wait;

use crate::instance::Instance;

fn run(instance: Arc<Instance>) {
    // By default Linux may end each sleep 50 µs late. If it refuses, that is all that is lost.
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000));
    let (world, liveness, mut known) = (instance.world(), &instance.liveness, (0, 0));
    loop {
        // Each future meets an error of the transport's by itself, when it is polled.
        let _ = world.progress();
        let (news, mut state) =
            ((liveness.bad_news(), liveness.departures().all), instance.reactor.lock());
        if state.start_thread.is_none() {
            return;
        }
        let start = Instant::now();
        // A peer that has gone may end any wait.
        let wakers = match std::mem::replace(&mut known, news) == news {
            true => state.waiters.tick(start, |watch| watch.has_changed(world)),
            false => state.waiters.wake_all(),
        };
        let now = Instant::now();
        // However many tasks watch memory, looking takes at most a quarter of the time.
        let least = (3 * (now - start)).min(Duration::from_millis(10));
        let pause = state.waiters.pause(now).map(|pause| pause.max(least));
        state.next_tick = pause.map(|pause| now + pause);
        drop(state);
        wakers.wake();
        pause.map_or_else(thread::park, thread::park_timeout);
    }
}

/// Lets a PE's reactor start its thread. Dropping this ends that, and wakes every task.
#[derive(Debug)]
pub(crate) struct ReactorGuard(Arc<Instance>);

impl ReactorGuard {
    pub(crate) fn new(instance: &Arc<Instance>) -> Self {
        let weak = Arc::downgrade(instance);
        instance.reactor.lock().start_thread = Some(Box::new(move || {
            let instance = weak.upgrade()?;
            farput_os::thread::spawn("farput-reactor", move || run(instance)).ok()
        }));
        Self(instance.clone())
    }
}

impl Drop for ReactorGuard {
    fn drop(&mut self) {
        // A forked child has no such thread, which may have held the lock.
        if self.0.liveness.is_forked() {
            return;
        }
        let mut state = self.0.reactor.lock();
        let (thread, wakers) = (state.thread.take(), state.waiters.wake_all());
        state.start_thread = None;
        drop(state);
        wakers.wake();
        if let Some(thread) = thread {
            thread.thread().unpark();
            // The thread itself drops the job if it drops the last waker of a task that owns it.
            if thread.thread().id() != thread::current().id() {
                let _ = thread.join();
            }
        }
    }
}
