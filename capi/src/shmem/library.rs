//! All that exists between initialisation and finalisation.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use farput::{Context, CoreError, Job, Owned};

use super::area::Area;
use super::constants::Constants;
use super::mapped;
use super::open::{CONTEXTS, Held, Objects, TEAMS, TeamState};
use super::statics::{self, Statics};
use crate::shared_job::SharedJob;

static LIBRARY: AtomicPtr<Library> = AtomicPtr::new(ptr::null_mut());
static WITHDRAWN: AtomicPtr<Library> = AtomicPtr::new(ptr::null_mut());

pub(super) struct Library {
    pub job: SharedJob,
    context: Owned<Context<'static>, Job>,
    pub heap: Area,
    /// The program's global and static variables. It is empty unless all PEs run the same executable.
    pub statics: Vec<Area>,
    pub constants: Constants,
    pub world: TeamState,
    pub shared: TeamState,
    pub objects: Objects,
    pub locks: Held,
    tables: mapped::Tables,
}

impl Library {
    #[inline]
    pub fn get() -> Option<&'static Self> {
        // SAFETY: it lives until `close`, and the standard allows no call beside that one.
        unsafe { LIBRARY.load(Acquire).as_ref() }
    }

    /// Makes `job` the process's own. All PEs call it together.
    pub fn open(job: Job, statics: Option<&Statics>) -> Result<&'static Self, CoreError> {
        let job = SharedJob::new(job);
        let context = job.context();
        let segment = context.world().heap();
        let start =
            segment.region.host.expect("the heap is the host's").as_ptr().expose_provenance();
        let heap = Area { addresses: start..start + segment.region.len, offset: segment.start };
        let statics = statics::attach(&context, statics)?;
        super::symbols::name_in_reports(&job, &statics);
        let constants = if statics.is_empty() { Vec::new() } else { statics::constants() };
        let library = Box::into_raw(Box::new(Self {
            context: job.own::<Context>(|job| Ok(job.context()))?,
            tables: mapped::Tables::new(&context, [&heap, statics.first().unwrap_or(&heap)]),
            heap,
            constants: Constants::add(&context, constants)?,
            statics,
            world: TeamState::new(job.own_team(context.team_world())?),
            shared: TeamState::new(job.own_team(context.team_shared())?),
            objects: Objects::default(),
            locks: Held::default(),
            job,
        }));
        LIBRARY.store(library, Release);
        // SAFETY: it was just made.
        let library = unsafe { &*library };
        library.tables.publish(&library.job);
        Ok(library)
    }

    /// Hides the library from all later calls, and returns it.
    pub fn withdraw() -> *mut Self {
        mapped::withdraw();
        let library = LIBRARY.swap(ptr::null_mut(), AcqRel);
        WITHDRAWN.store(library, Release);
        library
    }

    /// The library, if an exit has withdrawn it. In that case it is never freed.
    pub fn withdrawn() -> Option<&'static Self> {
        // SAFETY: `close` clears the pointer before it frees the library.
        unsafe { WITHDRAWN.load(Acquire).as_ref() }
    }

    /// Ends the job, and frees everything.
    ///
    /// # Safety
    ///
    /// The library is open, and no other thread is in a call.
    pub unsafe fn close() {
        CONTEXTS.retain(|_| false);
        TEAMS.retain(|_| false);
        let library = Self::withdraw();
        WITHDRAWN.store(ptr::null_mut(), Release);
        // SAFETY: `open` made the box.
        drop(unsafe { Box::from_raw(library) });
    }

    /// The default context.
    #[inline]
    pub fn context(&self) -> Context<'_> {
        *self.context.get()
    }

    /// The symmetric offset of `address`, and how many bytes of its segment lie from there on.
    #[inline]
    pub fn locate(&self, address: *const c_void) -> Option<(u64, usize)> {
        let address = address.addr();
        let mut areas = std::iter::once(&self.heap).chain(&self.statics);
        let Area { addresses, offset } = areas.find(|area| area.addresses.contains(&address))?;
        Some((offset + (address - addresses.start) as u64, addresses.end - address))
    }

    /// Whether `address` is that of one of the program's constants.
    pub fn is_constant(&self, address: *const c_void) -> bool {
        self.constants.offset(address, 1).is_some()
    }

    /// What to do about an address that is not symmetric.
    pub fn advice(&self, address: *const c_void) -> &'static str {
        if self.statics.is_empty() {
            statics::why_not_symmetric()
        } else if self.is_constant(address) {
            "it is a constant, which can only be a source, and only as far as the constants go"
        } else {
            "use memory from shmem_malloc, or a global or static variable of the executable"
        }
    }
}
