//! The counts of one or more PEs, and their tables.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::pes::Pes;
use crate::table;

/// The most rows that the text has for pairs of PEs, and for proxies. They are the busiest.
const MOST_ROWS: usize = 32;

/// Where the time of some PEs has gone. Its `Display` is the text that `FARPUT_PROFILE` prints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profile {
    /// The PEs that it covers.
    pub pes: Pes,
    /// How many PEs the job has.
    pub size: usize,
    /// For how many nanoseconds it was counted.
    pub lasted_ns: u64,
    /// Each kind of call that was made.
    pub calls: Vec<CallRow>,
    /// What each of these PEs has sent to or fetched from each other PE, by each path.
    pub traffic: Vec<PathRow>,
    /// The proxies of these PEs.
    pub proxies: Vec<ProxyRow>,
}

/// The calls of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallRow {
    /// The call, such as `put` or `barrier`.
    pub call: String,
    /// How often it was made.
    pub calls: u64,
    /// The bytes of data that it moved.
    pub bytes: u64,
    /// How long it waited, in nanoseconds, summed over the PEs.
    pub waited_ns: u64,
    /// The PE that waited longest.
    pub longest_pe: usize,
    /// How long that one waited.
    pub longest_ns: u64,
}

/// The traffic that one PE has caused on one path to another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PathRow {
    /// The PE that acted and its target, or `None` for the sum over all pairs that have no row.
    pub pair: Option<(usize, usize)>,
    /// What carried it, such as `shared memory` or `proxy, tcp`.
    pub path: String,
    /// How many operations there were, or `None` on a path where nothing counts them.
    pub operations: Option<u64>,
    /// The bytes of puts and atomics.
    pub bytes_put: u64,
    /// The bytes of gets.
    pub bytes_got: u64,
}

/// What a proxy thread serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProxyKind {
    /// A ring of kernels or of a ring context.
    Ring,
    /// What peers need from this PE's CPU.
    Progress,
}

/// One PE's proxy threads of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProxyRow {
    /// The PE.
    pub pe: usize,
    /// What they serve.
    pub kind: ProxyKind,
    /// How many there have been.
    pub threads: usize,
    /// For how many nanoseconds they had work, in sum.
    pub busy_ns: u64,
    /// For how many they ran, in sum.
    pub lasted_ns: u64,
}

/// Keeps the `most` rows that have the most bytes, in the order of their pairs. The others are
/// summed into one row for each path.
pub(super) fn fold_paths(mut rows: Vec<PathRow>, most: usize) -> Vec<PathRow> {
    rows.sort_by_key(|row| (row.pair.is_none(), Reverse(row.bytes_put + row.bytes_got), row.pair));
    let kept = rows.iter().take(most).filter(|row| row.pair.is_some()).count();
    let mut sums = BTreeMap::<String, PathRow>::new();
    for row in rows.split_off(kept) {
        let zero =
            PathRow { pair: None, operations: None, bytes_put: 0, bytes_got: 0, ..row.clone() };
        let sum = sums.entry(row.path).or_insert(zero);
        sum.operations = row.operations.map(|count| count + sum.operations.unwrap_or(0));
        sum.bytes_put += row.bytes_put;
        sum.bytes_got += row.bytes_got;
    }
    rows.sort_by_key(|row| row.pair);
    rows.into_iter().chain(sums.into_values()).collect()
}

impl Profile {
    /// The profile of all the PEs in `profiles`, if there are any.
    pub(crate) fn sum(profiles: Vec<Self>) -> Option<Self> {
        let pes = profiles.iter().flat_map(|profile| profile.pes.iter()).collect();
        let sum = profiles.into_iter().reduce(|mut sum, more| {
            sum.lasted_ns = sum.lasted_ns.max(more.lasted_ns);
            more.calls.into_iter().for_each(|row| sum.add_calls(row));
            sum.traffic.extend(more.traffic);
            sum.proxies.extend(more.proxies);
            sum
        });
        sum.map(|sum| Self { pes, ..sum })
    }

    fn add_calls(&mut self, more: CallRow) {
        let Some(row) = self.calls.iter_mut().find(|row| row.call == more.call) else {
            return self.calls.push(more);
        };
        row.calls += more.calls;
        row.bytes += more.bytes;
        row.waited_ns += more.waited_ns;
        if more.longest_ns > row.longest_ns {
            (row.longest_pe, row.longest_ns) = (more.longest_pe, more.longest_ns);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.traffic.is_empty() && self.proxies.is_empty()
    }

    /// The row of `call`, if that was made.
    pub fn call(&self, call: &str) -> Option<&CallRow> {
        self.calls.iter().find(|row| row.call == call)
    }
}

fn seconds(ns: u64) -> String {
    format!("{:.6} s", ns as f64 / 1e9)
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (pes, size, lasted) = (self.pes.named(), self.size, seconds(self.lasted_ns));
        write!(f, "the profile of {pes} of {size}, over {lasted}\n\n")?;

        let mut calls: Vec<_> = self.calls.iter().collect();
        calls.sort_by_key(|row| (Reverse(row.waited_ns), &row.call));
        let call = |row: &CallRow| {
            let longest = format!("{} on PE {}", seconds(row.longest_ns), row.longest_pe);
            let longest = if row.waited_ns == 0 { String::new() } else { longest };
            [
                row.call.clone(),
                row.calls.to_string(),
                row.bytes.to_string(),
                seconds(row.waited_ns),
                longest,
            ]
        };
        let headings = ["Call", ">Calls", ">Bytes", ">Waiting", "Most on one PE"];
        table::write(f, headings, calls.into_iter().map(call))?;

        let path = |row: PathRow| {
            let [from, to] = match row.pair {
                Some((from, to)) => [from.to_string(), to.to_string()],
                None => ["other".into(), "pairs".into()],
            };
            let counted = |count: u64| row.operations.map_or("-".into(), |_| count.to_string());
            let [operations, put, got] =
                [row.operations.unwrap_or(0), row.bytes_put, row.bytes_got].map(counted);
            [from, to, row.path, operations, put, got]
        };
        if !self.traffic.is_empty() {
            f.write_str("\n\n")?;
            let headings = [">From", ">To", "Path", ">Operations", ">Bytes put", ">Bytes got"];
            table::write(
                f,
                headings,
                fold_paths(self.traffic.clone(), MOST_ROWS).into_iter().map(path),
            )?;
        }

        let share = |row: &ProxyRow| 100.0 * row.busy_ns as f64 / row.lasted_ns.max(1) as f64;
        let mut proxies: Vec<_> = self.proxies.iter().collect();
        proxies.sort_by(|one, other| share(other).total_cmp(&share(one)));
        let proxy = |row: &ProxyRow| {
            let serves = if row.kind == ProxyKind::Ring { "rings" } else { "peers" };
            let share = format!("{:.1}%", share(row));
            [
                row.pe.to_string(),
                serves.into(),
                row.threads.to_string(),
                seconds(row.busy_ns),
                share,
            ]
        };
        if !proxies.is_empty() {
            f.write_str("\n\n")?;
            let headings = [">PE", "Proxies for", ">Threads", ">Busy", ">Share"];
            table::write(f, headings, proxies.into_iter().take(MOST_ROWS).map(proxy))?;
        }
        Ok(())
    }
}
