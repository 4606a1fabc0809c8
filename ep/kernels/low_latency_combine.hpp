// Low-latency combine. A rank returns its experts' rows in one of two ways, and says which in its
// flag:
//
// - It sums the rows of each token by their weights, and pushes the sum to the token's owner. So a
//   token crosses a link once, but the owner must first have sent the weights.
// - It lends the rows, if all ranks are mapped: they lie in its combine buffer, it tells each owner
//   where, and the owner reads them. The call ends only once all have, so the buffer is then free.
#pragma once

#include "low_latency.hpp"

namespace farput::ep {

// A lent row's number says here which of the two combine buffers it is in.
constexpr u32 BUFFER_SHIFT = 31;

struct CombineTables {
    Sums sums;
    // For each of a batch's terms, the choice that it belongs to.
    u32 choices[BATCH_ENTRIES];
    u32 tokens_of[MOST_RANKS];
    // Where the rows are of each rank that lends them, or 0.
    u64 lent[MOST_RANKS];
};

struct Combiner {
    const LowLatencyCombineCall& call;
    const Group& group;
    const Tokens& tokens;
    Exchange exchange;
    Ranks& ranks;
    CombineTables& tables;
    u32 stripe;

    FARPUT_DEVICE Handle handle() const { return {tokens, group.ranks}; }
    FARPUT_DEVICE u32 row_bytes() const { return 2 * tokens.hidden; }
    FARPUT_DEVICE u64 sum_at(u32 token) const { return call.sums_at + u64{token} * row_bytes(); }
    FARPUT_DEVICE bool lends() const { return call.lent != 0; }

    // Whether the rows of this rank's own tokens are read where they are.
    FARPUT_DEVICE bool keeps_own() const { return lends() || group.phases == (SEND | RECEIVE); }

    // The place of a choice in a mailbox's weights and row numbers, where each stripe's are
    // together.
    FARPUT_DEVICE u32 note_of(u32 token, u32 k) const {
        return (stripe * call.stripe_tokens + token / group.stripes) * tokens.top_k + k;
    }

    // A choice's weight, which is 0 if it has been dropped since the dispatch.
    FARPUT_DEVICE float weight_of(u32 token, u32 k, u32 dispatched) const {
        const u32 nth = token * tokens.top_k + k;
        const float weight = at<float>(call.weights, nth);
        const u32 expert = expert_of(group, at<i64>(tokens.choices, nth), tokens.experts);
        if (expert != NONE && (dispatched == NONE || expert != (dispatched & ~FIRST_ON_RANK))) {
            store_host<8>(&report_of(group).changed_choice, 1);
            return 0;
        }
        return expert == NONE ? 0 : weight;
    }

    FARPUT_DEVICE u32 rank_of(u32 dispatched) const {
        return (dispatched & ~FIRST_ON_RANK) / tokens.local_experts;
    }

    FARPUT_DEVICE void send_weights() const {
        const u32 count = tokens_in_stripe(group, stripe, tokens.count) * tokens.top_k;
        each(count, [&](u32 nth) {
            const u32 token = token_in_step(group, stripe, 0, nth / tokens.top_k);
            const u32 k = nth % tokens.top_k;
            const u32 choice = handle().choice(token, k);
            const float weight = weight_of(token, k, choice);
            if (choice != NONE && ranks.is_out[rank_of(choice)] == 0) {
                at<float>(ranks.to[rank_of(choice)] + call.weights_at, note_of(token, k)) = weight;
            }
        });
        if (lends()) {
            lend_rows();
        }
        exchange.post(stripe, lends() ? LENT | ALL_STEPS : 1, [&](u32 rank, const Put& put) {
            put(ranks.to[rank], call.weights_at + u64{4} * note_of(stripe, 0), u64{4} * count);
        });
    }

    // Calls `body(entry, nth, source, token, k, row)` for each choice in a batch of the tokens that
    // have come here. They are numbered by turns from each source.
    template <class Body>
    FARPUT_DEVICE void each_received(u32 step, u32 first, u32 count, Body body) const {
        each_aside(count * tokens.top_k, [&](u32 entry) {
            const u32 nth = entry / tokens.top_k;
            const u32 k = entry - nth * tokens.top_k;
            const u32 source = (first + nth + group.rank) % group.ranks;
            const u32 token = token_in_step(group, stripe, step, (first + nth) / group.ranks);
            const bool exists = token < tables.tokens_of[source] && ranks.is_out[source] == 0;
            body(entry, nth, source, token, k, exists ? handle().row(source, token, k) : NONE);
        });
    }

    // Tells each owner its rows' numbers, and copies the rows to the combine buffer if need be.
    FARPUT_DEVICE void lend_rows() const {
        const u32 most = largest_of(tables.tokens_of, group.ranks);
        const u32 all = tokens_in_stripe(group, stripe, most) * group.ranks;
        const u32 batch = BATCH_ENTRIES / tokens.top_k;
        for (u32 first = 0; first < all; first += batch) {
            const u32 count = part_of(first, batch, all);
            each_received(0, first, count,
                          [&](u32 entry, u32, u32 source, u32 token, u32 k, u32 row) {
                              tables.choices[entry] = row;
                              if (row != NONE) {
                                  at<u32>(ranks.to[source] + call.numbers_at, note_of(token, k)) =
                                      row | call.buffer << BUFFER_SHIFT;
                              }
                          });
            if (call.rows != call.lent) {
                const auto offset = [&](u32 entry) {
                    return u64{tables.choices[entry]} * row_bytes();
                };
                sync();
                copy_rows<Reuse::EP_IN, Reuse::Soon>(
                    count * tokens.top_k, row_bytes(),
                    [&](u32 entry) { return tables.choices[entry] != NONE ? 1U : 0U; },
                    [&](u32 entry) { return call.rows + offset(entry); },
                    [&](u32 entry, u32) { return call.lent + offset(entry); });
                sync();
            }
        }
    }

    // Waits for a progress from every rank, and notes which of them lend their rows.
    FARPUT_DEVICE void await(u32 need) const {
        exchange.await(stripe, need, [&](u32 rank, u64 flag) {
            const u64 buffer = peer_of(group, rank).combine_buffers;
            tables.lent[rank] = (flag & LENT) != 0 ? buffer : 0;
            if (rank == group.rank && keeps_own()) {
                tables.lent[rank] = lends() ? call.lent : call.rows;
            }
        });
    }

    FARPUT_DEVICE void send_sums(u32 step, u32 steps, u32 most) const {
        Sums& sums = tables.sums;
        const u32 in_step = tokens_in_step(group, stripe, step, most);
        const u32 all = in_step * group.ranks;
        const u32 batch = rows_in_batch(tokens.top_k);
        for (u32 first = 0; first < all; first += batch) {
            const u32 count = part_of(first, batch, all);
            // The rows are looked up before the wait, and their weights after it.
            each(count, [&](u32 nth) { sums.targets[nth] = 0; });
            each_received(step, first, count, [&](u32 entry, u32, u32 source, u32, u32, u32 row) {
                tables.choices[entry] = source == group.rank && keeps_own() ? NONE : row;
            });
            if (step == 0 && first == 0) {
                exchange.await(stripe, 1, [](u32, u64) {});
            } else {
                sync();
            }
            each_aside(count * tokens.top_k, [&](u32 entry) {
                const u32 nth = entry / tokens.top_k;
                const u32 source = (first + nth + group.rank) % group.ranks;
                const u32 token = token_in_step(group, stripe, step, (first + nth) / group.ranks);
                const u32 row = ranks.is_out[source] != 0 ? NONE : tables.choices[entry];
                float weight = 0;
                if (row != NONE) {
                    const u32 note = note_of(token, entry - nth * tokens.top_k);
                    weight = at<float>(ranks.from[source] + call.weights_at, note);
                    sums.targets[nth] = ranks.to[source] + sum_at(token);
                }
                sums.terms[entry] = weight != 0 ? call.rows + u64{row} * row_bytes() : 0;
                sums.weights[entry] = weight;
            });
            sums.run<Reuse::EP_IN, Reuse::Soon>(count, tokens.top_k, row_bytes());
        }
        exchange.post(
            stripe, step + 1 == steps ? ALL_STEPS : step + 2, [&](u32 rank, const Put& put) {
                for (u32 nth = 0; nth < tokens_in_step(group, stripe, step, tables.tokens_of[rank]);
                     ++nth) {
                    const u32 token = token_in_step(group, stripe, step, nth);
                    bool is_here = false;
                    for (u32 k = 0; k < tokens.top_k; ++k) {
                        is_here |= handle().row(rank, token, k) != NONE;
                    }
                    put(ranks.to[rank], sum_at(token), is_here ? row_bytes() : 0);
                }
            });
    }

    // Where the term for one of this rank's choices is, or 0. `weight` becomes 1 if it is a sum.
    FARPUT_DEVICE u64 term_of(u32 token, u32 k, u32 choice, u32 own_row, float& weight) const {
        const u32 rank = rank_of(choice);
        if (choice == NONE || ranks.is_out[rank] != 0) {
            return 0;
        }
        if (tables.lent[rank] == 0) {
            weight = 1;
            return (choice & FIRST_ON_RANK) != 0 ? ranks.from[rank] + sum_at(token) : 0;
        }
        const u32 number = rank == group.rank
                               ? own_row
                               : at<u32>(ranks.from[rank] + call.numbers_at, note_of(token, k));
        const u32 row = number & ~(1U << BUFFER_SHIFT);
        const u64 buffer = tables.lent[rank] + (number >> BUFFER_SHIFT) * call.buffer_bytes;
        const bool exists = row < tokens.experts * tokens.most && weight != 0;
        return exists ? buffer + u64{row} * row_bytes() : 0;
    }

    // Calls `body(entry, nth, token, k)` for each choice in a batch of this rank's own tokens.
    template <class Body>
    FARPUT_DEVICE void each_own(u32 step, u32 first, u32 count, Body body) const {
        each_aside(count * tokens.top_k, [&](u32 entry) {
            const u32 nth = entry / tokens.top_k;
            body(entry, nth, token_in_step(group, stripe, step, first + nth),
                 entry - nth * tokens.top_k);
        });
    }

    // Returns whether there is a later step.
    FARPUT_DEVICE bool receive_step(u32 step) const {
        Sums& sums = tables.sums;
        const u32 all = tokens_in_step(group, stripe, step, tokens.count);
        const u32 batch = rows_in_batch(tokens.top_k);
        const bool is_last = tokens_in_step(group, stripe, step + 1, tokens.count) == 0;
        for (u32 first = 0; first == 0 || first < all; first += batch) {
            const u32 count = part_of(first, batch, all);
            // What this rank knows by itself is loaded before the wait.
            each_own(step, first, count, [&](u32 entry, u32 nth, u32 token, u32 k) {
                const u32 choice = handle().choice(token, k);
                const u32 own_row = handle().row(group.rank, token, k);
                sums.weights[entry] = weight_of(token, k, choice);
                sums.terms[entry] = own_row;
                sums.targets[nth] = call.combined + u64{token} * row_bytes();
                tables.choices[entry] = choice;
            });
            if (first == 0) {
                await(step + 2);
            }
            each_own(step, first, count, [&](u32 entry, u32, u32 token, u32 k) {
                const auto own_row = static_cast<u32>(sums.terms[entry]);
                sums.terms[entry] =
                    term_of(token, k, tables.choices[entry], own_row, sums.weights[entry]);
            });
            sums.run<Reuse::EP_IN, Reuse::Soon>(count, tokens.top_k, row_bytes());
        }
        return !is_last;
    }

    FARPUT_DEVICE void return_lent_rows() const {
        bool has_borrowed = lends();
        for (u32 rank = 0; rank < group.ranks; ++rank) {
            has_borrowed |= rank != group.rank && tables.lent[rank] != 0;
        }
        if (has_borrowed) {
            exchange.post_done(stripe, lends() ? LENT : 0);
        }
        if (lends()) {
            exchange.await(stripe, ONLY_DONE, [](u32, u64) {});
        }
    }
};

FARPUT_DEVICE void low_latency_combine(const LowLatencyCombineCall& call, u32 block, u32 blocks) {
    FARPUT_BLOCK_SHARED Ranks ranks;
    FARPUT_BLOCK_SHARED CombineTables tables;
    const Group& group = call.group;
    const Tokens& tokens = call.tokens;
    const Exchange exchange{group, ranks, block};
    const Combiner combiner{call, group, tokens, exchange, ranks, tables, block};
    await_previous_kernel();
    if (const u32 token = token_in_step(group, block, 0, thread()); token < tokens.count) {
        prefetch(tokens.choices + u64{8} * token * tokens.top_k);
        prefetch(call.weights + u64{4} * token * tokens.top_k);
    }
    // These are not the threads that `begin` uses, so that all the loads are in flight together.
    for (u32 rank = (thread() + THREADS / 2) % THREADS; rank < group.ranks; rank += THREADS) {
        tables.tokens_of[rank] = smaller(combiner.handle().tokens_of(rank), tokens.most);
    }
    exchange.begin(blocks);
    if (exchange.sends()) {
        combiner.send_weights();
    }
    const u32 most = largest_of(tables.tokens_of, group.ranks);
    const u32 steps = combiner.lends() ? 0 : steps_of(group, block, most);
    in_steps(
        exchange, steps, [&](u32 step) { combiner.send_sums(step, steps, most); },
        [&](u32 step) { return combiner.receive_step(step); });
    if (exchange.receives()) {
        combiner.return_lent_rows();
    }
    exchange.end();
}

} // namespace farput::ep
