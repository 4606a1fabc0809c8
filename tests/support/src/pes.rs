//! Tests whose PEs are processes. Each PE is this test program, running the same test again, in
//! which [`is_pe`] is then true.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use farput::{Context, CoreError};
use rustix::process::{Pid, Signal, kill_process};

const MARK: &str = "TEST_IS_PE";

/// The prefix that tells a PE's lines from the test harness's.
const SAID: &str = "said> ";

/// Whether this process is a PE, and not the test that started it.
pub fn is_pe() -> bool {
    std::env::var_os(MARK).is_some()
}

/// The rank that [`by_hand`] or `farput run` gave this process.
pub fn rank() -> usize {
    std::env::var("FARPUT_RANK").unwrap().parse().unwrap()
}

/// In a PE: tells the test something.
pub fn say(text: impl std::fmt::Display) {
    std::io::stdout().write_all(format!("{SAID}{text}\n").as_bytes()).unwrap();
}

/// In a PE: waits for [`Pe::tell`], or for the test to end.
pub fn listen() -> String {
    std::io::stdin().lines().next().unwrap().unwrap()
}

/// In a PE: checks that a put to the next PE arrives, and that a barrier passes.
pub fn pass_round(pe: Context<'_>) -> Result<(), CoreError> {
    let inbox = pe.alloc::<usize>(1)?;
    pe.p(inbox.at(0), pe.pe(), (pe.pe() + 1) % pe.size())?;
    pe.barrier_all()?;
    assert_eq!(pe.g(inbox.at(0), pe.pe())?, (pe.pe() + pe.size() - 1) % pe.size());
    pe.free(inbox)
}

/// `launcher`, which may be empty, followed by the command that runs this test as a PE.
pub fn under(launcher: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(launcher).arg(std::env::current_exe().unwrap());
    command.arg(std::thread::current().name().unwrap());
    command.args(["--exact", "--nocapture", "--include-ignored", "--quiet"]).env(MARK, "1");
    // With more test threads, the harness's main thread sleeps with a timeout. The check for a stuck
    // job would then assume that it might still wake up and end a wait.
    command.env("RUST_TEST_THREADS", "1");
    command
}

/// The commands of a job's PEs, with no launcher. Each has the prefix that `wrapper` gives it.
pub fn by_hand_under<'a>(size: usize, wrapper: impl Fn(usize) -> Vec<&'a str>) -> Vec<Command> {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    let nth = JOBS.fetch_add(1, Ordering::Relaxed);
    let job = format!("{} {nth} {:?}", std::process::id(), SystemTime::now());
    let pe = |rank: usize| {
        let mut command = under(&wrapper(rank));
        command.env("FARPUT_RANK", rank.to_string()).env("FARPUT_SIZE", size.to_string());
        command.env("FARPUT_JOB", &job);
        command
    };
    (0..size).map(pe).collect()
}

/// The commands of a job's PEs, with no launcher.
pub fn by_hand(size: usize) -> Vec<Command> {
    by_hand_under(size, |_| Vec::new())
}

/// Starts a process for each command.
pub fn start_all(commands: Vec<Command>) -> Vec<Pe> {
    commands.into_iter().map(|mut command| Pe::start(&mut command)).collect()
}

/// Starts them, and returns once each has said "ready".
pub fn start_until_ready(commands: Vec<Command>) -> Vec<Pe> {
    let mut pes = start_all(commands);
    pes.iter_mut().for_each(|pe| assert_eq!(pe.hear(), "ready"));
    pes
}

/// Waits for each process to exit with status 0.
pub fn finish_all(pes: impl IntoIterator<Item = Pe>) {
    pes.into_iter().for_each(Pe::finish);
}

/// A process of the test's, which is killed if the test ends first.
#[derive(Debug)]
pub struct Pe {
    /// The process.
    pub child: Child,
    out: BufReader<ChildStdout>,
}

impl Pe {
    /// Starts it, with pipes for its standard input and output.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { out: BufReader::new(child.stdout.take().unwrap()), child }
    }

    fn said(&mut self) -> impl Iterator<Item = String> {
        let lines = (&mut self.out).lines().map(Result::unwrap);
        lines.filter_map(|line| Some(line.split_once(SAID)?.1.to_owned()))
    }

    /// The next thing that it [`say`]s.
    pub fn hear(&mut self) -> String {
        self.said().next().expect("the PE ended without saying more")
    }

    /// All else that it says, sorted. It returns only when no process holds its output.
    pub fn hear_all(&mut self) -> Vec<String> {
        let mut lines: Vec<_> = self.said().collect();
        lines.sort_unstable();
        lines
    }

    /// Sends it a line, for its [`listen`].
    pub fn tell(&mut self, text: impl std::fmt::Display) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{text}").unwrap();
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for it to exit, and fails the test if it hangs.
    pub fn status(&mut self) -> ExitStatus {
        let since = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                return status;
            }
            assert!(since.elapsed() < Duration::from_secs(120), "a process hangs");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Waits for it to exit with status 0.
    pub fn finish(mut self) {
        assert_eq!(self.status().code(), Some(0));
    }
}

impl Drop for Pe {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
