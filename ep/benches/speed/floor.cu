// The least that a dispatch or a combine can do, if every PE sees the others' arrays and knows
// where each row is: read each row once, write it to its final places, and meet once.
#include <farput/primitives.hpp>

using namespace farput;
using namespace farput::primitives;

// Each token has `2 * top_k` addresses: the rows to read, and then those to write. A 0 ends each
// list. A row that is written has `vectors`, and one that is read `shrink` times as many.
struct Floor {
    u64 addresses, counter, tokens, top_k, vectors, shrink, all_blocks;
};

extern "C" __global__ void __launch_bounds__(1024) floor_of_copies(const Floor floor) {
    constexpr u32 AT_ONCE = 4;
    constexpr u64 PATIENCE_NS = 2000000000;
    const u32 top_k = floor.top_k;
    const u32 vectors = floor.vectors;
    const u32 pieces = (vectors + 32 * AT_ONCE - 1) / (32 * AT_ONCE);
    for (u32 nth = threadIdx.x / 32 * gridDim.x + blockIdx.x; nth < floor.tokens * pieces;
         nth += 32 * gridDim.x) {
        const u32 lane = threadIdx.x % 32;
        const u32 first = nth % pieces * 32 * AT_ONCE + lane;
        const u64 own =
            lane < 2 * top_k ? pointer<u64>(floor.addresses)[nth / pieces * 2 * top_k + lane] : 0;
        Vector total[AT_ONCE];
        for (u32 k = 0; k < top_k * floor.shrink; ++k) {
            const u64 row = __shfl_sync(~0U, own, k / static_cast<u32>(floor.shrink));
            if (row == 0) {
                break;
            }
            const u64 part = row + 16 * (k % static_cast<u32>(floor.shrink) * vectors);
            Vector read[AT_ONCE];
            FARPUT_UNROLLED
            for (u32 v = 0; v < AT_ONCE; ++v) {
                read[v] = load<Reuse::Soon>(part + 16 * smaller(first + 32 * v, vectors - 1));
            }
            FARPUT_UNROLLED
            for (u32 v = 0; v < AT_ONCE; ++v) {
                total[v] = {total[v].low ^ read[v].low, total[v].high ^ read[v].high};
            }
        }
        for (u32 k = 0; k < top_k; ++k) {
            const u64 row = __shfl_sync(~0U, own, top_k + k);
            FARPUT_UNROLLED
            for (u32 v = 0; v < AT_ONCE; ++v) {
                if (row != 0 && first + 32 * v < vectors) {
                    store<Reuse::Soon>(row + 16 * (first + 32 * v), total[v]);
                }
            }
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        // Orders the block's stores before its arrival, for the other PEs.
        fence_system();
        u64* counter = pointer<u64>(floor.counter);
        const u64 end = (add_device(counter, 1) / floor.all_blocks + 1) * floor.all_blocks;
        for (const u64 start = now_ns();
             load_device(counter) < end && now_ns() - start < PATIENCE_NS;) {
        }
    }
}
