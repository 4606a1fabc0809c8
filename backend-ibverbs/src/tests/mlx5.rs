//! The set-up of kernels' queue pairs, as far as it goes without an mlx5 NIC.

use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex};

use farput_core::{Error, Region, Result};

use super::fabric::Fabric;
use super::{Rig, together};
use crate::lock;
use crate::mlx5::{Mlx5Queue, QueueSet};
use crate::nic::mlx5::describe;
use crate::nic::mlx5::library::*;
use crate::nic::{Mlx5Queues, Path, zeroed};

/// A fake NIC's pairs. Each is numbered 100 times its PE, plus that of its peer.
pub struct FakePairs(Vec<Mlx5Queue>, Arc<Mutex<Fabric>>);

impl FakePairs {
    pub fn new(fabric: &Arc<Mutex<Fabric>>, pe: usize, pes: usize) -> Self {
        let (pair, completions) = views();
        let queue = |to: usize| describe((100 * pe + to) as u32, &pair, &completions).unwrap();
        Self((0..pes).map(queue).collect(), fabric.clone())
    }
}

impl Mlx5Queues for FakePairs {
    fn queues(&self) -> &[Mlx5Queue] {
        &self.0
    }

    fn connect(&self, paths: &[Path]) -> Result<()> {
        let partners = self.0.iter().zip(paths).map(|(own, path)| (own.number, path.queue_pair));
        lock(&self.1).partners.extend(partners);
        Ok(())
    }

    fn fail(&self, pe: usize) {
        lock(&self.1).partners.remove(&self.0[pe].number);
    }
}

fn views() -> (Mlx5Qp, Mlx5Cq) {
    // SAFETY: plain structures.
    let (mut pair, mut completions): (Mlx5Qp, Mlx5Cq) = unsafe { (zeroed(), zeroed()) };
    (pair.dbrec, pair.bf) = (0x1040 as _, Register { reg: 0x2800 as _, size: 256 });
    pair.sq = WorkQueue { buf: 0x10000 as _, wqe_cnt: 1024, stride: 64 };
    (completions.buf, completions.dbrec) = (0x20000 as _, 0x1080 as _);
    (completions.cqe_cnt, completions.cqe_size) = (2048, 64);
    (pair, completions)
}

fn connect(rig: &Rig) -> Vec<Result<QueueSet>> {
    together(rig.pes.len(), |seat| QueueSet::connect(&rig.pes[seat.rank], 0, seat))
}

#[test]
fn each_pair_meets_its_partner_and_has_the_keys_to_both_heaps() {
    let rig = Rig::new(3);
    rig.fabric().mlx5.extend(0..3);
    let queue_sets: Vec<QueueSet> = connect(&rig).into_iter().map(Result::unwrap).collect();
    let heap = |pe: usize| rig.memory[pe].0.as_ptr() as u64;
    for (from, to) in (0..9).map(|both| (both / 3, both % 3)) {
        let fabric = rig.fabric();
        assert_eq!(fabric.partners[&(100 * from as u32 + to as u32)], (100 * to + from) as u32);
        for ((address, key), pe) in
            [(queue_sets[from].remote_heap(to), to), (queue_sets[from].local_heap(), from)]
        {
            assert_eq!((address, fabric.memory[&key].address), (heap(pe), heap(pe)));
        }
    }
    queue_sets[1].abandon(2);
    assert!(!rig.fabric().partners.contains_key(&102) && rig.fabric().partners.len() == 8);

    let mut buffer = [0_u8; 100];
    let region = Region::on_host(NonNull::from(&mut buffer).cast(), 100);
    // SAFETY: the buffer outlives its registration.
    let ((address, key), held) = unsafe { queue_sets[2].register(&region) }.unwrap();
    let known = rig.fabric().memory[&key];
    assert_eq!((known.pe, known.address, known.len, known.remote), (2, address, 100, false));
    drop(held);
    assert!(!rig.fabric().memory.contains_key(&key));
}

#[test]
fn one_nic_of_another_kind_fails_every_pe() {
    let rig = Rig::new(3);
    rig.fabric().mlx5.extend([0, 2]);
    let errors: Vec<Error> = connect(&rig).into_iter().map(Result::unwrap_err).collect();
    assert!(errors[1].to_string().contains("driver is not mlx5"), "{}", errors[1]);
    assert_eq!([errors[0], errors[2]], [Error::FailedElsewhere { pe: 1 }; 2]);
}

#[test]
fn queues_of_another_format_are_refused() {
    let (mut pair, mut completions) = views();
    let queue = describe(7, &pair, &completions).unwrap();
    assert_eq!(
        [queue.send_record, queue.completion_record].map(|r| r.addr().get()),
        [0x1044, 0x1080]
    );
    completions.cqe_size = 128;
    assert!(describe(7, &pair, &completions).unwrap_err().to_string().contains("MLX5_CQE_SIZE"));
    pair.bf.reg = null_mut();
    assert!(describe(7, &pair, &views().1).unwrap_err().to_string().contains("doorbell"));
}

#[test]
fn the_library_has_every_call() {
    Library::get().unwrap();
}
