//! Cases that only kernels which post to a NIC have. PE 0 posts, and the others lend their heaps.

use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use farput::farput_core::queue::status;
use farput::gpu::Buffer;
use farput::gpu::mlx5::Counters;
use farput::{Awaited, Builder, CoreError, Symmetric};

use super::model::Model;
use super::queue::{Behaviour, LOCAL_PROTECTION, REMOTE_ACCESS, RETRIES_EXCEEDED, Tally};
use crate::cases::scramble;
use crate::faults::cause;
use crate::form::{Form, Rig};
use crate::{Outcome, ensure};

pub type Case = fn(&Builder, &Form) -> Outcome;

pub const CASES: &[(&str, Case)] = &[
    ("counters that wrap", wrap),
    ("a full send queue", full_queue),
    ("a deadline on a full send queue", deadline),
    ("one doorbell for a warp", one_doorbell),
    ("order of writes", order_of_writes),
    ("lanes that scatter", scatter),
    ("order between NIC and proxy", order),
    ("error completions", errors),
    ("contexts in turn", contexts_in_turn),
];

pub const PATIENCE_NS: u64 = 10_000_000_000;

/// PE 0 of a job on a model of its own.
pub struct Sender<'a> {
    pub rig: Rig<'a>,
    pub model: &'a Model,
    words: &'a Symmetric<'a, u64>,
}

/// Runs `case` on PE 0, and returns what each PE's `len` words then hold.
pub fn with_sender(
    (builder, form): (&Builder, &Form),
    behaviour: Behaviour,
    (pes, len): (usize, usize),
    case: impl Fn(Sender<'_>) -> Outcome + Sync,
) -> Outcome<Vec<Vec<u64>>> {
    // The job's barrier would not do, since PE 0 may come to count a peer as failed.
    let (model, gate, verdict) = (Model::new(behaviour), Barrier::new(pes), Mutex::new(Ok(())));
    let heaps = model.serve(builder).spawn(pes, |job| -> Outcome<Vec<u64>> {
        let (pe, mut seen) = (job.context(), vec![0; len]);
        let words = std::mem::ManuallyDrop::new(pe.alloc_zeroed::<u64>(len)?);
        gate.wait();
        if pe.pe() == 0 {
            let sender =
                Rig::new(job, form).map(|rig| Sender { rig, model: &model, words: &words });
            *verdict.lock().expect("nothing panics") = sender.and_then(&case);
        }
        gate.wait();
        pe.read(&mut seen, &*words)?;
        Ok(seen)
    });
    model.verdict()?;
    verdict.into_inner().expect("nothing panics").and(heaps)
}

impl Sender<'_> {
    /// Runs a kernel of mlx5.cuh, and returns its findings.
    pub fn run(&self, name: &str, grid: (u32, u32), more: &[u64]) -> Outcome<Vec<u64>> {
        let findings = Buffer::<u64>::zeroed(&self.rig.platform, 8)?;
        let words = [&[findings.address(), self.rig.device.address(self.words)?], more].concat();
        // SAFETY: the header checks each access to the heap, and no kernel has more findings.
        unsafe { self.rig.run_alone(name, grid, &words) }?;
        Ok(findings.to_vec()?)
    }

    /// Fills PE 1's words from `seed`, and returns the kernel's status.
    fn flood(&self, seed: u64, limit_ns: u64) -> Outcome<u64> {
        let more = [self.words.len() as u64, seed, limit_ns, 1];
        Ok(self.run("flood", self.rig.form.grid(16, 256), &more)?[0])
    }

    pub fn counters(&self) -> Outcome<Counters> {
        Ok(self.rig.device.mlx5().ok_or("the device has queue pairs")?.counters(1)?)
    }

    fn reopen(self) -> Outcome<Self> {
        let Self { rig, model, words } = self;
        let (job, form) = (rig.job, rig.form);
        drop(rig);
        Ok(Self { rig: Rig::new(job, form)?, model, words })
    }

    fn await_queue(&self, entries: u64) -> Outcome {
        let start = Instant::now();
        while self.model.state().tally.longest_queue < entries {
            ensure(start.elapsed().as_secs() < 60, "the NIC hears of the entries")?;
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

pub fn is_flooded(words: &[u64], seed: u64) -> Outcome {
    ensure(words.iter().zip(seed..).all(|(&word, i)| word == scramble(i)), "every put arrived")
}

fn stalled() -> Behaviour {
    Behaviour { slots: 256, stalled: Some(1), ..Behaviour::default() }
}

/// Entries carry 16 bits of their count, and the completions' record 24.
fn wrap(builder: &Builder, form: &Form) -> Outcome {
    let behaviour = Behaviour { slots: 256, first: (1 << 24) - 1000, ..Behaviour::default() };
    let heaps = with_sender((builder, form), behaviour, (2, 140_000), |sender| {
        ensure(sender.flood(0, PATIENCE_NS)? == status::OK, "the kernel succeeds")?;
        ensure(sender.counters()?.entries == behaviour.first + 140_000, "each put is an entry")?;
        Ok(sender.rig.device.quiet()?)
    })?;
    is_flooded(&heaps[1], 0)
}

fn full_queue(builder: &Builder, form: &Form) -> Outcome {
    let heaps = with_sender((builder, form), stalled(), (2, 5000), |sender| {
        std::thread::scope(|scope| {
            let kernel = scope.spawn(|| sender.flood(0, PATIENCE_NS));
            // A warp waits until all its entries fit, and it may be the one that has to ring the
            // last doorbell.
            let heard = sender.await_queue(256 - 64);
            std::thread::sleep(Duration::from_millis(30));
            let (ended, longest) = (kernel.is_finished(), sender.model.state().tally.longest_queue);
            sender.model.state().behaviour.stalled = None;
            ensure(
                kernel.join().expect("it does not panic")? == status::OK,
                "the kernel succeeds",
            )?;
            heard.and(ensure(!ended && longest <= 256, "the kernel waits for room"))
        })
    })?;
    is_flooded(&heaps[1], 0)
}

fn deadline(builder: &Builder, form: &Form) -> Outcome {
    let case = |sender: Sender<'_>| {
        let (outcome, reported) = (sender.flood(0, 20_000_000), sender.rig.device.check());
        sender.model.state().behaviour.stalled = None;
        ensure(outcome? == status::TIMEOUT, "the kernel gives up")?;
        let expected = CoreError::Timeout {
            awaited: Awaited::Completion { pe: 1 },
            after: Duration::from_millis(20),
        };
        ensure(cause(reported) == Some(expected), "the host hears of it")?;
        // The next context on the queue pair goes on from its last doorbell.
        let sender = sender.reopen()?;
        ensure(sender.flood(9, PATIENCE_NS)? == status::OK, "a new context works")
    };
    is_flooded(&with_sender((builder, form), stalled(), (2, 5000), case)?[1], 9)
}

/// On CPU threads a warp has one lane.
fn one_doorbell(builder: &Builder, form: &Form) -> Outcome {
    let grid = form.grid(1, 32);
    let lanes = u64::from(grid.1);
    let heaps = with_sender((builder, form), stalled(), (2, 1 + lanes as usize), |sender| {
        let ran = sender.run("one_each", grid, &[]).and_then(|_| sender.await_queue(2 * lanes));
        sender.model.state().behaviour.stalled = None;
        ran.and(sender.rig.device.quiet().map_err(Into::into))?;
        let (counters, heard) = (sender.counters()?, sender.model.state().tally.doorbells);
        ensure((counters.entries, counters.doorbells, heard) == (2 * lanes, 1, 1), "it rings once")
    })?;
    ensure(heaps[1][0] == lanes, "every signal arrived")?;
    is_flooded(&heaps[1][1..], 0)
}

/// The NIC sees all entries at once, so it reverses whichever it may. Each kind has its own length.
fn order_of_writes(builder: &Builder, form: &Form) -> Outcome {
    let (grid, lanes) = (form.grid(1, 32), form.grid(1, 32).1 as usize);
    for (ordered_writes, fences) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let behaviour = Behaviour { ordered_writes, ..stalled() };
        let heaps = with_sender((builder, form), behaviour, (2, 4 * lanes), |sender| {
            sender.model.state().tally.writes = Some(Vec::new());
            let ran = sender.run("one_set_each", grid, &[fences]);
            sender.model.state().behaviour.stalled = None;
            ran.and(sender.rig.device.quiet().map_err(Into::into))?;
            let Tally { writes, executed: [_, _, reads, ..], .. } =
                sender.model.state().tally.clone();
            let expected =
                [16, 8, 4][..2 + fences as usize].iter().flat_map(|&len| vec![len; lanes]);
            ensure(writes == Some(expected.collect()), "signals follow data, and a fence holds")?;
            let needed = if ordered_writes { 0 } else { 1 + fences };
            ensure(reads == needed, &format!("a warp makes {needed} reads, not {reads}"))
        })?;
        ensure(heaps[1] == [1, 2, 3, 4 * fences].repeat(lanes), "every word arrived")?;
    }
    Ok(())
}

fn scatter(builder: &Builder, form: &Form) -> Outcome {
    let turns: u64 = if form.is_gpu() { 100_000 } else { 10_000 };
    let behaviour = Behaviour { slots: 256, ..Behaviour::default() };
    let heaps = with_sender((builder, form), behaviour, (4, 1 + turns as usize), |sender| {
        ensure(sender.run("scatter", form.grid(64, 200), &[turns])?[0] == status::OK, "all succeed")
    })?;
    for (pe, heap) in (1..).zip(&heaps[1..]) {
        let sent = (0..turns).map(scramble).map(|word| if 1 + word % 3 == pe { word } else { 0 });
        ensure(heap[1..].iter().copied().eq(sent.clone()), "each put reached its own PE")?;
        ensure(heap[0] == sent.filter(|&word| word != 0).count() as u64, "each add counted once")?;
    }
    Ok(())
}

/// The NIC is far slower than the proxy here, so the proxy's operations overtake the NIC's unless
/// something orders them.
fn order(builder: &Builder, form: &Form) -> Outcome {
    let behaviour = Behaviour { delay: Duration::from_millis(3), ..Behaviour::default() };
    let case = |sender: Sender<'_>| {
        let found = sender.run("sequences", (1, 1), &[])?;
        ensure(found[0] == status::OK, "all succeed")?;
        ensure(found[1] == 6, "without a fence, the model lets a put pass an add")?;
        ensure(found[2] == 5, "a fence or a channel keeps a write behind an add")?;
        ensure(found[3] == 0, "the proxy has no part in what the NIC can do")?;
        ensure(found[4] == (12 ^ 6) + 6, "fences order the proxy's atomic both ways")?;
        ensure(found[5] == 9, "a channel keeps the proxy's atomic behind a put")
    };
    with_sender((builder, form), behaviour, (2, 2), case).map(drop)
}

fn errors(builder: &Builder, form: &Form) -> Outcome {
    let own = CoreError::System { what: "a kernel's work request", source_name: "mlx5", code: 4 };
    let lost = (status::PEER_FAILED, CoreError::PeerFailed { pe: 1 });
    let syndromes = [
        (RETRIES_EXCEEDED, lost),
        (REMOTE_ACCESS, lost),
        (LOCAL_PROTECTION, (status::STOPPED, own)),
    ];
    // The kernel learns of the failure by a quiet, a get, an atomic by proxy, a wait that polls no
    // completion, and not at all.
    for ((syndrome, (code, error)), way) in
        syndromes.iter().flat_map(|&s| (0..5).map(move |way| (s, way)))
    {
        let behaviour = Behaviour { failing: Some((1, 7, syndrome)), ..Behaviour::default() };
        let survives = code == status::PEER_FAILED && way < 4;
        let heaps = with_sender((builder, form), behaviour, (3, 21), |sender| {
            let found = sender.run("meet_failure", (1, 1), &[way])?;
            let expected =
                if way == 4 { [0; 3] } else { [code, if survives { 0 } else { code }, code] };
            let said = format!("way {way} finds {expected:?} for {syndrome:#x}, not {found:?}");
            ensure(found[..3] == expected, &said)?;
            let reported = cause(sender.rig.device.quiet());
            ensure(reported == Some(error), &format!("the host says {error}, not {reported:?}"))
        })?;
        let before = (0..21).map(|i| if i <= 7 { i } else { 0 });
        ensure(heaps[1].iter().copied().eq(before), "only the puts before the failure arrived")?;
        ensure(heaps[2][0] == if survives { 77 } else { 0 }, "only a lost peer spares the others")?;
    }
    Ok(())
}

fn contexts_in_turn(builder: &Builder, form: &Form) -> Outcome {
    let heaps = with_sender((builder, form), Behaviour::default(), (2, 3000), |mut sender| {
        let refusal = sender.rig.job.device_on(&sender.rig.platform).err().map(|e| e.to_string());
        ensure(
            refusal.is_some_and(|said| said.contains("raise FARPUT_MLX5")),
            "a second is refused",
        )?;
        ensure(
            sender.rig.device.compiler_options().contains(&"-DFARPUT_MLX5"),
            "it has an option",
        )?;
        for seed in 0..3 {
            // The completions are left for the next context to take.
            sender.run("flood", form.grid(4, 64), &[3000, seed, PATIENCE_NS, 0])?;
            sender = sender.reopen()?;
        }
        ensure(sender.counters()?.entries == 9000, "each went on from the last")
    })?;
    is_flooded(&heaps[1], 2)
}
