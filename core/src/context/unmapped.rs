//! Symmetric memory that this PE's own CPU cannot address: a GPU's.

use core::ptr::NonNull;

use super::Context;
use super::loan::Loan;
use super::task::Task;
use crate::error::USE_HOST_HEAP;
use crate::link::Work;
use crate::world::by_mail;
use crate::{CallKind, Completion, Error, Peers, Result, Traffic, Transfer, Width, World};

/// A PE and an offset.
type Place = (usize, u64);

/// The stack that a host call copies through, where the transport cannot copy by itself.
const BOUNCE_BYTES: usize = 32 << 10;

fn overlap((from_pe, from): Place, (to_pe, to): Place, len: usize) -> bool {
    from_pe == to_pe && from.abs_diff(to) < len as u64
}

impl Context<'_> {
    /// Has the transport copy between two unmapped places, and says whether it could.
    pub(crate) fn copy_by_transport(&self, from: Place, to: Place, len: usize) -> Result<bool> {
        let locate = |(pe, offset): Place| self.world.locate(pe, offset, len as u64);
        if locate(from)?.or(locate(to)?).is_some() || overlap(from, to, len) {
            return Ok(false);
        }
        let transport = self.world.transports().main;
        // SAFETY: both ranges were just checked.
        Ok(len == 0 || unsafe { transport.copy_unmapped(from, to, len, self.timeout) }?)
    }
}

impl World<'_> {
    /// Refuses an atomic that only the target's CPU could execute, on a word that no CPU reaches.
    pub(crate) fn check_emulable(&self, offset: u64, width: Width) -> Result<()> {
        if by_mail(&self.capabilities, width) && self.routes.mapped(self.pe, offset, 0).is_none() {
            return Err(Error::Unsupported {
                what: "an atomic on device memory, of a width that the network lacks,",
                remedy: USE_HOST_HEAP,
            });
        }
        Ok(())
    }
}

impl Task<'_> {
    /// Copies between two places, where this PE's side is not mapped. The source is then free.
    ///
    /// # Safety
    ///
    /// `bounce` is `most` bytes that nothing else uses. They stay valid until this context's
    /// operations are locally complete, even if this fails.
    pub(crate) async unsafe fn copy_unmapped(
        &self,
        from: Place,
        to: Place,
        len: usize,
        (bounce, most): (NonNull<u8>, usize),
    ) -> Result<()> {
        // The transport's copy knows nothing of this context's fences.
        self.flush(Peers::One(to.0), Completion::Remote).await?;
        if self.context.copy_by_transport(from, to, len)? {
            let is_get = from.0 != self.context.pe();
            let (pe, bytes) = (if is_get { from.0 } else { to.0 }, len as u64);
            self.count_traffic(Traffic::by_transport(pe, 1, bytes, is_get));
            return Ok(());
        }
        let (pieces, backwards) = (len.div_ceil(most), overlap(from, to, len) && to.1 > from.1);
        for nth in 0..pieces {
            let done = most * if backwards { pieces - 1 - nth } else { nth };
            let len = most.min(len - done);
            let get = Transfer::Get { destination: bounce, len };
            for ((pe, offset), transfer) in
                [(from, get), (to, Transfer::Put { source: bounce, len })]
            {
                // SAFETY: the caller vouches for the buffer.
                unsafe { self.start(Work::new(pe, offset + done as u64, transfer), false) }.await?;
                self.flush(Peers::One(pe), Completion::Local).await?;
            }
        }
        // Whoever gets into its own memory expects to find the data there.
        if to.0 == self.context.pe() {
            self.flush(Peers::One(to.0), Completion::Remote).await?;
        }
        Ok(())
    }
}

impl Context<'_> {
    /// [`Task::copy_unmapped`], blocking.
    #[cold]
    #[inline(never)]
    pub(super) fn copy_unmapped(&self, from: Place, to: Place, len: usize) -> Result<()> {
        self.admit(&Work::new(to.0, to.1, Transfer::Put { source: NonNull::dangling(), len }))?;
        let mut buffer = [0_u8; BOUNCE_BYTES];
        let bounce = (NonNull::from(&mut buffer).cast(), BOUNCE_BYTES);
        let addresses = bounce.0.addr().get()..bounce.0.addr().get() + BOUNCE_BYTES;
        let loan = Loan::new(*self, Peers::All, Some(addresses));
        // SAFETY: the buffer is lent for as long as operations use it.
        loan.block(async |task| unsafe {
            task.begin(if from.0 == self.pe() { CallKind::Put } else { CallKind::Get });
            task.copy_unmapped(from, to, len, bounce).await
        })
    }
}
