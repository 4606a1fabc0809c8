//! Members that disagree, do not come, or make bad calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farput::gpu::{Buffer, Kernels, Platform};
use farput::status::Waiter;
use farput::{Awaited, Builder, Communicator, CommunicatorOnStream, CommunicatorOptions};
use farput::{Compare, CoreError, GpuArray, Reduction};

use super::Member;
use crate::faults::{cause, ensure_refused, in_seats};
use crate::form::{Form, Rig};
use crate::{Outcome, ensure};
use farput_test_support::altered::Altered;

const LARGE: usize = 600_000;

type Call = for<'a> fn(CommunicatorOnStream<'a>, GpuArray<'a, f32>) -> farput::Result<()>;

fn sum(on: CommunicatorOnStream<'_>, array: GpuArray<'_, f32>, len: usize) -> farput::Result<()> {
    on.all_reduce(array.slice(0..len)?, array.slice(0..len)?, Reduction::Sum)
}

/// Every member gets an error, whichever algorithms their calls take, and no later call passes.
pub fn disagreement(rig: &Rig<'_>) -> Outcome {
    // What rank 1 calls, and what the others do.
    let pairs: [[Call; 2]; 5] = [
        [|on, array| sum(on, array, LARGE), |on, array| sum(on, array, 10)],
        [|on, array| sum(on, array, 10), |on, array| sum(on, array, LARGE)],
        [|on, array| sum(on, array, 11), |on, array| sum(on, array, 10)],
        [
            |on, array| on.all_reduce(array, array, Reduction::Max),
            |on, array| sum(on, array, LARGE),
        ],
        [|on, array| on.receive(array, 0), |on, _| on.barrier()],
    ];
    let (pe, world) = (rig.job.context(), rig.job.context().team_world());
    let (buffer, symmetric) =
        (Buffer::<f32>::zeroed(&rig.platform, LARGE)?, pe.alloc::<f32>(LARGE)?);
    let array = if pe.address(&symmetric, pe.pe())?.is_none() {
        (&symmetric).into()
    } else {
        GpuArray::from(&buffer)
    };
    for (nth, calls) in pairs.into_iter().enumerate() {
        let member = Member::new(rig, &world)?;
        calls[usize::from(world.rank() != 1)](member.on(), array)?;
        // This call may be refused already, if the mismatch has been noticed.
        let _ = member.on().barrier();
        member.queue.synchronize()?;
        let error = cause(member.communicator.check());
        ensure(
            matches!(error, Some(CoreError::CallMismatch { .. })),
            &format!("pair {nth} is a mismatch: {error:?}"),
        )?;
        let later = member.on().barrier().map_err(|error| error.loss());
        ensure(later == Err(farput::Loss::Context), "later calls are refused")?;
        member.meet()?;
        member.communicator.close()?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Absence {
    Dead,
    Finished,
    Late,
}

pub const ABSENCES: [Absence; 3] = [Absence::Dead, Absence::Finished, Absence::Late];

/// The job's status names the member that the others' kernels wait for, and only while they do.
pub fn late_in_status(rig: &Rig<'_>) -> Outcome {
    let (pe, world) = (rig.job.context(), rig.job.context().team_world());
    let (array, member) = (Buffer::<f32>::zeroed(&rig.platform, 10)?, Member::new(rig, &world)?);
    let kernel_waits = || -> Vec<String> {
        let status = rig.job.status();
        let waits = status.waits_of(0).iter().filter(|wait| wait.by == Waiter::Kernel);
        waits.map(ToString::to_string).collect()
    };
    let (is_late, since) = (pe.pe() + 1 == pe.size(), Instant::now());
    let expected =
        [format!("kernel: communicator: waiting for PE {} to join a collective", pe.pe())];
    while is_late && pe.size() > 1 && kernel_waits() != expected {
        ensure(since.elapsed() < Duration::from_secs(100), "the status shows the wait")?;
        std::thread::sleep(Duration::from_millis(10));
    }
    sum(member.on(), (&array).into(), 10)?;
    member.queue.synchronize()?;
    member.meet()?;
    ensure(!is_late || kernel_waits().is_empty(), "a wait that has ended is not shown")?;
    member.meet()?;
    Ok(member.communicator.close()?)
}

/// PE 1 never makes the call, and both other PEs name it.
pub fn absent(builder: &Builder, form: &Form, absence: Absence) -> Outcome {
    for len in [10, LARGE] {
        in_seats(3, |seat| {
            let short_timeout = builder.clone().timeout(Duration::from_millis(150));
            let job = if absence == Absence::Late { &short_timeout } else { builder }
                .start_in_seat(seat)?;
            let (pe, world) = (job.context().within(None), job.context().team_world());
            let rig = Rig::new(&job, form)?;
            let array = Buffer::<f32>::zeroed(&rig.platform, len)?;
            let ready = pe.alloc_zeroed::<u64>(3)?;
            let member = Member::new(&rig, &world)?;
            // PE 1 may be gone before this is known to be complete.
            let _ = pe.p(ready.at(pe.pe()), 1, 1).and(pe.quiet());
            if pe.pe() == 1 {
                (0..3).try_for_each(|other| {
                    pe.wait_until(ready.at(other), Compare::Eq, 1).map(drop)
                })?;
                match absence {
                    Absence::Dead => job.fail(),
                    Absence::Finished => job.leave(),
                    Absence::Late => pe.barrier_all()?,
                }
                return Ok(());
            }
            sum(member.on(), (&array).into(), len)?;
            member.queue.synchronize()?;
            let error = cause(member.communicator.check());
            let is_named = match error {
                Some(CoreError::PeerFailed { pe: 1 }) => absence == Absence::Dead,
                Some(CoreError::PeerFinished { pe: 1 }) => absence == Absence::Finished,
                Some(CoreError::Timeout { awaited: Awaited::Collective { pe: 1 }, .. }) => {
                    pe.barrier_all()?;
                    absence == Absence::Late
                }
                _ => false,
            };
            ensure(is_named, &format!("{error:?} names PE 1"))
        })?;
    }
    Ok(())
}

/// A PE that fails itself ends its own kernel's wait for a member that is only late.
pub fn giving_up(builder: &Builder, form: &Form) -> Outcome {
    let both = std::sync::Barrier::new(2);
    in_seats(2, |seat| {
        let job = builder.start_in_seat(seat)?;
        let (rig, world) = (Rig::new(&job, form)?, job.context().team_world());
        let member = Member::new(&rig, &world)?;
        both.wait();
        let mut error = Ok(Some(CoreError::PeerFailed { pe: 0 }));
        if world.rank() == 0 {
            let queued = member.on().barrier();
            job.fail();
            let ended = member.queue.synchronize().is_ok();
            error = queued.map(|()| cause(member.communicator.check()).filter(|_| ended));
        }
        both.wait();
        ensure(error == Ok(Some(CoreError::PeerFailed { pe: 0 })), &format!("{error:?} names PE 0"))
    })
}

/// A driver unregisters host memory only once all kernels have ended, and a PE that fails drops its
/// communicator before the others' kernels hear of that. So only `close` may unregister.
pub fn dropping(rig: &Rig<'_>) -> Outcome {
    let (world, gpu) = (rig.job.context().team_world(), Altered::new(&rig.platform));
    let kernels: Arc<dyn Kernels> = if rig.form.is_gpu() {
        rig.platform.clone().kernels(Communicator::SOURCE, &[])?.into()
    } else {
        super::on_cpu()?.clone()
    };
    let mut options = CommunicatorOptions::default();
    options.workspace_bytes = super::SMALL_WORKSPACE;
    let open = || {
        let platform: Arc<dyn Platform> = Arc::new(gpu.clone());
        rig.job.communicator_on(&world, &options, Ok((kernels.clone(), platform)))
    };
    let registered = || gpu.registered.lock().expect("nothing panics").len();
    open()?.close()?;
    ensure(registered() == 0, "closing unregisters every workspace")?;
    drop(open()?);
    ensure(registered() == world.size(), "dropping unregisters none")
}

/// Bad options fail on every PE. A bad call is refused before it is queued, so it stops nothing.
pub fn misuse(rig: &Rig<'_>) -> Outcome {
    let world = rig.job.context().team_world();
    let rank = world.rank();
    for ranks in [vec![rank, 1 - rank], vec![0], vec![0, 1, 1], vec![0, 1, 2]] {
        let refused =
            Member::with(rig, &world, |options| options.ranks = Some(ranks.clone())).is_err();
        ensure(refused, &format!("the ranks {ranks:?} are refused"))?;
    }
    for bytes in [100, (1 + rank) << 20] {
        let refused = Member::with(rig, &world, |options| options.workspace_bytes = bytes).is_err();
        ensure(refused, &format!("a workspace of {bytes} bytes is refused"))?;
    }
    let member = Member::new(rig, &world)?;
    let buffer = Buffer::from_slice(&rig.platform, &[1_f32; 9])?;
    let part = |range| GpuArray::from(&buffer).slice(range);
    let (on, first, last) = (member.on(), part(0..4)?, part(5..9)?);
    let too_short = [
        on.all_reduce(part(0..3)?, last, Reduction::Sum),
        on.all_gather(first, last),
        on.all_to_all_uneven(first, &[3, 3], last, &[3, 3]),
        part(5..10).map(drop),
    ];
    let invalid = [
        on.all_reduce(first, part(1..5)?, Reduction::Sum),
        on.all_reduce(first, last, Reduction::Xor),
        on.reduce_scatter(first, part(4..9)?, Reduction::Sum),
        on.all_gather(first, part(1..3)?),
        on.all_to_all_uneven(first, &[1], last, &[1, 1]),
        on.all_to_all_uneven(first, &[1, 1], last, &[2, 2]),
        on.send(first, rank),
    ];
    let bad_rank = [
        on.broadcast(first, last, 2),
        on.reduce(first, last, Reduction::Sum, 2),
        on.receive(first, 1 << 32),
    ];
    ensure_refused(too_short, invalid, bad_rank)?;
    member.run(|on| on.barrier())?;
    ensure(buffer.to_vec()? == [1.0; 9], "nothing was written")?;
    member.meet()
}
