//! Fences, on a fabric that reorders writes and on one that does not.

use rdma_sys::ibv_wr_opcode::{IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE};

use super::*;
use crate::nic::DEPTH;

const WRITE: (u32, bool) = (IBV_WR_RDMA_WRITE, false);
const FENCED_WRITE: (u32, bool) = (IBV_WR_RDMA_WRITE, true);
const READ: (u32, bool) = (IBV_WR_RDMA_READ, false);
const ADD: (u32, bool) = (IBV_WR_ATOMIC_FETCH_AND_ADD, false);

/// Each request's opcode, and whether it had the fence flag.
fn posted(rig: &Rig) -> Vec<(u32, bool)> {
    rig.fabric().log.drain(..).map(|request| (request.opcode, request.fenced)).collect()
}

#[test]
fn a_write_passes_an_atomic_unless_a_fence_is_between() {
    for (fences, outcome) in [(false, 105), (true, 100)] {
        let rig = Rig::new(2);
        let (mut sender, mut read) = (rig.open(), [0; 8]);
        sender.start(1, 0, add(5, None));
        if fences {
            sender.fence();
        }
        // A fence does not order a get, so the get must not use it up.
        sender.start(1, 64, get(&mut read));
        sender.start(1, 0, store(100));
        sender.quiet();
        assert_eq!(rig.word(1, 0), outcome);
    }
}

#[test]
fn a_write_passes_a_write_unless_a_fence_for_its_pe_is_between() {
    let fences =
        [(None, 1), (Some(Peers::One(0)), 1), (Some(Peers::One(1)), 2), (Some(Peers::All), 2)];
    // An atomic after the fence obeys it, but does not hold the later write back.
    for ((fence, outcome), with_atomic) in fences.into_iter().flat_map(|f| [(f, false), (f, true)])
    {
        let rig = Rig::new(2);
        let mut sender = rig.open();
        sender.start(1, 0, store(1));
        fence.inspect(|&peers| sender.endpoint.fence(peers).unwrap());
        if with_atomic {
            sender.start(1, 64, add(1, None));
        }
        sender.start(1, 0, store(2));
        sender.quiet();
        assert_eq!(rig.word(1, 0), outcome, "{fence:?}, {with_atomic}");
    }
}

#[test]
fn a_fence_holds_wherever_it_falls_in_a_chain_or_a_full_queue() {
    let rig = Rig::new(2);
    let mut sender = rig.open();
    for before in 1..=DEPTH as u64 + 2 {
        (0..before).for_each(|_| sender.start(1, 0, store(0)));
        sender.fence();
        sender.start(1, 0, store(before));
        sender.quiet();
        assert_eq!(rig.word(1, 0), before);
    }
}

#[test]
fn a_fence_holds_if_the_read_or_the_write_behind_it_first_finds_no_room() {
    for before in [DEPTH - 1, DEPTH] {
        let rig = Rig::new(2);
        let mut sender = rig.open();
        rig.fabric().stalled.insert(1);
        (0..before).for_each(|_| sender.start(1, 0, store(1)));
        sender.fence();
        assert_eq!(sender.try_start(1, 0, store(2)), Ok(Start::Busy));
        rig.fabric().stalled.clear();
        sender.start(1, 0, store(2));
        sender.quiet();
        assert_eq!(rig.word(1, 0), 2);
    }
}

#[test]
fn only_a_write_behind_a_write_in_flight_costs_a_read() {
    for ordered_writes in [false, true] {
        let rig = Rig::with(2, 64, Options { ordered_writes, ..Options::default() });
        let mut sender = rig.open();
        let mut after_a_fence = |transfers: &[Transfer]| {
            sender.fence();
            sender.start(1, 0, put(&[1; 100]));
            sender.fence();
            transfers.iter().for_each(|&transfer| sender.start(1, 128, transfer));
            sender.quiet();
            posted(&rig)
        };
        let expected: [&[_]; 2] = if ordered_writes {
            [&[WRITE, WRITE, WRITE], &[WRITE, ADD, ADD, WRITE]]
        } else {
            [&[WRITE, READ, FENCED_WRITE, WRITE], &[WRITE, ADD, ADD, FENCED_WRITE]]
        };
        assert_eq!(after_a_fence(&[store(1), store(2)]), expected[0]);
        assert_eq!(after_a_fence(&[add(1, None), add(1, None), store(2)]), expected[1]);
    }
}
