//! Who is in the job, and where.
//!
//! PEs that can share memory, which are those of one machine and one user, form a *group*. Its
//! lowest rank is its *leader*.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::card::{Card, Token};
use crate::wire::frame::{self, Guest};
use crate::{Error, Result, require_same};

/// The leaders form a tree in which each has this many others below it, at most.
const FAN_OUT: usize = 16;

/// How many PEs' timers a core is to serve in one [period](Group::stretch).
const PES_PER_PERIOD: usize = 128;

/// Every PE gets a copy, so what PEs have in common is stored once. That leaves 17 bytes a PE.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// Random, so that jobs which meet under the same key still differ in their secret.
    pub salt: [u8; 32],
    pub pes: Vec<Contact>,
    sites: Vec<Site>,
    /// In the order of their leaders' ranks.
    pub groups: Vec<Group>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub token: Token,
    pub port: u16,
    site: u32,
    group: u32,
}

/// A machine, and those of its addresses that some of its PEs listen at.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Site {
    pub machine: u64,
    pub addresses: Vec<IpAddr>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Group {
    /// In rising order.
    pub pes: Vec<usize>,
    /// How many PEs of any group run on their kernel, and how many cores those have between them.
    pub pes_on_kernel: usize,
    pub cores: usize,
}

impl Group {
    /// `period`, made longer where so many PEs share a core that their timers would load it.
    pub fn stretch(&self, period: Duration) -> Duration {
        period * (self.pes_on_kernel / self.cores.max(1) / PES_PER_PERIOD).clamp(1, 8) as u32
    }
}

impl Roster {
    /// The roster of `guests`, who are all the job's PEs in rank order.
    pub fn new(guests: &[Guest], salt: [u8; 32]) -> Result<Self> {
        require_same("the version of farput", guests.iter().map(|guest| guest.version.clone()))?;
        let mut roster = Self { salt, pes: Vec::new(), sites: Vec::new(), groups: Vec::new() };
        let (mut sites, mut groups) = (HashMap::new(), HashMap::new());
        let (mut kernels, mut kernel_of_group) =
            (HashMap::<u64, (usize, Vec<u8>)>::new(), Vec::new());
        for (pe, guest) in guests.iter().enumerate() {
            let Some(Card { machine, kernel, token, cores, addresses, port }) =
                frame::decode(&guest.card)
            else {
                return Err(Error::Start(format!("PE {pe} has another build of farput")));
            };
            let site = *sites.entry(Site { machine, addresses }).or_insert_with_key(|site| {
                roster.sites.push(site.clone());
                roster.sites.len() - 1
            });
            let group = *groups.entry((machine, guest.user)).or_insert_with(|| {
                roster.groups.push(Group::default());
                kernel_of_group.push(kernel);
                roster.groups.len() - 1
            });
            roster.groups[group].pes.push(pe);
            roster.pes.push(Contact { token, port, site: site as u32, group: group as u32 });
            let (pes, all_cores) = kernels.entry(kernel).or_default();
            all_cores.resize(all_cores.len().max(cores.len()), 0);
            all_cores.iter_mut().zip(cores).for_each(|(all, more)| *all |= more);
            *pes += 1;
        }
        for (group, kernel) in roster.groups.iter_mut().zip(kernel_of_group) {
            let (pes, cores) = &kernels[&kernel];
            group.pes_on_kernel = *pes;
            group.cores = cores.iter().map(|bits| bits.count_ones() as usize).sum();
        }
        Ok(roster)
    }

    pub fn site(&self, pe: usize) -> &Site {
        &self.sites[self.pes[pe].site as usize]
    }

    /// Whether some PEs need the network to reach others.
    pub fn spans_machines(&self) -> bool {
        self.sites.iter().any(|site| site.machine != self.sites[0].machine)
    }

    pub fn group_number(&self, pe: usize) -> usize {
        self.pes[pe].group as usize
    }

    pub fn group(&self, pe: usize) -> &Group {
        &self.groups[self.group_number(pe)]
    }

    pub fn local_rank(&self, pe: usize) -> usize {
        self.group(pe).pes.partition_point(|other| *other < pe)
    }

    pub fn leader(&self, pe: usize) -> usize {
        self.group(pe).pes[0]
    }

    /// The PE above `pe` in the tree of start-up: its leader, or for a leader another one.
    pub fn parent(&self, pe: usize) -> Option<usize> {
        if self.leader(pe) != pe {
            return Some(self.leader(pe));
        }
        Some(self.groups[self.group_number(pe).checked_sub(1)? / FAN_OUT].pes[0])
    }

    /// The PEs whose [`parent`](Self::parent) is `pe`, with other leaders first.
    pub fn children(&self, pe: usize) -> Vec<usize> {
        if self.leader(pe) != pe {
            return Vec::new();
        }
        let below = self.groups.iter().skip(self.group_number(pe) * FAN_OUT + 1).take(FAN_OUT);
        below.map(|group| group.pes[0]).chain(self.group(pe).pes[1..].iter().copied()).collect()
    }

    /// Every PE outside the group of `pe`, starting with its counterpart `distance` groups on.
    pub fn others_from(&self, pe: usize, distance: usize) -> impl Iterator<Item = usize> {
        let (own, local_rank) = (self.group_number(pe), self.local_rank(pe));
        let count = self.groups.len();
        let groups = (0..count).map(move |step| (own + distance + step) % count);
        groups.filter(move |group| *group != own).flat_map(move |group| {
            let pes = &self.groups[group].pes;
            (0..pes.len()).map(move |step| pes[(local_rank + step) % pes.len()])
        })
    }
}
