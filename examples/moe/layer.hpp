// The memory of one PE's part of a mixture-of-experts layer, and the steps that stay within it.
//
// Each token makes `TOP_K` choices of an expert. A choice is numbered `token * TOP_K + k`, and
// carries one row of `bfloat16` values to its expert and one back.
#include <farput/device.hpp>

using farput::Block;
using farput::u32;
using farput::u64;
using farput::Warp;

// As in problem.rs. Expert `e` lives on PE `e / EXPERTS_PER_PE`.
constexpr u32 TOKENS = 128;
constexpr u32 TOP_K = 8;
constexpr u32 CHOICES = TOKENS * TOP_K;
constexpr u32 EXPERTS_PER_PE = 32;
constexpr u32 MAX_PES = 8;

// Eight `bfloat16` values, two to a word.
struct alignas(16) Pack {
    u32 words[4];
};

// Where a choice goes, and its place among the PE's choices once they are sorted by destination.
struct Ticket {
    static constexpr unsigned char NOWHERE = 0xff;

    alignas(4) unsigned char pe;
    unsigned char expert;
    unsigned short place;
};

struct alignas(16) Manifest {
    // The first place of each destination, and then the end of the last.
    u32 starts[MAX_PES + 4];
    Ticket tickets[CHOICES];
};

// A choice of one of this PE's experts, and its rank among that expert's rows.
struct alignas(8) Visit {
    unsigned short source, place, expert, rank;
};

// What only this PE uses. It starts as zeros.
struct Plan {
    Manifest own;
    // How many layers have begun. It is kept here, so that a replayed graph counts too.
    u64 layers;
    // Once a wait has failed, later kernels return at once. The host's `check` gives the cause.
    u32 failed;
    u32 expert_starts[EXPERTS_PER_PE + 1];
    // By token, whichever PE it is from.
    u32 visit_counts[TOKENS];
    Visit visits[TOKENS][MAX_PES * TOP_K];

    __device__ u32 row_of(Visit visit) const { return expert_starts[visit.expert] + visit.rank; }
};

// What peers write, besides rows. It starts as zeros. Each PE adds 1 to each count in each layer.
struct Mail {
    Manifest manifests[MAX_PES];
    u64 planned;
    // By token, each on a cache line of its own.
    struct alignas(128) Counts {
        u64 dispatched, returned;
    } counts[TOKENS];
};

// What a host allocates for each of those.
constexpr u64 STATE_BYTES = 1 << 17;
static_assert(sizeof(Plan) <= STATE_BYTES && sizeof(Mail) <= STATE_BYTES);

// Every kernel's second parameter. The comments count rows.
struct Layer {
    u64 packs_per_row;
    Plan* plan;
    // Symmetric: `STATE_BYTES` of mail, and then the rows of the outbox, returns and inbox.
    Mail* mail;

    // The expert of each choice, and its weight. A number that names no expert drops the choice.
    const int* routes;
    const float* weights;
    // `TOKENS` of each.
    const Pack* tokens;
    Pack* output;
    // Room for `CHOICES` from each PE, packed by expert. `starts` gets each expert's first row, and
    // then the end of the last.
    Pack* rows;
    u32* starts;

    __device__ u64 row_bytes() const { return packs_per_row * sizeof(Pack); }
    template <class P> __device__ P* row(P* first, u32 nth) const {
        return first + nth * packs_per_row;
    }

    __device__ Pack* outbox(u32 token) const {
        return row(reinterpret_cast<Pack*>(mail) + STATE_BYTES / sizeof(Pack), token);
    }
    __device__ Pack* returns(u32 place) const { return outbox(TOKENS + place); }
    __device__ Pack* inbox(u32 source, u32 place) const {
        return returns((1 + source) * CHOICES + place);
    }
};

// Shares the numbers below `count` among this block's threads.
template <class Work> __device__ void by_threads(u64 count, Work work) {
    for (u32 nth = Block{}.rank(); nth < count; nth += Block{}.size()) {
        work(nth);
    }
}

// The same among its warps.
template <class Work> __device__ void by_warps(u32 count, Work work) {
    const u32 lanes = Warp{}.size();
    for (u32 nth = Block{}.rank() / lanes; nth < count; nth += Block{}.size() / lanes) {
        work(nth);
    }
}

// Copies a row within this PE. Each thread has several loads in flight.
template <class Group>
__device__ void copy_row(Group group, const Layer& layer, Pack* to, const Pack* from) {
    constexpr u32 BATCH = 7;
    const u32 step = group.size(), count = layer.packs_per_row;
    for (u32 first = group.rank(); first < count; first += BATCH * step) {
        Pack packs[BATCH];
        for (u32 i = 0, nth = first; i < BATCH; ++i, nth += step) {
            packs[i] = nth < count ? from[nth] : Pack{};
        }
        for (u32 i = 0, nth = first; i < BATCH; ++i, nth += step) {
            if (nth < count) {
                to[nth] = packs[i];
            }
        }
    }
}

// A pack in `float`.
struct Values {
    float each[8];

    __device__ void add(float weight, Pack pack) {
        for (u32 i = 0; i < 8; ++i) {
            const u32 word = pack.words[i / 2];
            each[i] += weight * __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xffff0000);
        }
    }

    // Rounds to the nearest, and to even on a tie. A NaN stays one.
    __device__ Pack rounded() const {
        Pack pack{};
        for (u32 i = 0; i < 8; ++i) {
            const u32 bits = __float_as_uint(each[i]);
            const u32 half = each[i] != each[i] ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
            pack.words[i / 2] |= half << (i % 2 * 16);
        }
        return pack;
    }
};

// Turns counts into the sums of those before them. One thread calls it.
__device__ inline void running_sums(u32* sums, const u32* counts, u32 length) {
    u32 sum = 0;
    for (u32 nth = 0; nth < length; ++nth) {
        sums[nth] = sum;
        sum += counts[nth];
    }
    sums[length] = sum;
}

// Gives each of this PE's choices its ticket. One block calls it.
__device__ inline void write_manifest(const Layer& layer, u32 pes) {
    __shared__ u32 counts[MAX_PES];
    Manifest& own = layer.plan->own;
    by_threads(MAX_PES, [&](u32 pe) { counts[pe] = 0; });
    Block{}.sync();
    by_threads(CHOICES, [&](u32 choice) {
        const u32 expert = layer.routes[choice];
        Ticket ticket{Ticket::NOWHERE, 0, 0};
        if (expert < pes * EXPERTS_PER_PE) {
            ticket.pe = expert / EXPERTS_PER_PE;
            ticket.expert = expert % EXPERTS_PER_PE;
            ticket.place = atomicAdd(&counts[ticket.pe], 1U);
        }
        own.tickets[choice] = ticket;
    });
    Block{}.sync();
    by_threads(1, [&](u32) { running_sums(own.starts, counts, pes); });
    Block{}.sync();
    by_threads(CHOICES, [&](u32 choice) {
        Ticket& ticket = own.tickets[choice];
        ticket.place += ticket.pe == Ticket::NOWHERE ? 0 : own.starts[ticket.pe];
    });
    Block{}.sync();
}

// Finds the visits to PE `me` in every PE's manifest, and gives each its row. One block calls it.
__device__ inline void list_visits(const Layer& layer, const Manifest* manifests, u32 pes, u32 me) {
    __shared__ u32 by_expert[EXPERTS_PER_PE], by_token[TOKENS];
    Plan& plan = *layer.plan;
    by_threads(EXPERTS_PER_PE, [&](u32 expert) { by_expert[expert] = 0; });
    by_threads(TOKENS, [&](u32 token) { by_token[token] = 0; });
    Block{}.sync();
    by_threads(u64{pes} * CHOICES, [&](u32 nth) {
        const u32 token = nth % CHOICES / TOP_K;
        const Ticket ticket = manifests[nth / CHOICES].tickets[nth % CHOICES];
        if (ticket.pe == me) {
            Visit visit{0, ticket.place, ticket.expert, 0};
            visit.source = nth / CHOICES;
            visit.rank = atomicAdd(&by_expert[ticket.expert], 1U);
            plan.visits[token][atomicAdd(&by_token[token], 1U)] = visit;
        }
    });
    Block{}.sync();
    by_threads(TOKENS, [&](u32 token) { plan.visit_counts[token] = by_token[token]; });
    by_threads(1, [&](u32) { running_sums(plan.expert_starts, by_expert, EXPERTS_PER_PE); });
    Block{}.sync();
    by_threads(EXPERTS_PER_PE + 1, [&](u32 nth) { layer.starts[nth] = plan.expert_starts[nth]; });
}

// Calls `work` with each visit that tokens of this number make to this PE, a warp to each.
template <class Work> __device__ void for_visits(const Layer& layer, u32 token, Work work) {
    const Plan& plan = *layer.plan;
    by_warps(plan.visit_counts[token], [&](u32 nth) {
        const Visit visit = plan.visits[token][nth];
        work(visit, layer.row(layer.rows, plan.row_of(visit)));
    });
}

// Calls `work` with the ticket of each choice that this PE's token makes, a warp to each.
template <class Work> __device__ void for_choices(const Layer& layer, u32 token, Work work) {
    by_warps(TOP_K, [&](u32 k) {
        const Ticket ticket = layer.plan->own.tickets[token * TOP_K + k];
        if (ticket.pe != Ticket::NOWHERE) {
            work(ticket);
        }
    });
}

// Moves the rows that have arrived for `token` to their experts. One block calls it.
__device__ inline void unpack(const Layer& layer, u32 token) {
    for_visits(layer, token, [&](Visit visit, Pack* row) {
        copy_row(Warp{}, layer, row, layer.inbox(visit.source, visit.place));
    });
}

// Sums the rows that have come back for `token`, in the order of its choices. One block calls it.
__device__ inline void sum_returns(const Layer& layer, u32 token) {
    const u32 first = token * TOP_K;
    by_threads(layer.packs_per_row, [&](u32 column) {
        Pack packs[TOP_K];
        for (u32 k = 0; k < TOP_K; ++k) {
            const Ticket ticket = layer.plan->own.tickets[first + k];
            packs[k] = ticket.pe == Ticket::NOWHERE ? Pack{} : layer.returns(ticket.place)[column];
        }
        Values sum{};
        for (u32 k = 0; k < TOP_K; ++k) {
            sum.add(layer.weights[first + k], packs[k]);
        }
        layer.row(layer.output, token)[column] = sum.rounded();
    });
}
