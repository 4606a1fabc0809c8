//! How much memory a buffer needs, and where a call's parts lie in it.

use farput::Result;
use farput::farput_core::checks::require;

use crate::abi::{COPIES, MOST_CHOICES, MOST_RANKS, RING_STEPS};
use crate::arguments::{self, MOST_ROW_BYTES, at_most};
use crate::{Format, Shape};

/// Parts of a message begin at multiples of this, which is a line of a GPU's cache.
pub(crate) const ALIGN: usize = 128;

/// The bytes of a [`Buffer`](crate::Buffer). They are the same on all ranks, and each call checks that
/// its shapes fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    /// The room for what one rank sends to another in one call. A buffer has `4 * (R + 1)` times this
    /// in device memory. It has as much pinned host memory unless all GPUs map each other.
    pub message_bytes: usize,
    /// The device memory of the two buffers for zero-copy combines, or 0 to do without them.
    pub combine_bytes: usize,
}

impl Sizes {
    /// Enough for low-latency calls of this shape, in any format and with any top-k.
    pub fn low_latency(shape: Shape, ranks: usize) -> Result<Self> {
        shape.check(ranks)?;
        let dispatch = |format| DispatchMessage::new(shape, format, MOST_CHOICES, true).end;
        let combine = CombineMessage::new(shape, MOST_CHOICES).end;
        Ok(Self {
            message_bytes: dispatch(Format::Bf16).max(dispatch(Format::Fp8)).max(combine),
            combine_bytes: 2 * shape.expert_rows_bytes(),
        })
    }

    /// Enough for normal mode at full speed, with rows of up to `row_bytes`. Less is enough to work.
    pub fn normal(row_bytes: usize, multiprocessors: usize) -> Self {
        let step = normal_stride(row_bytes.min(MOST_ROW_BYTES)).saturating_mul(8).max(128 << 10);
        let message_bytes = step.saturating_mul(RING_STEPS).saturating_mul(multiprocessors.max(1));
        Self { message_bytes, combine_bytes: 0 }
    }

    /// Enough for both.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self {
            message_bytes: self.message_bytes.max(other.message_bytes),
            combine_bytes: self.combine_bytes.max(other.combine_bytes),
        }
    }

    /// The device memory that each of `ranks` ranks then takes, but for a few flags.
    pub fn total(self, ranks: usize) -> usize {
        self.message_bytes.saturating_mul(messages(ranks)).saturating_add(self.combine_bytes)
    }

    /// One number for [`low_latency`](Self::low_latency), for interfaces that size a buffer before they
    /// know its shapes. [`within`](Self::within) makes enough of it, and of any larger number.
    pub fn low_latency_hint(shape: Shape, ranks: usize) -> Result<usize> {
        let (Self { message_bytes, combine_bytes }, share) =
            (Self::low_latency(shape, ranks)?, message_share(ranks));
        let parts = (message_bytes * messages(ranks)).div_ceil(share);
        Ok(parts.max(combine_bytes.div_ceil(PARTS - share)).next_multiple_of(ALIGN) * PARTS)
    }

    /// Divides `bytes` of device memory. It has combine buffers only for `low_latency`. Otherwise it
    /// leaves out what normal mode would gain nothing from.
    pub fn within(bytes: usize, ranks: usize, low_latency: bool) -> Self {
        if !low_latency {
            let most = Self::normal(16 << 10, 64).message_bytes;
            return Self { message_bytes: (bytes / messages(ranks)).min(most), combine_bytes: 0 };
        }
        let (part, share) = (bytes / PARTS, message_share(ranks));
        Self {
            message_bytes: part * share / messages(ranks),
            combine_bytes: part * (PARTS - share),
        }
    }
}

/// A rank has the copies of a mailbox for each rank, and of its outbox.
fn messages(ranks: usize) -> usize {
    COPIES * (ranks.min(MOST_RANKS) + 1)
}

/// A bare number of bytes is cut into this many parts.
const PARTS: usize = 64;

/// The parts that messages get. With more ranks each has fewer experts, and messages weigh more.
fn message_share(ranks: usize) -> usize {
    ranks.clamp(PARTS / 8, PARTS / 2)
}

/// The room of a row in normal mode, with as many scales, choices and weights as it usually has.
pub(crate) fn normal_stride(row_bytes: usize) -> usize {
    (row_bytes + row_bytes.div_ceil(32) + 8 * MOST_CHOICES).next_multiple_of(ALIGN)
}

impl Shape {
    /// The 4-byte words of the `handle` that a dispatch of this shape leaves for its combine.
    pub fn handle_words(self, ranks: usize, top_k: usize) -> usize {
        let choices = self.max_tokens.saturating_mul(top_k);
        choices.saturating_mul(ranks.saturating_add(1)).saturating_add(ranks)
    }

    pub(crate) fn check(self, ranks: usize) -> Result<()> {
        check_ranks(ranks)?;
        arguments::experts(self.experts, ranks)?;
        let rule = "the hidden size must be a multiple of 128, and not 0";
        require(self.hidden > 0 && self.hidden.is_multiple_of(128), rule)?;
        at_most(self.hidden, MOST_ROW_BYTES / 2, "values in a row", "use a smaller hidden size")?;
        require(self.max_tokens > 0, "the most tokens that a rank may send cannot be 0")?;
        let what = "tokens of a rank in low-latency mode";
        at_most(self.max_tokens, u16::MAX.into(), what, "use normal mode").map(drop)
    }

    /// The bytes of `bf16 [L, R * M, H]`.
    pub(crate) fn expert_rows_bytes(self) -> usize {
        self.experts * self.max_tokens * 2 * self.hidden
    }
}

pub(crate) fn check_ranks(ranks: usize) -> Result<()> {
    require(ranks > 0, "expert parallelism needs at least one rank")?;
    at_most(ranks, MOST_RANKS, "ranks of expert parallelism", "split the team").map(drop)
}

/// The offsets at which parts of these lengths lie, and then their end.
fn offsets<const N: usize>(lengths: [usize; N]) -> ([usize; N], usize) {
    let mut end = 0;
    let place = |length: usize| {
        let start = end;
        end += length.next_multiple_of(ALIGN);
        start
    };
    (lengths.map(place), end)
}

/// The outbox of a low-latency dispatch.
pub(crate) struct DispatchMessage {
    /// The offsets of the counts, the routes, each expert's list of tokens, and the rows.
    pub parts: [usize; 4],
    pub end: usize,
    pub row_bytes: usize,
    /// A row is followed by its scales.
    pub row_stride: usize,
}

impl DispatchMessage {
    pub fn new(shape: Shape, format: Format, top_k: usize, has_lists: bool) -> Self {
        let Shape { max_tokens, hidden, experts } = shape;
        let row_bytes = if format == Format::Bf16 { 2 * hidden } else { hidden };
        let row_stride = (row_bytes + 4 * format.scale_words(hidden)).next_multiple_of(ALIGN);
        let lists = if has_lists { 2 * experts * max_tokens } else { 0 };
        let (parts, end) =
            offsets([4 * experts, 4 * max_tokens * top_k, lists, max_tokens * row_stride]);
        Self { parts, end, row_bytes, row_stride }
    }
}

/// A mailbox of a low-latency combine.
pub(crate) struct CombineMessage {
    /// The offsets of the weights, the numbers of lent rows, and the sums.
    pub parts: [usize; 3],
    pub end: usize,
}

impl CombineMessage {
    pub fn new(shape: Shape, top_k: usize) -> Self {
        // Each stripe has room for as many tokens as the longest, which less than doubles the total.
        let notes = 4 * 2 * shape.max_tokens * top_k;
        let (parts, end) = offsets([notes, notes, shape.max_tokens * 2 * shape.hidden]);
        Self { parts, end }
    }
}

#[test]
fn a_hint_and_any_larger_number_are_enough_for_the_shape() {
    for ranks in [1, 2, 7, 8, 33, 256] {
        for (max_tokens, hidden, local) in [(1, 128, 1), (128, 7168, 4), (1000, 384, 16)] {
            let shape = Shape { max_tokens, hidden, experts: local * ranks };
            let need = Sizes::low_latency(shape, ranks).unwrap();
            let hint = Sizes::low_latency_hint(shape, ranks).unwrap();
            for bytes in [hint, hint + 1, 3 * hint] {
                let got = Sizes::within(bytes, ranks, true);
                assert_eq!(got.max(need), got, "{shape:?} on {ranks} ranks");
                assert!(got.total(ranks) <= bytes);
            }
        }
    }
}
