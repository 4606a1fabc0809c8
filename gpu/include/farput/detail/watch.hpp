// What ends a wait, and what a kernel records of its waits for the host.
#pragma once

#include "monitor.hpp"

namespace farput::detail {

// What a wait is for, as a `WaitRecord` has it.
struct Subject {
    u64 awaited = AWAITED_PROXY;
    u64 compare = NO_COMPARE;
    u64 value = 0;
    u64 seen = 0;
};

// How long a wait lasts before the host can see it.
constexpr u64 LONG_WAIT_NS = 10000000;

FARPUT_DEVICE WaitRecord* wait_record(Report* report, u32 number) {
    return reinterpret_cast<WaitRecord*>(report + 1) + number;
}

// Shows the host a wait that goes on, if `status` is `Ok`, or else one that has failed. Returns
// false if another thread has this block's record. The first kind stays until `erase_wait`.
FARPUT_DEVICE bool record_wait(const Monitor& monitor, const Subject& subject, const u64& start_ns,
                               Status status) {
    const u32 number = block_number() % WAIT_RECORDS + (status == Status::Ok ? 0 : WAIT_RECORDS);
    if (u64* lock = monitor.state->recording + number;
        load_device(lock) != 0 || or_device(lock, 1) != 0) {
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
    store_host<8>(&record->waited_ns, now_ns() - start_ns);
    store_host<8>(&record->status, static_cast<u64>(status));
    fence_system();
    store_host<8>(&record->stamp, now_ns());
    if (status != Status::Ok) {
        // Orders this thread's stamp before the next holder's, for the host.
        fence_system();
        store_device(monitor.state->recording + number, 0);
    }
    return true;
}

FARPUT_DEVICE void erase_wait(const Monitor& monitor) {
    const u32 number = block_number() % WAIT_RECORDS;
    store_host<8>(&wait_record(monitor.report(), number)->stamp, 0);
    // Orders this thread's stamp before the next holder's, for the host.
    fence_system();
    store_device(monitor.state->recording + number, 0);
}

// Reads of one host address take turns, at a trip across the bus each, so a grid that polls one
// stalls for milliseconds. One thread at a time polls for all, holding a token while it does.
FARPUT_DEVICE bool try_to_poll(u64* token) {
    return Lanes::with(address_of(token)).rank() == 0 && load_device(token) == 0 &&
           or_device(token, 1) == 0;
}

// Copies the proxy's bad news, if it has any, to where every thread can afford to look.
FARPUT_DEVICE void fetch_news(const Monitor& monitor) {
    if ((acquire_host<8>(&monitor.proxy()->completed) & 1) != 0) {
        const Status cause = status_of(acquire_host<8>(&monitor.proxy()->fault));
        if (cause != Status::Ok) {
            mark_stopped(monitor, cause);
        }
        if (const u64 failures = acquire_host<8>(&monitor.proxy()->failures); failures != 0) {
            raise_device(&monitor.state->failures, failures);
            raise_attention(monitor.state, HAS_FAILURES);
        }
    }
}

// Whether a PE is known to have failed, and neither a kernel nor the host has acknowledged that.
FARPUT_DEVICE bool has_new_failures(const Monitor& monitor) {
    const u64 failures = acquire_device(&monitor.state->failures);
    if (failures <= load_device(&monitor.state->acknowledged)) {
        return false;
    }
    const u64 by_host = acquire_host<8>(&monitor.report()->acknowledged);
    raise_device(&monitor.state->acknowledged, by_host);
    return failures > by_host;
}

// The clock of one wait. It looks for bad news about once a millisecond.
class Watch {
  public:
    // Call one of these three after each poll that found nothing. Each gives `Ok` if the wait may
    // go on. This one records a failed wait on the proxy for the host.
    FARPUT_DEVICE Status check(const Monitor& monitor) {
        const Status status = look(monitor);
        return status == Status::Ok ? status : record_failure(monitor, status);
    }

    // The same, for a wait that cannot be given up without stopping the context.
    FARPUT_DEVICE Status insist(const Monitor& monitor) {
        return stop_on_timeout(monitor, check(monitor));
    }

    // This one leaves any record to its caller. It calls nothing, since it ends most chains of
    // calls.
    FARPUT_OUTLINED Status look(const Monitor& monitor) {
        const u64 now = now_ns();
        start_ns_ = start_ns_ == 0 ? now : start_ns_;
        const bool late = now - start_ns_ >= monitor.timeout_ns;
        const auto periods = static_cast<u32>((now - start_ns_) >> PERIOD_BITS);
        if (periods == periods_ && !late) {
            return Status::Ok;
        }
        periods_ = periods;
        if (try_to_poll(&monitor.ring->polling_news)) {
            fetch_news(monitor);
            store_device(&monitor.ring->polling_news, 0);
        }
        const Status cause = stopped(monitor);
        return cause == Status::Ok && late ? Status::Timeout : cause;
    }

    // Call it between two polls.
    FARPUT_DEVICE void pause() { between_polls(++polls_); }

    FARPUT_DEVICE const u64& start_ns() const { return start_ns_; }

    // About how many milliseconds the wait has lasted.
    FARPUT_DEVICE u32 periods() const { return periods_; }

    static constexpr u32 PERIOD_BITS = 20;

  private:
    FARPUT_OUTLINED Status record_failure(const Monitor& monitor, Status cause) const {
        record_wait(monitor, {}, start_ns_, cause);
        return cause;
    }

    u64 start_ns_ = 0;
    u32 polls_ = 0;
    u32 periods_ = 0;
};

} // namespace farput::detail
