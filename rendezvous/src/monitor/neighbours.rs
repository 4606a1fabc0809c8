//! Finds out when a PE of this group ends.
//!
//! Each PE holds a connection to the next few, which the kernel closes the moment that one ends.
//! All of a PE's watchers may be stopped or gone, though. So in a larger group one PE at a time
//! also *patrols*: it asks the kernel, for every other, whether its socket is still there.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::reader::Reader;
use crate::deadline::Deadline;
use crate::roster::Roster;
use crate::wire::{Address, Poll, Ready, Socket};

/// How many PEs each one watches.
const WATCHED: usize = 4;

/// The time between patrols. If the PE that makes them stops, another takes over within twice that.
const PATROL_PERIOD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Neighbours {
    /// The group's other PEs with their presence sockets, starting with the next one.
    others: Vec<(usize, Address)>,
    watched: Vec<(usize, Socket)>,
    /// When to look whether a patrol is due, unless all are watched.
    next_patrol: Option<Deadline>,
    /// The board's count of patrols at the last look.
    patrols: u64,
}

impl Neighbours {
    /// Starts to watch. Adds to `ended` the PEs that have ended already.
    pub fn watch(roster: &Roster, rank: usize, ended: &mut Vec<usize>) -> io::Result<Self> {
        let (before, from) = roster.group(rank).pes.split_at(roster.local_rank(rank));
        let with_address = |pe: &usize| (*pe, roster.pes[*pe].token.presence());
        let others: Vec<_> = from[1..].iter().chain(before).map(with_address).collect();
        let mut watched = Vec::new();
        for &(pe, address) in others.iter().take(WATCHED) {
            match Socket::connect(address) {
                Ok(socket) => watched.push((pe, socket)),
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => ended.push(pe),
                // Strangers have filled its queue, which leaves it to the patrols.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        let period = roster.group(rank).stretch(PATROL_PERIOD);
        let next_patrol = (watched.len() < others.len()).then(|| Deadline::after(period));
        Ok(Self { others, watched, next_patrol, patrols: 0 })
    }

    /// Adds its sockets to `poll`, and gives the longest that may be waited for them.
    pub fn add_to<'a>(&'a self, poll: &mut Poll<'a>) -> Duration {
        poll.read(self.watched.iter().map(|(_, socket)| socket));
        self.next_patrol.as_ref().map_or(Duration::MAX, Deadline::next_look)
    }

    /// The PEs that have newly been found to have ended, with or without a goodbye.
    pub fn take_ended(&mut self, ready: &Ready, reader: &Reader) -> Vec<usize> {
        let closed = self.watched.extract_if(.., |(_, socket)| ready.has(socket));
        let mut ended: Vec<usize> = closed.map(|(pe, _)| pe).collect();
        if let Some(patrol) = self.next_patrol.as_mut().filter(|patrol| patrol.has_passed()) {
            *patrol = patrol.renewed();
            // It is this PE's turn unless another has made a patrol since this one last looked.
            let (count, seen) = (reader.board.patrols(), self.patrols);
            let turn = count.compare_exchange(seen, seen + 1, Relaxed, Relaxed);
            self.patrols = turn.map_or_else(|count| count, |_| seen + 1);
            if turn.is_ok() {
                ended.extend(self.ended_among(|pe| !reader.has_gone(pe)));
            }
        }
        ended
    }

    /// Asks the kernel which of the PEs that `is_chosen` have ended.
    pub fn ended_among(&self, is_chosen: impl Fn(usize) -> bool) -> Vec<usize> {
        Socket::free_names(self.others.iter().copied().filter(|(pe, _)| is_chosen(*pe)))
    }
}
