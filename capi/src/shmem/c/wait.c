/* Waits and tests. */
#include "mapped.h"

/* As `Quorum` and `Watch` in wait.rs. */
enum quorum { ALL, ANY, SOME };

struct watch {
    const void* ivars;
    size_t nelems;
    size_t* indices;
    const int* status;
    const void* values;
    int cmp;
    enum quorum quorum;
    bool is_vector, blocks;
};

/* Returns the value seen by a wait, or a test's verdict. */
uint64_t farputi_watch_one(const char* call, const void* ivar, int cmp, uint64_t value,
                           enum kind kind, size_t bytes, bool blocks);
size_t farputi_watch_set(const char* call, const struct watch* watch, enum kind kind, size_t bytes);

/* Whether `cmp` holds, given how the variable compares. For each comparison in the header's order,
 * an octal digit has the bits for less, equal and greater. */
INLINE bool holds(int cmp, bool is_at_least, bool is_greater) {
    return 0316452 >> (3 * (cmp - SHMEM_CMP_EQ) + is_at_least + is_greater) & 1;
}

/* Gives the value seen by a wait, or a test's verdict. */
#define ONE(T, cmp, blocks)                                                                        \
    __extension__({                                                                                \
        bool is_usual =                                                                            \
            LIKELY((unsigned)(cmp)-SHMEM_CMP_EQ < 6) && is_own_word(ivar, sizeof(T), blocks);      \
        T seen = is_usual ? __atomic_load_n(ivar, __ATOMIC_ACQUIRE) : 0;                           \
        bool is_met = is_usual && holds(cmp, seen >= value, seen > value);                         \
        LIKELY(blocks ? is_met : is_usual)                                                         \
        ? (blocks ? (uint64_t)seen : is_met)                                                       \
        : farputi_watch_one(CALL, ivar, cmp, value, KIND(T), sizeof(T), blocks);                   \
    })

/* `end` is `return` or nothing. */
#define SET(R, end, name, T, quorum, blocks, out, ...)                                             \
    DEFINE(R, name, T* ivars, __VA_ARGS__, const int* status, int cmp, T value) {                  \
        struct watch watch = {ivars, nelems, out, status, &value, cmp, quorum, false, blocks};     \
        end farputi_watch_set(CALL, &watch, KIND(T), sizeof(T));                                   \
    }                                                                                              \
    DEFINE(R, name##_vector, T* ivars, __VA_ARGS__, const int* status, int cmp, const T* values) { \
        struct watch watch = {ivars, nelems, out, status, values, cmp, quorum, true, blocks};      \
        end farputi_watch_set(CALL, &watch, KIND(T), sizeof(T));                                   \
    }

#define FORMS(R, end, name, T, blocks)                                                             \
    DEFINE(R, name, T* ivar, int cmp, T value) { end ONE(T, cmp, blocks); }                        \
    SET(R, end, name##_all, T, ALL, blocks, NULL, size_t nelems)                                   \
    SET(size_t, return, name##_any, T, ANY, blocks, NULL, size_t nelems)                           \
    SET(size_t, return, name##_some, T, SOME, blocks, indices, size_t nelems, size_t * indices)

#define TYPED(N, T, ...)                                                                           \
    FORMS(void, , N##_wait_until, T, true)                                                         \
    FORMS(int, return (int), N##_test, T, false)                                                   \
    DEFINE(void, N##_wait, T* ivar, T value) { ONE(T, SHMEM_CMP_NE, true); }

FARPUT_WAIT_TYPES(TYPED, )

DEFINE(void, _wait, long* ivar, long value) { ONE(long, SHMEM_CMP_NE, true); }
DEFINE(void, _wait_until, long* ivar, int cmp, long value) { ONE(long, cmp, true); }
DEFINE(uint64_t, _signal_wait_until, uint64_t* ivar, int cmp, uint64_t value) {
    return ONE(uint64_t, cmp, true);
}
