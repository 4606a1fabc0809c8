// Puts and gets of elements that lie apart. Each thread of the group moves some, word by word.
#pragma once

#include "transfer.hpp"

namespace farput::detail {

// The bytes from the first of `count` elements to the end of the last. If that overflows, it is
// more than any heap has.
FARPUT_DEVICE u64 extent(u64 count, u64 stride, u64 size) {
    constexpr u64 MOST = 1ULL << 40;
    if (count <= 1 || stride == 0) {
        return count == 0 ? 0 : size;
    }
    const bool small = (count | stride | size) >> 20 == 0;
    return small || (stride < MOST && count - 1 <= MOST / stride / size)
               ? ((count - 1) * stride + 1) * size
               : ~0ULL;
}

// Strides count elements.
template <bool Gets, class T, class Group>
FARPUT_DEVICE Status strided(const Handle& handle, Group group, const T* symmetric,
                             u64 remote_stride, const T* local, u64 local_stride, u64 count,
                             int pe) {
    constexpr unsigned WORD = alignof(T) < 8 ? alignof(T) : 8;
    constexpr u64 WORDS = sizeof(T) / WORD;
    const Target first =
        locate(handle, symmetric, extent(count, remote_stride, sizeof(T)), WORD, pe);
    if (first.status != Status::Ok) {
        return first.status;
    }
    group.sync();
    Status status = Status::Ok;
    for (u64 word = group.rank(); word < count * WORDS && status == Status::Ok;
         word += group.size()) {
        const u64 element = word / WORDS * sizeof(T);
        const u64 inside = word % WORDS * WORD;
        const Target remote{first.pe, first.within + element * remote_stride + inside, Status::Ok};
        auto* own =
            at<Unsigned<WORD>>(reinterpret_cast<u64>(local) + element * local_stride + inside);
        Unsigned<WORD> bits{};
        if constexpr (Gets) {
            const Result<u64> loaded = load<WORD>(handle, remote);
            bits = static_cast<Unsigned<WORD>>(loaded.value);
            status = loaded.status;
            if (loaded.ok()) {
                copy_bits(own, &bits, WORD);
            }
        } else {
            copy_bits(&bits, own, WORD);
            status = store<WORD>(handle, remote, bits);
        }
    }
    return agree(group, status);
}

} // namespace farput::detail
