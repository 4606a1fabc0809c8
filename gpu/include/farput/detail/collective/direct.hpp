// Large collectives on symmetric arrays, among members that have all mapped each other's heaps.
// Each slice's owner reads and writes the members' arrays directly, so no workspace is used.
//
// Each member's header gives the heap offsets of its arrays, so they may differ between members. If
// any member's arrays are not on the heap, all members use the pipeline instead.
#pragma once

#include <farput/detail/collective/stripe.hpp>

namespace farput::detail::collective {

// The heap offsets of the arrays that other members access. An array that they do not access is
// given the offset 0.
struct Places {
    u64 from = ELSEWHERE;
    u64 to = ELSEWHERE;

    FARPUT_DEVICE explicit Places(const Plan& plan) {
        const CollectiveCall& call = plan.call;
        // In place, an all-to-all would overwrite blocks that have yet to be sent.
        if (plan.handle.heap_bytes == 0 || plan.is_whole() || plan.is_between_pairs() ||
            (plan.is(Collective::AllToAll) && call.to == call.from)) {
            return;
        }
        const bool is_root = plan.rank() == plan.root();
        const bool has_blocks = plan.is(Collective::AllGather) || plan.is(Collective::AllToAll);
        const bool is_read = plan.reduces() || (plan.is(Collective::Broadcast) && is_root);
        const bool is_written = !plan.is(Collective::ReduceScatter) && plan.gathers(plan.rank());
        const u64 all = call.bytes * plan.size();
        const auto find = [&](bool is_touched, u64 array, u64 bytes) {
            const u64 place = array - plan.handle.heap;
            const bool fits =
                place < plan.handle.heap_bytes && bytes <= plan.handle.heap_bytes - place;
            return !is_touched ? 0 : fits ? place : ELSEWHERE;
        };
        to = find(is_written, call.to, has_blocks ? all : call.bytes);
        // A fold's targets must all be aligned alike.
        if (to % 16 == 0) {
            from = find(is_read, call.from, plan.is(Collective::ReduceScatter) ? all : call.bytes);
        }
    }

    FARPUT_DEVICE bool are_on_heap() const { return from != ELSEWHERE; }
};

// What a member's header says of its arrays.
enum class Found { OnHeap, Elsewhere, NoHeader };

// One block's part of a call whose arrays are on this member's heap. It is constructed while the
// previous kernel may still be running.
class Direct {
  public:
    FARPUT_DEVICE Direct(const Plan& plan, Stripe& stripe, const Places& own)
        : stripe_(stripe), own_(own), first_source_(plan.first_source()),
          start_(plan.is(Collective::AllToAll) ? plan.rank() * plan.call.bytes
                                               : plan.slice_start(plan.rank())),
          bytes_(plan.slice_bytes(plan.rank())), share_(share_of(bytes_, stripe.count)) {
        if (thread_in_block() == 0) {
            const bool has_one = plan.is(Collective::Reduce) || plan.is(Collective::ReduceScatter);
            stripe.fold.target_count =
                has_one ? 1 : plan.size() - (plan.is(Collective::Broadcast) ? 1 : 0);
        }
    }

    // Waits for the header of the member `rank`, and notes where this member's slice of its arrays
    // is.
    FARPUT_DEVICE Found find_arrays(const Plan& plan, u32 rank) const {
        const Peer& peer = stripe_.peers[rank];
        const u64 signature = stripe_.signatures[rank];
        u64 from = own_.from;
        u64 to = own_.to;
        if (rank != plan.rank()) {
            const u64* header = header_in(peer.route.receive, signature);
            const bool came = wait_for(plan.handle.state, stripe_.signatures, rank, [&] {
                const Vector places = load_packet(reinterpret_cast<u64>(header + 2));
                // A member that has given up may be using its arrays for something else by now.
                const u64 sender_failure =
                    load_host<8>(&pointer<Mailbox>(peer.route.receive)->sender_failure);
                const u64 seen = acquire_host<8>(header);
                from = places.low ^ (signature & ~UNTAGGED);
                to = places.high ^ (signature & ~UNTAGGED);
                return seen == signature && sender_failure == 0 && (from | to) <= UNTAGGED;
            });
            if (!came) {
                return Found::NoHeader;
            }
        }
        if (rank - first_source_ < plan.source_count()) {
            stripe_.fold.sources[rank - first_source_] =
                plan.is(Collective::AllGather) ? peer.from : peer.route.heap + from + start_;
        }
        const u64 target = peer.route.heap + to + start_;
        if (plan.is(Collective::ReduceScatter)) {
            if (rank == plan.rank()) {
                stripe_.fold.targets[0] = peer.to;
            }
        } else if (plan.gathers(rank)) {
            // The root of a broadcast makes its own copy, and that of a reduction is the only
            // target.
            const bool follows_root = plan.is(Collective::Broadcast) && rank > plan.root();
            stripe_.fold.targets[plan.is(Collective::Reduce) ? 0 : rank - (follows_root ? 1 : 0)] =
                target;
        }
        return from == ELSEWHERE ? Found::Elsewhere : Found::OnHeap;
    }

    FARPUT_DEVICE void run(const Plan& plan) const {
        if (plan.is(Collective::AllToAll)) {
            FARPUT_ROLLED
            for (u32 after = plan.rank() + 1; after < plan.rank() + plan.size(); ++after) {
                const u32 rank = after < plan.size() ? after : after - plan.size();
                copy_part(stripe_.fold.targets[rank], stripe_.peers[rank].from, plan.call.bytes,
                          stripe_.number, stripe_.count);
            }
        } else {
            for_each_share(bytes_, share_, stripe_.number, stripe_.count,
                           [&](u64 start, u32 bytes) { fold_quickly(stripe_.fold, start, bytes); });
        }
        // Waits for the other members. Only then is this member's result complete and its input
        // free.
        meet(
            stripe_, [](const Peer&) { return true; }, [](const Peer&) { return 0ULL; },
            [](u32) {});
    }

  private:
    Stripe& stripe_;
    const Places& own_;
    u32 first_source_;
    // This member's slice, and each stripe's share of it.
    u64 start_;
    u64 bytes_;
    u32 share_;
};

} // namespace farput::detail::collective
