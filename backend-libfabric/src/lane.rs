//! A lane: one libfabric endpoint, and the operations that are in flight on it.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use farput_core::{Error, Operation, Result, Ticket, Transfer};

use crate::atomics;
use crate::raw::{ATOMIC_OFFSETS, Domain, Endpoint, Local, Name, Registration, Remote};
use crate::staging::{Lease, SLOTS, Staging};
use crate::sys::FI_MR_LOCAL;

/// An operation that the provider has accepted, and has not completed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// The number of the farput endpoint that started it.
    pub(crate) owner: usize,
    pub(crate) pe: usize,
    pub(crate) ticket: Ticket,
    /// The caller's buffer and its length, while this still needs them.
    pub(crate) buffer: Option<(NonNull<u8>, usize)>,
    /// Whether the provider has that buffer itself. If not, it is where the fetched data is copied.
    pub(crate) is_in_place: bool,
    /// Whether its owner has given it up.
    pub(crate) is_abandoned: bool,
    /// Where the fetched data begins in the staging buffer.
    fetched_at: usize,
    lease: Lease,
}

/// How an operation is to be posted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route<'a> {
    pub(crate) name: &'a Name,
    pub(crate) address: u64,
    pub(crate) key: u64,
    /// The descriptor of the caller's buffer, if the provider is to use that buffer in place.
    pub(crate) in_place: Option<*mut c_void>,
    pub(crate) stores_are_atomics: bool,
}

/// What became of an attempt to post an operation.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Posted {
    Accepted {
        holds_buffer: bool,
    },
    /// No staging buffer is free for its target.
    NoRoom,
    /// The provider's queue is full, or it is still connecting.
    Refused,
}

/// Staging memory, and the requests that use it, by their slots.
#[derive(Debug)]
struct Pool {
    registration: Option<Registration>,
    staging: Staging,
    requests: Vec<Option<Request>>,
}

impl Pool {
    fn new(endpoint: &Endpoint, pes: usize, is_registered: bool) -> Result<Self> {
        let staging = Staging::new(pes);
        // SAFETY: the memory is only reached through pointers. It is freed after its registration,
        // and either after the endpoint or when no operation is using it.
        let register = || unsafe { endpoint.register(&staging.region(), false, None) };
        let registration = is_registered.then(register).transpose()?;
        Ok(Self { registration, staging, requests: vec![None; SLOTS] })
    }
}

#[derive(Debug)]
pub(crate) struct Lane {
    // The endpoint is dropped before the memory that its operations use.
    pub(crate) endpoint: Endpoint,
    pool: Pool,
    /// Earlier pools, in which failed peers still hold buffers.
    retired: Vec<Pool>,
    /// The provider's number for each PE that this lane has sent to.
    peers: Vec<Option<u64>>,
    /// See [`Traits::atomics_must_fetch`](crate::provider::Traits::atomics_must_fetch).
    always_fetches: bool,
    /// Whether it takes no more operations, because it must be closed to get a buffer back.
    pub(crate) is_closing: bool,
}

impl Lane {
    /// A lane that `only_in_place` has no use for registered staging buffers.
    pub(crate) fn open(domain: &Rc<Domain>, pes: usize, only_in_place: bool) -> Result<Self> {
        let (endpoint, provider) = (Endpoint::open(domain, pes)?, domain.provider());
        let pool = Pool::new(&endpoint, pes, !only_in_place && provider.needs(FI_MR_LOCAL))?;
        Ok(Self {
            endpoint,
            pool,
            retired: Vec::new(),
            peers: vec![None; pes],
            always_fetches: provider.traits().atomics_must_fetch,
            is_closing: false,
        })
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.pool.staging.is_unused() && self.retired.is_empty()
    }

    pub(crate) fn requests(&mut self) -> impl Iterator<Item = &mut Request> {
        self.retired
            .iter_mut()
            .chain([&mut self.pool])
            .flat_map(|pool| &mut pool.requests)
            .flatten()
    }

    /// Changes to a new pool if the failed `pe` holds buffers of this one. Across a cut link the
    /// provider may never give them back, and a few such peers would leave none for the others.
    pub(crate) fn write_off(&mut self, pe: usize) -> Result<()> {
        if self.pool.requests.iter().flatten().any(|request| request.pe == pe) {
            let fresh =
                Pool::new(&self.endpoint, self.peers.len(), self.pool.registration.is_some())?;
            self.retired.push(std::mem::replace(&mut self.pool, fresh));
        }
        Ok(())
    }

    /// Hands an operation to the provider, if there is room for it now.
    ///
    /// # Safety
    ///
    /// The operation's buffer is valid for as long as its request names it.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        owner: usize,
        operation: &Operation,
        route: Route<'_>,
    ) -> Result<Posted> {
        let &Operation { pe, ticket, transfer, .. } = operation;
        let peer = match self.peers[pe] {
            Some(peer) => peer,
            None => *self.peers[pe].insert(self.endpoint.insert(route.name)?),
        };
        let (len, is_in_place) = (transfer.bytes(), route.in_place.is_some());
        let Some(lease) = self.pool.staging.take(pe, if is_in_place { 0 } else { len }) else {
            return Ok(Posted::NoRoom);
        };
        let (buffer, fetched_at) = match transfer {
            Transfer::Put { source, .. } if is_in_place => (Some(source), 0),
            Transfer::Get { destination, .. } => (Some(destination), 0),
            Transfer::Atomic { result, .. } => (result, ATOMIC_OFFSETS[2]),
            _ => (None, 0),
        };
        let context = self.pool.staging.context(lease);
        let local = match route.in_place.zip(buffer) {
            Some((descriptor, buffer)) => Local { buffer, descriptor, context },
            None => {
                let descriptor = self
                    .pool
                    .registration
                    .as_ref()
                    .map_or(ptr::null_mut(), Registration::descriptor);
                Local { buffer: self.pool.staging.buffer(lease), descriptor, context }
            }
        };
        let remote = Remote { peer, address: route.address, key: route.key };
        // SAFETY: the lease is kept until the operation completes, and the caller vouches for its own.
        let posted = unsafe { self.call_provider(transfer, local, remote, route) };
        if posted != Ok(true) {
            self.pool.staging.give_back(pe, lease);
            return posted.map(|_| Posted::Refused);
        }
        let buffer = buffer.map(|buffer| (buffer, len));
        self.pool.requests[lease.slot] = Some(Request {
            owner,
            pe,
            ticket,
            buffer,
            is_in_place,
            is_abandoned: false,
            fetched_at,
            lease,
        });
        Ok(Posted::Accepted { holds_buffer: buffer.is_some() })
    }

    /// Fills the staging buffer, if one is used, and makes the call.
    ///
    /// # Safety
    ///
    /// The transfer's buffer is valid now, and `local` until the operation completes.
    #[inline]
    unsafe fn call_provider(
        &self,
        transfer: Transfer,
        local: Local,
        remote: Remote,
        route: Route<'_>,
    ) -> Result<bool> {
        let (endpoint, len) = (&self.endpoint, transfer.bytes());
        // SAFETY: a staging buffer is aligned, and has room for the data or for an atomic's words.
        unsafe {
            match transfer {
                Transfer::Get { .. } => endpoint.transfer(false, local, remote, len),
                Transfer::Store { .. } if route.stores_are_atomics => {
                    transfer.execute(local.buffer);
                    endpoint.atomic(atomics::encode_store(len, self.always_fetches), local, remote)
                }
                Transfer::Put { .. } | Transfer::Store { .. } => {
                    if route.in_place.is_none() {
                        transfer.execute(local.buffer);
                    }
                    endpoint.transfer(true, local, remote, len)
                }
                Transfer::Atomic { atomic, result } => {
                    let encoded = atomics::encode(
                        atomic.op,
                        atomic.width,
                        result.is_some() || self.always_fetches,
                    );
                    for (value, at) in
                        [atomic.operand, atomic.comparand].into_iter().zip(ATOMIC_OFFSETS)
                    {
                        Transfer::Store { value, len }.execute(local.buffer.add(at));
                    }
                    endpoint.atomic(encoded.ok_or(UNKNOWN)?, local, remote)
                }
                _ => Err(UNKNOWN),
            }
        }
    }

    /// Makes progress, copies fetched data out, and calls `each` with every request that has ended.
    #[inline]
    pub(crate) fn poll(&mut self, mut each: impl FnMut(&Request, Result<()>)) -> Result<()> {
        let Self { endpoint, pool, retired, .. } = self;
        let polled = endpoint.poll(|context, outcome| {
            let found = std::iter::once(&mut *pool).chain(&mut *retired).find_map(|pool| {
                Some((pool.requests[pool.staging.slot_of(context)?].take()?, &mut pool.staging))
            });
            let Some((request, staging)) = found else {
                // Providers report a peer's lost connection or refused request in this way.
                return log::debug!("a completion belongs to no operation: {outcome:?}");
            };
            if let (Some((destination, len)), false, Ok(())) =
                (request.buffer, request.is_in_place, outcome)
            {
                // SAFETY: the request still names the caller's buffer, and its lease has the data.
                unsafe {
                    let source = staging.buffer(request.lease).add(request.fetched_at);
                    Transfer::Put { source, len }.execute(destination);
                }
            }
            staging.give_back(request.pe, request.lease);
            each(&request, outcome);
        });
        if !retired.is_empty() {
            retired.retain(|pool| !pool.staging.is_unused());
        }
        polled
    }
}

const UNKNOWN: Error = Error::Unsupported {
    what: "this operation over libfabric",
    remedy: "use the backend that belongs to this version of the core",
};

impl Drop for Lane {
    fn drop(&mut self) {
        for pool in self.retired.iter_mut().chain([&mut self.pool]) {
            // `FI_MR_ENDPOINT` demands that this is closed before the endpoint.
            pool.registration = None;
            pool.staging.must_leak =
                !self.endpoint.closing_frees_buffers && !pool.staging.is_unused();
        }
    }
}
