/* parent before|after|fork COMMAND: runs the command before or after it joins its job. With `fork`,
 * a forked child joins in its place. */
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

int main(int count, char** arguments) {
    CHECK(count == 3);
    int status = 0;
    if (strcmp(arguments[1], "fork") == 0 && fork() != 0)
        return wait(&status) < 0 || status != 0;
    if (strcmp(arguments[1], "before") == 0)
        CHECK(system(arguments[2]) == 0);
    start();
    if (strcmp(arguments[1], "after") == 0 && me == 0)
        CHECK(system(arguments[2]) == 0);
    shmem_finalize();
}
