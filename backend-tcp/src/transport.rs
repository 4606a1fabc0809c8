//! One PE's transport: its listener, its service thread, and the exchange of addresses.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::{fmt, io};

use bytemuck::Zeroable;
use farput_core::{Bootstrap, Capabilities, Endpoint, Error, Result, Segment, Transport};
use farput_os::descriptor;

use crate::Options;
use crate::card::Card;
use crate::endpoint::TcpEndpoint;
use crate::engine::Engine;
use crate::handshake::{self, Key};
use crate::limits::LARGEST_TRANSFER;
use crate::service::Shared;
use crate::socket::{Socket, os_error};

/// One PE's transport over TCP. It listens on a port and runs a thread until it is dropped.
///
/// The first segment must be attached by all PEs together, since that is when they exchange their
/// addresses. A `World` does so.
///
/// ```
/// use farput_backend_tcp::{Options, Tcp};
/// use farput_conformance::{Suite, Threads};
///
/// let job = Threads::new(2, |_pe| Tcp::new(Options::default()));
/// assert_eq!(job.run(&Suite::new().quick(true).only(["rma"])).failed(), 0);
/// ```
pub struct Tcp {
    pub(crate) shared: Arc<Shared>,
    pub(crate) card: Card,
    endpoints: AtomicU64,
    /// `None` only while it is being dropped.
    service: Option<JoinHandle<()>>,
}

impl Tcp {
    /// Starts to listen. It connects to nobody yet.
    pub fn new(options: Options) -> Result<Self> {
        // The listener, the set of events, and what wakes the service thread.
        descriptor::make_room(3)?;
        let listen = || -> io::Result<_> {
            let _held = descriptor::hold_standard();
            let (socket, token) = (Socket::listen(options.listen_at)?, handshake::random()?);
            let card = Card::new(token, socket.port()?, &options.addresses);
            let key = Key::new(&options.secret, &token);
            Ok((card, Arc::new(Shared::new(Engine::new(options, socket, key)?)?)))
        };
        let (card, shared) = listen().map_err(|error| os_error("opening a TCP port", &error))?;
        let served = shared.clone();
        let service = farput_os::thread::spawn("farput-tcp", move || served.serve())
            .map_err(|error| os_error("starting the TCP backend's thread", &error))?;
        Ok(Self { shared, card, endpoints: 0.into(), service: Some(service) })
    }
}

// SAFETY: requests reach memory only through `Segments::find`, under the lock that `detach` takes.
// Dropping the transport ends its thread. It maps nothing.
unsafe impl Transport for Tcp {
    /// The target's CPU executes each connection's requests in order.
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::SHARED_MEMORY;
        capabilities.max_transfer = LARGEST_TRANSFER;
        capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(TcpEndpoint::new(&self.shared, self.endpoints.fetch_add(1, Relaxed)))
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        if !self.shared.lock()?.knows_peers() {
            let mut cards = vec![Card::zeroed(); members.size()];
            members
                .all_gather(bytemuck::bytes_of(&self.card), bytemuck::cast_slice_mut(&mut cards))?;
            self.shared.lock()?.introduce(members.rank(), cards);
        }
        let start = segment.region.host.ok_or(Error::Unsupported {
            what: "symmetric memory on a GPU, over TCP,",
            remedy: "use the host heap (FARPUT_HEAP=host), which kernels reach too",
        })?;
        if !start.cast::<u64>().is_aligned() {
            return Err(Error::Misaligned { offset: segment.start, align: 8 });
        }
        // SAFETY: the alignment has just been checked, and the caller vouches for the rest.
        unsafe { self.shared.lock()?.segments.attach(segment) };
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        if let Ok(mut engine) = self.shared.lock() {
            engine.segments.detach(segment);
        }
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        let service = self.service.take();
        if self.shared.is_forked() {
            // A forked child has no such thread.
            return std::mem::forget(service);
        }
        self.shared.stop();
        drop(service.map(JoinHandle::join));
    }
}

impl fmt::Debug for Tcp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tcp").field("port", &self.card.port()).finish_non_exhaustive()
    }
}
