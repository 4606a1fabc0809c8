/* It stands for the header of another library. */
#define OTHER_SHMEM 1
