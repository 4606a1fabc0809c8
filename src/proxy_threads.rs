//! The threads that run proxies.
//!
//! A proxy drains a ring, or serves peers while the program computes. The core gives it as a step
//! function, and this file calls that in a loop.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};

use farput_core::queue::status::Status;
use farput_core::queue::{Consumer, Format};
use farput_core::{Awaited, Buffers, Endpoint, Pending, Proxy, RingProxy, Step, Wait};
use farput_status::ProxyKind;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::error::could_not;
use crate::instance::Instance;
use crate::liveness::{Liveness, Pause};
use crate::{Loss, Result};

/// From this many PEs for each core on, an idle proxy sleeps four times as long as a wait.
const CROWDED: u32 = 16;

/// How many commands a proxy keeps for slow peers before it stops taking more.
const BACKLOG: usize = 1024;

/// What a proxy's thread shares with its owner.
#[derive(Debug, Default)]
struct Control {
    stop: AtomicBool,
    /// How many quiets the host has asked the proxy for, and how many it has completed.
    asked: AtomicU64,
    done: AtomicU64,
    error: OnceLock<farput_core::Error>,
}

/// A thread that runs one proxy. When there is no work it pauses for longer and longer, or, if the
/// ring has a doorbell, sleeps until that rings. Dropping this stops the thread.
#[derive(Debug)]
pub(crate) struct ProxyThread {
    control: Arc<Control>,
    thread: Option<JoinHandle<()>>,
    instance: Arc<Instance>,
}

/// What a proxy's thread is given to run its proxy with. The thread builds the proxy on its own
/// stack, from storage that its closure owns.
pub(crate) struct Server<'a> {
    instance: &'a Arc<Instance>,
    control: &'a Control,
    pause: Pause,
    /// Tells the thread that started this one whether the proxy could be built.
    started: &'a Sender<Result<()>>,
}

/// A [`Server`] with all that a ring's proxy needs beside the ring.
pub(crate) struct RingServer<'a> {
    server: Server<'a>,
    endpoint: &'a mut dyn Endpoint,
    backlog: &'a mut [Pending],
}

impl<'a> RingServer<'a> {
    /// Drains a ring until the thread is stopped. `wrap` may build another proxy around the ring's.
    ///
    /// # Safety
    ///
    /// `buffers` is as [`RingProxy::new`] requires, and `wrap` does not leak the proxy.
    pub unsafe fn drain<'r, F: Format, P: Proxy>(
        self,
        mut consumer: Consumer<'r, F>,
        buffers: Buffers<'r>,
        wrap: impl FnOnce(RingProxy<'r, F>) -> P,
    ) -> Result<()>
    where
        'a: 'r,
    {
        let doorbell = F::HAS_DOORBELL.then_some(consumer.format().1.status);
        let world = self.server.instance.world();
        // SAFETY: the endpoint is a new one of this world, and the caller vouches for the rest.
        let proxy =
            unsafe { RingProxy::new(world, consumer, self.endpoint, buffers, self.backlog) }?;
        self.server.serve(ProxyKind::Ring, wrap(proxy), doorbell);
        Ok(())
    }
}

impl Server<'_> {
    fn serve(self, kind: ProxyKind, proxy: impl Proxy, doorbell: Option<&Status>) {
        let mut proxy = self.instance.reports.meter(kind, proxy);
        let _ = self.started.send(Ok(()));
        // Among this many PEs, the short sleeps of idle proxies would take up all of the cores.
        let pause = match self.instance.liveness.pes_per_core() {
            ..CROWDED => self.pause.for_this_proxy(),
            crowd => Pause::new(self.instance.settings.spin, 4 * crowd as usize, 1),
        };
        let outcome = match &mut proxy {
            Ok(metered) => run(metered, self.control, pause, doorbell),
            Err(plain) => run(plain, self.control, pause, doorbell),
        };
        if let Err(error) = outcome {
            log::error!("a proxy has stopped: {error}");
            let _ = self.control.error.set(error);
        }
    }
}

impl ProxyThread {
    /// Serves what peers need from this PE while the program computes.
    pub fn for_progress(instance: &Arc<Instance>) -> Result<Self> {
        Self::spawn(instance, None, |server| {
            let world = server.instance.world();
            server.serve(ProxyKind::Progress, world, None);
            Ok(())
        })
    }

    /// Runs `drain`, on the `nth` of the proxy cores if any are set. It returns once `drain` has
    /// begun to [drain](RingServer::drain) its ring, or has failed.
    pub fn for_ring(
        instance: &Arc<Instance>,
        nth: usize,
        drain: impl FnOnce(RingServer<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let cores = &instance.settings.proxy_cores;
        let core = nth.checked_rem(cores.len()).map(|nth| cores[nth]);
        Self::spawn(instance, core, |server| {
            let endpoint = server.instance.transport().open_boxed();
            let mut endpoint = endpoint.map_err(farput_core::Error::losing_only_the_call)?;
            let mut backlog: Vec<_> =
                std::iter::repeat_with(Pending::default).take(BACKLOG).collect();
            drain(RingServer { server, endpoint: &mut *endpoint, backlog: &mut backlog })
        })
    }

    fn spawn(
        instance: &Arc<Instance>,
        core: Option<usize>,
        body: impl FnOnce(Server<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let control = Arc::new(Control::default());
        let threads = instance.local_pes * (1 + instance.settings.proxy_threads);
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // A proxy with a core of its own takes nothing from anyone by spinning.
        let pause =
            Pause::new(instance.settings.spin, if core.is_some() { 0 } else { threads }, cores);
        let (started, start) = mpsc::channel();
        let shared = (instance.clone(), control.clone());
        let thread = farput_os::thread::spawn("farput-proxy", move || {
            let server =
                Server { instance: &shared.0, control: &shared.1, pause, started: &started };
            if let Err(error) = core.map_or(Ok(()), bind).and_then(|()| body(server)) {
                let _ = started.send(Err(error));
            }
        });
        let thread = Some(thread.map_err(could_not("start a proxy thread", Loss::Call))?);
        let this = Self { control, thread, instance: instance.clone() };
        start.recv().expect("a proxy's thread has panicked").map(|()| this)
    }

    /// Wakes the thread from its sleep. A producer calls it when it rings the doorbell.
    pub fn waker(&self) -> Waker {
        let thread = self.thread.as_ref().expect("it runs until it is dropped").thread();
        Arc::new(Unpark(thread.clone())).into()
    }

    /// Why the proxy has stopped, if it has.
    pub fn check(&self) -> farput_core::Result<()> {
        self.control.error.get().map_or(Ok(()), |&error| Err(error))
    }

    /// Waits until the ring is empty and all that was in it is complete.
    pub fn quiet(&self) -> farput_core::Result<()> {
        let ticket = self.control.asked.fetch_add(1, Release) + 1;
        self.thread.iter().for_each(|thread| thread.thread().unpark());
        self.instance.wait_for(|| {
            if self.control.done.load(Acquire) >= ticket {
                return Ok(None);
            }
            let has_ended = self.thread.as_ref().is_none_or(JoinHandle::is_finished);
            self.check()?;
            if has_ended { Err(farput_core::Error::Stopped) } else { Ok(Some(Awaited::Proxy)) }
        })
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Binds this thread to `core`. The settings refuse any number that is too large for a `CpuSet`.
fn bind(core: usize) -> Result<()> {
    let refused =
        could_not(format!("bind a proxy thread to core {core} (FARPUT_PROXY_CORES)"), Loss::Call);
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(None, &cores).map_err(refused)
}

fn run(
    proxy: &mut impl Proxy,
    control: &Control,
    pause: Pause,
    doorbell: Option<&Status>,
) -> farput_core::Result<()> {
    let (mut rounds, mut done) = (0_u32, 0);
    while !control.stop.load(Relaxed) {
        // Read before the step, so that the step sees all that was written before the request.
        let asked = control.asked.load(Acquire);
        if proxy.step()? == Step::Worked {
            rounds = 0;
            continue;
        }
        if asked != done && proxy.quiet()? {
            done = asked;
            control.done.store(done, Release);
        }
        if let Some(doorbell) = doorbell
            && pause.is_sleepy(rounds)
            && proxy.quiet()?
        {
            doorbell.await_doorbell();
            if proxy.step()? == Step::Idle {
                thread::park();
            }
            rounds = 0;
            continue;
        }
        pause.pause(rounds);
        rounds = rounds.saturating_add(1);
    }
    Ok(())
}

impl Drop for ProxyThread {
    fn drop(&mut self) {
        self.control.stop.store(true, Relaxed);
        end(self.thread.take(), &self.instance.liveness);
    }
}

/// Wakes a thread that has been told to stop, and waits for it.
pub(crate) fn end(thread: Option<JoinHandle<()>>, liveness: &Liveness) {
    match thread {
        // A forked child has no such thread.
        thread if liveness.is_forked() => std::mem::forget(thread),
        thread => drop(thread.inspect(|thread| thread.thread().unpark()).map(JoinHandle::join)),
    }
}
