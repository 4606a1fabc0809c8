// One kernel for each call. scripts/checks/40-device compiles them, and fails if one needs too many
// registers for a block of 1,024 threads.
#include <farput/device.hpp>

using namespace farput;

#define KERNEL(name, ...)                                                                          \
    extern "C" __global__ void name(Context pe, TeamId id, u64* to, u64* from, u64 count,          \
                                    int peer) {                                                    \
        from[threadIdx.x] = static_cast<u64>(__VA_ARGS__);                                         \
    }

KERNEL(p, pe.p(to, count, peer))
KERNEL(g, pe.g(to, peer).value)
KERNEL(add, pe.atomic_add(to, count, peer))
KERNEL(compare_swap, pe.compare_swap(to, count, 1, peer).value)
KERNEL(thread_put, pe.put(to, from, count, peer))
KERNEL(block_get, pe.get(from, to, count, peer, Block{}))
KERNEL(warp_put_signal, pe.put_signal(to, from, count, to - 1, SignalOp::Add, 1, peer, Warp{}))
KERNEL(block_iget, pe.iget(from, to, count, 2, count, peer, Block{}))
KERNEL(fence, pe.fence())
KERNEL(quiet_one, pe.quiet(peer))
KERNEL(wait_for_some, pe.wait_until_some(to, count, from, Compare::Ge, from).value)
KERNEL(barrier, Team(pe, id).barrier(Block{}))
KERNEL(alltoall, Team(pe, id).alltoall(to, from, count, Block{}))
KERNEL(reduce_bytes, Team(pe, id).reduce(reinterpret_cast<char*>(to), reinterpret_cast<char*>(from),
                                         count, static_cast<Reduction>(peer), Block{}))
KERNEL(reduce_halves,
       Team(pe, id).reduce(reinterpret_cast<Half*>(to), reinterpret_cast<Half*>(from), count,
                           Reduction::Sum, Block{}))
