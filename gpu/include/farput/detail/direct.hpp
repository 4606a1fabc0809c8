// The checks that a call makes in line. They read only the kernel's parameters, so the compiler can
// move most of them out of a loop. Whatever fails here is checked again out of line, against the
// state in device memory.
#pragma once

#include "producer.hpp"

namespace farput::detail {

template <class Path> constexpr u32 VERSION = Path::Wire::TAG << FORMAT_SHIFT | LAYOUT_VERSION;

template <class Path> FARPUT_DEVICE bool has_version(const Handle& handle) {
    return static_cast<u32>(handle.version) == VERSION<Path>;
}

FARPUT_DEVICE bool has(const Handle& handle, u32 flags) {
    return (static_cast<u32>(handle.options) & flags) != 0;
}

// Whether the kernel can use this handle. If not, it tells the host what the kernel needs. In a
// handle of another version, only the first two words and the report's first word can be trusted.
template <class Path> FARPUT_DEVICE bool accepts(const Handle& handle) {
    const bool same = has_version<Path>(handle);
    const bool usable = all_of(same, Path::RINGS || has(handle, FLAG_DIRECT));
    if (!usable && handle.report != 0) {
        store_host<8>(&at<Report>(handle.report)->header_version,
                      same ? NEEDS_DIRECT : VERSION<Path>);
    }
    return usable;
}

// Whether the GPU performs all operations on the main heap itself, without a proxy.
template <class Path> FARPUT_DEVICE bool is_direct(const Handle& handle) {
    return all_of(Path::DIRECT, has_version<Path>(handle), has(handle, FLAG_DIRECT));
}

// Whether the context is direct, `peer_address` works for `pe`, and no flag in `unless` is set.
template <class Path> FARPUT_DEVICE bool reaches(const Handle& handle, int pe, u32 unless = 0) {
    const u64 pes = SPACED_HEAPS ? handle.spaced_pes : has(handle, FLAG_DIRECT) ? handle.size : 0;
    return all_of(Path::DIRECT, has_version<Path>(handle), !has(handle, unless),
                  static_cast<u32>(pe) < static_cast<u32>(pes));
}

// Like `reaches`, for an atomic. It is false on a channel, where an atomic must first be ordered.
template <class Path> FARPUT_DEVICE bool reaches_by_atomics(const Handle& handle, int pe) {
    return SPACED_HEAPS ? all_of(Path::DIRECT, has_version<Path>(handle),
                                 static_cast<u32>(pe) < static_cast<u32>(handle.atomic_pes))
                        : reaches<Path>(handle, pe, FLAG_ORDERED | FLAG_NO_ATOMICS);
}

// With evenly spaced heaps it reads no memory, so it may be called before `pe` is checked.
FARPUT_DEVICE char* peer_address(const Handle& handle, const void* own, int pe) {
    const u32 index = static_cast<u32>(pe);
    const u64 distance = SPACED_HEAPS ? handle.to_first_heap + index * handle.heap_stride
                                      : at<u64>(handle.peers)[index] - handle.heap;
    return at<char>(address_of(own) + opaque(distance));
}

// Whether `bytes` from `address` on lie within the `len` from `start` on.
FARPUT_DEVICE bool lies_within(u64 address, u64 bytes, u64 start, u64 len) {
    return all_of(bytes <= len, address - start <= len - bytes);
}

FARPUT_DEVICE bool in_heap(const Handle& handle, const void* address, u64 bytes, u32 align = 1) {
    return all_of(lies_within(address_of(address), bytes, handle.heap, handle.heap_size),
                  (static_cast<u32>(address_of(address)) & (align - 1)) == 0);
}

// Checking the start is enough: the heap's size is a multiple of 16, and the scalar is aligned.
FARPUT_DEVICE bool scalar_in_heap(const Handle& handle, const void* address, u32 bytes) {
    return all_of(address_of(address) - handle.heap < handle.heap_size,
                  (static_cast<u32>(address_of(address)) & (bytes - 1)) == 0);
}

FARPUT_DEVICE bool is_pe(const Handle& handle, int pe) {
    return static_cast<u32>(pe) < static_cast<u32>(handle.size);
}

// The value that identifies symmetric memory to an out-of-line call: its offset if the call is
// `CALL_CHECKED`, and otherwise the caller's pointer.
FARPUT_DEVICE u64 place_of(const Handle& handle, const void* address, bool checked) {
    return address_of(address) + (checked ? handle.heap_offset - handle.heap : 0);
}

// The size of an array in bytes. On overflow, the result is larger than any heap.
FARPUT_DEVICE u64 array_bytes(u64 count, u64 size) {
    return count >> 40 == 0 ? count * size : ~0ULL;
}

// Like `array_bytes`, for the span of `count` elements that lie `stride` elements apart.
FARPUT_DEVICE u64 extent(u64 count, u64 stride, u64 size) {
    const bool fits = static_cast<float>(count - 1) * static_cast<float>(stride) < 0x1p41F;
    return count == 0 ? 0 : fits ? array_bytes((count - 1) * stride + 1, size) : ~0ULL;
}

} // namespace farput::detail
