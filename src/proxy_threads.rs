//! Threads that step proxies.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};

use farput_core::queue::status::Status;
use farput_core::queue::{Consumer, Format};
use farput_core::{Awaited, Buffers, Pending, Proxy, RingProxy, Step};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::instance::Instance;
use crate::liveness::{Liveness, Pause};
use crate::stable::Stable;
use crate::{Error, Result};

/// How many commands a proxy keeps for slow peers before it stops taking more.
const BACKLOG: usize = 1024;

#[derive(Debug, Default)]
struct Control {
    stop: AtomicBool,
    /// How many quiets the host has asked for, and how many are done.
    asked: AtomicU64,
    done: AtomicU64,
    error: OnceLock<farput_core::Error>,
}

/// A thread that steps one proxy: at once while there is work, and after that with longer and
/// longer pauses, or not at all until its doorbell rings. Dropping it stops the thread.
#[derive(Debug)]
pub(crate) struct ProxyThread {
    control: Arc<Control>,
    thread: Option<JoinHandle<()>>,
    instance: Arc<Instance>,
}

impl ProxyThread {
    /// Serves what peers need from this PE while the program computes.
    pub fn for_progress(instance: &Arc<Instance>) -> Result<Self> {
        // SAFETY: the thread holds the instance.
        Self::spawn(instance, None, None, unsafe { instance.lend_world() }, ())
    }

    /// Drains a ring, on the `nth` of the proxy cores if any are set.
    ///
    /// # Safety
    ///
    /// The ring and `buffers` stay valid until this is dropped, as [`RingProxy::new`] requires.
    pub unsafe fn for_ring<F: Format + 'static>(
        instance: &Arc<Instance>,
        nth: usize,
        consumer: Consumer<'static, F>,
        buffers: Buffers<'static>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        unsafe { Self::around_ring(instance, nth, consumer, buffers, |proxy| (proxy, ())) }
    }

    /// The same, with the proxy that `wrap` builds around the ring's, and what that one borrows.
    ///
    /// # Safety
    ///
    /// As for [`for_ring`](Self::for_ring).
    pub unsafe fn around_ring<F: Format + 'static, P: Proxy + Send + 'static, S: Send + 'static>(
        instance: &Arc<Instance>,
        nth: usize,
        mut consumer: Consumer<'static, F>,
        buffers: Buffers<'static>,
        wrap: impl FnOnce(RingProxy<'static, F>) -> (P, S),
    ) -> Result<Self> {
        let doorbell = F::HAS_DOORBELL.then_some(consumer.format().1.status);
        let mut backlog = Stable::<[Pending]>::filled(BACKLOG);
        // SAFETY: the thread holds the instance, and drops the proxy before what it borrows.
        let (proxy, endpoint) = unsafe {
            let (world, mut endpoint) = instance.connect()?;
            (
                RingProxy::new(world, consumer, endpoint.lend_mut(), buffers, backlog.lend_mut())?,
                endpoint,
            )
        };
        let cores = &instance.settings.proxy_cores;
        let core = nth.checked_rem(cores.len()).map(|nth| cores[nth]);
        let (proxy, storage) = wrap(proxy);
        Self::spawn(instance, core, doorbell, proxy, (storage, endpoint, backlog))
    }

    fn spawn(
        instance: &Arc<Instance>,
        core: Option<usize>,
        doorbell: Option<&'static Status>,
        proxy: impl Proxy + Send + 'static,
        storage: impl Send + 'static,
    ) -> Result<Self> {
        let control = Arc::new(Control::default());
        let threads = instance.local_pes * (1 + instance.settings.proxy_threads);
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // A proxy with a core of its own takes nothing from anyone by spinning.
        let pause =
            Pause::new(instance.settings.spin, if core.is_some() { 0 } else { threads }, cores);
        // A tuple drops in order, also if the thread never starts.
        let held = (proxy, storage, instance.clone(), control.clone());
        let (bound, binding) = std::sync::mpsc::channel();
        let thread = farput_os::thread::spawn("farput-proxy", move || {
            let mut held = held;
            let _ = bound.send(core.map_or(Ok(()), bind));
            if let Err(error) = run(&mut held.0, &held.3, pause.for_this_proxy(), doorbell) {
                log::error!("a proxy has stopped: {error}");
                let _ = held.3.error.set(error);
            }
        });
        let thread = Some(thread.map_err(Error::os("start a proxy thread"))?);
        let this = Self { control, thread, instance: instance.clone() };
        binding.recv().expect("the thread reports first of all").map(|()| this)
    }

    /// What ends its sleep at a doorbell.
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

/// The settings admit no core that a set cannot hold.
fn bind(core: usize) -> Result<()> {
    let refused = Error::os(format!("bind a proxy thread to core {core} (FARPUT_PROXY_CORES)"));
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
