//! Words that NVSHMEM's own structures and kernels gave, and what is refused.

use farput_backend_nvshmem_compat::Version::{self, V3_4_5, V3_8_0};
use farput_backend_nvshmem_compat::wire::{
    Amo, Code, Pair, Position, Region, Remote, Request, Transfer, frame,
};
use farput_core::{Error, Signal, SignalOp};

use crate::{emit, parse};

fn words(text: &str) -> Vec<u64> {
    text.split(' ').map(|word| u64::from_str_radix(word, 16).unwrap()).collect()
}

fn transfer(pe: usize, offset: u64, local: u64, len: u64) -> Transfer {
    Transfer { remote: Remote::new(pe, offset), local, len, in_region: false }
}

fn p(pe: usize, offset: u64, value: u64, len: usize) -> Request<'static> {
    Request::P { to: Remote::new(pe, offset), value, len }
}

fn amo(pe: usize, offset: u64, code: Code, operand: u64, len: usize) -> Amo {
    Amo {
        target: Remote::new(pe, offset),
        code,
        float: false,
        len,
        operand,
        comparand: 0,
        ticket: 0,
    }
}

fn both_ways(version: Version, vectors: &[(u64, Request<'_>, &str)]) {
    for &(counter, request, text) in vectors {
        assert_eq!(emit(request, version, counter), Ok(words(text)), "{request:x?}");
        assert_eq!(parse(&words(text), version, counter), Ok(Some(request)), "{text}");
    }
}

#[test]
#[rustfmt::skip]
fn the_vectors_of_3_4_5() {
    let put = Request::Put(transfer(0x102, 0x12_3456_789a, 0x7f11_2233_4455, 0x10203));
    let swap = amo(5, 0x3000, Code::CompareSwap, 0xa1a2_a3a4_a5a6_a7a8, 8);
    both_ways(V3_4_5, &[
        (0, put, "123456789a010101 00007f1122334401 0000000102035501 0000000001020001"),
        (0x40_0000, Request::Get(transfer(3, 0x1000, 0x7f00_dead_beef, 0x1000)),
            "0000001000040100 00007f00deadbe00 000000001000ef00 0000000000030000"),
        (0x20, p(1, 0x40, 0x1122_3344_5566_7788, 8), "0000000040020101 5566778800010001 1122334400080001"),
        (0x38, p(7, 0x102, 0xfffe, 2), "0000000102020101 0000fffe00070001 0000000000020001"),
        (0x50, Request::Amo(amo(2, 0x2008, Code::Add, 0xffff_ffff, 4)),
            "0000002008070101 ffffffff00020401 0000000000040001 0000000000000001 0000000000000001"),
        (0x78, Request::Amo(Amo { comparand: 0xb1b2_b3b4_b5b6_b7b8, ticket: 0x80001, ..swap }),
            "0000003000070101 a5a6a7a800051301 a1a2a3a40008b801 b1b2b3b4b5b6b701 0000000008000101"),
        (0xa0, Request::Fence, "0000000000060001"),
        (0x3f_fff0, put, "123456789a010101 00007f1122334401 0000000102035500 0000000001020000"),
        (0x7f_fff8, Request::G(transfer(1, 0x88, 0x7f00_0000_0030, 4)),
            "0000000088050100 00007f0000000001 0000000000043001 0000000000010001"),
        (0, Request::Put(transfer(0x7fff, 0xff_ffff_ffff, u64::MAX, 0xffff_ffff_ffff)),
            "ffffffffff010101 ffffffffffffff01 ffffffffffffff01 000000007fff0001"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_vectors_of_the_extensions() {
    let signal = Signal { offset: 0xab_cdef, op: SignalOp::Add, value: 0x0102_0304_0506_0708 };
    let to = Remote { queue_pair: 5, ..Remote::new(1, 0x40) };
    both_ways(V3_8_0, &[
        (0, Request::PutSignal(transfer(4, 0x5000, 0x7f11_2233_4455, 0x100), signal),
            "0000005000030101 00007f1122334401 0000000001005501 0000000100040001 0000abcdef0a0801 0102030405060701"),
        (0, Request::P { to, value: 0xcafe_f00d, len: 4 },
            "0000000040660101 cafef00d00010001 0000000000040001 0000000500000001"),
        (0, Request::QuietPairs(&[Pair { pe: 3, queue_pair: 5 }]), "00000001006c0001 0000000500036c01"),
        (0, Request::Amo(Amo { float: true, ticket: 2, ..amo(1, 0x10, Code::FetchAdd, 0x3fc0_0000, 4) }),
            "0000000010070101 3fc0000000018e01 0000000000040001 0000000000000001 0000000000000201"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_words_captured_from_a_kernel() {
    both_ways(V3_4_5, &[
        (0, Request::Put(transfer(1, 0x12_3456, 0x7f17_6080_0040, 0x1122)),
            "0000123456010101 00007f1760800001 0000000011224001 0000000000010001"),
        (0x20, p(1, 0x80, 0x1122_3344_5566_7788, 8), "0000000080020101 5566778800010001 1122334400080001"),
        (0x38, Request::Amo(amo(1, 0x100, Code::Add, 0xa1a2_a3a4_b1b2_b3b4, 8)),
            "0000000100070101 b1b2b3b400010401 a1a2a3a400080001 0000000000000001 0000000000000001"),
        (0x60, Request::Fence, "0000000000060001"),
    ]);
}

/// These are worked out from the layouts in the headers of 3.8.0.
#[test]
#[rustfmt::skip]
fn regions_and_fences_of_queue_pairs() {
    let region = Region { issuer: 0x0807_0605_0403_0201, id: 0x1817_1615_1413_1211, hints: 0x2423_2221 };
    both_ways(V3_8_0, &[
        (0, Request::Get(Transfer { in_region: true, ..transfer(2, 0x10, 0x7f00, 8) }),
            "0000000010048101 0000000000007f01 0000000000080001 0000000100020001"),
        (0, Request::RegionEnd(region),
            "0000000000098001 0706050403020101 1615141312110801 0024232221181701 0000000000000001"),
        (0, Request::FencePairs(&[Pair { pe: 3, queue_pair: 5 }, Pair { pe: 0x8000, queue_pair: 1 }]),
            "00000002006a0001 0000000500036a01 0000000180006a01"),
    ]);
    assert_eq!(Region::place(0x40_0010), 0x40_0040);
}

#[test]
fn a_frame_has_seven_bytes_to_a_word() {
    let (start, mut made) = (Position::new(0x3f_fff8), Vec::new());
    frame::emit(&[1, 2, 3, 4, 5, 6, 7, 8, 9], start, |word| made.push(word));
    assert_eq!(made, words("0706050403020111 0000000000090800"));
    let load = |nth: u64| made[nth as usize];
    assert_eq!(
        frame::parse(start, load, &mut [0; 13]),
        Err(Error::OutOfBounds { need: 14, len: 13 })
    );
}

#[test]
fn a_field_that_is_too_wide_is_an_error() {
    let add = amo(0, 0, Code::Add, 0, 4);
    let signal = Signal { offset: 1 << 40, op: SignalOp::Set, value: 0 };
    for (request, says) in [
        (Request::Put(transfer(0, 1 << 40, 0, 1)), "an offset"),
        (Request::Get(transfer(0, 0, 0, 1 << 48)), "bytes in one transfer"),
        (Request::G(transfer(1 << 15, 0, 0, 1)), "no PE 32768"),
        (Request::PutSignal(transfer(0, 0, 0, 1), signal), "a signal's offset"),
        (p(0, 0, 0x100, 1), "an inline value"),
        (p(0, 0, 0, 3), "1, 2, 4 or 8"),
        (Request::Amo(Amo { operand: 1 << 32, ..add }), "operand"),
        (Request::Amo(Amo { comparand: 1 << 32, ..add }), "comparand"),
        (Request::Amo(Amo { ticket: 1 << 56, ..add }), "ticket"),
        (Request::Amo(Amo { len: 1, ..add }), "2, 4 or 8"),
    ] {
        let message = emit(request, V3_8_0, 0).unwrap_err().to_string();
        assert!(message.contains(says), "{message}");
    }
    assert!(emit(p(0xffff, 0, 0, 1), V3_4_5, 0).is_ok());
    assert_eq!(
        emit(p(1 << 16, 0, 0, 1), V3_4_5, 0),
        Err(Error::BadPe { pe: 1 << 16, size: 1 << 16 })
    );
}

#[test]
fn the_older_version_refuses_the_extensions_both_ways() {
    let paired = Remote { queue_pair: 2, ..Remote::new(0, 0) };
    for request in [
        Request::PutSignal(transfer(0, 0, 0, 1), Signal { offset: 0, op: SignalOp::Set, value: 0 }),
        Request::P { to: paired, value: 0, len: 8 },
        Request::Amo(Amo { float: true, ..amo(0, 0, Code::Add, 0, 4) }),
        Request::FencePairs(&[]),
        Request::QuietPairs(&[]),
        Request::RegionEnd(Region { issuer: 1, id: 1, hints: 1 }),
    ] {
        assert!(matches!(emit(request, V3_4_5, 0), Err(Error::Unsupported { .. })), "{request:?}");
        assert!(parse(&emit(request, V3_8_0, 0).unwrap(), V3_4_5, 0).is_err(), "{request:?}");
    }
}

#[test]
fn words_that_are_no_request_are_an_error() {
    for (text, says) in [
        ("0000000000000001", "opcode 0"),
        ("0000000000080001", "opcode 8"),
        ("0000000000640001", "opcode 100"),
        ("00000000006d0001", "opcode 109"),
        ("0000000000020101 0000000000000011", "flag byte"),
        ("0000000000020101 0000000000000001 0000000000030001", "1, 2, 4 or 8"),
        ("0000000000020101 0000000080000001 0000000000080001", "no PE 32768"),
        ("0000000000070101 0000000000000b01 0000000000080001 01 01", "atomic's code"),
        ("0000000000070101 0000000000001401 0000000000080001 01 01", "atomic's code"),
        ("0000000000030101 01 01 01 0000000000040001 01", "NVSHMEM_SIGNAL_SET"),
        ("7fffffff006c0001", "queue pairs in one fence or quiet"),
    ] {
        let message = parse(&words(text), V3_8_0, 0).unwrap_err().to_string();
        assert!(message.contains(says), "{text}: {message}");
    }
}
