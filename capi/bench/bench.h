/* What the table of cases in cases.c needs from each interface: shmem.c, native.c and rust.rs. */
#ifndef FARPUT_BENCH_H
#define FARPUT_BENCH_H

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

/* The number of words in `flags`, and in the set of a wait for several variables. */
enum { FLAGS = 16 };

/* The arguments of one loop of calls. It is `Loop` in rust.rs. */
struct loop {
    long count;
    /* Symmetric arrays. `flags` is zero at the start. */
    long *dest, *source, *flags;
    /* Private memory, at any alignment. */
    void* local;
    /* How much one call moves, and how many words apart the elements of a strided call lie. */
    size_t bytes, stride;
    /* Whether it needs what only OpenSHMEM has: static data, or an active set. */
    bool is_static, on_set;
    /* Counts the calls that returned the right value. */
    long right;
};

void bench_start(int* me, int* pes);
void bench_finish(void);

/* Symmetric memory at the start of a page. */
void* bench_alloc(size_t bytes);

/* Where this process has `pe`'s copy of a symmetric address, or NULL. */
void* bench_mapped(void* address, int pe);

/* Makes `count` calls, and completes them. One-sided ones go from PE 0 to PE 1. Returns false if
 * the interface has no such call. */
bool bench_loop(const char* call, struct loop* loop);

/* One branch of `bench_loop`. The statement can use `i`, which counts from 1. */
#define CALL(name, ...)                                                                            \
    if (strcmp(call, name) == 0) {                                                                 \
        for (long i = 1; i <= count; i++) {                                                        \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        return true;                                                                               \
    }

#endif
