//! Blocking puts and gets.

use core::ptr::NonNull;

use super::loan::Loan;
use super::task::Task;
use super::{Context, Shared};
use crate::link::Work;
use crate::memory::load;
use crate::{
    CallKind, Completion, Element, Peers, Result, Scalar, Signal, SignalOp, Slice, Start, Transfer,
    Var,
};

impl Context<'_> {
    /// Does `work`, and returns once its buffer is free.
    ///
    /// # Safety
    ///
    /// Its buffer is valid for this call, and a store, atomic or signal is aligned.
    #[inline(always)]
    pub(super) unsafe fn perform(&self, work: Work) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if self.try_mapped(&work) {
                Ok(())
            } else if matches!(work.transfer, Transfer::Put { .. }) {
                self.spilled().put_remote(Work { ..work })
            } else if work.lends() {
                self.spilled().perform_remote(Work { ..work })
            } else {
                self.spilled().post_remote(Work { ..work })
            }
        }
    }

    /// Work with no buffer has nothing to wait for, so it mostly needs only one call of the endpoint.
    ///
    /// # Safety
    ///
    /// As for [`perform`](Self::perform).
    #[cold]
    #[inline(never)]
    unsafe fn post_remote(self, work: Work) -> Result<()> {
        let Self { world, state, .. } = self;
        let post = |shared: &mut Shared| shared.link.try_post(world, &work);
        if state.try_shortcut(post) == Some(true) {
            return Ok(());
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.perform_remote(work) }
    }

    /// A small put is mostly copied by the endpoint, so it needs only two calls of that.
    ///
    /// # Safety
    ///
    /// As for [`perform`](Self::perform).
    #[cold]
    #[inline(never)]
    unsafe fn put_remote(self, work: Work) -> Result<()> {
        let (Self { world, state, .. }, peer) = (self, Peers::One(work.pe));
        let loan = Loan::new(self, peer, work.buffer());
        let put = |Shared { link, .. }: &mut Shared| {
            // SAFETY: the source is lent until it is free, here or below.
            unsafe { link.try_put(world, &work) }
                .then(|| link.reached(world, peer, link.last(), Completion::Local) == Ok(true))
        };
        let is_free = state.try_shortcut(put).flatten();
        if is_free == Some(false) {
            return loan.block(async |task| {
                task.begin(CallKind::Put);
                Ok(())
            });
        }
        core::mem::forget(loan);
        // SAFETY: the caller's promise is passed on.
        if is_free.is_some() { Ok(()) } else { unsafe { self.perform_remote(work) } }
    }

    /// # Safety
    ///
    /// As for [`perform`](Self::perform).
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn perform_remote(self, mut work: Work) -> Result<()> {
        let (Self { world, state, .. }, peer) = (self, Peers::One(work.pe));
        if state.profiler.is_some() {
            // SAFETY: the caller's promise is passed on.
            let outcome = self.block(async |task| unsafe { task.perform(work) }.await);
            return outcome.map_err(|error| self.blame_transfer(error));
        }
        let lends = work.lends();
        self.admit(&work)?;
        // Most calls need no second poll, so the first takes the lock once and builds no future.
        let loan = Loan::new(self, peer, work.buffer());
        let (started, is_done) = state.locked(|Shared { link, .. }| {
            // SAFETY: the work is checked, and its buffer is lent until it is free, here or below.
            let started = unsafe { link.start(world, &mut work, false) };
            let mut is_free =
                || link.reached(world, peer, link.last(), Completion::Local) == Ok(true);
            (started, started == Ok(Start::Started) && (!lends || is_free()))
        });
        if is_done {
            core::mem::forget(loan);
            return Ok(());
        }
        let rest = async |task: &Task<'_>| {
            task.begin(CallKind::of(&work));
            match started? {
                Start::Started => Ok(()),
                // SAFETY: a buffer is lent for as long as the operation uses it.
                Start::Busy => unsafe { task.start(work, false) }.await.map(drop),
            }
        };
        if lends {
            return loan.block(rest);
        }
        core::mem::forget(loan);
        self.block(rest)
    }

    #[inline(always)]
    pub(super) fn put_work<T: Element>(
        &self,
        to: Slice<'_, T>,
        data: &[T],
        pe: usize,
    ) -> Result<Work> {
        let transfer = Transfer::Put { source: NonNull::from(data).cast(), len: size_of_val(data) };
        Ok(Work::new(pe, to.offset_in(self.world, data.len())?, transfer))
    }

    #[inline(always)]
    pub(super) fn get_work<T: Element>(
        &self,
        into: &mut [T],
        from: Slice<'_, T>,
        pe: usize,
    ) -> Result<Work> {
        let offset = from.offset_in(self.world, into.len())?;
        let len = size_of_val(into);
        Ok(Work::new(pe, offset, Transfer::Get { destination: NonNull::from(into).cast(), len }))
    }

    #[inline(always)]
    pub(super) fn signal_on(
        &self,
        variable: Var<'_, u64>,
        op: SignalOp,
        value: u64,
    ) -> Result<Signal> {
        Ok(Signal { offset: variable.offset_in(self.world)?, op, value })
    }

    /// Writes one value to `pe`, all at once. It may not have arrived on return.
    #[inline(always)]
    pub fn p<T: Scalar>(&self, to: Var<'_, T>, value: T, pe: usize) -> Result<()> {
        let transfer = Transfer::Store { value: value.into_word(), len: size_of::<T>() };
        // SAFETY: there is no buffer, and a variable is aligned.
        unsafe { self.perform(Work::new(pe, to.offset_in(self.world)?, transfer)) }
    }

    /// Reads one value from `pe`.
    #[inline(always)]
    pub fn g<T: Scalar>(&self, from: Var<'_, T>, pe: usize) -> Result<T> {
        self.g_at(from.offset_in(self.world)?, pe)
    }

    /// The same for an offset, which is a multiple of the value's size.
    #[inline(always)]
    pub(super) fn g_at<T: Scalar>(&self, offset: u64, pe: usize) -> Result<T> {
        let len = size_of::<T>();
        match self.mapped(pe, offset, len) {
            // SAFETY: the value is aligned and mapped.
            Some(source) => Ok(T::from_word(unsafe { load(source, len) })),
            None => self.spilled().g_remote(offset, pe),
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn g_remote<T: Scalar>(self, offset: u64, pe: usize) -> Result<T> {
        let mut value = T::zeroed();
        let transfer =
            Transfer::Get { destination: NonNull::from(&mut value).cast(), len: size_of::<T>() };
        // SAFETY: `value` outlives the call.
        unsafe { self.perform_remote(Work::new(pe, offset, transfer)) }?;
        Ok(value)
    }

    /// Copies `data` to the start of `to` on `pe`. On return `data` may be reused, but it may not
    /// have arrived.
    #[inline(always)]
    pub fn put<'s, T: Element>(
        &self,
        to: impl Into<Slice<'s, T>>,
        data: &[T],
        pe: usize,
    ) -> Result<()> {
        // SAFETY: `data` outlives the call.
        unsafe { self.perform(self.put_work(to.into(), data, pe)?) }
    }

    /// Fills `into` from the start of `from` on `pe`.
    #[inline(always)]
    pub fn get<'s, T: Element>(
        &self,
        into: &mut [T],
        from: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: `into` outlives the call, and any bytes are a `T`.
        unsafe { self.perform(self.get_work(into, from.into(), pe)?) }
    }

    /// Copies `data` to this PE's own part of `to`, and completes that.
    pub fn write<'s, T: Element>(&self, to: impl Into<Slice<'s, T>>, data: &[T]) -> Result<()> {
        self.put(to, data, self.pe())?;
        self.quiet_pe(self.pe())
    }

    /// Fills `into` from this PE's own part of `from`.
    pub fn read<'s, T: Element>(
        &self,
        into: &mut [T],
        from: impl Into<Slice<'s, T>>,
    ) -> Result<()> {
        self.get(into, from, self.pe())
    }

    /// A [`put`](Self::put) whose source is this PE's part of another symmetric array.
    pub fn put_from<'s, T: Element>(
        &self,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: `from` is borrowed for the call.
        self.put_from_work(to.into(), from.into(), pe)?
            .map_or(Ok(()), |work| unsafe { self.perform(work) })
    }

    /// What is left to do: nothing if `from` is device memory, which is copied here and now.
    pub(super) fn put_from_work<T: Element>(
        &self,
        to: Slice<'_, T>,
        from: Slice<'_, T>,
        pe: usize,
    ) -> Result<Option<Work>> {
        let (local, len) = (self.address(from, self.pe())?, from.bytes());
        let offset = to.offset_in(self.world, from.len())?;
        let Some(source) = local.map(NonNull::cast) else {
            return self
                .copy_unmapped((self.pe(), from.offset()), (pe, offset), len)
                .map(|()| None);
        };
        Ok(Some(Work::new(pe, offset, Transfer::Put { source, len })))
    }

    /// A [`get`](Self::get) whose destination is this PE's part of another symmetric array.
    pub fn get_into<'s, T: Element>(
        &self,
        into: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: `into` is borrowed for the call.
        self.get_into_work(into.into(), from.into(), pe)?
            .map_or(Ok(()), |work| unsafe { self.perform(work) })
    }

    /// What is left to do: nothing if `into` is device memory, which is filled here and now.
    pub(super) fn get_into_work<T: Element>(
        &self,
        into: Slice<'_, T>,
        from: Slice<'_, T>,
        pe: usize,
    ) -> Result<Option<Work>> {
        let (local, len) = (self.address(into, self.pe())?, into.bytes());
        let offset = from.offset_in(self.world, into.len())?;
        let Some(destination) = local.map(NonNull::cast) else {
            return self
                .copy_unmapped((pe, offset), (self.pe(), into.offset()), len)
                .map(|()| None);
        };
        Ok(Some(Work::new(pe, offset, Transfer::Get { destination, len })))
    }

    /// Copies `data` into `to` on `pe`, starting `skip` bytes in, whatever its element type.
    pub fn put_bytes<'s, T: Element>(
        &self,
        to: impl Into<Slice<'s, T>>,
        skip: usize,
        data: &[u8],
        pe: usize,
    ) -> Result<()> {
        self.put(to.into().as_bytes().slice(skip..)?, data, pe)
    }

    /// Fills `into` from `from` on `pe`, starting `skip` bytes in, whatever its element type.
    pub fn get_bytes<'s, T: Element>(
        &self,
        into: &mut [u8],
        from: impl Into<Slice<'s, T>>,
        skip: usize,
        pe: usize,
    ) -> Result<()> {
        self.get(into, from.into().as_bytes().slice(skip..)?, pe)
    }

    /// A [`put`](Self::put), and then an update of `signal` on the same PE. Whoever sees the update
    /// sees the data. Concurrent signals on one variable must use the same `op`.
    #[inline]
    pub fn put_signal<'s, T: Element>(
        &self,
        to: impl Into<Slice<'s, T>>,
        data: &[T],
        signal: Var<'_, u64>,
        op: SignalOp,
        value: u64,
        pe: usize,
    ) -> Result<()> {
        let signal = Some(self.signal_on(signal, op, value)?);
        // SAFETY: `data` outlives the call, and a variable is aligned.
        unsafe { self.perform(Work { signal, ..self.put_work(to.into(), data, pe)? }) }
    }

    /// Where this process can load and store `pe`'s part of `array`, if it is mapped.
    #[inline]
    pub fn address<'s, T: Element>(
        &self,
        array: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> Result<Option<NonNull<T>>> {
        let array = array.into();
        let address = self.world.locate(pe, array.offset_in(self.world, 0)?, array.bytes() as u64);
        Ok(address.map_err(|error| self.world.report(error))?.map(NonNull::cast))
    }
}
