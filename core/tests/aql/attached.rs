//! The producer for an existing `hsa_queue_t`, against one in ordinary memory.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use farput_core::queue::aql::{
    Attached, Header, HsaQueue, KernelDispatch, Packet, PacketType, Runtime, Scope,
};

const SIZE: usize = 4;

#[repr(C, align(64))]
struct Slots([[AtomicU32; 16]; SIZE]);

/// Like a runtime's own, it has the indices behind the public part.
#[repr(C)]
struct Queue {
    public: HsaQueue,
    write: AtomicU64,
    read: AtomicU64,
}

fn whole<'a>(queue: *const HsaQueue) -> &'a Queue {
    // SAFETY: each queue in this file is the start of a live `Queue`, whose address was exposed.
    unsafe { &*std::ptr::with_exposed_provenance(queue.addr()) }
}

extern "C" fn load_read_index(queue: *const HsaQueue) -> u64 {
    whole(queue).read.load(Acquire)
}

extern "C" fn load_write_index(queue: *const HsaQueue) -> u64 {
    whole(queue).write.load(Relaxed)
}

extern "C" fn cas_write_index(queue: *const HsaQueue, expected: u64, value: u64) -> u64 {
    whole(queue)
        .write
        .compare_exchange(expected, value, Relaxed, Relaxed)
        .unwrap_or_else(|seen| seen)
}

extern "C" fn store_signal(signal: u64, value: i64) {
    // SAFETY: each signal in this file is the address of a live word.
    unsafe { &*(signal as *const AtomicU64) }.store(value as u64, Release);
}

fn with_queue(kind: u32, test: impl FnOnce(Attached<'_>, &dyn Fn() -> Option<Packet>, &AtomicU64)) {
    let slots = Slots(std::array::from_fn(|_| std::array::from_fn(|_| AtomicU32::new(1))));
    let doorbell = AtomicU64::new(u64::MAX);
    let public = HsaQueue {
        kind,
        features: 1,
        base_address: (&raw const slots).cast_mut().cast(),
        doorbell_signal: &raw const doorbell as u64,
        size: SIZE as u32,
        reserved1: 0,
        id: 7,
    };
    let queue = Queue { public, write: AtomicU64::new(0), read: AtomicU64::new(0) };
    (&raw const queue).expose_provenance();
    let take = || {
        let slot = &slots.0[queue.read.load(Relaxed) as usize % SIZE];
        (slot[0].load(Acquire) as u8 != 1).then(|| {
            let packet = bytemuck::cast(slot.each_ref().map(|word| word.load(Relaxed)));
            slot[0].store(1, Release);
            queue.read.fetch_add(1, Release);
            packet
        })
    };
    let runtime = Runtime { load_read_index, load_write_index, cas_write_index, store_signal };
    // SAFETY: the queue is live and this runtime's, and nothing acts on its packets.
    unsafe {
        assert!(Attached::new(&HsaQueue { size: 3, ..public }, runtime).is_err());
        test(Attached::new(&queue.public, runtime).unwrap(), &take, &doorbell);
    }
}

fn kernel(number: u32) -> Packet {
    let header = Header::new(PacketType::KernelDispatch, Scope::System, Scope::System);
    let (workgroup_size_x, completion_signal) = (number as u16, u64::from(!number));
    KernelDispatch { header, setup: 1, workgroup_size_x, completion_signal, ..Default::default() }
        .into()
}

fn submit(producer: &mut Attached<'_>, number: u32) -> Option<u64> {
    // SAFETY: nothing runs the packet.
    unsafe { producer.submit(kernel(number)) }.unwrap()
}

#[test]
fn a_full_queue_is_refused_and_the_doorbell_gets_the_last_id() {
    with_queue(HsaQueue::SINGLE_PRODUCER, |mut producer, take, doorbell| {
        assert!(producer.try_clone().is_err());
        let ids: Vec<_> = (0..5).map(|number| submit(&mut producer, number)).collect();
        assert_eq!(ids, [Some(0), Some(1), Some(2), Some(3), None]);
        assert_eq!((doorbell.load(Relaxed), take()), (3, Some(kernel(0))));
        assert_eq!(submit(&mut producer, 4), Some(4));
        assert!(std::iter::from_fn(take).eq((1..5).map(kernel)));
    });
}

#[test]
fn producers_never_share_a_slot() {
    with_queue(0, |producer, take, _| {
        let mut seen = Vec::new();
        std::thread::scope(|scope| {
            for first in [0, 300, 600] {
                let mut producer = producer.try_clone().unwrap();
                scope.spawn(move || {
                    for number in first..first + 300 {
                        while submit(&mut producer, number).is_none() {
                            std::thread::yield_now();
                        }
                    }
                });
            }
            while seen.len() < 900 {
                take().map_or_else(std::thread::yield_now, |packet| seen.push(packet));
            }
        });
        seen.sort_by_key(|packet| !packet.0[7]);
        assert!(seen.into_iter().eq((0..900).map(kernel)));
    });
}
