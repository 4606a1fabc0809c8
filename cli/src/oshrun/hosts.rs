//! The lists of hosts that launchers take, which here may name only this machine.

use std::net::IpAddr;

use anyhow::{Result, ensure};

/// Counts the slots in a list such as `node7:2,localhost`. A host without a count has one.
pub fn count_slots(list: &str) -> Result<usize> {
    let mut slots = 0_usize;
    for entry in list.to_lowercase().split([',', ' ']).filter(|entry| !entry.is_empty()) {
        let counted = entry.rsplit_once(':').and_then(|(host, n)| Some((host, n.parse().ok()?)));
        let (host, count) = counted.unwrap_or((entry, 1));
        ensure!(
            is_this_machine(host),
            "it starts PEs on this machine only, not on '{host}': use mpirun or srun"
        );
        slots = slots.saturating_add(count);
    }
    Ok(slots)
}

/// Whether a name or address, in lower case, means this machine. No name server is asked.
fn is_this_machine(host: &str) -> bool {
    if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        return address.is_loopback() || interfaces.iter().any(|own| own.ip() == address);
    }
    let kernels_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let names = ["localhost.localdomain".into(), kernels_name];
    names.into_iter().chain(std::env::var("HOSTNAME")).any(|own| {
        // A name without a domain stands for that name in any domain.
        let own = own.to_lowercase();
        let is_short_for = |short, long: &str| long.split('.').next() == Some(short);
        own == host || is_short_for(host, &own) || is_short_for(&own, host)
    })
}
