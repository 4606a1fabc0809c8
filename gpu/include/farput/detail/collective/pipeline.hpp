// Large collectives on ordinary arrays. Each stripe passes pieces through slots of the workspace,
// and synchronises with the other members once per step. In each step it sends a piece to each
// owner, reduces the pieces sent one step earlier, and fetches the results of the pieces sent two
// steps earlier.
//
// A piece for one member goes into that member's mailbox. A result is written once, to its owner's
// outbox, where all read it. Slots come in pairs, so that one step can write a slot while other
// members still read the previous step's.
#pragma once

#include <farput/detail/collective/stripe.hpp>

namespace farput::detail::collective {

class Pipeline {
  public:
    FARPUT_DEVICE Pipeline(const Plan& plan, Stripe& stripe) : plan_(plan), stripe_(stripe) {
        // A sender and its receiver may have different grids, so pairs size their pieces only from
        // values that both know.
        const bool is_pair = plan.is_between_pairs();
        piece_ = is_pair ? static_cast<u32>(plan.handle.slot_bytes) : piece_for_all();
        stride_ = (is_pair ? static_cast<u32>(plan.handle.stripes) : stripe.count) * piece_;
    }

    FARPUT_DEVICE void run() {
        const bool sends = !plan_.is(Collective::AllGather);
        // How far the reducing and the fetching are behind the sending.
        const u32 fold_lag = sends ? stride_ : 0;
        const u32 last_lag = plan_.is_fold() && plan_.shares() ? fold_lag + stride_ : stride_;
        u64 at = u64{stripe_.number} * piece_;
        if (at >= plan_.call.longest) {
            return;
        }
        for_each_rank(plan_.size(), [&](u32 rank) { set_fold_arrays(rank, at - fold_lag); });
        sync_block();
        results_ = stripe_.peers[plan_.rank()].steps + 1;
        // A negative offset wraps around, and so counts as past the end of the arrays.
        for (;; at += stride_) {
            const u32 folded = plan_.is_fold() ? fold(at - fold_lag) : 0;
            discard_pieces(folded);
            copy(at, at - last_lag);
            if (at + stride_ >= plan_.call.longest + last_lag) {
                return;
            }
            const auto meets = [&](const Peer& peer) {
                return !plan_.is_between_pairs() || at < larger(peer.from_bytes, peer.to_bytes);
            };
            // Tells the host's forwarding thread how many bytes of each slot to send, if the peer
            // is on another machine.
            const auto note = [&](const Peer& peer) {
                const u64 result = peer.wants_result ? folded : 0;
                return (u64{results_ % 2} << LENGTH_BITS | result) << LENGTH_BITS |
                       clip(at, piece_, peer.from_bytes);
            };
            const u64 next = at + stride_ - fold_lag;
            if (!meet(stripe_, meets, note, [&](u32 rank) { set_fold_arrays(rank, next, true); })) {
                return;
            }
            // Every member's stripe is running now, so the next kernel cannot keep it from
            // starting.
            let_next_kernel_launch(plan_.call.overlaps);
            ++results_;
        }
    }

  private:
    // A step should move enough data to pay for its synchronisation, and no more than stays in the
    // cache.
    FARPUT_DEVICE u32 piece_for_all() const {
        const CommunicatorHandle& handle = plan_.handle;
        // Calls that use fewer slots, or use each only once, can fill more of them.
        const bool gathers_nothing =
            plan_.is(Collective::Reduce) || plan_.is(Collective::ReduceScatter);
        const u32 halves = plan_.is(Collective::AllGather) ? 2
                           : plan_.is(Collective::Broadcast)
                               ? 4
                               : plan_.size() * (gathers_nothing ? 1 : 2);
        const u32 cached = larger(2 * static_cast<u32>(handle.step_bytes) / halves / RUN, 2U) * RUN;
        const u32 most = smaller(cached, static_cast<u32>(handle.slot_bytes));
        const auto rounds = static_cast<u32>(handle.least_rounds);
        const u32 parts = stripe_.count * rounds;
        if (plan_.call.longest >= u64{most} * parts) {
            return most;
        }
        const u32 even = (static_cast<u32>(plan_.call.longest) + parts - 1) / parts;
        return smaller(larger(rounds == 1 ? 1U : 2U, (even + RUN - 1) / RUN) * RUN, most);
    }

    FARPUT_DEVICE u32 slot(u32 step) const {
        return (2 * stripe_.number + step % 2) * static_cast<u32>(plan_.handle.slot_bytes);
    }

    // Whether this member's result can be stored in its array together with the outboxes' copies.
    // Otherwise it is fetched from its own outbox, like the others'.
    FARPUT_DEVICE bool stores_own_result() const {
        return !plan_.shares() || stripe_.peers[plan_.rank()].to % 16 == 0;
    }

    // Records where the next reduction, of the piece at `at`, reads member `rank`'s part. For this
    // member it also records where the result goes. This member's own step count selects its outbox
    // slot.
    FARPUT_DEVICE void set_fold_arrays(u32 rank, u64 at, bool has_met = false) {
        Peer& peer = stripe_.peers[rank];
        if (!plan_.is_fold()) {
            return;
        }
        if (const u32 nth = rank - plan_.first_source(); nth < plan_.source_count()) {
            stripe_.fold.sources[nth] =
                rank == plan_.rank()
                    ? peer.from + at
                    : peer.route.receive + plan_.handle.slots_at + slot(peer.steps);
        }
        if (rank != plan_.rank()) {
            return;
        }
        if (has_met) {
            store_device(stripe_.steps_with(rank), ++peer.steps);
        }
        const CommunicatorHandle& handle = plan_.handle;
        const bool is_wanted = plan_.is_result_wanted();
        const bool keeps = peer.to_bytes != 0;
        u32 count = 0;
        if (keeps && stores_own_result()) {
            stripe_.fold.targets[count++] = peer.to + at;
        }
        if ((is_wanted && handle.has_mapped_peers != 0) || (keeps && !stores_own_result())) {
            stripe_.fold.targets[count++] = handle.device_outbox + slot(peer.steps + 1);
        }
        if (is_wanted && handle.host_outbox != 0) {
            stripe_.fold.targets[count++] = handle.host_outbox + slot(peer.steps + 1);
        }
        stripe_.fold.target_count = count;
    }

    // Reduces the piece at `at` of this member's slice, and returns its length.
    FARPUT_DEVICE u32 fold(u64 at) const {
        const auto bytes = static_cast<u32>(clip(at, piece_, plan_.slice_bytes(plan_.rank())));
        if (bytes != 0 && stripe_.fold.target_count != 0) {
            fold_quickly(stripe_.fold, 0, bytes);
        }
        return bytes;
    }

    // The pieces that this step has reduced are never read again. Left in the cache, they would
    // displace others, and be written to memory in vain. Their senders reuse the slots only after
    // the next meeting.
    FARPUT_DEVICE void discard_pieces(u32 bytes) const {
        if (bytes < RUN || plan_.is(Collective::AllGather) || plan_.handle.host_outbox != 0) {
            return;
        }
        sync_block();
        const Crew crew{};
        FARPUT_ROLLED
        for (u32 nth = crew.number; nth < plan_.source_count(); nth += crew.count) {
            const bool is_slot = plan_.first_source() + nth != plan_.rank();
            FARPUT_ROLLED
            for (u32 at = crew.rank * LINE_BYTES; is_slot && at < bytes;
                 at += crew.size * LINE_BYTES) {
                discard(stripe_.fold.sources[nth] + at);
            }
        }
    }

    // Sends the pieces at `sent`, and fetches those at `fetched`.
    FARPUT_DEVICE void copy(u64 sent, u64 fetched) const {
        const Crew crew{};
        const u32 size = plan_.size();
        const u64 longest = larger(clip(sent, piece_, plan_.call.longest),
                                   clip(fetched, piece_, plan_.call.longest));
        const u32 runs = (static_cast<u32>(longest) + RUN - 1) / RUN;
        // The root of a broadcast gets nothing back, so it copies each piece to itself as well.
        const bool keeps = plan_.is(Collective::Broadcast) && plan_.is_fold() &&
                           plan_.rank() == plan_.root() && plan_.call.to != plan_.call.from;
        const u32 others = keeps || (plan_.is_fold() && !stores_own_result()) ? size : size - 1;
        // A send and receive has no more than two partners.
        const bool has_two = plan_.is(Collective::SendReceive) && others > 2;
        const u32 count = has_two ? 2 : others;
        FARPUT_ROLLED
        for (u32 nth = crew.number; nth < count * runs && crew.number < crew.count;
             nth += crew.count) {
            // Each member begins with a different peer, so that no link is crowded.
            const u32 after = plan_.rank() + 1 + nth % count;
            const u32 within = nth / count * RUN;
            const bool is_first = nth % count == 0;
            u32 rank = after < size ? after : after - size;
            if (has_two) {
                rank = static_cast<u32>(is_first ? plan_.call.destination : plan_.call.root);
                if (rank >= size || rank == plan_.rank()) {
                    continue;
                }
            }
            const Peer& peer = stripe_.peers[rank];
            const u64 at = sent + within;
            if (at < peer.from_bytes && (!has_two || is_first)) {
                const auto bytes = static_cast<u32>(clip(at, RUN, peer.from_bytes));
                const u64 to =
                    peer.route.send + plan_.handle.slots_at + slot(peer.steps + 1) + within;
                FARPUT_ROLLED
                for (u32 turn = rank == plan_.rank() ? 1 : 0; turn < (keeps ? 2 : 1); ++turn) {
                    copy_run<Reuse::Soon, Reuse::Never>(crew, turn == 0 ? to : peer.to + at,
                                                        peer.from + at, bytes);
                }
            }
            if (fetched < peer.to_bytes && fetched + within < peer.to_bytes &&
                (!has_two || !is_first)) {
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
    Stripe& stripe_;
    u32 piece_;
    // The distance in bytes between consecutive pieces of this stripe.
    u32 stride_;
    // The number of the outbox slot that this step writes.
    u32 results_ = 0;
};

} // namespace farput::detail::collective
