// An ordinary NVSHMEM kernel: nothing in it is farput's.
//
// Each PE starts with one block of numbers. The blocks go once round the ring of PEs, and each PE
// adds up all that it sees. One thread block runs it.
#include <nvshmem.h>
#include <nvshmemx.h>

// `blocks` has a block of `len` for each PE, and this PE's own comes first. `arrived` counts them.
extern "C" __global__ void ring_sum(int* blocks, uint64_t* arrived, int* sums, size_t len) {
    const int pes = nvshmem_n_pes();
    const int next = (nvshmem_my_pe() + 1) % pes;
    for (int step = 0; step < pes; ++step) {
        const int* block = blocks + step * len;
        if (threadIdx.x == 0) {
            nvshmem_signal_wait_until(arrived, NVSHMEM_CMP_GE, step);
        }
        __syncthreads();
        if (step + 1 < pes) {
            nvshmemx_int_put_signal_block(blocks + (step + 1) * len, block, len, arrived, 1,
                                          NVSHMEM_SIGNAL_ADD, next);
        }
        for (size_t i = threadIdx.x; i < len; i += blockDim.x) {
            sums[i] += block[i];
        }
    }
    nvshmemx_barrier_all_block();
}
