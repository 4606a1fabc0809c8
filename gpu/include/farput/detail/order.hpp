// Fence and quiet, and the questions that a kernel asks its proxies about failed PEs.
#pragma once

#include "mlx5_path.hpp"

namespace farput::detail {

FARPUT_DEVICE bool has_device_segment(const Monitor& monitor) {
    return static_cast<u32>(load_cached(&monitor.state->has_device_segment)) != 0;
}

// Orders the caller's plain and direct stores before what it does next, for the proxy and for
// peers.
FARPUT_DEVICE void release_stores(const Monitor& monitor) {
    const bool needless =
        monitor.has(CALL_FENCED) ||
        (monitor.has(FLAG_NO_STORE) && monitor.has(FLAG_ON_HOST) && !has_device_segment(monitor));
    if (!needless) {
        fence_system();
    }
}

constexpr u64 NEWS_PERIOD_NS = 20000000;

// A quiet that found its rings complete has heard nothing from the proxy, yet direct stores may
// have gone to a dead peer. So one of them fetches the news now and then.
FARPUT_OUTLINED Status recent_news(const Monitor& monitor) {
    if (now_ns() >= load_device(&monitor.state->calm_until_ns) &&
        try_to_poll(&monitor.ring->polling_news)) {
        store_device(&monitor.state->calm_until_ns, now_ns() + NEWS_PERIOD_NS);
        fetch_news(monitor);
        store_device(&monitor.ring->polling_news, 0);
    }
    return has_new_failures(monitor) ? Status::PeerFailed : Status::Ok;
}

// Posts a command that is one cell, and raises the ring's word `Mark` to the index after it.
template <class Wire, u64 RingState::*Mark>
FARPUT_DEVICE Status post_marker(const Monitor& monitor, const Cell& cell) {
    const Result<u64> end = reserve(monitor, 1, [&](u64 index) {
        Wire{monitor}.write(index, {1, {cell}});
    });
    if (end.ok()) {
        raise_device(&(monitor.ring->*Mark), end.value);
    }
    return end.status;
}

// How many commands the copy of `completed` may lag by before a lone thread refreshes it.
constexpr u64 LONE_LAG = 8;

// Completes every command that any thread has reserved so far. With `shares`, other threads learn
// of that too, and need not ask the proxy again.
template <class Path> FARPUT_OUTLINED Status complete_rings(Caller caller, bool shares) {
    struct {
        Monitor each;
        Completion wait;
        u32 index;
        Status known, outcome;
        bool shares, heard;
    } now{{caller.state, nullptr, caller.timeout_ns, caller.options}, {}, 0, {}, {}, shares, false};
    keep_in_memory(now);
    Monitor& each = now.each;
    // Over a network the proxy flushes only when asked. All rings are asked before any is awaited.
    for (now.index = each.first_ring(); !each.has(FLAG_EAGER) && now.index < each.end_ring();
         ++now.index) {
        each.use_ring(now.index);
        const Status asked =
            is_complete(each.ring)
                ? Status::Ok
                : post_marker<typename Path::Wire, &RingState::asked>(each, {OP_QUIET, 0, 0, 0});
        if (asked != Status::Ok) {
            return asked;
        }
    }
    if (mlx5::is_on<Path>(each)) {
        each.use_ring(0);
        now.outcome = mlx5::complete(each, mlx5::queue_to(each, 0), each.state->size);
        if (now.outcome != Status::Ok && now.outcome != Status::PeerFailed) {
            return now.outcome;
        }
        // Once the rings are known to be complete, quiets and fences leave the proxy alone.
        now.shares = true;
    }
    for (now.index = each.first_ring(); now.index < each.end_ring(); ++now.index) {
        each.use_ring(now.index);
        const RingState* ring = each.ring;
        const u64 end = load_device(each.has(FLAG_EAGER) ? &ring->write_index : &ring->asked);
        const bool polling = static_cast<u32>(load_device(&ring->polling_completed)) != 0;
        const Status known = stopped(each);
        const u64 completed = acquire_device(&ring->completed);
        now.known = known;
        now.heard = now.heard || completed >> 1 < end;
        now.wait = {end, completed, now.shares || polling || end > (completed >> 1) + LONE_LAG};
        Status status = poll_for_completion(each, now.wait);
        status = status == Status::Timeout ? note_timeout(each, AWAITED_PROXY) : status;
        if (status == Status::Ok && (now.wait.completed & 1) != 0) {
            status = cause_of_alarm(each);
        }
        if (status != Status::Ok && status != Status::PeerFailed) {
            return status;
        }
        now.outcome = status == Status::Ok ? now.outcome : status;
    }
    if (now.known != Status::Ok) {
        return now.known;
    }
    return now.heard || now.outcome != Status::Ok ? now.outcome : recent_news(each);
}

// The same where later commands must not go on without those. Another peer's failure is for a quiet
// to report.
template <class Path> FARPUT_DEVICE Status complete_before_next(const Monitor& monitor) {
    const Status status = stop_on_timeout(monitor, complete_rings<Path>(monitor.caller(), true));
    return status == Status::PeerFailed ? Status::Ok : status;
}

// The usual quiet of a thread that is alone on the one ring of an eager proxy. Every instruction
// here adds to the latency of the proxy path. Returns false if it has not seen all complete.
FARPUT_DEVICE bool quiet_alone(const Monitor& monitor) {
    constexpr u32 POLLS = 4;
    RingState* ring = monitor.ring;
    // All these loads share one trip to the cache.
    const u64 end = load_device(&ring->write_index);
    const auto* proxy = at<RingStatus>(load_cached(&ring->memory.status));
    const u64 obstacles = load_device(&ring->polling_completed) |
                          load_device(&monitor.state->stopped) |
                          load_cached(&monitor.state->has_device_segment);
    const u64 known = load_device(&ring->completed) >> 1;
    // A warp's other lanes, or a grid's, must not all cross the bus.
    if (obstacles != 0 || known >= end ||
        (end > known + LONE_LAG && !try_to_poll(&ring->polling_completed))) {
        return false;
    }
    store_device(&ring->polling_completed, 1);
    u64 completed = 0;
    FARPUT_ROLLED
    for (u32 polls = 0; polls < POLLS && completed >> 1 < end; ++polls) {
        completed = acquire_host<8>(&proxy->completed);
    }
    if (end > known + LONE_LAG) {
        // Orders the proxy's writes, which this thread has acquired, before the copy, for the
        // threads that read it.
        fence_device();
        raise_device(&ring->completed, completed);
    }
    store_device(&ring->polling_completed, 0);
    return all_of(completed >> 1 >= end, (completed & 1) == 0);
}

template <class Path> FARPUT_OUTLINED Status quiet_out_of_line(Caller caller) {
    const Monitor monitor = monitor_of(caller);
    const bool usual =
        all_of(Path::RINGS, monitor.has(FLAG_EAGER), monitor.has(FLAG_ON_HOST),
               !mlx5::is_on<Path>(monitor), monitor.end_ring() - monitor.first_ring() == 1);
    if (usual && !monitor.has(FLAG_NO_STORE)) {
        // Orders the caller's plain stores before what it does next.
        fence_system();
        caller.options |= CALL_FENCED;
    }
    if (usual && quiet_alone(monitor)) {
        return Status::Ok;
    }
    release_stores({caller.state, nullptr, 0, caller.options});
    return complete_rings<Path>(caller, (caller.options & FLAG_DIRECT) != 0);
}

// The quiet of a direct context. No data is in a ring, so there is only bad news to look for, which
// it reads while its stores drain. Returns false if there is more to do.
FARPUT_DEVICE bool quiet_directly(const Handle& handle) {
    u64 attention = 0;
    u64 calm_until_ns = 0;
    load_pair(&at<ContextState>(handle.state)->attention, attention, calm_until_ns);
    const u64 now = now_ns();
    // Orders the stores, direct and plain, before what follows, for every peer.
    fence_system();
    return all_of(attention == 0, now < calm_until_ns);
}

// For the call that follows a try of the direct path, if there was one.
template <class Path> FARPUT_DEVICE Caller after_direct_fence(const Handle& handle) {
    return caller_of(handle, is_direct<Path>(handle) ? CALL_FENCED : 0);
}

template <class Path> FARPUT_DEVICE Status quiet(const Handle& handle) {
    if (__builtin_expect(is_direct<Path>(handle) && quiet_directly(handle), 1)) {
        return Status::Ok;
    }
    return accepts<Path>(handle) ? quiet_out_of_line<Path>(after_direct_fence<Path>(handle))
                                 : Status::WrongVersion;
}

// Sends a quiet for one PE through the monitor's ring. Its status says whether that PE can be
// reached, and in the native format its value whether it has finished.
template <class Wire> FARPUT_OUTLINED Result<u64> inquire(const Monitor& monitor, u32 pe) {
    const Result<u64> reply = with_reply_slot(monitor, [&](const Claim& claim) {
        const Result<u64> posted = reserve(monitor, 1, [&](u64 index) {
            Wire{monitor}.write(index, {1, {{OP_QUIET, pe, claim.token, 1}}});
        });
        return posted.ok() ? Wire{monitor}.answer(claim, OP_QUIET) : posted;
    });
    if (reply.status == Status::PeerFailed) {
        // The caller may acknowledge the failure next, which takes the proxy's count of them.
        fetch_news(monitor);
    }
    return reply;
}

// Neither another PE's slowness nor its failure shows in it. `pe` is good.
template <class Path> FARPUT_OUTLINED Status quiet_one_out_of_line(Caller caller, u32 pe) {
    using Wire = typename Path::Wire;
    const Monitor own = monitor_of(caller);
    release_stores(own);
    // Only the proxy knows which PEs have failed, if any has.
    const auto deaths = [&] { return load_device(&own.state->failures) != 0; };
    if (mlx5::serves<Path>(own, pe)) {
        const Status posted = mlx5::complete(own, mlx5::queue_to(own, pe), 1);
        if (posted != Status::Ok || (!deaths() && mlx5::rings_are_idle(own))) {
            return posted == Status::Ok ? stopped(own) : posted;
        }
    }
    if (!Wire::QUIETS_ONE_PE || own.has(FLAG_DIRECT)) {
        const Status status = complete_rings<Path>(own.caller(), own.has(FLAG_DIRECT));
        return status == Status::PeerFailed || (status == Status::Ok && deaths())
                   ? inquire<Wire>(own, pe).status
                   : status;
    }
    Status status = Status::Ok;
    for (u32 index = own.first_ring(); index < own.end_ring() && status == Status::Ok; ++index) {
        const Monitor each = own.on_ring(index);
        if (each.ring == own.ring || !is_complete(each.ring)) {
            status = inquire<Wire>(each, pe).status;
        }
    }
    return status;
}

template <class Path> FARPUT_DEVICE Status quiet(const Handle& handle, int pe) {
    if (all_of(is_direct<Path>(handle), is_pe(handle, pe)) && quiet_directly(handle)) {
        return Status::Ok;
    }
    const Status checked = check<Path>(handle, nullptr, 0, 1, pe);
    return checked == Status::Ok ? quiet_one_out_of_line<Path>(after_direct_fence<Path>(handle), pe)
                                 : checked;
}

// The fence of a context that has one ring. It is for `pe` alone if `one`.
template <class Path>
FARPUT_DEVICE Status fence_one_ring(const Monitor& monitor, u32 pe, bool one) {
    const bool direct = has_device_segment(monitor);
    release_stores(monitor);
    if (direct) {
        // Later stores to a direct segment look at no ring, so this one is emptied now.
        return complete_before_next<Path>(monitor);
    }
    if (monitor.has(FLAG_EAGER)) {
        // An eager proxy does commands in order, so only direct stores need to know of the fence.
        const Status known = stopped(monitor);
        raise_device(&monitor.ring->fenced, load_device(&monitor.ring->write_index));
        return known;
    }
    return post_marker<typename Path::Wire, &RingState::fenced>(monitor,
                                                                {OP_FENCE, pe, 0, one ? 1U : 0U});
}

// The fence of a direct context. Its later stores look at no ring, so any that has data is emptied.
template <class Path> FARPUT_DEVICE Status fence_directly(const Monitor& monitor) {
    release_stores(monitor);
    const bool used = Path::RINGS && (load_cached(&monitor.state->attention) & HAS_USED_RINGS) != 0;
    return used ? complete_before_next<Path>(monitor) : known_stop(monitor.state);
}

template <class Path> FARPUT_OUTLINED Status fence_out_of_line(Caller caller) {
    const Monitor monitor = monitor_of(caller);
    if (!Path::RINGS || monitor.has(FLAG_DIRECT)) {
        return fence_directly<Path>(monitor);
    }
    if (mlx5::is_on<Path>(monitor) && mlx5::fence(monitor) && !has_device_segment(monitor)) {
        release_stores(monitor);
        return stopped(monitor);
    }
    // Markers in several rings would have to wait for each other, and could deadlock. None would
    // hold a NIC back.
    if (monitor.end_ring() - monitor.first_ring() > 1 || mlx5::is_on<Path>(monitor)) {
        release_stores(monitor);
        return stop_on_timeout(monitor, complete_rings<Path>(monitor.caller(), false));
    }
    return fence_one_ring<Path>(monitor, 0, false);
}

template <class Path> FARPUT_DEVICE Status fence(const Handle& handle) {
    if (__builtin_expect(is_direct<Path>(handle), 1)) {
        const u64 attention = load_device(&at<ContextState>(handle.state)->attention);
        // Orders the stores, direct and plain, before later ones, for every peer.
        fence_system();
        if (__builtin_expect(attention == 0, 1)) {
            return Status::Ok;
        }
    }
    return accepts<Path>(handle) ? fence_out_of_line<Path>(after_direct_fence<Path>(handle))
                                 : Status::WrongVersion;
}

// On a channel, puts the signal or atomic that comes next behind all that has gone to its PE.
template <class Path> FARPUT_DEVICE Status keep_order(const Monitor& monitor, const Target& next) {
    if (!monitor.has(FLAG_ORDERED)) {
        return Status::Ok;
    }
    if (!Path::RINGS || monitor.has(FLAG_DIRECT)) {
        return fence_directly<Path>(monitor);
    }
    if (mlx5::serves<Path>(monitor, next.pe)) {
        mlx5::fence(monitor);
        release_stores(monitor);
        return Status::Ok;
    }
    if (monitor.has(FLAG_EAGER) && next.has(FLAG_ON_HOST)) {
        // It will go through the channel's ring, which an eager proxy does in order.
        release_stores(monitor);
        return Status::Ok;
    }
    return fence_one_ring<Path>(monitor, next.pe, true);
}

// Whether the commands before the last fence are complete, so that a direct store may follow.
FARPUT_DEVICE bool is_past_fence(const Monitor& monitor) {
    if (monitor.has(FLAG_DIRECT)) {
        return true;
    }
    const u64 fenced = load_device(&monitor.ring->fenced);
    return acquire_device(&monitor.ring->completed) >> 1 >= fenced;
}

// Holds a direct copy back until then. It also refuses one on a context that has stopped.
template <class Path> FARPUT_DEVICE Status honour_fence(const Monitor& monitor) {
    if (!Path::RINGS || is_past_fence(monitor)) {
        return known_stop(monitor.state);
    }
    Completion wait{load_device(&monitor.ring->fenced), 0, true};
    keep_in_memory(wait);
    Status status =
        monitor.has(FLAG_EAGER)
            ? Status::Ok
            : post_marker<typename Path::Wire, &RingState::asked>(monitor, {OP_QUIET, 0, 0, 0});
    status = status == Status::Ok ? poll_for_completion(monitor, wait) : status;
    // Another peer's failure is for a quiet to report.
    return status == Status::Ok ? stopped(monitor) : stop_on_timeout(monitor, status);
}

// Call it before data goes through a ring, or to the NIC.
template <class Path>
FARPUT_DEVICE Status begin_sending(const Monitor& monitor, const Target& target) {
    if (!Path::RINGS) {
        return stop_for_rule(monitor, RULE_NEEDS_PROXY);
    }
    if (monitor.has(FLAG_DIRECT)) {
        raise_attention(monitor.state, HAS_USED_RINGS);
    }
    return mlx5::serves<Path>(monitor, target.pe) && !is_in_main_heap(monitor, target)
               ? mlx5::drain(mlx5::pair_to(monitor, target.pe))
               : Status::Ok;
}

// The PE that failed last, or -1. A wait may have heard from one proxy what the others have yet to
// tell.
FARPUT_OUTLINED int newest_failure(Caller caller) {
    const Monitor monitor = monitor_of(caller);
    u64 most = 0;
    int newest = -1;
    for (u32 index = 0; index < monitor.rings(); ++index) {
        const RingStatus* proxy = monitor.on_ring(index).proxy();
        if (const u64 failures = acquire_host<8>(&proxy->failures); failures > most) {
            most = failures;
            newest = static_cast<int>(acquire_host<8>(&proxy->failed_pe));
        }
    }
    return newest;
}

template <class Path> FARPUT_OUTLINED void acknowledge_failures(Caller caller) {
    const Monitor monitor = monitor_of(caller);
    if (mlx5::is_on<Path>(monitor)) {
        mlx5::acknowledge_losses(monitor);
    }
    for (u32 index = 0; index < monitor.rings(); ++index) {
        const Monitor each = monitor.on_ring(index);
        raise_device(&each.ring->acknowledged_losses, acquire_host<8>(&each.proxy()->losses));
    }
    raise_device(&monitor.state->acknowledged_drops, load_device(&monitor.state->drops));
    raise_device(&monitor.state->acknowledged, load_device(&monitor.state->failures));
}

} // namespace farput::detail
