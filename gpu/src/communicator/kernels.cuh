// A communicator's kernels, with plain names for Rust to launch. Each serves every element type.
#include <farput/detail/collective/packets.hpp>
#include <farput/detail/collective/run.hpp>

using namespace farput;
using namespace farput::detail;
using namespace farput::detail::collective;

struct UnevenArguments : CollectiveArguments {
    UnevenEnds ends;
};

#if defined(__CUDACC__) || defined(__HIP__)
// A short call's time is mostly that of its instructions, and this spares it several divisions.
FARPUT_DEVICE void assume_shape() {
    const u32 threads = block_size();
    const u32 thread = thread_in_block();
    const u32 column = threadIdx.x;
    __builtin_assume(threads == COLLECTIVE_THREADS);
    __builtin_assume(thread == column);
    __builtin_assume(thread < COLLECTIVE_THREADS);
}

// `each` is how many blocks fit on one multiprocessor, which layout.rs relies on.
#define KERNEL(name, each, Arguments, ...)                                                         \
    extern "C" __global__ void __launch_bounds__(COLLECTIVE_THREADS, each)                         \
        name(const FARPUT_GRID_CONSTANT Arguments given) {                                         \
        assume_shape();                                                                            \
        const u32 block = blockIdx.x;                                                              \
        const u32 blocks = gridDim.x;                                                              \
        __VA_ARGS__;                                                                               \
    }
#else
// For tests, in which a CPU thread stands for a block.
#define KERNEL(name, each, Arguments, ...)                                                         \
    extern "C" void name(const Arguments& given, u64 block, u64 blocks) { __VA_ARGS__; }
#endif

#define SMALL(name, Kind)                                                                          \
    KERNEL(name, 4, CollectiveArguments,                                                           \
           run_in_packets<Collective::Kind>(given.handle, given.call, block, blocks))

SMALL(farput_small_all_reduce, AllReduce)
SMALL(farput_small_reduce, Reduce)
SMALL(farput_small_reduce_scatter, ReduceScatter)
SMALL(farput_small_all_gather, AllGather)
SMALL(farput_small_broadcast, Broadcast)
SMALL(farput_small_all_to_all, AllToAll)

KERNEL(farput_small_all_reduce_of_two, 4, CollectiveArguments,
       run_in_packets<Collective::AllReduce, true>(given.handle, given.call, block, blocks))

KERNEL(farput_large, 2, CollectiveArguments,
       run_large(given.handle, given.call, static_cast<Collective>(given.call.collective), nullptr,
                 block, blocks))

// These two are the most sensitive to the time that choosing among collectives takes.
KERNEL(farput_large_all_reduce, 2, CollectiveArguments,
       run_large(given.handle, given.call, Collective::AllReduce, nullptr, block, blocks))
KERNEL(farput_send_receive, 2, CollectiveArguments,
       run_large(given.handle, given.call, Collective::SendReceive, nullptr, block, blocks))

// The uneven all-to-all has its own kernel, so that only it pays for the larger arguments.
KERNEL(farput_uneven, 2, UnevenArguments,
       run_large(given.handle, given.call, Collective::Uneven, &given.ends, block, blocks))
