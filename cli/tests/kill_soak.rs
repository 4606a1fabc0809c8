//! Kills a random PE at a random moment, round after round. `SOAK_ROUNDS` and `SOAK_SEED` say how
//! many rounds, and from which seed.

use std::io::Read;
use std::process::Stdio;
use std::time::Duration;

use farput::{Builder, Error, Loss, Reduction};
use farput_test_support::pes::*;
use rustix::process::{Signal, getpid, kill_process};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Start,
    Collective,
    Lock,
    End,
}

#[derive(Debug)]
struct Plan {
    size: usize,
    victim: usize,
    phase: Phase,
    /// The time from the start of the phase to the kill.
    delay: Duration,
}

fn number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn seeds() -> impl Iterator<Item = u64> {
    (number("SOAK_SEED", 0)..).take(number("SOAK_ROUNDS", 24) as usize)
}

/// Up to `longest` microseconds. Every order of magnitude is as likely, so both early and late
/// moments are hit.
fn random_delay(random: &mut fastrand::Rng, longest: f64) -> Duration {
    Duration::from_micros(longest.powf(0.5 + random.f64() / 2.0) as u64)
}

fn die_after(delay: Duration) {
    std::thread::spawn(move || {
        std::thread::sleep(delay);
        kill_process(getpid(), Signal::KILL)
    });
}

impl Plan {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..=6);
        let phase = [Phase::Start, Phase::Collective, Phase::Lock, Phase::End][seed as usize % 4];
        let longest: f64 = if phase == Phase::Start { 50_000.0 } else { 3_000.0 };
        let delay = random_delay(&mut random, longest);
        Self { size, victim: random.usize(..size), phase, delay }
    }

    fn enter(&self, phase: Phase) {
        if rank() == self.victim && phase == self.phase {
            die_after(self.delay);
        }
    }

    /// The phase in which the victim is killed goes on until the kill.
    fn rounds(&self, phase: Phase) -> std::ops::Range<u64> {
        0..if phase == self.phase { u64::MAX } else { 5 }
    }

    fn live(&self) -> farput::Result<()> {
        self.enter(Phase::Start);
        let job = Builder::new().heap_size(1 << 20).start()?;
        let pe = job.context();
        let words = pe.alloc_zeroed::<u64>(2)?;
        self.enter(Phase::Collective);
        self.rounds(Phase::Collective).try_for_each(|_| pass_round(pe))?;
        self.enter(Phase::Lock);
        for _ in self.rounds(Phase::Lock) {
            let held = pe.lock(words.at(0))?;
            // Touching every PE ends the loop also where the lock happens to stay free.
            (0..pe.size()).try_for_each(|peer| pe.add(words.at(1), 1, peer))?;
            held.unlock()?;
        }
        self.enter(Phase::End);
        job.finish()
    }
}

#[test]
fn no_death_leaves_anything_hanging_or_behind() {
    if is_pe() {
        let plan = Plan::new(number("SOAK_SEED", 0));
        let outcome = plan.live();
        while rank() == plan.victim {
            std::thread::park();
        }
        return match outcome {
            Err(error) if error.loss() != Loss::Peer(plan.victim) => say(error),
            Ok(()) if matches!(plan.phase, Phase::Collective | Phase::Lock) => say("no error"),
            _ => say("as expected"),
        };
    }
    let folder = format!("{}/kill-soak-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::create_dir_all(&folder).unwrap();
    for seed in seeds() {
        let plan = Plan::new(seed);
        let size = plan.size.to_string();
        let mut command =
            under(&[env!("CARGO_BIN_EXE_farput"), "run", "--grace=forever", "-n", &size]);
        command.env("SOAK_SEED", seed.to_string()).env("TMPDIR", &folder).current_dir(&folder);
        // With no deadline, a hang cannot be hidden by a timeout.
        let mut job = Pe::start(command.env("FARPUT_START_TIMEOUT", "none").stderr(Stdio::piped()));
        let (status, mut said) = (job.status(), String::new());
        job.child.stderr.take().unwrap().read_to_string(&mut said).unwrap();
        let context = format!("seed {seed}, {plan:?}: {said}");
        assert_eq!(job.hear_all(), vec!["as expected"; plan.size - 1], "{context}");
        assert_eq!(status.code(), Some(137), "{context}");
        assert!(said.starts_with(&format!("farput: PE {} ", plan.victim)), "{context}");
    }
    std::fs::remove_dir(&folder).expect("the jobs left files behind");
    let shared = std::fs::read_dir("/dev/shm").into_iter().flatten().flatten();
    assert!(
        !shared
            .map(|entry| entry.file_name())
            .any(|name| name.to_string_lossy().contains("farput"))
    );
}

/// The size of a job, and its two victims. The first dies among collectives, and the second while
/// the survivors shrink the job, or soon after.
fn two_deaths(seed: u64) -> (usize, [(usize, Duration); 2]) {
    let mut random = fastrand::Rng::with_seed(seed);
    let size = random.usize(3..=6);
    let mut pes = Vec::from_iter(0..size);
    random.shuffle(&mut pes);
    let delays = [3_000.0, 100_000.0].map(|longest| random_delay(&mut random, longest));
    (size, [(pes[0], delays[0]), (pes[1], delays[1])])
}

/// Shrinks until both victims are left out. Gives a bit for each survivor, summed in the last job.
fn outlive_two_deaths(seed: u64) -> farput::Result<u64> {
    let (size, [first, second]) = two_deaths(seed);
    let mut job = Builder::new().heap_size(1 << 20).start()?;
    // Until every PE has started, a death would be one in start-up.
    let _ = job.context().barrier_all();
    if rank() == first.0 {
        die_after(first.1);
    }
    while job.context().size() > size - 2 {
        while pass_round(job.context()).is_ok() {}
        if rank() == second.0 {
            die_after(second.1);
        }
        job = loop {
            match job.shrink(None) {
                Err(Error::PeerFailed { .. } | Error::Disagreement(_)) => {}
                outcome => break outcome?.job,
            }
        };
    }
    let pe = job.context();
    let bits = pe.alloc::<u64>(1)?;
    pe.write(&bits, &[1 << rank()])?;
    pe.reduce(&pe.team_world(), &bits, &bits, Reduction::Sum)?;
    let survivors = pe.g(bits.at(0), pe.pe())?;
    pe.free(bits)?;
    job.finish().map(|()| survivors)
}

#[test]
fn survivors_shrink_to_one_job_though_another_dies_meanwhile() {
    if is_pe() {
        return say(format!("{:?}", outlive_two_deaths(number("SOAK_SEED", 0))));
    }
    for seed in seeds() {
        let (size, victims) = two_deaths(seed);
        let mut commands = by_hand(size);
        for command in &mut commands {
            command.env("SOAK_SEED", seed.to_string()).env("FARPUT_START_TIMEOUT", "none");
        }
        let expected: u64 = (1 << size) - 1 - victims.iter().map(|(pe, _)| 1 << pe).sum::<u64>();
        for (pe, mut process) in start_all(commands).into_iter().enumerate() {
            let survives = expected & 1 << pe != 0;
            let context = format!("seed {seed}, PE {pe} of {size}, victims {victims:?}");
            assert_eq!(process.status().success(), survives, "{context}");
            let said = Vec::from_iter(survives.then(|| format!("Ok({expected})")));
            assert_eq!(process.hear_all(), said, "{context}");
        }
    }
}

#[test]
fn the_launcher_spares_survivors_that_have_shrunk_their_job() {
    if is_pe() {
        let job = Builder::new().heap_size(1 << 20).start().unwrap();
        let left_out = job.context().alloc_zeroed::<u64>(1).unwrap();
        if rank() == 0 {
            job.context().wait_until(left_out.at(0), farput::Compare::Eq, 2).unwrap();
            std::process::exit(3);
        }
        let shrunk = job.shrink(Some(&[0])).unwrap().job;
        // PE 0 may exit before this is known to be complete.
        let _ = job.context().inc(left_out.at(0), 0).and(job.context().quiet());
        while job.context().failed_pes().next().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(300));
        shrunk.finish().unwrap();
        return say("spared");
    }
    let mut command = under(&[env!("CARGO_BIN_EXE_farput"), "run", "--grace=0", "-n", "3"]);
    let mut job = Pe::start(command.stderr(Stdio::null()));
    assert_eq!((job.status().code(), job.hear_all()), (Some(3), vec!["spared".into(); 2]));
}
