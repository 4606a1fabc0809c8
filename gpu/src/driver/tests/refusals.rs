//! What happens when the driver refuses a call, which a working GPU seldom does.

use std::alloc::Layout;

use farput_core::Allocator;

use super::*;
use crate::{DeviceMemory, Pinned, Registered};

/// What `action` returns while the driver refuses the call `name`, and the calls that it makes.
fn refusing<T>(name: &'static str, action: impl FnOnce() -> T) -> (T, Vec<&'static str>) {
    let machine = settled();
    locked(&machine.calls).clear();
    *locked(&machine.refused) = name;
    let outcome = action();
    *locked(&settled().refused) = "";
    (outcome, std::mem::take(&mut locked(&machine.calls)))
}

#[test]
fn memory_that_cannot_be_made_ready_is_given_back() {
    let gpu = open(0);
    let (refusal, calls) = refusing("device_address", || gpu.allocate_pinned(8).err());
    assert_eq!(refusal, Some(REFUSED));
    assert_eq!(calls, ["allocate_pinned", "device_address", "free_pinned"]);
    assert_eq!(refusing("zero", || gpu.allocate_device(8)).0, Err(REFUSED));
    assert_eq!(locked(&settled().freed).len(), 1);
}

#[test]
fn registrations_nest_and_a_refused_one_does_not_count() {
    let (gpu, page) = (open(0), NonNull::dangling());
    // SAFETY: the stand-in touches no page.
    let (register, unregister) = unsafe { (|| gpu.register_io(page, 1), || gpu.unregister(page)) };
    assert_eq!(refusing("register_io", register), (Err(REFUSED), vec!["register_io"]));
    let undone = vec!["register_io", "device_address", "unregister"];
    assert_eq!(refusing("device_address", register), (Err(REFUSED), undone));
    assert_eq!(refusing("", register), (Ok(4096), vec!["register_io", "device_address"]));
    assert_eq!(refusing("", register), (Ok(4096), vec!["device_address"]));
    let calls = [(); 3].map(|()| refusing("", unregister).1);
    assert_eq!(calls, [vec![], vec!["unregister"], vec![]]);
}

#[test]
fn a_registered_allocation_is_undone_in_order_and_must_be_host_memory() -> Result<()> {
    let (gpu, layout) = (open(0), Layout::new::<u64>());
    let allocator = Registered(gpu.clone(), Pinned(gpu.clone()));
    let region = allocator.allocate(layout)?;
    // SAFETY: nothing uses the region.
    let release = || unsafe { allocator.release(region) };
    assert_eq!(refusing("", release).1, ["unregister", "free_pinned"]);
    let (refusal, calls) = refusing("register", || allocator.allocate(layout).err());
    assert_eq!((refusal, calls.last()), (Some(REFUSED), Some(&"free_pinned")));
    let on_device = Registered(gpu.clone(), DeviceMemory(gpu)).allocate(layout);
    assert!(matches!(on_device, Err(Error::Invalid { .. })));
    assert_eq!(locked(&settled().freed).len(), 1);
    Ok(())
}

#[test]
fn an_allocation_that_finds_no_room_waits_for_frees_and_tries_again() -> Result<()> {
    let (machine, gpu) = (settled(), open(0));
    let (buffer, kernel) = (Buffer::<u8>::zeroed(&gpu, 1)?, locked(&machine.kernel));
    locked(&machine.calls).clear();
    *locked(&machine.refused) = "allocate_device";
    drop(buffer);
    let allocating = std::thread::spawn(move || gpu.allocate_device(1));
    while locked(&machine.calls).is_empty() {
        std::thread::yield_now();
    }
    *locked(&machine.refused) = "";
    drop(kernel);
    allocating.join().unwrap()?;
    assert_eq!(*locked(&machine.calls), ["allocate_device", "allocate_device", "zero"]);
    Ok(())
}

#[test]
fn source_that_gives_no_code_or_cannot_be_loaded_is_rejected_with_the_cause() -> Result<()> {
    let gpu = Gpu::<StandIn>::new(0)?;
    let said = |source| gpu.compile(source, &[]).unwrap_err().to_string();
    assert!(said("").contains("no machine code"));
    let (text, calls) = refusing("load", || said("code"));
    assert!(text.contains(&REFUSED.to_string()) && calls == ["load"], "{text} after {calls:?}");
    assert_eq!(refusing("", || drop(gpu.compile("code", &[]))).1, ["load", "unload"]);
    Ok(())
}

#[test]
fn a_run_launches_only_a_kernel_that_exists_on_a_grid_that_fits() -> Result<()> {
    let program = Gpu::<StandIn>::new(0)?.compile("code", &[]).unwrap();
    // SAFETY: the stand-in runs nothing.
    let run = |blocks| unsafe { program.run_resident(c"kernel", Grid::new(blocks, 32), 1, &[]) };
    assert_eq!(refusing("kernel", || run(1)), (Err(REFUSED), vec!["kernel"]));
    let (too_many, calls) = refusing("", || run(2));
    assert!(matches!(too_many, Err(Error::Limit { need: 2, limit: 1, .. })));
    assert_eq!(calls, ["kernel"]);
    assert_eq!(refusing("launch", || run(1)), (Err(REFUSED), vec!["launch"]));
    assert_eq!(refusing("", || run(1)), (Ok(()), vec!["launch"]));
    assert!(matches!(program.prepare("a\0name"), Err(Error::Invalid { .. })));
    Ok(())
}
