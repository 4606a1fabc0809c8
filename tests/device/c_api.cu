// farput.h's streams and communicators on a GPU, from two PEs that are threads. It launches no
// kernel of its own. It also times some reductions, with no graph.
#include "../../capi/tests/native/rig.hpp"

#include <cuda_runtime.h>

#include <chrono>

using Words = std::vector<uint32_t>;

// The host's view of device memory.
static Words read(const uint32_t* array, size_t count) {
    Words words(count);
    EXPECT(cudaMemcpy(words.data(), array, 4 * count, cudaMemcpyDeviceToHost) == cudaSuccess);
    return words;
}

static uint32_t* holding(const Words& words) {
    uint32_t* array = nullptr;
    EXPECT(cudaMalloc(&array, 4 * words.size()) == cudaSuccess);
    EXPECT(cudaMemcpy(array, words.data(), 4 * words.size(), cudaMemcpyHostToDevice) ==
           cudaSuccess);
    EXPECT(cudaDeviceSynchronize() == cudaSuccess);
    return array;
}

static void finish(const Pe& pe, cudaStream_t stream) {
    EXPECT(cudaStreamSynchronize(stream) == cudaSuccess);
    OK(farput_barrier_all(pe.context));
}

static void time(const Pe& pe, cudaStream_t stream, const char* what, int calls,
                 const std::function<farput_status()>& call) {
    OK(call());
    finish(pe, stream);
    const auto start = std::chrono::steady_clock::now();
    for (int nth = 0; nth < calls; ++nth) {
        OK(call());
    }
    finish(pe, stream);
    const std::chrono::duration<double, std::micro> all = std::chrono::steady_clock::now() - start;
    if (pe.rank == 0) {
        std::printf("%s: %.2f us\n", what, all.count() / calls);
    }
}

static void streams(const Pe& pe, cudaStream_t stream) {
    const uint32_t own = 10 * (pe.rank + 1), other = 10 * (pe.next + 1);
    uint32_t* source = holding({own, own + 1, own + 2, own + 3});
    uint32_t* got = holding(Words(8));
    auto* heap = pe.zeroed<uint32_t>(24);
    auto* signal = pe.zeroed<uint64_t>(2);
    const uint64_t three = 3;
    farput_device* on = nullptr;
    OK(farput_device_open(pe.job, &on));
    OK(farput_device_load_kernels(on));
    finish(pe, stream);
    OK(farput_stream_put(on, stream, heap, source, 8, pe.next));
    OK(farput_stream_put_strided(on, stream, heap + 4, 2, source, 3, 2, FARPUT_INT32, pe.next));
    OK(farput_stream_put_signal(on, stream, heap + 2, source + 2, 8, signal, FARPUT_SIGNAL_SET, 1,
                                pe.next));
    OK(farput_stream_signal(on, stream, signal, FARPUT_SIGNAL_ADD, 2, pe.next));
    OK(farput_stream_wait_until(on, stream, signal, 1, FARPUT_UINT64, FARPUT_EQ, &three));
    OK(farput_stream_sync(on, stream, pe.world));
    OK(farput_stream_get(on, stream, got, heap, 4, pe.next));
    OK(farput_stream_get_strided(on, stream, got + 1, 1, heap + 1, 2, 2, FARPUT_FLOAT, pe.next));
    OK(farput_stream_atomic32(on, stream, heap + 5, FARPUT_ATOMIC_SET, 6, nullptr, pe.next));
    OK(farput_stream_atomic32(on, stream, heap + 5, FARPUT_ATOMIC_XOR, 3, got + 3, pe.next));
    OK(farput_stream_compare_swap32(on, stream, heap + 5, 5, 9, got + 4, pe.next));
    OK(farput_stream_atomic64(on, stream, signal + 1, FARPUT_ATOMIC_ADD, 7, nullptr, pe.next));
    OK(farput_stream_compare_swap64(on, stream, signal + 1, 7, 8,
                                    reinterpret_cast<uint64_t*>(got + 6), pe.next));
    OK(farput_stream_quiet(on, stream));
    OK(farput_stream_broadcast(on, stream, pe.world, heap + 8, source, 8, 1));
    OK(farput_stream_fcollect(on, stream, pe.world, heap + 10, source, 4));
    OK(farput_stream_alltoall(on, stream, pe.world, heap + 12, source, 4));
    OK(farput_stream_reduce(on, stream, pe.world, heap + 14, heap, 2, FARPUT_UINT32, FARPUT_SUM));
    OK(farput_stream_reduce_scatter(on, stream, pe.world, got + 5, heap, 1, FARPUT_UINT32,
                                    FARPUT_MAX));
    OK(farput_stream_barrier(on, stream, pe.world));
    finish(pe, stream);
    OK(farput_device_quiet(on));
    const uint32_t rank = pe.rank;
    EXPECT(read(got, 8) == Words({own, own + 1, own + 3, 6, 5, 20 + rank, 7, 0}));
    EXPECT(read(heap, 16) == Words({other, other + 1, other + 2, other + 3, other, 9, other + 3, 0,
                                    20, 21, 10, 20, 10 + rank, 20 + rank, 30, 32}));
    void* peers = nullptr;
    OK(farput_peer_address(pe.job, heap, pe.next, &peers));
    EXPECT(read(static_cast<uint32_t*>(peers), 1)[0] == own);

    constexpr size_t LARGE = 32 << 20;
    auto* large = pe.zeroed<uint16_t>(LARGE);
    const auto on_stream = [&](size_t count) {
        return farput_stream_reduce(on, stream, pe.world, large, large, count, FARPUT_BFLOAT16,
                                    FARPUT_SUM);
    };
    time(pe, stream, "a team's reduce of 8 KiB on a stream", 200, [&] { return on_stream(4096); });
    time(pe, stream, "the same of 64 MiB", 10, [&] { return on_stream(LARGE); });
    time(pe, stream, "the host's reduce of 64 MiB", 10, [&] {
        return farput_reduce(pe.context, pe.world, large, large, LARGE, FARPUT_BFLOAT16,
                             FARPUT_SUM);
    });
    OK(farput_device_quiet(on));
}

static void collectives(const Pe& pe, cudaStream_t stream) {
    // The list makes PE 1 the first member.
    const int ranks[] = {1, 0};
    farput_communicator* all = nullptr;
    OK(farput_communicator_open(pe.job, pe.world, ranks, 2, 0, 0, &all));
    const uint32_t rank = farput_communicator_rank(all), own = 10 * (rank + 1);
    EXPECT(rank == static_cast<uint32_t>(pe.next) && farput_communicator_size(all) == 2);
    const int other = pe.rank;
    uint32_t* from = holding({own, own + 1, own + 2});
    uint32_t* to = holding(Words(2048));
    const size_t sent[] = {4, 8}, received[] = {4 + 4 * size_t{rank}, 4 + 4 * size_t{rank}};
    finish(pe, stream);
    OK(farput_communicator_all_reduce(all, stream, to, from, 1, FARPUT_UINT32, FARPUT_SUM));
    OK(farput_communicator_reduce(all, stream, rank == 1 ? to + 1 : nullptr, from, 1, FARPUT_INT32,
                                  FARPUT_MIN, 1));
    OK(farput_communicator_reduce_scatter(all, stream, to + 2, from, 1, FARPUT_UINT32, FARPUT_SUM));
    OK(farput_communicator_all_gather(all, stream, to + 3, from, 4));
    OK(farput_communicator_broadcast(all, stream, to + 5, rank == 1 ? from : nullptr, 4, 1));
    OK(farput_communicator_all_to_all(all, stream, to + 6, from, 4));
    OK(rank == 0 ? farput_communicator_send(all, stream, from + 2, 4, other)
                 : farput_communicator_receive(all, stream, to + 8, 4, other));
    OK(farput_communicator_send_receive(all, stream, from, 4, other, to + 9, 4, other));
    OK(farput_communicator_all_to_all_uneven(all, stream, to + 10, received, from, sent));
    OK(farput_communicator_barrier(all, stream));
    finish(pe, stream);
    EXPECT(read(to, 14) == (rank == 0
                                ? Words({30, 0, 30, 10, 20, 20, 10, 20, 0, 20, 10, 20, 0, 0})
                                : Words({30, 10, 32, 10, 20, 20, 11, 21, 12, 10, 11, 12, 21, 22})));
    FAILS(farput_communicator_all_gather(all, stream, nullptr, from, 4), INVALID, "`to`");

    time(pe, stream, "a communicator's all-reduce of 8 KiB", 2000, [&] {
        return farput_communicator_all_reduce(all, stream, to, to, 4096, FARPUT_BFLOAT16,
                                              FARPUT_SUM);
    });
    OK(farput_communicator_check(all));
    OK(farput_communicator_close(pe.job, all));
}

int main() {
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
        std::puts("0 passed, 0 failed, 2 skipped");
        return 0;
    }
    const farput_setting settings[] = {{"heap", "device"}, {"gpu", "0"}, {"timeout", "60s"}};
    farput_seats* seats = nullptr;
    OK(farput_seats_new(2, &seats));
    on_threads(2, [&](int rank) {
        farput_job* job = nullptr;
        cudaStream_t stream = nullptr;
        OK(farput_start_in_seat(settings, 3, seats, rank, &job));
        EXPECT(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
        streams(Pe(job), stream);
        collectives(Pe(job), stream);
        OK(farput_finish(job));
    });
    farput_seats_free(seats);
    std::puts("2 passed, 0 failed, 0 skipped");
}
