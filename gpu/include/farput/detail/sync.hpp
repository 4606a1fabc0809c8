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
    u64 padding[15];
    // The same, with `CALL_BITS` saying what the sender is calling.
    u64 messages[2][MESSAGE_WORDS];
};
static_assert(sizeof(TeamWords) <= TEAM_BYTES);

constexpr u64 COUNT_BITS = 0xffff;
constexpr u64 CALL_BITS = 0xffff0000;
// In `last`: a collective has failed half way, so the members are out of step for good.
constexpr u64 OUT_OF_STEP = 0x10000;

FARPUT_DEVICE Status refuse(const Handle& handle, u64 rule) {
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
        return own ? Status::Ok : refuse(handle, RULE_OWN_TEAM);
    }

    // Passes a step's status on, and remembers a failure.
    template <class Group> FARPUT_DEVICE Status conclude(Group group, Status status) const {
        if (status != Status::Ok) {
            if (group.rank() == 0) {
                store_host<8>(&words()->last, team.serial << 32 | OUT_OF_STEP);
            }
            group.sync();
        }
        return status;
    }
};

FARPUT_OUTLINED Status await_message(const Member& member, const u64* word, u64 message, u64 from) {
    const Handle& handle = member.handle;
    u64 seen = 0;
    const Status status = await(handle, [&](Subject& subject) {
        subject.awaited = AWAITED_MEMBER + from;
        seen = acquire_host<8>(word);
        return ((seen ^ message) & ~CALL_BITS) == 0;
    });
    if (status != Status::Ok) {
        return status;
    }
    return seen == message ? settle_arrivals(handle, member.on(handle.pe, word))
                           : refuse(handle, RULE_SAME_CALL);
}

// A failure that has been acknowledged ends no wait, so its PE must not be waited for.
FARPUT_OUTLINED Status check_members(const Member& member) {
    Status status = Status::Ok;
    for (u64 rank = 0; rank < member.team.size && status == Status::Ok; ++rank) {
        status = ask_after(Ring::of_this_block(member.handle), member.pe_of(rank));
    }
    return status;
}

// Waits until every member has made the same `call`. Their earlier stores are then visible.
template <class Group> FARPUT_OUTLINED Status meet(const Member& member, Group group, u64 call) {
    const Handle& handle = member.handle;
    const Members& team = member.team;
    TeamWords* words = member.words();
    u64 meeting = 0;
    Status status = lead(group, [&] {
        const u64 stored = acquire_host<8>(&words->last);
        const u64 last = stored >> 32 == team.serial ? stored : 0;
        const bool deaths = load_device(&monitor_of(handle).state->acknowledged) != 0;
        if ((last & OUT_OF_STEP) != 0) {
            return refuse(handle, RULE_TEAM_IN_STEP);
        }
        meeting = team.serial << 32 | ((last + 1) & COUNT_BITS);
        store_host<8>(&words->last, meeting);
        return deaths ? check_members(member) : Status::Ok;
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
    return member.conclude(group, status);
}

// Completes the group's operations, and then meets.
template <class Group> FARPUT_OUTLINED Status finish(const Member& member, Group group, u64 call) {
    const Status status = lead(group, [&] { return quiet(member.handle); });
    return status == Status::Ok ? meet(member, group, call) : member.conclude(group, status);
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
