//! Handles that do not borrow their job.

use std::sync::Arc;
use std::thread;

use farput::gpu::{Cpu, Platform};
use farput::{
    Compare, Context, ContextOptions, CoreError, Device, Job, Loss, OwnedArray, OwnedContext,
    OwnedDevice, OwnedTeam, PeerState, Reduction, Result, Symmetric, ThreadSeat,
};

fn zeroed(job: &Job, len: usize) -> Result<OwnedArray<u64>> {
    job.own::<Symmetric<u64>>(|job| job.context().alloc_zeroed(len))
}

#[test]
fn owned_handles_work_on_threads_that_borrow_nothing() {
    let sums = farput::spawn(3, |job| {
        let pe = job.context();
        let context =
            job.own::<OwnedContext>(|job| job.new_ring_context(ContextOptions::default()))?;
        let team: OwnedTeam = job.own_team(pe.split_2d(&pe.team_world(), 2)?.0)?;
        let cpu: Arc<dyn Platform> = Arc::new(Cpu);
        let device: OwnedDevice = job.own::<Device>(|job| job.device_on(&cpu))?;
        let mut array = zeroed(job, 1)?;
        let worker = thread::spawn(move || -> Result<u64> {
            array.with_mut(|job, array| job.context().resize(array, 2))?;
            let (pe, words) = (context.get().context(), array.get());
            pe.write(words, &[1, 10 * pe.pe() as u64])?;
            pe.quiet()?;
            pe.reduce(team.get(), words, words, Reduction::Sum)?;
            let sum = pe.g(words.at(0), pe.pe())? + pe.g(words.at(1), pe.pe())?;
            assert_ne!(device.get().address(words)?, 0);
            array.consume(|job, array| job.context().free(array))?;
            Ok(sum)
        });
        let sum = worker.join().unwrap()?;
        assert_eq!(pe.heap_usage().used, 0);
        Ok(sum)
    });
    assert_eq!(sums.unwrap(), [12, 12, 21]);
}

#[test]
fn dropping_a_hold_leaves_the_pe_in_its_job() {
    let states = farput::spawn(2, |job| {
        drop(job.hold());
        job.context().barrier_all()?;
        let state = job.context().peer_state(1 - job.context().pe())?;
        job.context().barrier_all()?;
        Ok(state)
    });
    assert_eq!(states.unwrap(), [PeerState::Running; 2]);
}

#[test]
fn handles_that_outlive_their_job_fail_and_keep_their_memory() {
    let run = |seat: ThreadSeat| -> Result<()> {
        let job = farput::Builder::new().start_in_seat(seat)?;
        let (pe, array) = (job.own::<Context>(|job| Ok(job.context()))?, zeroed(&job, 1)?);
        let (me, own) = (pe.get().pe(), pe.get().address(array.get(), pe.get().pe())?.unwrap());
        pe.get().write(array.get(), &[5])?;
        thread::scope(|scope| {
            let waiter = scope.spawn(|| pe.get().wait_until(array.get().at(0), Compare::Eq, 6));
            job.finish().unwrap();
            // The wait may see the peer finish before it sees this PE leave.
            let error = waiter.join().unwrap().unwrap_err();
            assert!(matches!(error, CoreError::Left | CoreError::PeerFinished { .. }), "{error}");
        });
        assert_eq!(pe.get().p(array.get().at(0), 1, 1 - me), Err(CoreError::Left));
        assert_eq!(pe.get().wait_until(array.get().at(0), Compare::Eq, 6), Err(CoreError::Left));
        assert_eq!(pe.get().barrier_all().map_err(|error| error.loss()), Err(Loss::Instance));
        // SAFETY: the handles keep the heap mapped, and nothing writes to it any more.
        assert_eq!(unsafe { own.cast::<u64>().read() }, 5);
        Ok(())
    };
    let pes = ThreadSeat::group(2).into_iter().map(|seat| thread::spawn(move || run(seat)));
    pes.collect::<Vec<_>>().into_iter().for_each(|pe| pe.join().unwrap().unwrap());
}

#[test]
fn a_team_of_another_job_is_refused() {
    let [one, other] = [(); 2]
        .map(|()| farput::Builder::new().start_in_seat(ThreadSeat::group(1).remove(0)).unwrap());
    let error = one.own_team(other.context().team_world()).unwrap_err();
    assert!(error.to_string().contains("only with the PE that made it"), "{error}");
}
