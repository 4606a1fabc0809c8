/* Times OpenSHMEM between two PEs. It keeps to version 1.4, so that other libraries can build it.
 *
 * Each line of output is a case and its nanoseconds for one operation, the best of many short
 * rounds. Every case checks what it has moved. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { ROUNDS = 40, WORDS = 1024, SMALL = 4 << 10, LARGE = 4 << 20, DOUBLES = (1 << 20) / 8 };

static int me;
static long *words, *sync_space;
static char *bytes, *local;
static double *terms, *sums, *work;

static void require(int holds, const char* what) {
    if (!holds) {
        fprintf(stderr, "PE %d: wrong data after %s\n", me, what);
        shmem_global_exit(1);
    }
}

static void put(long count) {
    for (long i = 0; me == 0 && i < count; i++)
        shmem_long_p(&words[i % WORDS], i, 1);
    shmem_quiet();
}

static void put_and_quiet(long count) {
    for (long i = 0; me == 0 && i < count; i++) {
        shmem_long_p(&words[i % WORDS], i, 1);
        shmem_quiet();
    }
}

static int has_last_put(long count) { return me == 0 || words[(count - 1) % WORDS] == count - 1; }

static void get(long count) {
    long sum = 0;
    for (long i = 0; me == 0 && i < count; i++)
        sum += shmem_long_g(&words[i % WORDS], 1);
    require(me == 1 || sum == -count, "gets");
}

static void fetch_add(long count) {
    long old = count - 2;
    for (long i = 0; me == 0 && i < count; i++)
        old = shmem_long_atomic_fetch_add(words, 1, 1);
    require(old == count - 2, "fetch-adds");
}

static void put_bytes(long count, size_t size) {
    for (long i = 0; me == 0 && i < count; i++) {
        shmem_putmem(bytes, local, size, 1);
        shmem_quiet();
    }
}

static void put_small(long count) { put_bytes(count, SMALL); }
static void put_large(long count) { put_bytes(count, LARGE); }
static int has_small(long count) { return count && (me == 0 || !memcmp(bytes, local, SMALL)); }
static int has_large(long count) { return count && (me == 0 || !memcmp(bytes, local, LARGE)); }

static void ping_pong(long count) {
    for (long i = 0; i < count; i++) {
        if (me == 0)
            shmem_long_p(words, i, 1);
        shmem_long_wait_until(words, SHMEM_CMP_EQ, i);
        if (me == 1)
            shmem_long_p(words, i, 0);
    }
}

static void barrier(long count) {
    for (long i = 0; i < count; i++)
        shmem_barrier_all();
}

/* The barrier frees pSync and pWrk for the next. */
static void sum(long count) {
    for (long i = 0; i < count; i++) {
        shmem_double_sum_to_all(sums, terms, DOUBLES, 0, 0, 2, work, sync_space);
        shmem_barrier_all();
    }
}

static int has_sums(long count) {
    for (int i = 0; i < DOUBLES; i++)
        if (sums[i] != 2.0 * i + 1)
            return 0;
    return count > 0;
}

static const struct {
    const char* name;
    void (*run)(long count);
    /* Called after the last round, unless the case checks as it runs. */
    int (*is_right)(long count);
    long count;
} cases[] = {
    {"put", put, has_last_put, 20000},
    {"put-and-quiet", put_and_quiet, has_last_put, 10000},
    {"get", get, NULL, 20000},
    {"fetch-add", fetch_add, NULL, 10000},
    {"barrier", barrier, NULL, 500},
    {"sum-1MiB", sum, has_sums, 2},
    {"ping-pong", ping_pong, NULL, 500},
    {"put-4KiB", put_small, has_small, 2000},
    {"put-4MiB", put_large, has_large, 2},
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static double time_once(size_t nth, long count) {
    memset(words, -1, WORDS * sizeof *words);
    /* The second finds both PEs awake. */
    barrier(2);
    double start = now();
    cases[nth].run(count);
    double each = (now() - start) / (double)count;
    shmem_barrier_all();
    return each;
}

static void allocate(void) {
    words = shmem_align(4096, WORDS * sizeof *words);
    bytes = shmem_align(4096, LARGE);
    terms = shmem_align(4096, DOUBLES * sizeof *terms);
    sums = shmem_align(4096, DOUBLES * sizeof *sums);
    work = shmem_malloc((DOUBLES / 2 + SHMEM_REDUCE_MIN_WRKDATA_SIZE) * sizeof *work);
    sync_space = shmem_malloc(SHMEM_REDUCE_SYNC_SIZE * sizeof *sync_space);
    local = aligned_alloc(4096, LARGE);
    for (int i = 0; i < SHMEM_REDUCE_SYNC_SIZE; i++)
        sync_space[i] = SHMEM_SYNC_VALUE;
    for (int i = 0; i < DOUBLES; i++)
        terms[i] = i + me;
    for (int i = 0; i < LARGE; i++)
        local[i] = (char)(i % 127 + 1);
}

int main(int count, char** arguments) {
    int is_quick = count > 1 && strcmp(arguments[1], "--quick") == 0;
    shmem_init();
    me = shmem_my_pe();
    if (shmem_n_pes() != 2) {
        fprintf(stderr, "start this with two PEs\n");
        shmem_global_exit(2);
    }
    allocate();
    for (size_t nth = 0; nth < sizeof cases / sizeof *cases; nth++) {
        memset(bytes, 0, LARGE);
        long each_round = is_quick ? 2 : cases[nth].count;
        double best = time_once(nth, each_round);
        for (int round = 0; !is_quick && round < ROUNDS; round++) {
            double each = time_once(nth, each_round);
            best = each < best ? each : best;
        }
        require(!cases[nth].is_right || cases[nth].is_right(each_round), cases[nth].name);
        if (me == 0)
            printf("%s %.2f\n", cases[nth].name, best);
    }
    shmem_finalize();
    return 0;
}
