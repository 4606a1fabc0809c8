//! Owned libfabric objects, whose methods are plain libfabric calls.
//!
//! The transport is built on them, and a benchmark can use them as its baseline. The domain is opened
//! with `FI_THREAD_DOMAIN`, so it and all that is opened from it must be used by one thread at a time.
//! That is why none of these types is `Send` or `Sync`.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::rc::Rc;

use farput_core::{Error, Region, Result};
use farput_os::error::cannot_start;
use libc::iovec;

use crate::library::contained;
use crate::sys::*;
use crate::{Gpu, Provider};

/// Every operation gives a completion, and only once its effect is visible at the target.
const FLAGS: u64 = FI_COMPLETION | FI_DELIVERY_COMPLETE;

/// The most completions that one call of [`Endpoint::poll`] reports.
const BATCH: usize = 32;

/// An endpoint's address, padded with zeros.
pub type Name = [u8; 104];

/// The error for one of libfabric's codes, of which the low ones are the system's.
pub(crate) fn error(what: &'static str, code: c_int) -> Error {
    match code {
        ..FI_ERRNO_OFFSET => Error::os(what, code),
        _ => Error::System { what, source_name: "libfabric", code },
    }
}

fn check(what: &'static str, status: c_int) -> Result<()> {
    if status < 0 { Err(error(what, -status)) } else { Ok(()) }
}

/// Whether an operation was accepted. If not, the provider's queue is full or it is still connecting.
#[inline]
fn accepted(what: &'static str, status: isize) -> Result<bool> {
    match -status as c_int {
        0 => Ok(true),
        FI_EAGAIN => Ok(false),
        code => Err(error(what, code)),
    }
}

/// An object that begins with a `fid`, and is closed when this is dropped.
#[derive(Debug)]
struct Handle<T>(*mut T);

impl<T> Handle<T> {
    fn open(what: &'static str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(what, open(&mut object)).map(|()| Self(object))
    }

    fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    fn bind<U>(&self, what: &'static str, other: &Handle<U>, flags: u64) -> Result<()> {
        // SAFETY: both objects are open.
        check(what, unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) })
    }

    fn enable(&self, what: &'static str) -> Result<()> {
        // SAFETY: the object is open, and this command takes no argument.
        check(what, unsafe {
            ((*(*self.fid()).ops).control)(self.fid(), FI_ENABLE, ptr::null_mut())
        })
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        if let Err(error) = check("fi_close", unsafe { ((*(*self.fid()).ops).close)(self.fid()) }) {
            log::debug!("{error}");
        }
    }
}

/// A provider's fabric and domain.
#[derive(Debug)]
pub struct Domain {
    domain: Handle<fid_domain>,
    _fabric: Handle<fid_fabric>,
    provider: Provider,
}

impl Domain {
    /// Opens them.
    pub fn open(provider: Provider) -> Result<Rc<Self>> {
        let (info, none) = (provider.as_ptr(), ptr::null_mut());
        // SAFETY: the record is one that this library has offered, and the fabric is open.
        contained(|| unsafe {
            let open = provider.library.fabric;
            let fabric = Handle::open("fi_fabric", |out| open((*info).fabric_attr, out, none))?;
            let open = (*(*fabric.0).ops).domain;
            let domain = Handle::open("fi_domain", |out| open(fabric.0, info, out, none))?;
            Ok(Rc::new(Self { domain, _fabric: fabric, provider }))
        })
    }

    /// What it was opened from.
    pub fn provider(&self) -> &Provider {
        &self.provider
    }

    /// Whether it executes the atomic `op` on `datatype`, in the form that `flags` names.
    pub(crate) fn has_atomic(&self, datatype: c_int, op: c_int, flags: u64) -> bool {
        let mut attr = fi_atomic_attr { count: 0, size: 0 };
        // SAFETY: the domain is open, and every provider with atomics has this entry in its table.
        self.provider.has(FI_ATOMIC)
            && unsafe { (*(*self.domain.0).ops).query_atomic }.is_some_and(|query| unsafe {
                query(self.domain.0, datatype, op, &mut attr, flags) == 0 && attr.count > 0
            })
    }
}

/// Registered memory.
#[derive(Debug)]
pub struct Registration {
    mr: Handle<fid_mr>,
    base: u64,
    _domain: Rc<Domain>,
}

impl Registration {
    /// What a peer adds an offset to, in order to address this memory.
    pub fn base(&self) -> u64 {
        self.base
    }

    /// What a peer must show in order to reach it.
    pub fn key(&self) -> u64 {
        // SAFETY: the registration is open.
        unsafe { (*self.mr.0).key }
    }

    /// What must accompany a local buffer that lies in it.
    pub fn descriptor(&self) -> *mut c_void {
        // SAFETY: the registration is open.
        unsafe { (*self.mr.0).mem_desc }
    }
}

/// Where an operation is aimed.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// The peer, as [`Endpoint::insert`] has numbered it.
    pub peer: u64,
    /// A [`Registration::base`] of that peer's, plus an offset.
    pub address: u64,
    /// The [`Registration::key`].
    pub key: u64,
}

/// This side of an operation.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    /// The buffer.
    pub buffer: NonNull<u8>,
    /// Its [`Registration::descriptor`], or null if the provider needs none.
    pub descriptor: *mut c_void,
    /// Names the operation in its completion.
    pub context: NonNull<Context>,
}

/// Scratch space that the provider may use until an operation completes (`fi_context2`).
pub type Context = [u64; 8];

/// An atomic's local buffer holds its operand, its comparand and its result, at these offsets.
pub(crate) const ATOMIC_OFFSETS: [usize; 3] = [0, 8, 16];

/// A reliable endpoint, with an address vector and a completion queue of its own.
#[derive(Debug)]
pub struct Endpoint {
    ep: Handle<fid_ep>,
    cq: Handle<fid_cq>,
    av: Handle<fid_av>,
    domain: Rc<Domain>,
    /// See [`Traits::closing_frees_buffers`](crate::provider::Traits::closing_frees_buffers).
    pub(crate) closing_frees_buffers: bool,
}

impl Endpoint {
    /// Opens and enables one that will know about `peers` others.
    pub fn open(domain: &Rc<Domain>, peers: usize) -> Result<Self> {
        let (provider, raw, none) = (domain.provider(), domain.domain.0, ptr::null_mut());
        let traits = provider.traits();
        // SAFETY: the domain is open, and the attributes hold only integers and raw pointers.
        contained(|| unsafe {
            let ops = (*raw).ops;
            let (mut av, mut cq) = (Padded::<fi_av_attr>::zeroed(), Padded::<fi_cq_attr>::zeroed());
            (av.fields.r#type, av.fields.count) = (FI_AV_TABLE, peers);
            cq.fields.format = FI_CQ_FORMAT_CONTEXT;
            let av =
                Handle::open("fi_av_open", |out| ((*ops).av_open)(raw, av.as_ptr(), out, none))?;
            let cq =
                Handle::open("fi_cq_open", |out| ((*ops).cq_open)(raw, cq.as_ptr(), out, none))?;
            let info = provider.as_ptr();
            let ep = Handle::open("fi_endpoint", |out| ((*ops).endpoint)(raw, info, out, none))?;
            ep.bind("fi_ep_bind", &av, 0)?;
            ep.bind("fi_ep_bind", &cq, FI_TRANSMIT | FI_RECV)?;
            let forbid_shm = || {
                let (option, no) = (FI_OPT_SHARED_MEMORY_PERMITTED, ptr::from_ref(&false).cast());
                ((*(*ep.0).ops).setopt)(ep.fid(), FI_OPT_ENDPOINT, option, no, 1) == 0
            };
            let closing_frees_buffers =
                traits.closing_frees_buffers && (!traits.delegates_to_shm || forbid_shm());
            ep.enable("fi_enable").map_err(|error| match error {
                // `ofi_rxm` sizes a queue for 1,024 peers, which is more than Soft-RoCE allows.
                Error::System { code: libc::EINVAL, .. } if provider.name() == "verbs;ofi_rxm" => cannot_start(format!(
                    "{error}; if the NIC's completion queues are small, set FI_UNIVERSE_SIZE={}", 2 * peers
                )),
                _ => error,
            })?;
            Ok(Self { ep, cq, av, domain: domain.clone(), closing_frees_buffers })
        })
    }

    /// Its address, for peers to [`insert`](Self::insert).
    pub fn name(&self) -> Result<Name> {
        // The last byte stays 0, since some providers' addresses are strings.
        let (mut name, mut len) = ([0; size_of::<Name>()], size_of::<Name>() - 1);
        // SAFETY: the endpoint is open, and the buffer has that length.
        let status = unsafe {
            ((*(*self.ep.0).cm).getname)(self.ep.fid(), name.as_mut_ptr().cast(), &mut len)
        };
        check("fi_getname", status).map(|()| name)
    }

    /// Makes a peer's endpoint known, and returns its number.
    pub fn insert(&self, name: &Name) -> Result<u64> {
        let (av, mut peer) = (self.av.0, 0);
        // Providers read the address in place as a structure, so it must be aligned.
        let name: [u64; 13] = bytemuck::cast(*name);
        // SAFETY: the vector is open, and no provider's address is longer than a `Name`.
        match unsafe {
            ((*(*av).ops).insert)(av, name.as_ptr().cast(), 1, &mut peer, 0, ptr::null_mut())
        } {
            1 => Ok(peer),
            status => Err(error("fi_av_insert", if status < 0 { -status } else { libc::EINVAL })),
        }
    }

    /// Registers memory for local buffers, and for peers to reach through this endpoint if `remote`.
    /// Drop the registration before the endpoint, as `FI_MR_ENDPOINT` demands.
    ///
    /// # Safety
    ///
    /// The memory stays valid, and is not behind a reference, until both have been dropped.
    pub unsafe fn register(
        &self,
        region: &Region,
        remote: bool,
        gpu: Option<Gpu>,
    ) -> Result<Registration> {
        let (provider, domain) = (self.domain.provider(), &self.domain.domain);
        // SAFETY: it holds only integers and raw pointers.
        let mut attr = unsafe { Padded::<fi_mr_attr>::zeroed() };
        let address = match (region.host, region.device, gpu) {
            (Some(host), ..) => host.as_ptr().expose_provenance() as u64,
            (None, Some(address), Some(gpu)) => {
                (attr.fields.iface, attr.fields.device) = match gpu {
                    Gpu::Cuda(number) => (FI_HMEM_CUDA, number.into()),
                    Gpu::Hip(number) => (FI_HMEM_ROCR, number.into()),
                };
                address
            }
            _ => {
                return Err(Error::Unsupported {
                    what: "a segment in GPU memory, on a libfabric provider opened for host memory",
                    remedy: "set FARPUT_HEAP=device, with a provider whose NIC reaches the GPU",
                });
            }
        };
        let range = iovec { iov_base: address as Ptr, iov_len: region.len };
        (attr.fields.mr_iov, attr.fields.iov_count) = (&range, 1);
        attr.fields.access = FI_READ | FI_WRITE;
        attr.fields.access |= if remote { FI_REMOTE_READ | FI_REMOTE_WRITE } else { 0 };
        // A provider over sockets serves anyone who shows the key, so it must be hard to guess.
        let random = getrandom::u64().map_err(|_| Error::os("getrandom", libc::EIO))?;
        attr.fields.requested_key =
            random >> (64 - 8 * provider.domain_attr().mr_key_size.clamp(1, 8));
        // SAFETY: the domain is open, and the caller vouches for the memory.
        let mr = Handle::open("fi_mr_regattr", |out| unsafe {
            ((*(*domain.0).mr).regattr)(domain.fid(), attr.as_ptr(), 0, out)
        })?;
        if provider.needs(FI_MR_ENDPOINT) {
            mr.bind("fi_mr_bind", &self.ep, 0)?;
            mr.enable("fi_mr_enable")?;
        }
        let base = if provider.needs(FI_MR_VIRT_ADDR) { address } else { 0 };
        Ok(Registration { mr, base, _domain: self.domain.clone() })
    }

    /// Starts a write or a read of `len` bytes. Returns false if it must be tried again after a poll.
    ///
    /// # Safety
    ///
    /// The buffer and the context stay valid, and are left alone, until the operation completes.
    /// `remote.peer` came from this endpoint.
    #[inline]
    pub unsafe fn transfer(
        &self,
        is_write: bool,
        mut local: Local,
        remote: Remote,
        len: usize,
    ) -> Result<bool> {
        let message = fi_msg_rma {
            msg_iov: &iovec { iov_base: local.buffer.as_ptr().cast(), iov_len: len },
            desc: &mut local.descriptor,
            iov_count: 1,
            addr: remote.peer,
            rma_iov: &fi_rma_iov { addr: remote.address, len, key: remote.key },
            rma_iov_count: 1,
            context: local.context.as_ptr().cast(),
            data: 0,
        };
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        unsafe {
            let ops = (*self.ep.0).rma;
            match is_write {
                true => accepted("fi_writemsg", ((*ops).writemsg)(self.ep.0, &message, FLAGS)),
                false => {
                    accepted("fi_readmsg", ((*ops).readmsg)(self.ep.0, &message, FI_COMPLETION))
                }
            }
        }
    }

    /// Starts an atomic write of 8 bytes, which unlike a plain one arrives whole on every provider.
    ///
    /// # Safety
    ///
    /// As for [`transfer`](Self::transfer). The buffer is aligned and has 24 bytes, of which the last
    /// 8 may be overwritten.
    pub unsafe fn store(&self, local: Local, remote: Remote) -> Result<bool> {
        let fetches = self.domain.provider().traits().atomics_must_fetch;
        let write = (FI_UINT64, FI_ATOMIC_WRITE, if fetches { FI_FETCH_ATOMIC } else { 0 });
        // SAFETY: the caller's promise is passed on.
        unsafe { self.atomic(write, local, remote) }
    }

    /// Starts an atomic on one word, in the form that `form` names: 0, `FI_FETCH_ATOMIC` or
    /// `FI_COMPARE_ATOMIC`.
    ///
    /// # Safety
    ///
    /// As for [`transfer`](Self::transfer), with a buffer laid out as [`ATOMIC_OFFSETS`] says.
    #[inline]
    pub(crate) unsafe fn atomic(
        &self,
        (datatype, op, form): (c_int, c_int, u64),
        mut local: Local,
        remote: Remote,
    ) -> Result<bool> {
        let word = |at| fi_ioc { addr: local.buffer.as_ptr().wrapping_add(at).cast(), count: 1 };
        let [operand, comparand, mut result] = ATOMIC_OFFSETS.map(word);
        let desc = &raw mut local.descriptor;
        let message = fi_msg_atomic {
            msg_iov: &operand,
            desc,
            iov_count: 1,
            addr: remote.peer,
            rma_iov: &fi_rma_ioc { addr: remote.address, count: 1, key: remote.key },
            rma_iov_count: 1,
            datatype,
            op,
            context: local.context.as_ptr().cast(),
            data: 0,
        };
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        let status = unsafe {
            let (ep, ops) = (self.ep.0, (*self.ep.0).atomic);
            match form {
                FI_FETCH_ATOMIC => ((*ops).readwritemsg)(ep, &message, &mut result, desc, 1, FLAGS),
                FI_COMPARE_ATOMIC => ((*ops).compwritemsg)(
                    ep,
                    &message,
                    &comparand,
                    desc,
                    1,
                    &mut result,
                    desc,
                    1,
                    FLAGS,
                ),
                _ => ((*ops).writemsg)(ep, &message, FLAGS),
            }
        };
        accepted("fi_atomicmsg", status)
    }

    /// Makes progress, and calls `each` with the context and outcome of operations that have ended.
    /// The context is null for an error that belongs to no operation.
    #[inline]
    pub fn poll(&self, mut each: impl FnMut(*mut Context, Result<()>)) -> Result<()> {
        let (cq, mut contexts) = (self.cq.0, [ptr::null_mut::<Context>(); BATCH]);
        // SAFETY: the queue is open, and in its format an entry is one pointer.
        let status = unsafe { ((*(*cq).ops).read)(cq, contexts.as_mut_ptr().cast(), BATCH) };
        match -status as c_int {
            FI_EAGAIN => {}
            ..=0 => contexts[..status as usize].iter().for_each(|&context| each(context, Ok(()))),
            FI_EAVAIL => {
                // SAFETY: the queue is open, and the entry holds only integers and raw pointers.
                let (status, entry) = unsafe {
                    let mut entry = Padded::<fi_cq_err_entry>::zeroed();
                    (((*(*cq).ops).readerr)(cq, entry.as_ptr(), 0), entry.fields)
                };
                if status > 0 {
                    each(entry.op_context.cast(), Err(error("an operation", entry.err.abs())));
                }
            }
            code => return Err(error("fi_cq_read", code)),
        }
        Ok(())
    }
}
