//! Handles that keep their job's memory alive, instead of borrowing the job.

use farput_core::{Symmetric, Team};

use crate::owned::borrower;
use crate::untyped::Host;
use crate::{
    Borrower, Communicator, CommunicatorOnStream, Device, Heap, Job, OnStream, Owned, OwnedContext,
    Result, TeamSegment,
};

/// A symmetric array that can be stored anywhere. Like a borrowed one, dropping it does not free it.
pub type OwnedArray<T> = Owned<Symmetric<'static, T>, Job>;

/// A team that can be stored anywhere.
pub type OwnedTeam = Owned<Team<'static>, Job>;

/// A device that can be stored anywhere. Its calls on a stream can own it in turn:
///
/// ```
/// use std::{ffi::c_void, sync::Arc};
/// use farput::{OnStream, Owned, OwnedDevice, StreamKernels};
///
/// type OwnedStream = Owned<OnStream<'static>, (OwnedDevice, StreamKernels)>;
///
/// unsafe fn on_stream(device: OwnedDevice, stream: *mut c_void) -> farput::Result<OwnedStream> {
///     let kernels = device.get().stream_kernels()?;
///     Owned::new(Arc::new((device, kernels)), |(device, kernels)| {
///         Ok(unsafe { device.get().on_stream(kernels, stream) })
///     })
/// }
/// ```
pub type OwnedDevice = Owned<Device<'static>, Job>;

borrower!(OwnedContext<'static> => OwnedContext<'a>);
borrower!(Host<'static> => Host<'a>);
borrower!(Heap<'static> => Heap<'a>);
borrower!(TeamSegment<'static> => TeamSegment<'a>);
borrower!(Device<'static> => Device<'a>);
borrower!(OnStream<'static> => OnStream<'a>);
borrower!(Communicator<'static> => Communicator<'a>);
borrower!(CommunicatorOnStream<'static> => CommunicatorOnStream<'a>);
#[cfg(feature = "nvshmem-compat")]
borrower!(crate::nvshmem::Nvshmem<'static> => crate::nvshmem::Nvshmem<'a>);
#[cfg(feature = "nvshmem-compat")]
borrower!(crate::nvshmem::Runtime<'static> => crate::nvshmem::Runtime<'a>);

impl Job {
    /// Makes a handle that does not borrow this job, but keeps a [`hold`](Self::hold) on it.
    ///
    /// ```
    /// use farput::{Context, Symmetric};
    ///
    /// let job = farput::Job::start()?;
    /// let pe = job.own::<Context>(|job| Ok(job.context()))?;
    /// let array = job.own::<Symmetric<u64>>(|job| job.context().alloc_zeroed(4))?;
    /// let worker = std::thread::spawn(move || {
    ///     pe.get().p(array.get().at(1), 7, 0)?;
    ///     array.consume(|job, array| job.context().free(array))
    /// });
    /// worker.join().unwrap()?;
    /// # Ok::<(), farput::Error>(())
    /// ```
    pub fn own<H: Borrower>(
        &self,
        make: impl for<'j> FnOnce(&'j Job) -> Result<H::At<'j>>,
    ) -> Result<Owned<H, Job>> {
        Owned::new(self.hold(), make)
    }

    /// Turns a team of this job into an owned one. An active set is refused, since it borrows its
    /// parent.
    pub fn own_team(&self, team: Team<'_>) -> Result<OwnedTeam> {
        self.own(|job| team.rebind(job.context().world()))
    }
}
