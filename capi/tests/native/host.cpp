// Operations and collectives from the host.
#include "rig.hpp"

#include <algorithm>
#include <numeric>

TEST(puts_gets_and_signals_move_data) {
    run(3, [](Pe& pe) {
        int *inbox = pe.zeroed<int>(1000), data[1000], holds = -1;
        uint64_t *signal = pe.zeroed<uint64_t>(), seen = 0;
        std::iota(data, data + 1000, pe.rank * 1000);
        OK(farput_put(pe.context, inbox, data, 400, pe.next));
        OK(farput_fence(pe.context));
        OK(farput_put_signal(pe.context, nullptr, nullptr, 0, signal, FARPUT_SIGNAL_SET, 5,
                             pe.next));
        OK(farput_fence(pe.context));
        OK(farput_put_signal(pe.context, inbox + 100, data + 100, 3600, signal, FARPUT_SIGNAL_ADD,
                             2, pe.next));
        OK(farput_wait_until(pe.context, signal, FARPUT_GT, 5, &seen));
        EXPECT(seen == 7 && inbox[0] == pe.previous * 1000 && inbox[999] == inbox[0] + 999);

        const int expected[6][3] = {{0, 1, 0}, {1, 0, 1}, {1, 0, 0},
                                    {1, 1, 0}, {0, 0, 1}, {0, 1, 1}};
        for (const farput_compare compare :
             {FARPUT_EQ, FARPUT_NE, FARPUT_GT, FARPUT_GE, FARPUT_LT, FARPUT_LE}) {
            for (int step = 0; step < 3; ++step) {
                OK(farput_test(pe.context, signal, compare, 6 + step, &holds));
                EXPECT(holds == expected[compare][step]);
            }
        }

        int back[1000] = {};
        void* mapped = nullptr;
        OK(farput_quiet(pe.context));
        OK(farput_progress(pe.context));
        OK(farput_get(pe.context, back, inbox, sizeof back, pe.next));
        EXPECT(std::equal(back, back + 1000, data));
        OK(farput_ptr(pe.job, inbox + 7, pe.next, &mapped));
        EXPECT(*static_cast<int*>(mapped) == data[7]);
        OK(farput_free(pe.job, inbox));
    });
}

TEST(non_blocking_transfers_end_with_a_quiet) {
    run(2, [](Pe& pe) {
        int *inbox = pe.zeroed<int>(64), data[64], back[64] = {};
        std::iota(data, data + 64, pe.rank * 64);
        for (int i = 0; i < 64; ++i) {
            OK(farput_put_nbi(pe.context, inbox + i, data + i, sizeof(int), pe.next));
        }
        OK(farput_barrier_all(pe.context));
        OK(farput_get_nbi(pe.context, back, inbox, sizeof back, pe.next));
        OK(farput_quiet(pe.context));
        EXPECT(inbox[63] == pe.next * 64 + 63 && std::equal(back, back + 64, data));
        FAILS(farput_get_nbi(pe.context, back, inbox, 4, 2), INVALID, "no PE 2");
    });
}

template <class Word, class Float, class Atomic, class CompareSwap>
static void try_atomics(const Pe& pe, Atomic atomic, CompareSwap compare_swap) {
    Word *word = pe.zeroed<Word>(), old = 0;
    const auto holds = [&](Word value) {
        OK(farput_quiet(pe.context));
        OK(atomic(pe.context, word, FARPUT_ATOMIC_FETCH, 0, &old, pe.next));
        return old == value;
    };
    const auto bits = [](Float value) {
        Word bits = 0;
        std::memcpy(&bits, &value, sizeof bits);
        return bits;
    };
    const struct {
        farput_atomic_op op;
        Word before, value, after;
    } steps[] = {{FARPUT_ATOMIC_SET, 12, 10, 10},
                 {FARPUT_ATOMIC_ADD, 12, 10, 22},
                 {FARPUT_ATOMIC_AND, 12, 10, 8},
                 {FARPUT_ATOMIC_OR, 12, 10, 14},
                 {FARPUT_ATOMIC_XOR, 12, 10, 6},
                 {FARPUT_ATOMIC_FLOAT_ADD, bits(1.5), bits(2.25), bits(3.75)}};
    for (const auto& step : steps) {
        for (Word* result : {&old, static_cast<Word*>(nullptr)}) {
            OK(atomic(pe.context, word, FARPUT_ATOMIC_SET, step.before, &old, pe.next));
            OK(atomic(pe.context, word, step.op, step.value, result, pe.next));
            EXPECT((result == nullptr || old == step.before) && holds(step.after));
        }
    }
    OK(compare_swap(pe.context, word, 1, 2, &old, pe.next));
    EXPECT(old == bits(3.75) && holds(bits(3.75)));
    OK(compare_swap(pe.context, word, old, 2, nullptr, pe.next));
    EXPECT(holds(2));
}

TEST(atomics_change_and_fetch) {
    run(2, [](Pe& pe) {
        try_atomics<uint32_t, float>(pe, farput_atomic32, farput_compare_swap32);
        try_atomics<uint64_t, double>(pe, farput_atomic64, farput_compare_swap64);
    });
}

TEST(collectives_move_blocks) {
    run(3, [](Pe& pe) {
        int *from = pe.zeroed<int>(3), *to = pe.zeroed<int>(3), rank = pe.rank;
        const auto holds = [&](const std::vector<int>& all) {
            return std::vector<int>(to, to + 3) == all;
        };
        std::iota(from, from + 3, 10 * rank);
        OK(farput_broadcast(pe.context, pe.world, to, from, 3 * sizeof(int), 2));
        EXPECT(holds({20, 21, 22}));
        OK(farput_fcollect(pe.context, pe.world, to, from, sizeof(int)));
        EXPECT(holds({0, 10, 20}));
        OK(farput_alltoall(pe.context, pe.world, to, from, sizeof(int)));
        EXPECT(holds({rank, 10 + rank, 20 + rank}));
        OK(farput_reduce_scatter(pe.context, pe.world, to, from, 1, FARPUT_INT32, FARPUT_SUM));
        EXPECT(holds({30 + 3 * rank, 10 + rank, 20 + rank}));
    });
}

// Two elements, and -1 among them, so that both a wrong size and a wrong sign show.
template <class T> static void try_type(const Pe& pe, farput_type type) {
    T* values = pe.zeroed<T>(2);
    values[0] = static_cast<T>(pe.rank - 1);
    values[1] = static_cast<T>(5 - pe.rank);
    OK(farput_reduce(pe.context, pe.world, values, values, 2, type, FARPUT_MAX));
    EXPECT(values[0] == std::max<T>(static_cast<T>(-1), 0) && values[1] == 5);
}

TEST(reductions_take_every_type_and_operator) {
    run(2, [](Pe& pe) {
        try_type<int8_t>(pe, FARPUT_INT8), try_type<uint8_t>(pe, FARPUT_UINT8);
        try_type<int16_t>(pe, FARPUT_INT16), try_type<uint16_t>(pe, FARPUT_UINT16);
        try_type<int32_t>(pe, FARPUT_INT32), try_type<uint32_t>(pe, FARPUT_UINT32);
        try_type<int64_t>(pe, FARPUT_INT64), try_type<uint64_t>(pe, FARPUT_UINT64);
        try_type<float>(pe, FARPUT_FLOAT), try_type<double>(pe, FARPUT_DOUBLE);
        int* values = pe.zeroed<int>(2);
        values[0] = 10 + 2 * pe.rank;
        const std::pair<farput_reduction, int> results[] = {
            {FARPUT_SUM, 22}, {FARPUT_PRODUCT, 120}, {FARPUT_MIN, 10}, {FARPUT_MAX, 12},
            {FARPUT_AND, 8},  {FARPUT_OR, 14},       {FARPUT_XOR, 6}};
        for (const auto& [how, result] : results) {
            OK(farput_reduce(pe.context, pe.world, values + 1, values, 1, FARPUT_INT32, how));
            EXPECT(values[1] == result);
        }
    });
}

TEST(a_team_leaves_out_the_others) {
    run(4, [](Pe& pe) {
        int* sum = pe.zeroed<int>();
        farput_team* odd = nullptr;
        EXPECT(farput_team_size(farput_team_shared(pe.job)) == 4);
        OK(farput_team_split(pe.job, pe.world, 1, 2, 2, &odd));
        if (pe.rank % 2 == 1) {
            EXPECT(farput_team_rank(odd) == pe.rank / 2 && farput_team_size(odd) == 2);
            EXPECT(farput_team_pe(odd, 1) == 3 && farput_team_pe(odd, 2) == -1);
            *sum = pe.rank;
            OK(farput_reduce(pe.context, odd, sum, sum, 1, FARPUT_INT32, FARPUT_SUM));
            OK(farput_barrier(pe.context, odd));
            EXPECT(*sum == 4);
        } else {
            EXPECT(odd == nullptr && farput_team_rank(odd) == -1);
            FAILS(farput_barrier(pe.context, odd), INVALID, "`team` is NULL");
        }
        OK(farput_team_free(pe.job, odd));
        FAILS(farput_team_free(pe.job, pe.world), INVALID, "one that the job keeps");
    });
}

TEST(a_context_has_its_own_deadline) {
    run(1, [](Pe& pe) {
        farput_context *hasty = nullptr, *left_open = nullptr;
        OK(farput_context_open(pe.job, 1000000, &hasty));
        OK(farput_context_open(pe.job, 0, &left_open));
        FAILS(farput_wait_until(hasty, pe.zeroed<uint64_t>(), FARPUT_NE, 0, nullptr), TIMEOUT,
              "1ms");
        EXPECT(farput_error_loss() == FARPUT_LOST_CALL && farput_error_pe() == -1);
        OK(farput_context_close(pe.job, hasty));
        FAILS(farput_context_close(pe.job, hasty), INVALID, "closed already");
    });
}

TEST(misuse_is_an_error_that_loses_nothing) {
    run(1, [](Pe& pe) {
        uint64_t *word = pe.zeroed<uint64_t>(2), local = 3;
        auto* odd = reinterpret_cast<uint64_t*>(reinterpret_cast<char*>(word) + 1);
        void* aligned = nullptr;
        FAILS(farput_put(pe.context, word, &local, 8, 1), INVALID, "farput_put: there is no PE 1");
        FAILS(farput_put(pe.context, word, &local, 8, -1), INVALID, "`pe` is -1");
        FAILS(farput_put(pe.context, &local, word, 8, 0), INVALID, "`to`, 8 bytes");
        FAILS(farput_put(pe.context, word, &local, SIZE_MAX, 0), INVALID, "symmetric heap");
        FAILS(farput_put(pe.context, word, nullptr, 8, 0), INVALID, "`from` is NULL");
        FAILS(farput_put(nullptr, word, &local, 8, 0), INVALID, "`context` is NULL");
        FAILS(farput_atomic64(pe.context, odd, FARPUT_ATOMIC_ADD, 1, nullptr, 0), INVALID, "align");
        FAILS(farput_atomic64(pe.context, word, farput_atomic_op(7), 1, nullptr, 0), INVALID,
              "7 is not a farput_atomic_op");
        FAILS(farput_reduce(pe.context, pe.world, word, word, 1, FARPUT_DOUBLE, FARPUT_XOR),
              INVALID, "integers only");
        FAILS(farput_alloc(pe.job, 8, 3, &aligned), INVALID, "power of two");
        OK(farput_alloc(pe.job, 8, 4096, &aligned));
        EXPECT(reinterpret_cast<uintptr_t>(aligned) % 4096 == 0);
        OK(farput_free(pe.job, aligned));
        FAILS(farput_free(pe.job, aligned), INVALID, "freed already");
        OK(farput_put(pe.context, word, &local, 8, 0));
        EXPECT(word[0] == 3 && word[1] == 0);
    });
}

// NOLINTBEGIN(performance-no-int-to-ptr): making pointers up is the point.
TEST(made_up_handles_and_result_pointers_are_errors) {
    run(2, [](Pe& pe) {
        static const uintptr_t constant = 7;
        uint64_t *word = pe.zeroed<uint64_t>(), junk[8] = {};
        farput_context* closed = nullptr;
        OK(farput_context_open(pe.job, 0, &closed));
        OK(farput_context_close(pe.job, closed));
        for (void* made_up : {reinterpret_cast<void*>(1), reinterpret_cast<void*>(0xdeadbeef),
                              static_cast<void*>(junk), static_cast<void*>(closed)}) {
            auto* job = static_cast<farput_job*>(made_up);
            auto* team = static_cast<farput_team*>(made_up);
            FAILS(farput_quiet(static_cast<farput_context*>(made_up)), INVALID, "`context` is");
            FAILS(farput_barrier(pe.context, team), INVALID, "`team` is");
            FAILS(farput_device_check(static_cast<farput_device*>(made_up)), INVALID, "`device`");
            FAILS(farput_team_free(pe.job, team), INVALID, "`team` is");
            FAILS(farput_finish(job), INVALID, "`job` is");
            EXPECT(farput_rank(job) == -1 && farput_team_size(team) == -1);
            EXPECT(farput_job_context(job) == nullptr);
        }
        FAILS(farput_quiet(reinterpret_cast<farput_context*>(pe.world)), INVALID, "that kind");
        FAILS(farput_atomic64(pe.context, word, FARPUT_ATOMIC_ADD, 1,
                              reinterpret_cast<uint64_t*>(8), pe.rank),
              INVALID, "`old` does not point");
        EXPECT(*word == 0);
        const auto read_only = reinterpret_cast<uintptr_t>(&constant);
        for (const uintptr_t address : {uintptr_t{8}, uintptr_t{0xdeadbeef0}, read_only}) {
            void* memory = nullptr;
            void** out = pe.rank == 1 ? reinterpret_cast<void**>(address) : &memory;
            EXPECT(farput_alloc(pe.job, 8, 0, out) ==
                   (pe.rank == 1 ? FARPUT_ERROR_INVALID : FARPUT_ERROR_MISMATCH));
        }
    });
}
// NOLINTEND(performance-no-int-to-ptr)

TEST(the_heap_says_how_full_it_is) {
    run(2, [](Pe& pe) {
        size_t size = 0, used = 0, largest = 0;
        char *first = pe.zeroed<char>(100), *second = pe.zeroed<char>(64);
        OK(farput_free(pe.job, first));
        OK(farput_heap_usage(pe.job, &size, &used, &largest));
        EXPECT(size == 1 << 20 && used == 64 && largest == size - 192);
        OK(farput_free(pe.job, second));
        OK(farput_heap_usage(pe.job, nullptr, &used, nullptr));
        EXPECT(used == 0);
    });
}

TEST(one_pes_wrong_argument_fails_a_collective_on_all) {
    run(3, [](Pe& pe) {
        int *values = pe.zeroed<int>(6), local = 0;
        const bool wrong = pe.rank == 1;
        const auto fails = [&](farput_status status) {
            return status == (wrong ? FARPUT_ERROR_INVALID : FARPUT_ERROR_MISMATCH);
        };
        int* to = wrong ? &local : values + 3;
        void* memory = nullptr;
        farput_team* team = nullptr;
        EXPECT(fails(farput_broadcast(pe.context, pe.world, to, values, 4, 0)));
        EXPECT(fails(farput_broadcast(pe.context, pe.world, values, values, 4, wrong ? -1 : 0)));
        EXPECT(fails(farput_fcollect(pe.context, pe.world, to, values, 4)));
        EXPECT(fails(farput_alltoall(pe.context, pe.world, to, values, 4)));
        EXPECT(fails(farput_reduce(pe.context, pe.world, to, values, 1, FARPUT_INT32, FARPUT_SUM)));
        EXPECT(fails(farput_alloc(pe.job, 8, 0, wrong ? nullptr : &memory)));
        EXPECT(fails(farput_team_split(pe.job, pe.world, wrong ? -1 : 0, 1, 2, &team)));
        EXPECT(fails(farput_free(pe.job, wrong ? &local : values)));
        int* other = pe.zeroed<int>();
        EXPECT(farput_free(pe.job, wrong ? other : values) == FARPUT_ERROR_MISMATCH);
        values[0] = 1;
        OK(farput_reduce(pe.context, pe.world, values, values, 1, FARPUT_INT32, FARPUT_SUM));
        EXPECT(values[0] == 3);
        OK(farput_free(pe.job, values));
    });
}
