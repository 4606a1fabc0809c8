// Part of kernels.cu: strides, alignments, sets, channels and pointers. See src/calls.rs.
#line 10003

struct Triple {
    short parts[3];
};

// Every second of a block's 120 triples goes to every third of the next PE's, and comes back.
template <class Group>
FARPUT_DEVICE void there_and_back(const Context& pe, const Arguments& arguments, Group group) {
    constexpr u64 COUNT = 40;
    Triple* remote = arguments.array<Triple>(0) + 3 * COUNT * block();
    Triple* local = arguments.array<Triple>(1) + 3 * COUNT * block();
    for (u64 i = group.rank(); i < 2 * COUNT; i += group.size()) {
        local[i] = {{static_cast<short>(i), -1, static_cast<short>(block())}};
    }
    OK(pe.iput(remote, local, 3, 2, COUNT, next(pe), group));
    OK(pe.iput<u64>(nullptr, nullptr, 1, 1, 0, next(pe), group));
    OK(pe.quiet(group));
    OK(pe.iget(local + 2 * COUNT, remote, 1, 3, COUNT, next(pe), group));
    for (u64 i = 0; i < COUNT; ++i) {
        const Triple back = local[2 * COUNT + i];
        CHECK(back.parts[0] == static_cast<short>(2 * i) && back.parts[1] == -1);
    }
}

// Block 0 does so as a block, block 1 as a warp and block 2 as a thread.
KERNEL strided(Context pe, Arguments arguments) {
    const u32 rank = farput::Block{}.rank();
    if (block() == 0) {
        there_and_back(pe, arguments, farput::Block{});
    } else if (block() == 1 && rank < farput::Warp{}.size()) {
        there_and_back(pe, arguments, farput::Warp{});
    } else if (block() == 2 && rank == 0) {
        there_and_back(pe, arguments, farput::Thread{});
    }
}

// For each of the 256 pairs of alignments, puts bytes into a separate area and gets them back.
KERNEL alignments(Context pe, Arguments arguments) {
    const farput::Block group;
    const u64 room = arguments.words[2];
    for (u64 pair = block(); pair < 256; pair += blocks()) {
        auto* remote = arguments.array<unsigned char>(0) + pair * room + pair % 16;
        auto* out = arguments.array<unsigned char>(1) + 2 * pair * room;
        unsigned char* back = out + room;
        const u64 skip = pair / 16;
        const u64 bytes = scramble(pair) % (pair % 3 == 0 ? 64 : room - 16);
        for (u64 i = group.rank(); i < room; i += group.size()) {
            out[i] = static_cast<unsigned char>(scramble(i - skip));
            back[i] = 0xee;
        }
        OK(pe.put(remote, out + skip, bytes, next(pe), group));
        if (group.rank() == 0) {
            OK(pe.quiet(next(pe)));
        }
        OK(pe.get(back + skip, remote, bytes, next(pe), group));
        for (u64 i = group.rank(); i < room; i += group.size()) {
            CHECK(back[i] == (i - skip < bytes ? out[i] : 0xee));
        }
    }
}

// Four variables, which hold 0, 5, -3 and 5 once the PE before has set them. 21 more follow.
KERNEL sets(Context pe, Arguments arguments) {
    using farput::NO_INDEX;
    int* four = arguments.array<int>(0);
    const int each[4] = {0, 5, -3, 5};
    const int first_two[4] = {0, 0, 1, 7};
    const int none[4] = {1, 1, 1, 1};
    u32 indices[4] = {};
    OK(pe.p(four + 2, -3, next(pe)));
    CHECK(gave(pe.wait_until_any(four, 4, Compare::Lt, 0), 2ULL));
    CHECK(gave(pe.test_any(four, 4, Compare::Lt, 0, first_two), NO_INDEX));
    OK(pe.p(four + 1, 5, next(pe)));
    CHECK(gave(pe.wait_until_some(four, 4, indices, Compare::Gt, 0, first_two), 1ULL));
    CHECK(indices[0] == 1);
    OK(pe.p(four + 3, 5, next(pe)));
    OK(pe.wait_until_all(four, 4, Compare::Eq, each));
    CHECK(gave(pe.test_all(four, 4, Compare::Ge, 0), false));
    CHECK(gave(pe.test_all(four, 4, Compare::Ge, 0, first_two), true));
    CHECK(gave(pe.test_some(four, 4, indices, Compare::Eq, 5), 2ULL));
    CHECK(indices[0] == 1 && indices[1] == 3);
    CHECK(gave(pe.test_some(four, 4, indices, Compare::Ne, each), 0ULL));
    // An empty set ends every wait at once.
    OK(pe.wait_until_all(four, 4, Compare::Eq, 9, none));
    CHECK(gave(pe.wait_until_any(four, 4, Compare::Eq, 9, none), NO_INDEX));
    CHECK(gave(pe.wait_until_some<int>(nullptr, 0, indices, Compare::Eq, 9), 0ULL));
    CHECK(gave(pe.test(reinterpret_cast<int* const*>(four), Compare::Ne, nullptr), true));
    u64 met = 0;
    for (int tries = 0; tries < 2000 && met != 0xf; ++tries) {
        met |= 1ULL << pe.test_any(four, 4, Compare::Eq, each).value % 64;
    }
    CHECK(met == 0xf);
    // A larger set is searched in batches, of which the last is short.
    int* many = four + 4;
    for (u64 index = 0; index < 21; ++index) {
        many[index] = static_cast<int>(index) + 1;
        CHECK(gave(pe.test_any(many, 21, Compare::Eq, many[index]), index));
        CHECK(gave(pe.test_any(many, index, Compare::Eq, many[index]), NO_INDEX));
    }
    met = 0;
    for (int tries = 0; tries < 20000 && met != 0x1fffff; ++tries) {
        met |= 1ULL << pe.test_any(many, 21, Compare::Gt, 0).value % 64;
    }
    CHECK(met == 0x1fffff);
}

// Every warp but those of the last block puts a piece on each of 32 channels. Whichever is last
// on a channel sends the count, with no fence. The last block receives.
KERNEL channels(Context pe, Arguments arguments) {
    constexpr u32 CHANNELS = 32;
    constexpr u64 PIECE = 64;
    const farput::Warp warp;
    const u64 warps = (blocks() - 1) * farput::Block{}.size() / warp.size();
    const u64 own = thread() / warp.size();
    u64* inbox = arguments.array<u64>(0);
    u64* counts = arguments.array<u64>(2);
    for (u32 number = 0; number < CHANNELS && own < warps; ++number) {
        const Context channel = pe.channel(number);
        const u64 start = (number * warps + own) * PIECE;
        u64* out = arguments.array<u64>(1) + start;
        for (u64 i = warp.rank(); i < PIECE; i += warp.size()) {
            out[i] = scramble(start + i);
        }
        OK(channel.put_nbi(inbox + start, out, 8 * PIECE, next(pe), warp));
        if (warp.rank() == 0) {
            farput::detail::fence_device();
            const u64 before = farput::detail::add_device(arguments.array<u64>(3) + number, 1);
            farput::detail::fence_device();
            if (before + 1 == warps) {
                u64* count = counts + number;
                OK(number % 4 == 0 ? channel.atomic_add(count, warps, next(pe))
                   : number % 4 == 1
                       ? channel.put_signal(inbox, out, 0, count, SignalOp::Add, warps, next(pe))
                       : channel.signal(count, number % 4 == 2 ? SignalOp::Add : SignalOp::Set,
                                        warps, next(pe)));
            }
        }
    }
    for (u32 number = 0; number < CHANNELS && own == warps; ++number) {
        if (warp.rank() == 0) {
            OK(pe.wait_until(counts + number, Compare::Eq, warps).status);
        }
        warp.sync();
        for (u64 i = number * warps * PIECE + warp.rank(); i < (number + 1) * warps * PIECE;
             i += warp.size()) {
            CHECK(inbox[i] == scramble(i));
        }
    }
}

// Each block writes one word of the next PE by turns through a pointer, if it has one, and through
// a context of its own. `words[1]` says whether there should be a pointer.
KERNEL pointers(Context pe, Arguments arguments) {
    const Context own = pe.context(static_cast<u32>(block()));
    u64* word = arguments.array<u64>(0) + 2 * block();
    u64* mapped = own.ptr(word, next(pe));
    CHECK((mapped != nullptr) == (arguments.words[1] != 0) && pe.ptr(word, pe.pe()) == word);
    CHECK(pe.ptr(word, pe.size()) == nullptr && pe.ptr(arguments.failed_line, 0) == nullptr);
    for (u64 round = 0; round < 20; round += 2) {
        OK(own.p(word, ~0ULL, next(pe)));
        OK(own.fence());
        OK(own.put(word, &round, 8, next(pe)));
        OK(own.fence());
        OK(own.atomic_inc(word, next(pe)));
        OK(own.quiet(next(pe)));
        CHECK(gave(own.fetch_inc(word, next(pe)), round + 1));
        if (mapped != nullptr) {
            *static_cast<volatile u64*>(mapped) = 7;
            OK(own.quiet());
            CHECK(gave(own.fetch(word, next(pe)), 7ULL));
        }
    }
    OK(own.signal(word + 1, SignalOp::Set, 9, next(pe)));
    CHECK(gave(own.wait_until(word + 1, Compare::Ne, 0), 9ULL));
}

// Block 1 times out on its word. Block 2 waits for its own until the host has seen that it does.
KERNEL wait_in_sight(Context pe, Arguments arguments) {
    const u32* word = arguments.array<u32>(0) + block();
    if (block() == 1) {
        CHECK(pe.within(3000000).wait_until(word, Compare::Gt, 6).status == Status::Timeout);
    } else if (block() == 2) {
        OK(pe.wait_until_all(word - 2, 3, Compare::Le, 4));
    }
}

// Sends a word and a signal to the next PE, and waits for its own.
KERNEL ring_path(farput::BasicContext<farput::RingPath<farput::DefaultFormat>> pe,
                 Arguments arguments) {
    u64* words = arguments.array<u64>(0);
    const u64 seven = 7;
    OK(pe.put_signal(words, &seven, 8, words + 1, SignalOp::Add, 1, (pe.pe() + 1) % pe.size()));
    OK(pe.wait_until(words + 1, Compare::Eq, 1).status);
    CHECK(words[0] == 7);
}
