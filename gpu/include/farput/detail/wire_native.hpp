// The native format: cells go into the ring as they are. Nothing is fenced.
#pragma once

#include "cell.hpp"

namespace farput::detail {

template <u32 FirstPollCycles> struct NativeWire {
    const Producer& producer;

    // Distinguishes this format's handles from those of other formats.
    static constexpr u64 TAG = 0;

    // Whether a quiet that names a PE completes what went to it.
    static constexpr bool QUIETS_ONE_PE = true;

    // How many units of the ring a command takes.
    static FARPUT_DEVICE u32 units(const Command& command) { return command.count; }

    FARPUT_DEVICE void write(u64 first, const Command& command) const {
        for (u32 nth = 0; nth < 3 && nth < command.count; ++nth) {
            write_cell(first + nth, command.cells[nth]);
        }
    }

    // Waits for the reply to the command that had this opcode and carried `held_slot`'s token.
    FARPUT_DEVICE Result<u64> answer(const HeldSlot& held_slot, u32 /*opcode*/) const {
        spin_cycles(FirstPollCycles);
        Status status = Status::Ok;
        for (WaitTimer timer; status == Status::Ok; status = timer.check_or_stop(producer)) {
            u64 low = 0;
            u64 high = 0;
            acquire_pair(reply_of(producer, held_slot), low, high);
            const u64 tag = low >> REPLY_GENERATION_SHIFT;
            if ((tag & LAST_GENERATION) == held_slot.generation() &&
                high >> REPLY_GENERATION_SHIFT == tag) {
                return {high << 32 | static_cast<u32>(low), status_of(low >> REPLY_STATUS_SHIFT)};
            }
            timer.pause();
        }
        return {0, status};
    }

  private:
    FARPUT_DEVICE void write_cell(u64 index, const Cell& cell) const {
        const RingMemory& ring = global(producer.ring)->memory;
        const u64 lap = (index & ring.capacity) == 0 ? 1 : 0;
        const u64 head =
            cell.offset << OFFSET_SHIFT | cell.pe << PE_SHIFT | cell.opcode << OPCODE_SHIFT;
        store_pair(at<u64>(ring.cells) + 2 * (index & (ring.capacity - 1)),
                   head | (cell.value & 1) << 1 | lap, (cell.value & ~1ULL) | lap);
    }
};

} // namespace farput::detail
