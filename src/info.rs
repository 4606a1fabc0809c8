//! What this build of farput finds on this machine.

use std::fs;
use std::path::{Path, PathBuf};

use farput_core::{MAX_PES, OFFSET_BITS};
#[cfg(feature = "cuda")]
use farput_gpu::cuda::Cuda;
#[cfg(feature = "hip")]
use farput_gpu::hip::Hip;
use rustix::process::{Resource, getrlimit};

use crate::bootstrap::launcher;
use crate::settings::parse::show_size;
use crate::settings::{Environment, Overrides, Row, Settings, TABLE, check_spelling};
use crate::{Backend, backend};

/// The report of `farput info`.
#[derive(Debug)]
pub struct Info {
    /// farput's own.
    pub version: &'static str,
    /// The Cargo features that it is built with.
    pub features: Vec<&'static str>,
    /// Its name, this process's rank, and the job's size.
    pub launcher: Option<(&'static str, usize, usize)>,
    /// Each with the reason why it cannot be used here, if there is one.
    pub backends: Vec<(Backend, Option<String>)>,
    /// The MPI library that it is built with.
    pub mpi: Option<String>,
    /// Their names, or why none can be used.
    pub gpus: Result<Vec<String>, String>,
    /// A name and an address, for each address.
    pub interfaces: Vec<(String, String)>,
    /// A device and its port, and that port's kind, state and rate.
    pub rdma_ports: Vec<(String, String)>,
    /// farput's, and the machine's.
    pub limits: Vec<Limit>,
    /// Every one, whether it is given or not.
    pub settings: Vec<Setting>,
    /// Variables that start like a setting's name, and are far from any.
    pub ignored: Vec<String>,
    /// What would stop a job from starting.
    pub problems: Vec<String>,
}

/// A limit of farput's, or of the machine's.
#[derive(Debug)]
pub struct Limit {
    /// Its key in the JSON report.
    pub name: &'static str,
    /// `None` is unlimited.
    pub value: Option<u64>,
    /// The value in words, with its unit.
    pub shown: String,
}

/// A setting as it stands.
#[derive(Debug)]
pub struct Setting {
    /// Its environment variable.
    pub name: &'static str,
    /// `None` if what was given is wrong.
    pub value: Option<String>,
    /// The variable that gave it, unless it is the default.
    pub from: Option<&'static str>,
    /// What it decides.
    pub meaning: &'static str,
    /// What it takes, worded to follow "use".
    pub form: &'static str,
}

const FEATURES: &[(&str, bool)] = &[
    ("ipc", cfg!(feature = "ipc")),
    ("ro-mpi", cfg!(feature = "ro-mpi")),
    ("ibverbs", cfg!(feature = "ibverbs")),
    ("nvshmem-compat", cfg!(feature = "nvshmem-compat")),
    ("cuda", cfg!(feature = "cuda")),
    ("hip", cfg!(feature = "hip")),
];

impl Info {
    /// Looks, without starting a job.
    pub fn gather() -> Self {
        let environment = Environment::of_process();
        let (mut ignored, mut problems) = (Vec::new(), Vec::new());
        for name in environment.strangers() {
            match check_spelling(name) {
                Ok(()) => ignored.push(name.to_owned()),
                Err(error) => problems.push(error.to_string()),
            }
        }
        let (values, settings) = read_settings(&environment, &mut problems);
        let launch = launcher::detect(&environment, &values).unwrap_or_else(|error| {
            problems.push(error.to_string());
            None
        });
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        let rdma_ports = rdma_ports(Path::new("/sys/class/infiniband"));
        #[cfg(feature = "ibverbs")]
        let rdma_ports = backend::verbs::annotate(rdma_ports, &values);
        Self {
            version: env!("CARGO_PKG_VERSION"),
            features: FEATURES.iter().filter(|(_, on)| *on).map(|(name, _)| *name).collect(),
            launcher: launch.map(|launch| (launch.launcher, launch.rank, launch.size)),
            backends: Backend::ALL
                .iter()
                .map(|&b| (b, backend::obstacle(b, &values, true, None)))
                .collect(),
            #[cfg(feature = "ro-mpi")]
            mpi: Some(crate::mpi::library_version()),
            #[cfg(not(feature = "ro-mpi"))]
            mpi: None,
            gpus: gpus(),
            interfaces: interfaces.map(|i| (i.name, i.addr.ip().to_string())).collect(),
            rdma_ports,
            limits: limits(),
            settings,
            ignored,
            problems,
        }
    }
}

/// Unlike a job's start, this goes on past a wrong value.
fn read_settings(
    environment: &Environment,
    problems: &mut Vec<String>,
) -> (Settings, Vec<Setting>) {
    let mut values = Settings::defaults();
    let read =
        |row: &Row| row.read(environment, &mut values).map_err(|e| problems.push(e.to_string()));
    let outcomes: Vec<_> = TABLE.iter().map(read).collect();
    values.inherit_start_timeout(environment, &Overrides::default());
    let list = |(row, outcome): (&Row, Result<(), ()>)| Setting {
        name: row.name,
        value: outcome.ok().map(|()| (row.show)(&values)),
        from: row.find_in(environment).map(|(name, _)| name),
        meaning: row.meaning,
        form: row.form,
    };
    let listed = TABLE.iter().zip(outcomes).map(list).collect();
    (values, listed)
}

fn gpus() -> Result<Vec<String>, String> {
    #[cfg(feature = "cuda")]
    let found = each_gpu(Cuda::count(), |ordinal| {
        let gpu = Cuda::new(ordinal)?;
        Ok(format!("{} at {}", gpu.name()?, gpu.pci_address()?))
    });
    #[cfg(not(feature = "cuda"))]
    let found = Err(String::from("not compiled in: build with the feature \"cuda\""));
    #[cfg(feature = "hip")]
    let found = found.or_else(|nvidia| {
        each_gpu(Hip::count(), |ordinal| Hip::new(ordinal)?.name())
            .map_err(|amd| format!("{nvidia}; {amd}"))
    });
    found
}

/// One GPU that is full or reserved does not hide the others.
#[cfg(any(feature = "cuda", feature = "hip"))]
fn each_gpu(
    count: farput_core::Result<usize>,
    describe: fn(usize) -> farput_core::Result<String>,
) -> Result<Vec<String>, String> {
    let or_why = |ordinal| describe(ordinal).unwrap_or_else(|why| format!("not usable: {why}"));
    Ok((0..count.map_err(|why| why.to_string())?).map(or_why).collect())
}

fn rdma_ports(devices: &Path) -> Vec<(String, String)> {
    let within = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut named: Vec<(String, PathBuf)> =
            entries.map(|entry| (entry.file_name().display().to_string(), entry.path())).collect();
        named.sort();
        named
    };
    let mut ports = Vec::new();
    for (device, folder) in within(devices) {
        for (port, folder) in within(&folder.join("ports")) {
            let facts = ["link_layer", "state", "rate"].map(|fact| {
                let text = fs::read_to_string(folder.join(fact)).unwrap_or("unknown".into());
                // A state reads "4: ACTIVE".
                text.rsplit(':').next().unwrap_or_default().trim().to_owned()
            });
            ports.push((format!("{device}:{port}"), facts.join(", ")));
        }
    }
    ports
}

fn limits() -> Vec<Limit> {
    let limit = |name, value: Option<u64>, show: fn(usize) -> String| Limit {
        name,
        value,
        shown: value.map_or("unlimited".into(), |value| show(value as usize)),
    };
    let count = |number: usize| number.to_string();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    vec![
        limit("pes", Some(MAX_PES as u64), count),
        limit("symmetric_memory", Some(1 << OFFSET_BITS), show_size),
        limit("symmetric_objects", Some(crate::instance::OBJECTS as u64), count),
        limit("cores", Some(cores as u64), count),
        limit("locked_memory", getrlimit(Resource::Memlock).current, show_size),
        limit("open_files", getrlimit(Resource::Nofile).maximum, count),
    ]
}
