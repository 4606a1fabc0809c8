// A team's collectives on a stream. Their arrays are symmetric, so they need no workspace. The
// members synchronise, any number of blocks move the data, and the members synchronise again so
// that each knows that all have their results.
#pragma once

#include <farput/detail/collective/move.hpp>

#include "stream_calls.hpp"

namespace farput::detail {

// A team of size 0 stands for the world.
template <class Path>
FARPUT_DEVICE Member<Path> member_of(const BasicContext<Path>& pe, const Members& team) {
    const Handle& handle = pe.detail_handle();
    return {handle, team.size == 0 ? Members{0, 1, handle.size, handle.pe, 0, 0} : team};
}

struct MeetingCall : MeetingArguments {
    template <class, class Path>
    FARPUT_DEVICE void run(const BasicContext<Path>& pe, Place /*place*/) const {
        report_gone(pe, meet(member_of(pe, team), Block{}, quiets != 0));
    }
};

// An overload that lets `collect` use a communicator's reduction code, which handles every type.
FARPUT_DEVICE void combine(Part /*part*/, char* to, const Pieces& pieces, u64 bytes,
                           const collective::Operator& how) {
    struct Sources {
        Pieces pieces;
        FARPUT_DEVICE u64 operator[](u32 rank) const { return address_of(pieces.of(rank)); }
    };
    const struct {
        ElementType element;
        Reduction reduction;
        u32 source_count, target_count;
        Sources sources;
        u64 targets[1];
    } fold{how.element, how.reduction, pieces.members, 1, {pieces}, {address_of(to)}};
    collective::fold_part(fold, bytes, collective::share_of(bytes, 1), 0, 1);
}

// Checks and hashes its arguments exactly as `Team` does, since another member may be calling
// `Team` from a kernel instead.
struct TeamCall : TeamArguments {
    template <class, class Path>
    FARPUT_DEVICE void run(const BasicContext<Path>& pe, Place place) const {
        const Member<Path> member = member_of(pe, team);
        if ((stages & STAGE_OPEN) == 0 && Block{}.any(Block{}.rank() == 0 && has_failed(member))) {
            return;
        }
        const TeamOperation<Path> call = checked(member);
        const u32 digest = call.digest >> 32 & CALL_BITS;
        Status status = call.status;
        if (status == Status::Ok && (stages & STAGE_OPEN) != 0) {
            status = meet_out_of_line(call.member, Block{}, digest, false);
        }
        if (status == Status::Ok && (stages & STAGE_MOVE) != 0) {
            status = abandon_on_failure(call.member.view(), Block{}, move(call, place));
        }
        if (status == Status::Ok && (stages & STAGE_CLOSE) != 0) {
            status = meet_out_of_line(call.member, Block{}, digest, true);
        }
        report_gone(pe, status);
    }

  private:
    FARPUT_DEVICE bool is(Collective other) const { return collective == static_cast<u64>(other); }
    FARPUT_DEVICE bool reduces() const {
        return is(Collective::AllReduce) || is(Collective::ReduceScatter);
    }

    // The bytes of one element.
    FARPUT_DEVICE u32 unit() const {
        const auto type = static_cast<ElementType>(element);
        return type >= ElementType::Half  ? 2
               : type >= ElementType::F32 ? 4 << element % 2
                                          : 1 << element % 4;
    }

    // Whether an earlier stage has failed. It has told the host why.
    template <class Path> static FARPUT_DEVICE bool has_failed(const Member<Path>& member) {
        return member.check() != Status::Ok ||
               member.view().low_half(acquire_host<8>(&member.view().words->abandoned)) != 0;
    }

    template <class Path>
    FARPUT_DEVICE TeamOperation<Path> checked(const Member<Path>& member) const {
        TeamOperation<Path> call(member, static_cast<Collective>(collective));
        const char* target = at<char>(to);
        const char* source = at<char>(from);
        const u64 all = array_bytes(bytes, member.size());
        const u64 own = member.team.rank * bytes;
        const bool is_float = element >= static_cast<u64>(ElementType::F32);
        const bool scatters = is(Collective::ReduceScatter);
        if (reduces()) {
            call.reducible(source, scatters ? all : bytes, unit(), is_float,
                           static_cast<Reduction>(reduction));
        }
        const u64 to_bytes = reduces() || is(Collective::Broadcast) ? bytes : all;
        if (!scatters) {
            call.symmetric(target, to_bytes, unit());
        }
        if (is(Collective::Broadcast)) {
            call.from_root(target, source, bytes, narrow(root));
        } else {
            const u64 in_place = scatters                    ? from + own
                                 : is(Collective::AllGather) ? from - own
                                                             : from;
            call.apart(target, to_bytes, source, scatters || is(Collective::AllToAll) ? all : bytes,
                       to == in_place && !is(Collective::AllToAll));
        }
        return call;
    }

    // Does this block's share of what this member reduces and sends.
    template <class Path>
    FARPUT_DEVICE Status move(const TeamOperation<Path>& call, Place place) const {
        const u64 rank = call.member.team.rank;
        // The offsets of this member's part in the two arrays, and its length.
        u64 target = is(Collective::AllGather) || is(Collective::AllToAll) ? rank * bytes : 0;
        u64 source = is(Collective::ReduceScatter) ? rank * bytes : 0;
        u64 own = is(Collective::Broadcast) && rank != root ? 0 : bytes;
        if (is(Collective::AllReduce)) {
            const u64 grain = sizeof(Wide) * call.member.size();
            const u64 each = (bytes + grain - 1) / grain * sizeof(Wide);
            target = source = rank * each;
            own = collective::clip(source, each, bytes);
        }
        const u64 share = place.share(own);
        char* into = at<char>(to + target + place.first(own));
        const char* out_of = at<char>(from + source + place.first(own));
        Status status = Status::Ok;
        if (reduces() && share != 0) {
            const collective::Operator how{static_cast<ElementType>(element),
                                           static_cast<Reduction>(reduction)};
            status = collect(call.member, Block{}, into, out_of, share, how);
        }
        return status != Status::Ok || is(Collective::ReduceScatter)
                   ? status
                   : call.put_to_members(Block{}, into, reduces() ? into : out_of,
                                         is(Collective::AllToAll) ? bytes : 0, share);
    }
};

} // namespace farput::detail
