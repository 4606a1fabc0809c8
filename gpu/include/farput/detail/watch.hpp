// Errors and deadlines: what a kernel records for the host, and what ends its waits.
#pragma once

#include "../status.hpp"

namespace farput::detail {

template <class T> FARPUT_DEVICE T* at(u64 address) {
    return reinterpret_cast<T*>(
        address); // NOLINT(performance-no-int-to-ptr): the handle holds addresses
}

FARPUT_DEVICE Status status_of(u64 code) { return static_cast<Status>(code); }

// What a wait needs of the handle, to see bad news and to give it. It is small enough to pass in
// registers, which the handle is not.
struct Monitor {
    ContextState* state;
    Report* report;
    const RingStatus* proxy;
    u64 timeout_ns;
};

FARPUT_DEVICE Monitor monitor_of(const Handle& handle, u64 ring = 0) {
    return {at<ContextState>(handle.state), at<Report>(handle.report),
            at<RingStatus>(handle.statuses) + ring, handle.timeout_ns};
}

// Of another version's handle, only the first two words and the report's first can be trusted.
FARPUT_DEVICE bool has_other_version(const Handle& handle) {
    if (handle.version != LAYOUT_VERSION && handle.report != 0) {
        store_host<8>(&at<Report>(handle.report)->header_version, LAYOUT_VERSION);
    }
    return handle.version != LAYOUT_VERSION;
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

// Why the context has stopped, if it has, asking the proxy too.
FARPUT_OUTLINED Status fault(Monitor monitor) {
    const Status known = stopped(monitor);
    if (known != Status::Ok) {
        return known;
    }
    const Status cause = status_of(acquire_host<8>(&monitor.proxy->fault));
    if (cause != Status::Ok) {
        mark_stopped(monitor, cause);
    }
    return cause;
}

// Whether a PE has failed since the last `acknowledge_failures`.
FARPUT_DEVICE bool has_new_failures(Monitor monitor) {
    return acquire_host<8>(&monitor.proxy->failures) > load_device(&monitor.state->acknowledged);
}

// The clock of one wait. Bad news is looked for only once a millisecond, since each look crosses
// the bus and a whole grid may be waiting.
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
        const Status cause = fault(monitor);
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
