// A kernel that calls a communicator's collectives from its whole grid, for
// src/communicator/grid.rs.
#include <farput/communicator.hpp>

using farput::Reduction;
using farput::Status;
using farput::u32;
using farput::u64;

// As `launch` in grid.rs lists them. `data` has `count` words for each member, and `other` as many.
// `lengths` has two words for each member.
struct GridArguments {
    farput::Communicator all;
    u32* data;
    u32* other;
    u64* lengths;
    u64 count;
    u64 root;
    u64 task;
};

// Each call's input is what other blocks have just computed, or the call before has delivered.
FARPUT_DEVICE void chain(const GridArguments& given, const farput::WholeGrid& grid) {
    const farput::Communicator& all = given.all;
    const farput::Block block{};
    const u64 count = given.count;
    const u64 total = count * all.size();
    const auto root = static_cast<int>(given.root);
    const auto add = [&](u32* array, u32 term) {
        const u64 first = u64{grid.blocks - 1 - grid.block} * block.size() + block.rank();
        for (u64 at = first; at < total; at += u64{grid.blocks} * block.size()) {
            array[at] += term;
        }
    };
    u32* own = given.data + all.rank() * count;
    add(given.data, 1);
    if (all.broadcast(given.other, given.data, 4 * total, root, grid) != Status::Ok) {
        return;
    }
    all.all_reduce(given.data, given.data, total, Reduction::Sum, grid);
    add(given.data, all.rank());
    all.all_to_all(given.data, given.data, 4 * count, grid);
    all.reduce_scatter(own, given.data, count, Reduction::Max, grid);
    all.all_gather(given.data, own, 4 * count, grid);
    all.reduce(given.other, given.other, total, Reduction::Sum, root, grid);
    all.barrier(grid);
}

// The calls whose lengths differ from pair to pair. The last block computes those of the first.
FARPUT_DEVICE void pairs(const GridArguments& given, const farput::WholeGrid& grid) {
    const farput::Communicator& all = given.all;
    const int rank = all.rank();
    const int size = all.size();
    u64* sent = given.lengths;
    u64* received = given.lengths + size;
    if (grid.block == grid.blocks - 1 && farput::Block{}.rank() == 0) {
        for (int other = 0; other < size; ++other) {
            sent[other] = given.count * ((rank + 2 * other) % 3) / 2 * 4;
            received[other] = given.count * ((other + 2 * rank) % 3) / 2 * 4;
        }
    }
    all.all_to_all_uneven(given.other, received, given.data, sent, grid);
    const int previous = (rank + size - 1) % size;
    const u64 total = given.count * size;
    all.send_receive(given.other, total / (rank + 1) * 4, (rank + 1) % size, given.data,
                     total / (previous + 1) * 4, previous, grid);
    if (rank == 0) {
        all.send(given.data + 1, 4 * given.count, size - 1, grid);
    } else if (rank == size - 1) {
        all.receive(given.other, 4 * given.count, 0, grid);
    }
    all.barrier(grid);
}

// As `Task` in grid.rs. All but the first two are mistakes.
FARPUT_DEVICE void perform(const GridArguments& given, const farput::WholeGrid& grid) {
    const farput::Communicator& all = given.all;
    const int other = 1 - all.rank();
    if (given.task == 0) {
        chain(given, grid);
    } else if (given.task == 1) {
        pairs(given, grid);
    } else if (given.task == 2) {
        all.send(given.data, 4, -1, grid);
    } else if (given.task == 3) {
        all.send(given.data, 4, all.rank(), grid);
    } else if (given.task == 4) {
        all.send_receive(given.data, 8, other, given.data + 1, 8, other, grid);
    } else {
        given.lengths[other] = ~0ULL;
        all.all_to_all_uneven(given.other, given.lengths + 2, given.data, given.lengths, grid);
    }
}

#if defined(__CUDACC__) || defined(__HIP__)
extern "C" __global__ void whole_grid(GridArguments given) { perform(given, {}); }
#else
extern "C" void whole_grid(const GridArguments& given, u64 block, u64 blocks) {
    perform(given, {static_cast<u32>(block), static_cast<u32>(blocks)});
}

// Makes every kernel of this library call `count` for each 16 bytes that it moves.
extern "C" void count_traffic(void (*count)(u64 address, bool writes)) {
    farput::detail::collective::on_access = count;
}
#endif
