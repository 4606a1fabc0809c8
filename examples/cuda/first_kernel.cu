// The program of docs/first-kernel.md. Each PE's kernel sends four squares to the next PE, and adds
// up those that it receives. As plain C++, the kernel runs on the calling thread.
#include <cstdio>
#include <cstdlib>

#include <farput.h>
#include <farput/device.hpp>

#ifndef __CUDACC__
#define __global__ // NOLINT(bugprone-reserved-identifier)
#endif

using farput::u64;

// Each PE has one, at the same place in its heap.
struct Mailbox {
    u64 squares[4];
    u64 arrived;
    u64 sum;
};

__global__ void pass_squares(farput::Context pe, Mailbox* box, int to) {
    u64 squares[4];
    for (u64 i = 0; i < 4; ++i) {
        squares[i] = (pe.pe() + i) * (pe.pe() + i);
    }
    pe.put_signal(box->squares, squares, sizeof squares, &box->arrived, farput::SignalOp::Set, 1,
                  to);
    if (pe.wait_until(&box->arrived, farput::Compare::Eq, 1).ok()) {
        box->sum = box->squares[0] + box->squares[1] + box->squares[2] + box->squares[3];
    }
}

static void check(farput_status status) {
    if (status != FARPUT_OK) {
        std::fprintf(stderr, "%s\n", farput_error_message());
        std::exit(1);
    }
}

int main(int argc, char** argv) {
    farput_job* job = nullptr;
#ifdef __CUDACC__
    const farput_setting settings[] = {{"timeout", "10s"}};
#else
    const farput_setting settings[] = {{"timeout", "10s"}, {"platform", "cpu"}};
#endif
    check(farput_start(settings, sizeof settings / sizeof *settings, &job));
    farput_context* host = farput_job_context(job);
    const int me = farput_rank(job);
    // Give a PE's number as the argument, and all PEs send to that one.
    const int to = argc > 1 ? std::atoi(argv[1]) : (me + 1) % farput_size(job);

    Mailbox* box = nullptr;
    check(farput_alloc_zeroed(job, sizeof(Mailbox), &box));

    farput_device* device = nullptr;
    farput::Context pe;
    Mailbox* box_for_kernels = nullptr;
    check(farput_device_open(job, &device));
    check(farput_device_handle(device, &pe, sizeof pe));
    check(farput_device_address(device, box, &box_for_kernels));

#ifdef __CUDACC__
    int gpu = 0;
    check(farput_gpu(job, &gpu));
    cudaSetDevice(gpu);
    pass_squares<<<1, 1>>>(pe, box_for_kernels, to);
    cudaDeviceSynchronize();
    if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
        std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
        return 1;
    }
#else
    pass_squares(pe, box_for_kernels, to);
#endif
    check(farput_device_quiet(device));

    u64 sum = 0;
    check(farput_get(host, &sum, &box->sum, sizeof sum, me));
    std::printf("PE %d received squares that add up to %llu\n", me, sum);
    check(farput_finish(job));
}
