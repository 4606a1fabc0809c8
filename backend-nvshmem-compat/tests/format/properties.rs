//! Any request survives the ring, from any place, and is never taken half written.

use farput_backend_nvshmem_compat::Version;
use farput_backend_nvshmem_compat::wire::{
    Amo, Code, DEFAULT_QUEUE_PAIR, Pair, Position, RING_BYTES, Region, Remote, Request, Transfer,
    frame,
};
use farput_core::{Signal, SignalOp};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::{emit, parse};

fn remote(version: Version) -> impl Strategy<Value = Remote> {
    (0..version.max_pes(), 0..1_u64 << 40, any::<Option<u32>>()).prop_map(
        move |(pe, offset, pair)| {
            let pair = pair.filter(|_| version != Version::V3_4_5);
            Remote { pe, offset, queue_pair: pair.unwrap_or(DEFAULT_QUEUE_PAIR) }
        },
    )
}

fn request(version: Version) -> BoxedStrategy<Request<'static>> {
    let extended = version != Version::V3_4_5;
    let cut = |value: u64, len: usize| value >> (64 - 8 * len);
    let transfer = move || {
        (remote(version), any::<(u64, bool)>(), 0..1_u64 << 48).prop_map(
            move |(remote, (local, marked), len)| Transfer {
                remote,
                local,
                len,
                in_region: marked && extended,
            },
        )
    };
    let amo = (
        remote(version),
        select(Code::ALL),
        select(&[2, 4, 8][..]),
        any::<(u64, u64, u64, bool)>(),
    );
    let common = prop_oneof![
        transfer().prop_map(Request::Put),
        transfer().prop_map(Request::Get),
        transfer().prop_map(Request::G),
        Just(Request::Fence),
        (remote(version), any::<u64>(), select(&[1, 2, 4, 8][..]))
            .prop_map(move |(to, value, len)| Request::P { to, value: cut(value, len), len }),
        amo.prop_map(move |(target, code, len, (operand, comparand, ticket, float))| {
            let (operand, comparand, ticket) =
                (cut(operand, len), cut(comparand, len), cut(ticket, 7));
            Request::Amo(Amo {
                target,
                code,
                float: float && extended,
                len,
                operand,
                comparand,
                ticket,
            })
        }),
    ];
    let pair = any::<(u16, u32)>().prop_map(|(pe, queue_pair)| Pair { pe, queue_pair });
    let pairs = move || prop::collection::vec(pair.clone(), 0..=8).prop_map(|pairs| &*pairs.leak());
    let signal = (0..1_u64 << 40, select(&[SignalOp::Set, SignalOp::Add][..]), any::<u64>());
    let later = prop_oneof![
        (transfer(), signal).prop_map(|(put, (offset, op, value))| Request::PutSignal(
            put,
            Signal { offset, op, value }
        )),
        pairs().prop_map(Request::FencePairs),
        pairs().prop_map(Request::QuietPairs),
        any::<(u64, u64, u32)>().prop_map(|(issuer, id, hints)| Request::RegionEnd(Region {
            issuer,
            id,
            hints
        })),
    ];
    if extended { prop_oneof![common, later].boxed() } else { common.boxed() }
}

fn versioned() -> impl Strategy<Value = (Version, Request<'static>)> {
    select(Version::KNOWN).prop_flat_map(|version| (Just(version), request(version)))
}

/// Near the end of some lap, so that most requests straddle it.
fn counter() -> impl Strategy<Value = u64> {
    (0..4_u64, 0..8_u64).prop_map(|(lap, back)| (lap * RING_BYTES).wrapping_sub(8 * back))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_request_round_trips((version, request) in versioned(), counter in counter()) {
        let words = emit(request, version, counter).unwrap();
        prop_assert_eq!(parse(&words, version, counter), Ok(Some(request)));
    }

    #[test]
    fn a_request_with_a_word_from_the_lap_before_is_not_there_yet(
        (version, request) in versioned(), counter in counter(), late: Index, stale: u64,
    ) {
        let mut words = emit(request, version, counter).unwrap();
        let word = late.get_mut(&mut words);
        *word = stale << 8 | !*word & 1;
        prop_assert_eq!(parse(&words, version, counter), Ok(None));
    }

    #[test]
    fn a_frame_round_trips_once_it_is_whole(
        payload in prop::collection::vec(any::<u8>(), 0..40), counter in counter(), late: Index,
    ) {
        let (start, mut words, mut buffer) = (Position::new(counter), Vec::new(), [9; 42]);
        frame::emit(&payload, start, |word| words.push(word));
        let mut padded = payload.clone();
        padded.resize(7 * payload.len().div_ceil(7).max(1), 0);
        prop_assert_eq!(frame::parse(start, |nth| words[nth as usize], &mut buffer), Ok(Some(&padded[..])));
        *late.get_mut(&mut words) ^= 1;
        prop_assert_eq!(frame::parse(start, |nth| words[nth as usize], &mut buffer), Ok(None));
    }
}
