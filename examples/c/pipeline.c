/* Passes blocks round a ring of PEs with farput.h, each PE adding to them, and checks the sums.
 *
 *     oshcc pipeline.c -o pipeline && oshrun -np 4 ./pipeline */
#include <farput.h>
#include <stdio.h>

enum { LENGTH = 4096 };

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const farput_status status = (call);                                                       \
        if (status != FARPUT_OK) {                                                                 \
            return status;                                                                         \
        }                                                                                          \
    } while (0)

/* Symmetric: every PE has one, and names a peer's by the address of its own. */
struct Shared {
    int64_t inboxes[2][LENGTH];
    uint64_t arrived; /* how many blocks the previous PE has sent */
    uint64_t taken;   /* how many of ours the next PE has read */
    int64_t wrong;
};

/* After one step for each PE, a block is home again, and all have added their rank to it. */
static farput_status circulate(farput_job* job, int64_t* wrong) {
    farput_context* pe = farput_job_context(job);
    const int rank = farput_rank(job), size = farput_size(job);
    const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    void* memory = NULL;
    TRY(farput_alloc_zeroed(job, sizeof(struct Shared), &memory));
    struct Shared* shared = memory;

    int64_t block[LENGTH];
    for (int i = 0; i < LENGTH; ++i) {
        block[i] = (int64_t)rank * LENGTH + i;
    }
    for (uint64_t step = 0; step < (uint64_t)size; ++step) {
        int64_t* inbox = shared->inboxes[step % 2];
        if (step >= 2) {
            TRY(farput_wait_until(pe, &shared->taken, FARPUT_GE, step - 1, NULL));
        }
        TRY(farput_put_signal(pe, inbox, block, sizeof block, &shared->arrived, FARPUT_SIGNAL_ADD,
                              1, next));
        TRY(farput_fence(pe));
        TRY(farput_wait_until(pe, &shared->arrived, FARPUT_GT, step, NULL));
        for (int i = 0; i < LENGTH; ++i) {
            block[i] = inbox[i] + rank;
        }
        TRY(farput_atomic64(pe, &shared->taken, FARPUT_ATOMIC_ADD, 1, NULL, previous));
    }

    for (int i = 0; i < LENGTH; ++i) {
        shared->wrong += block[i] != (int64_t)rank * LENGTH + i + (int64_t)size * (size - 1) / 2;
    }
    TRY(farput_reduce(pe, farput_team_world(job), &shared->wrong, &shared->wrong, 1, FARPUT_INT64,
                      FARPUT_SUM));
    *wrong = shared->wrong;
    return farput_free(job, shared);
}

int main(void) {
    const farput_setting settings[] = {{"heap", "host"}, {"heap_size", "1M"}, {"timeout", "60s"}};
    farput_job* job = NULL;
    int64_t wrong = 0;
    if (farput_start(settings, 3, &job) != FARPUT_OK || circulate(job, &wrong) != FARPUT_OK) {
        fprintf(stderr, "pipeline: %s\n", farput_error_message());
        farput_fail(job);
        return 1;
    }
    if (farput_rank(job) == 0) {
        printf("%s: %d PEs\n", wrong == 0 ? "verified" : "MISMATCH", farput_size(job));
    }
    if (farput_finish(job) != FARPUT_OK) {
        fprintf(stderr, "pipeline: %s\n", farput_error_message());
        return 1;
    }
    return wrong != 0;
}
