// The kernels of examples/moe as a shared library, over farput.h. farput_moe.py gives it tensors,
// so it includes nothing of PyTorch and suits any version. Each call returns NULL, or what went
// wrong.
#include <farput.h>

#include <memory>
#include <string>
#include <utility>

#include "../moe/moe.cu"

struct Moe {
    farput_job* job = nullptr;
    farput_device* device = nullptr;
    Context context{};
    Layer layer{};
    u32 blocks = 0;

    ~Moe() {
        // Unless it has finished, this ends the peers' waits with an error.
        farput_fail(job);
        cudaFree(layer.plan);
    }
};

namespace {

const char* message_of(farput_status status) {
    return status == FARPUT_OK ? nullptr : farput_error_message();
}

const char* message_of(cudaError_t status) {
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

} // namespace

#define TRY(call)                                                                                  \
    if (const char* message = message_of(call)) {                                                  \
        return message;                                                                            \
    }

// Joins the launcher's job, on the current GPU. `heap` is "device" or "host".
extern "C" const char* moe_open(u64 hidden, const char* heap, u32 blocks, Moe** opened, int* rank,
                                int* size) {
    auto moe = std::make_unique<Moe>();
    int gpu = 0;
    TRY(cudaGetDevice(&gpu));
    const auto bytes = [&](u64 pes) {
        return STATE_BYTES + (TOKENS + (1 + pes) * CHOICES) * hidden * 2;
    };
    const std::string ordinal = std::to_string(gpu), heap_size = std::to_string(bytes(MAX_PES));
    const farput_setting settings[] = {{"gpu", ordinal.c_str()},
                                       {"heap", heap},
                                       {"heap_size", heap_size.c_str()},
                                       {"ring_format", "native"}};
    TRY(farput_start(settings, std::size(settings), &moe->job));
    *rank = farput_rank(moe->job);
    *size = farput_size(moe->job);
    if (*size > static_cast<int>(MAX_PES)) {
        return "the layer takes at most 8 PEs";
    }

    Mail* mail = nullptr;
    TRY(farput_alloc_zeroed(moe->job, bytes(*size), &mail));
    TRY(farput_device_open(moe->job, &moe->device));
    TRY(farput_device_handle(moe->device, &moe->context, sizeof moe->context));
    TRY(farput_device_address(moe->device, mail, &moe->layer.mail));
    TRY(cudaMalloc(&moe->layer.plan, STATE_BYTES));
    TRY(cudaMemset(moe->layer.plan, 0, STATE_BYTES));
    TRY(cudaDeviceSynchronize());
    moe->layer.packs_per_row = hidden * 2 / sizeof(Pack);
    moe->blocks = blocks;
    *opened = moe.release();
    return nullptr;
}

extern "C" const char* moe_dispatch(Moe* moe, cudaStream_t stream, const Pack* tokens,
                                    const int* routes, Pack* rows, u32* starts) {
    Layer layer = moe->layer;
    layer.tokens = tokens;
    layer.routes = routes;
    layer.rows = rows;
    layer.starts = starts;
    plan<<<1, 1024, 0, stream>>>(moe->context, layer);
    dispatch<<<moe->blocks, THREADS, 0, stream>>>(moe->context, layer);
    return message_of(cudaGetLastError());
}

extern "C" const char* moe_combine(Moe* moe, cudaStream_t stream, Pack* rows, const float* weights,
                                   Pack* output) {
    Layer layer = moe->layer;
    layer.rows = rows;
    layer.weights = weights;
    layer.output = output;
    combine<<<moe->blocks, THREADS, 0, stream>>>(moe->context, layer);
    return message_of(cudaGetLastError());
}

// What has gone wrong in the kernels so far. It does not wait for them.
extern "C" const char* moe_check(Moe* moe) { return message_of(farput_device_check(moe->device)); }

// All PEs call it. It frees `moe`, whatever it returns.
extern "C" const char* moe_close(Moe* moe) {
    const std::unique_ptr<Moe> owned(moe);
    TRY(cudaDeviceSynchronize());
    TRY(farput_device_quiet(moe->device));
    return message_of(farput_finish(std::exchange(moe->job, nullptr)));
}
