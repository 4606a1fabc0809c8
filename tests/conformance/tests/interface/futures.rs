//! Calls as futures, in a loop of the caller's own.

use std::cell::RefCell;
use std::pin::{Pin, pin};
use std::task::{self, Poll, Waker};
use std::time::Duration;

use farput_conformance::{Node, Simulator};
use farput_core::{
    Awaited, Compare, Condition, Error, Reduction, Result, Scan, SignalOp, Symmetric,
};

use crate::{NETWORKS, everywhere};

/// Polls `future` up to `polls` times, a tick apart. Also checks that it is `Send`.
pub fn poll<F: Future + Send + ?Sized>(
    node: &Node<'_>,
    mut future: Pin<&mut F>,
    polls: usize,
) -> Poll<F::Output> {
    for _ in 0..polls {
        let start = node.now();
        match future.as_mut().poll(&mut task::Context::from_waker(Waker::noop())) {
            // A simulated endpoint yields now and then, but a poll never waits for a peer.
            Poll::Pending => assert!(node.now() - start < Duration::from_secs(1)),
            ready => return ready,
        }
        node.sleep(Duration::from_millis(1));
    }
    Poll::Pending
}

pub fn finish<T>(node: &Node<'_>, future: impl Future<Output = T> + Send) -> T {
    match poll(node, pin!(future), usize::MAX) {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!(),
    }
}

#[test]
fn transfers_atomics_and_waits_are_awaited() {
    everywhere(2, |node| {
        let (words, flags) =
            (node.context().alloc_zeroed::<u64>(8)?, node.context().alloc_zeroed::<u64>(2)?);
        let (pe, other) = (node.context().nonblocking(), 1 - node.context().pe());
        finish(node, async {
            assert_eq!(pe.put(&words, vec![1, 2], other).await?, [1, 2]);
            pe.p(words.at(2), 3, other).await?;
            pe.quiet().await?;
            assert_eq!(pe.get([0; 3], &words, other).await?, [1, 2, 3]);
            assert_eq!(pe.fetch_add(words.at(0), 10, other).await?, 1);
            assert_eq!(pe.compare_swap(words.at(1), 2, 20, other).await?, 2);
            pe.max(words.at(2), 30, other).await?;
            pe.quiet_pe(other).await?;
            pe.put_signal(words.slice(3..)?, [40], flags.at(1), SignalOp::Add, 5, other).await?;
            assert_eq!(pe.wait_until(flags.at(1), Compare::Ge, 1).await?, 5);
            let (raised, mut indices) = (Condition::new(&flags, Compare::Eq, 5), [0; 2]);
            assert_eq!(pe.wait_until_any(raised).await?, Some(1));
            assert_eq!((pe.wait_until_some(raised, &mut indices).await?, indices[0]), (1, 1));
            pe.wait_until_all(raised.excluding(&[1, 0])).await?;
            pe.put_from(words.slice(4..)?, words.slice(..2)?, other).await?;
            pe.barrier_all().await?;
            pe.get_into(words.slice(6..)?, words.slice(2..)?, other).await?;
            assert_eq!(pe.get([0; 8], &words, 1 - other).await?, [11, 20, 30, 40, 11, 20, 30, 40]);
            assert_eq!(pe.g(words.at(0), 2).await, Err(Error::BadPe { pe: 2, size: 2 }));
            pe.sync_all().await
        })
    });
}

#[test]
fn an_awaited_collective_meets_a_blocking_one() {
    everywhere(3, |node| {
        let (pe, world) = (node.context(), &node.context().team_world());
        let (to, from) = (pe.alloc::<usize>(9)?, pe.alloc::<usize>(3)?);
        let me = pe.pe();
        pe.write(&from, &[me, 10 + me, 20 + me])?;
        macro_rules! gives {
            ($expected:expr, $call:ident($($argument:expr),*)) => {
                match me {
                    1 => pe.$call(world, $($argument),*)?,
                    _ => finish(node, pe.nonblocking().$call(world, $($argument),*))?,
                };
                let found = pe.local(to.slice(..$expected.len())?)?.iter().map(|cell| cell.load());
                assert_eq!(Vec::from_iter(found), $expected, stringify!($call));
            };
        }
        let (tens, sums) = (10 * me, [[0, 10], [1, 21], [3, 33]]);
        gives!([2, 12, 22], broadcast(&to, &from, 2));
        gives!([3, 33, 63], reduce(&to, &from, Reduction::Sum));
        gives!([0, 1, 2], fcollect(&to, from.slice(..1)?));
        gives!([1, 2, 12], collect(&to, from.slice(..me)?));
        gives!([tens, tens + 1, tens + 2], alltoall(&to, &from));
        gives!([3 * tens + 3], reduce_scatter(&to, &from, Reduction::Sum));
        gives!([tens], alltoall_strided(&to, 2, &from, 1, 1));
        gives!(sums[me], scan(&to, &from, Reduction::Sum, Scan::Inclusive));
        pe.barrier_all()
    });
}

#[test]
fn many_gets_share_one_round_trip() {
    let ran = Simulator::new(2).steady().run(|node| -> Result<()> {
        let (pe, words) = (node.context(), node.context().alloc::<usize>(1000)?);
        pe.write(&words, &Vec::from_iter(0..1000))?;
        pe.barrier_all()?;
        let get = |nth| Box::pin(pe.nonblocking().g(words.at(nth), 1 - pe.pe()));
        let (mut gets, cx) =
            (Vec::from_iter((0..1000).map(get)), &mut task::Context::from_waker(Waker::noop()));
        assert!(gets.iter_mut().all(|get| get.as_mut().poll(cx).is_pending()));
        node.sleep(Duration::from_millis(2));
        assert!(
            gets.iter_mut()
                .zip(0..)
                .all(|(get, nth)| get.as_mut().poll(cx) == Poll::Ready(Ok(nth)))
        );
        pe.barrier_all()
    });
    ran.unwrap();
}

thread_local! {
    static FREED: RefCell<Vec<Vec<u64>>> = const { RefCell::new(Vec::new()) };
}

/// A buffer that is overwritten and kept when it is dropped, so that a later write to it shows.
struct Watched(Vec<u64>);

impl AsMut<[u64]> for Watched {
    fn as_mut(&mut self) -> &mut [u64] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.fill(9);
        FREED.with_borrow_mut(|freed| freed.push(std::mem::take(&mut self.0)));
    }
}

#[test]
fn a_dropped_wait_ends_at_once_and_a_dropped_or_forgotten_get_harms_nothing() {
    everywhere(2, |node| {
        let (pe, words) = (node.context(), node.context().alloc_zeroed::<u64>(100)?);
        let mut wait = Box::pin(pe.nonblocking().wait_until(words.at(0), Compare::Eq, 1));
        assert!(poll(node, wait.as_mut(), 3).is_pending());
        let start = node.now();
        drop(wait);
        assert_eq!(node.now(), start);

        let get = || pe.nonblocking().get(Watched(vec![7; 100]), &words, 1 - pe.pe());
        let _ = poll(node, pin!(get()), 1);
        let mut forgotten = Box::pin(get());
        let _ = poll(node, forgotten.as_mut(), 1);
        std::mem::forget(forgotten);
        pe.quiet()?;
        // Had the dropped get still been in flight, it would have ended by now.
        assert!(FREED.with_borrow(|freed| freed.iter().all(|buffer| buffer == &[9; 100])));
        pe.barrier_all()
    });
}

#[test]
fn the_next_barrier_goes_on_with_a_dropped_one() {
    everywhere(3, |node| {
        let (pe, world) = (node.context(), &node.context().team_world());
        if pe.pe() == 0 {
            assert!(poll(node, pin!(pe.nonblocking().sync(world)), 100).is_pending());
            let refusal = pe.reduce_value(world, 1, Reduction::Sum).unwrap_err();
            assert!(refusal.to_string().contains("call that barrier again"), "{refusal}");
            let hurried =
                finish(node, pe.within(Duration::from_millis(50)).nonblocking().sync_all());
            assert!(matches!(
                hurried,
                Err(Error::Timeout { awaited: Awaited::Barrier { .. }, .. })
            ));
        } else {
            node.sleep(Duration::from_secs(5));
        }
        finish(node, pe.nonblocking().barrier(world))?;
        assert_eq!(pe.reduce_value(world, 1, Reduction::Sum)?, 3);
        Ok(())
    });
}

#[test]
fn a_dropped_collective_loses_its_team_and_no_other() {
    everywhere(2, |node| {
        let (pe, world) = (node.context(), &node.context().team_world());
        let team = pe.split_strided(world, 0, 1, 2)?.unwrap();
        // It takes several pieces, so the other member needs this one again.
        let mut data = vec![1_u64; 5000];
        if pe.pe() == 0 {
            let sum = pe.nonblocking().reduce_slice(&team, &mut data, Reduction::Sum);
            assert!(poll(node, pin!(sum), 20).is_pending());
            assert_eq!(pe.sync(&team), Err(Error::TeamLost));
        } else {
            node.sleep(Duration::from_secs(2));
            let sum = finish(node, pe.nonblocking().reduce_slice(&team, &mut data, Reduction::Sum));
            assert_eq!(sum, Err(Error::TeamAbandoned { pe: 0 }));
        }
        assert_eq!(pe.reduce_value(world, 1, Reduction::Sum)?, 2);
        Ok(())
    });
}

/// A turn that is left behind would be passed over only after 2 s, and a lock never.
#[test]
fn a_lock_that_is_dropped_at_any_poll_holds_nobody_up() {
    for capabilities in NETWORKS {
        let ran = Simulator::new(3).capabilities(capabilities).steady().run(|node| -> Result<()> {
            let (pe, words) = (node.context(), node.context().alloc_zeroed::<u64>(2)?);
            for polls in 1..30 {
                if let Poll::Ready(guard) =
                    poll(node, pin!(pe.nonblocking().lock(words.at(0))), polls)
                {
                    finish(node, guard?.unlock_nonblocking())?;
                }
                drop(poll(node, pin!(pe.nonblocking().try_lock(words.at(0))), polls));
                let guard = finish(
                    node,
                    pe.within(Duration::from_secs(1)).nonblocking().lock(words.at(0)),
                )?;
                pe.p(words.at(1), pe.g(words.at(1), 0)? + 1, 0)?;
                finish(node, guard.unlock_nonblocking())?;
            }
            pe.barrier_all()?;
            assert_eq!(pe.g(words.at(1), 0)?, 3 * 29);
            pe.barrier_all()
        });
        ran.unwrap();
    }
}

/// A lock's word and its home, which is PE 1 of 2.
fn lock_on_pe_1(node: &Node<'_>, words: &Symmetric<'_, u64>) -> Result<usize> {
    let pe = node.context();
    (0..words.len()).try_for_each(|index| pe.lock(words.at(index))?.unlock())?;
    pe.barrier_all()?;
    let mut on_pe_1 = vec![0; words.len()];
    pe.get(&mut on_pe_1, words, 1)?;
    pe.barrier_all()?;
    Ok(on_pe_1.iter().position(|&word| word != 0).expect("homes are spread"))
}

#[test]
fn a_claim_that_is_given_up_releases_the_lock_only_if_it_won() {
    for given_up_wins in [false, true] {
        let ran = Simulator::new(2).steady().run(|node| -> Result<()> {
            let (pe, words) = (node.context(), node.context().alloc_zeroed::<u64>(8)?);
            let word = words.at(lock_on_pe_1(node, &words)?);
            if pe.pe() == 0 {
                // Both read the free word, and then their claims are held up.
                let [mut first, mut second] =
                    [(); 2].map(|()| Box::pin(pe.nonblocking().try_lock(word)));
                assert!(poll(node, first.as_mut(), 1).is_pending());
                assert!(poll(node, second.as_mut(), 1).is_pending());
                node.sleep(Duration::from_millis(10));
                node.stall(1, true);
                assert!(poll(node, first.as_mut(), 1).is_pending());
                assert!(poll(node, second.as_mut(), 1).is_pending());
                let (given_up, kept) =
                    if given_up_wins { (first, second) } else { (second, first) };
                drop(given_up);
                // This draws a ticket before the claim is settled.
                let mut waiter = pin!(pe.nonblocking().lock(word));
                assert!(poll(node, waiter.as_mut(), 1).is_pending());
                node.stall(1, false);
                let guard = finish(node, kept)?;
                assert_eq!(guard.is_none(), given_up_wins);
                if let Some(guard) = guard {
                    assert!(poll(node, waiter.as_mut(), 3000).is_pending(), "two hold the lock");
                    guard.unlock()?;
                }
                let Poll::Ready(guard) = poll(node, waiter, 100) else { panic!("it stays held") };
                guard?.unlock()?;
            }
            pe.barrier_all()
        });
        ran.unwrap();
    }
}

#[test]
fn a_deadline_holds_when_polls_come_in_bursts() {
    let ran = Simulator::new(1).steady().run(|node| -> Result<()> {
        let (pe, flag) = (node.context(), node.context().alloc_zeroed::<u64>(1)?);
        let hurried = pe.within(Duration::from_secs(2)).nonblocking();
        let mut wait = pin!(hurried.wait_until(flag.at(0), Compare::Eq, 1));
        let ended = (0..20).position(|_| {
            let outcome = poll(node, wait.as_mut(), 3);
            node.sleep(Duration::from_millis(300));
            matches!(outcome, Poll::Ready(Err(Error::Timeout { .. })))
        });
        assert_eq!(ended, Some(7));
        Ok(())
    });
    ran.unwrap();
}
