//! Searching for ports that reach each other. A port that is up may still lead nowhere: it may manage
//! a machine's own switches, or belong to a rail that is a separate network.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farput_core::{Bootstrap, Completion, Error, Peers, Result, Ticket};

use crate::connect::{self, PortInfo, gather};
use crate::error::ConnectError;
use crate::first_use::Acceptor;
use crate::keys::Registry;
use crate::nic::{NO_ROUTE, Nic};
use crate::options::{Options, SideChannel};
use crate::port::{Link, Port};
use crate::queue_set::{Owner, QueueSet};

/// Opens a port's NIC.
pub(crate) type Open<'a> = &'a dyn Fn(&Port) -> Result<Box<dyn Nic>>;

/// A port from which every PE that was probed has answered, and the queue set on which they did. The fields drop in this
/// order.
pub(crate) struct Found {
    pub(crate) queue_set: QueueSet,
    pub(crate) acceptor: Option<Acceptor>,
    pub(crate) nic: Box<dyn Nic>,
    pub(crate) port: Port,
    pub(crate) port_infos: Arc<[PortInfo]>,
}

/// Tries this PE's `candidates` in step with all other PEs, until every probe is answered.
pub(crate) fn search(
    candidates: Result<Vec<Port>, ConnectError>,
    open: Open<'_>,
    options: &Options,
    registry: &Registry,
    pes: &mut dyn Bootstrap,
) -> Result<Found, ConnectError> {
    let ports = plan(candidates, pes)?;
    let (last, mut first_failure) = (ports.len() - 1, None);
    for (nth, port) in ports.into_iter().enumerate() {
        match try_port(port, nth == last, open, options, registry, pes) {
            Err(error) if is_unreachable(&error) => {
                if nth != last {
                    log::warn!("trying the next port, since {error}");
                }
                first_failure.get_or_insert(error);
            }
            outcome => return outcome,
        }
    }
    Err(first_failure.expect("a plan has at least one port"))
}

/// The port for each attempt. All PEs make as many attempts, each on the same kind of link.
fn plan(
    candidates: Result<Vec<Port>, ConnectError>,
    pes: &mut dyn Bootstrap,
) -> Result<Vec<Port>, ConnectError> {
    let mut by_link: [Vec<Port>; 2] = Default::default();
    let mine = candidates.map(|ports| {
        let (infiniband, roce) = ports.into_iter().partition(|port| port.link == Link::InfiniBand);
        by_link = [infiniband, roce];
        vec![by_link.each_ref().map(|ports| ports.len() as u32)]
    });
    let counts = gather(pes, 1, mine)?;
    let lacking = [0, 1].map(|link| counts.iter().position(|count| count[link] == 0));
    if let [Some(roce), Some(infiniband)] = lacking {
        return Err(ConnectError::NoPort(format!(
            "PE {infiniband} has an InfiniBand port and PE {roce} a RoCE one: \
             set FARPUT_NIC so that all use one fabric"
        )));
    }
    let mut plan = Vec::new();
    for (link, ports) in by_link.iter().enumerate().filter(|&(link, _)| lacking[link].is_none()) {
        let attempts = counts.iter().map(|count| count[link] as usize).max().unwrap_or(0);
        plan.extend((0..attempts).map(|nth| ports[nth.min(ports.len() - 1)].clone()));
    }
    Ok(plan)
}

fn try_port(
    port: Port,
    is_last: bool,
    open: Open<'_>,
    options: &Options,
    registry: &Registry,
    pes: &mut dyn Bootstrap,
) -> Result<Found, ConnectError> {
    let nic = open(&port);
    let info = nic.as_ref().map(|nic| vec![PortInfo::new(&port, &**nic, options)]);
    let (port_infos, nic) = (Arc::<[_]>::from(gather(pes, 1, info.map_err(|error| *error))?), nic?);
    connect::check_port_infos(&port_infos)?;
    // This spares the wait for an answer that cannot come. The last port is tried in any case.
    if !is_last && let Some(pe) = connect::first_lid_clash(&port_infos) {
        return Err(ConnectError::CutOff { pe });
    }
    let explain = |error| registry.explain(error, 0);
    let queue_set =
        connect::connect_queue_set(&*nic, &port, &port_infos, options, pes).map_err(explain)?;
    let (me, channel) = (pes.rank(), options.first_use_channel(pes.size()));
    let accept = |channel: &Arc<dyn SideChannel>| {
        let path_to = connect::path_to(&port, &port_infos, me, options);
        Ok(Acceptor::start(&**channel, path_to, nic.create_queues(1)?))
    };
    let both = queue_set.and_then(|queue_set| Ok((queue_set, channel.map(accept).transpose()?)));
    let (mut queue_set, acceptor) =
        agree_on_reachability(pes, both.map_err(|error| explain(error).into()))?;
    // A third of the timeout still allows for a packet or two that are lost.
    let time_limit = if is_last { Duration::MAX } else { options.link_timeout / 3 };
    let probed = (connect::probed_by(me, &port_infos), options.link_timeout);
    agree_on_reachability(pes, probe(&mut queue_set, &port, probed, time_limit))?;
    Ok(Found { queue_set, acceptor, nic, port, port_infos })
}

/// Sends a packet on every connected queue pair, so that a wrong port or GID shows at start-up and
/// by name. The one to `first` is connected for that, within `connect_limit`.
fn probe(
    queue_set: &mut QueueSet,
    port: &Port,
    (first, connect_limit): (usize, Duration),
    time_limit: Duration,
) -> Result<(), ConnectError> {
    const PROBER: Owner = Owner::MAX - 1;
    let silent = |pe| ConnectError::Unreachable { pe, from: port.to_string() };
    let explain = |error| match error {
        Error::PeerFailed { pe } => silent(pe),
        other => other.into(),
    };
    // A side channel needs longer than a NIC, whatever the link timeout is.
    let (start, connect_limit) = (Instant::now(), connect_limit.max(Duration::from_secs(30)));
    while !queue_set.connect(first).map_err(explain)? {
        if start.elapsed() > connect_limit {
            return Err(silent(first));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let start = Instant::now();
    queue_set.probe(PROBER);
    loop {
        // The clock is read first, so that a thread which was descheduled still tests once more.
        let is_late = start.elapsed() > time_limit;
        match queue_set.test(PROBER, Peers::All, Ticket::MAX, Completion::Remote) {
            Ok(true) => return Ok(()),
            Ok(false) => match queue_set.first_busy().filter(|_| is_late) {
                Some(pe) => return Err(silent(pe)),
                None => std::thread::sleep(Duration::from_micros(100)),
            },
            Err(error) => return Err(explain(error)),
        }
    }
}

/// Whether another port might do better.
fn is_unreachable(error: &ConnectError) -> bool {
    matches!(
        error,
        ConnectError::Unreachable { .. }
            | ConnectError::CutOff { .. }
            | ConnectError::Core(Error::System { what: NO_ROUTE, .. })
    )
}

/// Like [`connect::agree`], but the error [is unreachable](is_unreachable) on all PEs or on none,
/// so that they go on to the next port together.
fn agree_on_reachability<T>(
    pes: &mut dyn Bootstrap,
    outcome: Result<T, ConnectError>,
) -> Result<T, ConnectError> {
    let (outcome, mine) = match outcome {
        Err(error) if !is_unreachable(&error) => (None, Err(error)),
        outcome => {
            let is_cut_off = u8::from(outcome.is_err());
            (Some(outcome), Ok(vec![is_cut_off]))
        }
    };
    let cut_off = gather(pes, 1, mine)?;
    let outcome = outcome.expect("gathering fails after any other error");
    match cut_off.iter().position(|&is_cut_off| is_cut_off == 1) {
        Some(pe) => outcome.and(Err(ConnectError::CutOff { pe })),
        None => outcome,
    }
}
