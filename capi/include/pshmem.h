/* OpenSHMEM's profiling interface. Every function is also called pNAME, and NAME is a weak symbol:
 * a tool defines its own, which calls pNAME. */
#ifndef FARPUT_PSHMEM_H
#define FARPUT_PSHMEM_H

#include "shmem.h"

/* As in shmem.h. */
#if defined(__cplusplus) ? __cplusplus < 201103L                                                   \
                         : !defined(__STDC_VERSION__) || __STDC_VERSION__ < 199901L
#pragma GCC system_header
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define FARPUT_NAME(name) p##name
#include "farput/shmem/calls.h"
#undef FARPUT_NAME

#ifdef __cplusplus
}
#endif

#endif
