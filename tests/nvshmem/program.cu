// A whole NVSHMEM program, for what needs both the host library and kernels.
//
// usage: program [CUBIN | ENDING]
//   CUBIN    examples/nvshmem/ring.cu as a module, to load beside this program's own
//   ENDING   die, bad-pe or exit: PE 1 does that, while the other PEs' kernels wait for it
#include <csignal>
#include <string>
#include <vector>

#include <cuda.h>
#include <nvshmem.h>
#include <nvshmemx.h>

#include "check.hpp"

// Enough ints to take three turns through a staging buffer.
constexpr int LEN = 40001;

template <class T> static std::vector<T> read(const T* array, size_t count) {
    std::vector<T> values(count);
    CHECK(cudaMemcpy(values.data(), array, count * sizeof(T), cudaMemcpyDeviceToHost) ==
          cudaSuccess);
    return values;
}

// `words` gets the sum of the members' PE numbers, and from 2 on what each member sent this one.
__global__ void on_team(nvshmem_team_t team, int* words, int* sent) {
    const int size = nvshmem_team_n_pes(team), rank = nvshmem_team_my_pe(team);
    words[1] = nvshmem_team_translate_pe(team, rank, NVSHMEM_TEAM_WORLD);
    for (int other = 0; other < size; ++other) {
        sent[other] = 10 * rank + other;
    }
    nvshmemx_barrier_block(team);
    nvshmemx_int_sum_reduce_block(team, words, words + 1, 1);
    nvshmemx_int_alltoall_block(team, words + 2, sent, 1);
}

// Each team takes the place of the one before it, whose counts it must not see.
static void teams() {
    int *words = zeroed<int>(2 + pes), *sent = zeroed<int>(pes);
    for (const int first : {0, 1, 0}) {
        nvshmem_team_t team = 0;
        CHECK(nvshmem_team_split_strided(NVSHMEM_TEAM_WORLD, first, 1, pes - first, nullptr, 0,
                                         &team) == 0);
        if (me >= first) {
            void* arguments[] = {&team, &words, &sent};
            CHECK(nvshmemx_collective_launch(reinterpret_cast<void*>(on_team), 1, 64, arguments, 0,
                                             nullptr) == 0);
            const std::vector<int> found = read(words, 2 + pes);
            CHECK(found[0] == pes * (pes - 1) / 2);
            for (int rank = 0; rank < pes - first; ++rank) {
                CHECK(found[2 + rank] == 10 * rank + me - first);
            }
        }
        nvshmem_team_destroy(team);
    }
}

// Sends from, and fetches into, memory that is not on the heap.
__global__ void from_anywhere(int* inbox, uint64_t* arrived, int* ours, int* back, int pe) {
    for (int i = threadIdx.x; i < LEN; i += blockDim.x) {
        ours[i] = nvshmem_my_pe() + i;
    }
    nvshmemx_int_put_signal_block(inbox, ours, LEN, arrived, 1, NVSHMEM_SIGNAL_ADD, pe);
    const int on_stack = -int(threadIdx.x);
    nvshmem_int_put(inbox + LEN + threadIdx.x, &on_stack, 1, pe);
    nvshmem_quiet();
    nvshmemx_int_get_block(back, inbox + 1, LEN - 1 + blockDim.x, pe);
    nvshmem_signal_wait_until(arrived, NVSHMEM_CMP_EQ, 1);
}

static void local_buffers() {
    constexpr int THREADS = 96;
    int *inbox = zeroed<int>(LEN + THREADS), *ours = nullptr;
    std::vector<int> back(LEN + THREADS);
    CHECK(cudaMalloc(&ours, LEN * sizeof(int)) == cudaSuccess);
    CHECK(nvshmemx_buffer_register(ours, LEN * sizeof(int)) == 0);
    CHECK(nvshmemx_buffer_register(back.data(), back.size() * sizeof(int)) == 0);
    from_anywhere<<<1, THREADS>>>(inbox, zeroed<uint64_t>(1), ours, back.data(), next);
    const std::vector<int> found = read(inbox, LEN);
    for (int i = 1; i < LEN + THREADS; ++i) {
        CHECK(i < LEN ? found[i] == previous + i && back[i - 1] == me + i : back[i - 1] == LEN - i);
    }
    nvshmemx_buffer_unregister_all();
}

__global__ void send(int* to, const int* from, size_t count, int pe) {
    nvshmem_int_put_nbi(to, from, count, pe);
}

// A signal on a stream follows what a kernel before it has sent, in each replay of a graph too.
static void after_a_kernel() {
    constexpr size_t COUNT = 1 << 18;
    int *from = zeroed<int>(COUNT), *to = zeroed<int>(COUNT);
    uint64_t* arrived = zeroed<uint64_t>(1);
    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    CHECK(cudaStreamCreate(&stream) == cudaSuccess &&
          cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
    send<<<1, 1, 0, stream>>>(to, from, COUNT, next);
    nvshmemx_signal_op_on_stream(arrived, 1, NVSHMEM_SIGNAL_SET, next, stream);
    nvshmemx_signal_wait_until_on_stream(arrived, NVSHMEM_CMP_EQ, 1, stream);
    nvshmemx_uint64_p_on_stream(arrived, 0, me, stream);
    CHECK(cudaStreamEndCapture(stream, &graph) == cudaSuccess &&
          cudaGraphInstantiate(&replay, graph) == cudaSuccess);
    for (int round = 1; round <= 2; ++round) {
        nvshmem_int_p(from + COUNT - 1, round, me);
        nvshmem_barrier_all();
        CHECK(cudaGraphLaunch(replay, stream) == cudaSuccess &&
              read(to + COUNT - 1, 1)[0] == round);
    }
}

// A function of the driver's. Finding it through the runtime needs no libcuda to link with.
template <class Function> static Function* from_driver(const char* name) {
    void* found = nullptr;
    CHECK(cudaGetDriverEntryPointByVersion(name, &found, CUDA_VERSION, 0) == cudaSuccess && found);
    return reinterpret_cast<Function*>(found);
}
#define DRIVER(name) from_driver<decltype(name)>(#name)

static void loaded_module(const char* path) {
    CUlibrary library = nullptr;
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    CHECK(DRIVER(cuLibraryLoadFromFile)(&library, path, nullptr, nullptr, 0, nullptr, nullptr, 0) ==
          CUDA_SUCCESS);
    CHECK(nvshmemx_culibrary_init(library) == 0 && nvshmemx_culibrary_finalize(library) == 0);
    CHECK(DRIVER(cuModuleLoad)(&module, path) == CUDA_SUCCESS &&
          nvshmemx_cumodule_init(module) == 0);
    CHECK(DRIVER(cuModuleGetFunction)(&kernel, module, "ring_sum") == CUDA_SUCCESS);
    int *blocks = zeroed<int>(pes), *sum = zeroed<int>(1);
    uint64_t* arrived = zeroed<uint64_t>(1);
    size_t len = 1;
    nvshmem_int_p(blocks, me + 1, me);
    nvshmem_barrier_all();
    void* arguments[] = {&blocks, &arrived, &sum, &len};
    CHECK(DRIVER(cuLaunchKernel)(kernel, 1, 1, 1, 32, 1, 1, 0, nullptr, arguments, nullptr) ==
          CUDA_SUCCESS);
    CHECK(read(sum, 1)[0] == pes * (pes + 1) / 2);
    CHECK(nvshmemx_cumodule_finalize(module) == 0 &&
          DRIVER(cuModuleUnload)(module) == CUDA_SUCCESS);
}

__global__ void wait_for_ever(uint64_t* variable, bool sends, bool exits) {
    if (sends) {
        nvshmem_uint64_p(variable, 1, nvshmem_n_pes());
    }
    if (exits) {
        nvshmem_global_exit(7);
    }
    nvshmem_signal_wait_until(variable, NVSHMEM_CMP_EQ, 1);
}

int main(int count, char** arguments) {
    const std::string argument = count > 1 ? arguments[1] : "";
    // The other tests choose their GPU afterwards.
    CHECK(cudaSetDevice(0) == cudaSuccess);
    nvshmem_init();
    CHECK(nvshmemx_init_status() == NVSHMEM_STATUS_IS_INITIALIZED);
    find_neighbours();
    if (argument == "die" || argument == "bad-pe" || argument == "exit") {
        wait_for_ever<<<1, 1>>>(zeroed<uint64_t>(1), me == 1 && argument == "bad-pe",
                                me == 1 && argument == "exit");
        if (me == 1 && argument == "die") {
            std::raise(SIGKILL);
        }
        cudaDeviceSynchronize();
        CHECK(!"the kernel ends");
    }
    teams(), local_buffers(), after_a_kernel();
    if (!argument.empty()) {
        loaded_module(argument.c_str());
    }
    nvshmem_finalize();
    std::printf("verified\n");
}
