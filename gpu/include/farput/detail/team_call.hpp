// One collective that moves data: the checks of its arguments, and its two meetings.
#pragma once

#include "reduce.hpp"

namespace farput::detail {

// Each check does nothing once an earlier one has failed.
template <class Path> struct TeamOperation {
    const Member<Path> member;
    const TeamView<Path> view;
    Status status;
    // A hash of all that the members must agree on.
    u64 digest;

    FARPUT_DEVICE TeamOperation(const Member<Path>& own, Collective kind)
        : member(own), view(own.view()), status(own.check()), digest(0) {
        agree_on(static_cast<u64>(kind) + 1);
    }

    FARPUT_DEVICE void agree_on(u64 word) {
        digest = (digest ^ digest >> 29 ^ word) * 0x9e3779b97f4a7c15ULL + 1;
    }

    // Checks that an array is symmetric, and adds it to the digest. An empty one may be anywhere.
    FARPUT_DEVICE void symmetric(const void* array, u64 bytes, u32 align = 1) {
        Result<u64> offset{bytes == 0 ? 0 : place_of(member.handle, array, true), status};
        if (status == Status::Ok && bytes != 0 && !in_heap(member.handle, array, bytes, align)) {
            offset = locate_array(member, address_of(array), bytes, align);
        }
        status = offset.status;
        agree_on(offset.value);
        agree_on(bytes);
    }

    // `unit` is the bytes of one element.
    FARPUT_DEVICE void reducible(const void* from, u64 bytes, u32 unit, bool is_float,
                                 Reduction reduction) {
        symmetric(from, bytes, unit);
        if (status == Status::Ok && is_float && reduction >= Reduction::And) {
            status = give_up(view, RULE_INTEGERS);
        }
        agree_on(unit << 8 | static_cast<u32>(reduction));
    }

    template <class T> FARPUT_DEVICE void reducible(const T* from, u64 bytes, Reduction reduction) {
        reducible(from, bytes, sizeof(T), ELEMENT_TYPE<T> >= static_cast<u64>(ElementType::F32),
                  reduction);
    }

    // Checks the root of a broadcast, and its arrays on that member.
    FARPUT_DEVICE void from_root(const void* to, const void* from, u64 bytes, int root) {
        if (status == Status::Ok && static_cast<u32>(root) >= member.size()) {
            abandon(view, Status::BadPe);
            status = stop(member.producer(), Status::BadPe, root, member.size(), 0);
        }
        const u64 sent = static_cast<u32>(root) == member.team.rank ? bytes : 0;
        apart(to, sent, from, sent, to == from);
        agree_on(root);
    }

    // Refuses arrays that overlap.
    FARPUT_DEVICE void apart(const void* to, u64 to_bytes, const void* from, u64 from_bytes,
                             bool in_place) {
        const u64 distance = address_of(from) - address_of(to);
        const bool overlap = distance < to_bytes || 0 - distance < from_bytes;
        if (status == Status::Ok && overlap && !in_place) {
            status = give_up(view, RULE_NO_OVERLAP);
        }
    }

    // Runs `work` between two meetings, if the arguments are valid.
    template <class Group, class Work> FARPUT_DEVICE Status run(Group group, Work work) const {
        keep_in_memory(view);
        const u32 call = digest >> 32 & CALL_BITS;
        Status outcome = status == Status::Ok ? meet_in_rounds(view, group, call, false) : status;
        outcome = outcome == Status::Ok ? abandon_on_failure(view, group, work()) : outcome;
        return outcome == Status::Ok ? meet_in_rounds(view, group, call, true) : outcome;
    }

    template <class Group>
    FARPUT_DEVICE Status put_to_members(Group group, void* to, const void* from, u64 step,
                                        u64 bytes) const {
        return detail::put_to_members(member, group, to, static_cast<const char*>(from), step,
                                      bytes);
    }

    template <class T, class Group>
    FARPUT_DEVICE Status collect(Group group, T* to, const T* from, u64 count,
                                 Reduction reduction) const {
        using Bits = typename Stored<T>::Type;
        return detail::collect(member, group, reinterpret_cast<Bits*>(to),
                               reinterpret_cast<const Bits*>(from), count, reduction);
    }
};

} // namespace farput::detail
