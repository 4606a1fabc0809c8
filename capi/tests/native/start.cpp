// Starting, settings and ending.
#include "rig.hpp"

#include <pthread.h>

#include <string>

// Proves that the PEs reach each other, and ends the job.
static void greet(farput_job* job, int rank, int size) {
    const Pe pe(job);
    EXPECT(pe.rank == rank && pe.size == size);
    int* inbox = pe.zeroed<int>();
    OK(farput_put(pe.context, inbox, &rank, sizeof rank, pe.next));
    OK(farput_barrier_all(pe.context));
    EXPECT(*inbox == pe.previous);
    OK(farput_finish(job));
}

TEST(the_header_and_the_library_have_one_version) {
    EXPECT(farput_version() == std::to_string(FARPUT_VERSION_MAJOR) + "." +
                                   std::to_string(FARPUT_VERSION_MINOR) + "." +
                                   std::to_string(FARPUT_VERSION_PATCH));
}

TEST(a_thread_holds_two_jobs) {
    farput_job *one = nullptr, *other = nullptr;
    OK(farput_start(nullptr, 0, &one));
    OK(farput_start(nullptr, 0, &other));
    const int* word = Pe(one).zeroed<int>();
    int value = 0;
    FAILS(farput_get(farput_job_context(other), &value, word, sizeof value, 0), INVALID, "`from`");
    FAILS(farput_barrier(farput_job_context(other), farput_team_world(one)), INVALID, "team");
    greet(one, 0, 1);
    greet(other, 0, 1);
}

TEST(pes_meet_by_an_id) {
    const Settings settings = usual();
    farput_id id;
    OK(farput_id_local(&id));
    on_threads(3, [&](int rank) {
        farput_job* job = nullptr;
        OK(farput_start_with_id(settings.data(), settings.size(), &id, rank, 3, &job));
        greet(job, rank, 3);
    });
    farput_job* job = nullptr;
    FAILS(farput_start_with_id(nullptr, 0, &id, -1, 3, &job), INVALID, "`rank` is -1");
    id.bytes[20] ^= 1;
    FAILS(farput_start_with_id(nullptr, 0, &id, 0, 3, &job), START, "not a unique id");
}

TEST(pes_meet_by_the_callers_all_gather) {
    static pthread_barrier_t gate;
    static const void* parts[3];
    const auto all_gather = [](void* rank, const void* mine, void* all, size_t bytes) {
        parts[*static_cast<int*>(rank)] = mine;
        pthread_barrier_wait(&gate);
        for (size_t from = 0; from < 3; ++from) {
            std::memcpy(static_cast<char*>(all) + from * bytes, parts[from], bytes);
        }
        pthread_barrier_wait(&gate);
        return 0;
    };
    const Settings settings = usual();
    pthread_barrier_init(&gate, nullptr, 3);
    on_threads(3, [&](int rank) {
        farput_job* job = nullptr;
        OK(farput_start_with_bootstrap(settings.data(), settings.size(), all_gather, &rank, rank, 3,
                                       &job));
        greet(job, rank, 3);
    });

    farput_job* job = nullptr;
    const auto broken = [](void*, const void*, void*, size_t) { return 77; };
    FAILS(farput_start_with_bootstrap(nullptr, 0, broken, nullptr, 0, 2, &job), SYSTEM, "77");
    FAILS(farput_start_with_bootstrap(nullptr, 0, broken, nullptr, 2, 2, &job), INVALID, "no PE 2");
    EXPECT(job == nullptr);
}

TEST(a_setting_may_be_typed_loosely) {
    for (const char* name : {"FARPUT_HEAP_SIZE", "heap-size", " Heap Size ", "heapSize"}) {
        const farput_setting setting = {name, "64 kib"};
        farput_job* job = nullptr;
        void* memory = nullptr;
        OK(farput_start(&setting, 1, &job));
        FAILS(farput_alloc(job, 65537, 0, &memory), LIMIT, "FARPUT_HEAP_SIZE");
        OK(farput_alloc(job, 65536, 0, &memory));
        OK(farput_finish(job));
    }
}

TEST(a_wrong_setting_is_named) {
    const auto start = [](farput_setting setting) {
        farput_job* job = nullptr;
        return farput_start(&setting, 1, &job);
    };
    FAILS(start({"heap_sise", "1M"}), INVALID, "did you mean FARPUT_HEAP_SIZE");
    FAILS(start({"colour", "red"}), INVALID, "\"colour\" is not a setting");
    FAILS(start({"heap_size", "lots"}), INVALID, "FARPUT_HEAP_SIZE=\"lots\"");
    FAILS(start({"platform", "tpu"}), INVALID, "use gpu or cpu");
    FAILS(start({"heap_size", nullptr}), INVALID, "`value` is NULL");
    farput_job* job = nullptr;
    FAILS(farput_start(nullptr, 1, &job), INVALID, "`settings` is NULL");
    FAILS(farput_start(nullptr, 0, nullptr), INVALID, "farput_start: `job` is NULL");
}

TEST(a_seat_that_fails_to_start_holds_up_no_one) {
    farput_seats* seats = nullptr;
    FAILS(farput_seats_new(0, &seats), INVALID, "from 1 to");
    OK(farput_seats_new(2, &seats));
    const farput_setting wrong = {"colour", "red"};
    farput_job* job = nullptr;
    FAILS(farput_start_in_seat(&wrong, 1, seats, 1, &job), INVALID, "colour");
    FAILS(farput_start_in_seat(nullptr, 0, seats, 1, &job), INVALID, "seat 1 is taken");
    FAILS(farput_start_in_seat(nullptr, 0, seats, 2, &job), INVALID, "no PE 2");
    FAILS(farput_start_in_seat(nullptr, 0, seats, 0, &job), PEER_FAILED, "PE 1");
    farput_seats_free(seats);
}

TEST(survivors_learn_who_failed_and_go_on) {
    run(3, [](Pe& pe) {
        auto* flag = pe.zeroed<uint64_t>(2);
        if (pe.rank == 2) {
            OK(farput_wait_until(pe.context, flag + 1, FARPUT_EQ, 2, nullptr));
            farput_fail(pe.job);
            pe.job = nullptr;
            return;
        }
        OK(farput_atomic64(pe.context, flag + 1, FARPUT_ATOMIC_ADD, 1, nullptr, 2));
        FAILS(farput_wait_until(pe.context, flag, FARPUT_EQ, 9, nullptr), PEER_FAILED, "PE 2");
        EXPECT(farput_error_loss() == FARPUT_LOST_PEER && farput_error_pe() == 2);
        FAILS(farput_check_peer(pe.job, 2), PEER_FAILED, "PE 2");
        OK(farput_check_peer(pe.job, 1 - pe.rank));
        OK(farput_acknowledge_failure(pe.job, 2));
        OK(farput_atomic64(pe.context, flag, FARPUT_ATOMIC_SET, 1, nullptr, 1 - pe.rank));
        OK(farput_wait_until(pe.context, flag, FARPUT_EQ, 1, nullptr));
        FAILS(farput_finish(pe.job), PEER_FAILED, "PE 2");
        pe.job = nullptr;
    });
}

TEST(a_barrier_that_timed_out_is_resumed) {
    run(3, [](Pe& pe) {
        auto* flag = pe.zeroed<uint64_t>();
        farput_context* hasty = nullptr;
        OK(farput_context_open(pe.job, 1000000, &hasty));
        if (pe.rank == 0) {
            FAILS(farput_barrier_all(hasty), TIMEOUT, "to join a barrier");
            EXPECT(farput_error_loss() == FARPUT_LOST_CALL);
            OK(farput_atomic64(hasty, flag, FARPUT_ATOMIC_SET, 1, nullptr, 2));
        } else if (pe.rank == 2) {
            OK(farput_wait_until(pe.context, flag, FARPUT_EQ, 1, nullptr));
        }
        OK(farput_barrier_all(pe.context));
    });
}

TEST(a_wait_for_what_can_no_longer_happen_names_the_pe) {
    run(2, [](Pe& pe) {
        auto* flag = pe.zeroed<uint64_t>(2);
        farput_team* team = nullptr;
        OK(farput_team_split(pe.job, pe.world, 0, 1, 2, &team));
        if (pe.rank == 1) {
            OK(farput_team_free(pe.job, team));
            OK(farput_wait_until(pe.context, flag, FARPUT_EQ, 1, nullptr));
            return;
        }
        FAILS(farput_barrier(pe.context, team), PEER_FINISHED, "PE 1 has destroyed this team");
        EXPECT(farput_error_loss() == FARPUT_LOST_TEAM && farput_error_pe() == 1);
        OK(farput_atomic64(pe.context, flag, FARPUT_ATOMIC_SET, 1, nullptr, 1));
        FAILS(farput_barrier_all(pe.context), PEER_FINISHED, "PE 1");
        FAILS(farput_wait_until(pe.context, flag + 1, FARPUT_EQ, 1, nullptr), PEER_FINISHED,
              "PE 1");
    });
}

TEST(survivors_shrink_the_job) {
    run(4, [](Pe& pe) {
        farput_job *old = pe.job, *shrunk = pe.job;
        pe.job = nullptr;
        if (pe.rank == 0) {
            return farput_fail(old);
        }
        const int dead = 0, negative = -1, two[] = {0, 3};
        if (pe.rank == 1) {
            FAILS(farput_shrink(old, &negative, 1, &shrunk, nullptr), INVALID, "`left_out` is -1");
        } else {
            FAILS(farput_shrink(old, &dead, 1, &shrunk, nullptr), MISMATCH, "failed on PE 1");
        }
        EXPECT(shrunk == nullptr);
        FAILS(farput_shrink(old, two, pe.rank == 1 ? 2 : 1, &shrunk, nullptr), MISMATCH,
              "leave out different PEs");
        FAILS(farput_barrier_all(pe.context), PEER_FAILED, "PE 0");
        std::vector<int> ranks(4, 9);
        OK(farput_shrink(old, nullptr, 0, &shrunk, ranks.data()));
        EXPECT(ranks == std::vector<int>({-1, 0, 1, 2}));
        farput_fail(old);
        greet(shrunk, pe.rank - 1, 3);
    });
}
