//! From the roster to a running PE: it links to its parent and its children in the tree, gets its
//! group's board from its leader, and starts its monitor.
//!
//! A peer's death does not end this work. If it did, others would blame this PE for it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crate::call::{Answer, Directory, FOR_TREE};
use crate::card::Listeners;
use crate::deadline::Deadline;
use crate::interfaces::Interfaces;
use crate::liveness::{Liveness, Pause};
use crate::monitor::{Board, Monitor, Parts};
use crate::request::Requests;
use crate::roster::Roster;
use crate::tree::{Branch, Tree};
use crate::wire::frame::Frame;
use crate::wire::{Connection, Door, Key, Poll};
use crate::{Config, Error, Membership, Network, Result};

/// What a PE knows once the meeting is over.
pub(crate) struct Met {
    pub rank: usize,
    pub roster: Roster,
    pub key: Key,
    pub listeners: Listeners,
    /// The PE that handed out the roster on this machine.
    pub host: usize,
    /// The job's name, if `farput run` oversees it.
    pub overseen: Option<String>,
}

pub(crate) fn connect(met: Met, config: &Config, deadline: &Deadline) -> Result<Membership> {
    let Met { rank, roster, key, listeners, host, overseen } = met;
    let mut network = Network::on_one_machine(key.prove(&[b"network", &roster.salt]));
    if roster.spans_machines() {
        let interfaces = Interfaces::list()?;
        network.listen_at = interfaces.chosen(config.interface.as_deref())?;
        network.addresses = listeners.card.addresses;
        network.interfaces = Some(Arc::new(interfaces));
    }
    let directory =
        Arc::new(Directory { roster, rank, key, interfaces: network.interfaces.clone() });
    let (roster, requests) = (&directory.roster, Requests::new(directory.clone()));
    network.requests = Some(requests.clone());
    let (size, group, leader) = (roster.pes.len(), roster.group(rank), roster.leader(rank));
    let (local_pes, local_rank) = (group.pes.len(), roster.local_rank(rank));
    let liveness =
        Liveness::new(rank, size, Pause::new(config.spin, group.pes_on_kernel, group.cores));

    let from_leader = if rank == leader { None } else { call_leader(&directory, deadline)? };
    let (to_leader, board, board_file) = match from_leader {
        Some((connection, board)) => (Some(connection), board, None),
        None => {
            let (board, file) = Board::new(size).map_err(Error::os("make shared memory"))?;
            (None, board, Some(file))
        }
    };
    let parts = Parts {
        directory: directory.clone(),
        liveness: liveness.clone(),
        requests,
        board,
        has_lost_leader: rank != leader && to_leader.is_none(),
        door: Door::new(listeners.doors, directory.key_of(rank), rank, local_pes),
        presence: listeners.presence,
        host,
        overseen,
    };
    let failed = || Error::os("watch the other PEs");
    let mut monitor = Monitor::new(parts).map_err(failed())?;
    let mut links = await_links(&directory, &mut monitor, board_file, deadline)?;
    links.extend(to_leader.map(|connection| (leader, connection)));
    monitor.spawn().map_err(failed())?;
    log::debug!("PE {rank} is connected to its peers");

    let mut branch = |pe| Branch::new(pe, links.remove(&pe), roster.leader(pe) != pe);
    let children = roster.children(rank).into_iter().map(&mut branch).collect();
    let parent = roster.parent(rank).map(branch);
    let tree = Tree::new((rank, size), children, parent, liveness.clone(), deadline.clone());
    Ok(Membership { bootstrap: Box::new(tree), liveness, local_pes, local_rank, network })
}

/// The link to this PE's leader, and the board that comes over it; or `None` if the leader has ended.
fn call_leader(directory: &Directory, deadline: &Deadline) -> Result<Option<(Connection, Board)>> {
    let leader = directory.roster.leader(directory.rank);
    farput_os::descriptor::make_room(3)?;
    let mut call = directory.call(leader, FOR_TREE);
    let mut connection = loop {
        match call.advance()? {
            Answer::Connected(connection) => break connection,
            Answer::Refused => return Ok(None),
            Answer::NotYet if deadline.has_passed() => return Err(call.overdue(deadline)),
            Answer::NotYet => {}
        }
        let mut poll = Poll::default();
        let limit = call.add_to(&mut poll).min(deadline.next_look());
        poll.wait(limit).map_err(Error::os("wait for the other PEs"))?;
    };
    match connection.await_frame(deadline) {
        Ok(Frame::Board) => {}
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            return Err(Error::Missing { pes: vec![leader], after: deadline.limit });
        }
        _ => return Ok(None),
    }
    let board = match <[OwnedFd; 2]>::try_from(connection.files.take().unwrap_or_default()) {
        Ok([file, bell]) => Board::open(&file, bell),
        // The kernel leaves out the descriptors for which a process has no room.
        Err(_) => Err(io::Error::other("too many open files: raise `ulimit -n`")),
    };
    Ok(Some((connection, board.map_err(Error::os("map shared memory"))?)))
}

/// Runs the monitor until its first calls have been answered. For a leader it also waits for each
/// link of the tree whose peer has not gone, and gives those.
fn await_links(
    directory: &Directory,
    monitor: &mut Monitor,
    board_file: Option<OwnedFd>,
    deadline: &Deadline,
) -> Result<BTreeMap<usize, Connection>> {
    let Directory { roster, rank, .. } = directory;
    let parent = roster.parent(*rank).filter(|_| roster.leader(*rank) == *rank);
    let mut call = parent.map(|parent| directory.call(parent, FOR_TREE));
    let (mut awaited, mut links) = (roster.children(*rank), BTreeMap::new());
    awaited.sort_unstable();
    let mut limit = std::time::Duration::ZERO;
    loop {
        let mut arrivals = Vec::new();
        monitor.step(limit, call.as_ref(), &mut arrivals)?;
        for arrival in arrivals {
            if let Some(file) = board_file.as_ref().filter(|_| roster.leader(arrival.rank) == *rank)
            {
                // A member that has died meanwhile is found out like any other.
                let files = [file.as_fd(), monitor.board().bell()];
                let _ = arrival.connection.send_files(&Frame::Board, files, deadline);
            }
            links.insert(arrival.rank, arrival.connection);
        }
        if let Some(mut open) = call.take().filter(|call| !monitor.has_gone(call.pe)) {
            match open.advance()? {
                Answer::Connected(connection) => _ = links.insert(open.pe, connection),
                Answer::Refused => monitor.suspect(open.pe),
                Answer::NotYet => call = Some(open),
            }
        }
        awaited.retain(|pe| !links.contains_key(pe) && !monitor.has_gone(*pe));
        match call.as_ref().or(monitor.open_call()) {
            None if awaited.is_empty() => return Ok(links),
            _ if !deadline.has_passed() => limit = deadline.next_look(),
            Some(call) => return Err(call.overdue(deadline)),
            None => return Err(Error::Missing { pes: awaited, after: deadline.limit }),
        }
    }
}
