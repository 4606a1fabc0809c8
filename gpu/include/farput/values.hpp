// The values that calls carry, and how they compare and combine.
#pragma once

#include "status.hpp"

// The vendors' own 16-bit types, which reduce as `Half` and `Bfloat16` do.
// NOLINTBEGIN(bugprone-reserved-identifier)
#if defined(__HIP__)
struct __half;
struct __hip_bfloat16;
struct hip_bfloat16;
#elif defined(__CUDACC__)
struct __half;
struct __nv_bfloat16;
#endif
// NOLINTEND(bugprone-reserved-identifier)

namespace farput {

// `Compare`, `SignalOp` and `Reduction` are generated, in detail/layout.hpp. A comparison reads as
// `variable OP value`. The reductions `And`, `Or` and `Xor` are for integers.

// What `wait_until_any` and `test_any` return when they found no variable.
constexpr u64 NO_INDEX = ~0ULL;

namespace detail {

// Keeps an argument out of deduction, so that `p(pointer, 1, pe)` works for any pointer.
template <class T> struct Identity { using Type = T; };
template <class T> using Same = typename Identity<T>::Type;

template <class T> FARPUT_DEVICE T* at(u64 address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the host gives addresses as numbers
    return reinterpret_cast<T*>(address);
}

FARPUT_DEVICE u64 address_of(const void* pointer) { return reinterpret_cast<u64>(pointer); }

// `&&` without its branches.
template <class... Truths> FARPUT_DEVICE bool all_of(Truths... truths) { return (... & truths); }

template <class T> constexpr bool IS_FLOAT = static_cast<T>(0.5) != 0;

template <class T>
constexpr bool IS_SCALAR = sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8;

template <class T> FARPUT_DEVICE u64 to_word(T value) {
    static_assert(IS_SCALAR<T>, "a scalar has 1, 2, 4 or 8 bytes");
    u64 word = 0;
    copy_bits(&word, &value, sizeof value);
    return word;
}

template <class T> FARPUT_DEVICE T from_bits(u64 word) {
    static_assert(IS_SCALAR<T>, "a scalar has 1, 2, 4 or 8 bytes");
    T value{};
    copy_bits(&value, &word, sizeof value);
    return value;
}

template <class T> FARPUT_DEVICE Result<T> from_word(Result<u64> word) {
    return {from_bits<T>(word.value), word.status};
}

template <class T> FARPUT_DEVICE bool holds(T variable, Compare compare, T value) {
    switch (compare) {
    case Compare::Eq: return variable == value;
    case Compare::Ne: return variable != value;
    case Compare::Gt: return variable > value;
    case Compare::Ge: return variable >= value;
    case Compare::Lt: return variable < value;
    default: return variable <= value;
    }
}

} // namespace detail

// IEEE's 16-bit float, for kernels that include no vendor's header. `of` rounds to nearest.
struct Half {
    unsigned short bits;

    static FARPUT_DEVICE Half of(float value) { return {detail::float_to_half(value)}; }
    FARPUT_DEVICE float value() const { return detail::half_to_float(bits); }
};

// The bfloat16 format, which is the upper half of a float. `of` rounds to nearest.
struct Bfloat16 {
    unsigned short bits;

    static FARPUT_DEVICE Bfloat16 of(float value) {
        const u32 all = static_cast<u32>(detail::to_word(value));
        const bool is_nan = (all & 0x7fffffffU) > 0x7f800000U;
        const u32 rounded = is_nan ? all | 0x400000U : all + 0x7fffU + (all >> 16 & 1);
        return {static_cast<unsigned short>(rounded >> 16)};
    }
    FARPUT_DEVICE float value() const {
        return detail::from_bits<float>(static_cast<u64>(bits) << 16);
    }
};

} // namespace farput
