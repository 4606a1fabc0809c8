//! A layer in normal mode, checked against the plain definition.

use anyhow::Result;
use farput::bf16;
use farput_ep::{Combine, Dispatch, Layout, Plan, Route};

use crate::problem::{Problem, assert_sum, encode};
use crate::rig::Rig;

pub struct Layer<'a> {
    rig: &'a Rig<'a>,
    problem: Problem,
    layout: Layout,
    pub plan: Plan,
}

impl<'a> Layer<'a> {
    /// It runs and checks the layout.
    pub fn new(rig: &'a Rig<'a>, problem: Problem) -> Result<Self> {
        let (ranks, experts, own) =
            (rig.ranks(), problem.shape.experts, &problem.choices[rig.rank()]);
        let layout = Layout {
            tokens: own.len(),
            top_k: problem.top_k,
            experts,
            choices: rig.input(&own.concat()),
            tokens_per_rank: rig.output::<i32>(ranks),
            tokens_per_expert: rig.output::<i32>(experts),
            token_in_rank: rig.output::<u8>(own.len() * ranks),
        };
        let plan = Plan {
            tokens: own.len(),
            experts,
            row_bytes: 2 * problem.shape.hidden,
            multiprocessors: [0, 0, 1, 3][problem.seed as usize % 4],
            tokens_per_rank: layout.tokens_per_rank,
            tokens_per_expert: layout.tokens_per_expert,
            token_in_rank: layout.token_in_rank,
            rank_prefix: rig.output::<i32>(ranks * ranks),
            handle: rig.output::<u32>(rig.buffer.route_words()),
        };
        // SAFETY: here and below, the arrays have these shapes, and the test waits for each call.
        unsafe { rig.buffer.layout(&layout, rig.stream()) }?;
        rig.finish()?;
        let layer = Self { rig, problem, layout, plan };
        layer.check_layout();
        Ok(layer)
    }

    fn goes(&self, source: usize, token: usize, to: usize) -> bool {
        self.problem.choices[source][token]
            .iter()
            .any(|&choice| self.problem.rank_of(choice) == Some(to))
    }

    /// The source and the token of each row that goes to a rank.
    fn rows_for(&self, to: usize, masked: &[usize]) -> Vec<(usize, usize)> {
        let sources = (0..self.rig.ranks()).filter(|rank| !masked.contains(rank));
        let all =
            sources.flat_map(|rank| (0..self.problem.choices[rank].len()).map(move |t| (rank, t)));
        all.filter(|&(source, token)| self.goes(source, token, to)).collect()
    }

    fn choices_of(&self, expert: usize, source: usize) -> usize {
        self.problem.choices[source]
            .iter()
            .flatten()
            .filter(|&&choice| choice == expert as i64)
            .count()
    }

    fn check_layout(&self) {
        let (rig, call, ranks) = (self.rig, &self.layout, self.rig.ranks());
        let in_rank = rig.whole::<u8>(call.token_in_rank, call.tokens * ranks);
        let wanted =
            (0..in_rank.len()).map(|nth| self.goes(rig.rank(), nth / ranks, nth % ranks).into());
        assert_eq!(in_rank, wanted.collect::<Vec<u8>>());
        for (to, count) in rig.whole::<u32>(call.tokens_per_rank, ranks).into_iter().enumerate() {
            assert_eq!(count, in_rank.iter().skip(to).step_by(ranks).map(|&b| u32::from(b)).sum());
        }
        for (expert, &count) in
            rig.whole::<u32>(call.tokens_per_expert, call.experts).iter().enumerate()
        {
            assert_eq!(count as usize, self.choices_of(expert, rig.rank()));
        }
    }

    pub fn plan(&self, masked: &[usize]) -> Result<Route> {
        let (rig, ranks, local) = (self.rig, self.rig.ranks(), self.problem.local_experts());
        // SAFETY: as in `new`.
        let route = unsafe { rig.buffer.plan(&self.plan, rig.stream()) }?;
        let counts = rig.buffer.counts()?;
        rig.finish()?;
        assert_eq!(counts.rows, self.rows_for(rig.rank(), masked).len());
        let sources = || (0..ranks).filter(|rank| !masked.contains(rank));
        let chosen =
            |e| sources().map(|source| self.choices_of(rig.rank() * local + e, source)).sum();
        assert_eq!(counts.per_expert, (0..local).map(chosen).collect::<Vec<usize>>());
        let prefix = rig.whole::<u32>(self.plan.rank_prefix, ranks * ranks);
        for to in [rig.rank(), 0] {
            let rows = self.rows_for(to, masked);
            for last in 0..ranks {
                assert_eq!(
                    prefix[last * ranks + to] as usize,
                    rows.partition_point(|r| r.0 <= last)
                );
            }
        }
        rig.whole::<u32>(self.plan.handle, rig.buffer.route_words());
        Ok(route)
    }

    /// A dispatch's arguments, with scales whose token varies fastest.
    pub fn dispatch_call(&self, top_k: usize, capacity: usize) -> Dispatch {
        let (rig, problem, tokens) = (self.rig, &self.problem, self.plan.tokens);
        let rows: Vec<_> =
            (0..tokens).map(|t| encode(&problem.row(0, rig.rank(), t), problem.format)).collect();
        let (bytes, scales) = encode(&problem.row(0, 0, 0), problem.format);
        let by_word = (0..scales.len()).flat_map(|word| rows.iter().map(move |row| row.1[word]));
        Dispatch {
            row_bytes: bytes.len(),
            scale_words: scales.len(),
            top_k,
            capacity,
            x: rig.input(&rows.iter().flat_map(|row| row.0.clone()).collect::<Vec<_>>()),
            x_scales: rig.input(&by_word.collect::<Vec<_>>()),
            scale_strides: [1, tokens],
            choices: self.layout.choices,
            weights: rig.input(&problem.all_weights(rig.rank())),
            rows: rig.output::<u8>(capacity * bytes.len()),
            scales: rig.output::<u32>(capacity * scales.len()),
            row_choices: rig.output::<i64>(capacity * top_k),
            row_weights: rig.output::<f32>(capacity * top_k),
            source_tokens: rig.output::<i32>(capacity),
        }
    }

    /// `masked` were masked in the plan, and `late` only after it, so that their rows are blank.
    pub fn dispatch(
        &self,
        route: &Route,
        top_k: usize,
        masked: &[usize],
        late: &[usize],
    ) -> Result<Dispatch> {
        let (rig, problem) = (self.rig, &self.problem);
        let (rows, local) = (self.rows_for(rig.rank(), masked), problem.local_experts() as i64);
        let call = self.dispatch_call(top_k, rows.len() + problem.seed as usize % 3 * 20);
        // SAFETY: as in `new`.
        unsafe { rig.buffer.dispatch(route, &call, rig.stream()) }?;
        rig.finish()?;
        let bytes = rig.whole::<u8>(call.rows, call.capacity * call.row_bytes);
        let scales = rig.whole::<u32>(call.scales, call.capacity * call.scale_words);
        let choices = rig.whole::<i64>(call.row_choices, call.capacity * top_k);
        let weights = rig.whole::<f32>(call.row_weights, call.capacity * top_k);
        let tokens = rig.whole::<u32>(call.source_tokens, call.capacity);
        for (row, &(source, token)) in rows.iter().enumerate() {
            let has_come = !late.contains(&source);
            let mut wanted = encode(&problem.row(0, source, token), problem.format);
            if has_come {
                assert_eq!(tokens[row] as usize, token);
            } else {
                wanted = (vec![0; call.row_bytes], vec![0; call.scale_words]);
            }
            assert!(bytes[row * call.row_bytes..][..call.row_bytes] == wanted.0, "row {row}");
            assert_eq!(scales[row * call.scale_words..][..call.scale_words], wanted.1);
            let chosen = problem.choices[source][token].iter().zip(problem.weights(source, token));
            for (k, (&choice, weight)) in chosen.take(top_k).enumerate() {
                let is_here = has_come && problem.rank_of(choice) == Some(rig.rank());
                let wanted = if is_here { (choice % local, weight) } else { (-1, 0.0) };
                assert_eq!((choices[row * top_k + k], weights[row * top_k + k]), wanted);
            }
        }
        assert!(choices[rows.len() * top_k..].iter().all(|&choice| choice == -1), "spare rows");
        Ok(call)
    }

    pub fn combine(
        &self,
        route: &Route,
        sent: &Dispatch,
        masked: &[usize],
        late: &[usize],
    ) -> Result<()> {
        let (rig, problem, tokens) = (self.rig, &self.problem, self.plan.tokens);
        let (rank, hidden, top_k) = (rig.rank(), problem.shape.hidden, sent.top_k);
        let made = |(source, token)| problem.row(1 + rank, source, token);
        let mut rows: Vec<bf16> = self.rows_for(rank, masked).into_iter().flat_map(made).collect();
        rows.resize(sent.capacity * hidden, bf16::NAN);
        let biases: Vec<usize> = (0..2).filter(|nth| problem.seed >> nth & 1 == 1).collect();
        let bias = |nth: usize, token| problem.row(1000 + nth, rank, token);
        let whole_bias = |nth| (0..tokens).flat_map(|token| bias(nth, token)).collect::<Vec<_>>();
        let call = Combine {
            hidden,
            top_k,
            capacity: sent.capacity,
            rows: rig.input(&rows),
            row_weights: sent.row_weights,
            source_tokens: sent.source_tokens,
            biases: [0, 1]
                .map(|nth| if biases.contains(&nth) { rig.input(&whole_bias(nth)) } else { 0 }),
            combined: rig.output::<bf16>(tokens * hidden),
            combined_weights: rig.output::<f32>(tokens * top_k),
        };
        // SAFETY: as in `new`.
        unsafe { rig.buffer.combine(route, &call, rig.stream()) }?;
        rig.finish()?;
        let weights = rig.whole::<f32>(call.combined_weights, tokens * top_k);
        let is_in = |rank: &usize| !masked.contains(rank) && !late.contains(rank);
        for (token, got) in
            rig.whole::<bf16>(call.combined, tokens * hidden).chunks(hidden).enumerate()
        {
            let makers = (0..rig.ranks()).filter(|to| is_in(to) && self.goes(rank, token, *to));
            let made = makers.map(|maker| problem.row(1 + maker, rank, token));
            let terms =
                made.chain(biases.iter().map(|&nth| bias(nth, token))).map(|row| (1.0, row));
            assert_sum(got, &terms.collect::<Vec<_>>(), token);
            let chosen = problem.choices[rank][token].iter().zip(problem.weights(rank, token));
            for (k, (&choice, weight)) in chosen.take(top_k).enumerate() {
                let is_kept = problem.rank_of(choice).is_some_and(|rank| is_in(&rank));
                assert_eq!(weights[token * top_k + k], if is_kept { weight } else { 0.0 });
            }
        }
        Ok(())
    }

    /// Runs and checks every step, and then the route again without choices.
    pub fn run(&self, masked: &[usize]) -> Result<()> {
        let route = self.plan(masked)?;
        [self.problem.top_k, 0].into_iter().try_for_each(|top_k| {
            self.combine(&route, &self.dispatch(&route, top_k, masked, &[])?, masked, &[])
        })
    }
}
