// Wraps the functions through which NVSHMEM's inline API calls its device library. The wrappers add
// five things.
//
// System fences. NVSHMEM fences at device scope before it passes a buffer to the proxy, which is
// enough for a NIC that reads device memory. In host memory, the proxy could see the request before
// the buffer's contents. Scalars and atomics pass no buffer, so they need no such fence. Every wait
// also ends with a system fence.
//
// A turnstile, which limits how many warps are in NVSHMEM at once. NVSHMEM's threads wait for ring
// space or a quiet by polling host memory, and the bus serialises those reads. A large grid then
// runs thirty times slower, and nearly stops on a GPU that two processes share. The turnstile makes
// the excess threads poll device memory instead.
//
// Correct atomics on PEs whose heaps the GPU can store to but must not run atomics on. A fence
// waits for atomics that are still with the proxy, so later stores cannot overtake them. Between
// GPUs that lack peer atomics, an atomic call is refused.
//
// Local buffers anywhere. The proxy reaches only the heap, so any other buffer's bytes pass through
// pinned memory.
//
// An in-place reduction that is correct at any size.
//
// FARPUT_NVSHMEM_BARE leaves all of them out, to measure NVSHMEM as it is.
#pragma once

#include <type_traits>

// The tile collectives, which are included below, call functions that only this declares.
#include <nvshmem_host.h>

#ifdef NVSHMEM_ENABLE_ALL_DEVICE_INLINING
#include <non_abi/device/pt-to-pt/transfer_device.cuh>
#else
#include <non_abi/device/pt-to-pt/nvshmemi_transfer_api.cuh>
#endif
#include <non_abi/device/wait/nvshmemi_wait_until_apis.cuh>

namespace farput {
namespace nvshmem_detail {

using u64 = unsigned long long;

constexpr u64 MOST_PES = SYNC_SIZE;
constexpr u64 REDUCE_SCRATCH_BYTES = 1 << 20;
// The most bytes that NVSHMEM reduces in one step.
constexpr u64 REDUCE_PIECE_BYTES = REDUCE_SCRATCH_BYTES / 2 / sizeof(long);

// The buffers through which local memory outside the heap passes. They follow the reply slots of
// coalesced gets, as in src/attach/shared.rs.
constexpr unsigned STAGES = 64;
constexpr size_t STAGE_BYTES = 64 << 10;

// The ring's position for producers, and beside it a lock for each of those buffers.
struct Producers {
    alignas(128) uint64_t issue;
    alignas(128) unsigned locks[STAGES];
};

struct Turnstile {
    alignas(128) unsigned long long entered;
    alignas(128) unsigned long long left;
    // Set while one thread reads the proxy's position from host memory on behalf of all.
    alignas(128) unsigned polling;
};

// Counts the non-fetching atomics sent through the proxy to PEs whose heaps the GPU has mapped.
struct alignas(16) MappedAtomics {
    u64 sent;
    u64 completed;
};

// These are outside the `__CUDA_ARCH__` block because nvcc's host pass must see them too.
inline __device__ Turnstile turnstile;
inline __device__ MappedAtomics mapped_atomics;
// Points to the word that a kernel sets to tell the host that an atomic was refused.
inline __device__ u64* refusal;

} // namespace nvshmem_detail
} // namespace farput

// Begins a kernel that the host finds by name. It is inline because every source file defines it.
// The pragma silences nvcc's warning that it will not inline a kernel.
// clang-format off
#define FARPUT_NVSHMEM_KERNEL(name, ...)                                                           \
    _Pragma("nv_diag_suppress 20050")                                                              \
    extern "C" __attribute__((used)) inline __global__ void name(__VA_ARGS__)
// clang-format on

#if defined(__CUDA_ARCH__) && !defined(FARPUT_NVSHMEM_BARE)

namespace farput {
namespace nvshmem_detail {

// How many warps may be in NVSHMEM's library at once. Their requests fit into half of the ring. On
// a shared GPU, thousands of warps that poll and fence make next to no progress.
constexpr unsigned WARPS = 128;
constexpr unsigned LANES = 32;
constexpr long long NAP_NS = 256;
constexpr long long LONGEST_NAP_NS = 100000;

template <class Word> __device__ __forceinline__ long long peek(const Word* word) {
    return static_cast<long long>(*static_cast<const volatile Word*>(word));
}

// Admits the warp's active lanes through the turnstile, then waits until the proxy is at most half
// a ring behind the requests issued so far. Later requests are ignored, or callers that skip the
// turnstile could starve this one. A warp takes `LANES` places. Its lanes may leave separately, so
// each is returned the number of places that it must give back.
inline __device__ __noinline__ unsigned enter() {
    const nvshmemi_device_host_state_t& state = nvshmemi_device_state_d;
    const unsigned lanes = __activemask();
    const int first = __ffs(static_cast<int>(lanes)) - 1;
    const bool is_first = nvshmemi_thread_id_in_threadgroup<NVSHMEMI_THREADGROUP_WARP>() == first;
    const auto ticket = static_cast<long long>(
        __shfl_sync(lanes, is_first ? atomicAdd(&turnstile.entered, LANES) : 0, first));
    for (long long ahead = 0; (ahead = ticket - peek(&turnstile.left) - WARPS * LANES) >= 0;) {
        __nanosleep(static_cast<unsigned>(min(NAP_NS + ahead, LONGEST_NAP_NS)));
    }
    auto* freed = reinterpret_cast<unsigned long long*>(state.proxy_channels_complete_local_ptr);
    const long long needed = peek(state.proxy_channels_issue) - CHANNEL_BUF_SIZE / 2;
    while (peek(freed) < needed) {
        if (peek(&turnstile.polling) == 0 && atomicExch(&turnstile.polling, 1) == 0) {
            atomicMax(freed, static_cast<unsigned long long>(peek(state.proxy_channels_complete)));
            atomicExch(&turnstile.polling, 0);
        }
        __nanosleep(NAP_NS);
    }
    // Reconverges the lanes, because NVSHMEM coalesces a warp's gets only if all its lanes are
    // active.
    __syncwarp(lanes);
    return is_first ? LANES + 1 - __popc(lanes) : 1;
}

template <threadgroup_t SCOPE> __device__ __forceinline__ bool leads() {
    return nvshmemi_thread_id_in_threadgroup<SCOPE>() == 0;
}

// A thread group's places in the turnstile. Its first thread holds them and gives them back.
template <threadgroup_t SCOPE> struct Turn {
    unsigned places;

    __device__ __forceinline__ ~Turn() {
        if (leads<SCOPE>()) {
            atomicAdd(&turnstile.left, places);
        }
    }
};

// How many warps of the grid can be in a call of this scope at once.
template <threadgroup_t SCOPE> __device__ __forceinline__ uint64_t calling_warps() {
    const uint64_t blocks = uint64_t{gridDim.x} * (gridDim.y * gridDim.z);
    const unsigned warps = (blockDim.x * blockDim.y * blockDim.z + LANES - 1) / LANES;
    return blocks * (SCOPE == NVSHMEMI_THREADGROUP_BLOCK ? 1 : warps);
}

// Runs a group's `call` inside the turnstile. A grid too small to exceed `WARPS` skips the
// turnstile, at the cost of one branch.
template <threadgroup_t SCOPE = NVSHMEMI_THREADGROUP_THREAD, class Call>
__device__ __forceinline__ auto in_turn(Call call) {
    if (calling_warps<SCOPE>() > WARPS) {
        const Turn<SCOPE> turn{leads<SCOPE>() ? enter() : 0};
        return call();
    }
    return call();
}

// Like `in_turn`, for a call that ends by synchronising the group. It synchronises first, so that
// it holds no turn while waiting for threads of the group that still need turns of their own.
template <threadgroup_t SCOPE, class Call> __device__ __forceinline__ void sync_in_turn(Call call) {
    nvshmemi_threadgroup_sync<SCOPE>();
    in_turn<SCOPE>(call);
}

// A system fence for a whole group, which has just synchronised.
template <threadgroup_t SCOPE> __device__ __forceinline__ void fence_group() {
    if (leads<SCOPE>()) {
        __threadfence_system();
    }
}

// Where this GPU has the heap of `pe` mapped, or null.
__device__ __forceinline__ char* heap_of(int pe) {
    const auto* heaps = reinterpret_cast<const u64*>(nvshmemi_device_state_d.peer_heap_base_p2p);
    return reinterpret_cast<char*>(__ldg(heaps + pe));
}

// Whether all heaps are mapped but GPU atomics on them would lose updates. Such a job has no proxy
// to execute atomics either.
__device__ __forceinline__ bool lacks_atomics() {
    return nvshmemi_device_state_d.job_connectivity == NVSHMEMI_JOB_GPU_LDST_REMOTE_ATOMICS;
}

// Ends the kernel, which would otherwise go on to store wrong values to its peers.
inline __device__ __noinline__ void refuse_atomic() {
    *static_cast<volatile u64*>(refusal) = 1;
    __threadfence_system();
    __trap();
}

// Waits for the atomics counted in `mapped_atomics`. A fence calls this, because a later direct
// store could overtake an atomic that is still in the ring.
__device__ __forceinline__ void complete_mapped_atomics() {
    const long long sent = peek(&mapped_atomics.sent);
    if (peek(&mapped_atomics.completed) < sent) {
        // Orders the read of the count before the quiet's read of the ring's position.
        __threadfence();
        nvshmemi_transfer_quiet<NVSHMEMI_THREADGROUP_THREAD>(true);
        atomicMax(&mapped_atomics.completed, static_cast<u64>(sent));
    }
}

// Runs a quiet. NVSHMEM's quiet makes its memory fence only when there is a proxy, so this adds one
// for GPUs that lack atomics, which have none.
template <threadgroup_t SCOPE, class Quiet> __device__ __forceinline__ void quiet(Quiet call) {
    sync_in_turn<SCOPE>([=] {
        if (lacks_atomics()) {
            fence_group<SCOPE>();
        }
        call();
    });
}

__device__ __forceinline__ bool is_on_heap(const void* local) {
    const nvshmemi_device_host_state_t& state = nvshmemi_device_state_d;
    return reinterpret_cast<u64>(local) - reinterpret_cast<u64>(state.heap_base) < state.heap_size;
}

// A group's copy to or from pinned memory. Its loads pass by the cache, which may hold what the CPU
// has since replaced.
template <threadgroup_t SCOPE>
__device__ __forceinline__ void copy_uncached(char* to, const char* from, size_t bytes) {
    const size_t first = nvshmemi_thread_id_in_threadgroup<SCOPE>();
    const size_t step = nvshmemi_threadgroup_size<SCOPE>();
    const bool is_aligned = (reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from)) % 8 == 0;
    const size_t words = is_aligned ? bytes / 8 : 0;
    for (size_t i = first; i < words; i += step) {
        reinterpret_cast<u64*>(to)[i] = reinterpret_cast<const volatile u64*>(from)[i];
    }
    for (size_t i = 8 * words + first; i < bytes; i += step) {
        to[i] = const_cast<const volatile char*>(from)[i];
    }
    nvshmemi_threadgroup_sync<SCOPE>();
}

// A put or a get whose local side is outside the heap. It is complete on return.
template <threadgroup_t SCOPE, nvshmemi_op_t OP>
__device__ __noinline__ void staged(void* remote, void* local, size_t bytes, int pe) {
    const nvshmemi_device_host_state_t& state = nvshmemi_device_state_d;
    // All threads of a group get the same number, and neighbouring groups different ones.
    const unsigned leader = nvshmemi_thread_id_in_threadgroup<NVSHMEMI_THREADGROUP_BLOCK>() -
                            nvshmemi_thread_id_in_threadgroup<SCOPE>();
    const unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    const unsigned nth = (block + leader + leader / STAGES) % STAGES;
    unsigned* lock = reinterpret_cast<Producers*>(state.proxy_channels_issue)->locks + nth;
    char* stage = state.proxy_channel_g_coalescing_buf +
                  state.proxy_channel_g_buf_size / 16 * LANES * 8 + nth * STAGE_BYTES;
    // The group takes no turn: the locks already limit how many are in NVSHMEM's library.
    nvshmemi_threadgroup_sync<SCOPE>();
    while (leads<SCOPE>() && atomicExch(lock, 1) != 0) {
        __nanosleep(16 * NAP_NS);
    }
    // Orders the last holder's use of the buffer before this group's.
    fence_group<SCOPE>();
    nvshmemi_threadgroup_sync<SCOPE>();
    for (size_t done = 0; done < bytes; done += STAGE_BYTES) {
        const size_t len = bytes - done < STAGE_BYTES ? bytes - done : STAGE_BYTES;
        if (OP == NVSHMEMI_OP_PUT) {
            copy_uncached<SCOPE>(stage, static_cast<char*>(local) + done, len);
        }
        if (leads<SCOPE>()) {
            // Orders the group's use of the buffer before the proxy's.
            __threadfence_system();
            nvshmemi_transfer_rma_nbi<NVSHMEMI_THREADGROUP_THREAD, OP>(
                static_cast<char*>(remote) + done, stage, len, pe);
            nvshmemi_transfer_quiet<NVSHMEMI_THREADGROUP_THREAD>(true);
        }
        nvshmemi_threadgroup_sync<SCOPE>();
        if (OP == NVSHMEMI_OP_GET) {
            copy_uncached<SCOPE>(static_cast<char*>(local) + done, stage, len);
        }
    }
    if (leads<SCOPE>()) {
        // Orders this group's use of the buffer before the next holder's.
        __threadfence();
        atomicExch(lock, 0);
    }
}

// Sends a put of one aligned word as a scalar, and returns whether it was one. The request then
// holds the data, so it needs no system fence, and the proxy reads no buffer. But reading a word
// of the heap crosses the bus, which costs a few warps more than the fence does.
template <threadgroup_t SCOPE, class Word, class... Pair>
__device__ __forceinline__ bool put_word(void* remote, const void* local, size_t bytes, int pe,
                                         Pair... pair) {
    if (bytes != sizeof(Word) ||
        (reinterpret_cast<u64>(remote) | reinterpret_cast<u64>(local)) % sizeof(Word) != 0) {
        return false;
    }
    if (calling_warps<SCOPE>() < 16 && is_on_heap(local)) {
        return false;
    }
    if (leads<SCOPE>()) {
        Word word;
        memcpy(&word, __builtin_assume_aligned(local, sizeof(Word)), sizeof(Word));
        in_turn<SCOPE>([=] { nvshmemi_transfer_rma_p<Word>(remote, word, pe, pair...); });
    }
    return true;
}

// Runs a call that passes a buffer to the proxy. The first fence makes the group's earlier writes
// visible to the CPU before the request. After a call that `BLOCKS`, the second orders the CPU's
// writes before the group's later reads.
template <threadgroup_t SCOPE, bool BLOCKS, class Call>
__device__ __forceinline__ void with_buffer(Call call) {
    in_turn<SCOPE>([=] {
        fence_group<SCOPE>();
        call();
        if (BLOCKS) {
            fence_group<SCOPE>();
        }
    });
}

} // namespace nvshmem_detail
} // namespace farput

#define FARPUT_COPY(call, blocks)                                                                  \
    template <threadgroup_t SCOPE, nvshmemi_op_t OP, auto... REST, class... Pair>                  \
    __device__ __forceinline__ void farput_##call(void* remote, void* local, size_t bytes, int pe, \
                                                  Pair... pair) {                                  \
        namespace detail = farput::nvshmem_detail;                                                 \
        if (OP == NVSHMEMI_OP_PUT &&                                                               \
            (detail::put_word<SCOPE, detail::u64>(remote, local, bytes, pe, pair...) ||            \
             detail::put_word<SCOPE, unsigned>(remote, local, bytes, pe, pair...))) {              \
            return;                                                                                \
        }                                                                                          \
        if (!detail::is_on_heap(local)) {                                                          \
            return detail::staged<SCOPE, OP>(remote, local, bytes, pe);                            \
        }                                                                                          \
        detail::with_buffer<SCOPE, blocks>(                                                        \
            [=] { call<SCOPE, OP, REST...>(remote, local, bytes, pe, pair...); });                 \
    }
FARPUT_COPY(nvshmemi_transfer_rma, true)
FARPUT_COPY(nvshmemi_transfer_rma_nbi, false)
#undef FARPUT_COPY

// After a staged put, only the signal is left to send.
#define FARPUT_PUT_SIGNAL(call)                                                                    \
    template <threadgroup_t SCOPE, class... Rest>                                                  \
    __device__ __forceinline__ void farput_##call(void* remote, void* local, size_t bytes,         \
                                                  void* signal, uint64_t value, nvshmemi_amo_t op, \
                                                  int pe, Rest... rest) {                          \
        namespace detail = farput::nvshmem_detail;                                                 \
        if (!detail::is_on_heap(local)) {                                                          \
            detail::staged<SCOPE, NVSHMEMI_OP_PUT>(remote, local, bytes, pe);                      \
            bytes = 0;                                                                             \
        }                                                                                          \
        detail::with_buffer<SCOPE, false>(                                                         \
            [=] { call<SCOPE>(remote, local, bytes, signal, value, op, pe, rest...); });           \
    }
FARPUT_PUT_SIGNAL(nvshmemi_transfer_put_signal)
#if FARPUT_NVSHMEM_RELEASE >= 30800
FARPUT_PUT_SIGNAL(nvshmemi_transfer_put_signal_nbi)
#endif
#undef FARPUT_PUT_SIGNAL

#define FARPUT_SCALAR(call)                                                                        \
    template <class T, class... Arguments>                                                         \
    __device__ __forceinline__ auto farput_##call(Arguments... arguments) {                        \
        return farput::nvshmem_detail::in_turn([=] { return call<T>(arguments...); });             \
    }
FARPUT_SCALAR(nvshmemi_transfer_rma_p)
FARPUT_SCALAR(nvshmemi_transfer_rma_g)
#undef FARPUT_SCALAR

template <class T, class... Arguments>
__device__ __forceinline__ T farput_nvshmemi_transfer_amo_fetch(Arguments... arguments) {
    if (farput::nvshmem_detail::lacks_atomics()) {
        farput::nvshmem_detail::refuse_atomic();
    }
    return farput::nvshmem_detail::in_turn(
        [=] { return nvshmemi_transfer_amo_fetch<T>(arguments...); });
}

template <threadgroup_t SCOPE, class... Arguments>
__device__ __forceinline__ void farput_nvshmemi_transfer_fence(Arguments... arguments) {
    farput::nvshmem_detail::sync_in_turn<SCOPE>([=] {
        if (farput::nvshmem_detail::leads<SCOPE>()) {
            farput::nvshmem_detail::complete_mapped_atomics();
        }
        nvshmemi_transfer_fence<SCOPE>(arguments...);
    });
}

template <threadgroup_t SCOPE>
__device__ __forceinline__ void farput_nvshmemi_transfer_quiet(bool fences) {
    farput::nvshmem_detail::quiet<SCOPE>([=] { nvshmemi_transfer_quiet<SCOPE>(fences); });
}

#if FARPUT_NVSHMEM_RELEASE >= 30800
template <threadgroup_t SCOPE>
__device__ __forceinline__ void
farput_nvshmemi_transfer_quiet(bool fences, int pe, nvshmemx_qp_handle_t* pairs, int count) {
    farput::nvshmem_detail::quiet<SCOPE>(
        [=] { nvshmemi_transfer_quiet<SCOPE>(fences, pe, pairs, count); });
}
#endif

// NVSHMEM's barriers also send their signals through this call, as NVSHMEMI_AMO_SIGNAL.
template <class T, class... Rest>
__device__ __forceinline__ void farput_nvshmemi_transfer_amo_nonfetch(void* target, T value, int pe,
                                                                      nvshmemi_amo_t op,
                                                                      Rest... rest) {
    namespace detail = farput::nvshmem_detail;
    detail::in_turn([=] {
        if (op >= NVSHMEMI_AMO_SIGNAL) {
            // Orders earlier writes before a signal, for the peer and for the CPU that serves its
            // get.
            __threadfence_system();
        }
        if (detail::lacks_atomics()) {
            if (op != NVSHMEMI_AMO_SIGNAL) {
                detail::refuse_atomic();
            }
            if constexpr (std::is_integral_v<T>) {
                const auto offset = static_cast<char*>(target) -
                                    static_cast<char*>(nvshmemi_device_state_d.heap_base);
                *reinterpret_cast<volatile T*>(detail::heap_of(pe) + offset) = value;
            }
            return;
        }
        nvshmemi_transfer_amo_nonfetch<T>(target, value, pe, op, rest...);
        if (op != NVSHMEMI_AMO_SIGNAL && detail::heap_of(pe) != nullptr) {
            // Orders the request's place in the ring before the count, for another thread's fence.
            __threadfence();
            atomicAdd(&detail::mapped_atomics.sent, 1);
        }
    });
}

// Runs at the end of a wait. It orders whatever the CPU wrote before the awaited variable ahead of
// this thread's later reads.
__device__ __forceinline__ void farput_nvshmemi_transfer_syncapi_update_mem() {
    if (nvshmemi_device_state_d.proxy == NVSHMEMI_PROXY_FULL) {
        __threadfence_system();
    }
    nvshmemi_transfer_syncapi_update_mem();
}

// Barriers and syncs wait through this call. They need that fence too, or the kernel could read
// stale data from its cache afterwards.
template <class T, class... Arguments>
__device__ __forceinline__ void
farput_nvshmemi_wait_until_greater_than_equals(Arguments... arguments) {
    nvshmemi_wait_until_greater_than_equals<T>(arguments...);
    farput_nvshmemi_transfer_syncapi_update_mem();
}

#define nvshmemi_wait_until_greater_than_equals farput_nvshmemi_wait_until_greater_than_equals
#define nvshmemi_transfer_rma farput_nvshmemi_transfer_rma
#define nvshmemi_transfer_rma_nbi farput_nvshmemi_transfer_rma_nbi
#define nvshmemi_transfer_put_signal farput_nvshmemi_transfer_put_signal
#define nvshmemi_transfer_put_signal_nbi farput_nvshmemi_transfer_put_signal_nbi
#define nvshmemi_transfer_rma_p farput_nvshmemi_transfer_rma_p
#define nvshmemi_transfer_rma_g farput_nvshmemi_transfer_rma_g
#define nvshmemi_transfer_amo_fetch farput_nvshmemi_transfer_amo_fetch
#define nvshmemi_transfer_fence farput_nvshmemi_transfer_fence
#define nvshmemi_transfer_quiet farput_nvshmemi_transfer_quiet
#define nvshmemi_transfer_amo_nonfetch farput_nvshmemi_transfer_amo_nonfetch
#define nvshmemi_transfer_syncapi_update_mem farput_nvshmemi_transfer_syncapi_update_mem

#include <non_abi/device/coll/defines.cuh>

// NVSHMEM's reduction sends the source to the peers in rounds, and accumulates into the destination
// after each round. In place, later rounds would send partial sums. So a source too large for one
// round is copied to a buffer and reduced from there, piece by piece.
template <class T, rdxn_ops_t OP, threadgroup_t SCOPE>
__device__ __forceinline__ void farput_nvshmemi_reduce_threadgroup(nvshmem_team_t team, T* to,
                                                                   const T* from, size_t count) {
    namespace detail = farput::nvshmem_detail;
    const nvshmemi_device_host_state_t& state = nvshmemi_device_state_d;
    const size_t peers = state.team_pool[team]->size - 1;
    const bool copies =
        to == from && peers > 1 && count * sizeof(T) * peers > detail::REDUCE_PIECE_BYTES;
    // The teams' buffers lie before the words that NVSHMEM uses, in reverse order.
    T* copy = reinterpret_cast<T*>(state.psync_pool - (state.team_pool[team]->team_idx + 1) *
                                                          (detail::REDUCE_PIECE_BYTES / 8));
    size_t done = 0;
    do {
        const size_t most = copies ? detail::REDUCE_PIECE_BYTES / sizeof(T) : count;
        const size_t len = count - done < most ? count - done : most;
        if (copies) {
            nvshmemi_threadgroup_sync<SCOPE>();
            nvshmemi_memcpy_threadgroup<SCOPE>(copy, from + done, len * sizeof(T));
        }
        nvshmemi_reduce_threadgroup<T, OP, SCOPE>(team, to + done, copies ? copy : from, len);
        done += len;
    } while (done < count);
}
#define nvshmemi_reduce_threadgroup farput_nvshmemi_reduce_threadgroup
#endif

#include <nvshmem.h>
#include <nvshmemx.h>

// NVSHMEM also lacks that fence after fetching a signal, and in 3.4.5 after waiting for one. The
// wrappers are `__host__` too, because the host API has calls of the same names.
#if defined(__CUDA_ARCH__) && !defined(FARPUT_NVSHMEM_BARE)
__host__ __device__ __forceinline__ uint64_t farput_nvshmem_signal_fetch(uint64_t* signal) {
    const uint64_t value = nvshmem_signal_fetch(signal);
    farput_nvshmemi_transfer_syncapi_update_mem();
    return value;
}
#define nvshmem_signal_fetch farput_nvshmem_signal_fetch

#if FARPUT_NVSHMEM_RELEASE < 30800
__host__ __device__ __forceinline__ uint64_t farput_nvshmem_signal_wait_until(uint64_t* signal,
                                                                              int compare,
                                                                              uint64_t value) {
    nvshmem_signal_wait_until(signal, compare, value);
    return nvshmem_signal_fetch(signal);
}
#define nvshmem_signal_wait_until farput_nvshmem_signal_wait_until
#endif
#endif
