// Lets kernels that were built against NVSHMEM run on farput.
//
// Put it first in every source file that uses NVSHMEM, most easily with nvcc's -include. Build with
// -rdc=true and link with -lnvshmem_device, as for NVSHMEM. The host then attaches the module to a
// PE with one call, which takes the place of `nvshmem_init`: `Job::nvshmem` in Rust, and
// `farput_nvshmem_attach`, below, in C++.
//
// Kernels call nothing here directly. The host reads `farput_nvshmem_needs`, allocates what it asks
// for, and runs the kernel `farput_nvshmem_describe` to fill in NVSHMEM's state. That way NVSHMEM's
// own headers decide how its structures are laid out.
#pragma once

#if defined(_NVSHMEM_H_) || defined(_NVSHMEMX_H_)
#error "include farput/nvshmem.cuh before NVSHMEM's headers, or name it with nvcc's -include"
#endif
#if defined(__CUDACC__) && !defined(__CUDACC_RDC__)
#error "compile with -rdc=true, as NVSHMEM's device library requires"
#endif

#include <non_abi/nvshmem_version.h>
#include <type_traits>

#define FARPUT_NVSHMEM_RELEASE                                                                     \
    (NVSHMEM_VENDOR_MAJOR_VERSION * 10000 + NVSHMEM_VENDOR_MINOR_VERSION * 100 +                   \
     NVSHMEM_VENDOR_PATCH_VERSION)
#if FARPUT_NVSHMEM_RELEASE != 30405 && FARPUT_NVSHMEM_RELEASE != 30800
#error "farput does not know this version of NVSHMEM: the known versions are 3.4.5 and 3.8.0"
#endif

#include <non_abi/nvshmem_build_options.h>
#ifdef NVSHMEM_ENABLE_ALL_DEVICE_INLINING
#include <non_abi/device/pt-to-pt/transfer_device.cuh>
#else
#include <non_abi/device/pt-to-pt/nvshmemi_transfer_api.cuh>
#endif
#include <non_abi/device/wait/nvshmemi_wait_until_apis.cuh>

// This header wraps the functions through which NVSHMEM's inline API calls its device library. The
// wrappers add four things.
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
// An in-place reduction that is correct at any size.
//
// FARPUT_NVSHMEM_BARE leaves all of them out, to measure NVSHMEM as it is.

namespace farput {
namespace nvshmem_detail {

using u64 = unsigned long long;

// NVSHMEM's predefined teams: world, shared, node, and the PEs that have the same rank on their
// nodes as this one.
constexpr int TEAMS = 4;
constexpr u64 MOST_PES = SYNC_SIZE;
constexpr u64 REDUCE_SCRATCH_BYTES = 1 << 20;
// The most bytes that NVSHMEM reduces in one step.
constexpr u64 REDUCE_PIECE_BYTES = REDUCE_SCRATCH_BYTES / 2 / sizeof(long);

// Enough for either NVSHMEM version, given that the low-latency algorithms' thresholds are 0.
constexpr u64 SYNC_WORDS_PER_TEAM = 4 * NVSHMEMI_SYNC_SIZE + NVSHMEMI_BCAST_SYNC_SIZE +
                                    2 * NVSHMEMI_ALLTOALL_SYNC_SIZE + REDUCE_SCRATCH_BYTES / 8 +
                                    MOST_PES;
// After the words that NVSHMEM uses, each team has a buffer for one piece of an in-place reduction.
constexpr u64 SYNC_WORDS = TEAMS * (SYNC_WORDS_PER_TEAM + REDUCE_PIECE_BYTES / 8);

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

// Runs a group's `call` inside the turnstile. A grid too small to exceed `WARPS` skips the
// turnstile, at the cost of one branch.
template <threadgroup_t SCOPE = NVSHMEMI_THREADGROUP_THREAD, class Call>
__device__ __forceinline__ auto in_turn(Call call) {
    const uint64_t blocks = uint64_t{gridDim.x} * (gridDim.y * gridDim.z);
    const unsigned warps = (blockDim.x * blockDim.y * blockDim.z + LANES - 1) / LANES;
    if (blocks * (SCOPE == NVSHMEMI_THREADGROUP_BLOCK ? 1 : warps) > WARPS) {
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

} // namespace nvshmem_detail
} // namespace farput

// Wraps a call that passes a buffer to the proxy. The first fence makes the group's earlier writes
// visible to the CPU before the request. After a blocking call, the second orders the CPU's writes
// before the group's later reads.
#define FARPUT_WITH_BUFFER(call, blocks)                                                           \
    template <threadgroup_t SCOPE, auto... REST, class... Arguments>                               \
    __device__ __forceinline__ void farput_##call(Arguments... arguments) {                        \
        farput::nvshmem_detail::in_turn<SCOPE>([=] {                                               \
            farput::nvshmem_detail::fence_group<SCOPE>();                                          \
            call<SCOPE, REST...>(arguments...);                                                    \
            if (blocks) {                                                                          \
                farput::nvshmem_detail::fence_group<SCOPE>();                                      \
            }                                                                                      \
        });                                                                                        \
    }
FARPUT_WITH_BUFFER(nvshmemi_transfer_rma, true)
FARPUT_WITH_BUFFER(nvshmemi_transfer_rma_nbi, false)
FARPUT_WITH_BUFFER(nvshmemi_transfer_put_signal, false)
#if FARPUT_NVSHMEM_RELEASE >= 30800
FARPUT_WITH_BUFFER(nvshmemi_transfer_put_signal_nbi, false)
#endif
#undef FARPUT_WITH_BUFFER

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
    T* copy = reinterpret_cast<T*>(state.psync_pool + detail::TEAMS * detail::SYNC_WORDS_PER_TEAM +
                                   team * (detail::REDUCE_PIECE_BYTES / 8));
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

namespace farput {
namespace nvshmem_detail {

// Increase this when `Needs` or `Resources` changes, here and in src/attach/module.rs.
constexpr u64 INTERFACE = 2;

// Handles of teams that are not predefined map to null, so a kernel that uses one faults.
constexpr int TEAM_HANDLES = 256;
constexpr unsigned REGION_SLOTS = 4096;

// What the host must provide.
struct Needs {
    u64 interface;
    u64 version[3];
    u64 state_bytes;
    // Zeroed device memory, for `Tables`.
    u64 table_bytes;
    // Zeroed symmetric memory, for collectives.
    u64 sync_words;
    u64 most_pes;
};

// What the host has provided. All addresses are device addresses.
struct Resources {
    u64 pe;
    u64 size;
    u64 heap;
    u64 heap_size;
    // For each PE, where its heap is mapped, or 0.
    u64 peers;
    // For each team, `2 * size + 1` ints: the member count, the members' PE numbers, and then each
    // PE's rank in the team or -1.
    u64 teams;
    u64 sync;
    u64 tables;
    // If `ring` is 0, all heaps are mapped device memory, and the next eight fields are unused.
    u64 ring;
    u64 slots;
    u64 slot_bytes;
    u64 warp_slots;
    u64 complete;
    u64 quiet_issue;
    u64 quiet_ack;
    u64 consistency_issue;
    u64 consistency_ack;
    // These three are provided with or without a ring.
    u64 exit_state;
    u64 exit_status;
    u64 timeout;
    // The word that reports a refused atomic. It is 0 unless the GPUs lack peer atomics.
    u64 refusal;
};

// Device memory that only kernels use. `state` comes first, so that the host can copy it into the
// module's constant.
struct Tables {
    nvshmemi_device_host_state_t state;
    alignas(128) uint64_t issue;
    alignas(128) uint64_t complete;
    alignas(128) uint64_t next_ticket;
    alignas(128) u64 next_any;
    long sync_counters[2 * TEAMS];
    nvshmemi_team_t teams[TEAMS];
    nvshmemi_team_t* handles[TEAM_HANDLES];
#if FARPUT_NVSHMEM_RELEASE >= 30800
    alignas(128) uint32_t active_regions;
    nvshmemi_region_slot_t regions[REGION_SLOTS];
#endif
};

template <class T> __device__ void point(T*& pointer, u64 address) {
    pointer = reinterpret_cast<T*>(address);
}

__device__ inline void describe_team(const Resources& from, Tables& tables, int index) {
    int* row = reinterpret_cast<int*>(from.teams) + index * (2 * from.size + 1);
    int* pes = row + 1;
    nvshmemi_team_t& team = tables.teams[index];
    team.size = row[0];
    team.pe_mapping = pes;
    team.my_pe = pes[team.size + from.pe];
    team.start = pes[0];
    // A stride of 0 makes NVSHMEM look members up, which is right for any team.
    team.stride = 0;
    team.team_idx = index;
    team.team_node = NVSHMEM_TEAM_INVALID;
    team.team_same_mype_node = NVSHMEM_TEAM_INVALID;
    team.reduce_recexch.step1_sendto = -1;
#if FARPUT_NVSHMEM_RELEASE >= 30800
    // Selects the collectives that use only stores. The default all-to-all needs atomic adds.
    team.are_gpus_p2p_connected = from.refusal != 0;
#endif
    // A barrier waits for its sequence number. These start at 1, since zeroed memory would satisfy
    // 0.
    tables.sync_counters[2 * index] = tables.sync_counters[2 * index + 1] = 1;
    tables.handles[index] = &team;
}

// Picks the algorithms that use only puts and barriers. The others rely on the order in which the
// bytes of one put arrive, which no transport guarantees.
__device__ inline void choose_algorithms(gpu_coll_env_params_t& choice) {
    choice.barrier_dissem_kval = choice.barrier_tg_dissem_kval = 2;
    choice.bcast_algo = 1;
    choice.bcast_tree_kval = 2;
    choice.fcollect_algo = FCOLLECT_ONESHOT;
    choice.reduce_scratch_size = REDUCE_SCRATCH_BYTES;
    // A radix this large never fits the scratch buffer, which disables recursive exchange.
    choice.reduce_recexch_kval = REDUCE_SCRATCH_BYTES;
    choice.reduce_maxloc_algo = 1;
}

__device__ inline void describe_channel(const Resources& from, Tables& tables) {
    nvshmemi_device_host_state_t& state = tables.state;
    point(state.proxy_channels_buf, from.ring);
    state.proxy_channel_buf_size = CHANNEL_BUF_SIZE;
    state.proxy_channel_buf_logsize = CHANNEL_BUF_SIZE_LOG;
    point(state.proxy_channel_g_buf, from.slots);
    point(state.proxy_channel_g_coalescing_buf, from.warp_slots);
    state.proxy_channel_g_buf_size = from.slot_bytes;
    state.proxy_channel_g_buf_log_size = __ffsll(static_cast<long long>(from.slot_bytes)) - 1;
    state.proxy_channel_g_buf_head_ptr = &tables.next_ticket;
    state.proxy_channels_issue = &tables.issue;
    state.proxy_channels_complete_local_ptr = &tables.complete;
    point(state.proxy_channels_complete, from.complete);
    point(state.proxy_channels_quiet_issue, from.quiet_issue);
    point(state.proxy_channels_quiet_ack, from.quiet_ack);
    point(state.proxy_channels_cst_issue, from.consistency_issue);
    point(state.proxy_channels_cst_ack, from.consistency_ack);
    point(state.global_exit_request_state, from.exit_state);
    point(state.global_exit_code, from.exit_status);
    point(state.timeout, from.timeout);
}

__device__ inline void describe(const Resources& from) {
    Tables& tables = *reinterpret_cast<Tables*>(from.tables);
    nvshmemi_device_host_state_t& state = tables.state;
    for (int index = 0; index < TEAMS; ++index) {
        describe_team(from, tables, index);
    }
    choose_algorithms(state.gpu_coll_env_params_var);
    describe_channel(from, tables);

    const bool proxied = from.ring != 0;
    state.version = (1 << 16) + sizeof(state);
    state.mype = static_cast<int>(from.pe);
    state.npes = static_cast<int>(from.size);
    state.node_mype = tables.teams[NVSHMEM_TEAM_NODE_INDEX].my_pe;
    state.node_npes = tables.teams[NVSHMEM_TEAM_NODE_INDEX].size;
    state.pe_dist = NVSHMEMI_PE_DIST_MISC;
    state.proxy = proxied ? NVSHMEMI_PROXY_FULL : NVSHMEMI_PROXY_MINIMAL;
    // With a proxy, all atomics go through it, since mixing GPU and CPU atomics on one word loses
    // updates. Without peer atomics, NVSHMEM must call the wrappers above, which refuse them.
    state.job_connectivity = proxied             ? NVSHMEMI_JOB_GPU_PROXY
                             : from.refusal != 0 ? NVSHMEMI_JOB_GPU_LDST_REMOTE_ATOMICS
                                                 : NVSHMEMI_JOB_GPU_LDST_ATOMICS;
    point(refusal, from.refusal);
    point(state.heap_base, from.heap);
    state.heap_size = from.heap_size;
    point(state.peer_heap_base_p2p, from.peers);
    point(state.psync_pool, from.sync);
    state.sync_counter = tables.sync_counters;
    state.team_pool = tables.handles;
    state.test_wait_any_start_idx_ptr = &tables.next_any;
    state.nvshmemi_is_nvshmem_bootstrapped = state.nvshmemi_is_nvshmem_initialized = true;
#if FARPUT_NVSHMEM_RELEASE >= 30800
    state.region_slots = tables.regions;
    state.region_slots_len = REGION_SLOTS;
    state.region_slot_probe_limit = NVSHMEMI_REGION_SLOT_PROBE_LIMIT;
    state.region_active_count = &tables.active_regions;
#endif
}

} // namespace nvshmem_detail
} // namespace farput

// These are inline because every source file defines them. The pragma silences nvcc's warning that
// it will not inline a kernel.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 20050
extern "C" {

__attribute__((used)) inline __device__ farput::nvshmem_detail::Needs farput_nvshmem_needs = {
    farput::nvshmem_detail::INTERFACE,
    {NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION},
    sizeof(nvshmemi_device_host_state_t),
    sizeof(farput::nvshmem_detail::Tables),
    farput::nvshmem_detail::SYNC_WORDS,
    farput::nvshmem_detail::MOST_PES,
};

__attribute__((used)) inline __global__ void
farput_nvshmem_describe(farput::nvshmem_detail::Resources from) {
    farput::nvshmem_detail::describe(from);
}
}
#pragma nv_diagnostic pop

#undef FARPUT_NVSHMEM_RELEASE

#if __has_include(<farput_nvshmem.h>)
#include <farput_nvshmem.h>

// Attaches this program's own kernels to the PE `job`, and makes that PE's GPU the current one. All
// PEs call it together, each in a process of its own.
inline farput_status farput_nvshmem_attach(farput_job* job, farput_nvshmem** module,
                                           bool direct = false) {
    int gpu = 0;
    const farput_status status = farput_gpu(job, &gpu);
    if (status != FARPUT_OK) {
        *module = nullptr;
        return status;
    }
    // If the runtime cannot load the kernel, `kernel` stays null and the open call reports it.
    cudaFunction_t kernel = nullptr;
    if (cudaSetDevice(gpu) == cudaSuccess) {
        cudaGetFuncBySymbol(&kernel, reinterpret_cast<const void*>(farput_nvshmem_describe));
    }
    return farput_nvshmem_open(job, kernel, direct, module);
}
#endif
