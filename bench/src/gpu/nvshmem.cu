// The kernels that nvshmem.rs times: gpu.cu's, in NVSHMEM's calls.
#include <nvshmem.h>

#define KERNEL(name)                                                                               \
    extern "C" __global__ void name(uint64_t* words, uint64_t first, uint64_t count)

constexpr int PEER = 1;

// As `value_of` in gpu.rs.
static __device__ uint64_t value_of(uint64_t index) { return (index + 1) * 0x9e3779b97f4a7c15ULL; }

template <class Send> __device__ void send_all(uint64_t count, Send send) {
    const uint64_t threads = uint64_t{gridDim.x} * blockDim.x;
    for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) {
        send(i);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        nvshmem_quiet();
    }
}

KERNEL(put_and_quiet) {
    for (uint64_t i = 0; i < count; ++i) {
        nvshmem_uint64_p(words + i, value_of(first + i), PEER);
        nvshmem_quiet();
    }
}

KERNEL(stream) {
    send_all(count, [=](uint64_t i) { nvshmem_uint64_p(words + i, value_of(first + i), PEER); });
}

// The host has put the values in this PE's own words.
KERNEL(stream_buffers) {
    send_all(count, [=](uint64_t i) { nvshmem_putmem_nbi(words + i, words + i, 8, PEER); });
}

// The same with two words in each put, which no request has room for.
KERNEL(stream_pairs) {
    send_all(count / 2,
             [=](uint64_t i) { nvshmem_putmem_nbi(words + 2 * i, words + 2 * i, 16, PEER); });
}
