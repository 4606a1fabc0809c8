/* Ends a job in the way that its argument names. PE 1 acts, while PE 0 computes and any others
 * wait. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static const char* how;
static const long constants[2] = {1, 2};
static long word, never, array[64];

static int is(const char* name) { return strcmp(how, name) == 0; }

#define ON(name, action)                                                                           \
    if (is(name))                                                                                  \
    action

static void misuse(shmem_team_t team, long* heap) {
    long local = 0;
    shmem_ctx_t ctx;
    shmem_ctx_create(0, &ctx);
    shmem_ctx_destroy(ctx);
    shmem_team_destroy(team);
    ON("high-pe", shmem_long_p(&word, 1, pes));
    ON("negative-pe", shmem_long_atomic_inc(&word, -1));
    ON("stack", shmem_long_get(&word, &local, 1, 0));
    ON("past-the-end", shmem_putmem(heap, array, 1ULL << 32, 0));
    ON("overflow", shmem_long_put(heap, array, SIZE_MAX / 8 + 2, 0));
    ON("null", shmem_long_put(heap, NULL, 2, 0));
    ON("misaligned", shmem_int_atomic_add((int*)((char*)heap + 2), 1, 0));
    ON("stride", shmem_long_iput(heap, array, -1, 1, 2, 0));
    ON("compare", shmem_long_wait_until(&word, 0, 0));
    ON("signal", shmem_putmem_signal(heap, array, 8, (uint64_t*)&word, 1, 7, 0));
    ON("context", shmem_ctx_long_p(ctx, &word, 1, 0));
    ON("team", shmem_team_sync(team));
    ON("made-up-context", shmem_ctx_long_p((shmem_ctx_t)array, &word, 1, 0));
    ON("made-up-team", shmem_team_sync((shmem_team_t)&local));
    ON("result", shmem_info_get_version(NULL, &me));
    ON("to-a-constant", shmem_long_p((long*)constants, 1, 0));
    ON("free", shmem_free(heap + 1));
    ON("unlock", shmem_clear_lock(&word));
    ON("relock", (shmem_set_lock(&word), shmem_set_lock(&word)));
    ON("root", shmem_long_broadcast(SHMEM_TEAM_WORLD, heap, array, 1, 9));
    ON("set", shmem_barrier(0, 0, 1, array));
}

static void clean_up(void) {
    shmem_finalize();
    puts("the exit handler ran");
}

static void act(shmem_team_t team, long* heap) {
    misuse(team, heap);
    ON("exit-0", (atexit(clean_up), shmem_global_exit(0)));
    ON("exit-7", shmem_global_exit(7));
    ON("return-5", exit(5));
    ON("killed", raise(SIGKILL));
    if (is("child") && fork() == 0)
        shmem_long_p(&word, 1, 0);
    int status = 0;
    wait(&status);
    shmem_global_exit(WEXITSTATUS(status));
}

/* PE 1 waits for something that the others, which finalise, will never do. */
static void wait_in_vain(shmem_team_t team, long* heap) {
    static long lock;
    *heap = 1;
    if (me == 2)
        shmem_set_lock(&lock);
    shmem_barrier_all();
    if (me == 1) {
        ON("vain-sync", shmem_team_sync(team));
        ON("vain-lock", shmem_set_lock(&lock));
        ON("vain-flag", shmem_long_wait_until(&never, SHMEM_CMP_NE, 0));
        ON("vain-dirty", shmem_set_lock(heap));
    }
    shmem_finalize();
    exit(0);
}

int main(int count, char** arguments) {
    CHECK(count == 2);
    how = arguments[1];
    ON("before", shmem_long_p(&word, 1, 0));
    if (is("bad-setting"))
        return shmem_init_thread(SHMEM_THREAD_SINGLE, &me) ? 3 : 0;
    start();
    ON("after", (shmem_finalize(), shmem_quiet()));
    ON("sizes", shmem_malloc(8 + me));
    ON("overlap", shmem_long_fcollect(SHMEM_TEAM_WORLD, array, array + 1, 1));
    ON("roots", shmem_long_broadcast(SHMEM_TEAM_WORLD, array, constants, 1, me % 2));
    ON("heap", return shmem_malloc(3250586) && !shmem_malloc(4096) ? 0 : 4);
    shmem_team_t team;
    shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team);
    long* heap = shmem_malloc(64);
    printf("PE %d was flushed\n", me);
    shmem_barrier_all();
    ON("no-finalize", return 0);
    if (strncmp(how, "vain-", 5) == 0)
        wait_in_vain(team, heap);
    if (me == 1)
        act(team, heap);
    while (me == 0)
        pause();
    shmem_long_wait_until(&never, SHMEM_CMP_NE, 0);
}
