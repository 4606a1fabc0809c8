// The kernel behind the host's large reductions on a device heap. The host synchronises with the
// other members before and after it, so the kernel itself never waits.
#include <farput/detail/collective/move.hpp>

using namespace farput;
using namespace farput::detail;

// As `Reducing::run` writes them.
struct Arguments {
    Fold fold;
    u64 bytes;
};

FARPUT_DEVICE void reduce(const Arguments& given, u32 block, u32 blocks) {
    const u32 share = collective::share_of(given.bytes, blocks);
    collective::fold_part(given.fold, given.bytes, share, block, blocks);
}

#if defined(__CUDACC__) || defined(__HIP__)
extern "C" __global__ void __launch_bounds__(COLLECTIVE_THREADS)
    farput_reduce(const FARPUT_GRID_CONSTANT Arguments given) {
    reduce(given, blockIdx.x, gridDim.x);
}
#else
// For tests, in which a CPU thread stands for a block.
extern "C" void farput_reduce(const Arguments& given, u64 block, u64 blocks) {
    reduce(given, block, blocks);
}
#endif
