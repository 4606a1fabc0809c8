// A group's copy, in pieces of 16 bytes whatever the alignment. Neighbouring threads take
// neighbouring pieces.
#pragma once

#include "../group.hpp"
#include "../values.hpp"

namespace farput::detail {

// One thread's part in a group.
struct Part {
    u32 rank;
    u32 size;
};

template <class Group> inline constexpr u32 CREW = CREW_LANES;
template <> inline constexpr u32 CREW<Thread> = 1;

// Set `Fresh` if a peer or the proxy writes the source, so that no stale cached data is read.
template <bool Fresh, class Piece> FARPUT_DEVICE Piece load_piece(const Piece* from) {
    return Fresh ? load_fresh(from) : *from;
}

// A crew is `Crew` neighbouring threads, whose accesses coalesce. Each crew takes runs of `Depth`
// pieces for each thread. So a thread's pieces are at fixed distances, and one address serves for
// all. The threads of a last, short crew stay idle.
template <bool Fresh, u32 Crew, u32 Depth>
FARPUT_DEVICE void copy_aligned(Part part, char* destination, const char* source, u64 bytes) {
    constexpr u32 WIDTH = sizeof(Wide);
    constexpr u64 APART = Crew * sizeof(Wide);
    const u32 first = (part.rank / Crew * Crew * Depth + part.rank % Crew) * WIDTH;
    const u32 step = part.size / Crew * Crew * Depth * WIDTH;
    const auto load = [=](u64 byte) {
        return load_piece<Fresh>(reinterpret_cast<const Wide*>(source + byte));
    };
    const auto store = [=](u64 byte, Wide piece) {
        *reinterpret_cast<Wide*>(destination + byte) = piece;
    };
    u64 byte = first;
    if (!all_of(first < step, byte < bytes)) {
        return;
    }
    FARPUT_ROLLED
    for (; byte + (Depth - 1) * APART < bytes; byte += step) {
        Wide pieces[Depth];
        for (u32 nth = 0; nth < Depth; ++nth) {
            pieces[nth] = load(byte + nth * APART);
        }
        for (u32 nth = 0; nth < Depth; ++nth) {
            store(byte + nth * APART, pieces[nth]);
        }
    }
    if (byte >= bytes) {
        return;
    }
    // The last run is short, and its pieces are in flight together too.
    const auto left = static_cast<u32>(bytes - byte);
    Wide pieces[Depth - 1] = {};
    for (u32 nth = 0; nth < Depth - 1; ++nth) {
        if (nth * APART < left) {
            pieces[nth] = load(byte + nth * APART);
        }
    }
    for (u32 nth = 0; nth < Depth - 1; ++nth) {
        if (nth * APART < left) {
            store(byte + nth * APART, pieces[nth]);
        }
    }
}

// The 16 bytes that begin `skew` bytes into `low`, which `high` follows.
FARPUT_DEVICE Wide straddle(Wide low, Wide high, u32 skew) {
    u64 words[4];
    copy_bits(words, &low, sizeof low);
    copy_bits(words + 2, &high, sizeof high);
    const bool late = skew >= 8;
    const u64 span[3] = {late ? words[1] : words[0], late ? words[2] : words[1],
                         late ? words[3] : words[2]};
    const u32 bits = skew % 8 * 8;
    for (u32 nth = 0; nth < 2; ++nth) {
        words[nth] = span[nth] >> bits | span[nth + 1] << 1 << (63 - bits);
    }
    copy_bits(&low, words, sizeof low);
    return low;
}

// Fills `count` aligned pieces from a source at any address. It reads the whole of each aligned
// piece that the source touches.
template <bool Fresh>
FARPUT_DEVICE void copy_skewed(Part part, char* destination, const char* source, u64 count) {
    const u32 skew = reinterpret_cast<u64>(source) % sizeof(Wide);
    auto* to = reinterpret_cast<Wide*>(destination);
    const auto* from = reinterpret_cast<const Wide*>(source - skew);
    FARPUT_ROLLED
    for (u64 index = part.rank; index < count; index += part.size) {
        const Wide low = load_piece<Fresh>(from + index);
        to[index] = skew == 0 ? low : straddle(low, load_piece<Fresh>(from + index + 1), skew);
    }
}

template <bool Fresh, class Piece>
FARPUT_DEVICE void copy_few(Part part, char* to, const char* from, u32 bytes) {
    FARPUT_ROLLED
    for (u32 byte = part.rank * sizeof(Piece); byte < bytes; byte += part.size * sizeof(Piece)) {
        *reinterpret_cast<Piece*>(to + byte) =
            load_piece<Fresh>(reinterpret_cast<const Piece*>(from + byte));
    }
}

// Copies the few unaligned bytes at either end of a copy.
template <bool Fresh>
FARPUT_DEVICE void copy_end(Part part, char* to, const char* from, u32 bytes) {
    if ((reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes) % 4 == 0) {
        copy_few<Fresh, u32>(part, to, from, bytes);
    } else {
        copy_few<Fresh, unsigned char>(part, to, from, bytes);
    }
}

// Copies any length at any alignment, and reads no byte outside the source.
template <bool Fresh, class Group>
FARPUT_OUTLINED void copy_any(char* to, const char* from, u64 bytes) {
    const Part part{Group{}.rank(), Group{}.size()};
    constexpr u64 WIDTH = sizeof(Wide);
    const u32 skew = (reinterpret_cast<u64>(from) - reinterpret_cast<u64>(to)) % WIDTH;
    const u64 to_boundary = (0 - reinterpret_cast<u64>(to)) % WIDTH;
    const u64 head = to_boundary < skew ? to_boundary + WIDTH : to_boundary;
    const u64 unusable = head + (WIDTH - skew) % WIDTH;
    const u64 count = bytes > unusable ? (bytes - unusable) / WIDTH : 0;
    const u32 before = count == 0 ? 0 : static_cast<u32>(head);
    const u64 end = before + count * WIDTH;
    copy_end<Fresh>(part, to, from, before);
    copy_end<Fresh>(part, to + end, from + end, static_cast<u32>(bytes - end));
    if (skew == 0 && part.size >= CREW<Group>) {
        copy_aligned<Fresh, CREW<Group>, 2>(part, to + before, from + before, count * WIDTH);
    } else {
        copy_skewed<Fresh>(part, to + before, from + before, count);
    }
}

// A compiler barrier. Copies access memory through other types than the caller's, so the compiler
// could otherwise move the caller's accesses across them.
FARPUT_DEVICE void keep_accesses_apart() { asm volatile("" ::: "memory"); }

// How many pieces a thread has in flight. Three would fill a multiprocessor's path to memory. But
// with fewer than six, CUDA's compiler fits a kernel that has `__launch_bounds__(1024)` into 32
// registers, and the spills slow small copies by a third.
template <class Group> inline constexpr u32 DEPTH = 6;
template <> inline constexpr u32 DEPTH<Thread> = 4;

// A group that keeps only two pieces in flight, for callers that need many registers themselves.
template <class Group> struct Lean : Group {};
template <class Group> inline constexpr u32 DEPTH<Lean<Group>> = 2;
template <class Group> FARPUT_DEVICE Lean<Group> lean(Group /*group*/) { return {}; }
FARPUT_DEVICE Thread lean(Thread group) { return group; }

// Up to this size a get spreads over as many warps as it can, since each must wait for its load.
template <bool Fresh, class Group> FARPUT_DEVICE bool is_short_get(Group group, u64 bytes) {
    return all_of(Fresh, bytes <= 8192, static_cast<u32>(bytes) <= group.size() * sizeof(Wide));
}

// Whether `copy_whole` gives this thread's crew any work. The first crew always counts.
template <bool Fresh, class Group> FARPUT_DEVICE bool has_work(Group group, u64 bytes) {
    const u32 before = group.rank() / CREW<Group> * (CREW<Group> * u32{sizeof(Wide)});
    return is_short_get<Fresh>(group, bytes) ? before <= static_cast<u32>(bytes)
                                             : before * DEPTH<Group> <= bytes;
}

// Copies only if the addresses and length are multiples of 16 and the group has a full crew.
// Returns whether it copied.
template <bool Fresh, class Group>
FARPUT_DEVICE bool copy_whole(Group group, char* to, const char* from, u64 bytes) {
    const u64 bits = address_of(to) | address_of(from) | bytes;
    const bool whole = all_of(bits % sizeof(Wide) == 0, group.size() >= CREW<Group>);
    if (all_of(whole, is_short_get<Fresh>(group, bytes))) {
        copy_few<Fresh, Wide>({group.rank(), group.size()}, to, from, static_cast<u32>(bytes));
    } else if (whole) {
        copy_aligned<Fresh, CREW<Group>, DEPTH<Group>>({group.rank(), group.size()}, to, from,
                                                       bytes);
    }
    return whole;
}

// Copies anything. It is meant for callers that are already out of line.
template <bool Fresh, class Group>
FARPUT_DEVICE void copy(Group group, char* to, const char* from, u64 bytes) {
    keep_accesses_apart();
    if (CREW<Group> == 1 || !copy_whole<Fresh>(group, to, from, bytes)) {
        copy_any<Fresh, Group>(to, from, bytes);
    }
    keep_accesses_apart();
}

// Copies what `copy_whole` refused. Short copies of aligned words stay inline.
template <bool Fresh, class Group>
FARPUT_DEVICE void copy_rest(Group group, char* to, const char* from, u64 bytes) {
    const auto bits = static_cast<u32>(address_of(to) | address_of(from) | bytes);
    if (all_of(bytes <= 4 * u32{sizeof(u64)} * group.size(), bits % sizeof(u64) == 0)) {
        copy_few<Fresh, u64>({group.rank(), group.size()}, to, from, static_cast<u32>(bytes));
    } else {
        copy_any<Fresh, Group>(to, from, bytes);
    }
}

} // namespace farput::detail
