//! The handles that both C interfaces give out: jobs, contexts, teams and so on.
//!
//! A handle is a number and not an address. It names an entry of one table, and the entry holds the
//! same number while the handle is open. So one that is made up, closed or of the wrong kind is
//! found out by a single comparison, and nothing is read through it.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicUsize};

use farput::Error;

use crate::locked;

/// How many handles a process can have open. A handle's low 16 bits are its entry's index.
const ENTRIES: usize = 1 << 16;
/// Above the index is the [`Kind`]. Above that is a serial number, so that a closed handle differs
/// from the next one in the same entry.
const KIND_SHIFT: u32 = 16;
const COUNT_SHIFT: u32 = 24;

/// What a handle stands for. No kind is 0, so no small number is ever an open handle.
#[derive(Clone, Copy)]
pub enum Kind {
    Job = 1,
    Seats,
    Context,
    Team,
    Device,
    Communicator,
    Ep,
    #[cfg(feature = "nvshmem-compat")]
    NvshmemModule,
    ShmemContext,
    ShmemTeam,
}

/// A type that C holds by handle.
///
/// # Safety
///
/// No other type has the same `KIND`.
pub unsafe trait Handled: Send + Sync + 'static {
    const KIND: Kind;
}

/// `struct entry` in `shmem/c/mapped.h`.
#[repr(C)]
struct Entry {
    /// The handle, or 0 while the entry is free.
    handle: AtomicUsize,
    value: AtomicPtr<()>,
    /// For an OpenSHMEM context, the size, first PE and stride of its team. Otherwise zeros.
    fast_path: [AtomicI32; 3],
}

#[unsafe(export_name = "farputi_handles")]
static TABLE: [Entry; ENTRIES] = [const {
    Entry {
        handle: AtomicUsize::new(0),
        value: AtomicPtr::new(ptr::null_mut()),
        fast_path: [const { AtomicI32::new(0) }; 3],
    }
}; ENTRIES];

/// Which entries of the table are free.
struct FreeList {
    /// How many handles have been given out.
    count: usize,
    /// How many entries have ever been used, and which of those are free again.
    used: usize,
    free: Vec<usize>,
}

static FREE_LIST: Mutex<FreeList> = Mutex::new(FreeList { count: 0, used: 0, free: Vec::new() });

/// Whatever C has passed as a handle to a `T`.
#[repr(transparent)]
pub struct Handle<T>(usize, PhantomData<T>);

impl<T> Copy for Handle<T> {}
impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Default for Handle<T> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<T> Handle<T> {
    pub const NULL: Self = Self(0, PhantomData);
    /// In `shmem.h`, the world team or the default context.
    pub const FIRST: Self = Self(0x4671, PhantomData);
    /// In `shmem.h`, the shared team.
    pub const SECOND: Self = Self(0x4672, PhantomData);

    #[inline]
    fn entry(self) -> &'static Entry {
        &TABLE[self.0 % ENTRIES]
    }
}

impl<T: Handled> Handle<T> {
    /// Its value, if it is open, for as long as the call has this argument.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.until_closed()
    }

    /// Its value, if it is open. This is for OpenSHMEM, whose whole state is global: the caller
    /// keeps the reference only for the call that it serves.
    #[inline]
    pub fn until_closed(self) -> Option<&'static T> {
        let is_open = (self.0 >> KIND_SHIFT) as u8 == T::KIND as u8
            && self.entry().handle.load(Acquire) == self.0;
        // SAFETY: an open handle of this kind has a `T`. Both interfaces forbid closing a handle
        // while a call uses it.
        is_open.then(|| unsafe {
            NonNull::new_unchecked(self.entry().value.load(Relaxed)).cast().as_ref()
        })
    }

    /// Closes it and gives its value, if it is open.
    ///
    /// # Safety
    ///
    /// If it is open, it came from [`Registered::leak`], and no call is using it.
    pub unsafe fn close(self) -> Option<Box<T>> {
        self.get()?;
        let entry = self.entry();
        entry.handle.compare_exchange(self.0, 0, AcqRel, Relaxed).ok()?;
        entry.fast_path.iter().for_each(|word| word.store(0, Relaxed));
        // SAFETY: `Registered::new` made the box, and only one caller has passed the exchange above.
        let value = unsafe { Box::from_raw(entry.value.load(Relaxed).cast()) };
        locked(&FREE_LIST).free.push(self.0 % ENTRIES);
        Some(value)
    }
}

/// A value with an open handle, which closes when this is dropped.
pub struct Registered<T: Handled>(Handle<T>);

impl<T: Handled> Registered<T> {
    pub fn new(value: T) -> Result<Self, Error> {
        let handle = Handle(locked(&FREE_LIST).next(T::KIND)?, PhantomData);
        handle.entry().value.store(Box::into_raw(Box::new(value)).cast(), Relaxed);
        handle.entry().handle.store(handle.0, Release);
        Ok(Self(handle))
    }

    pub fn handle(&self) -> Handle<T> {
        self.0
    }

    /// Sets the words that OpenSHMEM's fast path in C reads from this handle's entry.
    pub fn set_fast_path(&self, words: [i32; 3]) {
        self.0
            .entry()
            .fast_path
            .iter()
            .zip(words)
            .for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Leaves the handle open until [`Handle::close`].
    pub fn leak(self) -> Handle<T> {
        std::mem::ManuallyDrop::new(self).0
    }

    /// Closes the handle, and keeps the value.
    pub fn into_inner(self) -> Box<T> {
        // SAFETY: it is leaked right here, and its owner closes it only when no call uses it.
        unsafe { self.leak().close() }.expect("an owned handle is open")
    }
}

impl<T: Handled> Deref for Registered<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the entry holds a `T` for as long as this owns it.
        unsafe { &*self.0.entry().value.load(Relaxed).cast() }
    }
}

impl<T: Handled> Drop for Registered<T> {
    fn drop(&mut self) {
        drop(Self(self.0).into_inner());
    }
}

impl FreeList {
    fn next(&mut self, kind: Kind) -> Result<usize, Error> {
        let index = self.free.pop().unwrap_or(self.used);
        if index == ENTRIES {
            return Err(Error::Limit {
                what: "open handles",
                need: ENTRIES as u64 + 1,
                limit: ENTRIES as u64,
                remedy: "close contexts and teams that are no longer used",
            });
        }
        self.used = self.used.max(index + 1);
        self.count += 1;
        Ok(self.count << COUNT_SHIFT | (kind as usize) << KIND_SHIFT | index)
    }
}

/// The open handles of one kind that a job owns.
pub struct Handles<T: Handled>(Mutex<Vec<Registered<T>>>);

impl<T: Handled> Handles<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn add(&self, value: T) -> Result<Handle<T>, Error> {
        Registered::new(value).map(|value| self.keep(value))
    }

    pub fn keep(&self, value: Registered<T>) -> Handle<T> {
        let handle = value.handle();
        locked(&self.0).push(value);
        handle
    }

    /// Closes `handle` and gives its value, if it is one of these.
    pub fn remove(&self, handle: Handle<T>) -> Option<Box<T>> {
        let mut open = locked(&self.0);
        let index = open.iter().rposition(|value| value.handle() == handle)?;
        Some(open.swap_remove(index).into_inner())
    }

    /// Closes those for which `keep` returns false. No other thread can close one meanwhile.
    pub fn retain(&self, mut keep: impl FnMut(&T) -> bool) {
        locked(&self.0).retain(|value| keep(value));
    }

    /// Calls `visit` for each. No other thread can close one meanwhile.
    pub fn for_each(&self, mut visit: impl FnMut(&T)) {
        locked(&self.0).iter().for_each(|value| visit(value));
    }
}
