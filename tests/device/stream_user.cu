// A C++ program's use of `farput/stream.hpp`, as a library that src/streams/user.rs loads. As plain
// C++ it has no launches to test.
#include <farput/stream.hpp>

using farput::Compare;
using farput::Reduction;
using farput::SignalOp;
using farput::u64;

// As `Arrays` in user.rs. Each array has `count` words for each PE, and `words` has 9.
struct Arrays {
    u64 count;
    u64 *source, *put, *got, *strided, *spread, *joined, *swapped, *sums, *own_sums, *words;
};

// Enough elements for two blocks.
constexpr u64 STRIDED = 2100;

// Returns the line of a call that failed.
#define OK(call)                                                                                   \
    if ((call) != farput::RuntimeError{}) {                                                        \
        return __LINE__;                                                                           \
    }

extern "C" int prepare() { return static_cast<int>(farput::Stream::prepare()); }

extern "C" int exercise(const farput::Context* pe, void* stream, const farput::TeamId* backwards,
                        const Arrays* arrays, int size, int next) {
    const farput::Stream on(*pe, static_cast<farput::RuntimeStream>(stream));
    const farput::Stream team(*pe, static_cast<farput::RuntimeStream>(stream), *backwards);
    const Arrays& a = *arrays;
    const u64 all = a.count * size;
    u64* word = a.words;
    OK(on.put_signal(a.put, a.source, 8 * all, word, SignalOp::Add, 1, next));
    OK(on.signal(word, SignalOp::Add, 2, next));
    OK(on.wait_until(word, Compare::Eq, 3));
    OK(on.barrier());
    OK(on.get(a.got, a.put, 8 * all, next));
    OK(on.iput(a.strided, a.source, 2, 1, STRIDED, next));
    OK(on.iget(a.strided + 1, a.source, 2, 2, STRIDED, next));
    OK(on.swap(nullptr, word + 1, 6, next));
    OK(on.fetch_add(word + 2, word + 1, 1, next));
    OK(on.compare_swap(word + 3, word + 1, 7, 12, next));
    OK(on.fetch_and(word + 4, word + 1, 10, next));
    OK(on.fetch_or(word + 5, word + 1, 9, next));
    OK(on.fetch_xor(word + 6, word + 1, 3, next));
    OK(on.fetch(word + 7, word + 1, next));
    OK(on.fetch_add(nullptr, reinterpret_cast<float*>(word + 8), 1.0F, next));
    OK(on.quiet());
    OK(team.broadcast(a.spread, a.source, 8 * all, 0));
    OK(on.fcollect(a.joined, a.source, 8 * a.count));
    OK(on.alltoall(a.swapped, a.source, 8 * a.count));
    OK(on.reduce(a.sums, a.source, all, Reduction::Sum));
    OK(on.reduce_scatter(a.own_sums, a.source, a.count, Reduction::Max));
    OK(team.sync());
    return 0;
}

extern "C" int put_one(const farput::Context* pe, void* stream, u64* word, int peer) {
    const farput::Stream on(*pe, static_cast<farput::RuntimeStream>(stream));
    return static_cast<int>(on.put(word, word + 1, sizeof *word, peer));
}

#if defined(__CUDACC__) || defined(__HIP__)
// Every block of every PE waits for all the others.
__global__ void gather(farput::Context pe, u64* arrived) {
    extern __shared__ char room[];
    if (threadIdx.x == 0) {
        room[0] = 1;
        for (int peer = 0; peer < pe.size(); ++peer) {
            pe.atomic_add(arrived, room[0], peer);
        }
        pe.wait_until(arrived, Compare::Eq, u64{gridDim.x} * pe.size());
    }
    __syncthreads();
}

static farput::Grid grid_of(u64 blocks, void* stream, int pes) {
    return {dim3(blocks), dim3(256), 60 << 10, static_cast<farput::RuntimeStream>(stream),
            static_cast<farput::u32>(pes)};
}

extern "C" u64 largest_grid(int pes) {
    return farput::resident_blocks(gather, grid_of(1, nullptr, pes)).largest;
}

extern "C" int fill_the_gpu(const farput::Context* pe, void* stream, u64* arrived, int pes) {
    const u64 largest = largest_grid(pes);
    const farput::Launched refused =
        farput::launch_resident(gather, grid_of(largest + 1, stream, pes), *pe, arrived);
    if (refused.error != FARPUT_RUNTIME(ErrorCooperativeLaunchTooLarge) ||
        refused.largest != largest) {
        return __LINE__;
    }
    OK(farput::launch_resident(gather, grid_of(largest, stream, pes), *pe, arrived).error);
    return 0;
}
#endif
