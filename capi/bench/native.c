/* The benchmark's calls through farput.h. */
#include <farput.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"

static farput_job* job;
static farput_context *pe, *second;
static int me, pes;

static void ok(farput_status status) {
    if (status != FARPUT_OK) {
        fprintf(stderr, "%s\n", farput_error_message());
        exit(1);
    }
}

void bench_start(int* own, int* all) {
    ok(farput_start(NULL, 0, &job));
    ok(farput_context_open(job, 0, &second));
    pe = farput_job_context(job);
    *own = me = farput_rank(job);
    *all = pes = farput_size(job);
}

void bench_finish(void) { ok(farput_finish(job)); }

void* bench_alloc(size_t bytes) {
    void* address;
    ok(farput_alloc(job, bytes, 4096, &address));
    return address;
}

void* bench_mapped(void* address, int rank) {
    void* mapped;
    ok(farput_ptr(job, address, rank, &mapped));
    return mapped;
}

static bool one_sided(const char* call, struct loop* loop) {
    long count = loop->count, *dest = loop->dest, *source = loop->source, word;
    uint64_t *flags = (uint64_t*)loop->flags, old;
    size_t bytes = loop->bytes;
    void* local = loop->local;
    int holds;
    CALL("p", ok(farput_put(pe, flags, &i, 8, 1)); if (i == count - 1) ok(farput_fence(pe)))
    CALL("p and quiet", ok(farput_put(pe, flags, &i, 8, 1)); ok(farput_quiet(pe)))
    CALL("p and fence", ok(farput_put(pe, flags, &i, 8, 1)); ok(farput_fence(pe)))
    CALL("p on a context", ok(farput_put(second, flags, &i, 8, 1));
         if (i >= count - 1) ok(farput_quiet(second)))
    CALL("g", ok(farput_get(pe, &word, source, 8, 1)); loop->right += word == 1)
    CALL("put", ok(farput_put(pe, dest, local, bytes, 1)))
    CALL("put and quiet", ok(farput_put(pe, dest, local, bytes, 1)); ok(farput_quiet(pe)))
    CALL("put_nbi", ok(farput_put_nbi(pe, dest, local, bytes, 1)))
    CALL("get", ok(farput_get(pe, local, source, bytes, 1)))
    CALL("get_nbi", ok(farput_get_nbi(pe, local, source, bytes, 1)))
    CALL("put with signal",
         ok(farput_put_signal(pe, dest, local, bytes, flags, FARPUT_SIGNAL_SET, i, 1)))
#define ATOMIC(on, op, value, old) ok(farput_atomic64(pe, on, FARPUT_ATOMIC_##op, value, old, 1))
#define OLD_IS(value) loop->right += (long)old == (value)
    CALL("atomic add", ATOMIC(flags, ADD, 1, NULL))
    CALL("atomic set", ATOMIC(flags, SET, i, NULL); if (i == count - 1) ok(farput_fence(pe)))
    CALL("atomic fetch", ATOMIC((uint64_t*)source, FETCH, 0, &old); OLD_IS(1))
    CALL("fetch-add", ATOMIC(flags, ADD, 1, &old); OLD_IS(i - 1))
    CALL("swap", ATOMIC(flags, SET, i, &old); OLD_IS(i - 1))
    CALL("fetch-or", ATOMIC((uint64_t*)source, OR, 1, &old); OLD_IS(1))
    CALL("compare-swap", ok(farput_compare_swap64(pe, flags, i - 1, i, &old, 1)); OLD_IS(i - 1))
    CALL("test, true", ok(farput_test(pe, flags, FARPUT_LT, i, &holds)); loop->right += holds)
    CALL("test, false", ok(farput_test(pe, flags, FARPUT_EQ, i, &holds)); loop->right += !holds)
    CALL("wait, satisfied", ok(farput_wait_until(pe, flags, FARPUT_LT, i, &old)); OLD_IS(0))
    CALL("ping-pong", if (me == 0) ok(farput_put(pe, flags, &i, 8, 1));
         ok(farput_wait_until(pe, flags, FARPUT_GE, i, &old)); OLD_IS(i);
         if (me == 1) ok(farput_put(pe, flags, &i, 8, 0)))
    CALL("ptr", loop->right += bench_mapped(source, 0) == source)
    CALL("my PE", loop->right += farput_rank(job) == 0)
    CALL("open and close a context", farput_context * opened;
         ok(farput_context_open(job, 0, &opened)); loop->right += opened != NULL;
         ok(farput_context_close(job, opened)))
    return false;
}

static bool together(const char* call, struct loop* loop) {
    long count = loop->count, *dest = loop->dest, *source = loop->source;
    size_t bytes = loop->bytes;
    farput_team *world = farput_team_world(job), *team;
    void* object;
    CALL("barrier", ok(farput_barrier_all(pe)))
    CALL("broadcast", ok(farput_broadcast(pe, world, dest, source, bytes, 0)))
    CALL("fcollect", ok(farput_fcollect(pe, world, dest, source, bytes)))
    CALL("alltoall", ok(farput_alltoall(pe, world, dest, source, bytes)))
    CALL("sum", ok(farput_reduce(pe, world, dest, source, bytes / 8, FARPUT_INT64, FARPUT_SUM)))
    CALL("reduce-scatter",
         ok(farput_reduce_scatter(pe, world, dest, source, bytes / 8, FARPUT_INT64, FARPUT_SUM)))
    CALL("malloc and free", ok(farput_alloc(job, bytes, 0, &object)); loop->right += object != NULL;
         ok(farput_free(job, object)))
    CALL("calloc and free", ok(farput_alloc_zeroed(job, bytes, &object));
         loop->right += !((long*)object)[bytes / 16]++; ok(farput_free(job, object)))
    CALL("align and free", ok(farput_alloc(job, bytes, bytes, &object));
         loop->right += (size_t)object % bytes == 0; ok(farput_free(job, object)))
    CALL("split and free a team", ok(farput_team_split(job, world, 0, 1, pes, &team));
         loop->right += farput_team_rank(team) == me; ok(farput_team_free(job, team)))
    return false;
}

bool bench_loop(const char* call, struct loop* loop) {
    if (loop->is_static || loop->on_set)
        return false;
    if (together(call, loop))
        return true;
    bool is_known = one_sided(call, loop);
    ok(farput_quiet(pe));
    return is_known;
}
