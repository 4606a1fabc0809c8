// Choosing a path for a put or get: the ring, the NIC, direct loads and stores, or staging.
#pragma once

#include "../group.hpp"
#include "scalar.hpp"
#include "shortcut.hpp"

namespace farput::detail {

// What follows a put. `opcode` is `OP_PUT` if nothing does.
struct Signal {
    u64 opcode;
    Target variable;
    u64 value;
};

// Sends a put or get whose local side the proxy can reach, and waits if it has a claim.
FARPUT_DEVICE Status send(const Handle& handle, const Ring& ring, const Target& remote, u64 local,
                          u64 bytes, const Signal& signal, Claim claim) {
    if (const mlx5::Path path(handle, remote.pe); path.is_open()) {
        return path.copy(ring, claim, remote.within, local, bytes,
                         {signal.opcode, signal.variable.within, signal.value});
    }
    const Cell first{signal.opcode, remote.pe, remote.offset(handle), local};
    const Cell second = more(bytes, claim.token);
    // Orders the group's writes of a source, and its reads of a destination, before the command.
    fence_system();
    if (signal.opcode == OP_PUT || signal.opcode == OP_GET) {
        return (claim.token == 0 ? ring.post({first, second}) : ring.ask(claim, {first, second}))
            .status;
    }
    const Cell third = more(signal.value, signal.variable.offset(handle));
    return (claim.token == 0 ? ring.post({first, second, third})
                             : ring.ask(claim, {first, second, third}))
        .status;
}

// The local side is in this PE's host heap, so the proxy moves the data.
template <bool Blocks, class Group>
FARPUT_DEVICE Status by_proxy(const Handle& handle, Group group, const Target& remote, u64 local,
                              u64 bytes, const Signal& signal) {
    return lead(group, [&] {
        const Ring ring = Ring::of_this_block(handle);
        const auto with = [&](Claim claim) {
            return Result<u64>{0, send(handle, ring, remote, local, bytes, signal, claim)};
        };
        return (Blocks ? ring.request(with) : with({})).status;
    });
}

// What the first thread of a group does once all have stored a put's data.
FARPUT_DEVICE Status after_copy(const Handle& handle, const Signal& signal) {
    // Completes the group's stores, for the peer, before any signal or later command.
    fence_system();
    return signal.opcode == OP_PUT
               ? Status::Ok
               : detail::signal(handle, signal.variable, signal.opcode == OP_PUT_SIGNAL_ADD,
                                signal.value);
}

// The peer is mapped, so the group moves the data.
template <class Group>
FARPUT_DEVICE Status directly(const Handle& handle, Group group, char* remote, char* local,
                              u64 bytes, const Signal& signal) {
    if (signal.opcode == OP_GET) {
        group.sync();
        copy<true>(group, local, remote, bytes);
        group.sync();
        return Status::Ok;
    }
    if (has(handle, FLAG_DEVICE_PEERS)) {
        // Nothing is in a ring, and every fence or quiet covers direct stores.
        if (group.any(refusal(handle) != Status::Ok)) {
            return stopped(monitor_of(handle));
        }
    } else if (const Status ready = lead(group, [&] { return honour_fence(handle); });
               ready != Status::Ok) {
        return ready;
    }
    copy<false>(group, remote, local, bytes);
    if (signal.opcode == OP_PUT && !has(handle, FLAG_HOST_HEAP)) {
        group.sync();
        return Status::Ok;
    }
    return lead(group, [&] { return after_copy(handle, signal); });
}

// Takes one pinned buffer for the whole group.
template <class Group>
FARPUT_DEVICE Result<Claim> claim_staging(const Handle& handle, Group group, const Ring& ring) {
    Result<Claim> slot{};
    const Status status = lead(group, [&] {
        return (slot = ring.claim(handle.reply_slots, handle.staging_slots)).status;
    });
    return {{group.share(slot.value.token)}, status};
}

// Gives it back, once the group has synchronised. `status` is that of the last command to use it.
template <class Group>
FARPUT_DEVICE void release_staging(Group group, const Ring& ring, Claim slot, Status status,
                                   bool was_read) {
    // Without a reply the proxy may yet use the buffer, so nobody else gets it.
    if (group.rank() == 0 &&
        (status == Status::Ok || status == Status::PeerFailed || status == Status::PeerFinished)) {
        if (was_read) {
            // Orders the group's reads of the buffer before its next user's writes.
            fence_system();
        }
        ring.release(slot);
    }
}

// Neither can reach both sides, so the group copies through pinned buffers. The proxy never calls
// the GPU's driver, which could block behind the very kernel that is waiting for it.
template <class Group>
FARPUT_DEVICE Status staged(const Handle& handle, Group group, Target remote, char* local,
                            u64 bytes, const Signal& signal) {
    const Ring ring = Ring::of_this_block(handle);
    const bool gets = signal.opcode == OP_GET;
    Status status = Status::Ok;
    do {
        const u64 piece = bytes < STAGING_BYTES ? bytes : STAGING_BYTES;
        const Result<Claim> slot = claim_staging(handle, group, ring);
        if (!slot.ok()) {
            return slot.status;
        }
        const u64 buffer = ring.staging(slot.value);
        if (!gets) {
            copy<false>(group, at<char>(buffer), local, piece);
        }
        const Signal own = gets || piece == bytes ? signal : Signal{OP_PUT, {}, 0};
        status =
            lead(group, [&] { return send(handle, ring, remote, buffer, piece, own, slot.value); });
        if (gets && status == Status::Ok) {
            copy<true>(group, local, at<char>(buffer), piece);
        }
        group.sync();
        release_staging(group, ring, slot.value, status, gets);
        local += piece;
        remote.within += piece;
        bytes -= piece;
    } while (bytes > 0 && status == Status::Ok);
    return status;
}

// Runs what takes a staging buffer. Lone threads in lockstep take turns, or one would hold a buffer
// while it waits for others to get one.
template <class Group, class Body> FARPUT_DEVICE Status in_turns(Group group, Body body) {
    if constexpr (LOCKSTEP) {
        return Lanes::together(group.size() == 1 ? thread_in_block() : 0,
                               [&](Lanes) { return body(); });
    } else {
        return body();
    }
}

// A put, a put with signal or a get, as `signal.opcode` says.
template <bool Blocks, class Group>
FARPUT_DEVICE Status transfer(const Handle& handle, Group group, const void* symmetric,
                              const void* local, u64 bytes, int pe, const Signal& signal) {
    if (signal.variable.status == Status::Ok &&
        (signal.opcode == OP_GET
             ? copy_by_shortcut<true>(handle, group, symmetric, local, bytes, pe)
             : copy_by_shortcut<false>(handle, group, symmetric, local, bytes, pe))) {
        return signal.opcode <= OP_GET
                   ? Status::Ok
                   : lead_now(group, [&] { return after_copy(handle, signal); });
    }
    const Target remote = locate(handle, symmetric, bytes, 1, pe);
    if (remote.status != Status::Ok || signal.variable.status != Status::Ok) {
        return remote.status != Status::Ok ? remote.status : signal.variable.status;
    }
    if (signal.opcode >= OP_PUT_SIGNAL_SET && has(handle, FLAG_ORDERED) &&
        !has(handle, FLAG_DEVICE_PEERS)) {
        // On the direct path, the fence before the signal does this.
        const Status ordered = lead(group, [&] { return keep_order(handle, remote.pe); });
        if (ordered != Status::Ok) {
            return ordered;
        }
    }
    const u64 address = reinterpret_cast<u64>(local);
    if (const mlx5::Path path(handle, remote.pe); path.is_open()) {
        const bool puts = signal.opcode != OP_GET;
        if (bytes <= (puts ? mlx5::MOST_INLINE : 0)) {
            const mlx5::Sequel sequel{signal.opcode, signal.variable.within, signal.value};
            return lead(group, [&] {
                return mlx5::post_inline(path.pair(), remote.within, local, bytes, sequel);
            });
        }
        // The NIC reads a device heap too. What it writes there may show after its completion.
        if (puts && in_heap(handle, local, bytes)) {
            return by_proxy<Blocks>(handle, group, remote, address, bytes, signal);
        }
    }
    if (has(handle, FLAG_HOST_HEAP) && (bytes == 0 || in_heap(handle, local, bytes))) {
        return by_proxy<Blocks>(handle, group, remote, address, bytes, signal);
    }
    char* mapped = remote.direct(handle);
    if (DIRECT_ONLY || mapped != nullptr) {
        return directly(handle, group, mapped, at<char>(address), bytes, signal);
    }
    return aside(handle, [=](const Handle& same) {
        return in_turns(
            group, [&] { return staged(same, group, remote, at<char>(address), bytes, signal); });
    });
}

} // namespace farput::detail
