// HIP on AMD's GPUs, with wavefronts of 64 or 32 lanes. Not run on hardware.
// platform_cuda.hpp says what each function is for.
//
// A wavefront has one program counter: while a lane spins, those that have left the loop or taken
// another branch do not run. So no lane may wait for what another lane of its wavefront holds.
#pragma once

// hipRTC predeclares the HIP runtime, and may not have its header.
#ifndef __HIPCC_RTC__
#include <hip/hip_runtime.h>
#endif

#include "layout.hpp"

#define FARPUT_DEVICE __device__ __forceinline__
#define FARPUT_OUTLINED inline __device__ __attribute__((noinline))
#define FARPUT_ROLLED _Pragma("nounroll")

// The rate of `wall_clock64`. Only deadlines depend on it.
#ifndef FARPUT_WALL_CLOCK_MHZ
#if defined(__gfx900__) || defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
#define FARPUT_WALL_CLOCK_MHZ 25
#else
#define FARPUT_WALL_CLOCK_MHZ 100
#endif
#endif

#include "block.hpp"

namespace farput::detail {

constexpr int DEVICE_SCOPE = __HIP_MEMORY_SCOPE_AGENT;
constexpr int SYSTEM_SCOPE = __HIP_MEMORY_SCOPE_SYSTEM;

FARPUT_DEVICE u64 load_device(const u64* word) {
    return __hip_atomic_load(word, __ATOMIC_RELAXED, DEVICE_SCOPE);
}
FARPUT_DEVICE u64 load_cached(const u64* word) {
    return __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}
template <class T> FARPUT_DEVICE T* global(T* address) { return address; }
FARPUT_DEVICE u64 acquire_device(const u64* word) {
    return __hip_atomic_load(word, __ATOMIC_ACQUIRE, DEVICE_SCOPE);
}
FARPUT_DEVICE void store_device(u64* word, u64 value) {
    __hip_atomic_store(word, value, __ATOMIC_RELAXED, DEVICE_SCOPE);
}
FARPUT_DEVICE u64 add_device(u64* word, u64 value) {
    return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, DEVICE_SCOPE);
}
FARPUT_DEVICE u64 or_device(u64* word, u64 value) {
    return __hip_atomic_fetch_or(word, value, __ATOMIC_RELAXED, DEVICE_SCOPE);
}
FARPUT_DEVICE void raise_device(u64* word, u64 value) {
    __hip_atomic_fetch_max(word, value, __ATOMIC_RELAXED, DEVICE_SCOPE);
}

template <unsigned Bytes> FARPUT_DEVICE u64 acquire_host(const void* address) {
    using Word = Unsigned<Bytes>;
    return __hip_atomic_load(static_cast<const Word*>(address), __ATOMIC_ACQUIRE, SYSTEM_SCOPE);
}

template <unsigned Bytes> FARPUT_DEVICE u64 load_host(const void* address) {
    using Word = Unsigned<Bytes>;
    return __hip_atomic_load(static_cast<const Word*>(address), __ATOMIC_RELAXED, SYSTEM_SCOPE);
}

template <unsigned Bytes> FARPUT_DEVICE void store_host(void* address, u64 value) {
    using Word = Unsigned<Bytes>;
    __hip_atomic_store(static_cast<Word*>(address), static_cast<Word>(value), __ATOMIC_RELAXED,
                       SYSTEM_SCOPE);
}

template <unsigned Bytes> FARPUT_DEVICE void store_host_if(bool wanted, void* address, u64 value) {
    if (wanted) {
        store_host<Bytes>(address, value);
    }
}

FARPUT_DEVICE u64 opaque(u64 value) { return value; }

FARPUT_DEVICE void store_pair(u64* pair, u64 first, u64 second) {
    store_host<8>(pair + 1, second);
    store_host<8>(pair, first);
}

FARPUT_DEVICE void load_pair(const u64* pair, u64& first, u64& second) {
    first = load_host<8>(pair);
    second = load_host<8>(pair + 1);
}

FARPUT_DEVICE void acquire_pair(const u64* pair, u64& first, u64& second) {
    load_pair(pair, first, second);
    // Orders these loads before this thread's later reads of what the proxy wrote.
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

FARPUT_DEVICE void fence_device() { __threadfence(); }
FARPUT_DEVICE void fence_system() { __threadfence_system(); }

constexpr u32 CREW_LANES = 32;

using Wide = u32 __attribute__((ext_vector_type(4)));

// A volatile load bypasses the compute unit's cache.
template <class T> FARPUT_DEVICE T load_fresh(const T* address) {
    return *static_cast<const volatile T*>(address);
}

template <class T> FARPUT_DEVICE void keep_in_memory(T& /*object*/) {}

FARPUT_DEVICE void copy_bits(void* to, const void* from, u64 bytes) {
    __builtin_memcpy(to, from, bytes);
}

// PCIe carries only add, swap and compare-and-swap, and the hardware's float add is not valid on
// fine-grained memory. The other atomics are compare-and-swap loops, in which some lane succeeds in
// every round.
template <u64 Op, class Word>
FARPUT_DEVICE Word atomic_direct(Word* word, Word operand, Word comparand) {
    const auto exchange = [=](Word& expected, Word value) {
        return __hip_atomic_compare_exchange_strong(word, &expected, value, __ATOMIC_RELAXED,
                                                    __ATOMIC_RELAXED, SYSTEM_SCOPE);
    };
    if constexpr (Op == ATOMIC_FETCH) {
        return static_cast<Word>(acquire_host<sizeof(Word)>(word));
    } else if constexpr (Op == ATOMIC_SWAP) {
        return __hip_atomic_exchange(word, operand, __ATOMIC_RELAXED, SYSTEM_SCOPE);
    } else if constexpr (Op == ATOMIC_ADD) {
        return __hip_atomic_fetch_add(word, operand, __ATOMIC_RELAXED, SYSTEM_SCOPE);
    } else if constexpr (Op == ATOMIC_COMPARE_SWAP) {
        exchange(comparand, operand);
        return comparand;
    } else {
        const auto combined = [=](Word old) -> Word {
            if constexpr (Op != ATOMIC_FLOAT_ADD) {
                return Op == ATOMIC_AND  ? old & operand
                       : Op == ATOMIC_OR ? old | operand
                                         : old ^ operand;
            } else if constexpr (sizeof(Word) == 4) {
                return __builtin_bit_cast(Word, __builtin_bit_cast(float, old) +
                                                    __builtin_bit_cast(float, operand));
            } else {
                return __builtin_bit_cast(Word, __builtin_bit_cast(double, old) +
                                                    __builtin_bit_cast(double, operand));
            }
        };
        Word old = __hip_atomic_load(word, __ATOMIC_RELAXED, SYSTEM_SCOPE);
        while (!exchange(old, combined(old))) {
        }
        return old;
    }
}

template <class Word> FARPUT_DEVICE void add_direct(Word* word, Word operand) {
    atomic_direct<ATOMIC_ADD>(word, operand, Word{});
}

FARPUT_DEVICE u32 lowest_bit(u32 bits) { return __builtin_ctz(bits); }

FARPUT_DEVICE float half_to_float(unsigned short bits) {
    return static_cast<float>(__builtin_bit_cast(_Float16, bits));
}

FARPUT_DEVICE unsigned short float_to_half(float value) {
    return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
}

FARPUT_DEVICE u64 now_ns() {
#ifdef __HIP_DEVICE_COMPILE__
    return static_cast<u64>(wall_clock64()) * 1000 / FARPUT_WALL_CLOCK_MHZ;
#else
    // The pass over host code never calls this, and older ROCm versions declare no clock in it.
    return 0;
#endif
}

// The whole wavefront sleeps, in steps of about 256 cycles.
FARPUT_DEVICE void spin_cycles(u32 cycles) {
    for (u32 slept = 0; slept < cycles; slept += 256) {
        __builtin_amdgcn_s_sleep(4);
    }
}

FARPUT_DEVICE void sleep_ns(u32 nanoseconds) { spin_cycles(nanoseconds); }

FARPUT_DEVICE void between_polls(u32 /*polls*/) { __builtin_amdgcn_s_sleep(1); }

constexpr u32 QUICK_POLLS = 32;
constexpr bool SPACED_HEAPS = false;

struct Lanes {
    u64 mask;

    // Runs `body` for one key after another, each to its end, so that no set of lanes keeps an
    // unwritten reservation while another waits for room. The loop's condition is the same in every
    // lane, so the compiler cannot move the bodies out of it and run them at once.
    template <class Body> static FARPUT_DEVICE auto together(u64 key, Body body) {
        decltype(body(Lanes{})) outcome{};
        for (u64 left = __ballot(1); left != 0;) {
            const Lanes same{__ballot(key == Lanes{left}.share(key))};
            if ((same.mask >> __lane_id() & 1) != 0) {
                outcome = body(same);
            }
            left &= ~same.mask;
        }
        return outcome;
    }

    static FARPUT_DEVICE Lanes with(u64 key) {
        return together(key, [](Lanes same) { return same; });
    }

    static FARPUT_DEVICE bool any(bool holds) { return __ballot(holds) != 0; }

    static FARPUT_DEVICE Lanes all() {
        const u32 width = static_cast<u32>(warpSize);
        const u32 count = block_size() - thread_in_block() / width * width;
        return {~0ULL >> (64 - (count < width ? count : width))};
    }

    FARPUT_DEVICE u32 rank() const { return __popcll(mask & ((1ULL << __lane_id()) - 1)); }
    FARPUT_DEVICE u32 size() const { return __popcll(mask); }

    // The lanes already run in lockstep, so this only stops the compiler from reordering accesses.
    FARPUT_DEVICE void sync() const {
        __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
        __builtin_amdgcn_wave_barrier();
        __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
    }

    FARPUT_DEVICE bool vote(bool holds) const { return (__ballot(holds) & mask) != 0; }

    FARPUT_DEVICE u64 share(u64 value) const { return __shfl(value, __builtin_ctzll(mask)); }
};

} // namespace farput::detail
