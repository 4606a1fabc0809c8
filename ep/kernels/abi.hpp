// Generated from ep/src/abi.rs, which explains each field. Do not edit.
// clang-format off
#pragma once

#include <farput/status.hpp>

namespace farput::ep {

constexpr u32 BLOCK_THREADS = 1024;
constexpr u32 MOST_RANKS = 256;
constexpr u32 MOST_EXPERTS = 4096;
constexpr u32 MOST_CHOICES = 16;
constexpr u32 COPIES = 4;
constexpr u32 LINE_BYTES = 64;
constexpr u32 SIGNATURE_BITS = 14;
constexpr u32 INVERSE_BITS = 40;
constexpr u32 MOST_STEPS = 500;
constexpr u32 RING_STEPS = 4;
constexpr u32 STEP_ROWS = 2048;
constexpr u32 SEND = 1;
constexpr u32 RECEIVE = 2;
constexpr u32 HOST = 1;
constexpr u32 NETWORK = 2;
constexpr u32 BF16 = 0;
constexpr u32 FP8 = 1;
constexpr u32 FP8_POWER_OF_TWO = 2;
constexpr u32 FP8_UE8M0 = 3;
constexpr u32 NO_FAILURE = 0;
constexpr u32 FAILED = 1;
constexpr u32 FINISHED = 2;
constexpr u32 TIMEOUT = 3;
constexpr u32 DROPPED = 4;
constexpr u32 MISMATCH = 5;
constexpr u32 BAD_ROUTE = 6;

struct Peer {
    u64 send;
    u64 receive;
    u64 outbox;
    u64 combine_buffers;
    u64 pair;
    u32 link;
    u32 pe;
};
static_assert(sizeof(Peer) == 48);

struct State {
    u64 tickets;
    u64 has_failed;
    u64 last_heartbeat;
    u64 unreceived[2];
    u64 relayed_call;
    u32 relayed_tokens[MOST_RANKS];
    u32 relayed_counts[MOST_EXPERTS];
};
static_assert(sizeof(State) == 17456);

struct Report {
    u64 failure;
    u64 bad_expert;
    u64 experts;
    u64 changed_choice;
    u64 gone[MOST_RANKS];
    u64 plan;
    u64 rows;
    u32 per_expert[MOST_EXPERTS];
    u64 waiting;
};
static_assert(sizeof(Report) == 18488);

struct Divisor {
    u64 inverse;
    u64 value;
};
static_assert(sizeof(Divisor) == 16);

struct Group {
    u64 state;
    u64 peers;
    u64 report;
    u64 mailbox_bytes;
    u64 device_outbox;
    u64 host_outbox;
    u64 context;
    u64 remote;
    u64 timeout_ns;
    u64 patience_ns;
    u64 wait_cycles;
    Divisor by_ranks;
    Divisor by_stripes;
    u32 rank;
    u32 ranks;
    u32 shrinks;
    u32 signature;
    u32 phases;
    u32 parity;
    u32 stripes;
    u32 step_tokens;
    u32 spare;
    u32 is_on_one_gpu;
};
static_assert(sizeof(Group) == 160);

struct Tokens {
    u64 choices;
    u64 handle;
    Divisor by_top_k;
    Divisor by_local_experts;
    u32 count;
    u32 most;
    u32 hidden;
    u32 top_k;
    u32 experts;
    u32 local_experts;
};
static_assert(sizeof(Tokens) == 72);

struct LowLatencyDispatchCall {
    Group group;
    Tokens tokens;
    u64 x;
    u64 rows;
    u64 scales;
    u64 counts;
    u64 source_tokens;
    u64 source_ranges;
    u64 total_counts;
    u64 counts_at;
    u64 routes_at;
    u64 lists_at;
    u64 rows_at;
    u64 row_stride;
    u32 row_bytes;
    u32 scale_words;
    u32 format;
    u32 gathers_scales;
    u32 tile;
    u32 place_bits;
};
static_assert(sizeof(LowLatencyDispatchCall) == 352);

struct LowLatencyCombineCall {
    Group group;
    Tokens tokens;
    u64 rows;
    u64 weights;
    u64 combined;
    u64 lent;
    u64 buffer_bytes;
    u64 weights_at;
    u64 numbers_at;
    u64 sums_at;
    u32 buffer;
    u32 stripe_tokens;
    u32 few_tokens;
    u32 slice_vectors;
};
static_assert(sizeof(LowLatencyCombineCall) == 312);

struct LayoutCall {
    Group group;
    u64 choices;
    u64 tokens_per_rank;
    u64 tokens_per_expert;
    u64 token_in_rank;
    u32 tokens;
    u32 top_k;
    u32 experts;
    u32 spare;
};
static_assert(sizeof(LayoutCall) == 208);

struct PlanCall {
    Group group;
    u64 tokens_per_rank;
    u64 tokens_per_expert;
    u64 token_in_rank;
    u64 rank_prefix;
    u64 handle;
    u64 counts_at;
    u64 number;
    u32 tokens;
    u32 experts;
};
static_assert(sizeof(PlanCall) == 224);

struct RouteArguments {
    u64 token_in_rank;
    u64 handle;
    u64 ring_at;
    u64 row_stride;
    u32 tokens;
    u32 capacity;
};
static_assert(sizeof(RouteArguments) == 40);

struct DispatchCall {
    Group group;
    RouteArguments route;
    u64 x;
    u64 x_scales;
    u64 token_stride;
    u64 scale_stride;
    u64 choices;
    u64 weights;
    u64 rows;
    u64 scales;
    u64 row_choices;
    u64 row_weights;
    u64 source_tokens;
    u32 row_bytes;
    u32 scale_words;
    u32 top_k;
    u32 experts;
};
static_assert(sizeof(DispatchCall) == 304);

struct CombineCall {
    Group group;
    RouteArguments route;
    u64 rows;
    u64 row_weights;
    u64 source_tokens;
    u64 first_bias;
    u64 second_bias;
    u64 combined;
    u64 combined_weights;
    u32 hidden;
    u32 top_k;
};
static_assert(sizeof(CombineCall) == 264);

struct MaskCall {
    Group group;
    u64 status;
    u32 first;
    u32 count;
    u32 is_masked;
    u32 restarts;
};
static_assert(sizeof(MaskCall) == 184);

} // namespace farput::ep
