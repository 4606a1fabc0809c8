//! The ways in which NVSHMEM's PEs meet: through the launcher, MPI, a unique id or OpenSHMEM.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::MaybeUninit;

use farput::{Bootstrap, Builder, Error, Job, Result, UniqueId};
use farput_os::error::cannot_start;

use crate::Out;
use crate::shared_job::SharedJob;
use crate::shmem::call::Call;

const WITH_MPI: c_uint = 2;
const WITH_SHMEM: c_uint = 4;
const WITH_ID: c_uint = 8;

/// `nvshmemx_uniqueid_t`. All of it holds farput's id, since only the library reads it.
type Id = [u8; UniqueId::LEN];

/// The start of `nvshmemx_init_attr_t`, whose layout `farput/nvshmem/host.hpp` checks. A program
/// fills in only the fields that its flags need.
#[repr(C)]
pub(super) struct Attributes {
    version: MaybeUninit<c_int>,
    communicator: MaybeUninit<*const c_void>,
    /// Each version has its number in the upper half.
    arguments_version: MaybeUninit<c_int>,
    id_version: MaybeUninit<usize>,
    id: MaybeUninit<*const Id>,
    rank: MaybeUninit<c_int>,
    size: MaybeUninit<c_int>,
    /// Only from version 2 of the arguments on.
    gpu: MaybeUninit<c_int>,
}

impl Attributes {
    /// The GPU that they name, if any.
    pub fn gpu(&self) -> Option<usize> {
        // SAFETY: NVSHMEM's header sets the versions of any attributes, and version 2's initialiser
        // sets the GPU.
        unsafe {
            let has_gpu = self.version.assume_init() >> 16 == 2
                && self.arguments_version.assume_init() >> 16 == 2;
            has_gpu.then(|| self.gpu.assume_init().try_into().ok())?
        }
    }
}

/// An all-gather as a [`Bootstrap`].
struct Through<F> {
    rank: usize,
    size: usize,
    gather: F,
}

impl<F: FnMut(&[u8], &mut [u8]) -> Result<()>> Bootstrap for Through<F> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        (self.gather)(mine, all)
    }
}

/// Starts a job of the same PEs as `other`.
pub(super) fn through_job(builder: &Builder, other: SharedJob) -> Result<Job> {
    let (rank, size) = (other.context().pe(), other.context().size());
    let gather = move |mine: &[u8], all: &mut [u8]| {
        other.context().bootstrap(&other.context().team_world()).all_gather(mine, all)
    };
    builder.start_with_bootstrap(Through { rank, size, gather })
}

/// The address of `name` in the program or its libraries, apart from farput's own.
fn foreign(name: &CStr) -> Option<*mut c_void> {
    let object_of = |address: *const c_void| {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: the pointer is valid, and all zeros are a valid answer.
        unsafe {
            libc::dladdr(address, info.as_mut_ptr());
            info.assume_init().dli_fbase
        }
    };
    // SAFETY: it only looks up.
    let found = [libc::RTLD_DEFAULT, libc::RTLD_NEXT]
        .map(|scope| unsafe { libc::dlsym(scope, name.as_ptr()) });
    // Data that a library defines may have been copied into the executable, beside a static farput.
    let is_ours = |address| {
        name.to_bytes().starts_with(b"shmem")
            && object_of(address) == object_of(foreign as *const c_void)
    };
    found.into_iter().find(|&address| !address.is_null() && !is_ours(address.cast_const()))
}

/// A function of the program's MPI or OpenSHMEM library.
///
/// # Safety
///
/// `F` is a pointer to a function with the signature that `name` has.
unsafe fn function<F: Copy>(name: &CStr) -> Result<F> {
    let missing = || {
        cannot_start(format!(
            "the program has no {name:?}: link that library, and initialise it first"
        ))
    };
    // SAFETY: the caller's promise.
    foreign(name).map(|address| unsafe { std::mem::transmute_copy(&address) }).ok_or_else(missing)
}

fn mpi_outcome(what: &'static str, code: c_int) -> Result<()> {
    (code == 0).then_some(()).ok_or(Error::System { what, source_name: "MPI", code })
}

/// Joins the ranks of a communicator. `H` is MPI's type of handles, and `byte` is `MPI_BYTE`.
///
/// # Safety
///
/// Both handles are valid.
unsafe fn through_mpi<H: Copy + Send + 'static>(
    builder: &Builder,
    communicator: H,
    byte: H,
) -> Result<Job> {
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    type Number<H> = unsafe extern "C" fn(H, *mut c_int) -> c_int;
    type Gather<H> = unsafe extern "C" fn(*const u8, c_int, H, *mut u8, c_int, H, H) -> c_int;
    let (mut is_initialised, mut rank, mut size) = (0, 0, 0);
    // SAFETY: these are the standard's signatures, and the caller vouches for the handles.
    let all_gather = unsafe {
        function::<Query>(c"MPI_Initialized")?(&mut is_initialised);
        if is_initialised == 0 {
            return Err(cannot_start("call MPI_Init before giving NVSHMEM a communicator"));
        }
        #[cfg(feature = "ro-mpi")]
        if farput::command::may_share_mpi() {
            const THREAD_MULTIPLE: c_int = 3;
            let mut level = 0;
            function::<Query>(c"MPI_Query_thread")?(&mut level);
            // Only then can farput's threads call MPI beside the program's.
            if level == THREAD_MULTIPLE {
                // In MPICH, the handle is its own integer, and this function is a macro.
                let to_integer = function::<unsafe extern "C" fn(H) -> c_int>(c"MPI_Comm_c2f");
                let handle = to_integer.map_or_else(
                    |_| std::mem::transmute_copy(&communicator),
                    |convert| convert(communicator),
                );
                return builder.start_with_communicator(handle);
            }
        }
        mpi_outcome(
            "MPI_Comm_rank",
            function::<Number<H>>(c"MPI_Comm_rank")?(communicator, &mut rank),
        )?;
        mpi_outcome(
            "MPI_Comm_size",
            function::<Number<H>>(c"MPI_Comm_size")?(communicator, &mut size),
        )?;
        function::<Gather<H>>(c"MPI_Allgather")?
    };
    let gather = move |mine: &[u8], all: &mut [u8]| {
        let (from, len, to) = (mine.as_ptr(), mine.len() as c_int, all.as_mut_ptr());
        // SAFETY: `all` has room for every rank's bytes.
        mpi_outcome("MPI_Allgather", unsafe {
            all_gather(from, len, byte, to, len, byte, communicator)
        })
    };
    builder.start_with_bootstrap(Through { rank: rank as usize, size: size as usize, gather })
}

/// Joins the PEs of farput's OpenSHMEM job, or else of another library's.
fn through_shmem(builder: &Builder) -> Result<Job> {
    type Number = unsafe extern "C" fn() -> c_int;
    let why_not = match crate::shmem::shared_job() {
        Ok(job) => return through_job(builder, job),
        Err(why_not) => why_not,
    };
    if foreign(c"shmem_my_pe").is_none() {
        return Err(cannot_start(format!("OpenSHMEM has no job to join: {why_not}")));
    }
    let gather = |mine: &[u8], all: &mut [u8]| {
        // SAFETY: these are the standard's signatures, and each copy has the length of `mine`.
        unsafe {
            let allocate = function::<unsafe extern "C" fn(usize) -> *mut u8>(c"shmem_malloc")?;
            let get = function::<unsafe extern "C" fn(*mut u8, *const u8, usize, c_int)>(
                c"shmem_getmem",
            )?;
            let shown = allocate(mine.len().max(1));
            if shown.is_null() {
                return Err(cannot_start("OpenSHMEM's heap is full"));
            }
            shown.copy_from(mine.as_ptr(), mine.len());
            function::<unsafe extern "C" fn()>(c"shmem_barrier_all")?();
            for (pe, place) in (0..).zip(all.chunks_mut(mine.len().max(1))) {
                get(place.as_mut_ptr(), shown, place.len(), pe);
            }
            // It begins with a barrier, so every PE has read its copy.
            function::<unsafe extern "C" fn(*mut u8)>(c"shmem_free")?(shown);
        }
        Ok(())
    };
    // SAFETY: both have this signature, and NVSHMEM asks that the program has called `shmem_init`.
    let [rank, size] =
        unsafe { [function::<Number>(c"shmem_my_pe")?(), function::<Number>(c"shmem_n_pes")?()] };
    builder.start_with_bootstrap(Through { rank: rank as usize, size: size as usize, gather })
}

/// Starts the job in the way that the program's `flags` name.
///
/// # Safety
///
/// The attributes hold what NVSHMEM asks for these flags.
pub(super) unsafe fn join(
    call: Call,
    builder: &Builder,
    flags: c_uint,
    attributes: Option<&Attributes>,
) -> Result<Job> {
    /// `MPI_BYTE` in MPICH and the libraries that follow its interface.
    const MPICH_BYTE: c_int = 0x4c00_010d;
    let given = || {
        attributes.unwrap_or_else(|| call.fail("these flags need attributes, but they are NULL"))
    };
    match flags {
        0 => builder.start(),
        // SAFETY: the caller vouches for the communicator, which is a pointer only in Open MPI.
        WITH_MPI => unsafe {
            let communicator = call.buffer("attr.mpi_comm", given().communicator.assume_init());
            match foreign(c"ompi_mpi_byte") {
                Some(byte) => through_mpi(builder, communicator.cast().read(), byte.expose_provenance()),
                None => through_mpi(builder, communicator.cast().read(), MPICH_BYTE),
            }
        },
        WITH_SHMEM => through_shmem(builder),
        // SAFETY: the caller vouches for the id.
        WITH_ID => unsafe {
            let Attributes { id, rank, size, .. } = given();
            let numbers = usize::try_from(rank.assume_init()).ok().zip(size.assume_init().try_into().ok());
            let Some((id, (rank, size))) = id.assume_init().as_ref().zip(numbers) else {
                call.fail("the attributes have no id, rank or size: call nvshmemx_set_attr_uniqueid_args")
            };
            builder.start_with_id(UniqueId::from_bytes(id)?, rank, size)
        },
        _ => call.fail(format_args!(
            "the flags are {flags}: use 0, or one of NVSHMEMX_INIT_WITH_MPI_COMM, _SHMEM and _UNIQUEID"
        )),
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_get_id(call: Call, id: Out<Id>) {
    call.give(id, call.check(UniqueId::networked()).to_bytes());
}

fn writable(call: Call, attributes: Option<&mut Attributes>) -> &mut Attributes {
    attributes.unwrap_or_else(|| call.fail("the attributes are NULL"))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_set_id(
    call: Call,
    attributes: Option<&mut Attributes>,
    id: *const Id,
    rank: c_int,
    size: c_int,
) {
    let attributes = writable(call, attributes);
    attributes.id.write(id);
    attributes.rank.write(rank);
    attributes.size.write(size);
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_set_communicator(
    call: Call,
    attributes: Option<&mut Attributes>,
    communicator: *const c_void,
) {
    writable(call, attributes).communicator.write(communicator);
}
