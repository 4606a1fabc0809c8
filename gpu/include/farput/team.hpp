// Teams, and their collectives, which the kernel runs itself on whichever paths it has.
#pragma once

#include "context.hpp"
#include "detail/team_call.hpp"

namespace farput {

// One PE's place in a team, as the host's `Device::team` gives it.
struct TeamId {
    detail::Members detail_members;
};

// One group of threads on each member makes the same calls in the same order, with the same
// arguments. A PE may be in only one collective of a team at a time, across all its kernels. The
// host's collectives are independent of these. The members may use different kinds of group.
//
// A call that moves data first waits for all members, so their arrays need only be ready when each
// calls. On return all of them have their results. After a failure the team cannot be used again.
template <class Path> class BasicTeam {
  public:
    // The team of all PEs.
    FARPUT_DEVICE explicit BasicTeam(const BasicContext<Path>& pe)
        : BasicTeam(pe, {{0, 1, pe.detail_handle().size, pe.detail_handle().pe, 0, 0}}) {}

    FARPUT_DEVICE BasicTeam(const BasicContext<Path>& pe, const TeamId& id)
        : member_{pe.detail_handle(), id.detail_members} {}

    FARPUT_DEVICE int rank() const { return static_cast<int>(member_.team.rank); }
    FARPUT_DEVICE int size() const { return static_cast<int>(member_.team.size); }

    // The PE of the member with this rank, or -1 if there is none.
    FARPUT_DEVICE int pe(int rank) const {
        return rank >= 0 && rank < size() ? member_.pe_of(rank) : -1;
    }

    // The rank of `pe`, or -1 if it is no member.
    FARPUT_DEVICE int rank_of(int pe) const {
        const int stride = static_cast<int>(member_.team.stride);
        const int rank = stride == 0 ? -1 : (pe - static_cast<int>(member_.team.start)) / stride;
        return pe >= 0 && this->pe(rank) == pe ? rank : -1;
    }

    // Waits until every member has called it. Their earlier plain stores are then visible.
    template <class Group = Thread> FARPUT_DEVICE Status sync(Group group = {}) const {
        return detail::meet(member_, group, false);
    }

    // A quiet of the context, and then a sync.
    template <class Group = Thread> FARPUT_DEVICE Status barrier(Group group = {}) const {
        return detail::meet(member_, group, true);
    }

    // Copies `from` on the member with rank `root` to every member's `to`, which may be `from`.
    template <class Group = Thread>
    FARPUT_DEVICE Status broadcast(void* to, const void* from, u64 bytes, int root,
                                   Group group = {}) const {
        Call call(member_, detail::Collective::Broadcast);
        call.symmetric(to, bytes);
        call.from_root(to, from, bytes, root);
        const u64 sent = root == rank() ? bytes : 0;
        return call.run(group, [&] { return call.put_to_members(group, to, from, 0, sent); });
    }

    // Copies member i's `from` to block i of every member's `to`. A block has `bytes`, and `from`
    // may be this member's block.
    template <class Group = Thread>
    FARPUT_DEVICE Status fcollect(void* to, const void* from, u64 bytes, Group group = {}) const {
        char* own = block(static_cast<char*>(to), bytes);
        Call call(member_, detail::Collective::AllGather);
        call.symmetric(to, all(bytes));
        call.apart(to, all(bytes), from, bytes, own == from);
        return call.run(group, [&] { return call.put_to_members(group, own, from, 0, bytes); });
    }

    // Copies block j of member i's `from` to block i of member j's `to`. A block has `bytes`.
    template <class Group = Thread>
    FARPUT_DEVICE Status alltoall(void* to, const void* from, u64 bytes, Group group = {}) const {
        char* own = block(static_cast<char*>(to), bytes);
        Call call(member_, detail::Collective::AllToAll);
        call.symmetric(to, all(bytes));
        call.apart(to, all(bytes), from, all(bytes), false);
        return call.run(group, [&] { return call.put_to_members(group, own, from, bytes, bytes); });
    }

    // Combines all members' `from` into every member's `to`, which may be `from`. Both are
    // symmetric. `T` is an integer, `float`, `double`, `Half`, `Bfloat16` or a vendor's type for
    // one of those.
    template <class T, class Group = Thread>
    FARPUT_DEVICE Status reduce(T* to, const T* from, u64 count, Reduction reduction,
                                Group group = {}) const {
        const u64 bytes = detail::array_bytes(count, sizeof(T));
        Call call(member_, detail::Collective::AllReduce);
        call.reducible(from, bytes, reduction);
        call.symmetric(to, bytes, sizeof(T));
        call.apart(to, bytes, from, bytes, to == from);
        return call.run(group, [&] {
            // Each member reduces one slice, which only it reads, and sends the result to the
            // others.
            constexpr u64 LANES = sizeof(detail::Wide) / sizeof(T);
            const u64 each = (count + all(LANES) - 1) / all(LANES) * LANES;
            const u64 first = each * rank() < count ? each * rank() : count;
            const u64 own = count - first < each ? count - first : each;
            const Status combined = call.collect(group, to + first, from + first, own, reduction);
            return combined == Status::Ok
                       ? call.put_to_members(group, to + first, to + first, 0, own * sizeof(T))
                       : combined;
        });
    }

    // Combines block i of all members' symmetric `from` into member i's `to`. A block has `count`
    // elements, and `to` may be this member's block.
    template <class T, class Group = Thread>
    FARPUT_DEVICE Status reduce_scatter(T* to, const T* from, u64 count, Reduction reduction,
                                        Group group = {}) const {
        const u64 bytes = detail::array_bytes(count, sizeof(T));
        const T* own = block(from, count);
        Call call(member_, detail::Collective::ReduceScatter);
        call.reducible(from, all(bytes), reduction);
        call.apart(to, bytes, from, all(bytes), to == own);
        return call.run(group, [&] { return call.collect(group, to, own, count, reduction); });
    }

  private:
    using Call = detail::TeamOperation<Path>;

    // The total size of one block per member.
    FARPUT_DEVICE u64 all(u64 each) const { return detail::array_bytes(each, member_.team.size); }

    template <class T> FARPUT_DEVICE T* block(T* array, u64 each) const {
        return detail::at<T>(reinterpret_cast<u64>(array) + member_.team.rank * each * sizeof(T));
    }

    detail::Member<Path> member_;
};

using Team = BasicTeam<DefaultPath>;

} // namespace farput
