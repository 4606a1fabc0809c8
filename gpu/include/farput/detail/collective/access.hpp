// What the collectives need of a GPU beyond platform.hpp: 16-byte accesses, and overlapping
// launches. A 16-byte vector is never assumed to be atomic, but each of its two words is.
#pragma once

#include <farput/detail/platform.hpp>

#if !defined(__CUDACC__) && !defined(__HIP__)
#include <atomic>
#endif

namespace farput::detail::collective {

// Copied word by word, because CUDA 13.0's optimiser can loop for ever on a whole-struct copy.
struct Vector {
    u64 low, high;

    FARPUT_DEVICE Vector(u64 low = 0, u64 high = 0) : low(low), high(high) {}
    FARPUT_DEVICE Vector(const Vector& other) : low(other.low), high(other.high) {}
    FARPUT_DEVICE Vector& operator=(const Vector& other) {
        low = other.low;
        high = other.high;
        return *this;
    }
};

// Whether data will be used again soon. The workspace stays in the cache only if the caller's
// arrays, which are touched only once, are evicted first.
enum class Reuse { Soon, Never };

template <class T> FARPUT_DEVICE T* pointer(u64 address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the host passes addresses as numbers.
    return global(reinterpret_cast<T*>(address));
}

#if defined(__CUDACC__) || defined(__HIP__)

#define FARPUT_BLOCK_SHARED __shared__
#define FARPUT_UNROLLED _Pragma("unroll")

#if defined(__HIP__)

#define FARPUT_GRID_CONSTANT

template <Reuse> FARPUT_DEVICE Vector load(u64 address) {
    const Wide wide = *pointer<Wide>(address);
    return {u64{wide.y} << 32 | wide.x, u64{wide.w} << 32 | wide.z};
}
template <Reuse> FARPUT_DEVICE void store(u64 address, const Vector& value) {
    *pointer<Wide>(address) =
        Wide{static_cast<u32>(value.low), static_cast<u32>(value.low >> 32),
             static_cast<u32>(value.high), static_cast<u32>(value.high >> 32)};
}

FARPUT_DEVICE Vector load_packet(u64 address) {
    return {__hip_atomic_load(pointer<u64>(address), __ATOMIC_RELAXED, SYSTEM_SCOPE),
            __hip_atomic_load(pointer<u64>(address + 8), __ATOMIC_RELAXED, SYSTEM_SCOPE)};
}
FARPUT_DEVICE void store_packet(u64 address, const Vector& value) {
    store_host<8>(pointer<u64>(address), value.low);
    store_host<8>(pointer<u64>(address + 8), value.high);
}

FARPUT_DEVICE void release(u64 address, u64 value, bool /*is_on_one_gpu*/) {
    __hip_atomic_store(pointer<u64>(address), value, __ATOMIC_RELEASE, SYSTEM_SCOPE);
}

#else

// Lets a kernel take the address of a parameter without copying it.
#define FARPUT_GRID_CONSTANT __grid_constant__

// Loads each word as two halves and rejoins them, which also avoids CUDA 13.0's optimiser loop.
#define FARPUT_LOAD_VECTOR(how)                                                                    \
    u32 a, b, c, d;                                                                                \
    asm volatile("{ .reg .b64 l, h; " how ".v2.u64 {l, h}, [%4]; "                                 \
                 "mov.b64 {%0, %1}, l; mov.b64 {%2, %3}, h; }"                                     \
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)                                              \
                 : "l"(address)                                                                    \
                 : "memory");                                                                      \
    return { u64{b} << 32 | a, u64{d} << 32 | c }

template <Reuse When> FARPUT_DEVICE Vector load(u64 address) {
    if constexpr (When == Reuse::Never) {
        FARPUT_LOAD_VECTOR("ld.global.cs");
    } else {
        FARPUT_LOAD_VECTOR("ld.global");
    }
}

template <Reuse When> FARPUT_DEVICE void store(u64 address, const Vector& value) {
    if constexpr (When == Reuse::Never) {
        asm volatile("st.global.cs.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(value.low),
                     "l"(value.high)
                     : "memory");
    } else {
        asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(value.low),
                     "l"(value.high)
                     : "memory");
    }
}

// A packet is read while another GPU may be writing it.
FARPUT_DEVICE Vector load_packet(u64 address) { FARPUT_LOAD_VECTOR("ld.relaxed.sys.global"); }
#undef FARPUT_LOAD_VECTOR

FARPUT_DEVICE void store_packet(u64 address, const Vector& value) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(value.low),
                 "l"(value.high)
                 : "memory");
}

// A release store: its readers see it after this thread's earlier accesses, and after those that
// it has synchronised with. Ordering those for the CPU and other GPUs too takes twice as long.
FARPUT_DEVICE void release(u64 address, u64 value, bool is_on_one_gpu) {
    if (is_on_one_gpu) {
        asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
    } else {
        asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
    }
}

#endif

// The 16 bytes at any address, cut out of the aligned vectors that hold them.
FARPUT_DEVICE Vector load_unaligned(u64 address) {
    const Vector first = load<Reuse::Soon>(address & ~15ULL);
    const Vector second = load<Reuse::Soon>((address + 15) & ~15ULL);
    const bool late = (address & 8) != 0;
    const u64 a = late ? first.high : first.low;
    const u64 b = late ? second.low : first.high;
    const u64 c = late ? second.high : second.low;
    const u32 bits = 8 * (static_cast<u32>(address) & 7);
    return {a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits)};
}

#else

#define FARPUT_BLOCK_SHARED
#define FARPUT_UNROLLED

// A test may set this, to count the bytes that each thread moves and where.
inline std::atomic<void (*)(u64 address, bool writes)> on_access{nullptr};

inline void note_access(u64 address, bool writes) {
    if (const auto count = on_access.load(std::memory_order_relaxed); count != nullptr) {
        count(address, writes);
    }
}

inline Vector load_unaligned(u64 address) {
    note_access(address, false);
    u64 words[2];
    copy_bits(words, pointer<char>(address), sizeof words);
    return {words[0], words[1]};
}
template <Reuse> Vector load(u64 address) { return load_unaligned(address); }

// A GPU would fault on an unaligned vector, so the tests must too.
template <Reuse> void store(u64 address, const Vector& value) {
    if (address % sizeof value != 0) {
        __builtin_trap();
    }
    note_access(address, true);
    const u64 words[2] = {value.low, value.high};
    copy_bits(pointer<char>(address), words, sizeof words);
}

inline Vector load_packet(u64 address) {
    return {acquire_host<8>(pointer<u64>(address)), acquire_host<8>(pointer<u64>(address + 8))};
}
inline void store_packet(u64 address, const Vector& value) {
    note_access(address, true);
    store_host<8>(pointer<u64>(address), value.low);
    store_host<8>(pointer<u64>(address + 8), value.high);
}

inline void release(u64 address, u64 value, bool /*is_on_one_gpu*/) {
    store_host<8>(pointer<u64>(address), value);
}

#endif

// From compute capability 9.0 a kernel may be launched while the one before it on its stream still
// runs. It must call `await_previous_kernel` before it touches what that one may use.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
FARPUT_DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
FARPUT_DEVICE void let_next_kernel_launch(u64 wanted) {
    if (wanted != 0) {
        asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
    }
}
#else
FARPUT_DEVICE void await_previous_kernel() {}
FARPUT_DEVICE void let_next_kernel_launch(u64 /*wanted*/) {}
#endif

// Drops an aligned line of device memory from the cache, so that it is never written back. It
// counts as a store of garbage.
constexpr u32 LINE_BYTES = 128;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
FARPUT_DEVICE void discard(u64 line) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}
#elif defined(__CUDACC__) || defined(__HIP__)
FARPUT_DEVICE void discard(u64 /*line*/) {}
#else
// The garbage shows a test if the line was still needed.
inline void discard(u64 line) { std::memset(pointer<char>(line), 0xd1, LINE_BYTES); }
#endif

// Two floats as `bfloat16`s, rounded to nearest. Every NaN becomes the same one, as in hardware.
FARPUT_DEVICE u32 pack_bfloat16(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto rounded = [](float value) {
        u32 bits = 0;
        copy_bits(&bits, &value, sizeof bits);
        return (bits & 0x7fffffffU) > 0x7f800000U ? 0x7fffU
                                                  : (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
#endif
}

template <class T> FARPUT_DEVICE T smaller(T one, T other) { return one < other ? one : other; }
template <class T> FARPUT_DEVICE T larger(T one, T other) { return one < other ? other : one; }

// How much of a run of `most` bytes that begins at `start` lies within the first `bytes`.
FARPUT_DEVICE u64 clip(u64 start, u64 most, u64 bytes) {
    return start < bytes ? smaller(most, bytes - start) : 0;
}

} // namespace farput::detail::collective
