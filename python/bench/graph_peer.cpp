// graph_peer RANKS BYTES...: prints the microseconds of an all-reduce of each size in a CUDA graph.
// It does from C++ what torch_graph.py does from PyTorch.

#include <cuda_runtime_api.h>
#include <farput.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int replays = 20;

void require(bool holds, const char* message) {
    if (!holds) {
        std::fprintf(stderr, "%s\n", message);
        std::_Exit(1);
    }
}

void check(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

void check(farput_status status) { require(status == FARPUT_OK, farput_error_message()); }

struct Rank {
    farput_job* job = nullptr;
    farput_communicator* communicator = nullptr;
    cudaStream_t stream = nullptr;
    void* array = nullptr;
    cudaGraphExec_t graph = nullptr;
};

// The bits of 2 to this power, as a bfloat16.
std::uint16_t power_of_two(int exponent) {
    return static_cast<std::uint16_t>((127 + exponent) << 7);
}

void capture(Rank& rank, const std::vector<std::uint16_t>& data, size_t calls) {
    cudaGraph_t graph = nullptr;
    check(cudaMalloc(&rank.array, 2 * data.size()));
    check(cudaMemcpy(rank.array, data.data(), 2 * data.size(), cudaMemcpyHostToDevice));
    check(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeGlobal));
    for (size_t nth = 0; nth < calls; nth++) {
        check(farput_communicator_all_reduce(rank.communicator, rank.stream, rank.array, rank.array,
                                             data.size(), FARPUT_BFLOAT16,
                                             nth == 0 ? FARPUT_SUM : FARPUT_MAX));
    }
    check(cudaStreamEndCapture(rank.stream, &graph));
    check(cudaGraphInstantiate(&rank.graph, graph, 0));
}

// The number of ranks is a power of two, so that every sum is exact.
double microseconds(std::vector<Rank>& ranks, size_t bytes) {
    const size_t calls = std::clamp<size_t>((1 << 28) / bytes, 4, 200);
    std::vector<std::uint16_t> data(bytes / 2, power_of_two(0));
    for (Rank& rank : ranks)
        capture(rank, data, calls);
    check(cudaDeviceSynchronize());
    cudaEvent_t events[2] = {};
    for (cudaEvent_t& event : events)
        check(cudaEventCreate(&event));
    for (int replay = -2; replay < replays; replay++) {
        if (replay == 0)
            check(cudaEventRecord(events[0], ranks[0].stream));
        for (const Rank& rank : ranks)
            check(cudaGraphLaunch(rank.graph, rank.stream));
    }
    check(cudaEventRecord(events[1], ranks[0].stream));
    check(cudaDeviceSynchronize());
    const std::vector<std::uint16_t> expected(
        data.size(), power_of_two((2 + replays) * __builtin_ctzl(ranks.size())));
    for (const Rank& rank : ranks) {
        check(farput_communicator_check(rank.communicator));
        check(cudaMemcpy(data.data(), rank.array, bytes, cudaMemcpyDeviceToHost));
        require(data == expected, "the sums are wrong");
        check(cudaFree(rank.array));
    }
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
    return milliseconds * 1e3 / replays / static_cast<double>(calls);
}

} // namespace

int main(int count, char** arguments) {
    require(count > 2, "usage: graph_peer RANKS BYTES...");
    const int size = std::stoi(arguments[1]);
    const farput_setting settings[] = {{"timeout", "30s"}, {"gpu", "0"}};
    std::vector<Rank> ranks(size);
    std::vector<std::thread> threads;
    farput_seats* seats = nullptr;
    check(farput_seats_new(size, &seats));
    for (int pe = 0; pe < size; pe++) {
        threads.emplace_back([&, pe] {
            Rank& rank = ranks[pe];
            check(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
            check(farput_start_in_seat(settings, 2, seats, pe, &rank.job));
            check(farput_communicator_open(rank.job, farput_team_world(rank.job), nullptr, 0, 0, 0,
                                           &rank.communicator));
        });
    }
    for (std::thread& thread : threads)
        thread.join();
    for (int nth = 2; nth < count; nth++)
        std::printf("%f\n", microseconds(ranks, std::stoul(arguments[nth])));
}
