// A whole NVSHMEM program: nothing in it is farput's. Each PE's kernel sends its number to the
// next.
#include <cstdio>

#include <nvshmem.h>
#include <nvshmemx.h>

__global__ void shift(int* inbox) {
    nvshmem_int_p(inbox, nvshmem_my_pe(), (nvshmem_my_pe() + 1) % nvshmem_n_pes());
}

int main() {
    nvshmem_init();
    int gpus = 0, received = -1;
    if (cudaGetDeviceCount(&gpus) != cudaSuccess) {
        std::printf("PE %d of %d has no GPU\n", nvshmem_my_pe(), nvshmem_n_pes());
        nvshmem_finalize();
        return 0;
    }
    cudaSetDevice(nvshmem_team_my_pe(NVSHMEMX_TEAM_NODE) % gpus);

    int* inbox = static_cast<int*>(nvshmem_malloc(sizeof(int)));
    shift<<<1, 1>>>(inbox);
    nvshmemx_barrier_all_on_stream(nullptr);
    cudaMemcpy(&received, inbox, sizeof(int), cudaMemcpyDeviceToHost);
    const int me = nvshmem_my_pe(), pes = nvshmem_n_pes();
    std::printf("PE %d of %d received %d\n", me, pes, received);

    nvshmem_free(inbox);
    nvshmem_finalize();
    return received == (me + pes - 1) % pes ? 0 : 1;
}
