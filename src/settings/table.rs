//! The one list of settings, from which they are parsed, checked for spelling and shown.

use std::time::Duration;

use farput_core::{MAX_PES, OFFSET_BITS};

use super::parse::{self, Parsed, or_auto};
use super::{Environment, HeapKind, RingFormat, Secret, Settings, Spin, nic};
use crate::error::bad_setting;
use crate::{Backend, Result};

/// One setting.
pub(crate) struct Row {
    /// The environment variable.
    pub name: &'static str,
    /// What it takes, worded to follow "use".
    pub form: &'static str,
    /// The default, as it would be typed.
    pub default: &'static str,
    pub meaning: &'static str,
    pub set: fn(&mut Settings, &str) -> Parsed<()>,
    /// The value, as it would be typed.
    pub show: fn(&Settings) -> String,
}

const SECRET: &str = "FARPUT_SECRET";

/// A shorter secret could be found by trying them all against one overheard handshake.
const SHORTEST_SECRET: usize = 16;

/// Other names for a setting, in falling order of rank. The setting's own name wins.
const ALIASES: &[(&str, &str)] =
    &[("FARPUT_HEAP_SIZE", "SHMEM_SYMMETRIC_SIZE"), ("FARPUT_HEAP_SIZE", "SMA_SYMMETRIC_SIZE")];

pub(crate) const TABLE: &[Row] = &[
    Row {
        name: "FARPUT_BACKEND",
        form: "ipc, ibverbs, libfabric, ro-mpi, tcp or auto",
        default: "auto",
        meaning: "What carries data between PEs",
        set: |s, text| or_auto(text, Backend::parse).map(|v| s.backend = v),
        show: |s| shown_or(s.backend, "auto"),
    },
    Row {
        name: "FARPUT_HEAP_SIZE",
        form: "a size such as 512M or 0.5 GiB",
        default: "256 MiB",
        meaning: "The size of each PE's symmetric heap. Unless this is set, a device heap grows where it can",
        set: |s, text| parse::size(text, 0..=1 << OFFSET_BITS).map(|v| s.heap_size = v),
        show: |s| parse::show_size(s.heap_size),
    },
    Row {
        name: "FARPUT_HEAP",
        form: "host or device",
        default: "host",
        meaning: "Where the symmetric heap lies",
        set: |s, text| HeapKind::parse(text).map(|v| s.heap = v),
        show: |s| s.heap.to_string(),
    },
    Row {
        name: "FARPUT_TIMEOUT",
        form: "a time such as 30s or 2 min, or none",
        default: "none",
        meaning: "The deadline of every wait that is not given its own",
        set: |s, text| parse::deadline(text).map(|v| s.timeout = v),
        show: |s| show_deadline(s.timeout),
    },
    Row {
        name: "FARPUT_START_TIMEOUT",
        form: "a time such as 30s or 2 min, or none",
        default: "60s",
        meaning: "How long start-up waits for the other PEs",
        set: |s, text| parse::deadline(text).map(|v| s.start_timeout = v.unwrap_or(Duration::MAX)),
        show: |s| show_deadline(Some(s.start_timeout)),
    },
    Row {
        name: "FARPUT_GPU",
        form: "a GPU's number, or auto",
        default: "auto",
        meaning: "The GPU that this PE uses",
        set: |s, text| or_auto(text, |text| parse::count(text, 0..=1023)).map(|v| s.gpu = v),
        show: |s| shown_or(s.gpu, "auto"),
    },
    Row {
        name: "FARPUT_PROXY_THREADS",
        form: "a number from 1 to 64",
        default: "1",
        meaning: "How many threads drain a device context's rings",
        set: |s, text| parse::count(text, 1..=64).map(|v| s.proxy_threads = v),
        show: |s| s.proxy_threads.to_string(),
    },
    Row {
        name: "FARPUT_PROXY_CORES",
        form: "a list such as 2,4-6, or any",
        default: "any",
        meaning: "The cores that proxy threads are bound to",
        set: |s, text| or_auto(text, parse::cores).map(|v| s.proxy_cores = v.unwrap_or_default()),
        show: |s| {
            let cores: Vec<String> = s.proxy_cores.iter().map(usize::to_string).collect();
            if cores.is_empty() { "any".into() } else { cores.join(",") }
        },
    },
    Row {
        name: "FARPUT_SPIN",
        form: "a time such as 2ms or 100 us, or forever",
        default: "2ms",
        meaning: "How long an idle proxy or a wait polls before it starts to sleep",
        set: |s, text| Spin::parse(text).map(|v| s.spin = v),
        show: |s| s.spin.to_string(),
    },
    Row {
        name: "FARPUT_RING_SIZE",
        form: "a size that is a power of two, such as 1M",
        default: "1 MiB",
        meaning: "The size of each ring between a kernel and its proxy",
        set: |s, text| {
            s.ring_size = parse::size(text, 1 << 10..=1 << 30)?;
            if s.ring_size.is_power_of_two() { Ok(()) } else { Err("is no power of two".into()) }
        },
        show: |s| parse::show_size(s.ring_size),
    },
    Row {
        name: "FARPUT_RING_FORMAT",
        form: "native, reverse-offload, aql or nvshmem",
        default: "native",
        meaning: "The format of the rings that proxies drain",
        set: |s, text| RingFormat::parse(text).map(|v| s.ring_format = v),
        show: |s| s.ring_format.to_string(),
    },
    Row {
        name: "FARPUT_RING_MEMORY",
        form: "host or device",
        default: "host",
        meaning: "Where kernels' rings lie; only an AMD GPU's memory can hold them",
        set: |s, text| HeapKind::parse(text).map(|v| s.ring_memory = v),
        show: |s| s.ring_memory.to_string(),
    },
    Row {
        name: "FARPUT_DIRECT",
        form: "on or off",
        default: "on",
        meaning: "Whether kernels may load and store the host heaps of peers on this machine",
        set: |s, text| parse::switch(text).map(|v| s.direct = v),
        show: |s| if s.direct { "on" } else { "off" }.into(),
    },
    Row {
        name: "FARPUT_SHARED_MEMORY",
        form: "on or off",
        default: "on",
        meaning: "Whether PEs on one machine use shared memory beside a network backend",
        set: |s, text| parse::switch(text).map(|v| s.shared_memory = v),
        show: |s| if s.shared_memory { "on" } else { "off" }.into(),
    },
    Row {
        name: "FARPUT_TOPOLOGY",
        form: "auto, host, network, or how many PEs map each other and how many share a machine, such as 2,4",
        default: "auto",
        meaning: "Slower links for communicators to use than they could, for testing",
        set: |s, text| super::choice::topology(text).map(|v| s.topology = v),
        show: |s| s.topology.to_string(),
    },
    Row {
        name: "FARPUT_NIC",
        form: "NICs such as mlx5_0 or mlx5_0:1,mlx5_1:1, or auto",
        default: "auto",
        meaning: "The InfiniBand or RoCE ports to choose among",
        set: |s, text| or_auto(text, nic::names).map(|v| s.nic.names = v.unwrap_or_default()),
        show: |s| nic::show_names(&s.nic.names),
    },
    Row {
        name: "FARPUT_GID_INDEX",
        form: "a number from 0 to 255, or auto",
        default: "auto",
        meaning: "Which of the port's addresses to send from",
        set: |s, text| or_auto(text, |t| nic::byte(t, u8::MAX)).map(|v| s.nic.gid_index = v),
        show: |s| shown_or(s.nic.gid_index, "auto"),
    },
    Row {
        name: "FARPUT_PKEY",
        form: "a partition key such as 0x8001, or auto",
        default: "auto",
        meaning: "The InfiniBand partition to send in",
        set: |s, text| or_auto(text, nic::partition_key).map(|v| s.nic.partition_key = v),
        show: |s| shown_or(s.nic.partition_key.map(|key| format!("{key:#06x}")), "auto"),
    },
    Row {
        name: "FARPUT_MTU",
        form: "256, 512, 1024, 2048, 4096 or auto",
        default: "auto",
        meaning: "The largest packet that the NIC sends",
        set: |s, text| or_auto(text, nic::mtu).map(|v| s.nic.mtu = v),
        show: |s| shown_or(s.nic.mtu, "auto"),
    },
    Row {
        name: "FARPUT_SERVICE_LEVEL",
        form: "a number from 0 to 15",
        default: "0",
        meaning: "The NIC's service level",
        set: |s, text| nic::byte(text, 15).map(|v| s.nic.service_level = v),
        show: |s| s.nic.service_level.to_string(),
    },
    Row {
        name: "FARPUT_TRAFFIC_CLASS",
        form: "a number from 0 to 255",
        default: "0",
        meaning: "The NIC's traffic class: on RoCE, the DSCP times 4",
        set: |s, text| nic::byte(text, u8::MAX).map(|v| s.nic.traffic_class = v),
        show: |s| s.nic.traffic_class.to_string(),
    },
    Row {
        name: "FARPUT_QUEUE_PAIRS",
        form: "a number from 1 to 128, or auto",
        default: "auto",
        meaning: "How many queue pairs lead to each PE; contexts beyond that share one",
        set: |s, text| or_auto(text, |t| parse::count(t, 1..=128)).map(|v| s.nic.queue_pairs = v),
        show: |s| shown_or(s.nic.queue_pairs, "auto"),
    },
    Row {
        name: "FARPUT_LINK_TIMEOUT",
        form: "a time from 10ms to 1h, such as 30s",
        default: "35s",
        meaning: "How long a network tries to reach a peer before that peer counts as failed",
        set: |s, text| nic::link_timeout(text).map(|v| s.nic.link_timeout = v),
        show: |s| format!("{:?}", s.nic.link_timeout),
    },
    Row {
        name: "FARPUT_ORDERED_WRITES",
        form: "on or off",
        default: "off",
        meaning: "Whether the fabric is known to place writes in order, so has no adaptive routing",
        set: |s, text| parse::switch(text).map(|v| s.nic.ordered_writes = v),
        show: |s| if s.nic.ordered_writes { "on" } else { "off" }.into(),
    },
    Row {
        name: "FARPUT_MLX5",
        form: "off, on, or a number of device contexts up to 64",
        default: "off",
        meaning: "How many device contexts at once may post to an mlx5 NIC from kernels",
        set: |s, text| nic::contexts(text).map(|v| s.nic.mlx5 = v),
        show: |s| shown_or(Some(s.nic.mlx5).filter(|&count| count > 0), "off"),
    },
    Row {
        name: "FARPUT_INTERFACE",
        form: "an interface's name or address, such as eth0, or auto",
        default: "auto",
        meaning: "The network interface for start-up and failure detection across machines",
        set: |s, text| or_auto(text, |text| Ok(text.into())).map(|v| s.interface = v),
        show: |s| shown_or(s.interface.as_ref(), "auto"),
    },
    Row {
        name: "FARPUT_ROOT_ADDRESS",
        form: "HOST or HOST:PORT, or auto",
        default: "auto",
        meaning: "Where the PEs of a job across machines meet: a machine that runs one of them",
        set: |s, text| or_auto(text, parse::host_and_port).map(|v| s.root_address = v),
        show: |s| match &s.root_address {
            None => "auto".into(),
            Some((host, None)) => host.clone(),
            Some((host, Some(port))) if host.contains(':') => format!("[{host}]:{port}"),
            Some((host, Some(port))) => format!("{host}:{port}"),
        },
    },
    Row {
        name: SECRET,
        form: "16 or more random characters, such as the output of `openssl rand -hex 16`",
        default: "none",
        meaning: "What a PE on another machine must prove that it holds",
        set: |s, text| {
            let secret = |text: &str| match text.chars().count() {
                SHORTEST_SECRET.. => Ok(Secret(text.into())),
                _ => Err("is too short".into()),
            };
            or_auto(text, secret).map(|v| s.secret = v)
        },
        show: |s| s.secret.as_ref().map_or("none".into(), |secret| format!("{secret:?}")),
    },
    Row {
        name: "FARPUT_LOG",
        form: "off, error, warn, info, debug or trace",
        default: "off",
        meaning: "How much is logged to standard error",
        set: |s, text| {
            s.log = match parse::word(text).as_str() {
                "off" | "none" | "0" => None,
                "warning" => Some(log::Level::Warn),
                "on" | "1" => Some(log::Level::Info),
                level => Some(level.parse().map_err(|_| "is not a level")?),
            };
            Ok(())
        },
        show: |s| shown_or(s.log, "off").to_lowercase(),
    },
    Row {
        name: "FARPUT_PROFILE",
        form: "on or off",
        default: "off",
        meaning: "Whether calls and traffic are counted, and printed when the job ends",
        set: |s, text| parse::switch(text).map(|v| s.profile = v),
        show: |s| if s.profile { "on" } else { "off" }.into(),
    },
    Row {
        name: "FARPUT_BACKTRACE",
        form: "on or off",
        default: "off",
        meaning: "Whether an OpenSHMEM call that ends the job prints a backtrace",
        set: |s, text| parse::switch(text).map(|v| s.backtrace = v),
        show: |s| if s.backtrace { "on" } else { "off" }.into(),
    },
    Row {
        name: "FARPUT_RANK",
        form: "a number below FARPUT_SIZE, or auto",
        default: "auto",
        meaning: "This PE's number, where no other launcher gives it",
        set: |s, text| or_auto(text, |t| parse::count(t, 0..=MAX_PES - 1)).map(|v| s.rank = v),
        show: |s| shown_or(s.rank, "auto"),
    },
    Row {
        name: "FARPUT_SIZE",
        form: "a number of PEs, or auto",
        default: "auto",
        meaning: "The number of PEs, where no other launcher gives it",
        set: |s, text| or_auto(text, |text| parse::count(text, 1..=MAX_PES)).map(|v| s.size = v),
        show: |s| shown_or(s.size, "auto"),
    },
    Row {
        name: "FARPUT_JOB",
        form: "any name, or auto",
        default: "auto",
        meaning: "A name that keeps this job apart from others",
        set: |s, text| or_auto(text, |text| Ok(text.into())).map(|v| s.job = v),
        show: |s| shown_or(s.job.as_ref(), "auto"),
    },
];

fn shown_or(value: Option<impl ToString>, absent: &str) -> String {
    value.map_or(absent.into(), |value| value.to_string())
}

fn show_deadline(time: Option<Duration>) -> String {
    time.filter(|time| *time < Duration::MAX).map_or("none".into(), |time| format!("{time:?}"))
}

impl Row {
    pub fn named(name: &str) -> Option<&'static Self> {
        TABLE.iter().find(|row| row.name == name)
    }

    /// The variable that gives this setting, and its text.
    pub fn find_in<'a>(&self, environment: &'a Environment) -> Option<(&'static str, &'a str)> {
        let aliases = ALIASES.iter().filter(|(of, _)| *of == self.name).map(|(_, alias)| *alias);
        let given = |name| Some((name, environment.get(name)?));
        std::iter::once(self.name)
            .chain(aliases)
            .filter_map(given)
            .find(|(_, text)| !parse::bare(text).is_empty())
    }

    /// Takes this setting from `environment`, if it is there.
    pub fn read(&self, environment: &Environment, settings: &mut Settings) -> Result<()> {
        let Some((name, text)) = self.find_in(environment) else { return Ok(()) };
        // Every alias is a name of OpenSHMEM's for the heap's size, and follows its rules.
        let standard = (name != self.name).then(|| parse::symmetric_size(parse::bare(text)));
        let standard = standard.flatten().map(|bytes| bytes.to_string());
        self.apply(name, standard.as_deref().unwrap_or(text), settings)
    }

    /// Parses `text`, which was given under `name`, into `settings`.
    pub fn apply(&self, name: &str, text: &str, settings: &mut Settings) -> Result<()> {
        (self.set)(settings, parse::bare(text)).map_err(|problem| {
            bad_setting(
                name,
                if self.name == SECRET { "(hidden)" } else { text },
                problem,
                self.form,
            )
        })
    }
}
