//! The ways to start a job.

use std::ffi::{CStr, c_int, c_void};
use std::sync::Mutex;

use farput::farput_core::MAX_PES;
use farput::{Bootstrap, Builder, Error, ThreadSeat, UniqueId};

use super::arguments::{cleared, close_unowned, non_negative, required};
use super::error::{Failure, Result, call};
use super::export::{Text, c_functions, c_struct, c_types};
use super::handles::{Job, Seats};
use crate::handle::Registered;
use crate::shared_job::SharedJob;
use crate::{Handle, Out, locked};

c_struct! { "farput_setting": struct Setting { name: Text, value: Text } }
c_struct! { "farput_id": struct Id { bytes: [u8; UniqueId::LEN] } }

type AllGather = unsafe extern "C" fn(*mut c_void, *const c_void, *mut c_void, usize) -> c_int;

/// The same type as the header defines it.
#[cfg(test)]
pub(super) const ALL_GATHER: &str =
    "typedef int (*farput_all_gather)(void* user, const void* mine, void* all, size_t bytes)";

c_types!(Option<AllGather> = "farput_all_gather");

/// # Safety
///
/// `text` is null, or ends with a zero.
unsafe fn text(Text(text): Text, name: &str) -> Result<String> {
    required((!text.is_null()).then_some(()), name)?;
    // SAFETY: the caller's promise is passed on.
    Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Applies the settings, starts the job by `join`, and gives it to C.
///
/// # Safety
///
/// `settings` is null, or points at `count` settings whose strings are null or end with a zero.
unsafe fn start(
    (settings, count): (*const Setting, usize),
    job: &mut Handle<Job>,
    join: impl FnOnce(&Builder) -> farput::Result<farput::Job>,
) -> Result<()> {
    farput::log_to_stderr();
    let mut builder = farput::command::builder_for_c();
    for index in 0..count {
        // SAFETY: the caller's promise is passed on.
        let (name, value) = unsafe {
            required(settings.as_ref(), "settings")?;
            let Setting { name, value } = *settings.add(index);
            (text(name, "name")?, text(value, "value")?)
        };
        builder = farput::command::with_setting(builder, &name, &value)?;
    }
    *job = Job::open(SharedJob::new(join(&builder)?))?;
    Ok(())
}

fn write_id(id: Out<Id>, make: fn() -> farput::Result<UniqueId>) -> Result<()> {
    required(id, "id")?.write(Id { bytes: make()?.to_bytes() });
    Ok(())
}

/// The caller's all-gather as a [`Bootstrap`].
struct Callback {
    all_gather: AllGather,
    user: *mut c_void,
    rank: usize,
    size: usize,
}

// SAFETY: start-up calls it on the starting thread, and drops it before it returns.
unsafe impl Send for Callback {}

impl Bootstrap for Callback {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> std::result::Result<(), Error> {
        // SAFETY: the buffers are as long as the header says.
        match unsafe {
            (self.all_gather)(self.user, mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len())
        } {
            0 => Ok(()),
            code => Err(Error::System { what: "all_gather", source_name: "its own", code }),
        }
    }
}

fn take_seat(Seats(seats): &Seats, rank: usize) -> Result<ThreadSeat> {
    let mut seats = locked(seats);
    let size = seats.len();
    let seat = seats.get_mut(rank).ok_or(Error::BadPe { pe: rank, size })?.take();
    let taken = || format!("seat {rank} is taken: give each thread a rank of its own");
    seat.ok_or_else(|| Failure::invalid(taken()))
}

c_functions!(
    fn farput_start(settings: *const Setting, count: usize, job: Out<Handle<Job>>) -> Result<()> {
        // SAFETY: the header asks that of the caller.
        unsafe { start((settings, count), cleared(job, "job")?, Builder::start) }
    }

    fn farput_shmem_job(job: Out<Handle<Job>>) -> Result<()> {
        let job = cleared(job, "job")?;
        *job = Job::open(crate::shmem::shared_job().map_err(Failure::invalid)?)?;
        Ok(())
    }

    fn farput_id_local(id: Out<Id>) -> Result<()> {
        write_id(id, UniqueId::local)
    }

    fn farput_id_networked(id: Out<Id>) -> Result<()> {
        write_id(id, UniqueId::networked)
    }

    fn farput_start_with_id(
        settings: *const Setting,
        count: usize,
        id: Option<&Id>,
        rank: c_int,
        size: c_int,
        job: Out<Handle<Job>>,
    ) -> Result<()> {
        let (job, id) = (cleared(job, "job")?, UniqueId::from_bytes(&required(id, "id")?.bytes)?);
        let (rank, size) = (non_negative(rank, "rank")?, non_negative(size, "size")?);
        // SAFETY: the header asks that of the caller.
        unsafe { start((settings, count), job, |builder| builder.start_with_id(id, rank, size)) }
    }

    fn farput_start_with_bootstrap(
        settings: *const Setting,
        count: usize,
        all_gather: Option<AllGather>,
        user: *mut c_void,
        rank: c_int,
        size: c_int,
        job: Out<Handle<Job>>,
    ) -> Result<()> {
        let (job, all_gather) = (cleared(job, "job")?, required(all_gather, "all_gather")?);
        let (rank, size) = (non_negative(rank, "rank")?, non_negative(size, "size")?);
        let callback = Callback { all_gather, user, rank, size };
        // SAFETY: the header asks that of the caller.
        unsafe { start((settings, count), job, |builder| builder.start_with_bootstrap(callback)) }
    }

    fn farput_seats_new(size: c_int, seats: Out<Handle<Seats>>) -> Result<()> {
        let seats = cleared(seats, "seats")?;
        if !(1..=MAX_PES as c_int).contains(&size) {
            return Err(Failure::invalid(format!("`size` is {size}: use from 1 to {MAX_PES}")));
        }
        let group = ThreadSeat::group(size as usize).into_iter().map(Some).collect();
        *seats = Registered::new(Seats(Mutex::new(group)))?.leak();
        Ok(())
    }

    fn farput_seats_free(seats: Handle<Seats>) -> () {
        // SAFETY: the handle is leaked, and the header has every start return before this call.
        call("farput_seats_free", || unsafe { close_unowned(seats, "seats") }.map(drop));
    }

    fn farput_start_in_seat(
        settings: *const Setting,
        count: usize,
        seats: Handle<Seats>,
        rank: c_int,
        job: Out<Handle<Job>>,
    ) -> Result<()> {
        let job = cleared(job, "job");
        // The seat is taken first: if anything else is wrong, dropping it tells the other PEs.
        let seat = take_seat(required(&seats, "seats")?, non_negative(rank, "rank")?)?;
        // SAFETY: the header asks that of the caller.
        unsafe { start((settings, count), job?, |builder| builder.start_in_seat(seat)) }
    }
);
