//! Contexts, and the order of their operations.

use std::ffi::{c_int, c_long};

use farput::{Context, ContextOptions, OwnedContext, Team};
use farput_os::sanitizer::Ordered;

use super::call::{Call, OTHER_HEADER};
use super::library::Library;
use super::open::{CONTEXTS, ContextHandle, TeamContext, TeamHandle};
use super::{mapped, state};
use crate::handle::Registered;
use crate::{Handle, Out};

/// `SHMEM_CTX_NOSTORE`. The other options would save nothing here.
const NO_STORE: c_long = 0x40_0000;
/// All the `SHMEM_CTX_` options.
const OPTIONS: c_long = 0x70_0000;

impl Call {
    /// The context, and the team by whose numbers it knows PEs.
    #[inline]
    fn context(self, handle: ContextHandle) -> (Context<'static>, &'static Team<'static>) {
        let library = self.library();
        match handle.until_closed() {
            Some(made) => (made.owned.get().context(), self.team(made.team)),
            None if handle == Handle::FIRST => (library.context(), self.team(Handle::FIRST)),
            None if handle == Handle::NULL => self.fail("the context is SHMEM_CTX_INVALID"),
            None => self.fail(format_args!(
                "the context has been destroyed, or was never created; {OTHER_HEADER}"
            )),
        }
    }

    /// The context, and the world's number for the PE that it knows as `pe`.
    #[inline]
    pub(super) fn target(self, handle: ContextHandle, pe: c_int) -> (Context<'static>, usize) {
        let (context, team) = self.context(handle);
        (context, self.pe(team, pe))
    }
}

pub(super) fn quiet_all(call: Call) {
    CONTEXTS.for_each(|made| call.check(made.owned.get().context().quiet()));
}

/// Completes the operations of all contexts, and waits for all PEs to finish.
pub(super) fn complete_all(call: Call, library: &Library) {
    quiet_all(call);
    call.check(library.job.finish());
}

#[unsafe(no_mangle)]
extern "C" fn farputi_ctx_create(
    call: Call,
    team: TeamHandle,
    flags: c_long,
    out: Out<ContextHandle>,
) -> c_int {
    if flags & !OPTIONS != 0 {
        call.bad_constant("options", flags, "0 or SHMEM_CTX_ constants");
    }
    let mut options = ContextOptions::default();
    options.no_store = flags & NO_STORE != 0;
    let made = call.team_if_valid(team).and_then(|members| {
        let owned = call.library().job.own::<OwnedContext>(|job| job.new_context(options));
        let owned = owned.map_err(|error| call.say(error)).ok()?;
        let made =
            Registered::new(TeamContext { owned, team }).map_err(|error| call.say(error)).ok()?;
        made.set_fast_path(mapped::progression(members));
        Some(CONTEXTS.keep(made))
    });
    call.give(out, made.unwrap_or(Handle::NULL));
    made.is_none().into()
}

#[unsafe(no_mangle)]
extern "C" fn farputi_ctx_destroy(call: Call, context: ContextHandle) {
    if state::is_over() {
        return;
    }
    if context == Handle::FIRST {
        call.fail("SHMEM_CTX_DEFAULT cannot be destroyed");
    }
    farputi_quiet(call, context);
    CONTEXTS.remove(context);
}

#[unsafe(no_mangle)]
extern "C" fn farputi_ctx_get_team(
    call: Call,
    context: ContextHandle,
    team: Out<TeamHandle>,
) -> c_int {
    let found =
        if_valid(call, context).map(|_| context.get().map_or(Handle::FIRST, |made| made.team));
    call.give(team, found.unwrap_or(Handle::NULL));
    found.is_none().into()
}

/// For the calls that accept `SHMEM_CTX_INVALID`.
fn if_valid(call: Call, context: ContextHandle) -> Option<Context<'static>> {
    call.library();
    (context != Handle::NULL).then(|| call.context(context).0)
}

#[unsafe(no_mangle)]
extern "C" fn farputi_fence(call: Call, context: ContextHandle) {
    let _ordered = Ordered::begin();
    call.check(if_valid(call, context).map_or(Ok(()), |context| context.fence()));
}

#[unsafe(no_mangle)]
extern "C" fn farputi_quiet(call: Call, context: ContextHandle) {
    let _ordered = Ordered::begin();
    call.check(if_valid(call, context).map_or(Ok(()), |context| context.quiet()));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_pe_quiet(
    call: Call,
    context: ContextHandle,
    pes: *const c_int,
    count: usize,
) {
    if if_valid(call, context).is_none() {
        return;
    }
    // SAFETY: the program passes that many.
    for &pe in unsafe { call.local("target_pes", pes, count) } {
        let (context, pe) = call.target(context, pe);
        call.check(context.quiet_pe(pe));
    }
}
