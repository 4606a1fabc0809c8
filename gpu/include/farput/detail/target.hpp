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

// `address` is in this PE's heap, and names the same place on `pe`. It takes no branch, and leaves
// a bad call for `refuse`.
FARPUT_DEVICE Target aim(const Handle& handle, const void* address, u64 bytes, u64 align, int pe) {
    const u64 within = bytes == 0 ? 0 : reinterpret_cast<u64>(address) - handle.heap;
    const bool good = all_of(suits_kernel(handle), static_cast<u32>(pe) < handle.size,
                             fits(handle, within, bytes), within % align == 0);
    return {static_cast<u32>(pe), within, good ? Status::Ok : Status::BadCall};
}

// Stops the context for the first rule that a bad call breaks.
FARPUT_DEVICE Status refuse(const Handle& handle, const Target& target, u64 bytes, u64 align) {
    if (has_other_version(handle)) {
        return Status::WrongVersion;
    }
    const bool known = target.pe < handle.size;
    const bool inside = fits(handle, target.within, bytes);
    const Status misplaced = inside ? Status::Misaligned : Status::NotSymmetric;
    return stop(monitor_of(handle), known ? misplaced : Status::BadPe, target.pe,
                known ? target.offset(handle) : handle.size, inside ? align : bytes);
}

// Both.
FARPUT_DEVICE Target locate(const Handle& handle, const void* address, u64 bytes, u64 align,
                            int pe) {
    Target target = aim(handle, address, bytes, align, pe);
    if (target.status != Status::Ok) {
        target.status = refuse(handle, target, bytes, align);
    }
    return target;
}

} // namespace farput::detail
