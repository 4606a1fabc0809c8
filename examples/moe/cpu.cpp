// The same kernels as plain C++. A CPU thread stands in for each block, which has no other thread.

// NOLINTBEGIN(bugprone-reserved-identifier): they are CUDA's names.
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ thread_local

inline int __syncthreads_or(bool holds) { return static_cast<int>(holds); }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
// NOLINTEND(bugprone-reserved-identifier)

// The kernels use it only within a block.
inline unsigned atomicAdd(unsigned* word, unsigned value) { return (*word += value) - value; }

thread_local struct { unsigned x; } blockIdx, gridDim;

#include "example.cu" // NOLINT(bugprone-suspicious-include)

extern "C" void enter_block(unsigned block, unsigned blocks) {
    blockIdx.x = block;
    gridDim.x = blocks;
}
