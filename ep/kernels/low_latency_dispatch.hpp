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
// A warp gathers the scales of this many rows, which fill a sector of the cache for each word.
constexpr u32 SECTOR_ROWS = 8;

struct DispatchTables {
    // While sending, each expert's tokens so far. While receiving, [source][local expert].
    u32 counts[MOST_EXPERTS];
    // While sending, for each 32 tokens and each expert, which of them chose it. While receiving, a
    // batch's routes, and then the rows to which each of its tokens goes.
    u32 entries[2 * BATCH_ENTRIES];
    u64 sources[BATCH_ROWS];
    u32 copies[BATCH_ROWS];
    u32 tokens_of[MOST_RANKS];
    u32 most_rows;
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

    FARPUT_DEVICE u64 count_in_flag() const { return smaller<u64>(tokens.count, PROGRESS); }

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
            body(choice, nth / tokens.by_top_k,
                 expert_of(group, at<i64>(tokens.choices, choice), tokens.experts));
        });
    }

    // Publishes each choice's route, which is its expert and its number among that expert's tokens,
    // and each expert's count.
    FARPUT_DEVICE void send_routes() const {

        const u32 experts = tokens.experts;
        const u32 top_k = tokens.top_k;

        u32* chosen = tables.entries;
        each(experts, [&](u32 expert) { tables.counts[expert] = 0; });
        FARPUT_ROLLED
        for (u32 first = 0; first < tokens.count; first += call.tile) {
            const u32 count = part_of(first, call.tile, tokens.count);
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
                    FARPUT_ROLLED
                    for (u32 word = 0; word < token / 32; ++word) {
                        number += count_bits(chosen[word * experts + expert]);
                    }
                    route = expert << 16 | number;
                }
                publish(call.routes_at + u64{4} * choice, route);
            });
            sync();
            each(experts, [&](u32 expert) {
                FARPUT_ROLLED
                for (u32 word = 0; word < words; ++word) {
                    tables.counts[expert] += count_bits(chosen[word * experts + expert]);
                }
            });
            if (first + count < tokens.count) {
                sync();
            }
        }
        each(experts, [&](u32 e) { publish(call.counts_at + u64{4} * e, tables.counts[e]); });
        // The flag carries the number of tokens. If that is too large for it, the routes go up to
        // M.
        const u32 routed = tokens.count < PROGRESS ? tokens.count : tokens.most;
        each((routed - tokens.count) * top_k, [&](u32 nth) {
            publish(call.routes_at + u64{4} * (tokens.count * top_k + nth), NONE);
        });
        exchange.post(0, count_in_flag(), [&](u32 rank, const Put& put) {
            const u64 bytes = u64{4} * tokens.local_experts;
            put(exchange.outbox(), call.counts_at + rank * bytes, bytes);
            put(exchange.outbox(), call.routes_at, u64{4} * routed * top_k);
        });
    }

    FARPUT_DEVICE bool is_on(u32 rank, i64 choice) const {
        return static_cast<u64>(choice) - u64{rank} * tokens.local_experts < tokens.local_experts;
    }

    // Does what the other ranks need later or never: it fills this rank's part of the handle, and
    // lists
    // each expert's tokens for those who gather scales.
    FARPUT_DEVICE void follow_routes() const {
        const bool lists = call.gathers_scales != 0 && tokens.count > FEW_TOKENS;
        const u64 routes = exchange.outbox() + call.routes_at;
        each_aside(tokens.count * tokens.top_k, [&](u32 nth) {
            const u32 route = at<u32>(routes, nth);
            const u32 token = nth / tokens.by_top_k;
            const u32 rank = (route >> 16) / tokens.by_local_experts;
            bool is_first = true;
            FARPUT_ROLLED
            for (u32 earlier = token * tokens.top_k; earlier < nth; ++earlier) {
                is_first &= !is_on(rank, at<u32>(routes, earlier) >> 16);
            }
            handle().choice(0, nth) =
                route == NONE ? NONE : route >> 16 | (is_first ? FIRST_ON_RANK : 0);
            if (lists && route != NONE) {
                at<u16>(exchange.outbox() + call.lists_at,
                        (route >> 16) * tokens.most + (route & 0xffff)) = static_cast<u16>(token);
            }
        });
        if (call.gathers_scales != 0) {
            exchange.post(0, count_in_flag() | DONE, [](u32, const Put&) {});
        }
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
                FARPUT_ROLLED
                for (u32 nth = 0; nth < count; ++nth) {
                    bool is_needed = false;
                    FARPUT_ROLLED
                    for (u32 k = 0; k < tokens.top_k; ++k) {
                        is_needed |=
                            is_on(rank, at<i64>(tokens.choices, token(nth) * tokens.top_k + k));
                    }
                    put(exchange.outbox(), row_at(token(nth)), is_needed ? call.row_stride : 0);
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
        const bool is_relayed = group.shrinks != 0 || HAS_NETWORK || exchange.has_host_outbox();
        const bool hears_ranks = !is_relayed || exchange.block == 0;
        const u32 local = tokens.local_experts;
        State& state = state_of(group);
        if (!hears_ranks && thread() == THREADS - 1) {
            FARPUT_ROLLED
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
            const u32 rank = nth / tokens.by_local_experts;
            const u32 expert = group.rank * local + nth - rank * local;
            tables.counts[nth] = tables.tokens_of[rank] == 0
                                     ? 0
                                     : at<u32>(exchange.outbox_of(rank) + call.counts_at, expert);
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
        each_aside(group.ranks, [&](u32 rank) {
            handle().tokens_of(rank) = ranks.is_out[rank] != 0 ? NONE : tables.tokens_of[rank];
        });
        each(tokens.local_experts, [&](u32 expert) {
            u32 total = 0;
            FARPUT_ROLLED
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

    // Where a source's route leads on this rank, or `NONE`. A spot is an expert, and a place among
    // its rows.
    FARPUT_DEVICE u32 spot_of(u32 source, u32 route) const {
        const u32 expert = (route >> 16) - group.rank * tokens.local_experts;
        if (expert >= tokens.local_experts) {
            return NONE;
        }
        u32 place = route & 0xffff;
        FARPUT_ROLLED
        for (u32 rank = 0; rank < source; ++rank) {
            place += tables.counts[rank * tokens.local_experts + expert];
        }
        return place < rows_per_expert() ? expert << call.place_bits | place : NONE;
    }

    FARPUT_DEVICE u32 place_of(u32 spot) const { return spot & ((1U << call.place_bits) - 1); }

    FARPUT_DEVICE u32 row_of(u32 spot) const {
        return (spot >> call.place_bits) * rows_per_expert() + place_of(spot);
    }

    FARPUT_DEVICE u32& scale(u32 spot, u32 word) const {
        const u32 column = (spot >> call.place_bits) * call.scale_words + word;
        return at<u32>(call.scales, u64{column} * rows_per_expert() + place_of(spot));
    }

    // Delivers a batch of a step's tokens.
    FARPUT_DEVICE void receive_batch(u32 stripe, u32 step, u32 first, u32 count) const {
        const u32 top_k = tokens.top_k;
        u32* routes = tables.entries;
        u32* rows = tables.entries + BATCH_ENTRIES;
        const Batch batch{group, tokens, stripe, step, first, count};
        batch.each_choice([&](u32 entry, u32 nth, u32 source, u32 token, u32 k) {
            const bool exists = token < tables.tokens_of[source] && ranks.is_out[source] == 0;
            const u64 outbox = exchange.outbox_of(source);
            routes[entry] = exists ? at<u32>(outbox + call.routes_at, token * top_k + k) : NONE;
            if (k == 0) {
                tables.sources[nth] = outbox + row_at(token);
                tables.copies[nth] = 0;
            }
        });
        sync();
        batch.each_choice([&](u32 entry, u32 nth, u32 source, u32 token, u32 k) {
            const u32 spot = spot_of(source, routes[entry]);
            const u32 row = spot == NONE ? NONE : row_of(spot);
            if (token < tables.tokens_of[source]) {
                handle().row(source, token, k) = row;
            }
            if (row != NONE) {
                rows[nth * top_k + add_shared(&tables.copies[nth], 1)] = spot;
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
                    scale(rows[nth * top_k + copy], word) = value;
                }
            }
        });
        copy_rows<Reuse::Soon, Reuse::Never>(
            count, call.row_bytes, [&](u32 nth) { return tables.copies[nth]; },
            [&](u32 nth) { return tables.sources[nth]; },
            [&](u32 nth, u32 copy) {
                return call.rows + u64{row_of(rows[nth * top_k + copy])} * call.row_bytes;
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
        FARPUT_ROLLED
        for (u32 first = 0; first < count; first += batch) {
            receive_batch(stripe, step, first, part_of(first, batch, count));
        }
        return tokens_in_step(group, stripe, step + 1, most) != 0;
    }

    // Writes every `stride`th four words of one row's scales, from the four numbered `first`.
    FARPUT_DEVICE void gather_scales_of(u32 expert, u32 place, u32 first, u32 stride) const {
        constexpr u32 AT_ONCE = 4;
        u32 source = 0;
        u32 number = place;
        FARPUT_ROLLED
        while (number >= tables.counts[source * tokens.local_experts + expert]) {
            number -= tables.counts[source++ * tokens.local_experts + expert];
        }
        if (ranks.is_out[source] != 0 || !has_gathered_scales(source)) {
            return;
        }
        const u32 list = (group.rank * tokens.local_experts + expert) * tokens.most;
        const u32 token = at<u16>(exchange.outbox_of(source) + call.lists_at, list + number);
        const u64 scales =
            exchange.outbox_of(source) + row_at(smaller(token, tokens.most - 1)) + call.row_bytes;
        FARPUT_ROLLED
        for (u32 next = 4 * first; next < call.scale_words; next += 4 * stride * AT_ONCE) {
            Vector vectors[AT_ONCE];
            FARPUT_UNROLLED
            for (u32 v = 0; v < AT_ONCE; ++v) {
                if (const u32 word = next + 4 * stride * v; word < call.scale_words) {
                    vectors[v] = load<Reuse::Soon>(scales + u64{4} * word);
                }
            }
            u32* words = &scale(expert << call.place_bits | place, 0);
            FARPUT_UNROLLED
            for (u32 nth = 0; nth < 4 * AT_ONCE; ++nth) {
                const u64 pair = nth % 4 < 2 ? vectors[nth / 4].low : vectors[nth / 4].high;
                if (const u32 word = next + nth / 4 * 4 * stride + nth % 4;
                    word < call.scale_words) {
                    words[u64{word} * rows_per_expert()] = static_cast<u32>(pair >> 32 * (nth % 2));
                }
            }
        }
    }

    // A scale by itself is a write of its own, and a row's scales would cost as much as the row. So
    // the blocks without a stripe go through the rows in their final order.
    FARPUT_DEVICE void gather_scales(u32 helpers) const {
        constexpr u32 RUN = LANES == 1 ? 1 : SECTOR_ROWS;
        const u32 local = tokens.local_experts;
        u32* totals = tables.entries;
        each_aside(1, [&](u32) { tables.most_rows = 0; });
        exchange.await(
            group.stripes + 1, [](u32 nth) { return nth; },
            [](u32 line) { return line == 0 ? ONLY_DONE : ALL_STEPS; }, [](u32, u32, u64) {});
        each(local, [&](u32 expert) {
            u32 total = 0;
            FARPUT_ROLLED
            for (u32 rank = 0; rank < group.ranks; ++rank) {
                total += tables.counts[rank * local + expert];
            }
            totals[expert] = smaller(total, rows_per_expert());
            raise_shared(&tables.most_rows, totals[expert]);
        });
        sync();
        const u32 lane = thread() % LANES;
        const u32 runs = divide_up(tables.most_rows, RUN);
        FARPUT_ROLLED
        for (u32 nth = thread() / LANES * helpers + exchange.block; nth < runs * local;
             nth += WARPS * helpers) {
            const u32 expert = nth % local;
            const u32 place = nth / local * RUN + lane % RUN;
            if (place < totals[expert]) {
                gather_scales_of(expert, place, lane / RUN, LANES / RUN);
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
        // Each 128 threads take one token, and each thread a line of it.
        const u32 token = token_in_step(group, stripe, 0, thread() / 128);
        if (token < tokens.count && thread() % 128 * 64 < tokens.hidden) {
            prefetch(call.x + u64{token} * 2 * tokens.hidden + u64{128} * (thread() % 128));
        }
    } else if (exchange.sends() && 16 * thread() < tokens.count * tokens.top_k) {
        prefetch(tokens.choices + u64{128} * thread());
    }
    exchange.begin(blocks);
    if (exchange.sends() && block == 0) {
        dispatcher.send_routes();
        dispatcher.follow_routes();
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
