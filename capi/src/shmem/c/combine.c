/* The reductions of the types that Rust lacks, for types.rs. */
#include "define.h"

#define COMBINE(N, T, name, result)                                                                \
    void farputi_combine##N##name(T* restrict totals, const T* restrict others, size_t count) {    \
        for (size_t i = 0; i < count; i++) {                                                       \
            T total = totals[i], other = others[i];                                                \
            totals[i] = result;                                                                    \
        }                                                                                          \
    }

FARPUT_COMPLEX(COMBINE, _sum, total + other)
FARPUT_COMPLEX(COMBINE, _prod, (total * other))
FARPUT_LONG_DOUBLE(COMBINE, _sum, total + other)
FARPUT_LONG_DOUBLE(COMBINE, _prod, (total * other))
/* As for the other floats, a NaN is passed over unless all are. */
FARPUT_LONG_DOUBLE(COMBINE, _min, other < total || __builtin_isnan(total) ? other : total)
FARPUT_LONG_DOUBLE(COMBINE, _max, other > total || __builtin_isnan(total) ? other : total)
