/* How OpenSHMEM's functions are defined. Each erases its type and calls a `farputi_` function of
 * the Rust modules beside this folder. */
#ifndef FARPUT_SHMEM_DEFINE_H
#define FARPUT_SHMEM_DEFINE_H

#include <stdbool.h>

#define FARPUT_NO_GENERICS
#include <pshmem.h>

/* Begins the definition of pNAME, with NAME as its weak alias. */
#define DEFINE_AS(R, name, ...)                                                                    \
    R name(__VA_ARGS__) __attribute__((weak, alias("p" #name)));                                   \
    R p##name(__VA_ARGS__)
#define DEFINE(R, name, ...) DEFINE_AS(R, shmem##name, __VA_ARGS__)

/* Defines a function on the default context, and its form with a context. `body` uses `ctx`. */
#define DEFINE_BOTH(R, name, body, ...)                                                            \
    DEFINE(R, name, __VA_ARGS__) {                                                                 \
        shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;                                                       \
        body;                                                                                      \
    }                                                                                              \
    DEFINE(R, _ctx##name, shmem_ctx_t ctx, __VA_ARGS__) { body; }

/* Removes the parentheses from a list. */
#define SPREAD(...) __VA_ARGS__

/* The present function's name, without its `p`, for messages. */
#define CALL (&__func__[1])

/* Inlined with constant arguments, most of such a function folds away. */
#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

/* A type, as `Kind` in types.rs has it. */
enum kind { UNSIGNED, SIGNED, FLOAT, LONG_DOUBLE, COMPLEX };
#define KIND(T)                                                                                    \
    _Generic((T)0, float                                                                           \
             : FLOAT, double                                                                       \
             : FLOAT, long double                                                                  \
             : LONG_DOUBLE, farput_shmem_complexf                                                  \
             : COMPLEX, farput_shmem_complexd                                                      \
             : COMPLEX, default                                                                    \
             : (long double)(T)-1 < 0 ? SIGNED : UNSIGNED)

/* As `Operator` in types.rs. */
enum operator{ OP_sum, OP_prod, OP_min, OP_max, OP_and, OP_or, OP_xor };

/* As `ActiveSet` in collective.rs. `ACTIVE_SET` makes one of a call's own arguments. */
struct active_set {
    int start, log_stride, size;
    const long* sync;
};
#define ACTIVE_SET ((struct active_set){PE_start, logPE_stride, PE_size, pSync})

#endif
