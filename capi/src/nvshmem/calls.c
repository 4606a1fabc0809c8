/* NVSHMEM's host functions. Each erases its type and calls one of the Rust modules beside this
 * file.
 *
 * They are all in one file so that a static link takes all or none of them, and never mixes them
 * with those of NVSHMEM's own library. NVSHMEM's structures and constants appear as plain pointers
 * and numbers, which farput/nvshmem/host.hpp checks against the user's headers. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <farput.h>

#include "../shmem/c/define.h"

typedef const char* call_t;
typedef int team_t;
typedef void* stream_t;

enum { WORLD = 0, THREAD_SERIALIZED = 2, INVALID_VALUE = 1, MAX_NAME_LEN = 256 };

/* As `Queue` in streams.rs. */
struct queue {
    bool is_stream;
    stream_t stream;
};
#define NOW ((struct queue){false, NULL})
#define ON_STREAM ((struct queue){true, stream})

/* As `Move` in rma.rs. */
struct move {
    void* dest;
    const void* source;
    size_t count, unit;
    int pe;
    bool is_put, blocks;
};

/* As `Collective` in collective.rs. */
struct collective {
    enum { BROADCAST, FCOLLECT, ALLTOALL, REDUCE, REDUCESCATTER } pattern;
    team_t team;
    void* dest;
    const void* source;
    size_t count;
    farput_type type;
    int root;
    farput_reduction reduction;
};

/* The start of `nvshmem_team_config_t`. */
struct config {
    int version, num_contexts;
};

void farputi_give_int(call_t, int* out, int value);
void farputi_nvshmem_init(call_t, unsigned flags, void* attributes, void* find_state,
                          bool needs_gpu);
void farputi_nvshmem_finalize(call_t);
void farputi_nvshmem_unload(void);
int farputi_nvshmem_status(void);
_Noreturn void farputi_nvshmem_global_exit(int status);
_Noreturn void farputi_nvshmem_refuse(call_t, const char* instead);
void farputi_nvshmem_get_id(call_t, void* id);
void farputi_nvshmem_set_id(call_t, void* attributes, const void* id, int rank, int size);
void farputi_nvshmem_set_communicator(call_t, void* attributes, void* communicator);
void farputi_nvshmem_list_module(void* (*find)(int), bool is_loaded);
void farputi_nvshmem_module(call_t, void* handle, bool is_library, bool attaches);
void* farputi_nvshmem_allocate(call_t, size_t count, size_t each, size_t alignment, bool is_zeroed);
void farputi_nvshmem_free(call_t, void* address);
void* farputi_nvshmem_ptr(call_t, const void* address, int pe);
bool farputi_nvshmem_register(call_t, void* address, size_t len);
bool farputi_nvshmem_unregister(call_t, void* address);
void farputi_nvshmem_unregister_all(call_t);
int farputi_nvshmem_team_my_pe(call_t, team_t);
int farputi_nvshmem_team_n_pes(call_t, team_t);
int farputi_nvshmem_team_translate(call_t, team_t from, int rank, team_t to);
int farputi_nvshmem_team_contexts(call_t, team_t);
bool farputi_nvshmem_split_strided(call_t, team_t parent, int start, int stride, int size,
                                   int contexts, team_t* team);
bool farputi_nvshmem_split_2d(call_t, team_t parent, int width, const int contexts[2], team_t* row,
                              team_t* column);
void farputi_nvshmem_team_destroy(call_t, team_t);
void farputi_nvshmem_copy(call_t, struct queue, const struct move*);
void farputi_nvshmem_put_signal(call_t, struct queue, const struct move*, uint64_t* variable,
                                uint64_t value, int op);
void farputi_nvshmem_strided(call_t, struct queue, const struct move*, ptrdiff_t dst,
                             ptrdiff_t sst);
void farputi_nvshmem_p(call_t, struct queue, void* dest, uint64_t value, size_t len, int pe);
void farputi_nvshmem_await(call_t, struct queue);
uint64_t farputi_nvshmem_atomic(call_t, const void* dest, size_t len, farput_atomic_op,
                                uint64_t value, const uint64_t* expected, bool fetches, int pe);
uint16_t farputi_nvshmem_add_half(call_t, uint16_t* dest, uint16_t value, int pe);
void farputi_nvshmem_wait(call_t, struct queue, const void* variables, size_t count, farput_type,
                          const int* status, int cmp, uint64_t value, const void* values);
void farputi_nvshmem_fence(call_t);
void farputi_nvshmem_quiet(call_t, struct queue);
void farputi_nvshmem_collective(call_t, struct queue, const struct collective*);
void farputi_nvshmem_sync(call_t, struct queue, team_t, bool quiets);

/* ---- What NVSHMEM's device library calls ---- */

struct version {
    int major, minor, patch;
};

/* That of the device library that called last. Until one does, it is the newest that is known. */
static struct version vendor = {3, 9, 1};

/* 0 is the proxy. */
int nvshmem_selected_device_transport;
__attribute__((weak)) long nvshmem_error;

int nvshmemid_hostlib_init_attr(int requested, int* provided, unsigned flags, void* attributes,
                                struct version version, void* find_state) {
    (void)requested;
    vendor = version;
    if (provided)
        *provided = THREAD_SERIALIZED;
    farputi_nvshmem_init("nvshmem_init", flags, attributes, find_state, find_state == NULL);
    return 0;
}

void nvshmemid_hostlib_finalize(void* state, void* transport_state) {
    (void)state, (void)transport_state;
    farputi_nvshmem_finalize("nvshmem_finalize");
}

int nvshmemid_init_status(void) { return farputi_nvshmem_status(); }

void nvshmem_debug_warn(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vfprintf(stderr, format, arguments);
    va_end(arguments);
}

/* farput/nvshmem/host.hpp calls this as a module is loaded and unloaded. */
void farput_nvshmem_list_module(void* (*find)(int), bool is_loaded) {
    farputi_nvshmem_list_module(find, is_loaded);
}

/* ---- Start and end ---- */

/* The priority puts this after the program's own destructors. */
__attribute__((destructor(101))) static void unload(void) { farputi_nvshmem_unload(); }

/* Defines a function whose status is always 0, since any error ends the job. */
#define SUCCEEDS(head, action)                                                                     \
    int head {                                                                                     \
        action;                                                                                    \
        return 0;                                                                                  \
    }

SUCCEEDS(nvshmemx_hostlib_init_attr(unsigned flags, void* attributes),
         farputi_nvshmem_init(__func__, flags, attributes, NULL, false))
SUCCEEDS(nvshmemx_get_uniqueid(void* id), farputi_nvshmem_get_id(__func__, id))
SUCCEEDS(nvshmemx_set_attr_uniqueid_args(int rank, int size, const void* id, void* attributes),
         farputi_nvshmem_set_id(__func__, attributes, id, rank, size))
SUCCEEDS(nvshmemx_set_attr_mpi_comm_args(void* communicator, void* attributes),
         farputi_nvshmem_set_communicator(__func__, attributes, communicator))
SUCCEEDS(nvshmemx_cumodule_init(void* module),
         farputi_nvshmem_module(__func__, module, false, true))
SUCCEEDS(nvshmemx_cumodule_finalize(void* module),
         farputi_nvshmem_module(__func__, module, false, false))
SUCCEEDS(nvshmemx_culibrary_init(void* library),
         farputi_nvshmem_module(__func__, library, true, true))
SUCCEEDS(nvshmemx_culibrary_finalize(void* library),
         farputi_nvshmem_module(__func__, library, true, false))

void nvshmemx_hostlib_finalize(void) { farputi_nvshmem_finalize(__func__); }
int nvshmemx_init_status(void) { return farputi_nvshmem_status(); }
void nvshmem_global_exit(int status) { farputi_nvshmem_global_exit(status); }
void nvshmem_query_thread(int* provided) {
    farputi_give_int(__func__, provided, THREAD_SERIALIZED);
}
int nvshmem_my_pe(void) { return farputi_nvshmem_team_my_pe(__func__, WORLD); }
int nvshmem_n_pes(void) { return farputi_nvshmem_team_n_pes(__func__, WORLD); }

/* The header knows farput by the first word. */
void nvshmem_info_get_name(char* name) {
    (void)snprintf(name, MAX_NAME_LEN, "farput %s", farput_version());
}

/* The version of OpenSHMEM that NVSHMEM follows. */
void nvshmem_info_get_version(int* major, int* minor) {
    farputi_give_int(__func__, major, 1);
    farputi_give_int(__func__, minor, 3);
}

void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) {
    farputi_give_int(__func__, major, vendor.major);
    farputi_give_int(__func__, minor, vendor.minor);
    farputi_give_int(__func__, patch, vendor.patch);
}

/* ---- Memory ---- */

void* nvshmem_malloc(size_t size) { return farputi_nvshmem_allocate(__func__, size, 1, 0, false); }
void* nvshmem_calloc(size_t count, size_t size) {
    return farputi_nvshmem_allocate(__func__, count, size, 0, true);
}
void* nvshmem_align(size_t alignment, size_t size) {
    return farputi_nvshmem_allocate(__func__, size, 1, alignment, false);
}
void nvshmem_free(void* address) { farputi_nvshmem_free(__func__, address); }
void* nvshmem_ptr(const void* address, int pe) {
    return farputi_nvshmem_ptr(__func__, address, pe);
}

/* NULL says that there is no multicast. */
void* nvshmemx_mc_ptr(team_t team, const void* address) {
    (void)team, (void)address;
    return NULL;
}

int nvshmemx_buffer_register(void* address, size_t len) {
    return farputi_nvshmem_register(__func__, address, len) ? 0 : INVALID_VALUE;
}
int nvshmemx_buffer_unregister(void* address) {
    return farputi_nvshmem_unregister(__func__, address) ? 0 : INVALID_VALUE;
}
void nvshmemx_buffer_unregister_all(void) { farputi_nvshmem_unregister_all(__func__); }

/* ---- Teams ---- */

int nvshmem_team_my_pe(team_t team) { return farputi_nvshmem_team_my_pe(__func__, team); }
int nvshmem_team_n_pes(team_t team) { return farputi_nvshmem_team_n_pes(__func__, team); }
int nvshmem_team_translate_pe(team_t from, int pe, team_t to) {
    return farputi_nvshmem_team_translate(__func__, from, pe, to);
}
void nvshmem_team_destroy(team_t team) { farputi_nvshmem_team_destroy(__func__, team); }

void nvshmem_team_get_config(team_t team, struct config* config) {
    farputi_give_int(__func__, config ? &config->num_contexts : NULL,
                     farputi_nvshmem_team_contexts(__func__, team));
}

static int contexts(const struct config* config, long mask) {
    return config && mask & 1 ? config->num_contexts : 0;
}

int nvshmem_team_split_strided(team_t parent, int start, int stride, int size,
                               const struct config* config, long mask, team_t* team) {
    return !farputi_nvshmem_split_strided(__func__, parent, start, stride, size,
                                          contexts(config, mask), team);
}

int nvshmem_team_split_2d(team_t parent, int width, const struct config* row_config, long row_mask,
                          team_t* row, const struct config* column_config, long column_mask,
                          team_t* column) {
    const int both[] = {contexts(row_config, row_mask), contexts(column_config, column_mask)};
    return !farputi_nvshmem_split_2d(__func__, parent, width, both, row, column);
}

/* ---- Hints, which change nothing here ---- */

/* Any number names a queue pair. 0 and 1 are NVSHMEM's predefined ones. */
int nvshmemx_qp_create(int count, int** pairs) {
    if (count <= 0 || !pairs || !(*pairs = calloc((size_t)count, sizeof(int))))
        return INVALID_VALUE;
    for (int i = 0; i < count; ++i)
        (*pairs)[i] = 2 + i;
    return 0;
}

/* A thread is in one region at a time. Its attributes begin with its hints. */
static _Thread_local struct {
    uint64_t handle, last_handle;
    uint32_t hints;
} region;

int nvshmemx_region_start(uint64_t* handle, const uint32_t* attributes) {
    if (!handle || region.handle)
        return INVALID_VALUE;
    *handle = region.handle = ++region.last_handle;
    region.hints = attributes ? *attributes : 0;
    return 0;
}

int nvshmemx_region_stop(uint64_t handle) {
    if (!handle || handle != region.handle)
        return INVALID_VALUE;
    region.handle = 0;
    return 0;
}

SUCCEEDS(nvshmemx_region_is_active(uint32_t hints, int* active),
         farputi_give_int(__func__, active, region.handle && (region.hints & hints) == hints))

/* ---- Calls that are not served ---- */

/* They never return, so their arguments and results do not matter. */
#define REFUSED(name, instead)                                                                     \
    void name(void) { farputi_nvshmem_refuse(__func__, instead); }
#define COPY_INSTEAD "allocate the buffer with nvshmem_malloc"
#define SPLIT_INSTEAD "make the team with nvshmem_team_split_strided"

REFUSED(nvshmemx_buffer_register_symmetric, COPY_INSTEAD)
REFUSED(nvshmemx_buffer_register_symmetric_at_preferred_address, COPY_INSTEAD)
REFUSED(nvshmemx_buffer_unregister_symmetric, COPY_INSTEAD)
REFUSED(nvshmemx_team_get_uniqueid, SPLIT_INSTEAD)
REFUSED(nvshmemx_team_init, SPLIT_INSTEAD)
REFUSED(nvshmemx_signal_counted_reset, "use a signal that adds")

/* ---- Order and synchronisation ---- */

void nvshmem_fence(void) { farputi_nvshmem_fence(__func__); }
void nvshmem_quiet(void) { farputi_nvshmem_quiet(__func__, NOW); }
void nvshmemx_flush(void) { farputi_nvshmem_quiet(__func__, NOW); }
void nvshmemx_quiet_on_stream(stream_t stream) { farputi_nvshmem_quiet(__func__, ON_STREAM); }
void nvshmemx_flush_on_stream(stream_t stream) { farputi_nvshmem_quiet(__func__, ON_STREAM); }

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */

/* Defines a function and its form on a stream. `body` uses `queue`. */
#define BOTH(R, name, body, ...) \
    R nvshmem##name(__VA_ARGS__) { const struct queue queue = NOW; body; } \
    R nvshmemx##name##_on_stream(__VA_ARGS__, stream_t stream) { \
        const struct queue queue = ON_STREAM; body; \
    }

#define SYNCS(on_team, on_all, quiets) \
    BOTH(int, on_team, farputi_nvshmem_sync(__func__, queue, team, quiets); return 0, team_t team) \
    void nvshmem##on_all(void) { farputi_nvshmem_sync(__func__, NOW, WORLD, quiets); } \
    void nvshmemx##on_all##_on_stream(stream_t stream) { \
        farputi_nvshmem_sync(__func__, ON_STREAM, WORLD, quiets); \
    }
SYNCS(_barrier, _barrier_all, true)
SYNCS(_team_sync, _sync_all, false)

/* ---- The typed families ---- */

/* In a family, N is a type's name, T the type, and S a size in bits or `mem`. NVSHMEM has no long
 * double, and has two 16-bit floats, which are passed as their bits are. */
#define HALVES(X, ...) X(_half, uint16_t, __VA_ARGS__) X(_bfloat16, uint16_t, __VA_ARGS__)
#define PLAIN_TYPES(...) FARPUT_INTEGER_TYPES(__VA_ARGS__) FARPUT_FLOATS(__VA_ARGS__)
#define ALL_TYPES(...) PLAIN_TYPES(__VA_ARGS__) HALVES(__VA_ARGS__)

/* A plain type's `farput_type`. */
#define TYPE(T) (farput_type)( \
    KIND(T) == FLOAT ? (sizeof(T) == 4 ? FARPUT_FLOAT : FARPUT_DOUBLE) \
                     : (KIND(T) == SIGNED ? FARPUT_INT8 : FARPUT_UINT8) + __builtin_ctz(sizeof(T)))

/* A value as the low bytes of a word, and back. */
#define BITS(T, value) (union { uint64_t bits; T typed; }){.typed = (value)}.bits & MASK(T)
#define MASK(T) (UINT64_MAX >> (64 - 8 * sizeof(T)))
#define TYPED(T, word) (union { uint64_t bits; T typed; }){.bits = (word)}.typed

#define MOVE(unit, is_put, blocks) &(struct move){dest, source, count, unit, pe, is_put, blocks}
#define COPY(name, T, ...) \
    BOTH(void, name, farputi_nvshmem_copy(__func__, queue, MOVE(__VA_ARGS__)), \
         T* dest, const T* source, size_t count, int pe)
#define PUT_SIGNAL(name, T, unit) \
    void nvshmemx##name##_on_stream(T* dest, const T* source, size_t count, uint64_t* variable, \
                                    uint64_t value, int op, int pe, stream_t stream) { \
        farputi_nvshmem_put_signal(__func__, ON_STREAM, MOVE(unit, true, true), variable, value, op); \
    }
#define CONTIGUOUS(N, S, T, unit) \
    COPY(N##_put##S, T, unit, true, true) COPY(N##_put##S##_nbi, T, unit, true, false) \
    COPY(N##_get##S, T, unit, false, true) COPY(N##_get##S##_nbi, T, unit, false, false) \
    PUT_SIGNAL(N##_put##S##_signal, T, unit) PUT_SIGNAL(N##_put##S##_signal_nbi, T, unit)
#define STRIDED(name, T, unit, is_put) \
    BOTH(void, name, farputi_nvshmem_strided(__func__, queue, MOVE(unit, is_put, true), dst, sst), \
         T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, size_t count, int pe)
#define ARRAYS(N, S, T, unit) \
    CONTIGUOUS(N, S, T, unit) STRIDED(N##_iput##S, T, unit, true) STRIDED(N##_iget##S, T, unit, false)
#define SIZED_RMA(S, unit, ...) ARRAYS(, S, void, unit)

static uint64_t get_word(call_t call, struct queue queue, const void* source, size_t count, int pe) {
    uint64_t word = 0;
    void* dest = &word;
    farputi_nvshmem_await(call, queue);
    farputi_nvshmem_copy(call, NOW, MOVE(1, false, true));
    return word;
}

#define TYPED_RMA(N, T, ...) \
    ARRAYS(N, , T, sizeof(T)) \
    BOTH(void, N##_p, farputi_nvshmem_p(__func__, queue, dest, BITS(T, value), sizeof(T), pe), \
         T* dest, T value, int pe) \
    BOTH(T, N##_g, return TYPED(T, get_word(__func__, queue, source, sizeof(T), pe)), \
         const T* source, int pe)

ALL_TYPES(TYPED_RMA, )
FARPUT_SIZES(SIZED_RMA, )
CONTIGUOUS(, mem, void, 1)

uint64_t nvshmem_signal_fetch(uint64_t* variable) {
    return get_word(__func__, NOW, variable, 8, farputi_nvshmem_team_my_pe(__func__, WORLD));
}

void nvshmemx_signal_op_on_stream(uint64_t* variable, uint64_t value, int op, int pe,
                                  stream_t stream) {
    const struct move nothing = {.pe = pe, .is_put = true, .blocks = true};
    farputi_nvshmem_put_signal(__func__, ON_STREAM, &nothing, variable, value, op);
}

#define ATOMIC(T, op, value, expected, fetches) \
    farputi_nvshmem_atomic(__func__, dest, sizeof(T), FARPUT_ATOMIC_##op, BITS(T, value), expected, \
                           fetches, pe)
#define UPDATE(N, T, op, plain, fetching) \
    void N##_atomic##plain(T* dest, T value, int pe) { ATOMIC(T, op, value, NULL, false); } \
    T N##_atomic##fetching(T* dest, T value, int pe) { \
        return TYPED(T, ATOMIC(T, op, value, NULL, true)); \
    }
#define SWAPS(N, T, ...) \
    UPDATE(nvshmem##N, T, SET, _set, _swap) \
    T nvshmem##N##_atomic_fetch(const T* dest, int pe) { \
        return TYPED(T, ATOMIC(T, FETCH, 0, NULL, true)); \
    }
#define ATOMICS(N, T, ...) \
    UPDATE(nvshmem##N, T, ADD, _add, _fetch_add) UPDATE(nvshmem##N, T, AND, _and, _fetch_and) \
    UPDATE(nvshmem##N, T, OR, _or, _fetch_or) UPDATE(nvshmem##N, T, XOR, _xor, _fetch_xor) \
    void nvshmem##N##_atomic_inc(T* dest, int pe) { ATOMIC(T, ADD, 1, NULL, false); } \
    T nvshmem##N##_atomic_fetch_inc(T* dest, int pe) { return (T)ATOMIC(T, ADD, 1, NULL, true); } \
    T nvshmem##N##_atomic_compare_swap(T* dest, T cond, T value, int pe) { \
        const uint64_t expected = BITS(T, cond); \
        return (T)ATOMIC(T, SET, value, &expected, true); \
    }
#define FLOAT_ADDS(N, T, ...) UPDATE(nvshmemx##N, T, FLOAT_ADD, _add, _fetch_add)

FARPUT_SWAP_TYPES(SWAPS, )
FARPUT_ATOMIC_TYPES(ATOMICS, )
FARPUT_FLOATS(FLOAT_ADDS, )

void nvshmemx_half_atomic_add(uint16_t* dest, uint16_t value, int pe) {
    farputi_nvshmem_add_half(__func__, dest, value, pe);
}
uint16_t nvshmemx_half_atomic_fetch_add(uint16_t* dest, uint16_t value, int pe) {
    return farputi_nvshmem_add_half(__func__, dest, value, pe);
}

#define WAIT(name, T, count, status, value, values, ...) \
    void nvshmemx##name##_on_stream(T* variables, __VA_ARGS__, stream_t stream) { \
        farputi_nvshmem_wait(__func__, ON_STREAM, variables, count, TYPE(T), status, cmp, \
                             BITS(T, value), values); \
    }
#define WAIT_ONE(N, T) WAIT(N##_wait_until, T, 1, NULL, value, NULL, int cmp, T value)
#define WAITS(N, T, ...) \
    WAIT_ONE(N, T) \
    WAIT(N##_wait_until_all, T, count, status, value, NULL, \
         size_t count, const int* status, int cmp, T value) \
    WAIT(N##_wait_until_all_vector, T, count, status, 0, values, \
         size_t count, const int* status, int cmp, const T* values)

FARPUT_WAIT_TYPES(WAITS, )
WAIT_ONE(_signal, uint64_t)

#define COLLECTIVE(name, T, pattern, type, root, reduction, ...) \
    BOTH(int, name, \
         farputi_nvshmem_collective(__func__, queue, (&(struct collective){ \
             pattern, team, dest, source, count, type, root, reduction})); return 0, \
         team_t team, T* dest, const T* source, __VA_ARGS__)
#define MOVING(N, T, S, type) \
    COLLECTIVE(N##_broadcast##S, T, BROADCAST, type, root, FARPUT_SUM, size_t count, int root) \
    COLLECTIVE(N##_fcollect##S, T, FCOLLECT, type, 0, FARPUT_SUM, size_t count) \
    COLLECTIVE(N##_alltoall##S, T, ALLTOALL, type, 0, FARPUT_SUM, size_t count)
#define REDUCING(N, T, type, reduction) \
    COLLECTIVE(N##_reduce, T, REDUCE, type, 0, reduction, size_t count) \
    COLLECTIVE(N##_reducescatter, T, REDUCESCATTER, type, 0, reduction, size_t count)
#define COLLECTIVES(N, T, type) \
    MOVING(N, T, , type) \
    REDUCING(N##_sum, T, type, FARPUT_SUM) REDUCING(N##_prod, T, type, FARPUT_PRODUCT) \
    REDUCING(N##_min, T, type, FARPUT_MIN) REDUCING(N##_max, T, type, FARPUT_MAX)
#define PLAIN_COLLECTIVES(N, T, ...) COLLECTIVES(N, T, TYPE(T))
#define BITWISE(N, T, ...) \
    REDUCING(N##_and, T, TYPE(T), FARPUT_AND) REDUCING(N##_or, T, TYPE(T), FARPUT_OR) \
    REDUCING(N##_xor, T, TYPE(T), FARPUT_XOR)

PLAIN_TYPES(PLAIN_COLLECTIVES, )
COLLECTIVES(_half, uint16_t, FARPUT_HALF)
COLLECTIVES(_bfloat16, uint16_t, FARPUT_BFLOAT16)
FARPUT_INTEGER_TYPES(BITWISE, )
MOVING(, void, mem, FARPUT_UINT8)

/* NOLINTEND(bugprone-macro-parentheses) */
/* clang-format on */
