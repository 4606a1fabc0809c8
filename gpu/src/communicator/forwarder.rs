//! The thread that forwards a communicator's mailboxes to members on other machines.
//!
//! Kernels write such a mailbox in this PE's host memory, exactly as they would for a member on this
//! machine. This thread polls its headers and flags, and repeats each write on the remote member,
//! through any transport. It never calls the GPU's driver.

use std::mem::offset_of;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use farput_core::{Context, Error, Loss, Result, Slice};
use farput_os::error::could_not;

use super::job::CommunicatorJob;
use super::layout::Layout;
use super::report::PinnedReport;
use crate::layout::collective::{Failure, LENGTH_BITS, Mailbox, StripeFlags, TAG_SHIFT};

/// The mailbox words that are forwarded whenever they change: both signatures, and the sender's
/// failure.
const NOTICES: [usize; 3] = [
    offset_of!(Mailbox, headers),
    offset_of!(Mailbox, sender_failure) / 2,
    offset_of!(Mailbox, sender_failure),
];

/// The mailbox and outbox to forward to one member. Each pair holds the symmetric offset on this
/// PE, and then the offset on that member.
#[derive(Clone, Copy, Debug)]
pub(super) struct Delivery {
    pub rank: usize,
    pub pe: usize,
    pub mailbox: [u64; 2],
    pub outbox: [u64; 2],
}

#[derive(Debug, Default)]
struct Shared {
    should_end: AtomicBool,
    error: OnceLock<Error>,
}

/// The forwarding thread. Dropping it delivers what is left.
#[derive(Debug)]
pub(super) struct Forwarder {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// The process that has the thread.
    process: u32,
}

impl Forwarder {
    /// Starts the thread, or returns `None` if it would have nothing to deliver.
    pub fn start(
        job: &dyn CommunicatorJob,
        deliveries: Vec<Delivery>,
        layout: Layout,
        report: &Arc<PinnedReport>,
    ) -> Result<Option<Self>> {
        if deliveries.is_empty() {
            return Ok(None);
        }
        let context = job.thread_context()?;
        let (shared, report) = (Arc::new(Shared::default()), report.clone());
        let told = shared.clone();
        let work = move || {
            let mut members: Vec<MemberProgress> =
                deliveries.iter().map(|&to| MemberProgress::new(to, layout)).collect();
            let mut idle = 0_u32;
            loop {
                let (is_last, mut is_busy) = (told.should_end.load(Acquire), false);
                members.retain_mut(|member| match member.deliver(context.context()) {
                    Ok(delivered) => {
                        is_busy |= delivered;
                        true
                    }
                    // This is not an error here: the kernels detect it if they still need that
                    // member.
                    Err(Error::PeerFinished { pe }) if pe == member.to.pe => false,
                    Err(error) => {
                        told.error.get_or_init(|| error);
                        report.get().gone[member.to.rank].store(Failure::Failed as u64, Release);
                        false
                    }
                });
                match (is_busy, is_last) {
                    (true, _) => idle = 0,
                    (false, true) => return,
                    (false, false) => {
                        context.wait().pause(idle);
                        idle = idle.saturating_add(1);
                    }
                }
            }
        };
        let thread = farput_os::thread::spawn("farput-forward", work);
        Ok(Some(Self {
            shared,
            process: std::process::id(),
            thread: Some(thread.map_err(could_not("start a forwarder thread", Loss::Call))?),
        }))
    }

    /// The first error in forwarding, if there was one.
    pub fn error(&self) -> Option<Error> {
        self.shared.error.get().copied()
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.shared.should_end.store(true, Release);
        // A forked child has no such thread. If the thread has panicked, that has been printed already.
        let thread = self.thread.take().filter(|_| self.process == std::process::id());
        let _ = thread.map(JoinHandle::join);
    }
}

/// How much has been forwarded to one member.
struct MemberProgress {
    to: Delivery,
    layout: Layout,
    notices: [u64; NOTICES.len()],
    /// Each stripe's next step.
    steps: Vec<u64>,
    /// The flags that are being delivered, and where each is in the mailbox.
    flags: Vec<(usize, u64)>,
}

impl MemberProgress {
    fn new(to: Delivery, layout: Layout) -> Self {
        Self { to, layout, notices: [0; _], steps: vec![1; layout.stripes], flags: Vec::new() }
    }

    /// Forwards everything that is new, and returns whether there was anything.
    fn deliver(&mut self, pe: Context<'_>) -> Result<bool> {
        let Self { to, layout, .. } = *self;
        let word = |mailbox: u64, at: usize| in_workspace::<u64>(pe, mailbox + at as u64, 1);
        let read = |at: usize| pe.g(word(to.mailbox[0], at)?.at(0), pe.pe());
        let mut slots = Vec::new();
        self.flags.clear();
        for (stripe, step) in self.steps.iter_mut().enumerate() {
            let parity = (*step % 2) as usize;
            let at = size_of::<Mailbox>() + stripe * size_of::<StripeFlags>() + 8 * parity;
            let flag = read(at)?;
            if (flag ^ *step << TAG_SHIFT) >> TAG_SHIFT == 0 {
                let field = |nth: u64| (flag >> (nth * LENGTH_BITS)) as usize % (1 << LENGTH_BITS);
                slots.push((to.mailbox, layout.slots_at + layout.slot(stripe, parity), field(0)));
                slots.push((to.outbox, layout.slot(stripe, field(2) % 2), field(1)));
                self.flags.push((at, flag));
                *step += 1;
            }
        }
        for (at, carried) in NOTICES.into_iter().zip(&mut self.notices) {
            let notice = read(at)?;
            if std::mem::replace(carried, notice) != notice {
                self.flags.push((at, notice));
            }
        }
        if self.flags.is_empty() {
            return Ok(false);
        }
        // Orders the reads of the flags before the reads of the slots, which the GPU filled first.
        std::sync::atomic::fence(Acquire);
        pe.batch(|batch| {
            for &([here, there], at, len) in slots.iter().filter(|&&(.., len)| len > 0) {
                let part = |start: u64| in_workspace::<u8>(pe, start + at as u64, len);
                batch.put_from(part(there)?, part(here)?, to.pe)?;
            }
            // A member that sees a flag must also see its slots.
            pe.fence()?;
            let mut flags = self.flags.iter();
            flags.try_for_each(|&(at, flag)| pe.p(word(to.mailbox[1], at)?.at(0), flag, to.pe))
        })?;
        Ok(true)
    }
}

fn in_workspace<T: farput_core::Element>(
    pe: Context<'_>,
    offset: u64,
    len: usize,
) -> Result<Slice<'_, T>> {
    // SAFETY: the workspace's segment is removed only after the forwarder has ended.
    unsafe { pe.slice_at(offset, len) }
}
