use super::*;

fn resolve(pairs: &[(&str, &str)]) -> Result<Settings> {
    Settings::resolve_in(&Environment::of(pairs), &Overrides::default())
}

fn shown(name: &str, text: &str) -> String {
    (Row::named(name).unwrap().show)(&resolve(&[(name, text)]).unwrap())
}

fn refusal(name: &str, text: &str) -> String {
    resolve(&[(name, text)]).unwrap_err().to_string()
}

#[test]
fn each_default_is_shown_as_the_table_states_it() {
    for row in TABLE {
        assert_eq!((row.show)(&Settings::defaults()), row.default, "{}", row.name);
    }
    assert_eq!(Settings::defaults().spin, Spin::default());
}

#[test]
fn spellings_of_a_value_agree() {
    let cases: &[(&str, &str, &[&str])] = &[
        ("FARPUT_HEAP_SIZE", "512 MiB", &["512M", "512 MiB", "0.5g", ".5 GB", " 512mb\r", "512Mi"]),
        ("FARPUT_HEAP_SIZE", "512 MiB", &["536,870,912", "536_870_912 bytes", "\"512M\""]),
        ("FARPUT_HEAP_SIZE", "512 MiB", &["5.12e2M", "512\u{a0}MiB", "524 288 k", "512 megabytes"]),
        ("FARPUT_HEAP_SIZE", "256 MiB", &["", "  ", "''"]),
        ("FARPUT_RING_SIZE", "64 KiB", &["65,536", "65,536 B"]),
        ("FARPUT_RING_FORMAT", "reverse-offload", &["Reverse_Offload", "reverse offload", "RO"]),
        ("FARPUT_BACKEND", "ipc", &["IPC", " ipc ", "'Ipc'"]),
        ("FARPUT_BACKEND", "ro-mpi", &["ro_mpi", "RO-MPI", "ro mpi", "RoMpi"]),
        ("FARPUT_TIMEOUT", "90s", &["90", "90 s", "1.5min", "90000MS", "90 Seconds"]),
        ("FARPUT_TIMEOUT", "90s", &["1m 30s", "9e1", "+90", "90,000.0 milliseconds", ".025 h"]),
        ("FARPUT_TIMEOUT", "300ms", &["0.30000000000000004", "300 millisecond"]),
        ("FARPUT_TIMEOUT", "none", &["None", "never", "inf"]),
        ("FARPUT_SPIN", "100\u{b5}s", &["100us", "100 \u{3bc}s", "0.1ms"]),
        ("FARPUT_SPIN", "0ns", &["0", "never"]),
        ("FARPUT_PROXY_CORES", "2,4,5,6", &["2,4-6", "2, 4 - 6", "2 4 5 6", "[2;4\u{2013}6]"]),
        ("FARPUT_DIRECT", "off", &["0", "No", "FALSE"]),
        ("FARPUT_ROOT_ADDRESS", "node1:4000", &["Node1:4000", "tcp://node1:4000/"]),
        ("FARPUT_ROOT_ADDRESS", "[fd00::1]:4000", &["[FD00:0::1]:4000"]),
        ("FARPUT_ROOT_ADDRESS", "fd00::1", &["fd00::1", "[fd00::1]"]),
        (
            "FARPUT_NIC",
            "mlx5_0:1,mlx5_1",
            &["mlx5_0:1 mlx5_1", "MLX5_0/1; mlx5_1,", "=mlx5_0 : 1,mlx5_1"],
        ),
        ("FARPUT_MTU", "4096", &["4k", "4 KiB", "4,096"]),
        ("FARPUT_TRAFFIC_CLASS", "106", &["0x6A", " 106 "]),
        ("FARPUT_LINK_TIMEOUT", "30s", &["30", "0.5 min"]),
        ("FARPUT_PKEY", "0x800a", &["0X800A", "32778"]),
        ("FARPUT_ORDERED_WRITES", "on", &["1", "Yes"]),
        ("FARPUT_MLX5", "1", &["on", "Yes", " 1 "]),
        ("FARPUT_MLX5", "off", &["0", "No"]),
        ("FARPUT_LOG", "warn", &["WARN", "Warning"]),
    ];
    for (name, clean, spellings) in cases {
        for typed in *spellings {
            assert_eq!(shown(name, typed), *clean, "{name}={typed:?}");
        }
    }
}

#[test]
fn a_wrong_value_is_named_with_its_cause_and_the_right_form() {
    for (name, typed, cause) in [
        ("FARPUT_HEAP_SIZE", "1,5G", "comma"),
        ("FARPUT_HEAP_SIZE", "0,500G", "comma"),
        ("FARPUT_HEAP_SIZE", "1,500M", "either thousands or a fraction"),
        ("FARPUT_TIMEOUT", "1,500", "either thousands or a fraction"),
        ("FARPUT_HEAP_SIZE", "12 parsecs", "unknown unit"),
        ("FARPUT_HEAP_SIZE", "-1", "negative"),
        ("FARPUT_HEAP_SIZE", "0.5", "without a unit"),
        ("FARPUT_HEAP_SIZE", "2T", "above the most, 1 TiB"),
        ("FARPUT_HEAP_SIZE", "lots", "not a number"),
        ("FARPUT_NIC", "mlx5_0:0", "port that is not from 1"),
        ("FARPUT_NIC", "^mlx5_0", "not a list of NICs"),
        ("FARPUT_MTU", "1500", "not an MTU of InfiniBand or RoCE"),
        ("FARPUT_SERVICE_LEVEL", "0x10", "above the most, 15"),
        ("FARPUT_LINK_TIMEOUT", "1us", "out of range"),
        ("FARPUT_PKEY", "0x10000", "above the most"),
        ("FARPUT_MLX5", "65", "above the most"),
        ("FARPUT_BACKEND", "pigeon", "not a backend"),
        ("FARPUT_TIMEOUT", "0", "either no deadline or no waiting"),
        ("FARPUT_TIMEOUT", "1h 30", "number with no unit"),
        ("FARPUT_TIMEOUT", "3 fortnights", "unknown unit"),
        ("FARPUT_TIMEOUT", "1 5s", "not a number"),
        ("FARPUT_HEAP_SIZE", "1e30", "above the most"),
        ("FARPUT_HEAP_SIZE", "1G 5M", "unknown unit"),
        ("FARPUT_SPIN", "5", "no unit"),
        ("FARPUT_RING_SIZE", "3M", "power of two"),
        ("FARPUT_PROXY_THREADS", "0", "below the least"),
        ("FARPUT_PROXY_CORES", "6-4", "backwards"),
        ("FARPUT_PROXY_CORES", "0-99999999999", "above the highest"),
        ("FARPUT_ROOT_ADDRESS", "node:70000", "port"),
    ] {
        let message = refusal(name, typed);
        for part in [name, typed, cause, Row::named(name).unwrap().form] {
            assert!(message.contains(part), "{message:?} lacks {part:?}");
        }
    }
}

/// A builder's value is checked by showing it and reading that back.
#[test]
fn every_time_and_size_reads_back_as_it_is_shown() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let value = random.u64(..) >> random.u32(0..64);
        let time = Duration::from_nanos(value);
        assert_eq!(parse::duration(&format!("{time:?}"), None), Ok(time));
        assert_eq!(
            parse::size(&parse::show_size(value as usize), 0..=usize::MAX),
            Ok(value as usize)
        );
    }
    assert_eq!(parse::duration(&format!("{:?}", Duration::MAX), None), Ok(Duration::MAX));
}

#[test]
fn a_secret_is_never_shown() {
    assert!(!refusal("FARPUT_SECRET", "hunter2").contains("hunter2"));
    let settings = resolve(&[("FARPUT_SECRET", "0123456789abcdef")]).unwrap();
    assert!(!format!("{settings:?}").contains("0123"));
}

#[test]
fn a_misspelt_name_draws_a_suggestion() {
    for (typed, meant) in [
        ("FARPUT_HEAPSIZE", "FARPUT_HEAP_SIZE"),
        ("FARPUT_HEAP_SZ", "FARPUT_HEAP_SIZE"),
        ("FARPUT_BAKEND", "FARPUT_BACKEND"),
        ("FARPUT_TIMEOUT_MS", "FARPUT_TIMEOUT"),
        ("FARPUT_LOG_LEVEL", "FARPUT_LOG"),
        ("farput_timeout", "FARPUT_TIMEOUT"),
        ("FARPUT_PROXY_THREAD", "FARPUT_PROXY_THREADS"),
    ] {
        assert!(refusal(typed, "1").contains(&format!("did you mean {meant},")), "{typed}");
    }
    resolve(&[
        ("FARPUT_HOME", "/opt"),
        ("FARPUT_ROOT", "/opt"),
        ("FARPUT_DIR", "/opt"),
        ("FARPUT_INC", "/opt"),
    ])
    .unwrap();
}

#[test]
fn the_symmetric_size_follows_the_standard() {
    let size = |text| resolve(&[("SHMEM_SYMMETRIC_SIZE", text)]).map(|s| s.heap_size).ok();
    let sizes = ["20kk", "3.1M", ".5m", "0", "20x", "mega"].map(size);
    assert_eq!(sizes, [Some(20 << 10), Some(3252224), Some(1 << 19), Some(4096), None, None]);
}

#[test]
fn the_builder_beats_the_environment_which_beats_an_alias() {
    let alias = ("SHMEM_SYMMETRIC_SIZE", "1M");
    assert_eq!(resolve(&[alias]).unwrap().heap_size, 1 << 20);
    assert_eq!(resolve(&[alias, ("FARPUT_HEAP_SIZE", "2M")]).unwrap().heap_size, 2 << 20);

    let mut overrides = Overrides::default();
    overrides.set("FARPUT_HEAP_SIZE", |s| s.heap_size = 12345);
    let environment = Environment::of(&[("FARPUT_HEAP_SIZE", "nonsense")]);
    assert_eq!(Settings::resolve_in(&environment, &overrides).unwrap().heap_size, 12345);

    overrides.set("FARPUT_PROXY_THREADS", |s| s.proxy_threads = 0);
    let message = Settings::resolve_in(&environment, &overrides).unwrap_err().to_string();
    assert!(message.contains("FARPUT_PROXY_THREADS"), "{message}");
}

#[test]
fn a_timeout_from_the_environment_bounds_start_up_unless_that_has_its_own() {
    let seconds = |pairs: &[(&str, &str)]| resolve(pairs).unwrap().start_timeout.as_secs();
    assert_eq!(seconds(&[("FARPUT_TIMEOUT", "10")]), 10);
    assert_eq!(seconds(&[("FARPUT_TIMEOUT", "10ms")]), 5);
    assert_eq!(seconds(&[("FARPUT_TIMEOUT", "none")]), 60);
    assert_eq!(seconds(&[("FARPUT_TIMEOUT", "10"), ("FARPUT_START_TIMEOUT", "1")]), 1);
}

#[test]
fn the_manual_gives_every_setting_with_its_default() {
    let manual = include_str!("../../docs/settings.md");
    for Row { name, default, .. } in TABLE {
        let row = format!("| `{name}` | {default} |");
        assert!(manual.contains(&row), "docs/settings.md lacks {row:?}");
    }
}
