/* The benchmark's calls through shmem.h. With a library of version 1.4, such as Open MPI's, a team
 * is the active set of all PEs, and a newer call is what a program would write in its place. */
#include <shmem.h>

#include "bench.h"

#define IS_1_5 (SHMEM_MAJOR_VERSION > 1 || SHMEM_MINOR_VERSION >= 5)

enum { MOST_WORDS = (1 << 20) / 8 };

static int me, pes;
static shmem_ctx_t context;
/* Collectives that follow each other take turns with two of each. */
static long *syncs[2], *work[2];
static unsigned turn;

void bench_start(int* own, int* all) {
    shmem_init();
    *own = me = shmem_my_pe();
    *all = pes = shmem_n_pes();
    shmem_ctx_create(SHMEM_CTX_PRIVATE, &context);
    for (int nth = 0; nth < 2; nth++) {
        syncs[nth] = shmem_malloc(SHMEM_SYNC_SIZE * sizeof(long));
        work[nth] = shmem_malloc((MOST_WORDS / 2 + SHMEM_REDUCE_MIN_WRKDATA_SIZE) * sizeof(long));
        for (int i = 0; i < SHMEM_SYNC_SIZE; i++)
            syncs[nth][i] = SHMEM_SYNC_VALUE;
    }
    shmem_barrier_all();
}

void bench_finish(void) {
    shmem_ctx_destroy(context);
    shmem_finalize();
}

void* bench_alloc(size_t bytes) { return shmem_align(4096, bytes); }

void* bench_mapped(void* address, int pe) { return IS_1_5 ? shmem_ptr(address, pe) : NULL; }

static bool transfers(const char* call, struct loop* loop) {
    long count = loop->count, *dest = loop->dest, *source = loop->source, *flags = loop->flags;
    size_t bytes = loop->bytes;
    ptrdiff_t stride = (ptrdiff_t)loop->stride;
    void* local = loop->local;
    CALL("p", shmem_long_p(flags, i, 1); if (i == count - 1) shmem_fence())
    CALL("p and quiet", shmem_long_p(flags, i, 1); shmem_quiet())
    CALL("p and fence", shmem_long_p(flags, i, 1); shmem_fence())
    CALL("p on a context", shmem_ctx_long_p(context, flags, i, 1);
         if (i >= count - 1) shmem_ctx_quiet(context))
    CALL("put", shmem_putmem(dest, local, bytes, 1))
    CALL("put and quiet", shmem_putmem(dest, local, bytes, 1); shmem_quiet())
    CALL("put_nbi", shmem_putmem_nbi(dest, local, bytes, 1))
    CALL("get", shmem_getmem(local, source, bytes, 1))
    CALL("get_nbi", shmem_getmem_nbi(local, source, bytes, 1))
    CALL("iput", shmem_long_iput(dest, local, stride, 1, bytes / 8, 1))
    CALL("iget", shmem_long_iget(local, source, 1, stride, bytes / 8, 1))
#if IS_1_5
    CALL("put with signal",
         shmem_putmem_signal(dest, local, bytes, (uint64_t*)flags, i, SHMEM_SIGNAL_SET, 1))
#else
    CALL("put with signal", shmem_putmem(dest, local, bytes, 1); shmem_fence();
         shmem_long_p(flags, i, 1))
#endif
    CALL("atomic add", shmem_long_atomic_add(flags, 1, 1))
    CALL("atomic set", shmem_long_atomic_set(flags, i, 1); if (i == count - 1) shmem_fence())
    return false;
}

/* The calls that return something. `right` is apart from the loop so that it stays in a register.
 */
static inline bool questions(const char* call, const struct loop* loop, long* right) {
    long count = loop->count, *source = loop->source, *flags = loop->flags, *lock = flags + 8;
    CALL("g", *right += shmem_long_g(source, 1) == 1)
    CALL("atomic fetch", *right += shmem_long_atomic_fetch(source, 1) == 1)
    CALL("fetch-add", *right += shmem_long_atomic_fetch_add(flags, 1, 1) == i - 1)
    CALL("swap", *right += shmem_long_atomic_swap(flags, i, 1) == i - 1)
    CALL("compare-swap", *right += shmem_long_atomic_compare_swap(flags, i - 1, i, 1) == i - 1)
    CALL("fetch-or", *right += shmem_ulong_atomic_fetch_or((unsigned long*)source, 1, 1) == 1)
    CALL("test, true", *right += shmem_long_test(flags, SHMEM_CMP_LT, i))
    CALL("test, false", *right += !shmem_long_test(flags, SHMEM_CMP_EQ, i))
    CALL("wait, satisfied", shmem_long_wait_until(flags, SHMEM_CMP_LT, i); *right += *flags < i)
#if IS_1_5
    CALL("wait for all of 16, satisfied",
         shmem_long_wait_until_all(flags, FLAGS, NULL, SHMEM_CMP_LT, i);
         *right += *flags < i)
    CALL("test any of 16, false",
         *right += shmem_long_test_any(flags, FLAGS, NULL, SHMEM_CMP_EQ, i) == SIZE_MAX)
#else
    CALL("wait for all of 16, satisfied",
         for (int nth = 0; nth < FLAGS; nth++) shmem_long_wait_until(flags + nth, SHMEM_CMP_LT, i);
         *right += *flags < i)
    CALL("test any of 16, false", int nth = 0;
         while (nth < FLAGS && !shmem_long_test(flags + nth, SHMEM_CMP_EQ, i)) nth++;
         *right += nth == FLAGS)
#endif
    CALL("ping-pong", if (me == 0) shmem_long_p(flags, i, 1);
         shmem_long_wait_until(flags, SHMEM_CMP_GE, i); *right += *flags == i;
         if (me == 1) shmem_long_p(flags, i, 0))
    CALL("lock, free", shmem_set_lock(lock); shmem_clear_lock(lock); ++*right)
    CALL("try lock, free", *right += !shmem_test_lock(lock); shmem_clear_lock(lock))
    CALL("lock, contended", shmem_set_lock(lock);
         shmem_long_p(flags, shmem_long_g(flags, 1) + 1, 1); shmem_quiet(); shmem_clear_lock(lock))
    CALL("ptr", *right += shmem_ptr(source, 0) == source)
    CALL("my PE", *right += shmem_my_pe() == 0)
    CALL("open and close a context", shmem_ctx_t opened; *right += !shmem_ctx_create(0, &opened);
         shmem_ctx_destroy(opened))
    return false;
}

static bool allocations(const char* call, struct loop* loop) {
    long count = loop->count, *object;
    size_t bytes = loop->bytes;
    CALL("malloc and free", loop->right += !!(object = shmem_malloc(bytes)); shmem_free(object))
    CALL("calloc and free", object = shmem_calloc(bytes, 1); loop->right += !object[bytes / 16]++;
         shmem_free(object))
    CALL("align and free", object = shmem_align(bytes, bytes);
         loop->right += object && (size_t)object % bytes == 0; shmem_free(object))
    CALL("malloc, realloc and free", object = shmem_malloc(bytes); *object = i;
         object = shmem_realloc(object, 2 * bytes); loop->right += *object == i; shmem_free(object))
    return false;
}

#define ALL 0, 0, pes
#define SYNC syncs[turn++ % 2]

static bool on_set(const char* call, const struct loop* loop) {
    long count = loop->count, *dest = loop->dest, *source = loop->source;
    size_t words = loop->bytes / 8;
    ptrdiff_t stride = (ptrdiff_t)loop->stride;
    CALL("barrier", shmem_barrier(ALL, SYNC))
    CALL("sync", shmem_sync(ALL, SYNC))
    CALL("broadcast", shmem_broadcast64(dest, source, words, 0, ALL, SYNC))
    CALL("fcollect", shmem_fcollect64(dest, source, words, ALL, SYNC))
    CALL("collect", shmem_collect64(dest, source, words, ALL, SYNC))
    CALL("alltoall", shmem_alltoall64(dest, source, words, ALL, SYNC))
    CALL("alltoalls", shmem_alltoalls64(dest, source, stride, stride, words, ALL, SYNC))
    CALL("sum", shmem_long_sum_to_all(dest, source, (int)words, ALL, work[i % 2], SYNC))
    return false;
}

static bool on_team(const char* call, struct loop* loop) {
    long count = loop->count;
    CALL("barrier", shmem_barrier_all())
    CALL("sync", shmem_sync_all())
#if IS_1_5
    long *dest = loop->dest, *source = loop->source;
    size_t words = loop->bytes / 8;
    ptrdiff_t stride = (ptrdiff_t)loop->stride;
    shmem_team_t world = SHMEM_TEAM_WORLD, team;
    CALL("broadcast", shmem_long_broadcast(world, dest, source, words, 0))
    CALL("fcollect", shmem_long_fcollect(world, dest, source, words))
    CALL("collect", shmem_long_collect(world, dest, source, words))
    CALL("alltoall", shmem_long_alltoall(world, dest, source, words))
    CALL("alltoalls", shmem_long_alltoalls(world, dest, source, stride, stride, words))
    CALL("sum", shmem_long_sum_reduce(world, dest, source, words))
    CALL("scan", shmem_long_sum_inscan(world, dest, source, words))
    CALL("split and free a team", shmem_team_split_strided(world, 0, 1, pes, NULL, 0, &team);
         loop->right += shmem_team_my_pe(team) == me; shmem_team_destroy(team))
    return false;
#else
    return on_set(call, loop);
#endif
}

bool bench_loop(const char* call, struct loop* loop) {
    if ((loop->on_set ? on_set(call, loop) : on_team(call, loop)) || allocations(call, loop))
        return true;
    long right = 0;
    bool is_known = transfers(call, loop) || questions(call, loop, &right);
    shmem_quiet();
    loop->right = right;
    return is_known;
}
