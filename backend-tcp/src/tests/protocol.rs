//! A requester and a responder, with no socket between them.

use std::io::{self, ErrorKind};
use std::ptr::NonNull;

use farput_core::{Atomic, AtomicOp, Operation, Transfer, Width};

use crate::limits::*;
use crate::pipe::{Pipe, Target};
use crate::requester::Requester;
use crate::responder::Responder;
use crate::wire::{Action, Refusal, Reply, Request};

const LEN: usize = 128 << 10;
const OWNER: u64 = 7;

struct Connection {
    requester: Requester,
    responder: Responder,
    origin: Pipe,
    far_end: Pipe,
    target: Target,
    last: u64,
}

impl Connection {
    fn new() -> Self {
        let (requester, responder, origin, far_end) = Default::default();
        Self { requester, responder, origin, far_end, target: Target::new(LEN), last: 0 }
    }

    /// Queues a transfer at `within` the segment, and says whether there was room.
    fn push(&mut self, within: usize, transfer: Transfer) -> bool {
        let offset = self.target.segment.start + within as u64;
        let operation = Operation::new(1, offset, transfer, self.last + 1);
        // SAFETY: each test keeps its buffers until they are done or released.
        let number = unsafe { self.requester.push(&operation, OWNER) };
        number.inspect(|&number| self.last = number).is_some()
    }

    /// Lets up to `bytes` go each way.
    fn exchange(&mut self, bytes: usize) {
        (self.origin.room, self.far_end.room) = (bytes, bytes);
        self.requester.send(&mut self.origin).unwrap();
        self.far_end.arrived.extend(self.origin.sent.drain(..));
        self.responder.serve(&mut self.far_end, &self.target.segments).unwrap();
        self.origin.arrived.extend(self.far_end.sent.drain(..));
        self.requester.receive(&mut self.origin).unwrap();
    }

    fn complete(&mut self) {
        (0..8).for_each(|_| self.exchange(usize::MAX));
        assert_eq!(self.requester.done(), self.last);
    }

    fn serve_words(&mut self, words: &[u64]) -> io::Result<()> {
        self.far_end.arrived.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        self.responder.serve(&mut self.far_end, &self.target.segments)
    }
}

fn put(data: &[u8]) -> Transfer {
    Transfer::Put { source: NonNull::from(data).cast(), len: data.len() }
}

fn get(into: &mut [u8]) -> Transfer {
    Transfer::Get { len: into.len(), destination: NonNull::from(into).cast() }
}

#[test]
fn the_bytes_on_the_wire_are_pinned() {
    let swap = Atomic::new(AtomicOp::CompareSwap, Width::Bits64, 5).expecting(6);
    for (action, words) in [
        (Action::Store { value: 0xabcd, len: 2 }, &[0x0800_0000_1000_0711_u64, 0xabcd][..]),
        (Action::Put { len: 3 }, &[0x0800_0000_1000_0702, 3]),
        (Action::Get { len: 1 << 20 }, &[0x0800_0000_1000_0703, 1 << 20]),
        (Action::Atomic { atomic: swap, fetches: true }, &[0x0800_0000_1000_07d4, 5, 6]),
    ] {
        let (request, mut bytes) = (Request { tag: 7, offset: 1 << 35 | 16, action }, Vec::new());
        request.emit(&mut bytes);
        assert_eq!(bytes, words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        assert_eq!(Request::parse(&bytes).unwrap(), Some((request, bytes.len())));
        assert_eq!(Request::parse(&bytes[..bytes.len() - 1]).unwrap(), None);
    }
    for (reply, words) in [
        (Reply::Done { number: 9 }, &[0x901_u64][..]),
        (Reply::Data { number: 9 }, &[0x902]),
        (Reply::Refused(Refusal { number: 9, tag: 7, offset: 16, len: 3 }), &[0x903, 0x10_0007, 3]),
    ] {
        let mut bytes = Vec::new();
        reply.emit(&mut bytes);
        assert_eq!(bytes, words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        assert_eq!(Reply::parse(&bytes).unwrap(), Some((reply, bytes.len())));
        assert_eq!(Reply::parse(&bytes[..bytes.len() - 1]).unwrap(), None);
    }
}

#[test]
fn operations_act_in_order_however_the_stream_is_cut_up() {
    for seed in 0..12 {
        let (mut random, mut connection) = (fastrand::Rng::with_seed(seed), Connection::new());
        let (mut model, mut buffers) = (vec![0_u8; LEN], Vec::new());
        for _ in 0..60 {
            let most = [8, 300, 3 * LARGEST_COPIED][random.usize(..3)];
            let (len, word) = (random.usize(1..=most), 8 * random.usize(..LEN / 8));
            let (at, value) = (random.usize(..=LEN - len), random.u64(..));
            let old = u64::from_ne_bytes(*model[word..].first_chunk().unwrap());
            let mut buffer = vec![0; len.max(8)];
            random.fill(&mut buffer);
            let (place, transfer, expected) = match random.u8(..4) {
                0 => {
                    model[at..][..len].copy_from_slice(&buffer[..len]);
                    (at, put(&buffer[..len]), buffer[..len].to_vec())
                }
                1 => (at, get(&mut buffer[..len]), model[at..][..len].to_vec()),
                2 => {
                    model[word..][..8].copy_from_slice(&value.to_ne_bytes());
                    (word, Transfer::Store { value, len: 8 }, Vec::new())
                }
                _ => {
                    let op = AtomicOp::ALL[random.usize(..7)];
                    let atomic = Atomic::new(op, Width::Bits64, value).expecting(old);
                    model[word..][..8].copy_from_slice(&atomic.apply(old).to_ne_bytes());
                    let result = NonNull::new(buffer.as_mut_ptr());
                    (word, Transfer::Atomic { atomic, result }, old.to_ne_bytes().to_vec())
                }
            };
            while !connection.push(place, transfer) {
                connection.exchange(LARGEST_COPIED);
            }
            buffers.push((buffer, expected));
            for _ in 0..random.u8(..4) {
                connection.exchange([1, 7, 19, 5000, 40_000][random.usize(..5)]);
            }
        }
        connection.complete();
        assert!(connection.target.bytes() == model, "seed {seed}");
        assert!(buffers.iter().all(|(buffer, expected)| buffer.starts_with(expected)), "{seed}");
        assert!(!connection.requester.borrows(OWNER, u64::MAX));
    }
}

#[test]
fn a_request_outside_the_segment_is_refused_and_the_next_is_served() {
    let (data, mut into) = (vec![1; 2 * LARGEST_COPIED], vec![9; 2 * LARGEST_COPIED]);
    let atomic = Atomic::new(AtomicOp::Or, Width::Bits32, 1);
    for (within, transfer) in [
        (LEN, Transfer::Store { value: 1, len: 1 }),
        (LEN, Transfer::Atomic { atomic, result: NonNull::new(into.as_mut_ptr()) }),
        (LEN - 4, put(&data[..5])),
        (LEN - 4, put(&data)),
        (LEN - 4, get(&mut into[..5])),
        (LEN - 4, get(&mut into)),
        (1 << 35, put(&data)),
    ] {
        let mut connection = Connection::new();
        assert!(connection.push(within, transfer) && connection.push(0, put(&[5])));
        connection.complete();
        let (offset, len) = ((1 << 35) + within as u64, transfer.bytes() as u64);
        let refusal = Refusal { number: 1, tag: OWNER as u16, offset, len };
        assert_eq!(connection.requester.refusal(OWNER, 1), Some(&refusal));
        assert_eq!(connection.requester.refusal(OWNER + 1, 1), None);
        assert_eq!(connection.target.bytes().iter().map(|&b| u32::from(b)).sum::<u32>(), 5);
    }
    assert!(into.iter().all(|&byte| byte == 9));
}

#[test]
fn a_malformed_request_ends_the_connection_and_touches_nothing() {
    let at = |within: u64| ((1 << 35) + within) << 24;
    for words in [
        [at(0), 8],
        [at(0) | 5, 8],
        [at(0) | 0x19, 1],
        [at(4) | 0x41, 1],
        [at(0) | 2, 0],
        [at(0) | 2, LARGEST_TRANSFER as u64 + 1],
        [at(0) | 3, u64::MAX],
        [at(4) | 0x5c, 1],
        [at(0) | 0x0a, 1],
    ] {
        let mut connection = Connection::new();
        let error = connection.serve_words(&words).expect_err(&format!("{words:x?}"));
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert!(connection.target.bytes().iter().all(|&byte| byte == 0));
    }
}

#[test]
fn a_reply_that_matches_no_request_ends_the_connection() {
    let (data, mut into) = (vec![1; 2 * LARGEST_COPIED], [0; 8]);
    for (transfer, reply) in [
        (put(&data[..8]), Reply::Done { number: 2 }),
        (put(&data[..8]), Reply::Data { number: 1 }),
        (put(&data[..8]), Reply::Refused(Refusal { number: 2, tag: 0, offset: 0, len: 0 })),
        // These two would have the caller free a buffer that is still in use.
        (put(&data), Reply::Done { number: 1 }),
        (get(&mut into), Reply::Done { number: 1 }),
    ] {
        let (mut connection, mut bytes) = (Connection::new(), Vec::new());
        connection.push(0, transfer);
        connection.origin.room = 100;
        connection.requester.send(&mut connection.origin).unwrap();
        reply.emit(&mut bytes);
        connection.origin.arrived.extend(bytes);
        let error = connection.requester.receive(&mut connection.origin).unwrap_err();
        assert_eq!((error.kind(), connection.requester.done()), (ErrorKind::InvalidData, 0));
    }
}

#[test]
fn a_segment_that_is_detached_in_the_middle_of_a_transfer_is_touched_no_more() {
    let (data, mut into) = (vec![1; LEN], vec![9; LEN]);
    for (transfer, is_put) in [(put(&data), true), (get(&mut into), false)] {
        let mut connection = Connection::new();
        connection.push(0, put(&data[..LEN * usize::from(!is_put) + usize::from(is_put)]));
        connection.complete();
        connection.push(0, transfer);
        connection.exchange(LEN / 2);
        let before = connection.target.bytes();
        connection.target.segments.detach(&connection.target.segment);
        connection.complete();
        assert!(connection.target.bytes() == before && before[LEN / 4] == 1);
        assert_eq!(connection.requester.refusal(OWNER, 1).map(|refusal| refusal.number), Some(2));
    }
    assert_eq!((into[LEN / 4], into[LEN - 1]), (1, 0));
}

#[test]
fn a_released_put_still_delivers_and_a_released_get_is_discarded() {
    let (mut connection, mut data, mut into) = (Connection::new(), vec![1; LEN], vec![9; LEN]);
    assert!(connection.push(0, put(&data)) && connection.push(0, get(&mut into)));
    connection.exchange(LEN / 2);
    connection.requester.release(OWNER + 1, &(0..usize::MAX));
    assert!(connection.requester.borrows(OWNER, 1));
    connection.requester.release(OWNER, &(data.as_ptr().addr()..data.as_ptr().addr() + 1));
    assert!(!connection.requester.borrows(OWNER, 1) && connection.requester.borrows(OWNER, 2));
    data.fill(2);
    connection.requester.release(OWNER, &(0..usize::MAX));
    connection.complete();
    assert!(connection.target.bytes() == vec![1; LEN] && into == vec![9; LEN]);
}

#[test]
fn both_ends_keep_to_their_limits() {
    let (data, mut into) = (vec![1; LEN], [0; 8]);
    let fill = |transfer| {
        let mut connection = Connection::new();
        (0..).take_while(|_| connection.push(0, transfer)).count()
    };
    assert_eq!((fill(put(&data)), fill(get(&mut into))), (QUEUED_PUTS, FETCHES));
    assert!((SEND_BUFFER / 2..SEND_BUFFER).contains(&(fill(put(&data[..1000])) * 1016)));

    // The store comes after more gets than the replies have room for, and nobody reads those.
    let (mut connection, first) = (Connection::new(), 1 << 59);
    let gets = [first | 3, LARGEST_COPIED as u64].repeat(SEND_BUFFER / LARGEST_COPIED);
    connection.serve_words(&[&gets[..], &[first | 0x09, 5]].concat()).unwrap();
    assert_eq!(connection.target.bytes()[0], 0);
    connection.far_end.room = usize::MAX;
    connection.serve_words(&[]).unwrap();
    assert_eq!(connection.target.bytes()[0], 5);
}
