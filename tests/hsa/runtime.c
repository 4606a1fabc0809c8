// A stand-in for libhsa-runtime64 with one CPU and one GPU. The GPU has one queue, whose packet
// processor is a thread that executes barrier packets. It aborts on a packet that breaks a rule.
#include <assert.h>
#include <hsa/hsa.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

static hsa_queue_t the_queue;
static _Atomic uint64_t read_index, write_index;
static atomic_bool is_destroyed;
static pthread_t processor;

static _Atomic hsa_signal_value_t* value_of(hsa_signal_t signal) {
    return (_Atomic hsa_signal_value_t*)signal.handle;
}

// It learns of packets from the doorbell alone.
static void* process(void* unused) {
    hsa_barrier_and_packet_t* slots = the_queue.base_address;
    while (!is_destroyed) {
        hsa_barrier_and_packet_t* packet = &slots[read_index % the_queue.size];
        bool is_ready = *value_of(the_queue.doorbell_signal) >= (hsa_signal_value_t)read_index;
        if (is_ready) {
            assert((packet->header & 0xff) == HSA_PACKET_TYPE_BARRIER_AND);
            assert(write_index - read_index - 1 < the_queue.size);
            for (int nth = 0; nth < 5; ++nth) {
                const hsa_signal_t dependency = packet->dep_signal[nth];
                is_ready = is_ready && (dependency.handle == 0 || *value_of(dependency) == 0);
            }
        }
        if (is_ready) {
            const hsa_signal_t completion = packet->completion_signal;
            *packet = (hsa_barrier_and_packet_t){.header = HSA_PACKET_TYPE_INVALID};
            ++read_index;
            --*value_of(completion);
        } else {
            sched_yield();
        }
    }
    return unused;
}

hsa_status_t hsa_init(void) { return HSA_STATUS_SUCCESS; }

hsa_status_t hsa_shut_down(void) { return HSA_STATUS_SUCCESS; }

// An agent's handle is its type.
hsa_status_t hsa_iterate_agents(hsa_status_t (*each)(hsa_agent_t, void*), void* data) {
    const hsa_status_t status = each((hsa_agent_t){HSA_DEVICE_TYPE_CPU}, data);
    return status == HSA_STATUS_SUCCESS ? each((hsa_agent_t){HSA_DEVICE_TYPE_GPU}, data) : status;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void* value) {
    assert(attribute == HSA_AGENT_INFO_DEVICE);
    *(hsa_device_type_t*)value = (hsa_device_type_t)agent.handle;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t, const hsa_agent_t*,
                               hsa_signal_t* signal) {
    signal->handle = (uint64_t)malloc(sizeof value);
    *value_of(*signal) = value;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
    free((void*)signal.handle);
    return HSA_STATUS_SUCCESS;
}

hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t signal) { return *value_of(signal); }

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
    *value_of(signal) = value;
}

hsa_status_t hsa_queue_create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t type,
                              void (*)(hsa_status_t, hsa_queue_t*, void*), void*, uint32_t,
                              uint32_t, hsa_queue_t** queue) {
    assert(agent.handle == HSA_DEVICE_TYPE_GPU);
    hsa_barrier_and_packet_t* slots = aligned_alloc(64, size * sizeof *slots);
    for (uint32_t nth = 0; nth < size; ++nth) {
        slots[nth].header = HSA_PACKET_TYPE_INVALID;
    }
    the_queue = (hsa_queue_t){.type = type, .base_address = slots, .size = size};
    hsa_signal_create(-1, 0, NULL, &the_queue.doorbell_signal);
    *queue = &the_queue;
    return pthread_create(&processor, NULL, process, NULL) ? HSA_STATUS_ERROR : HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_queue_destroy(hsa_queue_t* queue) {
    is_destroyed = true;
    pthread_join(processor, NULL);
    assert(read_index == write_index);
    free(queue->base_address);
    return hsa_signal_destroy(queue->doorbell_signal);
}

uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t*) { return read_index; }

uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t*) { return write_index; }

uint64_t hsa_queue_cas_write_index_relaxed(const hsa_queue_t*, uint64_t expected, uint64_t value) {
    atomic_compare_exchange_strong(&write_index, &expected, value);
    return expected;
}
