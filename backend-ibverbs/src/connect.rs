//! Connecting the lanes of all PEs. Every step ends on all of them alike, so none is left waiting.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use farput_core::{Bootstrap, Completion, Error, Peers, Result, Ticket};
use rdma_sys::{ibv_ah_attr, ibv_gid, ibv_global_route};

use crate::lane::{Lane, Owner};
use crate::nic::{Nic, Path, RETRIES};
use crate::{ConnectError, Link, Options, Port};

/// What a PE tells the others about its port.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Card {
    gid: [u8; 16],
    sequence: u32,
    lid: u16,
    mtu: u16,
    lanes: u8,
    ethernet: u8,
    needs_header: u8,
    pub(crate) atomics: u8,
    fetches: u8,
    padding: [u8; 3],
}

impl Card {
    pub(crate) fn new(port: &Port, nic: &dyn Nic, options: &Options) -> Self {
        Self {
            gid: port.gids[0].address.octets(),
            // So that a late packet of an earlier job does not fit a queue pair of the same number.
            sequence: RandomState::new().hash_one(()) as u32 >> 8,
            lid: port.lid,
            mtu: port.mtu as u16,
            lanes: options.queue_pairs as u8,
            ethernet: (port.link == Link::Ethernet).into(),
            needs_header: port.needs_header.into(),
            atomics: nic.abilities().atomics.into(),
            fetches: nic.abilities().fetches,
            padding: [0; 3],
        }
    }
}

/// Gathers `count` items from every member, or fails on all of them if one has no `mine`.
pub(crate) fn gather<T: Pod, E: From<Error>>(
    members: &mut dyn Bootstrap,
    count: usize,
    mine: Result<Vec<T>, E>,
) -> Result<Vec<T>, E> {
    let mut message = vec![0; 1 + count * size_of::<T>()];
    if let Ok(items) = &mine {
        message[0] = 1;
        message[1..].copy_from_slice(bytemuck::cast_slice(items));
    }
    let mut all = vec![0; message.len() * members.size()];
    let gathered = members.all_gather(&message, &mut all);
    mine?;
    gathered?;
    let messages = all.chunks_exact(message.len());
    if let Some(rank) = messages.clone().position(|message| message[0] == 0) {
        return Err(Error::FailedElsewhere { pe: members.pe(rank) }.into());
    }
    let items = messages.flat_map(|message| message[1..].chunks_exact(size_of::<T>()));
    Ok(items.map(bytemuck::pod_read_unaligned).collect())
}

/// Returns once every member has got here, with an error if any has one.
pub(crate) fn agree<T, E: From<Error>>(
    members: &mut dyn Bootstrap,
    outcome: Result<T, E>,
) -> Result<T, E> {
    let mut value = None;
    gather::<u8, E>(members, 0, outcome.map(|mine| value = Some(mine)).map(|()| Vec::new()))?;
    Ok(value.expect("gathering fails unless the outcome is a value"))
}

/// The largest exponent with which all tries take no longer than `limit`. Zero would mean for ever.
pub(crate) fn timeout_exponent(limit: Duration) -> u8 {
    (limit.as_nanos() / (u128::from(1 + RETRIES) * 4096)).max(2).ilog2().min(31) as u8
}

/// The way from `port`, whose card is `mine`, to a queue pair of the PE with `theirs`.
pub(crate) fn path(
    port: &Port,
    mine: &Card,
    theirs: &Card,
    queue_pair: u32,
    options: &Options,
) -> Path {
    // Within one InfiniBand subnet the LID is enough. All else is addressed by GID.
    let global = mine.ethernet | mine.needs_header | theirs.needs_header != 0
        || mine.gid[..8] != theirs.gid[..8];
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: theirs.gid },
        flow_label: 0,
        sgid_index: port.gids[0].index,
        hop_limit: u8::MAX,
        traffic_class: options.traffic_class,
    };
    Path {
        address: ibv_ah_attr {
            grh,
            dlid: theirs.lid,
            sl: options.service_level,
            src_path_bits: 0,
            static_rate: 0,
            is_global: global.into(),
            port_num: port.number,
        },
        queue_pair,
        mtu: mine.mtu.min(theirs.mtu).into(),
        sequence: (mine.sequence, theirs.sequence),
        fetches: mine.fetches.min(theirs.fetches),
        timeout: timeout_exponent(options.link_timeout),
    }
}

/// Refuses PEs that cannot be connected to each other. All reach the same verdict.
pub(crate) fn check_cards(cards: &[Card]) -> Result<(), ConnectError> {
    let first = cards[0];
    if let Some(other) = cards.iter().find(|card| card.lanes != first.lanes) {
        let (one, other) = (first.lanes.into(), other.lanes.into());
        let what = "the number of queue pairs (FARPUT_QUEUE_PAIRS)";
        return Err(Error::Mismatch { what, one, other }.into());
    }
    let on = |ethernet: u8| cards.iter().position(|card| card.ethernet == ethernet);
    match on(0).zip(on(1)) {
        Some((infiniband, roce)) => Err(ConnectError::NoPort(format!(
            "PE {infiniband} has an InfiniBand port and PE {roce} a RoCE one: \
             set FARPUT_NIC so that all use one fabric"
        ))),
        None => Ok(()),
    }
}

/// Trades the `numbers` of this PE's queue pairs, one for each PE, for the way to each one's partner.
pub(crate) fn paths(
    port: &Port,
    cards: &[Card],
    options: &Options,
    numbers: Result<Vec<u32>>,
    pes: &mut dyn Bootstrap,
) -> Result<Vec<Path>> {
    let (me, size) = (pes.rank(), pes.size());
    let numbers = gather(pes, size, numbers)?;
    let to = |pe: usize| path(port, &cards[me], &cards[pe], numbers[pe * size + me], options);
    Ok((0..size).map(to).collect())
}

/// Connects one lane. On return every PE's side of it is ready to receive.
pub(crate) fn lane(
    nic: &dyn Nic,
    port: &Port,
    cards: &[Card],
    options: &Options,
    pes: &mut dyn Bootstrap,
) -> Result<Lane> {
    let size = pes.size();
    let queues = nic.create_queues(size);
    let numbers = queues.as_ref().map(|queues| (0..size).map(|pe| queues.number(pe)).collect());
    let paths = paths(port, cards, options, numbers.map_err(|error| *error), pes)?;
    let connected = queues?.connect(&paths);
    agree(pes, connected.and_then(|queues| Lane::new(nic, queues, size)))
}

/// Sends a packet to every PE, so that a wrong port or GID shows at start-up and by name.
pub(crate) fn greet(
    lane: &mut Lane,
    port: &Port,
    pes: &mut dyn Bootstrap,
) -> Result<(), ConnectError> {
    const GREETER: Owner = Owner::MAX - 1;
    lane.probe(GREETER);
    let outcome = loop {
        match lane.test(GREETER, Peers::All, Ticket::MAX, Completion::Remote) {
            Ok(false) => std::thread::sleep(Duration::from_micros(100)),
            Ok(true) => break Ok(()),
            Err(Error::PeerFailed { pe }) => {
                break Err(ConnectError::Unreachable { pe, from: port.to_string() });
            }
            Err(error) => break Err(error.into()),
        }
    };
    agree(pes, outcome)
}
