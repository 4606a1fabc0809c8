// Waiting for peers to change this PE's variables.
#pragma once

#include "strided.hpp"

namespace farput::detail {

// Polls until `ready` says so, a PE fails or the deadline passes. `ready` is given what the host is
// told of the wait, to keep that up to date.
template <class Ready> FARPUT_DEVICE Status await(const Handle& handle, Ready ready) {
    Subject subject{};
    if (ready(subject)) {
        return Status::Ok;
    }
    const Monitor monitor = monitor_of(handle);
    Watch watch;
    Status status = Status::Ok;
    bool shown = false;
    bool done = false;
    // It reads once more after bad news: a peer may have written just before it failed.
    for (u32 looks = 0; !done && status == Status::Ok; done = ready(subject)) {
        if (watch.is_due(monitor)) {
            // The answer may depend on a command in any ring, so each proxy is asked in turn.
            status = watch.look(monitor_of(handle, looks++ % static_cast<u32>(handle.rings)));
            status = has_new_failures(monitor) ? Status::PeerFailed : status;
            if (!shown && watch.waited_ns() >= LONG_WAIT_NS) {
                shown = record_wait(monitor, subject, watch.waited_ns(), Status::Ok);
            }
        }
        watch.pause();
    }
    if (shown) {
        erase_wait(monitor);
    }
    if (done) {
        return Status::Ok;
    }
    record_wait(monitor, subject, watch.waited_ns(), status);
    return status == Status::Timeout ? note_timeout(monitor, subject.awaited) : status;
}

// Makes all that a peer put before the word `own` visible, once that has been seen. A NIC's earlier
// writes to device memory may show later, and a read through the NIC pushes them in. Not run on
// hardware.
FARPUT_DEVICE Status settle_arrivals(const Handle& handle, const Target& own) {
    return has(handle, FLAG_HOST_HEAP | FLAG_DEVICE_PEERS) ? Status::Ok
                                                           : load_by_proxy<1>(handle, own).status;
}

// One value for all variables, or a pointer to one for each.
template <class T> FARPUT_DEVICE T value_for(Same<T> value, u64 /*index*/) { return value; }
template <class T> FARPUT_DEVICE T value_for(const Same<T>* values, u64 index) {
    return values[index];
}

// Some of this PE's variables, and what each is to be compared with. Each search says whether it is
// over, and leaves what it has found in `found`.
template <class T, class Values> struct Set {
    const Handle& handle;
    const T* variables;
    u64 count;
    Compare compare;
    Values values;
    const int* excluded;
    u64 found;

    // Goes on from the variable `found`.
    FARPUT_DEVICE bool all(Subject& subject) {
        while (found < count && (!includes(found) || is_ready(found, subject))) {
            ++found;
        }
        return found == count;
    }

    // It starts wherever the clock says, so that no ready variable is passed over for ever.
    FARPUT_DEVICE bool any(Subject& subject) {
        const u64 start = count == 0 ? 0 : (now_ns() * 0x9e3779b97f4a7c15ULL >> 24) % count;
        bool empty = true;
        for (u64 nth = 0; nth < count; ++nth) {
            found = start + nth < count ? start + nth : start + nth - count;
            empty = empty && !includes(found);
            if (includes(found) && is_ready(found, subject)) {
                return true;
            }
        }
        found = NO_INDEX;
        return empty;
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

    // Makes `search` once, or until it is over if `Waits`. Its value says whether it is.
    template <bool Waits, class Search> FARPUT_DEVICE Result<bool> run(Search search) const {
        const Target own = locate(handle, variables, extent(count, 1, sizeof(T)), sizeof(T),
                                  static_cast<int>(handle.pe));
        Status status = own.status;
        bool over = status == Status::Ok;
        if constexpr (Waits) {
            status = over ? await(handle, search) : status;
        } else {
            Subject untold{};
            over = over && search(untold);
        }
        status = over && status == Status::Ok ? settle_arrivals(handle, own) : status;
        return {over && status == Status::Ok, status};
    }

    FARPUT_DEVICE bool includes(u64 index) const {
        return excluded == nullptr || excluded[index] == 0;
    }

    FARPUT_DEVICE bool is_ready(u64 index, Subject& subject) const {
        const T value = value_for<T>(values, index);
        subject = {handle.heap_offset + (reinterpret_cast<u64>(variables + index) - handle.heap),
                   static_cast<u64>(compare) + 1, to_word(value),
                   acquire_host<sizeof(T)>(variables + index)};
        return holds(from_bits<T>(subject.seen), compare, value);
    }
};

} // namespace farput::detail
