/* The heap, static data, fork, and repeated initialisation. */
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

long global = 42;
static char untouched[256 << 20];
static int written_in_child;

static void heap(void) {
    CHECK(shmem_malloc(0) == NULL && shmem_malloc(1ULL << 50) == NULL);
    CHECK(shmem_calloc(SIZE_MAX / 2, 4) == NULL);
    int* array = shmem_malloc_with_hints(sizeof(int), SHMEM_MALLOC_ATOMICS_REMOTE);
    /* An allocation is a barrier, so this has arrived after it. */
    shmem_p(array, me + 1, next);
    char* aligned = shmem_align(8 << 20, 1);
    CHECK(*array == previous + 1 && aligned && (uintptr_t)aligned % (8 << 20) == 0);
    void* in_the_way = shmem_malloc(1);
    CHECK(shmem_realloc(array, 1ULL << 50) == NULL);
    int* moved = shmem_realloc(array, 4096);
    CHECK(moved != array && *moved == previous + 1);
    CHECK(shmem_realloc(moved, 0) == NULL);
    shmem_free(in_the_way);
    shmem_free(aligned);
    shmem_free(NULL);
}

static void pointers(void) {
    int local = 0;
    CHECK(shmem_addr_accessible(&global, next) && !shmem_addr_accessible(&local, next));
    CHECK(!shmem_addr_accessible(&global, pes) && !shmem_pe_accessible(-1) &&
          shmem_pe_accessible(next));
    CHECK(shmem_ptr(&global, me) == &global && !shmem_ptr(&local, me) && !shmem_ptr(&global, pes));
    CHECK(!shmem_team_ptr(SHMEM_TEAM_INVALID, &global, 0));
    global += me;
    shmem_barrier_all();
    for (int rank = 0; rank < shmem_team_n_pes(SHMEM_TEAM_SHARED); rank++) {
        long* theirs = shmem_team_ptr(SHMEM_TEAM_SHARED, &global, rank);
        CHECK(*theirs == 42 + shmem_team_translate_pe(SHMEM_TEAM_SHARED, rank, SHMEM_TEAM_WORLD));
    }
    shmem_barrier_all();
}

static void in_child(void) { written_in_child = 1; }

static void forks(void) {
    for (int round = 0; round < 10; round++) {
        global = round;
        pid_t child = fork();
        if (child == 0) {
            int initialized;
            shmem_query_initialized(&initialized);
            int is_right = global == round && written_in_child && !initialized;
            global = -1;
            exit(is_right ? 0 : 1);
        }
        global = 1000;
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        CHECK(global == 1000 && !written_in_child);
    }
    shmem_barrier_all();
    shmem_atomic_add(&global, 1, next);
    shmem_wait_until(&global, SHMEM_CMP_EQ, 1001);
}

static void untouched_data_costs_nothing(void) {
    shmem_p(&untouched[sizeof untouched - 1], 1, next);
    shmem_barrier_all();
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    CHECK(untouched[sizeof untouched - 1] == 1 && usage.ru_maxrss < 128 << 10);
}

static int is_initialized(void) {
    int initialized;
    shmem_query_initialized(&initialized);
    return initialized;
}

int main(void) {
    CHECK(!is_initialized() && pthread_atfork(NULL, NULL, in_child) == 0);
    start();
    heap();
    pointers();
    forks();
    untouched_data_costs_nothing();
    int level;
    CHECK(shmem_init_thread(SHMEM_THREAD_SINGLE, &level) == 0);
    shmem_finalize();
    CHECK(is_initialized() && shmem_g(&global, next) == 1001);
    shmem_finalize();
    CHECK(!is_initialized() && global == 1001);
    start();
    forks();
    shmem_finalize();
}
