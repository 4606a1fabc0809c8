//! The symmetric memory that this PE's kernels reach. It keeps every open device up to date as
//! heaps grow and segments come and go.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use farput_core::{Bootstrap, Error, Growth, Result, Segment};
use farput_gpu::{Atomics, DeviceHeap, EvenHeaps, GpuId, KernelSegment, PinnedPart, Platform};

/// How much of a host heap to register with GPUs once it holds `object`.
///
/// Each registration is a separate piece, and objects avoid crossing the *seam* between two pieces.
/// So spare room at the end of a piece is wasted unless later objects fit it. This leaves room for a
/// whole number of objects of the same size, and for at most 1/64 of what is in use.
fn host_end_for(object: Range<u64>) -> u64 {
    let (len, spare) = ((object.end - object.start).max(1).next_multiple_of(64), object.end / 64);
    (object.end + spare / len * len).next_multiple_of(4096)
}

/// A device's table of segments, and its record of the failures that the host has acknowledged.
pub(crate) trait SegmentTable: Send + Sync {
    fn set(&self, segment: &KernelSegment) -> Result<()>;
    fn remove(&self, offset: u64) -> Result<()>;
    fn acknowledge(&self);
}

/// A heap or an added segment.
pub(crate) struct Area {
    segment: Segment,
    /// The most bytes that objects can ever take, and how many of those kernels may reach now.
    size: u64,
    in_use: u64,
    /// Where this process has each PE's part of host memory mapped.
    mapped: BTreeMap<usize, NonNull<u8>>,
    even: Option<Arc<EvenHeaps>>,
    /// Whether it is in the devices' tables. Unregistering host memory waits for running kernels, so
    /// an added host segment is not registered until the program asks for its device address.
    is_published: bool,
    /// The parts of host memory that are registered, by GPU and PE.
    pinned: Vec<(GpuId, BTreeMap<usize, PinnedPart>)>,
}

// SAFETY: the addresses are only given to platforms, which any thread may call.
unsafe impl Send for Area {}

impl Area {
    /// A segment, all of which is in use. `mapped` has this process's address for each part.
    pub fn segment(segment: Segment, mapped: impl Iterator<Item = (usize, NonNull<u8>)>) -> Self {
        let (size, is_published) = (segment.region.len as u64, segment.region.host.is_none());
        let (mapped, pinned) = (mapped.collect(), Vec::new());
        Self { segment, size, in_use: size, mapped, even: None, is_published, pinned }
    }

    /// Turns it into a heap whose objects lie in the first `size` bytes.
    pub fn into_heap(self, size: usize, even: Option<&Arc<EvenHeaps>>) -> Self {
        let in_use = match even {
            Some(heaps) => heaps.mapped() as u64,
            None if self.segment.region.host.is_some() => 0,
            None => u64::MAX,
        };
        let (size, even) = (size as u64, even.cloned());
        Self { size, in_use: in_use.min(size), even, is_published: true, ..self }
    }

    fn holds(&self, offset: u64) -> bool {
        self.segment.windows().contains(&Segment::window_of(offset))
    }

    /// Registers the parts of `pes` with a GPU, and returns its address for each.
    fn pin(
        &mut self,
        platform: &Arc<dyn Platform>,
        pes: impl Fn(usize) -> bool,
    ) -> Result<BTreeMap<usize, u64>> {
        let gpu = platform.id()?;
        let nth = self.pinned.iter().position(|(id, _)| *id == gpu).unwrap_or_else(|| {
            self.pinned.push((gpu, BTreeMap::new()));
            self.pinned.len() - 1
        });
        let (parts, len) = (&mut self.pinned[nth].1, self.segment.region.len);
        // The library's own words, which follow the heap's objects, are registered from the start.
        let tail = if self.in_use < self.size { self.size as usize } else { 0 };
        let mut addresses = BTreeMap::new();
        for (&pe, &host) in self.mapped.iter().filter(|&(&pe, _)| pes(pe)) {
            // Only a main heap is longer than its size, and only that returns freed pages.
            if self.size < len as u64 {
                // SAFETY: it is that PE's mapped heap, whose reserve ends with the guard.
                unsafe { farput_backend_ipc::keep_pages(host, len) }?;
            }
            let part = match parts.entry(pe) {
                Entry::Occupied(known) => known.into_mut(),
                // SAFETY: an area is removed before its segment is detached, and by then its kernels
                // have ended.
                place => place.or_insert(unsafe { PinnedPart::new(platform, host, tail, len) }?),
            };
            part.extend(self.in_use as usize)?;
            addresses.insert(pe, part.address());
        }
        Ok(addresses)
    }
}

/// An open device.
struct Subscriber {
    table: Arc<dyn SegmentTable>,
    platform: Arc<dyn Platform>,
    direct: bool,
}

#[derive(Default)]
struct State {
    /// The first is the main heap.
    areas: Vec<Area>,
    subscribers: Vec<Subscriber>,
}

pub(crate) struct KernelMemory {
    pe: usize,
    size: usize,
    device_heap: DeviceHeap,
    state: Mutex<State>,
}

/// Keeps a device's table up to date until it is dropped.
pub(crate) struct Subscription(Arc<KernelMemory>, Arc<dyn SegmentTable>);

impl KernelMemory {
    pub fn new(pe: usize, size: usize, device_heap: &DeviceHeap) -> Arc<Self> {
        Arc::new(Self { pe, size, device_heap: device_heap.clone(), state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds an attached segment. Even after an error it must be [removed](Self::remove).
    pub fn add(&self, area: Area) -> Result<()> {
        let State { areas, subscribers } = &mut *self.state();
        areas.push(area);
        self.publish(areas.last_mut().expect("it has just been added"), subscribers)
    }

    /// Forgets the segment that begins at `start`, before it is detached.
    pub fn remove(&self, start: u64) {
        let mut state = self.state();
        // An error means that the GPU has failed, and no kernel will read the table again.
        state.subscribers.iter().for_each(|device| device.table.remove(start).unwrap_or(()));
        let gone = state.areas.extract_if(.., |area| area.segment.start == start).next();
        drop(state);
        drop(gone);
    }

    /// Unregisters all memory. Call it before the world is dropped.
    pub fn clear(&self) {
        self.state().areas.clear();
    }

    /// Lets a GPU reach the main heap, and if `direct` this machine's other host heaps too.
    pub fn main_heap(&self, platform: &Arc<dyn Platform>, direct: bool) -> Result<KernelSegment> {
        let rule = "a device must be on the kind of platform whose memory the heap is";
        self.describe(&mut self.state().areas[0], platform, direct)?.ok_or(Error::Invalid { rule })
    }

    /// Tells `table` of all segments, now and as they change.
    pub fn subscribe(
        self: &Arc<Self>,
        table: Arc<dyn SegmentTable>,
        platform: &Arc<dyn Platform>,
        direct: bool,
    ) -> Result<Subscription> {
        let State { areas, subscribers } = &mut *self.state();
        let new = [Subscriber { table: table.clone(), platform: platform.clone(), direct }];
        areas.iter_mut().try_for_each(|area| self.publish(area, &new))?;
        subscribers.extend(new);
        table.acknowledge();
        Ok(Subscription(self.clone(), table))
    }

    /// Tells every device's kernels what the host has acknowledged.
    pub fn pass_on_acknowledgements(&self) {
        self.state().subscribers.iter().for_each(|device| device.table.acknowledge());
    }

    /// Adds the segment that holds `offset` to every device's table, unless it is there already.
    pub fn publish_segment_at(&self, offset: u64) -> Result<()> {
        let State { areas, subscribers } = &mut *self.state();
        let unpublished = areas.iter_mut().find(|area| area.holds(offset) && !area.is_published);
        let Some(area) = unpublished else { return Ok(()) };
        area.is_published = true;
        self.publish(area, subscribers).inspect_err(|_| area.is_published = false)
    }

    /// Where this PE's GPU reaches `offset` of device memory on `pe`, if it has mapped that.
    pub fn device_address(&self, offset: u64, pe: usize) -> Result<Option<u64>> {
        let segment = self.state().areas.iter().find(|area| area.holds(offset)).map(|a| a.segment);
        let on_device = segment.filter(|segment| segment.region.host.is_none());
        let Segment { start, region, .. } = on_device.ok_or(Error::Unsupported {
            what: "a device address outside device memory",
            remedy: "set FARPUT_HEAP=device, or for host memory use Device::address",
        })?;
        let mapped = || self.device_heap.peers(start)?.addresses.get(pe).copied();
        let part = if pe == self.pe { region.device } else { mapped() };
        Ok(part.filter(|&part| part != 0).map(|part| part + (offset - start)))
    }

    /// Registers `pe`'s part of the added host segment that holds `offset`, until that segment is
    /// removed, and returns the GPU's address for the part.
    pub fn pin(&self, offset: u64, pe: usize, platform: &Arc<dyn Platform>) -> Result<u64> {
        let mut state = self.state();
        let area = state.areas.iter_mut().find(|area| area.holds(offset));
        let parts = area.map(|area| area.pin(platform, |other| other == pe)).transpose()?;
        parts.and_then(|parts| parts.get(&pe).copied()).ok_or(Error::PeerFailed { pe })
    }

    fn publish(&self, area: &mut Area, devices: &[Subscriber]) -> Result<()> {
        let is_published = area.is_published;
        for Subscriber { table, platform, direct } in devices.iter().filter(|_| is_published) {
            self.describe(area, platform, *direct)?.map_or(Ok(()), |found| table.set(&found))?;
        }
        Ok(())
    }

    /// The entry for `area` in the table of a device on `platform`. There is none if the area is
    /// device memory of another kind of platform.
    fn describe(
        &self,
        area: &mut Area,
        platform: &Arc<dyn Platform>,
        direct: bool,
    ) -> Result<Option<KernelSegment>> {
        let (Segment { start, region, .. }, mut peers) = (area.segment, vec![0; self.size]);
        let (address, atomics) = if region.host.is_some() {
            let parts = area.pin(platform, |pe| direct || pe == self.pe)?;
            parts.iter().filter(|_| direct).for_each(|(&pe, &address)| peers[pe] = address);
            (parts[&self.pe], Atomics::Transport)
        } else {
            let Some(own) = region.device.filter(|&own| platform.owns(own)) else {
                return Ok(None);
            };
            let mapped = self.device_heap.peers(start);
            mapped.iter().for_each(|m| peers[..m.addresses.len()].copy_from_slice(&m.addresses));
            let atomics = match mapped.filter(|_| !self.device_heap.is_nearby()) {
                None => Atomics::Transport,
                Some(mapped) if mapped.has_atomics => Atomics::Gpu,
                Some(_) => Atomics::Missing,
            };
            (own, atomics)
        };
        let (len, on_host) = (area.in_use, region.host.is_some());
        Ok(Some(KernelSegment { offset: start, len, address, peers, on_host, atomics }))
    }
}

impl Growth for KernelMemory {
    fn grow(&self, heap: &Segment, object: Range<u64>, members: &mut dyn Bootstrap) -> Result<u64> {
        let is_it = |area: &Area| area.segment == *heap;
        let even = self.state().areas.iter().find(|area| is_it(area)).and_then(|a| a.even.clone());
        let end = match even {
            // This waits for other PEs, so the lock is not held.
            Some(heaps) => {
                heaps.grow(object.end as usize, members).map(|()| heaps.mapped() as u64)?
            }
            None if heap.region.host.is_some() => host_end_for(object),
            None => u64::MAX,
        };
        let State { areas, subscribers } = &mut *self.state();
        let area = areas.iter_mut().find(|area| is_it(area)).expect("a heap is added at once");
        let end = end.min(area.size);
        // Kernels that were built against NVSHMEM have no table and so no subscription. That is why
        // every registration is extended here, and not only by `publish`.
        let mut parts = area.pinned.iter_mut().flat_map(|(_, parts)| parts.values_mut());
        parts.try_for_each(|part| part.extend(end as usize))?;
        area.in_use = area.in_use.max(end);
        self.publish(area, subscribers).map(|()| end)
    }

    fn seam(&self, heap: &Segment, object: Range<u64>) -> Option<u64> {
        let state = self.state();
        let area = state.areas.iter().find(|area| area.segment == *heap)?;
        let own = area.pinned.iter().filter_map(|(_, parts)| parts.get(&self.pe));
        let seam = own.filter_map(|part| part.seam_after(object.start as usize)).min()? as u64;
        (seam < object.end).then_some(seam)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.0.state().subscribers.retain(|device| !Arc::ptr_eq(&device.table, &self.1));
    }
}

impl std::fmt::Debug for Subscription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Subscription")
    }
}
