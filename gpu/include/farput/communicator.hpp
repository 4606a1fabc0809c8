// A communicator's collectives, called by a whole grid. It compiles with nvcc, NVRTC and hipcc, and
// as plain C++17.
//
//     extern "C" __global__ void step(farput::Communicator all, float* gradient, farput::u64 count)
//     {
//         compute(gradient);
//         all.all_reduce(gradient, gradient, count, farput::Reduction::Sum);
//         apply(gradient);
//     }
#pragma once

#include "detail/collective/run.hpp"
#include "device.hpp"

namespace farput {

// One block's place in the grid that makes a call. On a GPU it comes from `blockIdx` and `gridDim`.
struct WholeGrid {
#if defined(__CUDACC__) || defined(__HIP__)
    u32 block = detail::block_number();
    u32 blocks = gridDim.x * gridDim.y * gridDim.z;
#else
    u32 block = 0;
    u32 blocks = 1;
#endif
};

// What the host's `Communicator::handle` gives.
//
// Every thread of a grid makes the same call, and the grids of the members that take part have
// equally many blocks. All blocks of a grid must be resident at once: see `launch_resident`. A call
// waits for the whole grid before it reads its input, and on return every thread sees this member's
// result.
//
// Arrays are any device memory, and may be the same as for the host's calls of these names. A call
// returns `Ok`, or else `Stopped`, and the host's `Communicator::check` then says why.
class Communicator {
  public:
    FARPUT_DEVICE int rank() const { return static_cast<int>(handle_.rank); }
    FARPUT_DEVICE int size() const { return static_cast<int>(handle_.size); }

    // `T` is an integer, `float`, `double`, `Half`, `Bfloat16` or a vendor's type for one of those.
    template <class T>
    FARPUT_DEVICE Status all_reduce(T* to, const T* from, u64 count, Reduction reduction,
                                    const WholeGrid& grid = {}) const {
        return run(reducing(Kind::AllReduce, to, from, count, reduction, 0), grid);
    }

    template <class T>
    FARPUT_DEVICE Status reduce(T* to, const T* from, u64 count, Reduction reduction, int root,
                                const WholeGrid& grid = {}) const {
        return run(reducing(Kind::Reduce, root == rank() ? to : from, from, count, reduction, root),
                   grid);
    }

    // `count` is the number of elements in one member's block.
    template <class T>
    FARPUT_DEVICE Status reduce_scatter(T* to, const T* from, u64 count, Reduction reduction,
                                        const WholeGrid& grid = {}) const {
        return run(reducing(Kind::ReduceScatter, to, from, count, reduction, 0), grid);
    }

    FARPUT_DEVICE Status broadcast(void* to, const void* from, u64 bytes, int root,
                                   const WholeGrid& grid = {}) const {
        return run(moving(Kind::Broadcast, to, root == rank() ? from : to, bytes, root), grid);
    }

    // For these two, `bytes` is the size of one member's block.
    FARPUT_DEVICE Status all_gather(void* to, const void* from, u64 bytes,
                                    const WholeGrid& grid = {}) const {
        return run(moving(Kind::AllGather, to, from, bytes, 0), grid);
    }
    FARPUT_DEVICE Status all_to_all(void* to, const void* from, u64 bytes,
                                    const WholeGrid& grid = {}) const {
        return run(moving(Kind::AllToAll, to, from, bytes, 0), grid);
    }

    // Blocks of any lengths, which lie one after another in rank order. Member `j` is sent
    // `from_bytes[j]`, and `to_bytes[j]` come from it. The two lists are in global memory. The grid
    // may have just computed them, and they must not change during the call.
    FARPUT_DEVICE Status all_to_all_uneven(void* to, const u64* to_bytes, const void* from,
                                           const u64* from_bytes,
                                           const WholeGrid& grid = {}) const {
        FARPUT_BLOCK_SHARED detail::UnevenEnds ends;
        if (!begin(grid)) {
            return Status::Stopped;
        }
        Call call = moving(Kind::Uneven, to, from, 0, 0);
        u64 sent = 0;
        u64 received = 0;
        bool are_equal = true;
        FARPUT_ROLLED
        for (u32 member = 0; member < handle_.size; ++member) {
            call.longest = detail::collective::larger(
                call.longest, detail::collective::larger(from_bytes[member], to_bytes[member]));
            are_equal = are_equal && from_bytes[member] == to_bytes[member];
            sent += from_bytes[member];
            received += to_bytes[member];
            if (detail::thread_in_block() == 0) {
                ends.sent[member] = sent;
                ends.received[member] = received;
            }
        }
        detail::sync_block();
        const bool is_valid = call.longest <= LONGEST_PIECE &&
                              from_bytes[handle_.rank] == to_bytes[handle_.rank] &&
                              (!overlap(call, received, sent) || (to == from && are_equal));
        return finish(call, is_valid, &ends, grid);
    }

    // Only the grids of the two members take part. A send waits until the receiver has reached its
    // call, so members in a ring or a pair use `send_receive`.
    FARPUT_DEVICE Status send(const void* from, u64 bytes, int destination,
                              const WholeGrid& grid = {}) const {
        return exchange(from, bytes, partner(destination), nullptr, 0, detail::NO_RANK, grid);
    }
    FARPUT_DEVICE Status receive(void* to, u64 bytes, int source,
                                 const WholeGrid& grid = {}) const {
        return exchange(nullptr, 0, detail::NO_RANK, to, bytes, partner(source), grid);
    }
    FARPUT_DEVICE Status send_receive(const void* from, u64 from_bytes, int destination, void* to,
                                      u64 to_bytes, int source, const WholeGrid& grid = {}) const {
        return exchange(from, from_bytes, partner(destination), to, to_bytes, partner(source),
                        grid);
    }

    // Waits for every thread of every member's grid. What they stored before is then visible.
    FARPUT_DEVICE Status barrier(const WholeGrid& grid = {}) const {
        return all_gather(nullptr, nullptr, 0, grid);
    }

  private:
    using Kind = detail::Collective;
    using Call = detail::CollectiveCall;

    // No memory is this long. A longer piece is a negative length, or was never set.
    static constexpr u64 LONGEST_PIECE = 1ULL << 48;

    FARPUT_DEVICE Call moving(Kind kind, const void* to, const void* from, u64 bytes,
                              int root) const {
        const bool has_slices =
            kind == Kind::AllReduce || kind == Kind::Reduce || kind == Kind::Broadcast;
        const u64 grain = handle_.size * detail::SLICE_ALIGN;
        Call call{};
        call.collective = static_cast<u64>(kind);
        call.to = reinterpret_cast<u64>(to);
        call.from = reinterpret_cast<u64>(from);
        call.bytes = bytes;
        call.longest = has_slices ? (bytes + grain - 1) / grain * detail::SLICE_ALIGN : bytes;
        call.root = static_cast<u32>(root);
        return call;
    }

    template <class T>
    FARPUT_DEVICE Call reducing(Kind kind, const T* to, const T* from, u64 count,
                                Reduction reduction, int root) const {
        Call call = moving(kind, to, from, count * sizeof(T), root);
        call.element = detail::ELEMENT_TYPE<T>;
        call.reduction = static_cast<u64>(reduction);
        // A misaligned array gets a root that no member has, which makes the call fail.
        call.root = (call.to | call.from) % sizeof(T) == 0 ? call.root : detail::NO_RANK;
        return call;
    }

    // A rank that is no member's stays out of range, and does not become `NO_RANK`.
    FARPUT_DEVICE u64 partner(int rank) const {
        return detail::collective::smaller(u64{static_cast<u32>(rank)}, handle_.size);
    }

    FARPUT_DEVICE Status exchange(const void* from, u64 from_bytes, u64 destination, void* to,
                                  u64 to_bytes, u64 source, const WholeGrid& grid) const {
        Call call = moving(Kind::SendReceive, to, from, from_bytes, 0);
        call.root = source;
        call.destination = destination;
        call.receive_bytes = to_bytes;
        call.longest = detail::collective::larger(from_bytes, to_bytes);
        const bool are_equal = from_bytes == to_bytes;
        const bool is_valid = call.longest <= LONGEST_PIECE && destination != handle_.size &&
                              source != handle_.size &&
                              (destination == handle_.rank ? source == handle_.rank && are_equal
                                                           : source != handle_.rank) &&
                              (!overlap(call, to_bytes, from_bytes) || (to == from && are_equal));
        return begin(grid) ? finish(call, is_valid, nullptr, grid) : Status::Stopped;
    }

    static FARPUT_DEVICE bool overlap(const Call& call, u64 to_bytes, u64 from_bytes) {
        return to_bytes != 0 && from_bytes != 0 &&
               (call.from - call.to < to_bytes || call.to - call.from < from_bytes);
    }

    FARPUT_DEVICE bool is_valid(const Call& call) const {
        const auto kind = static_cast<Kind>(call.collective);
        const u64 all = call.bytes * handle_.size;
        const u64 own = call.bytes * handle_.rank;
        const u64 to_bytes = kind == Kind::AllGather || kind == Kind::AllToAll ? all : call.bytes;
        const u64 from_bytes =
            kind == Kind::ReduceScatter || kind == Kind::AllToAll ? all : call.bytes;
        const u64 in_place = kind == Kind::AllGather       ? own
                             : kind == Kind::ReduceScatter ? 0 - own
                                                           : 0;
        const bool is_bitwise = call.reduction >= static_cast<u64>(Reduction::And);
        return call.root < handle_.size &&
               (!overlap(call, to_bytes, from_bytes) || call.from - call.to == in_place) &&
               (!is_bitwise || call.element < static_cast<u64>(detail::ElementType::F32));
    }

    // Waits for all blocks of this member's grid.
    FARPUT_DEVICE bool sync(const WholeGrid& grid) const {
        using namespace detail::collective;
        bool is_well = true;
        detail::sync_block();
        if (detail::thread_in_block() == 0) {
            u64* counter = state_of(handle_.state)->barriers;
            // Orders the block's accesses before its arrival, for this grid and for other members.
            detail::fence_system();
            const u64 round = take_ticket(counter, grid.block, grid.blocks) >> 16;
            is_well = wait_for(handle_.state, nullptr, rank(),
                               [=] { return detail::acquire_device(counter) >> 16 != round; }) &&
                      !has_failure(handle_.state);
        }
        return !detail::any_in_block(!is_well);
    }

    FARPUT_DEVICE void refuse() const {
        using namespace detail::collective;
        if (detail::thread_in_block() == 0) {
            give_up(handle_.state, failure_word(detail::Failure::BadCall, handle_.rank));
        }
    }

    // Waits for the whole grid, and returns whether the call may go on.
    FARPUT_OUTLINED bool begin(const WholeGrid& grid) const {
        using namespace detail::collective;
        if (handle_.version != detail::LAYOUT_VERSION) {
            detail::store_host<8>(pointer<u64>(handle_.report),
                                  failure_word(detail::Failure::Rebuild, 0));
            return false;
        }
        if (grid.blocks > MOST_TICKETS) {
            refuse();
            return false;
        }
        return sync(grid);
    }

    // Moves the data of a call that has begun, and waits for the whole grid again.
    FARPUT_OUTLINED Status finish(const Call& call, bool is_valid, const detail::UnevenEnds* ends,
                                  const WholeGrid& grid) const {
        using namespace detail::collective;
        if (!is_valid) {
            refuse();
            return Status::Stopped;
        }
        // Pairs deal their pieces among all stripes, and a small grid has fewer.
        detail::CommunicatorHandle handle = handle_;
        handle.stripes = smaller(u64{grid.blocks}, handle.stripes);
        if (grid.block < handle.stripes) {
            run_large(handle, call, static_cast<Kind>(call.collective), ends, grid.block,
                      static_cast<u32>(handle.stripes));
        }
        return sync(grid) ? Status::Ok : Status::Stopped;
    }

    FARPUT_DEVICE Status run(const Call& call, const WholeGrid& grid) const {
        return begin(grid) ? finish(call, is_valid(call), nullptr, grid) : Status::Stopped;
    }

    detail::CommunicatorHandle handle_;
};

} // namespace farput
