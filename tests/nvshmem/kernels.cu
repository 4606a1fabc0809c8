// Kernels that know only NVSHMEM. Each PE works on the next one's copy of `data`, which starts
// zeroed.
#include <nvshmem.h>
#include <nvshmemx.h>

using u64 = uint64_t;

struct Arguments {
    // Device memory: the line of a check that failed.
    unsigned long long* failed;
    u64* data;
    u64 count;
};

#define KERNEL(name) extern "C" __global__ void name(Arguments a)
#define CHECK(claim) ((claim) ? void() : void(atomicMax(a.failed, __LINE__)))
#define HAS_EXTENSIONS (NVSHMEM_VENDOR_MINOR_VERSION >= 8)

static __device__ int me() { return nvshmem_my_pe(); }
static __device__ int next() { return (me() + 1) % nvshmem_n_pes(); }
static __device__ int previous() { return (me() == 0 ? nvshmem_n_pes() : me()) - 1; }
static __device__ u64 thread() { return u64{blockIdx.x} * blockDim.x + threadIdx.x; }
static __device__ u64 threads() { return u64{gridDim.x} * blockDim.x; }

static __device__ u64 pattern(int pe, u64 round, u64 index) {
    const u64 mixed =
        (index + 1 + (round << 32) + (static_cast<u64>(pe) << 56)) * 0x9e3779b97f4a7c15;
    return mixed ^ (mixed >> 29);
}

// Reads a word through this multiprocessor's cache, and leaves it there.
static __device__ u64 cached(const u64* word) {
    u64 value;
    asm volatile("ld.ca.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

// The compiler would drop a load whose value is not used.
static __device__ void keep_in_cache(Arguments a, const u64* word) {
    CHECK(cached(word) != ~u64{0});
}

// A warp whose lanes get neighbouring words sends one request, and in the reverse order one for
// each lane.
#define SCALARS(name, T)                                                                           \
    for (u64 round = 0; round < 2; ++round) {                                                      \
        T* values = reinterpret_cast<T*>(a.data);                                                  \
        const auto value = [round](int pe, u64 i) { return T(pattern(pe, round, i) >> 1); };       \
        const u64 own = threadIdx.x, mirrored = blockDim.x - 1 - own;                              \
        nvshmem_##name##_p(values + own, value(me(), own), next());                                \
        nvshmemx_barrier_all_block();                                                              \
        CHECK(values[own] == value(previous(), own));                                              \
        CHECK(nvshmem_##name##_g(values + own, next()) == value(me(), own));                       \
        CHECK(nvshmem_##name##_g(values + mirrored, next()) == value(me(), mirrored));             \
        nvshmemx_barrier_all_block();                                                              \
    }

KERNEL(scalars){SCALARS(uint8, uint8_t) SCALARS(short, short) SCALARS(int, int) SCALARS(long, long)
                    SCALARS(float, float) SCALARS(double, double)}

// The calls of one scope, in which `lanes` threads work together.
#define SCOPE(Name, lanes, x, suffix)                                                              \
    struct Name {                                                                                  \
        static __device__ u64 width() { return lanes; }                                            \
        static __device__ void put(void* to, void* from, u64 len, bool nbi) {                      \
            nbi ? nvshmem##x##_putmem_nbi##suffix(to, from, len, next())                           \
                : nvshmem##x##_putmem##suffix(to, from, len, next());                              \
        }                                                                                          \
        static __device__ void get(void* to, void* from, u64 len, bool nbi) {                      \
            nbi ? nvshmem##x##_getmem_nbi##suffix(to, from, len, next())                           \
                : nvshmem##x##_getmem##suffix(to, from, len, next());                              \
        }                                                                                          \
        static __device__ void put_signal(void* to, void* from, u64 len, u64* flag, u64 value,     \
                                          int op, bool nbi) {                                      \
            nbi ? nvshmem##x##_putmem_signal_nbi##suffix(to, from, len, flag, value, op, next())   \
                : nvshmem##x##_putmem_signal##suffix(to, from, len, flag, value, op, next());      \
        }                                                                                          \
        static __device__ void barrier() { nvshmem##x##_barrier_all##suffix(); }                   \
        static __device__ void sync() { nvshmem##x##_sync_all##suffix(); }                         \
    };
SCOPE(Thread, 1, , ) SCOPE(Warp, 32, x, _warp) SCOPE(Block, blockDim.x, x, _block)

    // Each group of the block moves `len` bytes of its own, at an odd address.
    template <class Scope>
    __device__ void transfer(Arguments a, u64 round, u64 len, bool nbi) {
    const u64 lane = threadIdx.x % Scope::width(), group = threadIdx.x / Scope::width();
    auto* source = reinterpret_cast<unsigned char*>(a.data) + 3 * len * group + 1;
    auto *inbox = source + len, *fetched = inbox + len;
    const auto byte = [=](int pe, u64 i) { return uint8_t(pattern(pe, round, group * len + i)); };
    const auto finish = [nbi] {
        if (nbi) {
            nvshmem_quiet();
        }
        __syncthreads();
    };
    for (u64 i = lane; i < len; i += Scope::width()) {
        source[i] = byte(me(), i);
    }
    Scope::put(inbox, source, len, nbi);
    finish();
    for (u64 i = lane; i < len; i += Scope::width()) {
        source[i] = 0;
    }
    nvshmemx_barrier_all_block();
    Scope::get(fetched, inbox, len, nbi);
    finish();
    for (u64 i = lane; i < len; i += Scope::width()) {
        CHECK(inbox[i] == byte(previous(), i));
        CHECK(fetched[i] == byte(me(), i));
    }
    nvshmemx_barrier_all_block();
}

KERNEL(transfers) {
    for (u64 round = 0; round < 6 + a.count / 200; ++round) {
        const u64 len = round % 6 < 2 ? 1 : round % 6 < 4 ? 13 : 1001;
        transfer<Thread>(a, 3 * round, len, round % 2 == 1);
        transfer<Warp>(a, 3 * round + 1, len * len / 31 + 1, round % 2 == 1);
        transfer<Block>(a, 3 * round + 2, len * len / 3 + 1, round % 2 == 1);
    }
}

// One buffer is filled again and again, so a stale read shows.
template <class Scope> __device__ void pass_signal(Arguments a, u64 round) {
    constexpr u64 WORDS = 300;
    u64 *filled = a.data, *emptied = a.data + 16, *source = a.data + 32, *inbox = source + WORDS;
    const bool adds = round / 3 % 2 == 1, nbi = round / 6 % 2 == 1;
    for (u64 i = threadIdx.x; i < WORDS; i += blockDim.x) {
        source[i] = pattern(me(), round, i);
    }
    __syncthreads();
    if (threadIdx.x < Scope::width()) {
        Scope::put_signal(inbox, source, 8 * WORDS, filled, adds ? 1 : round + 1,
                          adds ? NVSHMEM_SIGNAL_ADD : NVSHMEM_SIGNAL_SET, nbi);
    }
    __syncthreads();
    for (u64 i = threadIdx.x; i < WORDS; i += blockDim.x) {
        keep_in_cache(a, inbox + i);
    }
    if (round / 12 % 2 == 0) {
        CHECK(nvshmem_signal_wait_until(filled, NVSHMEM_CMP_GT, round) == round + 1);
    } else {
        while (nvshmem_signal_fetch(filled) != round + 1) {
        }
    }
    for (u64 i = threadIdx.x; i < WORDS; i += blockDim.x) {
        CHECK(cached(inbox + i) == pattern(previous(), round, i));
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        nvshmemx_signal_op(emptied, adds ? 1 : round + 1,
                           adds ? NVSHMEM_SIGNAL_ADD : NVSHMEM_SIGNAL_SET, previous());
        nvshmem_signal_wait_until(emptied, NVSHMEM_CMP_GT, round);
    }
    __syncthreads();
}

KERNEL(signals) {
    for (u64 round = 0; round < a.count; round += 3) {
        pass_signal<Thread>(a, round);
        pass_signal<Warp>(a, round + 1);
        pass_signal<Block>(a, round + 2);
    }
}

// Each thread has one variable. A fence comes after each atomic that does not fetch.
#define AMO(name, call, ...) nvshmem_##name##_atomic_##call(x, ##__VA_ARGS__, next())
#define EXCHANGES(name, T)                                                                         \
    T* x = reinterpret_cast<T*>(a.data + threadIdx.x);                                             \
    const T big = T(pattern(me(), 0, threadIdx.x) >> 2);                                           \
    AMO(name, set, T(5)), nvshmem_fence();                                                         \
    CHECK(AMO(name, swap, big) == T(5));                                                           \
    CHECK(AMO(name, fetch) == big);
#define ARITHMETIC(name, T)                                                                        \
    CHECK(AMO(name, compare_swap, T(big + 1), T(0)) == big);                                       \
    CHECK(AMO(name, compare_swap, big, T(-2)) == big);                                             \
    CHECK(AMO(name, fetch_add, T(3)) == T(-2));                                                    \
    CHECK(AMO(name, fetch_inc) == T(1));                                                           \
    AMO(name, add, T(-7)), AMO(name, inc), nvshmem_fence();                                        \
    CHECK(AMO(name, swap, big) == T(-4));
#define BITWISE(name, T)                                                                           \
    CHECK(AMO(name, fetch_xor, T(-1)) == big);                                                     \
    CHECK(AMO(name, fetch_and, T(~0xf0)) == T(~big));                                              \
    CHECK(AMO(name, fetch_or, T(0x3f)) == T(~big & ~0xf0));                                        \
    AMO(name, and, T(0xff)), nvshmem_fence();                                                      \
    AMO(name, or, T(0x101)), nvshmem_fence();                                                      \
    AMO(name, xor, T(0x11)), nvshmem_fence();                                                      \
    CHECK(AMO(name, fetch) == T(0x12e));

// clang-format off
KERNEL(atomics) {
    { EXCHANGES(int, int) ARITHMETIC(int, int) }
    { EXCHANGES(uint, unsigned) ARITHMETIC(uint, unsigned) BITWISE(uint, unsigned) }
    { EXCHANGES(uint64, uint64_t) ARITHMETIC(uint64, uint64_t) BITWISE(uint64, uint64_t) }
    { EXCHANGES(size, size_t) ARITHMETIC(size, size_t) }
    { EXCHANGES(int64, int64_t) BITWISE(int64, int64_t) }
    { EXCHANGES(float, float) }
    // Where it needs no proxy, 3.4.5's own swap returns a double's bits as an integer.
    if (HAS_EXTENSIONS || a.count == 0) { EXCHANGES(double, double) }
}
// clang-format on

// No flag arrives before the value that a fence, or a quiet, put ahead of it.
KERNEL(fence_and_quiet) {
    u64 *value = a.data + 32 * threadIdx.x, *flag = value + 16;
    for (u64 round = 1; round <= a.count; ++round) {
        nvshmem_uint64_p(value, round, next());
        round % 4 == 0 ? nvshmem_quiet() : nvshmem_fence();
        nvshmem_uint64_p(flag, round, next());
        nvshmem_fence();
        nvshmem_uint64_wait_until(flag, NVSHMEM_CMP_GE, round);
        CHECK(*static_cast<volatile u64*>(value) >= round);
    }
    CHECK(nvshmem_uint64_wait_until_any(value + 15, 3, nullptr, NVSHMEM_CMP_EQ, a.count) == 1);
    CHECK(nvshmem_uint64_test(flag, NVSHMEM_CMP_GT, a.count) == 0);
}

// The GPU stores to its own heap, and maybe to the next, while the proxy has the atomic.
KERNEL(store_after_atomic) {
    for (u64 round = 0; round < a.count; ++round) {
        const int pe = round % 2 == 0 ? me() : next();
        u64* word = a.data + 2 * threadIdx.x + round % 2;
        nvshmem_uint64_atomic_add(word, 1, pe);
        nvshmem_fence();
        nvshmem_uint64_p(word, round << 8, pe);
        nvshmem_quiet();
        CHECK(nvshmem_uint64_atomic_fetch(word, pe) == round << 8);
    }
}

// Every PE's word is in before any PE leaves. A sync completes nothing, so a quiet comes first.
template <class Scope> __device__ void meet(Arguments a, u64 round, bool is_sync) {
    __shared__ volatile u64 met;
    met = 0;
    __syncthreads();
    if (threadIdx.x == 0) {
        __nanosleep(pattern(me(), round, 0) % 30000);
        for (int pe = 0; pe < nvshmem_n_pes(); ++pe) {
            nvshmem_uint64_p(a.data + me(), round, pe);
        }
        if (is_sync) {
            nvshmem_quiet();
        }
    }
    if (threadIdx.x < Scope::width()) {
        is_sync ? Scope::sync() : Scope::barrier();
        for (int pe = 0; pe < nvshmem_n_pes(); ++pe) {
            CHECK(cached(a.data + pe) >= round);
        }
        met = 1;
    }
    // Meanwhile another warp brings the old words into the cache.
    while (threadIdx.x >= 32 && threadIdx.x >= Scope::width() && met == 0) {
        keep_in_cache(a, a.data);
        __nanosleep(500);
    }
    __syncthreads();
}

KERNEL(barriers) {
    for (u64 round = 1; round <= a.count; round += 3) {
        meet<Thread>(a, round, round % 2 == 0);
        meet<Warp>(a, round + 1, round % 2 == 0);
        meet<Block>(a, round + 2, round % 2 == 0);
    }
}

__device__ __noinline__ void collect(Arguments a, nvshmem_team_t team, u64 count) {
    const u64 size = nvshmem_team_n_pes(team), rank = nvshmem_team_my_pe(team);
    u64 *from = a.data, *to = from + size * count;
    const auto of = [=](u64 rank, u64 i) {
        return pattern(nvshmem_team_translate_pe(team, rank, NVSHMEM_TEAM_WORLD), count, i);
    };
    const auto sum = [=](u64 i) {
        u64 total = 0;
        for (u64 rank = 0; rank < size; ++rank) {
            total += of(rank, i);
        }
        return total;
    };
    const auto holds = [=](u64 len, auto expected) {
        bool all = true;
        __syncthreads();
        for (u64 i = threadIdx.x; i < len; i += blockDim.x) {
            all &= to[i] == expected(i);
        }
        nvshmemx_barrier_block(team);
        return all;
    };
    CHECK(nvshmem_team_translate_pe(NVSHMEM_TEAM_WORLD, me(), team) == rank);
    for (u64 i = threadIdx.x; i < size * count; i += blockDim.x) {
        from[i] = of(rank, i);
    }
    nvshmemx_barrier_block(team);
    nvshmemx_uint64_broadcast_block(team, to, from, count, size - 1);
    CHECK(holds(count, [=](u64 i) { return of(size - 1, i); }));
    nvshmemx_uint64_fcollect_block(team, to, from, count);
    CHECK(holds(size * count, [=](u64 i) { return of(i / count, i % count); }));
    nvshmemx_uint64_alltoall_block(team, to, from, count);
    CHECK(holds(size * count, [=](u64 i) { return of(i / count, rank * count + i % count); }));
    nvshmemx_uint64_sum_reduce_block(team, to, from, count);
    CHECK(holds(count, sum));
    for (u64 i = threadIdx.x; i < count; i += blockDim.x) {
        to[i] = of(rank, i);
    }
    nvshmemx_barrier_block(team);
    nvshmemx_uint64_sum_reduce_block(team, to, to, count);
    CHECK(holds(count, sum));
    nvshmemx_uint64_sum_reducescatter_block(team, to, from, count);
    CHECK(holds(count, [=](u64 i) { return sum(rank * count + i); }));
}

KERNEL(collectives) {
    for (nvshmem_team_t team = NVSHMEM_TEAM_WORLD; team <= NVSHMEMX_TEAM_SAME_MYPE_NODE; ++team) {
        collect(a, team, 6);
    }
    collect(a, NVSHMEM_TEAM_WORLD, 0);
    // This is longer than one piece of a reduction's scratch.
    collect(a, NVSHMEM_TEAM_WORLD, 9001);
}

// `count` words, each by one of four kinds of request. A put's source is written just before it.
KERNEL(laps) {
    u64 *counter = a.data, *inbox = a.data + 16, *source = inbox + a.count;
    for (u64 i = thread(); i < a.count; i += threads()) {
        const u64 value = source[i] = pattern(me(), 0, i);
        switch (pattern(0, 1, i / 32) % 4) {
        case 0: nvshmem_uint64_p(inbox + i, value, next()); break;
        case 1: nvshmem_uint64_put_nbi(inbox + i, source + i, 1, next()); break;
        case 2: nvshmem_uint64_atomic_add(inbox + i, value, next()); break;
        default:
            nvshmem_uint64_put_signal_nbi(inbox + i, source + i, 1, counter, 1, NVSHMEM_SIGNAL_ADD,
                                          next());
            atomicAdd(a.failed + 1, 1);
        }
    }
    nvshmem_fence();
    nvshmem_quiet();
}

// Each warp gets neighbouring words, and the warps use each result slot many times.
KERNEL(laps_after) {
    for (u64 i = thread(); i < a.count; i += threads()) {
        CHECK(a.data[16 + i] == pattern(previous(), 0, i));
        CHECK(nvshmem_uint64_g(a.data + 16 + i, next()) == pattern(me(), 0, i));
    }
    CHECK(thread() != 0 || a.data[0] == a.failed[1]);
}

// All PEs draw from one counter, with more threads than there are result slots.
KERNEL(tickets) {
    for (u64 i = thread(); i < a.count; i += threads()) {
        const u64 drawn = nvshmem_uint64_atomic_fetch_inc(a.data, 0);
        nvshmem_uint64_atomic_add(a.data + 1 + drawn, drawn + 1, 0);
    }
}

KERNEL(tickets_after) {
    for (u64 i = thread(); i < a.count * nvshmem_n_pes(); i += threads()) {
        CHECK(nvshmem_uint64_g(a.data + 1 + i, 0) == i + 1);
    }
}

// Blocks, which are few and take no turns, keep the ring full until one thread's put has gone in.
KERNEL(jostled) {
    volatile unsigned long long* sent = a.failed + 1;
    if (thread() == 0) {
        for (int naps = 0; naps < 200; ++naps) {
            __nanosleep(1000000);
        }
        nvshmem_uint64_p(a.data, pattern(me(), 0, 0), next());
        *sent = 1;
    }
    while (blockIdx.x != 0 && __syncthreads_and(*sent == 0)) {
        nvshmemx_putmem_nbi_block(a.data + 1024, a.data + 2048, 4096, next());
    }
}

KERNEL(jostled_after) { CHECK(a.data[0] == pattern(previous(), 0, 0)); }

#if HAS_EXTENSIONS
// A warp's first lane comes to the quiet while the others still have puts to make.
KERNEL(uneven_warps) {
    nvshmemx_qp_handle_t pair = NVSHMEMX_QP_DEFAULT;
    const u64 first = 3 * thread(), end = first + threadIdx.x % 4;
    for (u64 i = first; i < end; ++i) {
        nvshmem_uint64_p(a.data + i, pattern(me(), 0, i), next());
    }
    nvshmemx_qp_quiet_warp(next(), &pair, 1);
    CHECK(end == first || nvshmem_uint64_g(a.data + end - 1, next()) == pattern(me(), 0, end - 1));
}

// The 16-bit values of neighbouring threads share one word.
KERNEL(float_atomics) {
    const auto add = [a](auto* x, auto add, auto fetch_add) {
        using T = std::remove_pointer_t<decltype(x)>;
        add(x, T(1.5F), next()), nvshmem_fence();
        CHECK(fetch_add(x, T(-4.0F), next()) == T(1.5F));
        CHECK(fetch_add(x, T(0.0F), next()) == T(-2.5F));
    };
    add(reinterpret_cast<double*>(a.data) + threadIdx.x, nvshmemx_double_atomic_add,
        nvshmemx_double_atomic_fetch_add);
    add(reinterpret_cast<float*>(a.data + 1024) + threadIdx.x, nvshmemx_float_atomic_add,
        nvshmemx_float_atomic_fetch_add);
    add(reinterpret_cast<__half*>(a.data + 2048) + threadIdx.x, nvshmemx_half_atomic_add,
        nvshmemx_half_atomic_fetch_add);
}

KERNEL(queue_pairs) {
    nvshmemx_qp_handle_t pairs[] = {5 + static_cast<int>(threadIdx.x), NVSHMEMX_QP_DEFAULT};
    u64 *own = a.data + 8 * threadIdx.x, value = pattern(me(), 0, threadIdx.x);
    own[7] = ~value;
    nvshmemx_qp_uint64_p(own, value, next(), pairs[0]);
    nvshmemx_qp_uint64_put_nbi(own + 1, own + 7, 1, next(), pairs[0]);
    nvshmemx_qp_fence(next(), pairs, 2);
    nvshmemx_qp_uint64_put_signal_nbi(own + 2, own + 7, 1, own + 3, 40, NVSHMEM_SIGNAL_ADD, next(),
                                      pairs[0]);
    nvshmemx_qp_signal_op(own + 3, 2, NVSHMEM_SIGNAL_ADD, next(), pairs[0]);
    nvshmemx_qp_quiet(next(), pairs, 2);
    CHECK(nvshmemx_qp_uint64_g(own, next(), pairs[0]) == value);
    nvshmemx_qp_uint64_get(own + 4, own + 1, 3, next(), pairs[0]);
    CHECK(own[4] == ~value && own[5] == ~value && own[6] == 42);
}

// It goes round the ring, so that regions are written all over the memory after it.
KERNEL(regions) {
    nvshmemx_region_attrs_t batched = {NVSHMEMX_REGION_HINT_BATCH_RMA, {0}};
    nvshmemx_region_handle_t region = 0;
    u64 *inbox = a.data + 16, *source = inbox + a.count;
    CHECK(nvshmemx_region_start_block(&region, &batched) == NVSHMEMX_SUCCESS);
    for (u64 i = thread(); i < a.count; i += threads()) {
        source[i] = pattern(me(), 0, i);
        nvshmem_uint64_put_nbi(inbox + i, source + i, 1, next());
    }
    CHECK(nvshmemx_region_stop_block(region) == NVSHMEMX_SUCCESS);
    nvshmemx_flush_block();
}

KERNEL(regions_after) {
    for (u64 i = thread(); i < a.count; i += threads()) {
        CHECK(a.data[16 + i] == pattern(previous(), 0, i));
    }
}
#endif

// These need the next PE's heap to be mapped.
KERNEL(strided) {
    const u64 values[] = {pattern(me(), 0, 0), pattern(me(), 0, 1)};
    nvshmem_uint64_iput(a.data, values, 3, 1, 2, next());
    nvshmem_barrier_all();
    CHECK(a.data[3] == pattern(previous(), 0, 1));
    CHECK(*static_cast<u64*>(nvshmem_ptr(a.data, next())) == values[0]);
}

// Tile collectives need multicast to run, but a program that has one must still compile.
[[maybe_unused]] static __device__ void gather_tiles(float* to, float* from) {
    const auto layout = nvshmemx::make_layout(nvshmemx::make_shape<int, int>(4, 1),
                                              nvshmemx::make_stride<int, int>(1, 4));
    using Tile = nvshmemx::Tensor<float, std::remove_const_t<decltype(layout)>>;
    struct None {};
    nvshmemx::tile_allgather<Tile, Tile, None, nvshmemx::tile_coll_algo_t::NVLS_ONE_SHOT_PUSH_NBI>(
        NVSHMEM_TEAM_WORLD, Tile(from, layout), Tile(to, layout), None{}, None{}, 0);
}

// Each kind of wait that must end once the module has stopped.
static __device__ void wait_for_everything(Arguments a) {
    nvshmem_quiet();
    nvshmem_uint64_atomic_fetch_inc(a.data, next());
    nvshmem_uint64_g(a.data, next());
    for (u64 i = 0; i < 4096; ++i) {
        nvshmem_uint64_p(a.data, i, next());
    }
    nvshmemx_barrier_all_block();
}

KERNEL(wrong_pe) {
    nvshmem_uint64_p(a.data, 1, -1);
    wait_for_everything(a);
}

// The source begins on the heap, and runs past its end.
KERNEL(wrong_buffer) {
    const nvshmemi_device_host_state_t& state = nvshmemi_device_state_d;
    nvshmem_putmem_nbi(a.data, static_cast<char*>(state.heap_base) + state.heap_size - 8, 16,
                       next());
    wait_for_everything(a);
}

KERNEL(dead_peer) {
    nvshmem_uint64_p(a.data, 1, next());
    nvshmemx_barrier_all_block();
    wait_for_everything(a);
}

KERNEL(refused_atomic) { nvshmem_uint64_atomic_fetch_inc(a.data, next()); }

// The rest run until their process ends.
KERNEL(global_exit) { nvshmem_global_exit(42); }

KERNEL(endless_wait) { nvshmem_uint64_wait_until(a.data, NVSHMEM_CMP_EQ, 1); }

// What a wait does after ten seconds, in a build with NVSHMEM_TIMEOUT_DEVICE_POLLING.
KERNEL(timeout_record) {
#ifdef __CUDA_ARCH__
    nvshmemi_check_timeout_and_log<u64>(0, NVSHMEMI_CALL_SITE_WAIT_UNTIL_EQ,
                                        reinterpret_cast<uintptr_t>(a.data), 0, 1);
#endif
}
