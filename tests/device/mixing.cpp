// One of several files of a program, each built with other macros. It defines a function that takes
// a context, or with -DCALLER only calls it.
#include <farput/device.hpp>

using farput::u64;

void exchange(const farput::Context& pe, u64* words);

#ifdef CALLER
void call(const farput::Context& pe) { exchange(pe, nullptr); }
#else
void exchange(const farput::Context& pe, u64* words) {
    pe.p(words, pe.g(words, 0).value + pe.fetch_add(words, 1, 0).value, 0);
    pe.get(words, words + 8, 64, 0);
    pe.put_signal(words, words + 8, 64, words + 16, farput::SignalOp::Add, 1, 0);
    pe.fence();
    pe.quiet();
    pe.wait_until(words, farput::Compare::Ge, 1);
    farput::Team(pe).barrier();
    farput::Team(pe).reduce(words, words, 8, farput::Reduction::Sum);
}
#endif
