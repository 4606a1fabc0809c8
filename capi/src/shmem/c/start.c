/* The functions that initialise OpenSHMEM. They have a file of their own, so that a static link
 * brings in its constructor only for a program that calls one. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): it gives `RTLD_NEXT`. */
#include <dlfcn.h>
#include <errno.h>

#include "define.h"

void farputi_handle_forks(void);
void farputi_prepare(bool is_called, bool sees_fork_handlers);
void farputi_unload(void);
int farputi_init(const char* call, bool may_fail);
void farputi_start_pes(const char* call);
void farputi_give_int(const char* call, int* out, int value);

/* `link-shared` defines this. The shared library holds this file whether it is called or not. */
extern char farputi_is_shared_library __attribute__((weak, visibility("hidden")));

typedef void Handler(void);
typedef int Register(Handler* before, Handler* in_parent, Handler* in_child, void* library);

/* glibc's `pthread_atfork` calls this. Ours must be the first handlers, even if another library
 * registers some before our constructor has run. */
static int register_after_ours(Handler* before, Handler* in_parent, Handler* in_child,
                               void* library) {
    farputi_handle_forks();
    Register* next = (Register*)dlsym(RTLD_NEXT, "__register_atfork");
    return next ? next(before, in_parent, in_child, library) : ENOSYS;
}
// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is glibc's.
Register __register_atfork __attribute__((weak, alias("register_after_ours")));

/* The priority puts these outside the program's own constructors and destructors. */
__attribute__((constructor(101))) static void load(void) {
    farputi_prepare(&farputi_is_shared_library == NULL,
                    (Register*)dlsym(RTLD_DEFAULT, "__register_atfork") == register_after_ours);
}
__attribute__((destructor(101))) static void unload(void) { farputi_unload(); }

DEFINE(void, _init, void) { farputi_init(CALL, false); }

DEFINE(int, _init_thread, int requested, int* provided) {
    (void)requested;
    /* Programs that do not care which level they get pass NULL here. */
    if (provided)
        farputi_give_int(CALL, provided, SHMEM_THREAD_MULTIPLE);
    return farputi_init(CALL, true);
}

DEFINE_AS(void, start_pes, int npes) {
    (void)npes;
    farputi_start_pes(CALL);
}
