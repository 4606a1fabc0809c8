// Errors and deadlines: what a kernel records for the host, and what ends its waits.
#pragma once

#include "../status.hpp"

namespace farput::detail {

template <class T> FARPUT_DEVICE T* at(u64 address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the handle holds addresses
    return reinterpret_cast<T*>(address);
}

FARPUT_DEVICE Status status_of(u64 code) { return static_cast<Status>(code); }

// What a wait needs of the handle, to see bad news and to give it. It is small enough to pass in
// registers, which the handle is not.
struct Monitor {
    ContextState* state;
    RingState* ring;
    Report* report;
    const RingStatus* proxy;
    u64 timeout_ns;
};

FARPUT_DEVICE Monitor monitor_of(const Handle& handle, u64 ring = 0) {
    return {at<ContextState>(handle.state), at<RingState>(handle.ring_states) + ring,
            at<Report>(handle.report), at<RingStatus>(handle.statuses) + ring, handle.timeout_ns};
}

// The layout version, and above it the ring format that this kernel produces.
#ifdef FARPUT_REVERSE_OFFLOAD
constexpr u64 HANDLE_VERSION = 1ULL << 32 | LAYOUT_VERSION;
#else
constexpr u64 HANDLE_VERSION = LAYOUT_VERSION;
#endif

// Of another version's handle, only the first two words and the report's first can be trusted.
FARPUT_DEVICE bool has_other_version(const Handle& handle) {
    if (handle.version != HANDLE_VERSION && handle.report != 0) {
        store_host<8>(&at<Report>(handle.report)->header_version, HANDLE_VERSION);
    }
    return handle.version != HANDLE_VERSION;
}

// Makes every thread's waits end. Returns whether this is the first time.
FARPUT_DEVICE bool mark_stopped(Monitor monitor, Status cause) {
    const bool first = or_device(&monitor.state->stopping, 1) == 0;
    if (first) {
        store_device(&monitor.state->stopped, static_cast<u64>(cause));
    }
    return first;
}

// Stops the context, and leaves the first cause for the host.
FARPUT_OUTLINED Status stop(Monitor monitor, Status cause, u64 pe, u64 a, u64 b) {
    if (mark_stopped(monitor, cause)) {
        store_host<8>(&monitor.report->details[0], pe);
        store_host<8>(&monitor.report->details[1], a);
        store_host<8>(&monitor.report->details[2], b);
        // Orders the details before the code, for the host.
        fence_system();
        store_host<8>(&monitor.report->code, static_cast<u64>(cause));
    }
    return cause;
}

// Tells the host of a timeout that stopped nothing, in case the kernel ignores its status.
FARPUT_OUTLINED Status note_timeout(Monitor monitor, u64 awaited) {
    store_host<8>(&monitor.report->timeout_ns, monitor.timeout_ns);
    // Orders the length before the mark, for the host.
    fence_system();
    store_host<8>(&monitor.report->awaited, awaited);
    return Status::Timeout;
}

FARPUT_DEVICE Status stopped(Monitor monitor) {
    return status_of(load_device(&monitor.state->stopped));
}

// Reads of one host address take turns, at a trip across the bus each, so a grid that polls one
// stalls for milliseconds. One thread at a time polls for all, holding a token while it does.
FARPUT_DEVICE bool try_to_poll(u64* token) {
    return Lanes::with(reinterpret_cast<u64>(token)).rank() == 0 && load_device(token) == 0 &&
           or_device(token, 1) == 0;
}

// Copies the proxy's bad news, if it has any, to where every thread can afford to look.
FARPUT_OUTLINED void fetch_news(Monitor monitor) {
    if ((acquire_host<8>(&monitor.proxy->completed) & 1) != 0) {
        const Status cause = status_of(acquire_host<8>(&monitor.proxy->fault));
        if (cause != Status::Ok) {
            mark_stopped(monitor, cause);
        }
        raise_device(&monitor.state->failures, acquire_host<8>(&monitor.proxy->failures));
    }
}

// Whether a PE is known to have failed since the last `acknowledge_failures`.
FARPUT_DEVICE bool has_new_failures(Monitor monitor) {
    return acquire_device(&monitor.state->failures) > load_device(&monitor.state->acknowledged);
}

// The clock of one wait. It looks for bad news once a millisecond.
class Watch {
  public:
    static constexpr u64 PERIOD_NS = 1000000;

    // Call it after each poll that found nothing. Returns whether it is time for `look`.
    FARPUT_DEVICE bool is_due(Monitor monitor) {
        const u64 now = now_ns();
        if (start_ == 0) {
            start_ = last_ = now;
        }
        const bool due = now - last_ >= PERIOD_NS || now - start_ >= monitor.timeout_ns;
        last_ = due ? now : last_;
        return due;
    }

    // `Ok` if the wait may go on.
    FARPUT_DEVICE Status look(Monitor monitor) const {
        if (try_to_poll(&monitor.ring->polling_news)) {
            fetch_news(monitor);
            store_device(&monitor.ring->polling_news, 0);
        }
        const Status cause = stopped(monitor);
        return cause == Status::Ok && last_ - start_ >= monitor.timeout_ns ? Status::Timeout
                                                                           : cause;
    }

    // Both, for a wait that cannot be given up without stopping the context.
    FARPUT_DEVICE Status insist(Monitor monitor) {
        const Status cause = is_due(monitor) ? look(monitor) : Status::Ok;
        return cause == Status::Timeout ? stop(monitor, cause, 0, monitor.timeout_ns, 0) : cause;
    }

    // Call it between two polls.
    FARPUT_DEVICE void pause() { between_polls(++polls_); }

  private:
    u32 polls_ = 0;
    u64 start_ = 0;
    u64 last_ = 0;
};

} // namespace farput::detail
