//! Kills a random PE at a random moment, round after round. `SOAK_ROUNDS` and `SOAK_SEED` say how
//! many rounds, and from which seed.

use std::io::Read;
use std::process::Stdio;
use std::time::Duration;

use farput::{Builder, Loss};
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

impl Plan {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..=6);
        let phase = [Phase::Start, Phase::Collective, Phase::Lock, Phase::End][seed as usize % 4];
        let longest: f64 = if phase == Phase::Start { 50_000.0 } else { 3_000.0 };
        // Every order of magnitude is as likely, so both early and late moments are hit.
        let delay = Duration::from_micros(longest.powf(0.5 + random.f64() / 2.0) as u64);
        Self { size, victim: random.usize(..size), phase, delay }
    }

    fn enter(&self, phase: Phase) {
        if rank() == self.victim && phase == self.phase {
            let delay = self.delay;
            std::thread::spawn(move || {
                std::thread::sleep(delay);
                kill_process(getpid(), Signal::KILL)
            });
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
    for seed in (number("SOAK_SEED", 0)..).take(number("SOAK_ROUNDS", 24) as usize) {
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
