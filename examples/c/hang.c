/* A program with a mistake, for the tutorial "Finding a hang and a missing fence".
 *
 * The PEs form a ring. Each tells the next that it is ready, and waits to hear from the one before.
 * But the last PE tells nobody. */
#include <shmem.h>
#include <stdio.h>

static long ready;

int main(void) {
    shmem_init();
    const int me = shmem_my_pe();
    const int pes = shmem_n_pes();

    if (me + 1 < pes)
        shmem_long_p(&ready, 1, (me + 1) % pes);
    shmem_long_wait_until(&ready, SHMEM_CMP_EQ, 1);

    shmem_barrier_all();
    if (me == 0)
        printf("all %d PEs are ready\n", pes);
    shmem_finalize();
    return 0;
}
