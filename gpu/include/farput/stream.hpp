// farput's operations from host code, in the order of a CUDA or HIP stream. Each is a small kernel
// that keeps nothing on the host, so a graph can capture and replay it.
//
//     farput::Stream on(pe, stream);
//     produce<<<blocks, threads, 0, stream>>>(outbox);
//     on.put_signal(inbox, outbox, bytes, arrived, farput::SignalOp::Add, 1, next);
//     on.barrier();
//
// Under nvcc and hipcc it also gives `launch_resident`. As plain C++, each call runs at once.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "detail/stream_launch.hpp"

namespace farput {

// The arguments are those of `Context` and `Team`, and addresses are the GPU's. An operation starts
// when the stream reaches it, and is complete at its target before the stream goes on.
//
// A call returns the runtime's error for its launch. What goes wrong in the kernel, such as a bad
// address, a timeout or a failed PE, is reported to the host as for any kernel. Once a kernel has
// stopped the device, calls return `ErrorIllegalState` and queue nothing.
template <class Path> class BasicStream {
  public:
    // Its collectives are those of all PEs.
    BasicStream(const BasicContext<Path>& pe, RuntimeStream stream) : pe_(pe), stream_(stream) {}

    // Like the constructor above, but collectives run on `team`.
    BasicStream(const BasicContext<Path>& pe, RuntimeStream stream, const TeamId& team)
        : pe_(pe), stream_(stream), team_(team) {}

    // Loads, on the current GPU, the kernel of every call that the program makes, and makes room
    // for their stacks. A first launch may otherwise wait for running kernels, so call it before
    // any kernel that waits is launched.
    static RuntimeError prepare() { return detail::load_stream_kernels(); }

    RuntimeError put(void* to, const void* from, u64 bytes, int pe) const {
        return wide(detail::CopyCall<false>{copy(to, from, bytes, pe)}, bytes);
    }

    RuntimeError get(void* into, const void* from, u64 bytes, int pe) const {
        return wide(detail::CopyCall<true>{copy(into, from, bytes, pe)}, bytes);
    }

    template <class T>
    RuntimeError iput(T* to, const T* from, u64 to_stride, u64 from_stride, u64 count,
                      int pe) const {
        return strided<false>(to, from, to_stride, from_stride, count, pe);
    }

    template <class T>
    RuntimeError iget(T* into, const T* from, u64 into_stride, u64 from_stride, u64 count,
                      int pe) const {
        return strided<true>(into, from, into_stride, from_stride, count, pe);
    }

    // Signals and atomics also follow all that the stream's earlier kernels have put to that PE.
    template <class S>
    RuntimeError put_signal(void* to, const void* from, u64 bytes, S* signal, SignalOp op,
                            u64 value, int pe) const {
        static_assert(sizeof(S) == 8, "a signal has 8 bytes");
        const bool apart = bytes > detail::STREAM_BYTES_PER_BLOCK;
        const RuntimeError error = apart ? put(to, from, bytes, pe) : RuntimeError{};
        detail::SignalCall call{};
        call.put = copy(to, from, apart ? 0 : bytes, pe);
        call.signal = word(signal);
        call.op = word(op);
        call.value = value;
        return error == RuntimeError{} ? wide(call, 0) : error;
    }

    template <class S> RuntimeError signal(S* signal, SignalOp op, u64 value, int pe) const {
        return put_signal(signal, signal, 0, signal, op, value, pe);
    }

    // Blocks the stream until this PE's variable, or each of `count`, satisfies the comparison.
    template <class T>
    RuntimeError wait_until(const T* variable, Compare compare, detail::Same<T> value) const {
        return wait_until_all(variable, 1, compare, value);
    }
    template <class T>
    RuntimeError wait_until_all(const T* variables, u64 count, Compare compare,
                                detail::Same<T> value) const {
        detail::WaitCall call{};
        call.variables = word(variables);
        call.count = count;
        call.compare = word(compare);
        call.value = word(value);
        return lone<T>(call);
    }

    // Atomics on 4 or 8 bytes. The old value goes to `old`, any memory of the GPU's, unless it is
    // null.
    template <class T> RuntimeError fetch(detail::Same<T>* old, const T* on, int pe) const {
        return atomic<T>(old, on, detail::ATOMIC_FETCH, {}, pe);
    }
    template <class T>
    RuntimeError swap(detail::Same<T>* old, T* on, detail::Same<T> value, int pe) const {
        return atomic<T>(old, on, detail::ATOMIC_SWAP, value, pe);
    }
    template <class T>
    RuntimeError compare_swap(detail::Same<T>* old, T* on, detail::Same<T> expected,
                              detail::Same<T> value, int pe) const {
        return atomic<T>(old, on, detail::ATOMIC_COMPARE_SWAP, value, pe, expected);
    }
    template <class T>
    RuntimeError fetch_add(detail::Same<T>* old, T* on, detail::Same<T> value, int pe) const {
        const u64 op = std::is_floating_point_v<T> ? detail::ATOMIC_FLOAT_ADD : detail::ATOMIC_ADD;
        return atomic<T>(old, on, op, value, pe);
    }
    template <class T>
    RuntimeError fetch_and(detail::Same<T>* old, T* on, detail::Same<T> value, int pe) const {
        return atomic<T>(old, on, detail::ATOMIC_AND, value, pe);
    }
    template <class T>
    RuntimeError fetch_or(detail::Same<T>* old, T* on, detail::Same<T> value, int pe) const {
        return atomic<T>(old, on, detail::ATOMIC_OR, value, pe);
    }
    template <class T>
    RuntimeError fetch_xor(detail::Same<T>* old, T* on, detail::Same<T> value, int pe) const {
        return atomic<T>(old, on, detail::ATOMIC_XOR, value, pe);
    }

    // Completes what the stream's earlier kernels have left in flight.
    RuntimeError quiet() const { return lone(detail::QuietCall{}); }

    // These collectives are in the same sequence as those that kernels call on the team. When the
    // stream continues, all members have their results.
    RuntimeError sync() const { return lone(detail::MeetingCall{{team_.detail_members, 0}}); }
    RuntimeError barrier() const { return lone(detail::MeetingCall{{team_.detail_members, 1}}); }
    RuntimeError broadcast(void* to, const void* from, u64 bytes, int root) const {
        detail::TeamCall call = on_team(Kind::Broadcast, to, from, bytes);
        call.root = word(root);
        return in_stages(call);
    }
    RuntimeError fcollect(void* to, const void* from, u64 bytes) const {
        return in_stages(on_team(Kind::AllGather, to, from, bytes));
    }
    RuntimeError alltoall(void* to, const void* from, u64 bytes) const {
        return in_stages(on_team(Kind::AllToAll, to, from, bytes));
    }
    template <class T>
    RuntimeError reduce(T* to, const T* from, u64 count, Reduction reduction) const {
        return combine(Kind::AllReduce, to, from, count, reduction);
    }
    template <class T>
    RuntimeError reduce_scatter(T* to, const T* from, u64 count, Reduction reduction) const {
        return combine(Kind::ReduceScatter, to, from, count, reduction);
    }

  private:
    using Kind = detail::Collective;

    template <class T> static u64 word(T value) {
        u64 bits = 0;
        // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer's own bits are meant.
        std::memcpy(&bits, &value, sizeof(T));
        return bits;
    }

    // Launches as many whole blocks as suit `bytes`, and at least one.
    template <class T = void, class Call> RuntimeError wide(const Call& call, u64 bytes) const {
        const u64 wanted = bytes == 0 ? 1 : (bytes - 1) / detail::STREAM_BYTES_PER_BLOCK + 1;
        const auto blocks = static_cast<u32>(std::min(wanted, detail::STREAM_MOST_BLOCKS));
        return detail::launch_call<T>(stream_, pe_, call, blocks, detail::STREAM_THREADS);
    }

    // Launches one thread.
    template <class T = void, class Call> RuntimeError lone(const Call& call) const {
        return detail::launch_call<T>(stream_, pe_, call, 1, 1);
    }

    template <class T>
    RuntimeError atomic(T* old, const T* on, u64 op, T operand, int pe, T comparand = {}) const {
        static_assert(sizeof(T) == 4 || sizeof(T) == 8, "an atomic has 4 or 8 bytes");
        detail::AtomicCall call{};
        call.old = word(old);
        call.on = word(on);
        call.op = op;
        call.bytes = sizeof(T);
        call.operand = word(operand);
        call.comparand = word(comparand);
        call.peer = word(pe);
        return lone(call);
    }

    static detail::CopyArguments copy(void* to, const void* from, u64 bytes, int pe) {
        detail::CopyArguments call{};
        call.to = word(to);
        call.from = word(from);
        call.bytes = bytes;
        call.peer = word(pe);
        return call;
    }

    template <bool Gets, class T>
    RuntimeError strided(T* to, const T* from, u64 to_stride, u64 from_stride, u64 count,
                         int pe) const {
        detail::StridedCall<Gets> call{};
        call.to = word(to);
        call.from = word(from);
        call.to_stride = to_stride;
        call.from_stride = from_stride;
        call.count = count;
        call.peer = word(pe);
        return wide<T>(call, count * detail::STREAM_STRIDED_BYTES);
    }

    detail::TeamCall on_team(Kind kind, void* to, const void* from, u64 bytes) const {
        detail::TeamCall call{};
        call.team = team_.detail_members;
        call.collective = word(kind);
        call.to = word(to);
        call.from = word(from);
        call.bytes = bytes;
        return call;
    }

    template <class T>
    RuntimeError combine(Kind kind, T* to, const T* from, u64 count, Reduction reduction) const {
        // A count that overflows stays too large for any heap.
        detail::TeamCall call = on_team(kind, to, from, std::min(count, ~0ULL / 8) * sizeof(T));
        call.element = detail::ELEMENT_TYPE<T>;
        call.reduction = word(reduction);
        return in_stages(call);
    }

    // A call that needs several blocks takes three launches, since only the end of a launch
    // synchronises all its blocks.
    RuntimeError in_stages(detail::TeamCall call) const {
        const auto on_one_block = [&](u64 stages, u64 bytes) {
            const u64 threads = 32 * (1 + bytes / detail::STREAM_BYTES_PER_WARP);
            call.stages = stages;
            return detail::launch_call<void>(
                stream_, pe_, call, 1, static_cast<u32>(std::min(threads, detail::STREAM_THREADS)));
        };
        if (call.bytes <= detail::STREAM_BYTES_PER_BLOCK) {
            return on_one_block(detail::STAGE_OPEN | detail::STAGE_MOVE | detail::STAGE_CLOSE,
                                call.bytes);
        }
        RuntimeError error = on_one_block(detail::STAGE_OPEN, 0);
        call.stages = detail::STAGE_MOVE;
        error = error == RuntimeError{} ? wide(call, call.bytes) : error;
        return error == RuntimeError{} ? on_one_block(detail::STAGE_CLOSE, 0) : error;
    }

    BasicContext<Path> pe_;
    RuntimeStream stream_;
    TeamId team_{};
};

using Stream = BasicStream<DefaultPath>;

} // namespace farput
