// What the tests of farput.h share: expectations, and jobs whose PEs are threads.
#pragma once

#include <farput.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

inline void expect(bool holds, const char* what, const char* file, int line) {
    if (!holds) {
        std::fprintf(stderr, "%s:%d: not so: %s\nlast error: %s\n", file, line, what,
                     farput_error_message());
        std::_Exit(1);
    }
}

#define EXPECT(holds) expect(holds, #holds, __FILE__, __LINE__)
#define OK(call) EXPECT((call) == FARPUT_OK)
#define FAILS(call, status, words)                                                                 \
    EXPECT((call) == FARPUT_ERROR_##status && std::strstr(farput_error_message(), words))

using Settings = std::vector<farput_setting>;

inline Settings usual(Settings more = {}) {
    more.insert(more.begin(), {{"heap_size", "1M"}, {"timeout", "60s"}, {"platform", "cpu"}});
    return more;
}

inline void on_threads(int count, const std::function<void(int)>& body) {
    std::vector<std::thread> threads;
    threads.reserve(count);
    for (int rank = 0; rank < count; ++rank) {
        threads.emplace_back(body, rank);
    }
    for (std::thread& thread : threads) {
        thread.join();
    }
}

struct Pe {
    explicit Pe(farput_job* job)
        : job(job), context(farput_job_context(job)), world(farput_team_world(job)),
          rank(farput_rank(job)), size(farput_size(job)), next((rank + 1) % size),
          previous((rank + size - 1) % size) {}

    template <class T> T* zeroed(size_t count = 1) const {
        T* address = nullptr;
        OK(farput_alloc_zeroed(job, count * sizeof(T), &address));
        return address;
    }

    farput_job* job;
    farput_context* context;
    farput_team* world;
    int rank, size, next, previous;
};

// Runs `body` on each PE, and finishes the job unless the body has ended it and cleared `job`.
inline void run(int size, const std::function<void(Pe&)>& body, const Settings& more = {}) {
    const Settings settings = usual(more);
    farput_seats* seats = nullptr;
    OK(farput_seats_new(size, &seats));
    on_threads(size, [&](int rank) {
        farput_job* job = nullptr;
        OK(farput_start_in_seat(settings.data(), settings.size(), seats, rank, &job));
        Pe pe(job);
        EXPECT(pe.rank == rank && pe.size == size && farput_local_rank(job) == rank);
        body(pe);
        OK(farput_finish(pe.job));
    });
    farput_seats_free(seats);
}

struct Case {
    Case(const char* name, void (*body)()) noexcept : name(name), body(body), next(first) {
        first = this;
    }

    static inline const Case* first = nullptr;
    const char* name;
    void (*body)();
    const Case* next;
};

#define TEST(name)                                                                                 \
    static void name();                                                                            \
    static const Case name##_case(#name, name);                                                    \
    static void name()
