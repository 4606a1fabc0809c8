//! Checks that the model refuses what a real NIC would.

use std::ptr::NonNull;

use farput::farput_core::Region;

use super::memory::Memory;
use super::queue::{Behaviour, Queue, Tally};

/// What a producer writes for one put of 8 bytes, as big-endian words.
#[derive(Clone, Copy)]
struct Posted {
    entry: [u64; 8],
    doorbell: u64,
    records: [u32; 2],
}

/// Gives the model a put that `change` has altered. Returns the model's verdict, and the target.
fn run(change: impl Fn(&mut Posted)) -> (String, u64) {
    let (mut source, mut target, mut memory) = (77_u64, 0_u64, Memory::default());
    let local = memory.register(0, &Region::on_host(NonNull::from(&mut source).cast(), 8), false);
    let remote = memory.register(1, &Region::on_host(NonNull::from(&mut target).cast(), 8), true);
    let behaviour = Behaviour { first: 0x1234, ..Behaviour::default() };
    let mut queue = Queue::new(0, 1, 0xabcd, remote, &behaviour).unwrap();
    let (control, keys) =
        (0x0012_3408_00ab_cd03, [u64::from(remote.key) << 32, 8 << 32 | u64::from(local.key)]);
    let entry = [control, 0x08 << 32, remote.address, keys[0], keys[1], local.address, 0, 0];
    let mut posted = Posted { entry, doorbell: control, records: [0x1235, 0x1234] };
    change(&mut posted);
    // SAFETY: all are within the queue's memory.
    unsafe {
        queue.pair.entries.cast().add(0x1234 % 1024).write(posted.entry.map(u64::to_be));
        queue.pair.send_record.write(posted.records[0].to_be());
        queue.pair.completion_record.write(posted.records[1].to_be());
        queue.pair.doorbell.write(posted.doorbell.to_be());
    }
    let mut tally = Tally::default();
    queue.step(&memory, &behaviour, &mut tally);
    (tally.violations.concat(), target)
}

#[test]
fn an_entry_is_executed_only_once_it_is_rung_for() {
    assert_eq!(run(|_| {}), (String::new(), 77));
    assert_eq!(run(|posted| posted.doorbell = 0), (String::new(), 0));
}

#[test]
fn each_mistake_is_named_and_touches_nothing() {
    fn control(posted: &mut Posted, flipped: u64) {
        posted.entry[0] ^= flipped;
        posted.doorbell ^= flipped;
    }
    type Mistake = fn(&mut Posted);
    let mistakes: [(&str, Mistake); 11] = [
        ("start of the last entry", |posted| posted.entry[0] ^= 1 << 50),
        ("pair's number", |posted| control(posted, 1 << 8)),
        ("segment count", |posted| control(posted, 7)),
        ("opcode", |posted| control(posted, 2 << 32)),
        ("flags", |posted| posted.entry[1] = 0),
        ("record covers the doorbell", |posted| posted.records[0] -= 1),
        ("only follows completions", |posted| posted.records[1] += 1),
        ("given out", |posted| posted.entry[3] = 0),
        ("right PE and kind", |posted| posted.entry[4] += 1),
        ("within its key's memory", |posted| posted.entry[2] += 1),
        ("length", |posted| posted.entry[4] ^= 8 << 32),
    ];
    for (rule, mistake) in mistakes {
        let (said, target) = run(mistake);
        assert!(said.contains(rule) && target == 0, "{rule}: {said}");
    }
}
