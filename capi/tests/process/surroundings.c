/* The library beside a program's descriptors, signals, threads and limits. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): it gives `dladdr`. */
#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <shmem.h>
#include <sys/time.h>

#include "cases.h"

static long word = 41;

static int next_pe(void) { return (shmem_my_pe() + 1) % shmem_n_pes(); }

static void job(void) {
    shmem_init();
    long* array = shmem_malloc(40 << 20);
    CHECK(array);
    shmem_long_p(array, 7, next_pe());
    shmem_long_atomic_inc(&word, next_pe());
    shmem_barrier_all();
    CHECK(*array == 7 && word == 42);
    shmem_finalize();
}

/* Run with all three standard descriptors closed. Over MPI, placeholders fill them. */
static void closed(void) {
    shmem_init();
    shmem_ctx_t ctx;
    CHECK(shmem_ctx_create(0, &ctx) == 0 && shmem_malloc(1 << 20));
    for (int fd = 0; fd < 3; fd++)
        CHECK(getenv("OMPI_COMM_WORLD_RANK") ? write(fd, "!", 1) == -1 : fcntl(fd, F_GETFD) == -1);
    job();
    shmem_finalize();
}

static void threads_take_no_signal(void) {
    shmem_init();
    sigset_t all, pending;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    const int numbers[] = {SIGUSR1, SIGTERM, SIGALRM, SIGINT, SIGRTMIN};
    for (size_t nth = 0; nth < sizeof numbers / sizeof *numbers; nth++) {
        kill(getpid(), numbers[nth]);
        usleep(20000);
        CHECK(sigpending(&pending) == 0 && sigismember(&pending, numbers[nth]));
    }
    shmem_finalize();
}

static void nothing(int number) { (void)number; }

static void under_a_timer(void) {
    struct sigaction without_restart = {.sa_handler = nothing};
    struct itimerval often = {{0, 200}, {0, 200}};
    sigaction(SIGALRM, &without_restart, NULL);
    setitimer(ITIMER_REAL, &often, NULL);
    job();
}

static void exit_with_wanted_status(int number) {
    (void)number;
    /* NOLINTNEXTLINE(bugprone-signal-handler): programs do this, so it must work. */
    exit(getenv("WELL") ? 0 : 3);
}

/* A signal that comes between two calls is ignored, so that every PE's exit interrupts one. */
static void exit_if_in_a_call(int number) {
    void* frames[64];
    Dl_info place;
    /* NOLINTBEGIN(bugprone-signal-handler): `exit` is no safer. */
    for (int nth = backtrace(frames, 64); nth-- > 0;)
        if (dladdr(frames[nth], &place) && strstr(place.dli_fname, "libfarput"))
            exit_with_wanted_status(number);
    /* NOLINTEND(bugprone-signal-handler) */
}

static void* block;

static void clean_up(void) {
    shmem_free(block);
    printf("PE %d has cleaned up\n", shmem_my_pe());
    shmem_barrier_all();
    shmem_finalize();
}

static void exits_in_handler(void) {
    shmem_init();
    block = shmem_malloc(8);
    if (getenv("CLEAN_UP"))
        atexit(clean_up);
    signal(SIGALRM, exit_if_in_a_call);
    shmem_barrier_all();
    ualarm(100000, 2000);
    for (;;) {
        shmem_long_p(&word, 1, next_pe());
        shmem_quiet();
    }
}

/* The signal comes outside the library, so the exit handler can still use it. */
static void exits_in_handler_outside(void) {
    shmem_init();
    block = shmem_malloc(8);
    atexit(clean_up);
    signal(SIGALRM, exit_with_wanted_status);
    raise(SIGALRM);
}

/* Its signals are blocked like those of the library's threads, but it is the program's. */
static void* late_worker(void* unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    usleep(300000);
    shmem_barrier_all();
    puts("the worker has finished");
    return unused;
}

static void main_thread_leaves(void) {
    pthread_t thread;
    shmem_init();
    CHECK(pthread_create(&thread, NULL, late_worker, NULL) == 0);
    pthread_exit(NULL);
}

/* Run in a cgroup of 200 MiB, with a heap of 1 GiB. */
static void in_small_cgroup(void) {
    shmem_init();
    CHECK(!shmem_malloc(600 << 20));
    /* Each PE's part would fit, but not both. Neither keeps what it got. */
    CHECK(!shmem_malloc(150 << 20));
    /* An untouched object counts until it is freed, and a freed one makes room at once. */
    char* first = shmem_malloc(60 << 20);
    CHECK(first && !shmem_malloc(60 << 20));
    memset(first, 1, 60 << 20);
    char* small = shmem_malloc(1);
    shmem_free(first);
    char* second = shmem_calloc(70 << 20, 1);
    CHECK(small && second > small);
    shmem_free(second);
    size_t total = 0;
    for (char* part; (part = shmem_malloc(1 << 20)); total += 1 << 20)
        memset(part, 1, 1 << 20);
    CHECK(total > 60 << 20 && total < 100 << 20);
    shmem_finalize();
}

/* The two calls of getppid mark, for strace, a part that must make no system call. It uses too
 * little memory for any to be returned meanwhile. */
static void reuses_heap(void) {
    shmem_init();
    shmem_free(shmem_malloc(3 << 20));
    getppid();
    for (size_t bytes = 1; bytes <= 2 << 20; bytes *= 2) {
        char *plain = shmem_realloc(shmem_malloc(bytes / 2 + 1), bytes),
             *zeroed = shmem_calloc(9, 1);
        CHECK(plain && zeroed);
        shmem_free(plain);
        shmem_free(zeroed);
    }
    getppid();
    shmem_finalize();
}

int main(int count, char** arguments) {
    CASE(job);
    CASE(closed);
    CASE(threads_take_no_signal);
    CASE(under_a_timer);
    CASE(exits_in_handler);
    CASE(exits_in_handler_outside);
    CASE(main_thread_leaves);
    CASE(in_small_cgroup);
    CASE(reuses_heap);
    return 2;
}
