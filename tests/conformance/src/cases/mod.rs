//! The cases. Each runs on every PE at once, and begins with its symmetric memory zeroed.
//!
//! Data goes to another PE wherever there is one, since only that reaches a transport. It is checked
//! by the PE that holds it, so that a wrong put cannot be hidden by a get with the same fault.

use crate::trial::{CaseResult, Trial};

#[derive(Debug)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) run: fn(&Trial<'_>) -> CaseResult,
}

/// Lists a file's cases, named `group/function`.
macro_rules! cases {
    ($group:literal: $($case:ident),* $(,)?) => {
        pub(super) const CASES: &[super::Case] =
            &[$(super::Case { name: concat!($group, "/", stringify!($case)), run: $case }),*];
    };
}

mod atomic;
mod collective;
mod context;
mod lock;
mod memory;
mod order;
mod rma;
mod team;
mod wait;

/// Simple things come first, so that the first failure is nearest to its cause.
pub(crate) fn all() -> impl Iterator<Item = &'static Case> {
    [
        rma::CASES,
        order::CASES,
        atomic::CASES,
        wait::CASES,
        lock::CASES,
        context::CASES,
        memory::CASES,
        team::CASES,
        collective::CASES,
    ]
    .into_iter()
    .flatten()
}
