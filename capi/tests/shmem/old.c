/* A program of the nineties: C89, deprecated names, active sets, and no finalisation. */
#include <mpp/shmem.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d\n", __LINE__), exit(99)))

static long sync[_SHMEM_REDUCE_SYNC_SIZE], flag, mine[64], all[64];
static int one, total, work[_SHMEM_REDUCE_MIN_WRKDATA_SIZE];

int main(void) {
    int me, pes, first, size, i;
    long* heap;
    start_pes(0);
    start_pes(0);
    me = _my_pe();
    pes = _num_pes();
    heap = shrealloc(shmemalign(256, 8), 64);
    shfree(shmalloc(8));
    *heap = me;
    shmem_barrier(0, 0, pes, sync);
    CHECK(shmem_swap(heap, 0, (me + 1) % pes) == (me + 1) % pes);
    shmem_long_inc(&flag, (me + 1) % pes);
    shmem_wait(&flag, 0);
    shmem_wait_until(&flag, _SHMEM_CMP_EQ, 1);
    shmem_udcflush();

    /* The even and the odd PEs, at once. */
    first = me % 2;
    size = (pes - first + 1) / 2;
    one = 1;
    for (i = 0; i < 64; i++)
        mine[i] = 100 * me + i;
    shmem_int_sum_to_all(&total, &one, 1, first, 1, size, work, sync);
    CHECK(total == size);
    shmem_broadcast64(all, mine + 1, 1, 0, first, 1, size, sync);
    CHECK(all[0] == (me == first ? 0 : 100 * first + 1));
    shmem_sync(first, 1, size, sync);
    shmem_fcollect64(all, mine, 1, first, 1, size, sync);
    for (i = 0; i < size; i++)
        CHECK(all[i] == 100L * (first + 2 * i));
    shmem_alltoall32(all, mine, 2, first, 1, size, sync);
    for (i = 0; i < size; i++)
        CHECK(all[i] == 100L * (first + 2 * i) + me / 2);

    /* The others' memory lasts until all have exited. */
    for (i = 0; me == 0 && i < 200; i++)
        CHECK(shmem_long_g(&flag, pes - 1) == 1);
    return 0;
}
