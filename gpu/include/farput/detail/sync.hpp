// How a team's members synchronise. One such synchronisation is called a meeting.
//
// A meeting is a dissemination barrier of radix 8. In each round a member sends a message to up to
// seven others and waits for as many, and the distances grow eightfold per round. A message is a
// plain store, so it works on every path. Meetings alternate between two sets of words, which is
// enough because no member can get two meetings ahead of another.
#pragma once

#include "await.hpp"
#include "transfer.hpp"

namespace farput::detail {

constexpr u32 RADIX = 8;
// Enough for the six rounds of the largest job.
constexpr u32 MESSAGE_WORDS = 48;

// A PE's words for one team, in the reserved area after its heap. The upper half of each holds the
// team's serial number, so values left by an earlier team are ignored.
struct TeamWords {
    // The low half is 1 once a collective has failed partway on this PE, which leaves the members
    // permanently out of step.
    u64 abandoned;
    // A member that gives up writes its status here, on every other member.
    u64 sender_failure;
    // The count of meetings, in the low 16 bits.
    u64 last;
    u64 padding[13];
    // Each has the form of `last`, plus `CALL_BITS` that identify the sender's call.
    u64 messages[2][MESSAGE_WORDS];
};
static_assert(sizeof(TeamWords) <= TEAM_BYTES);

constexpr u64 COUNT_BITS = 0xffff;
constexpr u64 CALL_BITS = 0xffff0000;

// The part of a `Member` that a meeting's out-of-line code needs. It is small, to save registers.
template <class Path> struct TeamView {
    Caller caller;
    TeamWords* words;
    u32 start, stride, size, rank, serial;
    // As in the handle, except that the stride is 0 unless the direct path reaches every PE with
    // it.
    u64 to_first_heap, heap_stride;

    FARPUT_DEVICE Producer producer() const { return producer_of(caller); }
    FARPUT_DEVICE int pe_of(u32 member) const { return static_cast<int>(start + member * stride); }

    // The rank `distance` places after this member's, wrapping around. `distance` is at most
    // `size`.
    FARPUT_DEVICE u32 after(u32 distance) const {
        return rank + distance < size ? rank + distance : rank + distance - size;
    }

    // Builds a word from the team's serial number and `low`.
    FARPUT_DEVICE u64 word_with(u32 low) const { return u64{serial} << 32 | low; }

    // The low half of one of the team's words, or 0 if an earlier team wrote it.
    FARPUT_DEVICE u32 low_half(u64 word) const {
        return word >> 32 == serial ? static_cast<u32>(word) : 0;
    }

    // The address of `pe`'s copy of one of the team's words, if the heaps are evenly spaced.
    FARPUT_DEVICE u64 address_on(int pe, const u64* word) const {
        return address_of(word) + to_first_heap + static_cast<u32>(pe) * heap_stride;
    }

    // Like `address_on`, for any path. The words lie outside the bounds that calls are checked
    // against.
    FARPUT_DEVICE Target copy_on(int pe, const u64* word) const {
        const SegmentEntry* heap = caller.state->segments;
        return target_of(caller, address_of(word) - heap->address + heap->offset, pe);
    }
};

// A PE's handle, and its place in a team.
template <class Path> struct Member {
    Handle handle;
    Members team;

    FARPUT_DEVICE TeamView<Path> view() const {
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

    FARPUT_DEVICE Producer producer() const { return view().producer(); }
    FARPUT_DEVICE u32 size() const { return static_cast<u32>(team.size); }
    FARPUT_DEVICE int pe_of(u32 rank) const { return view().pe_of(rank); }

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
                                      : stop_for_rule(producer(), RULE_OWN_TEAM);
    }
};

template <class Path> FARPUT_DEVICE void mark_abandoned(const TeamView<Path>& view) {
    store_host<8>(&view.words->abandoned, view.word_with(1));
}

// Marks the team as unusable, and tells the other members, who would otherwise wait forever. If the
// cause is a failed PE, their own proxies tell them. Call it before stopping the context, since a
// stopped ring takes no commands.
template <class Path> FARPUT_OUTLINED void abandon(const TeamView<Path>& view, Status cause) {
    mark_abandoned(view);
    const auto told = static_cast<u32>(cause == Status::Timeout ? cause : Status::BadCall);
    for (u32 distance = 1; distance < view.size && cause != Status::PeerFailed; ++distance) {
        const Target to =
            view.copy_on(view.pe_of(view.after(distance)), &view.words->sender_failure);
        if (to.has(FLAG_DIRECT)) {
            store_host<8>(to.mapped(), view.word_with(told));
        } else {
            scalar_on<Path, Access::Store>(view.producer(), to, OP_STORE + LOG2<8>,
                                           view.word_with(told));
        }
    }
}

template <class Path> FARPUT_DEVICE Status give_up(const TeamView<Path>& view, u32 rule) {
    abandon(view, Status::BadCall);
    return stop_for_rule(view.producer(), rule);
}

// Refuses a call on a team that has failed before. It notifies no other member, since those that
// have given the team up may by now use its words for another team.
template <class Path> FARPUT_OUTLINED Status refuse_team(const TeamView<Path>& view, u32 rule) {
    mark_abandoned(view);
    return stop_for_rule(view.producer(), rule);
}

template <class Path> FARPUT_OUTLINED void abandon_once(const TeamView<Path>& view, Status cause) {
    if (view.low_half(acquire_host<8>(&view.words->abandoned)) == 0) {
        abandon(view, cause);
    }
}

// Passes a step's status on, and abandons the team, which is valid, after a failure.
template <class Path, class Group>
FARPUT_DEVICE Status abandon_on_failure(const TeamView<Path>& view, Group group, Status status) {
    if (__builtin_expect(status != Status::Ok, 0)) {
        if (group.rank() == 0) {
            abandon_once(TeamView<Path>(view), status);
        }
        group.sync();
    }
    return status;
}

// Why the message of the PE `from` may never come, or `Ok`.
template <class Path> FARPUT_DEVICE Status why_no_message(const TeamView<Path>& view, u32 from) {
    using Wire = typename Path::Wire;
    const Producer producer = view.producer();
    Status status = status_of(view.low_half(acquire_host<8>(&view.words->sender_failure)));
    if (status == Status::Ok) {
        const Result<u64> finished = ask_about_pe<Wire>(producer, from);
        status = finished.ok() && finished.value != 0 ? Status::PeerFinished : finished.status;
    }
    // A failure that has been acknowledged ends no wait by itself.
    const bool any_failed = load_device(&producer.state->acknowledged) != 0;
    for (u32 rank = 0; any_failed && rank < view.size && status == Status::Ok; ++rank) {
        if (ask_about_pe<Wire>(producer, view.pe_of(rank)).status == Status::PeerFailed) {
            status = Status::PeerFailed;
        }
    }
    return status;
}

// How a wait for a message ended.
struct MessageWait {
    enum class From : u32 { Wait, Message, Question };

    Status status;
    From from;
};

template <class Path>
FARPUT_OUTLINED MessageWait await_message(const TeamView<Path>& view, const u64* word, u64 message,
                                          u32 from) {
    struct {
        const TeamView<Path>* view;
        const u64* word;
        u64 message, seen, asked_ns;
        u32 from;
        Status failure;

        FARPUT_DEVICE bool has_come() const { return ((seen ^ message) & ~CALL_BITS) == 0; }
    } wait{&view, word, message, 0, now_ns(), from, Status::Ok};
    keep_in_memory(wait);
    const Status status = await(wait.view->caller, 0, [&](Subject& subject) {
        subject.awaited = AWAITED_MEMBER + wait.from;
        // With a shorter deadline, asking the proxy could time out, which would stop the context.
        if (wait.view->caller.timeout_ns > LONG_WAIT_NS &&
            now_ns() - wait.asked_ns >= LONG_WAIT_NS) {
            wait.failure = why_no_message(*wait.view, wait.from);
            wait.asked_ns = now_ns();
        }
        wait.seen = acquire_host<8>(wait.word);
        return wait.has_come() || wait.failure != Status::Ok;
    });
    if (status != Status::Ok) {
        return {status, MessageWait::From::Wait};
    }
    if (!wait.has_come()) {
        return {wait.failure, MessageWait::From::Question};
    }
    return {wait.seen == wait.message ? Status::Ok : Status::BadCall, MessageWait::From::Message};
}

// Handles the outcome of `await_message`. It is a separate call, so that the two functions'
// registers do not add up.
template <class Path>
FARPUT_OUTLINED Status after_message(const TeamView<Path>& view, const u64* word, u32 from,
                                     MessageWait heard) {
    if (heard.status == Status::Ok) {
        const Target own = view.copy_on(view.pe_of(view.rank), word);
        return own.has(FLAG_ON_HOST | FLAG_DIRECT)
                   ? Status::Ok
                   : flush_nic_writes<Path>(view.producer().caller(CALL_CHECKED), own.offset);
    }
    if (heard.status == Status::PeerFailed || heard.from == MessageWait::From::Wait) {
        return heard.status;
    }
    if (heard.status == Status::Timeout) {
        return note_timeout(view.producer(), AWAITED_MEMBER + from);
    }
    const bool finished = heard.status == Status::PeerFinished;
    const u32 detail = finished                                    ? from
                       : heard.from == MessageWait::From::Question ? RULE_MEMBER_GAVE_UP
                                                                   : RULE_SAME_CALL;
    abandon(view, Status::BadCall);
    return stop(view.producer(), finished ? heard.status : Status::BadCall, detail, 0, 0);
}

// Increments the count of meetings. The result's low half is the new count, and its high half is a
// status that says whether the meeting can take place. With `quiets`, it also does the part of a
// direct context's quiet that the meeting's own fence does not cover.
template <class Path> FARPUT_DEVICE u64 count_meeting(const TeamView<Path>& view, bool quiets) {
    u64 abandoned = 0;
    u64 sender_failure = 0;
    load_pair(&view.words->abandoned, abandoned, sender_failure);
    const u64 last = load_host<8>(&view.words->last);
    const auto slow_path_bits = static_cast<u32>(load_device(&view.caller.state->slow_path_bits));
    const u32 count = (view.low_half(last) + 1) & COUNT_BITS;
    store_host<8>(&view.words->last, view.word_with(count));
    const bool own = view.low_half(abandoned) != 0;
    const bool failed = own || view.low_half(sender_failure) != 0;
    if (__builtin_expect(all_of(!failed, slow_path_bits == 0), 1)) {
        return count;
    }
    const Status status =
        failed   ? refuse_team(TeamView<Path>(view), own ? RULE_TEAM_IN_STEP : RULE_MEMBER_GAVE_UP)
        : quiets ? quiet_out_of_line<Path>(view.caller)
                 : known_stop(view.caller.state);
    return static_cast<u64>(status) << 32 | count;
}

// Waits for a message from the member that is `distance` before this one. It first polls in line,
// up to `polls` times.
template <class Path>
FARPUT_DEVICE Status receive(const TeamView<Path>& view, const u64* word, u64 message, u32 distance,
                             u32 polls) {
    FARPUT_ROLLED
    for (; polls > 0; --polls) {
        if (acquire_host<8>(word) == message) {
            return Status::Ok;
        }
    }
    // Taking the address of this copy, and not of the original, lets the original stay in the
    // kernel's parameters.
    struct {
        TeamView<Path> view;
        const u64* word;
        u32 from;
    } wait{view, word, static_cast<u32>(view.pe_of(view.after(view.size - distance)))};
    keep_in_memory(wait);
    const MessageWait heard = await_message(wait.view, wait.word, message, wait.from);
    return after_message(wait.view, wait.word, wait.from, heard);
}

// One thread's part in a meeting.
struct Meeting {
    // The hash of the call and, once the meeting has begun, also its count.
    u32 message;
    // Whether the meeting must also finish a direct context's quiet.
    bool quiets;
    u32 round = 0;
    u32 nth = 0;
    Status status = Status::Ok;

    FARPUT_DEVICE u32 span() const { return 1U << 3 * round; }
    static_assert(RADIX == 1U << 3);
};

// The number of the first message that this thread sends in each round. Its further messages are a
// group's size apart. The last threads send, so that a block's first thread can count the meeting
// meanwhile, without the senders' fence having to wait for its loads.
template <class Group> FARPUT_DEVICE u32 first_message(Group group) {
    return group.size() - group.rank();
}

// Sends and awaits this thread's messages of one round.
template <class Path, class Group>
FARPUT_DEVICE void exchange(const TeamView<Path>& view, Group group, Meeting& meeting) {
    const auto distance = [&] { return meeting.nth * meeting.span(); };
    const auto goes_on = [&] {
        return all_of(meeting.nth < RADIX, distance() < view.size, meeting.status == Status::Ok);
    };
    const auto word = [&] {
        return view.words->messages[meeting.message & 1] + (meeting.round * RADIX + meeting.nth);
    };
    const auto message = [&] { return view.word_with(meeting.message); };
    FARPUT_ROLLED
    for (meeting.nth = first_message(group); goes_on(); meeting.nth += group.size()) {
        const int to = view.pe_of(view.after(distance()));
        if (view.heap_stride != 0) {
            store_host<8>(at<u64>(view.address_on(to, word())), message());
        } else {
            meeting.status =
                scalar_out_of_line<Path, Access::Store>(
                    view.producer().caller(CALL_CHECKED, FLAG_ORDERED),
                    view.copy_on(to, word()).offset, to, OP_STORE + LOG2<8>, message(), 0)
                    .status;
        }
    }
    FARPUT_ROLLED
    for (meeting.nth = first_message(group); goes_on(); meeting.nth += group.size()) {
        const u32 polls = (view.caller.options & FLAG_DIRECT) != 0 ? QUICK_POLLS : 0;
        meeting.status = receive(view, word(), message(), distance(), polls);
    }
}

// Begins a round, for a group that has just synchronised. In the first round it returns the result
// of `count_meeting` to every thread.
template <class Path, class Group>
FARPUT_DEVICE u64 begin_round(const TeamView<Path>& view, Group group, const Meeting& meeting) {
    const u32 first = first_message(group);
    const bool counts = meeting.round == 0;
    const u64 counted = counts && group.rank() == 0 ? count_meeting(view, meeting.quiets) : 0;
    // One thread fences even in a team that has no other member.
    if (all_of(first < RADIX, first * meeting.span() < view.size || first == 1)) {
        // Orders the group's stores, and those that it has acquired from other members, before the
        // messages.
        fence_system();
    }
    return counts ? share_now(group, counted) : 0;
}

template <class Path, class Group>
FARPUT_OUTLINED Status meet_in_rounds(const TeamView<Path>& view, Group group, u32 call,
                                      bool quiets) {
    // On a direct context, the fence that begins the meeting also serves as the quiet's fence.
    Meeting meeting{call, quiets && (view.caller.options & FLAG_DIRECT) != 0};
    keep_in_memory(meeting);
    group.sync();
    if (quiets && !meeting.quiets) {
        meeting.status = lead_now(group, [&] { return quiet_out_of_line<Path>(view.caller); });
    }
    for (; meeting.status == Status::Ok && (meeting.round == 0 || meeting.span() < view.size);
         ++meeting.round) {
        const u64 counted = begin_round(view, group, meeting);
        meeting.message |= static_cast<u32>(counted);
        meeting.status = status_of(counted >> 32);
        exchange(view, group, meeting);
        meeting.status = agree(group, meeting.status);
    }
    return abandon_on_failure(view, group, meeting.status);
}

// Waits until every member of a valid team has made the same `call`. Their earlier stores are then
// visible. With `quiets`, it first completes the group's operations.
template <class Path, class Group>
FARPUT_DEVICE Status meet_out_of_line(const Member<Path>& member, Group group, u32 call,
                                      bool quiets) {
    return meet_in_rounds(member.view(), group, call, quiets);
}

// Like `meet_out_of_line`, for a sync or barrier on a team that is not checked yet. On the direct
// path, a meeting of one round with a thread for each message runs inline.
template <class Path, class Group>
FARPUT_DEVICE Status meet(const Member<Path>& member, Group group, bool quiets) {
    const bool direct = all_of(SPACED_HEAPS, reaches<Path>(member.handle, 0), member.is_valid(),
                               member.size() <= RADIX, member.size() <= group.size() + 1);
    if (__builtin_expect(!direct, 0)) {
        const Status checked = member.check();
        return checked == Status::Ok ? meet_out_of_line(member, group, 0, quiets) : checked;
    }
    const TeamView<Path> view = member.view();
    const u32 nth = first_message(group);
    // Computing the addresses before the fence leaves little to do after it.
    const u64* own = view.words->messages[0] + nth;
    const u64 theirs = opaque(view.address_on(view.pe_of(view.after(nth)), own));
    group.sync();
    const u64 counted = begin_round(view, group, {0, quiets});
    Status status = status_of(counted >> 32);
    if (all_of(nth < view.size, status == Status::Ok)) {
        const u32 set = counted % 2 * MESSAGE_WORDS;
        const u64 message = view.word_with(static_cast<u32>(counted));
        store_host<8>(at<u64>(theirs) + set, message);
        status = receive(view, own + set, message, nth, QUICK_POLLS);
    }
    return abandon_on_failure(view, group, agree(group, status));
}

// The symmetric offset of a collective's array, which is the same on every member. An array that is
// not symmetric abandons the team and stops the context.
template <class Path>
FARPUT_OUTLINED Result<u64> locate_array(const Member<Path>& member, u64 address, u64 bytes,
                                         u32 align) {
    const Producer producer = member.producer();
    Target own = target_of(producer.caller(), address, member.handle.pe);
    const Status status = resolve(producer.state, own, bytes, align);
    if (status != Status::Ok) {
        abandon(member.view(), status);
        stop(producer, status, own.pe, address, status == Status::Misaligned ? align : bytes);
    }
    return {own.offset, status};
}

// Puts `bytes` to `to` on every member, taking them from `from + rank * step`. A piece that is
// already in place is not copied.
template <class Path, class Group>
FARPUT_OUTLINED Status put_to_members(const Member<Path>& member, Group group, void* to,
                                      const char* from, u64 step, u64 bytes) {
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
        const u32 rank = now.member->view().after(now.distance);
        const char* piece = now.from + rank * now.step;
        if (now.bytes != 0 && (rank != now.member->team.rank || now.to != piece)) {
            status = transfer<Path>(now.member->handle, lean(group), OP_PUT, 0, now.to, piece,
                                    now.bytes, now.member->pe_of(rank));
        }
    }
    return status;
}

} // namespace farput::detail
