/* Puts, gets and signals of every type and size, on the heap and on static data. */
#include "check.h"

static shmem_ctx_t ctx;
static uint64_t flag;

/* Distinct and not 0, in every type. */
static int value(int pe, int index) { return 1 + (pe * 16 + index) % 120; }

#define TYPED(N, T, ...)                                                                           \
    static void on##N(T* remote) {                                                                 \
        T local[8], got[16] = {0};                                                                 \
        for (int i = 0; i < 8; i++)                                                                \
            local[i] = (T)value(me, i);                                                            \
        flag = 0;                                                                                  \
        shmem_barrier_all();                                                                       \
        shmem##N##_p(remote, local[0], next);                                                      \
        shmem_put(ctx, remote + 1, local + 1, 2, next);                                            \
        shmem_put_nbi(remote + 3, local + 3, 1, next);                                             \
        shmem_ctx_quiet(ctx);                                                                      \
        shmem_fence();                                                                             \
        shmem_put_signal(remote + 4, local + 4, 2, &flag, 5, SHMEM_SIGNAL_ADD, next);              \
        shmem_put_signal_nbi(remote + 6, local + 6, 2, &flag, 6, SHMEM_SIGNAL_ADD, next);          \
        CHECK(shmem_signal_wait_until(&flag, SHMEM_CMP_GT, 6) == 11);                              \
        for (int i = 0; i < 8; i++)                                                                \
            CHECK(remote[i] == (T)value(previous, i));                                             \
        shmem_barrier_all();                                                                       \
        got[0] = shmem_g((const T*)remote, next);                                                  \
        shmem_get(got + 1, remote + 1, 3, next);                                                   \
        shmem_ctx##N##_get_nbi(ctx, got + 4, remote + 4, 4, next);                                 \
        shmem_ctx_pe_quiet(ctx, &next, 1);                                                         \
        for (int i = 0; i < 16; i++)                                                               \
            CHECK(got[i] == (i < 8 ? local[i] : 0));                                               \
        shmem_barrier_all();                                                                       \
        shmem_iput(remote + 8, local, 2, 3, 2, next);                                              \
        shmem_ibput(remote + 11, local, 3, 4, 2, 2, next);                                         \
        shmem_quiet();                                                                             \
        shmem_ibget(got, remote + 8, 4, 4, 4, 2, next);                                            \
        shmem_iget(got + 8, remote + 11, 2, 3, 2, next);                                           \
        T expected[] = {local[0], 0,        local[3], local[0], local[1], 0,                       \
                        local[4], local[5], local[0], 0,        local[4]};                         \
        for (int i = 0; i < 11; i++)                                                               \
            CHECK(got[i] == expected[i]);                                                          \
    }                                                                                              \
    static void typed##N(void) {                                                                   \
        static T statics[16];                                                                      \
        T* heap = shmem_calloc(16, sizeof(T));                                                     \
        on##N(statics);                                                                            \
        on##N(heap);                                                                               \
        shmem_free(heap);                                                                          \
    }
REAL_TYPES(TYPED, )

#define SIZED(S, ...)                                                                              \
    static void sized##S(void) {                                                                   \
        static char remote[80];                                                                    \
        char local[80], got[80] = {0};                                                             \
        memset(local, 7, sizeof local);                                                            \
        shmem_put##S(remote + 1, local, 3, next);                                                  \
        shmem_barrier_all();                                                                       \
        shmem_get##S(got, remote + 1, 4, previous);                                                \
        CHECK(remote[0] == 0 && strlen(got) == 3 * (S) / 8);                                       \
    }
SIZES(SIZED, )

static void signals_alone(void) {
    static uint64_t set, sum;
    shmem_signal_set(&set, 1ULL << 40, next);
    shmem_signal_add(ctx, &sum, 3, 0);
    shmem_ctx_quiet(ctx);
    shmem_barrier_all();
    CHECK(shmem_signal_fetch(&set) == 1ULL << 40);
    CHECK(shmem_signal_fetch(&sum) == (me == 0 ? 3U * pes : 0));
}

static void constants_and_nothing(void) {
    static const int primes[] = {2, 3, 5, 7};
    int got[2];
    shmem_int_iget(got, primes + 1, 1, 2, 2, next);
    CHECK(shmem_g(&primes[2], next) == 5 && got[0] == 3 && got[1] == 7);
    shmem_putmem(NULL, NULL, 0, next);
    shmem_int_iget(NULL, NULL, 1, 1, 0, next);
    shmem_pe_quiet(NULL, 0);
    shmem_ctx_quiet(SHMEM_CTX_INVALID);
}

int main(void) {
    start();
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
    shmem_ctx_session_start(ctx, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    REAL_TYPES(RUN, typed)
    shmem_ctx_session_stop(ctx);
    SIZES(RUN, sized)
    signals_alone();
    constants_and_nothing();
    shmem_ctx_destroy(ctx);
    shmem_finalize();
}
