// Normal mode: any number of tokens through mailboxes of a fixed size.
//
// Each block streams one stripe, a few tokens at a step, through a ring of four places. It sends
// step i + 1 and then receives step i, and every rank sets a flag on every other at each step. So
// when it sends step i + 4, all have received step i, and the place is free.
#pragma once

#include "plan.hpp"
#include "rows.hpp"

namespace farput::ep {

// In `source_tokens`: the row never came.
constexpr u32 NO_TOKEN = 0x7fffffff;

struct StreamTables {
    // For each source: the stripe's next row here, the row after its last, and its first token.
    u32 next[MOST_RANKS];
    u32 end[MOST_RANKS];
    u32 first_token[MOST_RANKS];
    u32 steps[MOST_RANKS];
    // For each rank, a bit for each token of the step that goes between the two.
    u32 masks[MOST_RANKS];
    // The step's rows, each as a rank and a token of the step.
    u16 rows[STEP_ROWS];
    u32 row_count;
};

// What dispatch and combine share.
struct Stream {
    const Group& group;
    const RouteArguments& route;
    Exchange exchange;
    Ranks& ranks;
    StreamTables& tables;
    u32 stripe;

    FARPUT_DEVICE u64 place(u32 step, u32 nth) const {
        const u32 row = (stripe * RING_STEPS + step % RING_STEPS) * group.step_tokens + nth;
        return route.ring_at + u64{row} * route.row_stride;
    }

    // This rank's own tokens in a step.
    FARPUT_DEVICE Run own(u32 step) const {
        const Run run = run_of(group, stripe, route.tokens);
        const u32 before = step * group.step_tokens;
        return {run.first + before, part_of(before, group.step_tokens, run.count)};
    }

    // Which of those tokens go to a rank.
    FARPUT_DEVICE u32 mask_for(u32 rank, Run run) const {
        u32 mask = 0;
        for (u32 nth = 0; nth < run.count; ++nth) {
            const u8 goes = at<u8>(route.token_in_rank, u64{run.first + nth} * group.ranks + rank);
            mask |= (goes != 0 ? 1U : 0U) << nth;
        }
        return mask;
    }

    FARPUT_DEVICE u32 total_rows() const { return first_row(group, route.handle, group.ranks, 0); }

    static FARPUT_DEVICE u32 bits_below(u32 mask, u32 nth) {
        return count_bits(mask & ((1U << nth) - 1));
    }

    template <class Send, class Receive>
    FARPUT_DEVICE void run(u32 blocks, Send send, Receive receive) const {
        const bool fits = total_rows() <= route.capacity;
        each_aside(group.ranks, [&](u32 rank) {
            const Run run = run_of(group, stripe, at<u32>(route.handle, rank));
            tables.next[rank] = fits ? first_row(group, route.handle, rank, stripe) : 0;
            tables.end[rank] = fits ? first_row(group, route.handle, rank, stripe + 1) : 0;
            tables.first_token[rank] = run.first;
            tables.steps[rank] = divide_up(run.count, group.step_tokens);
            tables.row_count = 0;
        });
        exchange.begin(blocks);
        if (!fits) {
            exchange.give_up();
        }
        const u32 own_steps =
            divide_up(run_of(group, stripe, route.tokens).count, group.step_tokens);
        const u32 steps = larger(larger(1U, own_steps), largest_of(tables.steps, group.ranks));
        FARPUT_ROLLED
        for (u32 step = 0; step <= steps; ++step) {
            if (step < steps) {
                send(step);
            }
            if (step > 0) {
                receive(step - 1);
            }
        }
        // A rank that has counted a masked rank's tokens may have more steps than this one.
        exchange.post_done(stripe, 0);
        exchange.end();
    }
};

// A row in the outbox is followed by its scales, its experts and its weights.
struct NormalDispatcher : Stream {
    const DispatchCall& call;

    FARPUT_DEVICE u32 extra_words() const { return call.scale_words + 2 * call.top_k; }

    FARPUT_DEVICE u32 extra_word(u64 token, u32 word) const {
        if (word < call.scale_words) {
            return at<u32>(call.x_scales, token * call.token_stride + word * call.scale_stride);
        }
        const u32 k = word - call.scale_words;
        return k < call.top_k
                   ? expert_of(group, at<i64>(call.choices, token * call.top_k + k), call.experts)
                   : at<u32>(call.weights, token * call.top_k + k - call.top_k);
    }

    FARPUT_DEVICE void send(u32 step) const {
        const Run run = own(step);
        const u64 note = Exchange::note_at(stripe, step % RING_STEPS);
        const auto staged = [&](u32 nth) { return exchange.outbox() + place(step, nth); };
        each_aside(group.ranks, [&](u32 rank) {
            tables.masks[rank] = mask_for(rank, run);
            if (ranks.is_out[rank] == 0) {
                at<u32>(ranks.to[rank] + note) = tables.masks[rank];
            }
        });
        each(run.count * extra_words(), [&](u32 entry) {
            const u32 nth = entry / extra_words();
            const u32 word = entry - nth * extra_words();
            at<u32>(staged(nth) + call.row_bytes, word) = extra_word(run.first + nth, word);
        });
        move_rows<Reuse::Never, Reuse::Soon>(
            run.count, call.row_bytes,
            [&](u32 nth) { return call.x + u64{run.first + nth} * call.row_bytes; }, staged);
        if (exchange.has_host_outbox()) {
            sync();
            move_rows<Reuse::Soon, Reuse::Soon>(run.count, route.row_stride, staged, [&](u32 nth) {
                return exchange.host_outbox() + place(step, nth);
            });
        }
        exchange.post(stripe, (step + 1) & PROGRESS, [&](u32 rank, const Put& put) {
            put(ranks.to[rank], note, 4);
            FARPUT_ROLLED
            for (u32 nth = 0; nth < run.count; ++nth) {
                const bool goes = (tables.masks[rank] >> nth & 1) != 0;
                put(exchange.outbox(), place(step, nth), goes ? route.row_stride : 0);
            }
        });
    }

    FARPUT_DEVICE void deliver_choice(u64 row, u32 k, u32 expert, float weight) const {
        const u32 local = call.experts / group.ranks;
        const bool is_here = expert - group.rank * local < local;
        at<i64>(call.row_choices, row * call.top_k + k) = is_here ? i64{expert % local} : -1;
        at<float>(call.row_weights, row * call.top_k + k) = is_here ? weight : 0;
    }

    FARPUT_DEVICE void receive(u32 step) const {
        exchange.await(stripe, (step + 1) & PROGRESS, [&](u32 rank, u64 flag) {
            const u64 note = ranks.from[rank] + Exchange::note_at(stripe, step % RING_STEPS);
            u32 mask = flag != 0 && step < tables.steps[rank] ? at<u32>(note) : 0;
            if (count_bits(mask) > tables.end[rank] - tables.next[rank]) {
                drop_rank(group, rank, BAD_ROUTE);
                ranks.is_out[rank] = 1;
                mask = 0;
            }
            tables.masks[rank] = mask;
            u32 next = add_shared(&tables.row_count, count_bits(mask));
            FARPUT_ROLLED
            for (; mask != 0; mask &= mask - 1) {
                tables.rows[next++] = static_cast<u16>(rank << 5 | count_bits(~mask & (mask - 1)));
            }
        });
        const u32 count = tables.row_count;
        const auto source = [&](u32 nth) {
            return exchange.outbox_of(tables.rows[nth] >> 5) + place(step, tables.rows[nth] & 31);
        };
        const auto row_of = [&](u32 nth) -> u64 {
            const u32 rank = tables.rows[nth] >> 5;
            return tables.next[rank] + bits_below(tables.masks[rank], tables.rows[nth] & 31);
        };
        const u32 words = call.scale_words + call.top_k + 1;
        each_aside(count * words, [&](u32 entry) {
            const u32 nth = entry / words;
            const u32 word = entry - nth * words;
            const u64 extras = source(nth) + call.row_bytes;
            if (word < call.scale_words) {
                at<u32>(call.scales, row_of(nth) * call.scale_words + word) = at<u32>(extras, word);
            } else if (word + 1 < words) {
                deliver_choice(row_of(nth), word - call.scale_words, at<u32>(extras, word),
                               at<float>(extras, word + call.top_k));
            } else {
                at<u32>(call.source_tokens, row_of(nth)) =
                    tables.first_token[tables.rows[nth] >> 5] + step * group.step_tokens +
                    (tables.rows[nth] & 31);
            }
        });
        move_rows<Reuse::Soon, Reuse::Never>(count, call.row_bytes, source, [&](u32 nth) {
            return call.rows + row_of(nth) * call.row_bytes;
        });
        sync();
        each(group.ranks, [&](u32 rank) {
            tables.next[rank] += count_bits(tables.masks[rank]);
            tables.row_count = 0;
        });
        sync();
    }

    // Gives rows that have no token no experts, so that they do no harm.
    FARPUT_DEVICE void blank_choices(Run rows) const {
        each(rows.count, [&](u32 nth) {
            at<u32>(call.source_tokens, rows.first + nth) = NO_TOKEN;
            FARPUT_ROLLED
            for (u32 k = 0; k < call.top_k; ++k) {
                deliver_choice(rows.first + nth, k, NONE, 0);
            }
        });
    }

    // Fills in the spare rows, and those of ranks that were masked after the plan.
    FARPUT_DEVICE void finish() const {
        const u32 used = total_rows() <= route.capacity ? total_rows() : 0;
        const Run spare = run_of(group, stripe, route.capacity - used);
        blank_choices({used + spare.first, spare.count});
        FARPUT_ROLLED
        for (u32 rank = 0; rank < group.ranks; ++rank) {
            const Run missing{tables.next[rank], tables.end[rank] - tables.next[rank]};
            if (missing.count != 0 && ranks.is_out[rank] == 0 && thread() == 0) {
                drop_rank(group, rank, BAD_ROUTE);
            }
            blank_choices(missing);
            FARPUT_ROLLED
            for (u64 row = missing.first; row < missing.first + missing.count; ++row) {
                each(call.row_bytes / 16, [&](u32 nth) {
                    store<Reuse::Never>(call.rows + row * call.row_bytes + u64{16} * nth, {});
                });
                each(call.scale_words,
                     [&](u32 word) { at<u32>(call.scales, row * call.scale_words + word) = 0; });
            }
        }
    }
};

FARPUT_DEVICE void dispatch(const DispatchCall& call, u32 block, u32 blocks) {
    FARPUT_BLOCK_SHARED Ranks ranks;
    FARPUT_BLOCK_SHARED StreamTables tables;
    const NormalDispatcher dispatcher{
        {call.group, call.route, {call.group, ranks, block}, ranks, tables, block}, call};
    dispatcher.run(
        blocks, [&](u32 step) { dispatcher.send(step); },
        [&](u32 step) { dispatcher.receive(step); });
    dispatcher.finish();
}

// A step's rows lie in their owner's mailbox in order of token, each followed by its weights. The
// rows of this rank's own tokens are read where they are.
struct NormalCombiner : Stream {
    const CombineCall& call;
    Sums& sums;

    FARPUT_DEVICE u32 row_bytes() const { return 2 * call.hidden; }

    FARPUT_DEVICE void send(u32 step) const {
        each(group.ranks * group.step_tokens, [&](u32 entry) {
            const u32 rank = entry % group.ranks;
            const u32 nth = entry / group.ranks;
            const u32 row = tables.next[rank] + nth;
            const u32 end_token = tables.first_token[rank] + (step + 1) * group.step_tokens;
            if (rank != group.rank && ranks.is_out[rank] == 0 && row < tables.end[rank] &&
                at<u32>(call.source_tokens, row) < end_token) {
                tables.rows[add_shared(&tables.row_count, 1)] = static_cast<u16>(rank << 5 | nth);
                add_shared(&tables.masks[rank], 1);
            }
        });
        sync();
        const u32 count = tables.row_count;
        const auto row_of = [&](u32 nth) -> u64 {
            return tables.next[tables.rows[nth] >> 5] + (tables.rows[nth] & 31);
        };
        const auto target = [&](u32 nth) {
            return ranks.to[tables.rows[nth] >> 5] + place(step, tables.rows[nth] & 31);
        };
        each_aside(count * call.top_k, [&](u32 entry) {
            const u32 nth = entry / call.top_k;
            const u32 k = entry - nth * call.top_k;
            at<float>(target(nth) + row_bytes(), k) =
                at<float>(call.row_weights, row_of(nth) * call.top_k + k);
        });
        move_rows<Reuse::Never, Reuse::Soon>(
            count, row_bytes(), [&](u32 nth) { return call.rows + row_of(nth) * row_bytes(); },
            target);
        exchange.post(stripe, (step + 1) & PROGRESS, [&](u32 rank, const Put& put) {
            put(ranks.to[rank], place(step, 0), u64{tables.masks[rank]} * route.row_stride);
        });
        each(group.ranks, [&](u32 rank) {
            tables.next[rank] += tables.masks[rank];
            tables.masks[rank] = 0;
            tables.row_count = 0;
        });
        sync();
    }

    FARPUT_DEVICE void receive(u32 step) const {
        const Run run = own(step);
        const u32 width = group.ranks + 2;
        const u32 own_first = tables.next[group.rank];
        each_aside(group.ranks, [&](u32 rank) { tables.masks[rank] = mask_for(rank, run); });
        exchange.await(stripe, (step + 1) & PROGRESS, [](u32, u64) {});
        // Where a rank's row for a token is, or 0. `own` has this rank's, `stride` bytes apart, and
        // in a mailbox it is at `offset` of its place.
        const auto find = [&](u32 rank, u32 nth, u64 own, u64 stride, u32 offset) -> u64 {
            const u32 before = bits_below(tables.masks[rank], nth);
            if ((tables.masks[rank] >> nth & 1) == 0 || ranks.is_out[rank] != 0) {
                return 0;
            }
            if (rank != group.rank) {
                return ranks.from[rank] + place(step, before) + offset;
            }
            return own_first + before < tables.end[rank] ? own + (own_first + before) * stride : 0;
        };
        each_aside(run.count * call.top_k, [&](u32 entry) {
            const u32 nth = entry / call.top_k;
            float total = 0;
            FARPUT_ROLLED
            for (u32 rank = 0; rank < group.ranks; ++rank) {
                const u64 weights =
                    find(rank, nth, call.row_weights, u64{4} * call.top_k, row_bytes());
                total += weights != 0 ? at<float>(weights, entry - nth * call.top_k) : 0;
            }
            at<float>(call.combined_weights, u64{run.first} * call.top_k + entry) = total;
        });
        const u32 batch = rows_in_batch(width);
        FARPUT_ROLLED
        for (u32 first = 0; first < run.count; first += batch) {
            const u32 count = part_of(first, batch, run.count);
            each(count * width, [&](u32 entry) {
                const u32 nth = entry / width;
                const u32 rank = entry - nth * width;
                const u64 offset = u64{run.first + first + nth} * row_bytes();
                if (rank < group.ranks) {
                    const u64 term = find(rank, first + nth, call.rows, row_bytes(), 0);
                    const bool is_spent = term != 0 && rank != group.rank && ranks.links[rank] == 0;
                    sums.terms[entry] = term | (is_spent ? Sums::SPENT : 0);
                } else {
                    const u64 bias = rank == group.ranks ? call.first_bias : call.second_bias;
                    sums.terms[entry] = bias != 0 ? bias + offset : 0;
                    sums.targets[nth] = call.combined + offset;
                }
                sums.weights[entry] = 1;
            });
            sums.run<Reuse::Never, Reuse::Never>(count, width, row_bytes());
        }
        each(group.ranks, [&](u32 rank) {
            tables.next[rank] += rank == group.rank ? count_bits(tables.masks[rank]) : 0;
            tables.masks[rank] = 0;
        });
        sync();
    }
};

FARPUT_DEVICE void combine(const CombineCall& call, u32 block, u32 blocks) {
    FARPUT_BLOCK_SHARED Ranks ranks;
    FARPUT_BLOCK_SHARED StreamTables tables;
    FARPUT_BLOCK_SHARED Sums sums;
    const NormalCombiner combiner{
        {call.group, call.route, {call.group, ranks, block}, ranks, tables, block}, call, sums};
    each(call.group.ranks, [&](u32 rank) { tables.masks[rank] = 0; });
    combiner.run(
        blocks, [&](u32 step) { combiner.send(step); }, [&](u32 step) { combiner.receive(step); });
}

} // namespace farput::ep
