// What normal mode does before it moves rows: counting them, and telling each rank its share.
//
// A rank's tokens are cut into one run for each stripe. The route's handle has each rank's number
// of tokens, and then the first row here of each rank's each stripe.
#pragma once

#include "exchange.hpp"

namespace farput::ep {

// The tokens of one stripe of a rank.
struct Run {
    u32 first, count;
};

FARPUT_DEVICE Run run_of(const Group& group, u32 stripe, u32 tokens) {
    const u32 each = divide_up(tokens, group.stripes);
    return {stripe * each, part_of(stripe * each, each, tokens)};
}

// Stripe `stripes` of a rank is the first of the next.
FARPUT_DEVICE u32& first_row(const Group& group, u64 handle, u32 rank, u32 stripe) {
    return at<u32>(handle, group.ranks + rank * group.stripes + stripe);
}

FARPUT_DEVICE void layout(const LayoutCall& call, u32 /*block*/, u32 /*blocks*/) {
    FARPUT_BLOCK_SHARED u32 per_expert[MOST_EXPERTS];
    FARPUT_BLOCK_SHARED u32 per_rank[MOST_RANKS];
    const Group& group = call.group;
    const u32 local = call.experts / group.ranks;
    each(call.experts, [&](u32 expert) { per_expert[expert] = 0; });
    each(group.ranks, [&](u32 rank) { per_rank[rank] = 0; });
    sync();
    each(call.tokens, [&](u32 token) {
        u32 ranks[MOST_CHOICES];
        FARPUT_UNROLLED
        for (u32 k = 0; k < MOST_CHOICES; ++k) {
            const i64 choice =
                k < call.top_k ? at<i64>(call.choices, u64{token} * call.top_k + k) : -1;
            ranks[k] = expert_of(group, choice, call.experts);
        }
        const u64 in_rank = call.token_in_rank + u64{token} * group.ranks;
        for (u32 rank = 0; rank < group.ranks; ++rank) {
            at<u8>(in_rank, rank) = 0;
        }
        FARPUT_UNROLLED
        for (u32 k = 0; k < MOST_CHOICES; ++k) {
            if (ranks[k] != NONE) {
                add_shared(&per_expert[ranks[k]], 1);
                ranks[k] /= local;
                bool is_new = true;
                FARPUT_UNROLLED
                for (u32 earlier = 0; earlier < k; ++earlier) {
                    is_new &= ranks[earlier] != ranks[k];
                }
                if (is_new) {
                    add_shared(&per_rank[ranks[k]], 1);
                    at<u8>(in_rank, ranks[k]) = 1;
                }
            }
        }
    });
    sync();
    each(call.experts, [&](u32 e) { at<u32>(call.tokens_per_expert, e) = per_expert[e]; });
    each(group.ranks, [&](u32 rank) { at<u32>(call.tokens_per_rank, rank) = per_rank[rank]; });
}

// Each stripe's note has its rows for the receiver. Block 0 also sends these words: the sender's
// number of tokens, its tokens for every rank, and its choices of each of the receiver's experts.
FARPUT_DEVICE void send_counts(const PlanCall& call, const Exchange& exchange, u32* counts) {
    const Group& group = call.group;
    const u32 stripe = exchange.block;
    const Run run = run_of(group, stripe, call.tokens);
    const u32 local = call.experts / group.ranks;
    const u32 words = stripe == 0 ? 1 + group.ranks + local : 0;
    each(group.ranks, [&](u32 rank) { counts[rank] = 0; });
    sync();
    FARPUT_ROLLED
    for (u64 nth = thread(); nth < u64{run.count} * group.ranks; nth += THREADS) {
        if (at<u8>(call.token_in_rank, u64{run.first} * group.ranks + nth) != 0) {
            add_shared(&counts[nth % group.ranks], 1);
        }
    }
    each(group.ranks * words, [&](u32 nth) {
        const u32 rank = nth / words;
        const u32 word = nth % words;
        if (exchange.ranks.is_out[rank] != 0) {
            return;
        }
        at<u32>(exchange.ranks.to[rank] + call.counts_at, word) =
            word == 0 ? call.tokens
            : word <= group.ranks
                ? at<u32>(call.tokens_per_rank, word - 1)
                : at<u32>(call.tokens_per_expert, rank * local + word - 1 - group.ranks);
    });
    sync();
    const u64 note = Exchange::note_at(stripe, 0);
    each(group.ranks, [&](u32 rank) {
        if (exchange.ranks.is_out[rank] == 0) {
            at<u32>(exchange.ranks.to[rank] + note) = counts[rank];
        }
    });
    exchange.post(stripe, DONE, [&](u32 rank, const Put& put) {
        put(exchange.ranks.to[rank], note, 4);
        put(exchange.ranks.to[rank], call.counts_at, u64{4} * words);
    });
}

FARPUT_DEVICE void receive_counts(const PlanCall& call, const Exchange& exchange, u32* counts) {
    const Group& group = call.group;
    const Ranks& ranks = exchange.ranks;
    const auto word_of = [&](u32 rank, u32 word) {
        return ranks.is_out[rank] != 0 ? 0 : at<u32>(ranks.from[rank] + call.counts_at, word);
    };
    const auto row = [&](u32 rank, u32 stripe) -> u32& {
        return first_row(group, call.handle, rank, stripe);
    };
    sync();
    each(group.ranks, [&](u32 rank) { counts[rank] = 0; });
    sync();
    exchange.await(
        group.stripes, [](u32 nth) { return nth; }, [](u32) { return ANY_FLAG; },
        [&](u32 rank, u32 stripe, u64 flag) {
            const u32 count =
                flag == 0 ? 0 : at<u32>(ranks.from[rank] + Exchange::note_at(stripe, 0));
            row(rank, stripe) = count;
            add_shared(&counts[rank], count);
        });
    each(group.ranks, [&](u32 rank) {
        u32 next = 0;
        FARPUT_ROLLED
        for (u32 earlier = 0; earlier < rank; ++earlier) {
            next += ranks.is_out[earlier] != 0 ? 0 : counts[earlier];
        }
        for (u32 stripe = 0; stripe < group.stripes; ++stripe) {
            const u32 count = ranks.is_out[rank] != 0 ? 0 : row(rank, stripe);
            row(rank, stripe) = next;
            next += count;
        }
        if (rank + 1 == group.ranks) {
            row(rank, group.stripes) = next;
            report_of(group).rows = next;
        }
        at<u32>(call.handle, rank) = word_of(rank, 0);
        if (ranks.is_out[rank] == 0 && counts[rank] != word_of(rank, 1 + group.rank)) {
            drop_rank(group, rank, BAD_ROUTE);
        }
    });
    const u32 local = call.experts / group.ranks;
    each_aside(group.ranks + local, [&](u32 nth) {
        u32 total = 0;
        FARPUT_ROLLED
        for (u32 rank = 0; rank < group.ranks; ++rank) {
            total += word_of(rank, 1 + nth);
            if (nth < group.ranks) {
                at<u32>(call.rank_prefix, rank * group.ranks + nth) = total;
            }
        }
        if (nth >= group.ranks) {
            report_of(group).per_expert[nth - group.ranks] = total;
        }
    });
    sync();
    if (thread() == 0) {
        release(reinterpret_cast<u64>(&report_of(group).plan), call.number, false);
    }
}

FARPUT_DEVICE void plan(const PlanCall& call, u32 block, u32 blocks) {
    FARPUT_BLOCK_SHARED Ranks ranks;
    FARPUT_BLOCK_SHARED u32 counts[MOST_RANKS];
    const Exchange exchange{call.group, ranks, block};
    exchange.begin(blocks);
    send_counts(call, exchange, counts);
    if (block == 0) {
        receive_counts(call, exchange, counts);
    }
}

} // namespace farput::ep
