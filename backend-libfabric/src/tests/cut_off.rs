//! Many peers that never answer again, as when a whole machine is cut off.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use farput_core::{
    Allocator, Completion, Operation, Peers, Segment, Start, StaticAllocator, Transfer,
};

use super::on_loopback;
use crate::Provider;
use crate::engine::Engine;
use crate::port::Target;
use crate::raw::{Domain, Endpoint};

const PES: usize = 9;

/// As long as a put can be and still be staged. Seven silent peers would take all such buffers.
const LEN: usize = 32 << 10;

#[test]
#[ignore = "it needs libfabric"]
fn failed_peers_leave_staging_buffers_for_the_others() {
    // Unlike `tcp`, this provider accepts operations before their target has answered.
    let options = on_loopback("udp");
    let open = || Domain::open(Provider::choose(&options).unwrap()).unwrap();
    let elsewhere = open();
    let silent: Vec<_> = (1..PES).map(|_| Endpoint::open(&elsewhere, 1).unwrap()).collect();
    let (mut memory, source) = (vec![0; 2 * LEN], vec![7_u8; LEN]);
    let region =
        StaticAllocator::new(&mut memory).allocate(Layout::new::<[u64; LEN / 8]>()).unwrap();
    let (segment, mut engine) = (Segment::new(2, region), Engine::new(open(), 0, PES, &options));
    // SAFETY: the memory outlives the engine, and is read only after the segment is detached.
    let own = unsafe { engine.attach(&segment) }.unwrap();
    let others = silent.iter().map(|endpoint| Target { name: endpoint.name().unwrap(), ..own });
    engine.set_targets(&segment, [own].into_iter().chain(others).collect());

    let (owner, mut tickets) = (engine.open_account(), 1..);
    let mut put = |engine: &mut Engine, pe| {
        let transfer = Transfer::Put { source: NonNull::from(&source[..]).cast(), len: LEN };
        let operation = Operation::new(pe, segment.start, transfer, tickets.next().unwrap());
        // SAFETY: the source outlives the engine, and the put lies within the segment.
        unsafe { engine.start(owner, &operation) }.unwrap() == Start::Started
    };
    for pe in 1..PES {
        assert!(put(&mut engine, pe), "no buffer is left for PE {pe}");
        while put(&mut engine, pe) {}
        assert!(engine.abandon(owner, Peers::One(pe)));
    }
    assert!(put(&mut engine, 0));
    let began = Instant::now();
    while !engine.test(owner, Peers::All, u64::MAX, Completion::Remote).unwrap() {
        assert!(began.elapsed() < Duration::from_secs(120), "the put never completes");
    }
    engine.detach(&segment);
    assert_eq!(memory.iter().filter(|&&byte| byte == 7).count(), LEN);
}
