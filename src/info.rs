//! What this build of farput finds on this machine.

use farput_core::{MAX_PES, OFFSET_BITS};
#[cfg(feature = "cuda")]
use farput_gpu::cuda::Cuda;
#[cfg(feature = "hip")]
use farput_gpu::hip::Hip;
use farput_rendezvous::launcher;
use rustix::process::{Resource, getrlimit};

use crate::Backend;
use crate::backend::{self, Plan};
use crate::settings::parse::show_size;
use crate::settings::{Environment, Overrides, Row, Settings, TABLE, check_spelling};

/// The report of `farput info`.
#[derive(Debug)]
pub struct Info {
    /// farput's own.
    pub version: &'static str,
    /// The Cargo features that it is built with.
    pub features: Vec<&'static str>,
    /// Its name, this process's rank, and the job's size.
    pub launcher: Option<(&'static str, usize, usize)>,
    /// Every backend, in the order in which a job tries them.
    pub backends: Vec<BackendInfo>,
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
    /// What would make a job slower than this machine allows.
    pub warnings: Vec<String>,
    /// What would stop a job from starting.
    pub problems: Vec<String>,
}

/// One backend on this machine.
#[derive(Debug)]
pub struct BackendInfo {
    /// Which one it is.
    pub backend: Backend,
    /// Why it cannot be used here, if it cannot.
    pub obstacle: Option<String>,
    /// Its own lines, each a subject and a fact.
    pub details: Vec<(String, String)>,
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

/// The features that are not backends.
const OTHER_FEATURES: &[(&str, bool)] = &[
    ("nvshmem-compat", cfg!(feature = "nvshmem-compat")),
    ("cuda", cfg!(feature = "cuda")),
    ("hip", cfg!(feature = "hip")),
];

impl Info {
    /// Looks, without starting a job.
    pub fn gather() -> Self {
        let environment = Environment::of_process();
        let (mut ignored, mut problems) = (Vec::new(), Vec::new());
        for name in crate::settings::unknown_names(&environment) {
            match check_spelling(name) {
                Ok(()) => ignored.push(name.to_owned()),
                Err(error) => problems.push(error.to_string()),
            }
        }
        let (values, settings) = read_settings(&environment, &mut problems);
        let launch = launcher::detect(&crate::bootstrap::config(&values)).unwrap_or_else(|error| {
            problems.push(error.to_string());
            None
        });
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        let plan = Plan { settings: &values, spans_machines: false, mpi_obstacle: None };
        let compiled_in = Backend::ALL.iter().filter(|backend| backend.is_compiled_in());
        let others = OTHER_FEATURES.iter().filter(|(_, on)| *on).map(|(name, _)| *name);
        let describe = |backend: Backend| {
            // A backend is usable here if a job that names it would get it.
            let settings = &Settings { backend: Some(backend), ..values.clone() };
            let plan = Plan { settings, ..plan };
            let (obstacle, details) = (backend.fits(&plan).err(), backend.describe(&plan));
            BackendInfo { backend, obstacle, details }
        };
        let rdma_ports = backend::rdma_ports();
        let across_machines = backend::choose(&Plan { spans_machines: true, ..plan }).ok();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            features: compiled_in.map(|backend| backend.name()).chain(others).collect(),
            launcher: launch.map(|launch| (launch.launcher, launch.rank, launch.size)),
            backends: Backend::list().into_iter().map(describe).collect(),
            gpus: gpus(),
            interfaces: interfaces.map(|i| (i.name, i.addr.ip().to_string())).collect(),
            warnings: Vec::from_iter(
                across_machines.and_then(|choice| choice.warning(&rdma_ports)),
            ),
            rdma_ports: rdma_ports.into_iter().map(|port| (port.name, port.link)).collect(),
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
    let mut listed: Vec<_> = TABLE.iter().zip(outcomes).map(list).collect();
    for setting in backend::settings() {
        let outcome = setting.read(environment, &mut values);
        let outcome = outcome.map_err(|error| problems.push(error.to_string()));
        let given = values.of_backends.get(setting.name).cloned();
        listed.push(Setting {
            name: setting.name,
            value: outcome.ok().map(|()| given.unwrap_or(setting.default.into())),
            from: setting.find_in(environment).map(|_| setting.name),
            meaning: setting.meaning,
            form: setting.form,
        });
    }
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
