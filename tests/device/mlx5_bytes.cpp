// The device header's work requests, doorbells and completions, against rdma-core's own
// definitions.
#include <farput/mlx5.hpp>

#include <cstdio>
#include <cstring>
#include <random>

#include <infiniband/mlx5dv.h>

namespace ours = farput::detail;
using farput::u32;
using farput::u64;
using ours::mlx5::Entry;
using ours::mlx5::Keyed;
using ours::mlx5::Outcome;

namespace {

int checks = 0;
int failures = 0;

void check(bool holds, const char* what) {
    ++checks;
    if (!holds && ++failures <= 10) {
        std::printf("FAILED: %s\n", what);
    }
}

// Where an entry goes, and whom it names.
struct Setting {
    u64 index;
    u32 pair;
    bool fenced;
    Keyed remote;
    Keyed local;
};

// One slot, as rdma-core lays it out.
struct Slot {
    mlx5_wqe_ctrl_seg control;
    mlx5_wqe_raddr_seg remote;
    union {
        mlx5_wqe_data_seg data;
        struct {
            mlx5_wqe_inl_data_seg length;
            unsigned char bytes[ours::mlx5::MOST_INLINE];
        } inlined;
        struct {
            mlx5_wqe_atomic_seg operands;
            mlx5_wqe_data_seg result;
        } atomic;
    };
};
static_assert(sizeof(Slot) == MLX5_SEND_WQE_BB);

// Gives `theirs`, of which `used` bytes are filled, its first segments, and compares the two.
void compare(const char* what, const Setting& at, const Entry& entry, Slot theirs, int opcode,
             size_t used) {
    const int flags = MLX5_WQE_CTRL_CQ_UPDATE | (at.fenced ? MLX5_WQE_CTRL_FENCE : 0);
    mlx5dv_set_ctrl_seg(&theirs.control, at.index, opcode, 0, at.pair, flags, (used + 15) / 16, 0,
                        0);
    theirs.remote = {htobe64(at.remote.address), htobe32(at.remote.key), 0};
    u64 slot[8];
    // An earlier lap's bytes must not show through.
    std::memset(slot, 0xa5, sizeof slot);
    entry.write(slot, at.index, at.pair, at.fenced);
    check(std::memcmp(slot, &theirs, used) == 0, what);
    const u64 doorbell = entry.control(at.index, at.pair);
    check(std::memcmp(&doorbell, &theirs, sizeof doorbell) == 0, "a doorbell");
}

void copies(const Setting& at, u32 bytes) {
    Slot theirs{};
    mlx5dv_set_data_seg(&theirs.data, bytes, at.local.key, at.local.address);
    compare("a write", at, copy_entry(ours::MLX5_WRITE, at.remote, at.local, bytes), theirs,
            MLX5_OPCODE_RDMA_WRITE, 48);
    compare("a read", at, copy_entry(ours::MLX5_READ, at.remote, at.local, bytes), theirs,
            MLX5_OPCODE_RDMA_READ, 48);
}

void inline_writes(const Setting& at, const u64 (&data)[4]) {
    for (u32 bytes = 1; bytes <= ours::mlx5::MOST_INLINE; ++bytes) {
        Slot theirs{};
        theirs.inlined.length.byte_count = htobe32(bytes | MLX5_INLINE_SEG);
        std::memcpy(theirs.inlined.bytes, data, bytes);
        compare("an inline write", at, inline_entry(at.remote, data, bytes), theirs,
                MLX5_OPCODE_RDMA_WRITE, 36 + bytes);
        if (bytes <= 8) {
            compare("a store", at, store_entry(at.remote, data[0], bytes), theirs,
                    MLX5_OPCODE_RDMA_WRITE, 36 + bytes);
        }
    }
}

void atomics(const Setting& at, u64 operand, u64 comparand) {
    Slot theirs{};
    theirs.atomic.operands = {htobe64(operand), htobe64(comparand)};
    mlx5dv_set_data_seg(&theirs.atomic.result, 8, at.local.key, at.local.address);
    const auto entry = [&](u64 opcode) {
        return atomic_entry(opcode, at.remote, operand, comparand, at.local);
    };
    compare("a fetch-add", at, entry(ours::MLX5_FETCH_ADD), theirs, MLX5_OPCODE_ATOMIC_FA, 64);
    compare("a compare-and-swap", at, entry(ours::MLX5_COMPARE_SWAP), theirs, MLX5_OPCODE_ATOMIC_CS,
            64);
}

void records(u64 count) {
    check(ours::mlx5::record(count, 16) == htobe32(count & 0xffff), "the send record");
    check(ours::mlx5::record(count, 24) == htobe32(count & 0xffffff), "the completion record");
}

// Every value of a completion's last byte, on an even and on an odd lap.
void completions() {
    constexpr u64 SLOTS = 2048;
    static_assert(sizeof(mlx5_cqe64) == 64 && offsetof(mlx5_err_cqe, syndrome) == 55);
    for (u32 mark = 0; mark < 512; ++mark) {
        const u64 lap = 6 + mark / 256;
        mlx5_cqe64 completion;
        std::memset(&completion, 0x5a, sizeof completion);
        completion.op_own = mark;
        const int opcode = mlx5dv_get_cqe_opcode(&completion);
        const bool ready =
            opcode != MLX5_CQE_INVALID && mlx5dv_get_cqe_owner(&completion) == lap % 2;
        const Outcome ended = opcode == MLX5_CQE_REQ ? Outcome::Done : Outcome::Failed;
        u64 words[8];
        std::memcpy(words, &completion, sizeof words);
        check(ours::mlx5::outcome_of(words[7], lap * SLOTS + mark, SLOTS) ==
                  (ready ? ended : Outcome::Pending),
              "a completion");
    }
}

} // namespace

int main() {
    std::mt19937_64 random(5);
    for (u64 round = 0; round < 2000; ++round) {
        const auto keyed = [&] { return Keyed{random(), random() >> 32}; };
        const Setting at{round < 20 ? 0xfff6 + round : random(), static_cast<u32>(random() >> 40),
                         round % 3 == 0, keyed(), keyed()};
        copies(at, (random() >> (33 + round % 31)) | 1);
        inline_writes(at, {random(), random(), random(), random()});
        atomics(at, random(), random());
        records(at.index);
    }
    completions();
    std::printf("%d of %d comparisons with mlx5dv.h agree\n", checks - failures, checks);
    return failures == 0 ? 0 : 1;
}
