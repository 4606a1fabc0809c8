// Stores, loads, atomics and signals: the direct path in line, and the choice among the others.
#pragma once

#include "any_atomic.hpp"
#include "order.hpp"

namespace farput::detail {

template <unsigned Bytes> constexpr u32 LOG2 = Bytes == 8 ? 3 : Bytes / 2;

// The kinds of scalar call. Each has its own out-of-line code, so a kernel contains only the kinds
// that it uses. An update is a signal, or an atomic that returns nothing.
enum class Access { Store, Update, Load, Fetch };

// A scalar call out of line. `opcode` is that of its command in a ring.
struct Scalar {
    Producer producer;
    Target target;
    u64 operand;
    u64 comparand;
    u32 opcode;
    Result<u64> result;

    FARPUT_DEVICE bool is_atomic() const { return opcode >= OP_ATOMIC; }
    FARPUT_DEVICE bool is_load() const { return opcode >= OP_LOAD && !is_atomic(); }

    // An atomic's operation and width, encoded as for `any_atomic`.
    FARPUT_DEVICE u32 kind() const { return opcode % 16; }

    FARPUT_DEVICE u32 bytes() const {
        return is_atomic() ? 4U << kind() % 2 : 1U << (opcode - OP_STORE) % 4;
    }
};

template <class Wire, Access Kind> FARPUT_DEVICE Result<u64> by_ring(const Scalar& call) {
    const Wire wire{call.producer};
    // The command is built only after its space is reserved, so that it takes no registers during a
    // wait for room.
    const auto command = [&](u64 token) {
        const Cell first{call.opcode, call.target.pe, call.target.offset,
                         Kind == Access::Load ? token : call.operand};
        return Kind == Access::Fetch ? Command{2, {first, more(call.comparand, token)}}
                                     : Command{1, {first}};
    };
    const auto send = [&](const HeldSlot& held_slot) {
        return reserve(call.producer, Wire::units(command(0)),
                       [&](u64 first) { wire.write(first, command(held_slot.token)); });
    };
    if constexpr (Kind == Access::Store || Kind == Access::Update) {
        return send({});
    } else {
        return with_reply_slot(call.producer, [&](const HeldSlot& held_slot) {
            const Result<u64> sent = send(held_slot);
            return sent.ok() ? wire.answer(held_slot, call.opcode) : sent;
        });
    }
}

// Performs the load, store or atomic on mapped memory, choosing the instruction at run time.
template <Access Kind> FARPUT_OUTLINED u64 access_mapped(const Scalar& call) {
    char* address = call.target.mapped();
    if (Kind == Access::Fetch || (Kind == Access::Update && call.is_atomic())) {
        return any_atomic(call.kind(), address, call.operand, call.comparand);
    }
    if constexpr (Kind == Access::Load) {
        switch (call.bytes()) {
        case 1: return load_host<1>(address);
        case 2: return load_host<2>(address);
        case 4: return load_host<4>(address);
        default: return load_host<8>(address);
        }
    }
    switch (call.bytes()) {
    case 1: store_host<1>(address, call.operand); break;
    case 2: store_host<2>(address, call.operand); break;
    case 4: store_host<4>(address, call.operand); break;
    default: store_host<8>(address, call.operand);
    }
    return 0;
}

// A call to a PE that the NIC serves.
template <class Path> FARPUT_OUTLINED Result<u64> by_nic(Scalar& call) {
    using Wire = typename Path::Wire;
    const mlx5::Pair pair = mlx5::pair_to(call.producer, call.target.pe);
    if (is_in_main_heap(call.producer, call.target)) {
        const u64 within = call.target.within();
        if (!call.is_atomic()) {
            return call.is_load()
                       ? mlx5::fetch(pair, MLX5_READ, within, call.bytes(), 0)
                       : Result<u64>{0, mlx5::post_store(pair, within, call.operand, call.bytes())};
        }
        if (mlx5::executes(call.kind())) {
            const u32 op = call.kind() / 2;
            const u64 opcode = op == ATOMIC_COMPARE_SWAP ? MLX5_COMPARE_SWAP : MLX5_FETCH_ADD;
            const u64 value = op == ATOMIC_FETCH ? 0 : call.operand;
            return call.opcode >= OP_LONG_ATOMIC
                       ? mlx5::fetch(pair, opcode, within, value, call.comparand)
                       : mlx5::post_fetch(pair, opcode, within, value, call.comparand, 0);
        }
    }
    if (const Status drained = mlx5::drain(pair); drained != Status::Ok) {
        return {0, drained};
    }
    if (call.is_atomic()) {
        // Sent as a fetch, because the reply says when it is complete and whether it was lost.
        call.opcode = OP_LONG_ATOMIC + call.kind();
        return by_ring<Wire, Access::Fetch>(call);
    }
    if (call.is_load()) {
        return by_ring<Wire, Access::Load>(call);
    }
    const Status sent = by_ring<Wire, Access::Update>(call).status;
    return {0, sent == Status::Ok ? complete_before_next<Path>(call.producer) : sent};
}

// Whether the GPU does the call itself. Unless GPUs have mapped every part of a segment, its
// atomics go to the proxy: the GPU's atomics on a word lose the updates of a CPU or a NIC.
FARPUT_DEVICE bool goes_directly(const Scalar& call) {
    const Target& target = call.target;
    // Even for a mapped host heap the ring is faster, since a warp's scalars travel as one burst.
    const bool allowed =
        target.has(FLAG_DIRECT) ||
        (!call.is_atomic() && !(target.has(FLAG_ON_HOST) && call.producer.has(FLAG_ON_HOST)));
    // A store that must wait for a fence goes through the ring instead, behind that fence.
    return allowed && target.mapped() != nullptr &&
           (target.has(FLAG_DIRECT) || call.is_load() || is_past_fence(call.producer));
}

// Validates a call, and performs it unless it must go through the ring. Returns true if it must.
// Otherwise the outcome is in `call.result`.
template <class Path, Access Kind> FARPUT_DEVICE bool do_unless_for_ring(Scalar& call) {
    const Producer& producer = call.producer;
    Status status = locate(producer, call.target, call.bytes(), call.bytes());
    constexpr bool MAY_BE_ATOMIC = Kind == Access::Update || Kind == Access::Fetch;
    if (MAY_BE_ATOMIC && status == Status::Ok && call.is_atomic() &&
        call.target.has(FLAG_NO_ATOMICS)) {
        status = stop_for_rule(producer, RULE_PEER_ATOMICS);
    }
    if (MAY_BE_ATOMIC && status == Status::Ok) {
        status = keep_order<Path>(producer, call.target);
    }
    call.result = {0, status};
    if (status != Status::Ok) {
        return false;
    }
    if (mlx5::serves<Path>(producer, call.target.pe)) {
        if constexpr (Path::NIC) {
            call.result = by_nic<Path>(call);
        }
        return false;
    }
    if (!goes_directly(call)) {
        call.result.status = begin_sending<Path>(producer, call.target);
        return call.result.ok();
    }
    if (Kind != Access::Load) {
        call.result.status = known_stop(producer.state);
    }
    if (call.result.ok()) {
        call.result.value = access_mapped<Kind>(call);
    }
    return false;
}

// Handles every scalar call that the inline direct path does not. With `FLAG_ORDERED`, the call
// follows what its channel has sent to that PE. It changes no memory once the context has stopped.
template <class Path, Access Kind>
FARPUT_OUTLINED Result<u64> scalar_out_of_line(Caller caller, u64 place, u32 pe, u32 opcode,
                                               u64 operand, u64 comparand) {
    // The usual case of the proxy path is behind one branch.
    constexpr u32 USUAL = CALL_CHECKED | FLAG_ON_HOST;
    constexpr u32 UNUSUAL = FLAG_ORDERED | (Path::NIC ? FLAG_NIC : 0);
    Scalar call{producer_of(caller), target_of(caller, place, pe), operand, comparand, opcode, {}};
    const bool usual = Path::RINGS && (caller.options & (USUAL | UNUSUAL)) == USUAL;
    if (!usual) {
        keep_in_memory(call);
        if (!do_unless_for_ring<Path, Kind>(call)) {
            return call.result;
        }
    }
    if constexpr (Path::RINGS) {
        return by_ring<typename Path::Wire, Kind>(call);
    } else {
        return call.result;
    }
}

// Like `scalar_out_of_line`, for an out-of-line caller that has already located its target.
template <class Path, Access Kind>
FARPUT_DEVICE Result<u64> scalar_on(const Producer& producer, const Target& target, u32 opcode,
                                    u64 operand = 0) {
    const bool main = is_in_main_heap(producer, target);
    const u64 place =
        main ? target.offset : load_cached(&target.segment->address) + target.within();
    return scalar_out_of_line<Path, Kind>(producer.caller(main ? CALL_CHECKED : 0, FLAG_ORDERED),
                                          place, target.pe, opcode, operand, 0);
}

// Calls `scalar_out_of_line` for a scalar of `bytes`, with the flags in `unless` cleared.
template <class Path, Access Kind>
FARPUT_DEVICE Result<u64> call_out_of_line(const Handle& handle, u32 unless, const void* address,
                                           u32 bytes, int pe, u32 opcode, u64 operand = 0,
                                           u64 comparand = 0) {
    if (!accepts<Path>(handle)) {
        return {0, Status::WrongVersion};
    }
    const bool checked = all_of(is_pe(handle, pe), scalar_in_heap(handle, address, bytes));
    return scalar_out_of_line<Path, Kind>(caller_of(handle, checked ? CALL_CHECKED : 0, unless),
                                          place_of(handle, address, checked), pe, opcode, operand,
                                          comparand);
}

template <class Path>
FARPUT_DEVICE bool is_direct_scalar(const Handle& handle, const void* address, u32 bytes, int pe,
                                    u32 unless = 0) {
    return all_of(reaches<Path>(handle, pe, unless), scalar_in_heap(handle, address, bytes));
}

template <class Path, unsigned Bytes>
FARPUT_DEVICE Status store(const Handle& handle, void* to, u64 value, int pe) {
    const bool direct = is_direct_scalar<Path>(handle, to, Bytes, pe);
    if (SPACED_HEAPS || direct) {
        // A predicated store lets the address be computed in parallel with the checks.
        store_host_if<Bytes>(direct, peer_address(handle, to, pe), value);
    }
    if (__builtin_expect(direct, 1)) {
        return Status::Ok;
    }
    return call_out_of_line<Path, Access::Store>(handle, FLAG_ORDERED, to, Bytes, pe,
                                                 OP_STORE + LOG2<Bytes>, value)
        .status;
}

template <class Path, unsigned Bytes>
FARPUT_DEVICE Result<u64> load(const Handle& handle, const void* from, int pe) {
    if (__builtin_expect(is_direct_scalar<Path>(handle, from, Bytes, pe), 1)) {
        return {load_host<Bytes>(peer_address(handle, from, pe)), Status::Ok};
    }
    return call_out_of_line<Path, Access::Load>(handle, FLAG_ORDERED, from, Bytes, pe,
                                                OP_LOAD + LOG2<Bytes>);
}

template <class Path, u64 Op, bool Fetches, class Word>
FARPUT_DEVICE Result<u64> atomic(const Handle& handle, const void* on, Word operand, Word comparand,
                                 int pe) {
    const bool direct =
        all_of(reaches_by_atomics<Path>(handle, pe), scalar_in_heap(handle, on, sizeof(Word)));
    if (__builtin_expect(direct, 1)) {
        auto* word = reinterpret_cast<Word*>(peer_address(handle, on, pe));
        if constexpr (Op == ATOMIC_ADD && !Fetches) {
            add_direct(word, operand);
            return {0, Status::Ok};
        } else {
            return {atomic_direct<Op>(word, operand, comparand), Status::Ok};
        }
    }
    constexpr u32 OPCODE = (Fetches ? OP_LONG_ATOMIC : OP_ATOMIC) + 2 * Op + sizeof(Word) / 8;
    constexpr Access KIND = Fetches ? Access::Fetch : Access::Update;
    return call_out_of_line<Path, KIND>(handle, 0, on, sizeof(Word), pe, OPCODE, operand,
                                        comparand);
}

FARPUT_DEVICE u32 signal_opcode(bool adds) {
    return adds ? OP_ATOMIC + 2 * ATOMIC_ADD + 1 : OP_STORE + LOG2<8>;
}

FARPUT_DEVICE u32 cached_slow_path_bits(const Handle& handle) {
    return static_cast<u32>(load_cached(&at<ContextState>(handle.state)->slow_path_bits));
}

template <class Path>
FARPUT_DEVICE Status signal_out_of_line(const Handle& handle, void* variable, bool adds, u64 value,
                                        int pe) {
    return call_out_of_line<Path, Access::Update>(handle, 0, variable, 8, pe, signal_opcode(adds),
                                                  value)
        .status;
}

// Sends a signal on the direct path. A signal promises that earlier data has arrived, so it takes
// the slow path once any bit of `slow_path_bits` is set. If `follows` is set, it is ordered after
// the direct stores that this thread has synchronised with.
template <class Path>
FARPUT_DEVICE Status signal_directly(const Handle& handle, void* variable, bool adds, u64 value,
                                     int pe, u32 slow_path_bits, bool follows) {
    if (follows) {
        // Orders the data before the signal, for the peer.
        fence_system();
    }
    if (__builtin_expect(slow_path_bits != 0, 0)) {
        return signal_out_of_line<Path>(handle, variable, adds, value, pe);
    }
    auto* word = reinterpret_cast<u64*>(peer_address(handle, variable, pe));
    adds ? add_direct(word, value) : store_host<8>(word, value);
    return Status::Ok;
}

template <class Path>
FARPUT_DEVICE Status signal(const Handle& handle, void* variable, bool adds, u64 value, int pe) {
    const bool direct = is_direct_scalar<Path>(handle, variable, 8, pe, adds ? FLAG_NO_ATOMICS : 0);
    return __builtin_expect(direct, 1)
               ? signal_directly<Path>(handle, variable, adds, value, pe,
                                       cached_slow_path_bits(handle), has(handle, FLAG_ORDERED))
               : signal_out_of_line<Path>(handle, variable, adds, value, pe);
}

} // namespace farput::detail
