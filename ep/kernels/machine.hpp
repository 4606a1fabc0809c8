// What these kernels need of a GPU beyond farput's primitives, and the same for CPU threads, where
// a block has one thread.
#pragma once

#include <farput/primitives.hpp>

#include "abi.hpp"

namespace farput::ep {

using namespace primitives;

#if defined(__CUDACC__) || defined(__HIP__)

constexpr u32 THREADS = BLOCK_THREADS;
// The threads that move one piece of a row together.
constexpr u32 LANES = 32;
// The vectors that a thread casts at once.
constexpr u32 CAST_VECTORS = 4;

FARPUT_DEVICE u32 thread() { return threadIdx.x; }
FARPUT_DEVICE u32 add_shared(u32* word, u32 value) { return atomicAdd(word, value); }
FARPUT_DEVICE void or_shared(u32* word, u32 value) { atomicOr(word, value); }
FARPUT_DEVICE void raise_shared(u32* word, u32 value) { atomicMax(word, value); }
FARPUT_DEVICE u32 count_bits(u32 word) { return __popc(word); }
FARPUT_DEVICE u64 cycles() { return clock64(); }

// Replaces each vector's largest magnitude with that of its group of 16 vectors, which 16
// neighbouring threads hold.
FARPUT_DEVICE void spread_largest(float (&largest)[CAST_VECTORS]) {
    FARPUT_UNROLLED
    for (int distance = 8; distance > 0; distance /= 2) {
        FARPUT_UNROLLED
        for (float& own : largest) {
#if defined(__HIP__)
            own = fmaxf(own, __shfl_xor(own, distance));
#else
            own = fmaxf(own, __shfl_xor_sync(~0U, own, distance));
#endif
        }
    }
}

#define FARPUT_EP_KERNEL(name, Arguments)                                                          \
    extern "C" __global__ void __launch_bounds__(farput::ep::THREADS, 1)                           \
        farput_ep_##name(const FARPUT_GRID_CONSTANT farput::ep::Arguments call) {                  \
        farput::ep::name(call, blockIdx.x, gridDim.x);                                             \
    }

#else

constexpr u32 THREADS = 1;
constexpr u32 LANES = 1;
constexpr u32 CAST_VECTORS = 16;

inline u32 thread() { return 0; }
inline u32 add_shared(u32* word, u32 value) { return (*word += value) - value; }
inline void or_shared(u32* word, u32 value) { *word |= value; }
inline void raise_shared(u32* word, u32 value) { *word = std::max(*word, value); }
inline u32 count_bits(u32 word) { return __builtin_popcount(word); }
inline u64 cycles() { return now_ns(); }

// Here one thread holds the whole group.
inline void spread_largest(float (&largest)[CAST_VECTORS]) {
    std::fill_n(largest, CAST_VECTORS, *std::max_element(largest, largest + CAST_VECTORS));
}

#define FARPUT_EP_KERNEL(name, Arguments)                                                          \
    extern "C" void farput_ep_##name(const farput::ep::Arguments* call, farput::u32 block,         \
                                     farput::u32 blocks) {                                         \
        farput::ep::name(*call, block, blocks);                                                    \
    }

#endif

constexpr u32 WARPS = THREADS / LANES;

using i64 = long long;
using u16 = unsigned short;
using u8 = unsigned char;

// No row, route or choice. As an `int` it is -1.
constexpr u32 NONE = ~0U;

// Starts to bring an address into the cache, while the kernel finds out where to send it.
FARPUT_DEVICE void prefetch([[maybe_unused]] u64 address) {
#if defined(__CUDA_ARCH__)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

FARPUT_DEVICE void sync() { Block{}.sync(); }

template <class T> FARPUT_DEVICE T& at(u64 array, u64 index = 0) {
    return pointer<T>(array)[index];
}

template <class To, class From> FARPUT_DEVICE To bits_as(From value) {
    To same;
    copy_bits(&same, &value, sizeof same);
    return same;
}

FARPUT_DEVICE u32 operator/(u32 number, const Divisor& by) {
    return static_cast<u32>(number * by.inverse >> INVERSE_BITS);
}
FARPUT_DEVICE u32 operator%(u32 number, const Divisor& by) {
    return number - number / by * static_cast<u32>(by.value);
}

FARPUT_DEVICE u32 divide_up(u32 number, u32 divisor) { return (number + divisor - 1) / divisor; }

// How much of a run of `most` that begins at `first` lies below `end`.
FARPUT_DEVICE u32 part_of(u32 first, u32 most, u32 end) {
    return first < end ? smaller(most, end - first) : 0;
}

FARPUT_DEVICE u32 largest_of(const u32* numbers, u32 count) {
    u32 largest = 0;
    FARPUT_ROLLED
    for (u32 nth = 0; nth < count; ++nth) {
        largest = larger(largest, numbers[nth]);
    }
    return largest;
}

// Shares the numbers below `count` among the block's threads.
template <class Body> FARPUT_DEVICE void each(u32 count, Body body) {
    FARPUT_ROLLED
    for (u32 nth = thread(); nth < count; nth += THREADS) {
        body(nth);
    }
}

// The same from the block's last thread down, so that a short loop runs beside an `each`.
template <class Body> FARPUT_DEVICE void each_aside(u32 count, Body body) {
    FARPUT_ROLLED
    for (u32 nth = THREADS - 1 - thread(); nth < count; nth += THREADS) {
        body(nth);
    }
}

// Two floats as E4M3, rounded to nearest and saturated.
FARPUT_DEVICE u32 pack_fp8(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto rounded = [](float value) -> u32 {
        const u32 sign = bits_as<u32>(value) >> 24 & 0x80;
        const u32 size = bits_as<u32>(value) & 0x7fffffff;
        if (size >= bits_as<u32>(448.0F)) {
            return size > 0x7f800000 ? 0x7f : sign | 0x7e;
        }
        if (size < bits_as<u32>(0.015625F)) {
            // The last bit of this sum is worth as much as that of a subnormal number.
            return sign | (bits_as<u32>(bits_as<float>(size) + 16384.0F) & 15);
        }
        return sign | (((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3));
    };
    return rounded(low) | rounded(high) << 8;
#endif
}

} // namespace farput::ep
