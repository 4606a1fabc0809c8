/* The fast path. Where every PE maps every other, nothing is ever in flight, and an operation is a
 * load or store. Whatever fails a check here, misuse included, takes the path through Rust. */
#ifndef FARPUT_SHMEM_MAPPED_H
#define FARPUT_SHMEM_MAPPED_H

#include "define.h"

/* These two are `Window` and `Table` in mapped.rs. */
struct window {
    uintptr_t start;
    size_t len;
    char* const* of_pe;
};

struct table {
    size_t pes;
    struct window heap, statics;
    int me;
    bool is_open, is_calm;
};

/* `Entry` in handle.rs. The last three describe a context's team, and are 0 for other handles. */
struct entry {
    shmem_ctx_t handle;
    void* value;
    unsigned size;
    int start, stride;
};

extern __attribute__((visibility("hidden"))) struct table farputi_table;
extern __attribute__((visibility("hidden"))) struct entry farputi_handles[1 << 16];

#define LIKELY(condition) __builtin_expect(!!(condition), 1)

INLINE bool all_mapped(void) { return LIKELY(farputi_table.pes != 0); }

/* The entry that holds `ctx`, if that is an open handle. */
INLINE const struct entry* entry_of(shmem_ctx_t ctx) {
    return &farputi_handles[(uint16_t)(uintptr_t)ctx];
}

/* Whether `ctx` is live, and nothing can be in flight on it. */
INLINE bool is_mapped(shmem_ctx_t ctx) {
    const struct entry* entry = entry_of(ctx);
    return all_mapped() && (ctx == SHMEM_CTX_DEFAULT || (entry->handle == ctx && entry->size != 0));
}

INLINE bool is_within(const struct window* window, const void* address, size_t bytes) {
    size_t offset = (uintptr_t)address - window->start;
    return LIKELY(offset < window->len && bytes <= window->len - offset);
}

INLINE bool in_window(const struct window* window, const void* address, size_t bytes, int pe,
                      char** there) {
    if (!is_within(window, address, bytes))
        return false;
    *there = window->of_pe[(unsigned)pe] + ((uintptr_t)address - window->start);
    return true;
}

/* Sets `there` to where `pe` of the context's team has `bytes` at `address`, if it can. */
INLINE bool find(shmem_ctx_t ctx, const void* address, size_t bytes, int pe, char** there) {
    if (ctx != SHMEM_CTX_DEFAULT) {
        const struct entry* entry = entry_of(ctx);
        if (!LIKELY(entry->handle == ctx && (unsigned)pe < entry->size))
            return false;
        pe = entry->start + pe * entry->stride;
    }
    return LIKELY((unsigned)pe < farputi_table.pes) &&
           (in_window(&farputi_table.heap, address, bytes, pe, there) ||
            in_window(&farputi_table.statics, address, bytes, pe, there));
}

/* The same for a word, which must be aligned. */
INLINE bool find_word(shmem_ctx_t ctx, const void* address, size_t bytes, int pe, char** there) {
    return LIKELY((uintptr_t)address % bytes == 0) && find(ctx, address, bytes, pe, there);
}

/* Whether one load of `bytes` at `address` may settle a wait or a test: it is an aligned word of
 * this PE. A test must also have no transport to run, and no news of a peer to report. */
INLINE bool is_own_word(const void* address, size_t bytes, bool is_wait) {
    const bool* allowed = is_wait ? &farputi_table.is_open : &farputi_table.is_calm;
    return LIKELY(__atomic_load_n(allowed, __ATOMIC_RELAXED) && (uintptr_t)address % bytes == 0) &&
           (is_within(&farputi_table.heap, address, bytes) ||
            is_within(&farputi_table.statics, address, bytes));
}

#endif
