//! A handle together with what it borrows.
//!
//! The core borrows all its storage, and this crate has to own it. This is the only file that
//! hides a lifetime to do so. It works as the `self_cell` crate does, whose cells cannot be generic.

use std::cell::UnsafeCell;
use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;

use farput_core::{Context, ContextState, Endpoint, Symmetric, SymmetricHeap, Team, World};

use crate::Result;

/// A type that borrows for one lifetime, and so can be [`Owned`].
///
/// It is implemented for the type with `'static` in that place, which only serves as its name.
pub trait Borrower: 'static {
    /// The type when it borrows for `'a`.
    type At<'a>;

    /// Returns its argument. That this compiles shows that the borrow may be shortened.
    fn shorten<'short, 'long: 'short>(value: &'short Self::At<'long>) -> &'short Self::At<'short>;
}

/// Implements [`Borrower`]: `borrower!(Name<'static> => Name<'a>)`, with that very `'a`.
macro_rules! borrower {
    ($name:ty => $at:ty $(, for any $generic:ident)?) => {
        impl$(<$generic: 'static>)? $crate::owned::Borrower for $name {
            type At<'a> = $at;

            #[inline]
            fn shorten<'s, 'l: 's>(value: &'s Self::At<'l>) -> &'s Self::At<'s> {
                value
            }
        }
    };
}
pub(crate) use borrower;

borrower!(Context<'static> => Context<'a>);
borrower!(Team<'static> => Team<'a>);
borrower!(Symmetric<'static, T> => Symmetric<'a, T>, for any T);
borrower!(World<'static> => World<'a>);
borrower!(ContextState<'static> => ContextState<'a>);
borrower!(SymmetricHeap<'static> => SymmetricHeap<'a>);
borrower!(Box<dyn Endpoint> => Box<dyn Endpoint + 'a>);

/// A handle `H` that keeps alive the `O` that it borrows, so that it can be stored anywhere, sent to
/// another thread or given to another language. The handle is always dropped first.
///
/// [`Job::own`](crate::Job::own) makes one that borrows a job. [`Owned::new`] takes any owner,
/// also another `Owned`:
///
/// ```
/// use std::sync::Arc;
/// use farput::{Job, Owned, OwnedTeam, TeamSegment};
///
/// fn scratch_of(team: &Arc<OwnedTeam>) -> farput::Result<Owned<TeamSegment<'static>, OwnedTeam>> {
///     Owned::new(team.clone(), |team| team.owner().add_segment(team.get(), 4096))
/// }
///
/// let job = Job::start()?;
/// let scratch = scratch_of(&Arc::new(job.own_team(job.context().team_world())?))?;
/// assert_eq!(scratch.get().as_slice::<u64>().len(), 512);
/// scratch.consume(|_, segment| segment.remove())?;
/// # Ok::<(), farput::Error>(())
/// ```
///
/// No borrow can get out of it:
///
/// ```compile_fail,E0505
/// fn escape(team: farput::OwnedTeam) -> usize {
///     let borrowed = team.get();
///     drop(team);
///     borrowed.size()
/// }
/// ```
///
/// ```compile_fail
/// fn escape(team: farput::OwnedTeam) -> farput::Team<'static> {
///     team.consume(|_, team| team)
/// }
/// ```
pub struct Owned<H: Borrower, O: ?Sized> {
    /// Always initialised. The wrapper keeps the compiler from assuming that the references inside
    /// stay valid to the end of a function that drops this value.
    handle: MaybeUninit<H::At<'static>>,
    owner: Arc<O>,
}

impl<H: Borrower, O: ?Sized + 'static> Owned<H, O> {
    /// Makes a handle from a borrow of `owner`, and keeps both.
    pub fn new(
        owner: Arc<O>,
        make: impl for<'o> FnOnce(&'o O) -> Result<H::At<'o>>,
    ) -> Result<Self> {
        // SAFETY: `make` accepts any lifetime, so only its result can keep this reference. That is
        // dropped before `owner`, and is only ever lent for a lifetime that the borrower cannot name.
        let handle = make(unsafe { &*Arc::as_ptr(&owner) })?;
        Ok(Self { handle: MaybeUninit::new(handle), owner })
    }

    /// The handle, to use as a borrowed one.
    #[inline]
    pub fn get(&self) -> &H::At<'_> {
        // SAFETY: it is initialised until it is dropped or consumed.
        H::shorten(unsafe { self.handle.assume_init_ref() })
    }

    /// What the handle borrows.
    #[inline]
    pub fn owner(&self) -> &Arc<O> {
        &self.owner
    }

    /// Lends the handle to `change`, for a call such as [`Context::resize`].
    pub fn with_mut<'s, R>(
        &'s mut self,
        change: impl for<'o> FnOnce(&'o O, &'s mut H::At<'o>) -> R,
    ) -> R {
        // SAFETY: as in `new` and `get`.
        unsafe { change(&*Arc::as_ptr(&self.owner), self.handle.assume_init_mut()) }
    }

    /// Gives the handle to `end`, for a call such as [`Context::free`].
    pub fn consume<R>(self, end: impl for<'o> FnOnce(&'o O, H::At<'o>) -> R) -> R {
        let (handle, owner) = self.into_parts();
        // SAFETY: as in `new` and `get`. The owner lasts until `end` has returned.
        unsafe { end(&*Arc::as_ptr(&owner), handle.assume_init()) }
    }

    fn into_parts(self) -> (MaybeUninit<H::At<'static>>, Arc<O>) {
        let this = ManuallyDrop::new(self);
        // SAFETY: each field is read once, and `this` is never dropped.
        unsafe { (std::ptr::read(&this.handle), std::ptr::read(&this.owner)) }
    }
}

impl<H: Borrower, O: ?Sized> Drop for Owned<H, O> {
    fn drop(&mut self) {
        // SAFETY: it is initialised. Fields, and so the owner, are dropped only after this returns.
        unsafe { self.handle.assume_init_drop() }
    }
}

impl<H: Borrower, O: ?Sized + 'static> fmt::Debug for Owned<H, O>
where
    for<'a> H::At<'a>: fmt::Debug,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// An owner of any type, which only has to stay alive.
pub(crate) type Hidden = dyn Send + Sync;

/// An owner that is lent exclusively, so that nothing else may look at it.
struct Exclusive<O>(UnsafeCell<O>);

// SAFETY: a shared reference to it gives access to nothing.
unsafe impl<O: Send> Sync for Exclusive<O> {}

impl<H: Borrower> Owned<H, Hidden> {
    /// Makes a handle from an exclusive borrow of `parts`, and keeps both.
    pub(crate) fn lending<O: Send + 'static>(
        parts: O,
        make: impl for<'o> FnOnce(&'o mut O) -> Result<H::At<'o>>,
    ) -> Result<Self> {
        let owned = Owned::<H, _>::new(Arc::new(Exclusive(UnsafeCell::new(parts))), |parts| {
            // SAFETY: this is the only use of the cell, whose type is hidden from here on.
            make(unsafe { &mut *parts.0.get() })
        })?;
        let (handle, owner) = owned.into_parts();
        Ok(Self { handle, owner })
    }
}

/// An endpoint, and the transport or ring that it belongs to.
pub(crate) type OwnedEndpoint<O> = Owned<Box<dyn Endpoint>, O>;

impl<O: ?Sized + 'static> OwnedEndpoint<O> {
    pub(crate) fn endpoint(&mut self) -> &mut dyn Endpoint {
        self.with_mut(|_, endpoint| &mut **endpoint as &mut dyn Endpoint)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    type Log = Arc<Mutex<Vec<&'static str>>>;

    struct Owner(Log);
    struct Handle<'a>(&'a Owner);
    borrower!(Handle<'static> => Handle<'a>);

    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.lock().unwrap().push("owner");
        }
    }

    impl Drop for Handle<'_> {
        fn drop(&mut self) {
            self.0.0.lock().unwrap().push("handle");
        }
    }

    #[test]
    fn the_handle_goes_first_and_each_goes_once() {
        let endings: [fn(Owner); 3] = [
            |owner| drop(Owned::<Handle, _>::new(Arc::new(owner), |owner| Ok(Handle(owner)))),
            |owner| drop(Owned::<Handle, _>::lending(owner, |owner| Ok(Handle(owner)))),
            |owner| {
                let owned = Owned::<Handle, _>::new(Arc::new(owner), |owner| Ok(Handle(owner)));
                owned.unwrap().consume(|_, handle| drop(handle));
            },
        ];
        for end in endings {
            let log = Log::default();
            end(Owner(log.clone()));
            assert_eq!(*log.lock().unwrap(), ["handle", "owner"]);
        }
    }
}
