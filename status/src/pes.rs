//! Sets of PEs.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A set of PEs. It shows as `0-3, 8`, and is an array of numbers in JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pes(Vec<Run>);

/// Evenly spaced PEs. A team is mostly one run, however large it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Run {
    first: usize,
    step: usize,
    count: usize,
}

impl Pes {
    /// The PEs in rising order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|run| (0..run.count).map(|nth| run.first + nth * run.step))
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.0.iter().map(|run| run.count).sum()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `PE 3` or `PEs 0-2`.
    pub(crate) fn named(&self) -> String {
        format!("{} {self}", self.agree("PE", "PEs"))
    }

    /// The word that agrees with their number.
    pub(crate) fn agree<'a>(&self, one: &'a str, several: &'a str) -> &'a str {
        if self.len() == 1 { one } else { several }
    }
}

impl FromIterator<usize> for Pes {
    fn from_iter<I: IntoIterator<Item = usize>>(pes: I) -> Self {
        let (mut pes, mut runs) = (Vec::from_iter(pes), Vec::<Run>::new());
        pes.sort_unstable();
        pes.dedup();
        for (nth, &pe) in pes.iter().enumerate() {
            let next = pes.get(nth + 1).copied();
            match runs.last_mut() {
                Some(run) if pe == run.first + run.count * run.step => run.count += 1,
                // Two PEs with a gap begin a run only if a third follows at the same distance.
                Some(run) if run.count == 1 && next == Some(2 * pe - run.first) => {
                    (run.step, run.count) = (pe - run.first, 2);
                }
                _ => runs.push(Run { first: pe, step: 1, count: 1 }),
            }
        }
        Self(runs)
    }
}

impl fmt::Display for Pes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |&Run { first, step, count }: &Run| {
            let (second, last) = (first + step, first + (count - 1) * step);
            match (count, step) {
                (1, _) => first.to_string(),
                (_, 1) => format!("{first}-{last}"),
                (3, _) => format!("{first}, {second}, {last}"),
                _ => format!("{first}, {second} ... {last}"),
            }
        };
        f.write_str(&self.0.iter().map(show).collect::<Vec<_>>().join(", "))
    }
}

// Between PEs a set travels as its runs, so that an answer stays short in a job of any size.
impl Serialize for Pes {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if to.is_human_readable() { to.collect_seq(self.iter()) } else { self.0.serialize(to) }
    }
}

impl<'de> Deserialize<'de> for Pes {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match from.is_human_readable() {
            true => Vec::<usize>::deserialize(from).map(Self::from_iter),
            false => Vec::deserialize(from).map(Self),
        }
    }
}
