// The usual case of the direct path, behind one branch. A thread runs an instruction every few
// cycles and a branch every few dozen, so the general code's separate checks would cost more than
// the store. Whatever fails here goes to that code, which says why.
#pragma once

#include "copy.hpp"
#include "target.hpp"

namespace farput::detail {

struct Shortcut {
    // Whether GPUs have mapped every heap, the arguments are good and the context has not stopped.
    bool open;
    char* address;
};

// It is closed if the handle has any of the flags in `unless`.
FARPUT_DEVICE Shortcut shortcut(const Handle& handle, const void* symmetric, u64 bytes, u32 align,
                                int pe, u64 unless = 0) {
    const u64 within = reinterpret_cast<u64>(symmetric) - handle.heap;
    const bool direct = all_of(handle.version == (FORMAT_TAG | OLDEST_LAYOUT),
                               static_cast<u32>(pe) < static_cast<u32>(handle.direct_pes));
    const u32 stopped = load_cached_if(direct, &at<ContextState>(handle.state)->stopped);
    const u64 heap = load_constant_if(direct, at<u64>(handle.peers) + static_cast<u32>(pe));
    const u32 faults = stopped | (static_cast<u32>(within) & (align - 1)) |
                       static_cast<u32>(handle.flags & unless);
    // An aligned scalar that starts in whole words of the heap ends there.
    const bool inside = bytes == align && align < sizeof(Wide)
                            ? within < (handle.heap_size & ~u64{align - 1})
                            : fits(handle, within, bytes);
    return {all_of(faults == 0, inside), at<char>(heap + within)};
}

// Does a put or get of whole pieces, and says whether it did.
template <bool Gets, class Group>
FARPUT_DEVICE bool copy_by_shortcut(const Handle& handle, Group group, const void* symmetric,
                                    const void* local, u64 bytes, int pe) {
    if (!has(handle, FLAG_DEVICE_PEERS)) {
        return false;
    }
    const Shortcut remote = shortcut(handle, symmetric, bytes, sizeof(Wide), pe);
    auto* own = static_cast<char*>(const_cast<void*>(local));
    if (group.any(!all_of(remote.open, is_whole(group, own, nullptr, bytes)))) {
        return false;
    }
    copy_whole<Gets>(group, Gets ? own : global(remote.address),
                     Gets ? global(remote.address) : own, bytes);
    group.sync();
    return true;
}

} // namespace farput::detail
