//! Cases in which something goes wrong, or gets in the way.

use std::time::Duration;

use farput::farput_core::queue::status;
use farput::gpu::Buffer;
use farput::{Awaited, Builder, Compare, CoreError, Loss, ThreadSeat};

use crate::form::{Form, Rig};
use crate::{Outcome, ensure};

pub fn cause(outcome: farput::Result<()>) -> Option<CoreError> {
    outcome
        .err()
        .map(|error| error.details::<farput::gpu::DeviceStop>().map_or(error, |stop| stop.cause))
}

/// Checks that the first calls were refused for an array that is too short, the second for breaking
/// a rule, and the third for naming no PE.
pub fn ensure_refused(
    too_short: impl IntoIterator<Item = farput::Result<()>>,
    invalid: impl IntoIterator<Item = farput::Result<()>>,
    bad_pe: impl IntoIterator<Item = farput::Result<()>>,
) -> Outcome {
    fn all(
        outcomes: impl IntoIterator<Item = farput::Result<()>>,
        what: &str,
        is_expected: fn(&CoreError) -> bool,
    ) -> Outcome {
        outcomes.into_iter().map(cause).enumerate().try_for_each(|(nth, cause)| {
            let claim = format!("call {nth} is refused for {what}, but it gave {cause:?}");
            ensure(cause.as_ref().is_some_and(is_expected), &claim)
        })
    }
    all(too_short, "a short array", |cause| matches!(cause, CoreError::OutOfBounds { .. }))?;
    all(invalid, "a broken rule", |cause| matches!(cause, CoreError::Invalid { .. }))?;
    all(bad_pe, "a bad PE", |cause| matches!(cause, CoreError::BadPe { .. }))
}

pub fn misuse(rig: &Rig<'_>) -> Outcome {
    let pe = rig.job.context();
    let word = pe.alloc_zeroed::<u64>(2)?;
    let codes = [
        status::BAD_PE,
        status::BAD_PE,
        status::NOT_SYMMETRIC,
        status::NOT_SYMMETRIC,
        status::MISALIGNED,
        status::NOT_SYMMETRIC,
        status::WRONG_VERSION,
        status::BAD_OPCODE,
    ];
    for (mistake, code) in (0..).zip(codes) {
        let fresh = Rig::new(rig.job, rig.form)?;
        let mut handle = fresh.device.handle().to_words();
        handle[0] += u64::from(code == status::WRONG_VERSION);
        // SAFETY: the header refuses each mistake, which is what is tested.
        unsafe {
            fresh.form.run(
                "misuse",
                (1, 1),
                handle,
                fresh.arguments(&[fresh.device.address(&word)?, mistake, code]),
            )
        }?;
        fresh.verdict()?;
        let reported = cause(fresh.device.check());
        let right = match reported {
            Some(CoreError::Invalid { rule }) => {
                code == status::WRONG_VERSION && rule.contains("rebuild")
            }
            Some(CoreError::BadPe { pe: bad, size }) if mistake == 0 => {
                (bad, size) == (pe.size(), pe.size())
            }
            other => other.is_some_and(|error| status::encode(&error).0 == code),
        };
        ensure(right, &format!("the host names mistake {mistake}, not {reported:?}"))?;
        let loss = fresh.device.check().err().map(|error| error.loss());
        let is_lost = code == status::WRONG_VERSION || loss == Some(Loss::Context);
        ensure(is_lost, "a stop loses the context")?;
        let pointer = match mistake {
            2 | 5 => fresh.arguments(&[])[0],
            4 => fresh.device.address(&word)? + 4,
            _ => continue,
        };
        ensure(
            fresh.error_text().contains(&format!("{pointer:#x}")),
            "the host quotes the pointer",
        )?;
    }
    pe.barrier_all()?;
    ensure(pe.g(word.at(0), pe.pe())? | pe.g(word.at(1), pe.pe())? == 0, "no memory was touched")
}

pub fn timeout(rig: &Rig<'_>) -> Outcome {
    let words = rig.job.context().alloc_zeroed::<u64>(2)?;
    // SAFETY: the kernel uses two words.
    unsafe { rig.run_alone("time_out", (1, 1), &[rig.device.address(&words)?]) }?;
    let expected = CoreError::Timeout {
        awaited: Awaited::Variable { offset: words.offset() },
        after: Duration::from_millis(2),
    };
    ensure(cause(rig.device.check()) == Some(expected), "the host hears of the timeout")?;
    Ok(rig.device.check()?)
}

/// PE 1 of three fails while PE 0's kernel waits. The kernel then goes on with PE 2.
pub fn dead_peer(builder: &Builder, form: &Form) -> Outcome {
    let run = |seat| {
        let job = builder.start_in_seat(seat)?;
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1)?;
        match pe.pe() {
            0 => {
                let rig = Rig::new(&job, form)?;
                // SAFETY: the kernel uses one word.
                unsafe { rig.run_alone("survive", (1, 1), &[rig.device.address(&word)?]) }?;
                ensure(
                    cause(rig.device.quiet()) == Some(CoreError::PeerFailed { pe: 1 }),
                    "the host hears of the lost put",
                )?;
                pe.p(word.at(0), 6, 2)?;
            }
            1 => {
                pe.wait_until(word.at(0), Compare::Eq, 1)?;
                job.fail();
            }
            _ => {
                ensure(
                    pe.wait_until(word.at(0), Compare::Eq, 7)
                        == Err(CoreError::PeerFailed { pe: 1 }),
                    "the host's wait ends too",
                )?;
                pe.acknowledge_failure(1)?;
                pe.wait_until(word.at(0), Compare::Eq, 5)?;
                pe.p(word.at(0), 1, 0)?;
                pe.wait_until(word.at(0), Compare::Eq, 6)?;
            }
        }
        Ok(())
    };
    in_seats(3, run)
}

/// Runs PEs that start and end their jobs themselves.
pub fn in_seats(pes: usize, run: impl Fn(ThreadSeat) -> Outcome + Sync) -> Outcome {
    std::thread::scope(|scope| {
        let pes = ThreadSeat::group(pes).into_iter().map(|seat| scope.spawn(|| run(seat)));
        pes.collect::<Vec<_>>().into_iter().try_for_each(|pe| pe.join().expect("it does not panic"))
    })
}

/// A kernel whose puts never touch the ring still hears that their target has died.
pub fn dead_mapped_peer(builder: &Builder, form: &Form) -> Outcome {
    let verdict = std::sync::Mutex::new(Err("the kernel did not run".into()));
    let outcome = builder.spawn(2, |job| {
        let word = job.context().alloc_zeroed::<u64>(1)?;
        if job.context().pe() == 1 {
            job.context().wait_until(word.at(0), Compare::Eq, 1)?;
            return Err("PE 1 gives up".into());
        }
        let rig = Rig::new(job, form)?;
        // SAFETY: the kernel uses one word.
        let ran = unsafe {
            rig.run_alone("outlive", (1, 1), &[rig.device.address(&word)?, 30_000_000_000])
        };
        *verdict.lock().expect("nothing panics") = ran.and(ensure(
            cause(rig.device.quiet()) == Some(CoreError::PeerFailed { pe: 1 }),
            "the host hears of it too",
        ));
        Outcome::Ok(())
    });
    ensure(outcome.is_err(), "the job fails")?;
    verdict.into_inner().expect("nothing panics")
}

/// Driver calls that may block until a running kernel ends.
#[derive(Clone, Copy, Debug)]
pub enum Obstruction {
    FirstLaunch,
    FullQueue,
    Free,
}

/// A kernel that needs its proxy must finish while the host is stuck in the driver.
pub fn obstructed(rig: &Rig<'_>, obstruction: Obstruction) -> Outcome {
    let Form::Gpu(cuda, program) = rig.form else { return Err("it needs a GPU".into()) };
    let pe = rig.job.context();
    let (words, local, count) = (
        pe.alloc_zeroed::<u64>(3)?,
        Buffer::<u64>::zeroed(&rig.platform, 2)?,
        Buffer::<u64>::zeroed(&rig.platform, 1)?,
    );
    let (spare, unused) =
        (Buffer::<u8>::zeroed(&rig.platform, 8 << 20)?, cuda.compile(SOURCE_OF_ONE_KERNEL, &[])?);
    let (waiting, other, handle) = (cuda.stream()?, cuda.stream()?, rig.device.handle());
    let arguments = [
        rig.arguments(&[rig.device.address(&words)?, local.address(), 300_000_000]),
        rig.arguments(&[count.address()]),
    ];
    let [for_waiting, for_counting] =
        arguments.each_ref().map(|arguments| [handle.as_bytes(), bytemuck::cast_slice(arguments)]);
    program.prepare("increment")?;
    // SAFETY: the arguments are the kernels', and both streams end before what they use is dropped.
    let launches = unsafe {
        waiting.launch(program, "keep_waiting", (1, 1), &for_waiting)?;
        pe.wait_until(words.at(0), Compare::Eq, 1)?;
        match obstruction {
            Obstruction::FirstLaunch => other
                .launch(&unused, "count", (1, 1), &[&count.address().to_ne_bytes()])
                .map(|()| 1)?,
            Obstruction::FullQueue => (0..5000)
                .try_for_each(|_| waiting.launch(program, "increment", (1, 1), &for_counting))
                .map(|()| 5000)?,
            Obstruction::Free => {
                drop(spare);
                0
            }
        }
    };
    waiting.synchronize()?;
    other.synchronize()?;
    rig.verdict()?;
    ensure(
        count.to_vec()? == [launches] && pe.g(words.at(2), pe.pe())? > 100,
        "both sides did their work",
    )?;
    Ok(rig.device.quiet()?)
}

/// This kernel's stack is larger than what loading reserves, so its first launch makes the driver
/// allocate.
const SOURCE_OF_ONE_KERNEL: &str = r#"extern "C" __global__ void count(unsigned long long* word) {
    volatile char stack[4608];
    stack[*word] = 1;
    *word += stack[*word];
}"#;

/// The kernels were built for another heap or ring format than this device has.
pub fn mismatched_handle(rig: &Rig<'_>, setting: &str) -> Outcome {
    let word = rig.job.context().alloc_zeroed::<u64>(2)?;
    let arguments = [rig.device.address(&word)?, 6, status::WRONG_VERSION];
    // SAFETY: the header refuses the handle, which is what is tested.
    unsafe { rig.run_alone("misuse", (1, 1), &arguments) }?;
    ensure(rig.error_text().contains(setting), "the host names the setting")
}
