// Waiting for peers to change this PE's variables.
#pragma once

#include "scalar.hpp"

namespace farput::detail {

// The state of a wait that did not end within its first quick polls.
struct LongWait {
    Producer producer;
    Subject subject;
    WaitTimer timer;
    // Whether the wait has been reported to the host.
    bool is_recorded;
};

// Whether a PE has dropped its job without finishing it, and nobody has acknowledged that. The wait
// may be for a write that this PE will now never make.
FARPUT_DEVICE bool has_new_drops(const Producer& producer) {
    u64* token = &producer.ring->polling_status;
    if (try_to_poll(token)) {
        if (acquire_host<8>(&producer.proxy()->dropped_pe) != 0) {
            raise_device(&producer.state->drops, acquire_host<8>(&producer.proxy()->drops));
        }
        store_device(token, 0);
    }
    const u64 drops = load_device(&producer.state->drops);
    return drops > load_device(&producer.state->acknowledged_drops) &&
           drops > acquire_host<8>(&producer.report()->acknowledged_drops);
}

// Call it after each poll that found nothing. It gives `Ok` if the wait may go on.
FARPUT_OUTLINED Status keep_waiting(LongWait& wait) {
    const u32 before = wait.timer.periods();
    Status status = wait.timer.check_unrecorded(wait.producer);
    const u32 periods = wait.timer.periods();
    if (status != Status::Ok || periods != before) {
        status = has_new_failures(wait.producer) ? Status::PeerFailed : status;
        if (status == Status::Ok && wait.subject.compare != NO_COMPARE &&
            has_new_drops(wait.producer)) {
            status = Status::PeerFinished;
        }
        // The awaited write may depend on a command in any ring, so check each proxy in turn.
        const auto next = static_cast<u32>(wait.producer.ring->memory.index) + 1;
        wait.producer.use_ring(next == wait.producer.rings() ? 0 : next);
        if (status == Status::Ok && !wait.is_recorded &&
            periods > LONG_WAIT_NS >> WaitTimer::PERIOD_BITS) {
            wait.is_recorded =
                record_wait(wait.producer, wait.subject, wait.timer.start_ns(), Status::Ok);
        } else if (wait.is_recorded && periods / REFRESH_PERIODS != before / REFRESH_PERIODS) {
            refresh_wait(wait.producer, wait.subject, u64{periods} << WaitTimer::PERIOD_BITS);
        }
    }
    wait.timer.pause();
    return status;
}

// Erases the record of the wait. Unless `status` is `Ok`, it records the failure in its place.
FARPUT_OUTLINED Status end_wait(const LongWait& wait, Status status) {
    if (wait.is_recorded) {
        erase_wait(wait.producer);
    }
    if (status != Status::Ok) {
        record_wait(wait.producer, wait.subject, wait.timer.start_ns(), status);
    }
    return status == Status::Timeout ? note_timeout(wait.producer, wait.subject.awaited) : status;
}

// Polls until `ready` returns true, a PE fails or the deadline passes. `ready` updates the
// `Subject` that describes the wait to the host. The clock starts after `quick_polls`.
template <class Ready> FARPUT_DEVICE Status await(Caller caller, u32 quick_polls, Ready ready) {
    FARPUT_ROLLED
    for (; quick_polls > 0; --quick_polls) {
        if (Subject unreported; ready(unreported)) {
            return Status::Ok;
        }
    }
    LongWait wait{producer_of(caller), {}, {}, false};
    // It polls once more after an error: a peer may have written just before it failed.
    for (Status status = Status::Ok;; status = keep_waiting(wait)) {
        const bool done = ready(wait.subject);
        if (done || status != Status::Ok) {
            return done && !wait.is_recorded ? Status::Ok
                                             : end_wait(wait, done ? Status::Ok : status);
        }
    }
}

// Call this after a wait has seen the word at `place` change, to make the peer's earlier puts
// visible. A NIC's writes to device memory can become visible out of order, and a read through the
// NIC flushes them. Not run on hardware.
template <class Path> FARPUT_OUTLINED Status flush_nic_writes(Caller caller, u64 place) {
    Scalar call{producer_of(caller), target_of(caller, place, caller.state->pe), 0, 0, OP_LOAD, {}};
    const Status status = locate(call.producer, call.target, 1, 1);
    return !Path::RINGS || status != Status::Ok || call.target.has(FLAG_ON_HOST | FLAG_DIRECT)
               ? status
               : by_ring<typename Path::Wire, Access::Load>(call).status;
}

FARPUT_DEVICE u64 min_of(u64 one, u64 other) { return one < other ? one : other; }

// One value for all variables, or a pointer to one for each.
template <class T> FARPUT_DEVICE T value_for(Same<T> value, u64 /*index*/) { return value; }
template <class T> FARPUT_DEVICE T value_for(const Same<T>* values, u64 index) {
    return values[index];
}

FARPUT_OUTLINED Result<u64> offset_out_of_line(Caller caller, u64 address, u64 bytes, u32 align) {
    Target own = target_of(caller, address, caller.state->pe);
    const Status status = locate_in_table(producer_of(caller), own, bytes, align);
    return {own.offset, status};
}

// A set of this PE's variables, and the values to compare them with. Each search method returns
// whether its condition is met, and leaves its result in `found`.
template <class Path, class T, class Values> struct Set {
    const Handle& handle;
    const T* variables;
    u64 count;
    Compare compare;
    Values values;
    const int* excluded;
    u64 found;
    // The symmetric offset of the first variable.
    u64 offset = 0;

    static constexpr u32 BATCH = 8;

    // Resumes at index `found`, since the variables before it have already been seen ready.
    FARPUT_DEVICE bool all(Subject& subject) {
        while (found < count && (!includes(found) || is_ready(found, subject))) {
            ++found;
        }
        return found == count;
    }

    // Starts at an index derived from the clock, so that no ready variable is starved.
    FARPUT_DEVICE bool any(Subject& subject) {
        // A 24-bit fraction times a count of at most 40 bits cannot overflow.
        const u64 start = (static_cast<u32>(now_ns()) * 0x9e3779b9U >> 8) * count >> 24;
        u64 included = NO_INDEX;
        u64 first = start / BATCH * BATCH;
        FARPUT_ROLLED
        for (u64 done = 0; done < count; done += BATCH) {
            // These loads are in flight together. The one that is found is read again, to acquire.
            const auto length = static_cast<u32>(min_of(count - first, BATCH));
            // Left to itself, the compiler would compute this address anew for each load.
            const T* batch = at<T>(opaque(address_of(variables + first)));
            u64 seen[BATCH] = {};
            for (u32 nth = 0; nth < BATCH; ++nth) {
                if (nth < length) {
                    seen[nth] = load_host<sizeof(T)>(batch + nth);
                }
            }
            // A bit for each variable of the batch.
            u32 counted = 0;
            u32 ready = 0;
            for (u32 nth = 0; nth < BATCH; ++nth) {
                if (nth < length && includes(first + nth)) {
                    const T value = value_for<T>(values, first + nth);
                    counted |= 1U << nth;
                    ready |= holds(from_bits<T>(seen[nth]), compare, value) ? 1U << nth : 0;
                }
            }
            if (ready != 0) {
                const u32 from_start = ready & ~0U << start % BATCH;
                found = first + lowest_bit(from_start != 0 ? from_start : ready);
                if (is_ready(found, subject)) {
                    return true;
                }
            }
            included = counted != 0 ? first + lowest_bit(counted) : included;
            first = first + BATCH < count ? first + BATCH : 0;
        }
        found = included != NO_INDEX && is_ready(included, subject) ? included : NO_INDEX;
        return included == NO_INDEX || found != NO_INDEX;
    }

    template <class Index> FARPUT_DEVICE bool some(Subject& subject, Index* indices) {
        bool empty = true;
        found = 0;
        for (u64 index = 0; index < count; ++index) {
            empty = empty && !includes(index);
            if (includes(index) && is_ready(index, subject)) {
                indices[found++] = static_cast<Index>(index);
            }
        }
        return empty || found != 0;
    }

    // Runs `search` once, or if `Waits` until it succeeds. The result's value says whether it did.
    template <bool Waits, class Search> FARPUT_DEVICE Result<bool> run(Search search) {
        if (!accepts<Path>(handle)) {
            return {false, Status::WrongVersion};
        }
        const u64 bytes = array_bytes(count, sizeof(T));
        const bool inside = in_heap(handle, variables, bytes, sizeof(T));
        offset = place_of(handle, variables, true);
        if (__builtin_expect(!inside, 0)) {
            const Result<u64> located =
                offset_out_of_line(caller_of(handle), address_of(variables), bytes, sizeof(T));
            if (!located.ok()) {
                return {false, located.status};
            }
            offset = located.value;
        }
        Status status = Status::Ok;
        if constexpr (Waits) {
            // `known` is tested only after the wait, so that its load overlaps the first poll.
            const Status known = known_stop(at<ContextState>(handle.state));
            // A poll of host memory or of a large set may take long, and the deadline must hold.
            const bool quick = all_of(inside, has(handle, FLAG_DIRECT), count <= 64);
            status = await(caller_of(handle), quick ? QUICK_POLLS : 1, search);
            status = status == Status::Ok ? known : status;
        } else if (Subject unreported; !search(unreported)) {
            return {false, Status::Ok};
        }
        if (status == Status::Ok && count != 0 &&
            !all_of(inside, has(handle, FLAG_ON_HOST | FLAG_DIRECT))) {
            status = flush_nic_writes<Path>(caller_of(handle), address_of(variables));
        }
        return {status == Status::Ok, status};
    }

    FARPUT_DEVICE bool includes(u64 index) const {
        return excluded == nullptr || excluded[index] == 0;
    }

    FARPUT_DEVICE bool is_ready(u64 index, Subject& subject) const {
        const T value = value_for<T>(values, index);
        const u64 seen = acquire_host<sizeof(T)>(variables + index);
        subject = {offset + index * sizeof(T), static_cast<u64>(compare) + 1, to_word(value), seen};
        return holds(from_bits<T>(seen), compare, value);
    }
};

} // namespace farput::detail
