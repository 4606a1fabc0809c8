// The kernel's side of one native ring. core/src/queue/native.rs describes the cells.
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

class Ring {
  public:
    FARPUT_DEVICE Ring(const Handle& handle, u32 index) : handle_(handle), index_(index) {}

    // A block keeps to one ring, so its commands stay in order.
    static FARPUT_DEVICE Ring of_this_block(const Handle& handle) {
        return {handle, handle.rings == 1 ? 0 : block_number() % static_cast<u32>(handle.rings)};
    }

    FARPUT_DEVICE RingState* state() const { return at<RingState>(handle_.ring_states) + index_; }
    FARPUT_DEVICE Monitor monitor() const { return monitor_of(handle_, index_); }

    // Writes a command, and returns the index after it. The lanes that are here together reserve
    // with one atomic, and their cells leave as one burst. Nothing is fenced.
    template <u32 Count> FARPUT_DEVICE Result<u64> post(const Cell (&cells)[Count]) const {
        const Lanes lanes = Lanes::with(reinterpret_cast<u64>(state()) + Count);
        const u64 all = static_cast<u64>(Count) * lanes.size();
        const u64 read = load_device(&state()->read_index);
        u64 first = lanes.share(lanes.rank() == 0 ? add_device(&state()->write_index, all) : 0);
        // Each lane waits for itself. Were the others parked behind a leader that waits, a warp
        // with a second group of lanes in here could hang.
        if (first + all > read + handle_.ring_cells) {
            const QueueDesc* descriptor = at<QueueDesc>(handle_.descriptors) + index_;
            const Status room =
                wait_for_room(monitor(), descriptor, first + all - handle_.ring_cells);
            if (room != Status::Ok) {
                return {0, room};
            }
        }
        first += static_cast<u64>(Count) * lanes.rank();
        for (u32 nth = 0; nth < Count; ++nth) {
            write(first + nth, cells[nth]);
        }
        return {first + Count, Status::Ok};
    }

    // Takes one of `count` reply slots from number `first` on. `count` is a power of two.
    FARPUT_DEVICE Result<Claim> claim(u64 first, u64 count) const {
        const u32 turn = block_number() * block_size() + thread_in_block();
        return wait_for_slot(monitor(), locks(), static_cast<u32>(first), static_cast<u32>(count),
                             turn);
    }

    // Posts a command that carries `claim`'s token, and waits for the reply.
    template <u32 Count>
    FARPUT_DEVICE Result<u64> ask(Claim claim, const Cell (&cells)[Count]) const {
        const Result<u64> posted = post(cells);
        const u64* reply = at<u64>(handle_.replies) + 2 * (index_ * slots() + claim.slot());
        return posted.ok() ? wait_for_reply(monitor(), reply, claim.generation()) : posted;
    }

    // Gives a slot back. A reply that is still to come has an old generation, and misleads nobody.
    FARPUT_DEVICE void release(Claim claim) const {
        store_device(locks() + claim.slot(), claim.generation() << 1);
    }

    // All three, for a command that `build` makes from the token.
    template <class Build> FARPUT_DEVICE Result<u64> request(Build build) const {
        const Result<Claim> slot = claim(0, handle_.reply_slots);
        if (!slot.ok()) {
            return {0, slot.status};
        }
        const Result<u64> reply = build(slot.value);
        release(slot.value);
        return reply;
    }

    // The pinned buffer that goes with a slot from `reply_slots` on.
    FARPUT_DEVICE u64 staging(Claim claim) const {
        return handle_.staging +
               (index_ * handle_.staging_slots + claim.slot() - handle_.reply_slots) *
                   STAGING_BYTES;
    }

    // Whether all below `end` is known to be complete, without a trip across the bus.
    FARPUT_DEVICE bool has_completed(u64 end) const {
        return load_device(&state()->completed) >> 1 >= end;
    }

  private:
    FARPUT_DEVICE u64 slots() const { return handle_.reply_slots + handle_.staging_slots; }

    FARPUT_DEVICE u64* locks() const { return at<u64>(handle_.locks) + index_ * slots(); }

    FARPUT_DEVICE void write(u64 index, const Cell& cell) const {
        const u64 lap = (index & handle_.ring_cells) == 0 ? 1 : 0;
        const u64 head =
            cell.offset << OFFSET_SHIFT | cell.pe << PE_SHIFT | cell.opcode << OPCODE_SHIFT;
        u64* pair = at<u64>(handle_.cells) +
                    2 * (index_ * handle_.ring_cells + (index & (handle_.ring_cells - 1)));
        store_pair(pair, head | (cell.value & 1) << 1 | lap, (cell.value & ~1ULL) | lap);
    }

    const Handle& handle_;
    u64 index_;
};

} // namespace farput::detail
