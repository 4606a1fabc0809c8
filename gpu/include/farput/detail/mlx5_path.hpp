// What the rest of the device header calls, to go through the NIC and not through a ring.
//
// All that goes to one PE shares one queue pair, which keeps writes ahead of what follows them. An
// operation that the NIC lacks waits for that pair, and then for its own reply, so it is in order
// with all the rest.
#pragma once

#include "mlx5_requests.hpp"
#include "ring.hpp"

namespace farput::detail::mlx5 {

// The proxy builds the other 64-bit atomics from the NIC's compare-and-swap, and has the target's
// CPU execute all 32-bit ones. So each word still has one kind of agent.
template <u64 Op, class Word>
constexpr bool EXECUTES = sizeof(Word) == 8 &&
                          (Op == ATOMIC_FETCH || Op == ATOMIC_ADD || Op == ATOMIC_COMPARE_SWAP);

// Unless a kernel asks for this path, it is closed at compile time and leaves no code.
#ifdef FARPUT_MLX5
constexpr bool WANTED = true;
#else
constexpr bool WANTED = false;
#endif

// Whether this context posts to the NIC for any PE.
FARPUT_DEVICE bool is_on(const Handle& handle) { return WANTED && handle.mlx5 != 0; }

FARPUT_DEVICE Mlx5Queue* queue_to(const Handle& handle, u64 pe) {
    return at<Mlx5Queue>(handle.mlx5 + sizeof(Mlx5Table) + pe * sizeof(Mlx5Queue));
}

// The way to one PE's heap.
class Path {
  public:
    FARPUT_DEVICE Path(const Handle& handle, u64 pe)
        : handle_(handle), pair_{monitor_of(handle), at<Mlx5Table>(handle.mlx5),
                                 queue_to(handle, pe)} {}

    // If not, the PE is reached as it is without a NIC, and nothing below may be called.
    FARPUT_DEVICE bool is_open() const {
        return WANTED && load_constant_if(is_on(handle_), &pair_.queue->entries) != 0;
    }

    FARPUT_DEVICE const Pair& pair() const { return pair_; }

    FARPUT_DEVICE Result<u64> load(u64 within, u64 bytes) const {
        return fetch(MLX5_READ, within, bytes, 0);
    }

    template <u64 Op, bool Fetches>
    FARPUT_DEVICE Result<u64> atomic(u64 within, u64 operand, u64 comparand) const {
        const u64 opcode = Op == ATOMIC_COMPARE_SWAP ? MLX5_COMPARE_SWAP : MLX5_FETCH_ADD;
        const u64 value = Op == ATOMIC_FETCH ? 0 : operand;
        return Fetches ? fetch(opcode, within, value, comparand)
                       : post_fetch(pair_, opcode, within, value, comparand, 0);
    }

    // A put or get whose local side is in this PE's heap or in a staging buffer. With a claim on a
    // slot of `ring`, it waits until that side is free again.
    FARPUT_DEVICE Status copy(const Ring& ring, Claim claim, u64 within, u64 local, u64 bytes,
                              const Sequel& sequel) const {
        const Mlx5Table* table = pair_.table;
        const Keyed own =
            local - handle_.heap < handle_.heap_size
                ? Keyed{table->heap_address, table->heap_key} + (local - handle_.heap)
                : Keyed{table->staging_address, table->staging_key} + (local - handle_.staging);
        if (claim.token != 0) {
            forget_reply(ring, claim);
        }
        return post_copy(pair_, within, own, bytes, sequel, claim.token != 0);
    }

  private:
    // A slot that the NIC serves goes through its generations with no new reply, so the proxy's
    // last one would in the end pass for a later request's.
    FARPUT_DEVICE void forget_reply(const Ring& ring, Claim claim) const {
        store_pair(reply_of(handle_, ring.wire().ring, claim), 0, 0);
    }

    // Holding a reply slot gives a thread a word of its own to fetch into.
    FARPUT_DEVICE Result<u64> fetch(u64 opcode, u64 within, u64 operand, u64 comparand) const {
        const Ring ring = Ring::of_this_block(handle_);
        return ring.request([&](Claim claim) {
            forget_reply(ring, claim);
            const u64 word = 1 + ring.wire().ring * handle_.reply_slots + claim.slot();
            return post_fetch(pair_, opcode, within, operand, comparand, word);
        });
    }

    const Handle& handle_;
    Pair pair_;
};

FARPUT_DEVICE bool rings_are_idle(const Handle& handle) {
    bool idle = true;
    FARPUT_ROLLED
    for (u32 index = Ring::first(handle); index < Ring::end(handle); ++index) {
        const RingState* state = Ring(handle, index).state();
        idle = idle && acquire_device(&state->completed) >> 1 >= load_device(&state->write_index);
    }
    return idle;
}

// Makes the next entry of each pair wait for the atomics before it, which it could otherwise pass.
// Returns whether that is all that a fence must do, since nothing is in a ring.
FARPUT_DEVICE bool fence(const Handle& handle) {
    // Orders earlier reservations before the count, for the threads that see it rise.
    fence_device();
    add_device(&at<Mlx5Table>(handle.mlx5)->fences, 1);
    return rings_are_idle(handle);
}

// Keeps the entries that have been lost so far from failing later quiets.
FARPUT_DEVICE void acknowledge_losses(const Handle& handle) {
    FARPUT_ROLLED
    for (u64 pe = 0; is_on(handle) && !has_other_version(handle) && pe < handle.size; ++pe) {
        Mlx5Queue* queue = queue_to(handle, pe);
        if (broken(queue) != Status::Ok) {
            raise_device(&queue->forgiven, load_device(&queue->reserved));
        }
    }
}

} // namespace farput::detail::mlx5
