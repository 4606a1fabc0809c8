//! A cluster in one process: device heaps that are mapped in pairs, and a network that reaches all.

use std::cell::Cell;
use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use farput::farput_core::{
    Atomic, Bootstrap, Capabilities, Completion, Endpoint, Error, Operation, Peers, Region, Result,
    Segment, Start, Ticket, Transfer, Transport,
};
use farput::gpu::{CompileError, DeviceHeap, Exported, Kernels, Platform};
use farput::{Builder, HeapKind};
use farput_backend_ipc::Ipc;

/// `base` with device heaps on `platform`, of which PEs 0 and 1 map each other's, 2 and 3 each
/// other's, and so on. The network has these capabilities.
pub fn cluster_with(
    base: &Builder,
    platform: &Arc<dyn Platform>,
    network: Capabilities,
) -> Builder {
    let pairs = Pairs { gpu: platform.clone(), owners: Mutex::default() };
    let platform = platform.clone();
    base.clone().heap(HeapKind::Device).platform(Arc::new(pairs)).transport(move |bootstrap| {
        PAIR.set(bootstrap.rank() / 2);
        Ok(Nic { network, host: Ipc::new(), device: DeviceHeap::new(platform.clone()) })
    })
}

/// The same with a network that has every atomic, and no fence.
pub fn cluster(base: &Builder, platform: &Arc<dyn Platform>) -> Builder {
    let mut network = Capabilities::SHARED_MEMORY;
    (network.fences, network.atomics_match_cpu) = (false, false);
    cluster_with(base, platform, network)
}

/// How many atomics these networks have executed. The lock also makes them run one at a time.
pub static ATOMICS: Mutex<usize> = Mutex::new(0);

/// Reaches device memory by the driver's copies. Like a real NIC's, its atomics read and then write,
/// so they are atomic beside each other and lose updates beside the GPU's.
struct Nic {
    network: Capabilities,
    host: Ipc,
    device: DeviceHeap,
}

// SAFETY: the two transports do all the work.
unsafe impl Transport for Nic {
    fn capabilities(&self) -> Capabilities {
        self.network
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(Port { host: self.host.open()?, device: self.device.open()? })
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        let part: &dyn Transport = if is_heap(segment.start) { &self.device } else { &self.host };
        // SAFETY: the caller's promise is passed on.
        unsafe { part.attach(segment, members) }
    }

    fn detach(&self, segment: &Segment) {
        self.host.detach(segment);
        self.device.detach(segment);
    }
}

fn is_heap(offset: u64) -> bool {
    Segment::window_of(offset) == 1
}

struct Port<H, D> {
    host: H,
    device: D,
}

impl<H: Endpoint, D: Endpoint> Port<H, D> {
    /// # Safety
    ///
    /// As for `Endpoint::start`, and it is no atomic.
    unsafe fn copy(&mut self, mut operation: Operation, transfer: Transfer) -> Result<Start> {
        let part: &mut dyn Endpoint =
            if is_heap(operation.offset) { &mut self.device } else { &mut self.host };
        operation.transfer = transfer;
        // SAFETY: the caller's promise is passed on.
        unsafe { part.start(&operation) }
    }

    /// # Safety
    ///
    /// As for `Endpoint::start`.
    unsafe fn atomic(&mut self, operation: Operation, atomic: Atomic) -> Result<u64> {
        let (mut count, len, mut old) = (ATOMICS.lock().unwrap(), atomic.width.bytes(), 0_u64);
        *count += 1;
        // SAFETY: each copy is complete when it returns.
        unsafe {
            self.copy(
                operation,
                Transfer::Get { destination: NonNull::from(&mut old).cast(), len },
            )?;
            if atomic.apply(old) != old {
                self.copy(operation, Transfer::Store { value: atomic.apply(old), len })?;
            }
        }
        Ok(old)
    }
}

// SAFETY: each operation is complete when `start` returns.
unsafe impl<H: Endpoint, D: Endpoint> Endpoint for Port<H, D> {
    unsafe fn start(&mut self, &operation: &Operation) -> Result<Start> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let Transfer::Atomic { atomic, result } = operation.transfer else {
                return self.copy(operation, operation.transfer);
            };
            let (value, len) = (self.atomic(operation, atomic)?, atomic.width.bytes());
            result.inspect(|&result| Transfer::Store { value, len }.execute(result));
        }
        Ok(Start::Started)
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool> {
        self.host.test(peers, ticket, level)
    }

    fn abandon(&mut self, _: Peers) -> bool {
        true
    }
}

thread_local! {
    /// The pair of the PE that is starting on this thread.
    static PAIR: Cell<usize> = const { Cell::new(0) };
}

/// A GPU that opens only the heaps of a PE's own pair.
#[derive(Debug)]
struct Pairs {
    gpu: Arc<dyn Platform>,
    /// The pair that made each export.
    owners: Mutex<HashMap<Vec<u8>, usize>>,
}

/// Implements the listed methods of `Platform` by calling those of the field `gpu`.
#[macro_export]
macro_rules! pass_on {
    ($($(@$unsafe:tt)? $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        $($unsafe)? fn $name(&self, $($argument: $type),*) -> $output {
            // SAFETY: the caller's promise is passed on.
            $($unsafe)? { self.gpu.$name($($argument),*) }
        }
    )*};
}

// SAFETY: the real platform does all the work.
unsafe impl Platform for Pairs {
    pass_on! {
        allocate_pinned(len: usize) -> Result<Region>;
        @unsafe free_pinned(region: Region) -> ();
        allocate_device(len: usize) -> Result<u64>;
        @unsafe free_device(address: u64, len: usize) -> ();
        @unsafe register(host: NonNull<u8>, len: usize) -> Result<u64>;
        @unsafe unregister(host: NonNull<u8>) -> ();
        @unsafe upload(to: u64, from: NonNull<u8>, len: usize) -> Result<()>;
        @unsafe download(to: NonNull<u8>, from: u64, len: usize) -> Result<()>;
        @unsafe close(exported: &Exported, address: u64) -> ();
    }

    fn kernels(
        self: Arc<Self>,
        source: &str,
        options: &[&str],
    ) -> Result<Box<dyn Kernels>, CompileError> {
        self.gpu.clone().kernels(source, options)
    }

    fn export(&self, address: u64) -> Result<Exported> {
        let exported = self.gpu.export(address)?;
        self.owners.lock().unwrap().insert(bytemuck::bytes_of(&exported).into(), PAIR.get());
        Ok(exported)
    }

    fn import(&self, exported: &Exported) -> Result<u64> {
        if self.owners.lock().unwrap()[bytemuck::bytes_of(exported)] == PAIR.get() {
            self.gpu.import(exported)
        } else {
            Err(Error::Unsupported { what: "another pair's heap", remedy: "use the network" })
        }
    }
}
