// Finds the segment that a kernel's pointer is in, and refuses a pointer that is in none. The table
// is in device memory, so it also shows heaps that grew, and segments that were added, after the
// kernel's handle was made.
#pragma once

#include "direct.hpp"

namespace farput::detail {

// Symmetric memory of a peer.
struct Target {
    const SegmentEntry* segment;
    // The symmetric offset. Until `locate` has succeeded, it is the value that `place_of` returned.
    u64 offset;
    u32 pe;
    // The flags of its segment.
    u32 flags;

    FARPUT_DEVICE bool has(u32 any) const { return (flags & any) != 0; }

    // The offset from the start of the segment.
    FARPUT_DEVICE u64 within() const { return offset - load_cached(&segment->offset); }

    // The target's address if this GPU can load and store it, and otherwise null.
    FARPUT_DEVICE char* mapped() const {
        const u64 part = load_cached(at<u64>(load_cached(&segment->peers)) + pe);
        return part == 0 ? nullptr : at<char>(part + within());
    }
};

// The target is fully resolved only if the call is `CALL_CHECKED`. Otherwise `locate` must follow.
FARPUT_DEVICE Target target_of(const Caller& caller, u64 place, u32 pe) {
    return {caller.state->segments, place, pe, caller.options & SEGMENT_FLAGS};
}

FARPUT_DEVICE bool is_in_main_heap(const Producer& producer, const Target& target) {
    return target.segment == producer.state->segments;
}

FARPUT_DEVICE bool contains(const SegmentEntry* segment, u64 address, u64 bytes) {
    const u64 len = load_cached(&segment->len);
    return lies_within(address, bytes, load_cached(&segment->address), len);
}

// The segment that contains the whole range, or null. The range must not be empty.
FARPUT_DEVICE const SegmentEntry* find_segment(const ContextState* state, const u64& address,
                                               const u64& bytes) {
    FARPUT_ROLLED
    for (bool refreshed = false;; refreshed = true) {
        u32 index = 0;
        FARPUT_ROLLED
        do {
            if (contains(state->segments + index, address, bytes)) {
                return state->segments + index;
            }
        } while (++index < static_cast<u32>(load_cached(&state->segments_used)));
        if (refreshed) {
            return nullptr;
        }
        // Orders the host's latest change of the table before this thread searches it again.
        fence_system();
    }
}

// Turns the caller's pointer in `target` into a segment and offset, if it is symmetric and aligned.
FARPUT_DEVICE Status resolve(const ContextState* state, Target& target, const u64& bytes,
                             u32 align) {
    const SegmentEntry* segment = find_segment(state, target.offset, bytes);
    if (segment == nullptr) {
        return Status::NotSymmetric;
    }
    if ((static_cast<u32>(target.offset) & (align - 1)) != 0) {
        return Status::Misaligned;
    }
    target.segment = segment;
    target.offset += load_cached(&segment->offset) - load_cached(&segment->address);
    target.flags = static_cast<u32>(load_cached(&segment->flags));
    return Status::Ok;
}

// Like `resolve`, but also checks the PE, and stops the context on misuse. An empty range may have
// any address.
FARPUT_OUTLINED Status locate_in_table(const Producer& producer, Target& target, u64 bytes,
                                       u32 align) {
    Status status = Status::Ok;
    if (target.pe >= global(producer.state)->size) {
        status = Status::BadPe;
    } else if (bytes == 0) {
        target.offset = load_cached(&target.segment->offset);
    } else {
        status = resolve(producer.state, target, bytes, align);
    }
    return status == Status::Ok
               ? status
               : stop_inline(producer, status, target.pe,
                             status == Status::BadPe ? producer.state->size : target.offset,
                             status == Status::Misaligned ? align : bytes);
}

FARPUT_DEVICE Status locate(const Producer& producer, Target& target, u64 bytes, u32 align) {
    return producer.has(CALL_CHECKED) ? Status::Ok
                                      : locate_in_table(producer, target, bytes, align);
}

FARPUT_OUTLINED Status check_out_of_line(Caller caller, u64 address, u64 bytes, u32 align, u32 pe) {
    Target target = target_of(caller, address, pe);
    return locate_in_table(producer_of(caller), target, bytes, align);
}

// Checks a range and a PE as any call would, and does nothing else.
template <class Path>
FARPUT_DEVICE Status check(const Handle& handle, const void* address, u64 bytes, u32 align,
                           int pe) {
    if (!accepts<Path>(handle)) {
        return Status::WrongVersion;
    }
    return all_of(is_pe(handle, pe), bytes == 0 || in_heap(handle, address, bytes, align))
               ? Status::Ok
               : check_out_of_line(caller_of(handle), address_of(address), bytes, align, pe);
}

// Where this GPU reaches `pe`'s part of the object at `address`, or null. `pe` has been checked.
FARPUT_OUTLINED char* pointer_out_of_line(ContextState* state, u64 address, u32 pe) {
    Target target{nullptr, address, pe, 0};
    if (resolve(state, target, 1, 1) != Status::Ok) {
        return nullptr;
    }
    return pe == state->pe ? at<char>(address) : target.mapped();
}

} // namespace farput::detail
