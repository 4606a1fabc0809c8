// farput's device API in rocSHMEM's reverse-offload format, for FARPUT_RING_FORMAT=reverse-offload.
//
// Include this before `farput/device.hpp`, or define FARPUT_REVERSE_OFFLOAD. `farput::Context` then
// has all its usual calls, and there are collectives that the proxy runs too. A kernel that meets
// the other format's handle does nothing but report it.
#pragma once

#ifndef FARPUT_REVERSE_OFFLOAD
#define FARPUT_REVERSE_OFFLOAD
#endif

#include "device.hpp"

namespace farput {

static_assert(DefaultPath::Wire::TAG == ReverseOffloadFormat::TAG,
              "include farput/reverse_offload.hpp before farput/device.hpp");

namespace detail::offload {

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

template <class Path> FARPUT_OUTLINED Status send_element(Caller caller, Element element) {
    const Producer producer = producer_of(caller);
    // The proxy's quiet covers only one ring, so other rings and the NIC need a separate quiet.
    const bool quiets = element.kind == Kind::Barrier || element.kind == Kind::Finalize;
    const bool has_other_queues = producer.rings() > 1 || mlx5::is_on<Path>(producer);
    const Status others = quiets && has_other_queues ? quiet_out_of_line<Path>(caller) : Status::Ok;
    const Wire wire{producer};
    const Result<u64> own = with_reply_slot(producer, [&](HeldSlot held_slot) {
        element.status = reply_of(producer, held_slot);
        const Result<u64> sent = reserve(producer, 1, [&](u64 index) {
            wire.fill(index, element);
            wire.publish(index, 1);
        });
        return sent.ok() ? wait_for_status(producer, element.status, false) : sent;
    });
    return own.ok() ? others : own.status;
}

// Sends an element, and waits for its status byte.
template <class Path> FARPUT_DEVICE Status perform(const Handle& handle, const Element& element) {
    return accepts<Path>(handle) ? send_element<Path>(caller_of(handle), element)
                                 : Status::WrongVersion;
}

} // namespace detail::offload

// A team's collectives, which the proxy runs while it goes on serving other threads. One group of
// threads on each member makes the same calls in the same order, on arrays in a host heap. The
// host must not be in a collective of the same team meanwhile.
template <class Path> class BasicCollectives {
    using Kind = detail::offload::Kind;
    using Element = detail::offload::Element;

  public:
    // `communicator` is 0 for all PEs, or what the host's `Device::communicator` gave for a team.
    FARPUT_DEVICE explicit BasicCollectives(const BasicContext<Path>& pe, u64 communicator = 0)
        : handle_(pe.detail_handle()), communicator_(communicator) {}

    // Waits until every member has called it.
    template <class Group = Thread> FARPUT_DEVICE Status sync(Group group = {}) const {
        return run(group, {Kind::Sync});
    }

    // A quiet, and then a sync.
    template <class Group = Thread> FARPUT_DEVICE Status barrier(Group group = {}) const {
        return run(group, {Kind::Barrier});
    }

    // Combines all members' `from` into every member's `to`, which may be the same array.
    template <class T, class Group = Thread>
    FARPUT_DEVICE Status reduce(T* to, const T* from, u64 count, Reduction reduction,
                                Group group = {}) const {
        Element element = moving(Kind::TeamReduce, to, from, count);
        element.op = static_cast<detail::offload::Operator>(reduction);
        element.datatype = detail::offload::datatype_of<T>();
        return run(group, element);
    }

    // Copies `from` on the member with rank `root` to every member's `to`.
    template <class Group = Thread>
    FARPUT_DEVICE Status broadcast(void* to, const void* from, u64 bytes, int root,
                                   Group group = {}) const {
        Element element = moving(Kind::TeamBroadcast, to, from, bytes);
        element.root = static_cast<u32>(root);
        return run(group, element);
    }

    // Copies block j of member i's `from` to block i of member j's `to`. A block has `bytes`.
    template <class Group = Thread>
    FARPUT_DEVICE Status alltoall(void* to, const void* from, u64 bytes, Group group = {}) const {
        return run(group, moving(Kind::Alltoall, to, from, bytes));
    }

    // Copies member i's `from` to block i of every member's `to`.
    template <class Group = Thread>
    FARPUT_DEVICE Status fcollect(void* to, const void* from, u64 bytes, Group group = {}) const {
        return run(group, moving(Kind::Fcollect, to, from, bytes));
    }

  private:
    static FARPUT_DEVICE Element moving(Kind kind, void* to, const void* from, u64 count) {
        Element element{kind, 0, reinterpret_cast<u64>(from), reinterpret_cast<u64>(to), count};
        element.datatype = detail::offload::Datatype::Char;
        return element;
    }

    template <class Group> FARPUT_DEVICE Status run(Group group, Element element) const {
        element.communicator = communicator_;
        return detail::lead(group,
                            [&] { return detail::offload::perform<Path>(handle_, element); });
    }

    detail::Handle handle_;
    u64 communicator_;
};

using Collectives = BasicCollectives<DefaultPath>;

// A last quiet, which also leaves each ring's write index in its descriptor. farput does not need
// it.
template <class Path> FARPUT_DEVICE Status finalize(const BasicContext<Path>& pe) {
    using namespace detail;
    const Status status = offload::perform<Path>(pe.detail_handle(), {offload::Kind::Finalize});
    if (status != Status::Ok) {
        return status;
    }
    const Producer producer = producer_of(caller_of(pe.detail_handle()));
    for (u32 index = 0; index < producer.rings(); ++index) {
        const RingState* ring = producer.on_ring(index).ring;
        store_host<8>(&at<QueueDesc>(ring->memory.descriptor)->write_index,
                      load_device(&ring->write_index));
    }
    return status;
}

} // namespace farput
