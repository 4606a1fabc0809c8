// How a kernel waits for its proxy without saturating the bus with polls.
#pragma once

#include "watch.hpp"

namespace farput::detail {

constexpr u32 LONGEST_NAP_NS = 16000;

// Waits until the proxy's read index has reached `needed`. One of the threads near the front polls
// the host, and the rest sleep for about as long as the proxy needs to reach them. No fence is
// needed, because cells are written only after a read index that frees them has been seen.
FARPUT_DEVICE Status wait_for_room(const Producer& producer, const u64& needed) {
    for (WaitTimer timer;;) {
        const u64 read = load_device(&producer.ring->read_index);
        if (read >= needed) {
            return Status::Ok;
        }
        const u32 missing =
            needed - read < LONGEST_NAP_NS ? static_cast<u32>(needed - read) : LONGEST_NAP_NS;
        // The reservation cannot be undone, so giving up stops the context.
        const Status status = timer.check_or_stop(producer);
        if (status != Status::Ok) {
            return status;
        }
        if (missing <= 2048 && try_to_poll(&producer.ring->polling_read)) {
            const auto* descriptor = at<QueueDesc>(global(producer.ring)->memory.descriptor);
            const u64 newer = acquire_host<8>(&descriptor->read_index);
            raise_device(&producer.ring->read_index, newer);
            store_device(&producer.ring->polling_read, 0);
            timer.pause();
        } else {
            sleep_ns(256 + missing);
        }
    }
}

// Why the proxy has set the alarm bit of `completed`, or `Ok` if all of that has been acknowledged.
FARPUT_OUTLINED Status cause_of_alarm(const Producer& producer) {
    fetch_proxy_status(producer);
    const Status cause = stopped(producer);
    if (cause != Status::Ok || has_new_failures(producer)) {
        return cause != Status::Ok ? cause : Status::PeerFailed;
    }
    const u64 losses = acquire_host<8>(&producer.proxy()->losses);
    const bool lost = losses > load_device(&producer.ring->acknowledged_losses) &&
                      losses > acquire_host<8>(producer.report()->acknowledged_losses +
                                               producer.ring->memory.index);
    return lost ? Status::PeerFailed : Status::Ok;
}

// The state of a wait for a ring's commands to complete.
struct Completion {
    // The index below which all must be complete.
    u64 end;
    // The latest copy of the proxy's `completed` word.
    u64 completed;
    // Whether other threads may be waiting too, or should learn what this one reads.
    bool crowded;
};

FARPUT_DEVICE Status poll_for_completion(const Producer& producer, Completion& wait) {
    for (WaitTimer timer; wait.completed >> 1 < wait.end; wait.crowded = true) {
        // A thread that seems to be alone takes the polling token with a store, which saves an
        // atomic.
        if (!wait.crowded || try_to_poll(&producer.ring->polling_completed)) {
            store_device(&producer.ring->polling_completed, 1);
            wait.completed = acquire_host<8>(&producer.proxy()->completed);
            if (wait.crowded || (wait.completed & 1) != 0) {
                // Orders the proxy's writes, which this thread has acquired, before the copy, for
                // the threads that read it. A thread that is alone skips both.
                fence_device();
                raise_device(&producer.ring->completed, wait.completed);
            }
            store_device(&producer.ring->polling_completed, 0);
        } else {
            sleep_ns(500);
            wait.completed = acquire_device(&producer.ring->completed);
        }
        if (wait.completed >> 1 < wait.end) {
            const Status status = timer.check(producer);
            if (status != Status::Ok) {
                return status;
            }
            timer.pause();
        }
    }
    return Status::Ok;
}

} // namespace farput::detail
