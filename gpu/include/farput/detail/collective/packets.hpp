// Small collectives. Data travels in 16-byte packets whose own contents show that they have
// arrived, so no fence or synchronisation step is needed. Each thread computes its addresses while
// the previous kernel is still running.
//
// A mailbox word is 0 until data arrives, and the receiver resets it to 0. Data is xored with
// `PACKET_MASK`, so only one rare value encodes as 0. A sender of that value also sets a separate
// word, the packet's escape.
#pragma once

#include <farput/detail/collective/plan.hpp>
#include <farput/detail/collective/watch.hpp>

namespace farput::detail::collective {

// Up to 8 bytes at any address.
FARPUT_OUTLINED u64 load_bytes(u64 address, u32 bytes) {
    u64 word = 0;
    FARPUT_ROLLED
    for (u32 nth = 0; nth < bytes; ++nth) {
        word |= u64{*pointer<unsigned char>(address + nth)} << (8 * nth);
    }
    return word;
}

template <class Unit> FARPUT_DEVICE void store_units(u64 address, u64 low, u64 high, u32 bytes) {
    FARPUT_ROLLED
    for (u32 nth = 0; nth < bytes; nth += sizeof(Unit)) {
        *pointer<Unit>(address + nth) =
            static_cast<Unit>((nth < 8 ? low : high) >> (8 * (nth % 8)));
    }
}

// Up to 16 bytes at any address.
FARPUT_OUTLINED void store_bytes(u64 address, u64 low, u64 high, u32 bytes) {
    if ((address | bytes) % 4 == 0) {
        store_units<u32>(address, low, high, bytes);
    } else if ((address | bytes) % 2 == 0) {
        store_units<Unsigned<2>>(address, low, high, bytes);
    } else {
        store_units<Unsigned<1>>(address, low, high, bytes);
    }
}

// The next 16 bytes of one of the caller's arrays, or as many as are `left`.
FARPUT_DEVICE Vector load_next(u64 address, int left) {
    if (left < 16) {
        return {load_bytes(address, smaller(left, 8)),
                load_bytes(address + 8, larger(left - 8, 0))};
    }
    return address % 16 == 0 ? load<Reuse::Soon>(address) : load_unaligned(address);
}

FARPUT_DEVICE void store_next(u64 address, int left, const Vector& value) {
    address % 16 == 0 && left >= 16
        ? store<Reuse::Soon>(address, value)
        : store_bytes(address, value.low, value.high, smaller(left, 16));
}

// It chooses word by word, which keeps both vectors in registers.
FARPUT_DEVICE Vector choose(bool is_first, const Vector& first, const Vector& second) {
    return {is_first ? first.low : second.low, is_first ? first.high : second.high};
}

FARPUT_DEVICE Vector empty_words(const Vector& packet) {
    return {packet.low == 0 ? 1U : 0U, packet.high == 0 ? 1U : 0U};
}

// Waits for a packet that is late or has an escape.
FARPUT_OUTLINED bool await_packet(u64 state, u32 rank, u64 packet, u64 escape) {
    return wait_for(state, nullptr, rank, [=] {
        const Vector empty = empty_words(load_packet(packet));
        const Vector escaped = load_packet(escape);
        const bool has_come = empty.low == escaped.low && empty.high == escaped.high;
        if (has_come && (empty.low | empty.high) != 0) {
            store_packet(escape, {0, 0});
        }
        return has_come;
    });
}

// The words in one row of a tile. A tile has one row per member, and all rows cover the same range
// of their members' pieces.
FARPUT_DEVICE u32 row_words(const Plan& plan) {
    return 2 * static_cast<u32>(plan.call.depth) << plan.call.shift;
}

// One thread's one or two packets in a tile.
class Packets {
  public:
    // Computes the addresses and lengths that do not depend on the stripe.
    FARPUT_DEVICE void address(const Plan& plan, u32 nth) {
        nth_ = nth;
        const u32 rank = smaller(member(plan), plan.size() - 1);
        const bool is_used = rank == member(plan);
        Traffic with{};
        plan.describe(with, rank, nullptr);
        const MemberRoute& route = pointer<MemberRoute>(plan.handle.routes)[rank];
        send_ = route.send + plan.handle.packets_at;
        receive_ = route.receive + plan.handle.packets_at;
        from_ = with.from;
        to_ = with.to;
        from_left_ = is_used ? static_cast<int>(with.from_bytes) : 0;
        to_left_ = is_used ? static_cast<int>(with.to_bytes) : 0;
        own_left_ = is_used ? static_cast<int>(plan.slice_bytes(plan.rank())) : 0;
        wants_result_ = with.wants_result;
        advance(16 * (nth & ((1U << plan.call.shift) - 1)));
    }

    // Calls alternate between two sets of packets. A set is clear by the time it is reused, because
    // its receiver has begun the call in between. Each set has two legs: one for data sent to a
    // slice's owner, and one for the results that it sends back.
    FARPUT_DEVICE void choose_set(const Plan& plan, bool second) {
        const u64 skipped = second ? 2 * plan.handle.packet_bytes : 0;
        send_ += skipped;
        receive_ += skipped;
    }

    FARPUT_DEVICE void advance(u32 bytes) {
        from_ += bytes;
        to_ += bytes;
        send_ += bytes;
        receive_ += bytes;
        from_left_ -= static_cast<int>(bytes);
        to_left_ -= static_cast<int>(bytes);
        own_left_ -= static_cast<int>(bytes);
    }

    FARPUT_DEVICE void send_pieces(const Plan& plan, u64* tile) const {
        Vector values[2];
        each_packet(plan, from_left_,
                    [&](u32 nth, int at) { values[nth] = load_next(from_ + at, from_left_ - at); });
        each_packet(plan, from_left_, [&](u32 nth, int at) {
            if (!is_own(plan)) {
                send(plan, send_ + at, values[nth]);
            } else if (plan.is_fold()) {
                keep(plan, tile, at, values[nth]);
            } else if (to_ != from_) {
                store_next(to_ + at, from_left_ - at, values[nth]);
            }
        });
    }

    FARPUT_DEVICE bool receive_pieces(const Plan& plan, u64* tile) const {
        const bool contributes = plan.reduces() || member(plan) == plan.root();
        return !contributes || is_own(plan) ||
               receive(plan, receive_, own_left_,
                       [&](int at, const Vector& value) { keep(plan, tile, at, value); });
    }

    FARPUT_DEVICE void send_results(const Plan& plan, const u64* tile) const {
        each_packet(plan, own_left_, [&](u32 /*nth*/, int at) {
            const u32 word = place(plan, plan.first_source(), at);
            const Vector value{tile[word], tile[word + 1]};
            if (wants_result_) {
                send(plan, send_ + plan.handle.packet_bytes + at, value);
            } else if (is_own(plan) && to_left_ > 0) {
                store_next(to_ + at, to_left_ - at, value);
            }
        });
    }

    FARPUT_DEVICE bool receive_results(const Plan& plan) const {
        return is_own(plan) ||
               receive(plan, receive_ + (plan.is_fold() ? plan.handle.packet_bytes : 0), to_left_,
                       [&](int at, const Vector& value) {
                           store_next(to_ + at, to_left_ - at, value);
                       });
    }

    // A whole all-reduce of two members, on a thread that serves the other one. The thread then has
    // both terms, so it needs no tile and waits for no other thread.
    FARPUT_DEVICE bool reduce_with_other(const Plan& plan) const {
        Vector values[2];
        each_packet(plan, from_left_,
                    [&](u32 nth, int at) { values[nth] = load_next(from_ + at, from_left_ - at); });
        each_packet(plan, from_left_,
                    [&](u32 nth, int at) { send(plan, send_ + at, values[nth]); });
        return receive(plan, receive_, from_left_, [&](int at, const Vector& other) {
            const Vector own = choose(at == 0, values[0], values[1]);
            const bool is_first = plan.rank() == 0;
            store_next(
                to_ + at, from_left_ - at,
                reduce_two(choose(is_first, own, other), choose(is_first, other, own), plan.how()));
        });
    }

  private:
    FARPUT_DEVICE u32 member(const Plan& plan) const { return nth_ >> plan.call.shift; }
    FARPUT_DEVICE bool is_own(const Plan& plan) const { return member(plan) == plan.rank(); }

    // How far a thread's second packet is from its first.
    static FARPUT_DEVICE int apart(const Plan& plan) { return 16 << plan.call.shift; }

    static FARPUT_DEVICE bool has_second(const Plan& plan, int left) {
        return plan.call.depth == 2 && left > apart(plan);
    }

    // Calls `body` for each packet that begins within the bytes that are `left`.
    template <class Body>
    static FARPUT_DEVICE void each_packet(const Plan& plan, int left, Body body) {
        if (left > 0) {
            body(0, 0);
            if (has_second(plan, left)) {
                body(1, apart(plan));
            }
        }
    }

    // The word of the tile at which a packet of the member `rank` begins.
    FARPUT_DEVICE u32 place(const Plan& plan, u32 rank, int at) const {
        return rank * row_words(plan) + 2 * (nth_ & ((1U << plan.call.shift) - 1)) + at / 8;
    }

    FARPUT_DEVICE void keep(const Plan& plan, u64* tile, int at, const Vector& value) const {
        const u32 word = place(plan, member(plan), at);
        tile[word] = value.low;
        tile[word + 1] = value.high;
    }

    // The escapes follow the four legs' packets.
    static FARPUT_DEVICE u64 escape_of(const Plan& plan, u64 packet) {
        return packet + 4 * plan.handle.packet_bytes;
    }

    static FARPUT_DEVICE void send(const Plan& plan, u64 packet, const Vector& value) {
        const Vector masked{value.low ^ PACKET_MASK, value.high ^ PACKET_MASK};
        store_packet(packet, masked);
        if (masked.low == 0 || masked.high == 0) {
            store_packet(escape_of(plan, packet), empty_words(masked));
        }
    }

    // Waits for this thread's packets that begin within `left` bytes, then passes each to `use`.
    template <class Use>
    FARPUT_DEVICE bool receive(const Plan& plan, u64 packet, int left, Use use) const {
        constexpr u32 QUICK_POLLS = CREW_LANES == 1 ? 1 : 64;
        if (left <= 0) {
            return true;
        }
        FARPUT_ROLLED
        for (u32 polls = 0;; ++polls) {
            Vector masked[2] = {{1, 1}, {1, 1}};
            each_packet(plan, left,
                        [&](u32 nth, int at) { masked[nth] = load_packet(packet + at); });
            if (all_of(masked[0].low != 0, masked[0].high != 0, masked[1].low != 0,
                       masked[1].high != 0) ||
                polls > QUICK_POLLS) {
                each_packet(plan, left, [&](u32 nth, int at) {
                    use(at, {masked[nth].low ^ PACKET_MASK, masked[nth].high ^ PACKET_MASK});
                    store_packet(packet + at, {0, 0});
                });
                return true;
            }
            bool came = true;
            each_packet(plan, polls == QUICK_POLLS ? left : 0, [&](u32 /*nth*/, int at) {
                came = came && await_packet(plan.handle.state, member(plan), packet + at,
                                            escape_of(plan, packet + at));
            });
            if (!came) {
                return false;
            }
        }
    }

    u64 from_, to_, send_, receive_;
    // The bytes left, from this packet on, of the data sent to the member, of the final data
    // received from it, and of this member's own slice.
    int from_left_, to_left_, own_left_;
    u32 nth_;
    bool wants_result_;
};

// The first stripe carries no packets. It exchanges the headers.
FARPUT_DEVICE void exchange_headers(const Plan& plan, u64* signatures, u32 stripes) {
    const u64 state = plan.handle.state;
    const u64 hash = plan.hash({}, 0, stripes);
    const MemberRoute* routes = pointer<MemberRoute>(plan.handle.routes);
    for_each_rank(plan.size(), [&](u32 rank) {
        signatures[rank] = signature_of(take_ticket(state_of(state)->tickets + rank, 0, 1), hash);
    });
    sync_block();
    await_previous_kernel();
    let_next_kernel_launch(plan.call.overlaps);
    for_each_rank(plan.size(), [&](u32 rank) {
        const u64 mailbox = routes[rank].send;
        // The previous call may have failed since this kernel began. Its results may be this call's
        // input, and must not be taken for valid data.
        if (rank != plan.rank() && !has_failure(state)) {
            send_header(mailbox, signatures[rank], ELSEWHERE, ELSEWHERE);
        }
    });
    for_each_rank(plan.size(), [&](u32 rank) {
        if (rank != plan.rank()) {
            await_header(state, signatures, rank, routes[rank].receive);
        }
    });
}

// Sends, reduces and receives one tile. Returns whether this thread's packets came.
template <class Threads>
FARPUT_DEVICE bool pass_tile(const Plan& plan, const Threads& threads, u64* tile) {
    bool came = true;
    for (const Packets& own : threads) {
        own.send_pieces(plan, tile);
    }
    if (plan.is_fold()) {
        for (const Packets& own : threads) {
            came = came && own.receive_pieces(plan, tile);
        }
        if (any_in_block(!came)) {
            return false;
        }
        if (plan.reduces()) {
            reduce_rows(tile, plan.size(), row_words(plan), plan.how());
            sync_block();
        }
        for (const Packets& own : threads) {
            own.send_results(plan, tile);
        }
    }
    for (const Packets& own : threads) {
        came = came && own.receive_results(plan);
    }
    return came;
}

// One block's part of a small call. With `OfTwo`, all its threads serve the one other member.
template <Collective Kind, bool OfTwo = false>
FARPUT_DEVICE void run_in_packets(const CommunicatorHandle& handle, const CollectiveCall& call,
                                  u32 block, u32 blocks) {
    constexpr u32 BROKEN = ~0U;
    alignas(16) FARPUT_BLOCK_SHARED u64 tile[4 * COLLECTIVE_THREADS];
    FARPUT_BLOCK_SHARED u32 ticket;
    const Plan plan{handle, call, Kind, true};
    if (thread_in_block() == 0) {
        const bool is_broken = has_failure(handle.state);
        const u64 taken = take_ticket(state_of(handle.state)->packet_tickets, block, blocks);
        ticket = is_broken ? BROKEN : taken % (1U << 17);
    }
    // A GPU thread needs one entry. A CPU thread stands in for a whole block, so it needs all.
    constexpr u32 THREADS = CREW_LANES == 1 ? COLLECTIVE_THREADS : 1;
    Packets threads[THREADS];
    u32 thread = thread_in_block() + (OfTwo && plan.rank() == 0 ? COLLECTIVE_THREADS : 0);
    for (Packets& own : threads) {
        own.address(plan, thread++);
    }
    sync_block();
    const u32 stripe = ticket & 0xffff;
    if (ticket == BROKEN || stripe == 0) {
        return stripe == 0 ? exchange_headers(plan, tile, blocks) : await_previous_kernel();
    }
    const u32 first = (stripe - 1) * 8 * row_words(plan);
    const u32 stride = (blocks - 1) * 8 * row_words(plan);
    for (Packets& own : threads) {
        own.choose_set(plan, ticket >> 16 != 0);
        own.advance(first);
    }
    await_previous_kernel();
    let_next_kernel_launch(call.overlaps);
    FARPUT_ROLLED
    for (u32 next = first + stride;; next += stride) {
        bool came = true;
        if constexpr (OfTwo) {
            for (u32 nth = 0; nth < THREADS; ++nth) {
                came = came && threads[nth].reduce_with_other(plan);
            }
        } else {
            came = pass_tile(plan, threads, tile);
        }
        if (next >= static_cast<u32>(call.longest) || any_in_block(!came)) {
            break;
        }
        for (Packets& own : threads) {
            own.advance(stride);
        }
    }
    // The root of a broadcast in slices gets nothing back, so it makes its own copy.
    if (plan.is(Collective::Broadcast) && plan.is_fold() && plan.rank() == plan.root() &&
        call.to != call.from) {
        const auto bytes = static_cast<int>(call.bytes);
        FARPUT_ROLLED
        for (u32 at = 16 * ((stripe - 1) * block_size() + thread_in_block()); at < call.bytes;
             at += 16 * (blocks - 1) * block_size()) {
            const int left = bytes - static_cast<int>(at);
            store_next(call.to + at, left, load_next(call.from + at, left));
        }
    }
}

} // namespace farput::detail::collective
