// Launching a kernel whose blocks wait for each other, from a CUDA or HIP program's host code.
//
//     const farput::Launched launched = farput::launch_resident(kernel, {blocks, 256}, pe, data);
//     if (launched.error == cudaErrorCooperativeLaunchTooLarge) { /* use launched.largest */ }
#pragma once

#if defined(__HIP__)
#include <hip/hip_runtime.h>
// The runtime's name for something, without its prefix.
#define FARPUT_RUNTIME(name) hip##name
#else
#include <cuda_runtime.h>
#define FARPUT_RUNTIME(name) cuda##name
#endif

#include <atomic>
#include <chrono>
#include <mutex>

#include "detail/layout.hpp"

namespace farput {

using RuntimeError = FARPUT_RUNTIME(Error_t);
using RuntimeStream = FARPUT_RUNTIME(Stream_t);

// What goes between `<<<` and `>>>`.
struct Grid {
    dim3 blocks;
    dim3 threads;
    size_t shared_bytes = 0;
    RuntimeStream stream = nullptr;
    // How many PEs of this process each launch such a grid on this GPU.
    u32 pes = 1;
};

struct Launched {
    RuntimeError error;
    // The most blocks of this shape that one PE can keep resident.
    u64 largest;

    bool ok() const { return error == FARPUT_RUNTIME(Success); }
};

namespace detail {

// Two threads that launch on idle streams at the same moment can be given the same hardware queue
// by CUDA. One's second kernel then blocks the other's first, so they take turns. A launch on a
// busy stream needs no turn. A launch can also block, so the wait for a turn is short.
inline RuntimeError launch_in_turn(const void* kernel, const Grid& grid, void** arguments) {
#if !defined(__HIP__)
    static std::timed_mutex turns;
    // A program that launches from one thread never has to ask whether a stream is idle.
    static std::atomic<bool> is_contested{false};
    const auto is_idle = [&] {
        // In any stricter mode, the query would spoil another thread's capture.
        auto mode = cudaStreamCaptureModeRelaxed;
        auto capture = cudaStreamCaptureStatusActive;
        cudaThreadExchangeStreamCaptureMode(&mode);
        cudaStreamIsCapturing(grid.stream, &capture);
        const bool has_ended =
            capture == cudaStreamCaptureStatusNone && cudaStreamQuery(grid.stream) == cudaSuccess;
        cudaThreadExchangeStreamCaptureMode(&mode);
        return has_ended;
    };
    std::unique_lock<std::timed_mutex> turn(turns, std::defer_lock);
    if ((!is_contested || is_idle()) && !turn.try_lock()) {
        is_contested = true;
        static_cast<void>(turn.try_lock_for(std::chrono::milliseconds(50)));
    }
    if (cudaPeekAtLastError() == cudaErrorNotReady) {
        cudaGetLastError();
    }
#endif
    return FARPUT_RUNTIME(LaunchKernel)(kernel, grid.blocks, grid.threads, arguments,
                                        grid.shared_bytes, grid.stream);
}

} // namespace detail

// Computes `largest` for the current GPU, assuming that nothing else runs on it, without launching.
// It also loads the kernel; otherwise the first launch would, after waiting for running kernels.
template <class... Parameters>
Launched resident_blocks(void (*kernel)(Parameters...), const Grid& grid) {
    const auto* function = reinterpret_cast<const void*>(kernel);
    const u64 threads = u64{grid.threads.x} * grid.threads.y * grid.threads.z;
    const bool valid = grid.pes > 0 && threads > 0 && (threads | grid.shared_bytes) >> 31 == 0;
    int gpu = 0;
    int multiprocessors = 0;
    int each = 0;
    Launched found{valid ? FARPUT_RUNTIME(GetDevice)(&gpu) : FARPUT_RUNTIME(ErrorInvalidValue), 0};
#if defined(__HIP__)
    const auto count = hipDeviceAttributeMultiprocessorCount;
#else
    const auto count = cudaDevAttrMultiProcessorCount;
    // A kernel must opt in to more than 48 KiB of shared memory.
    cudaFuncAttributes allowed{};
    found.error = found.ok() ? cudaFuncGetAttributes(&allowed, function) : found.error;
    const auto shared = static_cast<int>(grid.shared_bytes);
    if (found.ok() && allowed.maxDynamicSharedSizeBytes < shared) {
        found.error =
            cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
    }
#endif
    if (found.ok()) {
        found.error = FARPUT_RUNTIME(DeviceGetAttribute)(&multiprocessors, count, gpu);
    }
    if (found.ok()) {
        found.error = FARPUT_RUNTIME(OccupancyMaxActiveBlocksPerMultiprocessor)(
            &each, function, static_cast<int>(threads), grid.shared_bytes);
        found.largest = static_cast<u64>(each) * static_cast<u64>(multiprocessors) / grid.pes;
    }
    return found;
}

// Launches `kernel`, unless its blocks could not all be resident at once, in which case their waits
// would deadlock. The error is then the runtime's `ErrorCooperativeLaunchTooLarge`.
template <class... Parameters, class... Arguments>
Launched launch_resident(void (*kernel)(Parameters...), const Grid& grid, Arguments... arguments) {
    Launched launched = resident_blocks(kernel, grid);
    const u64 plane = u64{grid.blocks.x} * grid.blocks.y;
    if (launched.ok() && (plane > launched.largest || plane * grid.blocks.z > launched.largest)) {
        launched.error = FARPUT_RUNTIME(ErrorCooperativeLaunchTooLarge);
    }
    // The call converts each argument to its parameter's type.
    const auto launch = [&](Parameters... parameters) {
        void* pointers[] = {&parameters..., nullptr};
        return detail::launch_in_turn(reinterpret_cast<const void*>(kernel), grid, pointers);
    };
    launched.error = launched.ok() ? launch(arguments...) : launched.error;
    return launched;
}

} // namespace farput
