/* The prototype of every OpenSHMEM function. shmem.h includes this file with FARPUT_NAME(name)
 * as `name`, and pshmem.h again with it as `pname`.
 *
 * In a family, N is a type's name, T the type, and S a size in bits or `mem`. */

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */

#ifndef FARPUT_CALL
#define FARPUT_CALL(R, name, ...) R FARPUT_NAME(shmem##name)(__VA_ARGS__);
/* A function, and its form with a context. */
#define FARPUT_BOTH(R, name, ...) \
    FARPUT_CALL(R, name, __VA_ARGS__) FARPUT_CALL(R, _ctx##name, shmem_ctx_t ctx, __VA_ARGS__)
#define FARPUT_ACTIVE_SET int PE_start, int logPE_stride, int PE_size

#define FARPUT_CONTIGUOUS(N, S, T) \
    FARPUT_BOTH(void, N##_put##S, T* dest, const T* source, size_t nelems, int pe) \
    FARPUT_BOTH(void, N##_get##S, T* dest, const T* source, size_t nelems, int pe) \
    FARPUT_BOTH(void, N##_put##S##_nbi, T* dest, const T* source, size_t nelems, int pe) \
    FARPUT_BOTH(void, N##_get##S##_nbi, T* dest, const T* source, size_t nelems, int pe) \
    FARPUT_BOTH(void, N##_put##S##_signal, T* dest, const T* source, size_t nelems, \
                uint64_t* sig_addr, uint64_t signal, int sig_op, int pe) \
    FARPUT_BOTH(void, N##_put##S##_signal_nbi, T* dest, const T* source, size_t nelems, \
                uint64_t* sig_addr, uint64_t signal, int sig_op, int pe)
#define FARPUT_STRIDED(N, S, T) \
    FARPUT_BOTH(void, N##_iput##S, T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, \
                size_t nelems, int pe) \
    FARPUT_BOTH(void, N##_iget##S, T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, \
                size_t nelems, int pe) \
    FARPUT_BOTH(void, N##_ibput##S, T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, \
                size_t bsize, size_t nblocks, int pe) \
    FARPUT_BOTH(void, N##_ibget##S, T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, \
                size_t bsize, size_t nblocks, int pe)
#define FARPUT_TYPED_RMA(N, T, ...) \
    FARPUT_CONTIGUOUS(N, , T) FARPUT_STRIDED(N, , T) \
    FARPUT_BOTH(void, N##_p, T* dest, T value, int pe) \
    FARPUT_BOTH(T, N##_g, const T* source, int pe)
#define FARPUT_SIZED_RMA(S, ...) FARPUT_CONTIGUOUS(, S, void) FARPUT_STRIDED(, S, void)

#define FARPUT_UPDATE(N, T, plain, fetching) \
    FARPUT_BOTH(void, N##_atomic##plain, T* dest, T value, int pe) \
    FARPUT_BOTH(T, N##_atomic##fetching, T* dest, T value, int pe) \
    FARPUT_BOTH(void, N##_atomic##fetching##_nbi, T* fetch, T* dest, T value, int pe)
#define FARPUT_SWAPS(N, T, ...) \
    FARPUT_UPDATE(N, T, _set, _swap) \
    FARPUT_BOTH(T, N##_atomic_fetch, const T* source, int pe) \
    FARPUT_BOTH(void, N##_atomic_fetch_nbi, T* fetch, const T* source, int pe)
#define FARPUT_ATOMICS(N, T, ...) \
    FARPUT_UPDATE(N, T, _add, _fetch_add) FARPUT_UPDATE(N, T, _and, _fetch_and) \
    FARPUT_UPDATE(N, T, _or, _fetch_or) FARPUT_UPDATE(N, T, _xor, _fetch_xor) \
    FARPUT_BOTH(void, N##_atomic_inc, T* dest, int pe) \
    FARPUT_BOTH(T, N##_atomic_fetch_inc, T* dest, int pe) \
    FARPUT_BOTH(void, N##_atomic_fetch_inc_nbi, T* fetch, T* dest, int pe) \
    FARPUT_BOTH(T, N##_atomic_compare_swap, T* dest, T cond, T value, int pe) \
    FARPUT_BOTH(void, N##_atomic_compare_swap_nbi, T* fetch, T* dest, T cond, T value, int pe)
#define FARPUT_OLD_SWAPS(N, T, ...) \
    FARPUT_CALL(T, N##_fetch, const T* source, int pe) \
    FARPUT_CALL(void, N##_set, T* dest, T value, int pe) \
    FARPUT_CALL(T, N##_swap, T* dest, T value, int pe)
#define FARPUT_OLD_ATOMICS(N, T, ...) \
    FARPUT_CALL(T, N##_cswap, T* dest, T cond, T value, int pe) \
    FARPUT_CALL(T, N##_fadd, T* dest, T value, int pe) \
    FARPUT_CALL(void, N##_add, T* dest, T value, int pe) \
    FARPUT_CALL(T, N##_finc, T* dest, int pe) \
    FARPUT_CALL(void, N##_inc, T* dest, int pe)

#define FARPUT_WAIT_SET(R, name, T, ...) \
    FARPUT_CALL(R, name, T* ivars, __VA_ARGS__, const int* status, int cmp, T cmp_value) \
    FARPUT_CALL(R, name##_vector, T* ivars, __VA_ARGS__, const int* status, int cmp, \
                const T* cmp_values)
#define FARPUT_WAIT_SETS(R, name, T) \
    FARPUT_CALL(R, name, T* ivar, int cmp, T cmp_value) \
    FARPUT_WAIT_SET(R, name##_all, T, size_t nelems) \
    FARPUT_WAIT_SET(size_t, name##_any, T, size_t nelems) \
    FARPUT_WAIT_SET(size_t, name##_some, T, size_t nelems, size_t* indices)
#define FARPUT_WAITS(N, T, ...) \
    FARPUT_WAIT_SETS(void, N##_wait_until, T) FARPUT_WAIT_SETS(int, N##_test, T) \
    FARPUT_CALL(void, N##_wait, T* ivar, T cmp_value)

#define FARPUT_ON_TEAM(name, T, ...) \
    FARPUT_CALL(int, name, shmem_team_t team, T* dest, const T* source, __VA_ARGS__)
#define FARPUT_COLLECTIVES(N, T, S) \
    FARPUT_ON_TEAM(N##_broadcast##S, T, size_t nelems, int PE_root) \
    FARPUT_ON_TEAM(N##_collect##S, T, size_t nelems) \
    FARPUT_ON_TEAM(N##_fcollect##S, T, size_t nelems) \
    FARPUT_ON_TEAM(N##_alltoall##S, T, size_t nelems) \
    FARPUT_ON_TEAM(N##_alltoalls##S, T, ptrdiff_t dst, ptrdiff_t sst, size_t nelems)
#define FARPUT_ON_SET(name, ...) \
    FARPUT_CALL(void, name, void* dest, const void* source, __VA_ARGS__, FARPUT_ACTIVE_SET, \
                long* pSync)
#define FARPUT_OLD_COLLECTIVES(S, ...) \
    FARPUT_ON_SET(_broadcast##S, size_t nelems, int PE_root) \
    FARPUT_ON_SET(_collect##S, size_t nelems) \
    FARPUT_ON_SET(_fcollect##S, size_t nelems) \
    FARPUT_ON_SET(_alltoall##S, size_t nelems) \
    FARPUT_ON_SET(_alltoalls##S, ptrdiff_t dst, ptrdiff_t sst, size_t nelems)
#define FARPUT_REDUCTION(N, T, op) \
    FARPUT_ON_TEAM(N##op##_reduce, T, size_t nreduce) \
    FARPUT_CALL(void, N##op##_to_all, T* dest, const T* source, int nreduce, FARPUT_ACTIVE_SET, \
                T* pWrk, long* pSync)
#define FARPUT_SCAN(N, T, name) FARPUT_ON_TEAM(N##name, T, size_t nelems)
#endif

/* Start and end */
void FARPUT_NAME(shmem_init)(void);
int FARPUT_NAME(shmem_init_thread)(int requested, int* provided);
void FARPUT_NAME(shmem_finalize)(void);
__attribute__((__noreturn__)) void FARPUT_NAME(shmem_global_exit)(int status);
void FARPUT_NAME(shmem_query_initialized)(int* initialized);
void FARPUT_NAME(shmem_query_thread)(int* provided);
int FARPUT_NAME(shmem_my_pe)(void);
int FARPUT_NAME(shmem_n_pes)(void);
int FARPUT_NAME(shmem_pe_accessible)(int pe);
void FARPUT_NAME(shmem_info_get_version)(int* major, int* minor);
void FARPUT_NAME(shmem_info_get_name)(char* name);
void FARPUT_NAME(shmem_pcontrol)(int level, ...);

/* Memory */
void* FARPUT_NAME(shmem_malloc)(size_t size);
void* FARPUT_NAME(shmem_malloc_with_hints)(size_t size, long hints);
void* FARPUT_NAME(shmem_calloc)(size_t count, size_t size);
void* FARPUT_NAME(shmem_align)(size_t alignment, size_t size);
void* FARPUT_NAME(shmem_realloc)(void* ptr, size_t size);
void FARPUT_NAME(shmem_free)(void* ptr);
int FARPUT_NAME(shmem_addr_accessible)(const void* addr, int pe);
void* FARPUT_NAME(shmem_ptr)(const void* dest, int pe);
void* FARPUT_NAME(shmem_team_ptr)(shmem_team_t team, const void* dest, int pe);

/* Teams and contexts */
int FARPUT_NAME(shmem_team_my_pe)(shmem_team_t team);
int FARPUT_NAME(shmem_team_n_pes)(shmem_team_t team);
int FARPUT_NAME(shmem_team_get_config)(shmem_team_t team, long config_mask,
                                       shmem_team_config_t* config);
int FARPUT_NAME(shmem_team_translate_pe)(shmem_team_t src_team, int src_pe, shmem_team_t dest_team);
int FARPUT_NAME(shmem_team_split_strided)(shmem_team_t parent_team, int start, int stride, int size,
    const shmem_team_config_t* config, long config_mask, shmem_team_t* new_team);
int FARPUT_NAME(shmem_team_split_2d)(shmem_team_t parent_team, int xrange,
    const shmem_team_config_t* xaxis_config, long xaxis_mask, shmem_team_t* xaxis_team,
    const shmem_team_config_t* yaxis_config, long yaxis_mask, shmem_team_t* yaxis_team);
void FARPUT_NAME(shmem_team_destroy)(shmem_team_t team);
int FARPUT_NAME(shmem_ctx_create)(long options, shmem_ctx_t* ctx);
int FARPUT_NAME(shmem_team_create_ctx)(shmem_team_t team, long options, shmem_ctx_t* ctx);
void FARPUT_NAME(shmem_ctx_destroy)(shmem_ctx_t ctx);
int FARPUT_NAME(shmem_ctx_get_team)(shmem_ctx_t ctx, shmem_team_t* team);
void FARPUT_NAME(shmem_ctx_session_start)(shmem_ctx_t ctx, long options,
    const shmem_ctx_session_config_t* config, long config_mask);
void FARPUT_NAME(shmem_ctx_session_stop)(shmem_ctx_t ctx);

/* Puts and gets */
FARPUT_REAL_TYPES(FARPUT_TYPED_RMA, )
FARPUT_SIZES(FARPUT_SIZED_RMA, )
FARPUT_CONTIGUOUS(, mem, void)

/* Atomics and signals */
FARPUT_SWAP_TYPES(FARPUT_SWAPS, )
FARPUT_ATOMIC_TYPES(FARPUT_ATOMICS, )
FARPUT_BOTH(void, _signal_set, uint64_t* sig_addr, uint64_t signal, int pe)
FARPUT_BOTH(void, _signal_add, uint64_t* sig_addr, uint64_t signal, int pe)
uint64_t FARPUT_NAME(shmem_signal_fetch)(const uint64_t* sig_addr);
uint64_t FARPUT_NAME(shmem_signal_wait_until)(uint64_t* sig_addr, int cmp, uint64_t cmp_value);

/* Order, waits and locks */
void FARPUT_NAME(shmem_fence)(void);
void FARPUT_NAME(shmem_ctx_fence)(shmem_ctx_t ctx);
void FARPUT_NAME(shmem_quiet)(void);
void FARPUT_NAME(shmem_ctx_quiet)(shmem_ctx_t ctx);
FARPUT_BOTH(void, _pe_quiet, const int* target_pes, size_t npes)
FARPUT_WAIT_TYPES(FARPUT_WAITS, )
void FARPUT_NAME(shmem_set_lock)(long* lock);
int FARPUT_NAME(shmem_test_lock)(long* lock);
void FARPUT_NAME(shmem_clear_lock)(long* lock);

/* Collectives */
void FARPUT_NAME(shmem_barrier_all)(void);
void FARPUT_NAME(shmem_sync_all)(void);
int FARPUT_NAME(shmem_team_sync)(shmem_team_t team);
FARPUT_REAL_TYPES(FARPUT_COLLECTIVES, )
FARPUT_COLLECTIVES(, void, mem)
FARPUT_INTEGER_TYPES(FARPUT_REDUCTION, _and)
FARPUT_INTEGER_TYPES(FARPUT_REDUCTION, _or)
FARPUT_INTEGER_TYPES(FARPUT_REDUCTION, _xor)
FARPUT_REAL_TYPES(FARPUT_REDUCTION, _max)
FARPUT_REAL_TYPES(FARPUT_REDUCTION, _min)
FARPUT_NUMBER_TYPES(FARPUT_REDUCTION, _sum)
FARPUT_NUMBER_TYPES(FARPUT_REDUCTION, _prod)
FARPUT_NUMBER_TYPES(FARPUT_SCAN, _sum_inscan)
FARPUT_NUMBER_TYPES(FARPUT_SCAN, _sum_exscan)

/* Deprecated, as are the `_to_all` and `_wait` forms above */
void FARPUT_NAME(start_pes)(int npes);
int FARPUT_NAME(_my_pe)(void);
int FARPUT_NAME(_num_pes)(void);
void* FARPUT_NAME(shmalloc)(size_t size);
void* FARPUT_NAME(shmemalign)(size_t alignment, size_t size);
void* FARPUT_NAME(shrealloc)(void* ptr, size_t size);
void FARPUT_NAME(shfree)(void* ptr);
FARPUT_SWAP_TYPES(FARPUT_OLD_SWAPS, )
FARPUT_ATOMIC_TYPES(FARPUT_OLD_ATOMICS, )
FARPUT_WORD_SIZES(FARPUT_OLD_COLLECTIVES, )
void FARPUT_NAME(shmem_barrier)(FARPUT_ACTIVE_SET, long* pSync);
void FARPUT_NAME(shmem_sync)(FARPUT_ACTIVE_SET, long* pSync);
long FARPUT_NAME(shmem_swap)(long* dest, long value, int pe);
void FARPUT_NAME(shmem_wait_until)(long* ivar, int cmp, long cmp_value);
void FARPUT_NAME(shmem_wait)(long* ivar, long cmp_value);
void FARPUT_NAME(shmem_clear_cache_inv)(void);
void FARPUT_NAME(shmem_set_cache_inv)(void);
void FARPUT_NAME(shmem_udcflush)(void);
void FARPUT_NAME(shmem_clear_cache_line_inv)(void* dest);
void FARPUT_NAME(shmem_set_cache_line_inv)(void* dest);
void FARPUT_NAME(shmem_udcflush_line)(void* dest);

/* NOLINTEND(bugprone-macro-parentheses) */
/* clang-format on */
