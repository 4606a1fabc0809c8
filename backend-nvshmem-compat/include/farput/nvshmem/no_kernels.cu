// farput-nvcc adds this to a program that has no CUDA source, so that its module has the header.
#include <farput/nvshmem.cuh>
