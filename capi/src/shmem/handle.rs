//! The handles of teams and contexts. An entry is never freed, so that the use of a destroyed one
//! can be told, until many others have been destroyed and it is used again.

use std::cell::{Cell, UnsafeCell};
use std::collections::VecDeque;
use std::ptr;
use std::sync::Mutex;

use super::mapped::Members;
use crate::locked;

/// How many destroyed entries are kept from reuse.
const QUARANTINE: usize = 256;

#[repr(C)]
struct Entry<T> {
    /// All that C reads.
    members: Cell<Members>,
    value: UnsafeCell<Option<T>>,
}

/// A pointer to an entry, or one of the small numbers that `shmem.h` defines.
#[repr(transparent)]
pub(super) struct Handle<T>(*const Entry<T>);

// SAFETY: an entry changes only when it is made or destroyed, which the standard does not allow
// beside any other use of its handle.
unsafe impl<T: Send + Sync> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for Handle<T> {}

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

impl<T: 'static> Handle<T> {
    pub const INVALID: Self = Self(ptr::null());
    /// The world team, or the default context.
    pub const FIRST: Self = Self(ptr::without_provenance(1));
    /// The shared team.
    pub const SECOND: Self = Self(ptr::without_provenance(2));

    #[inline]
    fn entry(self) -> Option<&'static Entry<T>> {
        // SAFETY: any other handle came from `Pool::insert`, whose entries are leaked.
        (self.0.addr() > Self::SECOND.0.addr()).then(|| unsafe { &*self.0 })
    }

    /// Its value, unless it is predefined or destroyed.
    #[inline]
    pub fn get(self) -> Option<&'static T> {
        // SAFETY: it is not destroyed while a call uses it.
        unsafe { &*self.entry()?.value.get() }.as_ref()
    }

    fn set(self, members: Members, value: Option<T>) {
        let entry = self.entry().expect("a pool holds no predefined handle");
        entry.members.set(members);
        // SAFETY: no call uses an entry that is being made or destroyed.
        unsafe { *entry.value.get() = value };
    }
}

pub(super) struct Pool<T>(Mutex<Lists<T>>);

struct Lists<T> {
    live: Vec<Handle<T>>,
    /// Oldest first.
    destroyed: VecDeque<Handle<T>>,
}

impl<T: 'static> Pool<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Lists { live: Vec::new(), destroyed: VecDeque::new() }))
    }

    pub fn insert(&self, members: Members, value: T) -> Handle<T> {
        let Lists { live, destroyed } = &mut *locked(&self.0);
        let reused = if destroyed.len() > QUARANTINE { destroyed.pop_front() } else { None };
        let handle = reused.unwrap_or_else(|| {
            Handle(Box::leak(Box::new(Entry { members: Cell::default(), value: None.into() })))
        });
        handle.set(members, Some(value));
        live.push(handle);
        handle
    }

    pub fn live(&self) -> Vec<Handle<T>> {
        locked(&self.0).live.clone()
    }

    /// Destroys the values whose handles `keep` refuses.
    pub fn retain(&self, keep: impl Fn(Handle<T>) -> bool) {
        let Lists { live, destroyed } = &mut *locked(&self.0);
        for handle in live.extract_if(.., |handle| !keep(*handle)) {
            handle.set(Members::default(), None);
            destroyed.push_back(handle);
        }
    }
}
