// The arithmetic of reductions, on 8 bytes of elements at a time.
#pragma once

#include <farput/detail/collective/access.hpp>
#include <farput/values.hpp>

namespace farput::detail::collective {

// Signed integers share the code of unsigned ones. Only comparisons differ, and flipping the sign
// bit makes an unsigned comparison give the signed order.
struct Operator {
    ElementType element;
    Reduction reduction;

    template <class T> FARPUT_DEVICE T sign_bit() const {
        const bool is_signed = element >= ElementType::I8 && element <= ElementType::I64;
        return is_signed ? static_cast<T>(1ULL << (8 * sizeof(T) - 1)) : 0;
    }
};

template <class T, u32 Count, class Apply>
FARPUT_DEVICE void each(T (&totals)[Count], const T (&values)[Count], Apply apply) {
    FARPUT_UNROLLED
    for (u32 nth = 0; nth < Count; ++nth) {
        totals[nth] = static_cast<T>(apply(totals[nth], values[nth]));
    }
}

// Sets each of `totals` to itself combined with the same element of `values`. The operator is
// chosen once.
template <class T, u32 Count>
FARPUT_DEVICE void combine(T (&totals)[Count], const T (&values)[Count], const Operator& how) {
    const bool is_max = how.reduction == Reduction::Max;
    if (how.reduction == Reduction::Sum) {
        each(totals, values, [](T a, T b) { return a + b; });
    } else if (how.reduction == Reduction::Product) {
        // `1U` stops narrow integers from being promoted to `int`, whose overflow is undefined.
        each(totals, values, [](T a, T b) { return 1U * a * b; });
    } else if constexpr (IS_FLOAT<T>) {
        // NaNs are ignored unless all values are NaN, as on the host.
        each(totals, values, [=](T a, T b) { return a != a || (is_max ? b > a : b < a) ? b : a; });
    } else if (is_max || how.reduction == Reduction::Min) {
        const T flip = static_cast<T>(is_max ? how.sign_bit<T>() : ~how.sign_bit<T>());
        each(totals, values, [=](T a, T b) { return (b ^ flip) > (a ^ flip) ? b : a; });
    }
}

// The running total of `Words` words that hold elements of type `T`.
template <class T, u32 Words> struct Total {
    u64 words[Words];

    FARPUT_DEVICE void start(const u64 (&first)[Words]) { copy_bits(words, first, sizeof words); }

    FARPUT_DEVICE void add(const u64 (&next)[Words], const Operator& how) {
        if (!IS_FLOAT<T> && how.reduction >= Reduction::And) {
            FARPUT_UNROLLED
            for (u32 nth = 0; nth < Words; ++nth) {
                words[nth] = how.reduction == Reduction::And  ? words[nth] & next[nth]
                             : how.reduction == Reduction::Or ? words[nth] | next[nth]
                                                              : words[nth] ^ next[nth];
            }
            return;
        }
        FARPUT_UNROLLED
        for (u32 nth = 0; nth < Words; ++nth) {
            T totals[8 / sizeof(T)];
            T values[8 / sizeof(T)];
            copy_bits(totals, &words[nth], 8);
            copy_bits(values, &next[nth], 8);
            combine(totals, values, how);
            copy_bits(&words[nth], totals, 8);
        }
    }

    FARPUT_DEVICE u64 word(u32 nth) const { return words[nth]; }
};

// 16-bit floats are combined as floats, and rounded once at the end.
template <bool IsHalf, u32 Words> struct WideTotal {
    float totals[4 * Words];

    static FARPUT_DEVICE void widen(float (&to)[4 * Words], const u64 (&words)[Words]) {
        FARPUT_UNROLLED
        for (u32 nth = 0; nth < 4 * Words; ++nth) {
            const auto pair = static_cast<u32>(words[nth / 4] >> (nth / 2 % 2 * 32));
            to[nth] = IsHalf ? half_to_float(static_cast<unsigned short>(pair >> (nth % 2 * 16)))
                             : from_bits<float>(nth % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
        }
    }

    FARPUT_DEVICE void start(const u64 (&first)[Words]) { widen(totals, first); }

    FARPUT_DEVICE void add(const u64 (&next)[Words], const Operator& how) {
        float values[4 * Words];
        widen(values, next);
        combine(totals, values, how);
    }

    FARPUT_DEVICE u64 pair(u32 first) const {
        return IsHalf ? float_to_half(totals[first]) | u32{float_to_half(totals[first + 1])} << 16
                      : pack_bfloat16(totals[first], totals[first + 1]);
    }

    FARPUT_DEVICE u64 word(u32 nth) const { return pair(4 * nth) | pair(4 * nth + 2) << 32; }
};

template <u32 Words> struct Total<Half, Words> : WideTotal<true, Words> {};
template <u32 Words> struct Total<Bfloat16, Words> : WideTotal<false, Words> {};

template <class T> constexpr bool IS_FLOAT16 = false;
template <> inline constexpr bool IS_FLOAT16<Half> = true;
template <> inline constexpr bool IS_FLOAT16<Bfloat16> = true;

// Calls `Job<T>::run` with the type whose code reduces `element`.
template <template <class> class Job, class... Arguments>
FARPUT_DEVICE void with_type(ElementType element, const Arguments&... arguments) {
    // The commonest type is tested first, which avoids the switch's indirect jump.
    if (element == ElementType::Bfloat16) {
        return Job<Bfloat16>::run(arguments...);
    }
    switch (element) {
    case ElementType::Half: return Job<Half>::run(arguments...);
    case ElementType::F32: return Job<float>::run(arguments...);
    case ElementType::F64: return Job<double>::run(arguments...);
    case ElementType::U8:
    case ElementType::I8: return Job<Unsigned<1>>::run(arguments...);
    case ElementType::U16:
    case ElementType::I16: return Job<Unsigned<2>>::run(arguments...);
    case ElementType::U32:
    case ElementType::I32: return Job<u32>::run(arguments...);
    default: return Job<u64>::run(arguments...);
    }
}

template <class T> struct VectorReduction {
    static FARPUT_DEVICE void run(Vector* result, const Vector& first, const Vector& second,
                                  const Operator& how) {
        Total<T, 2> total;
        total.start({first.low, first.high});
        total.add({second.low, second.high}, how);
        *result = {total.word(0), total.word(1)};
    }
};

FARPUT_DEVICE Vector reduce_two(const Vector& first, const Vector& second, const Operator& how) {
    Vector result;
    with_type<VectorReduction>(how.element, &result, first, second, how);
    return result;
}

template <class T> struct RowReduction {
    static FARPUT_DEVICE void run(u64* tile, u32 rows, u32 words, const Operator& how) {
        FARPUT_ROLLED
        for (u32 nth = thread_in_block(); nth < words; nth += block_size()) {
            Total<T, 1> total;
            total.start({tile[nth]});
            FARPUT_ROLLED
            for (u32 row = 1; row < rows; ++row) {
                total.add({tile[nth + row * words]}, how);
            }
            tile[nth] = total.word(0);
        }
    }
};

// Reduces `rows` rows of `words` words each into the first row. All threads of the block take part,
// and `tile` is in shared memory.
FARPUT_DEVICE void reduce_rows(u64* tile, u32 rows, u32 words, const Operator& how) {
    with_type<RowReduction>(how.element, tile, rows, words, how);
}

} // namespace farput::detail::collective
