//! The smallest working transport, as a model for new ones and as a base for tests.

use std::ptr::NonNull;
use std::sync::RwLock;

use farput_core::*;

/// Copies within the process, but maps nothing, so that every operation reaches an endpoint.
pub struct Copying {
    /// What it claims to be able to do.
    pub capabilities: Capabilities,
    /// Sees each operation first, and may refuse it.
    pub inspect: Box<Inspect>,
    segments: RwLock<Vec<(Segment, Bases)>>,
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

/// Each member's PE, and where its memory is.
type Bases = Vec<(usize, usize)>;

// SAFETY: it maps nothing, and reaches only the segments that peers have attached.
unsafe impl Transport for Copying {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(self)
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        let mine = segment.region.host.unwrap().as_ptr().expose_provenance();
        let mut all = vec![0_usize; members.size()];
        members.all_gather(&mine.to_ne_bytes(), bytemuck::cast_slice_mut(&mut all))?;
        let bases = all.into_iter().enumerate().map(|(rank, base)| (members.pe(rank), base));
        self.segments.write().unwrap().push((*segment, bases.collect()));
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        self.segments.write().unwrap().retain(|(attached, _)| attached != segment);
    }
}

// SAFETY: each operation is complete when `start` returns.
unsafe impl Endpoint for &Copying {
    unsafe fn start(&mut self, op: &Operation) -> Result<Start> {
        (self.inspect)(op)?;
        let (segments, window) = (self.segments.read().unwrap(), Segment::window_of(op.offset));
        let (segment, bases) =
            segments.iter().find(|(s, _)| s.windows().contains(&window)).unwrap();
        let base = bases.iter().find(|(pe, _)| *pe == op.pe).unwrap().1;
        let target =
            std::ptr::with_exposed_provenance_mut(base + (op.offset - segment.start) as usize);
        // SAFETY: the core has checked the operation, and peers' memory stays until all are done.
        unsafe { op.transfer.execute(NonNull::new(target).unwrap()) };
        Ok(Start::Started)
    }

    fn test(&mut self, _: Peers, _: Ticket, _: Completion) -> Result<bool> {
        Ok(true)
    }

    fn abandon(&mut self, _: Peers) -> bool {
        true
    }
}
