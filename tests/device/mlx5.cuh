// Part of kernels.cu, when that is built with -DFARPUT_MLX5. These kernels leave what they find in
// an array, for src/mlx5/cases.rs to judge.
#ifdef FARPUT_MLX5

// The findings are in `words[0]`. A thread that finds 0 leaves no mark.
FARPUT_DEVICE void note(const Arguments& arguments, int nth, u64 value) {
    if (value != 0) {
        farput::detail::raise_device(arguments.array<u64>(0) + nth, value);
    }
}

FARPUT_DEVICE void note(const Arguments& arguments, int nth, Status status) {
    note(arguments, nth, static_cast<u64>(status));
}

// Puts `words[2]` words from seed `words[3]` to the next PE, with `words[4]` ns for each wait. It
// notes the status, the last end, and the first start inverted. With `words[5]` it then quiets.
KERNEL flood(Context pe, Arguments arguments) {
    const Context limited = pe.within(arguments.words[4]);
    const u64 start = farput::detail::now_ns();
    Status status = Status::Ok;
    for (u64 i = thread(); i < arguments.words[2] && status == Status::Ok; i += threads()) {
        status = limited.p(arguments.array<u64>(1) + i, scramble(arguments.words[3] + i), next(pe));
    }
    if (status == Status::Ok && arguments.words[5] != 0) {
        status = limited.quiet();
    }
    note(arguments, 0, status);
    if (farput::Warp{}.rank() == 0) {
        note(arguments, 1, farput::detail::now_ns());
        note(arguments, 2, ~start);
    }
}

// Each thread sends a word with a signal, and nothing more.
KERNEL one_each(Context pe, Arguments arguments) {
    u64* words = arguments.array<u64>(1);
    const u64 value = scramble(thread());
    note(arguments, 0,
         pe.put_signal(words + 1 + thread(), &value, 8, words, SignalOp::Add, 1, next(pe)));
}

// Each thread sends two words with a signal that sets. With `words[2]`, a fence and a word follow.
KERNEL one_set_each(Context pe, Arguments arguments) {
    u64* words = arguments.array<u64>(1) + 4 * thread();
    const u64 values[2] = {1, 2};
    note(arguments, 0, pe.put_signal(words, values, 16, words + 2, SignalOp::Set, 3, next(pe)));
    if (arguments.words[2] != 0) {
        note(arguments, 0, pe.fence(farput::Warp{}));
        note(arguments, 0, pe.p(reinterpret_cast<u32*>(words + 3), 4, next(pe)));
    }
}

// Neighbouring lanes aim at different PEs, with one entry, two, or one whose result they wait for.
// Each of `words[2]` turns adds 1 to the first word of some PE.
KERNEL scatter(Context pe, Arguments arguments) {
    u64* words = arguments.array<u64>(1);
    for (u64 i = thread(); i < arguments.words[2]; i += threads()) {
        const u64 choice = scramble(i);
        const int to = 1 + static_cast<int>(choice % 3);
        if (choice % 61 == 0) {
            note(arguments, 0, pe.fetch_add(words, 1, to).status);
            note(arguments, 0, pe.p(words + 1 + i, choice, to));
        } else if (choice % 5 == 0) {
            note(arguments, 0,
                 pe.put_signal(words + 1 + i, &choice, 8, words, SignalOp::Add, 1, to));
        } else {
            note(arguments, 0, pe.p(words + 1 + i, choice, to));
            note(arguments, 0, pe.atomic_add(words, 1, to));
        }
    }
    note(arguments, 0, pe.quiet());
}

template <class T>
FARPUT_DEVICE u64 settled(const Context& pe, const Arguments& arguments, const T* word) {
    note(arguments, 0, pe.quiet());
    return pe.g(word, next(pe)).value;
}

// Notes what a word of the next PE holds after each sequence, and lastly whether the proxy stayed
// unused.
KERNEL sequences(Context pe, Arguments arguments) {
    u64* word = arguments.array<u64>(1);
    auto* half = reinterpret_cast<u32*>(word + 1);
    const int to = next(pe);
    u64 passed = 0;
    for (int tries = 0; tries < 1000 && passed != 6; ++tries) {
        pe.atomic_add(word, 1, to);
        pe.p(word, 5, to);
        passed = settled(pe, arguments, word);
    }
    note(arguments, 1, passed);
    for (int tries = 0; tries < 5; ++tries) {
        pe.atomic_add(word, 1, to);
        pe.fence();
        pe.p(word, 5, to);
        note(arguments, 2, settled(pe, arguments, word));
        pe.channel(0).atomic_add(word, 1, to);
        pe.channel(0).signal(word, SignalOp::Set, 5, to);
        note(arguments, 2, settled(pe, arguments, word));
    }
    pe.channel(0).signal(word, SignalOp::Add, 1, to);
    note(arguments, 0, pe.quiet(to));
    note(arguments, 3, producer_of(pe).on_ring(0).ring->write_index);

    pe.p(word, 12, to);
    pe.fence();
    pe.atomic_xor(word, 6, to);
    pe.fence();
    pe.atomic_add(word, 6, to);
    note(arguments, 4, settled(pe, arguments, word));
    pe.p(half, 7, to);
    pe.channel(0).atomic_add(half, 2, to);
    note(arguments, 5, settled(pe, arguments, half));
}

// The NIC fails one of these puts to PE 1. `words[2]` says how the kernel finds out, if at all.
KERNEL meet_failure(Context pe, Arguments arguments) {
    u64* words = arguments.array<u64>(1);
    for (u64 i = 1; i <= 20; ++i) {
        pe.p(words + i, i, 1);
    }
    switch (arguments.words[2]) {
    case 0: note(arguments, 0, pe.quiet()); break;
    case 1: note(arguments, 0, pe.g(words, 1).status); break;
    case 2: note(arguments, 0, pe.fetch_or(words, 1, 1).status); break;
    case 3: note(arguments, 0, pe.wait_until(words, Compare::Ne, 0).status); break;
    default: return;
    }
    // Each kind of call sees the failure once, so that all of it is acknowledged.
    pe.wait_until(words, Compare::Ne, 0);
    pe.quiet();
    pe.acknowledge_failures();
    pe.p(words, 77, 2);
    note(arguments, 1, pe.quiet());
    pe.p(words, 77, 1);
    note(arguments, 2, pe.quiet());
}

#endif
