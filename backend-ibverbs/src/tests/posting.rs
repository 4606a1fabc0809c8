//! Chains, merging, and what a quiet covers.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::nic::DEPTH;
use crate::queue_set::BLOCK;

#[test]
fn a_stream_takes_few_doorbells_and_completions() {
    for (len, most) in [(8, 32), (512, 32), (4096, 63)] {
        let rig = Rig::new(2);
        let (mut sender, before, data) = (rig.open(), rig.pes[0].counters(), vec![7; len]);
        (0..1000).for_each(|nth| sender.start(1, nth % 30 * 8192, put(&data)));
        sender.quiet();
        let after = rig.pes[0].counters();
        assert_eq!(after.requests - before.requests, 1000);
        assert_eq!(after.doorbells - before.doorbells, most);
        assert_eq!(after.completions - before.completions, most);
        assert_eq!(rig.bytes(1, 29 * 8192, len), data);
    }
}

#[test]
fn an_operation_that_promises_no_more_sends_all_that_is_held() {
    let rig = Rig::new(3);
    let mut sender = rig.open();
    sender.start(1, 0, store(1));
    assert_eq!(rig.fabric().log.len(), 0);
    // SAFETY: there is no buffer.
    unsafe { sender.endpoint.start(&Operation::new(2, 0, store(2), 2)) }.unwrap();
    assert_eq!(rig.fabric().log.len(), 2);
}

#[test]
fn progress_sends_what_was_started_after_an_idle_poll() {
    for queue_pairs in [1, 2] {
        let rig = Rig::with(2, 64, Options { queue_pairs, ..Options::default() });
        let mut sender = rig.open();
        for value in 1..=3 {
            sender.endpoint.progress().unwrap();
            sender.start(1, 0, store(value));
            sender.endpoint.progress().unwrap();
            assert_eq!(rig.word(1, 0), value);
        }
    }
}

#[test]
fn adjacent_small_writes_are_merged_and_inline_but_not_across_a_fence() {
    let rig = Rig::with(2, 64, Options { ordered_writes: true, ..Options::default() });
    let mut sender = rig.open();
    (0..10).for_each(|nth| sender.start(1, 8 * nth, store(nth as u64 + 1)));
    sender.fence();
    sender.start(1, 80, store(11));
    sender.start(1, 88, put(b"abc"));
    sender.quiet();
    let sent: Vec<_> = rig.fabric().log.iter().map(|r| (r.len, r.inline.is_some())).collect();
    assert_eq!(sent, [(64, true), (16, true), (11, true)]);
    assert!((0..11).all(|nth| rig.word(1, 8 * nth) == nth as u64 + 1));
    assert_eq!(rig.bytes(1, 88, 4), b"abc\0");
}

#[test]
fn merging_goes_on_to_the_end_of_a_chain() {
    let rig = Rig::new(2);
    let mut sender = rig.open();
    (0..1000).for_each(|nth| sender.start(1, 8 * nth, store(1)));
    sender.quiet();
    assert_eq!(rig.fabric().log.len(), 125);
}

#[test]
fn a_full_queue_is_busy_and_holds_up_no_other_peer() {
    for (len, fit) in [(8, DEPTH), (BLOCK, 32)] {
        let rig = Rig::new(3);
        rig.fabric().stalled.insert(1);
        let (mut sender, data) = (rig.open(), vec![9; len]);
        let started =
            (0..1000).take_while(|_| sender.try_start(1, 0, put(&data)) == Ok(Start::Started));
        assert_eq!(started.count(), fit);
        (0..300).for_each(|_| sender.start(2, 0, put(&data)));
        assert_eq!(sender.test(Peers::One(2), Completion::Remote), Ok(true));
        assert_eq!(sender.test(Peers::All, Completion::Local), Ok(true));
        assert_eq!(sender.test(Peers::All, Completion::Remote), Ok(false));
        rig.fabric().stalled.clear();
        sender.start(1, 0, put(&data));
        sender.quiet();
    }
}

#[test]
fn a_quiet_covers_every_queue_pair_and_only_earlier_tickets() {
    for slow in 0..4 {
        let rig = Rig::new(4);
        let mut sender = rig.open();
        rig.fabric().stalled.insert(slow);
        (0..4).for_each(|pe| sender.start(pe, 0, store(7)));
        assert_eq!(sender.endpoint.test(Peers::All, slow as u64, Completion::Remote), Ok(true));
        assert_eq!(sender.test(Peers::All, Completion::Remote), Ok(false));
        rig.fabric().stalled.clear();
        sender.quiet();
        assert!((0..4).all(|pe| rig.word(pe, 0) == 7));
    }
}

#[test]
fn endpoints_beyond_the_pool_share_a_queue_set_but_not_their_completions() {
    let rig = Rig::with(3, 64, Options { queue_pairs: 1, ..Options::default() });
    let (mut one, mut other, mut old) = (rig.open(), rig.open(), u64::MAX);
    rig.fabric().stalled.insert(1);
    one.start(1, 0, store(1));
    other.start(1, 8, store(2));
    other.start(1, 16, add(3, Some(&mut old)));
    assert!(one.endpoint.abandon(Peers::All));
    one.quiet();
    assert_eq!(other.endpoint.test(Peers::All, 1, Completion::Remote), Ok(false));
    rig.fabric().stalled.clear();
    one.endpoint.progress().unwrap();
    other.quiet();
    assert_eq!((rig.word(1, 8), rig.word(1, 16), old), (2, 3, 0));
}

#[test]
fn a_queue_set_goes_back_to_the_pool() {
    let rig = Rig::new(1);
    let spare = || lock(&rig.pes[0].pool.spare).len();
    let senders: Vec<_> = (0..5).map(|_| rig.open()).collect();
    assert_eq!(spare(), 0);
    drop(senders);
    assert_eq!(spare(), 3);
}

#[test]
fn atomics_return_the_old_value() {
    let rig = Rig::new(2);
    let mut sender = rig.open();
    let steps = [
        (AtomicOp::Add, -100_i64 as u64, 0, 0),
        (AtomicOp::Fetch, 5, 0, -100_i64 as u64),
        (AtomicOp::CompareSwap, 1, 2, -100_i64 as u64),
        (AtomicOp::CompareSwap, 9, -100_i64 as u64, -100_i64 as u64),
        (AtomicOp::Fetch, 0, 0, 9),
    ];
    for (op, operand, comparand, expected) in steps {
        let (atomic, mut old) =
            (Atomic::new(op, Width::Bits64, operand).expecting(comparand), 1_u64);
        sender.start(
            1,
            8,
            Transfer::Atomic { atomic, result: Some(NonNull::from(&mut old).cast()) },
        );
        assert_eq!(sender.test(Peers::One(1), Completion::Local), Ok(true));
        assert_eq!(old, expected);
    }
    let narrow =
        Transfer::Atomic { atomic: Atomic::new(AtomicOp::Add, Width::Bits32, 1), result: None };
    assert!(matches!(sender.try_start(1, 8, narrow), Err(farput_core::Error::Unsupported { .. })));
}

/// A target, where to write if not right after the last write, a length, and what to do.
fn step() -> impl Strategy<Value = (usize, Option<usize>, usize, u8)> {
    let len = prop_oneof![4 => 1..=70_usize, 1 => 1..=BLOCK];
    (0..3_usize, proptest::option::of(0..SEGMENT / 2), len, 0..8_u8)
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })]

    #[test]
    fn fenced_operations_leave_what_a_model_does(
        steps in proptest::collection::vec(step(), 1..600),
        max_inline in prop_oneof![Just(0), Just(16), Just(64)],
        ordered_writes: bool,
    ) {
        let rig = Rig::with(3, max_inline, Options { ordered_writes, ..Options::default() });
        let (mut sender, mut model, mut end) = (rig.open(), vec![vec![0_u8; SEGMENT]; 3], [0; 3]);
        for (nth, (pe, offset, len, kind)) in steps.into_iter().enumerate() {
            let offset = offset.unwrap_or(end[pe] % (SEGMENT / 2));
            let mut data = vec![nth as u8; len];
            data[len - 1] ^= 0x55;
            match kind {
                0 => {
                    let word = &mut model[pe][offset / 8 * 8..][..8];
                    let sum = bytemuck::pod_read_unaligned::<u64>(word).wrapping_add(nth as u64);
                    word.copy_from_slice(&sum.to_ne_bytes());
                    sender.start(pe, offset / 8 * 8, add(nth as u64, None));
                    sender.fence();
                }
                1 if nth % 16 == 0 => {
                    sender.quiet();
                    sender.start(pe, offset, get(&mut data));
                    sender.quiet();
                    prop_assert_eq!(&data[..], &model[pe][offset..][..len]);
                }
                _ => {
                    model[pe][offset..][..len].copy_from_slice(&data);
                    if offset != end[pe] && !ordered_writes {
                        sender.endpoint.fence(Peers::One(pe)).unwrap();
                    }
                    sender.start(pe, offset, put(&data));
                    end[pe] = offset + len;
                    data.fill(0xee);
                }
            }
        }
        sender.quiet();
        prop_assert!((0..3).all(|pe| rig.bytes(pe, 0, SEGMENT) == model[pe]));
    }
}
