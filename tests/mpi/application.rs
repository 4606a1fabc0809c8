//! Programs that use MPI themselves.

use std::thread;

use farput::{Builder, Job, Loss};
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::*;
use mpi::{Threading, ffi};

use crate::launch::{Launch, builder};
use crate::operations::pass_around;

fn initialise(level: Threading) -> Universe {
    // SAFETY: no other thread runs yet.
    unsafe { farput::mpi::prepare() };
    mpi::initialize_with_threading(level).unwrap().0
}

fn start_on(builder: Builder, ranks: &SimpleCommunicator) -> farput::Result<Job> {
    let handle = {
        let _paused = farput::mpi::pause();
        // SAFETY: the communicator is live.
        unsafe { ffi::RSMPI_Comm_c2f(ranks.as_raw()) }
    };
    // SAFETY: as above.
    unsafe { builder.start_with_communicator(handle) }
}

fn sum(ranks: &SimpleCommunicator, mine: i32) -> i32 {
    let (_paused, mut sum) = (farput::mpi::pause(), 0);
    ranks.all_reduce_into(&mine, &mut sum, SystemOperation::sum());
    sum
}

#[test]
fn sub_communicators_are_jobs_and_mpi_stays_the_applications() {
    Launch::of(3).run(|| {
        let universe = initialise(Threading::Serialized);
        let (world, rank) = (universe.world(), universe.world().rank());
        // In reverse order, so that no PE's number is its rank in the world.
        let part = world.split_by_color_with_key(Color::with_value(rank % 2), -rank).unwrap();
        let expected = (part.rank() as usize, part.size() as usize);
        let job = start_on(builder(), &part).unwrap();
        {
            let _paused = farput::mpi::pause();
            drop(part);
        }
        assert_eq!((job.context().pe(), job.context().size()), expected);
        for round in 0..5 {
            pass_around(&job);
            assert_eq!(sum(&world, round), 3 * round);
        }
        drop(job);
        assert!(!mpi::environment::is_finalized());
        assert_eq!(sum(&world, rank), 3);
    });
}

#[test]
fn the_guard_first_sends_what_a_peer_is_waiting_for() {
    Launch::of(2).like_a_network().run(|| {
        let universe = initialise(Threading::Serialized);
        let job = builder().start().unwrap();
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        for round in 1..=10 {
            match pe.pe() {
                0 => pe.p(word.at(0), round, 1).unwrap(),
                _ => assert_eq!(pe.wait_until(word.at(0), farput::Compare::Eq, round), Ok(round)),
            }
            assert_eq!(sum(&universe.world(), 1), 2);
            pe.barrier_all().unwrap();
            assert_eq!(sum(&universe.world(), 1), 2);
        }
    });
}

#[test]
fn the_guard_keeps_other_threads_out_but_not_its_holder() {
    Launch::of(2).run(|| {
        let _universe = initialise(Threading::Serialized);
        let job = builder().start().unwrap();
        let (pe, other) = (job.context(), 1 - job.context().pe());
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        let paused = farput::mpi::pause();
        let patient = pe.within(std::time::Duration::from_millis(50));
        let held_up =
            thread::scope(|s| s.spawn(|| patient.p(word.at(0), 1, other)).join().unwrap());
        assert!(matches!(held_up, Err(farput::CoreError::Timeout { .. })), "{held_up:?}");
        pass_around(&job);
        drop(paused);
        assert_eq!(pe.g(word.at(0), other), Ok(0));
    });
}

#[test]
fn jobs_start_and_end_at_once_from_two_threads() {
    Launch::of(2).run(|| {
        let universe = initialise(Threading::Serialized);
        let copies = [universe.world().duplicate(), universe.world().duplicate()];
        // SAFETY: the communicators are live, here and in the threads.
        let handles = copies.each_ref().map(|copy| unsafe { ffi::RSMPI_Comm_c2f(copy.as_raw()) });
        // SAFETY: as above.
        let one_job =
            |handle| pass_around(&unsafe { builder().start_with_communicator(handle) }.unwrap());
        thread::scope(|scope| {
            for handle in handles {
                scope.spawn(move || (0..4).for_each(|_| one_job(handle)));
            }
        });
    });
}

#[test]
fn mpi_is_not_chosen_unasked_for_a_program_that_uses_it() {
    Launch::of(2).run(|| {
        let _universe = initialise(Threading::Serialized);
        let without_mpi = if crate::launch::has_two_hosts() {
            farput::Backend::Tcp
        } else {
            farput::Backend::Ipc
        };
        assert_eq!(Builder::new().start().unwrap().backend(), Some(without_mpi));
    });
}

#[test]
fn too_low_a_thread_level_is_named() {
    Launch::of(2).run(|| {
        let universe = initialise(Threading::Funneled);
        let error = start_on(builder(), &universe.world()).unwrap_err().to_string();
        assert!(error.contains("MPI_THREAD_SERIALIZED"), "{error}");
        assert_eq!(sum(&universe.world(), 1), 2);
    });
}

#[test]
fn a_null_communicator_is_refused() {
    Launch::of(1).run(|| {
        // SAFETY: no handle is looked at before MPI is initialised.
        let early = unsafe { builder().start_with_communicator(0) }.unwrap_err().to_string();
        assert!(early.contains("MPI_Init_thread"), "{early}");
        let _universe = initialise(Threading::Serialized);
        // SAFETY: the null communicator is allowed.
        let null =
            unsafe { builder().start_with_communicator(ffi::RSMPI_Comm_c2f(ffi::RSMPI_COMM_NULL)) };
        assert!(null.unwrap_err().to_string().contains("MPI_COMM_NULL"));
    });
}

#[test]
fn multiple_threads_work_or_the_error_says_what_to_change() {
    Launch::of(2).like_a_network().run(|| {
        let universe = initialise(Threading::Multiple);
        let job = builder().start();
        if farput::mpi::library_version().starts_with("Open MPI v4") {
            let error = job.unwrap_err().to_string();
            assert!(error.contains("rather than MPI_THREAD_MULTIPLE"), "{error}");
        } else {
            pass_around(&job.unwrap());
        }
        assert_eq!(sum(&universe.world(), 1), 2);
    });
}

#[test]
fn finalising_under_a_running_job_is_an_error_and_no_crash() {
    Launch::of(2).run(|| {
        let universe = initialise(Threading::Serialized);
        let job = builder().start().unwrap();
        let pe = job.context();
        pe.barrier_all().unwrap();
        pe.quiet().unwrap();
        sum(&universe.world(), 0);
        let paused = farput::mpi::pause();
        drop(universe);
        drop(paused);
        let error = pe.progress().unwrap_err();
        assert!(error.to_string().contains("MPI_Finalize"), "{error}");
        assert_eq!(error.loss(), Loss::Instance);
    });
}
