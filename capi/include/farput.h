/* farput for runtimes written in C or C++: instances without global state, errors as return values,
 * the caller's own bootstrap, and the handle that kernels take.
 *
 *     farput_job* job;
 *     if (farput_start(NULL, 0, &job) != FARPUT_OK) {
 *         fprintf(stderr, "%s\n", farput_error_message());
 *     }
 *
 * - A call that fails sets the handles and addresses that it would have returned to NULL.
 * - Any thread may make any call. A call marked "collective" is made by all PEs or all members, in
 *   the same order; a wrong argument on one of them fails it on all.
 * - A handle is checked in each call: one that is NULL, closed or made up is an error.
 * - A symmetric object is named by its address in one of this PE's heaps.
 * - Later versions only add calls and enumerators. Treat an unknown status as a failure. */
#ifndef FARPUT_H
#define FARPUT_H

#include <stddef.h>
#include <stdint.h>

#define FARPUT_VERSION_MAJOR 0
#define FARPUT_VERSION_MINOR 1
#define FARPUT_VERSION_PATCH 0

#ifdef __cplusplus
extern "C" {
#endif

/* The version of the library in use, such as "0.1.0". */
const char* farput_version(void);

/* ---- Errors ---- */

typedef enum farput_status {
    FARPUT_OK = 0,
    FARPUT_ERROR_INVALID = 1,       /* an argument or a setting is wrong */
    FARPUT_ERROR_UNSUPPORTED = 2,   /* this build, machine or path cannot do it */
    FARPUT_ERROR_LIMIT = 3,         /* the heap is full, or something else has run out */
    FARPUT_ERROR_MISMATCH = 4,      /* PEs disagree, or a collective failed on another PE */
    FARPUT_ERROR_PEER_FAILED = 5,   /* a peer died or cannot be reached */
    FARPUT_ERROR_PEER_FINISHED = 6, /* a peer that is needed has finished, or freed the team */
    FARPUT_ERROR_TIMEOUT = 7,
    FARPUT_ERROR_STOPPED = 8, /* the context takes no more after an earlier error */
    FARPUT_ERROR_START = 9,   /* the PEs could not meet */
    FARPUT_ERROR_SYSTEM = 10, /* the OS, a driver or a network library refused */
    FARPUT_ERROR_INTERNAL = 11
} farput_status;

/* How much an error takes with it. */
typedef enum farput_loss {
    FARPUT_LOST_CALL = 0,    /* only the call */
    FARPUT_LOST_PEER = 1,    /* all that needs the PE that farput_error_pe names */
    FARPUT_LOST_TEAM = 2,    /* the team, whose members are out of step */
    FARPUT_LOST_CONTEXT = 3, /* the context or device: open another */
    FARPUT_LOST_JOB = 4
} farput_loss;

/* These describe the last call that failed on this thread. The message names the call, the cause
 * and what to change. It is never NULL, and stays until this thread's next failure. */
const char* farput_error_message(void);
farput_loss farput_error_loss(void);
int farput_error_pe(void); /* the PE that has gone, or has left the team; or -1 */

/* ---- Starting and ending ---- */

/* One PE's part in a job. A process may have several. */
typedef struct farput_job farput_job;

/* A setting as the environment would give it, over which it wins: {"FARPUT_HEAP_SIZE", "64M"}.
 * The prefix and the name's case are optional: {"timeout", "30s"}. Two more have no variable:
 * "job_name" keeps apart the jobs that the same processes start at once, and {"platform", "cpu"}
 * lets threads that run farput/device.hpp as plain C++ stand in for the GPU. */
typedef struct farput_setting {
    const char* name;
    const char* value;
} farput_setting;

/* Joins the job that a launcher has started. With no launcher, it is a job of one PE. */
farput_status farput_start(const farput_setting* settings, size_t count, farput_job** job);

/* Names a job that no launcher describes. Whoever has it can join, so treat it as a secret. */
typedef struct farput_id {
    unsigned char bytes[128];
} farput_id;

/* One PE makes an id and gives it to the others. A local one opens no network port. */
farput_status farput_id_local(farput_id* id);
farput_status farput_id_networked(farput_id* id);
farput_status farput_start_with_id(const farput_setting* settings, size_t count,
                                   const farput_id* id, int rank, int size, farput_job** job);

/* Fills `all` with every rank's `bytes` bytes at `mine`, in rank order. Returns 0, or a code of
 * the caller's own for the message. It must not throw. */
typedef int (*farput_all_gather)(void* user, const void* mine, void* all, size_t bytes);

/* Joins through the caller's all-gather, which runs only during this call and on this thread. */
farput_status farput_start_with_bootstrap(const farput_setting* settings, size_t count,
                                          farput_all_gather all_gather, void* user, int rank,
                                          int size, farput_job** job);

/* The seats of a job whose PEs are threads of this process. Each thread starts with its own rank.
 * A start with a null `job` gives its seat up, which fails that PE. Free them once every start has
 * returned. */
typedef struct farput_seats farput_seats;
farput_status farput_seats_new(int size, farput_seats** seats);
void farput_seats_free(farput_seats* seats);
farput_status farput_start_in_seat(const farput_setting* settings, size_t count,
                                   farput_seats* seats, int rank, farput_job** job);

/* A new handle to the job of shmem_init, whose heap it shares. The job lasts until both
 * shmem_finalize and farput_finish have been called. */
farput_status farput_shmem_job(farput_job** job);

/* Both free the job, whatever they return, with its contexts, teams, devices and memory. Its
 * kernels must have ended, and no other thread may be using it. NULL is accepted. */
farput_status farput_finish(farput_job* job); /* completes everything, and waits for all PEs */
void farput_fail(farput_job* job); /* at once: peers' waits end with an error naming this PE */

/* Each is -1 for a handle that is NULL or not open. */
int farput_rank(const farput_job* job);
int farput_size(const farput_job* job);
int farput_local_rank(const farput_job* job); /* among the PEs of this machine */

/* FARPUT_OK while `pe` runs, and otherwise FARPUT_ERROR_PEER_FAILED or _FINISHED. */
farput_status farput_check_peer(farput_job* job, int pe);

/* Lets waits go on without a PE that has failed or left. Until then, each ends with an error. */
farput_status farput_acknowledge_failure(farput_job* job, int pe);

/* Starts a new job, with an empty heap, of all PEs but the `count` in `left_out`. NULL leaves out
 * those that this PE knows to have failed or left. It is collective among the rest, and needs no
 * launcher. `new_ranks` is NULL, or has room for farput_size(job) numbers: it gets each old PE's
 * new rank, or -1. `job` stays open: copy what you need from it, and free it with farput_fail.
 *
 * All survivors get the new job, or all get an error and can call again: FARPUT_ERROR_MISMATCH if
 * they left out different PEs, and FARPUT_ERROR_PEER_FAILED if another died meanwhile. */
farput_status farput_shrink(farput_job* job, const int* left_out, size_t count, farput_job** shrunk,
                            int* new_ranks);

/* ---- Symmetric memory ---- */

/* Collective. The address is a host pointer, or with FARPUT_HEAP=device a device pointer.
 * `alignment` is a power of two, or 0 for 64. */
farput_status farput_alloc(farput_job* job, size_t bytes, size_t alignment, void** address);
farput_status farput_alloc_zeroed(farput_job* job, size_t bytes, void** address);

/* A job has the heap that FARPUT_HEAP names, and may have one of the other kind too. Every call
 * takes addresses on either. The first allocation on the other kind makes that heap, as large as
 * the main one would be. */
typedef enum farput_heap_kind { FARPUT_HEAP_HOST = 0, FARPUT_HEAP_DEVICE = 1 } farput_heap_kind;
farput_status farput_alloc_in(farput_job* job, farput_heap_kind heap, size_t bytes,
                              size_t alignment, void** address);
farput_status farput_alloc_zeroed_in(farput_job* job, farput_heap_kind heap, size_t bytes,
                                     void** address);

/* Collective, after a barrier on the job's context. Quiet other contexts and devices first.
 * With NULL it does nothing and waits for nobody, so all PEs pass NULL or none does. */
farput_status farput_free(farput_job* job, void* address);

/* In bytes: the whole heap, what live objects take, and the largest object that would fit. They
 * are the same on every PE. Pass NULL for any that is not wanted. */
farput_status farput_heap_usage(farput_job* job, size_t* size, size_t* used, size_t* largest_free);

/* The same for either heap. All are 0 for one that has not been made. */
farput_status farput_heap_usage_in(farput_job* job, farput_heap_kind heap, size_t* size,
                                   size_t* used, size_t* largest_free);

/* Where host threads can load and store `pe`'s part of an object, or NULL if they cannot. */
farput_status farput_ptr(farput_job* job, const void* address, int pe, void** mapped);

/* ---- Operations from the host ---- */

/* Each context orders and completes its own operations. */
typedef struct farput_context farput_context;

/* The job's own context, or NULL for NULL. */
farput_context* farput_job_context(farput_job* job);

/* Another, each of whose calls may wait `timeout_ns`, or for 0 as long as FARPUT_TIMEOUT says.
 * Closing it does a quiet. */
farput_status farput_context_open(farput_job* job, uint64_t timeout_ns, farput_context** context);
farput_status farput_context_close(farput_job* job, farput_context* context);

/* The local side is host or GPU memory, or the heap. A put's may be reused on return, but may not
 * have arrived. */
farput_status farput_put(farput_context* context, void* to, const void* from, size_t bytes, int pe);
farput_status farput_get(farput_context* context, void* to, const void* from, size_t bytes, int pe);

/* The same, but the local side is in use until a quiet of the context has succeeded. */
farput_status farput_put_nbi(farput_context* context, void* to, const void* from, size_t bytes,
                             int pe);
farput_status farput_get_nbi(farput_context* context, void* to, const void* from, size_t bytes,
                             int pe);

typedef enum farput_signal_op { FARPUT_SIGNAL_SET = 0, FARPUT_SIGNAL_ADD = 1 } farput_signal_op;

/* A put, and then an update of `signal` on the same PE. Whoever sees the update sees the data. */
farput_status farput_put_signal(farput_context* context, void* to, const void* from, size_t bytes,
                                uint64_t* signal, farput_signal_op op, uint64_t value, int pe);

typedef enum farput_atomic_op {
    FARPUT_ATOMIC_FETCH = 0,
    FARPUT_ATOMIC_SET = 1,
    FARPUT_ATOMIC_ADD = 2,
    FARPUT_ATOMIC_AND = 3,
    FARPUT_ATOMIC_OR = 4,
    FARPUT_ATOMIC_XOR = 5,
    FARPUT_ATOMIC_FLOAT_ADD = 6 /* the words hold the bits of a float or a double */
} farput_atomic_op;

/* `old` gets the value before. If it is NULL, the atomic may finish as late as the next quiet. */
farput_status farput_atomic32(farput_context* context, uint32_t* on, farput_atomic_op op,
                              uint32_t value, uint32_t* old, int pe);
farput_status farput_atomic64(farput_context* context, uint64_t* on, farput_atomic_op op,
                              uint64_t value, uint64_t* old, int pe);
farput_status farput_compare_swap32(farput_context* context, uint32_t* on, uint32_t expected,
                                    uint32_t value, uint32_t* old, int pe);
farput_status farput_compare_swap64(farput_context* context, uint64_t* on, uint64_t expected,
                                    uint64_t value, uint64_t* old, int pe);

/* Read as `variable OP value`. */
typedef enum farput_compare {
    FARPUT_EQ = 0,
    FARPUT_NE = 1,
    FARPUT_GT = 2,
    FARPUT_GE = 3,
    FARPUT_LT = 4,
    FARPUT_LE = 5
} farput_compare;

/* On a variable of this PE. `seen`, which may be NULL, gets the value that ended the wait. */
farput_status farput_wait_until(farput_context* context, const uint64_t* variable,
                                farput_compare compare, uint64_t value, uint64_t* seen);
farput_status farput_test(farput_context* context, const uint64_t* variable, farput_compare compare,
                          uint64_t value, int* holds);

/* Delivers earlier puts and atomics to each PE before later ones to that same PE. */
farput_status farput_fence(farput_context* context);

/* Waits until earlier operations are complete and visible to every PE. */
farput_status farput_quiet(farput_context* context);

/* Lets the transport run. A loop that polls memory by itself should call it. */
farput_status farput_progress(farput_context* context);

/* ---- Teams and collectives ---- */

typedef struct farput_team farput_team;

/* All PEs, and those whose heaps this process has mapped. Each is NULL for NULL. */
farput_team* farput_team_world(farput_job* job);
farput_team* farput_team_shared(farput_job* job);

/* Collective over `parent`: a team of its ranks `start + i * stride`, for `i` below `size`.
 * Those left out get NULL. */
farput_status farput_team_split(farput_job* job, const farput_team* parent, int start, int stride,
                                int size, farput_team** team);
farput_status farput_team_free(farput_job* job, farput_team* team);

/* Each is -1 for a handle that is not open, and the last for a rank that the team does not have. */
int farput_team_rank(const farput_team* team);
int farput_team_size(const farput_team* team);
int farput_team_pe(const farput_team* team, int rank);

/* The rest are collective, and `to` and `from` are symmetric. A barrier does a quiet first. */
farput_status farput_barrier_all(farput_context* context);
farput_status farput_barrier(farput_context* context, const farput_team* team);

/* `root` is a rank in the team. Its `to` is written too. */
farput_status farput_broadcast(farput_context* context, const farput_team* team, void* to,
                               const void* from, size_t bytes, int root);

/* Joins all members' `from` in `to`, in rank order. */
farput_status farput_fcollect(farput_context* context, const farput_team* team, void* to,
                              const void* from, size_t bytes_each);

/* Sends block `j` of rank `i` to block `i` of `to` on rank `j`. */
farput_status farput_alltoall(farput_context* context, const farput_team* team, void* to,
                              const void* from, size_t bytes_each);

typedef enum farput_type {
    FARPUT_INT8 = 0,
    FARPUT_INT16 = 1,
    FARPUT_INT32 = 2,
    FARPUT_INT64 = 3,
    FARPUT_UINT8 = 4,
    FARPUT_UINT16 = 5,
    FARPUT_UINT32 = 6,
    FARPUT_UINT64 = 7,
    FARPUT_FLOAT = 8,
    FARPUT_DOUBLE = 9,
    FARPUT_HALF = 10, /* these two are combined as floats, and rounded once */
    FARPUT_BFLOAT16 = 11
} farput_type;

/* The values are apart from farput_type's, so that swapping the two arguments is an error. */
typedef enum farput_reduction {
    FARPUT_SUM = 64,
    FARPUT_PRODUCT = 65,
    FARPUT_MIN = 66,
    FARPUT_MAX = 67,
    FARPUT_AND = 68,
    FARPUT_OR = 69,
    FARPUT_XOR = 70
} farput_reduction;

/* Every member gets the result. `to` may be `from`. */
farput_status farput_reduce(farput_context* context, const farput_team* team, void* to,
                            const void* from, size_t count, farput_type type,
                            farput_reduction reduction);

/* `from` has `count_each` elements for each member, and rank `i` gets the result of block `i`. */
farput_status farput_reduce_scatter(farput_context* context, const farput_team* team, void* to,
                                    const void* from, size_t count_each, farput_type type,
                                    farput_reduction reduction);

/* ---- Kernels ---- */

/* A context for kernels: rings, and the proxy threads that drain them. */
typedef struct farput_device farput_device;

/* The number of this PE's GPU, for cudaSetDevice or hipSetDevice. */
farput_status farput_gpu(farput_job* job, int* ordinal);

/* Peers take no part. Closing does a quiet, and its kernels must have ended. PEs that share a
 * process all open theirs before any launches, and close after all kernels have ended. */
farput_status farput_device_open(farput_job* job, farput_device** device);
farput_status farput_device_close(farput_job* job, farput_device* device);

/* Fills a farput::Context of farput/device.hpp, which kernels take by value. `size` is its size. */
farput_status farput_device_handle(farput_device* device, void* handle, size_t size);

/* The address by which kernels name an object on the heap. */
farput_status farput_device_address(farput_device* device, const void* address, void** for_kernels);

/* Fills a farput::TeamId, whose size is `size`. Keep the team while kernels use it. */
farput_status farput_device_team(farput_device* device, const farput_team* team, void* id,
                                 size_t size);

/* A kernel's wait that has lasted 10 ms and goes on, or a block's last wait that failed. */
typedef struct farput_wait {
    uint32_t block; /* in the grid, with x running fastest */
    uint32_t thread;
    uint64_t waited_ns;
    farput_status end; /* FARPUT_OK while it goes on */
    char text[236];    /* all of it in words, with what is awaited */
} farput_wait;

/* Writes up to `capacity` of them, and how many there are. Kernels may be running. */
farput_status farput_device_waits(farput_device* device, farput_wait* waits, size_t capacity,
                                  size_t* count);

/* What has gone wrong in its kernels or proxies, if anything. */
farput_status farput_device_check(farput_device* device);

/* Completes all that kernels which have ended left in its rings, and then does a check. */
farput_status farput_device_quiet(farput_device* device);

/* The sizes of farput::Context and farput::TeamId, for a binding that cannot include their header.
 */
size_t farput_device_handle_size(void);
size_t farput_device_team_id_size(void);

/* Where this PE's GPU reaches `pe`'s part of an object on a device heap, or NULL if it cannot. */
farput_status farput_peer_address(farput_job* job, const void* address, int pe, void** on_gpu);

/* ---- Operations on a stream ---- */

/* Compiles and loads the kernels of the calls below, with NVRTC or hipRTC. Call it before any PE on
 * this GPU launches a kernel that waits. */
farput_status farput_device_load_kernels(farput_device* device);

/* Each call is like the host's of that name, but only queues a kernel on `stream`: a cudaStream_t
 * or hipStream_t of this PE's GPU. A graph can capture it. The operation is complete at its target
 * before the stream goes on, and farput_device_quiet says what has gone wrong in it. The local
 * side, and `old`, are on the heap or any memory of the GPU's. Keep all that a call names until it
 * has run. */
farput_status farput_stream_put(farput_device* device, void* stream, void* to, const void* from,
                                size_t bytes, int pe);
farput_status farput_stream_get(farput_device* device, void* stream, void* to, const void* from,
                                size_t bytes, int pe);

/* `count` elements that lie `to_stride` and `from_stride` elements apart. Here and in a wait, give
 * 16-bit floats as FARPUT_UINT16. */
farput_status farput_stream_put_strided(farput_device* device, void* stream, void* to,
                                        size_t to_stride, const void* from, size_t from_stride,
                                        size_t count, farput_type type, int pe);
farput_status farput_stream_get_strided(farput_device* device, void* stream, void* to,
                                        size_t to_stride, const void* from, size_t from_stride,
                                        size_t count, farput_type type, int pe);

farput_status farput_stream_put_signal(farput_device* device, void* stream, void* to,
                                       const void* from, size_t bytes, uint64_t* signal,
                                       farput_signal_op op, uint64_t value, int pe);
farput_status farput_stream_signal(farput_device* device, void* stream, uint64_t* signal,
                                   farput_signal_op op, uint64_t value, int pe);

/* Holds the stream back until each of this PE's `count` variables compares so with `*value`, which
 * is one element in host memory, and is read during the call. */
farput_status farput_stream_wait_until(farput_device* device, void* stream, const void* variables,
                                       size_t count, farput_type type, farput_compare compare,
                                       const void* value);

farput_status farput_stream_atomic32(farput_device* device, void* stream, uint32_t* on,
                                     farput_atomic_op op, uint32_t value, uint32_t* old, int pe);
farput_status farput_stream_atomic64(farput_device* device, void* stream, uint64_t* on,
                                     farput_atomic_op op, uint64_t value, uint64_t* old, int pe);
farput_status farput_stream_compare_swap32(farput_device* device, void* stream, uint32_t* on,
                                           uint32_t expected, uint32_t value, uint32_t* old,
                                           int pe);
farput_status farput_stream_compare_swap64(farput_device* device, void* stream, uint64_t* on,
                                           uint64_t expected, uint64_t value, uint64_t* old,
                                           int pe);

/* Completes what the stream's earlier kernels have left in flight. */
farput_status farput_stream_quiet(farput_device* device, void* stream);

/* A team's collectives. When the stream goes on, all members have their results. `to` is symmetric,
 * but in a reduce-scatter, and so is a reduction's `from`. */
farput_status farput_stream_sync(farput_device* device, void* stream, const farput_team* team);
farput_status farput_stream_barrier(farput_device* device, void* stream, const farput_team* team);
farput_status farput_stream_broadcast(farput_device* device, void* stream, const farput_team* team,
                                      void* to, const void* from, size_t bytes, int root);
farput_status farput_stream_fcollect(farput_device* device, void* stream, const farput_team* team,
                                     void* to, const void* from, size_t bytes_each);
farput_status farput_stream_alltoall(farput_device* device, void* stream, const farput_team* team,
                                     void* to, const void* from, size_t bytes_each);
farput_status farput_stream_reduce(farput_device* device, void* stream, const farput_team* team,
                                   void* to, const void* from, size_t count, farput_type type,
                                   farput_reduction reduction);
farput_status farput_stream_reduce_scatter(farput_device* device, void* stream,
                                           const farput_team* team, void* to, const void* from,
                                           size_t count_each, farput_type type,
                                           farput_reduction reduction);

/* ---- Collectives on any device arrays ---- */

/* A group of PEs, with a workspace on their GPUs. It needs no farput_device. */
typedef struct farput_communicator farput_communicator;

/* Collective over `team`. Its members are the `count` team ranks at `ranks`,
 * the caller's among them, or for NULL the whole team. A call takes at most `blocks` blocks. For
 * that and for `workspace_bytes`, 0 is the default. */
farput_status farput_communicator_open(farput_job* job, const farput_team* team, const int* ranks,
                                       int count, int blocks, size_t workspace_bytes,
                                       farput_communicator** communicator);

/* Collective over that team. Its kernels must have ended. */
farput_status farput_communicator_close(farput_job* job, farput_communicator* communicator);

/* Each is -1 for NULL. */
int farput_communicator_rank(const farput_communicator* communicator);
int farput_communicator_size(const farput_communicator* communicator);

/* What has gone wrong in its kernels, if anything. Call it after synchronising the stream. */
farput_status farput_communicator_check(farput_communicator* communicator);

/* Fills a farput::Communicator of farput/communicator.hpp, which kernels take by value. */
size_t farput_communicator_handle_size(void);
farput_status farput_communicator_handle(farput_communicator* communicator, void* handle,
                                         size_t size);

/* Each queues one kernel on `stream`, which a graph can capture. Arrays are any memory of this PE's
 * GPU, and overlap only in place. Members make the same calls in the same order, one at a time.
 * When the stream goes on, this member has its result. Only the root needs a reduce's `to`, or a
 * broadcast's `from`. */
farput_status farput_communicator_all_reduce(farput_communicator* communicator, void* stream,
                                             void* to, const void* from, size_t count,
                                             farput_type type, farput_reduction reduction);
farput_status farput_communicator_reduce(farput_communicator* communicator, void* stream, void* to,
                                         const void* from, size_t count, farput_type type,
                                         farput_reduction reduction, int root);
farput_status farput_communicator_reduce_scatter(farput_communicator* communicator, void* stream,
                                                 void* to, const void* from, size_t count_each,
                                                 farput_type type, farput_reduction reduction);
farput_status farput_communicator_all_gather(farput_communicator* communicator, void* stream,
                                             void* to, const void* from, size_t bytes_each);
farput_status farput_communicator_broadcast(farput_communicator* communicator, void* stream,
                                            void* to, const void* from, size_t bytes, int root);
farput_status farput_communicator_all_to_all(farput_communicator* communicator, void* stream,
                                             void* to, const void* from, size_t bytes_each);

/* Blocks lie one after another, in rank order. The two lists, in host memory, have each one's
 * length. */
farput_status farput_communicator_all_to_all_uneven(farput_communicator* communicator, void* stream,
                                                    void* to, const size_t* to_bytes,
                                                    const void* from, const size_t* from_bytes);
farput_status farput_communicator_barrier(farput_communicator* communicator, void* stream);

/* Only the two members take part, and each waits for the other's call. Members in a ring or a pair
 * send and receive in one call. */
farput_status farput_communicator_send(farput_communicator* communicator, void* stream,
                                       const void* from, size_t bytes, int rank);
farput_status farput_communicator_receive(farput_communicator* communicator, void* stream, void* to,
                                          size_t bytes, int rank);
farput_status farput_communicator_send_receive(farput_communicator* communicator, void* stream,
                                               const void* from, size_t from_bytes, int destination,
                                               void* to, size_t to_bytes, int source);

/* ---- Expert parallelism ----
 *
 * A buffer sends tokens to the ranks of their experts (dispatch), and brings the experts' rows back
 * (combine). Shapes use these letters: R ranks, E experts, L = E / R experts on each rank, T tokens
 * in this call, M tokens at most, H the hidden size, K choices for each token, N rows received.
 * Expert e is on rank e / L, and the choice -1 is no expert.
 *
 * Arrays are contiguous memory of this PE's GPU, and those of rows are aligned to 16 bytes. One
 * that is optional or empty may be NULL. Members make the same calls in the same order, on one
 * stream or on streams that events order. A call with a stream queues kernels, which a graph can
 * capture, and its arrays must last until they have ended. With the setting `platform` at `cpu`,
 * arrays are host memory and each call has ended when it returns. */

typedef struct farput_ep farput_ep;

/* Low-latency mode's M, H (a multiple of 128) and E, which are the same on all ranks. */
typedef struct farput_ep_shape {
    size_t max_tokens;
    size_t hidden;
    size_t experts;
} farput_ep_shape;

/* Begin with zeros, which are the defaults, and let the two calls below set the sizes. */
typedef struct farput_ep_options {
    size_t message_bytes;
    size_t combine_bytes;
    size_t multiprocessors; /* the most that a call uses; by default all */
    uint64_t timeout_ns;    /* how long a kernel waits for a rank; by default FARPUT_TIMEOUT */
    int shrink;             /* whether a rank that dies or times out is masked, and is no error */
} farput_ep_options;

/* Each raises the sizes to what one mode needs. */
farput_status farput_ep_reserve_low_latency(farput_ep_options* options,
                                            const farput_ep_shape* shape, int ranks);
farput_status farput_ep_reserve_normal(farput_ep_options* options, size_t row_bytes,
                                       size_t multiprocessors);

/* Both are collective over `team`. The kernels must have ended before the close. */
farput_status farput_ep_open(farput_job* job, const farput_team* team,
                             const farput_ep_options* options, farput_ep** ep);
farput_status farput_ep_close(farput_job* job, farput_ep* ep);

/* What its kernels have met, such as a bad choice or a dead rank. Call it after synchronising. */
farput_status farput_ep_check(farput_ep* ep);

/* How a low-latency dispatch delivers rows. FP8 is E4M3, with a scale for each 128 values. */
typedef enum farput_ep_format {
    FARPUT_EP_BFLOAT16 = 0,
    FARPUT_EP_FP8 = 1,              /* W = H / 128 scales, which are floats */
    FARPUT_EP_FP8_POWER_OF_TWO = 2, /* the same, each rounded up to a power of two */
    FARPUT_EP_FP8_UE8M0 = 3         /* their exponents' bytes, in W = H / 512 words, rounded up */
} farput_ep_format;

typedef struct farput_ep_low_latency_dispatch_args {
    farput_ep_shape shape;
    farput_ep_format format;
    size_t tokens;
    size_t top_k;
    const void* x;          /* bfloat16 [T, H] */
    const int64_t* choices; /* [T, K] */
    void* rows;             /* out: [L, R * M, H], packed in order of source and then of token */
    void* scales;           /* out, with FP8: 4-byte words [L, W, R * M] */
    int* counts;            /* out: [L], each expert's rows */
    int* source_tokens;     /* out: [L, R * M], each row's token at its source */
    int64_t* source_ranges; /* out: [L, R], a source's first row << 32 | its count */
    void* handle;           /* out: farput_ep_handle_bytes, for the combine */
    int* total_counts;      /* optional: [L], to which the counts are added */
    int64_t* wait_cycles;   /* optional: [R], to which the wait for each rank is added */
} farput_ep_low_latency_dispatch_args;

typedef struct farput_ep_low_latency_combine_args {
    farput_ep_shape shape;
    size_t tokens;
    size_t top_k;
    const void* rows;       /* bfloat16 [L, R * M, H], in the dispatch's order */
    const int64_t* choices; /* as in the dispatch, except that more may be -1 */
    const float* weights;   /* [T, K] */
    const void* handle;     /* of a dispatch that has been received */
    void* combined;         /* out: bfloat16 [T, H], the weighted sums */
    int64_t* wait_cycles;   /* optional, as in the dispatch */
} farput_ep_low_latency_combine_args;

farput_status farput_ep_handle_bytes(farput_ep* ep, const farput_ep_shape* shape, size_t top_k,
                                     size_t* bytes);
farput_status farput_ep_low_latency_dispatch(farput_ep* ep, void* stream,
                                             const farput_ep_low_latency_dispatch_args* args);
farput_status farput_ep_low_latency_combine(farput_ep* ep, void* stream,
                                            const farput_ep_low_latency_combine_args* args);

/* The same in two halves, so that other work can go between them. A send waits for no rank. A
 * receive completes the oldest send, of which two may be open. */
farput_status farput_ep_send_dispatch(farput_ep* ep, void* stream,
                                      const farput_ep_low_latency_dispatch_args* args);
farput_status farput_ep_send_combine(farput_ep* ep, void* stream,
                                     const farput_ep_low_latency_combine_args* args);
farput_status farput_ep_receive(farput_ep* ep, void* stream);

/* If the next call is a combine whose `rows` are these, it does not copy them. */
farput_status farput_ep_next_combine_buffer(farput_ep* ep, const farput_ep_shape* shape,
                                            void** rows);

/* Normal mode takes any number of tokens: a layout, a plan, and then dispatches and combines. */
typedef struct farput_ep_layout_args {
    size_t tokens;
    size_t top_k;
    size_t experts;
    const int64_t* choices; /* [T, K] */
    int* tokens_per_rank;   /* out: [R] */
    int* tokens_per_expert; /* out: [E] */
    void* token_in_rank;    /* out: bool [T, R] */
} farput_ep_layout_args;

typedef struct farput_ep_plan_args {
    size_t tokens;
    size_t experts;
    size_t row_bytes;       /* of the longest row that will be sent, on all ranks */
    size_t multiprocessors; /* the same on all ranks, or 0 for the buffer's limit */
    const int* tokens_per_rank;
    const int* tokens_per_expert;
    const void* token_in_rank; /* it and `handle` must stay as they are while the plan is used */
    int* rank_prefix;          /* out: [R, R], at [i][r] the rows that r gets from 0 to i */
    void* handle;              /* out: farput_ep_plan_bytes */
} farput_ep_plan_args;

typedef struct farput_ep_dispatch_args {
    size_t row_bytes;        /* a multiple of 16 */
    size_t scale_words;      /* W, the 4-byte words of scales in each row, or 0 */
    size_t top_k;            /* 0 sends no choices and no weights */
    size_t capacity;         /* the rows of the outputs: N or more. Spare rows' choices are -1 */
    const void* x;           /* [T, row_bytes] */
    const void* x_scales;    /* words [T, W] */
    size_t scale_strides[2]; /* the words to the next token's scale, and to the next scale */
    const int64_t* choices;  /* [T, K] */
    const float* weights;    /* [T, K] */
    void* rows;              /* out: one for each token that has an expert here, by source */
    void* scales;            /* out: words [capacity, W] */
    int64_t* row_choices;    /* out: [capacity, K], this rank's experts from 0, and else -1 */
    float* row_weights;      /* out: [capacity, K], 0 where the choice is -1 */
    int* source_tokens;      /* out: [capacity], for the combine */
} farput_ep_dispatch_args;

typedef struct farput_ep_combine_args {
    size_t hidden;
    size_t top_k; /* 0 sums no weights */
    size_t capacity;
    const void* rows;         /* bfloat16 [capacity, H] */
    const float* row_weights; /* [capacity, K] */
    const int* source_tokens;
    const void* biases[2];   /* each is optional: bfloat16 [T, H], added to the sums */
    void* combined;          /* out: bfloat16 [T, H], the sums without weights */
    float* combined_weights; /* out: [T, K] */
} farput_ep_combine_args;

/* The layout involves no other rank. */
farput_status farput_ep_layout(farput_ep* ep, void* stream, const farput_ep_layout_args* args);
farput_status farput_ep_plan_bytes(farput_ep* ep, size_t* bytes);
farput_status farput_ep_plan(farput_ep* ep, void* stream, const farput_ep_plan_args* args);

/* Waits on the host for the last plan. It gives N, and into host memory the rows of each of the L
 * `local_experts`. A caller that has room for the worst case need not call it. */
farput_status farput_ep_counts(farput_ep* ep, size_t* rows, size_t* per_expert,
                               size_t local_experts);
farput_status farput_ep_dispatch(farput_ep* ep, void* stream, const farput_ep_plan_args* plan,
                                 const farput_ep_dispatch_args* args);
farput_status farput_ep_combine(farput_ep* ep, void* stream, const farput_ep_plan_args* plan,
                                const farput_ep_combine_args* args);

/* With `shrink`, nothing is sent to a masked rank or awaited from it. The query fills [R] with 0 or
 * 1. Clearing starts afresh: all ranks do it before any makes another call. */
farput_status farput_ep_set_mask(farput_ep* ep, void* stream, int rank, int masked);
farput_status farput_ep_query_masks(farput_ep* ep, void* stream, int* masks);
farput_status farput_ep_clear_masks(farput_ep* ep, void* stream);
farput_status farput_ep_barrier(farput_ep* ep, void* stream);

#ifdef __cplusplus
}

/* The same for typed pointers. */
template <class T>
farput_status farput_alloc(farput_job* job, size_t bytes, size_t alignment, T** address) {
    return farput_alloc(job, bytes, alignment, reinterpret_cast<void**>(address));
}
template <class T> farput_status farput_alloc_zeroed(farput_job* job, size_t bytes, T** address) {
    return farput_alloc_zeroed(job, bytes, reinterpret_cast<void**>(address));
}
template <class T>
farput_status farput_alloc_in(farput_job* job, farput_heap_kind heap, size_t bytes,
                              size_t alignment, T** address) {
    return farput_alloc_in(job, heap, bytes, alignment, reinterpret_cast<void**>(address));
}
template <class T>
farput_status farput_alloc_zeroed_in(farput_job* job, farput_heap_kind heap, size_t bytes,
                                     T** address) {
    return farput_alloc_zeroed_in(job, heap, bytes, reinterpret_cast<void**>(address));
}
template <class T>
farput_status farput_device_address(farput_device* device, const T* address, T** for_kernels) {
    return farput_device_address(device, address, reinterpret_cast<void**>(for_kernels));
}
#endif

#endif
