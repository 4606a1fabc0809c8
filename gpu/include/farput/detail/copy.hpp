// A group's copy, in pieces of 16 bytes whatever the alignment. Neighbouring threads take
// neighbouring pieces.
#pragma once

#include "../values.hpp"

namespace farput::detail {

// One thread's part in a group.
struct Part {
    u32 rank;
    u32 size;
};

// `Fresh` is for a source that a peer or the proxy writes.
template <bool Fresh, class Piece> FARPUT_DEVICE Piece load_piece(const Piece* from) {
    return Fresh ? load_fresh(from) : *from;
}

// Each thread has up to `Depth` pieces in flight.
template <bool Fresh, class Piece, u32 Depth>
FARPUT_DEVICE void copy_pieces(Part part, char* destination, const char* source, u64 count) {
    auto* to = reinterpret_cast<Piece*>(destination) + part.rank;
    const auto* from = reinterpret_cast<const Piece*>(source) + part.rank;
    const u64 step = part.size;
    auto left = static_cast<long long>(count - part.rank);
    FARPUT_ROLLED
    for (; left > 0; left -= static_cast<long long>(Depth * step)) {
        const u32 here = left > 0x7fffffff ? 0x7fffffff : static_cast<u32>(left);
        Piece pieces[Depth] = {};
        for (u32 nth = 0; nth < Depth; ++nth) {
            if (nth * part.size < here) {
                pieces[nth] = load_piece<Fresh>(from + nth * step);
            }
        }
        for (u32 nth = 0; nth < Depth; ++nth) {
            if (nth * part.size < here) {
                to[nth * step] = pieces[nth];
            }
        }
        to += Depth * step;
        from += Depth * step;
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

// Fills `count` aligned pieces from a source that begins `skew` bytes into the piece at `from`.
template <bool Fresh>
FARPUT_DEVICE void copy_skewed(Part part, Wide* to, const Wide* from, u64 count, u32 skew) {
    FARPUT_ROLLED
    for (u64 index = part.rank; index < count; index += 2ULL * part.size) {
        const u64 other = index + part.size < count ? index + part.size : index;
        const Wide pieces[4] = {
            load_piece<Fresh>(from + index), load_piece<Fresh>(from + index + 1),
            load_piece<Fresh>(from + other), load_piece<Fresh>(from + other + 1)};
        to[index] = straddle(pieces[0], pieces[1], skew);
        if (other != index) {
            to[other] = straddle(pieces[2], pieces[3], skew);
        }
    }
}

// For the few bytes at a copy's ends.
template <bool Fresh>
FARPUT_DEVICE void copy_end(Part part, char* to, const char* from, u64 bytes) {
    if ((reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes) % 4 == 0) {
        copy_pieces<Fresh, u32, 2>(part, to, from, bytes / 4);
    } else {
        copy_pieces<Fresh, unsigned char, 2>(part, to, from, bytes);
    }
}

// It reads no byte outside the source.
template <bool Fresh>
FARPUT_OUTLINED void copy_unaligned(Part part, char* to, const char* from, u64 bytes) {
    constexpr u64 WIDTH = sizeof(Wide);
    const u32 skew = (reinterpret_cast<u64>(from) - reinterpret_cast<u64>(to)) % WIDTH;
    const u64 to_boundary = (0 - reinterpret_cast<u64>(to)) % WIDTH;
    const u64 head = to_boundary < skew ? to_boundary + WIDTH : to_boundary;
    const u64 unusable = head + (WIDTH - skew) % WIDTH;
    const u64 count = bytes > unusable ? (bytes - unusable) / WIDTH : 0;
    if (count != 0) {
        copy_end<Fresh>(part, to, from, head);
        to += head;
        from += head;
        if (skew == 0) {
            copy_pieces<Fresh, Wide, 4>(part, to, from, count);
        } else {
            copy_skewed<Fresh>(part, reinterpret_cast<Wide*>(to),
                               reinterpret_cast<const Wide*>(from - skew), count, skew);
        }
        to += count * WIDTH;
        from += count * WIDTH;
        bytes -= head + count * WIDTH;
    }
    copy_end<Fresh>(part, to, from, bytes);
}

template <bool Fresh, class Group>
FARPUT_DEVICE void copy(Group group, void* destination, const void* source, u64 bytes) {
    auto* to = static_cast<char*>(destination);
    const auto* from = static_cast<const char*>(source);
    const Part part{group.rank(), group.size()};
    // The pieces are not of the caller's types, so the compiler must not move its accesses past
    // them.
    asm volatile("" ::: "memory");
    if ((reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes) % sizeof(Wide) == 0) {
        copy_pieces<Fresh, Wide, 4>(part, to, from, bytes / sizeof(Wide));
    } else {
        copy_unaligned<Fresh>(part, to, from, bytes);
    }
    asm volatile("" ::: "memory");
}

} // namespace farput::detail
