//! The bootstrap's frame parser: any bytes give the same frames however they are cut up, and each
//! frame survives being sent on.
#![no_main]

use farput_rendezvous::frame::{Decoder, Frame, LONGEST_FRAME, LONGEST_GREETING};

/// The frames in `bytes`, and whether the stream was then refused.
fn decode(bytes: &[u8], piece: usize, longest: usize) -> (Vec<Frame>, bool) {
    let mut decoder = Decoder::new(longest);
    let mut frames = Vec::new();
    for piece in bytes.chunks(piece) {
        decoder.feed(piece);
        while let Some(frame) = decoder.next_frame().transpose() {
            let Ok(frame) = frame else { return (frames, true) };
            frames.push(frame);
        }
    }
    (frames, false)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&piece, bytes)) = data.split_first() else { return };
    let longest = if piece % 2 == 0 { LONGEST_GREETING } else { LONGEST_FRAME };
    let whole = decode(bytes, usize::MAX, longest);
    assert_eq!(decode(bytes, usize::from(piece) + 1, longest), whole);
    for frame in whole.0 {
        assert_eq!(decode(&frame.encode(), usize::MAX, longest), (vec![frame], false));
    }
});
