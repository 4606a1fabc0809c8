// How members check that they make the same call, and how a wait detects a failure or a timeout.
//
// Every call begins by sending a header to each member that takes part. Its first word is the
// signature: how many calls the two members have made together, and a hash of this call. All
// algorithms use the same word, so a mismatch is found even if it makes members choose different
// algorithms.
#pragma once

#include <farput/detail/collective/access.hpp>

namespace farput::detail::collective {

// The low bits of a tagged word. Its tag is the number of a call or of a step.
constexpr u64 UNTAGGED = (1ULL << TAG_SHIFT) - 1;

// In a header: the call's arrays are not on the heap.
constexpr u64 ELSEWHERE = UNTAGGED;

// Marks a failure as a timeout that applies only once the deadline has passed.
constexpr u64 NOT_YET = 1ULL << 63;

constexpr u32 MOST_TICKETS = 1U << 15;

// Registers one of `blocks` blocks with a single atomic, on a counter that never needs resetting:
// block 0 adds a surplus, so that each round adds `1 << 16` in total. The result's low 16 bits
// count the blocks that came before this one, and the rest count earlier rounds.
FARPUT_DEVICE u64 take_ticket(u64* counter, u32 block, u32 blocks) {
    const u32 surplus = (1U << 16) - blocks;
    const u64 ticket = add_device(counter, block == 0 ? surplus + 1 : 1);
    return (ticket & 0xffff) > surplus ? ticket - surplus : ticket;
}

// A hash is odd, so no signature is 0.
FARPUT_DEVICE u64 signature_of(u64 ticket, u64 hash) {
    return ((ticket >> 16) + 1) << TAG_SHIFT | hash;
}

// Calls alternate between two places in a mailbox, since a member can be one call ahead of another.
FARPUT_DEVICE u64* header_in(u64 mailbox, u64 signature) {
    return pointer<Mailbox>(mailbox)->headers + ((signature >> TAG_SHIFT) % 2 == 0 ? 0 : 4);
}

// The heap offsets of the call's arrays are sent in every header, so that stale offsets are never
// mistaken for new ones. No fence is needed, since earlier kernels' writes are already visible.
FARPUT_DEVICE void send_header(u64 mailbox, u64 signature, u64 from, u64 to) {
    u64* header = header_in(mailbox, signature);
    const u64 tag = signature & ~UNTAGGED;
    store_packet(reinterpret_cast<u64>(header + 2), {tag | from, tag | to});
    store_host<8>(header, signature);
}

FARPUT_DEVICE CommunicatorState* state_of(u64 address) {
    return pointer<CommunicatorState>(address);
}

FARPUT_DEVICE bool has_failure(u64 state) {
    return load_device(&state_of(state)->has_failure) != 0;
}

FARPUT_DEVICE const CommunicatorHandle& stored_handle(u64 state) {
    return *reinterpret_cast<const CommunicatorHandle*>(state_of(state)->handle);
}

FARPUT_DEVICE u64 failure_word(Failure failure, u64 rank) {
    return static_cast<u64>(failure) << 32 | rank;
}

// Stops the communicator permanently, and reports the first cause to the host and the other
// members.
FARPUT_DEVICE void give_up(u64 state, u64 failure) {
    const CommunicatorHandle& handle = stored_handle(state);
    if (or_device(&state_of(state)->has_failure, 1) != 0) {
        return;
    }
    store_host<8>(&pointer<CommunicatorReport>(handle.report)->failure, failure);
    FARPUT_ROLLED
    for (u32 rank = 0; rank < handle.size; ++rank) {
        const u64 mailbox = pointer<MemberRoute>(handle.routes)[rank].send;
        if (rank != handle.rank) {
            store_host<8>(&pointer<Mailbox>(mailbox)->sender_failure, failure);
        }
    }
}

// Why the member `rank` may never do its part. `signature` is 0 if the caller does not know it.
FARPUT_DEVICE u64 failure_of(const CommunicatorHandle& handle, u32 rank, u64 signature) {
    const u64 mailbox = pointer<MemberRoute>(handle.routes)[rank].receive;
    const auto gone = static_cast<Failure>(
        acquire_host<8>(pointer<CommunicatorReport>(handle.report)->gone + rank));
    const u64 sender_failure = acquire_host<8>(&pointer<Mailbox>(mailbox)->sender_failure);
    // The header is read last, since a member may have sent it just before it left.
    const u64 differences =
        signature == 0 ? 0 : acquire_host<8>(header_in(mailbox, signature)) ^ signature;
    const bool is_absent = differences > UNTAGGED;
    if (differences != 0 && !is_absent) {
        return failure_word(Failure::Mismatch, rank);
    }
    if (sender_failure == 0 &&
        (gone == Failure::Failed || (gone == Failure::Finished && is_absent))) {
        return failure_word(gone, rank);
    }
    return sender_failure == 0 && is_absent ? failure_word(Failure::Timeout, rank) | NOT_YET
                                            : sender_failure;
}

// Checks whether a wait for member `awaited` must end, and returns 0 if so. Otherwise it returns
// the wait's start time, which is now if `since` is 0. `signatures` holds this call's signature for
// each member that takes part, and 0 for the rest. It is null in stripes that do not exchange
// headers.
FARPUT_OUTLINED u64 check_for_failure(u64 state, const u64* signatures, u32 awaited, u64 since) {
    constexpr u32 PERIOD_BITS = 20;
    // The stripe that exchanges headers can name the cause more exactly, so the other stripes give
    // it this long to report first.
    constexpr u64 GRACE_NS = 10000000;
    if (has_failure(state)) {
        return 0;
    }
    const u64 now = now_ns() | 1;
    if (since == 0) {
        return now;
    }
    // A check reads across the bus, so only one thread makes it, once a millisecond.
    u64* last_look = state_of(state)->last_looks + (signatures == nullptr ? 0 : 1);
    const u64 period = now >> PERIOD_BITS;
    if (load_device(last_look) == period || or_device(last_look + 2, 1) != 0) {
        return since;
    }
    store_device(last_look, period);
    const CommunicatorHandle& handle = stored_handle(state);
    // A PE that has declared itself failed waits for nobody.
    const auto own = static_cast<Failure>(
        acquire_host<8>(pointer<CommunicatorReport>(handle.report)->gone + handle.rank));
    u64 failure = own == Failure::Failed ? failure_word(own, handle.rank)
                                         : failure_word(Failure::Timeout, awaited) | NOT_YET;
    FARPUT_ROLLED
    for (u32 rank = 0; rank < handle.size && failure >= NOT_YET; ++rank) {
        const u64 signature = signatures == nullptr ? 0 : signatures[rank];
        if (rank != handle.rank && (signatures == nullptr || signature != 0)) {
            const u64 found = failure_of(handle, rank, signature);
            failure = found != 0 ? found : failure;
        }
    }
    store_device(last_look + 2, 0);
    const u64 waited = now - since;
    // Tells `farput status`. Only the stripe that exchanges headers knows who has not arrived.
    if (signatures != nullptr && waited > GRACE_NS) {
        store_host<8>(&pointer<CommunicatorReport>(handle.report)->waiting,
                      waited >> PERIOD_BITS << 32 | (static_cast<u32>(failure) + 1));
    }
    const u64 grace = signatures == nullptr ? smaller(GRACE_NS, waited) : 0;
    if (failure >= NOT_YET && waited - grace < handle.timeout_ns) {
        return since;
    }
    give_up(state, failure & ~NOT_YET);
    return 0;
}

// Polls until `ready` says so, and returns whether it did. The arguments are those of
// `check_for_failure`.
template <class Ready>
FARPUT_DEVICE bool wait_for(u64 state, const u64* signatures, u32 rank, Ready ready) {
    constexpr u32 POLLS_BETWEEN_REVIEWS = 64;
    constexpr u32 EAGER_POLLS = 256;
    u64 since = 0;
    FARPUT_ROLLED
    for (u32 polls = 1; !ready(); ++polls) {
        if (polls % POLLS_BETWEEN_REVIEWS == 0) {
            since = check_for_failure(state, signatures, rank, since);
            if (since == 0) {
                return false;
            }
        }
        between_polls(polls / EAGER_POLLS);
    }
    return true;
}

// Waits until the member `rank` has begun the same call. The first stripe of every call does this
// for every member, so that none gets two calls ahead of another.
FARPUT_DEVICE bool await_header(u64 state, const u64* signatures, u32 rank, u64 mailbox) {
    const u64 signature = signatures[rank];
    const u64* header = header_in(mailbox, signature);
    return wait_for(state, signatures, rank, [=] { return acquire_host<8>(header) == signature; });
}

// Calls `body` with each member's rank, on one thread each. It takes the block's last threads,
// which have the least else to do.
template <class Body> FARPUT_DEVICE void for_each_rank(u32 size, Body body) {
    FARPUT_ROLLED
    for (u32 rank = block_size() - 1 - thread_in_block(); rank < size; rank += block_size()) {
        body(rank);
    }
}

} // namespace farput::detail::collective
