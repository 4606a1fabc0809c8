// A command as cells, which core/src/queue/native.rs describes. A wire writes them into a ring.
#pragma once

#include "waits.hpp"

namespace farput::detail {

struct Cell {
    u32 opcode;
    u32 pe;
    u64 offset;
    u64 value;
};

FARPUT_DEVICE Cell more(u64 value, u64 offset) { return {OP_MORE, 0, offset, value}; }

struct Command {
    u32 count;
    Cell cells[3];
};

// A reply slot that this thread holds, as the token that names it to the proxy. 0 is no slot.
struct HeldSlot {
    u64 token;

    FARPUT_DEVICE u32 slot() const { return token & ((1U << GENERATION_SHIFT) - 1); }
    FARPUT_DEVICE u32 generation() const { return static_cast<u32>(token >> GENERATION_SHIFT); }
};

// The slot's two words, in pinned memory.
FARPUT_DEVICE u64* reply_of(const Producer& producer, HeldSlot held_slot) {
    return at<u64>(global(producer.ring)->memory.replies) + 2ULL * held_slot.slot();
}

} // namespace farput::detail
