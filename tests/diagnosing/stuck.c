/* OpenSHMEM programs that hang, misuse a call or do a known amount of work, for check.py. */
#include <shmem.h>
#include <string.h>
#include <unistd.h>

static short levels[4] = {0, 0, -3, 0};
static long lock;
static long sync_a[SHMEM_SYNC_SIZE];
static long sync_b[SHMEM_SYNC_SIZE];
static long data[100];

/* PE 0 holds a lock and waits for a variable, PE 1 wants the lock, and the rest are in a barrier.
 */
static void wait_in_three_ways(int me) {
    if (me == 0)
        shmem_set_lock(&lock);
    shmem_barrier_all();
    if (me == 0)
        shmem_short_wait_until(&levels[2], SHMEM_CMP_GE, 7);
    if (me == 1)
        shmem_set_lock(&lock);
    shmem_barrier_all();
}

static void work(int me) {
    const int next = (me + 1) % shmem_n_pes();
    for (int round = 0; round < 10; ++round) {
        shmem_long_put(data, data + 50, 50, next);
        shmem_long_atomic_inc(&data[0], next);
        shmem_short_wait_until(&levels[2], SHMEM_CMP_EQ, -3);
        shmem_fence();
        shmem_barrier_all();
    }
}

static void the_careless_caller(void) { shmem_long_p(data, 1, 99); }

int main(int count, char** arguments) {
    const char* how = count > 1 ? arguments[1] : "";
    shmem_init();
    const int me = shmem_my_pe();
    if (strcmp(how, "waits") == 0)
        wait_in_three_ways(me);
    if (strcmp(how, "psyncs") == 0)
        shmem_barrier(0, 0, shmem_n_pes(), me == 2 ? sync_b : sync_a);
    if (strcmp(how, "late") == 0 && me == 1)
        pause();
    if (strcmp(how, "variable") == 0)
        shmem_short_wait_until(&levels[2], SHMEM_CMP_GE, 7);
    if (strcmp(how, "work") == 0)
        work(me);
    if (strcmp(how, "misuse") == 0)
        the_careless_caller();
    shmem_barrier_all();
    shmem_finalize();
    return 0;
}
