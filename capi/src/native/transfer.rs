//! Puts and gets.

use std::ffi::c_int;
use std::ptr::NonNull;

use farput::farput_core::{Signal, Transfer};
use farput::gpu::is_gpu_memory;
use farput::{Context, Job, Slice};

use super::arguments::{given, natural, signal_op};
use super::context::ContextHandle;
use super::error::{Result, Status, call};
use crate::Handle;

/// What tells the calls apart.
#[derive(Clone, Copy)]
struct Kind {
    is_put: bool,
    /// Whether it returns only once its local side is free.
    blocks: bool,
}

/// # Safety
///
/// The local side is valid for as long as the header says, and the signal is a variable's.
#[inline]
unsafe fn transfer(
    ContextHandle { context, heap, job, .. }: &ContextHandle,
    Kind { is_put, blocks }: Kind,
    (to, from, len): (*const u8, *const u8, usize),
    signal: Option<Signal>,
    pe: c_int,
) -> Result<()> {
    let (to, from) = ((to, "to"), (from, "from"));
    let ((remote, remote_name), (local, name)) = if is_put { (to, from) } else { (from, to) };
    let (remote, pe) = (heap.slice(remote, len, remote_name)?, natural(pe, "pe")?);
    let is_on_heap = heap.is_on_device(local);
    let (buffer, len) = if is_on_heap || is_gpu_memory(local.addr() as u64, len) {
        // The CPU cannot reach it, so it is copied here and now, and only the signal is left.
        if !is_on_heap {
            // SAFETY: the caller's promise is passed on.
            unsafe { through_host(job, *context, is_put, remote, local.addr() as u64, pe) }?;
        } else if is_put {
            context.put_from(remote, heap.slice(local, len, name)?, pe)?;
        } else {
            context.get_into(heap.slice(local, len, name)?, remote, pe)?;
        }
        if signal.is_none() {
            return Ok(());
        }
        context.fence()?;
        (NonNull::dangling(), 0)
    } else {
        let unused = (len == 0).then(NonNull::dangling);
        (given(unused.or(NonNull::new(local.cast_mut())), name)?, len)
    };
    let transfer = match is_put {
        true => Transfer::Put { source: buffer, len },
        false => Transfer::Get { destination: buffer, len },
    };
    // SAFETY: the caller's promise is passed on.
    Ok(unsafe {
        match blocks {
            true => context.transfer(pe, remote.offset(), transfer, signal),
            false => context.start_transfer(pe, remote.offset(), transfer, signal),
        }
    }?)
}

/// A put or get whose local side is GPU memory outside the heap, in pieces through host memory.
///
/// # Safety
///
/// `local` is as long as `remote`.
#[cold]
unsafe fn through_host(
    job: &Job,
    context: Context<'_>,
    is_put: bool,
    remote: Slice<'_, u8>,
    local: u64,
    pe: usize,
) -> Result<()> {
    const PIECE: usize = 16 << 20;
    let (gpu, mut buffer) = (job.gpu()?, vec![0; remote.len().min(PIECE)]);
    for done in (0..remote.len()).step_by(PIECE) {
        let (remote, local) = (remote.slice(done..)?, local + done as u64);
        let len = remote.len().min(PIECE);
        let piece = &mut buffer[..len];
        // SAFETY: both sides have `len` bytes.
        unsafe {
            if is_put {
                gpu.download(NonNull::from(&mut *piece).cast(), local, len)?;
                context.put(remote, piece, pe)?;
            } else {
                context.get(piece, remote, pe)?;
                gpu.upload(local, NonNull::from(piece).cast(), len)?;
            }
        }
    }
    Ok(())
}

macro_rules! transfers {
    ($($name:ident: $kind:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            context: Handle<ContextHandle>,
            to: *const u8,
            from: *const u8,
            bytes: usize,
            pe: c_int,
        ) -> Status {
            // SAFETY: the header asks that of the caller.
            call(stringify!($name), || unsafe {
                transfer(given(context, "context")?, $kind, (to, from, bytes), None, pe)
            })
        }
    )*};
}

const PUT: Kind = Kind { is_put: true, blocks: true };

transfers! {
    farput_put: PUT;
    farput_get: Kind { is_put: false, blocks: true };
    farput_put_nbi: Kind { is_put: true, blocks: false };
    farput_get_nbi: Kind { is_put: false, blocks: false };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_put_signal(
    context: Handle<ContextHandle>,
    to: *const u8,
    from: *const u8,
    bytes: usize,
    signal: *const u64,
    op: c_int,
    value: u64,
    pe: c_int,
) -> Status {
    call("farput_put_signal", || {
        let handle = given(context, "context")?;
        let offset = handle.heap.slice(signal, 1, "signal")?.offset();
        let op = signal_op(op)?;
        // SAFETY: the header asks that of the caller, and a slice is aligned.
        unsafe { transfer(handle, PUT, (to, from, bytes), Some(Signal { offset, op, value }), pe) }
    })
}
