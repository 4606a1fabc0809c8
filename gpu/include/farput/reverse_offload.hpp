// farput's device API in rocSHMEM's reverse-offload format, for FARPUT_RING_FORMAT=reverse-offload.
//
// Include this before `farput/device.hpp`, or define FARPUT_REVERSE_OFFLOAD. `farput::Context` then
// has all its usual calls, and there are collectives that the proxy runs too. Code that is linked
// together keeps to one format. A kernel that meets the other format's handle does nothing but
// report it.
#pragma once

#ifndef FARPUT_REVERSE_OFFLOAD
#define FARPUT_REVERSE_OFFLOAD
#endif

#include "device.hpp"

namespace farput {

static_assert(detail::FORMAT_TAG != 0,
              "include farput/reverse_offload.hpp before farput/device.hpp");

namespace detail {

template <class T> FARPUT_DEVICE Datatype datatype_of() {
    constexpr bool is_signed = static_cast<T>(-1) < static_cast<T>(1);
    if constexpr (IS_FLOAT<T>) {
        static_assert(sizeof(T) <= 8, "the proxy cannot reduce long double");
        return sizeof(T) == 4 ? Datatype::Float : Datatype::Double;
    } else if constexpr (is_signed) {
        return sizeof(T) == 1   ? Datatype::SignedChar
               : sizeof(T) == 2 ? Datatype::Short
               : sizeof(T) == 4 ? Datatype::Int
                                : Datatype::Long;
    } else {
        static_assert(sizeof(T) == 1 || sizeof(T) == 8,
                      "the format has no unsigned type of 2 or 4 bytes");
        return sizeof(T) == 1 ? Datatype::UnsignedChar : Datatype::UnsignedLong;
    }
}

// Sends an element, and waits for its status byte.
FARPUT_DEVICE Status perform(const Handle& handle, Element element) {
    if (has_other_version(handle)) {
        return Status::WrongVersion;
    }
    // The proxy's own quiet covers one ring.
    const bool quiets = element.kind == Kind::Barrier || element.kind == Kind::Finalize;
    const bool spread = handle.rings > 1 || mlx5::is_on(handle);
    const Status others = quiets && spread ? quiet(handle) : Status::Ok;
    const Ring ring = Ring::of_this_block(handle);
    const Wire wire = ring.wire();
    const Result<u64> own = ring.request([&](Claim claim) {
        element.status = reply_of(handle, wire.ring, claim);
        const Result<u64> sent = ring.emit(1, [&](u64 index) {
            wire.fill(index, element);
            wire.publish(index, 1);
        });
        return sent.ok() ? wait_for_status(ring.monitor(), element.status, false) : sent;
    });
    return own.ok() ? others : own.status;
}

} // namespace detail

// A team's collectives, which the proxy runs while it goes on serving other threads. One group of
// threads on each member makes the same calls in the same order, on arrays in a host heap. The
// host must not be in a collective of the same team meanwhile.
class Collectives {
  public:
    // `communicator` is 0 for all PEs, or what the host's `Device::communicator` gave for a team.
    FARPUT_DEVICE explicit Collectives(const Context& pe, u64 communicator = 0)
        : handle_(pe.detail_handle()), communicator_(communicator) {}

    // Waits until every member has called it.
    template <class Group = Thread> FARPUT_DEVICE Status sync(Group group = {}) const {
        return run(group, {detail::Kind::Sync});
    }

    // A quiet, and then a sync.
    template <class Group = Thread> FARPUT_DEVICE Status barrier(Group group = {}) const {
        return run(group, {detail::Kind::Barrier});
    }

    // Combines all members' `from` into every member's `to`, which may be the same array.
    template <class T, class Group = Thread>
    FARPUT_DEVICE Status reduce(T* to, const T* from, u64 count, Reduction reduction,
                                Group group = {}) const {
        detail::Element element = moving(detail::Kind::TeamReduce, to, from, count);
        element.op = static_cast<detail::Operator>(reduction);
        element.datatype = detail::datatype_of<T>();
        return run(group, element);
    }

    // Copies `from` on the member with rank `root` to every member's `to`.
    template <class Group = Thread>
    FARPUT_DEVICE Status broadcast(void* to, const void* from, u64 bytes, int root,
                                   Group group = {}) const {
        detail::Element element = moving(detail::Kind::TeamBroadcast, to, from, bytes);
        element.root = static_cast<u32>(root);
        return run(group, element);
    }

    // Copies block j of member i's `from` to block i of member j's `to`. A block has `bytes`.
    template <class Group = Thread>
    FARPUT_DEVICE Status alltoall(void* to, const void* from, u64 bytes, Group group = {}) const {
        return run(group, moving(detail::Kind::Alltoall, to, from, bytes));
    }

    // Copies member i's `from` to block i of every member's `to`.
    template <class Group = Thread>
    FARPUT_DEVICE Status fcollect(void* to, const void* from, u64 bytes, Group group = {}) const {
        return run(group, moving(detail::Kind::Fcollect, to, from, bytes));
    }

  private:
    static FARPUT_DEVICE detail::Element moving(detail::Kind kind, void* to, const void* from,
                                                u64 count) {
        detail::Element element{kind, 0, reinterpret_cast<u64>(from), reinterpret_cast<u64>(to),
                                count};
        element.datatype = detail::Datatype::Char;
        return element;
    }

    template <class Group> FARPUT_DEVICE Status run(Group group, detail::Element element) const {
        element.communicator = communicator_;
        return detail::lead(group, [&] { return detail::perform(handle_, element); });
    }

    detail::Handle handle_;
    u64 communicator_;
};

// A last quiet, which also leaves each ring's write index in its descriptor. farput does not need
// it.
FARPUT_DEVICE Status finalize(const Context& pe) {
    const detail::Handle& handle = pe.detail_handle();
    const Status status = detail::perform(handle, {detail::Kind::Finalize});
    for (u32 ring = 0; status == Status::Ok && ring < handle.rings; ++ring) {
        detail::store_host<8>(
            &detail::at<detail::QueueDesc>(handle.descriptors)[ring].write_index,
            detail::load_device(&detail::Ring(handle, ring).state()->write_index));
    }
    return status;
}

} // namespace farput
