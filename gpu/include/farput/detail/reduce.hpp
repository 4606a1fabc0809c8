// Combining one piece of every member's array. Members are taken in rank order, and 16-bit floats
// are rounded once, at the end, so the result is the same on every path.
#pragma once

#include "sync.hpp"

namespace farput::detail {

// The type that a reduction reads and writes for `T`.
template <class T> struct Stored : Identity<T> {};
#if defined(__HIP__)
template <> struct Stored<__half> : Identity<Half> {};
template <> struct Stored<__hip_bfloat16> : Identity<Bfloat16> {};
template <> struct Stored<hip_bfloat16> : Identity<Bfloat16> {};
#elif defined(__CUDACC__)
template <> struct Stored<__half> : Identity<Half> {};
template <> struct Stored<__nv_bfloat16> : Identity<Bfloat16> {};
#endif

// The type in which it computes, and the way there and back.
template <class T> struct Arithmetic {
    using Type = T;
    static FARPUT_DEVICE T widen(T value) { return value; }
    static FARPUT_DEVICE T narrow(T value) { return value; }
};
template <class T> struct InFloats {
    using Type = float;
    static FARPUT_DEVICE float widen(T value) { return value.value(); }
    static FARPUT_DEVICE T narrow(float value) { return T::of(value); }
};
template <> struct Arithmetic<Half> : InFloats<Half> {};
template <> struct Arithmetic<Bfloat16> : InFloats<Bfloat16> {};

template <class T> FARPUT_DEVICE T apply(Reduction reduction, T one, T other) {
    if (reduction == Reduction::Max || reduction == Reduction::Min) {
        return (reduction == Reduction::Max ? other > one : other < one) ? other : one;
    }
    if constexpr (IS_FLOAT<T>) {
        return reduction == Reduction::Sum ? one + other : one * other;
    } else {
        // Unsigned, so that overflow wraps.
        const u64 a = to_word(one);
        const u64 b = to_word(other);
        return static_cast<T>(reduction == Reduction::Sum       ? a + b
                              : reduction == Reduction::Product ? a * b
                              : reduction == Reduction::And     ? a & b
                              : reduction == Reduction::Or      ? a | b
                                                                : a ^ b);
    }
}

// Where each rank's piece can be read: in a staging buffer, or else in its heap.
struct Pieces {
    const Member& member;
    u64 start;
    u64 staged_step;

    FARPUT_DEVICE const char* of(u64 rank) const {
        return staged_step != 0
                   ? at<char>(start + rank * staged_step)
                   : Target{member.pe_of(rank), start, Status::Ok}.direct(member.handle);
    }
};

// Does the bytes from `first` to `end`, each thread one `Piece` at a time.
template <class T, class Piece>
FARPUT_DEVICE void combine_by(Part part, T* to, const Pieces& pieces, u64 first, u64 end,
                              Reduction reduction) {
    using Math = Arithmetic<T>;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a piece may be one element.
    constexpr u32 LANES = sizeof(Piece) / sizeof(T);
    const u64 members = pieces.member.team.size;
    for (u64 byte = first + part.rank * sizeof(Piece); byte < end;
         byte += part.size * sizeof(Piece)) {
        const auto piece_of = [&](u64 rank) {
            return load_fresh(reinterpret_cast<const Piece*>(pieces.of(rank) + byte));
        };
        typename Math::Type totals[LANES] = {};
        T values[LANES];
        Piece piece = piece_of(0);
        for (u64 rank = 0; rank < members; ++rank) {
            copy_bits(values, &piece, sizeof piece);
            if (rank + 1 < members) {
                piece = piece_of(rank + 1);
            }
            for (u32 lane = 0; lane < LANES; ++lane) {
                const typename Math::Type value = Math::widen(values[lane]);
                totals[lane] = rank == 0 ? value : apply(reduction, totals[lane], value);
            }
        }
        for (u32 lane = 0; lane < LANES; ++lane) {
            values[lane] = Math::narrow(totals[lane]);
        }
        copy_bits(&piece, values, sizeof piece);
        *reinterpret_cast<Piece*>(to + byte / sizeof(T)) = piece;
    }
}

template <class T>
FARPUT_OUTLINED void combine(Part part, T* to, const Pieces& pieces, u64 bytes,
                             Reduction reduction) {
    const bool aligned = (reinterpret_cast<u64>(to) | pieces.start) % sizeof(Wide) == 0;
    const u64 body = aligned ? bytes / sizeof(Wide) * sizeof(Wide) : 0;
    // The pieces are not of the caller's types, so the compiler must not move its accesses past
    // them.
    asm volatile("" ::: "memory");
    combine_by<T, Wide>(part, to, pieces, 0, body, reduction);
    combine_by<T, Unsigned<sizeof(T)>>(part, to, pieces, body, bytes, reduction);
    asm volatile("" ::: "memory");
}

FARPUT_DEVICE bool maps_all(const Member& member) {
    bool all = true;
    for (u64 rank = 0; all && rank < member.team.size; ++rank) {
        all = Target{member.pe_of(rank), 0, Status::Ok}.direct(member.handle) != nullptr;
    }
    return all;
}

// Gets `bytes` from `within` on every member into the staging buffer that `pieces` names.
template <class Group>
FARPUT_OUTLINED Status gather(Group group, const Pieces& pieces, u64 within, u64 bytes) {
    const Member& member = pieces.member;
    const Ring ring = Ring::of_this_block(member.handle);
    Status status = Status::Ok;
    for (u64 rank = group.rank(); rank < member.team.size && status == Status::Ok;
         rank += group.size()) {
        status = send(member.handle, ring, {member.pe_of(rank), within, Status::Ok},
                      reinterpret_cast<u64>(pieces.of(rank)), bytes, {OP_GET, {}, 0}, {});
    }
    status = agree(group, status);
    return status == Status::Ok
               ? lead(group,
                      [&] { return insist(member.handle, complete_rings_aside(member.handle)); })
               : status;
}

// Combines `count` elements from the symmetric `from` of every member into this PE's `to`.
template <class T, class Group>
FARPUT_OUTLINED Status collect(const Member& member, Group group, T* to, const T* from, u64 count,
                               Reduction reduction) {
    const Handle& handle = member.handle;
    const Part part{group.rank(), group.size()};
    const u64 within = member.on(0, from).within;
    const u64 bytes = count * sizeof(T);
    if (count == 0 || maps_all(member)) {
        combine(part, to, {member, within, 0}, bytes, reduction);
        group.sync();
        return Status::Ok;
    }
    return in_turns(group, [&] {
        const Ring ring = Ring::of_this_block(handle);
        const Result<Claim> slot = claim_staging(handle, group, ring);
        if (!slot.ok()) {
            return slot.status;
        }
        const u64 step = STAGING_BYTES / member.team.size / sizeof(Wide) * sizeof(Wide);
        const Pieces pieces{member, ring.staging(slot.value), step};
        Status status = Status::Ok;
        for (u64 done = 0; done < bytes && status == Status::Ok; done += step) {
            const u64 piece = bytes - done < step ? bytes - done : step;
            status = gather(group, pieces, within + done, piece);
            if (status == Status::Ok) {
                combine(part, to + done / sizeof(T), pieces, piece, reduction);
            }
            group.sync();
        }
        release_staging(group, ring, slot.value, status, true);
        return status;
    });
}

template <class T> FARPUT_DEVICE Status check_reduction(const Member& member, Reduction reduction) {
    static_assert(sizeof(T) <= 8, "a kernel reduces numbers of up to 8 bytes");
    constexpr u64 MOST_STAGED_MEMBERS = 1024;
    if (IS_FLOAT<typename Arithmetic<T>::Type> && reduction >= Reduction::And) {
        return give_up(member, RULE_INTEGERS);
    }
    return member.team.size <= MOST_STAGED_MEMBERS || maps_all(member)
               ? Status::Ok
               : give_up(member, RULE_FEW_MEMBERS);
}

} // namespace farput::detail
