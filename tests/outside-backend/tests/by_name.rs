//! The list of backends is the process's, so each test runs in a process of its own.

use std::sync::atomic::Ordering::Relaxed;

use farput::backend::{self, Members, Plan, Plugin, Setting};
use farput::command::Info;
use farput::{Backend, Builder};
use farput_conformance::Copying;
use farput_outside_backend::{CLOSED, CopyingPlugin};
use farput_test_support::pes::{Pe, is_pe, under};
use farput_test_support::suite::{builder, conforms};

/// Runs `test` in a new process that has these variables.
fn with_variables(variables: &[(&str, &str)], test: impl FnOnce()) {
    if is_pe() { test() } else { Pe::start(under(&[]).envs(variables.iter().copied())).finish() }
}

fn refusal(builder: Builder) -> String {
    builder.start().unwrap_err().to_string()
}

#[test]
fn the_environment_selects_it_by_name_and_sets_its_setting() {
    with_variables(&[("FARPUT_BACKEND", " Copying"), ("FARPUT_COPYING_PIECE", "2k")], || {
        assert!(refusal(builder()).contains("is not a backend"));
        let copying = backend::register(&CopyingPlugin).unwrap();
        let run = |job: &farput::Job| {
            assert_eq!(job.backend(), Some(copying));
            assert_eq!(job.context().world().capabilities().max_transfer, 2048);
            conforms(job, true).map(|reports| reports[0].unmapped_peers)
        };
        assert!(builder().shared_memory(false).spawn(2, run).unwrap().iter().all(|&n| n > 0));
        assert_eq!(CLOSED.load(Relaxed), 2);

        let info = Info::gather();
        assert!(info.problems.is_empty() && info.ignored.is_empty(), "{info:?}");
        assert_eq!((info.backends[1].backend, &info.backends[1].obstacle), (copying, &None));
        assert_eq!(info.backends[1].details, [("piece".into(), "2k".into())]);
        let setting = info.settings.iter().find(|s| s.name == "FARPUT_COPYING_PIECE").unwrap();
        assert_eq!((setting.value.as_deref(), setting.from), (Some("2k"), Some(setting.name)));
    });
}

#[test]
fn the_builder_selects_it_and_its_setting_is_checked() {
    with_variables(&[], || {
        let unknown = refusal(builder().backend(Backend::Registered("copying")));
        assert!(unknown.contains("is not a backend"), "{unknown}");
        let copying = backend::register(&CopyingPlugin).unwrap();
        assert_eq!(builder().start().unwrap().backend(), Some(Backend::Ipc));
        assert_eq!(builder().backend(copying).start().unwrap().backend(), Some(copying));

        let wrong = refusal(builder().setting("copying piece", "2M").unwrap());
        assert!(wrong.contains("above the most, 1 MiB: use a size from 64 to 1M"), "{wrong}");
        let misspelt = builder().setting("FARPUT_COPYING_PEICE", "1k").unwrap_err().to_string();
        assert!(misspelt.contains("did you mean FARPUT_COPYING_PIECE"), "{misspelt}");
        let other = refusal(builder().setting("backend", "copy").unwrap());
        assert!(other.contains("nor of this program's (copying)"), "{other}");
    });
}

#[test]
fn a_name_that_is_taken_or_malformed_is_refused() {
    struct Named<const N: usize>;
    impl<const N: usize> Plugin for Named<N> {
        type Transport = Copying;
        const NAME: &'static str = ["copying", "mpi", "auto", "My Wire", "clashing"][N];
        const SETTINGS: &'static [Setting] = CopyingPlugin::SETTINGS;

        fn fits(&self, _: &Plan<'_>) -> Result<(), String> {
            unreachable!("it is never registered")
        }

        fn open(&self, _: &Plan<'_>, _: &mut Members<'_>) -> farput::Result<Copying> {
            unreachable!("it is never registered")
        }
    }
    with_variables(&[], || {
        backend::register(&CopyingPlugin).unwrap();
        for (outcome, cause) in [
            (backend::register(&Named::<0>), "already has a meaning"),
            (backend::register(&Named::<1>), "already has a meaning"),
            (backend::register(&Named::<2>), "already has a meaning"),
            (backend::register(&Named::<3>), "lower-case"),
            (backend::register(&Named::<4>), "FARPUT_COPYING_PIECE is already a setting"),
        ] {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    });
}
