/* OpenSHMEM's C11 generic forms. Each picks the typed function by what its first pointer points
 * to, and the form with a context if the first argument is one. */
#ifndef FARPUT_SHMEM_GENERIC_H
#define FARPUT_SHMEM_GENERIC_H

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names */

#define FARPUT_FIRST(first, ...) (first)
#define FARPUT_SECOND(first, second, ...) (second)
#define FARPUT_CHOICE(N, T, prefix, name) , T: prefix##N##name
#define FARPUT_SELECT(SET, prefix, name, pointer) _Generic(*pointer SET(FARPUT_CHOICE, prefix, name))
#define FARPUT_IF_CTX(yes, no, ...) _Generic(FARPUT_FIRST(__VA_ARGS__), shmem_ctx_t: yes, default: no)
#define FARPUT_POINTER(...) \
    FARPUT_IF_CTX(FARPUT_SECOND(__VA_ARGS__, 0), FARPUT_FIRST(__VA_ARGS__), __VA_ARGS__)

#define FARPUT_BY_FIRST(SET, name, ...) \
    FARPUT_SELECT(SET, shmem, name, FARPUT_FIRST(__VA_ARGS__))(__VA_ARGS__)
#define FARPUT_BY_SECOND(SET, name, ...) \
    FARPUT_SELECT(SET, shmem, name, FARPUT_SECOND(__VA_ARGS__))(__VA_ARGS__)
#define FARPUT_BY_EITHER(SET, name, ...) \
    FARPUT_IF_CTX(FARPUT_SELECT(SET, shmem_ctx, name, FARPUT_POINTER(__VA_ARGS__)), \
                  FARPUT_SELECT(SET, shmem, name, FARPUT_POINTER(__VA_ARGS__)), \
                  __VA_ARGS__)(__VA_ARGS__)

#define shmem_p(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _p, __VA_ARGS__)
#define shmem_g(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _g, __VA_ARGS__)
#define shmem_put(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _put, __VA_ARGS__)
#define shmem_get(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _get, __VA_ARGS__)
#define shmem_put_nbi(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _put_nbi, __VA_ARGS__)
#define shmem_get_nbi(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _get_nbi, __VA_ARGS__)
#define shmem_put_signal(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _put_signal, __VA_ARGS__)
#define shmem_put_signal_nbi(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _put_signal_nbi, __VA_ARGS__)
#define shmem_iput(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _iput, __VA_ARGS__)
#define shmem_iget(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _iget, __VA_ARGS__)
#define shmem_ibput(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _ibput, __VA_ARGS__)
#define shmem_ibget(...) FARPUT_BY_EITHER(FARPUT_REAL_DISTINCT, _ibget, __VA_ARGS__)

#define shmem_atomic_fetch(...) FARPUT_BY_EITHER(FARPUT_SWAP_DISTINCT, _atomic_fetch, __VA_ARGS__)
#define shmem_atomic_fetch_nbi(...) FARPUT_BY_EITHER(FARPUT_SWAP_DISTINCT, _atomic_fetch_nbi, __VA_ARGS__)
#define shmem_atomic_set(...) FARPUT_BY_EITHER(FARPUT_SWAP_DISTINCT, _atomic_set, __VA_ARGS__)
#define shmem_atomic_swap(...) FARPUT_BY_EITHER(FARPUT_SWAP_DISTINCT, _atomic_swap, __VA_ARGS__)
#define shmem_atomic_swap_nbi(...) FARPUT_BY_EITHER(FARPUT_SWAP_DISTINCT, _atomic_swap_nbi, __VA_ARGS__)

#define shmem_atomic_compare_swap(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_compare_swap, __VA_ARGS__)
#define shmem_atomic_compare_swap_nbi(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_compare_swap_nbi, __VA_ARGS__)
#define shmem_atomic_inc(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc_nbi(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_inc_nbi, __VA_ARGS__)
#define shmem_atomic_add(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_add, __VA_ARGS__)
#define shmem_atomic_fetch_add(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_add, __VA_ARGS__)
#define shmem_atomic_fetch_add_nbi(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_add_nbi, __VA_ARGS__)
#define shmem_atomic_and(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_and, __VA_ARGS__)
#define shmem_atomic_fetch_and(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_and, __VA_ARGS__)
#define shmem_atomic_fetch_and_nbi(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_and_nbi, __VA_ARGS__)
#define shmem_atomic_or(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_or, __VA_ARGS__)
#define shmem_atomic_fetch_or(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_or, __VA_ARGS__)
#define shmem_atomic_fetch_or_nbi(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_or_nbi, __VA_ARGS__)
#define shmem_atomic_xor(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor_nbi(...) FARPUT_BY_EITHER(FARPUT_ATOMIC_DISTINCT, _atomic_fetch_xor_nbi, __VA_ARGS__)

#define shmem_wait_until(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _wait_until, __VA_ARGS__)
#define shmem_wait_until_all(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _wait_until_all, __VA_ARGS__)
#define shmem_wait_until_all_vector(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _wait_until_all_vector, __VA_ARGS__)
#define shmem_wait_until_any(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _wait_until_any, __VA_ARGS__)
#define shmem_wait_until_any_vector(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _wait_until_any_vector, __VA_ARGS__)
#define shmem_wait_until_some(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _wait_until_some, __VA_ARGS__)
#define shmem_wait_until_some_vector(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _wait_until_some_vector, __VA_ARGS__)
#define shmem_test(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _test, __VA_ARGS__)
#define shmem_test_all(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _test_all, __VA_ARGS__)
#define shmem_test_all_vector(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _test_all_vector, __VA_ARGS__)
#define shmem_test_any(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _test_any, __VA_ARGS__)
#define shmem_test_any_vector(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _test_any_vector, __VA_ARGS__)
#define shmem_test_some(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _test_some, __VA_ARGS__)
#define shmem_test_some_vector(...) FARPUT_BY_FIRST(FARPUT_WAIT_DISTINCT, _test_some_vector, __VA_ARGS__)

#define shmem_broadcast(...) FARPUT_BY_SECOND(FARPUT_REAL_DISTINCT, _broadcast, __VA_ARGS__)
#define shmem_collect(...) FARPUT_BY_SECOND(FARPUT_REAL_DISTINCT, _collect, __VA_ARGS__)
#define shmem_fcollect(...) FARPUT_BY_SECOND(FARPUT_REAL_DISTINCT, _fcollect, __VA_ARGS__)
#define shmem_alltoall(...) FARPUT_BY_SECOND(FARPUT_REAL_DISTINCT, _alltoall, __VA_ARGS__)
#define shmem_alltoalls(...) FARPUT_BY_SECOND(FARPUT_REAL_DISTINCT, _alltoalls, __VA_ARGS__)
#define shmem_max_reduce(...) FARPUT_BY_SECOND(FARPUT_REAL_DISTINCT, _max_reduce, __VA_ARGS__)
#define shmem_min_reduce(...) FARPUT_BY_SECOND(FARPUT_REAL_DISTINCT, _min_reduce, __VA_ARGS__)

#define shmem_and_reduce(...) FARPUT_BY_SECOND(FARPUT_INTEGER_DISTINCT, _and_reduce, __VA_ARGS__)
#define shmem_or_reduce(...) FARPUT_BY_SECOND(FARPUT_INTEGER_DISTINCT, _or_reduce, __VA_ARGS__)
#define shmem_xor_reduce(...) FARPUT_BY_SECOND(FARPUT_INTEGER_DISTINCT, _xor_reduce, __VA_ARGS__)

#define shmem_sum_reduce(...) FARPUT_BY_SECOND(FARPUT_NUMBER_DISTINCT, _sum_reduce, __VA_ARGS__)
#define shmem_prod_reduce(...) FARPUT_BY_SECOND(FARPUT_NUMBER_DISTINCT, _prod_reduce, __VA_ARGS__)
#define shmem_sum_inscan(...) FARPUT_BY_SECOND(FARPUT_NUMBER_DISTINCT, _sum_inscan, __VA_ARGS__)
#define shmem_sum_exscan(...) FARPUT_BY_SECOND(FARPUT_NUMBER_DISTINCT, _sum_exscan, __VA_ARGS__)

#define shmem_signal_set(...) \
    FARPUT_IF_CTX(shmem_ctx_signal_set, shmem_signal_set, __VA_ARGS__)(__VA_ARGS__)
#define shmem_signal_add(...) \
    FARPUT_IF_CTX(shmem_ctx_signal_add, shmem_signal_add, __VA_ARGS__)(__VA_ARGS__)
#define shmem_sync(...) \
    _Generic(FARPUT_FIRST(__VA_ARGS__, 0), shmem_team_t: shmem_team_sync, default: shmem_sync)(__VA_ARGS__)

/* Deprecated */
#define shmem_fetch(...) FARPUT_BY_FIRST(FARPUT_SWAP_DISTINCT, _fetch, __VA_ARGS__)
#define shmem_set(...) FARPUT_BY_FIRST(FARPUT_SWAP_DISTINCT, _set, __VA_ARGS__)
#define shmem_swap(...) FARPUT_BY_FIRST(FARPUT_SWAP_DISTINCT, _swap, __VA_ARGS__)
#define shmem_cswap(...) FARPUT_BY_FIRST(FARPUT_ATOMIC_DISTINCT, _cswap, __VA_ARGS__)
#define shmem_fadd(...) FARPUT_BY_FIRST(FARPUT_ATOMIC_DISTINCT, _fadd, __VA_ARGS__)
#define shmem_add(...) FARPUT_BY_FIRST(FARPUT_ATOMIC_DISTINCT, _add, __VA_ARGS__)
#define shmem_finc(...) FARPUT_BY_FIRST(FARPUT_ATOMIC_DISTINCT, _finc, __VA_ARGS__)
#define shmem_inc(...) FARPUT_BY_FIRST(FARPUT_ATOMIC_DISTINCT, _inc, __VA_ARGS__)

/* NOLINTEND(bugprone-macro-parentheses) */
/* clang-format on */

#endif
