/* Threads that use the library at once, and order their own accesses through it. It has no race,
 * unless it is given the argument "race". "exit" and "fork" end it in those ways. */
#include <pthread.h>
#include <shmem.h>

#include "cases.h"

enum { THREADS = 3, ROUNDS = 30 };

static long lock, under_lock, turn, in_turn, inbox[THREADS][64], sums[THREADS], unordered;
static uint64_t signals[THREADS];
static shmem_team_t teams[THREADS];
static bool races;

static void* work(void* team) {
    const long nth = (shmem_team_t*)team - teams;
    const int me = shmem_my_pe(), next = (me + 1) % shmem_n_pes();
    if (races)
        unordered++;
    for (long round = 0; round < ROUNDS && !races; round++) {
        shmem_ctx_t ctx;
        long row[64] = {round};
        CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
        shmem_ctx_long_put_signal(ctx, inbox[nth], row, 64, &signals[nth], 1, SHMEM_SIGNAL_ADD,
                                  next);
        shmem_ctx_destroy(ctx);
        shmem_signal_wait_until(&signals[nth], SHMEM_CMP_GT, round);
        CHECK(inbox[nth][0] == round);
        shmem_long_sum_reduce(teams[nth], &sums[nth], inbox[nth], 1);
        CHECK(sums[nth] == round * shmem_n_pes());
        shmem_team_sync(teams[nth]);

        shmem_set_lock(&lock);
        under_lock++;
        shmem_clear_lock(&lock);

        shmem_long_wait_until(&turn, SHMEM_CMP_EQ, round * THREADS + nth);
        in_turn++;
        shmem_long_atomic_inc(&turn, me);
    }
    return NULL;
}

int main(int count, char** arguments) {
    pthread_t threads[THREADS];
    const char* how = count > 1 ? arguments[1] : "";
    races = strcmp(how, "race") == 0;
    shmem_init();
    void* block = shmem_malloc(1 << 20);
    for (int nth = 0; nth < THREADS; nth++)
        shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, shmem_n_pes(), NULL, 0, &teams[nth]);
    for (int nth = 0; nth < THREADS; nth++)
        CHECK(pthread_create(&threads[nth], NULL, work, &teams[nth]) == 0);
    for (int nth = 0; nth < THREADS; nth++)
        pthread_join(threads[nth], NULL);
    CHECK(races || (under_lock == (long)THREADS * ROUNDS && in_turn == under_lock));
    shmem_barrier_all();
    if (strcmp(how, "exit") == 0 && shmem_my_pe() == 0)
        shmem_global_exit(0);
    while (strcmp(how, "exit") == 0)
        pause();
    if (strcmp(how, "fork") == 0) {
        pid_t child = fork();
        CHECK(child == 0 || succeeds(child));
        return 0;
    }
    shmem_free(block);
    shmem_finalize();
}
