// Groups of threads that make one call together, with the same arguments.
#pragma once

#include "status.hpp"

namespace farput {

// This thread alone.
struct Thread {
    FARPUT_DEVICE u32 rank() const { return 0; }
    FARPUT_DEVICE u32 size() const { return 1; }
    FARPUT_DEVICE void sync() const {}
    // A sync that gives every thread the first one's value.
    FARPUT_DEVICE u64 share(u64 value) const { return value; }
    // A sync that tells every thread whether `holds` is true for any of them.
    FARPUT_DEVICE bool any(bool holds) const { return holds; }
};

// Every thread of this warp.
struct Warp {
    FARPUT_DEVICE u32 rank() const { return detail::Lanes::all().rank(); }
    FARPUT_DEVICE u32 size() const { return detail::Lanes::all().size(); }
    FARPUT_DEVICE void sync() const { detail::Lanes::all().sync(); }
    FARPUT_DEVICE u64 share(u64 value) const {
        sync();
        return detail::Lanes::all().share(value);
    }
    FARPUT_DEVICE bool any(bool holds) const {
        sync();
        return detail::Lanes::all().vote(holds);
    }
};

// Every thread of this block.
struct Block {
    FARPUT_DEVICE u32 rank() const { return detail::thread_in_block(); }
    FARPUT_DEVICE u32 size() const { return detail::block_size(); }
    FARPUT_DEVICE void sync() const { detail::sync_block(); }
    FARPUT_DEVICE u64 share(u64 value) const { return detail::share_in_block(value); }
    FARPUT_DEVICE bool any(bool holds) const { return detail::any_in_block(holds); }
};

namespace detail {

// `share` for a group that has synchronised since it last shared.
template <class Group> FARPUT_DEVICE u64 share_now(Group group, u64 value) {
    return group.share(value);
}
FARPUT_DEVICE u64 share_now(Block /*group*/, u64 value) { return share_in_synced_block(value); }

// A sync that gives every thread the same status, which is `Ok` only if each one's is.
template <class Group> FARPUT_DEVICE Status agree(Group group, Status own) {
    if (!group.any(own != Status::Ok)) {
        return Status::Ok;
    }
    u32 code = 1;
    FARPUT_ROLLED
    while (!group.any(static_cast<u32>(own) == code)) {
        ++code;
    }
    return static_cast<Status>(code);
}

FARPUT_DEVICE Status agree(Thread /*group*/, Status own) { return own; }

// Runs `step` on the first thread of a group that has just synchronised, and returns its status to
// every thread.
template <class Group, class Step> FARPUT_DEVICE Status lead_now(Group group, Step step) {
    return agree(group, group.rank() == 0 ? step() : Status::Ok);
}

// Like `lead_now`, but synchronises the group first.
template <class Group, class Step> FARPUT_DEVICE Status lead(Group group, Step step) {
    group.sync();
    return lead_now(group, step);
}

} // namespace detail
} // namespace farput
