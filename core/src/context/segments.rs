//! Segments that a team adds after start-up.

use core::sync::atomic::Ordering::Release;

use super::Context;
use crate::collective::{Call, Claim, Fold};
use crate::error::require;
use crate::{CallKind, Element, Region, Result, Segment, Slice, Team, Width};

/// A segment that a team has added. If it is only dropped, the segment stays until the job ends.
#[derive(Debug)]
pub struct Attachment<'t> {
    team: &'t Team<'t>,
    segment: Segment,
}

impl Attachment<'_> {
    /// Its offsets, and this PE's memory.
    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    /// The whole segment as an array. Only the team's members can be targets.
    pub fn as_slice<T: Element>(&self) -> Slice<'_, T> {
        let len = self.segment.region.len.checked_div(size_of::<T>()).unwrap_or(0);
        Slice::new(self.team.world, self.segment.start, len)
    }
}

impl Context<'_> {
    /// Makes `region` symmetric among a team, whose members all call this with the same length.
    ///
    /// `region` is a `Result` so that a member that could not get its memory can still take part:
    /// the call then fails on every member, and none hangs.
    ///
    /// # Safety
    ///
    /// The memory is never behind a plain reference while it is attached. It stays valid until the
    /// world is dropped, or until the segment is removed with no operation on it in flight.
    pub unsafe fn add_segment<'t>(
        &self,
        team: &'t Team<'t>,
        region: Result<Region>,
    ) -> Result<Attachment<'t>> {
        let _counted = self.counted(CallKind::AddSegment);
        let world = self.world;
        let (segment, claim) = self.claim_windows(team, region)?;
        let mut members = self.bootstrap(team);
        // SAFETY: the caller keeps the memory valid for as long as it is attached.
        let attached = unsafe { world.transports().attach(&segment, &mut members) };
        let mapped = attached.is_ok() && world.transports().maps_all(&segment, &members);
        let outcome = self.collective(team, Call::AddSegment, [segment.start], async |run| {
            let (all_mapped, ()) = run.fold(attached, Fold::And, mapped.into()).await?;
            world.open_routes(&segment, &members, all_mapped == 1);
            // No member may use the segment before all have opened their routes to it.
            run.sync(Ok(())).await
        });
        if let Err(error) = outcome {
            // After a lost peer or a timeout, some members may have succeeded and be using these
            // offsets. Then they are never used again.
            let failed_on_all = !matches!(error.loss(), crate::Loss::Team | crate::Loss::Peer(_));
            self.forget_segment(team, &segment, if failed_on_all { claim } else { 0 });
        }
        outcome.map(|()| Attachment { team, segment })
    }

    /// Gives symmetric offsets to memory that is the same on all PEs and never changes, such as a
    /// program's constants. All PEs call it together, and it stays until the world is dropped.
    ///
    /// Nothing is shared or registered: reading any PE's part reads this PE's own.
    ///
    /// # Safety
    ///
    /// `region` is host memory that lasts as long as the world. Only those of its bytes that are
    /// readable are ever used, and only as the source of a get, a fetch or a collective.
    pub unsafe fn add_constants(&self, region: Region) -> Result<Segment> {
        let (segment, _) = self.claim_windows(&self.team_world(), Ok(region))?;
        for width in [Width::Bits32, Width::Bits64] {
            self.world.routes.set_cpu_atomics(&segment, width, true);
        }
        self.world.routes.peers.iter().for_each(|peer| peer.open(&segment, region.host));
        Ok(segment)
    }

    /// Finds windows for `region` that are free on every member, and takes them. Returns the segment,
    /// and a bit for each of those windows.
    fn claim_windows(&self, team: &Team<'_>, region: Result<Region>) -> Result<(Segment, u64)> {
        let region = region.map_err(crate::Error::losing_only_the_call);
        let len = region.map_or(0, |region| region.len as u64);
        self.collective(team, Call::AddSegment, [], async |run| {
            let region =
                run.agree(region.and_then(check_region), "a segment's length", len).await?;
            let kind = "a segment's kind of memory (0 is a GPU's, and 1 the host's)";
            run.agree(Ok(()), kind, region.host.is_some().into()).await?;
            let claim = Claim {
                used: &self.world.used_windows,
                limit: Segment::WINDOWS,
                count: Segment::new(0, region).windows().len(),
                what: "segment windows of 32 GiB",
            };
            let window = run.claim(&claim, true).await?;
            Ok((Segment::new(window, region), claim.bits(window)))
        })
    }

    /// Removes a segment, after a barrier of its team on this context. Quiet other contexts first.
    ///
    /// Even if the barrier fails, this PE's part is detached.
    pub fn remove_segment(&self, attachment: Attachment<'_>) -> Result<()> {
        let _counted = self.counted(CallKind::RemoveSegment);
        let Attachment { team, segment } = attachment;
        team.check_owner(self.world)?;
        let outcome = self.collective(team, Call::RemoveSegment, [segment.start], async |run| {
            run.sync(run.quiet().await).await
        });
        // After a failure a member may still write to these offsets, so they are never used again.
        let windows = segment.windows().fold(0, |bits, window| bits | 1 << window);
        self.forget_segment(team, &segment, if outcome.is_ok() { windows } else { 0 });
        outcome
    }

    /// Closes the routes to a segment and detaches it. The `windows` bits become free for reuse.
    fn forget_segment(&self, team: &Team<'_>, segment: &Segment, windows: u64) {
        team.pes().for_each(|pe| self.world.routes.peers[pe].close(segment.windows()));
        self.world.transports().detach(Segment::window_of(segment.start));
        self.world.used_windows.fetch_and(!windows, Release);
    }
}

fn check_region(region: Region) -> Result<Region> {
    require(region.len > 0, "a segment cannot be empty")?;
    let aligned = region.host.is_none_or(|host| host.addr().get().is_multiple_of(64));
    require(aligned, "a segment's memory must be aligned to 64 bytes")?;
    Ok(region)
}
