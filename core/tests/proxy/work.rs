//! A step does a bounded amount of work, and allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use farput_core::queue::{Encode, Native};
use farput_core::{Action, Peers, Proxy, Signal, SignalOp, Start, Step};

use crate::rig::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(address, layout) }
    }
}

#[test]
fn nothing_allocates_per_operation() {
    let at_start = ALLOCATIONS.get();
    Setup::default().run(|rig| {
        let before = ALLOCATIONS.get();
        assert!(before > at_start, "the counter counts");
        for round in 0..900 {
            let pe = round % 3;
            let signal = Some(Signal { offset: at(9), op: SignalOp::Add, value: 1 });
            rig.network.traffic().busy = u64::MAX;
            rig.push(store(pe, 0, 1));
            rig.push(Action::Put { pe, offset: at(1), source: BUFFER, len: 64, signal });
            rig.push(Action::Fence(Peers::All));
            rig.push(Action::Get { pe, offset: at(1), destination: BUFFER + 64, len: 64 });
            let fetch = rig.ask(0, add(pe, 9, 1));
            let quiet = rig.ask(1, Action::Quiet(Peers::All));
            rig.proxy.step().unwrap();
            rig.network.traffic().busy = 0;
            rig.settle().unwrap();
            assert_eq!(rig.answer(fetch), Some(Ok(round as u64 / 3 * 2 + 1)));
            assert_eq!(rig.answer(quiet), Some(Ok(0)));
        }
        assert_eq!(ALLOCATIONS.get(), before);
    });
}

/// How many commands one step takes from a ring that is full of `action`.
fn taken_by_one_step(action: Action) -> u64 {
    Setup { units: 1 << 14, ..Setup::default() }.run(|rig| {
        let mut pushed = 0;
        while rig.producer.push(&action.into()) == Ok(Start::Started) {
            pushed += 1;
        }
        let before = rig.unread();
        assert_eq!(rig.proxy.step(), Ok(Step::Worked));
        (before - rig.unread()) * pushed / before
    })
}

#[test]
fn a_step_takes_a_bounded_batch_from_a_full_ring() {
    let quiet = Action::Quiet(Peers::All);
    for action in [store(MAPPED, 0, 1), store(FAR, 0, 1), add(OWN, 0, 1), quiet] {
        let taken = taken_by_one_step(action);
        assert!((64..=4096).contains(&taken), "a step took {taken} of {action:?}");
    }
}

#[test]
fn a_step_takes_fewer_commands_if_they_are_large() {
    let put = |len| Action::Put { pe: MAPPED, offset: HEAP, source: BUFFER, len, signal: None };
    assert!(2 * taken_by_one_step(put(HEAP_BYTES)) <= taken_by_one_step(put(8)));
}

#[test]
fn a_half_written_command_does_not_block_the_step() {
    Setup::default().run(|rig| {
        rig.push(store(MAPPED, 0, 1));
        let stalled = rig.producer.reserve(1).unwrap();
        rig.push(store(MAPPED, 0, 3));
        assert_eq!([rig.proxy.step(), rig.proxy.step()], [Ok(Step::Worked), Ok(Step::Idle)]);
        assert_eq!((rig.word(MAPPED, 0), rig.completed()), (1, (stalled, false)));
        Native::write(&rig.ring, stalled, &store(MAPPED, 0, 2).into());
        assert_eq!(rig.proxy.step(), Ok(Step::Worked));
        assert_eq!((rig.word(MAPPED, 0), rig.completed()), (3, (stalled + 2, false)));
    });
}
