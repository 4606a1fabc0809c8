/* Extensions to OpenSHMEM. The standard requires this header; what farput adds is in farput.h. */
#include "shmem.h"
