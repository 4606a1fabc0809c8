//! The vendor-neutral code, on a stand-in for a driver with three GPUs.

mod refusals;

use std::cell::RefCell;
use std::sync::mpsc;
use std::time::Duration;

use farput_core::Awaited;

use super::*;
use crate::{Buffer, Exported, Platform, locked};

/// What the stand-in's GPUs share. Each test has its own.
#[derive(Debug, Default)]
struct Machine {
    /// How many holds each GPU's context has. At 0, a real driver resets it.
    holds: Mutex<[usize; 3]>,
    /// Whoever holds this stands for a running kernel, for which frees wait.
    kernel: Mutex<()>,
    freed: Mutex<Vec<u64>>,
    streams: Mutex<Vec<StreamUse>>,
    /// The calls that can be refused, in the order in which they were made.
    calls: Mutex<Vec<&'static str>>,
    /// The one that fails for now.
    refused: Mutex<&'static str>,
}

thread_local! {
    static MACHINE: RefCell<Arc<Machine>> = RefCell::default();
}

#[derive(Debug)]
struct StandIn {
    machine: Arc<Machine>,
    ordinal: usize,
}

const NO_PEER_ACCESS: Error = Error::System { what: "a call", source_name: "CUDA", code: 217 };
const REFUSED: Error = Error::System { what: "a call", source_name: "CUDA", code: 2 };
const HANDLE: Raw = Raw(std::ptr::null_mut());

/// Methods that ignore their arguments.
macro_rules! answer {
    ($($(@$unsafe:tt)? $name:ident($($type:ty),*) -> $output:ty = $value:expr;)*) => {$(
        $($unsafe)? fn $name(&self, $(_: $type),*) -> $output { $value }
    )*};
}

/// The same for methods that are recorded, and that a test can have fail.
macro_rules! refusable {
    ($($(@$unsafe:tt)? $name:ident($($type:ty),*) -> $output:ty = $value:expr;)*) => {$(
        $($unsafe)? fn $name(&self, $(_: $type),*) -> Result<$output> {
            self.call(stringify!($name)).map(|()| $value)
        }
    )*};
}

impl StandIn {
    fn call(&self, name: &'static str) -> Result<()> {
        let is_refused = *locked(&self.machine.refused) == name;
        locked(&self.machine.calls).push(name);
        if is_refused { Err(REFUSED) } else { Ok(()) }
    }
}

// SAFETY: nothing reads or writes the device memory that it pretends to give.
unsafe impl Driver for StandIn {
    type Current = ();
    const TOO_FEW_GPUS: &'static str = "";

    answer! {
        enter() -> Result<()> = Ok(());
        name() -> Result<String> = Ok(String::new());
        multiprocessors() -> Result<u32> = Ok(1);
        link_to(&CStr) -> Link = Link { is_visible: true, atomics: false };
        keeps_host_addresses() -> bool = false;
        is_device_memory(u64) -> bool = true;
        @unsafe copy(Raw, Direction, u64, u64, usize) -> Result<()> = Err(Error::Stopped);
        export(u64) -> Result<[u8; 64]> = Ok([0; 64]);
        import([u8; 64]) -> Result<u64> = Err(NO_PEER_ACCESS);
        @unsafe close(u64) -> Result<()> = Ok(());
        @unsafe synchronize(Raw) -> Result<()> = Ok(());
        @unsafe has_ended(Raw) -> Result<bool> = Ok(true);
        @unsafe destroy_stream(Raw) -> Result<()> = Ok(());
        atomic_image() -> Result<Vec<u8>> = Ok(vec![1]);
        @unsafe prepare(Raw) -> Result<()> = Ok(());
        @unsafe occupancy(Raw, i32, u32) -> Result<i32> = Ok(1);
    }

    refusable! {
        @unsafe free_pinned(*mut c_void) -> () = ();
        @unsafe unregister(NonNull<u8>) -> () = ();
        @unsafe device_address(NonNull<u8>) -> u64 = 4096;
        @unsafe zero(Raw, u64, usize) -> () = ();
        @unsafe load(&[u8]) -> Raw = HANDLE;
        @unsafe unload(Raw) -> () = ();
        @unsafe kernel(Raw, &CStr) -> Raw = HANDLE;
        @unsafe launch(Raw, Raw, Grid, Arguments<'_>) -> () = ();
    }

    fn allocate_pinned(&self, len: usize) -> Result<NonNull<u8>> {
        self.call("allocate_pinned")?;
        let bytes = vec![0_u8; len + 256].leak();
        let padding = bytes.as_ptr().align_offset(256);
        Ok(NonNull::from(&mut bytes[padding..]).cast())
    }

    unsafe fn register(&self, _: NonNull<u8>, _: usize, is_io: bool) -> Result<()> {
        self.call(if is_io { "register_io" } else { "register" })
    }

    fn compile(&self, source: &str, _: &[&str]) -> Result<Vec<u8>, CompileError> {
        Ok(source.into())
    }

    fn count() -> Result<usize> {
        Ok(3)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let machine = MACHINE.with_borrow(Arc::clone);
        locked(&machine.holds)[ordinal] += 1;
        Ok(Self { machine, ordinal })
    }

    fn pci_address(&self) -> Result<String> {
        Ok(format!("0000:0{}:00.0", self.ordinal))
    }

    fn allocate_device(&self, _: usize) -> Result<u64> {
        static LAST: Mutex<u64> = Mutex::new(0);
        self.call("allocate_device")?;
        let mut last = locked(&LAST);
        *last += 256;
        Ok(*last)
    }

    unsafe fn free_device(&self, address: u64) -> Result<()> {
        let _no_kernel_runs = locked(&self.machine.kernel);
        locked(&self.machine.freed).push(address);
        Ok(())
    }

    /// The last GPU has no peer access.
    fn enable_peer(&self, peer: &Self) -> Result<()> {
        if peer.ordinal == 2 { Err(NO_PEER_ACCESS) } else { Ok(()) }
    }

    fn virtual_memory(_: Arc<Gpu<Self>>) -> Option<Arc<dyn VirtualMemory>> {
        None
    }

    fn create_stream(&self, purpose: StreamUse) -> Result<Raw> {
        locked(&self.machine.streams).push(purpose);
        Ok(HANDLE)
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        locked(&self.machine.holds)[self.ordinal] -= 1;
    }
}

fn open(ordinal: usize) -> Arc<dyn Platform> {
    Gpu::<StandIn>::new(ordinal).unwrap()
}

/// This test's machine, once all that has been dropped is released.
fn settled() -> Arc<Machine> {
    let (done, released) = mpsc::channel();
    release::soon(move || done.send(()).unwrap());
    released.recv().unwrap();
    MACHINE.with_borrow(Arc::clone)
}

#[test]
fn a_gpu_past_the_last_is_refused() {
    let accepted = [2, 3, usize::MAX].map(|ordinal| Gpu::<StandIn>::new(ordinal).is_ok());
    assert_eq!(accepted, [true, false, false]);
}

#[test]
fn a_peers_gpu_and_memory_outlast_the_pe_that_ends_first() -> Result<()> {
    let (first, second) = (open(0), open(1));
    let heap = Buffer::<u8>::zeroed(&first, 1)?;
    let exported = first.export(heap.address())?;
    let address = second.import(&exported)?;
    drop((heap, first));
    assert_eq!(*locked(&settled().holds), [1, 1, 0]);
    assert_eq!(*locked(&settled().freed), []);
    // SAFETY: nothing uses the address.
    unsafe { second.close(&exported, address) };
    drop(second);
    assert_eq!(*locked(&settled().holds), [0; 3]);
    assert_eq!(*locked(&settled().freed), [address]);
    Ok(())
}

#[test]
fn a_peer_that_cannot_be_opened_names_the_host_heap() -> Result<()> {
    let (own, apart) = (open(0), open(2));
    let heap = Buffer::<u8>::zeroed(&apart, 1)?;
    let of_another_process: Exported = bytemuck::Zeroable::zeroed();
    for exported in [apart.export(heap.address())?, of_another_process] {
        let refusal = own.import(&exported).unwrap_err().to_string();
        assert!(refusal.contains("FARPUT_HEAP=host") && refusal.contains("217"), "{refusal}");
    }
    Ok(())
}

#[test]
fn the_driver_is_asked_about_every_gpu_but_a_pes_own() -> Result<()> {
    let (own, same, other) = (open(0), open(0), open(1));
    assert!(own.link_to(same.id()?).atomics && !own.link_to(other.id()?).atomics);
    Ok(())
}

#[test]
fn copies_atomics_and_kernels_each_have_a_stream_of_their_own_kind() -> Result<()> {
    let gpu = Gpu::<StandIn>::new(0)?;
    let _held = (gpu.clone().atomic_unit()?, gpu.stream()?);
    let streams = [StreamUse::Copies, StreamUse::Atomics, StreamUse::Kernels];
    assert_eq!(*locked(&settled().streams), streams);
    Ok(())
}

#[test]
fn dropping_gpu_memory_does_not_wait_for_a_kernel_and_frees_it_afterwards() -> Result<()> {
    let (machine, gpu) = (settled(), open(0));
    let buffers = [Buffer::<u8>::zeroed(&gpu, 1)?, Buffer::zeroed(&gpu, 1)?];
    let addresses = buffers.each_ref().map(Buffer::address);
    let (kernel, (done, dropped)) = (locked(&machine.kernel), mpsc::channel());
    std::thread::spawn(move || {
        drop((buffers, gpu));
        done.send(())
    });
    assert_eq!(dropped.recv_timeout(Duration::from_secs(60)), Ok(()));
    assert_eq!(*locked(&machine.freed), []);
    drop(kernel);
    assert_eq!(*locked(&settled().freed), addresses);
    Ok(())
}

#[test]
fn once_a_gpu_is_open_a_timeout_names_what_its_driver_may_be_doing() {
    let _gpu = open(0);
    let said = |awaited| Error::Timeout { awaited, after: Duration::ZERO }.to_string();
    assert!(said(Awaited::Completion { pe: 1 }).contains("kernel that fills the GPU"));
    assert!(said(Awaited::Collective { pe: 1 }).contains("it has likely not started"));
    assert!(said(Awaited::Proxy).ends_with("to finish commands"));
}
