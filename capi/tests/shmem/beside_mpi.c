/* A program that calls MPI itself. Its argument says how it initialises MPI. */
#include <mpi.h>

#include "check.h"

int main(int count, char** arguments) {
    static int word;
    const char* how = count > 1 ? arguments[1] : "";
    int level, sum, is_initialised = 0;
    if (strcmp(how, "later") == 0)
        start();
#ifndef UNASKED
    MPI_Initialized(&is_initialised);
#endif
    if (strcmp(how, "serialized") == 0)
        MPI_Init_thread(&count, &arguments, MPI_THREAD_SERIALIZED, &level);
    else if (strcmp(how, "funneled") == 0)
        MPI_Init_thread(&count, &arguments, MPI_THREAD_FUNNELED, &level);
    else if (!is_initialised)
        MPI_Init(&count, &arguments);
    if (pes == 0)
        start();
    shmem_atomic_add(&word, me + 1, next);
    shmem_barrier_all();
    MPI_Allreduce(&word, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(word == previous + 1 && sum == pes * (pes + 1) / 2);
    shmem_finalize();
    MPI_Finalize();
}
