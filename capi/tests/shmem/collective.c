/* Collectives of every type, on a team that runs backwards; then teams. */
#include <complex.h>
#include <pthread.h>

#include "check.h"

static shmem_team_t team;
static int rank;
static void *dest, *source;

/* Enough to take the path for large data, through several tiles. */
enum { LARGE = 9001, BYTES = LARGE * 16 };

static int value(int of, int index) { return (of + index) % 5 - 2; }

/* Ten times the rank that sends element `index`, where each sends two. */
static int tens(int index) { return index / 2 * 10; }

/* Checks the reduction of ranks below `end`. `fold` combines `a` and `b`. */
#define REDUCES(T, call, end, scale, fold, count, to)                                              \
    for (int i = 0; i < (count); i++)                                                              \
        ((T*)source)[i] = (T)(value(rank, i) * (scale));                                           \
    CHECK(call(team, (T*)(to), (const T*)source, count) == 0);                                     \
    for (int i = 0; i < (count); i++) {                                                            \
        T a = (end) ? (T)(value(0, i) * (scale)) : 0;                                              \
        for (int of = 1; of < (end); of++) {                                                       \
            T b = (T)(value(of, i) * (scale));                                                     \
            a = (T)(fold);                                                                         \
        }                                                                                          \
        CHECK(((T*)(to))[i] == a);                                                                 \
    }

#define NUMBERS(N, T, ...)                                                                         \
    static void numbers##N(void) {                                                                 \
        const T scale = (T)(1 + 2 * I);                                                            \
        REDUCES(T, shmem##N##_sum_reduce, pes, scale, a + b, 3, dest)                              \
        REDUCES(T, shmem_prod_reduce, pes, scale, (a * b), 5, source)                              \
        REDUCES(T, shmem_sum_inscan, rank + 1, scale, a + b, 3, source)                            \
        REDUCES(T, shmem_sum_exscan, rank, scale, a + b, 3, dest)                                  \
    }
NUMBER_TYPES(NUMBERS, )

#define INTEGERS(N, T, ...)                                                                        \
    static void integers##N(void) {                                                                \
        REDUCES(T, shmem##N##_and_reduce, pes, 1, (a & b), 5, dest)                                \
        REDUCES(T, shmem_or_reduce, pes, 1, a | b, 5, dest)                                        \
        REDUCES(T, shmem_xor_reduce, pes, 1, a ^ b, 5, dest)                                       \
    }
INTEGER_TYPES(INTEGERS, )

#define REALS(N, T, ...)                                                                           \
    static void reals##N(void) {                                                                   \
        REDUCES(T, shmem##N##_max_reduce, pes, 1, a > b ? a : b, 5, dest)                          \
        REDUCES(T, shmem_min_reduce, pes, 1, a < b ? a : b, 5, dest)                               \
        T *to = dest, *from = source;                                                              \
        for (int i = 0; i < 2 * pes; i++)                                                          \
            from[i] = (T)(10 * rank + i);                                                          \
        shmem_broadcast(team, to, from, 2, pes - 1);                                               \
        CHECK(to[1] == (T)(10 * (pes - 1) + 1));                                                   \
        shmem_sync(team);                                                                          \
        shmem_fcollect(team, to, from, 2);                                                         \
        for (int i = 0; i < 2 * pes; i++)                                                          \
            CHECK(to[i] == (T)(tens(i) + i % 2));                                                  \
        shmem_collect(team, to, from, rank);                                                       \
        for (int of = 0, at = 0; of < pes; of++)                                                   \
            for (int i = 0; i < of; i++, at++)                                                     \
                CHECK(to[at] == (T)(10 * of + i));                                                 \
        shmem_alltoall(team, to, from, 2);                                                         \
        for (int i = 0; i < 2 * pes; i++)                                                          \
            CHECK(to[i] == (T)(tens(i) + 2 * rank + i % 2));                                       \
        shmem_alltoalls(team, to, from, 3, 2, 1);                                                  \
        for (long of = 0; of < pes; of++)                                                          \
            CHECK(to[3 * of] == (T)(10 * of + 2L * rank));                                         \
    }
REAL_TYPES(REALS, )

static void large(void) {
    REDUCES(double complex, shmem_sum_reduce, pes, 1 + I, a + b, LARGE, dest)
    REDUCES(long double, shmem_max_reduce, pes, 1, a > b ? a : b, LARGE, source)
    for (void* to = dest; to; to = to == dest ? source : NULL) {
        REDUCES(double, shmem_sum_reduce, pes, 1, a + b, LARGE, to)
        REDUCES(long double, shmem_sum_inscan, rank + 1, 1, a + b, LARGE, to)
        REDUCES(long, shmem_sum_exscan, rank, 1, a + b, LARGE, to)
    }
}

static void constants_and_nothing(void) {
    static const int primes[] = {2, 3};
    int* to = dest;
    shmem_broadcast(team, to, primes, 2, 0);
    CHECK(to[0] == 2 && to[1] == 3);
    shmem_sum_reduce(team, to, primes, 2);
    CHECK(to[1] == 3 * pes);
    const int* last = to + 2L * (pes - 1);
    shmem_fcollect(team, to, primes, 2);
    CHECK(to[0] == 2 && last[1] == 3);
    shmem_collect(team, to, primes, rank == 0 ? 2 : 1);
    CHECK(to[1] == 3 && (pes == 1 || to[pes] == 2));
    static const long counting[LARGE] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, [LARGE - 1] = 7};
    long* wide = dest;
    shmem_alltoall(team, wide, counting, 1);
    CHECK(pes > 5 || wide[pes - 1] == rank);
    shmem_alltoalls(team, wide, counting, 1, 2, 1);
    CHECK(pes > 5 || wide[pes - 1] == 2L * rank);
    shmem_sum_reduce(team, wide, counting, LARGE);
    CHECK(wide[9] == 9L * pes && wide[LARGE - 1] == 7L * pes);
    shmem_broadcast(team, wide, counting, LARGE, pes - 1);
    CHECK(wide[9] == 9 && wide[LARGE - 1] == 7);
    CHECK(shmem_atomic_fetch(&counting[3], next) == 3);
    static const uint64_t signal = 5;
    CHECK(shmem_signal_fetch(&signal) == 5);
    CHECK(shmem_int_sum_exscan(team, NULL, NULL, 0) == 0);
    CHECK(shmem_collectmem(team, NULL, NULL, 0) == 0);
}

enum { THREADS = 4, KEYS = 12 };
static long syncs[THREADS][KEYS][SHMEM_REDUCE_SYNC_SIZE], sums[THREADS];

/* The threads' calls are alike but for their pSync and their array. */
static void* sum_on_an_active_set(void* sum) {
    long *mine = sum, thread = mine - sums;
    for (long round = 0; round < 2L * KEYS; round++) {
        *mine = 100 * round + thread;
        shmem_long_sum_to_all(mine, mine, 1, 0, 0, pes, NULL, syncs[thread][round % KEYS]);
        CHECK(*mine == (100 * round + thread) * pes);
    }
    return NULL;
}

static void each_psync_has_its_own_collective(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, sum_on_an_active_set, &sums[i]) == 0);
    /* One that is not symmetric uses the world's state. */
    long on_the_stack[SHMEM_BARRIER_SYNC_SIZE] = {SHMEM_SYNC_VALUE};
    shmem_barrier(0, 0, pes, me % 2 ? on_the_stack : NULL);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static void contexts_number_pes_as_their_team(void) {
    static int from;
    shmem_ctx_t ctx;
    shmem_team_t found;
    CHECK(shmem_team_create_ctx(team, 0, &ctx) == 0);
    CHECK(shmem_ctx_get_team(ctx, &found) == 0 && found == team);
    shmem_p(ctx, &from, me + 1, (rank + 1) % pes);
    /* It completes the team's contexts. */
    shmem_team_destroy(team);
    shmem_sync_all();
    CHECK(from == next + 1);
}

static void splits(void) {
    shmem_team_t row, column, made[64];
    shmem_team_config_t config = {7};
    CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, 2, &config, SHMEM_TEAM_NUM_CONTEXTS, &row, NULL, 0,
                              &column) == 0);
    CHECK(shmem_team_my_pe(row) == me % 2 && shmem_team_my_pe(column) == me / 2);
    CHECK(shmem_team_translate_pe(row, 0, SHMEM_TEAM_WORLD) == me - me % 2);
    config.num_contexts = 0;
    CHECK(shmem_team_get_config(row, SHMEM_TEAM_NUM_CONTEXTS, &config) == 0 &&
          config.num_contexts == 7);
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes + 1, NULL, 0, made) != 0);
    CHECK(made[0] == SHMEM_TEAM_INVALID && shmem_team_n_pes(made[0]) == -1);
    CHECK(shmem_team_split_strided(made[0], 0, 1, 1, NULL, 0, made) != 0);
    int count = 0;
    while (shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 1, NULL, 0, &made[count]) == 0)
        CHECK((made[count++] != SHMEM_TEAM_INVALID) == (me == 0));
    CHECK(count == 60);
}

int main(void) {
    start();
    dest = shmem_malloc(BYTES);
    source = shmem_malloc(BYTES);
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &team) == 0);
    rank = shmem_team_my_pe(team);
    CHECK(rank == pes - 1 - me);
    NUMBER_TYPES(RUN, numbers)
    INTEGER_TYPES(RUN, integers)
    REAL_TYPES(RUN, reals)
    large();
    constants_and_nothing();
    each_psync_has_its_own_collective();
    contexts_number_pes_as_their_team();
    splits();
    shmem_finalize();
}
