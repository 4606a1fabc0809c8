// farput.h beside OpenSHMEM.
#include "rig.hpp"

#include <shmem.h>

TEST(an_openshmem_program_reaches_its_job) {
    farput_job* job = nullptr;
    FAILS(farput_shmem_job(&job), INVALID, "call shmem_init first");
    shmem_init();
    OK(farput_shmem_job(&job));
    const Pe pe(job);
    EXPECT(pe.rank == shmem_my_pe() && pe.size == shmem_n_pes());
    int *theirs = static_cast<int*>(shmem_malloc(sizeof(int))), *ours = pe.zeroed<int>();
    OK(farput_put(pe.context, theirs, &pe.rank, sizeof(int), pe.next));
    shmem_int_p(ours, 7, pe.next);
    shmem_barrier_all();
    EXPECT(*theirs == pe.previous && *ours == 7);
    OK(farput_finish(job));

    // Either may end first.
    EXPECT(shmem_int_g(theirs, pe.next) == pe.rank);
    OK(farput_shmem_job(&job));
    shmem_finalize();
    int value = 0;
    OK(farput_get(farput_job_context(job), &value, ours, sizeof value, pe.next));
    EXPECT(value == 7);
    OK(farput_finish(job));
    FAILS(farput_shmem_job(&job), INVALID, "after shmem_finalize");
}
