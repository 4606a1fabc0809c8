// A kernel that calls a communicator's collectives from its whole grid, for
// src/communicator/grid.rs.
#include <farput/communicator.hpp>

using farput::Reduction;
using farput::Status;
using farput::u32;
using farput::u64;

// As `Arguments` in grid.rs. `data` has `count` words for each member, and `other` as many.
struct GridArguments {
    farput::Communicator all;
    u32* data;
    u32* other;
    u64 count;
    u64 root;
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

#if defined(__CUDACC__) || defined(__HIP__)
extern "C" __global__ void whole_grid(GridArguments given) { chain(given, {}); }
#else
extern "C" void whole_grid(const GridArguments& given, u64 block, u64 blocks) {
    chain(given, {static_cast<u32>(block), static_cast<u32>(blocks)});
}

// Makes every kernel of this library call `count` for each 16 bytes that it moves.
extern "C" void count_traffic(void (*count)(u64 address, bool writes)) {
    farput::detail::collective::on_access = count;
}
#endif
