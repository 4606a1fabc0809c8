//! The smallest working transport, as a model for new ones and as a base for tests.

use std::sync::{Arc, RwLock};

use farput_core::*;

/// Copies within the process, but maps nothing, so that every operation reaches an endpoint.
pub struct Copying {
    /// What it claims to be able to do.
    pub capabilities: Capabilities,
    /// Sees each operation first, and may refuse it.
    pub inspect: Box<Inspect>,
    segments: RwLock<Vec<Attached>>,
}

type Inspect = dyn Fn(&Operation) -> Result<()> + Send + Sync;

impl std::fmt::Debug for Copying {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Copying").field("capabilities", &self.capabilities).finish_non_exhaustive()
    }
}

impl Default for Copying {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::SHARED_MEMORY,
            inspect: Box::new(|_| Ok(())),
            segments: RwLock::default(),
        }
    }
}

/// A PE's part of a segment, until that PE detaches it. Peers hold the lock while they copy.
type Part = RwLock<Option<Region>>;

struct Attached {
    segment: Segment,
    mine: Arc<Part>,
    /// Each member's PE and part.
    members: Vec<(usize, Arc<Part>)>,
}

impl Drop for Attached {
    fn drop(&mut self) {
        *self.mine.write().unwrap() = None;
    }
}

// SAFETY: it maps nothing, and reaches only the segments that peers have attached.
unsafe impl Transport for Copying {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(self)
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        let mine = Arc::new(RwLock::new(Some(segment.region)));
        // The count that this leaks keeps the address valid, even if this PE then fails.
        let address = Arc::into_raw(mine.clone()).expose_provenance();
        let mut all = vec![0_usize; members.size()];
        members.all_gather(&address.to_ne_bytes(), bytemuck::cast_slice_mut(&mut all))?;
        let member = |(rank, address)| {
            let part = std::ptr::with_exposed_provenance::<Part>(address);
            // SAFETY: it is a live `Arc` of this process, and the new one gets a count of its own.
            unsafe {
                Arc::increment_strong_count(part);
                (members.pe(rank), Arc::from_raw(part))
            }
        };
        let members = all.into_iter().enumerate().map(member).collect();
        self.segments.write().unwrap().push(Attached { segment: *segment, mine, members });
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        self.segments.write().unwrap().retain(|attached| attached.segment != *segment);
    }
}

// SAFETY: each operation is complete when `start` returns.
unsafe impl Endpoint for &Copying {
    unsafe fn start(&mut self, op: &Operation) -> Result<Start> {
        (self.inspect)(op)?;
        let (segments, window) = (self.segments.read().unwrap(), Segment::window_of(op.offset));
        let Attached { segment, members, .. } =
            segments.iter().find(|it| it.segment.windows().contains(&window)).unwrap();
        let part = members.iter().find(|(pe, _)| *pe == op.pe).unwrap().1.read().unwrap();
        let base = part.ok_or(Error::PeerFailed { pe: op.pe })?.host.unwrap();
        // SAFETY: the core has checked the operation, and the lock keeps the segment attached.
        unsafe { op.transfer.execute(base.add((op.offset - segment.start) as usize)) };
        Ok(Start::Started)
    }

    fn test(&mut self, _: Peers, _: Ticket, _: Completion) -> Result<bool> {
        Ok(true)
    }

    fn abandon(&mut self, _: Peers) -> bool {
        true
    }
}
