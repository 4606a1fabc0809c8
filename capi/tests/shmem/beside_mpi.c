/* A program that calls MPI itself. With an argument, it asks for too low a thread level. */
#include <mpi.h>

#include "check.h"

int main(int count, char** arguments) {
    static int word;
    int level, sum;
    if (count > 1)
        MPI_Init_thread(&count, &arguments, MPI_THREAD_SERIALIZED, &level);
    else
        MPI_Init(&count, &arguments);
    start();
    shmem_atomic_add(&word, me + 1, next);
    shmem_barrier_all();
    MPI_Allreduce(&word, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(word == previous + 1 && sum == pes * (pes + 1) / 2);
    shmem_finalize();
    MPI_Finalize();
}
