//! The one error type, as users of `farput` meet it.

use farput::{Builder, Context, CoreError, Error, Loss, ThreadSeat};

fn meet(pe: Context) -> farput::Result<()> {
    pe.barrier_all()
}

#[test]
fn one_type_serves_start_up_and_operations() {
    farput::spawn(2, |job| meet(job.context())).unwrap();
    // `CoreError` is another name of the same type.
    let error: CoreError = farput::spawn(2, |job| job.context().quiet_pe(7)).unwrap_err();
    assert_eq!(error, Error::BadPe { pe: 7, size: 2 });
    assert_eq!(format!("{error:?}"), "there is no PE 7: use a number below 2");
}

#[test]
fn advice_names_the_setting() {
    let builder = Builder::new().heap_size(1 << 16);
    let full = builder.spawn(1, |job| job.context().alloc::<u8>(1 << 20).map(drop)).unwrap_err();
    assert!(matches!(full, Error::HeapFull { .. }), "{full}");
    assert!(full.to_string().ends_with("larger; FARPUT_HEAP_SIZE sets the size"), "{full}");
    let empty = builder.heap_size(0).spawn(1, |_| Ok::<_, Error>(())).unwrap_err();
    assert!(empty.to_string().contains("FARPUT_HEAP_SIZE"), "{empty}");
}

#[test]
fn a_bad_setting_keeps_its_text_and_loses_the_job() {
    let seat = ThreadSeat::group(1).remove(0);
    let started = Builder::new().setting("timeout", "soon").and_then(|set| set.start_in_seat(seat));
    let error = started.unwrap_err();
    assert!(matches!(error, Error::Setting(_)) && error.loss() == Loss::Instance, "{error}");
    assert!(error.to_string().starts_with("FARPUT_TIMEOUT=\"soon\""), "{error}");
}

#[test]
fn a_refused_segment_loses_only_the_call() {
    farput::spawn(1, |job| {
        let team = job.context().team_world();
        let error = job.add_segment(&team, usize::MAX).unwrap_err();
        assert!(matches!(error, Error::Refused { code: libc::ENOMEM, .. }), "{error}");
        assert_eq!(error.loss(), Loss::Call);
        job.add_segment(&team, 4096)?.remove()
    })
    .unwrap();
}
