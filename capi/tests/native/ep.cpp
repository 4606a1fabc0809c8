// Expert parallelism through farput.h, on CPU threads. Each of 3 ranks has 2 experts.
#include "rig.hpp"

#include <cstdint>

namespace experts {

constexpr size_t RANKS = 3, LOCAL = 2, TOKENS = 4, HIDDEN = 128, TOP_K = 2;
constexpr size_t ROOM = RANKS * TOKENS;
constexpr farput_ep_shape SHAPE = {TOKENS, HIDDEN, RANKS* LOCAL};

// Small whole numbers are exact in bfloat16.
uint16_t bfloat16(size_t number) {
    const auto value = static_cast<float>(number);
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    return static_cast<uint16_t>(bits >> 16U);
}

// Token `t` of rank `r` is all 1 + 4r + t. It chooses expert t with weight 1 and, but for token 0,
// expert 5 with weight 2.
struct Layer {
    Layer(const Pe& pe, int shrink) : job(pe.job), rank(pe.rank) {
        farput_ep_options options = {};
        options.shrink = shrink;
        OK(farput_ep_reserve_low_latency(&options, &SHAPE, pe.size));
        OK(farput_ep_reserve_normal(&options, 2 * HIDDEN, 2));
        OK(farput_ep_open(job, pe.world, &options, &ep));
        for (size_t token = 0; token < TOKENS; ++token) {
            x.insert(x.end(), HIDDEN, bfloat16(value(token)));
            choices.insert(choices.end(), {static_cast<int64_t>(token), token > 0 ? 5 : -1});
            weights.insert(weights.end(), {1, 2});
        }
    }

    [[nodiscard]] size_t value(size_t token) const { return 1 + TOKENS * rank + token; }

    // Checks that each token has come back multiplied by its factor.
    void check(const std::vector<size_t>& factors) {
        for (size_t nth = 0; nth < combined.size(); ++nth) {
            EXPECT(combined[nth] == bfloat16(value(nth / HIDDEN) * factors[nth / HIDDEN]));
        }
        combined.assign(combined.size(), 0xffff);
        OK(farput_ep_check(ep));
    }

    farput_job* job;
    size_t rank;
    farput_ep* ep = nullptr;
    std::vector<uint16_t> x, rows = std::vector<uint16_t>(LOCAL * ROOM * HIDDEN),
                             combined = std::vector<uint16_t>(TOKENS * HIDDEN);
    std::vector<int64_t> choices;
    std::vector<float> weights;
};

struct LowLatency : Layer {
    LowLatency(const Pe& pe, int shrink) : Layer(pe, shrink) {
        size_t bytes = 0;
        OK(farput_ep_handle_bytes(ep, &SHAPE, TOP_K, &bytes));
        handle.resize(bytes);
        out = {SHAPE,          FARPUT_EP_BFLOAT16, TOKENS,  TOP_K,  x.data(),
               choices.data(), rows.data(),        nullptr, counts, sources,
               ranges,         handle.data(),      nullptr, nullptr};
        back = {SHAPE,          TOKENS,        TOP_K,           rows.data(), choices.data(),
                weights.data(), handle.data(), combined.data(), nullptr};
    }

    int counts[LOCAL] = {}, sources[LOCAL * ROOM] = {};
    int64_t ranges[LOCAL * RANKS] = {};
    std::vector<char> handle;
    farput_ep_low_latency_dispatch_args out = {};
    farput_ep_low_latency_combine_args back = {};
};

TEST(experts_get_and_return_rows_with_low_latency) {
    run(RANKS, [](Pe& pe) {
        LowLatency layer(pe, 0);
        OK(farput_ep_low_latency_dispatch(layer.ep, nullptr, &layer.out));
        EXPECT(layer.counts[0] == (pe.rank < 2 ? 3 : 0) &&
               layer.counts[1] == (pe.rank < 2 ? 3 : 9));
        // The second expert's last row is from the last rank.
        const size_t last = ROOM + layer.counts[1] - 1;
        EXPECT(layer.sources[last] == (pe.rank == 0 ? 1 : 3));
        EXPECT(layer.rows[last * HIDDEN] == bfloat16(9 + layer.sources[last]));
        OK(farput_ep_low_latency_combine(layer.ep, nullptr, &layer.back));
        layer.check({1, 3, 3, 3});

        OK(farput_ep_send_dispatch(layer.ep, nullptr, &layer.out));
        OK(farput_ep_receive(layer.ep, nullptr));
        void* in_place = nullptr;
        OK(farput_ep_next_combine_buffer(layer.ep, &SHAPE, &in_place));
        layer.back.rows = std::memcpy(in_place, layer.rows.data(), 2 * layer.rows.size());
        OK(farput_ep_send_combine(layer.ep, nullptr, &layer.back));
        OK(farput_ep_receive(layer.ep, nullptr));
        layer.check({1, 3, 3, 3});

        FAILS(farput_ep_receive(layer.ep, nullptr), INVALID, "has been received");
        FAILS(farput_ep_low_latency_dispatch(layer.ep, nullptr, nullptr), INVALID,
              "`args` is NULL");
        layer.out.tokens = TOKENS + 1;
        EXPECT(farput_ep_low_latency_dispatch(layer.ep, nullptr, &layer.out) != FARPUT_OK);
        OK(farput_ep_close(pe.job, layer.ep));
        FAILS(farput_ep_check(layer.ep), INVALID, "closed already");
    });
}

TEST(a_masked_ranks_experts_are_left_out) {
    run(RANKS, [](Pe& pe) {
        LowLatency layer(pe, 1);
        int masks[RANKS] = {};
        if (pe.rank != 2) {
            OK(farput_ep_set_mask(layer.ep, nullptr, 2, 1));
            OK(farput_ep_low_latency_dispatch(layer.ep, nullptr, &layer.out));
            OK(farput_ep_low_latency_combine(layer.ep, nullptr, &layer.back));
            layer.check({1, 1, 1, 1});
            OK(farput_ep_query_masks(layer.ep, nullptr, masks));
            EXPECT(masks[0] == 0 && masks[1] == 0 && masks[2] == 1);
        }
        OK(farput_barrier_all(pe.context));
        OK(farput_ep_clear_masks(layer.ep, nullptr));
        OK(farput_barrier_all(pe.context));
        OK(farput_ep_barrier(layer.ep, nullptr));
        OK(farput_ep_low_latency_dispatch(layer.ep, nullptr, &layer.out));
        OK(farput_ep_low_latency_combine(layer.ep, nullptr, &layer.back));
        layer.check({1, 3, 3, 3});
    });
}

TEST(experts_get_and_return_rows_in_normal_mode) {
    run(RANKS, [](Pe& pe) {
        Layer layer(pe, 0);
        int per_rank[RANKS], per_expert[RANKS * LOCAL], prefix[RANKS * RANKS], sources[ROOM];
        uint8_t in_rank[TOKENS * RANKS];
        const farput_ep_layout_args layout = {
            TOKENS, TOP_K, RANKS * LOCAL, layer.choices.data(), per_rank, per_expert, in_rank};
        OK(farput_ep_layout(layer.ep, nullptr, &layout));
        EXPECT(per_rank[0] == 2 && per_rank[2] == 3 && per_expert[4] == 0 && per_expert[5] == 3);

        size_t bytes = 0, count = 0, local[LOCAL];
        OK(farput_ep_plan_bytes(layer.ep, &bytes));
        std::vector<char> handle(bytes);
        const farput_ep_plan_args plan = {TOKENS,  RANKS * LOCAL, 2 * HIDDEN,
                                          0,       per_rank,      per_expert,
                                          in_rank, prefix,        handle.data()};
        OK(farput_ep_plan(layer.ep, nullptr, &plan));
        FAILS(farput_ep_counts(layer.ep, &count, local, 1), INVALID, "the plan has 2");
        OK(farput_ep_counts(layer.ep, &count, local, LOCAL));
        EXPECT(count == (pe.rank < 2 ? 6 : 9) && local[1] == (pe.rank < 2 ? 3 : 9));

        int64_t row_choices[ROOM * TOP_K];
        float row_weights[ROOM * TOP_K], weights[TOKENS * TOP_K];
        farput_ep_dispatch_args out = {};
        out.row_bytes = 2 * HIDDEN;
        out.top_k = TOP_K;
        out.capacity = count;
        out.x = layer.x.data();
        out.choices = layer.choices.data();
        out.weights = layer.weights.data();
        out.rows = layer.rows.data();
        out.row_choices = row_choices;
        out.row_weights = row_weights;
        out.source_tokens = sources;
        OK(farput_ep_dispatch(layer.ep, nullptr, &plan, &out));
        EXPECT(row_choices[0] == (pe.rank < 2 ? 0 : -1) &&
               row_choices[1] == (pe.rank < 2 ? -1 : 1));

        const farput_ep_combine_args back = {HIDDEN,
                                             TOP_K,
                                             count,
                                             layer.rows.data(),
                                             row_weights,
                                             sources,
                                             {nullptr, layer.x.data()},
                                             layer.combined.data(),
                                             weights};
        OK(farput_ep_combine(layer.ep, nullptr, &plan, &back));
        layer.check({2, 3, 3, 3});
        EXPECT(weights[0] == 1 && weights[1] == 0 && weights[3] == 2);
        OK(farput_ep_close(pe.job, layer.ep));
    });
}

} // namespace experts
