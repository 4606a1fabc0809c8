// The paths by which a context's calls can travel. A context is a template over one of them, so a
// kernel contains only its own path's code, and files that chose different paths cannot be mixed
// up.
//
// Each path says whether a call first tries the direct path in line, whether data may go through a
// ring, whether it may go to a NIC, and in which format its rings are written.
#pragma once

#include "detail/wire_native.hpp"
#include "detail/wire_reverse_offload.hpp"

namespace farput {

// farput's own ring format. A thread lets `FirstPollCycles` pass between a command and its first
// poll for the reply, since a poll that overtakes the proxy costs a second trip across the bus.
template <u32 FirstPollCycles = 700> using NativeFormat = detail::NativeWire<FirstPollCycles>;

// rocSHMEM's format, for FARPUT_RING_FORMAT=reverse-offload.
using ReverseOffloadFormat = detail::offload::Wire;

// The GPU's own loads, stores and atomics alone. It refuses a handle unless GPUs have mapped every
// heap. It uses its rings only to ask the proxy which PEs have failed.
template <class Format = NativeFormat<>> struct DirectPath {
    using Wire = Format;
    static constexpr bool DIRECT = true;
    static constexpr bool RINGS = false;
    static constexpr bool NIC = false;
};

// Rings and their proxies. It works with any handle, and reaches device memory out of line.
template <class Format = NativeFormat<>> struct RingPath {
    using Wire = Format;
    static constexpr bool DIRECT = false;
    static constexpr bool RINGS = true;
    static constexpr bool NIC = false;
};

// Like `RingPath`, but the kernel posts to an mlx5 NIC for the PEs that the host has set up for it.
template <class Format = NativeFormat<>> struct Mlx5Path : RingPath<Format> {
    static constexpr bool NIC = true;
};

// Uses the direct path where it can, and otherwise makes one out-of-line call to `Fallback`.
template <class Fallback = RingPath<>> struct AutomaticPath : Fallback {
    static constexpr bool DIRECT = true;
};

// The macros below choose the path of `farput::Context`, and change nothing else.
#if defined(FARPUT_REVERSE_OFFLOAD)
using DefaultFormat = ReverseOffloadFormat;
#elif defined(FARPUT_FIRST_POLL_CYCLES)
using DefaultFormat = NativeFormat<FARPUT_FIRST_POLL_CYCLES>;
#else
using DefaultFormat = NativeFormat<>;
#endif

#if defined(FARPUT_DIRECT_ONLY)
using DefaultPath = DirectPath<DefaultFormat>;
#elif defined(FARPUT_MLX5)
using DefaultPath = AutomaticPath<Mlx5Path<DefaultFormat>>;
#else
using DefaultPath = AutomaticPath<RingPath<DefaultFormat>>;
#endif

} // namespace farput
