//! A low-latency layer, checked against the plain definition.

use anyhow::Result;
use farput::bf16;
use farput_ep::{Address, Format, LowLatencyCombine, LowLatencyDispatch};

use crate::problem::{Problem, assert_sum, encode};
use crate::rig::Rig;

pub struct Layer<'a> {
    rig: &'a Rig<'a>,
    problem: Problem,
    pub dispatch: LowLatencyDispatch,
    pub combine: LowLatencyCombine,
}

impl<'a> Layer<'a> {
    pub fn new(rig: &'a Rig<'a>, problem: Problem) -> Self {
        let (rank, ranks, local) = (rig.rank(), rig.ranks(), problem.local_experts());
        let Problem { shape, top_k, format, .. } = problem;
        let (tokens, rows) = (problem.choices[rank].len(), shape.experts * shape.max_tokens);
        let dispatch = LowLatencyDispatch {
            shape,
            format,
            tokens,
            top_k,
            x: rig.input(&problem.input(rank)),
            choices: rig.input(&problem.choices[rank].concat()),
            rows: rig.output::<bf16>(rows * shape.hidden),
            scales: rig.output::<u32>(rows * format.scale_words(shape.hidden)),
            counts: rig.output::<i32>(local),
            source_tokens: rig.output::<i32>(rows),
            source_ranges: rig.output::<i64>(local * ranks),
            handle: rig.output::<u32>(shape.handle_words(ranks, top_k)),
            total_counts: rig.input(&vec![0_i32; local]),
            wait_cycles: rig.input(&vec![0_i64; ranks]),
        };
        let combine = LowLatencyCombine {
            shape,
            tokens,
            top_k,
            rows: rig.output::<bf16>(rows * shape.hidden),
            choices: dispatch.choices,
            weights: rig.input(&problem.all_weights(rank)),
            handle: dispatch.handle,
            combined: rig.output::<bf16>(tokens * shape.hidden),
            wait_cycles: 0,
        };
        Self { rig, problem, dispatch, combine }
    }

    /// The sources and tokens of an expert's rows, in order.
    fn rows_of(&self, expert: usize, masked: &[usize]) -> Vec<(usize, usize)> {
        let global = (self.rig.rank() * self.problem.local_experts() + expert) as i64;
        let sources =
            self.problem.choices.iter().enumerate().filter(|(rank, _)| !masked.contains(rank));
        let all =
            sources.flat_map(|(rank, tokens)| (0..tokens.len()).map(move |token| (rank, token)));
        all.filter(|&(rank, token)| self.problem.choices[rank][token].contains(&global)).collect()
    }

    /// Checks all outputs of the dispatch, and returns the counts.
    pub fn check_dispatch(&self, masked: &[usize]) -> Vec<i32> {
        let (rig, call, local) = (self.rig, &self.dispatch, self.problem.local_experts());
        let (room, hidden) = (rig.ranks() * call.shape.max_tokens, call.shape.hidden);
        let words = call.format.scale_words(hidden);
        let row_bytes = if call.format == Format::Bf16 { 2 * hidden } else { hidden };
        let counts = rig.whole::<i32>(call.counts, local);
        let ranges = rig.whole::<i64>(call.source_ranges, local * rig.ranks());
        let tokens = rig.whole::<i32>(call.source_tokens, local * room);
        let scales = rig.whole::<u32>(call.scales, local * words * room);
        rig.whole::<u32>(call.handle, call.shape.handle_words(rig.ranks(), call.top_k));
        for expert in 0..local {
            let rows = self.rows_of(expert, masked);
            assert_eq!(counts[expert] as usize, rows.len(), "the count of expert {expert}");
            for source in 0..rig.ranks() {
                let first = rows.iter().filter(|row| row.0 < source).count();
                let count = rows.iter().filter(|row| row.0 == source).count();
                assert_eq!(ranges[expert * rig.ranks() + source] as usize, first << 32 | count);
            }
            let start = call.rows + (expert * room * row_bytes) as u64;
            let bytes = rig.read::<u8>(start, rows.len() * row_bytes);
            for (place, (&(source, token), got)) in
                rows.iter().zip(bytes.chunks(row_bytes)).enumerate()
            {
                assert_eq!(tokens[expert * room + place] as usize, token);
                let wanted = encode(&self.problem.row(0, source, token), call.format);
                let got_scales =
                    (0..words).map(|word| scales[(expert * words + word) * room + place]);
                assert!(got_scales.eq(wanted.1), "the scales of row {place} of expert {expert}");
                assert!(got == wanted.0, "row {place} of expert {expert}");
            }
        }
        counts
    }

    /// Writes what the experts make of their rows to `to`, from which the combine will take them.
    pub fn run_experts(&mut self, to: Address, masked: &[usize]) {
        let (shape, local) = (self.problem.shape, self.problem.local_experts());
        for expert in 0..local {
            let maker = 1 + self.rig.rank() * local + expert;
            let made = |(source, token)| self.problem.row(maker, source, token);
            let rows: Vec<bf16> = self.rows_of(expert, masked).into_iter().flat_map(made).collect();
            let before = expert * self.rig.ranks() * shape.max_tokens;
            self.rig.write(to + (before * 2 * shape.hidden) as u64, &rows);
        }
        self.combine.rows = to;
    }

    /// Drops every third choice from the combine alone.
    pub fn drop_some_choices(&mut self) {
        let mut choices = self.problem.choices[self.rig.rank()].concat();
        choices.iter_mut().step_by(3).for_each(|choice| *choice = -1);
        self.combine.choices = self.rig.input(&choices);
    }

    /// Checks the result of the combine, and returns it.
    pub fn check_combine(&self, masked: &[usize]) -> Vec<u16> {
        let (rig, call, problem) = (self.rig, &self.combine, &self.problem);
        let combined = rig.whole::<bf16>(call.combined, call.tokens * call.shape.hidden);
        let choices = rig.read::<i64>(call.choices, call.tokens * call.top_k);
        for (token, got) in combined.chunks(call.shape.hidden).enumerate() {
            let chosen =
                choices[token * call.top_k..].iter().zip(problem.weights(rig.rank(), token));
            let terms: Vec<_> = chosen
                .filter(|&(&choice, _)| {
                    problem.rank_of(choice).is_some_and(|r| !masked.contains(&r))
                })
                .map(|(&expert, weight)| {
                    (weight, problem.row(1 + expert as usize, rig.rank(), token))
                })
                .collect();
            assert_sum(got, &terms, token);
        }
        // A later combine must write its result again.
        rig.write(call.combined, &vec![bf16::NAN; combined.len()]);
        bytemuck::cast_slice(&combined).into()
    }

    pub fn queue_dispatch(&self, in_halves: bool) -> farput::Result<()> {
        let (buffer, stream) = (&self.rig.buffer, self.rig.stream());
        // SAFETY: the arrays have these shapes, and each test waits before it reuses them.
        unsafe {
            match in_halves {
                true => buffer.receive(buffer.send_dispatch(&self.dispatch, stream)?, stream),
                false => buffer.low_latency_dispatch(&self.dispatch, stream),
            }
        }
    }

    pub fn queue_combine(&self, in_halves: bool) -> farput::Result<()> {
        let (buffer, stream) = (&self.rig.buffer, self.rig.stream());
        // SAFETY: as for the dispatch.
        unsafe {
            match in_halves {
                true => buffer.receive(buffer.send_combine(&self.combine, stream)?, stream),
                false => buffer.low_latency_combine(&self.combine, stream),
            }
        }
    }

    /// Runs and checks both steps. The bits of `way` choose halves and zero copy.
    pub fn run(&mut self, way: u64, masked: &[usize]) -> Result<Vec<u16>> {
        self.queue_dispatch(way & 1 != 0)?;
        self.rig.finish()?;
        self.check_dispatch(masked);
        let own = self.combine.rows;
        let lent = self.rig.buffer.next_combine_buffer(self.problem.shape)?;
        self.run_experts(if way & 4 != 0 { lent } else { own }, masked);
        self.queue_combine(way & 2 != 0)?;
        self.rig.finish()?;
        self.combine.rows = own;
        Ok(self.check_combine(masked))
    }
}
