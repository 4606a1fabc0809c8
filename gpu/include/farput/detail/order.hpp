// Fence and quiet, and how a kernel asks its proxies about failed PEs.
#pragma once

#include "mlx5_path.hpp"

namespace farput::detail {

FARPUT_DEVICE bool has_device_segment(const Producer& producer) {
    return static_cast<u32>(load_cached(&producer.state->has_device_segment)) != 0;
}

// Orders the caller's plain and direct stores before what it does next, for the proxy and for
// peers.
FARPUT_DEVICE void release_stores(const Producer& producer) {
    const bool needless =
        producer.has(CALL_FENCED) || (producer.has(FLAG_NO_STORE) && producer.has(FLAG_ON_HOST) &&
                                      !has_device_segment(producer));
    if (!needless) {
        fence_system();
    }
}

constexpr u64 STATUS_PERIOD_NS = 20000000;

// A quiet that finds its rings complete does not read the proxy's status, so it would miss direct
// stores to a dead peer. This makes one such quiet in each period read the status.
FARPUT_OUTLINED Status fetch_status_if_due(const Producer& producer) {
    if (now_ns() >= load_device(&producer.state->status_due_ns) &&
        try_to_poll(&producer.ring->polling_status)) {
        store_device(&producer.state->status_due_ns, now_ns() + STATUS_PERIOD_NS);
        fetch_proxy_status(producer);
        store_device(&producer.ring->polling_status, 0);
    }
    return has_new_failures(producer) ? Status::PeerFailed : Status::Ok;
}

// Posts a command that is one cell, and raises the ring's word `Mark` to the index after it.
template <class Wire, u64 RingState::*Mark>
FARPUT_DEVICE Status post_marker(const Producer& producer, const Cell& cell) {
    const Result<u64> end = reserve(producer, 1, [&](u64 index) {
        Wire{producer}.write(index, {1, {cell}});
    });
    if (end.ok()) {
        raise_device(&(producer.ring->*Mark), end.value);
    }
    return end.status;
}

// How far the device's copy of `completed` may lag, in commands, before a thread that waits alone
// refreshes it.
constexpr u64 LONE_LAG = 8;

// Completes every command that any thread has reserved so far. With `shares`, it publishes that
// progress, so other threads need not ask the proxy again.
template <class Path> FARPUT_OUTLINED Status complete_rings(Caller caller, bool shares) {
    struct {
        Producer each;
        Completion wait;
        u32 index;
        Status known, outcome;
        bool shares, heard;
    } now{{caller.state, nullptr, caller.timeout_ns, caller.options}, {}, 0, {}, {}, shares, false};
    keep_in_memory(now);
    Producer& each = now.each;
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
    return now.heard || now.outcome != Status::Ok ? now.outcome : fetch_status_if_due(each);
}

// Like `complete_rings`, for a caller whose next commands depend on the earlier ones, so a timeout
// stops the context. A peer's failure is left for a quiet to report.
template <class Path> FARPUT_DEVICE Status complete_before_next(const Producer& producer) {
    const Status status = stop_on_timeout(producer, complete_rings<Path>(producer.caller(), true));
    return status == Status::PeerFailed ? Status::Ok : status;
}

// The fast path of a quiet: one thread, one ring and an eager proxy. Every instruction here adds to
// the latency of the proxy path. Returns false unless it saw all commands complete.
FARPUT_DEVICE bool quiet_alone(const Producer& producer) {
    constexpr u32 POLLS = 4;
    RingState* ring = producer.ring;
    // All these loads share one trip to the cache.
    const u64 end = load_device(&ring->write_index);
    const auto* proxy = at<RingStatus>(load_cached(&ring->memory.status));
    const u64 obstacles = load_device(&ring->polling_completed) |
                          load_device(&producer.state->stopped) |
                          load_cached(&producer.state->has_device_segment);
    const u64 known = load_device(&ring->completed) >> 1;
    // Leaves other cases to the slow path, so that many threads do not all poll across the bus.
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
    const Producer producer = producer_of(caller);
    const bool usual =
        all_of(Path::RINGS, producer.has(FLAG_EAGER), producer.has(FLAG_ON_HOST),
               !mlx5::is_on<Path>(producer), producer.end_ring() - producer.first_ring() == 1);
    if (usual && !producer.has(FLAG_NO_STORE)) {
        // Orders the caller's plain stores before what it does next.
        fence_system();
        caller.options |= CALL_FENCED;
    }
    if (usual && quiet_alone(producer)) {
        return Status::Ok;
    }
    release_stores({caller.state, nullptr, 0, caller.options});
    return complete_rings<Path>(caller, (caller.options & FLAG_DIRECT) != 0);
}

// The quiet of a direct context. No data is in a ring, so it only has to check for failures, which
// it does while its stores drain. Returns false if there is more to do.
FARPUT_DEVICE bool quiet_directly(const Handle& handle) {
    u64 slow_path_bits = 0;
    u64 status_due_ns = 0;
    load_pair(&at<ContextState>(handle.state)->slow_path_bits, slow_path_bits, status_due_ns);
    const u64 now = now_ns();
    // Orders the stores, direct and plain, before what follows, for every peer.
    fence_system();
    return all_of(slow_path_bits == 0, now < status_due_ns);
}

// The `Caller` for a slow path. It records that a direct context has already made its fence.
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

// Sends a quiet for one PE through the producer's ring. Its status says whether that PE can be
// reached, and in the native format its value whether it has finished.
template <class Wire> FARPUT_OUTLINED Result<u64> ask_about_pe(const Producer& producer, u32 pe) {
    const Result<u64> reply = with_reply_slot(producer, [&](const HeldSlot& held_slot) {
        const Result<u64> posted = reserve(producer, 1, [&](u64 index) {
            Wire{producer}.write(index, {1, {{OP_QUIET, pe, held_slot.token, 1}}});
        });
        return posted.ok() ? Wire{producer}.answer(held_slot, OP_QUIET) : posted;
    });
    if (reply.status == Status::PeerFailed) {
        // The caller may acknowledge the failure next, which needs the proxy's count of failures.
        fetch_proxy_status(producer);
    }
    return reply;
}

// The quiet of one PE, whose number has been checked. No other PE can delay it or make it fail.
template <class Path> FARPUT_OUTLINED Status quiet_one_out_of_line(Caller caller, u32 pe) {
    using Wire = typename Path::Wire;
    const Producer own = producer_of(caller);
    release_stores(own);
    // Only the proxy knows which PEs have failed, if any has.
    const auto any_failed = [&] { return load_device(&own.state->failures) != 0; };
    if (mlx5::serves<Path>(own, pe)) {
        const Status posted = mlx5::complete(own, mlx5::queue_to(own, pe), 1);
        if (posted != Status::Ok || (!any_failed() && mlx5::rings_are_idle(own))) {
            return posted == Status::Ok ? stopped(own) : posted;
        }
    }
    if (!Wire::QUIETS_ONE_PE || own.has(FLAG_DIRECT)) {
        const Status status = complete_rings<Path>(own.caller(), own.has(FLAG_DIRECT));
        return status == Status::PeerFailed || (status == Status::Ok && any_failed())
                   ? ask_about_pe<Wire>(own, pe).status
                   : status;
    }
    Status status = Status::Ok;
    for (u32 index = own.first_ring(); index < own.end_ring() && status == Status::Ok; ++index) {
        const Producer each = own.on_ring(index);
        if (each.ring == own.ring || !is_complete(each.ring)) {
            status = ask_about_pe<Wire>(each, pe).status;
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
FARPUT_DEVICE Status fence_one_ring(const Producer& producer, u32 pe, bool one) {
    const bool direct = has_device_segment(producer);
    release_stores(producer);
    if (direct) {
        // Later stores to a direct segment check no ring, so this ring is drained now.
        return complete_before_next<Path>(producer);
    }
    if (producer.has(FLAG_EAGER)) {
        // An eager proxy executes commands in order, so only direct stores must wait for the fence.
        const Status known = stopped(producer);
        raise_device(&producer.ring->fenced, load_device(&producer.ring->write_index));
        return known;
    }
    return post_marker<typename Path::Wire, &RingState::fenced>(producer,
                                                                {OP_FENCE, pe, 0, one ? 1U : 0U});
}

// The fence of a direct context. Its later stores check no ring, so used rings are drained now.
template <class Path> FARPUT_DEVICE Status fence_directly(const Producer& producer) {
    release_stores(producer);
    const bool used =
        Path::RINGS && (load_cached(&producer.state->slow_path_bits) & HAS_USED_RINGS) != 0;
    return used ? complete_before_next<Path>(producer) : known_stop(producer.state);
}

template <class Path> FARPUT_OUTLINED Status fence_out_of_line(Caller caller) {
    const Producer producer = producer_of(caller);
    if (!Path::RINGS || producer.has(FLAG_DIRECT)) {
        return fence_directly<Path>(producer);
    }
    if (mlx5::is_on<Path>(producer) && mlx5::fence(producer) && !has_device_segment(producer)) {
        release_stores(producer);
        return stopped(producer);
    }
    // Markers in several rings would have to wait for each other, and could deadlock. Nor would a
    // marker order what is posted to the NIC. So all that is in flight is completed instead.
    if (producer.end_ring() - producer.first_ring() > 1 || mlx5::is_on<Path>(producer)) {
        release_stores(producer);
        return stop_on_timeout(producer, complete_rings<Path>(producer.caller(), false));
    }
    return fence_one_ring<Path>(producer, 0, false);
}

template <class Path> FARPUT_DEVICE Status fence(const Handle& handle) {
    if (__builtin_expect(is_direct<Path>(handle), 1)) {
        const u64 slow_path_bits = load_device(&at<ContextState>(handle.state)->slow_path_bits);
        // Orders the stores, direct and plain, before later ones, for every peer.
        fence_system();
        if (__builtin_expect(slow_path_bits == 0, 1)) {
            return Status::Ok;
        }
    }
    return accepts<Path>(handle) ? fence_out_of_line<Path>(after_direct_fence<Path>(handle))
                                 : Status::WrongVersion;
}

// On a channel, orders the next signal or atomic after all earlier operations on its PE.
template <class Path>
FARPUT_DEVICE Status keep_order(const Producer& producer, const Target& next) {
    if (!producer.has(FLAG_ORDERED)) {
        return Status::Ok;
    }
    if (!Path::RINGS || producer.has(FLAG_DIRECT)) {
        return fence_directly<Path>(producer);
    }
    if (mlx5::serves<Path>(producer, next.pe)) {
        mlx5::fence(producer);
        release_stores(producer);
        return Status::Ok;
    }
    if (producer.has(FLAG_EAGER) && next.has(FLAG_ON_HOST)) {
        // The operation will go through the channel's ring, which an eager proxy executes in order.
        release_stores(producer);
        return Status::Ok;
    }
    return fence_one_ring<Path>(producer, next.pe, true);
}

// Whether the commands before the last fence are complete, so that a direct store may follow.
FARPUT_DEVICE bool is_past_fence(const Producer& producer) {
    if (producer.has(FLAG_DIRECT)) {
        return true;
    }
    const u64 fenced = load_device(&producer.ring->fenced);
    return acquire_device(&producer.ring->completed) >> 1 >= fenced;
}

// Holds a direct copy back until the commands before the last fence are complete. It also refuses
// one on a context that has stopped.
template <class Path> FARPUT_DEVICE Status wait_for_fence(const Producer& producer) {
    if (!Path::RINGS || is_past_fence(producer)) {
        return known_stop(producer.state);
    }
    Completion wait{load_device(&producer.ring->fenced), 0, true};
    keep_in_memory(wait);
    Status status =
        producer.has(FLAG_EAGER)
            ? Status::Ok
            : post_marker<typename Path::Wire, &RingState::asked>(producer, {OP_QUIET, 0, 0, 0});
    status = status == Status::Ok ? poll_for_completion(producer, wait) : status;
    // A peer's failure is left for a quiet to report.
    return status == Status::Ok ? stopped(producer) : stop_on_timeout(producer, status);
}

// Call it before data goes through a ring, or to the NIC.
template <class Path>
FARPUT_DEVICE Status begin_sending(const Producer& producer, const Target& target) {
    if (!Path::RINGS) {
        return stop_for_rule(producer, RULE_NEEDS_PROXY);
    }
    if (producer.has(FLAG_DIRECT)) {
        set_slow_path_bit(producer.state, HAS_USED_RINGS);
    }
    return mlx5::serves<Path>(producer, target.pe) && !is_in_main_heap(producer, target)
               ? mlx5::drain(mlx5::pair_to(producer, target.pe))
               : Status::Ok;
}

// The PE that failed last, or -1. It reads every ring's status, since one proxy may report a
// failure before the others do.
FARPUT_OUTLINED int newest_failure(Caller caller) {
    const Producer producer = producer_of(caller);
    u64 most = 0;
    int newest = -1;
    for (u32 index = 0; index < producer.rings(); ++index) {
        const RingStatus* proxy = producer.on_ring(index).proxy();
        if (const u64 failures = acquire_host<8>(&proxy->failures); failures > most) {
            most = failures;
            newest = static_cast<int>(acquire_host<8>(&proxy->failed_pe));
        }
    }
    return newest;
}

template <class Path> FARPUT_OUTLINED void acknowledge_failures(Caller caller) {
    const Producer producer = producer_of(caller);
    if (mlx5::is_on<Path>(producer)) {
        mlx5::acknowledge_losses(producer);
    }
    for (u32 index = 0; index < producer.rings(); ++index) {
        const Producer each = producer.on_ring(index);
        raise_device(&each.ring->acknowledged_losses, acquire_host<8>(&each.proxy()->losses));
    }
    raise_device(&producer.state->acknowledged_drops, load_device(&producer.state->drops));
    raise_device(&producer.state->acknowledged, load_device(&producer.state->failures));
}

} // namespace farput::detail
