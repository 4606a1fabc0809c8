// Runs direct.cu's kernels on NVSHMEM for `farput bench direct`. scripts/gpu-bundle builds it.
//
// `nvshmem-peer WORDS` becomes two PEs on GPU 0, of which the second only lends its heap, and
// prints NVSHMEM's version. To each line `KERNEL BLOCKS THREADS FIRST COUNT REPEATS PE` it answers
// with the kernel's `Report` and its count of registers. With no blocks it launches nothing.
#define WITH_NVSHMEM
#include "direct.cu"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>

namespace {

void require(bool holds, const char* what) {
    if (!holds) {
        std::fprintf(stderr, "nvshmem-peer: cannot %s (CUDA: %s)\n", what,
                     cudaGetErrorString(cudaGetLastError()));
        std::_Exit(1);
    }
}

// Forks, and returns the PE's number in each process.
int start_two_pes() {
    int ends[2];
    require(pipe(ends) == 0, "make a pipe");
    const pid_t child = fork();
    require(child >= 0, "fork");
    const int pe = child == 0 ? 1 : 0;
    close(ends[pe]);
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    if (pe == 0) {
        require(nvshmemx_get_uniqueid(&id) == 0 && write(ends[1], &id, sizeof id) == sizeof id,
                "make an id");
    } else {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        require(read(ends[0], &id, sizeof id) == sizeof id, "read the id");
    }
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    require(cudaSetDevice(0) == cudaSuccess &&
                nvshmemx_set_attr_uniqueid_args(pe, 2, &id, &attributes) == 0 &&
                nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) == 0,
            "start NVSHMEM");
    return pe;
}

void serve(std::FILE* answers, u64* words, u64* source) {
#define NAMED(name)                                                                                \
    { #name, name }
    const std::map<std::string, decltype(&fill)> kernels{NAMED(fill),
                                                         NAMED(check),
                                                         NAMED(p_and_quiet),
                                                         NAMED(stream),
                                                         NAMED(fetch_add_chain),
                                                         NAMED(fetch_add_unused),
                                                         NAMED(add),
                                                         NAMED(block_put),
                                                         NAMED(no_put),
                                                         NAMED(one_p),
                                                         NAMED(one_thread_put),
                                                         NAMED(one_block_put),
                                                         NAMED(check_source),
                                                         NAMED(block_get),
                                                         NAMED(thread_put),
                                                         NAMED(warp_put),
                                                         NAMED(block_iput),
                                                         NAMED(signals),
                                                         NAMED(block_put_signal),
                                                         NAMED(p_and_fence),
                                                         NAMED(gets_of_one),
                                                         NAMED(waits),
                                                         NAMED(waits_for_all),
                                                         NAMED(waits_for_any),
                                                         NAMED(one_barrier)};
    Report* on_gpu = nullptr;
    require(cudaMalloc(&on_gpu, sizeof(Report)) == cudaSuccess, "allocate");
    std::fprintf(answers, "NVSHMEM %d.%d.%d\n", NVSHMEM_VENDOR_MAJOR_VERSION,
                 NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION);

    std::string name;
    unsigned blocks = 0, threads = 0;
    u64 first = 0, count = 0, repeats = 0;
    int pe = 0;
    while (std::cin >> name >> blocks >> threads >> first >> count >> repeats >> pe) {
        const auto kernel = kernels.at(name);
        cudaFuncAttributes attributes{};
        Report report{};
        cudaFuncGetAttributes(&attributes, kernel);
        cudaMemset(on_gpu, 0, sizeof report);
        if (blocks > 0) {
            kernel<<<blocks, threads>>>({}, on_gpu, words, source, first, count, repeats, pe);
        }
        cudaMemcpy(&report, on_gpu, sizeof report, cudaMemcpyDeviceToHost);
        require(cudaPeekAtLastError() == cudaSuccess, "run a kernel");
        std::fprintf(answers, "%llu %llu %llu %d\n", report.wrong, report.inverted_start_ns,
                     report.end_ns, attributes.numRegs);
    }
}

} // namespace

int main(int count, char** arguments) {
    require(count == 2, "run without a count of words; `farput bench direct` starts this program");
    // NVSHMEM prints its warnings to standard output, which must hold only answers.
    std::FILE* answers = fdopen(dup(STDOUT_FILENO), "w");
    require(answers != nullptr && dup2(STDERR_FILENO, STDOUT_FILENO) >= 0, "open its output");
    std::setvbuf(answers, nullptr, _IOLBF, 0);
    // A barrier would keep the GPU busy, so PE 1 waits for this pipe to close.
    int served[2];
    require(pipe(served) == 0, "make a pipe");

    const int pe = start_two_pes();
    const u64 words = std::stoull(arguments[1]);
    auto* heap = static_cast<u64*>(nvshmem_calloc(2 * words, sizeof(u64)));
    require(heap != nullptr && nvshmem_ptr(heap, 1 - pe) != nullptr, "map the other PE's heap");
    if (pe == 0) {
        serve(answers, heap, heap + words);
    }
    close(served[1]);
    char none = 0;
    require(read(served[0], &none, 1) == 0, "wait for the other PE");
    nvshmem_free(heap);
    nvshmem_finalize();
    wait(nullptr);
}
