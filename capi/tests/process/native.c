/* A program that uses farput.h alone. Its PEs are threads, which order their accesses through it.
 */
#include <farput.h>
#include <pthread.h>

#include "cases.h"

static farput_seats* seats;
static int ranks[2] = {0, 1};
static long notes[2];

static void* pe(void* own) {
    const int me = *(int*)own;
    farput_job* job;
    void* block;
    const farput_setting heap = {"FARPUT_HEAP_SIZE", "1M"};
    CHECK(farput_start_in_seat(&heap, 1, seats, me, &job) == FARPUT_OK);
    CHECK(farput_alloc_zeroed(job, 8, &block) == FARPUT_OK);
    farput_context* context = farput_job_context(job);
    notes[me] = me + 1;
    CHECK(farput_atomic64(context, block, FARPUT_ATOMIC_SET, 1, NULL, 1 - me) == FARPUT_OK);
    CHECK(farput_wait_until(context, block, FARPUT_EQ, 1, NULL) == FARPUT_OK);
    CHECK(notes[1 - me] == 2 - me);
    CHECK(farput_finish(job) == FARPUT_OK);
    return NULL;
}

int main(void) {
    pthread_t thread;
    CHECK(farput_seats_new(2, &seats) == FARPUT_OK);
    CHECK(pthread_create(&thread, NULL, pe, &ranks[1]) == 0);
    pe(&ranks[0]);
    CHECK(pthread_join(thread, NULL) == 0);
    farput_seats_free(seats);
    /* Only a program that uses OpenSHMEM has its static data shared. */
    CHECK(mapping_has(ranks, "", " rw-p") && mapping_has(notes, "", " rw-p"));
}
