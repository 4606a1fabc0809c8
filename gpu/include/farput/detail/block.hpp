// A thread's place in its block, which CUDA and HIP spell alike. Their platform headers include it
// once they have defined FARPUT_DEVICE.
#pragma once

#include "layout.hpp"

namespace farput::detail {

FARPUT_DEVICE u32 block_number() {
    return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}
FARPUT_DEVICE u32 block_size() { return blockDim.x * blockDim.y * blockDim.z; }
FARPUT_DEVICE u32 thread_in_block() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
FARPUT_DEVICE void sync_block() { __syncthreads(); }
FARPUT_DEVICE bool any_in_block(bool holds) { return __syncthreads_or(holds ? 1 : 0) != 0; }

// Every thread of the block calls it, and gets the first thread's value. The block must have
// synchronised since its last call.
FARPUT_DEVICE u64 share_in_synced_block(u64 value) {
    __shared__ u64 shared;
    if (thread_in_block() == 0) {
        shared = value;
    }
    __syncthreads();
    return shared;
}

// Like `share_in_synced_block`, but synchronises the block first.
FARPUT_DEVICE u64 share_in_block(u64 value) {
    __syncthreads();
    return share_in_synced_block(value);
}

} // namespace farput::detail
