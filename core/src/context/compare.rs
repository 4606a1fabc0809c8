//! Waiting for, and testing, this PE's own variables.

use core::cell::Cell;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use super::task::{Obstacle, Task};
use super::{Context, Nonblocking, scatter};
use crate::error::fits;
use crate::memory::load;
use crate::reactor::Words;
use crate::wait::Stopwatch;
use crate::{Awaited, AwaitedVariable, CallKind, Error, Result, Scalar, Slice, Subject, Var};

/// The least time allowed for reading a variable in device memory. That is a get, and a wait with a
/// short deadline must time out on the variable, not on reading it.
const SLOWEST_LOOK: Duration = Duration::from_secs(1);

/// How long a wait goes on once no peer can end it, before it asks whether this PE still could.
/// It gives this PE's own operations on the variable time to arrive.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// A comparison, read as `variable OP value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compare {
    /// `==`
    Eq,
    /// `!=`
    Ne,
    /// `>`
    Gt,
    /// `>=`
    Ge,
    /// `<`
    Lt,
    /// `<=`
    Le,
}

impl Compare {
    #[inline(always)]
    fn holds<T: PartialOrd>(self, variable: T, value: T) -> bool {
        match self {
            Self::Eq => variable == value,
            Self::Ne => variable != value,
            Self::Gt => variable > value,
            Self::Ge => variable >= value,
            Self::Lt => variable < value,
            Self::Le => variable <= value,
        }
    }
}

/// A comparison on each member of a set of variables.
#[derive(Clone, Copy, Debug)]
pub struct Condition<'a, T> {
    variables: Slice<'a, T>,
    compare: Compare,
    values: Values<'a, T>,
    status: Option<&'a [i32]>,
}

#[derive(Clone, Copy, Debug)]
enum Values<'a, T> {
    Same(T),
    Each(&'a [T]),
}

impl<'a, T: Scalar> Condition<'a, T> {
    /// Compares every variable with `value`.
    pub fn new(variables: impl Into<Slice<'a, T>>, compare: Compare, value: T) -> Self {
        Self { variables: variables.into(), compare, values: Values::Same(value), status: None }
    }

    /// Compares variable `i` with `values[i]`, as OpenSHMEM's `_vector` forms do.
    pub fn vector(variables: impl Into<Slice<'a, T>>, compare: Compare, values: &'a [T]) -> Self {
        Self { variables: variables.into(), compare, values: Values::Each(values), status: None }
    }

    /// Leaves variable `i` out of the set if `status[i]` is not 0.
    #[must_use]
    pub fn excluding(self, status: &'a [i32]) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Checks the lengths, and says where the variables are.
    #[inline]
    fn check(&self, context: &Context<'_>) -> Result<Words> {
        let len = self.variables.len();
        fits(len, self.status.map_or(len, <[i32]>::len))?;
        if let Values::Each(values) = self.values {
            fits(len, values.len())?;
        }
        let offset = self.variables.offset_in(context.world, 0)?;
        Ok(Words { offset, size: size_of::<T>() as u8, count: len })
    }

    #[inline(always)]
    fn has(&self, index: usize) -> bool {
        self.status.is_none_or(|status| status[index] == 0)
    }

    #[inline]
    fn is_empty(&self) -> bool {
        !(0..self.variables.len()).any(|index| self.has(index))
    }

    /// The first member among `indices` that satisfies it, or that does not if `holds` is false.
    /// The condition has been [checked](Self::check).
    #[inline(always)]
    fn find(
        &self,
        context: &Context<'_>,
        indices: Range<usize>,
        holds: bool,
    ) -> Result<Option<usize>> {
        let Self { variables, compare, values, .. } = *self;
        let mapped =
            context.world.routes.mapped(context.pe(), variables.offset(), variables.bytes());
        for index in indices.filter(|&index| self.has(index)) {
            let seen = match mapped {
                // SAFETY: the variables are aligned and mapped, and this is one of them.
                Some(first) => unsafe { read::<T>(first.add(index * size_of::<T>())) },
                None => context.observe_unmapped(variables.at(index))?,
            };
            let value = match values {
                Values::Same(value) => value,
                Values::Each(values) => values[index],
            };
            if compare.holds(seen, value) == holds {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    #[inline]
    fn any(&self, context: &Context<'_>) -> Result<Option<usize>> {
        // A scrambled start, not the next in turn, so that no pattern of calls starves a variable.
        // Threads that race here only repeat a start.
        let (rotation, len) = (&context.state.rotation, self.variables.len());
        let turn = rotation.load(Relaxed);
        rotation.store(turn.wrapping_add(1), Relaxed);
        let first = scatter(turn.into(), len);
        match self.find(context, first..len, true)? {
            None => self.find(context, 0..first, true),
            found => Ok(found),
        }
    }

    fn some(&self, context: &Context<'_>, indices: &mut [usize]) -> Result<Option<usize>> {
        let (mut found, mut next) = (0, 0);
        while let Some(index) = self.find(context, next..self.variables.len(), true)? {
            indices[found] = index;
            (found, next) = (found + 1, index + 1);
        }
        Ok((found > 0).then_some(found))
    }

    /// Describes the first member from `first` on, for a wait that it does not satisfy.
    #[cold]
    fn subject(&self, first: usize) -> Subject {
        let among = self.variables.len();
        let Some(index) = (first..among).find(|&index| self.has(index)) else {
            return Subject::None;
        };
        let wanted = match self.values {
            Values::Same(value) => value,
            Values::Each(values) => values[index],
        };
        let offset = self.variables.offset() + (index * size_of::<T>()) as u64;
        subject(offset, self.compare, wanted, among)
    }

    /// The first member from `first` on that does not satisfy it.
    #[inline]
    fn first_unmet(&self, context: &Context<'_>, first: usize) -> Result<Option<usize>> {
        self.find(context, first..self.variables.len(), false)
    }
}

#[cold]
fn subject<T: Scalar>(offset: u64, compare: Compare, wanted: T, among: usize) -> Subject {
    let (size, kind, wanted) =
        (size_of::<T>() as u8, crate::number_kind::<T>(), wanted.into_word());
    Subject::Variable(AwaitedVariable { offset, size, kind, compare, wanted, seen: None, among })
}

/// # Safety
///
/// `variable` is an aligned, mapped `T`.
#[inline(always)]
unsafe fn read<T: Scalar>(variable: NonNull<u8>) -> T {
    // SAFETY: the caller's promise.
    T::from_word(unsafe { load(variable, size_of::<T>()) })
}

impl Context<'_> {
    /// Reads a variable of this PE. What was put before its value was is visible afterwards.
    #[inline(always)]
    fn observe<T: Scalar>(&self, variable: Var<'_, T>) -> Result<T> {
        match self.own_address(variable)? {
            // SAFETY: a variable is aligned, and this one is mapped.
            Some(address) => Ok(unsafe { read(address) }),
            None => self.observe_unmapped(variable),
        }
    }

    /// The same for the variable at an offset that a wait has checked.
    pub(super) fn observe_at<T: Scalar>(&self, offset: u64) -> Result<T> {
        self.observe(Slice::new(self.world, offset, 1).at(0))
    }

    #[cold]
    fn observe_unmapped<T: Scalar>(&self, variable: Var<'_, T>) -> Result<T> {
        self.allowing_at_least(SLOWEST_LOOK).g_remote(variable.offset_in(self.world)?, self.pe())
    }

    #[inline(always)]
    fn own_address<T: Scalar>(&self, variable: Var<'_, T>) -> Result<Option<NonNull<u8>>> {
        Ok(self.world.routes.mapped(self.pe(), variable.offset_in(self.world)?, size_of::<T>()))
    }

    /// Counts a test, and says whether it need not let the transport run.
    #[inline(always)]
    pub(super) fn skips_progress(&self) -> bool {
        self.needs_no_progress() || self.state.pacing.skips()
    }

    /// Whether there is no transport to run.
    #[inline(always)]
    fn needs_no_progress(&self) -> bool {
        !self.world.is_networked() && self.is_idle()
    }

    /// Whether no peer has failed or left early, so that finding nothing is no error.
    #[inline(always)]
    fn has_no_bad_news(&self) -> bool {
        self.world.gone_count() == 0 && self.world.wait.bad_news() == 0
    }

    /// One look at variables that any PE could change. Finding nothing is an error if one has
    /// failed, or if `check_writers` gives one.
    #[inline(always)]
    fn look<R>(
        &self,
        mut find: impl FnMut() -> Result<Option<R>>,
        check_writers: impl FnOnce() -> Result<()>,
    ) -> Result<Option<R>> {
        if let Some(found) = find()? {
            return Ok(Some(found));
        }
        match self.world.check_acknowledged().and_then(|()| check_writers()) {
            Ok(()) => Ok(None),
            Err(error) => self.look_last(find, error),
        }
    }

    /// What a peer wrote before it stopped must still be found.
    #[cold]
    fn look_last<R>(
        &self,
        mut find: impl FnMut() -> Result<Option<R>>,
        error: Error,
    ) -> Result<Option<R>> {
        find()?.map(Some).ok_or_else(|| self.world.report(error))
    }

    #[inline]
    fn test_once<R>(&self, mut find: impl FnMut() -> Result<Option<R>>) -> Result<Option<R>> {
        if self.skips_progress() && self.has_no_bad_news() {
            return find();
        }
        let _counted = self.counted(CallKind::Test);
        self.progress_for_test()?;
        self.look(find, || self.world.check_early_leavers_for_test())
    }

    /// Reads this PE's signal. The data that was put with it is visible afterwards.
    pub fn signal_fetch(&self, signal: Var<'_, u64>) -> Result<u64> {
        if !(self.skips_progress() && self.has_no_bad_news()) {
            self.progress_for_test()?;
        }
        self.observe(signal)
    }

    /// Waits until this PE's `variable` compares so with `value`, and returns what it then held.
    /// It serves for signals too.
    #[inline]
    pub fn wait_until<T: Scalar>(
        &self,
        variable: Var<'_, T>,
        compare: Compare,
        value: T,
    ) -> Result<T> {
        let offset = variable.offset_in(self.world)?;
        let address = self.world.routes.mapped(self.state.own_pe, offset, size_of::<T>());
        let soon = address.and_then(|address| {
            // SAFETY: a variable is aligned, and this one is mapped.
            self.spin(|| Some(unsafe { read(address) }).filter(|&seen| compare.holds(seen, value)))
        });
        soon.map_or_else(|| self.spilled().wait_long(variable, compare, value), Ok)
    }

    #[inline(never)]
    fn wait_long<T: Scalar>(self, variable: Var<'_, T>, compare: Compare, value: T) -> Result<T> {
        self.block(async |task| task.wait_until(variable, compare, value).await)
    }

    /// Whether this PE's `variable` compares so with `value` now.
    #[inline(always)]
    pub fn test<T: Scalar>(
        &self,
        variable: Var<'_, T>,
        compare: Compare,
        value: T,
    ) -> Result<bool> {
        // SAFETY: a variable is aligned, and this one is mapped.
        let at_once = |address| unsafe { self.try_test(address, compare, value) };
        match self.own_address(variable)?.and_then(at_once) {
            Some(holds) => Ok(holds),
            None => self.spilled().test_with_progress(variable, compare, value),
        }
    }

    /// A [`test`](Self::test), if one load settles it.
    ///
    /// # Safety
    ///
    /// `variable` is the host's address of an aligned `T` in this PE's symmetric memory.
    #[inline(always)]
    unsafe fn try_test<T: Scalar>(
        &self,
        variable: NonNull<u8>,
        compare: Compare,
        value: T,
    ) -> Option<bool> {
        // In a forked child, where every call must fail, all PEs are gone.
        (self.skips_progress() && self.world.gone_count() == 0).then_some(())?;
        // SAFETY: the caller's promise.
        let holds = compare.holds(unsafe { read(variable) }, value);
        (holds || self.world.wait.bad_news() == 0).then_some(holds)
    }

    #[inline(never)]
    fn test_with_progress<T: Scalar>(
        self,
        variable: Var<'_, T>,
        compare: Compare,
        value: T,
    ) -> Result<bool> {
        Ok(self
            .test_once(|| Ok(compare.holds(self.observe(variable)?, value).then_some(())))?
            .is_some())
    }

    /// Waits until every member has satisfied the condition, not necessarily at one instant.
    #[inline]
    pub fn wait_until_all<T: Scalar>(&self, condition: Condition<'_, T>) -> Result<()> {
        condition.check(self)?;
        let is_mapped =
            self.world.routes.mapped(self.state.own_pe, condition.variables.offset(), 0).is_some();
        if is_mapped && condition.first_unmet(self, 0) == Ok(None) {
            return Ok(());
        }
        self.block(async |task| task.wait_until_all(condition).await)
    }

    /// Whether every member satisfies the condition. An empty set does.
    pub fn test_all<T: Scalar>(&self, condition: Condition<'_, T>) -> Result<bool> {
        condition.check(self)?;
        Ok(self
            .test_once(|| Ok(condition.first_unmet(self, 0)?.is_none().then_some(())))?
            .is_some())
    }

    /// Waits until a member satisfies the condition, and returns its index, or `None` at once for
    /// an empty set. Repeated calls come to return every member that satisfies it.
    pub fn wait_until_any<T: Scalar>(&self, condition: Condition<'_, T>) -> Result<Option<usize>> {
        self.block(async |task| task.wait_until_any(condition).await)
    }

    /// The index of a member that satisfies the condition, chosen as fairly as by `wait_until_any`.
    #[inline]
    pub fn test_any<T: Scalar>(&self, condition: Condition<'_, T>) -> Result<Option<usize>> {
        condition.check(self)?;
        if condition.is_empty() { Ok(None) } else { self.test_once(|| condition.any(self)) }
    }

    /// Waits until a member satisfies the condition, writes the indices of all that do, and returns
    /// how many there are, or 0 at once for an empty set. `indices` needs room for every variable.
    pub fn wait_until_some<T: Scalar>(
        &self,
        condition: Condition<'_, T>,
        indices: &mut [usize],
    ) -> Result<usize> {
        self.block(async |task| task.wait_until_some(condition, indices).await)
    }

    /// Like `wait_until_some`, but it returns 0 instead of waiting.
    pub fn test_some<T: Scalar>(
        &self,
        condition: Condition<'_, T>,
        indices: &mut [usize],
    ) -> Result<usize> {
        condition.check(self)?;
        fits(condition.variables.len(), indices.len())?;
        if condition.is_empty() {
            return Ok(0);
        }
        Ok(self.test_once(|| condition.some(self, indices))?.unwrap_or(0))
    }
}

impl Task<'_> {
    /// Looks at `variables` until `find` gives something, or nobody is left to change them.
    #[inline]
    fn watch<R>(
        &self,
        variables: Words,
        mut find: impl FnMut() -> Result<Option<R>>,
        subject: impl Fn() -> Subject,
    ) -> impl Future<Output = Result<R>> {
        let (context, mut alone) = (&self.context, Stopwatch::default());
        let check_writers = move |alone: &mut Stopwatch| {
            let (world, departures) = (context.world, context.world.wait.departures());
            if departures.early > 0 {
                world.check_early_leavers()?;
            }
            // Beside a future, another task of the same thread may yet change the variables.
            let is_hopeless = self.blocks
                && departures.all + 1 >= world.size()
                && alone.read(world.wait.now()) >= LAST_CHANCE
                && world.wait.is_only_active_thread(context.timeout.is_some());
            if is_hopeless { Err(world.nobody_left()) } else { Ok(()) }
        };
        self.awaited.set(Awaited::Variable { offset: variables.offset });
        self.until(move || {
            self.obstacle.set(Obstacle::Variables(variables));
            context.look(&mut find, || {
                self.describe(&subject);
                check_writers(&mut alone)
            })
        })
    }

    #[inline]
    async fn wait_until<T: Scalar>(
        &self,
        variable: Var<'_, T>,
        compare: Compare,
        value: T,
    ) -> Result<T> {
        let offset = variable.offset_in(self.context.world)?;
        let find =
            || Ok(Some(self.context.observe(variable)?).filter(|&seen| compare.holds(seen, value)));
        let words = Words { offset, size: size_of::<T>() as u8, count: 1 };
        self.begin(CallKind::WaitUntil);
        self.watch(words, find, || subject(offset, compare, value, 1)).await
    }

    #[inline]
    async fn wait_until_all<T: Scalar>(&self, condition: Condition<'_, T>) -> Result<()> {
        self.begin(CallKind::WaitUntilAll);
        let next = Cell::new(0);
        let find = || {
            let unmet = condition.first_unmet(&self.context, next.get())?;
            next.set(unmet.unwrap_or(next.get()));
            Ok(unmet.is_none().then_some(()))
        };
        self.watch(condition.check(&self.context)?, find, || condition.subject(next.get())).await
    }

    #[inline]
    async fn wait_until_any<T: Scalar>(
        &self,
        condition: Condition<'_, T>,
    ) -> Result<Option<usize>> {
        let variables = condition.check(&self.context)?;
        if condition.is_empty() {
            return Ok(None);
        }
        self.begin(CallKind::WaitUntilAny);
        self.watch(variables, || condition.any(&self.context), || condition.subject(0))
            .await
            .map(Some)
    }

    #[inline]
    async fn wait_until_some<T: Scalar>(
        &self,
        condition: Condition<'_, T>,
        indices: &mut [usize],
    ) -> Result<usize> {
        let variables = condition.check(&self.context)?;
        fits(condition.variables.len(), indices.len())?;
        if condition.is_empty() {
            return Ok(0);
        }
        self.begin(CallKind::WaitUntilSome);
        self.watch(variables, || condition.some(&self.context, indices), || condition.subject(0))
            .await
    }
}

impl Nonblocking<'_> {
    /// [`Context::wait_until`] as a future.
    pub fn wait_until<T: Scalar>(
        self,
        variable: Var<'_, T>,
        compare: Compare,
        value: T,
    ) -> impl Future<Output = Result<T>> + Send {
        self.context.drive(async move |task| task.wait_until(variable, compare, value).await)
    }

    /// [`Context::wait_until_all`] as a future.
    pub fn wait_until_all<T: Scalar>(
        self,
        condition: Condition<'_, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        self.context.drive(async move |task| task.wait_until_all(condition).await)
    }

    /// [`Context::wait_until_any`] as a future.
    pub fn wait_until_any<T: Scalar>(
        self,
        condition: Condition<'_, T>,
    ) -> impl Future<Output = Result<Option<usize>>> + Send {
        self.context.drive(async move |task| task.wait_until_any(condition).await)
    }

    /// [`Context::wait_until_some`] as a future.
    pub fn wait_until_some<T: Scalar>(
        self,
        condition: Condition<'_, T>,
        indices: &mut [usize],
    ) -> impl Future<Output = Result<usize>> + Send {
        self.context.drive(async move |task| task.wait_until_some(condition, indices).await)
    }
}
