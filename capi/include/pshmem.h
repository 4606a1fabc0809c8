/* The profiling interface of OpenSHMEM. */
#include "shmem.h"
