// How a team's members meet.
//
// In each round a member tells up to seven others that it is there, at distances that grow
// eightfold, and waits for as many. A message is a plain store, so it works on every path. It goes
// to one of two sets of words in turn: nobody can be two meetings ahead of another.
#pragma once

#include "await.hpp"
#include "transfer.hpp"

namespace farput::detail {

constexpr u32 RADIX = 8;
// Enough for the six rounds of the largest job.
constexpr u32 MESSAGE_WORDS = 48;

// A PE's words for one team, in the reserve after its heap. The upper half of each is the team's
// serial number, so what an earlier team left there means nothing.
struct TeamWords {
    // Its low half is 1 once a collective has failed half way on this PE, so that the members are
    // out of step for good.
    u64 abandoned;
    // From a member that has given up: why.
    u64 farewell;
    u64 padding[6];
    // The count of meetings, in the low 16 bits. Each message of a round has its own copy, so the
    // threads that send them need not synchronise.
    u64 last[RADIX];
    // As `last`, with `CALL_BITS` saying what the sender is calling.
    u64 messages[2][MESSAGE_WORDS];
};
static_assert(sizeof(TeamWords) <= TEAM_BYTES);

constexpr u64 COUNT_BITS = 0xffff;
constexpr u64 CALL_BITS = 0xffff0000;

// One PE's means to take part in a team.
template <class Path> struct Member {
    Handle handle;
    Members team;

    // A call out of line takes this, so that the kernel's own member can stay in its parameters.
    FARPUT_DEVICE Member copy() const { return *this; }

    FARPUT_DEVICE Monitor monitor() const { return monitor_of(caller_of(handle)); }
    FARPUT_DEVICE u32 size() const { return static_cast<u32>(team.size); }

    FARPUT_DEVICE int pe_of(u32 rank) const {
        return static_cast<int>(static_cast<u32>(team.start) +
                                rank * static_cast<u32>(team.stride));
    }

    // The rank that is `distance`, at most the size, after this one's.
    FARPUT_DEVICE u32 after(u32 distance) const {
        const u32 rank = static_cast<u32>(team.rank) + distance;
        return rank < size() ? rank : rank - size();
    }

    FARPUT_DEVICE TeamWords* words() const {
        return at<TeamWords>(handle.teams + team.slot * TEAM_BYTES);
    }

    // The low half of one of those words, or 0 if it is an earlier team's.
    FARPUT_DEVICE u32 own_part(u64 word) const {
        return word >> 32 == team.serial ? static_cast<u32>(word) : 0;
    }

    // Whether the team is one of this PE's.
    FARPUT_DEVICE bool is_valid() const {
        const u64 last = team.start + (team.size - 1) * team.stride;
        return all_of(handle.teams != 0, team.slot < TEAMS, team.rank < team.size,
                      team.size <= handle.size, team.start + team.rank * team.stride == handle.pe,
                      team.start < handle.size, last < handle.size,
                      team.stride + handle.size <= 2 * handle.size);
    }

    FARPUT_DEVICE Status check() const {
        return !accepts<Path>(handle) ? Status::WrongVersion
               : is_valid()           ? Status::Ok
                                      : stop_for_rule(monitor(), RULE_OWN_TEAM);
    }

    // Stores into a member's copy of one of the team's words.
    FARPUT_DEVICE Status tell(int pe, u64* word, u64 value) const {
        if (__builtin_expect(reaches<Path>(handle, pe), 1)) {
            store_host<8>(peer_address(handle, word, pe), value);
            return Status::Ok;
        }
        return scalar_out_of_line<Path, Access::Update>(
                   caller_of(handle, CALL_CHECKED, FLAG_ORDERED), place_of(handle, word, true), pe,
                   OP_STORE + LOG2<8>, value, 0)
            .status;
    }
};

// Leaves the team out of step, and tells the other members, who would wait for ever. Of a PE's
// failure each hears for itself. It must come before a stop, after which a ring takes nothing.
template <class Path> FARPUT_OUTLINED void abandon(const Member<Path>& member, Status cause) {
    store_host<8>(&member.words()->abandoned, member.team.serial << 32 | 1);
    const u32 told = static_cast<u32>(cause == Status::Timeout ? cause : Status::BadCall);
    for (u32 distance = 1; distance < member.size() && cause != Status::PeerFailed; ++distance) {
        member.tell(member.pe_of(member.after(distance)), &member.words()->farewell,
                    member.team.serial << 32 | told);
    }
}

template <class Path> FARPUT_OUTLINED Status give_up(const Member<Path>& member, u32 rule) {
    abandon(member, Status::BadCall);
    return stop_for_rule(member.monitor(), rule);
}

// Refuses a call on a team that has failed before. It tells nobody: another team may have these
// words by now on members that have given this one up.
template <class Path> FARPUT_OUTLINED Status refuse_team(const Member<Path>& member, u32 rule) {
    store_host<8>(&member.words()->abandoned, member.team.serial << 32 | 1);
    return stop_for_rule(member.monitor(), rule);
}

template <class Path> FARPUT_OUTLINED void abandon_once(const Member<Path>& member, Status cause) {
    if (cause != Status::WrongVersion && member.is_valid() &&
        member.own_part(acquire_host<8>(&member.words()->abandoned)) == 0) {
        abandon(member, cause);
    }
}

// Passes a step's status on, and abandons the team after a failure.
template <class Path, class Group>
FARPUT_DEVICE Status conclude(const Member<Path>& member, Group group, Status status) {
    if (__builtin_expect(status != Status::Ok, 0)) {
        if (group.rank() == 0) {
            abandon_once(member.copy(), status);
        }
        group.sync();
    }
    return status;
}

// Why the message of the PE `from` may never come, or `Ok`.
template <class Path>
FARPUT_OUTLINED Status cause_of_silence(const Member<Path>& member, u32 from) {
    using Wire = typename Path::Wire;
    const Monitor monitor = member.monitor();
    Status status = status_of(member.own_part(acquire_host<8>(&member.words()->farewell)));
    if (status == Status::Ok) {
        const Result<u64> finished = inquire<Wire>(monitor, from);
        status = finished.ok() && finished.value != 0 ? Status::PeerFinished : finished.status;
    }
    // A failure that has been acknowledged ends no wait by itself.
    const bool deaths = load_device(&monitor.state->acknowledged) != 0;
    for (u32 rank = 0; deaths && rank < member.size() && status == Status::Ok; ++rank) {
        if (inquire<Wire>(monitor, member.pe_of(rank)).status == Status::PeerFailed) {
            status = Status::PeerFailed;
        }
    }
    return status;
}

template <class Path>
FARPUT_OUTLINED Status await_message(const Member<Path>& member, const u64* word, u64 message,
                                     u32 from) {
    struct {
        const u64* word;
        u64 message, seen, asked_ns;
        u32 from;
        Status trouble;

        FARPUT_DEVICE bool has_come() const { return ((seen ^ message) & ~CALL_BITS) == 0; }
    } wait{word, message, 0, now_ns(), from, Status::Ok};
    keep_in_memory(wait);
    const Status status = await(caller_of(member.handle), 0, [&](Subject& subject) {
        subject.awaited = AWAITED_MEMBER + wait.from;
        if (now_ns() - wait.asked_ns >= LONG_WAIT_NS) {
            wait.trouble = cause_of_silence(member, wait.from);
            wait.asked_ns = now_ns();
        }
        wait.seen = acquire_host<8>(wait.word);
        return wait.has_come() || wait.trouble != Status::Ok;
    });
    if (status != Status::Ok) {
        return status;
    }
    if (wait.has_come()) {
        if (wait.seen != wait.message) {
            return give_up(member, RULE_SAME_CALL);
        }
        return has(member.handle, FLAG_ON_HOST | FLAG_DIRECT)
                   ? Status::Ok
                   : settle_arrivals<Path>(caller_of(member.handle, CALL_CHECKED),
                                           place_of(member.handle, wait.word, true));
    }
    switch (wait.trouble) {
    case Status::PeerFailed: return wait.trouble;
    case Status::Timeout: return note_timeout(member.monitor(), AWAITED_MEMBER + wait.from);
    case Status::PeerFinished:
        abandon(member, wait.trouble);
        return stop(member.monitor(), wait.trouble, wait.from, 0, 0);
    default: return give_up(member, RULE_MEMBER_GAVE_UP);
    }
}

// Takes the next meeting's number for the messages from `first` on, `step` apart, and releases the
// group's stores. With `quiets`, it also does what is left of a direct context's quiet.
template <class Path>
FARPUT_DEVICE Result<u32> begin_meeting(const Member<Path>& member, u32 first, u32 step,
                                        bool quiets) {
    if (const Status checked = member.check(); __builtin_expect(checked != Status::Ok, 0)) {
        return {0, checked};
    }
    TeamWords* words = member.words();
    auto* state = at<ContextState>(member.handle.state);
    u64 abandoned = 0;
    u64 farewell = 0;
    // These are tested after the fence, so that they cost no time of their own.
    load_pair(&words->abandoned, abandoned, farewell);
    const u64 last = load_host<8>(words->last + first);
    const u64 attention = load_device(&state->attention);
    // Orders the group's stores before the messages, for the other members.
    fence_system();
    if (__builtin_expect((member.own_part(abandoned) | member.own_part(farewell)) != 0, 0)) {
        const bool own = member.own_part(abandoned) != 0;
        return {0, refuse_team(member.copy(), own ? RULE_TEAM_IN_STEP : RULE_MEMBER_GAVE_UP)};
    }
    const u32 count = (member.own_part(last) + 1) & COUNT_BITS;
    FARPUT_ROLLED
    for (u32 nth = first; nth == first || (nth < RADIX && nth < member.size()); nth += step) {
        store_host<8>(words->last + nth, member.team.serial << 32 | count);
    }
    if (__builtin_expect(attention == 0, 1)) {
        return {count, Status::Ok};
    }
    return {count, quiets ? quiet_out_of_line<Path>(caller_of(member.handle, CALL_FENCED))
                          : known_stop(state)};
}

// Sends and awaits a round's messages from `first` on, `step` apart.
template <class Path>
FARPUT_DEVICE Status exchange(const Member<Path>& member, u32 first, u32 step, u32 span,
                              u64* messages, u64 message) {
    Status status = Status::Ok;
    const auto goes_on = [&](u32 nth) {
        return all_of(nth < RADIX, nth * span < member.size(), status == Status::Ok);
    };
    FARPUT_ROLLED
    for (u32 nth = first; goes_on(nth); nth += step) {
        status = member.tell(member.pe_of(member.after(nth * span)), messages + nth, message);
    }
    FARPUT_ROLLED
    for (u32 nth = first; goes_on(nth); nth += step) {
        u32 polls = has(member.handle, FLAG_DIRECT) ? QUICK_POLLS : 0;
        FARPUT_ROLLED
        while (polls > 0 && acquire_host<8>(messages + nth) != message) {
            --polls;
        }
        if (__builtin_expect(polls == 0, 0)) {
            const int from = member.pe_of(member.after(member.size() - nth * span));
            status = await_message(member.copy(), messages + nth, message, from);
        }
    }
    return status;
}

// Waits until every member has made the same `call`. Their earlier stores are then visible. With
// `quiets`, it first completes the group's operations.
template <class Path, class Group>
FARPUT_DEVICE Status meet(const Member<Path>& member, Group group, u32 call, bool quiets) {
    const bool direct = is_direct<Path>(member.handle);
    const u32 first = group.rank() + 1;
    Result<u32> meeting{0, Status::Ok};
    group.sync();
    if (quiets && !direct) {
        meeting.status = lead_now(group, [&] { return quiet<Path>(member.handle); });
    }
    u32 round = 0;
    u32 span = 1;
    FARPUT_ROLLED
    do {
        // The first thread also checks a team that has no other member.
        if (all_of(meeting.ok(), first < RADIX, first * span < member.size() || first == 1)) {
            if (round == 0) {
                meeting = begin_meeting(member, first, group.size(), quiets && direct);
            } else {
                // Orders the stores that the group has heard of before the messages.
                fence_system();
            }
            if (meeting.ok()) {
                u64* messages = member.words()->messages[meeting.value & 1] + u64{round} * RADIX;
                meeting.status = exchange(member, first, group.size(), span, messages,
                                          member.team.serial << 32 | call | meeting.value);
            }
        }
        meeting.status = agree(group, meeting.status);
        ++round;
        span *= RADIX;
    } while (span < member.size() && meeting.ok());
    return conclude(member, group, meeting.status);
}

// The same for the collectives that move data, each of which meets twice.
template <class Path, class Group>
FARPUT_OUTLINED Status meet_out_of_line(const Member<Path>& member, Group group, u32 call,
                                        bool quiets) {
    return meet(member, group, call, quiets);
}

// The symmetric offset of a collective's array, which is the same on every member. An array that is
// not symmetric abandons the team and stops the context.
template <class Path>
FARPUT_OUTLINED Result<u64> locate_array(const Member<Path>& member, u64 address, u64 bytes,
                                         u32 align) {
    const Monitor monitor = member.monitor();
    Target own = target_of(monitor.caller(), address, member.handle.pe);
    const Status status = resolve(monitor.state, own, bytes, align);
    if (status != Status::Ok) {
        abandon(member, status);
        stop(monitor, status, own.pe, address, status == Status::Misaligned ? align : bytes);
    }
    return {own.offset, status};
}

// Puts `bytes` at `to` on every member, from `from` plus `step` for each rank. A piece that is in
// its place already stays there.
template <class Path, class Group>
FARPUT_OUTLINED Status spread(const Member<Path>& member, Group group, void* to, const char* from,
                              u64 step, u64 bytes) {
    Status status = Status::Ok;
    for (u32 distance = 1; distance <= member.size() && status == Status::Ok; ++distance) {
        const u32 rank = member.after(distance);
        if (bytes != 0 && (rank != member.team.rank || to != from + rank * step)) {
            status = transfer<Path>(member.handle, group, OP_PUT, 0, to, from + rank * step, bytes,
                                    member.pe_of(rank));
        }
    }
    return status;
}

} // namespace farput::detail
