//! Both ways of polling, and memory that hides each side's writes until it is flushed.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use farput_backend_ro_mpi::format::{Polling, ReverseOffload};
use farput_core::queue::{Encode, Queues, Shape};
use farput_core::{Action, Allocator, Command, Peers, Region, Result, Start, Visibility};

use crate::{reply, with_ring};

const WORDS: usize = 512;

/// A device's memory, and the CPU's cache of it. Both sides are handed the same offsets.
#[repr(C, align(128))]
struct Memory {
    copies: [[AtomicU64; WORDS]; 2],
    used: [AtomicUsize; 2],
    agreed: Mutex<[u64; WORDS]>,
    /// How many flushes were made, and how many more will carry only an element's valid byte.
    flushes: AtomicUsize,
    partial: AtomicUsize,
}

/// Side 0 is the CPU, and side 1 the device, which cannot flush.
#[derive(Clone, Copy)]
struct Side<'a>(&'a Memory, usize);

impl Memory {
    fn new() -> Self {
        Self {
            copies: [const { [const { AtomicU64::new(0) }; WORDS] }; 2],
            used: Default::default(),
            agreed: Mutex::new([0; WORDS]),
            flushes: AtomicUsize::new(0),
            partial: AtomicUsize::new(0),
        }
    }
}

// SAFETY: regions are disjoint parts of one side's zeroed, aligned words.
unsafe impl Allocator for Side<'_> {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let (Self(memory, side), words) = (*self, layout.size().next_multiple_of(128) / 8);
        let part = &memory.copies[side][memory.used[side].fetch_add(words, Relaxed)..][..words];
        let mut region = Region::on_host(NonNull::from(part).cast(), layout.size());
        region.visibility = [Visibility::Flushed, Visibility::Coherent][side];
        Ok(region)
    }

    unsafe fn release(&self, _: Region) {}

    fn flush(&self) {
        let Self(memory, 0) = self else { return };
        memory.flushes.fetch_add(1, Relaxed);
        let partial = memory.partial.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1)).is_ok();
        for (nth, agreed) in memory.agreed.lock().unwrap().iter_mut().enumerate() {
            let [cpu, device] = memory.copies.each_ref().map(|copy| &copy[nth]);
            let written = if cpu.load(Relaxed) == *agreed { device } else { cpu }.load(Relaxed);
            // In these tests only a line's first word with the value 1 is a valid byte.
            if !partial || (nth % 8 == 0 && written == 1) {
                *agreed = written;
                [cpu, device].iter().for_each(|word| word.store(written, Relaxed));
            }
        }
    }
}

fn with_hidden_ring(
    polling: Polling,
    test: impl FnOnce(
        &Memory,
        &Queues<Side<'_>, ReverseOffload<'_>>,
        &mut farput_core::queue::Consumer<'_, ReverseOffload<'_>>,
    ),
) {
    let memory = Memory::new();
    let [cpu, device] =
        [0, 1].map(|side| Queues::new(Side(&memory, side), Shape::new(1, 4)).unwrap());
    let replies = device.ring(0).unwrap().replies.as_ptr().addr() as u64;
    let format = ReverseOffload::for_device(0, 0, replies).polling(polling);
    test(&memory, &device, &mut cpu.consumer(0, format).unwrap());
}

#[test]
fn commands_replies_and_room_all_cross_lap_after_lap() {
    // Polling in place must give way, since it could not work.
    for polling in [Polling::PrivateCopy, Polling::InPlace] {
        with_hidden_ring(polling, |_, device, consumer| {
            let (ring, mut producer) = (device.ring(0).unwrap(), device.producer(0).unwrap());
            for round in 0..20 {
                let load = Action::Load { pe: 2, offset: 8 * round, len: 8 };
                let token = ReverseOffload::expect(&ring, 0);
                assert_eq!(producer.push(&Command::new(load, Some(token))), Ok(Start::Started));
                let command = consumer.pop().unwrap().unwrap();
                assert_eq!((command.action, consumer.pop()), (load, Ok(None)));
                reply(consumer, command, Ok(round + 100));
                assert_eq!(ReverseOffload::answer(&ring, token), None, "the memory hides it");
                consumer.format().1.flush();
                assert_eq!(ReverseOffload::answer(&ring, token), Some(Ok(round + 100)));
            }
        });
    }
}

#[test]
fn a_flag_that_crosses_before_its_fields_tears_nothing() {
    with_hidden_ring(Polling::PrivateCopy, |memory, device, consumer| {
        let store = Action::Store { pe: 2, offset: 64, value: 77, len: 8 };
        device.producer(0).unwrap().push(&store.into()).unwrap();
        // The engine's flush, and the one before the poll.
        memory.partial.store(2, Relaxed);
        assert_eq!(consumer.pop(), Ok(Some(store.into())));
    });
}

#[test]
fn each_way_of_polling_flushes_the_data_when_its_rules_say() {
    // For an empty poll, a get, a put, and a reply.
    for (polling, expected) in
        [(Polling::InPlace, [0, 0, 1, 1]), (Polling::PrivateCopy, [1, 2, 2, 0])]
    {
        let data: &Side<'_> = Box::leak(Box::new(Side(Box::leak(Box::new(Memory::new())), 0)));
        with_ring(|rings| {
            let format = ReverseOffload::new().polling(polling).flushing(data);
            let mut consumer = rings.consumer(0, format).unwrap();
            let mut producer = rings.producer(0).unwrap();
            let flushes = || data.0.flushes.swap(0, Relaxed);
            let get = Action::Get { pe: 1, offset: 0, destination: 8, len: 8 };
            let put = Action::Put { pe: 1, offset: 0, source: 8, len: 8, signal: None };
            for command in
                [get.into(), put.into(), Command::new(Action::Quiet(Peers::All), Some(1))]
            {
                if matches!(command.action, Action::Get { .. }) {
                    assert_eq!((consumer.pop(), flushes()), (Ok(None), expected[0]));
                }
                producer.push(&command).unwrap();
            }
            assert_eq!((consumer.pop(), flushes()), (Ok(Some(get.into())), expected[1]));
            assert_eq!((consumer.pop(), flushes()), (Ok(Some(put.into())), expected[2]));
            let quiet = consumer.pop().unwrap().unwrap();
            flushes();
            reply(&mut consumer, quiet, Ok(0));
            assert_eq!(flushes(), expected[3]);
        });
    }
}
