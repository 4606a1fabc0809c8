// Low-latency dispatch. A rank casts its tokens into its outbox, and each rank that needs one reads
// it once and copies it to its experts.
//
// While the stripes are cast, block 0 numbers each expert's tokens, which gives every row its
// place. If there are blocks without a stripe, they come first.
#pragma once

#include "low_latency.hpp"

namespace farput::ep {

// Up to this many tokens, scales are written with their rows, which takes one round trip fewer.
constexpr u32 FEW_TOKENS = 16;
// The words of a row's scales that one thread gathers.
constexpr u32 GATHERED_WORDS = 32;

struct DispatchTables {
    // While sending, each expert's tokens so far. While receiving, [source][local expert].
    u32 counts[MOST_EXPERTS];
    // While sending, for each 32 tokens and each expert, which of them chose it. While receiving, a
    // batch's routes, and then the rows to which each of its tokens goes.
    u32 entries[2 * BATCH_ENTRIES];
    u64 sources[BATCH_ROWS];
    u32 copies[BATCH_ROWS];
    u32 tokens_of[MOST_RANKS];
};
static_assert(MOST_EXPERTS <= 2 * BATCH_ENTRIES);

struct Dispatcher {
    const LowLatencyDispatchCall& call;
    const Group& group;
    const Tokens& tokens;
    Exchange exchange;
    Ranks& ranks;
    DispatchTables& tables;

    FARPUT_DEVICE Handle handle() const { return {tokens, group.ranks}; }
    FARPUT_DEVICE u32 rows_per_expert() const { return group.ranks * tokens.most; }
    FARPUT_DEVICE u64 row_at(u32 token) const {
        return call.rows_at + u64{token} * call.row_stride;
    }

    // Whether a source's scales are written by the blocks without a stripe, in whole sectors.
    FARPUT_DEVICE bool has_gathered_scales(u32 source) const {
        return call.gathers_scales != 0 && tables.tokens_of[source] > FEW_TOKENS;
    }

    FARPUT_DEVICE void publish(u64 offset, u32 word) const {
        at<u32>(exchange.outbox() + offset) = word;
        if (exchange.has_host_outbox()) {
            at<u32>(exchange.host_outbox() + offset) = word;
        }
    }

    // Calls `body(choice, token, expert)` for the choices of some tokens, which it counts from
    // `first`.
    template <class Body> FARPUT_DEVICE void each_own(u32 first, u32 count, Body body) const {
        each(count * tokens.top_k, [&](u32 nth) {
            const u32 choice = first * tokens.top_k + nth;
            body(choice, nth / tokens.top_k,
                 expert_of(group, at<i64>(tokens.choices, choice), tokens.experts));
        });
    }

    // Publishes each choice's route, which is its expert and its number among that expert's tokens,
    // and each expert's count.
    FARPUT_DEVICE void send_routes() const {
        constexpr u32 MOST_WORDS = 16;
        const u32 experts = tokens.experts;
        const u32 top_k = tokens.top_k;
        const u32 tile = 32 * smaller(MOST_WORDS, 2 * BATCH_ENTRIES / experts);
        u32* chosen = tables.entries;
        each(experts, [&](u32 expert) { tables.counts[expert] = 0; });
        for (u32 first = 0; first < tokens.count; first += tile) {
            const u32 count = part_of(first, tile, tokens.count);
            const u32 words = divide_up(count, 32);
            each(words * experts, [&](u32 nth) { chosen[nth] = 0; });
            sync();
            each_own(first, count, [&](u32, u32 token, u32 expert) {
                if (expert != NONE) {
                    or_shared(&chosen[token / 32 * experts + expert], 1U << token % 32);
                }
            });
            sync();
            each_own(first, count, [&](u32 choice, u32 token, u32 expert) {
                u32 route = NONE;
                if (expert != NONE) {
                    const u32 own = chosen[token / 32 * experts + expert];
                    u32 number = tables.counts[expert] + count_bits(own & ((1U << token % 32) - 1));
                    for (u32 word = 0; word < token / 32; ++word) {
                        number += count_bits(chosen[word * experts + expert]);
                    }
                    route = expert << 16 | number;
                    if (call.gathers_scales != 0) {
                        at<u16>(exchange.outbox() + call.lists_at, expert * tokens.most + number) =
                            static_cast<u16>(first + token);
                    }
                }
                publish(call.routes_at + u64{4} * choice, route);
            });
            sync();
            each(experts, [&](u32 expert) {
                for (u32 word = 0; word < words; ++word) {
                    tables.counts[expert] += count_bits(chosen[word * experts + expert]);
                }
            });
            sync();
        }
        each(experts, [&](u32 e) { publish(call.counts_at + u64{4} * e, tables.counts[e]); });
        // The flag carries the number of tokens. If that is too large for it, the routes go up to
        // M.
        const u32 routed = tokens.count < PROGRESS ? tokens.count : tokens.most;
        each((routed - tokens.count) * top_k, [&](u32 nth) {
            publish(call.routes_at + u64{4} * (tokens.count * top_k + nth), NONE);
        });
        exchange.post(0, smaller<u64>(tokens.count, PROGRESS), [&](u32 rank, const Put& put) {
            const u64 bytes = u64{4} * tokens.local_experts;
            put(exchange.host_outbox(), call.counts_at + rank * bytes, bytes);
            put(exchange.host_outbox(), call.routes_at, u64{4} * routed * top_k);
        });
    }

    FARPUT_DEVICE bool is_on(u32 rank, i64 choice) const {
        return static_cast<u64>(choice) - u64{rank} * tokens.local_experts < tokens.local_experts;
    }

    FARPUT_DEVICE void remember_choices() const {
        each(tokens.count * tokens.top_k, [&](u32 nth) {
            const u32 expert = expert_of(group, at<i64>(tokens.choices, nth), tokens.experts);
            bool is_first = true;
            for (u32 earlier = nth - nth % tokens.top_k; earlier < nth; ++earlier) {
                is_first &= !is_on(expert / tokens.local_experts, at<i64>(tokens.choices, earlier));
            }
            handle().choice(0, nth) = expert | (is_first ? FIRST_ON_RANK : 0);
        });
    }

    FARPUT_DEVICE void send_step(u32 stripe, u32 step, u32 steps) const {
        const u32 count = tokens_in_step(group, stripe, step, tokens.count);
        const auto token = [&](u32 nth) { return token_in_step(group, stripe, step, nth); };
        const auto input = [&](u32 nth) { return call.x + u64{token(nth)} * 2 * tokens.hidden; };
        const auto staged = [&](u32 nth) { return exchange.outbox() + row_at(token(nth)); };
        if (call.format == BF16) {
            move_rows<Reuse::Soon, Reuse::Soon>(count, call.row_bytes, input, staged);
        } else {
            cast_rows(count, tokens.hidden, call.format, input, staged);
        }
        if (exchange.has_host_outbox()) {
            // Scales cross the bus in whole lines this way.
            sync();
            move_rows<Reuse::Soon, Reuse::Soon>(count, call.row_stride, staged, [&](u32 nth) {
                return exchange.host_outbox() + row_at(token(nth));
            });
        }
        exchange.post(
            1 + stripe, step + 1 == steps ? ALL_STEPS : step + 1, [&](u32 rank, const Put& put) {
                for (u32 nth = 0; nth < count; ++nth) {
                    bool is_needed = false;
                    for (u32 k = 0; k < tokens.top_k; ++k) {
                        is_needed |=
                            is_on(rank, at<i64>(tokens.choices, token(nth) * tokens.top_k + k));
                    }
                    put(exchange.host_outbox(), row_at(token(nth)),
                        is_needed ? call.row_stride : 0);
                }
            });
    }

    // Waits for every rank's routes, and for the first step of a stripe if the block has one. Then
    // it starts to load the counts, which are there after the next sync.
    //
    // All blocks must agree on whose rows are counted, and the bus serves reads of one address in
    // turn. So if ranks may be masked, or some are not mapped, block 0 relays the counts to the
    // rest.
    FARPUT_DEVICE void await_routes(u32 stripe) const {
        const bool is_relayed = group.shrinks != 0 || exchange.has_host_outbox();
        const bool hears_ranks = !is_relayed || exchange.block == 0;
        const u32 local = tokens.local_experts;
        State& state = state_of(group);
        if (!hears_ranks && thread() == THREADS - 1) {
            for (u32 polls = 0; acquire_device(&state.relayed_call) != ranks.call + 1ULL; ++polls) {
                between_polls(polls / 64);
            }
        }
        exchange.await((hears_ranks ? 1 : 0) + (stripe != NONE ? 1 : 0),
                       [=](u32 nth) { return hears_ranks && nth == 0 ? 0 : 1 + stripe; },
                       [](u32 line) { return line == 0 ? ANY_FLAG : 1; },
                       [&](u32 rank, u32 line, u64 flag) {
                           if (line == 0) {
                               const u32 count = flag & PROGRESS;
                               tables.tokens_of[rank] = count < PROGRESS ? count : tokens.most;
                           }
                       });
        if (!hears_ranks) {
            each(group.ranks,
                 [&](u32 rank) { tables.tokens_of[rank] = state.relayed_tokens[rank]; });
            each_aside(tokens.experts, [&](u32 n) { tables.counts[n] = state.relayed_counts[n]; });
            sync();
            return;
        }
        each_aside(tokens.experts, [&](u32 nth) {
            const u32 rank = nth / local;
            const u32 expert = group.rank * local + nth % local;
            tables.counts[nth] = tables.tokens_of[rank] == 0
                                     ? 0
                                     : at<u32>(ranks.outbox[rank] + call.counts_at, expert);
        });
        if (is_relayed) {
            each(group.ranks,
                 [&](u32 rank) { state.relayed_tokens[rank] = tables.tokens_of[rank]; });
            each_aside(tokens.experts, [&](u32 n) { state.relayed_counts[n] = tables.counts[n]; });
            sync();
            if (thread() == 0) {
                // Orders the block's copy of the counts before the word that the other blocks poll.
                fence_device();
                store_device(&state.relayed_call, ranks.call + 1ULL);
            }
        }
    }

    FARPUT_DEVICE void write_counts() const {
        sync();
        each_aside(group.ranks,
                   [&](u32 rank) { handle().tokens_of(rank) = tables.tokens_of[rank]; });
        each(tokens.local_experts, [&](u32 expert) {
            u32 total = 0;
            for (u32 rank = 0; rank < group.ranks; ++rank) {
                const u32 count = tables.counts[rank * tokens.local_experts + expert];
                at<u64>(call.source_ranges, expert * group.ranks + rank) = u64{total} << 32 | count;
                total += count;
            }
            at<u32>(call.counts, expert) = total;
            if (call.total_counts != 0) {
                at<u32>(call.total_counts, expert) += total;
            }
        });
    }

    // The row among all this rank's that a source's route leads to, or `NONE`.
    FARPUT_DEVICE u32 row_of(u32 source, u32 route) const {
        const u32 expert = (route >> 16) - group.rank * tokens.local_experts;
        if (expert >= tokens.local_experts) {
            return NONE;
        }
        u32 place = route & 0xffff;
        for (u32 rank = 0; rank < source; ++rank) {
            place += tables.counts[rank * tokens.local_experts + expert];
        }
        return place < rows_per_expert() ? expert * rows_per_expert() + place : NONE;
    }

    FARPUT_DEVICE u32& scale(u32 expert, u32 word, u32 place) const {
        return at<u32>(call.scales,
                       (u64{expert} * call.scale_words + word) * rows_per_expert() + place);
    }

    // Delivers a batch of a step's tokens.
    FARPUT_DEVICE void receive_batch(u32 stripe, u32 step, u32 first, u32 count) const {
        const u32 top_k = tokens.top_k;
        u32* routes = tables.entries;
        u32* rows = tables.entries + BATCH_ENTRIES;
        const Batch batch{group, tokens.top_k, stripe, step, first, count};
        batch.each_choice([&](u32 entry, u32 nth, u32 source, u32 token, u32 k) {
            const bool exists = token < tables.tokens_of[source] && ranks.is_out[source] == 0;
            const u64 outbox = ranks.outbox[source];
            routes[entry] = exists ? at<u32>(outbox + call.routes_at, token * top_k + k) : NONE;
            if (k == 0) {
                tables.sources[nth] = outbox + row_at(token);
                tables.copies[nth] = 0;
            }
        });
        sync();
        batch.each_choice([&](u32 entry, u32 nth, u32 source, u32 token, u32 k) {
            const u32 row = row_of(source, routes[entry]);
            if (token < tables.tokens_of[source]) {
                handle().row(source, token, k) = row;
            }
            if (row != NONE) {
                rows[nth * top_k + add_shared(&tables.copies[nth], 1)] = row;
                at<u32>(call.source_tokens, row) = token;
            }
        });
        sync();
        each_aside(count * call.scale_words, [&](u32 entry) {
            const u32 nth = entry / call.scale_words;
            const u32 word = entry - nth * call.scale_words;
            if (tables.copies[nth] != 0 && !has_gathered_scales(batch.source_of(nth))) {
                const u32 value = at<u32>(tables.sources[nth] + call.row_bytes, word);
                FARPUT_ROLLED
                for (u32 copy = 0; copy < tables.copies[nth]; ++copy) {
                    const u32 row = rows[nth * top_k + copy];
                    scale(row / rows_per_expert(), word, row % rows_per_expert()) = value;
                }
            }
        });
        copy_rows<Reuse::Soon, Reuse::EP_OUT>(
            count, call.row_bytes, [&](u32 nth) { return tables.copies[nth]; },
            [&](u32 nth) { return tables.sources[nth]; },
            [&](u32 nth, u32 copy) {
                return call.rows + u64{rows[nth * top_k + copy]} * call.row_bytes;
            });
        sync();
    }

    // Returns whether any rank has a later step.
    FARPUT_DEVICE bool receive_step(u32 stripe, u32 step) const {
        if (step == 0) {
            await_routes(stripe);
            if (exchange.block == 0) {
                write_counts();
            }
        } else {
            exchange.await(1 + stripe, step + 1, [](u32, u64) {});
        }
        const u32 most = largest_of(tables.tokens_of, group.ranks);
        const u32 count = tokens_in_step(group, stripe, step, most) * group.ranks;
        const u32 batch = rows_in_batch(tokens.top_k);
        for (u32 first = 0; first < count; first += batch) {
            receive_batch(stripe, step, first, part_of(first, batch, count));
        }
        return tokens_in_step(group, stripe, step + 1, most) != 0;
    }

    // Writes the scales of one row of an expert. Neighbouring threads take neighbouring rows.
    FARPUT_DEVICE void gather_scales_of(u32 expert, u32 place, u32 first_word) const {
        u32 source = 0;
        u32 number = place;
        while (source < group.ranks &&
               number >= tables.counts[source * tokens.local_experts + expert]) {
            number -= tables.counts[source++ * tokens.local_experts + expert];
        }
        if (source == group.ranks || ranks.is_out[source] != 0 || !has_gathered_scales(source)) {
            return;
        }
        const u32 list = (group.rank * tokens.local_experts + expert) * tokens.most;
        const u32 token = at<u16>(ranks.outbox[source] + call.lists_at, list + number);
        const u64 scales = ranks.outbox[source] + row_at(smaller(token, tokens.most - 1)) +
                           call.row_bytes + u64{4} * first_word;
        Vector vectors[GATHERED_WORDS / 4];
        FARPUT_UNROLLED
        for (u32 v = 0; v < GATHERED_WORDS / 4; ++v) {
            if (first_word + 4 * v < call.scale_words) {
                vectors[v] = load<Reuse::Soon>(scales + u64{16} * v);
            }
        }
        u32* target = &scale(expert, first_word, place);
        FARPUT_UNROLLED
        for (u32 word = 0; word < GATHERED_WORDS; ++word) {
            const u64 pair = word % 4 < 2 ? vectors[word / 4].low : vectors[word / 4].high;
            if (first_word + word < call.scale_words) {
                *target = static_cast<u32>(pair >> 32 * (word % 2));
            }
            target += rows_per_expert();
        }
    }

    // A scale by itself is a write of its own, and a row's scales would cost as much as the row. So
    // the blocks without a stripe go through the rows in their final order.
    FARPUT_DEVICE void gather_scales(u32 helpers) const {
        exchange.await(
            group.stripes, [](u32 nth) { return 1 + nth; }, [](u32) { return ALL_STEPS; },
            [](u32, u32, u64) {});
        const u32 local = tokens.local_experts;
        u32* totals = tables.entries;
        each(local, [&](u32 expert) {
            totals[expert] = 0;
            for (u32 rank = 0; rank < group.ranks; ++rank) {
                totals[expert] += tables.counts[rank * local + expert];
            }
        });
        sync();
        const u32 parts = divide_up(call.scale_words, GATHERED_WORDS);
        const u32 runs = divide_up(largest_of(totals, local), LANES);
        FARPUT_ROLLED
        for (u32 nth = thread() / LANES * helpers + exchange.block; nth < runs * local * parts;
             nth += WARPS * helpers) {
            const u32 expert = nth / parts % local;
            const u32 place = nth / parts / local * LANES + thread() % LANES;
            if (place < totals[expert]) {
                gather_scales_of(expert, place, nth % parts * GATHERED_WORDS);
            }
        }
    }
};

FARPUT_DEVICE void low_latency_dispatch(const LowLatencyDispatchCall& call, u32 block, u32 blocks) {
    FARPUT_BLOCK_SHARED Ranks ranks;
    FARPUT_BLOCK_SHARED DispatchTables tables;
    const Group& group = call.group;
    const Tokens& tokens = call.tokens;
    const Exchange exchange{group, ranks, block};
    const Dispatcher dispatcher{call, group, tokens, exchange, ranks, tables};
    const u32 helpers = blocks - group.stripes;
    const u32 stripe = block < helpers ? NONE : block - helpers;
    await_previous_kernel();
    if (exchange.sends() && stripe != NONE) {
        const u32 lines = tokens.hidden / 64;
        const u32 line = thread() % lines;
        if (const u32 token = token_in_step(group, stripe, 0, thread() / lines);
            token < tokens.count) {
            prefetch(call.x + (u64{token} * lines + line) * 128);
        }
    } else if (exchange.sends() && 16 * thread() < tokens.count * tokens.top_k) {
        prefetch(tokens.choices + u64{128} * thread());
    }
    exchange.begin(blocks);
    if (exchange.sends() && block == 0) {
        dispatcher.send_routes();
        dispatcher.remember_choices();
    }
    if (stripe != NONE) {
        const u32 steps = steps_of(group, stripe, tokens.count);
        in_steps(
            exchange, steps, [&](u32 step) { dispatcher.send_step(stripe, step, steps); },
            [&](u32 step) { return dispatcher.receive_step(stripe, step); });
    } else if (exchange.receives()) {
        dispatcher.await_routes(NONE);
        if (block == 0) {
            dispatcher.write_counts();
        }
        if (call.gathers_scales != 0 && largest_of(tables.tokens_of, group.ranks) > FEW_TOKENS) {
            dispatcher.gather_scales(helpers);
        }
    }
    exchange.end();
}

} // namespace farput::ep
