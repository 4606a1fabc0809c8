// What the two low-latency kernels share.
//
// Token t belongs to stripe t % stripes. One block sends a stripe, and the same block of every rank
// receives it, so no block waits for a whole grid. Over a slow link a stripe goes in several steps,
// so that both directions are busy at once. A mailbox holds all of them, so sending never waits for
// room.
#pragma once

#include "exchange.hpp"
#include "rows.hpp"

namespace farput::ep {

// The progress of a stripe that has sent all its steps.
constexpr u32 ALL_STEPS = MOST_STEPS + 1;

// In the handle, a bit beside a choice's expert: no earlier choice of the token is on that rank.
constexpr u32 FIRST_ON_RANK = 1U << 16;

// The parts of the handle that a dispatch leaves for the combine.
struct Handle {
    const Tokens& tokens;
    u32 ranks;

    // How many of a rank's tokens `row` covers, or `NONE` if the dispatch went without that rank.
    FARPUT_DEVICE u32& tokens_of(u32 rank) const { return at<u32>(tokens.handle, rank); }
    // This rank's own choices, or `NONE`.
    FARPUT_DEVICE u32& choice(u32 token, u32 k) const {
        return at<u32>(tokens.handle, ranks + u64{token} * tokens.top_k + k);
    }
    // The row here that a rank's choice has got, or `NONE`.
    FARPUT_DEVICE u32& row(u32 rank, u32 token, u32 k) const {
        return at<u32>(tokens.handle,
                       ranks + (u64{rank + 1} * tokens.most + token) * tokens.top_k + k);
    }
};

FARPUT_DEVICE u32 token_in_step(const Group& group, u32 stripe, u32 step, u32 nth) {
    return (step * group.step_tokens + nth) * group.stripes + stripe;
}

FARPUT_DEVICE u32 tokens_in_stripe(const Group& group, u32 stripe, u32 tokens) {
    return (tokens + group.stripes - 1 - stripe) / group.by_stripes;
}

FARPUT_DEVICE u32 tokens_in_step(const Group& group, u32 stripe, u32 step, u32 tokens) {
    return part_of(step * group.step_tokens, group.step_tokens,
                   tokens_in_stripe(group, stripe, tokens));
}

// A stripe without tokens still has a step, for its flag.
FARPUT_DEVICE u32 steps_of(const Group& group, u32 stripe, u32 tokens) {
    const u32 count = tokens_in_stripe(group, stripe, tokens);
    return count <= group.step_tokens ? 1 : divide_up(count, group.step_tokens);
}

// Some of the tokens that all ranks have in one step, numbered by turns from each rank.
struct Batch {
    const Group& group;
    const Tokens& tokens;
    u32 stripe, step, first, count;

    FARPUT_DEVICE u32 source_of(u32 nth) const {
        return (first + nth + group.rank) % group.by_ranks;
    }

    // Calls `body(entry, nth, source, token, k)` for each of their choices.
    template <class Body> FARPUT_DEVICE void each_choice(Body body) const {
        each(count * tokens.top_k, [&](u32 entry) {
            const u32 nth = entry / tokens.by_top_k;
            const u32 token = token_in_step(group, stripe, step, (first + nth) / group.by_ranks);
            body(entry, nth, source_of(nth), token, entry - nth * tokens.top_k);
        });
    }
};

// Runs the call's phases, with the sending one step ahead. `receive` says whether there is more.
template <class Send, class Receive>
FARPUT_DEVICE void in_steps(const Exchange& exchange, u32 steps, Send send, Receive receive) {
    u32 sent = exchange.sends() ? 0 : steps;
    bool has_more = exchange.receives();
    FARPUT_ROLLED
    for (u32 received = 0; sent < steps || has_more;) {
        if (sent < steps && (!has_more || sent <= received + 1)) {
            send(sent++);
        } else {
            has_more = receive(received++);
        }
    }
}

} // namespace farput::ep
