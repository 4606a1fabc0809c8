//! NVSHMEM's format: whatever a kernel leaves in a ring, reading it ends, stays within the ring, and
//! gives only requests that can be written again.
#![no_main]

use std::sync::atomic::Ordering::Relaxed;

use farput_backend_nvshmem_compat::wire::{Pair, Position, Request, frame};
use farput_backend_nvshmem_compat::{Counters, Nvshmem, Version};
use farput_core::queue::{Format, Queues, Shape};
use farput_core::{Action, Error, StaticAllocator};

const WORDS: u64 = 32;

fn survives_writing(version: Version, words: &[u64]) {
    let (start, mut pairs) = (Position::new(0), [[Pair::default(); 8]; 2]);
    let [first, second] = &mut pairs;
    let load = |nth: u64| words.get(nth as usize).copied().unwrap_or(0);
    let _ = frame::parse(start, load, &mut [0; 30]);
    if let Ok(Some((request, _))) = Request::parse(version, start, load, first) {
        let mut again = Vec::new();
        request.emit(version, start, |word| again.push(word)).unwrap();
        let parsed = Request::parse(version, start, |nth| again[nth as usize], second);
        assert_eq!(parsed, Ok(Some((request, again.len() as u64))));
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, bool, u32, u64, Vec<u64>)| {
    let (newer, fails, first, asked, words) = input;
    let (version, first) = (Version::KNOWN[usize::from(newer)], u64::from(first));
    survives_writing(version, &words);

    let mut memory = [0; 8192];
    let allocator = StaticAllocator::new(&mut memory);
    let mut shape = Shape::new(1, WORDS as usize);
    shape.first_index = first;
    let queues = Queues::<_, Nvshmem>::new(&allocator, shape).unwrap();
    let ring = queues.ring(0).unwrap();
    for (index, word) in (first..first + WORDS).zip(words) {
        ring.unit::<1>(index)[0].store(word, Relaxed);
    }
    Counters::of(&ring).word(Counters::QUIET_ISSUE).store(asked, Relaxed);

    let (mut format, mut index) = (Nvshmem::for_kernels(version, 4096, 1 << 30), first);
    let outcome = if fails { Err(Error::PeerFailed { pe: 1 }) } else { Ok(0) };
    for _ in 0..4 * WORDS {
        // The proxy's short cut for plain stores must agree with the full decoder.
        let unit = [0, 1, 2].map(|nth| ring.unit::<1>(index + nth)[0].load(Relaxed).into());
        let straddles = ring.lap(index) != ring.lap(index + 2);
        let peeked =
            format.peek_store(&unit, ring.lap(index)).filter(|s| !straddles && s.pe < 1 << 15);
        let read = format.read(&ring, index);
        if let Some(store) = peeked {
            let (pe, offset, value) = (store.pe, store.offset, store.value);
            assert_eq!(read, Ok(Some((Action::Store { pe, offset, value, len: 8 }.into(), 3))));
        }
        let Ok(Some((command, taken))) = read else { return };
        command.reply.into_iter().for_each(|token| format.reply(&ring, token, outcome));
        index += taken;
        format.publish(&ring, index);
        assert!(index - first <= 3 * WORDS, "the decoder went round the ring");
    }
    panic!("the decoder gives commands without end");
});
