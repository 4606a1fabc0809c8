/* Static data as it becomes symmetric. With LOADED, the library comes by `dlopen`. */
#include <dlfcn.h>
#include <pthread.h>
#include <shmem.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "cases.h"

#ifdef LOADED
#define CALL(name) (__extension__(__typeof__(name)*) dlsym(dlopen("libfarput.so", RTLD_NOW), #name))
#else
#define CALL(name) name
#endif

#ifdef WITHOUT_MPI
/* MPI has no static library, and this is all of it that a job over shared memory calls. */
int MPI_Initialized(int* flag) { return *flag = 0; }
#endif

enum { PAGE = 1 << 16 };

static long word;
static char pages[3][PAGE] __attribute__((aligned(PAGE)));
char zeros[1 << 30], initialised[48 << 20] = {[0] = 1, [8 << 20] = 2};

static void put_arrives(void) {
    CALL(shmem_long_p)(&word, 7, (CALL(shmem_my_pe)() + 1) % CALL(shmem_n_pes)());
    CALL(shmem_barrier_all)();
    CHECK(word == 7);
    CALL(shmem_finalize)();
}

static atomic_long total, stop;

static void* count_up(void* own) {
    for (; !stop; ++*(long*)own)
        total++;
    return NULL;
}

static void keeps_writes(void) {
    pthread_t thread;
    long own = 0;
    CHECK(pthread_create(&thread, NULL, count_up, &own) == 0);
    while (total == 0)
        usleep(100);
    CALL(shmem_init)();
    stop = 1;
    CHECK(pthread_join(thread, NULL) == 0 && total == own);
    put_arrives();
}

static void check_protections(void) {
    CHECK(mapping_has(pages[0], "", " ---") && mapping_has(pages[1], "", " r--"));
    CHECK(mapping_has(pages[2], "", " rw-") && pages[1][0] == 2);
    CHECK(mprotect(pages[0], PAGE, PROT_READ) == 0 && pages[0][0] == 1);
}

static void keeps_protections(void) {
    pages[0][0] = 1, pages[1][0] = 2;
    CHECK(mprotect(pages[0], PAGE, PROT_NONE) == 0 && mprotect(pages[1], PAGE, PROT_READ) == 0);
    CALL(shmem_init)();
    pid_t child = fork();
    CHECK(child == 0 || succeeds(child));
    check_protections();
    if (child == 0)
        _exit(0);
    put_arrives();
}

static void touches_nothing(void) {
    zeros[5 << 20] = 3;
    CALL(shmem_init)();
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    CHECK(usage.ru_minflt < 10000 && usage.ru_maxrss < 40 << 10);
    CHECK(zeros[5 << 20] == 3 && initialised[0] == 1 && initialised[8 << 20] == 2);
    put_arrives();
}

/* The parent only waits, as a daemon's does. */
static void forks_first(void) {
    word = 1;
    pid_t child = fork();
    if (child != 0) {
        CHECK(succeeds(child) && word == 1);
        return;
    }
    CALL(shmem_init)();
    put_arrives();
}

#ifdef WITH_EARLY_HANDLERS
extern int forks_begun, forks_survived;

static void early_handlers(void) {
    CALL(shmem_init)();
    pid_t child = fork();
    if (child == 0)
        _exit(forks_begun != 1 || forks_survived != 1);
    CHECK(succeeds(child) && forks_begun == 1 && forks_survived == 0);
    put_arrives();
}
#endif

static bool is_dumped(const volatile void* address) {
    return !mapping_has(address, "VmFlags:", " dd");
}

static void core_dump(void) {
    CALL(shmem_init)();
    const int next = 1 - CALL(shmem_my_pe)();
    char* block = CALL(shmem_malloc)(5 << 20);
    CHECK(is_dumped(block) && is_dumped(block + (5 << 20) - 1) && is_dumped(&word));
    CHECK(!is_dumped(block + (16 << 20)) && !is_dumped(&zeros[100 << 20]));
    CHECK(!is_dumped(CALL(shmem_ptr)(block, next)) && !is_dumped(CALL(shmem_ptr)(&word, next)));
    *(volatile char*)&zeros[100 << 20] = 1;
    while (!is_dumped(&zeros[100 << 20]))
        usleep(10000);
    CHECK(!is_dumped(&zeros[200 << 20]));
    CALL(shmem_finalize)();
}

int main(int count, char** arguments) {
    CASE(keeps_writes);
    CASE(keeps_protections);
    CASE(touches_nothing);
    CASE(forks_first);
    CASE(core_dump);
#ifdef WITH_EARLY_HANDLERS
    CASE(early_handlers);
#endif
    return 2;
}
