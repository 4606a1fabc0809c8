//! Choosing a job's backend, and noticing when the choice leaves a fast network unused.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Backend, Plan};
use crate::Result;
use crate::error::cannot_start;

/// The backend that a PE has chosen.
#[derive(Debug)]
pub(crate) struct Choice {
    pub backend: Backend,
    /// The backends that were tried before it, each with the reason why it did not fit.
    passed_over: Vec<(Backend, String)>,
}

/// The backend that the settings name, or else the first in the list that fits.
pub(crate) fn choose(plan: &Plan<'_>) -> Result<Choice> {
    // Whoever names a NIC wants it used across machines, or to hear why it cannot be.
    let names_nic = plan.spans_machines && !plan.settings.nic.names.is_empty();
    let named = plan.settings.backend.or(names_nic.then_some(Backend::Ibverbs));
    first_that_fits(named.map_or_else(Backend::list, |named| vec![named]), |b| b.fits(plan))
}

fn first_that_fits(
    candidates: Vec<Backend>,
    fits: impl Fn(Backend) -> Result<(), String>,
) -> Result<Choice> {
    let mut passed_over = Vec::new();
    for backend in candidates {
        match fits(backend) {
            Ok(()) => return Ok(Choice { backend, passed_over }),
            Err(reason) => passed_over.push((backend, reason)),
        }
    }
    Err(cannot_start(format!("no backend fits this job ({})", reasons(passed_over.iter()))))
}

fn reasons<'a>(passed_over: impl Iterator<Item = &'a (Backend, String)>) -> String {
    passed_over.map(|(backend, why)| format!("{backend}: {why}")).collect::<Vec<_>>().join("; ")
}

impl Choice {
    /// Whether it is `tcp` only because nothing faster fits.
    pub fn fell_to_tcp(&self) -> bool {
        self.backend == Backend::Tcp && !self.passed_over.is_empty()
    }

    /// Says why the job uses `tcp`, if one of the machine's `ports` would have been faster.
    pub fn warning(&self, ports: &[RdmaPort]) -> Option<String> {
        let port = ports.iter().find(|port| port.is_active && self.fell_to_tcp())?;
        let networks = self.passed_over.iter().filter(|(backend, _)| *backend != Backend::Ipc);
        Some(format!(
            "jobs across machines use tcp, though the RDMA port {} is active ({})",
            port.name,
            reasons(networks)
        ))
    }
}

/// A port of an RDMA device. The kernel lists them, whichever libraries are installed.
#[derive(Debug)]
pub(crate) struct RdmaPort {
    /// The device and the port's number, such as `mlx5_0:1`.
    pub name: String,
    /// Its kind, state and rate.
    pub link: String,
    is_active: bool,
}

/// This machine's RDMA ports.
pub(crate) fn rdma_ports() -> Vec<RdmaPort> {
    ports_in(Path::new("/sys/class/infiniband"))
}

fn ports_in(devices: &Path) -> Vec<RdmaPort> {
    let within = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut named: Vec<(String, PathBuf)> =
            entries.map(|entry| (entry.file_name().display().to_string(), entry.path())).collect();
        named.sort();
        named
    };
    let mut ports = Vec::new();
    for (device, folder) in within(devices) {
        for (number, folder) in within(&folder.join("ports")) {
            let facts = ["link_layer", "state", "rate"].map(|fact| {
                let text = fs::read_to_string(folder.join(fact)).unwrap_or("unknown".into());
                // A state reads "4: ACTIVE".
                text.rsplit(':').next().unwrap_or_default().trim().to_owned()
            });
            let (name, is_active) = (format!("{device}:{number}"), facts[1] == "ACTIVE");
            ports.push(RdmaPort { name, link: facts.join(", "), is_active });
        }
    }
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Chooses among `candidates` where only those in `fitting` fit.
    fn choose_among(candidates: &[Backend], fitting: &[Backend]) -> Result<Choice> {
        let fits = |b| if fitting.contains(&b) { Ok(()) } else { Err(format!("no {b} here")) };
        first_that_fits(candidates.into(), fits)
    }

    fn machine_with(states: &[&str]) -> Vec<RdmaPort> {
        let sys = tempfile::tempdir().unwrap();
        for (number, state) in (1..).zip(states) {
            let port = sys.path().join(format!("mlx5_0/ports/{number}"));
            fs::create_dir_all(&port).unwrap();
            fs::write(port.join("state"), format!("{state}\n")).unwrap();
            fs::write(port.join("link_layer"), "InfiniBand\n").unwrap();
        }
        ports_in(sys.path())
    }

    #[test]
    fn the_fastest_backend_that_fits_is_chosen() {
        let chosen = |first| choose_among(Backend::ALL, &Backend::ALL[first..]).unwrap().backend;
        let order = [0, 1, 2, 3, 4].map(|first| chosen(first).name());
        assert_eq!(order, ["ipc", "ibverbs", "libfabric", "ro-mpi", "tcp"]);
        let refusal = choose_among(Backend::ALL, &[]).unwrap_err().to_string();
        assert!(Backend::ALL.iter().all(|b| refusal.contains(&format!("{b}: no {b} here"))));
    }

    #[test]
    fn falling_to_tcp_beside_an_active_port_is_a_warning_with_the_reasons() {
        let ports = machine_with(&["1: DOWN", "4: ACTIVE"]);
        assert_eq!(ports[1].link, "InfiniBand, ACTIVE, unknown");
        let fallen = choose_among(Backend::ALL, &[Backend::Tcp]).unwrap();
        let warning = fallen.warning(&ports).unwrap();
        assert!(warning.contains("mlx5_0:2 is active"), "{warning}");
        assert!(
            warning.contains("(ibverbs: no ibverbs here; libfabric: no libfabric"),
            "{warning}"
        );

        assert_eq!(fallen.warning(&machine_with(&["1: DOWN"])), None);
        let named = choose_among(&[Backend::Tcp], &[Backend::Tcp]).unwrap();
        assert_eq!(named.warning(&ports), None);
        assert_eq!(choose_among(Backend::ALL, &[Backend::RoMpi]).unwrap().warning(&ports), None);
    }
}
