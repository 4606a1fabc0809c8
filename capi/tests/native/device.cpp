// Contexts for kernels, with the device header as plain C++.
#include "rig.hpp"

#include <farput/device.hpp>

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

TEST(the_host_does_not_read_a_device_heap_as_a_buffer) {
    const auto body = [](Pe& pe) {
        int* words = pe.zeroed<int>(2);
        void* mapped = words;
        FAILS(farput_put(pe.context, words, words + 1, 4, 0), UNSUPPORTED, "host buffer");
        OK(farput_ptr(pe.job, words, 0, &mapped));
        EXPECT(mapped == nullptr);
    };
    run(1, body, {{"heap", "device"}});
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
