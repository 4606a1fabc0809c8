//! Cases for the kernels of teams.cuh.

use farput::gpu::Buffer;
use farput::{Awaited, Builder, Compare, CoreError, Team};

use crate::arrays::contents;
use crate::faults::{cause, in_seats};
use crate::form::{Form, Rig};
use crate::{Case, Outcome, ensure};

pub const CASES: &[(&str, Case)] = &[("teams", teams), ("barriers", barriers)];

/// A team's `TeamId`, where a kernel can read it.
fn id_of(rig: &Rig<'_>, team: &Team<'_>) -> Outcome<Buffer<u64>> {
    Ok(Buffer::from_slice(&rig.platform, &rig.device.team(team)?.to_words())?)
}

/// Runs small collectives on the world. Then it runs large ones on a team in reverse order: every
/// second PE from the last, or just two PEs.
fn teams(rig: &Rig<'_>) -> Outcome {
    let (pe, grid) = (rig.job.context(), rig.form.grid(1, 96));
    let (stride, size) = if pe.size() > 2 { (-2, pe.size().div_ceil(2)) } else { (-1, pe.size()) };
    let reversed = pe.split_strided(&pe.team_world(), pe.size() - 1, stride, size)?;
    let id = reversed.as_ref().map(|team| id_of(rig, team)).transpose()?;
    let arrays = pe.alloc::<u64>(2 * pe.size() * 5003 + 2)?;
    let arrays = rig.device.address(&arrays)?;
    // SAFETY: there are two arrays of `count` words for each member.
    let run = |id: u64, count: u64, rank: usize| unsafe {
        rig.run("team_calls", grid, &[arrays, id, count, rank as u64])
    };
    run(0, 3, pe.pe())?;
    match reversed.as_ref().zip(id.as_ref()) {
        Some((team, id)) => run(id.address(), 5003, team.rank()),
        // These match the two barriers in the members' call of `Rig::run`.
        None => Ok((0..2).try_for_each(|_| pe.barrier_all())?),
    }
}

/// Runs barriers on the world from two devices in turn, and on teams that each reuse the previous
/// team's slot.
pub fn barriers(rig: &Rig<'_>) -> Outcome {
    let pe = rig.job.context();
    let run = |rig: &Rig<'_>, id: u64, rounds: u64| {
        let words = pe.alloc_zeroed::<u64>(2)?;
        // SAFETY: the kernel uses two words.
        unsafe { rig.run("barriers", (1, 1), &[rig.device.address(&words)?, id, rounds]) }
    };
    run(rig, 0, 5)?;
    run(&Rig::new(rig.job, rig.form)?, 0, 2)?;
    for (start, stride) in [(0, 1), (pe.size() - 1, -1), (0, 1)] {
        let team = pe.split_strided(&pe.team_world(), start, stride, pe.size())?;
        let team = team.ok_or("every PE is a member")?;
        let id = id_of(rig, &team)?;
        run(rig, id.address(), 1)?;
    }
    Ok(())
}

/// Compares conversions with the values that IEEE 754 gives, for ties, the smallest and largest
/// numbers, and NaNs.
pub fn rounding(rig: &Rig<'_>) -> Outcome {
    let tiny = 0.5_f32.powi(24);
    let cases = [
        (1.0, 0x3c00, 0x3f80, 1.0),
        (-0.0, 0x8000, 0x8000, -0.0),
        (2049.0, 0x6800, 0x4500, 2048.0),
        (2051.0, 0x6802, 0x4500, 2052.0),
        (-259.0, 0xdc0c, 0xc382, -259.0),
        (257.0, 0x5c04, 0x4380, 257.0),
        (65519.0, 0x7bff, 0x4780, 65504.0),
        (65520.0, 0x7c00, 0x4780, f32::INFINITY),
        (f32::MIN, 0xfc00, 0xff80, f32::NEG_INFINITY),
        (1.5 * tiny, 0x0002, 0x33c0, 2.0 * tiny),
        (0.5 * tiny, 0x0000, 0x3300, 0.0),
    ];
    let mut rows: Vec<[u32; 4]> = cases.iter().map(|case| [case.0.to_bits(), 0, 0, 0]).collect();
    rows.push([0x7f80_0001, 0, 0, 0]);
    let buffer = Buffer::from_slice(&rig.platform, &rows)?;
    // SAFETY: the buffer has that many rows.
    unsafe { rig.run("round_floats", (1, 1), &[buffer.address(), rows.len() as u64]) }?;
    let rows = buffer.to_vec()?;
    for (row, (value, half, brain, back)) in rows.iter().zip(cases) {
        let expected = [half << 16 | brain, back.to_bits(), brain << 16];
        ensure(row[1..] == expected, &format!("{value} rounds to {expected:x?}, not {row:x?}"))?;
    }
    ensure(rows[cases.len()][2..].iter().all(|&bits| f32::from_bits(bits).is_nan()), "NaN stays")
}

/// It needs two PEs.
pub fn misuse(rig: &Rig<'_>) -> Outcome {
    let pe = rig.job.context();
    let words = pe.alloc_zeroed::<u64>(16)?;
    let messages = [
        "same collective",
        "overlap",
        "only integers",
        "Device::team",
        "PE 2",
        "symmetric",
        "symmetric",
        "had failed",
    ];
    for (mistake, message) in (0..).zip(messages) {
        let team = pe.split_strided(&pe.team_world(), 0, 1, 2)?.ok_or("both are members")?;
        let (fresh, id) = (Rig::new(rig.job, rig.form)?, id_of(rig, &team)?);
        fresh.prepare("team_misuse")?;
        let arguments = [fresh.device.address(&words)?, id.address(), mistake];
        // SAFETY: the header refuses each mistake, which is what is tested.
        unsafe { fresh.run_alone("team_misuse", (1, 1), &arguments) }?;
        let said = fresh.error_text();
        let awaited: Vec<_> = fresh.device.waits().iter().map(|wait| wait.awaited).collect();
        match (mistake, pe.pe()) {
            (7, 1) => ensure(said.is_empty(), "the PE that made no call has no error")?,
            (7, _) if awaited != [Awaited::Collective { pe: 1 }] => {
                return Err(format!("the wait was for PE 1, not {awaited:?}").into());
            }
            _ => ensure(said.contains(message), &format!("{said:?} has {message:?}"))?,
        }
        pe.barrier_all()?;
    }
    ensure(contents(pe, &words)? == [0; 16], "no memory was touched")
}

/// With more than eight PEs, some hear nothing from PE 0 in the first round.
pub fn lone_mistake(rig: &Rig<'_>) -> Outcome {
    let pe = rig.job.context();
    let word = pe.alloc_zeroed::<u64>(1)?;
    let teams = [(); 2].map(|()| pe.split_strided(&pe.team_world(), 0, 1, pe.size()));
    for (mistake, team) in (0..).zip(&teams) {
        let team = team.as_ref().map_err(|&error| error)?.as_ref().ok_or("all are members")?;
        let (fresh, id) = (Rig::new(rig.job, rig.form)?, id_of(rig, team)?);
        fresh.prepare("lone_mistake")?;
        // SAFETY: the header refuses each mistake, which is what is tested.
        unsafe {
            fresh.run_alone(
                "lone_mistake",
                (1, 1),
                &[fresh.device.address(&word)?, id.address(), mistake],
            )
        }?;
        ensure(fresh.device.check().is_err(), "every host hears of it")?;
        pe.barrier_all()?;
    }
    Ok(())
}

pub fn finished_member(builder: &Builder, form: &Form) -> Outcome {
    let run = |seat| -> Outcome {
        let job = builder.start_in_seat(seat)?;
        if job.context().pe() == 1 {
            return Ok(job.context().barrier_all()?);
        }
        let rig = Rig::new(&job, form)?;
        rig.prepare("be_finished_member")?;
        // SAFETY: the kernel uses no memory.
        unsafe { rig.run_alone("be_finished_member", (1, 1), &[]) }?;
        let said = cause(rig.device.check());
        ensure(said == Some(CoreError::PeerFinished { pe: 1 }), "the host names PE 1")
    };
    in_seats(2, run)
}

pub fn dead_member(builder: &Builder, form: &Form) -> Outcome {
    let run = |seat| -> Outcome {
        let job = builder.start_in_seat(seat)?;
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1)?;
        let survivors = pe.split_strided(&pe.team_world(), 0, 2, 2)?;
        let all = pe.split_strided(&pe.team_world(), 0, 1, 3)?;
        let Some((survivors, all)) = survivors.zip(all) else {
            pe.barrier_all()?;
            pe.wait_until(word.at(0), Compare::Eq, 2)?;
            job.fail();
            return Ok(());
        };
        let rig = Rig::new(&job, form)?;
        let ids = [id_of(&rig, &survivors)?, id_of(&rig, &all)?];
        rig.prepare("lose_a_member")?;
        let words = [rig.device.address(&word)?, ids[0].address(), ids[1].address()];
        // SAFETY: the kernel uses one word and two teams.
        unsafe { rig.run_alone("lose_a_member", (1, 1), &words) }?;
        pe.acknowledge_failure(1)?;
        Ok(pe.sync(&survivors)?)
    };
    in_seats(3, run)
}
