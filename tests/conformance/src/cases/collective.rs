//! Collectives, on the world, a split team and an active set, with data that fits in the
//! synchronisation messages and data that does not.

use std::any::type_name;
use std::fmt::Debug;

use farput_core::{Compare, Error, Reduction, Scalar, Slice, Team};

use crate::trial::{CaseResult, Trial, expect_error, pattern, scramble};

cases! { "collective":
    a_barrier_waits_for_all_and_completes_puts,
    sync_waits_for_all,
    broadcast,
    fcollect,
    collect,
    alltoall,
    strided_alltoall,
    strided_arrays_may_interleave,
    reductions_of_every_operator,
    reductions_of_many_sizes,
    a_float_sum_has_the_same_bits_everywhere,
    reduce_scatter,
    a_bad_call_on_one_member_fails_on_all,
}

/// A team under test, and two arrays for it.
struct Setup<'s> {
    team: &'s Team<'s>,
    kind: Kind,
    to: Slice<'s, u8>,
    from: Slice<'s, u8>,
}

/// What a destination holds where a collective must not write.
const UNTOUCHED: u8 = 0xee;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    World,
    Split,
    ActiveSet,
}

impl Setup<'_> {
    /// The first `len` bytes of the source, filled with this member's pattern, and a destination
    /// with a little more room than the `need` bytes.
    fn arrays(&self, t: &Trial<'_>, len: usize, need: usize) -> CaseResult<[Slice<'_, u8>; 2]> {
        let (to, from) = (self.to.slice(..need + 8)?, self.from.slice(..len)?);
        t.ctx.write(to, &vec![UNTOUCHED; need + 8])?;
        t.ctx.write(from, &pattern(self.team.rank(), len))?;
        Ok([to, from])
    }

    fn expect(
        &self,
        t: &Trial<'_>,
        call: &str,
        to: Slice<'_, u8>,
        mut want: Vec<u8>,
    ) -> CaseResult {
        let what = format!("{call} of {} bytes on {:?}", want.len(), self.kind);
        want.resize(to.len(), UNTOUCHED);
        t.expect_holds(what, to, &want)
    }
}

/// Runs `body` on each kind of team that this PE is in.
fn on_teams(t: &Trial<'_>, body: impl Fn(&Team<'_>, Kind) -> CaseResult) -> CaseResult {
    let (world, most) = (t.ctx.team_world(), t.pes - t.pes / 4);
    body(&world, Kind::World)?;
    if let Some(team) = t.ctx.split_strided(&world, t.pes - 1, -1, most)? {
        body(&team, Kind::Split)?;
    }
    let set = world.active_set((t.pes + 1) % 2, 1, t.pes.div_ceil(2));
    set.map_or(Ok(()), |set| body(&set, Kind::ActiveSet))
}

/// A length that exceeds the core's scratch space, and at full size its work area too.
fn large(t: &Trial<'_>) -> usize {
    if t.quick { 9_000 } else { 50_000 * t.pes.min(4) }
}

/// Runs `body` on each team, with no data, a little and a lot. It is given the total length.
fn on_teams_and_sizes(t: &Trial<'_>, body: impl Fn(&Setup<'_>, usize) -> CaseResult) -> CaseResult {
    let room = 2 * (large(t) + t.pes) + 16;
    let (to, from) = (t.zeros(room)?, t.zeros(room)?);
    on_teams(t, |team, kind| {
        [0, 13, large(t)].into_iter().try_for_each(|len| body(&Setup { team, kind, to, from }, len))
    })
}

fn a_barrier_waits_for_all_and_completes_puts(t: &Trial<'_>) -> CaseResult {
    let words = t.zeros::<usize>(6)?;
    on_teams(t, |team, kind| {
        for round in 1..=t.rounds() / 2 {
            let word = words.at(2 * kind as usize + round % 2);
            // A target that the barrier's own messages do not go to, where there is one.
            t.ctx.p(word, round, team.pe((team.rank() + 3) % team.size())?)?;
            t.ctx.barrier(team)?;
            t.expect(
                t.ctx.test(word, Compare::Eq, round)?,
                format_args!("a put outlasted a barrier of {kind:?}"),
            );
        }
        Ok(())
    })
}

fn sync_waits_for_all(t: &Trial<'_>) -> CaseResult {
    let counters = t.zeros::<usize>(3)?;
    on_teams(t, |team, kind| {
        let (counter, home) = (counters.at(kind as usize), team.pe(0)?);
        for round in 1..=t.rounds() / 4 {
            t.ctx.fetch_inc(counter, home)?;
            t.ctx.sync(team)?;
            let entered = t.ctx.fetch(counter, home)?;
            t.expect(
                entered >= round * team.size(),
                format_args!("a member left a sync of {kind:?} early"),
            );
        }
        Ok(())
    })
}

fn broadcast(t: &Trial<'_>) -> CaseResult {
    on_teams_and_sizes(t, |setup, len| {
        for root in [0, setup.team.size() * 2 / 3] {
            let [to, from] = setup.arrays(t, len, len)?;
            t.ctx.broadcast(setup.team, to, from, root)?;
            let untouched = setup.kind == Kind::ActiveSet && setup.team.rank() == root;
            setup.expect(t, "broadcast", to, pattern(root, if untouched { 0 } else { len }))?;
        }
        let ([_, from], root) = (setup.arrays(t, len, 0)?, setup.team.size() - 1);
        t.ctx.broadcast(setup.team, from, from, root)?;
        setup.expect(t, "broadcast in place", from, pattern(root, len))
    })
}

fn fcollect(t: &Trial<'_>) -> CaseResult {
    on_teams_and_sizes(t, |setup, len| {
        let (size, block) = (setup.team.size(), len.div_ceil(setup.team.size()));
        let [to, from] = setup.arrays(t, block, block * size)?;
        t.ctx.fcollect(setup.team, to, from)?;
        setup.expect(t, "fcollect", to, (0..size).flat_map(|rank| pattern(rank, block)).collect())
    })
}

fn collect(t: &Trial<'_>) -> CaseResult {
    on_teams_and_sizes(t, |setup, len| {
        let block = |rank: usize| len.div_ceil(setup.team.size()) * [1, 0, 2][rank % 3];
        let want: Vec<u8> =
            (0..setup.team.size()).flat_map(|rank| pattern(rank, block(rank))).collect();
        let [to, from] = setup.arrays(t, block(setup.team.rank()), want.len())?;
        t.expect_eq("collect's total", t.ctx.collect(setup.team, to, from)?, want.len());
        setup.expect(t, "collect", to, want)
    })
}

/// What a block for the rank `to` holds when it comes from the rank `from`.
fn block_between(from: usize, to: usize, len: usize) -> Vec<u8> {
    pattern(from << 16 | to, len)
}

fn alltoall(t: &Trial<'_>) -> CaseResult {
    on_teams_and_sizes(t, |setup, len| {
        let (me, ranks, block) =
            (setup.team.rank(), 0..setup.team.size(), len.div_ceil(setup.team.size()));
        let letters: Vec<u8> =
            ranks.clone().flat_map(|rank| block_between(me, rank, block)).collect();
        let [to, from] = setup.arrays(t, letters.len(), letters.len())?;
        t.ctx.write(from, &letters)?;
        t.ctx.alltoall(setup.team, to, from)?;
        setup.expect(
            t,
            "alltoall",
            to,
            ranks.flat_map(|rank| block_between(rank, me, block)).collect(),
        )
    })
}

fn strided_alltoall(t: &Trial<'_>) -> CaseResult {
    let (to, from) = (t.zeros::<u32>(6 * t.pes)?, t.zeros::<u32>(4 * t.pes)?);
    on_teams(t, |team, kind| {
        let element = |from: usize, to: usize, nth: usize| (from << 17 | to << 1 | nth) as u32;
        let elements = (0..team.size()).flat_map(|rank| [(rank, 0), (rank, 1)]);
        let sent = elements.clone().flat_map(|(rank, nth)| [element(team.rank(), rank, nth), 1]);
        t.ctx.write(from, &sent.collect::<Vec<_>>())?;
        t.ctx.write(to, &vec![7; to.len()])?;
        t.ctx.alltoall_strided(team, to, 3, from, 2, 2)?;
        let want: Vec<u32> =
            elements.flat_map(|(rank, nth)| [element(rank, team.rank(), nth), 7, 7]).collect();
        t.expect_holds(
            format_args!("a strided alltoall on {kind:?}"),
            to.slice(..want.len())?,
            &want,
        )
    })
}

fn strided_arrays_may_interleave(t: &Trial<'_>) -> CaseResult {
    let rows: Vec<usize> = (0..t.pes).flat_map(|row| [100 * t.me + row, 0]).collect();
    let (world, matrix) = (t.ctx.team_world(), t.filled_with(&[&rows[..], &rows].concat())?);
    t.ctx.alltoall_strided(&world, matrix.slice(1..)?, 2, matrix, 2, 1)?;
    let want: Vec<usize> = (0..t.pes).flat_map(|pe| [100 * t.me + pe, 100 * pe + t.me]).collect();
    t.expect_holds("two columns", matrix.slice(..want.len())?, &want)?;
    if t.pes > 1 {
        // The second element of each is the same one.
        let shared = t.ctx.alltoall_strided(&world, matrix.slice(1..)?, 2, matrix, 3, 1);
        expect_error!(t, shared, Error::Invalid { .. });
    }
    Ok(())
}

type Operator<T> = (Reduction, fn(T, T) -> T);

fn reductions_of_every_operator(t: &Trial<'_>) -> CaseResult {
    fn of<T: Scalar + Debug>(
        t: &Trial<'_>,
        make: fn(u64) -> T,
        operators: &[Operator<T>],
    ) -> CaseResult {
        let values = |pe: usize| [0, 1, 2].map(|nth| make(scramble(pe, nth) >> 20));
        let (to, from) = (t.zeros(3)?, t.filled_with(&values(t.me))?);
        for &(reduction, operator) in operators {
            t.ctx.reduce(&t.ctx.team_world(), to, from, reduction)?;
            let fold =
                |total: [T; 3], next: [T; 3]| [0, 1, 2].map(|nth| operator(total[nth], next[nth]));
            let want = (1..t.pes).map(values).fold(values(0), fold);
            t.expect_holds(format_args!("{reduction:?} of {}", type_name::<T>()), to, &want)?;
        }
        Ok(())
    }
    use Reduction::{And, Max, Min, Or, Product, Sum, Xor};
    macro_rules! integers {
        ($($type:ty),*) => {$(
            of(t, |bits| bits as $type | 1, &[
                (Sum, <$type>::wrapping_add), (Product, <$type>::wrapping_mul),
                (Min, Ord::min), (Max, Ord::max),
                (And, |a, b| a & b), (Or, |a, b| a | b), (Xor, |a, b| a ^ b),
            ])?;
        )*};
    }
    // Sums and products of these are exact, so the order does not matter.
    macro_rules! floats {
        ($($type:ty),*) => {$(
            of(t, |bits| [-2.0, -0.5, -1.0, 0.5, 1.0, 2.0][bits as usize % 6], &[
                (Sum, |a, b| a + b), (Product, |a, b| a * b), (Min, <$type>::min), (Max, <$type>::max),
            ])?;
        )*};
    }
    integers!(i8, u16, i32, u64);
    floats!(f32, f64);
    Ok(())
}

/// `len` numbers that the member with this rank adds.
fn summands(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|nth| ((rank + 1) * (nth % 1000 + 1) + nth) as u32).collect()
}

/// The sums of `size` members' [`summands`].
fn sums(size: usize, len: usize) -> Vec<u32> {
    (0..len).map(|nth| (size * (size + 1) / 2 * (nth % 1000 + 1) + size * nth) as u32).collect()
}

fn reductions_of_many_sizes(t: &Trial<'_>) -> CaseResult {
    let most = large(t) / 4 + 1;
    let (to, from) = (t.zeros::<u32>(most + 1)?, t.zeros::<u32>(most)?);
    on_teams(t, |team, kind| {
        for len in [0, 1, 67, most] {
            let (from, mut want) = (from.slice(..len)?, sums(team.size(), len));
            t.ctx.write(from, &summands(team.rank(), len))?;
            t.ctx.write(to.slice(len..)?, &[7])?;
            t.ctx.reduce(team, to, from, Reduction::Sum)?;
            t.ctx.reduce(team, from, from, Reduction::Sum)?;
            t.expect_holds(format_args!("a sum in place on {kind:?}"), from, &want)?;
            want.push(7);
            t.expect_holds(format_args!("a sum on {kind:?}"), to.slice(..=len)?, &want)?;
        }
        Ok(())
    })
}

fn a_float_sum_has_the_same_bits_everywhere(t: &Trial<'_>) -> CaseResult {
    for len in [5, large(t) / 4] {
        // Their sizes differ so much that every order of adding rounds differently.
        let value =
            |nth: usize| scramble(t.me, nth) as i32 as f32 * 0.1_f32.powi((t.me + nth) as i32 % 5);
        let array = t.filled_with(&(0..len).map(value).collect::<Vec<_>>())?;
        t.ctx.reduce(&t.ctx.team_world(), array, array, Reduction::Sum)?;
        t.barrier()?;
        let mut theirs = vec![0; 4 * len];
        t.ctx.get_bytes(&mut theirs, array, 0, t.next())?;
        t.expect_all("the next PE's sum", &theirs, bytemuck::cast_slice(&t.read(array)?));
    }
    Ok(())
}

fn reduce_scatter(t: &Trial<'_>) -> CaseResult {
    let most = large(t) / 4 + t.pes;
    let (to, from) = (t.zeros::<u32>(most)?, t.zeros::<u32>(most)?);
    on_teams(t, |team, kind| {
        for block in [1, most / team.size()] {
            let (len, mine) = (block * team.size(), team.rank() * block..(team.rank() + 1) * block);
            let (from, want) = (from.slice(..len)?, &sums(team.size(), len)[mine.clone()]);
            t.ctx.write(from, &summands(team.rank(), len))?;
            for to in [to.slice(..block)?, from.slice(mine)?] {
                t.ctx.reduce_scatter(team, to, from, Reduction::Sum)?;
                t.expect_holds(format_args!("a reduce-scatter on {kind:?}"), to, want)?;
            }
        }
        Ok(())
    })
}

fn a_bad_call_on_one_member_fails_on_all(t: &Trial<'_>) -> CaseResult {
    let (ctx, world, last) = (t.ctx, &t.ctx.team_world(), t.pes - 1);
    let (to, from, floats) = (t.zeros::<u32>(4)?, t.filled_with(&[1_u32; 4])?, t.zeros::<f32>(1)?);
    expect_error!(t, ctx.broadcast(world, to, from, t.pes), Error::BadPe { .. });
    expect_error!(t, ctx.reduce(world, floats, floats, Reduction::Xor), Error::Invalid { .. });
    let overlapping = ctx.reduce(world, from.slice(1..)?, from.slice(..3)?, Reduction::Sum);
    expect_error!(t, overlapping, Error::Invalid { .. });
    let short =
        ctx.reduce(world, to.slice(..if t.me == last { 3 } else { 4 })?, from, Reduction::Sum);
    let want = if t.me == last {
        Error::OutOfBounds { need: 4, len: 3 }
    } else {
        Error::FailedElsewhere { pe: last }
    };
    t.expect_eq("a destination that is short on the last PE", short, Err(want));
    if t.pes > 1 {
        let odd = t.me == last;
        let reduction = if odd { Reduction::Max } else { Reduction::Sum };
        expect_error!(
            t,
            ctx.broadcast(world, to, from, usize::from(odd)),
            Error::CallMismatch { .. }
        );
        expect_error!(t, ctx.reduce(world, to, from, reduction), Error::CallMismatch { .. });
        let mixed = if odd { ctx.sync_all() } else { ctx.reduce(world, to, from, reduction) };
        expect_error!(t, mixed, Error::CallMismatch { .. });
        let array = t.zeros::<u8>(4)?.offset();
        // SAFETY: the array is on the heap, which lasts as long as the world.
        let (signed, unsigned) =
            unsafe { (ctx.slice_at::<i32>(array, 1)?, ctx.slice_at::<u32>(array, 1)?) };
        let mixed = match odd {
            true => ctx.reduce(world, signed, signed, Reduction::Min),
            false => ctx.reduce(world, unsigned, unsigned, Reduction::Min),
        };
        expect_error!(t, mixed, Error::CallMismatch { .. });
    }
    t.expect_holds("the destination of refused calls", to, &[0; 4])?;
    ctx.reduce(world, to, from, Reduction::Sum)?;
    t.expect_holds("the next call", to, &[t.pes as u32; 4])
}
