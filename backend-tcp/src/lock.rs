//! A lock that is released by a plain store.
//!
//! Every small operation takes the engine's lock. Releasing the standard mutex takes a second atomic
//! instruction, which was a fifth of the whole cost of a streamed put.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::thread::futex;

/// How often a contender tries before it sleeps.
const SPINS: u32 = 100;

/// A release may miss a contender that has only just come, so no sleep lasts longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub struct Lock<T> {
    /// 1 while it is held.
    word: AtomicU32,
    /// How many threads are waiting for it.
    contenders: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the one thread that has a guard reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { word: 0.into(), contenders: 0.into(), value: value.into() }
    }

    #[inline]
    fn try_lock(&self) -> Option<Guard<'_, T>> {
        (self.word.swap(1, Acquire) == 0).then(|| Guard(self, PhantomData))
    }

    pub fn is_held(&self) -> bool {
        self.word.load(Relaxed) != 0
    }

    /// The lock, unless another thread has it or is waiting for it.
    #[inline]
    pub fn lock_if_free(&self) -> Option<Guard<'_, T>> {
        let is_free = self.contenders.load(Relaxed) == 0 && !self.is_held();
        is_free.then(|| self.try_lock()).flatten()
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.contend())
    }

    #[cold]
    fn contend(&self) -> Guard<'_, T> {
        self.contenders.fetch_add(1, Relaxed);
        loop {
            for _ in 0..SPINS {
                if let Some(guard) =
                    (self.word.load(Relaxed) == 0).then(|| self.try_lock()).flatten()
                {
                    self.contenders.fetch_sub(1, Relaxed);
                    return guard;
                }
                std::hint::spin_loop();
            }
            // However the sleep ends, the loop tries again.
            let limit = LONGEST_SLEEP.try_into().ok();
            let _ = futex::wait(&self.word, futex::Flags::PRIVATE, 1, limit.as_ref());
        }
    }
}

/// The marker keeps a guard from being shared between threads unless its value can be.
pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and it is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // Release: the next holder, who acquires the word, sees all that this one did.
        self.0.word.store(0, Release);
        if self.0.contenders.load(Relaxed) > 0 {
            let _ = futex::wake(&self.0.word, futex::Flags::PRIVATE, 1);
        }
    }
}

#[test]
fn it_admits_one_thread_at_a_time() {
    let lock = Lock::new(0);
    let count = || {
        for nth in 0..2000 {
            let mut guard = lock.lock();
            let before = *guard;
            assert!(lock.lock_if_free().is_none());
            (nth % 500 == 0).then(|| std::thread::sleep(LONGEST_SLEEP));
            *guard = before + 1;
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(count)));
    assert_eq!(lock.lock_if_free().as_deref(), Some(&8000));
}
