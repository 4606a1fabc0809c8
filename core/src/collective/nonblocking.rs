//! The collectives on symmetric arrays, as futures.

use super::{Arrays, Combiner, Scan};
use crate::context::task::Task;
use crate::{Element, Nonblocking, Result, Slice, Team};

impl<'a> Nonblocking<'a> {
    /// Drives a collective's future. It is the counterpart of `Context::block_on_team`.
    pub(super) fn on_team<T: Send>(
        self,
        body: impl AsyncFnOnce(&Task<'a>) -> Result<T> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        self.context.drive_blaming(body, |context, error| context.name_collective_timeout(error))
    }

    fn meet(self, team: &Team<'_>, quiet: bool) -> impl Future<Output = Result<()>> + Send {
        let body = async move |task: &Task<'a>| task.barrier(team, quiet).await;
        self.context.drive_blaming(body, |context, error| context.name_barrier_timeout(team, error))
    }

    /// [`Context::sync`](crate::Context::sync) as a future.
    pub fn sync(self, team: &Team<'_>) -> impl Future<Output = Result<()>> + Send {
        self.meet(team, false)
    }

    /// [`Context::barrier`](crate::Context::barrier) as a future.
    pub fn barrier(self, team: &Team<'_>) -> impl Future<Output = Result<()>> + Send {
        self.meet(team, true)
    }

    /// A [`sync`](Self::sync) of all PEs.
    pub fn sync_all(self) -> impl Future<Output = Result<()>> + Send {
        self.meet_all(false)
    }

    /// A [`barrier`](Self::barrier) of all PEs.
    pub fn barrier_all(self) -> impl Future<Output = Result<()>> + Send {
        self.meet_all(true)
    }

    fn meet_all(self, quiet: bool) -> impl Future<Output = Result<()>> + Send {
        self.context.drive_blaming(
            async move |task| task.barrier(&task.context.team_world(), quiet).await,
            |context, error| context.name_barrier_timeout(&context.team_world(), error),
        )
    }

    /// [`Context::broadcast`](crate::Context::broadcast) as a future.
    pub fn broadcast<'s, T: Element>(
        self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        root: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let arrays = Arrays::of(self.context.world, to.into(), from.into());
        self.on_team(async move |task| task.broadcast(team, arrays, root).await)
    }

    /// [`Context::fcollect`](crate::Context::fcollect) as a future.
    pub fn fcollect<'s, T: Element>(
        self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
    ) -> impl Future<Output = Result<()>> + Send {
        let arrays = Arrays::of(self.context.world, to.into(), from.into());
        self.on_team(async move |task| task.fcollect(team, arrays).await)
    }

    /// [`Context::collect`](crate::Context::collect) as a future.
    pub fn collect<'s, T: Element>(
        self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
    ) -> impl Future<Output = Result<usize>> + Send {
        let arrays = Arrays::of(self.context.world, to.into(), from.into());
        self.on_team(async move |task| task.collect(team, arrays).await)
    }

    /// [`Context::alltoall`](crate::Context::alltoall) as a future.
    pub fn alltoall<'s, T: Element>(
        self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (arrays, count) = self.context.even_blocks(team, to.into(), from.into());
        self.on_team(async move |task| task.alltoall(team, arrays, [1, 1], count).await)
    }

    /// [`Context::alltoall_strided`](crate::Context::alltoall_strided) as a future.
    pub fn alltoall_strided<'s, T: Element>(
        self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        to_stride: usize,
        from: impl Into<Slice<'s, T>>,
        from_stride: usize,
        count: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let (arrays, strides) =
            (Arrays::of(self.context.world, to.into(), from.into()), [to_stride, from_stride]);
        self.on_team(async move |task| task.alltoall(team, arrays, strides, count).await)
    }

    /// [`Context::reduce`](crate::Context::reduce) as a future.
    pub fn reduce<'s, T: Element>(
        self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        by: impl Combiner<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (to, from) = (to.into(), from.into());
        self.on_team(async move |task| {
            // SAFETY: the future owns `by`.
            task.reduce(team, unsafe { task.context.reduction(to, from, &by) }).await
        })
    }

    /// [`Context::reduce_scatter`](crate::Context::reduce_scatter) as a future.
    pub fn reduce_scatter<'s, T: Element>(
        self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        by: impl Combiner<T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (to, from) = (to.into(), from.into());
        self.on_team(async move |task| {
            // SAFETY: the future owns `by`.
            task.reduce_scatter(team, unsafe { task.context.reduction(to, from, &by) }).await
        })
    }

    /// [`Context::scan`](crate::Context::scan) as a future.
    pub fn scan<'s, T: Element>(
        self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        by: impl Combiner<T>,
        scan: Scan,
    ) -> impl Future<Output = Result<()>> + Send {
        let (to, from) = (to.into(), from.into());
        self.on_team(async move |task| {
            // SAFETY: the future owns `by`.
            let call = unsafe { task.context.reduction(to, from, &by) };
            task.scan(team, call, scan == Scan::Inclusive).await
        })
    }
}
