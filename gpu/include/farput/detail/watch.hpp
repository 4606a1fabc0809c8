// Errors and deadlines: what a kernel records for the host, and what ends its waits.
#pragma once

#include "../values.hpp"

namespace farput::detail {

template <class T> FARPUT_DEVICE T* at(u64 address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the handle holds addresses
    return reinterpret_cast<T*>(address);
}

FARPUT_DEVICE Status status_of(u64 code) { return static_cast<Status>(code); }

// A kernel that is built with FARPUT_DIRECT_ONLY has no code for the proxy path, and so needs fewer
// registers. It refuses a handle unless GPUs have mapped every heap.
#ifdef FARPUT_DIRECT_ONLY
constexpr bool DIRECT_ONLY = true;
#else
constexpr bool DIRECT_ONLY = false;
#endif

// Whether any of these flags is set.
FARPUT_DEVICE bool has(const Handle& handle, u64 flags) {
    constexpr u64 PATH = FLAG_HOST_HEAP | FLAG_DEVICE_PEERS | FLAG_EAGER;
    return ((DIRECT_ONLY ? (handle.flags & ~PATH) | FLAG_DEVICE_PEERS : handle.flags) & flags) != 0;
}

// What a wait needs of the handle, to see bad news and to give it. Every register that a callee
// uses adds to its caller's, so the rest is read from the stored handle when it is needed.
struct Monitor {
    ContextState* state;
    RingState* ring;
    u64 timeout_ns;

    FARPUT_DEVICE const Handle& stored() const {
        return *reinterpret_cast<const Handle*>(state->handle);
    }
    FARPUT_DEVICE Report* report() const { return at<Report>(stored().report); }
    FARPUT_DEVICE const RingStatus* proxy() const {
        return at<RingStatus>(stored().statuses) +
               static_cast<u32>(ring - at<RingState>(stored().ring_states));
    }
};

FARPUT_DEVICE Monitor monitor_of(const Handle& handle, u64 ring = 0) {
    return {at<ContextState>(handle.state), at<RingState>(handle.ring_states) + ring,
            handle.timeout_ns};
}

template <class Body>
FARPUT_OUTLINED auto call_with_handle(const ContextState* state, u64 timeout_ns, u32 choices,
                                      Body body) {
    Handle room;
    Handle& handle = *in_memory(&room);
    FARPUT_ROLLED
    for (u32 nth = 0; nth < sizeof(Handle) / sizeof(Wide); ++nth) {
        const Wide piece = reinterpret_cast<const Wide*>(state->handle)[nth];
        copy_bits(reinterpret_cast<u64*>(&handle) + 2ULL * nth, &piece, sizeof piece);
    }
    handle.timeout_ns = timeout_ns;
    handle.flags = choices & 0xffff;
    handle.only_ring = choices >> 16;
    return body(handle);
}

// Calls `body` with the handle, out of line. It is for long paths that take microseconds anyway.
template <class Body> FARPUT_DEVICE auto aside(const Handle& handle, Body body) {
    return call_with_handle(at<ContextState>(handle.state), handle.timeout_ns,
                            static_cast<u32>(handle.only_ring << 16 | handle.flags), body);
}

// The ring format that this kernel produces, where a version has it.
#ifdef FARPUT_REVERSE_OFFLOAD
constexpr u64 FORMAT_TAG = 1ULL << 32;
#else
constexpr u64 FORMAT_TAG = 0;
#endif

// Of another version's handle, only the first two words and the report's first can be trusted.
FARPUT_DEVICE bool has_this_layout(const Handle& handle) {
    return all_of(handle.version == (FORMAT_TAG | OLDEST_LAYOUT), handle.newest >= LAYOUT_VERSION);
}

FARPUT_DEVICE bool suits_kernel(const Handle& handle) {
    return all_of(has_this_layout(handle), !DIRECT_ONLY || (handle.flags & FLAG_DEVICE_PEERS) != 0);
}

// The opposite, which also tells the host what this kernel needs.
FARPUT_DEVICE bool has_other_version(const Handle& handle) {
    if (!suits_kernel(handle) && handle.report != 0) {
        store_host<8>(&at<Report>(handle.report)->header_version,
                      has_this_layout(handle) ? NEEDS_DIRECT : FORMAT_TAG | LAYOUT_VERSION);
    }
    return !suits_kernel(handle);
}

// Makes every thread's waits end. Returns whether this is the first time.
FARPUT_DEVICE bool mark_stopped(Monitor monitor, Status cause) {
    const bool first = or_device(&monitor.state->stopping, 1) == 0;
    // A later one must not go on before the first has stored its cause.
    if (first || load_device(&monitor.state->stopped) == 0) {
        store_device(&monitor.state->stopped, static_cast<u64>(cause));
    }
    return first;
}

// Stops the context, and leaves the first cause for the host.
FARPUT_DEVICE Status stop_inline(Monitor monitor, Status cause, u64 pe, u64 a, u64 b) {
    if (mark_stopped(monitor, cause)) {
        store_host<8>(&monitor.report()->details[0], pe);
        store_host<8>(&monitor.report()->details[1], a);
        store_host<8>(&monitor.report()->details[2], b);
        // Orders the details before the code, for the host.
        fence_system();
        store_host<8>(&monitor.report()->code, static_cast<u64>(cause));
    }
    return cause;
}

FARPUT_OUTLINED Status stop(Monitor monitor, Status cause, u64 pe, u64 a, u64 b) {
    return stop_inline(monitor, cause, pe, a, b);
}

// Tells the host of a timeout that stopped nothing, in case the kernel ignores its status.
FARPUT_OUTLINED Status note_timeout(Monitor monitor, u64 awaited) {
    store_host<8>(&monitor.report()->timeout_ns, monitor.timeout_ns);
    // Orders the length before the mark, for the host.
    fence_system();
    store_host<8>(&monitor.report()->awaited, awaited);
    return Status::Timeout;
}

FARPUT_DEVICE Status stopped(Monitor monitor) {
    return status_of(load_device(&monitor.state->stopped));
}

// What a wait is for, as a `WaitRecord` has it.
struct Subject {
    u64 awaited = AWAITED_PROXY;
    u64 compare = NO_COMPARE;
    u64 value = 0;
    u64 seen = 0;
};

// How long a wait lasts before the host can see it.
constexpr u64 LONG_WAIT_NS = 10000000;

FARPUT_DEVICE WaitRecord* wait_record(Report* report, u64 number) {
    return reinterpret_cast<WaitRecord*>(report + 1) + number;
}

// Shows the host a wait that goes on, if `status` is `Ok`, or else one that has failed. Returns
// false if another thread has this block's record. The first kind stays until `erase_wait`.
FARPUT_DEVICE bool record_inline(Monitor monitor, Subject subject, u64 waited_ns, Status status) {
    const u64 number = block_number() % WAIT_RECORDS + (status == Status::Ok ? 0 : WAIT_RECORDS);
    u64* lock = monitor.state->recording + number;
    if (load_device(lock) != 0 || or_device(lock, 1) != 0) {
        return false;
    }
    WaitRecord* record = wait_record(monitor.report(), number);
    store_host<8>(&record->stamp, 0);
    // The fences order the fields between the two stamps, for the host.
    fence_system();
    store_host<8>(&record->who, static_cast<u64>(block_number()) << 32 | thread_in_block());
    store_host<8>(&record->awaited, subject.awaited);
    store_host<8>(&record->compare, subject.compare);
    store_host<8>(&record->value, subject.value);
    store_host<8>(&record->seen, subject.seen);
    store_host<8>(&record->waited_ns, waited_ns);
    store_host<8>(&record->status, static_cast<u64>(status));
    fence_system();
    store_host<8>(&record->stamp, now_ns());
    if (status != Status::Ok) {
        // Orders this thread's stamp before the next holder's, for the host.
        fence_system();
        store_device(lock, 0);
    }
    return true;
}

FARPUT_OUTLINED bool record_wait(Monitor monitor, Subject subject, u64 waited_ns, Status status) {
    return record_inline(monitor, subject, waited_ns, status);
}

FARPUT_OUTLINED void erase_wait(Monitor monitor) {
    const u64 number = block_number() % WAIT_RECORDS;
    store_host<8>(&wait_record(monitor.report(), number)->stamp, 0);
    // Orders this thread's stamp before the next holder's, for the host.
    fence_system();
    store_device(monitor.state->recording + number, 0);
}

// Reads of one host address take turns, at a trip across the bus each, so a grid that polls one
// stalls for milliseconds. One thread at a time polls for all, holding a token while it does.
FARPUT_DEVICE bool try_to_poll(u64* token) {
    return Lanes::with(reinterpret_cast<u64>(token)).rank() == 0 && load_device(token) == 0 &&
           or_device(token, 1) == 0;
}

// Copies the proxy's bad news, if it has any, to where every thread can afford to look.
FARPUT_DEVICE void fetch_news(Monitor monitor) {
    if ((acquire_host<8>(&monitor.proxy()->completed) & 1) != 0) {
        const Status cause = status_of(acquire_host<8>(&monitor.proxy()->fault));
        if (cause != Status::Ok) {
            mark_stopped(monitor, cause);
        }
        raise_device(&monitor.state->failures, acquire_host<8>(&monitor.proxy()->failures));
    }
}

// Whether a PE is known to have failed since the last `acknowledge_failures`.
FARPUT_DEVICE bool has_new_failures(Monitor monitor) {
    return acquire_device(&monitor.state->failures) > load_device(&monitor.state->acknowledged);
}

// What a wait does when it has bad news.
enum class OnFailure : u32 { Return, Record, Stop };

// Looks for bad news, and gives `Ok` if a wait may go on. It calls nothing, to save registers.
FARPUT_OUTLINED Status review(Monitor monitor, u64 waited_ns, OnFailure action) {
    if (try_to_poll(&monitor.ring->polling_news)) {
        fetch_news(monitor);
        store_device(&monitor.ring->polling_news, 0);
    }
    Status cause = stopped(monitor);
    cause = cause == Status::Ok && waited_ns >= monitor.timeout_ns ? Status::Timeout : cause;
    if (cause != Status::Ok && action != OnFailure::Return) {
        record_inline(monitor, {}, waited_ns, cause);
    }
    return cause == Status::Timeout && action == OnFailure::Stop
               ? stop_inline(monitor, cause, 0, monitor.timeout_ns, 0)
               : cause;
}

// The clock of one wait. It looks for bad news about once a millisecond.
class Watch {
  public:
    static constexpr u32 PERIOD_BITS = 20;

    // Call it after each poll that found nothing. Returns whether it is time for `look`.
    FARPUT_DEVICE bool is_due(Monitor monitor) {
        start_ = start_ == 0 ? now_ns() : start_;
        const u64 waited = waited_ns();
        const u32 periods = static_cast<u32>(waited >> PERIOD_BITS);
        const bool due = periods != periods_ || waited >= monitor.timeout_ns;
        periods_ = periods;
        return due;
    }

    FARPUT_DEVICE u64 waited_ns() const { return now_ns() - start_; }

    // `Ok` if the wait may go on.
    FARPUT_DEVICE Status look(Monitor monitor) const {
        return review(monitor, waited_ns(), OnFailure::Return);
    }

    // Both, for a wait on the proxy.
    FARPUT_DEVICE Status check(Monitor monitor) {
        return is_due(monitor) ? review(monitor, waited_ns(), OnFailure::Record) : Status::Ok;
    }

    // The same, for one that cannot be given up without stopping the context.
    FARPUT_DEVICE Status insist(Monitor monitor) {
        return is_due(monitor) ? review(monitor, waited_ns(), OnFailure::Stop) : Status::Ok;
    }

    // Call it between two polls.
    FARPUT_DEVICE void pause() { between_polls(++polls_); }

  private:
    u32 polls_ = 0;
    u32 periods_ = 0;
    u64 start_ = 0;
};

} // namespace farput::detail
