//! The class `Team`.

use std::sync::Arc;

use farput::{Owned, OwnedTeam};
use pyo3::prelude::*;

use crate::blocking::blocking;
use crate::error::{Result, wrong_value};

/// Some of a job's PEs, which run collectives together. Each has a *rank* in the team.
///
/// A PE is in one collective of a team at a time. Dropping the last reference destroys it.
#[pyclass(frozen, module = "farput")]
#[derive(Clone, Debug)]
pub struct Team(Arc<OwnedTeam>);

impl Team {
    pub(crate) fn new(job: &Arc<farput::Job>, team: farput::Team<'_>) -> farput::Result<Self> {
        Owned::new(job.clone(), |job| team.rebind(job.context().world())).map(Arc::new).map(Self)
    }

    pub(crate) fn owned(&self) -> &Arc<OwnedTeam> {
        &self.0
    }

    pub(crate) fn get(&self) -> &farput::Team<'_> {
        self.0.get()
    }

    /// The team, if it is one of `job`'s.
    pub(crate) fn of(&self, job: &Arc<farput::Job>) -> Result<&farput::Team<'_>> {
        match Arc::ptr_eq(self.0.owner(), job) {
            true => Ok(self.get()),
            false => Err(wrong_value("team", "belongs to another job or PE")),
        }
    }
}

#[pymethods]
impl Team {
    /// This PE's number within the team.
    #[getter]
    fn rank(&self) -> usize {
        self.get().rank()
    }

    /// How many members it has.
    #[getter]
    fn size(&self) -> usize {
        self.get().size()
    }

    /// The members' PEs, in rank order.
    #[getter]
    fn pes(&self) -> Vec<usize> {
        self.get().pes().collect()
    }

    /// Makes a team of the ranks `start + i * stride`, for `i` below `size`. All members of this
    /// team call it, and those left out get None.
    fn split(
        &self,
        py: Python<'_>,
        start: usize,
        stride: isize,
        size: usize,
    ) -> Result<Option<Self>> {
        let job = self.0.owner();
        blocking(py, || {
            let team = job.context().split_strided(self.get(), start, stride, size)?;
            team.map(|team| Self::new(job, team)).transpose()
        })
    }

    /// Lays the members out in rows of `width`, and returns the teams of this PE's row and column.
    /// All members call it.
    fn split_2d(&self, py: Python<'_>, width: usize) -> Result<(Self, Self)> {
        let job = self.0.owner();
        blocking(py, || -> Result<_> {
            let (row, column) = job.context().split_2d(self.get(), width)?;
            Ok((Self::new(job, row)?, Self::new(job, column)?))
        })
    }

    fn __repr__(&self) -> String {
        format!("<farput.Team: rank {} of {}>", self.rank(), self.size())
    }
}
