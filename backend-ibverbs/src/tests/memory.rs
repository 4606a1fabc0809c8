//! What is registered, who may reach it, and when it is used in place.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use farput_core::Error;

use super::*;
use crate::DeviceMemory;
use crate::keys::{address_of, explain_memlock};

#[test]
fn only_segments_are_open_to_peers_and_the_rest_is_bounded() {
    let rig = Rig::new(3);
    let sum = |remote: bool| -> usize {
        rig.fabric()
            .memory
            .values()
            .filter(|m| m.pe == 0 && m.remote == remote)
            .map(|m| m.len)
            .sum()
    };
    assert_eq!((sum(true), sum(false)), (SEGMENT, 4 * ((2 << 20) + 3 * 8192)));
    assert_eq!(sum(false), Verbs::staging_bytes(&Options::default(), 3));
    rig.pes[0].detach(&rig.memory[0].1);
    assert_eq!(sum(true), 0);
    let fabric = rig.fabric.clone();
    drop(rig);
    let fabric = lock(&fabric);
    assert_eq!((fabric.memory.len(), fabric.queue_sets), (0, 0));
}

#[test]
fn a_registered_buffer_is_used_in_place_and_any_other_is_copied() {
    let rig = Rig::new(2);
    let (mut sender, data) = (rig.open(), [5; 8192]);
    let start = NonNull::from(&data).cast();
    let mut in_place = |data: &[u8]| {
        rig.fabric().stalled.insert(1);
        sender.start(1, 0, put(data));
        let lent = sender.test(Peers::All, Completion::Local) == Ok(false);
        rig.fabric().stalled.clear();
        sender.quiet();
        assert_eq!(rig.bytes(1, 0, data.len()), data);
        assert_eq!(rig.fabric().log.last().unwrap().local.0 == address_of(start), lent);
        lent
    };
    assert!(!in_place(&data[..4096]));
    // SAFETY: the data outlives the registration.
    let registration = unsafe { rig.pes[0].register(start, 4096) }.unwrap();
    assert_eq!(
        [&data[..4096], &data[..4097], &data[..512]].map(&mut in_place),
        [true, false, false]
    );
    drop(registration);
    assert!(!in_place(&data[..4096]));
}

#[test]
fn an_open_endpoint_follows_segments_as_they_come_and_go() {
    let rig = Rig::new(2);
    let (mut sender, start) = (rig.open(), Segment::new(5, rig.memory[0].1.region).start as usize);
    for skip in [64, 128] {
        assert!(matches!(sender.try_start(1, start, store(1)), Err(Error::NotSymmetric { .. })));
        let segment = |pe| Segment::new(5, Region::on_host(rig.address(pe, skip), 64));
        assert_eq!(rig.attach(segment), [Ok(()); 2]);
        sender.start(1, start + 8, store(7));
        sender.quiet();
        assert_eq!(rig.word(1, skip + 8), 7);
        (0..2).for_each(|pe| rig.pes[pe].detach(&segment(pe)));
    }
}

#[derive(Debug, Default)]
struct Gpu(AtomicUsize);

impl DeviceMemory for Gpu {
    fn export(&self, _: &Region) -> Option<(OwnedFd, u64)> {
        Some((std::fs::File::open("/dev/null").ok()?.into(), 0))
    }

    fn flush(&self) -> Result<()> {
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }
}

#[test]
fn device_memory_is_registered_by_dma_buf_or_as_peer_memory_or_refused() {
    let gpu = Arc::new(Gpu::default());
    let rig = Rig::with(2, 64, Options { device_memory: Some(gpu.clone()), ..Options::default() });
    let segment =
        |window, pe| Segment::new(window, Region::on_device(address_of(rig.address(pe, 0)), 64));
    let by_dma_buf = || rig.fabric().memory.values().filter(|m| m.dma_buf).count();
    assert_eq!((rig.attach(|pe| segment(1, pe)), by_dma_buf()), (vec![Ok(()); 2], 2));
    rig.fabric().refuses_dma_buf = true;
    assert_eq!((rig.attach(|pe| segment(2, pe)), by_dma_buf()), (vec![Ok(()); 2], 2));
    rig.fabric().refusing.insert(1);
    let refused = rig.attach(|pe| segment(3, pe));
    assert_eq!(refused[0], Err(Error::FailedElsewhere { pe: 1 }));
    assert!(refused[1].unwrap_err().to_string().contains("FARPUT_HEAP=host"));

    let (mut sender, mut word, on_device) = (rig.open(), [0; 8], segment(1, 0).start as usize);
    for (pe, offset, flushes) in [(1, on_device, 0), (0, 0, 0), (0, on_device, 1)] {
        sender.start(pe, offset, get(&mut word));
        sender.quiet();
        assert_eq!(gpu.0.load(Relaxed), flushes);
    }
}

#[test]
fn a_low_locked_memory_limit_is_given_with_the_need_and_the_remedy() {
    let refusal = Error::os("ibv_reg_mr", 12);
    let text = explain_memlock(refusal, 9_000_000, Some(65536)).to_string();
    assert!(
        ["9000000 needed", "limit is 65536", "ulimit -l"].iter().all(|part| text.contains(part))
    );
    assert_eq!(explain_memlock(refusal, 9_000_000, None), refusal);
    assert_eq!(explain_memlock(refusal, 4096, Some(65536)), refusal);
    let other = Error::os("ibv_reg_mr", 14);
    assert_eq!(explain_memlock(other, 9_000_000, Some(65536)), other);
}
