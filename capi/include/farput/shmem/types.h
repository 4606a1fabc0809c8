/* The table of types, from which every typed OpenSHMEM function and generic form is generated.
 *
 * A set calls X(name, type, ...) for each of its types. Names begin with an underscore, so that a
 * program's own macros cannot replace them. No macro here is a promised interface. */
#ifndef FARPUT_SHMEM_TYPES_H
#define FARPUT_SHMEM_TYPES_H

/* clang-format off */

/* Each type, once. */
#define FARPUT_CHARS(X, ...) \
    X(_char, char, __VA_ARGS__) \
    X(_schar, signed char, __VA_ARGS__) \
    X(_uchar, unsigned char, __VA_ARGS__)
#define FARPUT_SHORTS(X, ...) \
    X(_short, short, __VA_ARGS__) \
    X(_ushort, unsigned short, __VA_ARGS__)
#define FARPUT_WORDS(X, ...) \
    X(_int, int, __VA_ARGS__) \
    X(_long, long, __VA_ARGS__) \
    X(_longlong, long long, __VA_ARGS__) \
    X(_uint, unsigned int, __VA_ARGS__) \
    X(_ulong, unsigned long, __VA_ARGS__) \
    X(_ulonglong, unsigned long long, __VA_ARGS__)
#define FARPUT_NARROW_ALIASES(X, ...) \
    X(_int8, int8_t, __VA_ARGS__) \
    X(_int16, int16_t, __VA_ARGS__) \
    X(_uint8, uint8_t, __VA_ARGS__) \
    X(_uint16, uint16_t, __VA_ARGS__)
#define FARPUT_WORD_ALIASES(X, ...) \
    X(_int32, int32_t, __VA_ARGS__) \
    X(_int64, int64_t, __VA_ARGS__) \
    X(_uint32, uint32_t, __VA_ARGS__) \
    X(_uint64, uint64_t, __VA_ARGS__) \
    X(_size, size_t, __VA_ARGS__) \
    X(_ptrdiff, ptrdiff_t, __VA_ARGS__)
#define FARPUT_FLOATS(X, ...) \
    X(_float, float, __VA_ARGS__) \
    X(_double, double, __VA_ARGS__)
#define FARPUT_LONG_DOUBLE(X, ...) \
    X(_longdouble, long double, __VA_ARGS__)
#define FARPUT_COMPLEX(X, ...) \
    X(_complexf, farput_shmem_complexf, __VA_ARGS__) \
    X(_complexd, farput_shmem_complexd, __VA_ARGS__)

/* The untyped forms: X(name, bytes in an element, ...). */
#define FARPUT_SIZES(X, ...) \
    X(8, 1, __VA_ARGS__) X(16, 2, __VA_ARGS__) FARPUT_WORD_SIZES(X, __VA_ARGS__) X(128, 16, __VA_ARGS__)
#define FARPUT_WORD_SIZES(X, ...) X(32, 4, __VA_ARGS__) X(64, 8, __VA_ARGS__)

/* The distinct types of each family, among which a generic form selects. */
#define FARPUT_ATOMIC_DISTINCT(...) FARPUT_WORDS(__VA_ARGS__)
#define FARPUT_SWAP_DISTINCT(...) FARPUT_ATOMIC_DISTINCT(__VA_ARGS__) FARPUT_FLOATS(__VA_ARGS__)
#define FARPUT_WAIT_DISTINCT(...) FARPUT_ATOMIC_DISTINCT(__VA_ARGS__) FARPUT_SHORTS(__VA_ARGS__)
#define FARPUT_INTEGER_DISTINCT(...) FARPUT_WAIT_DISTINCT(__VA_ARGS__) FARPUT_CHARS(__VA_ARGS__)
#define FARPUT_REAL_DISTINCT(...) \
    FARPUT_INTEGER_DISTINCT(__VA_ARGS__) FARPUT_FLOATS(__VA_ARGS__) FARPUT_LONG_DOUBLE(__VA_ARGS__)
#define FARPUT_NUMBER_DISTINCT(...) FARPUT_REAL_DISTINCT(__VA_ARGS__) FARPUT_COMPLEX(__VA_ARGS__)

/* All the types of each family. Bitwise and deprecated calls take more than the standard asks. */
#define FARPUT_ALIASES(...) FARPUT_NARROW_ALIASES(__VA_ARGS__) FARPUT_WORD_ALIASES(__VA_ARGS__)
#define FARPUT_ATOMIC_TYPES(...) FARPUT_ATOMIC_DISTINCT(__VA_ARGS__) FARPUT_WORD_ALIASES(__VA_ARGS__)
#define FARPUT_SWAP_TYPES(...) FARPUT_SWAP_DISTINCT(__VA_ARGS__) FARPUT_WORD_ALIASES(__VA_ARGS__)
#define FARPUT_WAIT_TYPES(...) FARPUT_WAIT_DISTINCT(__VA_ARGS__) FARPUT_WORD_ALIASES(__VA_ARGS__)
#define FARPUT_INTEGER_TYPES(...) FARPUT_INTEGER_DISTINCT(__VA_ARGS__) FARPUT_ALIASES(__VA_ARGS__)
#define FARPUT_REAL_TYPES(...) FARPUT_REAL_DISTINCT(__VA_ARGS__) FARPUT_ALIASES(__VA_ARGS__)
#define FARPUT_NUMBER_TYPES(...) FARPUT_NUMBER_DISTINCT(__VA_ARGS__) FARPUT_ALIASES(__VA_ARGS__)

/* clang-format on */

__extension__ typedef float _Complex farput_shmem_complexf;
__extension__ typedef double _Complex farput_shmem_complexd;

#endif
