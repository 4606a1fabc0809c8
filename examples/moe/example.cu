// What the example needs besides moe.cu: experts, and the kernels of the host-driven version.
#include "moe.cu"

// Stands in for the experts: each scales its rows in place, by `factor` of problem.rs.
BY_TOKENS experts(Context pe, Layer layer) {
    u32 expert = 0;
    for (u32 nth = blockIdx.x; nth < layer.starts[EXPERTS_PER_PE]; nth += gridDim.x) {
        while (nth >= layer.starts[expert + 1]) {
            ++expert;
        }
        const float factor = static_cast<float>(pe.pe() * EXPERTS_PER_PE + expert + 64) / 128;
        Pack* row = layer.row(layer.rows, nth);
        by_threads(layer.packs_per_row, [&](u32 column) {
            Values values{};
            values.add(factor, row[column]);
            row[column] = values.rounded();
        });
    }
}

// The host-driven version's third parameter.
struct Staging {
    // Every PE's, in pinned memory that all PEs and their hosts read.
    Manifest* manifests;
    // Rows by place, so that one copy takes all that go to one PE. There is a set for each PE.
    Pack* packed;
};

template <class Work> __device__ void by_blocks(Work work) {
    for (u32 token = blockIdx.x; token < TOKENS; token += gridDim.x) {
        work(token);
    }
}

ONE_BLOCK publish_manifest(Context pe, Layer layer, Staging staging) {
    write_manifest(layer, pe.size());
    by_threads(sizeof(Manifest) / sizeof(Pack), [&](u32 nth) {
        reinterpret_cast<Pack*>(staging.manifests + pe.pe())[nth] =
            reinterpret_cast<const Pack*>(&layer.plan->own)[nth];
    });
}

BY_TOKENS pack_tokens(Context /*pe*/, Layer layer, Staging staging) {
    by_blocks([&](u32 token) {
        for_choices(layer, token, [&](Ticket ticket) {
            copy_row(Warp{}, layer, layer.row(staging.packed, ticket.place),
                     layer.row(layer.tokens, token));
        });
    });
}

ONE_BLOCK read_manifests(Context pe, Layer layer, Staging staging) {
    list_visits(layer, staging.manifests, pe.size(), pe.pe());
}

BY_TOKENS unpack_rows(Context /*pe*/, Layer layer) {
    by_blocks([&](u32 token) { unpack(layer, token); });
}

BY_TOKENS pack_rows(Context /*pe*/, Layer layer, Staging staging) {
    by_blocks([&](u32 token) {
        for_visits(layer, token, [&](Visit visit, const Pack* row) {
            copy_row(Warp{}, layer, layer.row(staging.packed, visit.source * CHOICES + visit.place),
                     row);
        });
    });
}

BY_TOKENS sum_rows(Context /*pe*/, Layer layer) {
    by_blocks([&](u32 token) { sum_returns(layer, token); });
}
