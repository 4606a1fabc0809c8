//! A ring in memory whose writes the CPU and the device see only across a flush.

use std::alloc::Layout;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use farput_core::queue::{Native, Queues, status};
use farput_core::{Action, Allocator, Peers, Proxy, Region, Result, Step, Visibility};

use crate::rig::*;

const WORDS: usize = 1024;

/// One side's copy of the memory. Both sides hand out the same offsets.
#[repr(C, align(128))]
struct View([AtomicU64; WORDS], AtomicUsize);

// SAFETY: regions are disjoint parts of the zeroed, aligned words, and nothing moves a view.
unsafe impl Allocator for View {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let words = layout.size().next_multiple_of(128) / 8;
        let part = &self.0[self.1.fetch_add(words, Relaxed)..][..words];
        Ok(Region::on_host(std::ptr::NonNull::from(part).cast(), layout.size()))
    }

    unsafe fn release(&self, _: Region) {}
}

/// The CPU's allocator. The device's rings are built on `device`, and never flush.
struct Cached {
    cpu: View,
    device: View,
    /// What both held at the last flush.
    agreed: Mutex<[u64; WORDS]>,
    working: AtomicBool,
}

// SAFETY: the memory is the CPU's view.
unsafe impl Allocator for Cached {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let mut region = self.cpu.allocate(layout)?;
        region.visibility = Visibility::Flushed;
        Ok(region)
    }

    unsafe fn release(&self, _: Region) {}

    fn flush(&self) {
        let mut agreed = self.agreed.lock().unwrap();
        for nth in (0..WORDS).filter(|_| self.working.load(Relaxed)) {
            let copies = [&self.cpu.0[nth], &self.device.0[nth]];
            let changed =
                copies.map(|word| word.load(Relaxed)).into_iter().find(|&word| word != agreed[nth]);
            agreed[nth] = changed.unwrap_or(agreed[nth]);
            copies.iter().for_each(|word| word.store(agreed[nth], Relaxed));
        }
    }
}

fn with_cached_ring(test: impl FnOnce(&mut Rig<'_>, &Cached)) {
    let view = || View([const { AtomicU64::new(0) }; WORDS], AtomicUsize::new(0));
    let (agreed, working) = (Mutex::new([0; WORDS]), AtomicBool::new(true));
    let cached = Cached { cpu: view(), device: view(), agreed, working };
    let setup = Setup { units: 8, ..Setup::default() };
    let written = Queues::<_, Native>::new(&cached.device, setup.shape()).unwrap();
    let read = Queues::<_, Native>::new(&cached, setup.shape()).unwrap();
    setup.run_on(&written, &read, |rig| test(rig, &cached));
}

#[test]
fn one_step_shows_the_device_its_replies_space_and_completions() {
    with_cached_ring(|rig, _| {
        for round in 0..50 {
            rig.push(store(MAPPED, 1, round));
            let fetch = rig.ask(0, add(MAPPED, 0, 1));
            let quiet = rig.ask(1, Action::Quiet(Peers::All));
            rig.push(store(MAPPED, 2, round));
            assert_eq!(rig.proxy.step(), Ok(Step::Worked));
            assert_eq!(
                [fetch, quiet].map(|token| rig.answer(token)),
                [Some(Ok(round)), Some(Ok(0))]
            );
            assert_eq!([rig.word(MAPPED, 1), rig.word(MAPPED, 2), rig.unread()], [round, round, 0]);
            assert_eq!(rig.completed(), (rig.ring.descriptor.write_index(), false));
        }
    });
}

#[test]
fn a_late_reply_and_a_fault_reach_the_device_too() {
    with_cached_ring(|rig, _| {
        let fetch = rig.ask(0, add(FAR, 0, 1));
        rig.proxy.step().unwrap();
        assert!(rig.network.deliver(0));
        rig.proxy.step().unwrap();
        assert_eq!(rig.answer(fetch), Some(Ok(0)));
        rig.push(store(PES, 0, 1));
        assert!(rig.proxy.step().is_err());
        assert_eq!(rig.ring.status.fault.load(Acquire), status::BAD_PE);
    });
}

#[test]
fn without_the_flush_nothing_crosses() {
    with_cached_ring(|rig, cached| {
        cached.working.store(false, Relaxed);
        rig.push(store(MAPPED, 0, 1));
        assert_eq!(rig.proxy.step(), Ok(Step::Idle));
        cached.working.store(true, Relaxed);
        assert_eq!((rig.proxy.step(), rig.word(MAPPED, 0)), (Ok(Step::Worked), 1));
    });
}
