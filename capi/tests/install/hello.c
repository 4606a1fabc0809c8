/* An OpenSHMEM program, which compiles as C and as C++. */
#include <shmem.h>
#include <stdio.h>

static int greeted;

int main(void) {
    shmem_init();
    shmem_int_atomic_inc(&greeted, 0);
    shmem_barrier_all();
    if (shmem_my_pe() == 0) {
        printf("greeted by %d\n", greeted);
    }
    shmem_finalize();
    return 0;
}
