// The same ring exchange from C++, one PE to a process. The comments name what each call replaces.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <farput/nvshmem.cuh>

#include "ring.cu"

constexpr size_t LEN = 1 << 16;

static void must(farput_status status) {
    if (status != FARPUT_OK) {
        std::fprintf(stderr, "%s\n", farput_error_message());
        // Not `exit`: CUDA's clean-up would wait for a kernel that cannot end.
        std::_Exit(EXIT_FAILURE);
    }
}

static void must(cudaError_t error) {
    if (error != cudaSuccess) {
        std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
        std::_Exit(EXIT_FAILURE);
    }
}

int main() {
    farput_job* job = nullptr;
    farput_nvshmem* nvshmem = nullptr;
    int gpu = 0;
    must(farput_start(nullptr, 0, &job));
    if (farput_gpu(job, &gpu) != FARPUT_OK) {
        std::printf("skipped: %s\n", farput_error_message());
        return farput_finish(job);
    }
    must(farput_nvshmem_attach(job, &nvshmem)); // nvshmem_init
    const int me = farput_rank(job), pes = farput_size(job);

    int *blocks = nullptr, *sums = nullptr;
    uint64_t* arrived = nullptr;
    must(farput_alloc_zeroed(job, pes * LEN * sizeof(int), &blocks)); // nvshmem_calloc
    must(farput_alloc_zeroed(job, sizeof(uint64_t), &arrived));
    must(farput_nvshmem_address(nvshmem, blocks, &blocks));
    must(farput_nvshmem_address(nvshmem, arrived, &arrived));
    std::vector<int> numbers(LEN);
    for (size_t i = 0; i < LEN; ++i) {
        numbers[i] = (me + 1) * static_cast<int>(i % 1000);
    }
    must(cudaMemcpy(blocks, numbers.data(), LEN * sizeof(int), cudaMemcpyDefault));
    must(cudaMalloc(&sums, LEN * sizeof(int)));
    must(cudaMemset(sums, 0, LEN * sizeof(int)));

    ring_sum<<<1, 256>>>(blocks, arrived, sums, LEN);
    must(cudaGetLastError());
    must(farput_nvshmem_synchronize(nvshmem, nullptr)); // cudaStreamSynchronize

    must(cudaMemcpy(numbers.data(), sums, LEN * sizeof(int), cudaMemcpyDefault));
    for (size_t i = 0; i < LEN; ++i) {
        if (numbers[i] != pes * (pes + 1) / 2 * static_cast<int>(i % 1000)) {
            std::fprintf(stderr, "PE %d has a wrong sum\n", me);
            return EXIT_FAILURE;
        }
    }
    must(farput_nvshmem_close(job, nvshmem)); // nvshmem_finalize
    must(farput_finish(job));
    if (me == 0) {
        std::printf("%d PEs summed %zu numbers, by kernels on GPU %d: verified\n", pes, LEN, gpu);
    }
}
