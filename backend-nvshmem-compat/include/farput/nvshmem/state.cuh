// Fills in NVSHMEM's state, so that NVSHMEM's own headers decide how its structures are laid out.
//
// The host reads `farput_nvshmem_needs`, allocates what that asks for, and runs the kernels at the
// end of this file.
#pragma once

#include "wrappers.cuh"

namespace farput {
namespace nvshmem_detail {

// Increase this when `Needs` or `Resources` changes, here and in src/attach/module.rs.
constexpr u64 INTERFACE = 3;

// A handle that names no team maps to null, so a kernel that uses one faults.
constexpr int TEAM_HANDLES = 256;
constexpr int MOST_TEAMS = 128;
// The words that NVSHMEM uses for a team, given that the low-latency algorithms' thresholds are 0,
// and the team's buffer for one piece of an in-place reduction.
constexpr u64 TEAM_WORDS = 4 * NVSHMEMI_SYNC_SIZE + NVSHMEMI_BCAST_SYNC_SIZE +
                           2 * NVSHMEMI_ALLTOALL_SYNC_SIZE + REDUCE_SCRATCH_BYTES / 8 + MOST_PES +
                           REDUCE_PIECE_BYTES / 8;
constexpr unsigned REGION_SLOTS = 4096;

// What the host must provide.
struct Needs {
    u64 interface;
    u64 version[3];
    u64 state_bytes;
    // Zeroed device memory, for `Tables`.
    u64 table_bytes;
    // Zeroed symmetric memory for each team's collectives.
    u64 team_words;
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
    u64 most_teams;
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

// Device memory that all of a PE's modules share. The host reads the first three fields, and copies
// `state` into each module's constant.
struct Tables {
    // The address of the first team's words, and how many bytes lie between teams.
    u64 first_sync;
    u64 sync_stride;
    nvshmemi_device_host_state_t state;
    Producers producers;
    alignas(128) uint64_t complete;
    alignas(128) uint64_t next_ticket;
    alignas(128) u64 next_any;
    long sync_counters[2 * MOST_TEAMS];
    nvshmemi_team_t teams[MOST_TEAMS];
    nvshmemi_team_t* handles[TEAM_HANDLES];
#if FARPUT_NVSHMEM_RELEASE >= 30800
    alignas(128) uint32_t active_regions;
    nvshmemi_region_slot_t regions[REGION_SLOTS];
#endif
};

template <class T> __device__ void point(T*& pointer, u64 address) {
    pointer = reinterpret_cast<T*>(address);
}

__device__ inline int* row_of(const Resources& from, u64 index) {
    return reinterpret_cast<int*>(from.teams) + index * (2 * from.size + 1);
}

// Makes `handle` name the team in row `index`, or no team if that row is empty. The module has its
// state by now.
__device__ inline void describe_team(const Resources& from, u64 index, u64 handle) {
    Tables& tables = *reinterpret_cast<Tables*>(from.tables);
    int* row = row_of(from, index);
    int* pes = row + 1;
    if (row[0] == 0) {
        tables.handles[handle] = nullptr;
        return;
    }
    nvshmemi_team_t& team = tables.teams[index];
    memset(&team, 0, sizeof(team));
    team.size = row[0];
    team.pe_mapping = pes;
    team.my_pe = pes[team.size + from.pe];
    team.start = pes[0];
    // A stride of 0 makes NVSHMEM look members up, which is right for any team.
    team.stride = 0;
    team.team_idx = static_cast<int>(index);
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
    tables.handles[handle] = &team;
#ifdef __CUDA_ARCH__
    tables.first_sync = reinterpret_cast<u64>(nvshmemi_device_state_d.psync_pool);
    tables.sync_stride = get_psync_len_per_team() * sizeof(long);
#endif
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
    state.proxy_channels_issue = &tables.producers.issue;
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
    choose_algorithms(state.gpu_coll_env_params_var);
    describe_channel(from, tables);

    const bool proxied = from.ring != 0;
    state.version = (1 << 16) + sizeof(state);
    state.mype = static_cast<int>(from.pe);
    state.npes = static_cast<int>(from.size);
    const int* node = row_of(from, NVSHMEM_TEAM_NODE_INDEX);
    state.node_npes = node[0];
    state.node_mype = node[1 + node[0] + from.pe];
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
    point(state.psync_pool, from.sync + from.most_teams * REDUCE_PIECE_BYTES);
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
#if FARPUT_NVSHMEM_RELEASE >= 30901
    state.mapped_peer_atomics = !proxied && from.refusal == 0;
#endif
}

} // namespace nvshmem_detail
} // namespace farput

extern "C" {
__attribute__((used)) inline __device__ farput::nvshmem_detail::Needs farput_nvshmem_needs = {
    farput::nvshmem_detail::INTERFACE,
    {NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION},
    sizeof(nvshmemi_device_host_state_t),
    sizeof(farput::nvshmem_detail::Tables),
    farput::nvshmem_detail::TEAM_WORDS,
    farput::nvshmem_detail::MOST_PES,
};
}

FARPUT_NVSHMEM_KERNEL(farput_nvshmem_describe, farput::nvshmem_detail::Resources from) {
    describe(from);
}

FARPUT_NVSHMEM_KERNEL(farput_nvshmem_describe_team, farput::nvshmem_detail::Resources from,
                      uint64_t index, uint64_t handle) {
    describe_team(from, index, handle);
}
