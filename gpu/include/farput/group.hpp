// Groups of threads that make one call together, with the same arguments.
#pragma once

#include "detail/platform.hpp"

namespace farput {

// This thread alone.
struct Thread {
    FARPUT_DEVICE u32 rank() const { return 0; }
    FARPUT_DEVICE u32 size() const { return 1; }
    FARPUT_DEVICE void sync() const {}
    FARPUT_DEVICE u64 share(u64 value) const { return value; }
};

// Every thread of this warp.
struct Warp {
    FARPUT_DEVICE u32 rank() const { return detail::Lanes::all().rank(); }
    FARPUT_DEVICE u32 size() const { return detail::Lanes::all().size(); }
    FARPUT_DEVICE void sync() const { detail::Lanes::all().sync(); }
    FARPUT_DEVICE u64 share(u64 value) const {
        sync();
        return detail::Lanes::all().share(value);
    }
};

// Every thread of this block.
struct Block {
    FARPUT_DEVICE u32 rank() const { return detail::thread_in_block(); }
    FARPUT_DEVICE u32 size() const { return detail::block_size(); }
    FARPUT_DEVICE void sync() const { detail::sync_block(); }
    FARPUT_DEVICE u64 share(u64 value) const { return detail::share_in_block(value); }
};

namespace detail {

// Copies `count` pieces. Neighbouring threads take neighbouring pieces, and each has four in
// flight.
template <bool Fresh, class Piece, class Group>
FARPUT_DEVICE void copy_pieces(Group group, char* to, const char* from, u64 count) {
    auto* target = reinterpret_cast<Piece*>(to);
    const auto* source = reinterpret_cast<const Piece*>(from);
    const auto load = [=](u64 index) { return Fresh ? load_fresh(source + index) : source[index]; };
    const u64 step = group.size();
    u64 index = group.rank();
    for (; index + 3 * step < count; index += 4 * step) {
        const Piece pieces[4] = {load(index), load(index + step), load(index + 2 * step),
                                 load(index + 3 * step)};
        for (u64 nth = 0; nth < 4; ++nth) {
            target[index + nth * step] = pieces[nth];
        }
    }
    for (; index < count; index += step) {
        target[index] = load(index);
    }
}

// Copies in the widest pieces that both addresses allow. `Fresh` is for a source that a peer or the
// proxy writes.
template <bool Fresh, class Group>
FARPUT_DEVICE void copy(Group group, void* destination, const void* source, u64 bytes) {
    auto* to = static_cast<char*>(destination);
    const auto* from = static_cast<const char*>(source);
    const u64 skew = reinterpret_cast<u64>(to) ^ reinterpret_cast<u64>(from);
    const u64 width = skew % sizeof(Wide) == 0 ? sizeof(Wide) : skew % 4 == 0 ? 4 : 1;
    const u64 to_boundary = (0 - reinterpret_cast<u64>(to)) & (width - 1);
    const u64 head = width == 1 || to_boundary > bytes ? bytes : to_boundary;
    const u64 body = (bytes - head) & ~(width - 1);
    // The pieces are not of the caller's types, so the compiler must not move its accesses past
    // them.
    asm volatile("" ::: "memory");
    copy_pieces<Fresh, unsigned char>(group, to, from, head);
    if (width == sizeof(Wide)) {
        copy_pieces<Fresh, Wide>(group, to + head, from + head, body / sizeof(Wide));
    } else {
        copy_pieces<Fresh, u32>(group, to + head, from + head, body / 4);
    }
    copy_pieces<Fresh, unsigned char>(group, to + head + body, from + head + body,
                                      bytes - head - body);
    asm volatile("" ::: "memory");
}

} // namespace detail
} // namespace farput
