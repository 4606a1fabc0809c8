// Choosing a path for a store, load or atomic: the ring, the NIC, or the GPU's own. Each takes a
// target from `aim`, and refuses a bad one.
#pragma once

#include "order.hpp"
#include "target.hpp"

namespace farput::detail {

template <unsigned Bytes> constexpr u64 LOG2 = Bytes == 8 ? 3 : Bytes / 2;

// The usual case of the proxy path, behind one branch. A scalar reaches even a mapped host heap
// sooner through the ring, where its warp's are one burst.
FARPUT_DEVICE bool is_for_ring(const Handle& handle, const Target& target) {
    return all_of(target.status == Status::Ok, has(handle, FLAG_HOST_HEAP), !mlx5::is_on(handle));
}

template <unsigned Bytes>
FARPUT_DEVICE Status store(const Handle& handle, const Target& to, u64 value) {
    if (!is_for_ring(handle, to)) {
        if (to.status != Status::Ok) {
            return refuse(handle, to, Bytes);
        }
        if (const mlx5::Path path(handle, to.pe); path.is_open()) {
            return mlx5::post_store(path.pair(), to.within, value, Bytes);
        }
        const Status status = refusal(handle);
        char* mapped = has(handle, FLAG_HOST_HEAP) ? nullptr : to.direct(handle);
        if (has(handle, FLAG_DEVICE_PEERS) || (mapped != nullptr && is_past_fence(handle))) {
            if (status == Status::Ok) {
                store_host<Bytes>(mapped, value);
            }
            return status;
        }
    }
    return Ring::of_this_block(handle)
        .post({{OP_STORE + LOG2<Bytes>, to.pe, to.offset(handle), value}})
        .status;
}

template <unsigned Bytes>
FARPUT_DEVICE Result<u64> load_by_proxy(const Handle& handle, const Target& from) {
    const Ring ring = Ring::of_this_block(handle);
    return ring.request([&](Claim claim) {
        return ring.ask(claim,
                        {{OP_LOAD + LOG2<Bytes>, from.pe, from.offset(handle), claim.token}});
    });
}

template <unsigned Bytes> FARPUT_DEVICE Result<u64> load(const Handle& handle, const Target& from) {
    if (!is_for_ring(handle, from)) {
        if (from.status != Status::Ok) {
            return {0, refuse(handle, from, Bytes)};
        }
        if (const mlx5::Path path(handle, from.pe); path.is_open()) {
            return path.load(from.within, Bytes);
        }
        const char* mapped = has(handle, FLAG_HOST_HEAP) ? nullptr : from.direct(handle);
        if (DIRECT_ONLY || mapped != nullptr) {
            return {acquire_host<Bytes>(mapped), Status::Ok};
        }
    }
    return load_by_proxy<Bytes>(handle, from);
}

template <u64 Op, bool Fetches, class Word>
FARPUT_DEVICE Word atomic_at(char* address, Word operand, Word comparand) {
    auto* word = reinterpret_cast<Word*>(address);
    if constexpr (Op == ATOMIC_ADD && !Fetches) {
        add_direct(word, operand);
        return 0;
    } else {
        return atomic_direct<Op>(word, operand, comparand);
    }
}

// `kind` is twice the number of the operation, plus 1 for a word of 64 bits.
FARPUT_DEVICE Result<u64> fetch_by_proxy(const Handle& handle, const Target& on, u64 kind,
                                         u64 operand, u64 comparand) {
    const Ring ring = Ring::of_this_block(handle);
    const Cell first{OP_LONG_ATOMIC + kind, on.pe, on.offset(handle), operand};
    return ring.request([&](Claim claim) {
        return ring.ask(claim, {first, more(comparand, claim.token)});
    });
}

// Unless GPUs have mapped every heap, all atomics go to the proxy: the GPU's atomics on a word lose
// the updates of a CPU or a NIC. If `ordered`, it follows what its channel has sent to that PE.
template <u64 Op, bool Fetches, class Word>
FARPUT_DEVICE Result<u64> atomic(const Handle& handle, const Target& on, Word operand,
                                 Word comparand, bool ordered = false) {
    if (!all_of(is_for_ring(handle, on), !ordered)) {
        if (on.status != Status::Ok) {
            return {0, refuse(handle, on, sizeof(Word))};
        }
        if (const Status kept = ordered ? keep_order(handle, on.pe) : Status::Ok;
            kept != Status::Ok) {
            return {0, kept};
        }
        if (const mlx5::Path path(handle, on.pe); path.is_open()) {
            if constexpr (mlx5::EXECUTES<Op, Word>) {
                return path.atomic<Op, Fetches>(on.within, operand, comparand);
            } else if constexpr (!Fetches) {
                // No quiet will hear of its loss, so the call says so itself.
                return {0, atomic<Op, true>(handle, on, operand, comparand).status};
            } else if (const Status drained = mlx5::drain(path.pair()); drained != Status::Ok) {
                return {0, drained};
            }
        }
        if (has(handle, FLAG_DEVICE_PEERS)) {
            const Status status = refusal(handle);
            char* word = on.direct(handle);
            return {status == Status::Ok ? atomic_at<Op, Fetches>(word, operand, comparand) : 0,
                    status};
        }
    }
    const u64 kind = 2 * Op + sizeof(Word) / 8;
    if constexpr (Fetches) {
        return fetch_by_proxy(handle, on, kind, operand, comparand);
    } else {
        return Ring::of_this_block(handle).post(
            {{OP_ATOMIC + kind, on.pe, on.offset(handle), operand}});
    }
}

FARPUT_DEVICE Status signal(const Handle& handle, const Target& variable, bool adds, u64 value) {
    return adds ? atomic<ATOMIC_ADD, false, u64>(handle, variable, value, 0).status
                : store<8>(handle, variable, value);
}

} // namespace farput::detail
