// What differs between a GPU and CPU threads: memory accesses, time, and lanes.
#pragma once

#include "layout.hpp"

namespace farput::detail {

// The unsigned type with this many bytes.
template <unsigned Bytes> struct Sized { using Type = u64; };
template <> struct Sized<4> { using Type = u32; };
template <> struct Sized<2> { using Type = unsigned short; };
template <> struct Sized<1> { using Type = unsigned char; };
template <unsigned Bytes> using Unsigned = typename Sized<Bytes>::Type;

} // namespace farput::detail

#if defined(__HIP__)
#include "platform_hip.hpp"
#elif defined(__CUDACC__)
#include "platform_cuda.hpp"
#else
#include "platform_cpu.hpp"
#endif
