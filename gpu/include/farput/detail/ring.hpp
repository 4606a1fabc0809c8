// The kernel's side of a monitor's ring: reserving room and reply slots, whatever the format.
#pragma once

#include "cell.hpp"

namespace farput::detail {

// Reserves `units`, has `write` fill them, and returns the index after them. The lanes that are
// here together reserve with one atomic, and their commands leave as one burst.
template <class Write>
FARPUT_DEVICE Result<u64> reserve(const Monitor& monitor, u32 units, Write write) {
    RingState* ring = monitor.ring;
    const ContextState* state = monitor.state;
    return Lanes::together(address_of(ring) + units, [&](Lanes lanes) {
        const u32 all = units * lanes.size();
        // These are tested only after the atomic, so that all four share one trip to the cache.
        const u64 read = load_device(&ring->read_index);
        const u64 capacity = load_cached(&ring->memory.capacity);
        const Status known = status_of(load_device(&state->stopped));
        const u64 start = lanes.share(lanes.rank() == 0 ? add_device(&ring->write_index, all) : 0);
        u64 first = start + u64{units} * lanes.rank();
        if (__builtin_expect(!all_of(known == Status::Ok, start + all <= read + capacity), 0)) {
            // Each lane waits for itself. Were the others parked behind a leader that waits, a warp
            // with a second group of lanes in here could hang. The gap that a stop leaves in the
            // ring holds back all that follows, as it should.
            u64 indices[2] = {first, start + all - capacity};
            keep_in_memory(indices);
            const Status room = known == Status::Ok ? wait_for_room(monitor, indices[1]) : known;
            if (room != Status::Ok) {
                return Result<u64>{0, room};
            }
            first = indices[0];
        }
        write(first);
        return Result<u64>{first + units, Status::Ok};
    });
}

// Takes a slot, or gives the token 0.
FARPUT_DEVICE Claim try_slot(const Monitor& monitor, u32 slot) {
    const u64 lock = or_device(monitor.ring->locks + slot, 1);
    const u64 generation = lock >> 1 == LAST_GENERATION ? 1 : (lock >> 1) + 1;
    return {(lock & 1) == 0 ? generation << GENERATION_SHIFT | slot : 0};
}

// Gives a slot back. A reply that is still to come has an old generation, and misleads nobody.
FARPUT_DEVICE void release_slot(const Monitor& monitor, Claim claim) {
    store_device(monitor.ring->locks + claim.slot(), u64{claim.generation()} << 1);
}

// A thread's search for a free slot.
struct SlotSearch {
    Watch watch;
    Claim claim{};
    // The odd factor gives the first threads of neighbouring blocks different slots.
    u32 turn = block_number() * (block_size() | 1) + thread_in_block();

    // Tries one of the `count` slots from number `first` on. `count` is a power of two.
    FARPUT_DEVICE bool try_next(const Monitor& monitor, u32 first, u32 count) {
        claim = try_slot(monitor, first + (turn & (count - 1)));
        return claim.token != 0;
    }

    // Call it after a try that failed. It gives `Ok` if the search may go on.
    FARPUT_DEVICE Status pause(const Monitor& monitor) {
        turn += 33;
        nap(LONGEST_NAP_NS / 4);
        return watch.insist(monitor);
    }
};

// Runs `use` while this thread holds a reply slot. On AMD's GPUs a lane that has a slot cannot go
// on while another spins for one. So each lane tries once, and those that succeed finish and give
// theirs back before the rest try again.
template <class Use> FARPUT_DEVICE Result<u64> with_reply_slot(const Monitor& monitor, Use use) {
    SlotSearch search;
    Result<u64> reply{};
    for (bool done = false; Lanes::any(!done);) {
        if (!done && search.try_next(monitor, 0, REPLY_SLOTS)) {
            reply = use(search.claim);
            release_slot(monitor, search.claim);
            done = true;
        } else if (!done) {
            reply = {0, search.pause(monitor)};
            done = !reply.ok();
        }
    }
    return reply;
}

// Takes a slot that has a staging buffer.
FARPUT_DEVICE Status claim_staging_slot(const Monitor& monitor, Claim& claim) {
    SlotSearch search;
    Status status = Status::Ok;
    while (status == Status::Ok &&
           !search.try_next(monitor, REPLY_SLOTS, global(monitor.ring)->memory.staging_slots)) {
        status = search.pause(monitor);
    }
    claim = search.claim;
    return status;
}

// The pinned buffer that goes with such a slot.
FARPUT_DEVICE u64 staging_of(const Monitor& monitor, Claim claim) {
    return global(monitor.ring)->memory.staging + (claim.slot() - REPLY_SLOTS) * STAGING_BYTES;
}

// Whether all that has been reserved is known to be complete, without a trip across the bus.
FARPUT_DEVICE bool is_complete(const RingState* ring) {
    const u64 end = load_device(&ring->write_index);
    return acquire_device(&ring->completed) >> 1 >= end;
}

} // namespace farput::detail
