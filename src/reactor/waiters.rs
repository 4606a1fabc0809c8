//! The tasks that are waiting, and which of them to wake when. There is no thread or clock here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::task::Waker;
use std::time::{Duration, Instant};

use farput_core::{Cause, Watch};

/// A task is woken at once for this long after it began to wait. An answer often comes sooner than
/// another thread could report it.
const EAGER: Duration = Duration::from_micros(30);

/// How many tasks of a line are woken when one leaves it. With two, a run of tasks that can all go
/// on is woken in a few steps, and each costs at most two polls in vain.
const SUCCESSORS: usize = 2;

/// The pause between two looks at something that has been awaited for `waited`. It adds at most an
/// eighth to a wait, and at its longest costs about 1% of a core.
pub(super) fn pause_after(waited: Duration) -> Duration {
    (waited / 8).clamp(Duration::from_micros(10), Duration::from_millis(1))
}

struct Waiter {
    cause: Cause,
    /// When it began to wait for that, or last moved up in its line.
    since: Instant,
    /// Orders the waiters that have the same place in a line.
    arrival: u64,
    /// `None` from when it is woken until it asks again.
    sleep: Option<Sleep>,
}

struct Sleep {
    waker: Waker,
    /// When it is woken if it is first in its line, and when in any case.
    if_first: Instant,
    latest: Instant,
}

/// Wakers that the caller wakes or drops once it has unlocked, since either can run any code.
#[derive(Default)]
pub(super) struct Wakers {
    due: Vec<Waker>,
    replaced: Option<Waker>,
}

impl Wakers {
    pub(super) fn wake(self) {
        drop(self.replaced);
        self.due.into_iter().for_each(Waker::wake);
    }
}

#[derive(Default)]
pub(super) struct Waiters {
    by_id: HashMap<usize, Waiter>,
    arrivals: u64,
    /// These three list the waiters that sleep: by place and arrival, by memory, and by time.
    lines: BTreeMap<[u64; 3], BTreeSet<(u64, u64, usize)>>,
    watches: BTreeMap<usize, Watch>,
    deadlines: BTreeSet<(Instant, usize)>,
    /// The latest `since` of any waiter.
    last_news: Option<Instant>,
}

impl Waiters {
    /// How long to pause before the next [`tick`](Self::tick), or `None` if nobody sleeps.
    pub(super) fn pause(&self, now: Instant) -> Option<Duration> {
        let last_news = self.last_news.filter(|_| !self.deadlines.is_empty())?;
        Some(pause_after(now.saturating_duration_since(last_news)))
    }

    pub(super) fn insert(
        &mut self,
        id: usize,
        cause: Cause,
        limit: Duration,
        waker: Waker,
        now: Instant,
    ) -> Wakers {
        let mut wakers = Wakers { replaced: self.end_sleep(id), due: Vec::new() };
        if self.by_id.get(&id).is_none_or(|waiter| waiter.cause != cause) {
            wakers.due = self.remove(id, now).due;
            (self.arrivals, self.last_news) = (self.arrivals + 1, Some(now));
            self.by_id
                .insert(id, Waiter { cause, since: now, arrival: self.arrivals, sleep: None });
        }
        let waiter = self.by_id.get_mut(&id).expect("it was there, or has just been added");
        let waited = now.saturating_duration_since(waiter.since);
        if waited < EAGER {
            wakers.due.push(waker);
            return wakers;
        }
        let latest = now + limit;
        waiter.sleep = Some(Sleep { waker, if_first: now + pause_after(waited), latest });
        self.deadlines.insert((latest, id));
        match cause {
            Cause::Change(watch) => _ = self.watches.insert(id, watch),
            Cause::Turn { line, place } => {
                self.lines.entry(line).or_default().insert((place, waiter.arrival, id));
            }
        }
        wakers
    }

    /// Forgets a waiter, and wakes the next ones in its line.
    pub(super) fn remove(&mut self, id: usize, now: Instant) -> Wakers {
        let mut wakers = Wakers { replaced: self.end_sleep(id), due: Vec::new() };
        let Some(Waiter { cause: Cause::Turn { line, .. }, .. }) = self.by_id.remove(&id) else {
            return wakers;
        };
        for _ in 0..SUCCESSORS {
            let Some(&(.., next)) = self.lines.get(&line).and_then(BTreeSet::first) else { break };
            wakers.due.extend(self.end_sleep(next));
            // Its turn is likely near, so it is polled often again, but not eagerly.
            self.by_id.entry(next).and_modify(|waiter| waiter.since = now - EAGER);
            self.last_news = Some(now);
        }
        wakers
    }

    /// Wakes the first of each line if it is due, those whose memory has changed, and those whose
    /// time is up.
    pub(super) fn tick(&mut self, now: Instant, has_changed: impl Fn(&Watch) -> bool) -> Wakers {
        let is_due =
            |id: &usize| self.by_id[id].sleep.as_ref().is_some_and(|it| it.if_first <= now);
        let firsts = self.lines.values().filter_map(|line| Some(line.first()?.2)).filter(is_due);
        let changed = self.watches.iter().filter(|(_, watch)| has_changed(watch));
        let late = self.deadlines.range(..=(now, usize::MAX)).map(|&(_, id)| id);
        let ids = firsts.chain(changed.map(|(&id, _)| id)).chain(late).collect();
        self.wake(ids)
    }

    pub(super) fn wake_all(&mut self) -> Wakers {
        self.wake(self.deadlines.iter().map(|&(_, id)| id).collect())
    }

    fn wake(&mut self, ids: Vec<usize>) -> Wakers {
        Wakers {
            due: ids.into_iter().filter_map(|id| self.end_sleep(id)).collect(),
            replaced: None,
        }
    }

    /// Takes a waiter out of the lists of those that sleep, and gives its waker.
    fn end_sleep(&mut self, id: usize) -> Option<Waker> {
        let waiter = self.by_id.get_mut(&id)?;
        let Sleep { waker, latest, .. } = waiter.sleep.take()?;
        self.deadlines.remove(&(latest, id));
        match waiter.cause {
            Cause::Change(_) => _ = self.watches.remove(&id),
            Cause::Turn { line, place } => {
                let sleepers = self.lines.entry(line).or_default();
                sleepers.remove(&(place, waiter.arrival, id));
                if sleepers.is_empty() {
                    self.lines.remove(&line);
                }
            }
        }
        Some(waker)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};
    use std::task::Wake;

    use super::*;

    const LIMIT: Duration = Duration::from_secs(1);
    const MILLISECOND: Duration = Duration::from_millis(1);

    struct Task(usize, Arc<Mutex<Vec<usize>>>);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.1.lock().unwrap().push(self.0);
        }
    }

    #[test]
    fn only_the_front_of_a_line_is_woken_until_the_limit() {
        let (mut waiters, log, start) = (Waiters::default(), Arc::default(), Instant::now());
        let ask = |waiters: &mut Waiters, id: usize, now| {
            let cause = Cause::Turn { line: [1, 2, 3], place: 100 - id as u64 };
            waiters.insert(id, cause, LIMIT, Arc::new(Task(id, Arc::clone(&log))).into(), now)
        };
        let woken = |wakers: Wakers| {
            wakers.wake();
            std::mem::take(&mut *log.lock().unwrap())
        };
        for id in 0..100 {
            assert_eq!(woken(ask(&mut waiters, id, start)), [id], "at first it is polled eagerly");
            assert_eq!(woken(ask(&mut waiters, id, start + EAGER)), []);
        }
        for now in (1..50).map(|ticks| start + ticks * MILLISECOND) {
            assert_eq!(woken(waiters.tick(now, |_| false)), [99]);
            assert_eq!(woken(ask(&mut waiters, 99, now)), []);
            assert_eq!(woken(ask(&mut waiters, 5, now)), [], "a poll in vain wakes nobody");
        }
        let now = start + 50 * MILLISECOND;
        assert_eq!(woken(waiters.remove(99, now)), [98, 97]);
        assert_eq!(woken(waiters.tick(now, |_| false)), [96], "97 and 98 may never be polled");
        assert_eq!(woken(waiters.tick(now + LIMIT, |_| false)).len(), 96);
        assert_eq!(waiters.pause(now), None);
    }
}
