//! The cases about failure. They break a job on purpose, so each gets new transports, and they call
//! endpoints directly, so that the core cannot hide what a transport does.
//!
//! PE 0 starts all operations. PE 1 is the victim, which stalls, dies or detaches a segment. The
//! last PE is a bystander, which must stay reachable.

mod scene;

use farput_core::{Completion, Error, Peers, Transport};

use crate::trial::pattern;
use crate::{Outcome, Report, Verdict};
use scene::{
    Caller, Checked, LENGTHS, Memory, SECOND_HALF, SEGMENT_BYTES, Scene, Stop, VICTIM, WATCH,
    ensure,
};
pub(crate) use scene::{Stage, StallHook};

/// What is written to memory that a transport must no longer touch. No [`pattern`] contains it.
const CANARY: u8 = 0xaa;

type Case<T> = fn(&Scene<'_, T>) -> Checked;

/// Runs the cases whose names contain `filter`.
pub(crate) fn run<T: Transport>(stage: &Stage<'_, T>, filter: &str) -> Report {
    let cases: [(&str, Case<T>); 6] = [
        ("failure/a_stalled_peer_holds_up_nobody_else", a_stalled_peer_holds_up_nobody_else),
        ("failure/a_dead_peer_is_reported", a_dead_peer_is_reported),
        ("failure/abandon_frees_buffers", abandon_frees_buffers),
        ("failure/release_buffer_frees_buffers", release_buffer_frees_buffers),
        ("failure/dropping_an_endpoint_frees_buffers", dropping_an_endpoint_frees_buffers),
        ("failure/a_detached_segment_is_out_of_reach", a_detached_segment_is_out_of_reach),
    ];
    let mut report = Report::default();
    for (name, case) in cases.into_iter().filter(|(name, _)| name.contains(filter)) {
        let verdict = match stage.play(case) {
            Ok(()) => Verdict::Passed,
            Err(Stop::Skipped(reason)) => Verdict::Skipped(reason.into()),
            Err(Stop::Failed(cause)) => Verdict::Failed(cause),
        };
        if !matches!(verdict, Verdict::Skipped(_)) {
            report.unmapped_peers = stage.pes - 1;
        }
        report.outcomes.push(Outcome::new(name, verdict));
    }
    report
}

/// A put and a get of each length, as far as the endpoint has taken them.
struct Transfers<'a> {
    /// Their sources and destinations, which are laid out like the target's segment.
    local: &'a Memory,
    /// The ranges that the started puts and gets cover.
    puts: Vec<(usize, usize)>,
    gets: Vec<(usize, usize)>,
}

impl<'a> Transfers<'a> {
    /// Starts operations of the given lengths, and leaves out those that find the endpoint busy.
    fn start<T: Transport>(
        scene: &'a Scene<'_, T>,
        caller: &mut Caller<'_>,
        pe: usize,
        lengths: &[usize],
    ) -> farput_core::Result<Self> {
        let local = scene.new_buffer();
        local.write(0, &pattern(0, SECOND_HALF));
        let (mut transfers, mut at) = (Self { local, puts: Vec::new(), gets: Vec::new() }, 0);
        for len in lengths.iter().map(|&len| len.min(scene.max_transfer)) {
            if caller.try_start(pe, at, local.put(at, len))? {
                transfers.puts.push((at, len));
            }
            if caller.try_start(pe, SECOND_HALF + at, local.get(SECOND_HALF + at, len))? {
                transfers.gets.push((SECOND_HALF + at, len));
            }
            at += len.next_multiple_of(8);
        }
        Ok(transfers)
    }

    fn check_puts_arrived(&self, target: &Memory, when: &str) -> Checked {
        let sent = pattern(0, SECOND_HALF);
        self.puts.iter().try_for_each(|&(at, len)| {
            let arrived = target.read(at, len) == sent[at..at + len];
            ensure(arrived, format_args!("a put of {len} bytes has not delivered them {when}"))
        })
    }

    fn check_all_arrived(&self, target: &Memory, when: &str) -> Checked {
        self.check_puts_arrived(target, when)?;
        self.gets.iter().try_for_each(|&(at, len)| {
            let arrived = self.local.read(at, len) == target.read(at, len);
            ensure(arrived, format_args!("a get of {len} bytes has not fetched them {when}"))
        })
    }
}

/// Checks that short operations on the bystander complete, and that `test` says so.
fn check_bystander<T: Transport>(scene: &Scene<'_, T>, caller: &mut Caller<'_>) -> Checked {
    let pe = scene.pes() - 1;
    let transfers = Transfers::start(scene, caller, pe, &LENGTHS[..2])?;
    let started = transfers.puts.len() + transfers.gets.len();
    ensure(started == 4, format_args!("the endpoint stays busy for PE {pe}, which is healthy"))?;
    caller.complete(Peers::One(pe), "operations on a healthy PE to complete")?;
    transfers.check_all_arrived(scene.memory(pe), "to or from a healthy PE")
}

fn a_stalled_peer_holds_up_nobody_else<T: Transport>(scene: &Scene<'_, T>) -> Checked {
    if !scene.can_stall() {
        return Err(Stop::Skipped("nothing stalls this transport: see `Threads::stall_with`"));
    }
    let mut caller = scene.connect()?;
    scene.stall_victim();
    let transfers = Transfers::start(scene, &mut caller, VICTIM, &LENGTHS[..2])?;
    check_bystander(scene, &mut caller)?;
    if caller.test(Peers::One(VICTIM), Completion::Remote)? {
        transfers.check_all_arrived(scene.memory(VICTIM), "although `test` says so")?;
    }
    scene.resume_victim();
    caller.complete(Peers::All, "operations to complete after the stall")?;
    transfers.check_all_arrived(scene.memory(VICTIM), "after the stall")
}

fn a_dead_peer_is_reported<T: Transport>(scene: &Scene<'_, T>) -> Checked {
    let mut caller = scene.connect()?;
    scene.kill_victim();
    let local = scene.new_buffer();
    let mut is_started = false;
    let outcome = caller.wait_for("the dead PE to be reported as `PeerFailed`", |caller| {
        is_started = is_started || caller.try_start(VICTIM, 0, local.get(0, 8))?;
        Ok(is_started && caller.test(Peers::One(VICTIM), Completion::Remote)?)
    })?;
    match outcome {
        Err(Error::PeerFailed { pe: VICTIM }) => {}
        Err(other) => ensure(false, format_args!("PE {VICTIM} died, but the error is: {other}"))?,
        Ok(()) => ensure(false, "a get from a dead PE was reported as complete")?,
    }
    caller.abandon(Peers::One(VICTIM))?;
    check_bystander(scene, &mut caller)?;
    caller.complete(Peers::All, "`test` to count abandoned operations as complete")
}

/// Overwrites buffers that the transport has given back, lets the victim catch up, and checks that
/// they were neither written nor read since. `caller` is the endpoint that had them, if it is open.
fn check_untouched<T: Transport>(
    scene: &Scene<'_, T>,
    caller: Option<&mut Caller<'_>>,
    transfers: &Transfers<'_>,
    after: &str,
) -> Checked {
    transfers.local.write(0, &vec![CANARY; SEGMENT_BYTES]);
    scene.resume_victim();
    scene.watch(caller, WATCH);
    let is_written = transfers.local.read(0, SEGMENT_BYTES).iter().any(|&byte| byte != CANARY);
    ensure(!is_written, format_args!("a get wrote to its buffer after {after}"))?;
    let is_read = scene.memory(VICTIM).read(0, SECOND_HALF).contains(&CANARY);
    ensure(!is_read, format_args!("a put read its buffer after {after}"))
}

fn abandon_frees_buffers<T: Transport>(scene: &Scene<'_, T>) -> Checked {
    let mut caller = scene.connect()?;
    scene.stall_victim();
    let transfers = Transfers::start(scene, &mut caller, VICTIM, &LENGTHS)?;
    caller.abandon(Peers::One(VICTIM))?;
    check_untouched(scene, Some(&mut caller), &transfers, "`abandon` returned true")?;
    check_bystander(scene, &mut caller)
}

fn release_buffer_frees_buffers<T: Transport>(scene: &Scene<'_, T>) -> Checked {
    let mut caller = scene.connect()?;
    // Each length is tried alone, since a transport may be able to release only some.
    for len in LENGTHS {
        scene.memory(VICTIM).write(0, &vec![0; SECOND_HALF]);
        scene.stall_victim();
        let transfers = Transfers::start(scene, &mut caller, VICTIM, &[len])?;
        if caller.release_buffer(transfers.local) {
            check_untouched(scene, Some(&mut caller), &transfers, "`release_buffer` said true")?;
        }
        scene.resume_victim();
        caller.complete(Peers::All, "operations to complete after `release_buffer`")?;
        transfers.check_puts_arrived(scene.memory(VICTIM), "after `release_buffer`")?;
    }
    Ok(())
}

fn dropping_an_endpoint_frees_buffers<T: Transport>(scene: &Scene<'_, T>) -> Checked {
    let mut caller = scene.connect()?;
    scene.stall_victim();
    let transfers = Transfers::start(scene, &mut caller, VICTIM, &LENGTHS)?;
    drop(caller);
    check_untouched(scene, None, &transfers, "its endpoint was dropped")
}

/// A PE detaches alone when a barrier has failed, and then frees the memory. Its peers may be in
/// the middle of a put, and may start more.
fn a_detached_segment_is_out_of_reach<T: Transport>(scene: &Scene<'_, T>) -> Checked {
    let mut caller = scene.connect()?;
    scene.stall_victim();
    Transfers::start(scene, &mut caller, VICTIM, &LENGTHS)?;
    scene.detach_on_victim();
    let memory = scene.memory(VICTIM);
    memory.write(0, &vec![CANARY; SEGMENT_BYTES]);
    scene.resume_victim();
    scene.watch(Some(&mut caller), WATCH);
    // A transport may refuse these operations, drop them, or report the victim as failed.
    let later = Transfers::start(scene, &mut caller, VICTIM, &LENGTHS);
    scene.watch(Some(&mut caller), WATCH);
    let is_written = memory.read(0, SEGMENT_BYTES).iter().any(|&byte| byte != CANARY);
    ensure(!is_written, "a put wrote to a segment after `detach`")?;
    let is_read = later.is_ok_and(|later| later.local.read(0, SEGMENT_BYTES).contains(&CANARY));
    ensure(!is_read, "a get read a segment after `detach`")
}
