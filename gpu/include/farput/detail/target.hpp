// Naming a peer's memory, and refusing what is none.
#pragma once

#include "watch.hpp"

namespace farput::detail {

// Symmetric memory of a peer, if `status` is `Ok`.
struct Target {
    u64 pe;
    // From the start of the heap.
    u64 within;
    Status status;

    FARPUT_DEVICE u64 offset(const Handle& handle) const { return handle.heap_offset + within; }

    // Its address, if this GPU may load and store it.
    FARPUT_DEVICE char* direct(const Handle& handle) const {
        const u64 heap = load_constant_if(pe < handle.size, at<const u64>(handle.peers) + pe);
        return !DIRECT_ONLY && heap == 0 ? nullptr : at<char>(heap + within);
    }
};

FARPUT_DEVICE bool fits(const Handle& handle, u64 within, u64 bytes) {
    return all_of(bytes <= handle.heap_size, within <= handle.heap_size - bytes);
}

FARPUT_DEVICE bool in_heap(const Handle& handle, const void* address, u64 bytes) {
    return fits(handle, reinterpret_cast<u64>(address) - handle.heap, bytes);
}

// `address` is in this PE's heap, and names the same place on `pe`. Misuse stops the context.
FARPUT_DEVICE Target locate(const Handle& handle, const void* address, u64 bytes, u64 align,
                            int pe) {
    Target target{static_cast<u32>(pe), reinterpret_cast<u64>(address) - handle.heap, Status::Ok};
    if (has_other_version(handle)) {
        target.status = Status::WrongVersion;
    } else if (target.pe >= handle.size) {
        target.status = stop(monitor_of(handle), Status::BadPe, target.pe, handle.size, 0);
    } else if (bytes == 0) {
        target.within = 0;
    } else if (!in_heap(handle, address, bytes)) {
        target.status =
            stop(monitor_of(handle), Status::NotSymmetric, target.pe, target.offset(handle), bytes);
    } else if (target.within % align != 0) {
        target.status =
            stop(monitor_of(handle), Status::Misaligned, 0, target.offset(handle), align);
    }
    return target;
}

// The same without a branch, for a scalar. It leaves a bad call for `refuse`.
FARPUT_DEVICE Target aim(const Handle& handle, const void* address, u64 bytes, int pe) {
    const u64 within = reinterpret_cast<u64>(address) - handle.heap;
    const bool good = all_of(suits_kernel(handle), static_cast<u32>(pe) < handle.size,
                             fits(handle, within, bytes), within % bytes == 0);
    return {static_cast<u32>(pe), within, good ? Status::Ok : Status::BadCall};
}

FARPUT_DEVICE Status refuse(const Handle& handle, const Target& scalar, u64 bytes) {
    const auto pe = static_cast<int>(scalar.pe);
    return locate(handle, at<char>(handle.heap + scalar.within), bytes, bytes, pe).status;
}

} // namespace farput::detail
