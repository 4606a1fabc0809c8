// One block's part in a large collective, from its start to its end.
#pragma once

#include <farput/detail/collective/direct.hpp>
#include <farput/detail/collective/pipeline.hpp>

namespace farput::detail::collective {

// Fills in `lane`. It needs nothing of the kernel before, except that all of its blocks have done
// this too.
FARPUT_DEVICE void prepare(const Plan& plan, Lane& lane, const UnevenEnds* ends, u32 block,
                           u32 blocks) {
    for_each_rank(plan.size(), [&](u32 rank) {
        Peer& peer = lane.peers[rank];
        const bool takes_part = !plan.is(Collective::SendReceive) || rank == plan.rank() ||
                                rank == plan.call.destination || rank == plan.call.root;
        u64* tickets = state_of(plan.handle.state)->tickets + rank;
        const u64 ticket = takes_part ? take_ticket(tickets, block, blocks) : 0;
        peer.route = pointer<MemberRoute>(plan.handle.routes)[rank];
        plan.describe(peer, rank, ends);
        lane.signatures[rank] =
            takes_part ? signature_of(ticket, plan.hash(peer, rank, blocks)) : 0;
        if (rank == plan.rank()) {
            lane.number = ticket & 0xffff;
        }
    });
    if (thread_in_block() == 0) {
        lane.count = blocks;
        lane.handle = plan.handle;
        lane.call = plan.call;
        lane.fold.element = plan.call.element;
        lane.fold.reduction = plan.call.reduction;
        lane.fold.source_count = plan.source_count();
    }
    sync_block();
}

// Tells the member `rank` that this one has begun the call, unless an earlier call has failed: its
// results, which may be this call's input, must not pass for good ones.
FARPUT_DEVICE void announce(const Plan& plan, const Lane& lane, u32 rank, const Places& places) {
    const u64 signature = lane.signatures[rank];
    if (rank != plan.rank() && signature != 0 && !has_trouble(plan.handle.state)) {
        send_header(lane.peers[rank].route.send, signature, places.from, places.to);
    }
}

FARPUT_DEVICE void run_pipeline(const Plan& plan, Lane& lane) {
    Pipeline(plan, lane).run();
    for_each_rank(lane.number == 0 ? plan.size() : 0, [&](u32 rank) {
        if (rank != plan.rank() && lane.signatures[rank] != 0) {
            await_header(plan.handle.state, lane.signatures, rank, lane.peers[rank].route.receive);
        }
    });
}

// One of `blocks` blocks does its part of a call. The host hears if it fails.
FARPUT_DEVICE void run_large(const CommunicatorHandle& handle, const CollectiveCall& call,
                             Collective collective, const UnevenEnds* ends, u32 block, u32 blocks) {
    FARPUT_BLOCK_SHARED Lane lane;
    const Plan plan{handle, call, collective, false};
    const Places places(plan);
    prepare(plan, lane, ends, block, blocks);
    const Direct direct(plan, lane, places);
    await_previous_kernel();

    bool is_direct = places.are_on_heap();
    FARPUT_ROLLED
    for (u32 rank = thread_in_block(); rank < plan.size(); rank += block_size()) {
        const u64 steps = load_device(lane.steps_with(rank));
        is_direct = !has_trouble(handle.state) && is_direct;
        lane.peers[rank].steps = static_cast<u32>(steps);
    }
    if (lane.number == 0) {
        for_each_rank(plan.size(), [&](u32 rank) { announce(plan, lane, rank, places); });
    }
    for_each_rank(places.are_on_heap() ? plan.size() : 0,
                  [&](u32 rank) { is_direct = is_direct && direct.find_arrays(plan, rank); });
    is_direct = !any_in_block(!is_direct);
    if (is_direct) {
        // Every member's kernel has started now, so the next one cannot take the room for it.
        let_next_kernel_launch(call.overlaps);
        direct.run(lane.plan(collective));
    } else if (any_in_block(thread_in_block() == 0 && has_trouble(handle.state))) {
        return;
    } else {
        run_pipeline(lane.plan(collective), lane);
    }

    // What a member sends to itself. In the pipeline, the root of a broadcast in slices has done
    // so.
    const Peer& self = lane.peers[plan.rank()];
    const bool is_root = plan.is(Collective::Broadcast) && plan.rank() == plan.root();
    if (!plan.is_fold() && self.to != self.from) {
        copy_part(self.to, self.from, self.from_bytes, lane.number, blocks);
    } else if (is_direct && is_root && call.to != call.from) {
        copy_part(call.to, call.from, call.bytes, lane.number, blocks);
    }
}

} // namespace farput::detail::collective
