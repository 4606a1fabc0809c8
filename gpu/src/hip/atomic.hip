// One of the host's atomics on device memory. It is compiled as a device heap is set up.

#include "farput/detail/any_atomic.hpp"

using namespace farput;
using namespace farput::detail;

extern "C" __global__ void farput_atomic(void* word, u64 kind, u64 operand, u64 comparand,
                                         u64* reply, u64 stamp) {
    store_host<8>(reply, any_atomic(kind, word, operand, comparand));
    // Orders the atomic and its old value before the stamp, for the CPU.
    fence_system();
    store_host<8>(reply + 1, stamp);
}
