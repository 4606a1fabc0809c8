//! The layer's inputs, and the serial result.

/// As in layer.hpp.
pub const TOKENS: usize = 128;
pub const TOP_K: usize = 8;
pub const CHOICES: usize = TOKENS * TOP_K;
pub const EXPERTS_PER_PE: usize = 32;
pub const MAX_PES: usize = 8;

/// The bits of a `bfloat16`.
pub type Bfloat16 = u16;

fn widen(value: Bfloat16) -> f32 {
    f32::from_bits(u32::from(value) << 16)
}

/// To the nearest, and to even on a tie.
fn round(value: f32) -> Bfloat16 {
    let bits = value.to_bits();
    ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as Bfloat16
}

/// What an expert multiplies its rows by.
fn factor(expert: i32) -> f32 {
    (expert + 64) as f32 / 128.0
}

#[derive(Clone, Copy, PartialEq)]
pub enum Routing {
    /// A quarter of the experts get nothing, and the rest get shares that differ up to ninefold.
    Uneven,
    /// All go to the last PE, some tokens make fewer choices, and some make none.
    Lopsided,
}

/// One PE's inputs to one layer.
pub struct Batch {
    pub tokens: Vec<Bfloat16>,
    /// An expert for each choice, or -1.
    pub routes: Vec<i32>,
    /// They have few bits, so products are exact, and a fused multiply-add changes nothing.
    pub weights: Vec<f32>,
}

impl Batch {
    pub fn new(routing: Routing, nth: usize, pe: usize, pes: usize, hidden: usize) -> Self {
        let mut random = fastrand::Rng::with_seed((nth * MAX_PES + pe) as u64);
        let experts = (pes * EXPERTS_PER_PE) as i32;
        // Each expert is in here once for each share that it gets.
        let urn: Vec<i32> = match routing {
            Routing::Uneven => (0..experts)
                .flat_map(|expert| vec![expert; ((expert as usize + nth) % 4).pow(2)])
                .collect(),
            Routing::Lopsided => (experts - EXPERTS_PER_PE as i32..experts).collect(),
        };
        let mut routes = Vec::new();
        for token in 0..TOKENS {
            let mut chosen = Vec::new();
            let count =
                if routing == Routing::Lopsided && token % 4 == 0 { token % 8 } else { TOP_K };
            while chosen.len() < count {
                let expert = urn[random.usize(..urn.len())];
                chosen.extend(Some(expert).filter(|expert| !chosen.contains(expert)));
            }
            chosen.resize(TOP_K, -1);
            routes.extend(chosen);
        }
        Self {
            tokens: (0..TOKENS * hidden).map(|_| round(random.f32() * 4.0 - 2.0)).collect(),
            weights: (0..CHOICES).map(|_| f32::from(random.u8(1..64)) / 256.0).collect(),
            routes,
        }
    }

    /// The layer's output, with no PEs at all. The kernels must match it to the last bit.
    pub fn solve_serially(&self) -> Vec<Bfloat16> {
        let choices = self.routes.chunks(TOP_K).zip(self.weights.chunks(TOP_K));
        let mut output = Vec::with_capacity(self.tokens.len());
        for (row, (routes, weights)) in self.tokens.chunks(self.tokens.len() / TOKENS).zip(choices)
        {
            output.extend(row.iter().map(|&value| {
                let chosen = routes.iter().zip(weights).filter(|&(&expert, _)| expert >= 0);
                round(chosen.fold(0.0, |sum, (&expert, weight)| {
                    sum + weight * widen(round(factor(expert) * widen(value)))
                }))
            }));
        }
        output
    }
}
