/* The fast path. Where every PE maps every other, nothing is ever in flight, and an operation is a
 * load or store. Whatever fails a check here, misuse included, takes the path through Rust. */
#ifndef FARPUT_SHMEM_MAPPED_H
#define FARPUT_SHMEM_MAPPED_H

#include "define.h"

/* These three are `Window`, `Table` and `Members` in mapped.rs. */
struct window {
    uintptr_t start;
    size_t len;
    char* const* of_pe;
};

struct table {
    size_t pes;
    struct window heap, statics;
};

struct farput_shmem_ctx {
    unsigned size;
    int start, stride;
};

extern __attribute__((visibility("hidden"))) struct table farputi_table;

#define LIKELY(condition) __builtin_expect(!!(condition), 1)

INLINE bool all_mapped(void) { return LIKELY(farputi_table.pes != 0); }

/* Whether `ctx` is live, and nothing can be in flight on it. */
INLINE bool is_mapped(shmem_ctx_t ctx) {
    return all_mapped() && (ctx == SHMEM_CTX_DEFAULT || (ctx && ctx->size != 0));
}

INLINE bool in_window(const struct window* window, const void* address, size_t bytes, int pe,
                      char** there) {
    size_t offset = (uintptr_t)address - window->start;
    if (!LIKELY(offset < window->len && bytes <= window->len - offset))
        return false;
    *there = window->of_pe[(unsigned)pe] + offset;
    return true;
}

/* Sets `there` to where `pe` of the context's team has `bytes` at `address`, if it can. */
INLINE bool find(shmem_ctx_t ctx, const void* address, size_t bytes, int pe, char** there) {
    if (ctx != SHMEM_CTX_DEFAULT) {
        if (!LIKELY(ctx && (unsigned)pe < ctx->size))
            return false;
        pe = ctx->start + pe * ctx->stride;
    }
    return LIKELY((unsigned)pe < farputi_table.pes) &&
           (in_window(&farputi_table.heap, address, bytes, pe, there) ||
            in_window(&farputi_table.statics, address, bytes, pe, there));
}

/* The same for a word, which must be aligned. */
INLINE bool find_word(shmem_ctx_t ctx, const void* address, size_t bytes, int pe, char** there) {
    return LIKELY((uintptr_t)address % bytes == 0) && find(ctx, address, bytes, pe, there);
}

#endif
