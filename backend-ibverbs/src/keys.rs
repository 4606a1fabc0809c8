//! Registered memory: the keys to peers' segments and to this PE's buffers, and the limit on it.

use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use farput_core::{Error, Region, Result, Segment};
use rustix::io::Errno;
use rustix::mm::{self, Advice};
use rustix::process::{Resource, getrlimit};

use crate::lock;
use crate::nic::{Keys, Memory, Nic};
use crate::options::DeviceMemory;

/// The remote address and key of a work request.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Target {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

/// Where one segment lies on each of its members, with the keys to it.
#[derive(Debug)]
pub(crate) struct SegmentKeys {
    pub(crate) start: u64,
    pub(crate) on_device: bool,
    /// Each member's first byte, by PE.
    pub(crate) members: Vec<Option<Target>>,
}

/// Host memory that the NIC can use in place.
#[derive(Clone, Copy, Debug)]
struct Buffer {
    address: u64,
    len: usize,
    key: u32,
}

/// An endpoint's own copy of the keys, so that an operation takes no lock to find them.
#[derive(Clone, Debug, Default)]
pub(crate) struct KeyTable {
    version: u64,
    windows: [Option<Arc<SegmentKeys>>; Segment::WINDOWS],
    buffers: Vec<Buffer>,
}

impl KeyTable {
    #[inline]
    pub(crate) fn window(&self, offset: u64) -> Option<&SegmentKeys> {
        self.windows.get(Segment::window_of(offset))?.as_deref()
    }

    #[inline]
    pub(crate) fn target(&self, pe: usize, offset: u64) -> Option<Target> {
        let window = self.window(offset)?;
        let first = (*window.members.get(pe)?)?;
        Some(Target { address: first.address + (offset - window.start), ..first })
    }

    /// The key of a registration that holds all of a buffer.
    pub(crate) fn local_key(&self, buffer: NonNull<u8>, len: usize) -> Option<u32> {
        let holds = |known: &&Buffer| {
            let skipped = address_of(buffer).checked_sub(known.address);
            skipped.is_some_and(|skipped| skipped + len as u64 <= known.len as u64)
        };
        self.buffers.iter().find(holds).map(|known| known.key)
    }
}

pub(crate) fn address_of(buffer: NonNull<u8>) -> u64 {
    buffer.as_ptr().expose_provenance() as u64
}

/// Names a registration in a [`Registry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Name {
    Segment { start: u64 },
    Buffer { key: u32 },
}

#[derive(Default)]
struct Entries {
    table: KeyTable,
    registered: Vec<(Name, Keys)>,
}

/// All that is registered after start-up.
pub(crate) struct Registry {
    entries: Mutex<Entries>,
    /// The table's version. Whoever starts an operation on a segment has synchronised with its
    /// attachment, and the table itself is read under the lock, so this orders nothing.
    version: AtomicU64,
    /// The bytes that the queue sets lock, and those that the caller expects to attach.
    planned: (usize, usize),
}

impl Registry {
    pub(crate) fn new(queue_sets: usize, expected: usize) -> Self {
        Self {
            entries: Mutex::default(),
            version: AtomicU64::new(0),
            planned: (queue_sets, expected),
        }
    }

    #[inline]
    pub(crate) fn is_current(&self, copy: &KeyTable) -> bool {
        copy.version == self.version.load(Ordering::Relaxed)
    }

    pub(crate) fn refresh(&self, copy: &mut KeyTable) {
        if !self.is_current(copy) {
            copy.clone_from(&lock(&self.entries).table);
        }
    }

    fn change(&self, change: impl FnOnce(&mut Entries)) {
        let mut entries = lock(&self.entries);
        change(&mut entries);
        entries.table.version += 1;
        self.version.store(entries.table.version, Ordering::Relaxed);
    }

    /// Registers a region, and returns the address by which the NIC knows it.
    ///
    /// # Safety
    ///
    /// As for [`Nic::register`].
    pub(crate) unsafe fn register(
        &self,
        nic: &dyn Nic,
        region: &Region,
        remote: bool,
        gpu: Option<&dyn DeviceMemory>,
    ) -> Result<(u64, Keys)> {
        let address = region.host.map(address_of).or(region.device).unwrap_or(0);
        let memory = Memory { address, len: region.len, dma_buf: None, remote };
        // SAFETY: the caller's promise is passed on.
        let register = |memory: Memory<'_>| unsafe { nic.register(memory) };
        let keys = if region.host.is_some() {
            register(memory)
                .inspect(|_| share_with_children(region))
                .map_err(|error| self.explain(error, region.len))
        } else {
            let by_dma_buf = gpu.and_then(|gpu| gpu.export(region)).and_then(|(file, offset)| {
                let keys = register(Memory { dma_buf: Some((file.as_fd(), offset)), ..memory });
                keys.inspect_err(|error| log::info!("trying peer memory, since {error}")).ok()
            });
            by_dma_buf.map_or_else(|| register(memory), Ok).map_err(|error| {
                log::warn!("registering device memory: {error}");
                Error::Unsupported {
                    what: "device memory that the NIC reaches neither by dma-buf nor as peer memory",
                    remedy: "load the GPU driver's peer-memory module, or set FARPUT_HEAP=host",
                }
            })
        };
        Ok((address, keys?))
    }

    /// Turns the system's refusal to lock `more` bytes into an error that gives the limit.
    pub(crate) fn explain(&self, error: Error, more: usize) -> Error {
        let held: usize = lock(&self.entries).table.buffers.iter().map(|buffer| buffer.len).sum();
        let (queue_sets, expected) = self.planned;
        explain_memlock(
            error,
            queue_sets + expected.max(held + more),
            getrlimit(Resource::Memlock).current,
        )
    }

    /// The local key of the segment at offset `start`, in host or device memory.
    pub(crate) fn segment_key(&self, start: u64) -> Option<u32> {
        let entries = lock(&self.entries);
        let found = entries.registered.iter().find(|(name, _)| *name == Name::Segment { start });
        found.map(|(_, keys)| keys.local)
    }

    pub(crate) fn insert(
        &self,
        name: Name,
        region: &Region,
        keys: Keys,
        window: Option<SegmentKeys>,
    ) {
        self.change(|Entries { table, registered }| {
            let buffer =
                |host| Buffer { address: address_of(host), len: region.len, key: keys.local };
            table.buffers.extend(region.host.map(buffer));
            if let Some(window) = window {
                let windows = Segment::new(Segment::window_of(window.start), *region).windows();
                table.windows[windows].fill(Some(Arc::new(window)));
            }
            registered.push((name, keys));
        });
    }

    pub(crate) fn remove(&self, name: Name) {
        self.change(|Entries { table, registered }| {
            for window in &mut table.windows {
                window.take_if(|window| name == Name::Segment { start: window.start });
            }
            for (_, keys) in registered.extract_if(.., |(known, _)| *known == name) {
                table.buffers.retain(|buffer| buffer.key != keys.local);
            }
        });
    }
}

/// On kernels without copy-on-fork, libibverbs hides registered pages from forked children, so that
/// copy-on-write cannot move the parent to pages that the NIC does not know. A shared file's pages
/// are never copied, and may hold the program's static data, without which a child would crash before
/// it could `exec`.
fn share_with_children(region: &Region) {
    let (Some(host), Some(_)) = (region.host, region.descriptor) else { return };
    let within = host.addr().get() % rustix::param::page_size();
    let first = host.as_ptr().wrapping_sub(within).cast();
    // SAFETY: the pages are mapped, and this changes only what a child inherits.
    if let Err(error) = unsafe { mm::madvise(first, within + region.len, Advice::LinuxDoFork) } {
        log::warn!("a forked child may lack symmetric memory: {error}");
    }
}

pub(crate) fn explain_memlock(error: Error, need: usize, limit: Option<u64>) -> Error {
    let refusals = [Errno::NOMEM, Errno::PERM].map(Errno::raw_os_error);
    match (error, limit) {
        (Error::System { code, .. }, Some(limit))
            if refusals.contains(&code) && need as u64 > limit =>
        {
            Error::Limit {
                what: "bytes of locked memory",
                need: need as u64,
                limit,
                remedy: "run `ulimit -l unlimited` where the PEs start (raise memlock in \
                    /etc/security/limits.conf, LimitMEMLOCK for a service, or --ulimit memlock=-1 \
                    for a container), or lower FARPUT_HEAP_SIZE",
            }
        }
        _ => error,
    }
}
