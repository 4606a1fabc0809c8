// CPU threads standing in for a kernel, under GCC or Clang. Each is a block of one thread.
// platform_cuda.hpp says what each function is for.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <thread>
#include <type_traits>

#include "layout.hpp"

#define FARPUT_DEVICE inline
#define FARPUT_OUTLINED inline __attribute__((noinline))
#define FARPUT_ROLLED

namespace farput::detail {

inline u64 load_device(const u64* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
inline u64 load_cached(const u64* word) { return load_device(word); }
template <class T> T* global(T* address) { return address; }
inline u64 acquire_device(const u64* word) { return load_device(word); }
inline void store_device(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline u64 add_device(u64* word, u64 value) {
    return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL);
}
inline u64 or_device(u64* word, u64 value) {
    return __atomic_fetch_or(word, value, __ATOMIC_ACQ_REL);
}

// Replaces a word with what `change` makes of it, and returns the old value.
template <class Word, class Change> Word update(Word* word, Change change) {
    Word old = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(word, &old, change(old), true, __ATOMIC_ACQ_REL,
                                        __ATOMIC_RELAXED)) {
    }
    return old;
}

inline void raise_device(u64* word, u64 value) {
    update(word, [=](u64 old) { return old < value ? value : old; });
}

template <unsigned Bytes> u64 acquire_host(const void* address) {
    return __atomic_load_n(static_cast<const Unsigned<Bytes>*>(address), __ATOMIC_ACQUIRE);
}

template <unsigned Bytes> u64 load_host(const void* address) {
    return acquire_host<Bytes>(address);
}

template <unsigned Bytes> void store_host(void* address, u64 value) {
    __atomic_store_n(static_cast<Unsigned<Bytes>*>(address), static_cast<Unsigned<Bytes>>(value),
                     __ATOMIC_RELEASE);
}

template <unsigned Bytes> void store_host_if(bool wanted, void* address, u64 value) {
    if (wanted) {
        store_host<Bytes>(address, value);
    }
}

inline u64 opaque(u64 value) { return value; }

inline void store_pair(u64* pair, u64 first, u64 second) {
    store_host<8>(pair, first);
    store_host<8>(pair + 1, second);
}

inline void acquire_pair(const u64* pair, u64& first, u64& second) {
    first = acquire_host<8>(pair);
    second = acquire_host<8>(pair + 1);
}

inline void load_pair(const u64* pair, u64& first, u64& second) {
    acquire_pair(pair, first, second);
}

inline void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void fence_device() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

constexpr u32 CREW_LANES = 1;

struct alignas(16) Wide {
    u64 words[2];
};

template <class T> T load_fresh(const T* address) { return *address; }

template <class T> void keep_in_memory(T& /*object*/) {}

inline void copy_bits(void* to, const void* from, u64 bytes) { std::memcpy(to, from, bytes); }

template <u64 Op, class Word> Word atomic_direct(Word* word, Word operand, Word comparand) {
    return update(word, [=](Word old) -> Word {
        std::conditional_t<sizeof(Word) == 4, float, double> terms[2];
        switch (Op) {
        case ATOMIC_SWAP: return operand;
        case ATOMIC_COMPARE_SWAP: return old == comparand ? operand : old;
        case ATOMIC_ADD: return old + operand;
        case ATOMIC_AND: return old & operand;
        case ATOMIC_OR: return old | operand;
        case ATOMIC_XOR: return old ^ operand;
        case ATOMIC_FLOAT_ADD:
            copy_bits(&terms[0], &old, sizeof old);
            copy_bits(&terms[1], &operand, sizeof old);
            terms[0] += terms[1];
            copy_bits(&old, &terms[0], sizeof old);
            return old;
        default: return old;
        }
    });
}

template <class Word> void add_direct(Word* word, Word operand) {
    atomic_direct<ATOMIC_ADD>(word, operand, Word{});
}

inline u32 lowest_bit(u32 bits) { return __builtin_ctz(bits); }

inline float half_to_float(unsigned short bits) {
    const int exponent = bits >> 10 & 31;
    const int mantissa = (bits & 1023) + (exponent == 0 ? 0 : 1024);
    const float finite = std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - 25);
    const float size = exponent < 31 ? finite : mantissa == 1024 ? INFINITY : NAN;
    return (bits & 0x8000) == 0 ? size : -size;
}

inline unsigned short float_to_half(float value) {
    if (std::isnan(value)) {
        return 0x7fff;
    }
    // Larger values are clamped to 65536, which encodes as infinity.
    const float size = std::min(std::fabs(value), 65536.0F);
    const int exponent = std::max(std::ilogb(size), -14);
    const long bits = ((exponent + 14L) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
    return static_cast<unsigned short>(bits | (std::signbit(value) ? 0x8000 : 0));
}

inline u64 now_ns() {
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now().time_since_epoch();
    return static_cast<u64>(time.count());
}

inline void sleep_ns(u32 /*nanoseconds*/) { std::this_thread::yield(); }
inline void spin_cycles(u32 /*cycles*/) {}

// Yields, because the proxy may be waiting to run on this core.
inline void between_polls(u32 /*polls*/) { std::this_thread::yield(); }

// Threads are numbered in the order of their first call, unless they set this themselves.
inline u32& block_number() {
    static u64 threads = 0;
    thread_local u32 number = static_cast<u32>(add_device(&threads, 1));
    return number;
}

inline u32 block_size() { return 1; }
inline u32 thread_in_block() { return 0; }
inline void sync_block() {}
inline bool any_in_block(bool holds) { return holds; }
inline u64 share_in_synced_block(u64 value) { return value; }
inline u64 share_in_block(u64 value) { return value; }

constexpr u32 QUICK_POLLS = 2;
constexpr bool SPACED_HEAPS = true;

struct Lanes {
    static Lanes with(u64 /*key*/) { return {}; }
    template <class Body> static auto together(u64 /*key*/, Body body) { return body(Lanes{}); }
    static bool any(bool holds) { return holds; }
    static Lanes all() { return {}; }
    u32 rank() const { return 0; }
    u32 size() const { return 1; }
    void sync() const {}
    bool vote(bool holds) const { return holds; }
    u64 share(u64 value) const { return value; }
};

} // namespace farput::detail
