// Output that is still buffered when PE 1 calls shmem_global_exit. PE 0 computes, PE 2 waits in a
// call, and PE 3 waits with its stream locked.
#include <fstream>
#include <iostream>
#include <string>

#include <shmem.h>
#include <unistd.h>

static std::ofstream journal;

static void count_until_the_end(int me) {
    if (me == 0)
        for (long number = 1;; number++)
            std::cout << number << '\n';
    usleep(100000);
    if (me == 1)
        shmem_global_exit(7);
    shmem_barrier_all();
}

int main(int count, char** arguments) {
    std::ios::sync_with_stdio(false);
    shmem_init();
    const int me = shmem_my_pe();
    if (count > 1 && arguments[1] == std::string("counting"))
        count_until_the_end(me);
    journal.open("journal" + std::to_string(me));
    journal << "journal of PE " << me << '\n';
    // This much fills a pipe. The rest then waits for the reader.
    const std::string filling(65536, '\n');
    if (me == 0 && count > 1 && write(STDOUT_FILENO, filling.data(), filling.size()) < 0)
        return 2;
    shmem_barrier_all();
    // PE 1 has nothing for the pipe, so it exits long before the others can.
    if (me != 1) {
        printf("C of PE %d\n", me);
        std::cout << "C++ of PE " << me << '\n';
    }
    if (me == 3)
        flockfile(stdout);
    shmem_barrier_all();
    if (me == 1)
        shmem_global_exit(7);
    while (me == 0)
        pause();
    shmem_barrier_all();
}
