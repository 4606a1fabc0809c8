// One of the host's atomics on device memory. It is compiled as a device heap is set up.
// `kind` is twice the number of the operation, plus 1 for a word of 64 bits.

#include "farput/detail/platform.hpp"

using namespace farput;
using namespace farput::detail;

template <class Word> FARPUT_DEVICE u64 execute(u64 op, Word* word, Word operand, Word comparand) {
    switch (op) {
    case ATOMIC_SWAP: return atomic_direct<ATOMIC_SWAP>(word, operand, comparand);
    case ATOMIC_COMPARE_SWAP: return atomic_direct<ATOMIC_COMPARE_SWAP>(word, operand, comparand);
    case ATOMIC_ADD: return atomic_direct<ATOMIC_ADD>(word, operand, comparand);
    case ATOMIC_AND: return atomic_direct<ATOMIC_AND>(word, operand, comparand);
    case ATOMIC_OR: return atomic_direct<ATOMIC_OR>(word, operand, comparand);
    case ATOMIC_XOR: return atomic_direct<ATOMIC_XOR>(word, operand, comparand);
    case ATOMIC_FLOAT_ADD: return atomic_direct<ATOMIC_FLOAT_ADD>(word, operand, comparand);
    default: return atomic_direct<ATOMIC_FETCH>(word, operand, comparand);
    }
}

extern "C" __global__ void farput_atomic(void* word, u64 kind, u64 operand, u64 comparand,
                                         u64* reply, u64 stamp) {
    const u64 old = kind % 2 == 1 ? execute(kind / 2, static_cast<u64*>(word), operand, comparand)
                                  : execute(kind / 2, static_cast<u32*>(word),
                                            static_cast<u32>(operand), static_cast<u32>(comparand));
    store_host<8>(reply, old);
    // Orders the atomic and its old value before the stamp, for the CPU.
    fence_system();
    store_host<8>(reply + 1, stamp);
}
