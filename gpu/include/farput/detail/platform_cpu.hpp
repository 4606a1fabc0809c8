// CPU threads standing in for a kernel, under GCC or Clang. Each is a block of one thread.
// platform_cuda.hpp says what each function is for.
#pragma once

#include <chrono>
#include <cstring>
#include <thread>
#include <type_traits>

#include "layout.hpp"

#define FARPUT_DEVICE inline
#define FARPUT_OUTLINED inline

namespace farput::detail {

inline u64 load_device(const u64* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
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

template <unsigned Bytes>
using Unsigned = std::conditional_t<
    Bytes == 8, u64,
    std::conditional_t<Bytes == 4, u32,
                       std::conditional_t<Bytes == 2, unsigned short, unsigned char>>>;

template <unsigned Bytes> u64 acquire_host(const void* address) {
    return __atomic_load_n(static_cast<const Unsigned<Bytes>*>(address), __ATOMIC_ACQUIRE);
}

template <unsigned Bytes> void store_host(void* address, u64 value) {
    __atomic_store_n(static_cast<Unsigned<Bytes>*>(address), static_cast<Unsigned<Bytes>>(value),
                     __ATOMIC_RELEASE);
}

inline void store_pair(u64* pair, u64 first, u64 second) {
    store_host<8>(pair, first);
    store_host<8>(pair + 1, second);
}

inline void acquire_pair(const u64* pair, u64& first, u64& second) {
    first = acquire_host<8>(pair);
    second = acquire_host<8>(pair + 1);
}

inline void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void fence_device() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

struct alignas(16) Wide {
    u64 words[2];
};

template <class T> T load_fresh(const T* address) { return *address; }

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

inline u64 now_ns() {
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now().time_since_epoch();
    return static_cast<u64>(time.count());
}

inline void nap(u32 /*nanoseconds*/) { std::this_thread::yield(); }
inline void linger(u32 /*cycles*/) {}

// The proxy may need this very core.
inline void between_polls(u32 /*polls*/) { std::this_thread::yield(); }

inline u32 block_number() {
    static u64 threads = 0;
    thread_local const u32 number = static_cast<u32>(add_device(&threads, 1));
    return number;
}

inline u32 block_size() { return 1; }
inline u32 thread_in_block() { return 0; }
inline void sync_block() {}
inline u64 share_in_block(u64 value) { return value; }

// A test may have CPU threads take the paths of lanes in lockstep.
#ifdef FARPUT_LOCKSTEP
constexpr bool LOCKSTEP = true;
#else
constexpr bool LOCKSTEP = false;
#endif

struct Lanes {
    static Lanes with(u64 /*key*/) { return {}; }
    template <class Body> static auto together(u64 /*key*/, Body body) { return body(Lanes{}); }
    static bool any(bool holds) { return holds; }
    static Lanes all() { return {}; }
    u32 rank() const { return 0; }
    u32 size() const { return 1; }
    void sync() const {}
    u64 share(u64 value) const { return value; }
};

} // namespace farput::detail
