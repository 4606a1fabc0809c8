// One PE's rows of a Jacobi solve, from the first step to the last. It runs as one block.
#include <farput/device.hpp>

using farput::u64;

// As `Layout` in main.rs. `grids` is two copies of this PE's rows, in device memory. `halos` and
// `signals` are symmetric: a row from above and one from below, for even and for odd steps.
extern "C" __global__ void __launch_bounds__(512)
    jacobi(farput::Context pe, double* grids, double* halos, u64* signals, u64 rows, u64 width,
           u64 steps) {
    const farput::Block block;
    const int neighbours[2] = {pe.pe() - 1, pe.pe() + 1};
    for (u64 step = 0; step < steps; ++step) {
        const double* from = grids + step % 2 * rows * width;
        double* to = grids + (step + 1) % 2 * rows * width;
        double* halo = halos + step % 2 * 2 * width;

        // Our first row is the halo below the PE above, and our last the halo above the PE below.
        bool failed = false;
        for (int side = 0; side < 2; ++side) {
            if (neighbours[side] >= 0 && neighbours[side] < pe.size()) {
                const double* edge = from + side * (rows - 1) * width;
                failed |= pe.put_signal(halo + (1 - side) * width, edge, width * sizeof(double),
                                        signals + 1 - side, farput::SignalOp::Set, step + 1,
                                        neighbours[side], block) != farput::Status::Ok;
            }
        }
        if (const u64 side = block.rank();
            side < 2 && neighbours[side] >= 0 && neighbours[side] < pe.size()) {
            failed |= !pe.wait_until(signals + side, farput::Compare::Ge, step + 1).ok();
        }
        if (__syncthreads_or(failed)) {
            return;
        }

        for (u64 cell = block.rank(); cell < rows * width; cell += block.size()) {
            const u64 column = cell % width;
            const double above = cell < width ? halo[column] : from[cell - width];
            const double below =
                cell + width >= rows * width ? halo[width + column] : from[cell + width];
            const double left = column == 0 ? 0 : from[cell - 1];
            const double right = column + 1 == width ? 0 : from[cell + 1];
            to[cell] = 0.25 * ((above + below) + (left + right));
        }
        block.sync();
    }
}
