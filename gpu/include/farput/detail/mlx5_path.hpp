// The entry points through which the other headers post to the NIC instead of a ring.
//
// All operations on one PE's main heap share a queue pair, on which `post` keeps fences and signals
// in order. An operation that the NIC lacks, or one on another segment, first drains that pair and
// then waits for its own completion, so it stays in order with the rest.
#pragma once

#include "mlx5_requests.hpp"
#include "ring.hpp"
#include "segments.hpp"

namespace farput::detail::mlx5 {

// Whether this context posts to the NIC for any PE. Other paths have no code for that.
template <class Path> FARPUT_DEVICE bool is_on(const Producer& producer) {
    return Path::NIC && producer.has(FLAG_NIC);
}

FARPUT_DEVICE Mlx5Table* table_of(const Producer& producer) {
    return at<Mlx5Table>(producer.state->mlx5);
}

FARPUT_DEVICE Mlx5Queue* queue_to(const Producer& producer, u64 pe) {
    return reinterpret_cast<Mlx5Queue*>(table_of(producer) + 1) + pe;
}

// Whether this context posts to the NIC for `pe`. If not, nothing below may be called for that PE.
template <class Path> FARPUT_DEVICE bool serves(const Producer& producer, u32 pe) {
    return is_on<Path>(producer) && queue_to(producer, pe)->entries != 0;
}

template <class Path> FARPUT_DEVICE bool reaches(const Producer& producer, const Target& target) {
    return serves<Path>(producer, target.pe) && is_in_main_heap(producer, target);
}

FARPUT_DEVICE Pair pair_to(const Producer& producer, u32 pe) {
    return {producer, table_of(producer), queue_to(producer, pe)};
}

// Whether the NIC executes this atomic. The proxy builds the other 64-bit atomics from the NIC's
// compare-and-swap, and has the target's CPU execute all 32-bit ones. So NIC and CPU atomics never
// mix on one word. `kind` is as for `any_atomic`.
FARPUT_DEVICE bool executes(u32 kind) {
    const u32 op = kind / 2;
    return kind % 2 == 1 && (op == ATOMIC_FETCH || op == ATOMIC_ADD || op == ATOMIC_COMPARE_SWAP);
}

// When the NIC serves a request, the slot's generation advances but the proxy writes no reply. Once
// the generation wraps, the proxy's old reply could be taken for a new one, so it is cleared.
FARPUT_DEVICE void forget_reply(const Producer& producer, HeldSlot held_slot) {
    store_pair(reply_of(producer, held_slot), 0, 0);
}

// A read of `operand` bytes, or an atomic. Holding a reply slot gives a thread a word of its own to
// fetch into.
FARPUT_DEVICE Result<u64> fetch(const Pair& pair, u64 opcode, u64 within, u64 operand,
                                u64 comparand) {
    return with_reply_slot(pair.producer, [&](HeldSlot held_slot) {
        forget_reply(pair.producer, held_slot);
        const u64 word = 1 + pair.producer.ring->memory.index * REPLY_SLOTS + held_slot.slot();
        return post_fetch(pair, opcode, within, operand, comparand, word);
    });
}

// A put or get whose local side is in this PE's main heap or in a staging buffer. If it holds a
// reply slot, it waits until that side is free again.
FARPUT_DEVICE Status copy(const Pair& pair, HeldSlot held_slot, u64 within, u64 local, u64 bytes,
                          const TrailingSignal& trailing_signal) {
    const Mlx5Table* table = pair.table;
    const SegmentEntry* heap = pair.producer.state->segments;
    const u64 staging = pair.producer.on_ring(0).ring->memory.staging;
    const Keyed own = !contains(heap, local, 1)
                          ? Keyed{table->staging_address, table->staging_key} + (local - staging)
                          : Keyed{table->heap_address, table->heap_key} + (local - heap->address);
    if (held_slot.token != 0) {
        forget_reply(pair.producer, held_slot);
    }
    return post_copy(pair, within, own, bytes, trailing_signal, held_slot.token != 0);
}

FARPUT_DEVICE bool rings_are_idle(const Producer& producer) {
    bool idle = true;
    FARPUT_ROLLED
    for (u32 index = producer.first_ring(); index < producer.end_ring(); ++index) {
        idle = idle && is_complete(producer.on_ring(index).ring);
    }
    return idle;
}

// Makes the next entry on each pair wait for the earlier ones, which it could otherwise overtake.
// Returns true if the rings are idle, in which case the fence needs nothing more.
FARPUT_DEVICE bool fence(const Producer& producer) {
    // Orders earlier reservations before the count, for the threads that see it rise.
    fence_device();
    add_device(&table_of(producer)->fences, 1);
    return rings_are_idle(producer);
}

// Keeps the entries that have been lost so far from failing later quiets.
FARPUT_DEVICE void acknowledge_losses(const Producer& producer) {
    FARPUT_ROLLED
    for (u64 pe = 0; pe < producer.state->size; ++pe) {
        Mlx5Queue* queue = queue_to(producer, pe);
        if (broken(queue) != Status::Ok) {
            raise_device(&queue->acknowledged_lost, load_device(&queue->reserved));
        }
    }
}

} // namespace farput::detail::mlx5
