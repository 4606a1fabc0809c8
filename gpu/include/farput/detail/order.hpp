// Fence and quiet over a context's rings.
#pragma once

#include "mlx5_path.hpp"

namespace farput::detail {

// Orders the caller's plain stores before what it does next, for the proxy and for peers.
FARPUT_DEVICE void release_plain_stores(const Handle& handle) {
    if (!has(handle, FLAG_NO_STORE) || !has(handle, FLAG_HOST_HEAP)) {
        fence_system();
    }
}

// Whether the context has stopped, as far as this thread has reason to know. It is cheap enough to
// ask before each direct store, so that no flag follows data that was refused.
FARPUT_DEVICE Status refusal(const Handle& handle) {
    return status_of(load_cached_if(true, &at<ContextState>(handle.state)->stopped));
}

constexpr u64 NEWS_PERIOD_NS = 20000000;

// A quiet that found its rings complete has heard nothing from the proxy, yet direct stores may
// have gone to a dead peer. So one of them fetches the news now and then.
FARPUT_OUTLINED Status recent_news(Monitor monitor) {
    const u64 now = now_ns();
    if (now >= load_device(&monitor.state->calm_until_ns) &&
        try_to_poll(&monitor.ring->polling_news)) {
        store_device(&monitor.state->calm_until_ns, now + NEWS_PERIOD_NS);
        fetch_news(monitor);
        store_device(&monitor.ring->polling_news, 0);
    }
    return has_new_failures(monitor) ? Status::PeerFailed : Status::Ok;
}

// Over a network the proxy flushes only when asked. All rings are asked before any is awaited.
FARPUT_DEVICE Status ask_rings(const Handle& context) {
    return aside(context, [](const Handle& handle) {
        for (u32 index = Ring::first(handle); index < Ring::end(handle); ++index) {
            const Ring ring(handle, index);
            if (!ring.is_complete()) {
                const Result<u64> end = ring.post({{OP_QUIET, 0, 0, 0}});
                if (!end.ok()) {
                    return end.status;
                }
                raise_device(&ring.state()->asked, end.value);
            }
        }
        return Status::Ok;
    });
}

// Completes every command that any thread has reserved so far. With `shares`, other threads learn
// of that too, and need not ask the proxy again.
FARPUT_DEVICE Status complete_rings(const Handle& handle, bool shares) {
    const bool eager = has(handle, FLAG_EAGER);
    if (const Status asked = eager ? Status::Ok : ask_rings(handle); asked != Status::Ok) {
        return asked;
    }
    const Status known = stopped(monitor_of(handle));
    Status outcome = Status::Ok;
    if (mlx5::is_on(handle)) {
        outcome = mlx5::complete(monitor_of(handle), mlx5::queue_to(handle, 0), handle.size);
        if (outcome != Status::Ok && outcome != Status::PeerFailed) {
            return outcome;
        }
        // Once the rings are known to be complete, quiets and fences leave the proxy alone.
        shares = true;
    }
    bool heard = false;
    for (u32 index = Ring::first(handle); index < Ring::end(handle); ++index) {
        const Ring ring(handle, index);
        const u64 end = load_device(eager ? &ring.state()->write_index : &ring.state()->asked);
        const u64 polling = load_device(&ring.state()->polling_completed);
        const u64 completed = acquire_device(&ring.state()->completed);
        heard = heard || completed >> 1 < end;
        const bool crowded = shares || polling != 0 || end > (completed >> 1) + 8;
        const Status status =
            wait_for_completion(ring.monitor(), ring.proxy(), end, completed, crowded);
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

// Stops the context after a timeout, where later commands must not go on without what was awaited.
FARPUT_DEVICE Status insist(const Handle& handle, Status status) {
    return status == Status::Timeout ? stop(monitor_of(handle), status, 0, handle.timeout_ns, 0)
                                     : status;
}

FARPUT_DEVICE Status complete_rings_aside(const Handle& context) {
    return aside(context, [](const Handle& handle) { return complete_rings(handle, true); });
}

FARPUT_DEVICE Status quiet(const Handle& handle) {
    if (!has(handle, FLAG_DEVICE_PEERS)) {
        release_plain_stores(handle);
        return complete_rings(handle, false);
    }
    // No data is in a ring, so there is only bad news to look for, and now and then to fetch.
    const ContextState* state = monitor_of(handle).state;
    const u64 trouble = load_device(&state->stopped) | load_device(&state->failures);
    const u64 calm_until = load_device(&state->calm_until_ns);
    const u64 now = now_ns();
    // Orders the stores, direct and plain, before what follows, for every peer.
    fence_system();
    return __builtin_expect(all_of(trouble == 0, now < calm_until), 1)
               ? Status::Ok
               : complete_rings_aside(handle);
}

// Sends a quiet for one PE through one ring. Its status says whether that PE can be reached, and in
// the native format its value whether it has finished.
FARPUT_DEVICE Result<u64> inquire(const Ring& ring, u64 pe) {
    const Result<u64> reply = ring.request([&](Claim claim) {
        return ring.ask(claim, {{OP_QUIET, pe, claim.token, 1}});
    });
    if (reply.status == Status::PeerFailed) {
        // The caller may acknowledge the failure next, which takes the proxy's count of them.
        fetch_news(ring.monitor());
    }
    return reply;
}

FARPUT_DEVICE Status ask_after(const Ring& ring, u64 pe) { return inquire(ring, pe).status; }

// Neither another PE's slowness nor its failure shows in it.
FARPUT_DEVICE Status quiet(const Handle& handle, u64 pe) {
    if (mlx5::Path(handle, pe).is_open()) {
        release_plain_stores(handle);
        const Status posted = mlx5::complete(monitor_of(handle), mlx5::queue_to(handle, pe), 1);
        // Only the proxy knows which PEs have failed, if any has.
        const bool deaths = load_device(&monitor_of(handle).state->failures) != 0;
        if (posted != Status::Ok || (!deaths && mlx5::rings_are_idle(handle))) {
            return posted == Status::Ok ? stopped(monitor_of(handle)) : posted;
        }
    }
    const Ring own = Ring::of_this_block(handle);
    if (!Wire::QUIETS_ONE_PE || has(handle, FLAG_DEVICE_PEERS)) {
        const Status status = quiet(handle);
        const bool deaths =
            status == Status::Ok && load_device(&own.monitor().state->failures) != 0;
        return status == Status::PeerFailed || deaths ? ask_after(own, pe) : status;
    }
    release_plain_stores(handle);
    Status status = Status::Ok;
    for (u32 index = Ring::first(handle); index < Ring::end(handle) && status == Status::Ok;
         ++index) {
        const Ring ring(handle, index);
        if (ring.state() == own.state() || !ring.is_complete()) {
            status = ask_after(ring, pe);
        }
    }
    return status;
}

// A fence of a context that has one ring, or that needs none. It is for `pe` alone if `one`.
FARPUT_DEVICE Status fence_by(const Handle& handle, u32 pe, bool one) {
    if (has(handle, FLAG_DEVICE_PEERS)) {
        const Status known = stopped(monitor_of(handle));
        release_plain_stores(handle);
        return known;
    }
    release_plain_stores(handle);
    const Ring ring(handle, Ring::first(handle));
    // An eager proxy does commands in order, so only direct stores need to know of the fence.
    const Result<u64> end =
        has(handle, FLAG_EAGER)
            ? Result<u64>{load_device(&ring.state()->write_index), Status::Ok}
            : aside(handle, [=](const Handle& same) {
                  return Ring(same, Ring::first(same)).post({{OP_FENCE, pe, 0, one ? 1U : 0U}});
              });
    if (end.ok()) {
        raise_device(&ring.state()->fenced, end.value);
    }
    return end.ok() ? stopped(ring.monitor()) : end.status;
}

FARPUT_DEVICE Status fence(const Handle& handle) {
    if (mlx5::is_on(handle) && mlx5::fence(handle)) {
        release_plain_stores(handle);
        return stopped(monitor_of(handle));
    }
    // Markers in several rings would have to wait for each other, and could deadlock. None would
    // hold a NIC back.
    const bool completes = Ring::end(handle) - Ring::first(handle) > 1 || mlx5::is_on(handle);
    if (completes && !has(handle, FLAG_DEVICE_PEERS)) {
        return aside(handle, [](const Handle& same) { return insist(same, quiet(same)); });
    }
    return fence_by(handle, 0, false);
}

// On a channel, puts the signal or atomic that comes next behind all that has gone to `pe`.
FARPUT_DEVICE Status keep_order(const Handle& handle, u64 pe) {
    if (!has(handle, FLAG_ORDERED)) {
        return Status::Ok;
    }
    if (mlx5::Path(handle, pe).is_open()) {
        mlx5::fence(handle);
        release_plain_stores(handle);
        return Status::Ok;
    }
    if (has(handle, FLAG_EAGER)) {
        // It will go through the channel's ring, which an eager proxy does in order.
        release_plain_stores(handle);
        return Status::Ok;
    }
    return fence_by(handle, static_cast<u32>(pe), true);
}

// Whether the commands before the last fence are complete, so that a direct store may follow.
FARPUT_DEVICE bool is_past_fence(const Handle& handle) {
    const RingState* state = Ring(handle, Ring::first(handle)).state();
    const u64 fenced = load_device(&state->fenced);
    return acquire_device(&state->completed) >> 1 >= fenced;
}

// Holds a direct store back until then.
FARPUT_DEVICE Status honour_fence(const Handle& handle) {
    const Status known = stopped(monitor_of(handle));
    if (is_past_fence(handle)) {
        return known;
    }
    const Status status = insist(handle, complete_rings_aside(handle));
    // Another peer's failure is for a quiet to report.
    return status == Status::PeerFailed ? Status::Ok : status;
}

} // namespace farput::detail
