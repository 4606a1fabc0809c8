/* OpenSHMEM 1.5 on farput. */
#ifndef FARPUT_SHMEM_H
#define FARPUT_SHMEM_H
#endif
