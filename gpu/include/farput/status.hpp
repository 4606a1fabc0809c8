// How a device call ends.
#pragma once

#include "detail/platform.hpp"

namespace farput {

// `Status` is generated, in detail/layout.hpp:
//
// - `PeerFailed`, `PeerFinished`: a PE cannot be reached. The others still can.
// - `Timeout`: the deadline passed. If the call was waiting for ring space or for a reply, the
//   context has stopped.
// - `WrongVersion`: the kernel was built with the header of another version of farput, or for
//   another path. The call did nothing.
// - `BadCall`: the call broke a rule that the host's error names. After it and all the rest, such
//   as `BadPe`, `NotSymmetric` and `Misaligned`, the context has stopped.

// A value, which means something only if the status is `Ok`.
template <class T> struct Result {
    T value;
    Status status;

    FARPUT_DEVICE bool ok() const { return status == Status::Ok; }
};

} // namespace farput
