/* Puts, gets and signals, and their order. */
#include <string.h>

#include "mapped.h"

/* As `Way` in rma.rs. */
enum way { PUT, GET, PUT_NBI, GET_NBI };

/* As `Blocks` in rma.rs. Strides are in elements. */
struct blocks {
    ptrdiff_t dst, sst;
    size_t unit, bsize, count;
};

void farputi_transfer(const char* call, shmem_ctx_t ctx, void* dest, const void* source,
                      size_t bytes, int pe, enum way way);
void farputi_put_signal(const char* call, shmem_ctx_t ctx, void* dest, const void* source,
                        size_t bytes, uint64_t* sig_addr, uint64_t signal, int sig_op, int pe,
                        enum way way);
void farputi_strided(const char* call, shmem_ctx_t ctx, void* dest, const void* source,
                     const struct blocks* blocks, int pe, enum way way);
void farputi_copy(void* to, const void* from, size_t bytes);
void farputi_fence(const char* call, shmem_ctx_t ctx);
void farputi_quiet(const char* call, shmem_ctx_t ctx);
void farputi_pe_quiet(const char* call, shmem_ctx_t ctx, const int* pes, size_t count);

/* A product that overflows is too large for any memory. */
INLINE size_t times(size_t count, size_t unit) {
    size_t bytes;
    return __builtin_mul_overflow(count, unit, &bytes) ? SIZE_MAX : bytes;
}

/* A single word or element is moved whole, and without a call. The core copies a long range, since
 * `memmove` is slow on some alignments. */
INLINE void move(void* to, const void* from, size_t count, size_t unit) {
    if (unit < 8 && count == 8 / unit)
        memmove(to, from, 8);
    else if (count == 1)
        memmove(to, from, unit);
    else if (LIKELY(count * unit <= 2048))
        memmove(to, from, count * unit);
    else
        farputi_copy(to, from, count * unit);
}

/* Does the transfer if it is on the fast path. */
INLINE bool try_transfer(shmem_ctx_t ctx, void* dest, const void* source, size_t count, size_t unit,
                         int pe, enum way way) {
    bool is_put = way == PUT || way == PUT_NBI;
    char* there;
    if (!LIKELY(is_put ? source : dest) ||
        !find(ctx, is_put ? dest : source, times(count, unit), pe, &there))
        return false;
    move(is_put ? there : dest, is_put ? source : there, count, unit);
    /* Orders a get's reads before this thread's later accesses, for the PE that owns the source. */
    if (!is_put)
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return true;
}

INLINE void transfer(const char* call, shmem_ctx_t ctx, void* dest, const void* source,
                     size_t count, size_t unit, int pe, enum way way) {
    if (!try_transfer(ctx, dest, source, count, unit, pe, way))
        farputi_transfer(call, ctx, dest, source, times(count, unit), pe, way);
}

static void put_signal(const char* call, shmem_ctx_t ctx, void* dest, const void* source,
                       size_t bytes, uint64_t* sig_addr, uint64_t signal, int sig_op, int pe,
                       enum way way) {
    char* flag;
    if ((sig_op != SHMEM_SIGNAL_SET && sig_op != SHMEM_SIGNAL_ADD) ||
        !find_word(ctx, sig_addr, sizeof *sig_addr, pe, &flag) ||
        (bytes != 0 && !try_transfer(ctx, dest, source, bytes, 1, pe, way)))
        farputi_put_signal(call, ctx, dest, source, bytes, sig_addr, signal, sig_op, pe, way);
    /* Both release the data, for whoever sees the signal. */
    else if (sig_op == SHMEM_SIGNAL_SET)
        __atomic_store_n((uint64_t*)flag, signal, __ATOMIC_RELEASE);
    else
        __atomic_fetch_add((uint64_t*)flag, signal, __ATOMIC_SEQ_CST);
}

#define PLAIN(name, T, unit, way)                                                                  \
    DEFINE_BOTH(void, name, transfer(CALL, ctx, dest, source, nelems, unit, pe, way), T* dest,     \
                const T* source, size_t nelems, int pe)

#define SIGNALLING(name, T, unit, way)                                                             \
    DEFINE_BOTH(void, name,                                                                        \
                put_signal(CALL, ctx, dest, source, times(nelems, unit), sig_addr, signal, sig_op, \
                           pe, way),                                                               \
                T* dest, const T* source, size_t nelems, uint64_t* sig_addr, uint64_t signal,      \
                int sig_op, int pe)

#define CONTIGUOUS(N, S, T, unit)                                                                  \
    PLAIN(N##_put##S, T, unit, PUT)                                                                \
    PLAIN(N##_get##S, T, unit, GET)                                                                \
    PLAIN(N##_put##S##_nbi, T, unit, PUT_NBI)                                                      \
    PLAIN(N##_get##S##_nbi, T, unit, GET_NBI)                                                      \
    SIGNALLING(N##_put##S##_signal, T, unit, PUT)                                                  \
    SIGNALLING(N##_put##S##_signal_nbi, T, unit, PUT_NBI)

#define IN_BLOCKS(name, T, unit, way, each, ...)                                                   \
    DEFINE_BOTH(void, name,                                                                        \
                farputi_strided(CALL, ctx, dest, source,                                           \
                                &(struct blocks){dst, sst, unit, each, count}, pe, way),           \
                T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, __VA_ARGS__, int pe)

#define STRIDED(N, S, T, unit)                                                                     \
    IN_BLOCKS(N##_iput##S, T, unit, PUT, 1, size_t count)                                          \
    IN_BLOCKS(N##_iget##S, T, unit, GET, 1, size_t count)                                          \
    IN_BLOCKS(N##_ibput##S, T, unit, PUT, bsize, size_t bsize, size_t count)                       \
    IN_BLOCKS(N##_ibget##S, T, unit, GET, bsize, size_t bsize, size_t count)

/* The slow paths take the value's address, so they stand apart: the fast ones then need no stack.
 */
#define SCALARS(N, T)                                                                              \
    __attribute__((noinline)) static void slow_p##N(T* dest, T value, int pe, shmem_ctx_t ctx,     \
                                                    const char* call) {                            \
        farputi_transfer(call, ctx, dest, &value, sizeof(T), pe, PUT);                             \
    }                                                                                              \
    __attribute__((noinline)) static T slow_g##N(const T* source, int pe, shmem_ctx_t ctx,         \
                                                 const char* call) {                               \
        T value;                                                                                   \
        farputi_transfer(call, ctx, &value, source, sizeof(T), pe, GET);                           \
        return value;                                                                              \
    }                                                                                              \
    DEFINE_BOTH(void, N##_p, T copy = value;                                                       \
                if (!try_transfer(ctx, dest, &copy, 1, sizeof(T), pe, PUT))                        \
                    slow_p##N(dest, value, pe, ctx, CALL),                                         \
                T * dest, T value, int pe)                                                         \
    DEFINE_BOTH(T, N##_g, T value; return try_transfer(ctx, &value, source, 1, sizeof(T), pe, GET) \
                                              ? value                                              \
                                              : slow_g##N(source, pe, ctx, CALL),                  \
                                          const T* source, int pe)

#define TYPED(N, T, ...) CONTIGUOUS(N, , T, sizeof(T)) STRIDED(N, , T, sizeof(T)) SCALARS(N, T)
#define SIZED(S, unit, ...) CONTIGUOUS(, S, void, unit) STRIDED(, S, void, unit)
#define SIGNAL(name, op)                                                                           \
    DEFINE_BOTH(void, name, put_signal(CALL, ctx, NULL, NULL, 0, sig_addr, signal, op, pe, PUT),   \
                uint64_t* sig_addr, uint64_t signal, int pe)

FARPUT_REAL_TYPES(TYPED, )
FARPUT_SIZES(SIZED, )
CONTIGUOUS(, mem, void, 1)
SIGNAL(_signal_set, SHMEM_SIGNAL_SET)
SIGNAL(_signal_add, SHMEM_SIGNAL_ADD)

INLINE void fence(const char* call, shmem_ctx_t ctx) {
    /* Orders this thread's stores to peers before its later ones, for those peers. */
    if (is_mapped(ctx))
        __atomic_thread_fence(__ATOMIC_RELEASE);
    else
        farputi_fence(call, ctx);
}

INLINE void quiet(const char* call, shmem_ctx_t ctx) {
    /* Makes this thread's stores visible to every PE before any of its later accesses. */
    if (is_mapped(ctx))
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
    else
        farputi_quiet(call, ctx);
}

DEFINE(void, _fence, void) { fence(CALL, SHMEM_CTX_DEFAULT); }
DEFINE(void, _ctx_fence, shmem_ctx_t ctx) { fence(CALL, ctx); }
DEFINE(void, _quiet, void) { quiet(CALL, SHMEM_CTX_DEFAULT); }
DEFINE(void, _ctx_quiet, shmem_ctx_t ctx) { quiet(CALL, ctx); }
DEFINE_BOTH(void, _pe_quiet, farputi_pe_quiet(CALL, ctx, pes, count), const int* pes, size_t count)
