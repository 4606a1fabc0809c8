//! Futures of a whole job, on tokio and on an executor that only parks its thread.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use farput::{Compare, ContextOptions, Error, Job, OwnedContext, Reduction, Result, Symmetric};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap()
}

/// Polls `future` only when it is woken, so that a lost wake-up is a hang. Also counts the polls.
fn park_on<T>(future: impl Future<Output = T>) -> (T, u128) {
    struct Unpark(std::sync::mpsc::Sender<()>);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let ((sender, woken), mut future) = (std::sync::mpsc::channel(), pin!(future));
    let waker = Waker::from(Arc::new(Unpark(sender)));
    for polls in 1.. {
        match future.as_mut().poll(&mut std::task::Context::from_waker(&waker)) {
            Poll::Ready(value) => return (value, polls),
            Poll::Pending => woken.recv_timeout(Duration::from_secs(120)).expect("no wake-up"),
        }
    }
    unreachable!()
}

/// A context on which every operation takes a while, as it does on a network.
fn ring(job: &Job) -> Result<Arc<farput::Owned<OwnedContext<'static>, Job>>> {
    job.own::<OwnedContext>(|job| job.new_ring_context(ContextOptions::default())).map(Arc::new)
}

#[test]
fn ten_thousand_tasks_get_at_once() -> Result<()> {
    const TASKS: usize = 10_000;
    let ran = farput::spawn(2, |job| {
        let (pe, ring) = (job.context(), ring(job)?);
        let words = Arc::new(job.own::<Symmetric<usize>>(|job| job.context().alloc(TASKS + 1))?);
        pe.write(words.get(), &Vec::from_iter((0..=TASKS).map(|nth| 2 * nth + pe.pe())))?;
        pe.barrier_all()?;
        let other = 1 - pe.pe();
        runtime().block_on(async {
            let get = |nth: usize| {
                let (ring, words) = (ring.clone(), words.clone());
                async move {
                    let (pe, from) = (ring.get().context(), words.get().slice(nth..)?);
                    let pair = pe.nonblocking().get(vec![0; 2], from, other).await?;
                    assert_eq!(pair, [2 * nth + other, 2 * nth + 2 + other]);
                    Ok(())
                }
            };
            JoinSet::from_iter((0..TASKS).map(get))
                .join_all()
                .await
                .into_iter()
                .collect::<Result<()>>()?;
            pe.nonblocking().barrier_all().await
        })
    });
    ran.map(drop)
}

/// A slow machine polls less often, and a longer wait is allowed more polls, so this is no timed test.
#[test]
fn waiting_tasks_sleep_until_their_variables_change() -> Result<()> {
    const TASKS: usize = 200;
    let (job, polls, start) = (Job::start()?, Arc::new(AtomicUsize::new(0)), Instant::now());
    let flags = Arc::new(job.own::<Symmetric<u32>>(|job| job.context().alloc_zeroed(TASKS))?);
    let wait = |nth: usize| {
        let (flags, polls) = (flags.clone(), polls.clone());
        async move {
            let pe = flags.owner().context().nonblocking();
            let mut wait = pin!(pe.wait_until(flags.get().at(nth), Compare::Ne, 0));
            poll_fn(|cx| (polls.fetch_add(1, SeqCst), wait.as_mut().poll(cx)).1).await
        }
    };
    let seen = runtime().block_on(async {
        let tasks = JoinSet::from_iter((0..TASKS).map(wait));
        tokio::time::sleep(Duration::from_millis(300)).await;
        job.context().write(flags.get(), &[7; TASKS])?;
        tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()
    });
    assert_eq!(seen?, [7; TASKS]);
    let allowed = 300 + start.elapsed().as_millis() as usize / 10;
    assert!(polls.load(SeqCst) / TASKS <= allowed, "{polls:?} polls of {TASKS} tasks");
    job.finish()
}

#[test]
fn a_collective_sleeps_until_the_last_member_comes() -> Result<()> {
    let sums = farput::spawn(3, |job| {
        let (pe, start) = (job.context(), Instant::now());
        if pe.pe() == 2 {
            std::thread::sleep(Duration::from_millis(300));
        }
        let world = pe.team_world();
        let (sum, polls) =
            park_on(pe.nonblocking().reduce_value(&world, pe.pe() + 1, Reduction::Sum));
        assert!(polls <= 1000 + start.elapsed().as_millis() / 10, "{polls} polls");
        sum
    });
    assert_eq!(sums?, [6; 3]);
    Ok(())
}

#[test]
fn a_deadline_and_a_failure_wake_a_waiting_task() -> Result<()> {
    let ran = farput::spawn(2, |job| {
        let (pe, flag) = (job.context(), job.context().alloc_zeroed::<u64>(1)?);
        let hurried = pe.within(Duration::from_millis(20)).nonblocking();
        let (waited, _) = park_on(hurried.wait_until(flag.at(0), Compare::Eq, 1));
        assert!(matches!(waited, Err(Error::Timeout { .. })), "{waited:?}");
        pe.barrier_all()?;
        if pe.pe() == 1 {
            pe.wait_until(flag.at(0), Compare::Eq, 2)?;
            job.fail();
            return Ok(());
        }
        pe.p(flag.at(0), 2, 1)?;
        let (waited, _) = park_on(pe.nonblocking().wait_until(flag.at(0), Compare::Eq, 1));
        assert_eq!(waited, Err(Error::PeerFailed { pe: 1 }));
        Ok(())
    });
    ran.map(drop)
}

#[test]
fn tasks_of_one_thread_take_turns_at_a_lock() -> Result<()> {
    const TASKS: u64 = 50;
    let totals = farput::spawn(2, |job| {
        let words = Arc::new(job.own::<Symmetric<u64>>(|job| job.context().alloc_zeroed(2))?);
        let count = |_| {
            let words = words.clone();
            async move {
                let (pe, words) = (words.owner().context().nonblocking(), words.get());
                let guard = pe.lock(words.at(0)).await?;
                let old = pe.g(words.at(1), 0).await?;
                tokio::task::yield_now().await;
                pe.p(words.at(1), old + 1, 0).await?;
                guard.unlock_nonblocking().await
            }
        };
        let tasks = async { JoinSet::from_iter((0..TASKS).map(count)).join_all().await };
        let one_thread = Builder::new_current_thread().build().unwrap();
        one_thread.block_on(tasks).into_iter().collect::<Result<()>>()?;
        job.context().barrier_all()?;
        let total = job.context().g(words.get().at(1), 0);
        job.context().barrier_all().and(total)
    });
    assert_eq!(totals?, [2 * TASKS; 2]);
    Ok(())
}

#[test]
fn a_job_ends_with_futures_forgotten_and_tasks_waiting() -> Result<()> {
    let job = Job::start()?;
    let (ring, words) =
        (ring(&job)?, job.own::<Symmetric<u64>>(|job| job.context().alloc_zeroed(4))?);
    let cx = &mut std::task::Context::from_waker(Waker::noop());
    for _ in 0..10 {
        let pe = ring.get().context().nonblocking();
        let mut get = Box::pin(pe.get(vec![1; 4], words.get(), 0));
        let mut wait = Box::pin(pe.wait_until(words.get().at(0), Compare::Eq, 1));
        let _ = get.as_mut().poll(cx);
        assert!(wait.as_mut().poll(cx).is_pending());
        std::mem::forget((get, wait));
    }
    drop(ring);
    let waiter = std::thread::spawn(move || {
        let pe = words.owner().context().nonblocking();
        park_on(pe.wait_until(words.get().at(0), Compare::Eq, 1)).0
    });
    job.finish()?;
    assert_eq!(waiter.join().unwrap(), Err(Error::Left));
    Ok(())
}
