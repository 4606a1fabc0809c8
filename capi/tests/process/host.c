/* Loads ./plugin.so. With LINKED, it has another copy of the library itself. */
#include <dlfcn.h>
#include <pthread.h>
#include <shmem.h>

#include "cases.h"

static long word;
static void* plugin;

static void add(void) { (__extension__(void (*)(long*)) dlsym(plugin, "add"))(&word); }

static void* idle(void* unused) { return unused; }

static void unloads(void) {
    add();
    CHECK(word == 1 && dlclose(plugin) == 0);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, idle, NULL) == 0);
    pid_t child = fork();
    word += child == 0;
    CHECK(child == 0 || (succeeds(child) && word == 1));
    if (child != 0)
        pthread_exit(NULL);
}

#ifdef LINKED
static void in_turn(void) {
    add();
    shmem_init();
    shmem_long_atomic_inc(&word, shmem_my_pe());
    shmem_finalize();
    add();
    CHECK(word == 3);
}

static void both_start(void) {
    shmem_init();
    add();
}

static void asks_the_other(void) {
    shmem_init();
    (__extension__(void (*)(void)) dlsym(plugin, "ask"))();
}
#endif

int main(int count, char** arguments) {
    plugin = dlopen("./plugin.so", RTLD_NOW);
    CHECK(plugin);
    CASE(unloads);
#ifdef LINKED
    CASE(in_turn);
    CASE(both_start);
    CASE(asks_the_other);
#endif
    return 2;
}
