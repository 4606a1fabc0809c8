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
    // The count of meetings, in the low 16 bits.
    u64 last;
    u64 padding[13];
    // As `last`, with `CALL_BITS` saying what the sender is calling.
    u64 messages[2][MESSAGE_WORDS];
};
static_assert(sizeof(TeamWords) <= TEAM_BYTES);

constexpr u64 COUNT_BITS = 0xffff;
constexpr u64 CALL_BITS = 0xffff0000;

// A PE's place in a team, with no more than a meeting's calls out of line need.
template <class Path> struct Seat {
    Caller caller;
    TeamWords* words;
    u32 start, stride, size, rank, serial;
    // As in the handle. The stride is 0 unless the direct path reaches every PE by it.
    u64 to_first_heap, heap_stride;

    FARPUT_DEVICE Monitor monitor() const { return monitor_of(caller); }
    FARPUT_DEVICE int pe_of(u32 member) const { return static_cast<int>(start + member * stride); }

    // The rank that is `distance`, at most the size, after this one's.
    FARPUT_DEVICE u32 after(u32 distance) const {
        return rank + distance < size ? rank + distance : rank + distance - size;
    }

    // One of the team's words, with this low half.
    FARPUT_DEVICE u64 word_with(u32 low) const { return u64{serial} << 32 | low; }

    // The low half of one, or 0 if it is an earlier team's.
    FARPUT_DEVICE u32 low_half(u64 word) const {
        return word >> 32 == serial ? static_cast<u32>(word) : 0;
    }

    // A member's copy of one, by the stride.
    FARPUT_DEVICE u64 address_on(int pe, const u64* word) const {
        return address_of(word) + to_first_heap + static_cast<u32>(pe) * heap_stride;
    }

    // The same on any path. It lies past the bounds that calls are checked against.
    FARPUT_DEVICE Target copy_on(int pe, const u64* word) const {
        const SegmentEntry* heap = caller.state->segments;
        return target_of(caller, address_of(word) - heap->address + heap->offset, pe);
    }
};

// One PE's means to take part in a team.
template <class Path> struct Member {
    Handle handle;
    Members team;

    FARPUT_DEVICE Seat<Path> seat() const {
        return {caller_of(handle),
                at<TeamWords>(handle.teams + team.slot * TEAM_BYTES),
                static_cast<u32>(team.start),
                static_cast<u32>(team.stride),
                size(),
                static_cast<u32>(team.rank),
                static_cast<u32>(team.serial),
                handle.to_first_heap,
                SPACED_HEAPS && reaches<Path>(handle, 0) ? handle.heap_stride : 0};
    }

    FARPUT_DEVICE Monitor monitor() const { return seat().monitor(); }
    FARPUT_DEVICE u32 size() const { return static_cast<u32>(team.size); }
    FARPUT_DEVICE int pe_of(u32 rank) const { return seat().pe_of(rank); }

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
};

template <class Path> FARPUT_DEVICE void mark_abandoned(const Seat<Path>& seat) {
    store_host<8>(&seat.words->abandoned, seat.word_with(1));
}

// Leaves the team out of step, and tells the other members, who would wait for ever. Of a PE's
// failure each hears for itself. It must come before a stop, after which a ring takes nothing.
template <class Path> FARPUT_OUTLINED void abandon(const Seat<Path>& seat, Status cause) {
    mark_abandoned(seat);
    const auto told = static_cast<u32>(cause == Status::Timeout ? cause : Status::BadCall);
    for (u32 distance = 1; distance < seat.size && cause != Status::PeerFailed; ++distance) {
        const Target to = seat.copy_on(seat.pe_of(seat.after(distance)), &seat.words->farewell);
        if (to.has(FLAG_DIRECT)) {
            store_host<8>(to.mapped(), seat.word_with(told));
        } else {
            scalar_on<Path, Access::Store>(seat.monitor(), to, OP_STORE + LOG2<8>,
                                           seat.word_with(told));
        }
    }
}

template <class Path> FARPUT_DEVICE Status give_up(const Seat<Path>& seat, u32 rule) {
    abandon(seat, Status::BadCall);
    return stop_for_rule(seat.monitor(), rule);
}

// Refuses a call on a team that has failed before. It tells nobody: another team may have these
// words by now on members that have given this one up.
template <class Path> FARPUT_OUTLINED Status refuse_team(const Seat<Path>& seat, u32 rule) {
    mark_abandoned(seat);
    return stop_for_rule(seat.monitor(), rule);
}

template <class Path> FARPUT_OUTLINED void abandon_once(const Seat<Path>& seat, Status cause) {
    if (seat.low_half(acquire_host<8>(&seat.words->abandoned)) == 0) {
        abandon(seat, cause);
    }
}

// Passes a step's status on, and abandons the team, which is valid, after a failure.
template <class Path, class Group>
FARPUT_DEVICE Status conclude(const Seat<Path>& seat, Group group, Status status) {
    if (__builtin_expect(status != Status::Ok, 0)) {
        if (group.rank() == 0) {
            abandon_once(Seat<Path>(seat), status);
        }
        group.sync();
    }
    return status;
}

// Why the message of the PE `from` may never come, or `Ok`.
template <class Path> FARPUT_DEVICE Status cause_of_silence(const Seat<Path>& seat, u32 from) {
    using Wire = typename Path::Wire;
    const Monitor monitor = seat.monitor();
    Status status = status_of(seat.low_half(acquire_host<8>(&seat.words->farewell)));
    if (status == Status::Ok) {
        const Result<u64> finished = inquire<Wire>(monitor, from);
        status = finished.ok() && finished.value != 0 ? Status::PeerFinished : finished.status;
    }
    // A failure that has been acknowledged ends no wait by itself.
    const bool deaths = load_device(&monitor.state->acknowledged) != 0;
    for (u32 rank = 0; deaths && rank < seat.size && status == Status::Ok; ++rank) {
        if (inquire<Wire>(monitor, seat.pe_of(rank)).status == Status::PeerFailed) {
            status = Status::PeerFailed;
        }
    }
    return status;
}

// How a wait for a message ended.
struct Heard {
    enum class From : u32 { Wait, Message, Question };

    Status status;
    From from;
};

template <class Path>
FARPUT_OUTLINED Heard await_message(const Seat<Path>& seat, const u64* word, u64 message,
                                    u32 from) {
    struct {
        const Seat<Path>* seat;
        const u64* word;
        u64 message, seen, asked_ns;
        u32 from;
        Status trouble;

        FARPUT_DEVICE bool has_come() const { return ((seen ^ message) & ~CALL_BITS) == 0; }
    } wait{&seat, word, message, 0, now_ns(), from, Status::Ok};
    keep_in_memory(wait);
    const Status status = await(wait.seat->caller, 0, [&](Subject& subject) {
        subject.awaited = AWAITED_MEMBER + wait.from;
        // A deadline too short for the question would stop the context.
        if (wait.seat->caller.timeout_ns > LONG_WAIT_NS &&
            now_ns() - wait.asked_ns >= LONG_WAIT_NS) {
            wait.trouble = cause_of_silence(*wait.seat, wait.from);
            wait.asked_ns = now_ns();
        }
        wait.seen = acquire_host<8>(wait.word);
        return wait.has_come() || wait.trouble != Status::Ok;
    });
    if (status != Status::Ok) {
        return {status, Heard::From::Wait};
    }
    if (!wait.has_come()) {
        return {wait.trouble, Heard::From::Question};
    }
    return {wait.seen == wait.message ? Status::Ok : Status::BadCall, Heard::From::Message};
}

// Acts on how that wait ended. It is a call of its own, so that their registers do not add up.
template <class Path>
FARPUT_OUTLINED Status after_message(const Seat<Path>& seat, const u64* word, u32 from,
                                     Heard heard) {
    if (heard.status == Status::Ok) {
        const Target own = seat.copy_on(seat.pe_of(seat.rank), word);
        return own.has(FLAG_ON_HOST | FLAG_DIRECT)
                   ? Status::Ok
                   : settle_arrivals<Path>(seat.monitor().caller(CALL_CHECKED), own.offset);
    }
    if (heard.status == Status::PeerFailed || heard.from == Heard::From::Wait) {
        return heard.status;
    }
    if (heard.status == Status::Timeout) {
        return note_timeout(seat.monitor(), AWAITED_MEMBER + from);
    }
    const bool finished = heard.status == Status::PeerFinished;
    const u32 detail = finished                              ? from
                       : heard.from == Heard::From::Question ? RULE_MEMBER_GAVE_UP
                                                             : RULE_SAME_CALL;
    abandon(seat, Status::BadCall);
    return stop(seat.monitor(), finished ? heard.status : Status::BadCall, detail, 0, 0);
}

// Counts a meeting. Returns its count, or above that why it cannot take place. With `quiets`, it
// does what is left of a direct context's quiet once the meeting's own fence is counted.
template <class Path> FARPUT_DEVICE u64 count_meeting(const Seat<Path>& seat, bool quiets) {
    u64 abandoned = 0;
    u64 farewell = 0;
    load_pair(&seat.words->abandoned, abandoned, farewell);
    const u64 last = load_host<8>(&seat.words->last);
    const auto attention = static_cast<u32>(load_device(&seat.caller.state->attention));
    const u32 count = (seat.low_half(last) + 1) & COUNT_BITS;
    store_host<8>(&seat.words->last, seat.word_with(count));
    const bool own = seat.low_half(abandoned) != 0;
    const bool failed = own || seat.low_half(farewell) != 0;
    if (__builtin_expect(all_of(!failed, attention == 0), 1)) {
        return count;
    }
    const Status status =
        failed   ? refuse_team(Seat<Path>(seat), own ? RULE_TEAM_IN_STEP : RULE_MEMBER_GAVE_UP)
        : quiets ? quiet_out_of_line<Path>(seat.caller)
                 : known_stop(seat.caller.state);
    return static_cast<u64>(status) << 32 | count;
}

// Waits for a message from the member that is `distance` before this one. It first polls in line,
// up to `polls` times.
template <class Path>
FARPUT_DEVICE Status receive(const Seat<Path>& seat, const u64* word, u64 message, u32 distance,
                             u32 polls) {
    FARPUT_ROLLED
    for (; polls > 0; --polls) {
        if (acquire_host<8>(word) == message) {
            return Status::Ok;
        }
    }
    // The copy lets a seat that is in a kernel's parameters stay there.
    struct {
        Seat<Path> seat;
        const u64* word;
        u32 from;
    } wait{seat, word, static_cast<u32>(seat.pe_of(seat.after(seat.size - distance)))};
    keep_in_memory(wait);
    const Heard heard = await_message(wait.seat, wait.word, message, wait.from);
    return after_message(wait.seat, wait.word, wait.from, heard);
}

// One thread's part in a meeting.
struct Meeting {
    // The call, and once it has begun also the count.
    u32 message;
    // Whether it must do what is left of a direct context's quiet.
    bool quiets;
    u32 round = 0;
    u32 nth = 0;
    Status status = Status::Ok;

    FARPUT_DEVICE u32 span() const { return 1U << 3 * round; }
    static_assert(RADIX == 1U << 3);
};

// The number of the first message that this thread sends in each round. The rest are a group's size
// apart. The last threads send, so that in a block the first can count the meeting meanwhile: a
// fence waits for its own warp's loads.
template <class Group> FARPUT_DEVICE u32 first_message(Group group) {
    return group.size() - group.rank();
}

// Sends and awaits this thread's messages of one round.
template <class Path, class Group>
FARPUT_DEVICE void exchange(const Seat<Path>& seat, Group group, Meeting& meeting) {
    const auto distance = [&] { return meeting.nth * meeting.span(); };
    const auto goes_on = [&] {
        return all_of(meeting.nth < RADIX, distance() < seat.size, meeting.status == Status::Ok);
    };
    const auto word = [&] {
        return seat.words->messages[meeting.message & 1] + (meeting.round * RADIX + meeting.nth);
    };
    const auto message = [&] { return seat.word_with(meeting.message); };
    FARPUT_ROLLED
    for (meeting.nth = first_message(group); goes_on(); meeting.nth += group.size()) {
        const int to = seat.pe_of(seat.after(distance()));
        if (seat.heap_stride != 0) {
            store_host<8>(at<u64>(seat.address_on(to, word())), message());
        } else {
            meeting.status =
                scalar_out_of_line<Path, Access::Store>(
                    seat.monitor().caller(CALL_CHECKED, FLAG_ORDERED),
                    seat.copy_on(to, word()).offset, to, OP_STORE + LOG2<8>, message(), 0)
                    .status;
        }
    }
    FARPUT_ROLLED
    for (meeting.nth = first_message(group); goes_on(); meeting.nth += group.size()) {
        const u32 polls = (seat.caller.options & FLAG_DIRECT) != 0 ? QUICK_POLLS : 0;
        meeting.status = receive(seat, word(), message(), distance(), polls);
    }
}

// Begins a round of a group that has just synchronised. In the first it gives every thread what
// `count_meeting` says.
template <class Path, class Group>
FARPUT_DEVICE u64 begin_round(const Seat<Path>& seat, Group group, const Meeting& meeting) {
    const u32 first = first_message(group);
    const bool counts = meeting.round == 0;
    const u64 counted = counts && group.rank() == 0 ? count_meeting(seat, meeting.quiets) : 0;
    // One thread fences even in a team that has no other member.
    if (all_of(first < RADIX, first * meeting.span() < seat.size || first == 1)) {
        // Orders the group's stores, and those that it has heard of, before the messages.
        fence_system();
    }
    return counts ? share_now(group, counted) : 0;
}

template <class Path, class Group>
FARPUT_OUTLINED Status meet_in_rounds(const Seat<Path>& seat, Group group, u32 call, bool quiets) {
    // A direct context's quiet is the fence with which the meeting begins.
    Meeting meeting{call, quiets && (seat.caller.options & FLAG_DIRECT) != 0};
    keep_in_memory(meeting);
    group.sync();
    if (quiets && !meeting.quiets) {
        meeting.status = lead_now(group, [&] { return quiet_out_of_line<Path>(seat.caller); });
    }
    for (; meeting.status == Status::Ok && (meeting.round == 0 || meeting.span() < seat.size);
         ++meeting.round) {
        const u64 counted = begin_round(seat, group, meeting);
        meeting.message |= static_cast<u32>(counted);
        meeting.status = status_of(counted >> 32);
        exchange(seat, group, meeting);
        meeting.status = agree(group, meeting.status);
    }
    return conclude(seat, group, meeting.status);
}

// Waits until every member of a valid team has made the same `call`. Their earlier stores are then
// visible. With `quiets`, it first completes the group's operations.
template <class Path, class Group>
FARPUT_DEVICE Status meet_out_of_line(const Member<Path>& member, Group group, u32 call,
                                      bool quiets) {
    return meet_in_rounds(member.seat(), group, call, quiets);
}

// The same for a sync or a barrier of any team. On the direct path, one round with a thread for
// each message is done in line.
template <class Path, class Group>
FARPUT_DEVICE Status meet(const Member<Path>& member, Group group, bool quiets) {
    const bool direct = all_of(SPACED_HEAPS, reaches<Path>(member.handle, 0), member.is_valid(),
                               member.size() <= RADIX, member.size() <= group.size() + 1);
    if (__builtin_expect(!direct, 0)) {
        const Status checked = member.check();
        return checked == Status::Ok ? meet_out_of_line(member, group, 0, quiets) : checked;
    }
    const Seat<Path> seat = member.seat();
    const u32 nth = first_message(group);
    // These are worked out before the fence, which leaves little to do after it.
    const u64* own = seat.words->messages[0] + nth;
    const u64 theirs = opaque(seat.address_on(seat.pe_of(seat.after(nth)), own));
    group.sync();
    const u64 counted = begin_round(seat, group, {0, quiets});
    Status status = status_of(counted >> 32);
    if (all_of(nth < seat.size, status == Status::Ok)) {
        const u32 set = counted % 2 * MESSAGE_WORDS;
        const u64 message = seat.word_with(static_cast<u32>(counted));
        store_host<8>(at<u64>(theirs) + set, message);
        status = receive(seat, own + set, message, nth, QUICK_POLLS);
    }
    return conclude(seat, group, agree(group, status));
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
        abandon(member.seat(), status);
        stop(monitor, status, own.pe, address, status == Status::Misaligned ? align : bytes);
    }
    return {own.offset, status};
}

// Puts `bytes` at `to` on every member, from `from` plus `step` for each rank. A piece that is in
// its place already stays there.
template <class Path, class Group>
FARPUT_OUTLINED Status spread(const Member<Path>& member, Group group, void* to, const char* from,
                              u64 step, u64 bytes) {
    struct {
        const Member<Path>* member;
        void* to;
        const char* from;
        u64 step, bytes;
        u32 distance;
    } now{&member, to, from, step, bytes, 1};
    keep_in_memory(now);
    Status status = Status::Ok;
    for (; now.distance <= now.member->size() && status == Status::Ok; ++now.distance) {
        const u32 rank = now.member->seat().after(now.distance);
        const char* piece = now.from + rank * now.step;
        if (now.bytes != 0 && (rank != now.member->team.rank || now.to != piece)) {
            status = transfer<Path>(now.member->handle, lean(group), OP_PUT, 0, now.to, piece,
                                    now.bytes, now.member->pe_of(rank));
        }
    }
    return status;
}

} // namespace farput::detail
