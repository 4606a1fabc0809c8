// How a kernel waits for its proxy without choking the bus with polls.
#pragma once

#include "watch.hpp"

// How many GPU cycles a thread lets pass between writing a command and its first poll for the
// answer. A poll that overtakes the proxy costs a whole second trip across the bus.
#ifndef FARPUT_FIRST_POLL_CYCLES
#define FARPUT_FIRST_POLL_CYCLES 700
#endif

namespace farput::detail {

constexpr u32 LONGEST_NAP_NS = 16000;

// A reply slot that this thread holds, as the token that names it to the proxy.
struct Claim {
    u64 token;

    FARPUT_DEVICE u64 slot() const { return token & ((1ULL << GENERATION_SHIFT) - 1); }
    FARPUT_DEVICE u64 generation() const { return token >> GENERATION_SHIFT; }
};

// Waits until the proxy's read index has reached `needed`. One of the threads next in line polls
// the host, and the rest sleep for about as long as the proxy needs to reach them. Cells are
// written only after a read index that frees them has been seen, which needs no fence.
FARPUT_OUTLINED Status wait_for_room(Monitor monitor, const QueueDesc* descriptor, u64 needed) {
    RingState* state = monitor.ring;
    for (Watch watch;;) {
        const u64 read = load_device(&state->read_index);
        if (read >= needed) {
            return Status::Ok;
        }
        // The reservation cannot be undone, so giving up stops the context.
        const Status status = watch.insist(monitor);
        if (status != Status::Ok) {
            return status;
        }
        const u64 missing = needed - read;
        if (missing <= 2048 && try_to_poll(&state->polling_read)) {
            raise_device(&state->read_index, acquire_host<8>(&descriptor->read_index));
            store_device(&state->polling_read, 0);
            watch.pause();
        } else {
            nap(missing < LONGEST_NAP_NS ? 256 + static_cast<u32>(missing) : LONGEST_NAP_NS);
        }
    }
}

// Takes a slot, or gives the token 0. Its lock holds twice its last generation, plus 1 while held.
FARPUT_DEVICE Claim try_slot(u64* locks, u64 slot) {
    const u64 lock = or_device(locks + slot, 1);
    const u64 generation = lock >> 1 == LAST_GENERATION ? 1 : (lock >> 1) + 1;
    return {(lock & 1) == 0 ? generation << GENERATION_SHIFT | slot : 0};
}

// Takes one of `count` slots from number `first` on, after `turn` has failed. `count` is a power of
// two.
FARPUT_OUTLINED Result<Claim> wait_for_slot(Monitor monitor, u64* locks, u32 first, u32 count,
                                            u32 turn) {
    for (Watch watch;;) {
        const Status status = watch.insist(monitor);
        if (status != Status::Ok) {
            return {{}, status};
        }
        nap(LONGEST_NAP_NS / 4);
        turn += 33;
        const Claim claim = try_slot(locks, first + (turn & (count - 1)));
        if (claim.token != 0) {
            return {claim, Status::Ok};
        }
    }
}

FARPUT_OUTLINED Result<u64> wait_for_reply(Monitor monitor, const u64* reply, u64 generation) {
    linger(FARPUT_FIRST_POLL_CYCLES);
    Status status = Status::Ok;
    for (Watch watch; status == Status::Ok; status = watch.insist(monitor)) {
        u64 low = 0;
        u64 high = 0;
        acquire_pair(reply, low, high);
        const u64 tag = low >> REPLY_GENERATION_SHIFT;
        if ((tag & LAST_GENERATION) == generation && high >> REPLY_GENERATION_SHIFT == tag) {
            return {high << 32 | static_cast<u32>(low), status_of(low >> REPLY_STATUS_SHIFT)};
        }
        watch.pause();
    }
    return {0, status};
}

// What the proxy has raised its alarm for, if that still matters.
FARPUT_DEVICE Status alarm(Monitor monitor) {
    fetch_news(monitor);
    const Status cause = stopped(monitor);
    const bool lost =
        acquire_host<8>(&monitor.proxy()->losses) > load_device(&monitor.ring->acknowledged_losses);
    return cause == Status::Ok && (lost || has_new_failures(monitor)) ? Status::PeerFailed : cause;
}

// Waits until all below `end` is complete.
FARPUT_OUTLINED Status wait_for_completion(Monitor monitor, const RingStatus* proxy, u64 end,
                                           u64 completed, bool crowded) {
    u64* token = &monitor.ring->polling_completed;
    for (Watch watch; completed >> 1 < end; crowded = true) {
        // A thread that seems to be alone takes the token without asking, which saves an atomic.
        if (!crowded || try_to_poll(token)) {
            store_device(token, 1);
            completed = acquire_host<8>(&proxy->completed);
            if (crowded || (completed & 1) != 0) {
                // Orders the proxy's writes, which this thread has acquired, before the copy, for
                // the threads that read it. One that is alone saves the time.
                fence_device();
                raise_device(&monitor.ring->completed, completed);
            }
            store_device(token, 0);
        } else {
            nap(500);
            completed = acquire_device(&monitor.ring->completed);
        }
        if (completed >> 1 < end) {
            const Status status = watch.check(monitor);
            if (status != Status::Ok) {
                return status == Status::Timeout ? note_timeout(monitor, AWAITED_PROXY) : status;
            }
            watch.pause();
        }
    }
    return (completed & 1) == 0 ? Status::Ok : alarm(monitor);
}

} // namespace farput::detail
