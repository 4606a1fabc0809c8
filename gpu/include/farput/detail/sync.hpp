// How a team's members meet.
//
// In each round a member tells up to seven others that it is there, at distances that grow
// eightfold, and waits for as many. A message is a plain store, so it works on every path. It goes
// to one of two sets of words in turn: nobody can be two meetings ahead of another.
#pragma once

#include "await.hpp"

namespace farput::detail {

constexpr u64 RADIX = 8;
// Enough for the six rounds of the largest job.
constexpr u64 MESSAGE_WORDS = 48;

// A PE's words for one team, in the reserve after its heap.
struct TeamWords {
    // The last meeting: the team's serial number in the upper half, and a count in the low 16 bits.
    u64 last;
    // From a member that has given up: the serial number, and below it why.
    u64 farewell;
    u64 padding[14];
    // As `last`, with `CALL_BITS` saying what the sender is calling.
    u64 messages[2][MESSAGE_WORDS];
};
static_assert(sizeof(TeamWords) <= TEAM_BYTES);

constexpr u64 COUNT_BITS = 0xffff;
constexpr u64 CALL_BITS = 0xffff0000;
// In `last`: a collective has failed half way, so the members are out of step for good.
constexpr u64 OUT_OF_STEP = 0x10000;

FARPUT_DEVICE Status stop_for_rule(const Handle& handle, u64 rule) {
    return stop(monitor_of(handle), Status::BadCall, rule, 0, 0);
}

// Sums up a call's arguments, for its members to compare.
template <class... Words> FARPUT_DEVICE u64 digest(Words... words) {
    u64 sum = 0;
    ((sum = (sum ^ sum >> 29 ^ static_cast<u64>(words)) * 0x9e3779b97f4a7c15ULL + 1), ...);
    return sum >> 32 & CALL_BITS;
}

// One PE's means to take part in a team.
struct Member {
    Handle handle;
    Members team;

    FARPUT_DEVICE u64 pe_of(u64 rank) const { return team.start + rank * team.stride; }

    // The rank that is `distance`, at most the size, after this one's.
    FARPUT_DEVICE u64 after(u64 distance) const {
        const u64 rank = team.rank + distance;
        return rank < team.size ? rank : rank - team.size;
    }

    FARPUT_DEVICE TeamWords* words() const {
        return at<TeamWords>(handle.heap + handle.teams + team.slot * TEAM_BYTES);
    }

    FARPUT_DEVICE Target on(u64 pe, const void* address) const {
        return {pe, reinterpret_cast<u64>(address) - handle.heap, Status::Ok};
    }

    FARPUT_DEVICE Status check() const {
        if (has_other_version(handle)) {
            return Status::WrongVersion;
        }
        const bool own = handle.teams != 0 && team.slot < TEAMS && team.rank < team.size &&
                         team.size <= handle.size && pe_of(team.rank) == handle.pe &&
                         pe_of(0) < handle.size && pe_of(team.size - 1) < handle.size &&
                         team.stride + handle.size <= 2 * handle.size;
        return own ? Status::Ok : stop_for_rule(handle, RULE_OWN_TEAM);
    }
};

// Leaves the team out of step, and tells the other members, who would wait for ever. Of a PE's
// failure each hears for itself. It must come before a stop, after which nothing can be sent.
FARPUT_OUTLINED void abandon(const Member& member, Status cause) {
    TeamWords* words = member.words();
    const u64 serial = member.team.serial << 32;
    store_host<8>(&words->last, serial | OUT_OF_STEP);
    for (u64 distance = 1; distance < member.team.size && cause != Status::PeerFailed; ++distance) {
        const Target to = member.on(member.pe_of(member.after(distance)), &words->farewell);
        const Status told = cause == Status::Timeout ? cause : Status::BadCall;
        store<8>(member.handle, to, serial | static_cast<u64>(told));
    }
}

FARPUT_DEVICE Status give_up(const Member& member, u64 rule) {
    abandon(member, Status::BadCall);
    return stop_for_rule(member.handle, rule);
}

// Passes a step's status on, and abandons the team after a failure.
template <class Group>
FARPUT_DEVICE Status conclude(const Member& member, Group group, Status status) {
    if (status != Status::Ok) {
        if (group.rank() == 0) {
            abandon(member, status);
        }
        group.sync();
    }
    return status;
}

// Why a member has given up, or `Ok`.
FARPUT_DEVICE Status cause_in(const Member& member, u64 farewell) {
    return status_of(farewell >> 32 == member.team.serial ? static_cast<u32>(farewell) : 0);
}

// Why the message of the PE `from` may never come, or `Ok`.
FARPUT_OUTLINED Status doubt(const Member& member, u64 from) {
    const Handle& handle = member.handle;
    const Ring ring = Ring::of_this_block(handle);
    Status status = cause_in(member, acquire_host<8>(&member.words()->farewell));
    if (status == Status::Ok) {
        const Result<u64> finished = inquire(ring, from);
        status = finished.ok() && finished.value != 0 ? Status::PeerFinished : finished.status;
    }
    // A failure that has been acknowledged ends no wait by itself.
    const bool deaths = load_device(&monitor_of(handle).state->acknowledged) != 0;
    for (u64 rank = 0; deaths && rank < member.team.size && status == Status::Ok; ++rank) {
        status =
            ask_after(ring, member.pe_of(rank)) == Status::PeerFailed ? Status::PeerFailed : status;
    }
    return status;
}

FARPUT_OUTLINED Status await_message(const Member& member, const u64* word, u64 message, u64 from) {
    const Handle& handle = member.handle;
    u64 seen = 0;
    u64 doubted_ns = now_ns();
    Status trouble = Status::Ok;
    const auto has_come = [&] { return ((seen ^ message) & ~CALL_BITS) == 0; };
    const Status status = await(handle, [&](Subject& subject) {
        subject.awaited = AWAITED_MEMBER + from;
        if (now_ns() - doubted_ns >= LONG_WAIT_NS) {
            trouble = doubt(member, from);
            doubted_ns = now_ns();
        }
        seen = acquire_host<8>(word);
        return has_come() || trouble != Status::Ok;
    });
    if (status != Status::Ok || has_come()) {
        return status != Status::Ok ? status
               : seen == message    ? settle_arrivals(handle, member.on(handle.pe, word))
                                    : give_up(member, RULE_SAME_CALL);
    }
    switch (trouble) {
    case Status::PeerFailed: return trouble;
    case Status::Timeout: return note_timeout(monitor_of(handle), AWAITED_MEMBER + from);
    case Status::PeerFinished:
        abandon(member, trouble);
        return stop(monitor_of(handle), trouble, from, 0, 0);
    default: return give_up(member, RULE_MEMBER_GAVE_UP);
    }
}

// Waits until every member has made the same `call`. Their earlier stores are then visible.
template <class Group> FARPUT_OUTLINED Status meet(const Member& member, Group group, u64 call) {
    const Handle& handle = member.handle;
    const Members& team = member.team;
    TeamWords* words = member.words();
    u64 meeting = 0;
    Status status = lead(group, [&] {
        u64 last = 0;
        u64 farewell = 0;
        acquire_pair(&words->last, last, farewell);
        last = last >> 32 == team.serial ? last : 0;
        // Another team may have these words by now on members that have given this one up.
        if ((last & OUT_OF_STEP) != 0 || cause_in(member, farewell) != Status::Ok) {
            return stop_for_rule(handle, (last & OUT_OF_STEP) != 0 ? RULE_TEAM_IN_STEP
                                                                   : RULE_MEMBER_GAVE_UP);
        }
        meeting = team.serial << 32 | ((last + 1) & COUNT_BITS);
        store_host<8>(&words->last, meeting);
        return Status::Ok;
    });
    meeting = group.share(meeting);
    u64* messages = words->messages[meeting & 1];
    for (u64 span = 1; span < team.size && status == Status::Ok; span *= RADIX) {
        const u64 first = group.rank() + 1ULL;
        const auto goes_on = [&](u64 nth) {
            return nth < RADIX && nth * span < team.size && status == Status::Ok;
        };
        if (goes_on(first)) {
            // Orders the group's stores, and those that it has heard of, before the messages.
            fence_system();
        }
        for (u64 nth = first; goes_on(nth); nth += group.size()) {
            const u64 to = member.pe_of(member.after(nth * span));
            status = store<8>(handle, member.on(to, messages + nth), meeting | call);
        }
        for (u64 nth = first; goes_on(nth); nth += group.size()) {
            const u64 from = member.pe_of(member.after(team.size - nth * span));
            status = await_message(member, messages + nth, meeting | call, from);
        }
        status = agree(group, status);
        messages += RADIX;
    }
    return conclude(member, group, status);
}

// Completes the group's operations, and then meets.
template <class Group> FARPUT_OUTLINED Status finish(const Member& member, Group group, u64 call) {
    const Status status = lead(group, [&] { return quiet(member.handle); });
    return status == Status::Ok ? meet(member, group, call) : conclude(member, group, status);
}

// Puts `bytes` at `to` on every member, from `from` plus `step` for each rank. A piece that is in
// its place already stays there.
template <class Group>
FARPUT_OUTLINED Status spread(const Member& member, Group group, void* to, const char* from,
                              u64 step, u64 bytes) {
    Status status = Status::Ok;
    for (u64 distance = 1; distance <= member.team.size && status == Status::Ok; ++distance) {
        const u64 rank = member.after(distance);
        if (bytes != 0 && (rank != member.team.rank || to != from + rank * step)) {
            status = transfer<false>(member.handle, group, to, from + rank * step, bytes,
                                     static_cast<int>(member.pe_of(rank)), {OP_PUT, {}, 0});
        }
    }
    return status;
}

} // namespace farput::detail
