// A command as cells, which core/src/queue/native.rs describes. A wire writes them into a ring.
#pragma once

#include "waits.hpp"

namespace farput::detail {

struct Cell {
    u64 opcode;
    u64 pe;
    u64 offset;
    u64 value;
};

FARPUT_DEVICE Cell more(u64 value, u64 offset) { return {OP_MORE, 0, offset, value}; }

// The two words of a ring's reply slot.
FARPUT_DEVICE u64* reply_of(const Handle& handle, u64 ring, Claim claim) {
    return at<u64>(handle.replies) +
           2 * (ring * (handle.reply_slots + handle.staging_slots) + claim.slot());
}

} // namespace farput::detail
