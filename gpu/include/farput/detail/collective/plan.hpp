// Every collective is one of two shapes.
//
// In an *exchange* each member sends a piece to each other. In a *fold* the array is cut into one
// slice for each member, its owner: the owner gets its slice from the members that contribute,
// reduces those in rank order, and shares the result with the members that want it. A broadcast is
// a fold to which only the root contributes, so its data leaves the root once.
#pragma once

#include <farput/detail/collective/total.hpp>

namespace farput::detail::collective {

// What one member sends to and receives from another, or itself.
struct Traffic {
    // The local data to send to that member, and where to store the data received from it.
    u64 from, from_bytes;
    u64 to, to_bytes;
    // Whether that member gets the slice that this member reduces.
    bool wants_result;
};

struct Plan {
    const CommunicatorHandle& handle;
    const CollectiveCall& call;
    // Which collective it is. Where that is a constant, the code for the others drops out.
    Collective collective;
    bool in_packets;

    FARPUT_DEVICE bool is(Collective other) const { return collective == other; }
    FARPUT_DEVICE u32 rank() const { return static_cast<u32>(handle.rank); }
    FARPUT_DEVICE u32 size() const { return static_cast<u32>(handle.size); }
    FARPUT_DEVICE u32 root() const { return static_cast<u32>(call.root); }

    // Whether only the two ends of each piece know its length.
    FARPUT_DEVICE bool is_between_pairs() const {
        return is(Collective::Uneven) || is(Collective::SendReceive);
    }

    FARPUT_DEVICE bool reduces() const {
        return is(Collective::AllReduce) || is(Collective::Reduce) || is(Collective::ReduceScatter);
    }

    // Whether each member that wants the result reduces the whole array itself. That saves one
    // communication step, but sends more data.
    FARPUT_DEVICE bool is_whole() const {
        return (is(Collective::AllReduce) || is(Collective::Reduce) || is(Collective::Broadcast)) &&
               call.longest == call.bytes;
    }

    FARPUT_DEVICE bool is_fold() const {
        return reduces() || (is(Collective::Broadcast) && !is_whole()) ||
               (is(Collective::AllGather) && !in_packets);
    }

    // Whether owners in a fold pass their results on.
    FARPUT_DEVICE bool shares() const { return !is_whole() && !is(Collective::ReduceScatter); }

    // The members that contribute to this one's slice.
    FARPUT_DEVICE u32 first_source() const {
        return reduces() ? 0 : is(Collective::Broadcast) ? root() : rank();
    }
    FARPUT_DEVICE u32 source_count() const { return reduces() ? size() : 1; }

    FARPUT_DEVICE Operator how() const {
        return {static_cast<ElementType>(call.element), static_cast<Reduction>(call.reduction)};
    }

    // Whether the member `other` gets the results of a fold.
    FARPUT_DEVICE bool gathers(u32 other) const {
        return is(Collective::Reduce) ? other == root()
                                      : !is(Collective::Broadcast) || other != root();
    }

    // Whether any other member gets the slice that this one reduces.
    FARPUT_DEVICE bool is_result_wanted() const {
        return shares() &&
               (size() == 2 ? gathers(1 - rank()) : !(is(Collective::Reduce) && rank() == root()));
    }

    FARPUT_DEVICE u64 slice_start(u32 owner) const { return is_whole() ? 0 : owner * call.longest; }

    FARPUT_DEVICE u64 slice_bytes(u32 owner) const {
        if (is_whole()) {
            return gathers(owner) ? call.bytes : 0;
        }
        const bool has_blocks = is(Collective::ReduceScatter) || is(Collective::AllGather);
        return has_blocks ? call.bytes : clip(slice_start(owner), call.longest, call.bytes);
    }

    // Says what goes to the member `other`, and what comes from it.
    FARPUT_DEVICE void describe(Traffic& with, u32 other, const UnevenEnds* ends) const {
        const bool is_self = other == rank();
        const bool has_data = !is(Collective::Broadcast) || rank() == root();
        with.from = call.from;
        with.to = call.to;
        with.from_bytes = with.to_bytes = call.bytes;
        with.wants_result = false;
        if (is_fold()) {
            const bool contributes = is(Collective::AllGather) ? is_self : has_data;
            with.from += is(Collective::AllGather) ? 0 : slice_start(other);
            with.from_bytes = contributes ? slice_bytes(other) : 0;
            with.to += is(Collective::ReduceScatter) ? 0 : slice_start(other);
            with.to_bytes = gathers(rank()) && (is_self || shares()) ? slice_bytes(other) : 0;
            with.wants_result = gathers(other) && shares() && !is_self;
        } else if (is(Collective::Broadcast)) {
            with.from_bytes = has_data ? call.bytes : 0;
            with.to_bytes = other == root() ? call.bytes : 0;
        } else if (is(Collective::SendReceive)) {
            with.from_bytes = other == call.destination ? call.bytes : 0;
            with.to_bytes = other == call.root ? call.receive_bytes : 0;
        } else if (ends != nullptr) {
            const u64 sent = other == 0 ? 0 : ends->sent[other - 1];
            const u64 received = other == 0 ? 0 : ends->received[other - 1];
            with.from += sent;
            with.from_bytes = ends->sent[other] - sent;
            with.to += received;
            with.to_bytes = ends->received[other] - received;
        } else {
            with.from += is(Collective::AllToAll) ? other * call.bytes : 0;
            with.to += other * call.bytes;
        }
    }

    // Hashes everything that this member and member `other` must agree on, including the number of
    // `stripes`.
    FARPUT_DEVICE u64 hash(const Traffic& with, u32 other, u32 stripes) const {
        const auto mix = [](u64 hash, u64 word) {
            return (hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15ULL + 1;
        };
        u64 one = call.bytes;
        u64 two = call.root << 32 | stripes << 16 | call.element << 8 | call.reduction;
        if (is_between_pairs()) {
            one = rank() < other ? with.from_bytes : with.to_bytes;
            two = rank() < other ? with.to_bytes : with.from_bytes;
        }
        const u64 kind = handle.stripes << 8 | call.collective << 2 | (is_whole() ? 2 : 0) |
                         (in_packets ? 1 : 0);
        return mix(mix(mix(0, one), two), kind) >> (64 - TAG_SHIFT) | 1;
    }
};

} // namespace farput::detail::collective
