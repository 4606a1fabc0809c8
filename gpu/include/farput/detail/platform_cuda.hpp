// CUDA, from compute capability 7.0, under nvcc or NVRTC. It includes no other header.
//
// "host" accesses have system scope: the CPU is on the other side. "device" accesses are between
// this GPU's threads. Both are to global memory.
#pragma once

#include "layout.hpp"

#define FARPUT_DEVICE __device__ __forceinline__
// For waits and errors. Inlining them at every call would multiply a kernel's size and compile
// time.
#define FARPUT_OUTLINED inline __device__ __noinline__
// For a loop that would only take more registers if it were unrolled.
#define FARPUT_ROLLED _Pragma("unroll 1")

#include "block.hpp"

namespace farput::detail {

FARPUT_DEVICE u64 load_device(const u64* word) {
    u64 value;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

// A load that may hit this multiprocessor's cache. It still sees this block's stores, and what
// other threads stored before they synchronised with it.
FARPUT_DEVICE u64 load_cached(const u64* word) {
    u64 value;
    asm volatile("ld.relaxed.cta.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

FARPUT_DEVICE u64 acquire_device(const u64* word) {
    u64 value;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

FARPUT_DEVICE void store_device(u64* word, u64 value) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Tells the compiler that `address` is in global memory, so it emits no code for shared or local
// memory. `__cvta_global_to_generic` would too, but can hang the compiler of CUDA 13.0.
template <class T> FARPUT_DEVICE T* global(T* address) {
    __builtin_assume(__isGlobal(address));
    return address;
}

// An atomic that leaves the old value in `result`. `kind` is the asm constraint letter. CUDA's own
// atomics would first test the word's address space, which stalls the thread.
#define FARPUT_ATOMIC(instruction, kind, result, word, operand)                                    \
    asm volatile("atom.relaxed." instruction " %0, [%1], %2;"                                      \
                 : "=" kind(result)                                                                \
                 : "l"(word), kind(operand)                                                        \
                 : "memory")

FARPUT_DEVICE u64 add_device(u64* word, u64 value) {
    FARPUT_ATOMIC("gpu.global.add.u64", "l", value, word, value);
    return value;
}

FARPUT_DEVICE u64 or_device(u64* word, u64 value) {
    FARPUT_ATOMIC("gpu.global.or.b64", "l", value, word, value);
    return value;
}

FARPUT_DEVICE void raise_device(u64* word, u64 value) {
    asm volatile("red.relaxed.gpu.global.max.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Reads 1, 2, 4 or 8 aligned bytes, before this thread's later reads.
template <unsigned Bytes> FARPUT_DEVICE u64 acquire_host(const void* address) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u%2 %0, [%1];"
                 : "=l"(value)
                 : "l"(address), "n"(8 * Bytes)
                 : "memory");
    return value;
}

// Like `acquire_host`, but relaxed, so that several loads can be in flight.
template <unsigned Bytes> FARPUT_DEVICE u64 load_host(const void* address) {
    u64 value;
    asm volatile("ld.relaxed.sys.global.u%2 %0, [%1];"
                 : "=l"(value)
                 : "l"(address), "n"(8 * Bytes)
                 : "memory");
    return value;
}

template <unsigned Bytes> FARPUT_DEVICE void store_host(void* address, u64 value) {
    asm volatile("st.relaxed.sys.global.u%2 [%0], %1;" ::"l"(address), "l"(value), "n"(8 * Bytes)
                 : "memory");
}

// A `store_host` that is predicated on `wanted`, and so needs no branch.
template <unsigned Bytes> FARPUT_DEVICE void store_host_if(bool wanted, void* address, u64 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.relaxed.sys.global.u%3 [%0], %1; }"
                 :
                 : "l"(address), "l"(value), "r"(static_cast<u32>(wanted)), "n"(8 * Bytes)
                 : "memory");
}

// Hides a value from the optimiser, so that a loop-invariant sum is not merged with varying terms.
FARPUT_DEVICE u64 opaque(u64 value) {
    asm("" : "+l"(value));
    return value;
}

// Two words in one transaction on the bus. Each is atomic; the pair is not.
FARPUT_DEVICE void store_pair(u64* pair, u64 first, u64 second) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(pair), "l"(first), "l"(second)
                 : "memory");
}

FARPUT_DEVICE void load_pair(const u64* pair, u64& first, u64& second) {
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(first), "=l"(second)
                 : "l"(pair)
                 : "memory");
}

FARPUT_DEVICE void acquire_pair(const u64* pair, u64& first, u64& second) {
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(first), "=l"(second)
                 : "l"(pair)
                 : "memory");
}

// Orders this thread's earlier accesses, and those that it has synchronised with, before its later
// ones, for the CPU and for other GPUs.
FARPUT_DEVICE void fence_system() { asm volatile("fence.sc.sys;" ::: "memory"); }

// Like `fence_system`, but only for this GPU's threads.
FARPUT_DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// How many neighbouring threads' accesses are coalesced into one.
constexpr u32 CREW_LANES = 32;

// The widest piece of a copy.
using Wide = uint4;

// A load that bypasses the cache, so it never returns a stale value from an earlier read.
template <class T> FARPUT_DEVICE T load_fresh(const T* address) { return __ldcv(address); }

// An atomic of the GPU's own, on device memory. `Word` is `u32` or `u64`.
template <u64 Op, class Word>
FARPUT_DEVICE Word atomic_direct(Word* word, Word operand, Word comparand) {
#define FARPUT_OF_ITS_WIDTH(instruction)                                                           \
    if constexpr (sizeof(Word) == 8) {                                                             \
        FARPUT_ATOMIC("sys.global." instruction "64", "l", old, word, operand);                    \
    } else {                                                                                       \
        FARPUT_ATOMIC("sys.global." instruction "32", "r", old, word, operand);                    \
    }
    Word old;
    if constexpr (Op == ATOMIC_FETCH) {
        old = static_cast<Word>(acquire_host<sizeof(Word)>(word));
    } else if constexpr (Op == ATOMIC_SWAP) {
        FARPUT_OF_ITS_WIDTH("exch.b")
    } else if constexpr (Op == ATOMIC_ADD) {
        FARPUT_OF_ITS_WIDTH("add.u")
    } else if constexpr (Op == ATOMIC_AND) {
        FARPUT_OF_ITS_WIDTH("and.b")
    } else if constexpr (Op == ATOMIC_OR) {
        FARPUT_OF_ITS_WIDTH("or.b")
    } else if constexpr (Op == ATOMIC_XOR) {
        FARPUT_OF_ITS_WIDTH("xor.b")
    } else if constexpr (Op == ATOMIC_FLOAT_ADD) {
        FARPUT_OF_ITS_WIDTH("add.f")
    } else if constexpr (sizeof(Word) == 8) {
        asm volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], %2, %3;"
                     : "=l"(old)
                     : "l"(word), "l"(comparand), "l"(operand)
                     : "memory");
    } else {
        asm volatile("atom.relaxed.sys.global.cas.b32 %0, [%1], %2, %3;"
                     : "=r"(old)
                     : "l"(word), "r"(comparand), "r"(operand)
                     : "memory");
    }
    return old;
}

#undef FARPUT_OF_ITS_WIDTH
#undef FARPUT_ATOMIC

// An atomic add that does not stall. With `atom`, a thread waits even if it ignores the result.
template <class Word> FARPUT_DEVICE void add_direct(Word* word, Word operand) {
    if constexpr (sizeof(Word) == 8) {
        asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(word), "l"(operand)
                     : "memory");
    } else {
        asm volatile("red.relaxed.sys.global.add.u32 [%0], %1;" ::"l"(word), "r"(operand)
                     : "memory");
    }
}

// Keeps an object on the stack, so that its fields take registers only while they are used.
template <class T> FARPUT_DEVICE void keep_in_memory(T& object) {
    asm volatile("" ::"l"(&object) : "memory");
}

FARPUT_DEVICE void copy_bits(void* to, const void* from, u64 bytes) { memcpy(to, from, bytes); }

// The number of the lowest bit that is set. One must be.
FARPUT_DEVICE u32 lowest_bit(u32 bits) { return __ffs(static_cast<int>(bits)) - 1; }

FARPUT_DEVICE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

FARPUT_DEVICE unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

FARPUT_DEVICE u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Gives way to other threads for about this long.
FARPUT_DEVICE void sleep_ns(u32 nanoseconds) { __nanosleep(nanoseconds); }

// Spins for a time that is too short for `sleep_ns`, which may oversleep by its whole length.
FARPUT_DEVICE void spin_cycles(u32 cycles) {
    const u32 start = static_cast<u32>(clock());
    while (static_cast<u32>(clock()) - start < cycles) {
    }
}

// A spinning lane can starve the rest of its warp, and one of those lanes may hold the ring entry
// that it is waiting for. A short sleep lets them run.
FARPUT_DEVICE void between_polls(u32 polls) {
    if (polls > 2) {
        sleep_ns(32);
    }
}

// How often a wait on device memory polls in line, before it starts its clock.
constexpr u32 QUICK_POLLS = 128;

// Whether the library can place device heaps at even distances.
constexpr bool SPACED_HEAPS = true;

// Some lanes of one warp, acting together.
struct Lanes {
    u32 mask;

    // The lanes that are converged with this thread and pass the same key.
    static FARPUT_DEVICE Lanes with(u64 key) {
        const Lanes here{__activemask()};
        return here.is_one() ? here : Lanes{__match_any_sync(here.mask, key)};
    }

    // Whether this lane is alone, in which case it can skip the slow warp-wide instructions.
    FARPUT_DEVICE bool is_one() const { return (mask & (mask - 1)) == 0; }

    // Calls `body` with the lanes that pass the same key. Lanes with other keys cannot block it.
    template <class Body> static FARPUT_DEVICE auto together(u64 key, Body body) {
        return body(with(key));
    }

    // Whether `holds` is true for this lane, or for any lane that runs in lockstep with it.
    static FARPUT_DEVICE bool any(bool holds) { return holds; }

    // All lanes of this thread's warp.
    static FARPUT_DEVICE Lanes all() {
        const u32 count = block_size() - (thread_in_block() & ~31U);
        return {count >= 32 ? ~0U : (1U << count) - 1};
    }

    FARPUT_DEVICE u32 rank() const {
        u32 below;
        asm("mov.u32 %0, %%lanemask_lt;" : "=r"(below));
        return __popc(mask & below);
    }

    FARPUT_DEVICE u32 size() const { return __popc(mask); }
    FARPUT_DEVICE void sync() const { __syncwarp(mask); }

    // Whether `holds` is true for any of these lanes.
    FARPUT_DEVICE bool vote(bool holds) const { return __any_sync(mask, holds ? 1 : 0) != 0; }

    // The value of the lane with rank 0.
    FARPUT_DEVICE u64 share(u64 value) const {
        return is_one() ? value : __shfl_sync(mask, value, __ffs(static_cast<int>(mask)) - 1);
    }
};

} // namespace farput::detail
