// The kernel's side of a ring: reserving room and reply slots, whatever the format.
#pragma once

#include "cell.hpp"

namespace farput::detail {

// Reserves `units`, has `write` fill them, and returns the index after them. The lanes that are
// here together reserve with one atomic, and their commands leave as one burst.
template <class Write>
FARPUT_DEVICE Result<u64> reserve(const Producer& producer, u32 units, Write write) {
    RingState* ring = producer.ring;
    const ContextState* state = producer.state;
    return Lanes::together(address_of(ring) + units, [&](Lanes lanes) {
        const u32 all = units * lanes.size();
        // These loads are tested only after the atomic, so that all four accesses overlap.
        const u64 read = load_device(&ring->read_index);
        const u64 capacity = load_cached(&ring->memory.capacity);
        const Status known = status_of(load_device(&state->stopped));
        const u64 start = lanes.share(lanes.rank() == 0 ? add_device(&ring->write_index, all) : 0);
        u64 first = start + u64{units} * lanes.rank();
        if (__builtin_expect(!all_of(known == Status::Ok, start + all <= read + capacity), 0)) {
            // Each lane waits for itself. If one lane waited for the others, a warp with a second
            // group of lanes in this code could deadlock. A lane that gives up leaves its units
            // unwritten, which rightly holds back all later commands.
            u64 indices[2] = {first, start + all - capacity};
            keep_in_memory(indices);
            const Status room = known == Status::Ok ? wait_for_room(producer, indices[1]) : known;
            if (room != Status::Ok) {
                return Result<u64>{0, room};
            }
            first = indices[0];
        }
        write(first);
        return Result<u64>{first + units, Status::Ok};
    });
}

// Tries to lock a slot. The token is 0 if the slot is in use.
FARPUT_DEVICE HeldSlot try_slot(const Producer& producer, u32 slot) {
    const u64 lock = or_device(producer.ring->locks + slot, 1);
    const u64 generation = lock >> 1 == LAST_GENERATION ? 1 : (lock >> 1) + 1;
    return {(lock & 1) == 0 ? generation << GENERATION_SHIFT | slot : 0};
}

// Gives a slot back. A reply that is still to come has an old generation, so the slot's next holder
// ignores it.
FARPUT_DEVICE void release_slot(const Producer& producer, HeldSlot held_slot) {
    store_device(producer.ring->locks + held_slot.slot(), u64{held_slot.generation()} << 1);
}

// A thread's search for a free slot.
struct SlotSearch {
    WaitTimer timer;
    HeldSlot held_slot{};
    // The odd factor gives the first threads of neighbouring blocks different slots.
    u32 turn = block_number() * (block_size() | 1) + thread_in_block();

    // Tries one of the `count` slots from number `first` on. `count` is a power of two.
    FARPUT_DEVICE bool try_next(const Producer& producer, u32 first, u32 count) {
        held_slot = try_slot(producer, first + (turn & (count - 1)));
        return held_slot.token != 0;
    }

    // Call it after a try that failed. It gives `Ok` if the search may go on.
    FARPUT_DEVICE Status pause(const Producer& producer) {
        turn += 33;
        sleep_ns(LONGEST_NAP_NS / 4);
        return timer.check_or_stop(producer);
    }
};

// Runs `use` while this thread holds a reply slot. On AMD's GPUs a lane that has a slot cannot go
// on while another spins for one. So each lane tries once, and those that succeed finish and give
// theirs back before the rest try again.
template <class Use> FARPUT_DEVICE Result<u64> with_reply_slot(const Producer& producer, Use use) {
    SlotSearch search;
    Result<u64> reply{};
    for (bool done = false; Lanes::any(!done);) {
        if (!done && search.try_next(producer, 0, REPLY_SLOTS)) {
            reply = use(search.held_slot);
            release_slot(producer, search.held_slot);
            done = true;
        } else if (!done) {
            reply = {0, search.pause(producer)};
            done = !reply.ok();
        }
    }
    return reply;
}

// Takes a slot that has a staging buffer.
FARPUT_DEVICE Status claim_staging_slot(const Producer& producer, HeldSlot& held_slot) {
    SlotSearch search;
    Status status = Status::Ok;
    while (status == Status::Ok &&
           !search.try_next(producer, REPLY_SLOTS, global(producer.ring)->memory.staging_slots)) {
        status = search.pause(producer);
    }
    held_slot = search.held_slot;
    return status;
}

// The pinned buffer that goes with such a slot.
FARPUT_DEVICE u64 staging_of(const Producer& producer, HeldSlot held_slot) {
    return global(producer.ring)->memory.staging + (held_slot.slot() - REPLY_SLOTS) * STAGING_BYTES;
}

// Whether all reserved commands are known to be complete. It reads only device memory.
FARPUT_DEVICE bool is_complete(const RingState* ring) {
    const u64 end = load_device(&ring->write_index);
    return acquire_device(&ring->completed) >> 1 >= end;
}

} // namespace farput::detail
