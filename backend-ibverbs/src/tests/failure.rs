//! Peers that fail, buffers that are taken back, and start-ups that go wrong.

use std::time::Duration;

use farput_core::Error;
use rdma_sys::ibv_wc_status::*;

use super::*;

#[test]
fn a_failed_completion_names_the_peer_until_it_is_abandoned() {
    for status in [IBV_WC_RETRY_EXC_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR] {
        let rig = Rig::new(3);
        let (mut sender, mut data) = (rig.open(), [3; 100]);
        rig.fabric().broken.insert(2, status);
        sender.start(2, 0, store(1));
        sender.start(2, 0, get(&mut data));
        sender.start(1, 0, store(1));
        let failed = Error::PeerFailed { pe: 2 };
        assert_eq!(sender.test(Peers::All, Completion::Remote), Err(failed));
        assert_eq!(sender.test(Peers::One(2), Completion::Local), Err(failed));
        assert_eq!(sender.endpoint.progress(), Err(failed));
        assert_eq!(sender.try_start(2, 8, store(1)), Err(failed));
        assert_eq!(sender.test(Peers::One(1), Completion::Remote), Ok(true));
        assert!(sender.endpoint.abandon(Peers::One(2)));
        sender.start(1, 8, store(2));
        sender.quiet();
        assert_eq!((sender.endpoint.progress(), rig.word(1, 8), data), (Ok(()), 2, [3; 100]));
    }
}

#[test]
fn a_local_fault_is_not_blamed_on_the_peer() {
    let rig = Rig::new(2);
    let mut sender = rig.open();
    rig.fabric().broken.insert(1, IBV_WC_LOC_PROT_ERR);
    sender.start(1, 0, store(1));
    let error = sender.test(Peers::All, Completion::Remote).unwrap_err();
    assert_eq!(error.to_string(), "a work request failed with ibv_wc_status error 4");
}

#[test]
fn a_nic_that_refuses_to_post_or_to_poll_gives_its_error_and_frees_the_buffers() {
    let error = Error::os("the NIC", 5);
    for (post_error, poll_error) in [(Some(error), None), (None, Some(error))] {
        let rig = Rig::new(2);
        let mut sender = rig.open();
        rig.fabric().post_error = post_error;
        rig.fabric().poll_error = poll_error;
        sender.start(1, 0, Transfer::Get { destination: rig.address(0, 0), len: 4096 });
        assert_eq!(sender.test(Peers::All, Completion::Local), Err(error));
        assert!(sender.endpoint.abandon(Peers::All));
    }
}

#[test]
fn an_endpoint_is_dropped_only_once_the_nic_has_let_go_of_its_buffers() {
    let rig = Rig::new(2);
    let mut sender = rig.open();
    sender.start(1, 0, store(7));
    sender.quiet();
    rig.fabric().stalled.insert(1);
    sender.start(1, 0, Transfer::Get { destination: rig.address(0, 0), len: 4096 });
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(10));
            rig.fabric().stalled.clear();
        });
        drop(sender);
        assert_eq!(rig.word(0, 0), 7);
    });
}

#[test]
fn what_arrived_before_a_failure_is_not_lost() {
    let rig = Rig::new(2);
    let (mut sender, mut old) = (rig.open(), 9);
    sender.start(1, 0, add(1, Some(&mut old)));
    sender.start(1, SEGMENT, store(1));
    assert_eq!(sender.endpoint.test(Peers::All, 1, Completion::Remote), Ok(true));
    assert_eq!(sender.test(Peers::All, Completion::Remote), Err(Error::PeerFailed { pe: 1 }));
    assert_eq!(old, 0);
}

#[test]
fn an_abandoned_or_dropped_get_never_writes_its_buffer() {
    for abandons in [true, false] {
        let rig = Rig::with(2, 64, Options { queue_pairs: 1, ..Options::default() });
        let (mut sender, mut data) = (rig.open(), [3; 5000]);
        rig.fabric().stalled.insert(1);
        sender.start(1, 0, get(&mut data));
        let _kept =
            abandons.then(|| assert!(sender.endpoint.abandon(Peers::All))).and(Some(sender));
        rig.fabric().stalled.clear();
        let mut next = rig.open();
        next.start(1, 0, store(1));
        next.quiet();
        assert_eq!(data, [3; 5000]);
    }
}

#[test]
fn a_staged_buffer_is_released_at_once_and_its_neighbours_still_arrive() {
    let rig = Rig::new(2);
    let (mut sender, mut data, mut old) = (rig.open(), [3; 200], 3);
    let range = |start: NonNull<u8>, len| start.addr().get()..start.addr().get() + len;
    let start = NonNull::from(&mut data).cast::<u8>();
    rig.fabric().stalled.insert(1);
    data.chunks_mut(100).for_each(|half| sender.start(1, 64, get(half)));
    sender.start(1, 0, add(5, Some(&mut old)));
    sender.start(1, 64, Transfer::Get { destination: rig.address(0, 0), len: 4096 });
    assert!(sender.endpoint.release_buffer(range(start, 100)));
    assert!(sender.endpoint.release_buffer(range(NonNull::from(&old).cast(), 8)));
    assert!(!sender.endpoint.release_buffer(range(rig.address(0, 4095), 1)));
    assert_eq!(sender.test(Peers::All, Completion::Remote), Ok(false));
    rig.fabric().stalled.clear();
    sender.quiet();
    assert_eq!((&data[..], old, rig.word(1, 0)), (&[[3; 100], [0; 100]].concat()[..], 3, 5));
}

#[test]
fn a_buffer_that_the_nic_holds_is_free_once_it_is_done_or_the_peer_is_cut_off() {
    let rig = Rig::new(3);
    let mut sender = rig.open();
    rig.fabric().stalled.extend([1, 2]);
    for pe in [1, 2] {
        sender.start(pe, 0, Transfer::Get { destination: rig.address(0, 4096 * pe), len: 4096 });
    }
    assert!(sender.endpoint.abandon(Peers::One(1)));
    assert!(!sender.endpoint.abandon(Peers::All));
    rig.fabric().stalled.clear();
    assert!((0..2).any(|_| sender.endpoint.abandon(Peers::All)));
    drop(sender);
    let mut next = rig.open();
    next.start(2, 0, store(5));
    next.quiet();
    assert_eq!(next.try_start(1, 0, store(5)), Err(Error::PeerFailed { pe: 1 }));
}

#[test]
fn the_first_endpoint_finds_a_cut_link_without_any_traffic() {
    let fabric = Arc::default();
    let pes =
        connect(&fabric, 3, |_| Options { link_timeout: Duration::ZERO, ..Options::default() });
    let verbs = pes[0].as_ref().unwrap();
    let (mut first, mut second) = (verbs.open().unwrap(), verbs.open().unwrap());
    assert_eq!((0..100).try_for_each(|_| first.progress()), Ok(()));
    lock(&fabric).broken.insert(2, IBV_WC_RETRY_EXC_ERR);
    assert_eq!((0..100).try_for_each(|_| second.progress()), Ok(()));
    assert_eq!((0..100).try_for_each(|_| first.progress()), Err(Error::PeerFailed { pe: 2 }));
}

fn messages(outcomes: Vec<Result<Verbs, ConnectError>>) -> Vec<String> {
    outcomes.into_iter().map(|outcome| outcome.unwrap_err().to_string()).collect()
}

#[test]
fn a_start_that_fails_on_one_pe_fails_on_all_and_frees_everything() {
    let fabric = Arc::<Mutex<Fabric>>::default();
    lock(&fabric).refusing.insert(1);
    let told = messages(connect(&fabric, 3, |_| Options::default()));
    assert_eq!(told[1], "ibv_reg_mr failed with OS error 14: Bad address");
    assert!(told[0].contains("failed on PE 1") && told[2] == told[0]);

    lock(&fabric).refusing.clear();
    lock(&fabric).broken.insert(2, IBV_WC_RETRY_EXC_ERR);
    let told = messages(connect(&fabric, 3, |_| Options::default()));
    assert!(
        told.iter().all(|text| text.starts_with("PE 2 does not answer from none:1")),
        "{told:?}"
    );

    let told =
        messages(connect(&fabric, 2, |pe| Options { queue_pairs: 2 + pe, ..Options::default() }));
    assert!(
        told.iter().all(|text| text.contains("FARPUT_QUEUE_PAIRS") && text.contains("2 and 3"))
    );

    let told = messages(connect(&fabric, 2, |pe| Options {
        service_level: 15 + pe as u8,
        ..Options::default()
    }));
    assert!(told[0].contains("failed on PE 1") && told[1].contains("0 to 15"));
    let fabric = lock(&fabric);
    assert_eq!((fabric.memory.len(), fabric.queue_sets), (0, 0));
}

#[test]
fn one_nic_without_atomics_takes_them_from_all() {
    let fabric = Arc::<Mutex<Fabric>>::default();
    lock(&fabric).without_atomics.insert(1);
    for verbs in connect(&fabric, 2, |_| Options::default()) {
        assert_eq!(verbs.unwrap().capabilities().atomics64, farput_core::AtomicSet::NONE);
    }
}
