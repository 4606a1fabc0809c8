/* Loads the library as a language binding does. With an argument, a thread is running by then. */
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "check.h"

#define LOADED(name) (__extension__(__typeof__(name)*) dlsym(library, #name))

static void* idle(void* unused) {
    pause();
    return unused;
}

int main(int count, char** arguments) {
    static long word;
    /* The loader writes its pointer, so it is not among the other constants. */
    static const struct {
        const char* name;
        long number;
    } entry = {"seven", 7};
    pthread_t thread;
    (void)arguments;
    CHECK(count == 1 || pthread_create(&thread, NULL, idle, NULL) == 0);
    void* library = dlopen("libfarput.so", RTLD_NOW | (count == 1 ? RTLD_LOCAL : RTLD_GLOBAL));
    CHECK(library);
    LOADED(shmem_init)();
    me = LOADED(shmem_my_pe)();
    long* sum = LOADED(shmem_calloc)(1, sizeof *sum);
    LOADED(shmem_long_atomic_inc)(sum, 0);
    LOADED(shmem_barrier_all)();
    CHECK(LOADED(shmem_long_g)(sum, 0) == LOADED(shmem_n_pes)());
    CHECK(LOADED(shmem_addr_accessible)(&word, 0) == (count == 1));
    CHECK(count > 1 || LOADED(shmem_long_g)(&entry.number, 0) == 7);
    LOADED(shmem_finalize)();
    CHECK(dlclose(library) == 0);
}
