// Puts from and gets into GPU memory that is not on the heap. It links NVIDIA's driver or a
// stand-in.
#include <farput.h>
#include <stdio.h>
#include <string.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxPushCurrent_v2(void* context);
int cuMemAlloc_v2(unsigned char** address, size_t bytes);

// More than the library copies at once.
enum { BYTES = (17 << 20) + 3 };
static unsigned char sent[BYTES], got[BYTES];

int main(void) {
    for (size_t i = 0; i < BYTES; ++i) {
        sent[i] = (unsigned char)(i % 251);
    }
    farput_job* job = NULL;
    void *gpu = NULL, *first = NULL, *second = NULL, *signal = NULL;
    unsigned char* buffer = NULL;
    uint64_t signalled = 0;
    if (farput_start(NULL, 0, &job) || farput_alloc(job, BYTES, 0, &first) ||
        farput_alloc(job, BYTES, 0, &second) || farput_alloc_zeroed(job, 8, &signal) || cuInit(0) ||
        cuDevicePrimaryCtxRetain(&gpu, 0) || cuCtxPushCurrent_v2(gpu) ||
        cuMemAlloc_v2(&buffer, BYTES)) {
        return printf("could not start: %s\n", farput_error_message()), 1;
    }
    farput_context* pe = farput_job_context(job);
    if (farput_put(pe, first, sent, BYTES, 0) || farput_quiet(pe) ||
        farput_get(pe, buffer, first, BYTES, 0) || farput_put_nbi(pe, second, buffer, 8, 0) ||
        farput_put_signal(pe, (char*)second + 8, buffer + 8, BYTES - 8, signal, FARPUT_SIGNAL_SET,
                          7, 0) ||
        farput_quiet(pe) || farput_get(pe, got, second, BYTES, 0) ||
        farput_get(pe, &signalled, signal, 8, 0) || farput_finish(job)) {
        return printf("a call failed: %s\n", farput_error_message()), 1;
    }
    puts(memcmp(sent, got, BYTES) == 0 && signalled == 7 ? "verified" : "wrong data");
    return 0;
}
