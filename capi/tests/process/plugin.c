/* A plug-in with its own copy of the library. */
#include <shmem.h>

void ask(void) { shmem_my_pe(); }

/* Runs a whole job, which adds 1 to the host's variable. */
void add(long* word) {
    shmem_init();
    shmem_long_atomic_inc(word, (shmem_my_pe() + 1) % shmem_n_pes());
    shmem_finalize();
}
