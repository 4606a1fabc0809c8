//! The ways to start a job.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Mutex};

use farput::farput_core::MAX_PES;
use farput::{Bootstrap, Builder, CoreError, Job, ThreadSeat, UniqueId};

use super::arguments::{cleared, given, natural, reclaim};
use super::error::{Failure, Result, Status, call};
use super::job::JobHandle;
use crate::handle::{Handled, Kind, Owned};
use crate::{Handle, Out, locked};

/// `farput_setting`.
#[repr(C)]
struct Setting {
    name: *const c_char,
    value: *const c_char,
}

/// `farput_id`.
type Id = [u8; UniqueId::LEN];

/// # Safety
///
/// `text` is null, or ends with a zero.
unsafe fn text(text: *const c_char, name: &str) -> Result<String> {
    given((!text.is_null()).then_some(()), name)?;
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
    job: &mut Handle<JobHandle>,
    join: impl FnOnce(&Builder) -> farput::Result<Job>,
) -> Result<()> {
    farput::log_to_stderr();
    let mut builder = farput::command::builder_for_c();
    for index in 0..count {
        // SAFETY: the caller's promise is passed on.
        let (name, value) = unsafe {
            given(settings.as_ref(), "settings")?;
            let Setting { name, value } = *settings.add(index);
            (text(name, "name")?, text(value, "value")?)
        };
        builder = farput::command::with_setting(builder, &name, &value)?;
    }
    *job = JobHandle::open(Arc::new(join(&builder)?))?;
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_start(
    settings: *const Setting,
    count: usize,
    job: Out<Handle<JobHandle>>,
) -> Status {
    // SAFETY: the header asks that of the caller.
    call("farput_start", || unsafe {
        start((settings, count), cleared(job, "job")?, Builder::start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_shmem_job(job: Out<Handle<JobHandle>>) -> Status {
    call("farput_shmem_job", || {
        let job = cleared(job, "job")?;
        let shared = crate::shmem::shared_job().map_err(Failure::invalid)?;
        *job = JobHandle::open(shared)?;
        Ok(())
    })
}

fn write_id(id: Out<Id>, make: fn() -> farput::Result<UniqueId>) -> Result<()> {
    given(id, "id")?.write(make()?.to_bytes());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn farput_id_local(id: Out<Id>) -> Status {
    call("farput_id_local", || write_id(id, UniqueId::local))
}

#[unsafe(no_mangle)]
extern "C" fn farput_id_networked(id: Out<Id>) -> Status {
    call("farput_id_networked", || write_id(id, UniqueId::networked))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_start_with_id(
    settings: *const Setting,
    count: usize,
    id: Option<&Id>,
    rank: c_int,
    size: c_int,
    job: Out<Handle<JobHandle>>,
) -> Status {
    call("farput_start_with_id", || {
        let (job, id) = (cleared(job, "job")?, UniqueId::from_bytes(given(id, "id")?)?);
        let (rank, size) = (natural(rank, "rank")?, natural(size, "size")?);
        // SAFETY: the header asks that of the caller.
        unsafe { start((settings, count), job, |builder| builder.start_with_id(id, rank, size)) }
    })
}

/// `farput_all_gather`.
type AllGather = unsafe extern "C" fn(*mut c_void, *const u8, *mut u8, usize) -> c_int;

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

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> std::result::Result<(), CoreError> {
        // SAFETY: the buffers are as long as the header says.
        match unsafe { (self.all_gather)(self.user, mine.as_ptr(), all.as_mut_ptr(), mine.len()) } {
            0 => Ok(()),
            code => Err(CoreError::System { what: "all_gather", source_name: "its own", code }),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_start_with_bootstrap(
    settings: *const Setting,
    count: usize,
    all_gather: Option<AllGather>,
    user: *mut c_void,
    rank: c_int,
    size: c_int,
    job: Out<Handle<JobHandle>>,
) -> Status {
    call("farput_start_with_bootstrap", || {
        let (job, all_gather) = (cleared(job, "job")?, given(all_gather, "all_gather")?);
        let (rank, size) = (natural(rank, "rank")?, natural(size, "size")?);
        let callback = Callback { all_gather, user, rank, size };
        // SAFETY: the header asks that of the caller.
        unsafe { start((settings, count), job, |builder| builder.start_with_bootstrap(callback)) }
    })
}

/// `farput_seats`.
struct Seats(Mutex<Vec<Option<ThreadSeat>>>);

// SAFETY: no other type has this kind.
unsafe impl Handled for Seats {
    const KIND: Kind = Kind::Seats;
}

impl Seats {
    fn take(&self, rank: usize) -> Result<ThreadSeat> {
        let mut seats = locked(&self.0);
        let size = seats.len();
        let seat = seats.get_mut(rank).ok_or(CoreError::BadPe { pe: rank, size })?.take();
        let taken = || format!("seat {rank} is taken: give each thread a rank of its own");
        seat.ok_or_else(|| Failure::invalid(taken()))
    }
}

#[unsafe(no_mangle)]
extern "C" fn farput_seats_new(size: c_int, seats: Out<Handle<Seats>>) -> Status {
    call("farput_seats_new", || {
        let seats = cleared(seats, "seats")?;
        if !(1..=MAX_PES as c_int).contains(&size) {
            return Err(Failure::invalid(format!("`size` is {size}: use from 1 to {MAX_PES}")));
        }
        let group = ThreadSeat::group(size as usize).into_iter().map(Some).collect();
        *seats = Owned::new(Seats(Mutex::new(group)))?.leak();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_seats_free(seats: Handle<Seats>) {
    // SAFETY: the handle is leaked, and the header has every start return before this call.
    call("farput_seats_free", || unsafe { reclaim(seats, "seats") }.map(drop));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_start_in_seat(
    settings: *const Setting,
    count: usize,
    seats: Handle<Seats>,
    rank: c_int,
    job: Out<Handle<JobHandle>>,
) -> Status {
    call("farput_start_in_seat", || {
        let job = cleared(job, "job");
        // The seat is taken first: if anything else is wrong, dropping it tells the other PEs.
        let seat = given(seats, "seats")?.take(natural(rank, "rank")?)?;
        // SAFETY: the header asks that of the caller.
        unsafe { start((settings, count), job?, |builder| builder.start_in_seat(seat)) }
    })
}
