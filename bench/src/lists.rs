//! Gather, scatter and scatter-add from PE 0, beside a loop of single calls and beside packing by hand.

use anyhow::{Result, ensure};
use farput::{Compare, Context, Job, SignalOp, Symmetric};

use super::Bench;
use super::report::{Row, Target};

/// Words of the table on each PE.
const TABLE: usize = 1 << 16;

/// The loop is timed on this many places, since over a network each takes a round trip.
const LOOPED: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Gather,
    Scatter,
    ScatterAdd,
}

pub fn run(bench: &mut Bench, job: &Job) -> Result<()> {
    let (pe, count) = (job.context(), if bench.quick { LOOPED } else { 20_000 });
    let table = pe.alloc_zeroed::<u64>(TABLE)?;
    if pe.local(&table).is_err() {
        bench.skip("packing by hand needs a host heap");
        return Ok(pe.free(table)?);
    }
    // The step is odd, so that no place comes twice.
    let others = pe.size() - 1;
    let places = Vec::from_iter((0..count).map(|nth| (1 + nth % others, nth * 40_503 % TABLE)));
    let mut by_hand = ByHand::new(pe, count.div_ceil(others))?;
    let is_networked = pe.team_shared().size() < pe.size();
    for (name, kind) in
        [("scatter", Kind::Scatter), ("gather", Kind::Gather), ("scatter-add", Kind::ScatterAdd)]
    {
        let expected = Vec::from_iter(1..=count as u64);
        let mut values =
            [(); 3].map(|()| if kind == Kind::Gather { vec![0; count] } else { expected.clone() });
        let ([listed, looped, packed], mut rounds) = (&mut values, [0; 3]);
        let [listed_rounds, looped_rounds, packed_rounds] = &mut rounds;
        let times = bench.best_together(
            pe,
            [
                &mut |times| {
                    on_first(pe, times, listed_rounds, || kind.as_list(pe, &table, listed, &places))
                },
                &mut |times| {
                    on_first(pe, times, looped_rounds, || {
                        kind.as_loop(pe, &table, looped, &places[..LOOPED])
                    })
                },
                &mut |times| {
                    *packed_rounds += times;
                    (0..times).try_for_each(|_| by_hand.call(kind, &table, packed, &places))
                },
            ],
        )?;
        if pe.pe() == 0 {
            ensure!(values[0] == expected && values[2] == expected, "a {name} gave wrong values");
            let mut found = vec![0; count];
            pe.gather(&mut found, &table, &places)?;
            let adds = |nth| rounds[0] + rounds[2] + if nth < LOOPED { rounds[1] } else { 0 };
            let factor = |nth| if kind == Kind::ScatterAdd { 1 + adds(nth) } else { 1 };
            ensure!(
                (0..count).all(|nth| found[nth] == expected[nth] * factor(nth)),
                "a {name} left wrong values"
            );
        }
        pe.barrier_all()?;
        let [listed, looped, packed] =
            [times[0] / count as f64, times[1] / LOOPED as f64, times[2] / count as f64];
        let row = Row::new(format!("{name}, each of {count} words"), listed, "ns");
        let target = |ratio| is_networked.then_some(Target::AtMost(ratio));
        bench.add(row.clone().beside("a loop of single calls", looped).target(target(0.05)));
        bench.add(row.beside("packing by hand", packed).target(target(1.25)));
    }
    [table, by_hand.inbox, by_hand.signals].into_iter().try_for_each(|array| Ok(pe.free(array)?))
}

/// PE 0 makes the calls, and the others serve them while they wait.
fn on_first(
    pe: Context<'_>,
    times: u64,
    made: &mut u64,
    mut call: impl FnMut() -> farput::Result<()>,
) -> Result<()> {
    *made += times;
    (0..times).filter(|_| pe.pe() == 0).try_for_each(|_| call())?;
    Ok(pe.sync_all()?)
}

impl Kind {
    fn as_list(
        self,
        pe: Context<'_>,
        table: &Symmetric<'_, u64>,
        values: &mut [u64],
        places: &[(usize, usize)],
    ) -> farput::Result<()> {
        match self {
            Self::Gather => pe.gather(values, table, places),
            Self::Scatter => pe.scatter(table, values, places),
            Self::ScatterAdd => pe.scatter_add(table, values, places),
        }
    }

    fn as_loop(
        self,
        pe: Context<'_>,
        table: &Symmetric<'_, u64>,
        values: &mut [u64],
        places: &[(usize, usize)],
    ) -> farput::Result<()> {
        for (value, &(owner, index)) in values.iter_mut().zip(places) {
            match self {
                Self::Gather => *value = pe.g(table.at(index), owner)?,
                Self::Scatter => pe.p(table.at(index), *value, owner)?,
                Self::ScatterAdd => pe.add(table.at(index), *value, owner)?,
            }
        }
        pe.quiet()
    }
}

/// What a program would write without lists: PE 0 puts a packed request to each other PE, which is
/// waiting for it, works on its own part with plain loads and stores, and puts an answer back.
struct ByHand<'a> {
    pe: Context<'a>,
    /// A request, or on PE 0 a block for each PE's answer.
    inbox: Symmetric<'a, u64>,
    /// For each sender, the number of its last message, and below that the message's length.
    signals: Symmetric<'a, u64>,
    calls: u64,
    /// The most places that one PE is asked for.
    block: usize,
    packed: Vec<Vec<u64>>,
}

impl<'a> ByHand<'a> {
    fn new(pe: Context<'a>, block: usize) -> Result<Self> {
        let (inbox, signals) = (pe.alloc(pe.size() * block)?, pe.alloc_zeroed(pe.size())?);
        Ok(Self { pe, inbox, signals, calls: 0, block, packed: vec![Vec::new(); pe.size()] })
    }

    fn send(&self, words: &[u64], to: usize) -> Result<()> {
        let (me, signal) = (self.pe.pe(), self.calls << 32 | words.len() as u64);
        let place = self.inbox.slice(me * self.block..)?;
        Ok(self.pe.put_signal(place, words, self.signals.at(me), SignalOp::Set, signal, to)?)
    }

    fn receive(&self, from: usize) -> Result<&[u64]> {
        let signal = self.pe.wait_until(self.signals.at(from), Compare::Ge, self.calls << 32)?;
        let message = self.inbox.slice(from * self.block..)?.slice(..signal as u32 as usize)?;
        // SAFETY: the sender writes again only after this PE's next message, and callers are done
        // with the slice before they send that.
        Ok(unsafe { self.pe.local_slice(message) }?)
    }

    fn call(
        &mut self,
        kind: Kind,
        table: &Symmetric<'_, u64>,
        values: &mut [u64],
        places: &[(usize, usize)],
    ) -> Result<()> {
        self.calls += 1;
        let mut packed = std::mem::take(&mut self.packed);
        packed.iter_mut().for_each(Vec::clear);
        if self.pe.pe() == 0 {
            self.ask(kind, &mut packed, values, places)?;
        } else {
            let request = self.receive(0)?;
            // SAFETY: PE 0 touches the table again only once it has this PE's answer.
            let table = unsafe { self.pe.local_slice_mut(table) }?;
            let pairs = request.chunks_exact(2).map(|pair| (pair[0] as usize, pair[1]));
            match kind {
                Kind::Gather => {
                    packed[0].extend(request.iter().map(|&index| table[index as usize]))
                }
                Kind::Scatter => pairs.for_each(|(index, value)| table[index] = value),
                Kind::ScatterAdd => pairs.for_each(|(index, value)| table[index] += value),
            }
            self.send(&packed[0], 0)?;
        }
        self.packed = packed;
        Ok(())
    }

    fn ask(
        &self,
        kind: Kind,
        packed: &mut [Vec<u64>],
        values: &mut [u64],
        places: &[(usize, usize)],
    ) -> Result<()> {
        for (&value, &(owner, index)) in values.iter().zip(places) {
            match kind {
                Kind::Gather => packed[owner].push(index as u64),
                _ => packed[owner].extend([index as u64, value]),
            }
        }
        let others = 1..self.pe.size();
        others.clone().try_for_each(|owner| self.send(&packed[owner], owner))?;
        let answers = others.map(|owner| Ok(self.receive(owner)?.iter()));
        let mut answers = answers.collect::<Result<Vec<_>>>()?;
        for (value, &(owner, _)) in values.iter_mut().zip(places).filter(|_| kind == Kind::Gather) {
            *value = answers[owner - 1].next().copied().unwrap_or_default();
        }
        Ok(())
    }
}
