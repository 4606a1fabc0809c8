// Fence and quiet over all of a context's rings.
#pragma once

#include "ring.hpp"

namespace farput::detail {

FARPUT_DEVICE bool has(const Handle& handle, u64 flag) { return (handle.flags & flag) != 0; }

// Orders the caller's plain stores before what it does next, for the proxy and for peers.
FARPUT_DEVICE void release_plain_stores(const Handle& handle) {
    if (!has(handle, FLAG_NO_STORE) || has(handle, FLAG_DEVICE_PEERS)) {
        fence_system();
    }
}

// A quiet that found its rings complete has heard nothing from the proxy, yet direct stores may
// have gone to a dead peer. So one of them fetches the news now and then.
FARPUT_OUTLINED Status recent_news(Monitor monitor) {
    constexpr u64 PERIOD_NS = 50000000;
    const u64 now = now_ns();
    if (now - load_device(&monitor.ring->news_ns) >= PERIOD_NS &&
        try_to_poll(&monitor.ring->polling_news)) {
        store_device(&monitor.ring->news_ns, now);
        fetch_news(monitor);
        store_device(&monitor.ring->polling_news, 0);
    }
    return has_new_failures(monitor) ? Status::PeerFailed : Status::Ok;
}

// Completes every command that any thread has reserved so far. With `shares`, other threads learn
// of that too, and need not ask the proxy again.
FARPUT_DEVICE Status complete_rings(const Handle& handle, bool shares) {
    const bool eager = has(handle, FLAG_EAGER);
    // Over a network the proxy flushes only when asked. All rings are asked before any is awaited.
    for (u32 index = 0; !eager && index < handle.rings; ++index) {
        const Ring ring(handle, index);
        if (!ring.has_completed(load_device(&ring.state()->write_index))) {
            const Result<u64> end = ring.post({{OP_QUIET, 0, 0, 0}});
            if (!end.ok()) {
                return end.status;
            }
            raise_device(&ring.state()->asked, end.value);
        }
    }
    const Status known = stopped(monitor_of(handle));
    Status outcome = Status::Ok;
    bool heard = false;
    for (u32 index = 0; index < handle.rings; ++index) {
        const Ring ring(handle, index);
        const u64 end = load_device(eager ? &ring.state()->write_index : &ring.state()->asked);
        const u64 polling = load_device(&ring.state()->polling_completed);
        const u64 completed = acquire_device(&ring.state()->completed);
        heard = heard || completed >> 1 < end;
        const bool crowded = shares || polling != 0 || end > (completed >> 1) + 8;
        const Status status = wait_for_completion(ring.monitor(), end, completed, crowded);
        if (status != Status::Ok && status != Status::PeerFailed) {
            return status;
        }
        outcome = status == Status::Ok ? outcome : status;
    }
    if (known != Status::Ok) {
        return known;
    }
    return heard || outcome != Status::Ok ? outcome : recent_news(monitor_of(handle));
}

FARPUT_DEVICE Status quiet(const Handle& handle) {
    release_plain_stores(handle);
    return complete_rings(handle, false);
}

FARPUT_DEVICE Status fence(const Handle& handle) {
    // Markers in several rings would have to wait for each other, and could deadlock.
    if (handle.rings > 1 && !has(handle, FLAG_DEVICE_PEERS)) {
        return quiet(handle);
    }
    release_plain_stores(handle);
    if (has(handle, FLAG_DEVICE_PEERS)) {
        return stopped(monitor_of(handle));
    }
    const Ring ring(handle, 0);
    // An eager proxy does commands in order, so only direct stores need to know of the fence.
    const Result<u64> end = has(handle, FLAG_EAGER)
                                ? Result<u64>{load_device(&ring.state()->write_index), Status::Ok}
                                : ring.post({{OP_FENCE, 0, 0, 0}});
    if (end.ok()) {
        raise_device(&ring.state()->fenced, end.value);
    }
    return end.ok() ? stopped(ring.monitor()) : end.status;
}

// Holds a direct store back until the commands before the last fence are complete.
FARPUT_DEVICE Status honour_fence(const Handle& handle) {
    const Ring ring(handle, 0);
    const Status known = stopped(ring.monitor());
    const u64 fenced = load_device(&ring.state()->fenced);
    if (acquire_device(&ring.state()->completed) >> 1 >= fenced) {
        return known;
    }
    const Status status = complete_rings(handle, true);
    // Another peer's failure is for a quiet to report.
    return status == Status::PeerFailed ? Status::Ok : status;
}

} // namespace farput::detail
