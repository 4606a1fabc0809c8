//! Why a meeting is called off, in a form that can be sent to its guests.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;

/// Its layout is the same in every version of farput, and new kinds go at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Verdict {
    Missing { pes: Vec<usize>, after: Duration },
    Failed { pe: usize },
    Disagreement { what: String, one: (usize, String), other: (usize, String) },
    Other(String),
}

impl Verdict {
    pub fn duplicate(pe: usize) -> Self {
        Self::Other(format!(
            "this job already has a PE {pe}: give each PE its own rank, and each job its own \
             FARPUT_JOB"
        ))
    }

    /// Two PEs, each with the size that it takes the job to have.
    pub fn sizes(mut told: [(usize, usize); 2]) -> Self {
        told.sort_unstable();
        let [one, other] = told.map(|(pe, size)| (pe, size.to_string()));
        Self::Disagreement { what: "the number of PEs".into(), one, other }
    }
}

impl From<Error> for Verdict {
    fn from(error: Error) -> Self {
        match error {
            Error::Disagreement { what, one, other } => Self::Disagreement { what, one, other },
            other => Self::Other(other.to_string()),
        }
    }
}

impl From<Verdict> for Error {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Missing { pes, after } => Self::Missing { pes, after },
            Verdict::Failed { pe } => farput_core::Error::PeerFailed { pe }.into(),
            Verdict::Disagreement { what, one, other } => Self::Disagreement { what, one, other },
            Verdict::Other(text) => Self::Start(text),
        }
    }
}
