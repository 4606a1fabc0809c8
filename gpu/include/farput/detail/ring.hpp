// The kernel's side of one ring: reserving room and reply slots, whatever the format.
#pragma once

#ifdef FARPUT_REVERSE_OFFLOAD
#include "wire_reverse_offload.hpp"
#else
#include "wire_native.hpp"
#endif

namespace farput::detail {

class Ring {
  public:
    FARPUT_DEVICE Ring(const Handle& handle, u32 index) : handle_(handle), index_(index) {}

    // A block keeps to one ring, so its commands stay in order.
    static FARPUT_DEVICE Ring of_this_block(const Handle& handle) {
        const u32 own = block_number() % static_cast<u32>(handle.rings);
        const u32 only = static_cast<u32>(handle.only_ring);
        return {handle, only == 0 ? own : only - 1};
    }

    // The rings that a context's commands may be in are those from `first` up to `end`.
    static FARPUT_DEVICE u32 first(const Handle& handle) {
        return handle.only_ring == 0 ? 0 : static_cast<u32>(handle.only_ring - 1);
    }
    static FARPUT_DEVICE u32 end(const Handle& handle) {
        return handle.only_ring == 0 ? static_cast<u32>(handle.rings)
                                     : static_cast<u32>(handle.only_ring);
    }

    FARPUT_DEVICE RingState* state() const { return at<RingState>(handle_.ring_states) + index_; }
    FARPUT_DEVICE Monitor monitor() const { return monitor_of(handle_, index_); }
    FARPUT_DEVICE const RingStatus* proxy() const {
        return at<RingStatus>(handle_.statuses) + index_;
    }

    FARPUT_DEVICE Wire wire() const { return {handle_, index_}; }

    // Writes a command, and returns the index after it.
    template <u32 Count> FARPUT_DEVICE Result<u64> post(const Cell (&cells)[Count]) const {
        return emit(Wire::units(cells), [&](u64 first) { wire().write(first, cells); });
    }

    // Reserves `units`, has `write` fill them, and returns the index after them. The lanes that are
    // here together reserve with one atomic, and their commands leave as one burst.
    template <class Write> FARPUT_DEVICE Result<u64> emit(u32 units, Write write) const {
        return Lanes::together(reinterpret_cast<u64>(state()) + units, [&](Lanes lanes) {
            const u64 all = static_cast<u64>(units) * lanes.size();
            const u64 read = load_device(&state()->read_index);
            const Status known = stopped(monitor());
            u64 first = lanes.share(lanes.rank() == 0 ? add_device(&state()->write_index, all) : 0);
            // `known` is tested only now, so that its load and the atomic overlap. The gap that a
            // stop leaves in the ring holds back all that follows, as it should.
            const u64 end = first + all;
            if (__builtin_expect(!all_of(known == Status::Ok, end <= read + handle_.ring_cells),
                                 0)) {
                // Each lane waits for itself. Were the others parked behind a leader that waits, a
                // warp with a second group of lanes in here could hang.
                const QueueDesc* descriptor = at<QueueDesc>(handle_.descriptors) + index_;
                const Status room = known == Status::Ok ? wait_for_room(monitor(), descriptor,
                                                                        end - handle_.ring_cells)
                                                        : known;
                if (room != Status::Ok) {
                    return Result<u64>{0, room};
                }
            }
            first += static_cast<u64>(units) * lanes.rank();
            write(first);
            return Result<u64>{first + units, Status::Ok};
        });
    }

    // Takes one of `count` reply slots from number `first` on. `count` is a power of two.
    FARPUT_DEVICE Result<Claim> claim(u64 first, u64 count) const {
        const u32 turn = first_turn();
        const Claim free = try_slot(locks(), first + (turn & (count - 1)));
        if (__builtin_expect(free.token != 0, 1)) {
            return {free, Status::Ok};
        }
        return wait_for_slot(monitor(), locks(), static_cast<u32>(first), static_cast<u32>(count),
                             turn);
    }

    // Posts a command that carries `claim`'s token, and waits for the reply.
    template <u32 Count>
    FARPUT_DEVICE Result<u64> ask(Claim claim, const Cell (&cells)[Count]) const {
        const Result<u64> posted = post(cells);
        return posted.ok() ? wire().answer(claim, cells[0]) : posted;
    }

    // Gives a slot back. A reply that is still to come has an old generation, and misleads nobody.
    FARPUT_DEVICE void release(Claim claim) const {
        store_device(locks() + claim.slot(), claim.generation() << 1);
    }

    // All three, for a command that `build` makes from the token.
    template <class Build> FARPUT_DEVICE Result<u64> request(Build build) const {
        if constexpr (LOCKSTEP) {
            return request_in_lockstep(build);
        }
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

    // The same for all that has been reserved.
    FARPUT_DEVICE bool is_complete() const {
        return has_completed(load_device(&state()->write_index));
    }

  private:
    FARPUT_DEVICE u32 slots() const {
        return static_cast<u32>(handle_.reply_slots + handle_.staging_slots);
    }

    FARPUT_DEVICE u64* locks() const { return at<u64>(handle_.locks) + u64{index_} * slots(); }

    // In lockstep, a lane that has a slot cannot go on while another spins for one. So each lane
    // tries once, and those that succeed finish and give theirs back before the rest try again.
    template <class Build> FARPUT_DEVICE Result<u64> request_in_lockstep(Build build) const {
        Result<u64> reply{};
        Watch watch;
        bool done = false;
        for (u32 turn = first_turn(); Lanes::any(!done); turn += 33) {
            const Claim slot = done ? Claim{} : try_slot(locks(), turn & (handle_.reply_slots - 1));
            if (slot.token != 0) {
                reply = build(slot);
                release(slot);
                done = true;
            } else if (!done) {
                reply.status = watch.insist(monitor());
                done = !reply.ok();
            }
        }
        return reply;
    }

    // The odd factor gives the first threads of neighbouring blocks different slots.
    static FARPUT_DEVICE u32 first_turn() {
        return block_number() * (block_size() | 1) + thread_in_block();
    }

    const Handle& handle_;
    u32 index_;
};

} // namespace farput::detail
