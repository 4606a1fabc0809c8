// The kernels that gpu.rs times. `wrong` counts the values and statuses that were not as expected.
#include <farput/device.hpp>

using farput::Context;
using farput::Status;
using farput::u64;

#define KERNEL(name)                                                                               \
    extern "C" __global__ void name(Context pe, u64* wrong, u64* words, u64 first, u64 count,      \
                                    u64 extra)

constexpr int PEER = 1;
constexpr u64 TIME_LIMIT_NS = 10000000000;

__device__ void expect(u64* wrong, bool holds) {
    if (!holds) {
        atomicAdd(wrong, 1);
    }
}

// As `value_of` in gpu.rs.
__device__ u64 value_of(u64 index) { return (index + 1) * 0x9e3779b97f4a7c15ULL; }

// The floor: store to pinned memory, and poll until a CPU thread has copied the word to another
// cache line. With `extra`, a system fence comes first.
KERNEL(round_trip) {
    const u64 start = farput::detail::now_ns();
    for (u64 turn = first + 1; turn <= first + count; ++turn) {
        if (extra != 0) {
            farput::detail::fence_system();
        }
        farput::detail::store_host<8>(words, turn);
        for (u64 polls = 1; *static_cast<volatile u64*>(words + 16) != turn; ++polls) {
            if (polls % 1024 == 0 && farput::detail::now_ns() - start > TIME_LIMIT_NS) {
                return expect(wrong, false);
            }
        }
    }
}

// With `extra`, the quiet covers plain stores too, which takes a system fence.
KERNEL(put_and_quiet) {
    const Context context = extra != 0 ? pe : pe.no_store();
    for (u64 i = 0; i < count; ++i) {
        expect(wrong, context.p(words + i, value_of(first + i), PEER) == Status::Ok &&
                          context.quiet() == Status::Ok);
    }
}

KERNEL(get) {
    for (u64 i = 0; i < count; ++i) {
        const farput::Result<u64> got = pe.g(words + i, PEER);
        expect(wrong, got.ok() && got.value == value_of(first + i));
    }
}

KERNEL(fetch_add) {
    for (u64 i = 0; i < count; ++i) {
        const farput::Result<u64> old = pe.fetch_add(words, 1, PEER);
        expect(wrong, old.ok() && old.value == first + i);
    }
}

// Leaves in `wrong[1]` the nanoseconds of the slowest fetch-add, each after at least `extra` of
// idleness. The first call is not timed: it marks the start of the proxy's idle time.
KERNEL(wake) {
    for (u64 i = 0; i < count; ++i) {
        // The odd amount spreads the calls over the proxy's period of sleep.
        const u64 until =
            farput::detail::now_ns() + (i == 0 ? 0 : extra + value_of(i) % (extra / 16));
        while (farput::detail::now_ns() < until) {
        }
        const farput::Result<u64> old = pe.fetch_add(words, 1, PEER);
        wrong[1] = i == 0 ? 0 : max(wrong[1], farput::detail::now_ns() - until);
        expect(wrong, old.ok() && old.value == first + i);
    }
}

KERNEL(stream) {
    const u64 threads = static_cast<u64>(gridDim.x) * blockDim.x;
    for (u64 i = static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += threads) {
        expect(wrong, pe.p(words + i, value_of(first + i), PEER) == Status::Ok);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        expect(wrong, pe.no_store().quiet() == Status::Ok);
    }
}

// Each block puts an equal share of `count` words from the device memory at `extra`.
KERNEL(large_put) {
    const u64 share = count / gridDim.x;
    const u64* source = reinterpret_cast<const u64*>(extra) + blockIdx.x * share;
    expect(wrong, pe.put(words + blockIdx.x * share, source, 8 * share, PEER, farput::Block{}) ==
                      Status::Ok);
    if (threadIdx.x == 0) {
        expect(wrong, pe.no_store().quiet() == Status::Ok);
    }
}
