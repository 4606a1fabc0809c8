// The kernel's side of one queue pair: reserving entries, ringing the doorbell, and polling.
#pragma once

#include "mlx5_entry.hpp"
#include "waits.hpp"

namespace farput::detail::mlx5 {

// A warp may reserve two entries for each of 64 lanes at once.
static_assert(2ULL * 64 <= MLX5_SMALLEST_WINDOW);

// What posting needs of the handle.
struct Pair {
    Monitor monitor;
    const Mlx5Table* table;
    Mlx5Queue* queue;
};

FARPUT_DEVICE u64 completed_of(const Mlx5Queue* queue) {
    return acquire_device(&queue->completed) >> 1;
}

// Why the pair has stopped, if it has. No more of its entries complete after that.
FARPUT_DEVICE Status broken(const Mlx5Queue* queue) {
    return status_of(acquire_device(&queue->broken));
}

// Returns how many entries are complete, given that `completed` were. A pair completes in order,
// and nothing succeeds after a failure, so one read across the bus can speak for many entries.
FARPUT_DEVICE u64 reap(Monitor monitor, Mlx5Queue* queue, u64 completed) {
    const u64 slots = queue->completion_slots;
    for (u64 ahead = load_device(&queue->published) - completed; ahead > 0; ahead /= 2) {
        const u64 index = completed + ahead - 1;
        const u64* slot = at<u64>(queue->completions) + 8 * (index & (slots - 1));
        const Outcome outcome = outcome_of(acquire_host<8>(slot + 7), index, slots);
        if (outcome == Outcome::Done) {
            store_host<4>(at<u32>(queue->completion_record), record(index + 1, 24));
            return index + 1;
        }
        if (outcome == Outcome::Failed && ahead == 1) {
            // The host reads the same completion, and says whose fault it is.
            const Status cause = status_of(acquire_host<8>(at<u64>(queue->verdict)));
            if (cause == Status::Stopped) {
                mark_stopped(monitor, cause);
            } else if (cause != Status::Ok) {
                // So that acknowledging the lost entries acknowledges their PE's failure too.
                fetch_news(monitor);
            }
            store_device(&queue->broken, static_cast<u64>(cause));
        }
    }
    return completed;
}

// Polls for all threads, unless another is doing so. Returns whether this one did.
FARPUT_DEVICE bool try_to_reap(Monitor monitor, Mlx5Queue* queue) {
    u64* word = &queue->completed;
    if (Lanes::with(reinterpret_cast<u64>(word)).rank() != 0 || (load_device(word) & 1) != 0 ||
        (or_device(word, 1) & 1) != 0) {
        return false;
    }
    const u64 completed = reap(monitor, queue, completed_of(queue));
    // Orders the NIC's writes, which this thread has acquired, and the record before the count, for
    // the threads that read it.
    fence_device();
    store_device(word, completed << 1);
    return true;
}

// Waits until the entries below `end` are complete. One who `insists` holds a place in the queue
// or has lent the NIC a buffer, so giving up stops the context.
FARPUT_OUTLINED Status wait_for_entries(Monitor monitor, Mlx5Queue* queue, u64 end, bool insists) {
    for (Watch watch;;) {
        Status status = broken(queue);
        const u64 completed = completed_of(queue);
        if (completed >= end) {
            return Status::Ok;
        }
        if (status == Status::Ok) {
            status = insists ? watch.insist(monitor) : watch.check(monitor);
        }
        if (status == Status::Timeout && !insists) {
            return note_timeout(monitor, AWAITED_PROXY);
        }
        if (status != Status::Ok) {
            return status;
        }
        const u64 missing = end - completed;
        if (missing <= queue->window && try_to_reap(monitor, queue)) {
            watch.pause();
        } else {
            nap(missing < LONGEST_NAP_NS / 4 ? 256 + 4 * static_cast<u32>(missing)
                                             : LONGEST_NAP_NS);
        }
    }
}

FARPUT_DEVICE u64* mark_of(const Mlx5Queue* queue, u64 index) {
    return at<u64>(load_constant_if(true, &queue->marks)) +
           (index & (load_constant_if(true, &queue->slots) - 1));
}

// Rings for the entries below `end`, and for those behind them that are written already. Ringing
// takes two fences, during which nobody else can, so it pays to take many along.
FARPUT_DEVICE void ring(Mlx5Queue* queue, u64 end) {
    constexpr u32 AT_ONCE = 16;
    constexpr u64 MOST_TAKEN = 256;
    const u64 rung = load_device(&queue->doorbells);
    u64 control = 0;
    u64 next = end - 1;
    for (bool goes_on = true; goes_on && next < end + MOST_TAKEN;) {
        u64 marks[AT_ONCE];
        for (u32 nth = 0; nth < AT_ONCE; ++nth) {
            marks[nth] = load_device(mark_of(queue, next + nth));
        }
        for (const u64 mark : marks) {
            goes_on = goes_on && begins_entry(mark, next);
            control = goes_on ? mark : control;
            next += goes_on ? 1 : 0;
        }
    }
    store_device(&queue->doorbells, rung + 1);
    store_host<4>(at<u32>(queue->send_record), record(next, 16));
    // Orders the record, the marked entries and earlier doorbells before this one, for the NIC.
    fence_system();
    store_host<8>(at<u64>(queue->doorbell + rung % 2 * queue->doorbell_step), control);
    // Orders the doorbell before the count, for the thread that rings next.
    fence_device();
    store_device(&queue->published, next);
}

// Waits until the NIC has been told of this thread's `count` entries from `own` on. It is for the
// thread with the first entry that it has not been told of to ring. Its warp's entries end at
// `end`.
FARPUT_DEVICE Status publish(const Pair& pair, u64 own, u32 count, u64 end) {
    Status status = Status::Ok;
    bool done = false;
    // Lanes in lockstep stay in the loop together, so that the one whose turn it is can ring.
    for (Watch watch; Lanes::any(!done);) {
        const u64 published = acquire_device(&pair.queue->published);
        if (done || published >= own + count) {
            done = true;
        } else if (published >= own) {
            ring(pair.queue, end);
            done = true;
        } else {
            status = status_of(load_device(&pair.queue->broken));
            status = status == Status::Ok ? watch.insist(pair.monitor) : status;
            done = status != Status::Ok;
            watch.pause();
        }
    }
    return status;
}

// Writes and marks `count` entries from `own` on.
FARPUT_DEVICE void write(const Mlx5Queue* queue, u64 own, u32 count, const Entry* entries,
                         bool fenced) {
    FARPUT_ROLLED
    for (u32 nth = 0; nth < count; ++nth) {
        u64* slot = at<u64>(queue->entries) + 8 * ((own + nth) & (queue->slots - 1));
        entries[nth].write(slot, own + nth, queue->number, fenced && nth == 0);
    }
    // Orders the entries, and the data that they name, before the marks and so before any doorbell,
    // for the NIC.
    fence_system();
    FARPUT_ROLLED
    for (u32 nth = 0; nth < count; ++nth) {
        store_device(mark_of(queue, own + nth), entries[nth].control(own + nth, queue->number));
    }
}

// Posts `count` entries, 1 or 2, and returns the index after them. The lanes that are here together
// for one pair reserve with one atomic, and ring at most once.
FARPUT_OUTLINED Result<u64> post(Pair pair, u32 count, const Entry* entries) {
    Mlx5Queue* queue = pair.queue;
    return Lanes::together(reinterpret_cast<u64>(queue) + count, [&](Lanes lanes) {
        const u64 all = static_cast<u64>(count) * lanes.size();
        // Makes the first lane see the fences that any of them has seen.
        lanes.sync();
        const u64 fences = acquire_device(&pair.table->fences);
        const bool fenced = lanes.rank() == 0 && fences > acquire_device(&queue->obeyed);
        const u64 first = lanes.share(lanes.rank() == 0 ? add_device(&queue->reserved, all) : 0);
        const u64 own = first + static_cast<u64>(count) * lanes.rank();
        Status status = stopped(pair.monitor);
        status = status == Status::Ok ? status_of(load_device(&queue->broken)) : status;
        // Each lane waits for itself, here and below: none is parked behind a leader that waits.
        if (status == Status::Ok && first + all > completed_of(queue) + queue->window) {
            status = wait_for_entries(pair.monitor, queue, first + all - queue->window, true);
        }
        if (status == Status::Ok) {
            write(queue, own, count, entries, fenced);
            if (fenced) {
                raise_device(&queue->obeyed, fences);
            }
        }
        // Makes each lane see the others' marks. The gap that a failure leaves holds back all that
        // follows, as it should, and whatever waits for that will find the same cause.
        lanes.sync();
        if (!lanes.vote(status != Status::Ok)) {
            status = publish(pair, own, count, first + all);
        }
        return Result<u64>{own + count, status};
    });
}

} // namespace farput::detail::mlx5
