//! What kernels leave for the host: why they stopped, and what they wait for.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;
use std::time::Duration;

use farput_core::queue::status;
use farput_core::{Awaited, Compare, Error, Result};

use crate::Pinned;
use crate::allocators::Owned;
use crate::layout::{self, FORMAT_SHIFT, LAYOUT_VERSION, Report, WAIT_RECORDS, WaitRecord};

/// A wait of one thread in a kernel. Only one wait is recorded for each block, and blocks whose
/// numbers differ by a multiple of 256 share a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelWait {
    /// The block's number in its grid, with x running fastest.
    pub block: u32,
    /// The thread's number in its block.
    pub thread: u32,
    /// What the thread waits for. If that is several variables, this is one that was not ready.
    pub awaited: Awaited,
    /// For a variable, the comparison and the bits that it is compared with.
    pub until: Option<(Compare, u64)>,
    /// For a variable, the bits that it held when this was recorded.
    pub seen: u64,
    /// How long it had lasted by then.
    pub waited: Duration,
    /// Why it ended, or `None` while it goes on.
    pub end: Option<WaitEnd>,
}

/// Why a [`KernelWait`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitEnd {
    /// Its deadline passed.
    Timeout,
    /// A PE failed, or dropped its job without finishing it.
    PeerFailed,
    /// Its context was stopped.
    Stopped,
}

impl fmt::Display for KernelWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { block, thread, awaited, seen, waited, .. } = self;
        let verb = if self.end.is_some() { "waited" } else { "has waited" };
        write!(f, "block {block}, thread {thread}, {verb} {waited:.1?} for {awaited}")?;
        if let Some((compare, value)) = self.until {
            write!(f, " from {seen:#x} to {compare:?} {value:#x}")?;
        }
        f.write_str(match self.end {
            None => "",
            Some(WaitEnd::Timeout) => ", and timed out",
            Some(WaitEnd::PeerFailed) => ", until a PE failed",
            Some(WaitEnd::Stopped) => ", until its context stopped",
        })
    }
}

/// Why a device context, a communicator or a module of kernels has stopped for good. It is the
/// [`details`](Error::details) of an [`Error::DeviceStopped`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStop {
    /// The first thing that went wrong.
    pub cause: Error,
    /// The pointer that a kernel passed, if that was the fault. `cause` shows it as its offset.
    pub pointer: Option<u64>,
    /// What the message calls the thing that has stopped.
    subject: &'static str,
}

impl DeviceStop {
    /// The error for a `subject`, such as "communicator", that `cause` has stopped. A cause that
    /// would normally fail only one call is wrapped, so that the error says that the whole subject
    /// is lost.
    pub fn error_of(subject: &'static str, cause: Error) -> Error {
        match cause.loss() {
            farput_core::Loss::Call => Self { subject, ..cause.into() }.into(),
            _ => cause,
        }
    }
}

impl From<Error> for DeviceStop {
    fn from(cause: Error) -> Self {
        Self { cause, pointer: None, subject: "device" }
    }
}

impl From<DeviceStop> for Error {
    fn from(stop: DeviceStop) -> Self {
        use farput_core::Loss::{Context, Instance};
        let loss = if stop.cause.loss() == Instance { Instance } else { Context };
        Self::DeviceStopped(farput_os::details(stop, loss))
    }
}

impl fmt::Display for DeviceStop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.cause, self.pointer) {
            (Error::NotSymmetric { len, .. }, Some(pointer)) => write!(
                f,
                "a kernel named {len} bytes at {pointer:#x}, which are not symmetric memory: pass \
                 it the device's address of a symmetric object"
            ),
            (Error::Misaligned { align, .. }, Some(pointer)) => write!(
                f,
                "a kernel's pointer {pointer:#x} is misaligned: use a multiple of {align}"
            ),
            (cause, _) => cause.fmt(f),
        }?;
        write!(f, "; this {} has stopped, so open another", self.subject)
    }
}

impl std::error::Error for DeviceStop {}

#[repr(C)]
struct Board {
    report: Report,
    records: [WaitRecord; 2 * WAIT_RECORDS as usize],
}

/// A device context's [`Report`] and records, in pinned memory.
#[derive(Debug)]
pub(crate) struct Reports(Owned<Pinned>);

impl Reports {
    pub fn new(pinned: Pinned) -> Result<Self> {
        Owned::array::<Board>(pinned, 1).map(Self)
    }

    pub fn address(&self) -> u64 {
        self.0.address()
    }

    fn board(&self) -> &Board {
        // SAFETY: the region holds a zeroed board, all of whose fields are atomics.
        unsafe { self.0.region.host.expect("it is pinned").cast().as_ref() }
    }

    /// Fails if a kernel has refused a handle of this `version`.
    pub fn check_version(&self, version: u64) -> Result<()> {
        let report = &self.board().report;
        let other = report.header_version.load(Relaxed);
        if other == layout::NEEDS_DIRECT {
            return Err(Error::Invalid {
                rule: "a kernel that was built with FARPUT_DIRECT_ONLY needs FARPUT_HEAP=device, \
                       with all PEs on one machine",
            });
        }
        let (other_format, other_layout) = (other >> FORMAT_SHIFT, other % (1 << FORMAT_SHIFT));
        if other_layout == LAYOUT_VERSION && other_format != version >> FORMAT_SHIFT {
            return Err(Error::Invalid {
                rule: "a kernel was built for another ring format: FARPUT_RING_FORMAT=reverse-offload \
                       goes with farput/reverse_offload.hpp, and native with farput/device.hpp alone",
            });
        }
        if other != 0 {
            return Err(Error::Invalid {
                rule: "a kernel was built with the header of another version of farput: rebuild it \
                       with this version's",
            });
        }
        Ok(())
    }

    /// Why a kernel has stopped the context, if one has.
    pub fn stop(&self) -> Option<DeviceStop> {
        let cause = self.check_running().err()?;
        let pointer = match cause {
            Error::NotSymmetric { offset, .. } | Error::Misaligned { offset, .. } => Some(offset),
            _ => None,
        };
        Some(DeviceStop { pointer, ..cause.into() })
    }

    fn check_running(&self) -> Result<()> {
        let report = &self.board().report;
        let code = report.code.load(Acquire);
        let details = report.details.each_ref().map(|detail| detail.load(Relaxed));
        match code {
            status::OK => Ok(()),
            status::TIMEOUT => Err(timeout(Awaited::Proxy, details[1])),
            status::BAD_CALL if details[0] == layout::RULE_PEER_ATOMICS => {
                Err(crate::device_heap::NO_PEER_ATOMICS)
            }
            status::BAD_CALL => Err(Error::Invalid { rule: rule(details[0]) }),
            _ => Err(status::decode(code, details)),
        }
    }

    /// Fails, once, after a timeout that stopped nothing, or after an operation on a stream met a PE
    /// that is gone. `gone` names that PE if the kernel could not.
    pub fn take_recoverable_error(
        &self,
        heap_offset: u64,
        gone: impl FnOnce() -> Option<u64>,
    ) -> Result<()> {
        let report = &self.board().report;
        match report.awaited.swap(0, Acquire) {
            0 => Ok(()),
            code if code & layout::AWAITED_GONE != 0 => {
                let named = Some(code as u32).filter(|&pe| pe != u32::MAX).map(u64::from);
                Err(match named.or_else(gone) {
                    Some(pe) => status::decode((code - layout::AWAITED_GONE) >> 32, [pe, 0, 0]),
                    None => Error::Invalid { rule: rule(layout::RULE_MEMBER_GAVE_UP) },
                })
            }
            code => Err(timeout(awaited(code, heap_offset), report.timeout_ns.load(Relaxed))),
        }
    }

    /// Tells kernels how many failed PEs, and how many that dropped their job, the host has
    /// acknowledged.
    pub fn acknowledge(&self, failures: usize, drops: usize) {
        self.board().report.acknowledged.fetch_max(failures as u64, Release);
        self.board().report.acknowledged_drops.fetch_max(drops as u64, Release);
    }

    /// Keeps a ring's first `losses` from failing kernels' quiets.
    pub fn acknowledge_losses(&self, ring: usize, losses: u64) {
        self.board().report.acknowledged_losses[ring].fetch_max(losses, Release);
    }

    pub fn waits(&self, heap_offset: u64) -> Vec<KernelWait> {
        let records = self.board().records.iter();
        let mut waits: Vec<_> = records.filter_map(|record| read(record, heap_offset)).collect();
        waits.sort_by_key(|wait| wait.block);
        waits
    }
}

fn timeout(awaited: Awaited, ns: u64) -> Error {
    Error::Timeout { awaited, after: Duration::from_nanos(ns) }
}

fn awaited(code: u64, heap_offset: u64) -> Awaited {
    match code {
        ..layout::AWAITED_MEMBER => Awaited::Proxy,
        _ if code < heap_offset => {
            Awaited::Collective { pe: (code - layout::AWAITED_MEMBER) as usize }
        }
        offset => Awaited::Variable { offset },
    }
}

fn rule(code: u64) -> &'static str {
    match code {
        layout::RULE_SAME_CALL => {
            "a team's members must call the same collective in their kernels, with the same arrays and sizes"
        }
        layout::RULE_TEAM_IN_STEP => {
            "a kernel used a team after one of its collectives had failed: split a new team off"
        }
        layout::RULE_MEMBER_GAVE_UP => {
            "another member of a team gave up a collective in its kernel: that PE's error says why"
        }
        layout::RULE_NO_OVERLAP => {
            "the arrays of a kernel's collective overlap other than in place: give it separate ones"
        }
        layout::RULE_INTEGERS => "a kernel can reduce only integers by and, or and xor",
        layout::RULE_FEW_MEMBERS => {
            "a kernel reduces through its proxy over at most 1024 members: split the team"
        }
        layout::RULE_NEEDS_PROXY => {
            "a kernel that was built with FARPUT_DIRECT_ONLY made a call that needs the proxy, such as \
             an atomic on host memory: build it without that option"
        }
        _ => {
            "a kernel's team must come from Device::team of the same PE, in a job that farput started"
        }
    }
}

/// Reads a record's wait, or returns `None` if it is empty or being rewritten.
fn read(record: &WaitRecord, heap_offset: u64) -> Option<KernelWait> {
    let stamp = record.stamp.load(Acquire);
    let (who, compare) = (record.who.load(Relaxed), record.compare.load(Relaxed));
    let compare = layout::COMPARES.into_iter().find(|&known| known as u64 + 1 == compare);
    let wait = KernelWait {
        block: (who >> 32) as u32,
        thread: who as u32,
        awaited: awaited(record.awaited.load(Relaxed), heap_offset),
        until: compare.zip(Some(record.value.load(Relaxed))),
        seen: record.seen.load(Relaxed),
        waited: Duration::from_nanos(record.waited_ns.load(Relaxed)),
        end: match record.status.load(Relaxed) {
            status::OK => None,
            status::TIMEOUT => Some(WaitEnd::Timeout),
            status::PEER_FAILED | status::PEER_FINISHED => Some(WaitEnd::PeerFailed),
            _ => Some(WaitEnd::Stopped),
        },
    };
    // Orders the reads of the fields before the second read of the stamp, which detects a kernel
    // that is rewriting them.
    fence(Acquire);
    (stamp != 0 && record.stamp.load(Relaxed) == stamp).then_some(wait)
}
