//! Connecting the queue sets of all PEs. A step that fails on one PE fails on all, so none is left waiting.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use farput_core::{Bootstrap, Error, Result};
use rdma_sys::{ibv_ah_attr, ibv_gid, ibv_global_route};

use crate::first_use::{Connector, PathTo};
use crate::nic::{Nic, Path, RETRIES};
use crate::options::Options;
use crate::port::{Link, Port, router_lid};
use crate::queue_set::QueueSet;

/// What a PE tells the others about its port.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PortInfo {
    gid: [u8; 16],
    sequence: u32,
    lid: u16,
    mtu: u16,
    queue_sets: u8,
    ethernet: u8,
    needs_header: u8,
    pub(crate) atomics: u8,
    fetches: u8,
    padding: [u8; 3],
}

impl PortInfo {
    pub(crate) fn new(port: &Port, nic: &dyn Nic, options: &Options) -> Self {
        Self {
            gid: port.gids[0].address.octets(),
            // So that a late packet of an earlier job does not fit a queue pair of the same number.
            sequence: RandomState::new().hash_one(()) as u32 >> 8,
            lid: port.lid,
            mtu: port.mtu as u16,
            queue_sets: options.queue_pairs as u8,
            ethernet: (port.link == Link::Ethernet).into(),
            needs_header: port.needs_header.into(),
            atomics: nic.limits().atomics.into(),
            fetches: nic.limits().fetches,
            padding: [0; 3],
        }
    }

    /// What names its InfiniBand subnet. A GID with a router's LID has only 16 bits left for that.
    fn subnet(&self, other: &Self) -> &[u8] {
        let routed = router_lid(self.gid).or(router_lid(other.gid)).is_some();
        &self.gid[if routed { 6 } else { 0 }..8]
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

/// The way from `port`, which `mine` describes, to a queue pair of the PE with `theirs`.
pub(crate) fn path(
    port: &Port,
    mine: &PortInfo,
    theirs: &PortInfo,
    queue_pair: u32,
    options: &Options,
) -> Path {
    // Within one InfiniBand subnet the LID is enough. All else is addressed by GID.
    let other_subnet = mine.ethernet == 0 && mine.subnet(theirs) != theirs.subnet(mine);
    let global = other_subnet || mine.ethernet | mine.needs_header | theirs.needs_header != 0;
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
            // The peer's own LID means nothing outside its subnet.
            dlid: router_lid(theirs.gid).filter(|_| other_subnet).unwrap_or(theirs.lid),
            sl: options.service_level,
            src_path_bits: 0,
            static_rate: 0,
            is_global: global.into(),
            port_num: port.number,
        },
        queue_pair,
        partition: port.partitions.first().map_or(0, |partition| partition.index),
        mtu: mine.mtu.min(theirs.mtu).into(),
        sequence: (mine.sequence, theirs.sequence),
        fetches: mine.fetches.min(theirs.fetches),
        timeout: timeout_exponent(options.link_timeout),
    }
}

/// Refuses PEs that cannot be connected to each other. All reach the same verdict.
pub(crate) fn check_port_infos(port_infos: &[PortInfo]) -> Result<()> {
    let first = port_infos[0];
    port_infos.iter().find(|info| info.queue_sets != first.queue_sets).map_or(Ok(()), |other| {
        let what = "the number of queue pairs (FARPUT_QUEUE_PAIRS)";
        Err(Error::Mismatch { what, one: first.queue_sets.into(), other: other.queue_sets.into() })
    })
}

/// The first PE whose port has the subnet and the LID of another port, and so is on another fabric.
/// Virtual functions, which need a global header, do share a LID.
pub(crate) fn first_lid_clash(port_infos: &[PortInfo]) -> Option<usize> {
    let mut owners = HashMap::new();
    port_infos.iter().position(|info| {
        let (subnet, port) = info.gid.split_at(8);
        info.ethernet | info.needs_header == 0
            && *owners.entry((subnet, info.lid)).or_insert(port) != port
    })
}

/// Refuses more queue pairs than the NIC has, given that each PE on PE `me`'s port makes `queue_sets`.
pub(crate) fn check_room(
    nic: &dyn Nic,
    port_infos: &[PortInfo],
    me: usize,
    queue_sets: usize,
) -> Result<()> {
    let sharers = port_infos.iter().filter(|info| info.gid == port_infos[me].gid).count();
    let (need, limit) =
        ((sharers * queue_sets * port_infos.len()) as u64, nic.limits().queue_pairs);
    if need <= limit {
        return Ok(());
    }
    let remedy = "lower FARPUT_QUEUE_PAIRS or FARPUT_MLX5, or start fewer PEs for each NIC";
    Err(Error::Limit { what: "queue pairs on one NIC", need, limit, remedy })
}

/// Exchanges the `numbers` of this PE's queue pairs, one for each PE, and gives the path to each partner.
pub(crate) fn paths(
    port: &Port,
    port_infos: &[PortInfo],
    options: &Options,
    numbers: Result<Vec<u32>>,
    pes: &mut dyn Bootstrap,
) -> Result<Vec<Path>> {
    let (me, size) = (pes.rank(), pes.size());
    let mut numbers = agree(pes, numbers)?;
    let scratch = &mut vec![0; size * size_of::<u32>()];
    pes.all_to_all(bytemuck::cast_slice_mut(&mut numbers), scratch)?;
    let to = |pe: usize| path(port, &port_infos[me], &port_infos[pe], numbers[pe], options);
    Ok((0..size).map(to).collect())
}

/// [`path`] from PE `me`, for connections that are made later.
pub(crate) fn path_to(
    port: &Port,
    port_infos: &Arc<[PortInfo]>,
    me: usize,
    options: &Options,
) -> PathTo {
    let (port, infos) = (port.clone(), port_infos.clone());
    // The side channel will hold this, and so must not be held by it.
    let options = Options { side_channel: None, device_memory: None, ..options.clone() };
    Arc::new(move |pe, number| path(&port, &infos[me], &infos[pe], number, &options))
}

/// The PE that `me` probes at start, if not all: the next one that has another port. Together those
/// probes lead through every port.
pub(crate) fn probed_by(me: usize, port_infos: &[PortInfo]) -> usize {
    let mut others = (1..port_infos.len()).map(|step| (me + step) % port_infos.len());
    others
        .find(|pe| port_infos[*pe].gid != port_infos[me].gid)
        .unwrap_or((me + 1) % port_infos.len())
}

/// Makes this PE's side of one queue set, and connects it unless that is left to first use. The outer
/// error is common to all PEs. The inner one is this PE's alone, and all must [agree] on it before any
/// sends.
pub(crate) fn connect_queue_set(
    nic: &dyn Nic,
    port: &Port,
    port_infos: &Arc<[PortInfo]>,
    options: &Options,
    pes: &mut dyn Bootstrap,
) -> Result<Result<QueueSet>> {
    let (me, size, ordered) = (pes.rank(), pes.size(), options.ordered_writes);
    if let Some(channel) = options.first_use_channel(size) {
        let connector =
            Some(Connector::new(channel.clone(), path_to(port, port_infos, me, options)));
        return Ok(nic
            .create_queues(size)
            .and_then(|q| QueueSet::new(nic, q, size, ordered, connector)));
    }
    let mut queues =
        check_room(nic, port_infos, me, options.queue_pairs).and_then(|()| nic.create_queues(size));
    let numbers = match &mut queues {
        Ok(queues) => (0..size).map(|pe| queues.create(pe)).collect(),
        Err(error) => Err(*error),
    };
    let (paths, mut queues) = (paths(port, port_infos, options, numbers, pes)?, queues?);
    let connected = paths.iter().enumerate().try_for_each(|(pe, path)| queues.connect(pe, path));
    Ok(connected.and_then(|()| QueueSet::new(nic, queues, size, ordered, None)))
}
