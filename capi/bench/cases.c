/* The table of every family of host calls, and the code that times and checks each case.
 * scripts/bench-shmem links it to each interface in turn.
 *
 *     PROGRAM [--quick] [TEXT...]
 *
 * runs the cases whose names contain one of the texts. Each line of output has a case's name, its
 * nanoseconds for one call, and the name and nanoseconds of its floor if it has one. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "bench.h"

#define KIB ((size_t)1 << 10)
#define MIB (KIB * KIB)
#define PAGE (4 * KIB)
#define LARGEST (4 * MIB)
#define STATIC_BYTES (128 * KIB)

/* What must hold after a loop of calls. */
enum check {
    /* PE 0 alone makes these calls. */
    PUTS,    /* PE 1's `dest` has PE 0's `local` */
    GETS,    /* PE 0's `local` has PE 1's `source` */
    COUNTS,  /* PE 1's first flag equals the count */
    FETCHES, /* that, and each call returned the right value */
    READS,   /* each call returned the right value */
    /* All PEs make these. */
    ANSWERS,  /* each call returned the right value */
    EXCLUDES, /* PE 1's first flag counts the calls of all PEs */
    MEETS,    /* nothing: the call has neither data nor a result */
    BROADCASTS,
    GATHERS,
    TRANSPOSES,
    SUMS,
    SCANS,
    SCATTERS_SUMS,
};

enum option {
    STATIC = 1,     /* on static data, not the heap */
    ON_SET = 2,     /* on an active set, not a team */
    SHIFTED = 4,    /* `local` is 16 bytes into a page, as a large block of malloc's is */
    ODD = 8,        /* `local` is 1 byte into a page */
    ANY_SHIFT = 16, /* the slowest of all `shifts` counts */
    ONCE = 32,      /* only the first call counts */
};

struct row {
    const char* call;
    enum check check;
    size_t bytes, options, stride;
};

#define COPIES(call, check)                                                                        \
    {call, check, 8}, {call, check, 64}, {call, check, 100, ODD}, {call, check, KIB},              \
        {call, check, 4 * KIB}, {call, check, 4 * KIB, SHIFTED}, {call, check, 64 * KIB, SHIFTED}, \
        {call, check, 8, STATIC}, {call, check, 64 * KIB, STATIC}, {call, check, 4 * MIB},         \
        {call, check, 4 * KIB, ANY_SHIFT}, {call, check, 16 * KIB, ANY_SHIFT},                     \
        {call, check, 64 * KIB, ANY_SHIFT}, {                                                      \
        call, check, 256 * KIB, ANY_SHIFT                                                          \
    }
#define STRIDED(call, check)                                                                       \
    {call, check, 64, 0, 2}, {call, check, 8 * KIB, 0, 2}, {call, check, 8 * KIB, STATIC, 2}, {    \
        call, check, 32 * KIB, 0, 64                                                               \
    }
#define COLLECTIVE(call, check, on)                                                                \
    {call, check, 8, on}, {call, check, 64, on}, {call, check, 4 * KIB, on}, {                     \
        call, check, MIB, on                                                                       \
    }
#define ON_BOTH(call, check) COLLECTIVE(call, check, 0), COLLECTIVE(call, check, ON_SET)

/* A row leaves out the fields that are 0. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

static const struct row two_pes[] = {
    {"p", COUNTS},
    {"p", COUNTS, 0, STATIC},
    {"p and quiet", COUNTS},
    {"p and fence", COUNTS},
    {"p on a context", COUNTS},
    {"g", READS},
    {"g", READS, 0, STATIC},
    COPIES("put", PUTS),
    COPIES("get", GETS),
    {"put and quiet", PUTS, 4 * KIB},
    {"put_nbi", PUTS, 8},
    {"put_nbi", PUTS, 4 * KIB},
    {"get_nbi", GETS, 8},
    {"get_nbi", GETS, 4 * KIB},
    {"put with signal", PUTS, 8},
    {"put with signal", PUTS, 4 * KIB},
    STRIDED("iput", PUTS),
    STRIDED("iget", GETS),
    {"atomic add", COUNTS},
    {"atomic set", COUNTS},
    {"atomic fetch", READS},
    {"fetch-add", FETCHES},
    {"fetch-add", FETCHES, 0, STATIC},
    {"swap", FETCHES},
    {"compare-swap", FETCHES},
    {"fetch-or", READS},
    {"test, true", READS},
    {"test, false", READS},
    {"wait, satisfied", READS},
    {"wait for all of 16, satisfied", READS},
    {"test any of 16, false", READS},
    {"ping-pong", ANSWERS},
    {"lock, free", READS},
    {"try lock, free", READS},
    {"lock, contended", EXCLUDES},
    {"ptr", READS},
    {"my PE", READS},
    {"open and close a context", READS},
    {"split and free a team", ANSWERS},
    {"malloc and free", ANSWERS, 64},
    {"malloc and free", ANSWERS, MIB},
    {"malloc and free", ANSWERS, 64 * MIB, ONCE},
    {"malloc and free", ANSWERS, 64 * MIB},
    {"calloc and free", ANSWERS, 64},
    {"calloc and free", ANSWERS, MIB},
    {"align and free", ANSWERS, 4 * KIB},
    {"malloc, realloc and free", ANSWERS, 4 * KIB},
    {"barrier", MEETS},
    {"barrier", MEETS, 0, ON_SET},
    {"sync", MEETS},
    {"sync", MEETS, 0, ON_SET},
    ON_BOTH("broadcast", BROADCASTS),
    ON_BOTH("fcollect", GATHERS),
    ON_BOTH("collect", GATHERS),
    ON_BOTH("alltoall", TRANSPOSES),
    ON_BOTH("sum", SUMS),
    {"sum", SUMS, 8, ON_SET | STATIC},
    {"alltoalls", TRANSPOSES, 64, 0, 2},
    {"alltoalls", TRANSPOSES, 8 * KIB, 0, 2},
    {"alltoalls", TRANSPOSES, 8 * KIB, ON_SET, 2},
    {"scan", SCANS, 8},
    {"scan", SCANS, 64 * KIB},
    {"reduce-scatter", SCATTERS_SUMS, 8},
    {"reduce-scatter", SCATTERS_SUMS, 64 * KIB},
};

/* Any other number of PEs runs these, to show waiting where PEs outnumber cores. A wait that is
 * mostly short but sometimes very long must show, so their figure is a mean. Which PEs share a
 * core changes it several times over, so a call and its floor take turns. */
enum { TURNS = 12 };
static const struct row crowded[] = {
    {"barrier", MEETS},
    {"sum", SUMS, 8},
    {"lock, contended", EXCLUDES},
};

/* Copies are slowest where the two sides are a little apart within a page. */
static const size_t shifts[] = {0,    1,    8,    16,   31,   32,   48,   64,
                                128,  200,  272,  528,  784,  1040, 1600, 2048,
                                2500, 3056, 3568, 3824, 4032, 4064, 4080, 4095};

static int me, pes;
static bool is_quick;
static char *heap_dest, *heap_source, *private_page;
static long *heap_flags, *decisions, *expected;
static _Alignas(PAGE) char static_dest[STATIC_BYTES], static_source[STATIC_BYTES];
static _Alignas(PAGE) long static_flags[FLAGS];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static void barrier(void) { bench_loop("barrier", &(struct loop){.count = 1}); }

/* Gives every PE the number of PE 0. */
static long decide(long number) {
    decisions[0] = number;
    barrier();
    bench_loop("broadcast",
               &(struct loop){.count = 1, .dest = decisions + 8, .source = decisions, .bytes = 8});
    return me == 0 ? number : decisions[8];
}

/* ---- Data ---- */

/* Word `nth` of what `pe` contributes. The interfaces' reads expect 1 as PE 1's first. */
static long word(int pe, size_t nth) { return (long)nth * 1000 + (pe == 0 ? 7 : pe); }

static long sum_of(int first_pes, size_t nth) {
    long sum = 0;
    for (int pe = 0; pe < first_pes; pe++)
        sum += word(pe, nth);
    return sum;
}

static size_t words_in(const struct row* row) { return (row->bytes + 7) / 8; }
static size_t stride_of(const struct row* row) { return row->stride ? row->stride : 1; }

/* How many words of `dest` or `source` a case may use. */
static size_t extent_of(const struct row* row) {
    size_t blocks = row->check > MEETS ? (size_t)pes : 1;
    return row->check == ANSWERS ? 1 : words_in(row) * stride_of(row) * blocks + 1;
}

static void fill(const struct row* row, const struct loop* loop) {
    for (size_t nth = 0; nth < extent_of(row); nth++)
        loop->source[nth] = word(me, nth);
    memset(loop->dest, 0, 8 * extent_of(row));
    if (row->check == PUTS)
        memcpy(loop->local, loop->source, row->bytes);
    if (row->check == GETS)
        memset(loop->local, 0, row->bytes);
}

/* Element `nth` of the result, or 0 past its end. The local side of a put or get has no stride. */
static long element(const struct row* row, size_t nth) {
    size_t words = words_in(row), block = nth / words, within = nth % words;
    if (block >= (row->check == GATHERS || row->check == TRANSPOSES ? (size_t)pes : 1))
        return 0;
    switch (row->check) {
    case GETS: return word(1, nth * stride_of(row));
    case GATHERS: return word((int)block, within);
    case TRANSPOSES: return word((int)block, ((size_t)me * words + within) * stride_of(row));
    case SUMS: return sum_of(pes, nth);
    case SCANS: return sum_of(me + 1, nth);
    case SCATTERS_SUMS: return sum_of(pes, (size_t)me * words + nth);
    default: return word(0, nth);
    }
}

/* Whether `dest` has the result, and nothing between or after its elements. */
static bool has_result(const struct row* row, const struct loop* loop) {
    size_t stride = stride_of(row);
    for (size_t nth = 0; nth < extent_of(row); nth++)
        expected[nth] = nth % stride == 0 ? element(row, nth / stride) : 0;
    memset((char*)expected + row->bytes, 0, -row->bytes % 8);
    return memcmp(loop->dest, expected, 8 * extent_of(row)) == 0;
}

static bool is_right(const struct row* row, const struct loop* loop) {
    bool has_answers = loop->right == loop->count, has_count = loop->flags[0] == loop->count;
    switch (row->check) {
    case GETS:
        for (size_t nth = 0; nth < words_in(row); nth++)
            expected[nth] = element(row, nth);
        return me != 0 || memcmp(loop->local, expected, row->bytes) == 0;
    case COUNTS: return me != 1 || has_count;
    case FETCHES: return me == 0 ? has_answers : has_count;
    case READS: return me != 0 || has_answers;
    case ANSWERS: return has_answers;
    case EXCLUDES: return me != 1 || loop->flags[0] == pes * loop->count;
    case MEETS: return true;
    case PUTS:
    case BROADCASTS: return me == 0 || has_result(row, loop);
    default: return has_result(row, loop);
    }
}

/* ---- Floors ---- */

static pthread_barrier_t* pthread_barrier;

static const char* floor_of(const struct row* row) {
    if (!bench_mapped(heap_dest, (me + 1) % pes))
        return NULL;
    if (row->options & ANY_SHIFT)
        return "best memcpy";
    if (row->check <= GETS && row->stride && row->bytes >= KIB)
        return "plain loop";
    return pes != 2 && row->check == MEETS ? "pthread barrier" : NULL;
}

/* Does what the calls do without the library, on the same memory. */
static void run_floor(const struct row* row, const struct loop* loop) {
    if (row->check == MEETS) {
        for (long i = 0; i < loop->count; i++)
            pthread_barrier_wait(pthread_barrier);
        return;
    }
    bool puts = row->check == PUTS;
    long* to = puts ? bench_mapped(loop->dest, 1) : loop->local;
    const long* from = puts ? loop->local : bench_mapped(loop->source, 1);
    size_t to_stride = puts ? row->stride : 1, from_stride = puts ? 1 : row->stride;
    for (long i = 0; i < loop->count; i++) {
        for (size_t nth = 0, words = row->stride ? words_in(row) : 0; nth < words; nth++)
            to[nth * to_stride] = from[nth * from_stride];
        if (!row->stride)
            memcpy(to, from, row->bytes);
        /* Keeps the compiler from dropping the repeats. */
        __asm__ volatile("" ::: "memory");
    }
}

/* ---- Timing ---- */

/* The nanoseconds of one loop. A crowded one lasts until all PEs have ended theirs. */
static double time_once(const struct row* row, struct loop* loop, bool is_floor) {
    memset(loop->flags, 0, FLAGS * sizeof *loop->flags);
    loop->right = 0;
    /* The second finds all PEs awake. */
    barrier();
    barrier();
    double start = now();
    if (me == 0 || row->check >= ANSWERS)
        is_floor ? run_floor(row, loop) : (void)bench_loop(row->call, loop);
    double own_end = now();
    barrier();
    return (pes == 2 && row->check != EXCLUDES ? own_end : now()) - start;
}

/* The nanoseconds of one call. Loops grow until they fill a round, and the best round counts. */
static double time_call(const struct row* row, struct loop* loop, bool is_floor) {
    double round = pes != 2 ? 6e7 : row->options & ANY_SHIFT ? 4e4 : 25e4, best = 1e18;
    int rounds = 0, most_rounds = pes != 2 ? 1 : row->options & ANY_SHIFT ? 6 : 12;
    double patience = now() + 3e7;
    for (long next = is_quick && !(row->options & ONCE) ? 2 : 1; next > 0; next = decide(next)) {
        loop->count = next;
        double all = time_once(row, loop, is_floor), each = all / (double)next;
        bool is_last = is_quick || row->options & ONCE;
        if (all < round / 2 && !is_last) {
            next = round / each < 8.0 * (double)next ? (long)(round / each) + 1 : 8 * next;
            rounds = 0;
            continue;
        }
        best = each < best ? each : best;
        if (is_last || ++rounds == most_rounds || (rounds >= 3 && now() > patience))
            next = 0;
    }
    return best;
}

static void name(const struct row* row, char* text, size_t room) {
    int shift = row->bytes >= MIB ? 20 : row->bytes >= KIB ? 10 : 0;
    char size[32] = "", stride[32] = "";
    if (row->bytes)
        snprintf(size, sizeof size, ", %zu %s", row->bytes >> shift,
                 (const char*[]){"B", "KiB", "MiB"}[shift / 10]);
    if (row->stride)
        snprintf(stride, sizeof stride, ", stride %zu", row->stride);
#define IF(option, words) row->options&(option) ? words : ""
    snprintf(text, room, "%s%s%s%s%s%s%s%s%s", row->call, size, stride, IF(STATIC, ", static"),
             IF(ON_SET, ", active set"), IF(SHIFTED, ", shifted by 16"), IF(ODD, ", shifted by 1"),
             IF(ANY_SHIFT, ", worst alignment"), IF(ONCE, ", first time"));
}

static void run(const struct row* row, const char* title) {
    bool is_static = row->options & STATIC, sweeps = row->options & ANY_SHIFT;
    struct loop loop = {.dest = (long*)(is_static ? static_dest : heap_dest),
                        .source = (long*)(is_static ? static_source : heap_source),
                        .flags = is_static ? static_flags : heap_flags,
                        .local = private_page,
                        .bytes = row->bytes,
                        .stride = row->stride,
                        .is_static = is_static,
                        .on_set = row->options & ON_SET};
    if (!bench_loop(row->call, &loop))
        return;
    const char* floor = floor_of(row);
    double ours = 0, theirs = pes != 2 ? 0 : 1e18;
    size_t shift = row->options & SHIFTED ? 16 : row->options & ODD ? 1 : 0;
    size_t turns = sweeps ? sizeof shifts / sizeof *shifts : pes != 2 && !is_quick ? TURNS : 1;
    for (size_t nth = 0; nth < turns; nth++) {
        loop.local = private_page + shift + (sweeps ? shifts[nth] : 0);
        fill(row, &loop);
        double each = time_call(row, &loop, false);
        if (!is_right(row, &loop)) {
            fprintf(stderr, "PE %d: wrong data after %s\n", me, title);
            exit(1);
        }
        double plain = floor ? time_call(row, &loop, true) : 0;
        if (pes != 2) {
            ours += each / (double)turns;
            theirs += plain / (double)turns;
        } else {
            ours = each > ours ? each : ours;
            theirs = plain < theirs ? plain : theirs;
        }
    }
    if (me == 0)
        printf("%s\t%.2f\t%s\t%.2f\n", title, ours, floor ? floor : "", theirs);
}

static void allocate(void) {
    size_t room = LARGEST + 2 * PAGE;
    heap_dest = bench_alloc(room);
    heap_source = bench_alloc(room);
    heap_flags = bench_alloc(PAGE);
    decisions = bench_alloc(PAGE);
    private_page = aligned_alloc(PAGE, room);
    expected = malloc(room);
    pthread_barrier = bench_mapped(bench_alloc(PAGE), 0);
    if (me == 0 && pthread_barrier) {
        pthread_barrierattr_t shared;
        pthread_barrierattr_init(&shared);
        pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
        pthread_barrier_init(pthread_barrier, &shared, (unsigned)pes);
    }
}

int main(int count, char** arguments) {
    is_quick = count > 1 && strcmp(arguments[1], "--quick") == 0;
    bench_start(&me, &pes);
    if (pes < 2) {
        fprintf(stderr, "start this with two PEs or more\n");
        return 2;
    }
    allocate();
    setvbuf(stdout, NULL, _IOLBF, 0);
    const struct row* rows = pes == 2 ? two_pes : crowded;
    const struct row* end = rows + (pes == 2 ? sizeof two_pes : sizeof crowded) / sizeof *rows;
    for (const struct row* row = rows; row < end; row++) {
        char title[128];
        name(row, title, sizeof title);
        bool is_chosen = count == 1 + is_quick;
        for (int nth = 1 + is_quick; nth < count; nth++)
            is_chosen |= strstr(title, arguments[nth]) != NULL;
        /* Alignment matters only to a copy through a mapping. Over TCP, Open MPI 4.1 hangs in a
         * later quiet once a second context has been used. */
        bool needs_mapping = row->options & ANY_SHIFT || strstr(title, "context");
        if (is_chosen && !(needs_mapping && getenv("BENCH_NETWORK")))
            run(row, title);
    }
    bench_finish();
    return 0;
}
