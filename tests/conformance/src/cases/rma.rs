//! Puts and gets move exactly the bytes that they name.

use std::any::type_name;
use std::fmt::Debug;

use farput_core::{Error, Scalar, SignalOp};

use crate::trial::{CaseResult, Trial, expect_error, pattern};

cases! { "rma":
    every_pe_reaches_every_pe,
    scalars_leave_their_neighbours_alone,
    puts_of_many_sizes_and_alignments,
    gets_of_many_sizes_and_alignments,
    a_large_put_and_get,
    a_source_can_be_reused_on_return,
    a_get_sees_the_latest_data,
    many_puts_in_flight,
    many_gets_in_flight,
    strides_skip_what_lies_between,
    the_local_side_can_be_symmetric,
    empty_transfers_do_nothing,
    bad_arguments_are_refused,
    an_address_leads_to_its_pe,
}

fn every_pe_reaches_every_pe(t: &Trial<'_>) -> CaseResult {
    let (stored, put) = (t.zeros::<u64>(t.pes)?, t.zeros::<[u32; 3]>(t.pes)?);
    let name = t.filled_with(&[t.me as u64 + 1])?;
    let letter = |from: usize, to: usize| (from * t.pes + to + 1) as u32;
    t.barrier()?;
    for pe in 0..t.pes {
        t.ctx.p(stored.at(t.me), letter(t.me, pe).into(), pe)?;
        t.ctx.put(put.slice(t.me..)?, &[[letter(t.me, pe); 3]], pe)?;
        t.expect_eq(format_args!("g from PE {pe}"), t.ctx.g(name.at(0), pe)?, pe as u64 + 1);
    }
    t.barrier()?;
    let letters = (0..t.pes).map(|from| letter(from, t.me));
    t.expect_holds("p", stored, &letters.clone().map(u64::from).collect::<Vec<_>>())?;
    t.expect_holds("put", put, &letters.map(|letter| [letter; 3]).collect::<Vec<_>>())
}

fn scalars_leave_their_neighbours_alone(t: &Trial<'_>) -> CaseResult {
    fn of<T: Scalar + Debug>(t: &Trial<'_>, around: T, value: T) -> CaseResult {
        let array = t.filled_with(&[around; 9])?;
        t.barrier()?;
        t.ctx.p(array.at(1), value, t.next())?;
        t.ctx.p(array.at(6), value, t.next())?;
        t.barrier()?;
        let want: [T; 9] = std::array::from_fn(|at| if at % 5 == 1 { value } else { around });
        t.expect_holds(format_args!("p of {}", type_name::<T>()), array, &want)?;
        let got = [t.ctx.g(array.at(1), t.next())?, t.ctx.g(array.at(2), t.next())?];
        t.expect_eq(format_args!("g of {}", type_name::<T>()), got, [value, around]);
        Ok(())
    }
    of(t, 0x5a_u8, 0xc3)?;
    of(t, 0x5a5a_i16, -0x1234)?;
    of(t, 0x5a5a_5a5a_u32, 0xfedc_ba98)?;
    of(t, -1_i64, i64::MIN + 0x0123_4567_89ab_cdef)?;
    of(t, u64::MAX, 0)?;
    of(t, 1.1_f32, -2.3e-20)?;
    of(t, 1.1_f64, -2.3e200)
}

/// Returns `(start, len)` ranges with gaps between them, and their total size. The lengths are close
/// to the sizes at which transports change method, and to the declared limit.
fn places(t: &Trial<'_>) -> (Vec<(usize, usize)>, usize) {
    let most = t.capped_size(if t.quick { 9000 } else { 140_000 });
    let limit = t.ctx.world().capabilities().max_transfer.min(most);
    let edges = (1..18).map(|bits| 1 << bits).chain([limit, 2 * limit]);
    let lens = edges.flat_map(|edge: usize| [edge - 1, edge, edge + 1]).filter(|&len| len <= most);
    let mut end = 0_usize;
    let place = |(nth, len): (usize, usize)| {
        let start = end.next_multiple_of(8) + 8 + nth % 8;
        end = start + len;
        (start, len)
    };
    (lens.enumerate().map(place).collect(), end + 8)
}

/// `data` at `places`, and zeros between them.
fn only_at(places: &[(usize, usize)], data: &[u8]) -> Vec<u8> {
    let mut image = vec![0; data.len()];
    for &(start, len) in places {
        image[start..][..len].copy_from_slice(&data[start..][..len]);
    }
    image
}

fn puts_of_many_sizes_and_alignments(t: &Trial<'_>) -> CaseResult {
    let (places, room) = places(t);
    let (array, data) = (t.zeros::<u8>(room)?, pattern(t.me, room + 3));
    for &(start, len) in &places {
        t.ctx.put_bytes(array, start, &data[start + 3..][..len], t.next())?;
    }
    t.barrier()?;
    t.expect_holds("puts", array, &only_at(&places, &pattern(t.previous(), room + 3)[3..]))
}

fn gets_of_many_sizes_and_alignments(t: &Trial<'_>) -> CaseResult {
    let (places, room) = places(t);
    let (array, mut got) = (t.filled_with(&pattern(t.me, room + 3))?, vec![0; room]);
    let theirs = &pattern(t.next(), room + 3)[3..];
    t.barrier()?;
    for &(start, len) in &places {
        t.ctx.get_bytes(&mut got[start..][..len], array, start + 3, t.next())?;
        t.expect_all("a get, on return", &got[start..][..len], &theirs[start..][..len]);
    }
    t.expect_all("gets", &got, &only_at(&places, theirs));
    Ok(())
}

fn a_large_put_and_get(t: &Trial<'_>) -> CaseResult {
    let len = t.capped_size(if t.quick { 200_000 } else { 5_000_000 }) + 3;
    let (array, data) = (t.zeros::<u8>(len)?, pattern(t.me, len));
    t.ctx.put(array, &data, t.next())?;
    t.barrier()?;
    t.expect_holds("the put", array, &pattern(t.previous(), len))?;
    let mut got = vec![0; len];
    t.ctx.get(&mut got, array, t.next())?;
    t.expect_all("the get", &got, &data);
    Ok(())
}

fn a_source_can_be_reused_on_return(t: &Trial<'_>) -> CaseResult {
    for len in [8, 100, t.capped_size(5000), t.capped_size(if t.quick { 9000 } else { 40_000 })] {
        let (array, mut source) = (t.zeros::<u8>(len * t.rounds())?, vec![0; len]);
        for (nth, piece) in pattern(t.me, array.len()).chunks(len).enumerate() {
            source.copy_from_slice(piece);
            t.ctx.put(array.slice(nth * len..)?, &source, t.next())?;
            source.fill(0);
        }
        t.barrier()?;
        let what = format!("puts of {len} bytes whose source was then wiped");
        t.expect_holds(what, array, &pattern(t.previous(), array.len()))?;
    }
    Ok(())
}

fn a_get_sees_the_latest_data(t: &Trial<'_>) -> CaseResult {
    let (array, mut got) = (t.zeros::<usize>(4)?, [0; 4]);
    for round in 1..=4 {
        t.ctx.write(array, &[round; 4])?;
        t.barrier()?;
        t.ctx.get(&mut got, array, t.next())?;
        t.expect_eq("a repeated get", got, [round; 4]);
        t.barrier()?;
    }
    Ok(())
}

/// More operations than a queue usually holds, so that a transport has to say "busy".
fn more_than_a_queue(t: &Trial<'_>) -> usize {
    if t.quick { 300 } else { 3000 }
}

fn many_puts_in_flight(t: &Trial<'_>) -> CaseResult {
    let (array, scalars) =
        (t.zeros::<u8>(24 * more_than_a_queue(t))?, t.zeros::<usize>(more_than_a_queue(t))?);
    let data = pattern(t.me, array.len());
    t.ctx.batch(|batch| {
        data.chunks(24).enumerate().try_for_each(|(nth, piece)| {
            batch.put(array.slice(24 * nth..)?, piece, t.next())?;
            t.ctx.p(scalars.at(nth), nth + 1, t.next())
        })
    })?;
    t.ctx.sync_all()?;
    t.expect_holds("non-blocking puts", array, &pattern(t.previous(), array.len()))?;
    t.expect_holds("scalar puts", scalars, &(1..=more_than_a_queue(t)).collect::<Vec<_>>())
}

fn many_gets_in_flight(t: &Trial<'_>) -> CaseResult {
    let array = t.filled_with(&pattern(t.me, 24 * more_than_a_queue(t)))?;
    let mut got = vec![0; array.len()];
    t.barrier()?;
    t.ctx.batch(|batch| {
        let mut pieces = got.chunks_mut(24).enumerate();
        pieces.try_for_each(|(nth, piece)| batch.get(piece, array.slice(24 * nth..)?, t.next()))
    })?;
    t.expect_all("non-blocking gets", &got, &pattern(t.next(), array.len()));
    Ok(())
}

fn strides_skip_what_lies_between(t: &Trial<'_>) -> CaseResult {
    let array = t.zeros::<u16>(11)?;
    t.ctx.put_strided(array, 3, &[1, 9, 2, 9, 3, 9, 4], 2, 4, t.next())?;
    t.barrier()?;
    t.expect_holds("a strided put", array, &[1, 0, 0, 2, 0, 0, 3, 0, 0, 4, 0])?;
    let mut got = [7; 6];
    t.ctx.get_strided(&mut got, 2, array.slice(3..)?, 3, 3, t.next())?;
    t.expect_eq("a strided get", got, [2, 7, 3, 7, 4, 7]);
    Ok(())
}

fn the_local_side_can_be_symmetric(t: &Trial<'_>) -> CaseResult {
    let len = t.capped_size(9001);
    let (mine, put, got) = (t.filled_with(&pattern(t.me, len))?, t.zeros(len)?, t.zeros(len)?);
    let (first, second) = (mine.slice(..len / 2)?, mine.slice(len / 2..)?);
    t.ctx.put_from(put, first, t.next())?;
    t.ctx.batch(|batch| batch.put_from(put.slice(len / 2..)?, second, t.next()))?;
    t.barrier()?;
    t.ctx.get_into(got.slice(..len / 2)?, first, t.next())?;
    t.ctx.batch(|batch| batch.get_into(got.slice(len / 2..)?, second, t.next()))?;
    t.expect_holds("put_from", put, &pattern(t.previous(), len))?;
    t.expect_holds("get_into", got, &pattern(t.next(), len))
}

fn empty_transfers_do_nothing(t: &Trial<'_>) -> CaseResult {
    let (array, signal) = (t.filled_with(&[7_u64; 2])?, t.zeros::<u64>(1)?);
    t.barrier()?;
    t.ctx.put(array, &[], t.next())?;
    t.ctx.get(&mut [], array.slice(2..)?, t.next())?;
    t.ctx.put_strided(array, 5, &[], 5, 0, t.next())?;
    t.ctx.put_signal(array, &[], signal.at(0), SignalOp::Set, 3, t.next())?;
    t.barrier()?;
    t.expect_holds("the array", array, &[7; 2])?;
    t.expect_holds("the signal of an empty put", signal, &[3])
}

fn bad_arguments_are_refused(t: &Trial<'_>) -> CaseResult {
    let (ctx, whole, pe) = (t.ctx, t.zeros::<u64>(8)?, t.next());
    let array = whole.slice(..4)?;
    for bad in [t.pes, 1 << 16, usize::MAX] {
        expect_error!(t, ctx.p(array.at(0), 1, bad), Error::BadPe { .. });
        expect_error!(t, ctx.g(array.at(0), bad), Error::BadPe { .. });
        expect_error!(t, ctx.put(array, &[1], bad), Error::BadPe { .. });
        expect_error!(t, ctx.fetch_add(array.at(0), 1, bad), Error::BadPe { .. });
        expect_error!(t, ctx.put_strided(array, 1, &[1], 1, 1, bad), Error::BadPe { .. });
        expect_error!(t, ctx.quiet_pe(bad), Error::BadPe { .. });
    }
    expect_error!(t, ctx.p(array.at(4), 1, pe), Error::OutOfBounds { need: 5, len: 4 });
    expect_error!(t, ctx.inc(array.at(usize::MAX), pe), Error::OutOfBounds { .. });
    expect_error!(t, ctx.put(array, &[1; 5], pe), Error::OutOfBounds { need: 5, len: 4 });
    expect_error!(t, ctx.get(&mut [0; 5], array, pe), Error::OutOfBounds { need: 5, len: 4 });
    expect_error!(t, ctx.put_bytes(array, 31, &[1; 2], pe), Error::OutOfBounds { .. });
    expect_error!(t, ctx.put_strided(array, 2, &[1; 3], 1, 3, pe), Error::OutOfBounds { .. });
    expect_error!(
        t,
        ctx.put_strided(array, 1, &[1; 3], usize::MAX, 3, pe),
        Error::OutOfBounds { .. }
    );
    expect_error!(t, ctx.put_strided(array, 0, &[1; 3], 1, 3, pe), Error::Invalid { .. });
    expect_error!(
        t,
        ctx.put_signal(array, &[1], array.at(4), SignalOp::Set, 1, pe),
        Error::OutOfBounds { .. }
    );
    t.barrier()?;
    t.expect_holds("memory after refused calls", whole, &[0; 8])
}

fn an_address_leads_to_its_pe(t: &Trial<'_>) -> CaseResult {
    let (array, shared) = (t.filled_with(&[t.me + 1])?, t.ctx.team_shared());
    t.barrier()?;
    for pe in 0..t.pes {
        let address = t.ctx.address(array, pe)?;
        let seen = address.map(|address| {
            // SAFETY: the word is mapped and aligned, and nobody writes it until the next barrier.
            unsafe { address.read() }
        });
        // A heap that the CPU cannot reach has no address, even on its own PE.
        let mapped = shared.rank_of(pe).is_some() && t.ctx.world().mapped_heap(pe).is_some();
        t.expect_eq(format_args!("a load from PE {pe}"), seen, mapped.then_some(pe + 1));
    }
    Ok(())
}
