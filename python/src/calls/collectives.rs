//! A team's collectives.

use farput::untyped::{self, DataType};
use farput::{OnStream, Reduction, Scan};
use pyo3::prelude::*;

use super::{Call, check_match};
use crate::arguments::{number_below, reduction};
use crate::blocking::blocking;
use crate::dtype::Dtype;
use crate::error::{Result, wrong_type, wrong_value};
use crate::job::Job;
use crate::team::Team;
use crate::tensor::Tensor;

type Any<'py> = Bound<'py, PyAny>;

/// How the sizes of a collective's two arrays are related.
#[derive(Clone, Copy, PartialEq)]
enum Sizes {
    Equal,
    /// The destination has the source once for each member.
    Gathered,
    /// The source has the destination once for each member.
    Scattered,
}

/// A collective whose team is known.
struct Collective<'a, 'py> {
    call: Call<'a, 'py>,
    team: &'a Team,
}

impl Job {
    fn collective<'a, 'py>(
        &'a self,
        py: Python<'py>,
        team: Option<&'a Team>,
        stream: Option<&Any<'py>>,
    ) -> Result<Collective<'a, 'py>> {
        let team = team.unwrap_or(&self.world);
        team.of(self.hold())?;
        Ok(Collective { call: self.call(py, stream)?, team })
    }
}

impl Collective<'_, '_> {
    /// Borrows the destination and the source, which is the destination if it is not given. `check`
    /// reads the call's other arguments.
    fn arrays<T>(
        &self,
        (to, source): (&Any<'_>, Option<&Any<'_>>),
        sizes: Sizes,
        check: impl FnOnce(&Tensor) -> Result<T>,
    ) -> Result<(Tensor, Tensor, T)> {
        let (call, members) = (&self.call, self.team.get().size());
        let checked = || {
            let to_array = call.output("to", to)?;
            let source = match source {
                Some(source) => call.input("source", source)?,
                None => Tensor::input("to", to)?,
            };
            match sizes {
                Sizes::Equal => check_match(&to_array, &source, 1)?,
                Sizes::Gathered => check_match(&source, &to_array, members)?,
                Sizes::Scattered => check_match(&to_array, &source, members)?,
            }
            if call.stream.is_none() {
                call.symmetric(&to_array).and(call.symmetric(&source))?;
            }
            check(&to_array).map(|rest| (to_array, source, rest))
        };
        // The members' hosts do not meet in a call on a stream.
        if call.stream.is_some() {
            checked()
        } else {
            call.job.together(call.py, self.team, checked)
        }
    }

    fn queue(
        &self,
        stream: usize,
        call: impl FnOnce(&OnStream<'_>, &farput::Team<'_>) -> farput::Result<()> + Send,
    ) -> Result<()> {
        self.call.job.opened_device().get().inspect(|device| device.get().keep(self.team));
        let team = self.team.get();
        self.call.queue(stream, |on| call(on, team))
    }

    fn run(&self, call: impl FnOnce(&farput::Team<'_>) -> farput::Result<()> + Send) -> Result<()> {
        let team = self.team.get();
        blocking(self.call.py, || call(team))
    }
}

/// The type and the operation of a reduction into `to`.
fn reducing(to: &Tensor, op: &str) -> Result<(DataType, Reduction)> {
    let (dtype, reduction) = (to.dtype, reduction(op)?);
    let is_bitwise = matches!(reduction, Reduction::And | Reduction::Or | Reduction::Xor);
    match dtype.number() {
        Some(_) if is_bitwise && !matches!(dtype.code, Dtype::INT | Dtype::UINT) => {
            Err(wrong_value("op", format!("is {op:?}, which needs integers, not {dtype}")))
        }
        Some(number) => Ok((number, reduction)),
        None if is_bitwise && dtype.code == Dtype::BOOL => Ok((DataType::U8, reduction)),
        None => Err(wrong_type("to", format!("holds {dtype}, which {op:?} cannot reduce"))),
    }
}

#[pymethods]
impl Job {
    /// Does a `quiet`, and then waits until every member of `team` has called this.
    ///
    /// On the host it waits for no stream, and `timeout` replaces the job's, in seconds. After a
    /// timeout or Ctrl-C, the team's next barrier goes on with this one.
    #[pyo3(signature = (*, team = None, timeout = None, stream = None))]
    fn barrier(
        &self,
        py: Python<'_>,
        team: Option<&Team>,
        timeout: Option<f64>,
        stream: Option<&Any<'_>>,
    ) -> Result<()> {
        let it = self.collective(py, team, stream)?;
        let (context, team) = (it.call.within(timeout)?, it.team.get());
        match it.call.stream {
            Some(stream) => it.queue(stream, |on, team| on.barrier(team)),
            None => self.complete(py, || {
                // A barrier that is resumed need not complete what was started meanwhile.
                context.quiet_before_collective()?;
                context.barrier(team)
            }),
        }
    }

    /// Sets each element of every member's `to` to the reduction of that element of all members'
    /// `source`. Without `source` it works in place.
    ///
    /// Both are symmetric, with the same type and shape. `op` is "sum", "product", "min" or "max",
    /// and for integers and bool "and", "or" or "xor".
    #[pyo3(signature = (to, source = None, *, op = "sum", team = None, stream = None))]
    fn all_reduce(
        &self,
        to: &Any<'_>,
        source: Option<&Any<'_>>,
        op: &str,
        team: Option<&Team>,
        stream: Option<&Any<'_>>,
    ) -> Result<()> {
        let it = self.collective(to.py(), team, stream)?;
        let (to, source, (kind, op)) =
            it.arrays((to, source), Sizes::Equal, |to| reducing(to, op))?;
        let (to, source) = (it.call.symmetric(&to)?, it.call.symmetric(&source)?);
        match it.call.stream {
            Some(stream) => {
                it.queue(stream, |on, team| untyped::stream::reduce(on, team, to, source, kind, op))
            }
            None => it.run(|team| self.host().reduce(team, to, source, kind, op)),
        }
    }

    /// Cuts `source` into one block for each member, and leaves the reduction of block `i` in `to` on
    /// rank `i`.
    ///
    /// Both are symmetric, and `source` is `team.size` times as large. `op` is as for `all_reduce`.
    #[pyo3(signature = (to, source, *, op = "sum", team = None, stream = None))]
    fn reduce_scatter(
        &self,
        to: &Any<'_>,
        source: &Any<'_>,
        op: &str,
        team: Option<&Team>,
        stream: Option<&Any<'_>>,
    ) -> Result<()> {
        let it = self.collective(to.py(), team, stream)?;
        let (to, source, (kind, op)) =
            it.arrays((to, Some(source)), Sizes::Scattered, |to| reducing(to, op))?;
        let source = it.call.symmetric(&source)?;
        if let Some(stream) = it.call.stream {
            let (to, scatter) = (it.call.for_kernels(&to)?, untyped::stream::reduce_scatter);
            return it.queue(stream, |on, team| scatter(on, team, to, source, kind, op));
        }
        let to = it.call.symmetric(&to)?;
        it.run(|team| self.host().reduce_scatter(team, to, source, kind, op))
    }

    /// Like `all_reduce`, but each member's result covers only the ranks up to its own. With
    /// `exclusive` it covers the lower ranks, and rank 0 gets zeros.
    #[pyo3(signature = (to, source = None, *, op = "sum", exclusive = false, team = None))]
    fn scan(
        &self,
        to: &Any<'_>,
        source: Option<&Any<'_>>,
        op: &str,
        exclusive: bool,
        team: Option<&Team>,
    ) -> Result<()> {
        let it = self.collective(to.py(), team, None)?;
        let (to, source, (kind, op)) =
            it.arrays((to, source), Sizes::Equal, |to| reducing(to, op))?;
        let (to, source) = (it.call.symmetric(&to)?, it.call.symmetric(&source)?);
        let scan = if exclusive { Scan::Exclusive } else { Scan::Inclusive };
        it.run(|team| self.host().scan(team, to, source, kind, op, scan))
    }

    /// Copies `source` on the member with rank `root` to every member's `to`. Without `source` it
    /// works in place. Both are symmetric, with the same type and shape.
    #[pyo3(signature = (to, source = None, *, root, team = None, stream = None))]
    fn broadcast(
        &self,
        to: &Any<'_>,
        source: Option<&Any<'_>>,
        root: i64,
        team: Option<&Team>,
        stream: Option<&Any<'_>>,
    ) -> Result<()> {
        let it = self.collective(to.py(), team, stream)?;
        let root = |_: &Tensor| number_below("root", root, it.team.get().size());
        let (to, source, root) = it.arrays((to, source), Sizes::Equal, root)?;
        let to = it.call.symmetric(&to)?;
        if let Some(stream) = it.call.stream {
            let source = it.call.for_kernels(&source)?;
            return it.queue(stream, |on, team| on.broadcast(team, to, source, root));
        }
        let source = it.call.symmetric(&source)?;
        it.run(|team| self.context().broadcast(team, to, source, root))
    }

    /// Joins every member's `source`, in rank order, in every member's `to`. Both are symmetric, and
    /// `to` is `team.size` times as large.
    #[pyo3(signature = (to, source, *, team = None, stream = None))]
    fn all_gather(
        &self,
        to: &Any<'_>,
        source: &Any<'_>,
        team: Option<&Team>,
        stream: Option<&Any<'_>>,
    ) -> Result<()> {
        let it = self.collective(to.py(), team, stream)?;
        let (to, source, ()) = it.arrays((to, Some(source)), Sizes::Gathered, |_| Ok(()))?;
        let to = it.call.symmetric(&to)?;
        if let Some(stream) = it.call.stream {
            let source = it.call.for_kernels(&source)?;
            return it.queue(stream, |on, team| on.fcollect(team, to, source));
        }
        let source = it.call.symmetric(&source)?;
        it.run(|team| self.context().fcollect(team, to, source))
    }

    /// Cuts `source` into one block for each member, and sends block `j` of rank `i` to block `i` of
    /// `to` on rank `j`. Both are symmetric, with the same type and shape.
    #[pyo3(signature = (to, source, *, team = None, stream = None))]
    fn all_to_all(
        &self,
        to: &Any<'_>,
        source: &Any<'_>,
        team: Option<&Team>,
        stream: Option<&Any<'_>>,
    ) -> Result<()> {
        let it = self.collective(to.py(), team, stream)?;
        let (to, source, ()) = it.arrays((to, Some(source)), Sizes::Equal, |to| {
            let members = it.team.get().size();
            let problem =
                || format!("has {} elements, which are not {members} equal blocks", to.len);
            to.len.is_multiple_of(members).then_some(()).ok_or_else(|| wrong_value("to", problem()))
        })?;
        let to = it.call.symmetric(&to)?;
        if let Some(stream) = it.call.stream {
            let source = it.call.for_kernels(&source)?;
            return it.queue(stream, |on, team| on.alltoall(team, to, source));
        }
        let source = it.call.symmetric(&source)?;
        it.run(|team| self.context().alltoall(team, to, source))
    }
}
