/* What the tests of OpenSHMEM share. Each is a job of any size. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "PE %d, %s, line %d: %s\n", me, __func__, __LINE__, #condition),       \
            exit(99)))

/* The standard's sets of types, apart from the library's own table. */
/* clang-format off */
#define ATOMIC_TYPES(X, A) \
    X(_int, int, A) X(_long, long, A) X(_longlong, long long, A) X(_uint, unsigned, A) \
    X(_ulong, unsigned long, A) X(_ulonglong, unsigned long long, A) X(_int32, int32_t, A) \
    X(_int64, int64_t, A) X(_uint32, uint32_t, A) X(_uint64, uint64_t, A) X(_size, size_t, A) \
    X(_ptrdiff, ptrdiff_t, A)
#define SWAP_TYPES(X, A) ATOMIC_TYPES(X, A) X(_float, float, A) X(_double, double, A)
#define WAIT_TYPES(X, A) ATOMIC_TYPES(X, A) X(_short, short, A) X(_ushort, unsigned short, A)
#define INTEGER_TYPES(X, A) \
    WAIT_TYPES(X, A) X(_char, char, A) X(_schar, signed char, A) X(_uchar, unsigned char, A) \
    X(_int8, int8_t, A) X(_int16, int16_t, A) X(_uint8, uint8_t, A) X(_uint16, uint16_t, A)
#define REAL_TYPES(X, A) \
    INTEGER_TYPES(X, A) X(_float, float, A) X(_double, double, A) X(_longdouble, long double, A)
#define NUMBER_TYPES(X, A) \
    REAL_TYPES(X, A) X(_complexf, float _Complex, A) X(_complexd, double _Complex, A)
#define SIZES(X, A) X(8, , A) X(16, , A) X(32, , A) X(64, , A) X(128, , A)
/* clang-format on */

/* Calls a test's function for one type. */
#define RUN(N, T, test) test##N();

static int me, pes, next, previous;

static inline void start(void) {
    shmem_init();
    me = shmem_my_pe();
    pes = shmem_n_pes();
    next = (me + 1) % pes;
    previous = (me + pes - 1) % pes;
}
