#include <shmem.h>

int other = OTHER_SHMEM;
