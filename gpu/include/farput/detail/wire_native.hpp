// The native format: cells go into the ring as they are. Nothing is fenced.
#pragma once

#include "cell.hpp"

namespace farput::detail {

struct Wire {
    const Handle& handle;
    u64 ring;

    // Whether a quiet that names a PE completes what went to it.
    static constexpr bool QUIETS_ONE_PE = true;

    // How many units of the ring a command takes.
    template <u32 Count> static FARPUT_DEVICE u32 units(const Cell (&)[Count]) { return Count; }

    template <u32 Count> FARPUT_DEVICE void write(u64 first, const Cell (&cells)[Count]) const {
        for (u32 nth = 0; nth < Count; ++nth) {
            write(first + nth, cells[nth]);
        }
    }

    // Waits for the reply to the command that began with `first` and carried `claim`'s token.
    FARPUT_DEVICE Result<u64> answer(Claim claim, const Cell& /*first*/) const {
        return wait_for_reply(monitor_of(handle, ring), reply_of(handle, ring, claim),
                              claim.generation());
    }

  private:
    FARPUT_DEVICE void write(u64 index, const Cell& cell) const {
        const u64 lap = (index & handle.ring_cells) == 0 ? 1 : 0;
        const u64 head =
            cell.offset << OFFSET_SHIFT | cell.pe << PE_SHIFT | cell.opcode << OPCODE_SHIFT;
        u64* pair = at<u64>(handle.cells) +
                    2 * (ring * handle.ring_cells + (index & (handle.ring_cells - 1)));
        store_pair(pair, head | (cell.value & 1) << 1 | lap, (cell.value & ~1ULL) | lap);
    }
};

} // namespace farput::detail
