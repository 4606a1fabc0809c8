// farput's device API. It compiles with nvcc, NVRTC and hipcc, and as plain C++17 for CPU threads.
//
// A kernel takes a `farput::Context` by value. It needs no relocatable device code, no link step
// and no global symbol. A symmetric object is named by its address in this PE's heap.
//
//     extern "C" __global__ void greet(farput::Context pe, unsigned long long* inbox) {
//         pe.p(inbox, 42, (pe.pe() + 1) % pe.size());
//         pe.quiet();
//     }
//
// Every call returns a status. One that a kernel ignores is not lost: the host's `Device::quiet`
// reports misuse, timeouts and failed PEs.
#pragma once

#include "detail/transfer.hpp"

namespace farput {

// Read as `variable OP value`.
enum class Compare { Eq, Ne, Gt, Ge, Lt, Le };

enum class SignalOp { Set, Add };

// The version of the structures that this header shares with the host library.
constexpr u64 LAYOUT_VERSION = detail::LAYOUT_VERSION;

namespace detail {

// Keeps an argument out of deduction, so that `p(pointer, 1, pe)` works for any pointer.
template <class T> struct Identity { using Type = T; };
template <class T> using Same = typename Identity<T>::Type;

template <class T> constexpr bool IS_FLOAT = static_cast<T>(0.5) != 0;

template <class T> FARPUT_DEVICE u64 to_word(T value) {
    static_assert(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8,
                  "a scalar has 1, 2, 4 or 8 bytes");
    u64 word = 0;
    copy_bits(&word, &value, sizeof value);
    return word;
}

template <class T> FARPUT_DEVICE Result<T> from_word(Result<u64> word) {
    Result<T> result{{}, word.status};
    word.value = word.ok() ? word.value : 0;
    copy_bits(&result.value, &word.value, sizeof(T));
    return result;
}

template <class T> FARPUT_DEVICE bool holds(T variable, Compare compare, T value) {
    switch (compare) {
    case Compare::Eq: return variable == value;
    case Compare::Ne: return variable != value;
    case Compare::Gt: return variable > value;
    case Compare::Ge: return variable >= value;
    case Compare::Lt: return variable < value;
    default: return variable <= value;
    }
}

} // namespace detail

// One PE's handle, as the host's `Device::handle` gives it. All threads of any number of kernels
// may use it at once.
class Context {
  public:
    FARPUT_DEVICE int pe() const { return static_cast<int>(handle_.pe); }
    FARPUT_DEVICE int size() const { return static_cast<int>(handle_.size); }

    // The same context, with each wait limited to this many nanoseconds.
    FARPUT_DEVICE Context within(u64 nanoseconds) const {
        Context limited = *this;
        limited.handle_.timeout_ns = nanoseconds;
        return limited;
    }

    // The same context, with a fence and quiet that cover farput's own operations but not the
    // kernel's plain stores. That saves a system-scope fence.
    FARPUT_DEVICE Context no_store() const {
        Context faster = *this;
        faster.handle_.flags |= detail::FLAG_NO_STORE;
        return faster;
    }

    // Writes one value of 1, 2, 4 or 8 bytes, all at once. It may not have arrived on return.
    template <class T> FARPUT_DEVICE Status p(T* to, detail::Same<T> value, int pe) const {
        const detail::Target target = scalar(to, pe);
        return target.status != Status::Ok
                   ? target.status
                   : detail::store<sizeof(T)>(handle_, target, detail::to_word(value));
    }

    // Reads one value.
    template <class T> FARPUT_DEVICE Result<T> g(const T* from, int pe) const {
        const detail::Target target = scalar(from, pe);
        return target.status != Status::Ok
                   ? Result<T>{{}, target.status}
                   : detail::from_word<T>(detail::load<sizeof(T)>(handle_, target));
    }

    // Copies bytes to `pe`. `from` is any memory that the group can read, and may be reused on
    // return. `group` is `Thread{}`, `Warp{}` or `Block{}`: all its threads make the same call.
    template <class Group = Thread>
    FARPUT_DEVICE Status put(void* to, const void* from, u64 bytes, int pe,
                             Group group = {}) const {
        return detail::transfer<true>(handle_, group, to, from, bytes, pe, {detail::OP_PUT, {}, 0});
    }

    // The same, but `from` must be left alone until a quiet.
    template <class Group = Thread>
    FARPUT_DEVICE Status put_nbi(void* to, const void* from, u64 bytes, int pe,
                                 Group group = {}) const {
        return detail::transfer<false>(handle_, group, to, from, bytes, pe,
                                       {detail::OP_PUT, {}, 0});
    }

    // Copies bytes from `pe` into any memory that the group can write.
    template <class Group = Thread>
    FARPUT_DEVICE Status get(void* into, const void* from, u64 bytes, int pe,
                             Group group = {}) const {
        return detail::transfer<true>(handle_, group, from, into, bytes, pe,
                                      {detail::OP_GET, {}, 0});
    }

    // The same, but `into` is valid only after a quiet.
    template <class Group = Thread>
    FARPUT_DEVICE Status get_nbi(void* into, const void* from, u64 bytes, int pe,
                                 Group group = {}) const {
        return detail::transfer<false>(handle_, group, from, into, bytes, pe,
                                       {detail::OP_GET, {}, 0});
    }

    // A put, and then an update of the 8-byte `signal` on the same PE. Whoever sees the update
    // sees the data.
    template <class S, class Group = Thread>
    FARPUT_DEVICE Status put_signal(void* to, const void* from, u64 bytes, S* signal, SignalOp op,
                                    u64 value, int pe, Group group = {}) const {
        return detail::transfer<true>(handle_, group, to, from, bytes, pe,
                                      signal_on(signal, op, value, pe));
    }

    // The same, but `from` must be left alone until a quiet.
    template <class S, class Group = Thread>
    FARPUT_DEVICE Status put_signal_nbi(void* to, const void* from, u64 bytes, S* signal,
                                        SignalOp op, u64 value, int pe, Group group = {}) const {
        return detail::transfer<false>(handle_, group, to, from, bytes, pe,
                                       signal_on(signal, op, value, pe));
    }

    // Atomics on 4 or 8 bytes that may finish as late as the next quiet.
    template <class T> FARPUT_DEVICE Status atomic_set(T* on, detail::Same<T> value, int pe) const {
        return atomic<detail::ATOMIC_SWAP, false>(on, value, pe).status;
    }
    template <class T> FARPUT_DEVICE Status atomic_add(T* on, detail::Same<T> value, int pe) const {
        return atomic<ADD<T>, false>(on, value, pe).status;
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
    FARPUT_DEVICE Status fence() const {
        return detail::has_other_version(handle_) ? Status::WrongVersion : detail::fence(handle_);
    }

    // Waits until the same operations, and gets too, are complete and visible to every PE.
    FARPUT_DEVICE Status quiet() const {
        return detail::has_other_version(handle_) ? Status::WrongVersion : detail::quiet(handle_);
    }

    // Waits until this PE's `variable` compares so with `value`, and returns what it then held.
    // What was put before a signal is visible afterwards.
    template <class T>
    FARPUT_DEVICE Result<T> wait_until(const T* variable, Compare compare,
                                       detail::Same<T> value) const {
        const detail::Target own = scalar(variable, pe());
        if (own.status != Status::Ok) {
            return {{}, own.status};
        }
        detail::Monitor monitor = detail::monitor_of(handle_);
        u32 looks = 0;
        Status status = Status::Ok;
        for (detail::Watch watch;; watch.pause()) {
            // Read once more after bad news: a peer may have written just before it failed.
            const T seen =
                detail::from_word<T>({detail::acquire_host<sizeof(T)>(variable), Status::Ok}).value;
            if (detail::holds(seen, compare, value)) {
                // A NIC's earlier writes to device memory may show later than the one that was
                // seen. A read through the NIC pushes them in. Not run on hardware.
                const u64 no_nic = detail::FLAG_HOST_HEAP | detail::FLAG_DEVICE_PEERS;
                return {seen,
                        (handle_.flags & no_nic) != 0 ? Status::Ok : g(variable, pe()).status};
            }
            if (status != Status::Ok) {
                return {seen, status == Status::Timeout
                                  ? detail::note_timeout(monitor, own.offset(handle_))
                                  : status};
            }
            if (watch.is_due(monitor)) {
                // The answer may depend on a command in any ring, so each proxy is asked in turn.
                monitor = detail::monitor_of(handle_, looks++ % static_cast<u32>(handle_.rings));
                status = watch.look(monitor);
                status = detail::has_new_failures(monitor) ? Status::PeerFailed : status;
            }
        }
    }

    // Whether this PE's `variable` compares so with `value` now. It does not look for failures.
    template <class T>
    FARPUT_DEVICE Result<bool> test(const T* variable, Compare compare,
                                    detail::Same<T> value) const {
        const Status status = scalar(variable, pe()).status;
        const u64 word = status == Status::Ok ? detail::acquire_host<sizeof(T)>(variable) : 0;
        const T seen = detail::from_word<T>({word, status}).value;
        return {status == Status::Ok && detail::holds(seen, compare, value), status};
    }

    // The PE that failed last, or -1 if none has.
    FARPUT_DEVICE int failed_pe() const {
        if (detail::has_other_version(handle_)) {
            return -1;
        }
        const detail::RingStatus* proxy = detail::monitor_of(handle_).proxy;
        return detail::acquire_host<8>(&proxy->failures) == 0
                   ? -1
                   : static_cast<int>(detail::acquire_host<8>(&proxy->failed_pe));
    }

    // `Ok` if `pe` can be reached, and otherwise `PeerFailed` or `PeerFinished`.
    FARPUT_DEVICE Status peer_status(int pe) const {
        const detail::Target peer = detail::locate(handle_, nullptr, 0, 1, pe);
        if (peer.status != Status::Ok) {
            return peer.status;
        }
        const detail::Ring ring = detail::Ring::of_this_block(handle_);
        return ring
            .request([&](detail::Claim claim) {
                return ring.ask(claim, {{detail::OP_QUIET, peer.pe, claim.token, 1}});
            })
            .status;
    }

    // Until it is acknowledged, a PE's failure ends every wait and quiet on this context.
    // Afterwards only operations on that PE fail, and the quiet that follows them. This
    // acknowledges, for all threads, the failures that a wait or quiet has met so far, and the
    // commands lost with them.
    FARPUT_DEVICE void acknowledge_failures() const {
        for (u32 index = 0; !detail::has_other_version(handle_) && index < handle_.rings; ++index) {
            const detail::Monitor monitor = detail::monitor_of(handle_, index);
            detail::raise_device(&monitor.ring->acknowledged_losses,
                                 detail::acquire_host<8>(&monitor.proxy->losses));
            detail::raise_device(&monitor.state->acknowledged,
                                 detail::load_device(&monitor.state->failures));
        }
    }

    // For farput's other headers.
    FARPUT_DEVICE const detail::Handle& detail_handle() const { return handle_; }

  private:
    template <class T>
    static constexpr u64 ADD = detail::IS_FLOAT<T> ? detail::ATOMIC_FLOAT_ADD : detail::ATOMIC_ADD;

    template <class T> FARPUT_DEVICE detail::Target scalar(const T* address, int pe) const {
        return detail::locate(handle_, address, sizeof(T), sizeof(T), pe);
    }

    template <class S>
    FARPUT_DEVICE detail::Signal signal_on(S* signal, SignalOp op, u64 value, int pe) const {
        static_assert(sizeof(S) == 8, "a signal has 8 bytes");
        return {op == SignalOp::Set ? detail::OP_PUT_SIGNAL_SET : detail::OP_PUT_SIGNAL_ADD,
                scalar(signal, pe), value};
    }

    template <u64 Op, bool Fetches, class T>
    FARPUT_DEVICE Result<T> atomic(const T* on, detail::Same<T> operand, int pe,
                                   detail::Same<T> comparand = {}) const {
        static_assert(sizeof(T) == 4 || sizeof(T) == 8, "an atomic has 4 or 8 bytes");
        const detail::Target target = scalar(on, pe);
        if (target.status != Status::Ok) {
            return {{}, target.status};
        }
        const u64 words[2] = {detail::to_word(operand), detail::to_word(comparand)};
        if constexpr (sizeof(T) == 4) {
            return detail::from_word<T>(detail::atomic<Op, Fetches>(
                handle_, target, static_cast<u32>(words[0]), static_cast<u32>(words[1])));
        } else {
            return detail::from_word<T>(
                detail::atomic<Op, Fetches>(handle_, target, words[0], words[1]));
        }
    }

    detail::Handle handle_;
};

} // namespace farput
