// How C++ host code launches the calls of stream_calls.hpp. As plain C++, a call runs at once.
#pragma once

#include <cstring>

#include "stream_team.hpp"

namespace farput::detail {

// Whether a kernel has told the host that its device has stopped. The report is pinned memory,
// which CUDA and HIP give one address on the host and on the GPU.
template <class Path> bool has_reported_stop(const BasicContext<Path>& pe) {
    // A context's methods are device-only, so copy out the handle, which is its first member.
    Handle handle{};
    std::memcpy(&handle, static_cast<const void*>(&pe), sizeof handle);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a handle holds addresses as numbers.
    const auto* report = reinterpret_cast<const volatile Report*>(handle.report);
    return report != nullptr && report->code != 0;
}

} // namespace farput::detail

#if defined(__CUDACC__) || defined(__HIP__)

#include <mutex>
#include <vector>

#include "../launch.hpp"

namespace farput::detail {

template <class Path, class Call, class T>
__global__ void __launch_bounds__(STREAM_THREADS) stream_kernel(BasicContext<Path> pe, Call call) {
    call.template run<T>(pe, {blockIdx.x, gridDim.x});
}

using Loader = RuntimeError (*)();

// One loader for each stream kernel in the program. They are registered before `main`.
inline std::vector<Loader>& stream_loaders() {
    static std::vector<Loader> loaders;
    return loaders;
}

// Loads a kernel's code, and raises CUDA's stack limit if the kernel needs more. Otherwise the
// first launch would raise it, and would wait for running kernels to do so.
inline RuntimeError load_kernel(const void* kernel) {
    FARPUT_RUNTIME(FuncAttributes) needs{};
    RuntimeError error = FARPUT_RUNTIME(FuncGetAttributes)(&needs, kernel);
#if !defined(__HIP__)
    // Keeps one thread from lowering the limit that another has just raised.
    static std::mutex raising;
    const std::lock_guard<std::mutex> alone(raising);
    size_t room = 0;
    error = error == cudaSuccess ? cudaDeviceGetLimit(&room, cudaLimitStackSize) : error;
    if (error == cudaSuccess && needs.localSizeBytes > room) {
        error = cudaDeviceSetLimit(cudaLimitStackSize, needs.localSizeBytes);
    }
#endif
    return error;
}

template <class Path, class Call, class T> RuntimeError load_stream_kernel() {
    return load_kernel(reinterpret_cast<const void*>(stream_kernel<Path, Call, T>));
}

template <class Path, class Call, class T> struct Listed { static const bool DONE; };
template <class Path, class Call, class T>
const bool Listed<Path, Call, T>::DONE =
    (stream_loaders().push_back(load_stream_kernel<Path, Call, T>), true);

inline RuntimeError load_stream_kernels() {
    RuntimeError error{};
    for (const Loader load : stream_loaders()) {
        error = error == RuntimeError{} ? load() : error;
    }
    return error;
}

template <class T, class Path, class Call>
RuntimeError launch_call(RuntimeStream stream, BasicContext<Path> pe, Call call, u32 blocks,
                         u32 threads) {
    static_cast<void>(&Listed<Path, Call, T>::DONE);
    if (has_reported_stop(pe)) {
        return FARPUT_RUNTIME(ErrorIllegalState);
    }
    void* arguments[] = {&pe, &call};
    return launch_in_turn(reinterpret_cast<const void*>(stream_kernel<Path, Call, T>),
                          {blocks, threads, 0, stream}, arguments);
}

} // namespace farput::detail

#else

namespace farput {

using RuntimeError = int;
using RuntimeStream = void*;

namespace detail {

inline RuntimeError load_stream_kernels() { return 0; }

template <class T, class Path, class Call>
RuntimeError launch_call(RuntimeStream /*stream*/, BasicContext<Path> pe, Call call, u32 blocks,
                         u32 /*threads*/) {
    // The number that CUDA and HIP give to an illegal state.
    constexpr RuntimeError ILLEGAL_STATE = 401;
    if (has_reported_stop(pe)) {
        return ILLEGAL_STATE;
    }
    for (u32 block = 0; block < blocks; ++block) {
        call.template run<T>(pe, {block, blocks});
    }
    return 0;
}

} // namespace detail
} // namespace farput

#endif
