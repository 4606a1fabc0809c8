// A job with a host heap and a device heap, whichever of them is the main one.
#include "rig.hpp"

#include <farput/device.hpp>

static void on_both_orders(const std::function<void(Pe&, farput_heap_kind)>& body) {
    run(2, [&](Pe& pe) { body(pe, FARPUT_HEAP_DEVICE); }, {{"heap", "host"}});
    run(2, [&](Pe& pe) { body(pe, FARPUT_HEAP_HOST); }, {{"heap", "device"}});
}

TEST(the_second_heap_is_made_by_its_first_allocation) {
    on_both_orders([](Pe& pe, farput_heap_kind second) {
        size_t size = 1, used = 1;
        OK(farput_heap_usage_in(pe.job, second, &size, &used, nullptr));
        EXPECT(size == 0 && used == 0);
        char* bytes = nullptr;
        OK(farput_alloc_in(pe.job, second, 1000, 256, &bytes));
        OK(farput_heap_usage_in(pe.job, second, &size, &used, nullptr));
        EXPECT(size == 1 << 20 && used >= 1000);
        OK(farput_heap_usage(pe.job, nullptr, &used, nullptr));
        EXPECT(used == 0);
        void* mapped = nullptr;
        OK(farput_ptr(pe.job, bytes, pe.rank, &mapped));
        EXPECT(mapped == (second == FARPUT_HEAP_HOST ? bytes : nullptr));
        FAILS(farput_put(pe.context, bytes + 1, bytes, size, pe.next), INVALID, "`to`");
        OK(farput_free(pe.job, bytes));
        OK(farput_heap_usage_in(pe.job, second, nullptr, &used, nullptr));
        EXPECT(used == 0);
    });
}

TEST(every_kind_of_call_reaches_the_second_heap) {
    on_both_orders([](Pe& pe, farput_heap_kind second) {
        uint64_t *first = pe.zeroed<uint64_t>(2), *words = nullptr, old = 1, seen[4] = {};
        OK(farput_alloc_zeroed_in(pe.job, second, sizeof seen, &words));
        const uint64_t mine = 10 + pe.rank, theirs = 10 + pe.next;
        OK(farput_put(pe.context, first, &mine, 8, pe.rank));
        OK(farput_quiet(pe.context));
        OK(farput_put_signal(pe.context, words, first, 8, words + 1, FARPUT_SIGNAL_SET, 1,
                             pe.next));
        OK(farput_wait_until(pe.context, words + 1, FARPUT_EQ, 1, nullptr));
        OK(farput_atomic64(pe.context, words + 2, FARPUT_ATOMIC_ADD, mine, &old, pe.next));
        EXPECT(old == 0);
        OK(farput_reduce(pe.context, pe.world, first + 1, words, 1, FARPUT_UINT64, FARPUT_SUM));

        farput_device* device = nullptr;
        farput::Context kernel{};
        uint64_t* last = nullptr;
        OK(farput_device_open(pe.job, &device));
        OK(farput_device_handle(device, &kernel, sizeof kernel));
        OK(farput_device_address(device, words + 3, &last));
        kernel.p(last, mine, pe.next);
        OK(farput_device_quiet(device));
        OK(farput_barrier_all(pe.context));

        OK(farput_get(pe.context, seen, words, sizeof seen, pe.rank));
        EXPECT(seen[0] == theirs && seen[1] == 1 && seen[2] == theirs && seen[3] == theirs);
        OK(farput_get(pe.context, words, first + 1, 8, pe.next));
        OK(farput_get(pe.context, seen, words, 8, pe.rank));
        EXPECT(seen[0] == 21);
    });
}

TEST(pes_that_name_different_heaps_all_get_an_error) {
    on_both_orders([](Pe& pe, farput_heap_kind second) {
        const farput_heap_kind main =
            second == FARPUT_HEAP_HOST ? FARPUT_HEAP_DEVICE : FARPUT_HEAP_HOST;
        void* object = nullptr;
        // Once before the second heap exists, and once after.
        for (int round = 0; round < 2; ++round) {
            EXPECT(farput_alloc_in(pe.job, pe.rank == 0 ? main : second, 8, 0, &object) ==
                   FARPUT_ERROR_MISMATCH);
            EXPECT(object == nullptr);
            OK(farput_alloc_in(pe.job, second, 8, 0, &object));
        }
    });
}
