/* Collectives that move data, on teams and on active sets. */
#include "define.h"

/* As `Pattern` and `Collective` in collective.rs. */
enum pattern { BROADCAST, COLLECT, FCOLLECT, ALLTOALL, REDUCE, INSCAN, EXSCAN };

struct collective {
    const char* call;
    void* dest;
    const void* source;
    size_t nelems, unit;
    enum pattern pattern;
    int root;
    ptrdiff_t dst, sst;
    enum kind kind;
    enum operator op;
};

void farputi_on_team(const struct collective* collective, shmem_team_t team);
void farputi_on_set(const struct collective* collective, struct active_set set);

/* `fields` are those of the collective from `pattern` on, in parentheses. */
#define DESCRIBE(bytes, fields)                                                                    \
    &(struct collective) { CALL, dest, source, nelems, bytes, .pattern = SPREAD fields }

#define ON_TEAM(name, T, bytes, fields, ...)                                                       \
    DEFINE(int, name, shmem_team_t team, T* dest, const T* source, __VA_ARGS__) {                  \
        farputi_on_team(DESCRIBE(bytes, fields), team);                                            \
        return 0;                                                                                  \
    }

#define ON_SET(name, T, bytes, fields, ...)                                                        \
    DEFINE(void, name, T* dest, const T* source, __VA_ARGS__, FARPUT_ACTIVE_SET, long* pSync) {    \
        farputi_on_set(DESCRIBE(bytes, fields), ACTIVE_SET);                                       \
    }

#define MOVES(ON, N, S, T, bytes)                                                                  \
    ON(N##_broadcast##S, T, bytes, (BROADCAST, .root = root), size_t nelems, int root)             \
    ON(N##_collect##S, T, bytes, (COLLECT), size_t nelems)                                         \
    ON(N##_fcollect##S, T, bytes, (FCOLLECT), size_t nelems)                                       \
    ON(N##_alltoall##S, T, bytes, (ALLTOALL, .dst = 1, .sst = 1), size_t nelems)                   \
    ON(N##_alltoalls##S, T, bytes, (ALLTOALL, .dst = dst, .sst = sst), ptrdiff_t dst,              \
       ptrdiff_t sst, size_t nelems)

#define TYPED(N, T, ...) MOVES(ON_TEAM, N, , T, sizeof(T))
#define SIZED(S, bytes, ...) MOVES(ON_SET, , S, void, bytes)

FARPUT_REAL_TYPES(TYPED, )
MOVES(ON_TEAM, , mem, void, 1)
FARPUT_WORD_SIZES(SIZED, )

#define REDUCTION(N, T, name)                                                                      \
    ON_TEAM(N##name##_reduce, T, sizeof(T), (REDUCE, .kind = KIND(T), .op = OP##name),             \
            size_t nelems)                                                                         \
    DEFINE(void, N##name##_to_all, T* dest, const T* source, int nelems, FARPUT_ACTIVE_SET,        \
           T* pWrk, long* pSync) {                                                                 \
        (void)pWrk;                                                                                \
        farputi_on_set(DESCRIBE(sizeof(T), (REDUCE, .kind = KIND(T), .op = OP##name)),             \
                       ACTIVE_SET);                                                                \
    }

#define SCAN(N, T, name, pattern)                                                                  \
    ON_TEAM(N##name, T, sizeof(T), (pattern, .kind = KIND(T), .op = OP_sum), size_t nelems)

FARPUT_INTEGER_TYPES(REDUCTION, _and)
FARPUT_INTEGER_TYPES(REDUCTION, _or)
FARPUT_INTEGER_TYPES(REDUCTION, _xor)
FARPUT_REAL_TYPES(REDUCTION, _max)
FARPUT_REAL_TYPES(REDUCTION, _min)
FARPUT_NUMBER_TYPES(REDUCTION, _sum)
FARPUT_NUMBER_TYPES(REDUCTION, _prod)
FARPUT_NUMBER_TYPES(SCAN, _sum_inscan, INSCAN)
FARPUT_NUMBER_TYPES(SCAN, _sum_exscan, EXSCAN)
