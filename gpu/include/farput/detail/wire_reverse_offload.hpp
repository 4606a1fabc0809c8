// rocSHMEM's reverse-offload format, which backend-ro-mpi/src/format reads: an element of 192 bytes
// for each command, and a status byte for each that somebody waits for.
#pragma once

#include "cell.hpp"

namespace farput::detail::offload {

// clang-format off
enum class Kind : u32 {
    Put, P, Get, PutNbi, GetNbi, AmoFop, AmoFcas, Fence, Quiet, Finalize,
    TeamReduce, Sync, Barrier, TeamBroadcast, Alltoall, Fcollect,
};
enum class Operator : u32 { Sum, Max, Min, Prod, And, Or, Xor, Replace };
enum class Datatype : u32 {
    Float, Char, SignedChar, UnsignedChar, Double, Int, Long, UnsignedLong, LongLong, Short,
};
// clang-format on

// The fields that commands use.
struct Element {
    Kind kind;
    u64 pe = 0;
    u64 src = 0;
    u64 dst = 0;
    u64 size = 0;
    // The status byte, which is the first of a reply slot, or null if nobody waits.
    u64* status = nullptr;
    Operator op = Operator::Sum;
    Datatype datatype = Datatype::Float;
    u64 compare = 0;
    u64 communicator = 0;
    u32 root = 0;
};

// Waits for a status byte. The proxy writes the result word first, and then the status plus 1.
FARPUT_OUTLINED Result<u64> wait_for_status(const Producer& producer, const u64* reply,
                                            bool fetches) {
    Status status = Status::Ok;
    for (WaitTimer timer; status == Status::Ok; status = timer.check_or_stop(producer)) {
        const u64 code = acquire_host<1>(reply);
        if (code != 0) {
            // After any wait has been given up, the byte may be a late answer to the slot's
            // previous owner.
            const Status known = stopped(producer);
            return {fetches ? acquire_host<8>(reply + 1) : 0,
                    known == Status::Ok ? status_of(code - 1) : known};
        }
        timer.pause();
    }
    return {0, status};
}

// wire_native.hpp says what each function is for.
struct Wire {
    const Producer& producer;

    static constexpr u64 TAG = 1;
    static constexpr bool QUIETS_ONE_PE = false;

    // A put with a signal is a put, a fence and an atomic.
    static FARPUT_DEVICE u32 units(const Command& command) { return command.count == 3 ? 3 : 1; }

    FARPUT_DEVICE void write(u64 first, const Command& command) const {
        write_elements(producer, first, command);
    }

    FARPUT_DEVICE Result<u64> answer(HeldSlot held_slot, u32 opcode) const {
        const bool fetches = opcode < OP_PUT || opcode >= OP_LONG_ATOMIC;
        return wait_for_status(producer, reply_of(producer, held_slot), fetches);
    }

    FARPUT_DEVICE void fill(u64 index, const Element& element) const {
        if (element.status != nullptr) {
            store_host<1>(element.status, 0);
        }
        store_pair(field(index, 64), join(element.kind, element.pe), element.src);
        store_pair(field(index, 80), element.dst, producer.ring->memory.index % 32);
        store_pair(field(index, 112), join(element.op, element.datatype), element.root);
        store_pair(field(index, 128), reinterpret_cast<u64>(element.status), element.communicator);
        store_pair(field(index, 144), element.size, element.compare);
    }

    // Sets the valid bytes of elements that have been filled.
    FARPUT_DEVICE void publish(u64 first, u32 count) const {
        // Orders the fields, and the clearing of the status byte, before the flags, for the proxy.
        fence_system();
        for (u32 nth = 0; nth < count; ++nth) {
            store_host<1>(field(first + nth, 0), 1);
        }
    }

  private:
    static FARPUT_OUTLINED void write_elements(const Producer& producer, u64 first,
                                               const Command& command) {
        const Wire wire{producer};
        const Cell* cells = command.cells;
        wire.fill(first, wire.translate(cells[0], cells[1]));
        if (command.count == 3) {
            const u64 op = cells[0].opcode == OP_PUT_SIGNAL_SET ? ATOMIC_SWAP : ATOMIC_ADD;
            const Cell signal{static_cast<u32>(OP_ATOMIC + 2 * op + 1), cells[0].pe,
                              cells[2].offset, cells[2].value};
            wire.fill(first + 1, {Kind::Fence});
            wire.fill(first + 2, wire.atomic(signal, {}));
        }
        wire.publish(first, units(command));
    }

    template <class Low, class High> static FARPUT_DEVICE u64 join(Low low, High high) {
        return static_cast<u64>(low) | static_cast<u64>(high) << 32;
    }

    FARPUT_DEVICE u64* field(u64 index, u64 offset) const {
        const RingMemory& ring = producer.ring->memory;
        return at<u64>(ring.cells + 192 * (index & (ring.capacity - 1)) + offset);
    }

    // A remote object is named by its distance from this PE's main heap, added to that heap's
    // address.
    FARPUT_DEVICE u64 address(u64 offset) const {
        const SegmentEntry& heap = producer.state->segments[0];
        return heap.address + (offset - heap.offset);
    }

    FARPUT_DEVICE u64* status(u64 token) const {
        return token == 0 ? nullptr : reply_of(producer, {token});
    }

    FARPUT_DEVICE u64 result(u64 token) const {
        return token == 0 ? 0 : reinterpret_cast<u64>(status(token) + 1);
    }

    FARPUT_DEVICE Element atomic(const Cell& first, const Cell& second) const {
        const u64 op = first.opcode >> 1 & 7;
        const bool wide = (first.opcode & 1) != 0;
        return {op == ATOMIC_COMPARE_SWAP ? Kind::AmoFcas : Kind::AmoFop,
                first.pe,
                result(second.offset),
                address(first.offset),
                first.value,
                status(second.offset),
                op == ATOMIC_SWAP  ? Operator::Replace
                : op == ATOMIC_AND ? Operator::And
                : op == ATOMIC_OR  ? Operator::Or
                : op == ATOMIC_XOR ? Operator::Xor
                                   : Operator::Sum,
                op == ATOMIC_FLOAT_ADD ? (wide ? Datatype::Double : Datatype::Float)
                                       : (wide ? Datatype::UnsignedLong : Datatype::Int),
                second.value};
    }

    FARPUT_DEVICE Element translate(const Cell& first, const Cell& second) const {
        const auto [opcode, pe, offset, value] = first;
        const u64 remote = address(offset);
        if (opcode < OP_LOAD) {
            return {Kind::P, pe, value, remote, 1ULL << (opcode - OP_STORE)};
        }
        if (opcode < OP_PUT) {
            return {Kind::Get,    pe, remote, result(value), 1ULL << (opcode - OP_LOAD),
                    status(value)};
        }
        u64* done = status(second.offset);
        if (opcode == OP_GET) {
            return {
                done != nullptr ? Kind::Get : Kind::GetNbi, pe, remote, value, second.value, done};
        }
        if (opcode < OP_FENCE) {
            return {
                done != nullptr ? Kind::Put : Kind::PutNbi, pe, value, remote, second.value, done};
        }
        if (opcode == OP_QUIET && value != 0) {
            // This format has no quiet for one PE, but an empty get also shows whether the PE is
            // reachable.
            return {Kind::Get, pe, producer.state->segments[0].address, 0, 0, status(offset)};
        }
        if (opcode <= OP_QUIET) {
            return {opcode == OP_FENCE ? Kind::Fence : Kind::Quiet, 0, 0, 0, 0, status(offset)};
        }
        // An invalid opcode becomes an invalid element, so that the proxy reports it.
        return opcode < OP_LONG_ATOMIC + 16 ? atomic(first, second)
                                            : Element{static_cast<Kind>(opcode)};
    }
};

} // namespace farput::detail::offload
