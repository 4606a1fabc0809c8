// The kernel's side of one queue pair: reserving entries, ringing the doorbell, and polling.
#pragma once

#include "mlx5_entry.hpp"
#include "waits.hpp"

namespace farput::detail::mlx5 {

// The doorbell is rung at least once per this many entries. A queue holds this many plus the
// largest reservation, so a reservation never waits for entries that only its own doorbell would
// start.
constexpr u64 MOST_UNRUNG = 64;
static_assert(MOST_UNRUNG + 2ULL * 64 + 2 <= MLX5_SMALLEST_WINDOW);

// What posting needs of a context.
struct Pair {
    Producer producer;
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
// and nothing succeeds after a failure, so one read across the bus can complete many entries.
FARPUT_DEVICE u64 poll_completions(const Producer& producer, Mlx5Queue* queue, u64 completed) {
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
            // The host reads the same completion, and reports the cause of the failure.
            const Status cause = status_of(acquire_host<8>(at<u64>(queue->verdict)));
            if (cause == Status::Stopped) {
                mark_stopped(producer, cause);
            } else if (cause != Status::Ok) {
                // Fetches the PE's failure, so that it is acknowledged along with the lost entries.
                fetch_proxy_status(producer);
            }
            store_device(&queue->broken, static_cast<u64>(cause));
        }
    }
    return completed;
}

// Polls for all threads, unless another is doing so. Returns whether this one did.
FARPUT_DEVICE bool try_to_poll_completions(const Producer& producer, Mlx5Queue* queue) {
    u64* word = &queue->completed;
    if (Lanes::with(reinterpret_cast<u64>(word)).rank() != 0 || (load_device(word) & 1) != 0 ||
        (or_device(word, 1) & 1) != 0) {
        return false;
    }
    const u64 completed = poll_completions(producer, queue, completed_of(queue));
    // Orders the NIC's writes, which this thread has acquired, and the record before the count, for
    // the threads that read it.
    fence_device();
    store_device(word, completed << 1);
    return true;
}

// Waits until the entries below `end` are complete. Set `stops_on_timeout` if the caller holds a
// place in the queue or has given the NIC a buffer: a timeout then stops the context.
FARPUT_OUTLINED Status wait_for_entries(const Producer& producer, Mlx5Queue* queue, u64 end,
                                        bool stops_on_timeout) {
    for (WaitTimer timer;;) {
        Status status = broken(queue);
        const u64 completed = completed_of(queue);
        if (completed >= end) {
            return Status::Ok;
        }
        if (status == Status::Ok) {
            status = stops_on_timeout ? timer.check_or_stop(producer) : timer.check(producer);
        }
        if (status == Status::Timeout && !stops_on_timeout) {
            return note_timeout(producer, AWAITED_PROXY);
        }
        if (status != Status::Ok) {
            return status;
        }
        const u64 missing = end - completed;
        if (missing <= queue->window && try_to_poll_completions(producer, queue)) {
            timer.pause();
        } else {
            sleep_ns(missing < LONGEST_NAP_NS / 4 ? 256 + 4 * static_cast<u32>(missing)
                                                  : LONGEST_NAP_NS);
        }
    }
}

// Waits until all entries below `first` are written.
FARPUT_OUTLINED Status wait_for_turn(const Producer& producer, const Mlx5Queue* queue, u64 first) {
    for (WaitTimer timer; acquire_device(&queue->published) < first; timer.pause()) {
        const Status cause = status_of(load_device(&queue->broken));
        const Status status = cause != Status::Ok ? cause : timer.check_or_stop(producer);
        if (status != Status::Ok) {
            return status;
        }
    }
    return Status::Ok;
}

// Publishes the entries from `first` to `end`, and lets the next reservation proceed. `control` is
// the last entry's first word. Ringing the doorbell costs two fences and blocks other publishers,
// so it is left to the next reservation if there is one.
FARPUT_DEVICE void publish(Mlx5Queue* queue, u64 first, u64 end, u64 control) {
    if (load_device(&queue->reserved) == end || first / MOST_UNRUNG != end / MOST_UNRUNG) {
        const u64 rung = load_device(&queue->doorbells);
        store_device(&queue->doorbells, rung + 1);
        store_host<4>(at<u32>(queue->send_record), record(end, 16));
        // Orders the record, and all earlier entries and doorbells, before this one, for the NIC.
        fence_system();
        store_host<8>(at<u64>(queue->doorbell + rung % 2 * queue->doorbell_step), control);
        // Orders the doorbell before the next turn, for the thread that takes it.
        fence_device();
    }
    store_device(&queue->published, end);
}

// The address of a result word. Word 0 receives the results that nobody reads.
FARPUT_DEVICE Keyed result(const Pair& pair, u64 word) {
    return {pair.table->results_address + 8 * word, pair.table->results_key};
}

// Posts `count` entries: one, or a put and its signal. Returns the index after them. Converged
// lanes that post to the same pair reserve with one atomic, and ring the doorbell at most once. All
// their first entries come before all their second ones.
//
// The NIC's fence flag delays an entry until earlier reads and atomics have completed. With
// adaptive routing the entry could still overtake earlier writes, so a read is posted first, which
// the target executes after those writes. That is done after a fence, and between a put and a
// signal that sets.
FARPUT_OUTLINED Result<u64> post(const Pair& pair, u32 count, const Entry* entries) {
    const Producer& producer = pair.producer;
    Mlx5Queue* queue = pair.queue;
    const bool reorders = pair.table->reorders_writes != 0;
    const u32 reads_between = reorders && count == 2 && entries[1].opcode == MLX5_WRITE ? 1 : 0;
    const u64 kind = reinterpret_cast<u64>(queue) + count + reads_between;
    return Lanes::together(kind, [&](Lanes lanes) {
        // Makes the first lane see the fences that any of them has seen.
        lanes.sync();
        const u64 fences = acquire_device(&pair.table->fences);
        const u64 due = lanes.share(fences > acquire_device(&queue->fences_obeyed) ? fences : 0);
        const auto is_busy = [&] { return completed_of(queue) < load_device(&queue->reserved); };
        const u64 reads_first = due != 0 && reorders ? lanes.share(is_busy() ? 1 : 0) : 0;
        const u64 stride = lanes.size() + reads_between;
        const u64 all = reads_first + static_cast<u64>(count) * lanes.size() + reads_between;
        const u64 first = lanes.share(lanes.rank() == 0 ? add_device(&queue->reserved, all) : 0);
        const u64 own = first + reads_first + lanes.rank();
        const u64 end = own + (count - 1) * stride + 1;
        const auto write = [&](const Entry& entry, u64 index, bool fenced) {
            u64* slot = at<u64>(queue->entries) + 8 * (index & (queue->slots - 1));
            entry.write(slot, index, queue->number, fenced);
        };
        Status status = stopped(producer);
        status = status == Status::Ok ? status_of(load_device(&queue->broken)) : status;
        // Each lane waits for itself, here and below: if one lane waited for the others, the warp
        // could deadlock.
        if (status == Status::Ok && first + all > completed_of(queue) + queue->window) {
            status = wait_for_entries(producer, queue, first + all - queue->window, true);
        }
        if (status == Status::Ok) {
            FARPUT_ROLLED
            for (u32 nth = 0; nth < count; ++nth) {
                const u64 index = own + nth * stride;
                const bool leads = lanes.rank() == 0;
                if (leads && (nth == 0 ? reads_first : reads_between) != 0) {
                    write(copy_entry(MLX5_READ, entries[nth].remote, result(pair, 0), 1), index - 1,
                          false);
                }
                write(entries[nth], index, leads && (nth == 0 ? due : reads_between) != 0);
            }
            // Orders the entries, and the data that they name, before any doorbell, for the NIC.
            fence_system();
            status = wait_for_turn(producer, queue, first);
        }
        lanes.sync();
        if (!lanes.vote(status != Status::Ok) && end == first + all) {
            if (due != 0) {
                raise_device(&queue->fences_obeyed, due);
            }
            publish(queue, first, end, entries[count - 1].control(end - 1, queue->number));
        }
        return Result<u64>{end, status};
    });
}

} // namespace farput::detail::mlx5
