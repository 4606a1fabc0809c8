// How a device call ends.
#pragma once

#include "detail/platform.hpp"

namespace farput {

enum class Status : u32 {
    Ok = detail::STATUS_OK,
    // A PE has failed, or has finished and cannot be reached. The others still can.
    PeerFailed = detail::STATUS_PEER_FAILED,
    PeerFinished = detail::STATUS_PEER_FINISHED,
    // The deadline passed. If the call was waiting for ring space or for a reply, the context has
    // stopped, and its next fence or quiet says so.
    Timeout = detail::STATUS_TIMEOUT,
    // After any of the rest the context has stopped, and the host can read why.
    BadOpcode = detail::STATUS_BAD_OPCODE,
    BadPe = detail::STATUS_BAD_PE,
    NotSymmetric = detail::STATUS_NOT_SYMMETRIC,
    Misaligned = detail::STATUS_MISALIGNED,
    BadBuffer = detail::STATUS_BAD_BUFFER,
    Unsupported = detail::STATUS_UNSUPPORTED,
    Stopped = detail::STATUS_STOPPED,
    // The kernel was built with the header of another version of farput, or for another format.
    WrongVersion = detail::STATUS_WRONG_VERSION,
    // A collective broke a rule that the host's error names.
    BadCall = detail::STATUS_BAD_CALL,
};

// A value, which means something only if the status is `Ok`.
template <class T> struct Result {
    T value;
    Status status;

    FARPUT_DEVICE bool ok() const { return status == Status::Ok; }
};

} // namespace farput
