// A profiling tool in C++: it replaces two functions, and sees the program's calls of them alone.
#include <pshmem.h>

#include <complex>

#include "check.h"

static int puts_seen, barriers_seen;

void shmem_long_p(long* dest, long value, int pe) {
    puts_seen++;
    pshmem_long_p(dest, value, pe);
}

void shmem_barrier_all() {
    barriers_seen++;
    pshmem_barrier_all();
}

// Its destructor runs after `main`, and must still find the job, except over MPI, which has ended.
static struct Library {
    ~Library() {
        if (!getenv("FARPUT_BACKEND"))
            shmem_finalize();
    }
} library;

int main() {
    static long word;
    static std::complex<double> number;
    start();
    shmem_pcontrol(1);
    shmem_long_p(&word, me, next);
    shmem_barrier_all();
    shmem_free(shmem_malloc(1));
    CHECK(word == previous && puts_seen == 1 && barriers_seen == 1);
    number = {1, -2};
    auto* in_c = reinterpret_cast<farput_shmem_complexd*>(&number);
    shmem_complexd_sum_reduce(SHMEM_TEAM_WORLD, in_c, in_c, 1);
    CHECK(number == std::complex<double>(pes, -2 * pes));
}
