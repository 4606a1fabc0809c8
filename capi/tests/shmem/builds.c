/* Builds with another INBOX have static data of the same size, but use another part of it. */
#include "check.h"

#ifndef INBOX
#define INBOX 0
#endif

int main(void) {
    static long words[2];
    start();
    long* on_heap = shmem_calloc(1, sizeof(long));
    shmem_long_p(on_heap, me + 1, next);
    shmem_barrier_all();
    CHECK(*on_heap == previous + 1);
    printf("the heap works\n");
    fflush(stdout);
    shmem_barrier_all();

    shmem_long_p(&words[INBOX], me + 1, next);
    shmem_long_wait_until(&words[INBOX], SHMEM_CMP_NE, 0);
    CHECK(words[INBOX] == previous + 1);
    shmem_finalize();
}
