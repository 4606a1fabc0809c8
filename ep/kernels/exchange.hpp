// How ranks hand data to each other, over every link, and what they do when one does not answer.
//
// A rank has a mailbox for each other rank, which that one writes, and an outbox that all may read.
// Calls take turns with four copies of these. A rank sends call n only after it has heard call n -
// 2 from everyone, so nobody still reads call n - 4, and nothing needs an acknowledgement or a
// reset.
//
// A mailbox begins with lines, one for each stripe of the work. A line's first word is a flag,
// which says how far its sender has come in which call. Every call uses line 0.
#pragma once

#if defined(FARPUT_EP_NETWORK)
#include <farput/device.hpp>
#endif

#include "machine.hpp"

namespace farput::ep {

// A flag, from its lowest bits: the progress, two marks, the sender's outbox, the call's signature,
// the pair's count of calls, and the pair's generation.
constexpr u64 PROGRESS = 1023;
constexpr u64 DONE = 1 << 10;
constexpr u64 LENT = 1 << 11;
constexpr u32 OUTBOX_SHIFT = 12;
constexpr u32 SIGNATURE_SHIFT = 14;
constexpr u32 COUNT_SHIFT = SIGNATURE_SHIFT + SIGNATURE_BITS;
constexpr u32 GENERATION_SHIFT = 58;
constexpr u64 COUNT = (1ULL << (GENERATION_SHIFT - COUNT_SHIFT)) - 1;

// What a wait may ask for besides a progress.
constexpr u32 ANY_FLAG = NONE;
constexpr u32 ONLY_DONE = NONE - 1;

// After the flag come notes, which the flag vouches for. Line 0 of the first copy also has a word
// that changes while its sender is itself waiting for some rank.
constexpr u32 NOTES_AT = 8;
constexpr u32 HEARTBEAT_AT = 56;

// `Peer::pair` has the generation in the same bits as a flag, these marks, and in its low half the
// call from which the pair counts. A pair is broken once one side has made a call without the
// other. Unmasking it then starts the next generation, in which both sides count from the start
// again.
constexpr u64 MASKED = 1ULL << 32;
constexpr u64 BROKEN = 1ULL << 33;
constexpr u64 GENERATION = ~0ULL << GENERATION_SHIFT;

// The high bits of `State::tickets` count calls, and the low bits the blocks of the present one.
constexpr u32 TICKET_BITS = 16;

FARPUT_DEVICE State& state_of(const Group& group) { return at<State>(group.state); }
FARPUT_DEVICE Report& report_of(const Group& group) { return at<Report>(group.report); }
FARPUT_DEVICE Peer& peer_of(const Group& group, u32 rank) { return at<Peer>(group.peers, rank); }

// These two write at `offset` in this rank's mailboxes on a rank of another machine. A word arrives
// after all that went before on its channel. An error stops the context, which the host's check
// reports.
#if defined(FARPUT_EP_NETWORK)
constexpr bool HAS_NETWORK = true;

FARPUT_DEVICE Context channel_of(const Group& group, u32 channel) {
    return at<Context>(group.context).channel(channel).within(group.patience_ns);
}

// A whole warp calls it.
FARPUT_OUTLINED void put_far(const Group& group, u32 rank, u32 channel, u64 offset, u64 from,
                             u64 bytes) {
    channel_of(group, channel)
        .put_nbi(pointer<u8>(group.remote + offset), pointer<u8>(from), bytes,
                 static_cast<int>(peer_of(group, rank).pe), Warp{});
}

FARPUT_OUTLINED void signal_far(const Group& group, u32 rank, u32 channel, u64 offset, u64 word) {
    channel_of(group, channel)
        .signal(pointer<u64>(group.remote + offset), SignalOp::Set, word,
                static_cast<int>(peer_of(group, rank).pe));
}
#else
constexpr bool HAS_NETWORK = false;
FARPUT_DEVICE void put_far(const Group&, u32, u32, u64, u64, u64) {}
FARPUT_DEVICE void signal_far(const Group&, u32, u32, u64, u64) {}
#endif

// Sets a word that vouches for no data, at `offset` in this rank's mailboxes on another.
FARPUT_DEVICE void tell(const Group& group, u32 rank, u64 offset, u64 word, u32 channel = 0) {
    const Peer& peer = peer_of(group, rank);
    if (peer.link == NETWORK) {
        signal_far(group, rank, channel, offset, word);
    } else {
        store_host<8>(pointer<u64>(peer.send + offset), word);
    }
}

// Gives the host the first reason why results are worthless.
FARPUT_DEVICE void report_failure(const Group& group, u32 cause, u32 rank) {
    if (or_device(&state_of(group).has_failed, 1) == 0) {
        store_host<8>(&report_of(group).failure, u64{cause} << 32 | rank);
    }
}

// Masks a rank, and tells it so. If it is only late, it must not take this rank's old flags for
// good, since the rows behind them will be overwritten.
FARPUT_OUTLINED void drop_rank(const Group& group, u32 rank, u32 cause) {
    const bool is_own_fault =
        cause == MISMATCH || cause == BAD_ROUTE || (cause == TIMEOUT && rank == group.rank);
    if (cause != NO_FAILURE && (group.shrinks == 0 || is_own_fault)) {
        report_failure(group, cause, rank);
    }
    const u64 pair = or_device(&peer_of(group, rank).pair, MASKED | BROKEN);
    FARPUT_ROLLED
    for (u32 copy = 0; copy < COPIES && (pair & BROKEN) == 0; ++copy) {
        const u64 next_generation = (pair & GENERATION) + (1ULL << GENERATION_SHIFT);
        tell(group, rank, copy * group.mailbox_bytes, next_generation | DONE | cause);
    }
}

// Whether a flag is of a later generation than `own`. Generations wrap around.
FARPUT_DEVICE bool is_ahead(u64 flag, u64 own) {
    return static_cast<i64>((flag & GENERATION) - (own & GENERATION)) > 0;
}

// Whether a flag of a later generation is what `drop_rank` leaves, and not that of a call.
FARPUT_DEVICE bool is_notice(u64 flag) { return (flag & ~GENERATION & ~PROGRESS) == DONE; }

// Whether a flag is of the call that has this tag, and shows the progress `need`, which wraps
// around.
FARPUT_DEVICE bool shows(u64 flag, u64 tag, u32 need) {
    const bool is_far_enough = need != ONLY_DONE && ((flag - need) & PROGRESS) <= PROGRESS / 2;
    return (flag ^ tag) >> SIGNATURE_SHIFT == 0 &&
           (need == ANY_FLAG || (flag & DONE) != 0 || is_far_enough);
}

// Shows the other ranks that this one is alive but held up, so that they do not mask it for that.
FARPUT_DEVICE void beat(const Group& group, u64 now) {
    u64* last = &state_of(group).last_heartbeat;
    if (now - load_device(last) > group.timeout_ns / 4) {
        store_device(last, now);
        FARPUT_ROLLED
        for (u32 rank = 0; rank < group.ranks; ++rank) {
            if ((load_device(&peer_of(group, rank).pair) & MASKED) == 0) {
                tell(group, rank, HEARTBEAT_AT, now);
            }
        }
    }
}

// Goes on with a wait that began at `since`, and returns the flag, or 0 once the rank is masked.
FARPUT_OUTLINED u64 wait_long(const Group& group, u32 rank, u64 address, u64 tag, u32 need,
                              u64 since) {
    constexpr u64 LOOK_NS = 1000000;
    // The timeout is for other ranks. This rank's own blocks may only be waiting for room on its
    // GPU.
    constexpr u64 OWN_BLOCKS_NS = 60000 * LOOK_NS;
    constexpr u64 REPORTED_NS = 10 * LOOK_NS;
    const Peer& peer = peer_of(group, rank);
    const bool is_first_line = (address - peer.receive) % group.mailbox_bytes == 0;
    u64 last_look = now_ns();
    u64 last_heard = since;
    u64 heartbeat = 0;
    FARPUT_ROLLED
    for (u32 polls = 1, looks = 0;; ++polls) {
        u32 cause = NO_FAILURE;
        if (const u64 now = polls % 8 == 0 ? now_ns() : last_look; now - last_look > LOOK_NS) {
            last_look = now;
            const u64 heard = acquire_host<8>(pointer<u64>(peer.receive + HEARTBEAT_AT));
            last_heard = looks++ > 0 && heard != heartbeat ? now : last_heard;
            heartbeat = heard;
            // Ranks that wait for each other in a circle all have heartbeats, so those have a
            // limit.
            const bool is_late =
                rank == group.rank
                    ? now - since > larger(group.patience_ns, OWN_BLOCKS_NS)
                    : now - last_heard > group.timeout_ns || now - since > group.patience_ns;
            cause = static_cast<u32>(acquire_host<8>(report_of(group).gone + rank));
            cause = cause == NO_FAILURE && is_late ? TIMEOUT : cause;
            if (now - since > REPORTED_NS) {
                store_host<8>(&report_of(group).waiting, (now - since) >> 20 << 32 | (rank + 1));
            }
            if (now - since > group.timeout_ns / 4) {
                beat(group, now);
            }
        }
        // The flag is read after the news, since a rank may have sent it just before it left.
        const u64 flag = acquire_host<8>(pointer<u64>(address));
        if (shows(flag, tag, need)) {
            return flag;
        }
        if ((flag ^ tag) >> COUNT_SHIFT == 0 && (flag ^ tag) >> SIGNATURE_SHIFT != 0) {
            cause = MISMATCH;
        } else if (is_first_line && flag != 0 && is_ahead(flag, tag)) {
            cause = is_notice(flag) && (flag & PROGRESS) == MISMATCH ? MISMATCH : DROPPED;
        }
        if (polls % 8 == 0 && (load_device(&peer.pair) & MASKED) != 0) {
            return 0;
        }
        if (cause != NO_FAILURE) {
            drop_rank(group, rank, cause);
            return 0;
        }
        between_polls(polls / 64);
    }
}

// Sends parts of one mailbox to a rank on another machine. `base` is the outbox or the copy of
// that mailbox, and a part has the same offset in both.
struct Put {
    const Group& group;
    u32 rank, channel;
    u64 mailbox;

    FARPUT_DEVICE void operator()(u64 base, u64 offset, u64 bytes) const {
        if (bytes != 0) {
            put_far(group, rank, channel, mailbox + offset, base + offset, bytes);
        }
    }
};

// One block's view of one call. It lives in shared memory.
struct Ranks {
    // For each rank: this rank's mailbox there, and its mailbox here. For a rank on another
    // machine, `to` is a copy in device memory, and its outbox arrives in `from`.
    u64 to[MOST_RANKS];
    u64 from[MOST_RANKS];
    // Its memory that this call reads, which is its outboxes or its combine buffers.
    u64 shown[MOST_RANKS];
    // Which of its outboxes it has filled.
    u8 copies[MOST_RANKS];
    // The bits that all flags of this call between the two have in common.
    u64 tags[MOST_RANKS];
    u8 links[MOST_RANKS];
    // Whether the call goes on without it.
    u8 is_out[MOST_RANKS];
    u32 call;
};

// The block's calls on its view. All its threads make each call together.
struct Exchange {
    const Group& group;
    Ranks& ranks;
    u32 block;

    FARPUT_DEVICE bool sends() const { return (group.phases & SEND) != 0; }
    FARPUT_DEVICE bool receives() const { return (group.phases & RECEIVE) != 0; }

    // This call's outbox in device memory, and in host memory if `has_host_outbox`.
    FARPUT_DEVICE u64 outbox() const { return group.device_outbox + copy_at(ranks.call); }
    FARPUT_DEVICE u64 host_outbox() const { return group.host_outbox + copy_at(ranks.call); }
    FARPUT_DEVICE bool has_host_outbox() const { return group.host_outbox != 0; }

    FARPUT_DEVICE u64 outbox_of(u32 rank) const {
        return ranks.links[rank] == NETWORK ? ranks.from[rank]
                                            : ranks.shown[rank] + copy_at(ranks.copies[rank]);
    }

    // Finds out which call this is. The count is in device memory, so that a graph can be replayed.
    FARPUT_DEVICE void begin(u32 blocks, bool borrows = false) const {
        State& state = state_of(group);
        if (thread() == THREADS - 1 && sends()) {
            // Block 0 adds a surplus, so that each call adds the same whatever its blocks.
            const u32 share = block == 0 ? (1U << TICKET_BITS) - blocks + 1 : 1;
            ranks.call = static_cast<u32>(add_device(&state.tickets, share) >> TICKET_BITS);
            if (block == 0 && !receives()) {
                state.unreceived[group.parity] = ranks.call;
            }
        } else if (thread() == THREADS - 1) {
            ranks.call = static_cast<u32>(state.unreceived[group.parity]);
        }
        each(group.ranks, [&](u32 rank) {
            const Peer peer = peer_of(group, rank);
            ranks.to[rank] = peer.send;
            ranks.from[rank] = peer.receive;
            ranks.shown[rank] = borrows ? peer.combine_buffers : peer.outbox;
            ranks.copies[rank] = 0;
            ranks.tags[rank] = peer.pair;
            ranks.links[rank] = static_cast<u8>(peer.link);
            ranks.is_out[rank] = (peer.pair & MASKED) != 0;
            if (block == 0 && (peer.pair & (MASKED | BROKEN)) == MASKED) {
                drop_rank(group, rank, NO_FAILURE);
            }
        });
        sync();
        each(group.ranks, [&](u32 rank) {
            const u64 pair = ranks.tags[rank];
            const u32 count = ranks.call - static_cast<u32>(pair) + 1;
            ranks.to[rank] += copy_at(count);
            ranks.from[rank] += copy_at(count);
            ranks.tags[rank] = (pair & GENERATION) | (count & COUNT) << COUNT_SHIFT |
                               u64{group.signature} << SIGNATURE_SHIFT;
        });
        sync();
    }

    // Sets this rank's flag on a line of every rank, after all that the block has written. For a
    // rank on
    // another machine, a warp first calls `list(rank, put)`, which sends that data.
    template <class List>
    FARPUT_DEVICE void post(u32 line, u64 marks, [[maybe_unused]] List list) const {
        const u64 offset = u64{line} * LINE_BYTES;
        sync();
        each(group.ranks, [&](u32 rank) {
            if (ranks.is_out[rank] == 0 && ranks.links[rank] != NETWORK) {
                release(ranks.to[rank] + offset, flag_for(rank, marks), group.is_on_one_gpu != 0);
            }
        });
        if constexpr (HAS_NETWORK) {
            const Warp warp;
            FARPUT_ROLLED
            for (u32 rank = thread() / warp.size(); rank < group.ranks;
                 rank += THREADS / warp.size()) {
                if (ranks.is_out[rank] == 0 && ranks.links[rank] == NETWORK) {
                    const u64 flag = flag_for(rank, marks);
                    const u64 mailbox = copy_at(static_cast<u32>(flag >> COUNT_SHIFT));
                    list(rank, Put{group, rank, line, mailbox});
                    if (warp.rank() == 0) {
                        signal_far(group, rank, line, mailbox + offset, flag);
                    }
                    warp.sync();
                }
            }
            sync();
        }
    }

    // The same for a flag that only says that the block has read all that it needs. The block has
    // used what it loaded, so no fence is needed.
    FARPUT_DEVICE void post_done(u32 line, u64 marks) const {
        sync();
        each(group.ranks, [&](u32 rank) {
            const u64 flag = flag_for(rank, marks | DONE);
            if (ranks.is_out[rank] == 0) {
                const u64 mailbox = copy_at(static_cast<u32>(flag >> COUNT_SHIFT));
                tell(group, rank, mailbox + u64{line} * LINE_BYTES, flag, line);
            }
        });
    }

    // Waits until every rank's flags on some lines show the progress `need(line)`. It calls
    // `arrived(rank, line, flag)` for each, with a flag of 0 if the rank is out.
    template <class LineAt, class Need, class Arrived>
    FARPUT_DEVICE void await(u32 lines, LineAt line_at, Need need, Arrived arrived) const {
        u64 since = 0;
        each(lines * group.ranks, [&](u32 nth) {
            const u32 rank = nth % group.by_ranks;
            const u32 line = line_at(nth / group.by_ranks);
            const u64 flag = ranks.is_out[rank] != 0 ? 0 : wait(rank, line, need(line), since);
            if (flag == 0) {
                ranks.is_out[rank] = 1;
            } else {
                // Every thread that waits for this rank stores the same number.
                ranks.copies[rank] = (flag >> OUTBOX_SHIFT) % COPIES;
            }
            arrived(rank, line, flag);
        });
        sync();
    }

    // The same for one line. It calls `arrived(rank, flag)`.
    template <class Arrived> FARPUT_DEVICE void await(u32 line, u32 need, Arrived arrived) const {
        await(
            1, [=](u32) { return line; }, [=](u32) { return need; },
            [&](u32 rank, u32, u64 flag) { arrived(rank, flag); });
    }

    // The offset of a line's note in a mailbox.
    static FARPUT_DEVICE u64 note_at(u32 line, u32 nth) {
        return u64{line} * LINE_BYTES + NOTES_AT + u64{4} * nth;
    }

    // Masks the ranks that have gone on without this one since their flags came. They may have
    // overwritten rows that it has only now read.
    FARPUT_DEVICE void end() const {
        if (group.shrinks == 0 || !receives()) {
            return;
        }
        sync();
        each(group.ranks, [&](u32 rank) {
            const u64 next = copy_at(static_cast<u32>(ranks.tags[rank] >> COUNT_SHIFT) + 2);
            const u64 flag = acquire_host<8>(pointer<u64>(peer_of(group, rank).receive + next));
            if (ranks.is_out[rank] == 0 && is_ahead(flag, ranks.tags[rank]) && is_notice(flag)) {
                drop_rank(group, rank, DROPPED);
            }
        });
    }

    // Leaves the group, after finding that this rank cannot do its part.
    FARPUT_DEVICE void give_up() const {
        each(group.ranks, [&](u32 rank) {
            drop_rank(group, rank, BAD_ROUTE);
            ranks.is_out[rank] = 1;
        });
        sync();
    }

  private:
    FARPUT_DEVICE u64 copy_at(u32 count) const { return count % COPIES * group.mailbox_bytes; }

    FARPUT_DEVICE u64 flag_for(u32 rank, u64 marks) const {
        return ranks.tags[rank] | ranks.call % COPIES << OUTBOX_SHIFT | marks;
    }

    FARPUT_DEVICE u64 wait(u32 rank, u32 line, u32 need, u64& since) const {
        constexpr u32 QUICK_POLLS = THREADS == 1 ? 2 : 256;
        const u64 address = ranks.from[rank] + u64{line} * LINE_BYTES;
        const u64 tag = ranks.tags[rank];
        const bool is_timed = group.wait_cycles != 0 && block == 0 && line == 0;
        const u64 start = is_timed ? cycles() : 0;
        u64 flag = acquire_host<8>(pointer<u64>(address));
        FARPUT_ROLLED
        for (u32 polls = 0; !shows(flag, tag, need); ++polls) {
            if (polls == QUICK_POLLS) {
                since = since == 0 ? now_ns() : since;
                flag = wait_long(group, rank, address, tag, need, since);
                break;
            }

            flag = acquire_host<8>(pointer<u64>(address));
        }
        if (is_timed) {
            add_device(pointer<u64>(group.wait_cycles) + rank, cycles() - start);
        }
        return flag;
    }
};

FARPUT_OUTLINED void report_bad_expert(const Group& group, i64 choice, u32 experts) {
    store_host<8>(&report_of(group).experts, experts);
    release(reinterpret_cast<u64>(&report_of(group).bad_expert), static_cast<u64>(choice), false);
}

// A choice as a number below `experts`, or `NONE`. One that is out of range is reported.
FARPUT_DEVICE u32 expert_of(const Group& group, i64 choice, u32 experts) {
    if (choice < -1 || choice >= experts) {
        report_bad_expert(group, choice, experts);
        return NONE;
    }
    return static_cast<u32>(choice);
}

// Waits for every rank that is not masked.
FARPUT_DEVICE void barrier(const Group& group, u32 block, u32 blocks) {
    FARPUT_BLOCK_SHARED Ranks ranks;
    const Exchange exchange{group, ranks, block};
    exchange.begin(blocks);
    exchange.post(0, DONE, [](u32, const Put&) {});
    exchange.await(0, ANY_FLAG, [](u32, u64) {});
}

// What a pair becomes when it is unmasked. The other side, by itself, comes to the same generation
// and count. With `restarts`, even a pair that is not broken leaves behind the calls that only one
// has sent.
FARPUT_DEVICE u64 unmasked(const Group& group, const Peer& peer, bool restarts) {
    constexpr u32 MOST_UNRECEIVED = 2;
    const u32 next_call = static_cast<u32>(state_of(group).tickets >> TICKET_BITS);
    const u64 next_generation = (peer.pair & GENERATION) + (1ULL << GENERATION_SHIFT);
    const auto flag_of = [&](u32 count) {
        return acquire_host<8>(pointer<u64>(peer.receive + count % COPIES * group.mailbox_bytes));
    };
    u64 generation = (peer.pair & BROKEN) != 0 ? next_generation : peer.pair & GENERATION;
    FARPUT_ROLLED
    for (u32 copy = 0; copy < COPIES; ++copy) {
        if (const u64 flag = flag_of(copy); is_notice(flag) && is_ahead(flag, generation)) {
            generation = flag & GENERATION;
        }
    }
    if (generation != (peer.pair & GENERATION)) {
        return generation | next_call;
    }
    if (!restarts) {
        return peer.pair & ~MASKED;
    }
    // The count goes on from the last call that both have sent, since the other may still receive
    // that.
    const u32 own = next_call - static_cast<u32>(peer.pair);
    FARPUT_ROLLED
    for (u32 back = 0; back <= MOST_UNRECEIVED; ++back) {
        const u64 flag = flag_of(own - back);
        const bool is_of_call = (flag >> COUNT_SHIFT & COUNT) == ((own - back) & COUNT);
        if (own == back || (is_of_call && !is_ahead(flag, peer.pair))) {
            return next_generation | (next_call - own + back);
        }
    }
    return next_generation | (next_call - own);
}

// Copies the masks out, or masks or unmasks some ranks.
FARPUT_DEVICE void masks(const MaskCall& call, u32 /*block*/, u32 /*blocks*/) {
    const Group& group = call.group;
    each(call.count, [&](u32 nth) {
        Peer& peer = peer_of(group, call.first + nth);
        const u64 pair = peer.pair;
        if (call.status != 0) {
            at<u32>(call.status, nth) = (pair & MASKED) != 0 ? 1 : 0;
            return;
        }
        if (call.is_masked != 0) {
            peer.pair = pair | MASKED;
            return;
        }
        peer.pair = unmasked(group, peer, call.restarts != 0);
    });
}

} // namespace farput::ep
