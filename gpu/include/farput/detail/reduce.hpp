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

// The type in which a reduction of `T` computes, with conversions to and from it.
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

// The `ElementType` number of `T`, for kernels that choose the type at run time.
template <class T> struct TypeOf {
    static_assert(sizeof(T) <= 8, "a kernel reduces numbers of up to 8 bytes");
    static constexpr u32 WIDTH = LOG2<sizeof(T)>;
    static constexpr u32 NUMBER = IS_FLOAT<T> ? static_cast<u32>(ElementType::F32) + WIDTH - 2
                                  : static_cast<T>(-1) < T{1}
                                      ? static_cast<u32>(ElementType::I8) + WIDTH
                                      : WIDTH;
};
template <> struct TypeOf<Half> {
    static constexpr u32 NUMBER = static_cast<u32>(ElementType::Half);
};
template <> struct TypeOf<Bfloat16> {
    static constexpr u32 NUMBER = static_cast<u32>(ElementType::Bfloat16);
};
template <class T> constexpr u64 ELEMENT_TYPE = TypeOf<typename Stored<T>::Type>::NUMBER;

template <class T> FARPUT_DEVICE T apply(Reduction reduction, T one, T other) {
    if (reduction == Reduction::Max || reduction == Reduction::Min) {
        // NaNs are ignored unless all values are NaN, as on the host.
        const bool is_nan = IS_FLOAT<T> && one != one;
        return is_nan || (reduction == Reduction::Max ? other > one : other < one) ? other : one;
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

// Where each rank's piece can be read: in its part of a segment, or else in a staging buffer.
struct Pieces {
    // The segment's table, from the first member's entry on, or null.
    const u64* parts;
    // An offset into each member's part or, if `parts` is null, the staging buffer's address.
    u64 start;
    // The distance between consecutive members' entries in `parts`, or pieces in the buffer.
    int step;
    u32 members;

    FARPUT_DEVICE const char* of(u32 rank) const {
        const long long place = static_cast<long long>(rank) * step;
        return at<char>(start + (parts != nullptr ? parts[place] : place));
    }
};

// Reduces the bytes from `first` to `end`. Each thread handles one `Piece` at a time.
template <class T, class Piece>
FARPUT_DEVICE void combine_by(Part part, T* to, const Pieces& pieces, u64 first, u64 end,
                              Reduction reduction) {
    using Math = Arithmetic<T>;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a piece may be one element.
    constexpr u32 LANES = sizeof(Piece) / sizeof(T);
    const u32 members = pieces.members;
    for (u64 byte = first + part.rank * sizeof(Piece); byte < end;
         byte += part.size * sizeof(Piece)) {
        const auto piece_of = [&](u32 rank) {
            return load_fresh(reinterpret_cast<const Piece*>(pieces.of(rank) + byte));
        };
        typename Math::Type totals[LANES] = {};
        T values[LANES];
        Piece piece = piece_of(0);
        for (u32 rank = 0; rank < members; ++rank) {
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
    if constexpr (sizeof(T) == 1) {
        // Sixteen totals would take too many registers for a block of 1,024 threads.
        combine_by<T, u64>(part, to, pieces, 0, body, reduction);
    } else {
        combine_by<T, Wide>(part, to, pieces, 0, body, reduction);
    }
    combine_by<T, Unsigned<sizeof(T)>>(part, to, pieces, body, bytes, reduction);
    asm volatile("" ::: "memory");
}

// The pieces at `source` on every member, if this GPU has mapped them all. Else `parts` is null.
template <class Path>
FARPUT_DEVICE Pieces mapped_pieces(const Member<Path>& member, const Target& source) {
    const u64* parts = at<u64>(load_cached(&source.segment->peers));
    bool all = true;
    for (u32 rank = 0; all && !source.has(FLAG_DIRECT) && rank < member.size(); ++rank) {
        all = load_cached(parts + member.pe_of(rank)) != 0;
    }
    return {all ? parts + member.team.start : nullptr, source.within(),
            static_cast<int>(member.team.stride), member.size()};
}

// Gets the bytes that `get` names from every member, into the staging buffer that `pieces` names.
template <class Path, class Group>
FARPUT_OUTLINED Status gather(const Member<Path>& member, Group group, const Pieces& pieces,
                              Transfer& get) {
    Status status = Status::Ok;
    for (u32 rank = group.rank(); rank < member.size() && status == Status::Ok;
         rank += group.size()) {
        get.remote.pe = member.pe_of(rank);
        get.local = address_of(pieces.of(rank));
        status = begin_sending<Path>(get.producer, get.remote);
        status = Path::RINGS && status == Status::Ok ? send<Path>(get) : status;
    }
    status = agree(group, status);
    return status != Status::Ok ? status : lead_now(group, [&] {
        return stop_on_timeout(get.producer, complete_rings<Path>(get.producer.caller(), true));
    });
}

// Combines `count` elements from the symmetric `from` of every member into this PE's `to`.
template <class Path, class T, class Group, class Operator>
FARPUT_OUTLINED Status collect(const Member<Path>& member, Group group, T* to, const T* from,
                               u64 count, Operator reduction) {
    constexpr u32 MOST_STAGED_MEMBERS = 1024;
    struct {
        Transfer get;
        Pieces pieces;
        HeldSlot slot;
        T* to;
        u64 left;
    } now{};
    keep_in_memory(now);
    const Producer& producer = now.get.producer = member.producer();
    now.get.remote = target_of(producer.caller(), address_of(from), member.handle.pe);
    now.get.opcode = OP_GET;
    now.to = to;
    now.left = count * sizeof(T);
    if (const Status located = locate_in_table(producer, now.get.remote, now.left, sizeof(T));
        located != Status::Ok || now.left == 0) {
        return located;
    }
    now.pieces = mapped_pieces(member, now.get.remote);
    if (now.pieces.parts != nullptr) {
        combine({group.rank(), group.size()}, now.to, now.pieces, now.left, reduction);
        group.sync();
        return Status::Ok;
    }
    if (member.size() > MOST_STAGED_MEMBERS) {
        return give_up(member.view(), RULE_FEW_MEMBERS);
    }
    return in_turns(group, [&] {
        Status status = claim_staging(producer, group, now.slot);
        if (status != Status::Ok) {
            return status;
        }
        const u32 step = u32{STAGING_BYTES} / member.size() / sizeof(Wide) * sizeof(Wide);
        now.pieces = {nullptr, staging_of(producer, now.slot), static_cast<int>(step),
                      member.size()};
        while (now.left > 0 && status == Status::Ok) {
            const auto most = static_cast<u64>(now.pieces.step);
            now.get.bytes = now.left < most ? now.left : most;
            status = gather(member, group, now.pieces, now.get);
            if (status == Status::Ok) {
                combine({group.rank(), group.size()}, now.to, now.pieces, now.get.bytes, reduction);
            }
            group.sync();
            now.to += now.get.bytes / sizeof(T);
            now.get.remote.offset += now.get.bytes;
            now.left -= now.get.bytes;
        }
        release_staging(producer, group, now.slot, status, true);
        return status;
    });
}

} // namespace farput::detail
