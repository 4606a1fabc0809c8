// One collective that moves data: the checks of its arguments, and its two meetings.
#pragma once

#include "reduce.hpp"

namespace farput::detail {

// Each check does nothing once an earlier one has failed.
template <class Path> struct TeamOperation {
    const Member<Path> member;
    Status status;
    // A hash of all that the members must agree on.
    u64 digest;

    // `kind` tells one collective from another.
    FARPUT_DEVICE TeamOperation(const Member<Path>& own, u64 kind)
        : member(own), status(own.check()), digest(0) {
        agree_on(kind);
    }

    FARPUT_DEVICE void agree_on(u64 word) {
        digest = (digest ^ digest >> 29 ^ word) * 0x9e3779b97f4a7c15ULL + 1;
    }

    // An empty array may be anywhere.
    FARPUT_DEVICE void symmetric(const void* array, u64 bytes, u32 align = 1) {
        Result<u64> offset{bytes == 0 ? 0 : place_of(member.handle, array, true), status};
        if (status == Status::Ok && bytes != 0 && !in_heap(member.handle, array, bytes, align)) {
            offset = locate_array(member, address_of(array), bytes, align);
        }
        status = offset.status;
        agree_on(offset.value);
        agree_on(bytes);
    }

    template <class T> FARPUT_DEVICE void reducible(const T* from, u64 bytes, Reduction reduction) {
        static_assert(sizeof(T) <= 8, "a kernel reduces numbers of up to 8 bytes");
        using Number = typename Arithmetic<typename Stored<T>::Type>::Type;
        symmetric(from, bytes, sizeof(T));
        if (status == Status::Ok && IS_FLOAT<Number> && reduction >= Reduction::And) {
            status = give_up(member, RULE_INTEGERS);
        }
        agree_on(sizeof(T) << 8 | static_cast<u32>(reduction));
    }

    // Refuses arrays that overlap.
    FARPUT_DEVICE void apart(const void* to, u64 to_bytes, const void* from, u64 from_bytes,
                             bool in_place) {
        const u64 distance = address_of(from) - address_of(to);
        const bool overlap = distance < to_bytes || 0 - distance < from_bytes;
        if (status == Status::Ok && overlap && !in_place) {
            status = give_up(member, RULE_NO_OVERLAP);
        }
    }

    // Does `work` between two meetings, if the arguments are good.
    template <class Group, class Work> FARPUT_DEVICE Status run(Group group, Work work) const {
        const u32 call = digest >> 32 & CALL_BITS;
        Status outcome =
            status == Status::Ok ? meet_out_of_line(member, group, call, false) : status;
        outcome = outcome == Status::Ok ? conclude(member, group, work()) : outcome;
        return outcome == Status::Ok ? meet_out_of_line(member, group, call, true) : outcome;
    }

    template <class Group>
    FARPUT_DEVICE Status spread(Group group, void* to, const void* from, u64 step,
                                u64 bytes) const {
        return detail::spread(member, group, to, static_cast<const char*>(from), step, bytes);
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
