// Sums a vector over all PEs inside one kernel, in CUDA C++ alone.
//
// By itself it starts three PEs as threads, which can share a GPU. Under a launcher it joins that
// job. FARPUT_HEAP=device changes the path that the data takes, and nothing in this program.
#include <farput.h>
#include <farput/device.hpp>

#include <cstdio>
#include <future>
#include <stdexcept>
#include <utility>
#include <vector>

using farput::u64;

constexpr int LENGTH = 1 << 14, THREAD_PES = 3;
constexpr size_t BYTES = LENGTH * sizeof(float);

// One block sends `values` to its own slot of every PE's `slots`, and then adds up what it was
// sent.
__global__ void allreduce(farput::Context pe, float* values, float* slots, u64* arrived) {
    const farput::Block block;
    for (int step = 1; step <= pe.size(); ++step) {
        pe.put_signal(slots + u64{LENGTH} * pe.pe(), values, BYTES, arrived, farput::SignalOp::Add,
                      1, (pe.pe() + step) % pe.size(), block);
    }
    const bool failed =
        block.rank() == 0 && !pe.wait_until(arrived, farput::Compare::Ge, pe.size()).ok();
    if (__syncthreads_or(failed)) {
        return; // The host learns why from farput_device_quiet.
    }
    for (unsigned i = block.rank(); i < LENGTH; i += block.size()) {
        values[i] = 0;
        for (int from = 0; from < pe.size(); ++from) {
            values[i] += slots[u64{LENGTH} * from + i];
        }
    }
}

void check(farput_status status) {
    if (status != FARPUT_OK) {
        throw std::runtime_error(farput_error_message());
    }
}

void check(cudaError_t error) {
    if (error != cudaSuccess) {
        throw std::runtime_error(cudaGetErrorString(error));
    }
}

// Allocates a symmetric array, and gives the address by which kernels name it.
template <class T> T* symmetric(farput_job* job, farput_device* device, size_t count) {
    T* array = nullptr;
    check(farput_alloc_zeroed(job, count * sizeof(T), &array));
    check(farput_device_address(device, array, &array));
    return array;
}

void sum_and_verify(farput_job* job) {
    const int rank = farput_rank(job), size = farput_size(job);
    int gpu = 0;
    check(farput_gpu(job, &gpu));
    check(cudaSetDevice(gpu));
    farput_device* device = nullptr;
    farput::Context pe;
    check(farput_device_open(job, &device));
    check(farput_device_handle(device, &pe, sizeof pe));
    auto* slots = symmetric<float>(job, device, size_t{LENGTH} * size);
    auto* arrived = symmetric<u64>(job, device, 1);

    std::vector<float> vector(LENGTH);
    for (int i = 0; i < LENGTH; ++i) {
        vector[i] = static_cast<float>(i % 100 + rank);
    }
    float* values = nullptr;
    cudaStream_t stream = nullptr;
    check(cudaMalloc(&values, BYTES));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaMemcpyAsync(values, vector.data(), BYTES, cudaMemcpyHostToDevice, stream));

    // PEs that share a GPU all load and allocate before any launches, and free after all have
    // ended.
    cudaFuncAttributes loaded;
    check(cudaFuncGetAttributes(&loaded, allreduce));
    check(farput_barrier_all(farput_job_context(job)));
    allreduce<<<1, 256, 0, stream>>>(pe, values, slots, arrived);
    check(cudaGetLastError());
    check(cudaStreamSynchronize(stream));
    check(farput_device_quiet(device));
    check(farput_barrier_all(farput_job_context(job)));

    check(cudaMemcpy(vector.data(), values, BYTES, cudaMemcpyDeviceToHost));
    check(cudaFree(values));
    check(cudaStreamDestroy(stream));
    for (int i = 0; i < LENGTH; ++i) {
        const int sum = i % 100 * size + size * (size - 1) / 2;
        if (vector[i] != static_cast<float>(sum)) {
            throw std::runtime_error("a sum is wrong");
        }
    }
    check(farput_barrier_all(farput_job_context(job)));
    if (rank == 0) {
        std::printf("verified: %d PEs\n", size);
    }
}

// Takes a PE from the start of its job to the end, and says whether all went well.
bool run(farput_status started, farput_job* job) {
    try {
        check(started);
        sum_and_verify(job);
        check(farput_finish(std::exchange(job, nullptr)));
        return true;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "allreduce: %s\n", error.what());
        farput_fail(job);
        return false;
    }
}

int main() {
    // The timeout is also the limit of every wait in the kernel.
    const farput_setting settings[] = {{"heap_size", "16M"}, {"timeout", "20s"}};
    farput_job* launched = nullptr;
    const farput_status status = farput_start(settings, 2, &launched);
    if (status != FARPUT_OK || farput_size(launched) > 1) {
        return run(status, launched) ? 0 : 1;
    }
    farput_finish(launched);

    farput_seats* seats = nullptr;
    check(farput_seats_new(THREAD_PES, &seats));
    std::future<bool> pes[THREAD_PES];
    for (int rank = 0; rank < THREAD_PES; ++rank) {
        pes[rank] = std::async(std::launch::async, [&, rank] {
            farput_job* job = nullptr;
            const farput_status started = farput_start_in_seat(settings, 2, seats, rank, &job);
            return run(started, job);
        });
    }
    bool verified = true;
    for (std::future<bool>& pe : pes) {
        verified &= pe.get();
    }
    farput_seats_free(seats);
    return verified ? 0 : 1;
}
