//! Seeded inputs, of which every rank can make every other's, and plain arithmetic to check results by.

use farput::bf16;
use farput_ep::{Format, Shape};
use fastrand::Rng;

#[derive(Clone, Debug)]
pub struct Problem {
    pub seed: u64,
    pub shape: Shape,
    pub top_k: usize,
    pub format: Format,
    /// By rank, each token's choices.
    pub choices: Vec<Vec<Vec<i64>>>,
}

impl Problem {
    /// Small shapes, with uneven and zero tokens, empty and crowded experts, and dropped and repeated
    /// choices.
    pub fn random(seed: u64, ranks: usize, most_tokens: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let shape = Shape {
            max_tokens: random.usize(1..=most_tokens),
            hidden: 128 * random.usize(1..=5),
            experts: ranks * random.usize(1..=(48 / ranks).clamp(2, 12)),
        };
        let formats = [Format::Bf16, Format::Fp8, Format::Fp8PowerOfTwo, Format::Fp8Ue8m0];
        Self::of(seed, ranks, shape, random.usize(1..=16), formats[seed as usize % 4])
    }

    pub fn of(seed: u64, ranks: usize, shape: Shape, top_k: usize, format: Format) -> Self {
        let mut random = Rng::with_seed(!seed);
        let in_use = if seed % 3 == 2 { random.usize(1..=shape.experts) } else { shape.experts };
        let mut of_rank = |_| {
            let most = shape.max_tokens;
            let tokens = [0, most, most, random.usize(0..=most)][random.usize(0..4)];
            let mut choice = || if random.u8(..8) == 0 { -1 } else { random.i64(0..in_use as i64) };
            (0..tokens).map(|_| (0..top_k).map(|_| choice()).collect()).collect()
        };
        Self { seed, shape, top_k, format, choices: (0..ranks).map(&mut of_rank).collect() }
    }

    /// One in FP8, in which every rank has the most tokens and all experts are in use.
    pub fn full(seed: u64, ranks: usize, shape: Shape, top_k: usize) -> Self {
        let is_full =
            |problem: &Self| problem.choices.iter().all(|tokens| tokens.len() == shape.max_tokens);
        let mut problems =
            (100 * seed..).map(|seed| Self::of(3 * seed, ranks, shape, top_k, Format::Fp8));
        problems.find(is_full).expect("there is no end of seeds")
    }

    pub fn local_experts(&self) -> usize {
        self.shape.experts / self.choices.len()
    }

    pub fn rank_of(&self, choice: i64) -> Option<usize> {
        Some(usize::try_from(choice).ok()? / self.local_experts())
    }

    fn random_for(&self, keys: [usize; 3]) -> Rng {
        let mix = |seed: u64, key: usize| Rng::with_seed(seed).u64(..) ^ key as u64;
        Rng::with_seed(keys.into_iter().fold(self.seed, mix))
    }

    /// A row for a token: its input if `maker` is 0, and else what some expert or rank makes of it. Its
    /// groups differ widely in size, and some are all zeros.
    pub fn row(&self, maker: usize, rank: usize, token: usize) -> Vec<bf16> {
        let mut random = self.random_for([maker, rank, token]);
        let mut row = Vec::with_capacity(self.shape.hidden);
        for _ in 0..self.shape.hidden / 128 {
            let size = [0.0, 1e-6, 1.0, 1.0, 300.0][random.usize(0..5)];
            row.extend((0..128).map(|_| bf16::from_f32(size * (random.f32() - 0.5).powi(3))));
        }
        row
    }

    pub fn input(&self, rank: usize) -> Vec<bf16> {
        (0..self.choices[rank].len()).flat_map(|token| self.row(0, rank, token)).collect()
    }

    /// A dropped choice has the weight NaN.
    pub fn weights(&self, rank: usize, token: usize) -> Vec<f32> {
        let mut random = self.random_for([usize::MAX, rank, token]);
        let weight = |&choice: &i64| if choice < 0 { f32::NAN } else { random.f32() - 0.3 };
        self.choices[rank][token].iter().map(weight).collect()
    }

    pub fn all_weights(&self, rank: usize) -> Vec<f32> {
        (0..self.choices[rank].len()).flat_map(|token| self.weights(rank, token)).collect()
    }
}

/// A row in some format: its bytes, and the words of its scales.
pub fn encode(row: &[bf16], format: Format) -> (Vec<u8>, Vec<u32>) {
    if format == Format::Bf16 {
        return (bytemuck::cast_slice(row).into(), Vec::new());
    }
    let (mut bytes, mut scales) = (Vec::new(), Vec::new());
    for group in row.chunks(128) {
        let largest = group.iter().map(|value| value.to_f32().abs()).fold(1e-4, f32::max);
        let (mut scale, mut factor) = (largest * (1.0 / 448.0), 448.0 / largest);
        if format != Format::Fp8 {
            scale = f64::from(scale).log2().ceil().exp2() as f32;
            factor = 1.0 / scale;
        }
        bytes.extend(group.iter().map(|value| to_e4m3(value.to_f32() * factor)));
        scales.push(scale.to_bits());
    }
    if format == Format::Fp8Ue8m0 {
        let pack = |four: &[u32]| four.iter().rev().fold(0, |word, scale| word << 8 | scale >> 23);
        scales = scales.chunks(4).map(pack).collect();
    }
    (bytes, scales)
}

fn to_e4m3(value: f32) -> u8 {
    let size = f64::from(value.abs().min(448.0));
    let exponent = size.log2().floor().max(-6.0);
    let code = (size / (exponent - 3.0).exp2()).round_ties_even() + 8.0 * (exponent + 6.0);
    code as u8 | u8::from(value.is_sign_negative()) << 7
}

/// Checks a weighted sum of rows, allowing for two roundings.
pub fn assert_sum(got: &[bf16], terms: &[(f32, Vec<bf16>)], token: usize) {
    for (nth, got) in got.iter().enumerate() {
        let values = terms.iter().map(|(weight, row)| f64::from(*weight) * row[nth].to_f64());
        let (sum, size) = values.fold((0.0, 0.0), |(sum, size), v| (sum + v, size + v.abs()));
        let is_close = (got.to_f64() - sum).abs() <= size / 127.0;
        assert!(is_close, "value {nth} of token {token} is {got}, not {sum}");
    }
}
