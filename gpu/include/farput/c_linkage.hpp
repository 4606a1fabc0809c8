// The device API as functions with C linkage, for kernels in other languages. The crate
// `farput-kernel` declares them for Rust.
//
// This file defines them, so exactly one translation unit of a program includes it. Each function
// is called by one thread, and names symmetric memory by its address as a number. Each first copies
// the context, so that the fences inside the call do not make it load the fields again.
#pragma once

#include "device.hpp"

#if defined(__CUDACC__) || defined(__HIP__)
#define FARPUT_C_FUNCTION extern "C" __device__ __attribute__((used))
#else
#define FARPUT_C_FUNCTION extern "C"
#endif

// NOLINTBEGIN(misc-definitions-in-headers)
namespace farput::detail {

FARPUT_DEVICE Status unpack(Result<u64> result, u64* value) {
    *value = result.value;
    return result.status;
}

// The atomic fetches only if `old` is not null.
template <u64 Op, class Word>
FARPUT_DEVICE Status atomic_of(const Handle& handle, u64 on, u64 operand, u64 comparand, u64* old,
                               int pe) {
    const Word* word = at<Word>(on);
    const auto first = static_cast<Word>(operand);
    const auto second = static_cast<Word>(comparand);
    return old != nullptr
               ? unpack(atomic<DefaultPath, Op, true>(handle, word, first, second, pe), old)
               : atomic<DefaultPath, Op, false>(handle, word, first, second, pe).status;
}

template <class Word, class... Arguments>
FARPUT_DEVICE Status atomic_by_number(u32 op, const Handle& handle, Arguments... arguments) {
    switch (op) {
    case ATOMIC_SWAP: return atomic_of<ATOMIC_SWAP, Word>(handle, arguments...);
    case ATOMIC_COMPARE_SWAP: return atomic_of<ATOMIC_COMPARE_SWAP, Word>(handle, arguments...);
    case ATOMIC_ADD: return atomic_of<ATOMIC_ADD, Word>(handle, arguments...);
    case ATOMIC_AND: return atomic_of<ATOMIC_AND, Word>(handle, arguments...);
    case ATOMIC_OR: return atomic_of<ATOMIC_OR, Word>(handle, arguments...);
    case ATOMIC_XOR: return atomic_of<ATOMIC_XOR, Word>(handle, arguments...);
    case ATOMIC_FLOAT_ADD: return atomic_of<ATOMIC_FLOAT_ADD, Word>(handle, arguments...);
    default: return atomic_of<ATOMIC_FETCH, Word>(handle, arguments...);
    }
}

template <class Word>
FARPUT_DEVICE Status load_as(const Context& own, u64 from, u64* value, int pe) {
    const Result<Word> result = own.g(at<Word>(from), pe);
    return unpack({result.value, result.status}, value);
}

template <class T>
FARPUT_DEVICE Status wait_on(const Context& own, u64 variable, Compare compare, u64 value,
                             u64* seen) {
    const Result<T> result = own.wait_until(at<T>(variable), compare, from_bits<T>(value));
    return unpack({to_word(result.value), result.status}, seen);
}

FARPUT_C_FUNCTION int farput_kernel_pe(const Context* context) { return context->pe(); }

FARPUT_C_FUNCTION int farput_kernel_size(const Context* context) { return context->size(); }

FARPUT_C_FUNCTION void farput_kernel_limit(Context* context, u64 nanoseconds) {
    *context = context->within(nanoseconds);
}

FARPUT_C_FUNCTION Status farput_kernel_store(const Context* context, u64 to, u32 bytes, u64 value,
                                             int pe) {
    const Context own = *context;
    switch (bytes) {
    case 1: return own.p(at<Unsigned<1>>(to), from_bits<Unsigned<1>>(value), pe);
    case 2: return own.p(at<Unsigned<2>>(to), from_bits<Unsigned<2>>(value), pe);
    case 4: return own.p(at<u32>(to), from_bits<u32>(value), pe);
    default: return own.p(at<u64>(to), value, pe);
    }
}

FARPUT_C_FUNCTION Status farput_kernel_load(const Context* context, u64 from, u32 bytes, u64* value,
                                            int pe) {
    const Context own = *context;
    switch (bytes) {
    case 1: return load_as<Unsigned<1>>(own, from, value, pe);
    case 2: return load_as<Unsigned<2>>(own, from, value, pe);
    case 4: return load_as<u32>(own, from, value, pe);
    default: return load_as<u64>(own, from, value, pe);
    }
}

FARPUT_C_FUNCTION Status farput_kernel_put(const Context* context, u64 to, const void* from,
                                           u64 bytes, u32 blocks, int pe) {
    const Context own = *context;
    return blocks != 0 ? own.put(at<void>(to), from, bytes, pe)
                       : own.put_nbi(at<void>(to), from, bytes, pe);
}

FARPUT_C_FUNCTION Status farput_kernel_get(const Context* context, void* into, u64 from, u64 bytes,
                                           u32 blocks, int pe) {
    const Context own = *context;
    return blocks != 0 ? own.get(into, at<void>(from), bytes, pe)
                       : own.get_nbi(into, at<void>(from), bytes, pe);
}

FARPUT_C_FUNCTION Status farput_kernel_put_signal(const Context* context, u64 to, const void* from,
                                                  u64 bytes, u64 signal, SignalOp op, u64 value,
                                                  int pe) {
    const Context own = *context;
    return own.put_signal(at<void>(to), from, bytes, at<u64>(signal), op, value, pe);
}

FARPUT_C_FUNCTION Status farput_kernel_signal(const Context* context, u64 signal, SignalOp op,
                                              u64 value, int pe) {
    const Context own = *context;
    return own.signal(at<u64>(signal), op, value, pe);
}

// `op` is one of the `ATOMIC_` constants, on 4 or 8 `bytes`. `old` may be null.
FARPUT_C_FUNCTION Status farput_kernel_atomic(const Context* context, u64 on, u32 bytes, u32 op,
                                              u64 operand, u64 comparand, u64* old, int pe) {
    const Handle handle = context->detail_handle();
    return bytes == 4 ? atomic_by_number<u32>(op, handle, on, operand, comparand, old, pe)
                      : atomic_by_number<u64>(op, handle, on, operand, comparand, old, pe);
}

// The variable is an integer of 4 or 8 `bytes`.
FARPUT_C_FUNCTION Status farput_kernel_wait_until(const Context* context, u64 variable, u32 bytes,
                                                  u32 is_signed, Compare compare, u64 value,
                                                  u64* seen) {
    const Context own = *context;
    if (bytes == 4) {
        return is_signed != 0 ? wait_on<int>(own, variable, compare, value, seen)
                              : wait_on<u32>(own, variable, compare, value, seen);
    }
    return is_signed != 0 ? wait_on<long long>(own, variable, compare, value, seen)
                          : wait_on<u64>(own, variable, compare, value, seen);
}

FARPUT_C_FUNCTION Status farput_kernel_fence(const Context* context) {
    const Context own = *context;
    return own.fence();
}

FARPUT_C_FUNCTION Status farput_kernel_quiet(const Context* context) {
    const Context own = *context;
    return own.quiet();
}

FARPUT_C_FUNCTION Status farput_kernel_barrier(const Context* context) {
    return BasicTeam<DefaultPath>(*context).barrier();
}

} // namespace farput::detail
// NOLINTEND(misc-definitions-in-headers)
