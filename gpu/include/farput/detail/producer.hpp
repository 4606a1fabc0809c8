// A thread as the producer of a ring: what out-of-line code knows of its context, and how it stops
// that context.
//
// A kernel needs the registers of its deepest chain of calls, even if it never takes that chain. So
// each entry point copies its few arguments to the stack, and what it calls reads them from there.
#pragma once

#include "../values.hpp"

namespace farput::detail {

constexpr u32 SEGMENT_FLAGS = FLAG_ON_HOST | FLAG_DIRECT | FLAG_NO_ATOMICS;

// Flags for one call, in addition to the handle's. `CALL_CHECKED` means that the call's PE is valid
// and its symmetric arguments are within the main heap.
constexpr u32 CALL_CHECKED = 1 << 8;
constexpr u32 CALL_LOCAL_IN_HEAP = 1 << 9;
// The call's local buffer must be reusable on return.
constexpr u32 CALL_BLOCKS = 1 << 10;
// The thread has just made a system fence.
constexpr u32 CALL_FENCED = 1 << 11;
constexpr u32 CALL_FLAGS = 0xff00;

// The bits of `ContextState::slow_path_bits`. Once any is set, fences, quiets and signals leave the
// direct path. They are never cleared.
constexpr u64 HAS_STOPPED = 1;
constexpr u64 HAS_FAILURES = 2;
// A context whose main heap is direct has sent data through a ring, to another segment.
constexpr u64 HAS_USED_RINGS = 4;

// The fields of a handle that an out-of-line call receives.
struct Caller {
    ContextState* state;
    u64 timeout_ns;
    u32 options;
};

FARPUT_DEVICE Caller caller_of(const Handle& handle, u32 add = 0, u32 remove = 0) {
    return {at<ContextState>(handle.state), handle.timeout_ns,
            (static_cast<u32>(handle.options) & ~remove) | add};
}

// A calling thread's context, and the ring that it writes to.
struct Producer {
    ContextState* state;
    RingState* ring;
    u64 timeout_ns;
    u32 options;

    // Whether any of these flags is set.
    FARPUT_DEVICE bool has(u32 flags) const { return (options & flags) != 0; }

    FARPUT_DEVICE u32 rings() const { return options >> RINGS_SHIFT & 0xff; }

    // The rings that the context's commands may be in are those from `first_ring` up to `end_ring`.
    FARPUT_DEVICE u32 first_ring() const { return only_ring() == 0 ? 0 : only_ring() - 1; }
    FARPUT_DEVICE u32 end_ring() const { return only_ring() == 0 ? rings() : only_ring(); }
    FARPUT_DEVICE u32 only_ring() const { return options >> ONLY_RING_SHIFT; }

    FARPUT_DEVICE Producer on_ring(u32 index) const {
        return {state, reinterpret_cast<RingState*>(state + 1) + index, timeout_ns, options};
    }

    FARPUT_DEVICE void use_ring(u32 index) { ring = on_ring(index).ring; }

    // For another call on the same context.
    FARPUT_DEVICE Caller caller(u32 add = 0, u32 remove = 0) const {
        return {state, timeout_ns, (options & ~(CALL_FLAGS | remove)) | add};
    }

    FARPUT_DEVICE Report* report() const { return at<Report>(global(state)->report); }
    FARPUT_DEVICE const RingStatus* proxy() const {
        return at<RingStatus>(global(ring)->memory.status);
    }
};

// Chooses the calling thread's ring. A block always uses the same one, so its commands stay in
// order.
FARPUT_DEVICE Producer producer_of(Caller caller) {
    const Producer any{caller.state, nullptr, caller.timeout_ns, caller.options};
    const u32 rings = any.rings();
    const u32 index = any.only_ring() == 0 && rings > 1 ? block_number() % rings : any.first_ring();
    return any.on_ring(index);
}

FARPUT_DEVICE Status status_of(u64 code) { return static_cast<Status>(code); }

FARPUT_DEVICE Status stopped(const Producer& producer) {
    return status_of(load_device(&producer.state->stopped));
}

// A cheaper `stopped`, which may read the cache. It still shows a stop by any thread that this one
// has synchronised with.
FARPUT_DEVICE Status known_stop(const ContextState* state) {
    return status_of(load_cached(&state->stopped));
}

FARPUT_DEVICE void set_slow_path_bit(ContextState* state, u64 bit) {
    if ((load_cached(&state->slow_path_bits) & bit) == 0) {
        or_device(&state->slow_path_bits, bit);
    }
}

// Marks the context as stopped, which ends every thread's waits. Returns whether this call was
// first.
FARPUT_DEVICE bool mark_stopped(const Producer& producer, Status cause) {
    const bool first = (or_device(&producer.state->slow_path_bits, HAS_STOPPED) & HAS_STOPPED) == 0;
    // A later thread stores its own cause if the first has not yet, so that none returns while the
    // context still looks as if it were running.
    if (first || load_device(&producer.state->stopped) == 0) {
        store_device(&producer.state->stopped, static_cast<u64>(cause));
    }
    return first;
}

// Stops the context, and leaves the first cause for the host.
FARPUT_DEVICE Status stop_inline(const Producer& producer, Status cause, u32 pe, const u64& a,
                                 const u64& b) {
    if (mark_stopped(producer, cause)) {
        Report* report = producer.report();
        store_host<8>(&report->details[0], pe);
        store_host<8>(&report->details[1], a);
        store_host<8>(&report->details[2], b);
        // Orders the details before the code, for the host.
        fence_system();
        store_host<8>(&report->code, static_cast<u64>(cause));
    }
    return cause;
}

FARPUT_OUTLINED Status stop(const Producer& producer, Status cause, u32 pe, u64 a, u64 b) {
    return stop_inline(producer, cause, pe, a, b);
}

FARPUT_OUTLINED Status stop_for_rule(const Producer& producer, u32 rule) {
    return stop_inline(producer, Status::BadCall, rule, 0, 0);
}

// Stops the context after a timeout, where later commands must not go on without what was awaited.
FARPUT_OUTLINED Status stop_for_timeout(const Producer& producer) {
    return stop_inline(producer, Status::Timeout, 0, producer.timeout_ns, 0);
}

FARPUT_DEVICE Status stop_on_timeout(const Producer& producer, Status status) {
    return status == Status::Timeout ? stop_for_timeout(producer) : status;
}

// Tells the host of a timeout that stopped nothing, in case the kernel ignores its status.
FARPUT_OUTLINED Status note_timeout(const Producer& producer, u64 awaited) {
    store_host<8>(&producer.report()->timeout_ns, producer.timeout_ns);
    // Orders `timeout_ns` before `awaited`, for the host.
    fence_system();
    store_host<8>(&producer.report()->awaited, awaited);
    return Status::Timeout;
}

} // namespace farput::detail
