//! The calls that are timed in each mode. Experts return their rows as they are.

use anyhow::{Result, ensure};
use farput::bf16;
use farput_ep::{Address, Combine, Dispatch, Format, Layout, Plan};
use farput_ep::{LowLatencyCombine, LowLatencyDispatch};

use crate::rank::{Moves, Rank};

/// A call's name, its microseconds, and those of its floor and of the bus.
pub type Timing = (&'static str, f64, [f64; 2]);

/// For each of this PE's tokens, the places that it goes to, and its row in each. `places` gives the
/// experts or the PEs of a token's choices.
fn rows_of(rank: &Rank<'_>, places: impl Fn(&[i64]) -> Vec<usize>) -> Vec<Vec<(usize, usize)>> {
    let mut counts = vec![0; rank.case.experts];
    let mut next = |place: usize| {
        counts[place] += 1;
        (place, counts[place] - 1)
    };
    let mut of_pe = |pe| -> Vec<_> {
        rank.case
            .choices(pe)
            .iter()
            .map(|token| places(token).into_iter().map(&mut next).collect())
            .collect()
    };
    (0..=rank.buffer.rank()).map(&mut of_pe).last().expect("there is this PE")
}

/// The floor's moves between this PE's tokens at `own`, and the rows at `row(place, number)`.
fn moves(
    rows: &[Vec<(usize, usize)>],
    own: (Address, usize),
    row: impl Fn(usize, usize) -> Address,
) -> Moves {
    let of_token = |(token, rows): (usize, &Vec<_>)| {
        (
            vec![own.0 + (token * own.1) as u64],
            rows.iter().map(|&(place, nth)| row(place, nth)).collect(),
        )
    };
    rows.iter().enumerate().map(of_token).collect()
}

fn reversed(moves: Moves) -> Moves {
    moves.into_iter().map(|(from, to)| (to, from)).collect()
}

pub fn low_latency(rank: &Rank<'_>) -> Result<Vec<Timing>> {
    let (case, buffer, stream) = (rank.case, &rank.buffer, rank.stream());
    let (shape, tokens, top_k, hidden) = (case.shape(), case.tokens, case.top_k, case.hidden);
    let (local, room) = (case.experts / case.pes, case.pes * shape.max_tokens);
    let mut dispatch = LowLatencyDispatch {
        shape,
        format: Format::Fp8,
        tokens,
        top_k,
        x: rank.own_tokens()?,
        choices: rank.input(&case.choices(buffer.rank()).concat())?,
        rows: rank.array::<bf16>(local * room * hidden),
        scales: rank.array::<f32>(local * room * hidden / 128),
        counts: rank.array::<i32>(local),
        source_tokens: rank.array::<i32>(local * room),
        source_ranges: rank.array::<i64>(local * case.pes),
        handle: rank.array::<u32>(shape.handle_words(case.pes, top_k)),
        ..Default::default()
    };
    let combine = LowLatencyCombine {
        shape,
        tokens,
        top_k,
        rows: dispatch.rows,
        choices: dispatch.choices,
        weights: rank.input(&vec![0.25_f32; tokens * top_k])?,
        handle: dispatch.handle,
        combined: rank.array::<bf16>(tokens * hidden),
        wait_cycles: 0,
    };
    let rows = rows_of(rank, |choices| choices.iter().map(|&expert| expert as usize).collect());
    let arrays = rank.everyones(dispatch.rows)?;
    let moves = |own, bytes: usize| {
        let row =
            |e: usize, nth: usize| arrays[e / local] + ((e % local * room + nth) * bytes) as u64;
        moves(&rows, (own, 2 * hidden), row)
    };
    let mut timings = Vec::new();
    // SAFETY: the arrays have these shapes, and timing waits for the kernels.
    unsafe {
        let floor = rank.time_floor(&moves(dispatch.x, hidden), hidden, 2, false)?;
        timings.push((
            "FP8 dispatch",
            rank.time(|| buffer.low_latency_dispatch(&dispatch, stream))?,
            floor,
        ));
        let in_halves =
            rank.time(|| buffer.receive(buffer.send_dispatch(&dispatch, stream)?, stream))?;
        timings.push(("with a hook", in_halves, floor));
        for (token, &(expert, nth)) in rows.iter().map(|rows| &rows[0]).enumerate().step_by(7) {
            let got = rank.read::<u8>(
                arrays[expert / local] + ((expert % local * room + nth) * hidden) as u64,
                hidden,
            )?;
            let cast = |value: bf16| (value.to_bits() >> 4).saturating_sub(120 << 3) as u8;
            ensure!(
                rank.token(buffer.rank(), token).into_iter().map(cast).eq(got),
                "an FP8 row is wrong"
            );
        }

        dispatch.format = Format::Bf16;
        let floor = rank.time_floor(&moves(dispatch.x, 2 * hidden), 2 * hidden, 1, false)?;
        timings.push((
            "bf16 dispatch",
            rank.time(|| buffer.low_latency_dispatch(&dispatch, stream))?,
            floor,
        ));

        let back = reversed(moves(combine.combined, 2 * hidden));
        let floor = rank.time_floor(&back, 2 * hidden, 1, true)?;
        let mut verified = |name, time| {
            timings.push((name, time, floor));
            rank.verify_sums(combine.combined, |_| 0.25 * top_k as f32)
        };
        verified("combine", rank.time(|| buffer.low_latency_combine(&combine, stream))?)?;

        verified(
            "with a hook",
            rank.time(|| buffer.receive(buffer.send_combine(&combine, stream)?, stream))?,
        )?;
        if case.is_mapped() {
            let (first, bytes) = buffer.raw();
            for rows in [first, first + bytes as u64 / 2] {
                buffer.low_latency_dispatch(&LowLatencyDispatch { rows, ..dispatch }, stream)?;
            }
            rank.stream.synchronize()?;
            let lent =
                || Ok(LowLatencyCombine { rows: buffer.next_combine_buffer(shape)?, ..combine });
            verified(
                "zero copy",
                rank.time(|| lent().and_then(|call| buffer.low_latency_combine(&call, stream)))?,
            )?;
        }
    }
    Ok(timings)
}

pub fn normal(rank: &Rank<'_>) -> Result<Vec<Timing>> {
    let (case, buffer, stream) = (rank.case, &rank.buffer, rank.stream());
    let (tokens, top_k, experts, hidden) = (case.tokens, case.top_k, case.experts, case.hidden);
    let layout = Layout {
        tokens,
        top_k,
        experts,
        choices: rank.input(&case.choices(buffer.rank()).concat())?,
        tokens_per_rank: rank.array::<i32>(case.pes),
        tokens_per_expert: rank.array::<i32>(experts),
        token_in_rank: rank.array::<u8>(tokens * case.pes),
    };
    let plan = Plan {
        tokens,
        experts,
        row_bytes: 2 * hidden,
        multiprocessors: 0,
        tokens_per_rank: layout.tokens_per_rank,
        tokens_per_expert: layout.tokens_per_expert,
        token_in_rank: layout.token_in_rank,
        rank_prefix: rank.array::<i32>(case.pes * case.pes),
        handle: rank.array::<u32>(buffer.route_words()),
    };
    let (x, combined) = (rank.own_tokens()?, rank.array::<bf16>(tokens * hidden));
    let rows = rows_of(rank, |choices| case.pes_of(choices));
    // SAFETY: the arrays have these shapes, and timing waits for the kernels.
    unsafe {
        let mut timings =
            vec![("layout", rank.time(|| buffer.layout(&layout, stream))?, [f64::NAN; 2])];
        timings.push(("plan", rank.time(|| buffer.plan(&plan, stream).map(drop))?, [f64::NAN; 2]));
        let (route, capacity) = (buffer.route(&plan)?, buffer.counts()?.rows);
        let wide = Dispatch {
            row_bytes: 2 * hidden,
            capacity,
            x,
            rows: rank.array::<bf16>(capacity * hidden),
            source_tokens: rank.array::<i32>(capacity),
            ..Default::default()
        };
        let (scale_words, arrays) = (hidden / 128, rank.everyones(wide.rows)?);
        let moves = |own, bytes: usize| {
            moves(&rows, (own, bytes), |pe, nth| arrays[pe] + (nth * bytes) as u64)
        };
        let narrow = Dispatch {
            row_bytes: hidden,
            scale_words,
            x_scales: rank.array::<f32>(tokens * scale_words),
            scale_strides: [scale_words, 1],
            scales: rank.array::<f32>(capacity * scale_words),
            ..wide
        };
        for (name, call) in [("FP8 dispatch", narrow), ("bf16 dispatch", wide)] {
            let floor = rank.time_floor(&moves(x, call.row_bytes), call.row_bytes, 1, false)?;
            timings.push((name, rank.time(|| buffer.dispatch(&route, &call, stream))?, floor));
        }
        let (rows_here, source_tokens) = (wide.rows, wide.source_tokens);
        let call = Combine {
            hidden,
            capacity,
            rows: rows_here,
            source_tokens,
            combined,
            ..Default::default()
        };
        let back = reversed(moves(combined, 2 * hidden));
        let floor = rank.time_floor(&back, 2 * hidden, 1, true)?;
        timings.push(("combine", rank.time(|| buffer.combine(&route, &call, stream))?, floor));
        rank.verify_sums(combined, |token| rows[token].len() as f32)?;
        Ok(timings)
    }
}
