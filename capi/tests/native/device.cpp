// Contexts for kernels, with the device header as plain C++.
#include "rig.hpp"

#include <farput/device.hpp>

#include <string>

struct Device {
    explicit Device(const Pe& pe) {
        OK(farput_device_open(pe.job, &device));
        OK(farput_device_handle(device, &kernel, sizeof kernel));
    }

    template <class T> T* address(T* object) const {
        OK(farput_device_address(device, object, &object));
        return object;
    }

    farput_device* device = nullptr;
    farput::Context kernel{};
};

TEST(kernels_reach_peers_on_both_heaps) {
    for (const char* heap : {"host", "device"}) {
        const auto body = [](Pe& pe) {
            int* inbox = pe.zeroed<int>(2);
            const Device on(pe);
            int received = 0;
            EXPECT(on.kernel.pe() == pe.rank && on.kernel.size() == 3);
            on.kernel.p(on.address(inbox + 1), 40 + pe.rank, pe.next);
            OK(farput_device_quiet(on.device));
            OK(farput_barrier_all(pe.context));
            OK(farput_get(pe.context, &received, inbox + 1, sizeof received, pe.rank));
            EXPECT(received == 40 + pe.previous);
            // The job closes the others.
            OK(farput_device_close(pe.job, pe.rank == 0 ? on.device : nullptr));
        };
        run(3, body, {{"heap", heap}});
    }
}

TEST(the_heap_can_be_the_local_side) {
    for (const std::string heap : {"host", "device"}) {
        const auto body = [&](Pe& pe) {
            int *words = pe.zeroed<int>(4), seen[4] = {};
            auto* signal = pe.zeroed<uint64_t>();
            const int mine = pe.rank + 1, theirs = pe.next + 1;
            OK(farput_put(pe.context, words, &mine, 4, pe.rank));
            OK(farput_barrier_all(pe.context));
            OK(farput_get(pe.context, words + 1, words, 4, pe.next));
            OK(farput_put(pe.context, words + 2, words + 1, 4, pe.next));
            OK(farput_fence(pe.context));
            OK(farput_put_signal(pe.context, words + 3, words, 4, signal, FARPUT_SIGNAL_ADD, 1,
                                 pe.next));
            OK(farput_wait_until(pe.context, signal, FARPUT_EQ, 1, nullptr));
            OK(farput_get(pe.context, seen, words, sizeof seen, pe.rank));
            EXPECT(seen[0] == mine && seen[1] == theirs && seen[2] == mine && seen[3] == theirs);
            void* mapped = nullptr;
            OK(farput_ptr(pe.job, words, pe.rank, &mapped));
            EXPECT(mapped == (heap == "host" ? words : nullptr));
        };
        run(2, body, {{"heap", heap.c_str()}});
    }
}

TEST(a_kernels_misuse_reaches_the_host) {
    run(1, [](Pe& pe) {
        int *word = pe.zeroed<int>(), local = 0;
        Device on(pe);
        FAILS(farput_device_handle(on.device, &on.kernel, 8), INVALID, "has 256 bytes");
        int* address = word;
        FAILS(farput_device_address(on.device, &local, &address), INVALID, "symmetric heap");
        EXPECT(address == nullptr);
        OK(farput_device_check(on.device));
        on.kernel.p(on.address(word), 1, 5);
        FAILS(farput_device_check(on.device), INVALID, "no PE 5");
        FAILS(farput_device_close(pe.job, on.device), INVALID, "no PE 5");
        FAILS(farput_device_close(pe.job, on.device), INVALID, "closed already");
    });
}

TEST(kernels_reduce_over_a_team) {
    run(3, [](Pe& pe) {
        int* sum = pe.zeroed<int>();
        const Device on(pe);
        farput_team* ends = nullptr;
        OK(farput_team_split(pe.job, pe.world, 0, 2, 2, &ends));
        if (ends != nullptr) {
            farput::TeamId id{};
            FAILS(farput_device_team(on.device, ends, &id, 8), INVALID, "farput::TeamId");
            OK(farput_device_team(on.device, ends, &id, sizeof id));
            *sum = 10 + pe.rank;
            farput::Team(on.kernel, id).reduce(on.address(sum), sum, 1, farput::Reduction::Sum);
            OK(farput_device_quiet(on.device));
            EXPECT(*sum == 22);
        }
    });
}

TEST(the_host_sees_what_a_kernel_waits_for) {
    run(1, [](Pe& pe) {
        auto* flag = pe.zeroed<uint64_t>();
        const Device on(pe);
        farput_wait wait{};
        size_t count = 9;
        OK(farput_device_waits(on.device, nullptr, 0, &count));
        EXPECT(count == 0);
        std::thread kernel([&] { on.kernel.wait_until(on.address(flag), farput::Compare::Eq, 5); });
        while (count == 0) {
            std::this_thread::yield();
            OK(farput_device_waits(on.device, &wait, 1, &count));
        }
        EXPECT(wait.end == FARPUT_OK && wait.waited_ns > 0 && std::strstr(wait.text, "Eq 0x5"));
        OK(farput_atomic64(pe.context, flag, FARPUT_ATOMIC_SET, 5, nullptr, 0));
        kernel.join();

        on.kernel.within(1000).wait_until(on.address(flag), farput::Compare::Eq, 6);
        FAILS(farput_device_check(on.device), TIMEOUT, "variable");
        OK(farput_device_waits(on.device, &wait, 1, &count));
        EXPECT(count == 1 && wait.end == FARPUT_ERROR_TIMEOUT && std::strstr(wait.text, "Eq 0x6"));
    });
}

// tests/device/c_api.cu runs these calls on a GPU.
TEST(a_binding_learns_sizes_and_addresses_and_why_it_has_no_stream) {
    EXPECT(farput_device_handle_size() == sizeof(farput::Context));
    EXPECT(farput_device_team_id_size() == sizeof(farput::TeamId));
    EXPECT(farput_communicator_handle_size() == sizeof(farput::detail::CommunicatorHandle));
    const auto body = [](Pe& pe) {
        int* word = pe.zeroed<int>();
        const Device on(pe);
        void* peers = nullptr;
        OK(farput_peer_address(pe.job, word, pe.next, &peers));
        EXPECT(peers == on.kernel.ptr(word, pe.next) && peers != word && peers != nullptr);
        FAILS(farput_stream_quiet(on.device, nullptr), INVALID, "farput_device_load_kernels");
        FAILS(farput_device_load_kernels(on.device), UNSUPPORTED, "GPU");
        farput_communicator* all = nullptr;
        FAILS(farput_communicator_open(pe.job, pe.world, nullptr, 0, 0, 0, &all), UNSUPPORTED,
              "GPU");
        FAILS(farput_communicator_barrier(all, nullptr), INVALID, "`communicator` is NULL");
        EXPECT(farput_communicator_rank(all) == -1);
    };
    run(2, body, {{"heap", "device"}});
}
