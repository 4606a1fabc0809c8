//! One PE's run of one case: its memory, its sizes and its checks.

use std::fmt::{Debug, Display};
use std::panic::Location;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use farput_core::{Context, ContextOptions, Element, Error, Result, Slice, Var};

use crate::Fixture;

/// Why a case ended early.
#[derive(Debug)]
pub(crate) enum Stop {
    /// The case cannot run here. All PEs reach the same decision.
    Skip(String),
    /// A call failed, so the PEs may be out of step.
    Error(Error, &'static Location<'static>),
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::Error(error, Location::caller())
    }
}

pub(crate) type CaseResult<T = ()> = Result<T, Stop>;

/// What a case is given on one PE. A failed check is only recorded and the case goes on, so that its
/// PEs stay in step.
pub(crate) struct Trial<'a> {
    pub(crate) ctx: Context<'a>,
    pub(crate) me: usize,
    pub(crate) pes: usize,
    pub(crate) fixture: &'a dyn Fixture,
    pub(crate) quick: bool,
    pub(crate) deadline: Duration,
    /// Symmetric memory that is zero on every PE when a case begins, and how much has been taken.
    pub(crate) arena: Slice<'a, u8>,
    pub(crate) used: AtomicUsize,
    pub(crate) first_failed_check: OnceLock<String>,
}

impl<'a> Trial<'a> {
    /// The PE that this one sends to, in cases whose PEs form a ring.
    pub(crate) fn next(&self) -> usize {
        (self.me + 1) % self.pes
    }

    pub(crate) fn previous(&self) -> usize {
        (self.me + self.pes - 1) % self.pes
    }

    /// How often to repeat something that fails only now and then.
    pub(crate) fn rounds(&self) -> usize {
        if self.quick { 8 } else { 64 }
    }

    /// Returns `bytes`, or less if the core would have to split a transfer into more than 64 pieces.
    pub(crate) fn capped_size(&self, bytes: usize) -> usize {
        bytes.min(self.ctx.world().capabilities().max_transfer.saturating_mul(64))
    }

    /// A deadline for a wait that is meant to time out.
    pub(crate) fn short_deadline(&self) -> Duration {
        self.deadline.min(Duration::from_millis(20))
    }

    pub(crate) fn needs_a_peer(&self) -> CaseResult {
        if self.pes < 2 { Err(Stop::Skip("it needs 2 PEs".into())) } else { Ok(()) }
    }

    /// Takes a zeroed symmetric array from the arena. All PEs must make the same calls in order.
    pub(crate) fn zeros<T: Element>(&self, len: usize) -> CaseResult<Slice<'a, T>> {
        let bytes = (len * size_of::<T>()).next_multiple_of(64);
        let start = self.used.fetch_add(bytes, Relaxed);
        let Ok(taken) = self.arena.slice(start..start + bytes) else {
            self.used.store(start, Relaxed);
            return Err(Stop::Skip("it needs a larger heap: raise FARPUT_HEAP_SIZE".into()));
        };
        // SAFETY: the arena is on the heap, which lasts as long as the world.
        Ok(unsafe { self.ctx.slice_at(taken.offset(), len) }?)
    }

    pub(crate) fn zero<T: Element>(&self) -> CaseResult<Var<'a, T>> {
        Ok(self.zeros(1)?.at(0))
    }

    /// A symmetric array whose part on this PE holds `values`.
    pub(crate) fn filled_with<T: Element>(&self, values: &[T]) -> CaseResult<Slice<'a, T>> {
        let array = self.zeros(values.len())?;
        self.ctx.write(array, values)?;
        Ok(array)
    }

    /// This PE's part of `array`.
    pub(crate) fn read<T: Element>(&self, array: Slice<'_, T>) -> CaseResult<Vec<T>> {
        let mut values = vec![T::zeroed(); array.len()];
        self.ctx.read(&mut values, array)?;
        Ok(values)
    }

    #[track_caller]
    pub(crate) fn barrier(&self) -> CaseResult {
        Ok(self.ctx.barrier_all()?)
    }

    pub(crate) fn expect(&self, holds: bool, otherwise: impl Display) {
        if !holds {
            self.first_failed_check.get_or_init(|| otherwise.to_string());
        }
    }

    pub(crate) fn expect_eq<T: PartialEq + Debug>(&self, what: impl Display, got: T, want: T) {
        self.expect(got == want, format_args!("{what}: got {got:?}, expected {want:?}"));
    }

    pub(crate) fn expect_all<T: PartialEq + Debug>(
        &self,
        what: impl Display,
        got: &[T],
        want: &[T],
    ) {
        if got != want {
            let at = got.iter().zip(want).take_while(|(got, want)| got == want).count();
            let what = format_args!("{what}, element {at} of {}", want.len());
            self.expect_eq(what, got.get(at), want.get(at));
        }
    }

    /// Checks this PE's part of `array`.
    pub(crate) fn expect_holds<T: Element + PartialEq + Debug>(
        &self,
        what: impl Display,
        array: Slice<'_, T>,
        want: &[T],
    ) -> CaseResult {
        self.expect_all(what, &self.read(array)?, want);
        Ok(())
    }

    /// Runs `body` with another context, and completes what it leaves in flight.
    pub(crate) fn with_context(
        &self,
        mut options: ContextOptions,
        mut body: impl FnMut(Context<'_>) -> CaseResult,
    ) -> CaseResult {
        options.timeout = Some(self.deadline);
        let mut ran = Err(Error::Invalid { rule: "a fixture must call the body" }.into());
        self.fixture.with_context(options, &mut |ctx| {
            ran = body(ctx).and_then(|()| Ok(ctx.quiet()?));
        })?;
        ran
    }

    /// Runs `body` on `count` threads of this PE.
    pub(crate) fn concurrently(
        &self,
        count: usize,
        body: impl Fn(usize) -> CaseResult + Sync,
    ) -> CaseResult {
        let stops = Mutex::new(Vec::new());
        self.fixture.concurrently(count, &|thread| {
            if let Err(stop) = body(thread) {
                stops.lock().expect("pushing does not panic").push(stop);
            }
        });
        stops.into_inner().expect("pushing does not panic").into_iter().next().map_or(Ok(()), Err)
    }
}

/// Checks that a call ended with an error that matches a pattern.
macro_rules! expect_error {
    ($trial:expr, $call:expr, $error:pat $(if $guard:expr)?) => {{
        let got = $call.map(drop);
        let (call, want) = (stringify!($call), stringify!($error));
        $trial.expect(
            matches!(got, Err($error) $(if $guard)?),
            format_args!("expected {want}, but got {got:?} from `{call}`"),
        );
    }};
}
pub(crate) use expect_error;

/// A number that looks random, and differs with each of `a` and `b`.
pub(crate) fn scramble(a: usize, b: usize) -> u64 {
    let mixed = ((a as u64) << 32 ^ b as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

/// Bytes that differ with `seed` and with their place. None is 0, so a missing one shows.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let words: Vec<u64> =
        (0..len.div_ceil(8)).map(|word| scramble(seed, word) | 0x0101_0101_0101_0101).collect();
    bytemuck::cast_slice(&words)[..len].to_vec()
}
