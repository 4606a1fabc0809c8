// What the rest of the device header calls, to go through the NIC and not through a ring.
//
// All that goes to one PE's main heap shares one queue pair, on which `post` makes fences and
// signals hold. An operation that the NIC lacks, or one on another segment, waits for that pair and
// then for its own completion, so it is in order with all the rest.
#pragma once

#include "mlx5_requests.hpp"
#include "ring.hpp"
#include "segments.hpp"

namespace farput::detail::mlx5 {

// Whether this context posts to the NIC for any PE. Other paths have no code for that.
template <class Path> FARPUT_DEVICE bool is_on(const Monitor& monitor) {
    return Path::NIC && monitor.has(FLAG_NIC);
}

FARPUT_DEVICE Mlx5Table* table_of(const Monitor& monitor) {
    return at<Mlx5Table>(monitor.state->mlx5);
}

FARPUT_DEVICE Mlx5Queue* queue_to(const Monitor& monitor, u64 pe) {
    return reinterpret_cast<Mlx5Queue*>(table_of(monitor) + 1) + pe;
}

// Whether it does so for `pe`. If not, nothing below may be called for that PE.
template <class Path> FARPUT_DEVICE bool serves(const Monitor& monitor, u32 pe) {
    return is_on<Path>(monitor) && queue_to(monitor, pe)->entries != 0;
}

template <class Path> FARPUT_DEVICE bool reaches(const Monitor& monitor, const Target& target) {
    return serves<Path>(monitor, target.pe) && is_in_main_heap(monitor, target);
}

FARPUT_DEVICE Pair pair_to(const Monitor& monitor, u32 pe) {
    return {monitor, table_of(monitor), queue_to(monitor, pe)};
}

// The proxy builds the other 64-bit atomics from the NIC's compare-and-swap, and has the target's
// CPU execute all 32-bit ones. So each word still has one kind of agent. `kind` is as for
// `any_atomic`.
FARPUT_DEVICE bool executes(u32 kind) {
    const u32 op = kind / 2;
    return kind % 2 == 1 && (op == ATOMIC_FETCH || op == ATOMIC_ADD || op == ATOMIC_COMPARE_SWAP);
}

// A slot that the NIC serves goes through its generations with no new reply, so the proxy's last
// one would in the end pass for a later request's.
FARPUT_DEVICE void forget_reply(const Monitor& monitor, Claim claim) {
    store_pair(reply_of(monitor, claim), 0, 0);
}

// A read of `operand` bytes, or an atomic. Holding a reply slot gives a thread a word of its own to
// fetch into.
FARPUT_DEVICE Result<u64> fetch(const Pair& pair, u64 opcode, u64 within, u64 operand,
                                u64 comparand) {
    return with_reply_slot(pair.monitor, [&](Claim claim) {
        forget_reply(pair.monitor, claim);
        const u64 word = 1 + pair.monitor.ring->memory.index * REPLY_SLOTS + claim.slot();
        return post_fetch(pair, opcode, within, operand, comparand, word);
    });
}

// A put or get whose local side is in this PE's main heap or in a staging buffer. With a claim on a
// slot, it waits until that side is free again.
FARPUT_DEVICE Status copy(const Pair& pair, Claim claim, u64 within, u64 local, u64 bytes,
                          const Sequel& sequel) {
    const Mlx5Table* table = pair.table;
    const SegmentEntry* heap = pair.monitor.state->segments;
    const u64 staging = pair.monitor.on_ring(0).ring->memory.staging;
    const Keyed own = !contains(heap, local, 1)
                          ? Keyed{table->staging_address, table->staging_key} + (local - staging)
                          : Keyed{table->heap_address, table->heap_key} + (local - heap->address);
    if (claim.token != 0) {
        forget_reply(pair.monitor, claim);
    }
    return post_copy(pair, within, own, bytes, sequel, claim.token != 0);
}

FARPUT_DEVICE bool rings_are_idle(const Monitor& monitor) {
    bool idle = true;
    FARPUT_ROLLED
    for (u32 index = monitor.first_ring(); index < monitor.end_ring(); ++index) {
        idle = idle && is_complete(monitor.on_ring(index).ring);
    }
    return idle;
}

// Makes the next entry of each pair wait for the entries before it, which it could otherwise pass.
// Returns whether that is all that a fence must do, since nothing is in a ring.
FARPUT_DEVICE bool fence(const Monitor& monitor) {
    // Orders earlier reservations before the count, for the threads that see it rise.
    fence_device();
    add_device(&table_of(monitor)->fences, 1);
    return rings_are_idle(monitor);
}

// Keeps the entries that have been lost so far from failing later quiets.
FARPUT_DEVICE void acknowledge_losses(const Monitor& monitor) {
    FARPUT_ROLLED
    for (u64 pe = 0; pe < monitor.state->size; ++pe) {
        Mlx5Queue* queue = queue_to(monitor, pe);
        if (broken(queue) != Status::Ok) {
            raise_device(&queue->forgiven, load_device(&queue->reserved));
        }
    }
}

} // namespace farput::detail::mlx5
