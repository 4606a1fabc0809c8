/* The functions that have no type. */
#include <string.h>

#include "mapped.h"

struct table farputi_table;

/* These define `name` as a call of `farputi_TARGET`, which takes the name and the same arguments.
 */
#define FUNCTION(R, name, target, arguments, ...)                                                  \
    R farputi_##target(const char* call, __VA_ARGS__);                                             \
    DEFINE_AS(R, name, __VA_ARGS__) { return farputi_##target(CALL, SPREAD arguments); }
#define PROCEDURE(name, target, arguments, ...)                                                    \
    void farputi_##target(const char* call, __VA_ARGS__);                                          \
    DEFINE_AS(void, name, __VA_ARGS__) { farputi_##target(CALL, SPREAD arguments); }

/* The end, and queries. Initialisation is in start.c. */

void farputi_finalize(const char* call);
__attribute__((noreturn)) void farputi_global_exit(int status);
bool farputi_is_initialized(void);
void farputi_give_int(const char* call, int* out, int value);
void farputi_check_buffer(const char* call, char* name);

DEFINE(void, _query_thread, int* provided) {
    farputi_give_int(CALL, provided, SHMEM_THREAD_MULTIPLE);
}

DEFINE(void, _finalize, void) { farputi_finalize(CALL); }
DEFINE(void, _query_initialized, int* initialized) {
    farputi_give_int(CALL, initialized, farputi_is_initialized());
}
DEFINE(void, _info_get_name, char* name) {
    farputi_check_buffer(CALL, name);
    memcpy(name, SHMEM_VENDOR_STRING, sizeof SHMEM_VENDOR_STRING);
}
DEFINE(void, _pcontrol, int level, ...) { (void)level; }
__attribute__((noreturn)) DEFINE(void, _global_exit, int status) { farputi_global_exit(status); }

DEFINE(void, _info_get_version, int* major, int* minor) {
    farputi_give_int(CALL, major, SHMEM_MAJOR_VERSION);
    farputi_give_int(CALL, minor, SHMEM_MINOR_VERSION);
}

/* Teams and contexts */

FUNCTION(int, shmem_team_my_pe, team_my_pe, (team), shmem_team_t team)
FUNCTION(int, shmem_team_n_pes, team_n_pes, (team), shmem_team_t team)
FUNCTION(int, shmem_team_get_config, team_get_config, (team, mask, config), shmem_team_t team,
         long mask, shmem_team_config_t* config)
FUNCTION(int, shmem_team_translate_pe, team_translate_pe, (from, pe, to), shmem_team_t from, int pe,
         shmem_team_t to)
FUNCTION(int, shmem_team_split_strided, team_split_strided,
         (parent, start, stride, size, config, mask, team), shmem_team_t parent, int start,
         int stride, int size, const shmem_team_config_t* config, long mask, shmem_team_t* team)
FUNCTION(int, shmem_team_split_2d, team_split_2d,
         (parent, width, x_config, x_mask, x_team, y_config, y_mask, y_team), shmem_team_t parent,
         int width, const shmem_team_config_t* x_config, long x_mask, shmem_team_t* x_team,
         const shmem_team_config_t* y_config, long y_mask, shmem_team_t* y_team)
PROCEDURE(shmem_team_destroy, team_destroy, (team), shmem_team_t team)
FUNCTION(int, shmem_team_create_ctx, ctx_create, (team, options, ctx), shmem_team_t team,
         long options, shmem_ctx_t* ctx)
PROCEDURE(shmem_ctx_destroy, ctx_destroy, (ctx), shmem_ctx_t ctx)
FUNCTION(int, shmem_ctx_get_team, ctx_get_team, (ctx, team), shmem_ctx_t ctx, shmem_team_t* team)

#define MY_PE                                                                                      \
    (LIKELY(farputi_table.is_open) ? farputi_table.me : farputi_team_my_pe(CALL, SHMEM_TEAM_WORLD))
#define N_PES (all_mapped() ? (int)farputi_table.pes : farputi_team_n_pes(CALL, SHMEM_TEAM_WORLD))
DEFINE(int, _my_pe, void) { return MY_PE; }
DEFINE(int, _n_pes, void) { return N_PES; }
DEFINE_AS(int, _my_pe, void) { return MY_PE; }
DEFINE_AS(int, _num_pes, void) { return N_PES; }

DEFINE(int, _pe_accessible, int pe) {
    return farputi_team_n_pes(CALL, SHMEM_TEAM_WORLD) > pe && pe >= 0;
}

DEFINE(int, _ctx_create, long options, shmem_ctx_t* ctx) {
    return farputi_ctx_create(CALL, SHMEM_TEAM_WORLD, options, ctx);
}

/* A session is a hint, which changes nothing here. */
DEFINE(void, _ctx_session_start, shmem_ctx_t ctx, long options,
       const shmem_ctx_session_config_t* config, long mask) {
    (void)ctx, (void)options, (void)config, (void)mask;
}
DEFINE(void, _ctx_session_stop, shmem_ctx_t ctx) { (void)ctx; }

/* Memory */

FUNCTION(void*, shmem_malloc, malloc, (size), size_t size)
FUNCTION(void*, shmalloc, malloc, (size), size_t size)
FUNCTION(void*, shmem_calloc, calloc, (count, size), size_t count, size_t size)
FUNCTION(void*, shmem_align, align, (alignment, size), size_t alignment, size_t size)
FUNCTION(void*, shmemalign, align, (alignment, size), size_t alignment, size_t size)
FUNCTION(void*, shmem_realloc, realloc, (object, size), void* object, size_t size)
FUNCTION(void*, shrealloc, realloc, (object, size), void* object, size_t size)
PROCEDURE(shmem_free, free, (object), void* object)
PROCEDURE(shfree, free, (object), void* object)
FUNCTION(int, shmem_addr_accessible, addr_accessible, (address, pe), const void* address, int pe)
FUNCTION(void*, shmem_team_ptr, ptr, (team, address, pe), shmem_team_t team, const void* address,
         int pe)

DEFINE(void*, _ptr, const void* address, int pe) {
    char* there;
    if (!find(SHMEM_CTX_DEFAULT, address, 1, pe, &there))
        return farputi_ptr(CALL, SHMEM_TEAM_WORLD, address, pe);
    /* Static data has a second view, by which the program would not know it. */
    return pe == farputi_table.me ? (void*)address : there;
}

DEFINE(void*, _malloc_with_hints, size_t size, long hints) {
    (void)hints;
    return farputi_malloc(CALL, size);
}

/* Caches are coherent, so these have nothing to do. */
DEFINE(void, _clear_cache_inv, void) {}
DEFINE(void, _set_cache_inv, void) {}
DEFINE(void, _udcflush, void) {}
DEFINE(void, _clear_cache_line_inv, void* line) { (void)line; }
DEFINE(void, _set_cache_line_inv, void* line) { (void)line; }
DEFINE(void, _udcflush_line, void* line) { (void)line; }

/* Synchronisation */

void farputi_sync(const char* call, shmem_team_t team, bool quiet);
void farputi_sync_set(const char* call, struct active_set set, bool quiet);

DEFINE(void, _barrier_all, void) { farputi_sync(CALL, SHMEM_TEAM_WORLD, true); }
DEFINE(void, _sync_all, void) { farputi_sync(CALL, SHMEM_TEAM_WORLD, false); }

DEFINE(int, _team_sync, shmem_team_t team) {
    farputi_sync(CALL, team, false);
    return 0;
}

DEFINE(void, _barrier, FARPUT_ACTIVE_SET, long* pSync) { farputi_sync_set(CALL, ACTIVE_SET, true); }

DEFINE(void, _sync, FARPUT_ACTIVE_SET, long* pSync) { farputi_sync_set(CALL, ACTIVE_SET, false); }

FUNCTION(uint64_t, shmem_signal_fetch, signal_fetch, (signal), const uint64_t* signal)
PROCEDURE(shmem_set_lock, set_lock, (lock), long* lock)
FUNCTION(int, shmem_test_lock, test_lock, (lock), long* lock)
PROCEDURE(shmem_clear_lock, clear_lock, (lock), long* lock)
