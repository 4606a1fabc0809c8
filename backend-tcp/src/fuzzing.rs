//! What the fuzz target `tcp` does with each input.

use std::ptr::NonNull;

use farput_core::{Operation, Transfer};

use crate::pipe::{Pipe, Target};
use crate::requester::Requester;
use crate::responder::Responder;

/// The segment's bytes after these requests, and whether they were malformed.
fn serve(bytes: &[u8], piece: usize) -> (Vec<u8>, bool) {
    let (target, mut responder) = (Target::new(512), Responder::default());
    let mut pipe = Pipe { room: usize::MAX, ..Pipe::default() };
    let is_malformed = bytes.chunks(piece).any(|piece| {
        pipe.arrived.extend(piece);
        responder.serve(&mut pipe, &target.segments).is_err()
    });
    (target.bytes(), is_malformed)
}

/// The buffers of three gets after these replies, how many are done, and whether they were malformed.
fn receive(bytes: &[u8], piece: usize) -> (Vec<u8>, u64, bool) {
    let (buffers, mut requester) = (Target::new(64), Requester::default());
    let start: NonNull<u8> = buffers.segment.region.host.unwrap();
    for (ticket, (at, len)) in (1..).zip([(0, 8), (8, 3), (11, 53)]) {
        // SAFETY: the buffers lie within the segment, which outlasts the requester.
        unsafe {
            let transfer = Transfer::Get { destination: start.add(at), len };
            requester.push(&Operation::new(0, 0, transfer, ticket), 0).unwrap();
        }
    }
    let mut pipe = Pipe { room: usize::MAX, ..Pipe::default() };
    requester.send(&mut pipe).unwrap();
    let is_malformed = bytes.chunks(piece).any(|piece| {
        pipe.arrived.extend(piece);
        requester.receive(&mut pipe).is_err()
    });
    assert!(requester.done() <= 3 && !requester.borrows(0, requester.done()));
    (buffers.bytes(), requester.done(), is_malformed)
}

/// Gives any bytes to both ends of a connection. As requests they must stay within the segment, and
/// as replies within the open requests' buffers. How they are cut up must make no difference.
pub fn check(input: &[u8]) {
    let Some((&piece, bytes)) = input.split_first() else { return };
    let piece = usize::from(piece) + 1;
    assert_eq!(serve(bytes, piece), serve(bytes, usize::MAX));
    assert_eq!(receive(bytes, piece), receive(bytes, usize::MAX));
}
