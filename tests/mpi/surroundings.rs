//! MPI as a guest in the program's process: its exit, signals and descriptors.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use farput::Job;

use crate::launch::{Launch, builder};
use crate::operations::pass_around;

#[test]
fn an_exit_handler_from_before_the_start_can_use_the_job() {
    static JOB: Mutex<Option<Job>> = Mutex::new(None);
    extern "C" fn last_words() {
        let job = JOB.lock().unwrap().take().unwrap();
        pass_around(&job);
        job.finish().unwrap();
        println!("the handler is done");
    }
    let outcome = Launch::of(2).outcome(|| {
        // SAFETY: a panic in the handler aborts.
        unsafe { libc::atexit(last_words) };
        *JOB.lock().unwrap() = Some(builder().start().unwrap());
    });
    if let Some((status, text)) = outcome {
        assert_eq!((status, text.matches("the handler is done").count()), (0, 2), "{text}");
    }
}

/// A launcher that takes the first rank's exit for a crash kills the other meanwhile.
fn outlives_the_first_rank(keeps_job: bool) {
    extern "C" fn linger() {
        if LINGERS.load(Relaxed) {
            thread::sleep(Duration::from_millis(300));
            println!("the last rank has left");
        }
    }
    static LINGERS: AtomicBool = AtomicBool::new(false);
    static JOB: Mutex<Option<Job>> = Mutex::new(None);
    extern "C" fn finish() {
        JOB.lock().unwrap().take().into_iter().for_each(|job| job.finish().unwrap());
    }
    // It runs after the destructor that finalises MPI.
    #[used]
    #[unsafe(link_section = ".fini_array.00050")]
    static LINGER: extern "C" fn() = linger;

    let outcome = Launch::of(2).outcome(|| {
        // SAFETY: a panic in the handler aborts.
        unsafe { libc::atexit(finish) };
        let job = builder().start().unwrap();
        LINGERS.store(job.context().pe() == 1, Relaxed);
        *JOB.lock().unwrap() = Some(job);
        if !keeps_job {
            finish();
        }
    });
    if let Some((status, text)) = outcome {
        assert_eq!((status, text.matches("the last rank has left").count()), (0, 1), "{text}");
    }
}

#[test]
fn the_launcher_lets_a_slow_rank_exit() {
    outlives_the_first_rank(false);
}

#[test]
fn the_launcher_lets_a_slow_rank_exit_when_an_exit_handler_ends_the_job() {
    outlives_the_first_rank(true);
}

#[test]
fn exit_from_a_signal_handler_ends_the_job_with_its_status() {
    extern "C" fn exit_with_3(_: c_int) {
        // SAFETY: programs do this, though POSIX does not promise that it works.
        unsafe { libc::exit(3) }
    }
    let outcome = Launch::of(2).like_a_network().outcome(|| {
        let job = builder().start().unwrap();
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        // SAFETY: the handler is a plain function, and this thread never ends.
        unsafe {
            libc::signal(libc::SIGALRM, exit_with_3 as extern "C" fn(c_int) as usize);
            let communicating = libc::pthread_self();
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(100));
                libc::pthread_kill(communicating, libc::SIGALRM)
            });
        }
        // The other PE may be the first to exit.
        loop {
            let _ = pe.p(word.at(0), 1, 1 - pe.pe()).and_then(|()| pe.quiet());
        }
    });
    if let Some((status, text)) = outcome {
        // MPICH's launcher combines the statuses of all ranks, also of those that it kills.
        assert!(status & 3 == 3 && !text.contains("panicked"), "status {status}: {text}");
    }
}

#[test]
fn mpi_takes_neither_signals_nor_a_closed_standard_descriptor() {
    let tasks = || fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    Launch::of(2).like_a_network().run(|| {
        let own: Vec<_> = tasks().collect();
        // SAFETY: nothing reads the standard input.
        unsafe { libc::close(0) };
        let job = builder().start().unwrap();
        pass_around(&job);
        let input = fs::read_link("/proc/self/fd/0").unwrap_or("/".into());
        assert_eq!(input.to_str(), Some("/"), "only a placeholder may be there");
        for task in tasks().filter(|task| !own.contains(task)) {
            let Ok(status) = fs::read_to_string(task.join("status")) else { continue };
            let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
            let mask = u64::from_str_radix(mask.trim(), 16).unwrap();
            let blocks = |number: c_int| mask >> (number - 1) & 1 == 1;
            assert!(
                [libc::SIGINT, libc::SIGALRM, libc::SIGUSR1].map(blocks) == [true; 3],
                "{status}"
            );
        }
    });
}
