// One block's state in a large call, and how it synchronises with ("meets") the other members.
//
// A call's data is cut into stripes, one for each block. A stripe exchanges data only with the same
// stripe of other members, and blocks take stripes in the order that they start. So the lowest
// unfinished stripe is always running on every member, however few blocks fit at once.
#pragma once

#include <farput/detail/collective/plan.hpp>
#include <farput/detail/collective/sum.hpp>
#include <farput/detail/collective/watch.hpp>

namespace farput::detail::collective {

struct Peer : Traffic {
    // How often this stripe has met the same stripe of that member.
    u32 steps;
    MemberRoute route;
};

// One block's state, in its shared memory.
struct Stripe {
    u32 number;
    u32 count;
    // Copies of the kernel's arguments, so that they need not be kept in registers.
    CommunicatorHandle handle;
    CollectiveCall call;
    Fold fold;
    // The call's signature for each member, in the form that `check_for_failure` takes.
    u64 signatures[MOST_MEMBERS];
    Peer peers[MOST_MEMBERS];

    FARPUT_DEVICE Plan plan(Collective collective) const {
        return {handle, call, collective, false};
    }

    // The counter of this stripe's meetings with member `rank`. It persists across calls.
    FARPUT_DEVICE u64* steps_with(u32 rank) const {
        return pointer<u64>(handle.state + sizeof(CommunicatorState)) + number * handle.size + rank;
    }

    FARPUT_DEVICE u64 flag_in(u64 mailbox, u32 step) const {
        return mailbox + sizeof(Mailbox) + number * sizeof(StripeFlags) + (step % 2 == 0 ? 0 : 8);
    }
};

// Waits until the same stripe has reached this step on each member that `meets` selects. Their
// earlier writes are then visible. `note` gives the low bits of the flag sent to a member.
// `meanwhile` is called for every rank while the flags are in flight. Returns whether all arrived.
template <class Meets, class Note, class Meanwhile>
FARPUT_DEVICE bool meet(Stripe& stripe, Meets meets, Note note, Meanwhile meanwhile) {
    const auto size = static_cast<u32>(stripe.handle.size);
    sync_block();
    for_each_rank(size, [&](u32 rank) {
        Peer& peer = stripe.peers[rank];
        if (rank != stripe.handle.rank && meets(peer)) {
            const u32 step = ++peer.steps;
            // Orders the block's reads and writes before the flag, for the peer and the host.
            release(stripe.flag_in(peer.route.send, step), u64{step} << TAG_SHIFT | note(peer),
                    stripe.handle.is_on_one_gpu != 0);
            store_device(stripe.steps_with(rank), step);
        }
        meanwhile(rank);
    });
    bool came = true;
    for_each_rank(size, [&](u32 rank) {
        const Peer& peer = stripe.peers[rank];
        if (came && rank != stripe.handle.rank && meets(peer)) {
            const u64* flag = pointer<u64>(stripe.flag_in(peer.route.receive, peer.steps));
            const u64 tag = u64{peer.steps} << TAG_SHIFT;
            came = wait_for(stripe.handle.state, stripe.signatures, rank,
                            [=] { return (acquire_host<8>(flag) ^ tag) <= UNTAGGED; });
        }
    });
    return !any_in_block(!came);
}

} // namespace farput::detail::collective
