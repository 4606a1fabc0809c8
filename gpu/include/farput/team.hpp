// Teams, and their collectives, which the kernel runs itself on whichever paths it has.
#pragma once

#include "context.hpp"
#include "detail/reduce.hpp"

namespace farput {

// One PE's place in a team, as the host's `Device::team` gives it.
struct TeamId {
    detail::Members detail_members;
};

// One group of threads on each member makes the same calls in the same order, with the same
// arguments. A PE is in one collective of a team at a time, whatever kernel calls it; the host's
// collectives are apart from these. The members' groups may differ in kind.
//
// A call that moves data first waits for all members, so their arrays need only be ready when each
// calls. On return all of them have their results. After a failure the team cannot be used again.
class Team {
  public:
    // The team of all PEs.
    FARPUT_DEVICE explicit Team(const Context& pe)
        : Team(pe, {{0, 1, pe.detail_handle().size, pe.detail_handle().pe, 0, 0}}) {}

    FARPUT_DEVICE Team(const Context& pe, const TeamId& id)
        : member_{pe.detail_handle(), id.detail_members} {}

    FARPUT_DEVICE int rank() const { return static_cast<int>(member_.team.rank); }
    FARPUT_DEVICE int size() const { return static_cast<int>(member_.team.size); }

    // The PE of the member with this rank, or -1 if there is none.
    FARPUT_DEVICE int pe(int rank) const {
        return rank >= 0 && rank < size() ? static_cast<int>(member_.pe_of(rank)) : -1;
    }

    // The rank of `pe`, or -1 if it is no member.
    FARPUT_DEVICE int rank_of(int pe) const {
        const int stride = static_cast<int>(member_.team.stride);
        const int rank = stride == 0 ? -1 : (pe - static_cast<int>(member_.team.start)) / stride;
        return pe >= 0 && this->pe(rank) == pe ? rank : -1;
    }

    // Waits until every member has called it. Their earlier plain stores are then visible.
    template <class Group = Thread> FARPUT_DEVICE Status sync(Group group = {}) const {
        const Status status = member_.check();
        return status == Status::Ok ? detail::meet(member_, group, 0) : status;
    }

    // A quiet of the context, and then a sync.
    template <class Group = Thread> FARPUT_DEVICE Status barrier(Group group = {}) const {
        const Status status = member_.check();
        return status == Status::Ok ? detail::finish(member_, group, 0) : status;
    }

    // Copies `from` on the member with rank `root` to every member's `to`, which may be `from`.
    template <class Group = Thread>
    FARPUT_DEVICE Status broadcast(void* to, const void* from, u64 bytes, int root,
                                   Group group = {}) const {
        Status status = symmetric(to, bytes);
        if (status == Status::Ok && pe(root) < 0) {
            detail::abandon(member_, Status::BadPe);
            status = detail::stop(detail::monitor_of(member_.handle), Status::BadPe,
                                  static_cast<u32>(root), member_.team.size, 0);
        }
        const u64 sent = root == rank() ? bytes : 0;
        status = apart(status, to, sent, from, sent, to == from);
        return run(group, status, detail::digest(1, place(to), bytes, root),
                   [&] { return spread(group, to, from, 0, sent); });
    }

    // Copies member i's `from` to block i of every member's `to`. A block has `bytes`, and `from`
    // may be this member's block.
    template <class Group = Thread>
    FARPUT_DEVICE Status fcollect(void* to, const void* from, u64 bytes, Group group = {}) const {
        char* own = block(static_cast<char*>(to), bytes);
        const Status status =
            apart(symmetric(to, all(bytes)), to, all(bytes), from, bytes, own == from);
        return run(group, status, detail::digest(2, place(to), bytes),
                   [&] { return spread(group, own, from, 0, bytes); });
    }

    // Copies block j of member i's `from` to block i of member j's `to`. A block has `bytes`.
    template <class Group = Thread>
    FARPUT_DEVICE Status alltoall(void* to, const void* from, u64 bytes, Group group = {}) const {
        const Status status =
            apart(symmetric(to, all(bytes)), to, all(bytes), from, all(bytes), false);
        return run(group, status, detail::digest(3, place(to), bytes), [&] {
            return spread(group, block(static_cast<char*>(to), bytes), from, bytes, bytes);
        });
    }

    // Combines all members' `from` into every member's `to`, which may be `from`. Both are
    // symmetric. `T` is an integer, `float`, `double`, `Half`, `Bfloat16` or a vendor's type for
    // one of those.
    template <class T, class Group = Thread>
    FARPUT_DEVICE Status reduce(T* to, const T* from, u64 count, Reduction reduction,
                                Group group = {}) const {
        const u64 bytes = detail::extent(count, 1, sizeof(T));
        Status status = reducible(from, bytes, reduction);
        status = status == Status::Ok ? symmetric(to, bytes, sizeof(T)) : status;
        status = apart(status, to, bytes, from, bytes, to == from);
        return run(group, status,
                   detail::digest(4, place(to), place(from), count, sizeof(T), reduction), [&] {
                       // Each member combines one slice, which it alone reads, and gives that to
                       // the others.
                       constexpr u64 LANES = sizeof(detail::Wide) / sizeof(T);
                       const u64 each = (count + all(LANES) - 1) / all(LANES) * LANES;
                       const u64 first = each * rank() < count ? each * rank() : count;
                       const u64 own = count - first < each ? count - first : each;
                       const Status combined =
                           collect(group, to + first, from + first, own, reduction);
                       return combined == Status::Ok
                                  ? spread(group, to + first, to + first, 0, own * sizeof(T))
                                  : combined;
                   });
    }

    // Combines block i of all members' symmetric `from` into member i's `to`. A block has `count`
    // elements, and `to` may be this member's block.
    template <class T, class Group = Thread>
    FARPUT_DEVICE Status reduce_scatter(T* to, const T* from, u64 count, Reduction reduction,
                                        Group group = {}) const {
        const u64 bytes = detail::extent(count, 1, sizeof(T));
        const T* own = block(from, count);
        const Status status =
            apart(reducible(from, all(bytes), reduction), to, bytes, from, all(bytes), to == own);
        return run(group, status, detail::digest(5, place(from), count, sizeof(T), reduction),
                   [&] { return collect(group, to, own, count, reduction); });
    }

  private:
    // The size of one block for each member.
    FARPUT_DEVICE u64 all(u64 each) const {
        return each >> 40 == 0 ? each * member_.team.size : ~0ULL;
    }

    template <class T> FARPUT_DEVICE T* block(T* array, u64 each) const {
        return detail::at<T>(reinterpret_cast<u64>(array) + member_.team.rank * each * sizeof(T));
    }

    // What members' addresses of one array have in common. An empty array may be null.
    FARPUT_DEVICE u64 place(const void* array) const {
        return detail::in_heap(member_.handle, array, 0) ? member_.on(0, array).within : 0;
    }

    FARPUT_DEVICE Status symmetric(const void* array, u64 bytes, u64 align = 1) const {
        const Status status = member_.check();
        const bool good =
            detail::in_heap(member_.handle, array, bytes) && place(array) % align == 0;
        if (status != Status::Ok || bytes == 0 || good) {
            return status;
        }
        detail::abandon(member_, Status::NotSymmetric);
        return detail::locate(member_.handle, array, bytes, align,
                              static_cast<int>(member_.handle.pe))
            .status;
    }

    template <class T>
    FARPUT_DEVICE Status reducible(const T* from, u64 bytes, Reduction reduction) const {
        const Status status = symmetric(from, bytes, sizeof(T));
        return status == Status::Ok
                   ? detail::check_reduction<typename detail::Stored<T>::Type>(member_, reduction)
                   : status;
    }

    // Refuses arrays that overlap, unless there is an error already.
    FARPUT_DEVICE Status apart(Status status, const void* to, u64 to_bytes, const void* from,
                               u64 from_bytes, bool in_place) const {
        const u64 distance = reinterpret_cast<u64>(from) - reinterpret_cast<u64>(to);
        const bool overlap = distance < to_bytes || 0 - distance < from_bytes;
        return status == Status::Ok && overlap && !in_place
                   ? detail::give_up(member_, detail::RULE_NO_OVERLAP)
                   : status;
    }

    template <class Group>
    FARPUT_DEVICE Status spread(Group group, void* to, const void* from, u64 step,
                                u64 bytes) const {
        return detail::spread(member_, group, to, static_cast<const char*>(from), step, bytes);
    }

    template <class T, class Group>
    FARPUT_DEVICE Status collect(Group group, T* to, const T* from, u64 count,
                                 Reduction reduction) const {
        using Stored = typename detail::Stored<T>::Type;
        return detail::collect(member_, group, reinterpret_cast<Stored*>(to),
                               reinterpret_cast<const Stored*>(from), count, reduction);
    }

    // Does `work` between two meetings, if the arguments are good.
    template <class Group, class Work>
    FARPUT_DEVICE Status run(Group group, Status checked, u64 call, Work work) const {
        Status status = checked == Status::Ok ? detail::meet(member_, group, call) : checked;
        status = status == Status::Ok ? detail::conclude(member_, group, work()) : status;
        return status == Status::Ok ? detail::finish(member_, group, call) : status;
    }

    detail::Member member_;
};

} // namespace farput
