/* The functions that initialise OpenSHMEM. They have a file of their own, so that a static link
 * brings in its constructor only for a program that calls one. */
#include "define.h"

void farputi_prepare(bool is_called);
void farputi_unload(void);
int farputi_init(const char* call, bool may_fail);
void farputi_start_pes(const char* call);
void farputi_give_int(const char* call, int* out, int value);

/* `link-shared` defines this. The shared library holds this file whether it is called or not. */
extern char farputi_is_shared_library __attribute__((weak, visibility("hidden")));

/* The priority puts these outside the program's own constructors and destructors. */
__attribute__((constructor(101))) static void load(void) {
    farputi_prepare(&farputi_is_shared_library == NULL);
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
