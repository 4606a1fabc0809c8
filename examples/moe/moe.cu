// Dispatch and combine, driven by kernels. A layer is `plan`, `dispatch`, the experts and
// `combine`, queued on one stream. The host never waits, and passes nothing that changes between
// layers.
//
// No buffer needs a second copy. A PE sends its manifest only after its last `combine`, and sends
// rows only when it has every PE's manifest, so by then all have read the last layer's rows. It
// leaves `dispatch` only when all have entered theirs, so by then all have read its manifest.
#include "layer.hpp"

using farput::Context;

// With eight warps, each has one of a token's choices. The second number caps the registers.
constexpr u32 THREADS = 256;
constexpr u32 BLOCKS_PER_MULTIPROCESSOR = 4;
#define BY_TOKENS extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
#define ONE_BLOCK extern "C" __global__ void __launch_bounds__(1024)

// Waits until every PE has added to `count` in this layer, and returns whether they did. One thread
// polls for the block.
__device__ inline bool all_have_signalled(const Context& pe, Plan& plan, const u64* count) {
    const bool failed = Block{}.rank() == 0 &&
                        (plan.failed != 0 ||
                         !pe.wait_until(count, farput::Compare::Ge, plan.layers * pe.size()).ok());
    if (failed) {
        plan.failed = 1;
    }
    return __syncthreads_or(failed) == 0;
}

// The first half of the grid sends and the second receives, so rows flow both ways at once. Each
// block takes one token after another, and the grid has an even number of them.
//
// A sending block has a channel of its own. All its warps put on it, and then one signal to each PE
// follows those puts, with no fence that would hold up other blocks.
template <class Send, class Receive>
__device__ void exchange(const Context& pe, const Layer& layer, u64 Mail::Counts::*count, Send send,
                         Receive receive) {
    const u32 half = gridDim.x / 2;
    const auto count_of = [&](u32 token) { return &(layer.mail->counts[token].*count); };
    if (blockIdx.x >= half) {
        for (u32 token = blockIdx.x - half;
             token < TOKENS && all_have_signalled(pe, *layer.plan, count_of(token));
             token += half) {
            receive(token);
        }
    } else if (__syncthreads_or(layer.plan->failed != 0) == 0) {
        const Context channel = pe.channel(blockIdx.x);
        for (u32 token = blockIdx.x; token < TOKENS; token += half) {
            send(channel, token);
            Block{}.sync();
            by_threads(pe.size(), [&](u32 peer) {
                channel.signal(count_of(token), farput::SignalOp::Add, 1, static_cast<int>(peer));
            });
        }
        // Frees the sources of the block's puts.
        Block{}.sync();
        by_threads(1, [&](u32) { channel.quiet(); });
    }
}

// Tells every PE where this one's choices go, and learns which rows will come.
ONE_BLOCK plan(Context pe, Layer layer) {
    Mail& mail = *layer.mail;
    if (layer.plan->failed != 0) {
        return;
    }
    by_threads(1, [&](u32) { ++layer.plan->layers; });
    write_manifest(layer, pe.size());
    by_warps(pe.size(), [&](u32 peer) {
        pe.put_signal(&mail.manifests[pe.pe()], &layer.plan->own, sizeof(Manifest), &mail.planned,
                      farput::SignalOp::Add, 1, static_cast<int>(peer), Warp{});
    });
    if (all_have_signalled(pe, *layer.plan, &mail.planned)) {
        list_visits(layer, mail.manifests, pe.size(), pe.pe());
    }
}

// From `tokens` to the `rows` of the chosen experts' PEs.
BY_TOKENS dispatch(Context pe, Layer layer) {
    bool all_mapped = true;
    for (int peer = 0; peer < pe.size(); ++peer) {
        all_mapped = all_mapped && pe.ptr(layer.mail, peer) != nullptr;
    }
    const auto send = [&](const Context& channel, u32 token) {
        const Pack* row = layer.row(layer.tokens, token);
        if (!all_mapped) {
            // A proxy reads the heap. The row goes there once, and is sent on from there eight
            // times.
            copy_row(Block{}, layer, layer.outbox(token), row);
            Block{}.sync();
            row = layer.outbox(token);
        }
        for_choices(layer, token, [&](Ticket ticket) {
            channel.put_nbi(layer.inbox(pe.pe(), ticket.place), row, layer.row_bytes(), ticket.pe,
                            Warp{});
        });
    };
    exchange(pe, layer, &Mail::Counts::dispatched, send, [&](u32 token) { unpack(layer, token); });
}

// From `rows` back to their tokens' PEs, where their weighted sums become `output`.
BY_TOKENS combine(Context pe, Layer layer) {
    const auto send = [&](const Context& channel, u32 token) {
        for_visits(layer, token, [&](Visit visit, const Pack* row) {
            channel.put_nbi(layer.returns(visit.place), row, layer.row_bytes(), visit.source,
                            Warp{});
        });
    };
    exchange(pe, layer, &Mail::Counts::returned, send,
             [&](u32 token) { sum_returns(layer, token); });
}
