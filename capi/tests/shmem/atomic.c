/* Atomics and waits of every type, and locks, from several threads. */
#include <pthread.h>

#include "check.h"

/* Its neighbour shows an atomic that is too wide. */
#define SWAPS(N, T, ...)                                                                           \
    static void swaps##N(void) {                                                                   \
        static T word[2] = {1, 9};                                                                 \
        T old[2] = {0, 9};                                                                         \
        CHECK(shmem_atomic_swap(word, (T)-2, next) == 1);                                          \
        CHECK(shmem##N##_atomic_fetch(word, next) == (T)-2);                                       \
        shmem_atomic_set(SHMEM_CTX_DEFAULT, word, 3, next);                                        \
        shmem_fence();                                                                             \
        shmem_atomic_swap_nbi(old, word, 4, next);                                                 \
        shmem_quiet();                                                                             \
        CHECK(old[0] == 3 && shmem_swap(word, 5, next) == 4);                                      \
        shmem_atomic_fetch_nbi(old, word, next);                                                   \
        shmem_set(word + 1, shmem_fetch(word + 1, next), next);                                    \
        shmem_barrier_all();                                                                       \
        CHECK(old[0] == 5 && old[1] == 9 && word[0] == 5 && word[1] == 9);                         \
    }
SWAP_TYPES(SWAPS, )

/* Does `op` in its plain, fetching and non-blocking forms, and checks the last two's old values. */
#define THRICE(op, second, third, ...)                                                             \
    shmem_atomic_##op(__VA_ARGS__, next);                                                          \
    shmem_quiet();                                                                                 \
    CHECK(shmem_atomic_fetch_##op(__VA_ARGS__, next) == (second));                                 \
    shmem_atomic_fetch_##op##_nbi(&old, __VA_ARGS__, next);                                        \
    shmem_quiet();                                                                                 \
    CHECK(old == (third));

#define INTEGERS(N, T, ...)                                                                        \
    static void integers##N(void) {                                                                \
        static T word;                                                                             \
        T old;                                                                                     \
        THRICE(inc, 1, 2, &word)                                                                   \
        THRICE(add, 13, 23, &word, 10)                                                             \
        THRICE(or, 39, 39, &word, 7)                                                               \
        THRICE(and, 6, 6, &word, 14)                                                               \
        THRICE(xor, 5, 6, &word, 3)                                                                \
        CHECK(shmem##N##_atomic_compare_swap(&word, 4, 0, next) == 5);                             \
        shmem_atomic_compare_swap_nbi(&old, &word, 5, (T)-1, next);                                \
        shmem_quiet();                                                                             \
        CHECK(old == 5 && shmem_finc(&word, next) == (T)-1 && shmem_fadd(&word, 2, next) == 0);    \
        shmem_inc(&word, next);                                                                    \
        shmem_add(&word, 4, next);                                                                 \
        shmem_quiet();                                                                             \
        CHECK(shmem_cswap(&word, 7, 8, next) == 7);                                                \
        shmem_barrier_all();                                                                       \
        CHECK(word == 8);                                                                          \
    }
ATOMIC_TYPES(INTEGERS, )

#define WAITS(N, T, ...)                                                                           \
    static void waits##N(void) {                                                                   \
        static T words[3];                                                                         \
        const T values[] = {0, 5, (T)-1};                                                          \
        const int skip_first[] = {1, 0, 0}, skip_all[] = {1, 2, 3};                                \
        size_t found[3];                                                                           \
        CHECK(shmem_test_any(words, 3, NULL, SHMEM_CMP_NE, 0) == SIZE_MAX);                        \
        shmem_barrier_all();                                                                       \
        shmem_p(words + 1, 5, next);                                                               \
        CHECK(shmem_wait_until_any(words, 3, NULL, SHMEM_CMP_GE, 5) == 1);                         \
        CHECK(!shmem_test_all_vector(words, 3, NULL, SHMEM_CMP_EQ, values));                       \
        shmem_barrier_all();                                                                       \
        shmem_p(words + 2, (T)-1, next);                                                           \
        shmem_wait_until_all(words, 3, skip_first, SHMEM_CMP_NE, 0);                               \
        shmem_wait_until_all_vector(words, 3, NULL, SHMEM_CMP_EQ, values);                         \
        shmem_wait_until(words + 1, SHMEM_CMP_LE, 5);                                              \
        shmem##N##_wait(words + 2, 0);                                                             \
        CHECK(shmem_test(words + 2, SHMEM_CMP_LT, 1) == ((T)-1 < 1));                              \
        CHECK(shmem_test_some(words, 2, found, NULL, SHMEM_CMP_GT, 0) == 1 && found[0] == 1);      \
        CHECK(shmem_wait_until_some_vector(words, 3, found, skip_first, SHMEM_CMP_EQ, values) ==   \
              2);                                                                                  \
        CHECK(shmem_wait_until_some(words, 3, found, skip_all, SHMEM_CMP_EQ, 9) == 0);             \
        CHECK(shmem_wait_until_any_vector(words, 0, NULL, SHMEM_CMP_EQ, NULL) == SIZE_MAX);        \
        CHECK(shmem_test_all(words, 3, skip_all, SHMEM_CMP_EQ, 9));                                \
    }
WAIT_TYPES(WAITS, )

enum { THREADS = 2, ROUNDS = 20 };
static long locks[THREADS], guarded[THREADS], counter;

static void* count(void* lock) {
    long* total = &guarded[(long*)lock - locks];
    shmem_ctx_t ctx;
    CHECK(shmem_ctx_create(0, &ctx) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        shmem_atomic_inc(ctx, &counter, 0);
        if (round % 2 || shmem_test_lock(lock))
            shmem_set_lock(lock);
        shmem_p(total, shmem_g(total, 0) + 1, 0);
        shmem_clear_lock(lock);
    }
    shmem_ctx_destroy(ctx);
    return NULL;
}

static void threads(void) {
    pthread_t ids[THREADS];
    int level;
    shmem_query_thread(&level);
    CHECK(level == SHMEM_THREAD_MULTIPLE);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&ids[i], NULL, count, &locks[i]) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(ids[i], NULL);
    shmem_barrier_all();
    CHECK(shmem_g(&counter, 0) == (long)pes * THREADS * ROUNDS);
    for (int i = 0; i < THREADS; i++)
        CHECK(shmem_g(&guarded[i], 0) == (long)pes * ROUNDS);
}

int main(void) {
    start();
    SWAP_TYPES(RUN, swaps)
    ATOMIC_TYPES(RUN, integers)
    WAIT_TYPES(RUN, waits)
    threads();
    shmem_finalize();
}
