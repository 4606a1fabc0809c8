//! What PEs do together: ping-pong, barriers and collectives.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Result, bail, ensure};
use farput::command::show_size;
use farput::{Compare, Context, Job, Reduction, SignalOp, Slice};

use super::Bench;
use super::pair::{copy, first, partner, pattern, poll, verify, words};
use super::report::{Row, Target};
use super::timing::Trial;

const MEBIBYTE: usize = 1 << 20;

pub fn run(bench: &mut Bench, job: &Job) -> Result<()> {
    let context = job.context();
    let flags = context.alloc_zeroed(16)?;
    let ping_pong = PingPong::new(context, (&flags).into())?;
    let of_two = |ratio| (context.size() == 2).then_some(Target::AtMost(ratio));

    let row =
        ping_pong.beside(bench, "ping-pong, p and wait", &mut |count| ping_pong.by_p(count))?;
    bench.add(row.target(Target::AtMost(1.15)));
    let name = "ping-pong, put with signal";
    bench.add(ping_pong.beside(bench, name, &mut |count| ping_pong.by_signal(count))?);
    let barriers: Trial<'_> = &mut |count| Ok((0..count).try_for_each(|_| context.barrier_all())?);
    bench.add(ping_pong.beside(bench, "barrier", barriers)?.target(of_two(1.0)));

    let large = if bench.quick { 32 << 10 } else { MEBIBYTE };
    for bytes in [8, 1 << 10, large] {
        for kind in [Kind::Sum, Kind::Broadcast, Kind::Collect, Kind::AllToAll] {
            let target = of_two(4.0).filter(|_| kind == Kind::Sum && bytes == MEBIBYTE);
            bench.add(kind.measure(bench, &ping_pong, bytes)?.target(target));
        }
    }
    Ok(context.free(flags)?)
}

/// A rising number that PE 0 and its partner pass to and fro.
struct PingPong<'a> {
    context: Context<'a>,
    /// The number is word 0. The rest is for data that is put with it.
    flags: Slice<'a, u64>,
    /// The other player, if this PE is one.
    other: Option<usize>,
    /// This PE's word and the other's, if each maps the other.
    plain: Option<[&'a AtomicU64; 2]>,
    number: Cell<u64>,
}

impl<'a> PingPong<'a> {
    fn new(context: Context<'a>, flags: Slice<'a, u64>) -> Result<Self> {
        let (me, last) = (context.pe(), partner(context));
        let other = [(0, last), (last, 0)].into_iter().find(|&(pe, _)| pe == me).map(|(_, pe)| pe);
        let both = words(context, flags, me)?.zip(words(context, flags, other.unwrap_or(me))?);
        let plain = both.map(|(mine, theirs)| [&mine[0], &theirs[0]]);
        Ok(Self { context, flags, other, plain, number: Cell::new(0) })
    }

    /// Plays `count` round trips.
    #[inline(always)]
    fn play(
        &self,
        count: u64,
        send: impl Fn(u64, usize) -> Result<()>,
        receive: impl Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let Some(other) = self.other else { return Ok(()) };
        let (serves, before) = (other != 0, self.number.replace(self.number.get() + count));
        for number in before + 1..before + count + 1 {
            if serves {
                send(number, other)?;
            }
            receive(number)?;
            if !serves {
                send(number, other)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn wait(&self, number: u64) -> Result<()> {
        let seen = self.context.wait_until(self.flags.at(0), Compare::Ge, number)?;
        ensure!(seen == number, "ping-pong expected {number}, but got {seen}");
        Ok(())
    }

    fn by_p(&self, count: u64) -> Result<()> {
        let Self { context, flags, .. } = *self;
        self.play(count, |number, pe| Ok(context.p(flags.at(0), number, pe)?), |n| self.wait(n))
    }

    fn by_signal(&self, count: u64) -> Result<()> {
        let Self { context, flags, .. } = *self;
        let data = flags.slice(1..2)?;
        let send = |number: u64, pe| {
            Ok(context.put_signal(data, &[!number], flags.at(0), SignalOp::Set, number, pe)?)
        };
        self.play(count, send, |number| {
            self.wait(number)?;
            ensure!(context.g(data.at(0), context.pe())? == !number, "a signal passed its data");
            Ok(())
        })
    }

    fn by_stores<const PAUSE: bool>(&self, count: u64) -> Result<()> {
        let Some([mine, theirs]) = self.plain else { return Ok(()) };
        let check = || match self.context.failed_pes().next() {
            Some(pe) => bail!("PE {pe} has failed"),
            None => Ok(()),
        };
        let send = |number, _| {
            theirs.store(number, Release);
            Ok(())
        };
        self.play(count, send, |number| {
            poll::<PAUSE, _>(|| (mine.load(Acquire) == number).then_some(()), check)
        })
    }

    /// Times `ours` beside a round trip of plain stores. Whether the pause hint speeds those up
    /// depends on the CPU, so the floor is the faster of the two ways.
    fn beside(&self, bench: &Bench, name: &str, ours: Trial<'_>) -> Result<Row> {
        let (mut pausing, mut eager) =
            (|count| self.by_stores::<true>(count), |count| self.by_stores::<false>(count));
        let [ours, pausing, eager] =
            bench.best_together(self.context, [ours, &mut pausing, &mut eager])?;
        let floor = self.plain.map(|_| pausing.min(eager));
        Ok(Row::new(name, ours, "ns").beside("plain round trip", floor))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Sum,
    Broadcast,
    Collect,
    AllToAll,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum of doubles",
            Self::Broadcast => "broadcast",
            Self::Collect => "fcollect",
            Self::AllToAll => "all-to-all",
        }
    }

    /// What PE `pe` of `size` contributes, and what it should end with. `len` words go from one PE
    /// to another.
    fn data(self, pe: usize, size: usize, len: usize) -> [Vec<u64>; 2] {
        let joined = |seed: &dyn Fn(usize) -> usize| {
            (0..size).flat_map(|other| pattern(seed(other), len)).collect()
        };
        // Whole numbers, whose sums are exact.
        let doubles =
            |times: usize| (1..=len).map(|nth| ((nth * times) as f64).to_bits()).collect();
        match self {
            Self::Sum => [doubles(pe + 1), doubles(size * (size + 1) / 2)],
            Self::Broadcast => [pattern(pe, len), pattern(0, len)],
            Self::Collect => [pattern(pe, len), joined(&|from| from)],
            Self::AllToAll => [joined(&|to| pe * size + to), joined(&|from| from * size + pe)],
        }
    }

    fn call(self, context: Context<'_>, to: Slice<'_, u64>, from: Slice<'_, u64>) -> Result<()> {
        let team = context.team_world();
        // SAFETY: the arrays stay allocated during the call.
        let doubles =
            |of: Slice<'_, u64>| unsafe { context.slice_at::<f64>(of.offset(), of.len()) };
        Ok(match self {
            Self::Sum => context.reduce(&team, doubles(to)?, doubles(from)?, Reduction::Sum),
            Self::Broadcast => context.broadcast(&team, to, from, 0),
            Self::Collect => context.fcollect(&team, to, from),
            Self::AllToAll => context.alltoall(&team, to, from),
        }?)
    }

    /// Small data is set beside a round trip, and large beside one `memcpy` to the partner.
    fn measure(self, bench: &Bench, ping_pong: &PingPong<'_>, bytes: usize) -> Result<Row> {
        let (context, size) = (ping_pong.context, ping_pong.context.size());
        // A large job's gathered arrays must still fit the heap.
        let gathers = matches!(self, Self::Collect | Self::AllToAll);
        let len =
            if gathers { bytes.min(16 * MEBIBYTE / size.next_power_of_two()) } else { bytes } / 8;
        let name = format!("{}, {}", self.name(), show_size(8 * len));
        let [given, expected] = self.data(context.pe(), size, len);
        let alloc = |len| context.alloc_aligned::<u64>(len, 4096);
        let (from, to, spare) = (alloc(given.len())?, alloc(expected.len())?, alloc(len)?);
        context.write(&from, &given)?;
        context.write(&to, &vec![0; to.len()])?;
        let mut ours =
            |count| (0..count).try_for_each(|_| self.call(context, (&to).into(), (&from).into()));
        let row = if bytes <= 4096 {
            ping_pong.beside(bench, &name, &mut ours)?
        } else {
            let ends =
                words(context, &from, context.pe())?.zip(words(context, &spare, partner(context))?);
            let mut floor = |count| {
                if let Some((from, to)) = ends.filter(|_| context.pe() == 0) {
                    // SAFETY: both arrays have `len` words, and only this PE writes the spare one.
                    unsafe { copy(first(from), first(to), len, count, || ()) };
                }
                Ok(())
            };
            let [ours, floor] = bench.best_together(context, [&mut ours, &mut floor])?;
            Row::new(name, ours / 1e3, "µs").beside("memcpy", ends.map(|_| floor / 1e3))
        };
        verify(context, &to, context.pe(), &expected)?;
        [from, to, spare].into_iter().try_for_each(|array| context.free(array))?;
        Ok(row)
    }
}
