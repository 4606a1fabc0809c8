//! Tests of the suite itself: transports with one flaw each, and the case that catches it.

use std::mem::ManuallyDrop;
use std::time::Duration;

use farput_core::*;

use super::fibers::{run_all, yield_for};
use super::network::Network;
use super::port::Nic;
use crate::failure::{self, Stage};
use crate::launch::Pages;
use crate::{Simulator, Suite, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    None,
    RemoteCompletionComesEarly,
    SourceIsReadAfterLocalCompletion,
    QuietCoversOnlyTheLastTarget,
    FenceIsIgnored,
    FenceDoesNotHoldAtomicsBack,
    AddIsAGetAndAStore,
    AtomicsFalselyClaimToMatchTheCpus,
    NarrowAtomicsAreWidened,
    CompareSwapIgnoresItsComparand,
    XorIsOr,
    FloatsAreAddedAsIntegers,
    PutLengthIsCutTo16Bits,
    GetLengthIsRoundedDown,
    PutOffsetIsRoundedDown,
    StoreIsWidened,
    StoreIsTorn,
    LastPeIsTakenForTheFirst,
    BusyIsReportedAsStarted,
    LaterSegmentsReachTheHeap,
    ProgressLetsNothingIn,
    TestWaitsForAllPeers,
    TestBlocks,
    DeathIsNeverReported,
    DeathCountsAsCompletion,
    AbandonDoesNothing,
    AbandonNeverEnds,
    ReleaseBufferDoesNothing,
    DropLeavesOperationsInFlight,
    DetachDoesNothing,
}

const PES: usize = 3;

struct Flawed<'a>(Nic<'a>, Flaw);

// SAFETY: it is not sound, on purpose. Each flaw stays within the buffers of the case that is run.
unsafe impl Transport for Flawed<'_> {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.0.capabilities();
        capabilities.atomics_match_cpu |= self.1 == Flaw::AtomicsFalselyClaimToMatchTheCpus;
        capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        let inner = ManuallyDrop::new(self.0.open()?);
        Ok(Port { inner, nic: self.0, flaw: self.1, last_pe: 0, fenced: false })
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.attach(segment, members) }
    }

    fn detach(&self, segment: &Segment) {
        if self.1 != Flaw::DetachDoesNothing {
            self.0.detach(segment);
        }
    }
}

/// The failure cases kill a PE by dropping its transport.
impl Drop for Flawed<'_> {
    fn drop(&mut self) {
        self.0.network.state().hosts[self.0.pe].cut_off = true;
    }
}

struct Port<'a, E> {
    inner: ManuallyDrop<E>,
    nic: Nic<'a>,
    flaw: Flaw,
    last_pe: usize,
    fenced: bool,
}

impl<E> Drop for Port<'_, E> {
    fn drop(&mut self) {
        if self.flaw != Flaw::DropLeavesOperationsInFlight {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}

/// Flaws leave the control segment alone, so that the PEs can still agree on the verdict.
fn targets_user_memory(operation: &Operation) -> bool {
    Segment::window_of(operation.offset) > 0
}

impl<E: Endpoint> Port<'_, E> {
    /// Replaces the report of a dead peer by `instead`, if the flaw is to hide it.
    fn hide_death<T>(&self, outcome: Result<T>, instead: T) -> Result<T> {
        let hides = matches!(self.flaw, Flaw::DeathIsNeverReported | Flaw::DeathCountsAsCompletion);
        match outcome {
            Err(Error::PeerFailed { .. }) if hides => Ok(instead),
            outcome => outcome,
        }
    }

    /// Does one operation, and waits for it.
    unsafe fn complete(
        &mut self,
        like: &Operation,
        offset: u64,
        transfer: Transfer,
    ) -> Result<Start> {
        let operation = Operation::new(like.pe, offset, transfer, like.ticket);
        // SAFETY: the caller vouches for the buffer.
        while unsafe { self.inner.start(&operation) }? == Start::Busy {
            self.inner.progress()?;
        }
        while !self.inner.test(Peers::One(like.pe), like.ticket, Completion::Remote)? {
            yield_for(0);
        }
        Ok(Start::Started)
    }

    /// Makes the operation a wrong one.
    fn apply_flaw(&self, Operation { pe, offset, transfer, .. }: &mut Operation) {
        match (self.flaw, transfer) {
            (Flaw::PutLengthIsCutTo16Bits, Transfer::Put { len, .. }) => {
                *len = (*len % 65536).max(1)
            }
            (Flaw::GetLengthIsRoundedDown, Transfer::Get { len, .. }) if *len > 8 => *len &= !7,
            (Flaw::PutOffsetIsRoundedDown, Transfer::Put { .. }) => *offset &= !3,
            (Flaw::StoreIsWidened, Transfer::Store { len, .. })
                if *offset % 4 == 0 || *len == 2 =>
            {
                (*offset, *len) = (*offset & !3, 4.max(*len));
            }
            (Flaw::LastPeIsTakenForTheFirst, _) => *pe %= PES - 1,
            (Flaw::LaterSegmentsReachTheHeap, _) => *offset = *offset % (1 << 35) + (1 << 35),
            (flaw, Transfer::Atomic { atomic, result }) => match (flaw, atomic.op) {
                (Flaw::XorIsOr, AtomicOp::Xor) => atomic.op = AtomicOp::Or,
                (Flaw::FloatsAreAddedAsIntegers, AtomicOp::FloatAdd) => atomic.op = AtomicOp::Add,
                (Flaw::CompareSwapIgnoresItsComparand, AtomicOp::CompareSwap) => {
                    atomic.op = AtomicOp::Swap
                }
                (Flaw::NarrowAtomicsAreWidened, _) if *offset % 8 == 0 && result.is_none() => {
                    atomic.width = Width::Bits64;
                }
                _ => {}
            },
            _ => {}
        }
    }
}

// SAFETY: as for the transport.
unsafe impl<E: Endpoint> Endpoint for Port<'_, E> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        let mut op = *operation;
        let is_atomic = matches!(op.transfer, Transfer::Atomic { .. });
        if !is_atomic && std::mem::take(&mut self.fenced) {
            self.inner.fence(Peers::All)?;
        }
        if targets_user_memory(&op) {
            self.last_pe = op.pe;
            self.apply_flaw(&mut op);
        }
        // SAFETY: the caller vouches for the buffer, and `old` outlives its get.
        unsafe {
            match (self.flaw, op.transfer) {
                _ if !targets_user_memory(&op) => self.inner.start(&op),
                (Flaw::BusyIsReportedAsStarted, _) => self.inner.start(&op).map(|_| Start::Started),
                (Flaw::StoreIsTorn, Transfer::Store { value, len: 8 }) => {
                    self.complete(&op, op.offset, Transfer::Store { value, len: 4 })?;
                    self.complete(
                        &op,
                        op.offset + 4,
                        Transfer::Store { value: value >> 32, len: 4 },
                    )
                }
                (Flaw::AddIsAGetAndAStore, Transfer::Atomic { atomic, result: None }) => {
                    let (mut old, len) = (0_u64, atomic.width.bytes());
                    let destination = std::ptr::NonNull::from(&mut old).cast();
                    self.complete(&op, op.offset, Transfer::Get { destination, len })?;
                    self.complete(&op, op.offset, Transfer::Store { value: atomic.apply(old), len })
                }
                _ => {
                    let started = self.inner.start(&op);
                    self.hide_death(started, Start::Started)
                }
            }
        }
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool> {
        match (self.flaw, peers, level) {
            (Flaw::RemoteCompletionComesEarly, ..) => {
                self.inner.test(peers, ticket, Completion::Local)
            }
            (Flaw::SourceIsReadAfterLocalCompletion, Peers::One(_), Completion::Local) => Ok(true),
            (Flaw::QuietCoversOnlyTheLastTarget, Peers::All, Completion::Remote) => {
                Ok(self.inner.test(Peers::One(self.last_pe), ticket, level)?
                    && self.inner.test(peers, ticket, Completion::Local)?)
            }
            (Flaw::TestWaitsForAllPeers, ..) => self.inner.test(Peers::All, ticket, level),
            (Flaw::TestBlocks, ..) => {
                while !self.inner.test(peers, ticket, level)? {
                    yield_for(0);
                }
                Ok(true)
            }
            (Flaw::DeathIsNeverReported, Peers::One(pe), _)
                if self.nic.network.state().hosts[pe].cut_off =>
            {
                Ok(false)
            }
            _ => self.inner.test(peers, ticket, level),
        }
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        match self.flaw {
            Flaw::AbandonDoesNothing => true,
            Flaw::AbandonNeverEnds => {
                self.inner.test(peers, Ticket::MAX, Completion::Local) == Ok(true)
            }
            _ => self.inner.abandon(peers),
        }
    }

    fn release_buffer(&mut self, _: std::ops::Range<usize>) -> bool {
        self.flaw == Flaw::ReleaseBufferDoesNothing
    }

    fn fence(&mut self, peers: Peers) -> Result<()> {
        self.fenced = self.flaw == Flaw::FenceDoesNotHoldAtomicsBack;
        if self.fenced || self.flaw == Flaw::FenceIsIgnored {
            Ok(())
        } else {
            self.inner.fence(peers)
        }
    }

    fn progress(&mut self) -> Result<()> {
        match self.flaw {
            Flaw::ProgressLetsNothingIn => Ok(()),
            _ => self.inner.progress(),
        }
    }
}

fn verdict(flaw: Flaw, needs: Flaw, case: &str, seed: u64) -> (&'static str, Verdict) {
    let mut capabilities = Capabilities::SHARED_MEMORY;
    capabilities.atomics_match_cpu = needs != Flaw::AtomicsFalselyClaimToMatchTheCpus;
    capabilities.target_progress = needs == Flaw::ProgressLetsNothingIn;
    let simulator = Simulator::new(PES).capabilities(capabilities).seed(seed);
    let network = Network::new(simulator.conditions);
    let transport = |pe| Flawed(Nic { network: &network, pe }, flaw);
    let first =
        simulator.check_on(&network, transport, &Suite::new().only([case])).outcomes.remove(0);
    (first.case, first.verdict)
}

macro_rules! caught {
    ($($test:ident: $flaw:ident by $case:literal;)*) => {$(
        #[test]
        fn $test() {
            let (case, sound) = verdict(Flaw::None, Flaw::$flaw, $case, 0);
            assert!(sound == Verdict::Passed, "{case} without the flaw: {sound:?}");
            for seed in 0..3 {
                let (case, verdict) = verdict(Flaw::$flaw, Flaw::$flaw, $case, seed);
                assert!(case == $case && matches!(verdict, Verdict::Failed(_)), "{case}, seed {seed}: {verdict:?}");
            }
        }
    )*};
}

caught! {
    early_remote_completion: RemoteCompletionComesEarly by "order/quiet_completes_puts";
    early_local_completion: SourceIsReadAfterLocalCompletion by "rma/a_source_can_be_reused_on_return";
    partial_quiet: QuietCoversOnlyTheLastTarget by "order/quiet_covers_every_pe";
    ignored_fence: FenceIsIgnored by "order/fence_orders_a_flag_behind_data";
    unfenced_atomics: FenceDoesNotHoldAtomicsBack by "order/fence_orders_atomics_and_puts";
    non_atomic_add: AddIsAGetAndAStore by "atomic/contended_adds_lose_nothing";
    atomics_unlike_the_cpus: AtomicsFalselyClaimToMatchTheCpus by "atomic/the_owner_takes_part";
    widened_atomic: NarrowAtomicsAreWidened by "atomic/neighbouring_words_are_independent";
    unconditional_swap: CompareSwapIgnoresItsComparand by "atomic/compare_swap_compares_the_whole_word";
    wrong_operation: XorIsOr by "atomic/plain_forms_change_only_their_word";
    integer_float_add: FloatsAreAddedAsIntegers by "atomic/floats";
    truncated_put: PutLengthIsCutTo16Bits by "rma/a_large_put_and_get";
    truncated_get: GetLengthIsRoundedDown by "rma/gets_of_many_sizes_and_alignments";
    misplaced_put: PutOffsetIsRoundedDown by "rma/puts_of_many_sizes_and_alignments";
    widened_store: StoreIsWidened by "rma/scalars_leave_their_neighbours_alone";
    torn_store: StoreIsTorn by "order/a_scalar_arrives_whole";
    wrong_pe: LastPeIsTakenForTheFirst by "rma/every_pe_reaches_every_pe";
    dropped_when_busy: BusyIsReportedAsStarted by "rma/many_puts_in_flight";
    wrong_segment: LaterSegmentsReachTheHeap by "memory/segments_come_and_go";
}

#[test]
fn a_transport_that_delivers_nothing_fails_the_start_and_does_not_hang() {
    let flaw = Flaw::ProgressLetsNothingIn;
    let (case, verdict) = verdict(flaw, flaw, "rma", 0);
    assert!(
        case == "suite/start"
            && matches!(verdict, Verdict::Failed(cause) if cause.contains("timed out"))
    );
}

fn failure_verdict(flaw: Flaw, case: &str, seed: u64) -> Verdict {
    let network = &Network::new(Simulator::new(PES).seed(seed).conditions);
    let stage = Stage {
        pes: PES,
        scheduler: network,
        allocator: &Pages::default(),
        connect: &|pes| Ok(Flawed(Nic { network, pe: pes.rank() }, flaw)),
        stall: Some(&|victim: &Flawed<'_>, stalled| {
            network.state().hosts[victim.0.pe].stalled = stalled;
        }),
        deadline: Duration::from_secs(5),
    };
    let mut report = None;
    let run = || report = Some(failure::run(&stage, case));
    run_all(network, [Box::new(run) as _], || network.tick());
    report.unwrap().outcomes.remove(0).verdict
}

macro_rules! failure_caught {
    ($($test:ident: $flaw:ident by $case:literal as $cause:literal;)*) => {$(
        #[test]
        fn $test() {
            assert_eq!(failure_verdict(Flaw::None, $case, 0), Verdict::Passed);
            let verdict = failure_verdict(Flaw::$flaw, $case, 0);
            assert!(matches!(&verdict, Verdict::Failed(cause) if cause.contains($cause)), "{verdict:?}");
        }
    )*};
}

failure_caught! {
    one_stall_holds_up_all: TestWaitsForAllPeers by "a_stalled_peer" as "on a healthy PE";
    blocking_test: TestBlocks by "a_stalled_peer" as "a call blocks";
    unreported_death: DeathIsNeverReported by "a_dead_peer" as "to be reported as `PeerFailed`";
    death_as_success: DeathCountsAsCompletion by "a_dead_peer" as "reported as complete";
    false_abandon: AbandonDoesNothing by "abandon_frees" as "its buffer after `abandon`";
    endless_abandon: AbandonNeverEnds by "abandon_frees" as "`abandon` to return true";
    false_release: ReleaseBufferDoesNothing by "release_buffer" as "its buffer after `release";
    busy_after_drop: DropLeavesOperationsInFlight by "dropping" as "its buffer after its endpoint";
    empty_detach: DetachDoesNothing by "a_detached_segment" as "after `detach`";
}
