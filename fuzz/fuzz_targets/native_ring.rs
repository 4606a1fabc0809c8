//! The native ring's decoder: whatever a kernel leaves in a ring, reading it ends, stays within the
//! ring, and gives only commands that a producer could have written.
#![no_main]

use std::sync::atomic::Ordering::Relaxed;

use farput_core::queue::{Format, Native, Queues, Shape};
use farput_core::{Action, Command, Start, StaticAllocator};

const CELLS: usize = 16;

fn survives_a_ring(command: Command) {
    let mut memory = [0; 4096];
    let allocator = StaticAllocator::new(&mut memory);
    let queues = Queues::<_, Native>::new(&allocator, Shape::new(1, CELLS)).unwrap();
    assert_eq!(queues.producer(0).unwrap().push(&command), Ok(Start::Started), "{command:?}");
    assert_eq!(queues.consumer(0, Native).unwrap().pop(), Ok(Some(command)));
}

libfuzzer_sys::fuzz_target!(|input: (u64, Vec<[u64; 2]>)| {
    let (first_index, cells) = input;
    let mut memory = [0; 4096];
    let allocator = StaticAllocator::new(&mut memory);
    let mut shape = Shape::new(1, CELLS);
    shape.first_index = first_index;
    let queues = Queues::<_, Native>::new(&allocator, shape).unwrap();
    let ring = queues.ring(0).unwrap();
    for (nth, cell) in (0..ring.units()).zip(cells) {
        let words = ring.unit::<2>(first_index.wrapping_add(nth));
        words.iter().zip(cell).for_each(|(word, bits)| word.store(bits, Relaxed));
    }

    let mut taken = 0;
    while let Ok(Some((command, units))) = Native.read(&ring, first_index.wrapping_add(taken)) {
        // The proxy's short cut for plain stores must agree with the full decoder.
        let index = first_index.wrapping_add(taken);
        if let Some(store) = Native.peek_store(ring.unit::<2>(index), ring.lap(index)) {
            let (pe, offset, value) = (store.pe, store.offset, store.value);
            assert_eq!(command, Action::Store { pe, offset, value, len: 8 }.into());
        }
        command.reply.into_iter().for_each(|token| Native.reply(&ring, token, Ok(0)));
        survives_a_ring(command);
        taken += units;
        assert!(units > 0 && taken <= 2 * ring.units(), "the decoder went round the ring");
    }
});
