//! Simulated threads: coroutines that take turns on one real thread, in an order that a seed decides.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::network::{Network, TICK};
use crate::launch::Scheduler;

/// A fiber gets as much stack as a thread. Only the pages in use cost memory.
const STACK_BYTES: usize = 2 << 20;

/// A fiber yields the number of ticks for which it wants to sleep.
type Fiber = Coroutine<(), u64, std::thread::Result<()>>;

thread_local! {
    /// How the running fiber yields, if one is running.
    static CURRENT: Cell<Option<NonNull<Yielder<(), u64>>>> = const { Cell::new(None) };
}

/// Suspends this fiber for the rest of this tick, and for `ticks` more.
pub(super) fn yield_for(ticks: u64) {
    let yielder = CURRENT.get().expect("a simulated PE starts threads with `Node::concurrently`");
    // SAFETY: the pointer is set only while its fiber runs, and the yielder lasts as long as that.
    unsafe { yielder.as_ref() }.suspend(ticks);
    CURRENT.set(Some(yielder));
}

/// Runs `bodies` to their ends. Each has at most one turn between two calls of `next_tick`.
pub(super) fn run_all<'a>(
    network: &Network,
    bodies: impl IntoIterator<Item = Box<dyn FnOnce() + 'a>>,
    next_tick: impl Fn(),
) {
    let start = |body: Box<dyn FnOnce() + 'a>| {
        // SAFETY: only the lifetime changes, and each fiber is ended or dropped within this call.
        let body =
            unsafe { std::mem::transmute::<Box<dyn FnOnce() + 'a>, Box<dyn FnOnce()>>(body) };
        let stack = DefaultStack::new(STACK_BYTES).expect("no memory for a simulated thread");
        // A panic waits until the others have ended, since their destructors may need turns.
        let fiber = Fiber::with_stack(stack, move |yielder, ()| {
            CURRENT.set(Some(yielder.into()));
            catch_unwind(AssertUnwindSafe(body))
        });
        (fiber, 0_u64)
    };
    let mut fibers: Vec<(Fiber, u64)> = bodies.into_iter().map(start).collect();
    let (outer, mut panic) = (CURRENT.get(), None);
    while !fibers.is_empty() {
        let now = network.shuffle(&mut fibers);
        fibers.retain_mut(|(fiber, wakes)| {
            if *wakes > now {
                return true;
            }
            let turn = fiber.resume(());
            CURRENT.set(outer);
            match turn {
                CoroutineResult::Yield(ticks) => *wakes = (now + 1).saturating_add(ticks),
                CoroutineResult::Return(ended) => panic = panic.take().or(ended.err()),
            }
            !fiber.done()
        });
        next_tick();
    }
    if let Some(panic) = panic {
        resume_unwind(panic);
    }
}

impl Scheduler for Network {
    fn pause(&self, rounds: u32) {
        yield_for(self.pause_ticks(rounds));
    }

    fn now(&self) -> Duration {
        Duration::from_nanos(self.state().now.saturating_mul(TICK.as_nanos() as u64))
    }

    fn concurrently(&self, count: usize, body: &(dyn Fn(usize) + Sync)) {
        run_all(self, (0..count).map(|index| Box::new(move || body(index)) as _), || yield_for(0));
    }

    fn beside(&self, helper: &(dyn Fn() + Sync), main: &mut dyn FnMut()) {
        run_all(self, [Box::new(helper) as _, Box::new(main) as _], || yield_for(0));
    }
}
