// Puts and gets: the direct path in line, and the choice among the ring, the NIC, direct loads and
// stores, and staging.
#pragma once

#include "copy.hpp"
#include "scalar.hpp"

namespace farput::detail {

// A put or get out of line.
struct Transfer {
    Producer producer;
    Target remote;
    Target signal;
    u64 local;
    u64 bytes;
    // The value of the signal.
    u64 value;
    // The slot for the reply, if the transfer waits for one.
    HeldSlot held_slot;
    // The opcode of its command in a ring.
    u32 opcode;

    FARPUT_DEVICE bool gets() const { return opcode == OP_GET; }
    FARPUT_DEVICE bool signals() const { return opcode >= OP_PUT_SIGNAL_SET; }
    FARPUT_DEVICE mlx5::TrailingSignal trailing_signal() const {
        return {opcode, signals() ? signal.within() : 0, value};
    }
};

// Sends a transfer whose local side the proxy or the NIC can reach, and waits if it holds a reply
// slot.
template <class Path> FARPUT_DEVICE Status send(const Transfer& call) {
    using Wire = typename Path::Wire;
    if (mlx5::reaches<Path>(call.producer, call.remote)) {
        return mlx5::copy(mlx5::pair_to(call.producer, call.remote.pe), call.held_slot,
                          call.remote.within(), call.local, call.bytes, call.trailing_signal());
    }
    // The command is built only after its space is reserved, so that it takes no registers during a
    // wait for room.
    const auto command = [&] {
        return Command{call.signals() ? 3U : 2U,
                       {{call.opcode, call.remote.pe, call.remote.offset, call.local},
                        more(call.bytes, call.held_slot.token),
                        more(call.value, call.signal.offset)}};
    };
    // Orders the group's writes of a source, and its reads of a destination, before the command.
    fence_system();
    const Status posted = reserve(call.producer, Wire::units(command()), [&](u64 first) {
                              Wire{call.producer}.write(first, command());
                          }).status;
    return posted == Status::Ok && call.held_slot.token != 0
               ? Wire{call.producer}.answer(call.held_slot, call.opcode).status
               : posted;
}

// For a local buffer in this PE's main heap, which the proxy or the NIC can access itself.
template <class Path> FARPUT_DEVICE Status send_in_place(Transfer& call) {
    if (!call.producer.has(CALL_BLOCKS)) {
        return send<Path>(call);
    }
    const auto with = [&](HeldSlot held_slot) {
        call.held_slot = held_slot;
        return Result<u64>{0, send<Path>(call)};
    };
    return with_reply_slot(call.producer, with).status;
}

// For a peer whose memory is mapped, so that the group can copy the data itself.
template <class Path, class Group>
FARPUT_DEVICE Status copy_mapped(const Transfer& call, Group group) {
    if (call.gets()) {
        group.sync();
        copy<true>(group, at<char>(call.local), call.remote.mapped(), call.bytes);
        group.sync();
        return Status::Ok;
    }
    const Status ready = lead(group, [&] { return wait_for_fence<Path>(call.producer); });
    if (ready != Status::Ok) {
        return ready;
    }
    copy<false>(group, call.remote.mapped(), at<char>(call.local), call.bytes);
    return lead(group, [&] {
        if (call.signals() || call.producer.has(FLAG_ON_HOST)) {
            // Completes the group's stores, for the peer, before any signal or later command.
            fence_system();
        }
        return Status::Ok;
    });
}

// Takes one pinned buffer for the whole group.
template <class Group>
FARPUT_DEVICE Status claim_staging(const Producer& producer, Group group, HeldSlot& held_slot) {
    const Status status = lead(group, [&] { return claim_staging_slot(producer, held_slot); });
    held_slot.token = group.share(held_slot.token);
    return status;
}

// Releases the staging buffer, once the group has synchronised. `status` is that of the last
// command that used it.
template <class Group>
FARPUT_DEVICE void release_staging(const Producer& producer, Group group, HeldSlot held_slot,
                                   Status status, bool was_read) {
    // Without a reply, the proxy may still use the buffer, so it stays locked.
    if (group.rank() == 0 &&
        (status == Status::Ok || status == Status::PeerFailed || status == Status::PeerFinished)) {
        if (was_read) {
            // Orders the group's reads of the buffer before its next user's writes.
            fence_system();
        }
        release_slot(producer, held_slot);
    }
}

// Neither the GPU nor the proxy can reach both sides, so the group copies through pinned buffers.
// The proxy never calls the GPU's driver, which could block behind the very kernel that is waiting
// for it.
template <class Path, class Group> FARPUT_DEVICE Status copy_staged(Transfer& piece, Group group) {
    struct {
        u64 local, bytes;
        u32 opcode;
    } left{piece.local, piece.bytes, piece.opcode};
    keep_in_memory(left);
    Status status = Status::Ok;
    do {
        status = claim_staging(piece.producer, group, piece.held_slot);
        if (status != Status::Ok) {
            return status;
        }
        piece.local = staging_of(piece.producer, piece.held_slot);
        piece.bytes = left.bytes < STAGING_BYTES ? left.bytes : STAGING_BYTES;
        // Only the last piece has the signal.
        piece.opcode = left.opcode == OP_GET || piece.bytes == left.bytes ? left.opcode : OP_PUT;
        if (!piece.gets()) {
            copy<false>(group, at<char>(piece.local), at<char>(left.local), piece.bytes);
        }
        status = lead(group, [&] { return send<Path>(piece); });
        if (piece.gets() && status == Status::Ok) {
            copy<true>(group, at<char>(left.local), at<char>(piece.local), piece.bytes);
        }
        group.sync();
        release_staging(piece.producer, group, piece.held_slot, status, piece.gets());
        left.local += piece.bytes;
        left.bytes -= piece.bytes;
        piece.remote.offset += piece.bytes;
    } while (left.bytes > 0 && status == Status::Ok);
    return status;
}

// Runs code that claims a staging buffer. On AMD's GPUs, single-thread callers in one wavefront
// take turns. Otherwise one could hold a buffer while stalled behind others that wait for one.
template <class Body> FARPUT_DEVICE Status in_turns(Thread /*group*/, Body body) {
    return Lanes::together(thread_in_block(), [&](Lanes) { return body(); });
}
template <class Group, class Body> FARPUT_DEVICE Status in_turns(Group /*group*/, Body body) {
    return body();
}

enum class Route { InPlace, Mapped, Staged, Inline };

// Chooses how the data of a transfer that has been located travels.
template <class Path> FARPUT_DEVICE Route route_of(const Transfer& call) {
    const Producer& producer = call.producer;
    const auto in_heap = [&] {
        return producer.has(CALL_LOCAL_IN_HEAP) || call.bytes == 0 ||
               contains(producer.state->segments, call.local, call.bytes);
    };
    if (mlx5::reaches<Path>(producer, call.remote)) {
        if (call.bytes <= (call.gets() ? 0 : mlx5::MOST_INLINE)) {
            return Route::Inline;
        }
        // The NIC can also read a device heap in place. Gets cannot use that, since the NIC's
        // writes to device memory may become visible only after their completion.
        if (!call.gets() && in_heap()) {
            return Route::InPlace;
        }
    }
    if (producer.has(FLAG_ON_HOST) && !call.remote.has(FLAG_DIRECT) && in_heap()) {
        return Route::InPlace;
    }
    return call.remote.mapped() != nullptr ? Route::Mapped : Route::Staged;
}

// Moves the data of a transfer that the GPU cannot copy by itself.
template <class Path, class Group>
FARPUT_DEVICE Status send_by(Route route, Transfer& call, Group group) {
    const Producer& producer = call.producer;
    if (Path::NIC && route == Route::Inline) {
        return lead(group, [&] {
            return mlx5::post_inline(mlx5::pair_to(producer, call.remote.pe), call.remote.within(),
                                     at<char>(call.local), call.bytes, call.trailing_signal());
        });
    }
    Status status = lead(group, [&] {
        const Status begun = begin_sending<Path>(producer, call.remote);
        return Path::RINGS && begun == Status::Ok && route == Route::InPlace
                   ? send_in_place<Path>(call)
                   : begun;
    });
    if (Path::RINGS && status == Status::Ok && route == Route::Staged) {
        status = in_turns(group, [&] { return copy_staged<Path>(call, group); });
    }
    // Keeps later NIC operations from overtaking what has gone to the same PE through the ring.
    if (status == Status::Ok && mlx5::serves<Path>(producer, call.remote.pe) &&
        !is_in_main_heap(producer, call.remote)) {
        status = lead(group, [&] { return complete_before_next<Path>(producer); });
    }
    return status;
}

// Checks all the arguments before any data moves.
template <bool Signals> FARPUT_DEVICE Status locate(Transfer& call) {
    Status status = locate(call.producer, call.remote, call.bytes, 1);
    if constexpr (!Signals) {
        return status;
    }
    if (status == Status::Ok) {
        status = locate(call.producer, call.signal, 8, 8);
        call.remote = call.bytes == 0 ? call.signal : call.remote;
    }
    return status == Status::Ok && call.opcode == OP_PUT_SIGNAL_ADD &&
                   call.signal.has(FLAG_NO_ATOMICS)
               ? stop_for_rule(call.producer, RULE_PEER_ATOMICS)
               : status;
}

// Every put and get that the direct path does not take in line.
template <class Path, bool Signals, class Group>
FARPUT_OUTLINED Status transfer_out_of_line(Caller caller, u32 opcode, u64 remote, u64 local,
                                            u64 bytes, u32 pe, u64 signal, u64 value) {
    const Group group;
    struct : Transfer {
        Route route;
        // The opcode of a signal that cannot travel with its data, or 0.
        u32 late_signal;
    } call{{producer_of(caller),
            target_of(caller, remote, pe),
            target_of(caller, signal, pe),
            local,
            bytes,
            value,
            {},
            opcode},
           {},
           0};
    keep_in_memory(call);
    Status status = locate<Signals>(call);
    if (Signals && status == Status::Ok && call.producer.has(FLAG_ORDERED)) {
        status = lead(group, [&] { return keep_order<Path>(call.producer, call.remote); });
    }
    if (status != Status::Ok) {
        return status;
    }
    call.route = route_of<Path>(call);
    const bool apart = Signals && call.signal.segment != call.remote.segment;
    if (apart || (Signals && call.route == Route::Mapped)) {
        call.late_signal = signal_opcode(call.opcode == OP_PUT_SIGNAL_ADD);
    }
    if (call.route == Route::Mapped) {
        status = copy_mapped<Path>(call, group);
    } else {
        call.opcode = apart ? OP_PUT : call.opcode;
        status = send_by<Path>(call.route, call, group);
    }
    if (!Signals || status != Status::Ok || call.late_signal == 0) {
        return status;
    }
    return lead_now(group, [&] {
        const Status sent =
            call.route == Route::Mapped ? Status::Ok : complete_before_next<Path>(call.producer);
        return sent == Status::Ok ? scalar_on<Path, Access::Update>(call.producer, call.signal,
                                                                    call.late_signal, call.value)
                                        .status
                                  : sent;
    });
}

// A put, a put with signal or a get, as `opcode` says. `flags` is `CALL_BLOCKS` or 0.
template <class Path, bool Signals = false, class Group>
FARPUT_DEVICE Status transfer(const Handle& handle, Group group, u32 opcode, u32 flags,
                              const void* symmetric, const void* local, u64 bytes, int pe,
                              void* variable = nullptr, u64 value = 0) {
    const bool adds = opcode == OP_PUT_SIGNAL_ADD;
    const auto is_inside = [&] {
        return all_of(in_heap(handle, symmetric, bytes),
                      !Signals || scalar_in_heap(handle, variable, 8));
    };
    const auto is_direct = [&] {
        return all_of(is_inside(), reaches<Path>(handle, pe, adds ? FLAG_NO_ATOMICS : 0));
    };
    const auto remote = [&] { return global(peer_address(handle, symmetric, pe)); };
    auto* own = static_cast<char*>(const_cast<void*>(local));
    u32 slow_path_bits = 0;
    const auto finish = [&] {
        keep_accesses_apart();
        return !Signals ? Status::Ok : lead_now(group, [&] {
            return signal_directly<Path>(handle, variable, adds, value, pe, slow_path_bits, true);
        });
    };
    if constexpr (Path::DIRECT) {
        // A small copy's time is its instruction count times the number of warps that run it. So
        // only warps with work check the call, and the others learn the result at the following
        // sync.
        bool done = true;
        group.sync();
        if (Signals && all_of(group.rank() == 0, is_direct())) {
            // Loads this during the copy, since the signal's fence would otherwise wait for it.
            slow_path_bits = cached_slow_path_bits(handle);
        }
        keep_accesses_apart();
        if (opcode == OP_GET ? has_work<true>(group, bytes) : has_work<false>(group, bytes)) {
            done =
                is_direct() && (opcode == OP_GET ? copy_whole<true>(group, own, remote(), bytes)
                                                 : copy_whole<false>(group, remote(), own, bytes));
        }
        if (__builtin_expect(!group.any(!done), 1)) {
            return finish();
        }
        if (is_direct()) {
            opcode == OP_GET ? copy_rest<true>(group, own, remote(), bytes)
                             : copy_rest<false>(group, remote(), own, bytes);
            group.sync();
            return finish();
        }
    }
    if (!accepts<Path>(handle)) {
        return Status::WrongVersion;
    }
    const bool checked = all_of(is_inside(), is_pe(handle, pe));
    flags |=
        (checked ? CALL_CHECKED : 0) | (in_heap(handle, local, bytes) ? CALL_LOCAL_IN_HEAP : 0);
    return transfer_out_of_line<Path, Signals, Group>(
        caller_of(handle, flags), opcode, place_of(handle, symmetric, checked), address_of(local),
        bytes, pe, Signals ? place_of(handle, variable, checked) : 0, value);
}

} // namespace farput::detail
