// Passes a row of numbers round the PEs, each of which adds 1 to it. It runs as one block.
#include <farput/device.hpp>

using farput::u64;

// `rows` is symmetric, with one row of `count` numbers for each step and one to start from.
// `arrived` is a symmetric word that counts the rows that have come.
extern "C" __global__ void pass(farput::Context pe, u64* rows, u64* arrived, u64 count, u64 steps) {
    const farput::Block block;
    for (u64 step = 0; step < steps; ++step) {
        u64* row = rows + step * count;
        for (u64 i = block.rank(); i < count; i += block.size()) {
            ++row[i];
        }
        bool failed =
            pe.put_signal(row + count, row, count * sizeof(u64), arrived, farput::SignalOp::Add, 1,
                          (pe.pe() + 1) % pe.size(), block) != farput::Status::Ok;
        // Only the peer ends this wait. It must never be another lane of this wavefront.
        if (block.rank() == 0) {
            failed |= !pe.wait_until(arrived, farput::Compare::Gt, step).ok();
        }
        if (__syncthreads_or(failed) != 0) {
            return;
        }
    }
}
