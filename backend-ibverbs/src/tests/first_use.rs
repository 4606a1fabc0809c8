//! Queue pairs that are connected when they are first used.

use std::collections::{HashMap, HashSet};

use farput_core::Error;

use super::*;
use crate::{Handler, PendingAnswer, SideChannel};

const PES: usize = 12;

#[derive(Default)]
struct Switchboard {
    handlers: HashMap<usize, Handler>,
    /// These PEs answer nothing for now.
    stopped: HashSet<usize>,
}

struct Line(usize, Arc<Mutex<Switchboard>>);

impl std::fmt::Debug for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl SideChannel for Line {
    fn serve(&self, handler: Handler) {
        lock(&self.1).handlers.insert(self.0, handler);
    }

    fn request(&self, pe: usize, request: &[u8]) -> PendingAnswer {
        let (from, board, request) = (self.0, self.1.clone(), request.to_vec());
        Box::new(move || {
            let board = lock(&board);
            let handler = board.handlers.get(&pe).ok_or(Error::PeerFailed { pe })?;
            Ok((!board.stopped.contains(&pe)).then(|| handler(from, &request)))
        })
    }
}

fn rig() -> (Rig, Arc<Mutex<Switchboard>>) {
    let board = Arc::<Mutex<Switchboard>>::default();
    let options = |pe| Options {
        side_channel: Some(Arc::new(Line(pe, board.clone()))),
        ..Options::default()
    };
    (Rig::with_each(PES, 64, options), board)
}

#[test]
fn start_up_connects_one_probe_and_a_first_use_one_more_pair() {
    let (rig, _) = rig();
    let pairs = || rig.fabric().pairs.len();
    assert_eq!(pairs(), 2 * PES);
    let mut sender = rig.open();
    for (nth, pe) in [5, 5, 0].into_iter().enumerate() {
        sender.start(pe, 8 * nth, store(7));
    }
    sender.quiet();
    assert_eq!([rig.word(5, 0), rig.word(5, 8), rig.word(0, 16)], [7; 3]);
    assert_eq!(pairs(), 2 * PES + 4);
    drop(sender);
    let fabric = rig.fabric.clone();
    drop(rig);
    assert_eq!(lock(&fabric).queue_sets, 0);
}

#[test]
fn a_stopped_peer_holds_up_only_its_own_traffic_and_a_dead_one_is_named() {
    let (rig, board) = rig();
    let mut sender = rig.open();
    lock(&board).stopped.insert(3);
    lock(&board).handlers.remove(&4);
    assert_eq!([(); 2].map(|()| sender.try_start(3, 0, store(1))), [Ok(Start::Busy); 2]);
    assert_eq!(sender.try_start(4, 0, store(1)), Err(Error::PeerFailed { pe: 4 }));
    sender.start(6, 0, store(2));
    sender.quiet();
    lock(&board).stopped.clear();
    sender.start(3, 0, store(1));
    sender.quiet();
    assert_eq!([rig.word(3, 0), rig.word(6, 0)], [1, 2]);
}

#[test]
fn the_probe_still_finds_a_port_that_leads_nowhere() {
    let (fabric, board) = (Arc::<Mutex<Fabric>>::default(), Arc::default());
    lock(&fabric).broken.insert(7, rdma_sys::ibv_wc_status::IBV_WC_RETRY_EXC_ERR);
    let options = |pe| Options {
        side_channel: Some(Arc::new(Line(pe, Arc::clone(&board)))),
        ..Options::default()
    };
    let outcomes = connect(&fabric, PES, options);
    assert!(matches!(outcomes[6], Err(ConnectError::Unreachable { pe: 7, .. })));
    assert!(outcomes.iter().all(Result::is_err));
}
