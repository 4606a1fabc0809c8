// Part of kernels.cu: teams and their collectives. See src/teams.rs.
#line 20003

using farput::Reduction;
using farput::Team;

// What the checks of one collective share. `from` and `to` have `count` words for each member.
struct Trial {
    const Arguments& arguments;
    Team team;
    u64* from;
    u64* to;
    u64 count;

    FARPUT_DEVICE u64 size() const { return static_cast<u64>(team.size()); }
    FARPUT_DEVICE u64 rank() const { return static_cast<u64>(team.rank()); }
    FARPUT_DEVICE u64 word(u64 member, u64 i) const {
        return scramble(member * size() * count + i);
    }

    template <class T, class Group, class Value>
    FARPUT_DEVICE void fill(Group group, T* array, u64 length, Value value) const {
        group.sync();
        for (u64 i = group.rank(); i < length; i += group.size()) {
            array[i] = value(i);
        }
    }

    template <class T, class Group, class Value>
    FARPUT_DEVICE void expect(Group group, const T* array, u64 length, Value value) const {
        for (u64 i = group.rank(); i < length; i += group.size()) {
            CHECK(farput::detail::to_word(array[i]) == farput::detail::to_word<T>(value(i)));
        }
    }

    // No sync stands between the calls: each must wait for the members' checks of the last.
    template <class Group> FARPUT_DEVICE void move(Group group) const {
        const u64 all = size() * count;
        fill(group, from, all, [&](u64 i) { return word(rank(), i); });
        OK(team.broadcast(to, from, 8 * count, team.size() - 1, group));
        expect(group, to, count, [&](u64 i) { return word(size() - 1, i); });
        OK(team.alltoall(to, from, 8 * count, group));
        expect(group, to, all, [&](u64 i) { return word(i / count, rank() * count + i % count); });
        OK(team.fcollect(to, from, 8 * count, group));
        expect(group, to, all, [&](u64 i) { return word(i / count, i % count); });
        OK(team.fcollect(from, from + rank() * count, 8 * count, group));
        expect(group, from, all, [&](u64 i) { return word(i / count, i); });
        OK(team.broadcast(nullptr, nullptr, 0, 0, group));
    }

    // Reduces and scatters what `value(member, i)` gives, which `total(i)` combines serially.
    template <class T, class Group, class Value, class Total>
    FARPUT_DEVICE void combine(Group group, Reduction reduction, u64 skip, Value value,
                               Total total) const {
        T* source = reinterpret_cast<T*>(from) + skip;
        T* target = reinterpret_cast<T*>(to);
        fill(group, source, size() * count, [&](u64 i) { return value(rank(), i); });
        OK(team.reduce_scatter(target, source, count, reduction, group));
        expect(group, target, count, [&](u64 i) { return total(rank() * count + i); });
        T* result = skip == 0 ? target : source;
        OK(team.reduce(result, source, count, reduction, group));
        expect(group, result, count, total);
    }

    template <class Group> FARPUT_DEVICE void integers(Group group, Reduction reduction) const {
        const auto value = [&](u64 member, u64 i) { return static_cast<int>(word(member, i)); };
        combine<int>(group, reduction, static_cast<u32>(reduction) % 2, value, [&](u64 i) {
            long long total = value(0, i);
            for (u64 member = 1; member < size(); ++member) {
                const long long other = value(member, i);
                const long long each[] = {total + other,
                                          total < other ? other : total,
                                          total < other ? total : other,
                                          total * other,
                                          total & other,
                                          total | other,
                                          total ^ other};
                total = static_cast<int>(each[static_cast<u32>(reduction)]);
            }
            return static_cast<int>(total);
        });
    }

    // Most of these sums are not exact in 16 bits.
    template <class T> FARPUT_DEVICE void short_floats(farput::Block group, u64 skip) const {
        const auto value = [&](u64 member, u64 i) {
            return T::of(static_cast<float>(word(member, i) % 4001) / 64 - 30);
        };
        combine<T>(group, Reduction::Sum, skip, value, [&](u64 i) {
            float total = 0;
            for (u64 member = 0; member < size(); ++member) {
                total += value(member, i).value();
            }
            return T::of(total);
        });
        // A maximum ignores NaNs. All members but the last have them.
        const auto last = [&](u64 i) { return value(size() - 1, i); };
        const T nan = T::of(farput::detail::from_bits<float>(0x7fc00000));
        const auto spoilt = [&](u64 member, u64 i) { return member + 1 < size() ? nan : last(i); };
        combine<T>(group, Reduction::Max, skip, spoilt, last);
    }
};

// The team is the world if `words[1]` is 0, and else the `TeamId` at that address.
FARPUT_DEVICE Team team_of(const Context& pe, const Arguments& arguments) {
    return arguments.words[1] == 0 ? Team(pe) : Team(pe, *arguments.array<farput::TeamId>(1));
}

// This PE has rank `words[3]`. Members differ in the kind of group that moves data.
KERNEL team_calls(Context pe, Arguments arguments) {
    const farput::Block group;
    const Team team = team_of(pe, arguments);
    const u64 count = arguments.words[2];
    u64* from = arguments.array<u64>(0);
    const Trial trial{arguments, team, from, from + (team.size() * count + 1) / 2 * 2, count};
    CHECK(trial.rank() == arguments.words[3] && team.rank_of(pe.pe()) == team.rank());
    CHECK(team.pe(team.rank()) == pe.pe() && team.pe(team.size()) == -1 &&
          team.rank_of(pe.size()) == -1);
    if (pe.pe() % 2 == 0) {
        trial.move(group);
    } else if (group.rank() < farput::Warp{}.size()) {
        trial.move(farput::Warp{});
    }
    for (u32 reduction = 0; reduction <= static_cast<u32>(Reduction::Xor); ++reduction) {
        trial.integers(group, static_cast<Reduction>(reduction));
    }
    trial.short_floats<farput::Half>(group, 0);
    trial.short_floats<farput::Bfloat16>(group, 1);
    group.sync();
    if (group.rank() == 0) {
        auto* real = reinterpret_cast<double*>(from);
        *real = 0.5 + team.rank();
        OK(team.reduce(real, real, 1, Reduction::Sum));
        CHECK(*real == 0.5 * team.size() * team.size());
    }
}

// A barrier completes the put before it, and a sync publishes the store before it.
KERNEL barriers(Context pe, Arguments arguments) {
    const Team team = team_of(pe, arguments);
    u64* words = arguments.array<u64>(0);
    const int after = team.pe((team.rank() + 1) % team.size());
    for (u64 round = 1; round <= arguments.words[2]; ++round) {
        OK(pe.p(words, round, after));
        OK(team.barrier());
        CHECK(gave(pe.test(words, Compare::Eq, round), true));
        words[1] = round;
        OK(team.sync());
        CHECK(gave(pe.g(words + 1, after), round));
    }
}

// Writes the bits of the `Half` and the `Bfloat16` of each float, and those as floats again.
KERNEL round_floats(Context /*pe*/, Arguments arguments) {
    for (u64 i = 0; i < arguments.words[1]; ++i) {
        u32* row = arguments.array<u32>(0) + 4 * i;
        const auto value = farput::detail::from_bits<float>(row[0]);
        const farput::Half half = farput::Half::of(value);
        const farput::Bfloat16 brain = farput::Bfloat16::of(value);
        row[1] = static_cast<u32>(half.bits) << 16 | brain.bits;
        row[2] = static_cast<u32>(farput::detail::to_word(half.value()));
        row[3] = static_cast<u32>(farput::detail::to_word(brain.value()));
    }
}

// Every PE makes the mistake numbered `words[2]`.
KERNEL team_misuse(Context pe, Arguments arguments) {
    const Team team = team_of(pe, arguments);
    u64* words = arguments.array<u64>(0);
    auto* reals = arguments.array<float>(0);
    const u64 mistake = arguments.words[2];
    if (mistake == 0) {
        CHECK(team.fcollect(words, words + 8, 8ULL << pe.pe()) == Status::BadCall);
    } else if (mistake == 1) {
        CHECK(team.alltoall(words, words + 1, 8) == Status::BadCall);
    } else if (mistake == 2) {
        CHECK(team.reduce(reals, reals, 1, Reduction::Xor) == Status::BadCall);
    } else if (mistake == 3) {
        CHECK(Team(pe, farput::TeamId{}).sync() == Status::BadCall);
    } else if (mistake == 4) {
        CHECK(team.broadcast(words, words, 8, team.size()) == Status::BadPe);
    } else if (mistake == 5) {
        CHECK(team.fcollect(words, words + 8, ~0ULL / 2 + 9) == Status::NotSymmetric);
    } else if (mistake == 6) {
        CHECK(pe.iput(words, words, 1ULL << 61, 1, 9, 0) == Status::NotSymmetric);
    } else if (pe.pe() == 0) {
        const Team hasty(pe.within(2000000), *arguments.array<farput::TeamId>(1));
        CHECK(hasty.sync() == Status::Timeout);
        CHECK(team.sync() == Status::BadCall);
    }
}

// Only PE 0 makes a mistake, in its size if `words[2]` is 0 and else in its array. No PE may go on
// waiting.
KERNEL lone_mistake(Context pe, Arguments arguments) {
    u64* words = arguments.array<u64>(0);
    const bool outside = pe.pe() == 0 && arguments.words[2] != 0;
    const Status status =
        team_of(pe, arguments)
            .broadcast(outside ? arguments.failed_line : words, words, pe.pe() == 0 ? 4 : 8, 1);
    CHECK(status == (outside ? Status::NotSymmetric : Status::BadCall));
}

// PE 1 finishes normally, without ever making the call.
KERNEL be_finished_member(Context pe, Arguments arguments) {
    CHECK(Team(pe).barrier() == Status::PeerFinished);
}

// PE 1 fails while PEs 0 and 2 are in a barrier of all. They go on in the team `words[1]`, which
// lacks it, and not in `words[2]`, which has it.
KERNEL lose_a_member(Context pe, Arguments arguments) {
    u64* word = arguments.array<u64>(0);
    OK(pe.atomic_inc(word, 1));
    CHECK(Team(pe).sync() == Status::PeerFailed);
    OK(pe.p(word, 8, 2 - pe.pe()));
    OK(pe.quiet(2 - pe.pe()));
    CHECK(pe.quiet(1) == Status::PeerFailed);
    pe.acknowledge_failures();
    CHECK(pe.quiet(1) == Status::PeerFailed);
    OK(team_of(pe, arguments).barrier());
    CHECK(gave(pe.test(word, Compare::Eq, 8), true));
    CHECK(Team(pe, *arguments.array<farput::TeamId>(2)).sync() == Status::PeerFailed);
}
