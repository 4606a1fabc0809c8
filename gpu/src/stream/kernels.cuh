// The calls of `farput/stream.hpp` as kernels with plain names, for Rust to launch. C++ has a
// kernel for each element type, but these take the type as an argument. Defining PART selects one
// part of them, so that the parts can be compiled in parallel.
#include <farput/detail/stream_team.hpp>

using namespace farput;
using namespace farput::detail;

template <class Call> struct Arguments {
    Context pe;
    u64 type;
    Call call;
};

// Runs the call with the one of `Types` that `given.type` names. `Types` are numbered from `First`.
template <ElementType First, class... Types, class Call>
FARPUT_DEVICE void among(const Arguments<Call>& given, Place place) {
    u64 type = static_cast<u64>(First);
    ((given.type == type++ ? given.call.template run<Types>(given.pe, place) : void()), ...);
}

#define UNTYPED among<ElementType::U8, void>(given, place)
#define UNSIGNED among<ElementType::U8, unsigned char, unsigned short, u32, u64>(given, place)
#define SIGNED among<ElementType::I8, signed char, short, int, long long>(given, place)
#define FLOATS among<ElementType::F32, float, double>(given, place)

#if defined(__CUDACC__) || defined(__HIP__)
#define KERNEL(name, Call, ...)                                                                    \
    extern "C" __global__ void __launch_bounds__(STREAM_THREADS) name(Arguments<Call> given) {     \
        const Place place{blockIdx.x, gridDim.x};                                                  \
        __VA_ARGS__;                                                                               \
    }
#else
// For tests, in which a CPU thread stands for a block.
#define KERNEL(name, Call, ...)                                                                    \
    extern "C" void name(const Arguments<Call>& given, Place place) { __VA_ARGS__; }
#endif

#if !defined(PART) || PART == 0
KERNEL(farput_put, CopyCall<false>, UNTYPED)
KERNEL(farput_get, CopyCall<true>, UNTYPED)
KERNEL(farput_signal, SignalCall, UNTYPED)
#endif
#if !defined(PART) || PART == 1
KERNEL(farput_put_strided, StridedCall<false>, UNSIGNED)
KERNEL(farput_get_strided, StridedCall<true>, UNSIGNED)
KERNEL(farput_atomic, AtomicCall, UNTYPED)
#endif
#if !defined(PART) || PART == 2
KERNEL(farput_wait, WaitCall, UNSIGNED, SIGNED, FLOATS)
KERNEL(farput_quiet, QuietCall, UNTYPED)
KERNEL(farput_meeting, MeetingCall, UNTYPED)
#endif
#if !defined(PART) || PART == 3
KERNEL(farput_team, TeamCall, UNTYPED)
#endif
