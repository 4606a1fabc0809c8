//! Every constant and structure that the host shares with the kernels. `kernels/abi.hpp` is generated
//! from it. Fields of 8 bytes come first, so that no structure has padding.

use bytemuck::{Pod, Zeroable};

macro_rules! shared {
    (
        $($(#[$constant_note:meta])* const $constant:ident = $value:expr;)*
        $(struct $name:ident {
            $($(#[$note:meta])* $field:ident: $kind:ident $([$count:expr])?,)*
        })*
    ) => {
        $($(#[$constant_note])* pub const $constant: usize = $value;)*
        $(
            #[derive(Clone, Copy, Debug, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name {
                $($(#[$note])* pub $field: shared!(@type $kind $($count)?),)*
            }
        )*

        #[cfg(test)]
        fn declarations() -> String {
            let mut text = String::new();
            $(text += &format!("constexpr u32 {} = {};\n", stringify!($constant), $constant);)*
            $(
                text += concat!("\nstruct ", stringify!($name), " {\n");
                $(
                    text += concat!("    ", stringify!($kind), " ", stringify!($field));
                    $(text += concat!("[", stringify!($count), "]");)?
                    text += ";\n";
                )*
                let (name, size) = (stringify!($name), size_of::<$name>());
                text += &format!("}};\nstatic_assert(sizeof({name}) == {size});\n");
            )*
            text
        }
    };
    (@type $kind:ident) => { $kind };
    (@type $kind:ident $count:expr) => { [$kind; $count] };
}

shared! {
    const BLOCK_THREADS = 1024;
    const MOST_RANKS = 256;
    const MOST_EXPERTS = 4096;
    const MOST_CHOICES = 16;

    /// The copies of each mailbox and outbox, with which calls take turns.
    const COPIES = 4;
    /// A stripe's flag and notes.
    const LINE_BYTES = 64;
    const SIGNATURE_BITS = 14;
    const INVERSE_BITS = 40;
    /// The most steps of a stripe in low-latency mode.
    const MOST_STEPS = 500;
    /// In normal mode, the steps that a stripe's ring holds, and the most rows that come in one.
    const RING_STEPS = 4;
    const STEP_ROWS = 2048;

    /// The phases of a call.
    const SEND = 1;
    const RECEIVE = 2;

    /// The links to ranks that are not mapped. The others are 0.
    const HOST = 1;
    const NETWORK = 2;

    /// The formats of rows.
    const BF16 = 0;
    const FP8 = 1;
    const FP8_POWER_OF_TWO = 2;
    const FP8_UE8M0 = 3;

    /// Why a kernel goes on without a rank.
    const NO_FAILURE = 0;
    const FAILED = 1;
    const FINISHED = 2;
    const TIMEOUT = 3;
    /// That rank has gone on without this one.
    const DROPPED = 4;
    const MISMATCH = 5;
    /// A route does not fit the arrays that came with it.
    const BAD_ROUTE = 6;

    // What a GPU knows of one rank. Each address is that of the first copy.
    struct Peer {
        /// This rank's mailbox there, or the copy of it in device memory.
        send: u64,
        /// Its mailbox here.
        receive: u64,
        outbox: u64,
        /// Its two combine buffers, if they are mapped.
        combine_buffers: u64,
        /// Whether it is masked, and how the two count their calls.
        pair: u64,
        link: u32,
        pe: u32,
    }

    // What a GPU's kernels keep between calls.
    struct State {
        tickets: u64,
        has_failed: u64,
        last_heartbeat: u64,
        /// The numbers of the calls that have only been sent.
        unreceived: u64[2],
        /// The counts that block 0 has heard, and the call that they are of, plus one.
        relayed_call: u64,
        relayed_tokens: u32[MOST_RANKS],
        relayed_counts: u32[MOST_EXPERTS],
    }

    // What kernels and the host tell each other, in pinned memory.
    struct Report {
        /// The first cause in the high half, and its rank in the low.
        failure: u64,
        /// A choice that names no expert. That is never 0.
        bad_expert: u64,
        experts: u64,
        changed_choice: u64,
        /// From the host: why each rank will not answer.
        gone: u64[MOST_RANKS],
        /// The number of the last plan that has ended, and its counts.
        plan: u64,
        rows: u64,
        per_expert: u32[MOST_EXPERTS],
        /// Whom a long wait is for, as `farput::gpu::awaited_rank` reads it.
        waiting: u64,
    }

    // A number, with what divides by it in a few instructions. A block's every warp repeats a division.
    struct Divisor {
        /// 2^40 over the value, rounded up. That is exact while dividend times value is below 2^40.
        inverse: u64,
        value: u64,
    }

    // What every kernel takes.
    struct Group {
        state: u64,
        peers: u64,
        report: u64,
        mailbox_bytes: u64,
        device_outbox: u64,
        /// It is 0 if this rank has no host link.
        host_outbox: u64,
        /// With a network: the `farput::Context`, and the symmetric address of this rank's mailboxes.
        context: u64,
        remote: u64,
        timeout_ns: u64,
        /// How long a rank is waited for at most, also if it is held up by another.
        patience_ns: u64,
        wait_cycles: u64,
        by_ranks: Divisor,
        by_stripes: Divisor,
        rank: u32,
        ranks: u32,
        shrinks: u32,
        /// A hash of all that the ranks' calls must agree on.
        signature: u32,
        phases: u32,
        /// The call's place in `State::unreceived`.
        parity: u32,
        stripes: u32,
        step_tokens: u32,
        spare: u32,
        /// Whether all ranks share one GPU and map each other, so that flags need less of a fence.
        is_on_one_gpu: u32,
    }

    struct Tokens {
        choices: u64,
        handle: u64,
        by_top_k: Divisor,
        by_local_experts: Divisor,
        count: u32,
        most: u32,
        hidden: u32,
        top_k: u32,
        experts: u32,
        local_experts: u32,
    }

    // Here and below, a field that ends in `_at` is an offset in a mailbox or an outbox.
    struct LowLatencyDispatchCall {
        group: Group,
        tokens: Tokens,
        x: u64,
        rows: u64,
        scales: u64,
        counts: u64,
        source_tokens: u64,
        source_ranges: u64,
        total_counts: u64,
        counts_at: u64,
        routes_at: u64,
        /// Each expert's tokens, in order.
        lists_at: u64,
        rows_at: u64,
        row_stride: u64,
        row_bytes: u32,
        scale_words: u32,
        format: u32,
        gathers_scales: u32,
        /// The tokens that block 0 numbers at once.
        tile: u32,
        /// The bits that hold a row's place among its expert's.
        place_bits: u32,
    }

    struct LowLatencyCombineCall {
        group: Group,
        tokens: Tokens,
        rows: u64,
        weights: u64,
        combined: u64,
        /// The combine buffer in which it lends its rows, or 0.
        lent: u64,
        buffer_bytes: u64,
        weights_at: u64,
        numbers_at: u64,
        sums_at: u64,
        /// Which of the two buffers that is.
        buffer: u32,
        stripe_tokens: u32,
        /// Up to this many tokens, a rank gets each expert's row by itself, in one slice for each stripe.
        few_tokens: u32,
        slice_vectors: u32,
    }

    struct LayoutCall {
        group: Group,
        choices: u64,
        tokens_per_rank: u64,
        tokens_per_expert: u64,
        token_in_rank: u64,
        tokens: u32,
        top_k: u32,
        experts: u32,
        spare: u32,
    }

    struct PlanCall {
        group: Group,
        tokens_per_rank: u64,
        tokens_per_expert: u64,
        token_in_rank: u64,
        rank_prefix: u64,
        handle: u64,
        counts_at: u64,
        number: u64,
        tokens: u32,
        experts: u32,
    }

    struct RouteArguments {
        token_in_rank: u64,
        handle: u64,
        ring_at: u64,
        row_stride: u64,
        tokens: u32,
        capacity: u32,
    }

    struct DispatchCall {
        group: Group,
        route: RouteArguments,
        x: u64,
        x_scales: u64,
        token_stride: u64,
        scale_stride: u64,
        choices: u64,
        weights: u64,
        rows: u64,
        scales: u64,
        row_choices: u64,
        row_weights: u64,
        source_tokens: u64,
        row_bytes: u32,
        scale_words: u32,
        top_k: u32,
        experts: u32,
    }

    struct CombineCall {
        group: Group,
        route: RouteArguments,
        rows: u64,
        row_weights: u64,
        source_tokens: u64,
        first_bias: u64,
        second_bias: u64,
        combined: u64,
        combined_weights: u64,
        hidden: u32,
        top_k: u32,
    }

    struct MaskCall {
        group: Group,
        /// Where to copy the masks, or 0 to change them.
        status: u64,
        first: u32,
        count: u32,
        is_masked: u32,
        /// Whether pairs that seem to be in step count from the start too.
        restarts: u32,
    }
}

impl Divisor {
    pub fn new(value: usize) -> Self {
        Self { inverse: (1_u64 << INVERSE_BITS).div_ceil(value as u64), value: value as u64 }
    }
}

#[test]
fn the_kernels_structures_are_those_of_rust() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/abi.hpp");
    let text = format!(
        "// Generated from ep/src/abi.rs, which explains each field. Do not edit.\n\
         // clang-format off\n#pragma once\n\n#include <farput/status.hpp>\n\n\
         namespace farput::ep {{\n\n{}\n}} // namespace farput::ep\n",
        declarations()
    );
    if std::env::var_os("REGENERATE").is_some() {
        std::fs::write(path, &text).unwrap();
    }
    let advice = "run `REGENERATE=1 cargo test -p farput-ep --lib`";
    assert!(std::fs::read_to_string(path).unwrap() == text, "abi.hpp is stale: {advice}");
}
