// What ends a wait, and what a kernel records of its waits for the host.
#pragma once

#include "producer.hpp"

namespace farput::detail {

// What a wait is for, in the form that a `WaitRecord` stores.
struct Subject {
    u64 awaited = AWAITED_PROXY;
    u64 compare = NO_COMPARE;
    u64 value = 0;
    u64 seen = 0;
};

// A wait is reported to the host once it has lasted this long.
constexpr u64 LONG_WAIT_NS = 10000000;

// The record is then refreshed after each so many periods of its `WaitTimer`: about every 70 ms.
constexpr u32 REFRESH_PERIODS = 64;

FARPUT_DEVICE WaitRecord* wait_record(Report* report, u32 number) {
    return reinterpret_cast<WaitRecord*>(report + 1) + number;
}

// Records a wait for the host: one that is still going on if `status` is `Ok`, and otherwise one
// that has failed. Returns false if another thread has this block's record. A record of the first
// kind stays until `erase_wait`.
FARPUT_DEVICE bool record_wait(const Producer& producer, const Subject& subject,
                               const u64& start_ns, Status status) {
    const u32 number = block_number() % WAIT_RECORDS + (status == Status::Ok ? 0 : WAIT_RECORDS);
    if (u64* lock = producer.state->recording + number;
        load_device(lock) != 0 || or_device(lock, 1) != 0) {
        return false;
    }
    WaitRecord* record = wait_record(producer.report(), number);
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
        store_device(producer.state->recording + number, 0);
    }
    return true;
}

// Brings this thread's record of a wait up to date. The stamp stays, so that the host never misses
// the wait. At worst it reads some fields from before this call and some from after.
FARPUT_DEVICE void refresh_wait(const Producer& producer, const Subject& subject, u64 waited_ns) {
    WaitRecord* record = wait_record(producer.report(), block_number() % WAIT_RECORDS);
    store_host<8>(&record->awaited, subject.awaited);
    store_host<8>(&record->value, subject.value);
    store_host<8>(&record->seen, subject.seen);
    store_host<8>(&record->waited_ns, waited_ns);
}

FARPUT_DEVICE void erase_wait(const Producer& producer) {
    const u32 number = block_number() % WAIT_RECORDS;
    store_host<8>(&wait_record(producer.report(), number)->stamp, 0);
    // Orders this thread's stamp before the next holder's, for the host.
    fence_system();
    store_device(producer.state->recording + number, 0);
}

// Reads of one host address are serialised, and each crosses the bus, so a grid that polls one
// stalls for milliseconds. One thread at a time polls for all, holding a token while it does.
FARPUT_DEVICE bool try_to_poll(u64* token) {
    return Lanes::with(address_of(token)).rank() == 0 && load_device(token) == 0 &&
           or_device(token, 1) == 0;
}

// Copies the proxy's fault and its count of failed PEs from host memory to device memory, where
// they are cheap for every thread to read.
FARPUT_DEVICE void fetch_proxy_status(const Producer& producer) {
    if ((acquire_host<8>(&producer.proxy()->completed) & 1) != 0) {
        const Status cause = status_of(acquire_host<8>(&producer.proxy()->fault));
        if (cause != Status::Ok) {
            mark_stopped(producer, cause);
        }
        if (const u64 failures = acquire_host<8>(&producer.proxy()->failures); failures != 0) {
            raise_device(&producer.state->failures, failures);
            set_slow_path_bit(producer.state, HAS_FAILURES);
        }
    }
}

// Whether a PE is known to have failed, and neither a kernel nor the host has acknowledged that.
FARPUT_DEVICE bool has_new_failures(const Producer& producer) {
    const u64 failures = acquire_device(&producer.state->failures);
    if (failures <= load_device(&producer.state->acknowledged)) {
        return false;
    }
    const u64 by_host = acquire_host<8>(&producer.report()->acknowledged);
    raise_device(&producer.state->acknowledged, by_host);
    return failures > by_host;
}

// The clock of one wait. About once a millisecond it checks whether the context has stopped.
class WaitTimer {
  public:
    // Call one of the three `check` methods after each poll that found nothing. They return `Ok` if
    // the wait may go on. This one also records a failed wait on the proxy for the host.
    FARPUT_DEVICE Status check(const Producer& producer) {
        const Status status = check_unrecorded(producer);
        return status == Status::Ok ? status : record_failure(producer, status);
    }

    // Like `check`, for a wait that cannot be given up without stopping the context.
    FARPUT_DEVICE Status check_or_stop(const Producer& producer) {
        return stop_on_timeout(producer, check(producer));
    }

    // Like `check`, but leaves any record to the caller. It calls no out-of-line function, since it
    // ends most call chains and would add to their register use.
    FARPUT_OUTLINED Status check_unrecorded(const Producer& producer) {
        const u64 now = now_ns();
        start_ns_ = start_ns_ == 0 ? now : start_ns_;
        const bool late = now - start_ns_ >= producer.timeout_ns;
        const auto periods = static_cast<u32>((now - start_ns_) >> PERIOD_BITS);
        if (periods == periods_ && !late) {
            return Status::Ok;
        }
        periods_ = periods;
        if (try_to_poll(&producer.ring->polling_status)) {
            fetch_proxy_status(producer);
            store_device(&producer.ring->polling_status, 0);
        }
        const Status cause = stopped(producer);
        return cause == Status::Ok && late ? Status::Timeout : cause;
    }

    // Call it between two polls.
    FARPUT_DEVICE void pause() { between_polls(++polls_); }

    FARPUT_DEVICE const u64& start_ns() const { return start_ns_; }

    // About how many milliseconds the wait has lasted.
    FARPUT_DEVICE u32 periods() const { return periods_; }

    static constexpr u32 PERIOD_BITS = 20;

  private:
    FARPUT_OUTLINED Status record_failure(const Producer& producer, Status cause) const {
        record_wait(producer, {}, start_ns_, cause);
        return cause;
    }

    u64 start_ns_ = 0;
    u32 polls_ = 0;
    u32 periods_ = 0;
};

} // namespace farput::detail
