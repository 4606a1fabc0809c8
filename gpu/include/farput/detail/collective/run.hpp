// One block's part in a large collective, from its start to its end.
#pragma once

#include <farput/detail/collective/direct.hpp>
#include <farput/detail/collective/pipeline.hpp>

namespace farput::detail::collective {

// Fills in `stripe`. The previous kernel may still be running, as long as all its blocks have made
// this call too.
FARPUT_DEVICE void prepare(const Plan& plan, Stripe& stripe, const UnevenEnds* ends, u32 block,
                           u32 blocks) {
    for_each_rank(plan.size(), [&](u32 rank) {
        Peer& peer = stripe.peers[rank];
        const bool takes_part = !plan.is(Collective::SendReceive) || rank == plan.rank() ||
                                rank == plan.call.destination || rank == plan.call.root;
        u64* tickets = state_of(plan.handle.state)->tickets + rank;
        const u64 ticket = takes_part ? take_ticket(tickets, block, blocks) : 0;
        peer.route = pointer<MemberRoute>(plan.handle.routes)[rank];
        plan.describe(peer, rank, ends);
        stripe.signatures[rank] =
            takes_part ? signature_of(ticket, plan.hash(peer, rank, blocks)) : 0;
        if (rank == plan.rank()) {
            stripe.number = ticket & 0xffff;
        }
    });
    if (thread_in_block() == 0) {
        stripe.count = blocks;
        stripe.handle = plan.handle;
        stripe.call = plan.call;
        stripe.fold.element = plan.call.element;
        stripe.fold.reduction = plan.call.reduction;
        stripe.fold.source_count = plan.source_count();
    }
    sync_block();
}

// Tells member `rank` that this member has begun the call, unless an earlier call has failed. That
// call's results may be this call's input, and must not be taken for valid data. With arrays on the
// heap, all members wait for this header, so it goes out at once. A member that has failed then
// stays away from the meeting that follows.
FARPUT_DEVICE void announce(const Plan& plan, const Stripe& stripe, u32 rank,
                            const Places& places) {
    const u64 signature = stripe.signatures[rank];
    if (rank != plan.rank() && signature != 0 &&
        (places.are_on_heap() || !has_failure(plan.handle.state))) {
        send_header(stripe.peers[rank].route.send, signature, places.from, places.to);
    }
}

FARPUT_DEVICE void run_pipeline(const Plan& plan, Stripe& stripe) {
    Pipeline(plan, stripe).run();
    for_each_rank(stripe.number == 0 ? plan.size() : 0, [&](u32 rank) {
        if (rank != plan.rank() && stripe.signatures[rank] != 0) {
            await_header(plan.handle.state, stripe.signatures, rank,
                         stripe.peers[rank].route.receive);
        }
    });
}

// Runs one block's part of a large call, out of `blocks`. A failure is reported to the host.
FARPUT_DEVICE void run_large(const CommunicatorHandle& handle, const CollectiveCall& call,
                             Collective collective, const UnevenEnds* ends, u32 block, u32 blocks) {
    FARPUT_BLOCK_SHARED Stripe stripe;
    const Plan plan{handle, call, collective, false};
    const Places places(plan);
    prepare(plan, stripe, ends, block, blocks);
    const Direct direct(plan, stripe, places);
    await_previous_kernel();

    if (stripe.number == 0) {
        for_each_rank(plan.size(), [&](u32 rank) { announce(plan, stripe, rank, places); });
    }
    bool is_direct = places.are_on_heap();
    bool is_broken = false;
    for_each_rank(plan.size(), [&](u32 rank) {
        // These two are used only after the wait for the header, which hides their loads.
        const u64 steps = load_device(stripe.steps_with(rank));
        const u64 failure = load_device(&state_of(handle.state)->has_failure);
        const Found found = is_direct ? direct.find_arrays(plan, rank) : Found::Elsewhere;
        stripe.peers[rank].steps = static_cast<u32>(steps);
        is_broken = is_broken || failure != 0 || found == Found::NoHeader;
        is_direct = !is_broken && found == Found::OnHeap;
    });
    // Calls between pairs are never direct. Saying so keeps all reductions out of their kernels.
    is_direct = !any_in_block(!is_direct) && !plan.is_between_pairs();
    if (is_direct) {
        // Every member's kernel is running now, so the next kernel cannot keep it from starting.
        let_next_kernel_launch(call.overlaps);
        direct.run(stripe.plan(collective));
    } else if (any_in_block(is_broken)) {
        return;
    } else {
        run_pipeline(stripe.plan(collective), stripe);
    }

    // Copies the data that a member sends to itself. In the pipeline, the root of a sliced
    // broadcast has already done so.
    const Peer& self = stripe.peers[plan.rank()];
    const bool is_root = plan.is(Collective::Broadcast) && plan.rank() == plan.root();
    if (!plan.is_fold() && self.to != self.from) {
        copy_part(self.to, self.from, self.from_bytes, stripe.number, blocks);
    } else if (is_direct && is_root && call.to != call.from) {
        copy_part(call.to, call.from, call.bytes, stripe.number, blocks);
    }
}

} // namespace farput::detail::collective
