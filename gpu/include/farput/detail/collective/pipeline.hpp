// Large collectives on ordinary arrays. Each lane passes pieces through slots of the workspace, and
// meets the other members once a step. In one step it sends a piece to each owner, reduces the
// pieces that came in the step before, and fetches the results of the step before that.
//
// A piece for one member goes into that member's mailbox. A result is written once, to its owner's
// outbox, where all read it. Each slot has a twin, so that a step can write what the next will read
// while others still read the last.
#pragma once

#include <farput/detail/collective/lane.hpp>

namespace farput::detail::collective {

class Pipeline {
  public:
    FARPUT_DEVICE Pipeline(const Plan& plan, Lane& lane) : plan_(plan), lane_(lane) {
        const CommunicatorHandle& handle = plan.handle;
        // The two ends of a piece may have different grids, so they go by what they both know.
        const u32 lanes = plan.is_between_pairs() ? static_cast<u32>(handle.lanes) : lane.count;
        piece_ = static_cast<u32>(plan.is_between_pairs() ? handle.slot_bytes : handle.piece_bytes);
        const auto parts = static_cast<u32>(lanes * handle.least_rounds);
        if (!plan.is_between_pairs() && plan.call.longest < u64{piece_} * parts) {
            const u32 even = (static_cast<u32>(plan.call.longest) + parts - 1) / parts;
            piece_ = larger(1U, (even + RUN - 1) / RUN) * RUN;
        }
        stride_ = lanes * piece_;
    }

    FARPUT_DEVICE void run() {
        const bool sends = !plan_.is(Collective::AllGather);
        // How far the reducing and the fetching are behind the sending.
        const u32 fold_lag = sends ? stride_ : 0;
        const u32 last_lag = plan_.is_fold() && plan_.shares() ? fold_lag + stride_ : stride_;
        u64 at = u64{lane_.number} * piece_;
        if (at >= plan_.call.longest) {
            return;
        }
        for_each_rank(plan_.size(), [&](u32 rank) { aim(rank, at - fold_lag); });
        sync_block();
        results_ = lane_.peers[plan_.rank()].steps + 1;
        // A place before the arrays' start wraps around, and so counts as beyond their end.
        for (;; at += stride_) {
            const u32 folded = plan_.is_fold() ? fold(at - fold_lag) : 0;
            copy(at, at - last_lag);
            if (at + stride_ >= plan_.call.longest + last_lag) {
                return;
            }
            const auto meets = [&](const Peer& peer) {
                return !plan_.is_between_pairs() || at < larger(peer.from_bytes, peer.to_bytes);
            };
            // The host's thread forwards this much of each slot, if the peer is on another machine.
            const auto note = [&](const Peer& peer) {
                const u64 result = peer.wants_result ? folded : 0;
                return (u64{results_ % 2} << LENGTH_BITS | result) << LENGTH_BITS |
                       clip(at, piece_, peer.from_bytes);
            };
            const u64 next = at + stride_ - fold_lag;
            if (!meet(lane_, meets, note, [&](u32 rank) { aim(rank, next, true); })) {
                return;
            }
            // Every member's lane has started now, so the next kernel cannot take the room for it.
            let_next_kernel_launch(plan_.call.overlaps);
            ++results_;
        }
    }

  private:
    FARPUT_DEVICE u32 slot(u32 step) const {
        return (2 * lane_.number + step % 2) * static_cast<u32>(plan_.handle.slot_bytes);
    }

    // Whether this member's result can be stored in its array together with the outboxes' copies.
    // Otherwise it is fetched from its own outbox, like the others'.
    FARPUT_DEVICE bool stores_own_result() const {
        return !plan_.shares() || lane_.peers[plan_.rank()].to % 16 == 0;
    }

    // Says where the next reduction, of the piece at `at`, finds the member `rank`'s part. For this
    // member it also says where the result goes. Its own count of steps is that of its outboxes.
    FARPUT_DEVICE void aim(u32 rank, u64 at, bool has_met = false) {
        Peer& peer = lane_.peers[rank];
        if (!plan_.is_fold()) {
            return;
        }
        if (const u32 nth = rank - plan_.first_source(); nth < plan_.source_count()) {
            lane_.fold.sources[nth] =
                rank == plan_.rank()
                    ? peer.from + at
                    : peer.route.receive + plan_.handle.slots_at + slot(peer.steps);
        }
        if (rank != plan_.rank()) {
            return;
        }
        if (has_met) {
            store_device(lane_.steps_with(rank), ++peer.steps);
        }
        const CommunicatorHandle& handle = plan_.handle;
        const bool is_wanted =
            plan_.shares() && !(plan_.is(Collective::Reduce) && rank == plan_.root());
        const bool keeps = peer.to_bytes != 0;
        u32 count = 0;
        if (keeps && stores_own_result()) {
            lane_.fold.targets[count++] = peer.to + at;
        }
        if ((is_wanted && handle.has_mapped_peers != 0) || (keeps && !stores_own_result())) {
            lane_.fold.targets[count++] = handle.device_outbox + slot(peer.steps + 1);
        }
        if (is_wanted && handle.host_outbox != 0) {
            lane_.fold.targets[count++] = handle.host_outbox + slot(peer.steps + 1);
        }
        lane_.fold.target_count = count;
    }

    // Reduces the piece at `at` of this member's slice, and returns its length.
    FARPUT_DEVICE u32 fold(u64 at) const {
        const auto bytes = static_cast<u32>(clip(at, piece_, plan_.slice_bytes(plan_.rank())));
        if (bytes != 0 && lane_.fold.target_count != 0) {
            fold_range(lane_.fold, 0, bytes);
        }
        return bytes;
    }

    // Sends the pieces at `sent`, and fetches those at `fetched`.
    FARPUT_DEVICE void copy(u64 sent, u64 fetched) const {
        const Crew crew{};
        const u32 size = plan_.size();
        const u32 runs = piece_ / RUN;
        const bool fetches_own = plan_.is_fold() && !stores_own_result();
        const u32 others = fetches_own ? size : size - 1;
        FARPUT_ROLLED
        for (u32 nth = crew.number; nth < others * runs && crew.number < crew.count;
             nth += crew.count) {
            // Each member begins with a different peer, so that no link is crowded.
            const u32 after = plan_.rank() + 1 + nth % others;
            const u32 rank = after < size ? after : after - size;
            const u32 within = nth / others * RUN;
            const Peer& peer = lane_.peers[rank];
            if (sent + within < peer.from_bytes && rank != plan_.rank()) {
                const u64 to = peer.route.send + plan_.handle.slots_at + slot(peer.steps + 1);
                const u64 bytes = clip(sent + within, RUN, peer.from_bytes);
                copy_run<Reuse::Soon, Reuse::Never>(crew, to + within, peer.from + sent + within,
                                                    static_cast<u32>(bytes));
            }
            if (fetched < peer.to_bytes && fetched + within < peer.to_bytes) {
                const u64 from =
                    plan_.is_fold() ? peer.route.outbox + slot(results_ + 1)
                                    : peer.route.receive + plan_.handle.slots_at + slot(peer.steps);
                const u64 bytes = clip(fetched + within, RUN, peer.to_bytes);
                copy_run<Reuse::Never, Reuse::Soon>(crew, peer.to + fetched + within, from + within,
                                                    static_cast<u32>(bytes));
            }
        }
    }

    const Plan& plan_;
    Lane& lane_;
    u32 piece_;
    // From one of this lane's pieces to its next.
    u32 stride_;
    // The number of the outbox slot that this step writes.
    u32 results_ = 0;
};

} // namespace farput::detail::collective
