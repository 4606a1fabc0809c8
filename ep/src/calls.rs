//! The arguments of every call. Arrays are contiguous device memory, unless a field says otherwise.
//!
//! Shapes use these letters: `R` ranks, `E` experts, `L = E / R` experts on each rank, `T` tokens in
//! this call, `M` tokens at most, `H` the hidden size, `K` choices for each token, `N` rows received.

/// A device address. It is 0 for an array that is optional and left out, or that is empty. Arrays of
/// rows are aligned to 16 bytes, and the others to their elements.
pub type Address = u64;

/// What all ranks agree on in low-latency mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    /// `M`, the most tokens that a rank may send in one call: up to 65,535.
    pub max_tokens: usize,
    /// `H`, a multiple of 128.
    pub hidden: usize,
    /// `E`, a multiple of the number of ranks, up to 4,096. Expert `e` is on rank `e / L`.
    pub experts: usize,
}

/// The form in which a low-latency dispatch delivers rows. FP8 is E4M3, with a scale for each 128
/// values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Format {
    /// As they were given.
    #[default]
    Bf16,
    /// FP8. A scale is an `f32`: the group's largest magnitude, at least 1e-4, over 448.
    Fp8,
    /// The same, with each scale rounded up to a power of two.
    Fp8PowerOfTwo,
    /// The same, but a scale is its exponent's byte, and four share a word.
    Fp8Ue8m0,
}

impl Format {
    /// `W`, the 4-byte words that a row's scales take.
    pub fn scale_words(self, hidden: usize) -> usize {
        match self {
            Self::Bf16 => 0,
            Self::Fp8 | Self::Fp8PowerOfTwo => hidden / 128,
            Self::Fp8Ue8m0 => hidden.div_ceil(512),
        }
    }
}

/// Sends each token to its experts, with no wait on the host.
#[derive(Clone, Copy, Debug, Default)]
pub struct LowLatencyDispatch {
    /// The same on all ranks.
    pub shape: Shape,
    /// The same on all ranks.
    pub format: Format,
    /// `T`, from 0 to `M`.
    pub tokens: usize,
    /// `K`, from 1 to 16, and the same on all ranks.
    pub top_k: usize,
    /// `bf16 [T, H]`.
    pub x: Address,
    /// `i64 [T, K]`: each token's experts, or -1. An expert that a token names twice gets it once.
    pub choices: Address,
    /// Output, `bf16` or FP8 `[L, R * M, H]`. Each expert's rows are packed from 0, in order of
    /// source and then of token.
    pub rows: Address,
    /// Output with FP8, words `[L, W, R * M]`: the row varies fastest.
    pub scales: Address,
    /// Output, `i32 [L]`: how many rows each expert has.
    pub counts: Address,
    /// Output, `i32 [L, R * M]`: each row's token number at its source.
    pub source_tokens: Address,
    /// Output, `i64 [L, R]`: for each source, its first row in the high half and its count in the low.
    pub source_ranges: Address,
    /// Output for the combine, [`Shape::handle_words`] 4-byte words.
    pub handle: Address,
    /// Optional, `i32 [L]`: the counts are added to it.
    pub total_counts: Address,
    /// Optional, `i64 [R]`: the cycles waited for each rank are added to it.
    pub wait_cycles: Address,
}

/// Brings the experts' rows back, and sums each token's by their weights.
#[derive(Clone, Copy, Debug, Default)]
pub struct LowLatencyCombine {
    /// As in the dispatch.
    pub shape: Shape,
    /// As in the dispatch.
    pub tokens: usize,
    /// As in the dispatch.
    pub top_k: usize,
    /// `bf16 [L, R * M, H]`, in the dispatch's order. If this is what
    /// [`Buffer::next_combine_buffer`](crate::Buffer::next_combine_buffer) gave, nothing is copied.
    pub rows: Address,
    /// `i64 [T, K]`, as in the dispatch, except that more may be -1.
    pub choices: Address,
    /// `f32 [T, K]`. The weight of a choice that is -1 is ignored.
    pub weights: Address,
    /// What the dispatch wrote. It may be used any number of times.
    pub handle: Address,
    /// Output, `bf16 [T, H]`.
    pub combined: Address,
    /// Optional, `i64 [R]`: the cycles waited for each rank are added to it.
    pub wait_cycles: Address,
}

/// Counts where this rank's tokens go. It involves no other rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    /// `T`.
    pub tokens: usize,
    /// `K`, from 1 to 16.
    pub top_k: usize,
    /// `E`.
    pub experts: usize,
    /// `i64 [T, K]`: each token's experts, or -1.
    pub choices: Address,
    /// Output, `i32 [R]`: the tokens that have an expert on each rank.
    pub tokens_per_rank: Address,
    /// Output, `i32 [E]`: the choices of each expert.
    pub tokens_per_expert: Address,
    /// Output, `bool [T, R]`.
    pub token_in_rank: Address,
}

/// Tells each rank how many rows it will get in normal mode. The inputs are a [`Layout`]'s outputs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plan {
    /// `T`.
    pub tokens: usize,
    /// `E`.
    pub experts: usize,
    /// The bytes of the longest row that will take this route: usually `2 * H`. The same on all ranks.
    pub row_bytes: usize,
    /// The most multiprocessors for calls on this route, or 0 for the buffer's own limit. The same on
    /// all ranks.
    pub multiprocessors: usize,
    /// `i32 [R]`.
    pub tokens_per_rank: Address,
    /// `i32 [E]`.
    pub tokens_per_expert: Address,
    /// `bool [T, R]`. It must stay as it is while the route is used.
    pub token_in_rank: Address,
    /// Output, `i32 [R, R]`: entry `[i][r]` is the rows that `r` gets from ranks 0 to `i`.
    pub rank_prefix: Address,
    /// Output for the route, [`Buffer::route_words`](crate::Buffer::route_words) 4-byte words.
    pub handle: Address,
}

/// What a [`Plan`] has settled, for any number of dispatches and combines. The plan's `token_in_rank`
/// and `handle` must outlive it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub(crate) tokens: usize,
    pub(crate) experts: usize,
    pub(crate) stripes: usize,
    pub(crate) token_in_rank: Address,
    pub(crate) handle: Address,
}

/// How many rows a [`Plan`] brings to this rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counts {
    /// `N`: one row for each token that has an expert here.
    pub rows: usize,
    /// The choices of each of this rank's experts.
    pub per_expert: Vec<usize>,
}

/// Sends each token once to every rank that needs it. Rows arrive in order of source and then of token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dispatch {
    /// The bytes of a row, of any type: a multiple of 16.
    pub row_bytes: usize,
    /// `W`, the 4-byte words of scales in each row, or 0.
    pub scale_words: usize,
    /// `K`, or 0 to send no choices and no weights.
    pub top_k: usize,
    /// The rows that the outputs have room for: `N`, or more. Spare rows' choices become -1.
    pub capacity: usize,
    /// `[T, row_bytes]`.
    pub x: Address,
    /// Words `[T, W]`, at `scale_strides`.
    pub x_scales: Address,
    /// The words from one token's scale to the next token's, and from one scale to the next.
    pub scale_strides: [usize; 2],
    /// `i64 [T, K]`.
    pub choices: Address,
    /// `f32 [T, K]`.
    pub weights: Address,
    /// Output, `[capacity, row_bytes]`.
    pub rows: Address,
    /// Output, words `[capacity, W]`.
    pub scales: Address,
    /// Output, `i64 [capacity, K]`: this rank's experts counted from 0, and -1 for the others.
    pub row_choices: Address,
    /// Output, `f32 [capacity, K]`: 0 where the choice is -1.
    pub row_weights: Address,
    /// Output for the combine, `i32 [capacity]`: each row's token number at its source.
    pub source_tokens: Address,
}

/// Brings rows back along a route, and sums each token's, with no weights.
#[derive(Clone, Copy, Debug, Default)]
pub struct Combine {
    /// `H`, a multiple of 8.
    pub hidden: usize,
    /// `K`, or 0 to sum no weights.
    pub top_k: usize,
    /// The rows that the inputs have: `N`, or more.
    pub capacity: usize,
    /// `bf16 [capacity, H]`.
    pub rows: Address,
    /// `f32 [capacity, K]`.
    pub row_weights: Address,
    /// What a dispatch on this route wrote.
    pub source_tokens: Address,
    /// Each is optional, `bf16 [T, H]`, and is added to the result.
    pub biases: [Address; 2],
    /// Output, `bf16 [T, H]`.
    pub combined: Address,
    /// Output, `f32 [T, K]`: the sum of each token's `row_weights`.
    pub combined_weights: Address,
}
