//! The symmetric heap, and segments that teams add.

use std::alloc::Layout;

use farput_core::{Error, Region, Result, Slice, Team};

use crate::trial::{CaseResult, Trial, expect_error, pattern};

cases! { "memory":
    a_write_right_after_a_zeroing_allocation_survives,
    different_sizes_are_named_on_every_pe,
    a_full_heap_names_the_setting,
    alignment_is_kept,
    resizing_keeps_the_contents,
    segments_come_and_go,
    a_teams_segment_is_closed_to_others,
    a_segment_that_fails_on_one_member_fails_on_all,
}

fn a_write_right_after_a_zeroing_allocation_survives(t: &Trial<'_>) -> CaseResult {
    let len = if t.quick { 5000 } else { 50_000 };
    let mut want = vec![0_u8; len];
    want[len - 1] = 7;
    for _ in 0..t.rounds() / 4 {
        let array = t.ctx.alloc_zeroed::<u8>(len)?;
        t.ctx.p(array.at(len - 1), 7, t.next())?;
        t.barrier()?;
        t.expect_holds("a zeroed array and one write", (&array).into(), &want)?;
        // The next round gets the same memory, and must clear it.
        t.ctx.write(&array, &vec![0xff; len])?;
        t.ctx.free(array)?;
    }
    Ok(())
}

fn different_sizes_are_named_on_every_pe(t: &Trial<'_>) -> CaseResult {
    t.needs_a_peer()?;
    let (before, len) = (t.ctx.heap_usage(), if t.me == 1 { 300 } else { 100 });
    expect_error!(t, t.ctx.alloc::<u32>(len), Error::Mismatch { one: 400, other: 1200, .. });
    t.expect_eq("the heap after a refusal", t.ctx.heap_usage(), before);
    let mut array = t.ctx.alloc::<u8>(8)?;
    expect_error!(t, t.ctx.resize(&mut array, len), Error::Mismatch { one: 100, other: 300, .. });
    Ok(t.ctx.free(array)?)
}

fn a_full_heap_names_the_setting(t: &Trial<'_>) -> CaseResult {
    let before = t.ctx.heap_usage();
    for len in [before.largest_free as usize + 1, usize::MAX] {
        let refusal = t.ctx.alloc::<u8>(len).err().map(|error| error.to_string());
        let names = |text: &String| {
            text.contains("make the heap larger") && text.contains(&before.largest_free.to_string())
        };
        t.expect(refusal.as_ref().is_some_and(names), format_args!("{len} bytes gave {refusal:?}"));
    }
    let array = t.ctx.alloc::<u64>(100)?;
    t.expect_eq("the use of 800 bytes", t.ctx.heap_usage().used - before.used, 832);
    t.ctx.free(array)?;
    t.expect_eq("the heap after a free", t.ctx.heap_usage(), before);
    Ok(())
}

fn alignment_is_kept(t: &Trial<'_>) -> CaseResult {
    let (spacer, array) = (t.ctx.alloc::<u8>(0)?, t.ctx.alloc_aligned::<u8>(1, 1024)?);
    let address = t.ctx.address(&array, t.me)?.map_or(0, |address| address.addr().get());
    t.expect_eq(
        "an address and offset modulo 1024",
        (address % 1024, array.offset() % 1024),
        (0, 0),
    );
    expect_error!(t, t.ctx.alloc_aligned::<u8>(1, 48), Error::Invalid { .. });
    expect_error!(t, t.ctx.alloc_aligned::<u8>(1, 1 << 50), Error::Limit { .. });
    t.ctx.free(spacer)?;
    Ok(t.ctx.free(array)?)
}

fn resizing_keeps_the_contents(t: &Trial<'_>) -> CaseResult {
    let (mut array, obstacle) = (t.ctx.alloc::<u8>(200)?, t.ctx.alloc::<u8>(1)?);
    // It is still in flight when the array moves.
    t.ctx.put(&array, &pattern(t.me, 200), t.next())?;
    for len in [3000, 6000, 100] {
        t.ctx.resize(&mut array, len)?;
        let kept = len.min(200);
        t.expect_holds("after resizing", array.slice(..kept)?, &pattern(t.previous(), kept))?;
    }
    expect_error!(t, t.ctx.resize(&mut array, usize::MAX), Error::HeapFull { .. });
    t.expect_holds("after a refusal", (&array).into(), &pattern(t.previous(), 100))?;
    t.ctx.free(obstacle)?;
    Ok(t.ctx.free(array)?)
}

const SEGMENT: usize = 1 << 16;

/// Adds a segment of `len` bytes among `team`, runs `body` on it, and removes it.
fn with_segment(
    t: &Trial<'_>,
    team: &Team<'_>,
    len: Result<usize>,
    body: impl FnOnce(Slice<'_, u64>) -> CaseResult,
) -> CaseResult<Result<()>> {
    let allocator = t.fixture.allocator();
    let layout = len.map(|len| Layout::from_size_align(len, 4096).expect("a small size"));
    let region: Result<Region> = layout.and_then(|layout| allocator.allocate(layout));
    // SAFETY: the region is released only once it is detached and its team has passed a barrier.
    let added = match unsafe { t.ctx.add_segment(team, region) } {
        Ok(attachment) => {
            let ran = body(attachment.as_slice());
            let removed = t.ctx.remove_segment(attachment);
            ran?;
            removed.map(Ok)?
        }
        Err(error) => Err(error),
    };
    if let Ok(region) = region {
        // SAFETY: it is this allocator's, and no longer attached.
        unsafe { allocator.release(region) };
    }
    Ok(added)
}

/// Uses both ends of a segment of the member above this one.
fn use_segment(t: &Trial<'_>, team: &Team<'_>, words: Slice<'_, u64>, value: u64) -> CaseResult {
    let (pe, last) = (team.pe((team.rank() + 1) % team.size())?, words.len() - 1);
    t.ctx.put(words, &[value; 3], pe)?;
    t.expect_eq("a new segment's last word", t.ctx.fetch_add(words.at(last), value, pe)?, 0);
    t.ctx.barrier(team)?;
    t.expect_holds("a segment's start", words.slice(..4)?, &[value, value, value, 0])?;
    t.expect_eq("a segment's end", t.ctx.g(words.at(last), pe)?, value);
    Ok(())
}

/// Later segments get the offsets of earlier ones, so stale keys or addresses show.
fn segments_come_and_go(t: &Trial<'_>) -> CaseResult {
    let (world, mut offsets) = (t.ctx.team_world(), Vec::new());
    for round in 1..=2 {
        with_segment(t, &world, Ok(round * SEGMENT), |outer| {
            offsets.push(outer.offset());
            with_segment(t, &world, Ok(SEGMENT), |inner| use_segment(t, &world, inner, 9))??;
            use_segment(t, &world, outer, round as u64)
        })??;
    }
    t.expect_eq("the offset of a segment that follows a removed one", offsets[1], offsets[0]);
    Ok(())
}

fn a_teams_segment_is_closed_to_others(t: &Trial<'_>) -> CaseResult {
    t.needs_a_peer()?;
    // The ranks run backwards and leave out PE 0, so that no rank need equal its PE.
    let team = t.ctx.split_strided(&t.ctx.team_world(), t.pes - 1, -1, t.pes - 1)?;
    let Some(team) = &team else { return Ok(()) };
    Ok(with_segment(t, team, Ok(SEGMENT), |words| {
        expect_error!(t, t.ctx.p(words.at(0), 1, 0), Error::NotSymmetric { pe: 0, .. });
        use_segment(t, team, words, 5)
    })??)
}

fn a_segment_that_fails_on_one_member_fails_on_all(t: &Trial<'_>) -> CaseResult {
    t.needs_a_peer()?;
    let (world, refusal) = (t.ctx.team_world(), Error::Invalid { rule: "no memory here" });
    let added =
        with_segment(t, &world, if t.me == 1 { Err(refusal) } else { Ok(SEGMENT) }, |_| Ok(()))?;
    let want = if t.me == 1 { refusal } else { Error::FailedElsewhere { pe: 1 } };
    t.expect_eq("a segment with no memory on PE 1", added, Err(want));
    let added = with_segment(t, &world, Ok(SEGMENT << t.me.min(1)), |_| Ok(()))?;
    expect_error!(t, added, Error::Mismatch { one: 0x1_0000, other: 0x2_0000, .. });
    Ok(())
}
