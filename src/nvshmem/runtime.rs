//! What `nvshmem_init` sets up for kernels: the state that all of a PE's modules share, and their teams.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use farput_backend_nvshmem_compat::Version;
use farput_backend_nvshmem_compat::attach::{self, Module, Resources, TeamSync};
use farput_core::checks::require;
use farput_core::{Symmetric, Team};
use farput_gpu::cuda::Stream;
use farput_gpu::{Buffer, Platform};

use super::served::{self, Options, Served};
use crate::{Error, Job, Result};

/// NVSHMEM's predefined teams have the first rows of the table, and the same numbers as handles.
const PREDEFINED: usize = 4;
/// farput's own first slots, for the world and the shared team. Any other team's row follows from
/// its slot, which is the same on all its members.
const BUILT_IN_SLOTS: usize = 2;
const MOST_SLOTS: usize = 64;
/// The handle of the first team that is not predefined. NVSHMEM keeps some lower ones for itself.
const FIRST_HANDLE: usize = 16;
/// The words for each team when no module has said how many it needs. Every known version fits.
const TEAM_WORDS: usize = 720_896;

/// Serves any number of modules of NVSHMEM kernels on one PE, with one ring and one set of teams.
///
/// Their kernels must end before it is dropped. [`Job::nvshmem`] makes one for a single module.
#[derive(Debug)]
pub struct Runtime<'job> {
    job: &'job Job,
    options: Options,
    platform: Arc<dyn Platform>,
    heaps: Vec<u64>,
    /// It is dropped before `shared`, so that no module is left with addresses of freed memory.
    state: Mutex<State>,
    /// The first module brings this about, since the ring's format depends on its version.
    shared: OnceLock<Shared>,
    sync: Option<Symmetric<'job, u64>>,
    team_words: usize,
}

#[derive(Debug)]
struct State {
    modules: Vec<Arc<Module>>,
    /// Each row's members. An unused row has none.
    teams: Vec<Vec<usize>>,
    /// The rows that have changed since kernels last heard of them.
    changed: Vec<usize>,
    /// It is unknown until a module has been attached, and so no kernel has used those words.
    team_sync: Option<TeamSync>,
}

#[derive(Debug)]
struct Shared {
    version: Version,
    stream: Stream,
    resources: Resources,
    _buffers: (Buffer<u8>, Buffer<i32>),
    served: Served,
}

fn handle_of(row: usize) -> i32 {
    (if row < PREDEFINED { row } else { row - PREDEFINED + FIRST_HANDLE }) as i32
}

impl<'job> Runtime<'job> {
    /// All PEs call it together. `first` is a module that is about to be attached, if there is one.
    pub fn new(job: &'job Job, options: Options, first: Option<&Module>) -> Result<Self> {
        let (pe, platform) = (job.context(), job.gpu()?);
        require(options.teams <= MOST_SLOTS - BUILT_IN_SLOTS, "kernels can have 62 teams at most")?;
        let node_ranks = attach::agree(pe, first.map(Module::version), options.direct)?;
        let heaps = served::heaps(&job.instance, &platform, options)?;
        let mut teams = attach::predefined_teams(pe, &node_ranks, &heaps).to_vec();
        teams.resize(PREDEFINED + options.teams, Vec::new());
        let team_words = first.map_or(TEAM_WORDS, Module::team_words);
        let sync = Some(pe.alloc_zeroed(teams.len() * team_words)?);
        let changed = (0..PREDEFINED).collect();
        let state = Mutex::new(State { modules: Vec::new(), teams, changed, team_sync: None });
        Ok(Self { job, options, platform, heaps, state, shared: OnceLock::new(), sync, team_words })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn sync(&self) -> &Symmetric<'job, u64> {
        self.sync.as_ref().expect("it is taken only just before the runtime is dropped")
    }

    fn share(&self, module: &Module, teams: &[Vec<usize>]) -> Result<Shared> {
        let (pe, version) = (self.job.context(), module.version());
        let (instance, platform) = (&self.job.instance, &self.platform);
        let served = Served::new(instance, platform, version, self.options, self.sync().into())?;
        let rows: Vec<_> =
            teams.iter().flat_map(|team| attach::team_row(team, pe.size())).collect();
        let tables = Buffer::zeroed(platform, module.table_bytes())?;
        let rows = Buffer::from_slice(platform, &rows)?;
        let resources = served.state.resources(pe.world(), &tables, &rows);
        let stream = module.program().gpu().stream()?;
        Ok(Shared { version, stream, resources, _buffers: (tables, rows), served })
    }

    /// Gives a module NVSHMEM's state, as `nvshmemx_cumodule_init` does. Peers take no part.
    ///
    /// The result must be dropped before the runtime is, or its kernels must not run afterwards.
    pub fn attach(&self, mut module: Module) -> Result<Arc<Module>> {
        let (one, other) =
            (self.job.cuda()?.ordinal() as u64, module.program().gpu().ordinal() as u64);
        if one != other {
            return Err(Error::Mismatch { what: "the GPU of a PE and of its module", one, other });
        }
        let mut state = self.state();
        let rule = "all modules of a PE must be built with one version of NVSHMEM";
        require(module.team_words() <= self.team_words, rule)?;
        let shared = match self.shared.get() {
            Some(shared) => shared,
            None => self.share(&module, &state.teams).map(|new| self.shared.get_or_init(|| new))?,
        };
        require(module.version() == shared.version, rule)?;
        // SAFETY: the resources are as the header asks. Launching the module's other kernels is
        // unsafe, and whoever does so keeps the runtime.
        unsafe { module.attach(&shared.stream, &shared.resources) }?;
        let module = Arc::new(module);
        state.modules.push(module.clone());
        self.publish(&mut state).map(|()| module)
    }

    /// Forgets the modules that `is_gone` picks, as `nvshmemx_cumodule_finalize` does.
    pub fn detach(&self, is_gone: impl Fn(&Module) -> bool) {
        self.state().modules.retain(|module| !is_gone(module));
    }

    /// The attached modules, oldest first.
    pub fn modules(&self) -> Vec<Arc<Module>> {
        self.state().modules.clone()
    }

    /// Tells kernels of the teams that have changed, if there is a module to do so.
    fn publish(&self, state: &mut State) -> Result<()> {
        let Some((shared, module)) = self.shared.get().zip(state.modules.first()) else {
            return Ok(());
        };
        while let Some(index) = state.changed.pop() {
            let row = attach::team_row(&state.teams[index], self.job.context().size());
            let (len, resources) = (size_of_val(&row[..]), &shared.resources);
            // SAFETY: the table has a row of this length for each of `state.teams`, the module is
            // attached with these resources, and there are fewer than 100 handles.
            state.team_sync = Some(unsafe {
                let place = resources.teams + (index * len) as u64;
                self.platform.upload(place, NonNull::from(&row[..]).cast(), len)?;
                module.describe_team(&shared.stream, resources, (index, handle_of(index)))?
            });
        }
        Ok(())
    }

    fn row_of(&self, team: &Team<'_>) -> Result<usize> {
        let (slot, _) = team.identity(self.job.context().world())?;
        let rule = "kernels know the world and the shared team by NVSHMEM's own handles";
        let nth = slot.checked_sub(BUILT_IN_SLOTS).ok_or(Error::Invalid { rule })?;
        let (need, limit) = (nth as u64 + 1, self.options.teams as u64);
        let remedy = "destroy some, or raise NVSHMEM_MAX_TEAMS or `Options::teams`";
        let full = Error::Limit { what: "teams for NVSHMEM's kernels", need, limit, remedy };
        (need <= limit).then_some(PREDEFINED + nth).ok_or(full)
    }

    /// Lets kernels use a team that was split off, and returns its `nvshmem_team_t`. All its members
    /// call it together, and get the same handle.
    pub fn add_team(&self, team: &Team<'_>) -> Result<i32> {
        let (pe, row, mut state) = (self.job.context(), self.row_of(team)?, self.state());
        if let Some(TeamSync { first, stride }) = state.team_sync {
            // An earlier team in this row has left its counts there.
            let pool =
                self.served().expect("a module has been attached").address(self.sync().into())?;
            let (start, len) = ((first - pool) as usize / 8, stride as usize / 8);
            pe.write(self.sync().slice(start + row * len..)?.slice(..len)?, &vec![0; len])?;
        }
        state.teams[row] = team.pes().collect();
        state.changed.push(row);
        self.publish(&mut state)?;
        drop(state);
        pe.sync(team).map(|()| handle_of(row))
    }

    /// Undoes [`add_team`](Self::add_team). Its kernels must have ended. Peers take no part.
    pub fn remove_team(&self, team: &Team<'_>) -> Result<()> {
        let (row, mut state) = (self.row_of(team)?, self.state());
        state.teams[row].clear();
        state.changed.push(row);
        self.publish(&mut state)
    }

    /// The members of NVSHMEM's predefined teams, by handle.
    pub fn predefined_teams(&self) -> Vec<Vec<usize>> {
        self.state().teams[..PREDEFINED].to_vec()
    }

    /// For each PE, the address at which kernels reach its heap, or 0.
    pub fn heaps(&self) -> &[u64] {
        &self.heaps
    }

    /// Why its kernels have been stopped, if they have.
    pub fn check(&self) -> Result<()> {
        self.served().map_or(Ok(()), Served::check)
    }

    /// Completes all that kernels which have ended have sent.
    pub fn quiet(&self) -> Result<()> {
        self.served().map_or(Ok(()), Served::quiet)
    }

    pub(super) fn served(&self) -> Option<&Served> {
        self.shared.get().map(|shared| &shared.served)
    }

    pub(super) fn end_proxy(&mut self) {
        self.shared.get_mut().into_iter().for_each(|shared| shared.served.end_proxy());
    }

    /// The teams' words, for the caller to free once it has dropped the runtime.
    pub(super) fn take_sync(&mut self) -> Option<Symmetric<'job, u64>> {
        self.sync.take()
    }
}
