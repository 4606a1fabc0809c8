// Low-latency combine. A rank returns its experts' rows in one of two ways, and says which in its
// flag:
//
// - It sums the rows of each token by their weights, and pushes the sum to the token's owner. So a
//   token crosses a link once, but the owner must first have sent the weights.
// - It lends the rows, if all ranks are mapped: they lie in its combine buffer, it tells each owner
//   where, and the owner reads them. The call ends only once all have, so the buffer is then free.
//
// An owner with only a few tokens instead gets each of its rows pushed, which takes one meeting.
// Each stripe then moves one slice of all those rows.
#pragma once

#include "low_latency.hpp"

namespace farput::ep {

// A lent row's number says here which of the two combine buffers it is in.
constexpr u32 BUFFER_SHIFT = 31;

// With few tokens, a thread has this many of a token's rows in flight.
constexpr u32 FEW_TERMS = 8;

struct CombineTables {
    Sums sums;
    // For each of a batch's terms, the choice that it belongs to.
    u32 choices[BATCH_ENTRIES];
    u32 tokens_of[MOST_RANKS];
    // The same for the ranks that have only a few tokens, which count as 0 above.
    u8 few_tokens_of[MOST_RANKS];
    // Whether each rank lends its rows.
    u8 is_lender[MOST_RANKS];
};

struct Combiner {
    const LowLatencyCombineCall& call;
    const Group& group;
    const Tokens& tokens;
    Exchange exchange;
    Ranks& ranks;
    CombineTables& tables;
    u32 stripe;
    // The most tokens of any rank that has more than a few.
    u32 most;

    FARPUT_DEVICE Handle handle() const { return {tokens, group.ranks}; }
    FARPUT_DEVICE u32 row_bytes() const { return 2 * tokens.hidden; }
    FARPUT_DEVICE u64 sum_at(u32 token) const { return call.sums_at + u64{token} * row_bytes(); }
    FARPUT_DEVICE bool lends() const { return call.lent != 0 && most != 0; }
    FARPUT_DEVICE bool has_few() const {
        return tokens.count <= call.few_tokens && call.few_tokens != 0;
    }

    // Whether the rows of this rank's own tokens are read where they are.
    FARPUT_DEVICE bool keeps_own() const { return lends() || group.phases == (SEND | RECEIVE); }

    // The place of a choice in a mailbox's weights and row numbers, where each stripe's are
    // together.
    FARPUT_DEVICE u32 note_of(u32 token, u32 k) const {
        return (stripe * call.stripe_tokens + token / group.by_stripes) * tokens.top_k + k;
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
        return (dispatched & ~FIRST_ON_RANK) / tokens.by_local_experts;
    }

    FARPUT_DEVICE void send_weights() const {
        const u32 count =
            has_few() ? 0 : tokens_in_stripe(group, stripe, tokens.count) * tokens.top_k;
        each(count, [&](u32 nth) {
            const u32 token = token_in_step(group, stripe, 0, nth / tokens.by_top_k);
            const u32 k = nth % tokens.by_top_k;
            const u32 choice = handle().choice(token, k);
            const float weight = weight_of(token, k, choice);
            if (choice != NONE && ranks.is_out[rank_of(choice)] == 0) {
                at<float>(ranks.to[rank_of(choice)] + call.weights_at, note_of(token, k)) = weight;
            }
        });
        if (lends()) {
            lend_rows();
        }
        exchange.post(stripe,
                      lends()     ? LENT | ALL_STEPS
                      : most == 0 ? ALL_STEPS
                                  : 1,
                      [&](u32 rank, const Put& put) {
                          put(ranks.to[rank], call.weights_at + u64{4} * note_of(stripe, 0),
                              u64{4} * count);
                      });
    }

    // Calls `body(entry, nth, source, token, k, row)` for each choice in a batch of the tokens that
    // have come here. They are numbered by turns from each source.
    template <class Body>
    FARPUT_DEVICE void each_received(u32 step, u32 first, u32 count, Body body) const {
        each_aside(count * tokens.top_k, [&](u32 entry) {
            const u32 nth = entry / tokens.by_top_k;
            const u32 k = entry - nth * tokens.top_k;
            const u32 source = (first + nth + group.rank) % group.by_ranks;
            const u32 token = token_in_step(group, stripe, step, (first + nth) / group.by_ranks);
            const bool exists = token < tables.tokens_of[source] && ranks.is_out[source] == 0;
            body(entry, nth, source, token, k, exists ? handle().row(source, token, k) : NONE);
        });
    }

    // Tells each owner its rows' numbers, and copies the rows to the combine buffer if need be.
    FARPUT_DEVICE void lend_rows() const {
        const u32 all = tokens_in_stripe(group, stripe, most) * group.ranks;
        const u32 batch = u32{BATCH_ENTRIES} / tokens.by_top_k;
        FARPUT_ROLLED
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
                copy_rows<Reuse::Never, Reuse::Soon>(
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
        exchange.await(stripe, need,
                       [&](u32 rank, u64 flag) { tables.is_lender[rank] = (flag & LENT) != 0; });
    }

    // Calls `body(nth, offset)` for each vector in this stripe's slice of `count` rows.
    template <class Body> FARPUT_DEVICE void each_in_slice(u32 count, Body body) const {
        const u32 first = stripe * call.slice_vectors;
        const u32 vectors = part_of(first, call.slice_vectors, tokens.hidden / 8);
        each(count * vectors, [&](u32 nth) { body(nth / vectors, 16 * (first + nth % vectors)); });
    }

    // Pushes each row of the ranks that have few tokens to the place of its choice.
    FARPUT_DEVICE void send_few() const {
        u32 longest = 0;
        FARPUT_ROLLED
        for (u32 rank = 0; rank < group.ranks && call.few_tokens != 0; ++rank) {
            longest = larger<u32>(longest, tables.few_tokens_of[rank]);
        }
        each_in_slice(longest * group.ranks, [&](u32 nth, u32 offset) {
            const u32 source = nth % group.by_ranks;
            const u32 token = nth / group.by_ranks;
            if (token >= tables.few_tokens_of[source] || ranks.is_out[source] != 0) {
                return;
            }
            FARPUT_ROLLED
            for (u32 first = 0; first < tokens.top_k; first += FEW_TERMS) {
                u32 rows[FEW_TERMS];
                Vector values[FEW_TERMS];
                FARPUT_UNROLLED
                for (u32 k = 0; k < FEW_TERMS; ++k) {
                    rows[k] =
                        first + k < tokens.top_k ? handle().row(source, token, first + k) : NONE;
                }
                FARPUT_UNROLLED
                for (u32 k = 0; k < FEW_TERMS; ++k) {
                    if (rows[k] != NONE) {
                        values[k] =
                            load<Reuse::Soon>(call.rows + u64{rows[k]} * row_bytes() + offset);
                    }
                }
                const u64 target = ranks.to[source] + sum_at(token * tokens.top_k + first) + offset;
                FARPUT_UNROLLED
                for (u32 k = 0; k < FEW_TERMS; ++k) {
                    if (rows[k] != NONE) {
                        store<Reuse::Soon>(target + u64{k} * row_bytes(), values[k]);
                    }
                }
            }
        });
    }

    FARPUT_DEVICE void receive_few() const {
        Sums& sums = tables.sums;
        each_aside(tokens.count * tokens.top_k, [&](u32 nth) {
            const u32 choice = handle().choice(0, nth);
            sums.weights[nth] = weight_of(0, nth, choice);
            tables.choices[nth] = choice == NONE ? 0 : rank_of(choice);
        });
        // These rows come before a rank's first flag.
        await(1);
        each_in_slice(tokens.count, [&](u32 token, u32 offset) {
            const u32 end = (token + 1) * tokens.top_k;
            float totals[8] = {};
            FARPUT_ROLLED
            for (u32 first = token * tokens.top_k; first < end; first += FEW_TERMS) {
                Vector values[FEW_TERMS];
                FARPUT_UNROLLED
                for (u32 k = 0; k < FEW_TERMS; ++k) {
                    const u32 nth = first + k;
                    if (nth < end && sums.weights[nth] != 0 &&
                        ranks.is_out[tables.choices[nth]] == 0) {
                        values[k] = load<Reuse::Soon>(ranks.from[tables.choices[nth]] +
                                                      sum_at(nth) + offset);
                    }
                }
                FARPUT_UNROLLED
                for (u32 k = 0; k < FEW_TERMS; ++k) {
                    const bool counts =
                        first + k < end && ranks.is_out[tables.choices[first + k]] == 0;
                    add_weighted(totals, values[k], counts ? sums.weights[first + k] : 0);
                }
            }
            store<Reuse::Soon>(call.combined + u64{token} * row_bytes() + offset, pack(totals));
        });
    }

    FARPUT_DEVICE void send_sums(u32 step, u32 steps) const {
        Sums& sums = tables.sums;
        const u32 in_step = tokens_in_step(group, stripe, step, most);
        const u32 all = in_step * group.ranks;
        const u32 batch = rows_in_batch(tokens.top_k);
        FARPUT_ROLLED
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
                const u32 nth = entry / tokens.by_top_k;
                const u32 source = (first + nth + group.rank) % group.by_ranks;
                const u32 token =
                    token_in_step(group, stripe, step, (first + nth) / group.by_ranks);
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
            sums.run<Reuse::Never, Reuse::Soon>(count, tokens.top_k, row_bytes());
        }
        exchange.post(
            stripe, step + 1 == steps ? ALL_STEPS : step + 2, [&](u32 rank, const Put& put) {
                FARPUT_ROLLED
                for (u32 nth = 0; nth < tokens_in_step(group, stripe, step, tables.tokens_of[rank]);
                     ++nth) {
                    const u32 token = token_in_step(group, stripe, step, nth);
                    bool is_here = false;
                    FARPUT_ROLLED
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
        const bool is_own = rank == group.rank && keeps_own();
        if (!is_own && tables.is_lender[rank] == 0) {
            weight = 1;
            const u64 sum =
                (ranks.from[rank] + sum_at(token)) | (ranks.links[rank] == 0 ? Sums::SPENT : 0);
            return (choice & FIRST_ON_RANK) != 0 ? sum : 0;
        }
        const u32 number =
            is_own ? own_row : at<u32>(ranks.from[rank] + call.numbers_at, note_of(token, k));
        const u32 row = number & ~(1U << BUFFER_SHIFT);
        const u64 lent = ranks.shown[rank] + (number >> BUFFER_SHIFT) * call.buffer_bytes;
        const u64 buffer = !is_own ? lent : lends() ? call.lent : call.rows;
        const bool exists = row < tokens.experts * tokens.most && weight != 0;
        return exists ? buffer + u64{row} * row_bytes() : 0;
    }

    // Calls `body(entry, nth, token, k)` for each choice in a batch of this rank's own tokens.
    template <class Body>
    FARPUT_DEVICE void each_own(u32 step, u32 first, u32 count, Body body) const {
        each_aside(count * tokens.top_k, [&](u32 entry) {
            const u32 nth = entry / tokens.by_top_k;
            body(entry, nth, token_in_step(group, stripe, step, first + nth),
                 entry - nth * tokens.top_k);
        });
    }

    // Returns whether there is a later step.
    FARPUT_DEVICE bool receive_step(u32 step) const {
        if (has_few()) {
            receive_few();
            return false;
        }
        Sums& sums = tables.sums;
        const u32 all = tokens_in_step(group, stripe, step, tokens.count);
        const u32 batch = rows_in_batch(tokens.top_k);
        const bool is_last = tokens_in_step(group, stripe, step + 1, tokens.count) == 0;
        FARPUT_ROLLED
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
            sums.run<Reuse::Never, Reuse::Soon>(count, tokens.top_k, row_bytes());
        }
        return !is_last;
    }

    FARPUT_DEVICE void return_lent_rows() const {
        bool has_borrowed = lends();
        FARPUT_ROLLED
        for (u32 rank = 0; rank < group.ranks; ++rank) {
            has_borrowed |= tables.is_lender[rank] != 0;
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
    const Handle handle{tokens, group.ranks};
    await_previous_kernel();
    if (const u32 token = token_in_step(group, block, 0, thread()); token < tokens.count) {
        prefetch(tokens.choices + u64{8} * token * tokens.top_k);
        prefetch(call.weights + u64{4} * token * tokens.top_k);
    }
    // These are not the threads that `begin` uses, so that all the loads are in flight together.
    FARPUT_ROLLED
    for (u32 rank = (thread() + THREADS / 2) % THREADS; rank < group.ranks; rank += THREADS) {
        const u32 count =
            handle.tokens_of(rank) == NONE ? 0 : smaller(handle.tokens_of(rank), tokens.most);
        tables.tokens_of[rank] = count > call.few_tokens ? count : 0;
        tables.few_tokens_of[rank] = count > call.few_tokens ? 0 : count;
        prefetch(reinterpret_cast<u64>(&handle.row(rank, 0, 0)));
    }
    exchange.begin(blocks, true);
    if (group.shrinks != 0) {
        // A rank that has been unmasked since the dispatch has no rows to return.
        each(group.ranks,
             [&](u32 rank) { ranks.is_out[rank] |= handle.tokens_of(rank) == NONE ? 1 : 0; });
        sync();
    }
    const u32 most = largest_of(tables.tokens_of, group.ranks);
    const Combiner combiner{call, group, tokens, exchange, ranks, tables, block, most};
    if (exchange.sends()) {
        combiner.send_few();
        combiner.send_weights();
    }
    const u32 steps = combiner.lends() || most == 0 ? 0 : steps_of(group, block, most);
    in_steps(
        exchange, steps, [&](u32 step) { combiner.send_sums(step, steps); },
        [&](u32 step) { return combiner.receive_step(step); });
    if (exchange.receives()) {
        combiner.return_lent_rows();
    }
    exchange.end();
}

} // namespace farput::ep
