/* Atomics. Values travel as their bits, zero-extended. */
#include "mapped.h"

/* In the order of the core's `AtomicOp::ALL`. */
enum atomic { FETCH, SWAP, COMPARE_SWAP, ADD, AND, OR, XOR };

/* What becomes of the old value, as `Old` in atomic.rs. */
enum old { DROPPED, RETURNED, STORED };

uint64_t farputi_atomic(const char* call, shmem_ctx_t ctx, const void* dest, size_t bytes,
                        enum atomic op, uint64_t value, uint64_t cond, enum old old, void* fetch,
                        int pe);

#define EXECUTE(name, W)                                                                           \
    INLINE W name(W* word, enum atomic op, W value, W cond, enum old old) {                        \
        if (op == SWAP && old == DROPPED) {                                                        \
            __atomic_store_n(word, value, __ATOMIC_RELEASE);                                       \
            return 0;                                                                              \
        }                                                                                          \
        switch (op) {                                                                              \
        case FETCH: return __atomic_load_n(word, __ATOMIC_SEQ_CST);                                \
        case SWAP: return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST);                      \
        case ADD: return __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST);                        \
        case AND: return __atomic_fetch_and(word, value, __ATOMIC_SEQ_CST);                        \
        case OR: return __atomic_fetch_or(word, value, __ATOMIC_SEQ_CST);                          \
        case XOR: return __atomic_fetch_xor(word, value, __ATOMIC_SEQ_CST);                        \
        case COMPARE_SWAP: break;                                                                  \
        }                                                                                          \
        __atomic_compare_exchange_n(word, &cond, value, false, __ATOMIC_SEQ_CST,                   \
                                    __ATOMIC_SEQ_CST);                                             \
        return cond;                                                                               \
    }
EXECUTE(execute32, uint32_t)
EXECUTE(execute64, uint64_t)

/* Defines `atomic_NAME`, which does any atomic on that type. */
#define TYPED(N, T, ...)                                                                           \
    union bits##N {                                                                                \
        T value;                                                                                   \
        __typeof__(__builtin_choose_expr(sizeof(T) == 4, (uint32_t)0, (uint64_t)0)) word;          \
    };                                                                                             \
    INLINE T atomic##N(const char* call, shmem_ctx_t ctx, const T* dest, enum atomic op, T value,  \
                       T cond, enum old old, T* fetch, int pe) {                                   \
        union bits##N operand = {value}, expected = {cond}, found;                                 \
        char* there;                                                                               \
        if ((old == STORED && !fetch) || !find_word(ctx, dest, sizeof(T), pe, &there)) {           \
            found.word = farputi_atomic(call, ctx, dest, sizeof(T), op, operand.word,              \
                                        expected.word, old, fetch, pe);                            \
            return found.value;                                                                    \
        }                                                                                          \
        found.word = sizeof(T) == 4                                                                \
                         ? execute32((uint32_t*)there, op, operand.word, expected.word, old)       \
                         : execute64((uint64_t*)there, op, operand.word, expected.word, old);      \
        if (old == STORED)                                                                         \
            *fetch = found.value;                                                                  \
        return found.value;                                                                        \
    }
FARPUT_SWAP_TYPES(TYPED, )

#define POSTING(N, name, op, operand, ...)                                                         \
    DEFINE_BOTH(void, N##_atomic##name,                                                            \
                atomic##N(CALL, ctx, dest, op, operand, 0, DROPPED, NULL, pe), __VA_ARGS__,        \
                int pe)

#define FETCHING(N, T, name, op, operand, expected, ...)                                           \
    DEFINE_BOTH(T, N##_atomic##name,                                                               \
                return atomic##N(CALL, ctx, dest, op, operand, expected, RETURNED, NULL, pe),      \
                __VA_ARGS__, int pe)                                                               \
    DEFINE_BOTH(void, N##_atomic##name##_nbi,                                                      \
                atomic##N(CALL, ctx, dest, op, operand, expected, STORED, fetch, pe), T* fetch,    \
                __VA_ARGS__, int pe)

#define UPDATE(N, T, plain, fetching, op)                                                          \
    POSTING(N, plain, op, value, T* dest, T value)                                                 \
    FETCHING(N, T, fetching, op, value, 0, T* dest, T value)

#define SWAPS(N, T, ...)                                                                           \
    UPDATE(N, T, _set, _swap, SWAP) FETCHING(N, T, _fetch, FETCH, 0, 0, const T* dest)

#define INTEGERS(N, T, ...)                                                                        \
    UPDATE(N, T, _add, _fetch_add, ADD)                                                            \
    UPDATE(N, T, _and, _fetch_and, AND)                                                            \
    UPDATE(N, T, _or, _fetch_or, OR)                                                               \
    UPDATE(N, T, _xor, _fetch_xor, XOR)                                                            \
    POSTING(N, _inc, ADD, 1, T* dest)                                                              \
    FETCHING(N, T, _fetch_inc, ADD, 1, 0, T* dest)                                                 \
    FETCHING(N, T, _compare_swap, COMPARE_SWAP, value, cond, T* dest, T cond, T value)

FARPUT_SWAP_TYPES(SWAPS, )
FARPUT_ATOMIC_TYPES(INTEGERS, )

/* The deprecated names. */
#define OLD_POSTING(N, name, op, operand, ...)                                                     \
    DEFINE(void, name, __VA_ARGS__, int pe) {                                                      \
        atomic##N(CALL, SHMEM_CTX_DEFAULT, dest, op, operand, 0, DROPPED, NULL, pe);               \
    }

#define OLD_FETCHING(N, T, name, op, operand, expected, ...)                                       \
    DEFINE(T, name, __VA_ARGS__, int pe) {                                                         \
        return atomic##N(CALL, SHMEM_CTX_DEFAULT, dest, op, operand, expected, RETURNED, NULL,     \
                         pe);                                                                      \
    }

#define OLD_SWAPS(N, T, ...)                                                                       \
    OLD_FETCHING(N, T, N##_fetch, FETCH, 0, 0, const T* dest)                                      \
    OLD_POSTING(N, N##_set, SWAP, value, T* dest, T value)                                         \
    OLD_FETCHING(N, T, N##_swap, SWAP, value, 0, T* dest, T value)

#define OLD_INTEGERS(N, T, ...)                                                                    \
    OLD_FETCHING(N, T, N##_cswap, COMPARE_SWAP, value, cond, T* dest, T cond, T value)             \
    OLD_FETCHING(N, T, N##_fadd, ADD, value, 0, T* dest, T value)                                  \
    OLD_POSTING(N, N##_add, ADD, value, T* dest, T value)                                          \
    OLD_FETCHING(N, T, N##_finc, ADD, 1, 0, T* dest)                                               \
    OLD_POSTING(N, N##_inc, ADD, 1, T* dest)

FARPUT_SWAP_TYPES(OLD_SWAPS, )
FARPUT_ATOMIC_TYPES(OLD_INTEGERS, )
OLD_FETCHING(_long, long, _swap, SWAP, value, 0, long* dest, long value)
