// All of one PE's calls except the collectives. Include `farput/device.hpp`.
#pragma once

#include "detail/await.hpp"
#include "detail/strided.hpp"
#include "paths.hpp"

namespace farput {

// The version of the structures that this header shares with the host library.
constexpr u64 LAYOUT_VERSION = detail::LAYOUT_VERSION;

// One PE's handle, as the host's `Device::handle` gives it. All threads of any number of kernels
// may use it at once. `Path` is one of paths.hpp. Every path takes the same handle.
//
// A call with a bad argument does nothing, and stops the context. Every later fence, quiet, signal
// and wait then fails, for all threads that have synchronised with the one that made the bad call.
template <class Path> class BasicContext {
  public:
    FARPUT_DEVICE int pe() const { return static_cast<int>(handle_.pe); }
    FARPUT_DEVICE int size() const { return static_cast<int>(handle_.size); }

    // Returns a copy of the context whose waits time out after this many nanoseconds.
    FARPUT_DEVICE BasicContext within(u64 nanoseconds) const {
        BasicContext limited = *this;
        limited.handle_.timeout_ns = nanoseconds;
        return limited;
    }

    // Returns a copy of the context whose fence and quiet cover farput's own operations but not the
    // kernel's plain stores. That saves a system-scope fence.
    FARPUT_DEVICE BasicContext no_store() const {
        BasicContext faster = *this;
        faster.handle_.options |= detail::FLAG_NO_STORE;
        return faster;
    }

    // Returns an independent context: its fence and quiet cover only operations on contexts with
    // this `number`, which may be any value. It uses a single ring, so its fence never waits. A
    // quiet on the kernel's original context covers all of them.
    FARPUT_DEVICE BasicContext context(u32 number) const {
        BasicContext own = *this;
        const u32 rings = handle_.options >> detail::RINGS_SHIFT & 0xff;
        const u32 ring = rings <= 1 ? 0 : number % rings;
        own.handle_.options &= ((1U << detail::ONLY_RING_SHIFT) - 1) & ~detail::FLAG_ORDERED;
        own.handle_.atomic_pes =
            detail::has(handle_, detail::FLAG_NO_ATOMICS) ? 0 : handle_.spaced_pes;
        own.handle_.options |= (ring + 1) << detail::ONLY_RING_SHIFT;
        return own;
    }

    // Like `context`, but ordered: each signal and atomic is delivered after all earlier puts and
    // atomics with this `number` to the same PE. That covers this thread's operations, and those of
    // threads that it has synchronised with.
    FARPUT_DEVICE BasicContext channel(u32 number) const {
        BasicContext ordered = context(number);
        ordered.handle_.options |= detail::FLAG_ORDERED;
        ordered.handle_.atomic_pes = 0;
        return ordered;
    }

    // Where this GPU can load and store `pe`'s part of a symmetric object, or null if it cannot.
    // Fence, quiet and a channel's signals cover such stores. Use no atomic through it.
    template <class T> FARPUT_DEVICE T* ptr(T* address, int pe) const {
        if (detail::is_direct_scalar<Path>(handle_, address, 1, pe)) {
            return reinterpret_cast<T*>(detail::peer_address(handle_, address, pe));
        }
        return usable() && detail::is_pe(handle_, pe)
                   ? reinterpret_cast<T*>(
                         detail::pointer_out_of_line(state(), detail::address_of(address), pe))
                   : nullptr;
    }

    // Writes one value of 1, 2, 4 or 8 bytes, all at once. It may not have arrived on return.
    template <class T> FARPUT_DEVICE Status p(T* to, detail::Same<T> value, int pe) const {
        return detail::store<Path, sizeof(T)>(handle_, to, detail::to_word(value), pe);
    }

    // Reads one value.
    template <class T> FARPUT_DEVICE Result<T> g(const T* from, int pe) const {
        return detail::from_word<T>(detail::load<Path, sizeof(T)>(handle_, from, pe));
    }

    // Copies bytes to `pe`. `from` is any memory that the group can read, and may be reused on
    // return. `group` is `Thread{}`, `Warp{}` or `Block{}`: all its threads make the same call.
    template <class Group = Thread>
    FARPUT_DEVICE Status put(void* to, const void* from, u64 bytes, int pe,
                             Group group = {}) const {
        return detail::transfer<Path>(handle_, group, detail::OP_PUT, detail::CALL_BLOCKS, to, from,
                                      bytes, pe);
    }

    // Like `put`, but `from` must not be changed until a quiet.
    template <class Group = Thread>
    FARPUT_DEVICE Status put_nbi(void* to, const void* from, u64 bytes, int pe,
                                 Group group = {}) const {
        return detail::transfer<Path>(handle_, group, detail::OP_PUT, 0, to, from, bytes, pe);
    }

    // Copies bytes from `pe` into any memory that the group can write.
    template <class Group = Thread>
    FARPUT_DEVICE Status get(void* into, const void* from, u64 bytes, int pe,
                             Group group = {}) const {
        return detail::transfer<Path>(handle_, group, detail::OP_GET, detail::CALL_BLOCKS, from,
                                      into, bytes, pe);
    }

    // Like `get`, but `into` is valid only after a quiet.
    template <class Group = Thread>
    FARPUT_DEVICE Status get_nbi(void* into, const void* from, u64 bytes, int pe,
                                 Group group = {}) const {
        return detail::transfer<Path>(handle_, group, detail::OP_GET, 0, from, into, bytes, pe);
    }

    // A put, and then an update of the 8-byte `signal` on the same PE. Whoever sees the update
    // sees the data.
    template <class S, class Group = Thread>
    FARPUT_DEVICE Status put_signal(void* to, const void* from, u64 bytes, S* signal, SignalOp op,
                                    u64 value, int pe, Group group = {}) const {
        return detail::transfer<Path, true>(handle_, group, opcode_of<S>(op), detail::CALL_BLOCKS,
                                            to, from, bytes, pe, signal, value);
    }

    // Like `put_signal`, but `from` must not be changed until a quiet.
    template <class S, class Group = Thread>
    FARPUT_DEVICE Status put_signal_nbi(void* to, const void* from, u64 bytes, S* signal,
                                        SignalOp op, u64 value, int pe, Group group = {}) const {
        return detail::transfer<Path, true>(handle_, group, opcode_of<S>(op), 0, to, from, bytes,
                                            pe, signal, value);
    }

    // Updates a signal without a put. It follows earlier puts only on a channel or after a fence.
    template <class S>
    FARPUT_DEVICE Status signal(S* signal, SignalOp op, u64 value, int pe) const {
        const bool adds = opcode_of<S>(op) == detail::OP_PUT_SIGNAL_ADD;
        return detail::signal<Path>(handle_, signal, adds, value, pe);
    }

    // Strided `put` and `get`: they copy `count` elements, with strides counted in elements.
    template <class T, class Group = Thread>
    FARPUT_DEVICE Status iput(T* to, const T* from, u64 to_stride, u64 from_stride, u64 count,
                              int pe, Group group = {}) const {
        return detail::strided<Path, false, T>(handle_, group, to, to_stride, from, from_stride,
                                               count, pe);
    }
    template <class T, class Group = Thread>
    FARPUT_DEVICE Status iget(T* into, const T* from, u64 into_stride, u64 from_stride, u64 count,
                              int pe, Group group = {}) const {
        return detail::strided<Path, true, T>(handle_, group, from, from_stride, into, into_stride,
                                              count, pe);
    }

    // Atomics on 4 or 8 bytes that may finish as late as the next quiet.
    template <class T> FARPUT_DEVICE Status atomic_set(T* on, detail::Same<T> value, int pe) const {
        return atomic<detail::ATOMIC_SWAP, false>(on, value, pe).status;
    }
    template <class T> FARPUT_DEVICE Status atomic_add(T* on, detail::Same<T> value, int pe) const {
        return atomic<ADD<T>, false>(on, value, pe).status;
    }
    template <class T> FARPUT_DEVICE Status atomic_inc(T* on, int pe) const {
        return atomic_add(on, 1, pe);
    }
    template <class T> FARPUT_DEVICE Status atomic_and(T* on, detail::Same<T> value, int pe) const {
        return atomic<detail::ATOMIC_AND, false>(on, value, pe).status;
    }
    template <class T> FARPUT_DEVICE Status atomic_or(T* on, detail::Same<T> value, int pe) const {
        return atomic<detail::ATOMIC_OR, false>(on, value, pe).status;
    }
    template <class T> FARPUT_DEVICE Status atomic_xor(T* on, detail::Same<T> value, int pe) const {
        return atomic<detail::ATOMIC_XOR, false>(on, value, pe).status;
    }

    // Atomics that return the old value.
    template <class T> FARPUT_DEVICE Result<T> fetch(const T* on, int pe) const {
        return atomic<detail::ATOMIC_FETCH, true>(on, T{}, pe);
    }
    template <class T> FARPUT_DEVICE Result<T> swap(T* on, detail::Same<T> value, int pe) const {
        return atomic<detail::ATOMIC_SWAP, true>(on, value, pe);
    }
    template <class T>
    FARPUT_DEVICE Result<T> fetch_add(T* on, detail::Same<T> value, int pe) const {
        return atomic<ADD<T>, true>(on, value, pe);
    }
    template <class T> FARPUT_DEVICE Result<T> fetch_inc(T* on, int pe) const {
        return fetch_add(on, 1, pe);
    }
    template <class T>
    FARPUT_DEVICE Result<T> fetch_and(T* on, detail::Same<T> value, int pe) const {
        return atomic<detail::ATOMIC_AND, true>(on, value, pe);
    }
    template <class T>
    FARPUT_DEVICE Result<T> fetch_or(T* on, detail::Same<T> value, int pe) const {
        return atomic<detail::ATOMIC_OR, true>(on, value, pe);
    }
    template <class T>
    FARPUT_DEVICE Result<T> fetch_xor(T* on, detail::Same<T> value, int pe) const {
        return atomic<detail::ATOMIC_XOR, true>(on, value, pe);
    }
    template <class T>
    FARPUT_DEVICE Result<T> compare_swap(T* on, detail::Same<T> expected, detail::Same<T> value,
                                         int pe) const {
        return atomic<detail::ATOMIC_COMPARE_SWAP, true>(on, value, pe, expected);
    }

    // Delivers earlier puts and atomics to each PE before later ones to that same PE. It covers
    // this thread's, and those of threads that it has synchronised with.
    FARPUT_DEVICE Status fence() const { return detail::fence<Path>(handle_); }

    // Waits until the operations that `fence` covers, and gets too, are complete and visible to
    // every PE.
    FARPUT_DEVICE Status quiet() const { return detail::quiet<Path>(handle_); }

    // Like `quiet`, for operations on `pe` only. No other PE can delay it or make it fail.
    FARPUT_DEVICE Status quiet(int pe) const { return detail::quiet<Path>(handle_, pe); }

    // One fence or quiet for all the threads of a group.
    template <class Group, class = decltype(Group{}.rank())>
    FARPUT_DEVICE Status fence(Group group) const {
        return detail::lead(group, [&] { return fence(); });
    }
    template <class Group, class = decltype(Group{}.rank())>
    FARPUT_DEVICE Status quiet(Group group) const {
        return detail::lead(group, [&] { return quiet(); });
    }

    // Waits until this PE's `variable` satisfies the comparison with `value`, and returns the value
    // that it saw. Data put before a signal is visible afterwards.
    template <class T>
    FARPUT_DEVICE Result<T> wait_until(const T* variable, Compare compare,
                                       detail::Same<T> value) const {
        detail::Set<Path, T, T> set{handle_, variable, 1, compare, value, nullptr, 0};
        const Result<bool> outcome = set.template run<true>([&](detail::Subject& subject) {
            const bool ready = set.is_ready(0, subject);
            set.found = subject.seen;
            return ready;
        });
        return {detail::from_bits<T>(set.found), outcome.status};
    }

    // Tests the comparison once, without waiting. It does not check for failed PEs.
    template <class T>
    FARPUT_DEVICE Result<bool> test(const T* variable, Compare compare,
                                    detail::Same<T> value) const {
        return test_all(variable, 1, compare, value);
    }

    // Wait for, or test, all of `count` variables. `values` is a single value, or a pointer to one
    // for each variable. A variable is skipped if its entry in `excluded` is not 0. If all are
    // skipped, these return at once.
    template <class T, class Values>
    FARPUT_DEVICE Status wait_until_all(const T* variables, u64 count, Compare compare,
                                        Values values, const int* excluded = nullptr) const {
        return all<true>(detail::Set<Path, T, Values>{handle_, variables, count, compare, values,
                                                      excluded, 0})
            .status;
    }
    template <class T, class Values>
    FARPUT_DEVICE Result<bool> test_all(const T* variables, u64 count, Compare compare,
                                        Values values, const int* excluded = nullptr) const {
        return all<false>(
            detail::Set<Path, T, Values>{handle_, variables, count, compare, values, excluded, 0});
    }

    // These give the index of one that is ready, or `NO_INDEX`. Repeated calls starve no variable.
    template <class T, class Values>
    FARPUT_DEVICE Result<u64> wait_until_any(const T* variables, u64 count, Compare compare,
                                             Values values, const int* excluded = nullptr) const {
        return any<true>(detail::Set<Path, T, Values>{handle_, variables, count, compare, values,
                                                      excluded, NO_INDEX});
    }
    template <class T, class Values>
    FARPUT_DEVICE Result<u64> test_any(const T* variables, u64 count, Compare compare,
                                       Values values, const int* excluded = nullptr) const {
        return any<false>(detail::Set<Path, T, Values>{handle_, variables, count, compare, values,
                                                       excluded, NO_INDEX});
    }

    // These give how many are ready, and write their `indices`, which has room for `count`.
    template <class T, class Index, class Values>
    FARPUT_DEVICE Result<u64> wait_until_some(const T* variables, u64 count, Index* indices,
                                              Compare compare, Values values,
                                              const int* excluded = nullptr) const {
        return some<true>(
            detail::Set<Path, T, Values>{handle_, variables, count, compare, values, excluded, 0},
            indices);
    }
    template <class T, class Index, class Values>
    FARPUT_DEVICE Result<u64> test_some(const T* variables, u64 count, Index* indices,
                                        Compare compare, Values values,
                                        const int* excluded = nullptr) const {
        return some<false>(
            detail::Set<Path, T, Values>{handle_, variables, count, compare, values, excluded, 0},
            indices);
    }

    // The PE that failed last, or -1 if none has.
    FARPUT_DEVICE int failed_pe() const {
        return usable() ? detail::newest_failure(detail::caller_of(handle_)) : -1;
    }

    // `Ok` if `pe` can be reached, and otherwise `PeerFailed` or `PeerFinished`.
    FARPUT_DEVICE Status peer_status(int pe) const {
        const Status checked = detail::check<Path>(handle_, nullptr, 0, 1, pe);
        return checked == Status::Ok ? detail::ask_about_pe<typename Path::Wire>(
                                           detail::producer_of(detail::caller_of(handle_)), pe)
                                           .status
                                     : checked;
    }

    // Until it is acknowledged, a PE's failure ends every wait and quiet on this context.
    // Afterwards only operations on that PE fail, and the quiet that follows them. This
    // acknowledges, for all threads, the failures that a wait or quiet has met so far, and the
    // commands lost with them. A direct store to a failed PE reports no error, but `quiet(pe)`
    // does.
    FARPUT_DEVICE void acknowledge_failures() const {
        if (usable()) {
            detail::acknowledge_failures<Path>(detail::caller_of(handle_));
        }
    }

    // For farput's other headers.
    FARPUT_DEVICE const detail::Handle& detail_handle() const { return handle_; }

  private:
    template <class T>
    static constexpr u64 ADD = detail::IS_FLOAT<T> ? detail::ATOMIC_FLOAT_ADD : detail::ATOMIC_ADD;

    FARPUT_DEVICE bool usable() const { return detail::accepts<Path>(handle_); }

    FARPUT_DEVICE detail::ContextState* state() const {
        return detail::at<detail::ContextState>(handle_.state);
    }

    template <class S> static FARPUT_DEVICE u32 opcode_of(SignalOp op) {
        static_assert(sizeof(S) == 8, "a signal has 8 bytes");
        return op == SignalOp::Set ? detail::OP_PUT_SIGNAL_SET : detail::OP_PUT_SIGNAL_ADD;
    }

    template <bool Waits, class Set> static FARPUT_DEVICE Result<bool> all(Set set) {
        return set.template run<Waits>([&](detail::Subject& subject) { return set.all(subject); });
    }

    template <bool Waits, class Set> static FARPUT_DEVICE Result<u64> any(Set set) {
        const Result<bool> outcome =
            set.template run<Waits>([&](detail::Subject& subject) { return set.any(subject); });
        return {set.found, outcome.status};
    }

    template <bool Waits, class Set, class Index>
    static FARPUT_DEVICE Result<u64> some(Set set, Index* indices) {
        const Result<bool> outcome = set.template run<Waits>(
            [&](detail::Subject& subject) { return set.some(subject, indices); });
        return {set.found, outcome.status};
    }

    template <u64 Op, bool Fetches, class T>
    FARPUT_DEVICE Result<T> atomic(const T* on, detail::Same<T> operand, int pe,
                                   detail::Same<T> comparand = {}) const {
        static_assert(sizeof(T) == 4 || sizeof(T) == 8, "an atomic has 4 or 8 bytes");
        using Word = detail::Unsigned<sizeof(T)>;
        return detail::from_word<T>(detail::atomic<Path, Op, Fetches>(
            handle_, on, static_cast<Word>(detail::to_word(operand)),
            static_cast<Word>(detail::to_word(comparand)), pe));
    }

    detail::Handle handle_;
    // Every version's handle has 256 bytes.
    [[maybe_unused]] u64 padding_[32 - sizeof(detail::Handle) / 8];
};

// The context that chooses its path for each call.
using Context = BasicContext<DefaultPath>;

} // namespace farput
