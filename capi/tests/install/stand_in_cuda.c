// A libcuda.so.1 with just enough for gpu_buffer.c. Its one allocation faults if the CPU touches
// it.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { GRANULE = 2 << 20, SIZE = 10 * GRANULE, POINTER_MEMORY_TYPE = 2, MEMORY_TYPE_DEVICE = 2 };

static uintptr_t device;
static char contents[SIZE];

enum { NO_DEVICE = 100 };

int cuInit(void) { return getenv("STAND_IN_HAS_NO_GPU") ? NO_DEVICE : 0; }

int cuGetErrorString(int code, const char** text) {
    *text = code == NO_DEVICE ? "the stand-in has no GPU" : NULL;
    return *text == NULL;
}

int cuMemAlloc_v2(uintptr_t* address, size_t bytes) {
    void* closed = mmap(NULL, SIZE + GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *address = device = ((uintptr_t)closed + GRANULE - 1) / GRANULE * GRANULE;
    return closed == MAP_FAILED || bytes > SIZE;
}

int cuPointerGetAttributes(unsigned count, const int* asked, unsigned** values, uintptr_t address) {
    for (unsigned i = 0; i < count; ++i) {
        const int is_ours = device != 0 && address - device < SIZE;
        *values[i] = asked[i] == POINTER_MEMORY_TYPE && is_ours ? MEMORY_TYPE_DEVICE : 0;
    }
    return 0;
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, const void* from, size_t bytes) {
    memcpy(contents + (to - device), from, bytes);
    return 0;
}

int cuMemcpyDtoHAsync_v2(void* to, uintptr_t from, size_t bytes) {
    memcpy(to, contents + (from - device), bytes);
    return 0;
}

// Calls that write one value through their first argument, and calls that do nothing.
#define GIVES(name, Type, value)                                                                   \
    int name(Type* out) { return *out = (value), 0; }
#define SUCCEEDS(name)                                                                             \
    int name(void) { return 0; }

GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 0)
GIVES(cuDevicePrimaryCtxRetain, intptr_t, 0)
GIVES(cuCtxPopCurrent_v2, intptr_t, 0)
GIVES(cuStreamCreateWithPriority, intptr_t, 0)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
