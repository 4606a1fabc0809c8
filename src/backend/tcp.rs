//! The job's side of the TCP backend.

use std::time::Duration;

use farput_backend_tcp::{Options, Tcp};

use super::{Members, Plan, Plugin};
use crate::Result;

/// How long a closed connection waits to be reported. The job's own news of that peer comes sooner,
/// and also says whether it had finished, or whose failure made it leave.
const REPORT_DELAY: Duration = Duration::from_secs(1);

pub(super) struct TcpPlugin;

impl Plugin for TcpPlugin {
    type Transport = Tcp;
    const NAME: &'static str = "tcp";

    fn fits(&self, plan: &Plan<'_>) -> Result<(), String> {
        match plan.heap().0 {
            crate::HeapKind::Device => {
                Err("it cannot reach a device heap: set FARPUT_HEAP=host".into())
            }
            _ => Ok(()),
        }
    }

    fn open(&self, plan: &Plan<'_>, members: &mut Members<'_>) -> Result<Tcp> {
        let (network, mut options) = (members.network().clone(), Options::default());
        options.secret = network.secret;
        options.listen_at = network.listen_at;
        options.addresses.clone_from(&network.addresses);
        options.order = Box::new(move |addresses| network.order(addresses));
        options.link_timeout = plan.link_timeout();
        options.report_delay = REPORT_DELAY;
        options.on_traffic = farput_rendezvous::Pause::put_off_sleep;
        members.membership.liveness.expect_socket_polls();
        Tcp::new(options)
    }
}
