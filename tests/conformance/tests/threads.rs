//! The way in for a backend in another crate.

use std::ptr::NonNull;
use std::sync::RwLock;

use farput_conformance::{Suite, Threads, Verdict, check_transport};
use farput_core::*;

/// Copies within the process, but maps nothing, so that every operation reaches an endpoint.
#[derive(Default)]
struct Copying(RwLock<Vec<(Segment, Bases)>>);

/// Each member's PE, and where its memory is.
type Bases = Vec<(usize, usize)>;

// SAFETY: it maps nothing, and reaches only the segments that peers have attached.
unsafe impl Transport for Copying {
    fn capabilities(&self) -> Capabilities {
        Capabilities::SHARED_MEMORY
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(self)
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        let mine = segment.region.host.unwrap().as_ptr().expose_provenance();
        let mut all = vec![0_usize; members.size()];
        members.all_gather(&mine.to_ne_bytes(), bytemuck::cast_slice_mut(&mut all))?;
        let bases = all.into_iter().enumerate().map(|(rank, base)| (members.pe(rank), base));
        self.0.write().unwrap().push((*segment, bases.collect()));
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        self.0.write().unwrap().retain(|(attached, _)| attached != segment);
    }
}

// SAFETY: each operation is complete when `start` returns.
unsafe impl Endpoint for &Copying {
    unsafe fn start(&mut self, op: &Operation) -> Result<Start> {
        let (segments, window) = (self.0.read().unwrap(), Segment::window_of(op.offset));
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

#[test]
fn an_outside_transport_passes_with_one_call() {
    check_transport(|_, _| Ok(Copying::default()));
}

#[test]
fn a_filter_selects_cases_and_the_report_counts_unmapped_peers() {
    let report =
        Threads::new(3, |_| Ok(Copying::default())).run(&Suite::new().only([" Atomic/FLOATS"]));
    assert_eq!(
        (report.summary().as_str(), report.unmapped_peers),
        ("1 passed, 0 failed, 0 skipped", 2)
    );
}

#[test]
fn a_transport_that_cannot_start_on_one_pe_is_reported_with_its_own_error() {
    let error = Error::os("opening the device", 19);
    let report = Threads::new(3, |pe| if pe == 1 { Err(error) } else { Ok(Copying::default()) })
        .run(&Suite::new());
    assert_eq!(report.outcomes.len(), 1);
    assert_eq!(report.outcomes[0].verdict, Verdict::Failed(error.to_string()));
}
