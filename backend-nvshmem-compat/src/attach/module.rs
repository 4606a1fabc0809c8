//! The host's half of `farput/nvshmem.cuh`.

use std::ffi::c_void;
use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable};
use farput_core::{Error, Result};
use farput_gpu::cuda::{Program, Stream};
use farput_gpu::{Grid, Kernels, Platform};

use crate::Version;

/// Must equal `INTERFACE` in the header.
const INTERFACE: u64 = 3;

/// What a module needs. The header explains the fields.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Needs {
    interface: u64,
    version: [u64; 3],
    state_bytes: u64,
    table_bytes: u64,
    team_words: u64,
    most_pes: u64,
}

/// The addresses and sizes that a module is given.
#[expect(missing_docs, reason = "`Resources` in the header explains each field")]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Resources {
    pub pe: u64,
    pub size: u64,
    pub heap: u64,
    pub heap_size: u64,
    pub peers: u64,
    pub teams: u64,
    pub most_teams: u64,
    pub sync: u64,
    pub tables: u64,
    pub ring: u64,
    pub slots: u64,
    pub slot_bytes: u64,
    pub warp_slots: u64,
    pub complete: u64,
    pub quiet_issue: u64,
    pub quiet_ack: u64,
    pub consistency_issue: u64,
    pub consistency_ack: u64,
    pub exit_state: u64,
    pub exit_status: u64,
    pub timeout: u64,
    pub refusal: u64,
}

/// Where the teams' collectives keep their words.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TeamSync {
    /// The GPU's address for the first team's.
    pub first: u64,
    /// How many bytes each team has.
    pub stride: u64,
}

/// A wait on a stream for several variables, with a mask or a value for each.
#[expect(missing_docs, reason = "`Wait` in the header explains the fields")]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Wait {
    pub variables: u64,
    pub count: u64,
    pub bytes_each: u64,
    pub is_signed: u64,
    pub compare: u64,
    pub status: u64,
    pub values: u64,
    pub value: u64,
}

const NOT_PREPARED: Error = Error::Invalid {
    rule: "this module cannot be attached: build it with farput-nvcc, or compile it with -rdc=true and \
           -include farput/nvshmem.cuh, and link it with -lnvshmem_device",
};

/// Loaded code that holds NVSHMEM's device library and farput's header.
#[derive(Debug)]
pub struct Module {
    program: Program,
    needs: Needs,
    version: Version,
    /// The device address of the constant that holds NVSHMEM's state.
    state: u64,
    attached: bool,
}

/// Returns the device address and the contents of a module's variable.
fn read(program: &Program, name: &str) -> Result<(u64, Vec<u8>)> {
    let (address, len) = program.variable(name)?.ok_or(NOT_PREPARED)?;
    let mut bytes = vec![0; len];
    // SAFETY: the variable is as long as `bytes`.
    unsafe { program.gpu().download(NonNull::from(&mut bytes[..]).cast(), address, len) }?;
    Ok((address, bytes))
}

impl Module {
    /// Checks that `program` can be attached in a job of `pes`.
    pub fn open(program: Program, pes: usize) -> Result<Self> {
        // Attaching runs one of the module's kernels. Loading a binary is unsafe, so its loader
        // vouches for that kernel, but safe code can compile any source. Refusing source loses
        // nothing, since NVRTC cannot link NVSHMEM's device library.
        if program.is_from_source() {
            return Err(NOT_PREPARED);
        }
        let needs = bytemuck::try_pod_read_unaligned(&read(&program, "farput_nvshmem_needs")?.1);
        let rule =
            "the module has another version's farput/nvshmem.cuh: rebuild it with this one's";
        let needs = needs.ok().filter(|needs: &Needs| needs.interface == INTERFACE);
        let needs = needs.ok_or(Error::Invalid { rule })?;
        let version = Version::new(needs.version.map(|number| number as u32))?;

        let library = read(&program, "nvshmemi_device_lib_version_d")?.1;
        let (state, held) = read(&program, "nvshmemi_device_state_d")?;
        if library != bytemuck::bytes_of(&version.numbers())
            || held.len() as u64 != needs.state_bytes
        {
            let rule = "the module's NVSHMEM headers and device library must be of one version";
            return Err(Error::Invalid { rule });
        }
        if held.iter().any(|&byte| byte != 0) {
            let rule = "this module already belongs to a PE, or to NVSHMEM: load one for each PE";
            return Err(Error::Invalid { rule });
        }
        if pes as u64 > needs.most_pes {
            let (what, remedy) = ("PEs with NVSHMEM kernels", "NVSHMEM's barrier has no more room");
            return Err(Error::Limit { what, need: pes as u64, limit: needs.most_pes, remedy });
        }
        Ok(Self { program, needs, version, state, attached: false })
    }

    /// The loaded code.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The version of NVSHMEM that it was built with.
    pub fn version(&self) -> Version {
        self.version
    }

    /// How many words of symmetric memory its collectives need for each team.
    pub fn team_words(&self) -> usize {
        self.needs.team_words as usize
    }

    /// The GPU's address for the constant that holds NVSHMEM's state. No other module has it.
    pub fn state_address(&self) -> u64 {
        self.state
    }

    /// How many bytes of device memory its tables need.
    pub fn table_bytes(&self) -> usize {
        self.needs.table_bytes as usize
    }

    /// Runs the header's kernel that builds NVSHMEM's state, and installs that in the module.
    ///
    /// # Safety
    ///
    /// `resources` are as the header asks, and outlive `self`.
    pub unsafe fn attach(&mut self, stream: &Stream, resources: &Resources) -> Result<()> {
        let mut state = vec![0_u8; self.needs.state_bytes as usize];
        let arguments = [bytemuck::bytes_of(resources)];
        // SAFETY: the kernel takes the resources, and leaves the state after the tables' `TeamSync`.
        unsafe {
            stream.launch(&self.program, "farput_nvshmem_describe", (1, 1), &arguments)?;
            stream.synchronize()?;
            let copy = NonNull::from(&mut state[..]).cast();
            self.program.gpu().download(
                copy,
                resources.tables + size_of::<TeamSync>() as u64,
                state.len(),
            )?;
        }
        // Loading these later would wait for running kernels.
        self.program.prepare("farput_nvshmem_describe_team")?;
        self.program.prepare("farput_nvshmem_quiet")?;
        self.program.prepare("farput_nvshmem_wait")?;
        self.attached = true;
        self.set_state(&state)
    }

    /// Makes `handle` name the team in row `index` of the table, or no team if that row is empty, for
    /// all modules that share these resources.
    ///
    /// # Safety
    ///
    /// The module is attached with `resources`, which have that row. `handle` is below 256.
    pub unsafe fn describe_team(
        &self,
        stream: &Stream,
        resources: &Resources,
        (index, handle): (usize, i32),
    ) -> Result<TeamSync> {
        let [index, handle] = [index as u64, handle as u64].map(u64::to_ne_bytes);
        let (arguments, mut sync) =
            ([bytemuck::bytes_of(resources), &index, &handle], TeamSync::zeroed());
        // SAFETY: the kernel takes these, and leaves a `TeamSync` at the start of the tables.
        unsafe {
            stream.launch(&self.program, "farput_nvshmem_describe_team", (1, 1), &arguments)?;
            stream.synchronize()?;
            let copy = NonNull::from(&mut sync).cast();
            self.program.gpu().download(copy, resources.tables, size_of::<TeamSync>())?;
        }
        Ok(sync)
    }

    /// Queues a kernel that calls `nvshmem_quiet`.
    ///
    /// # Safety
    ///
    /// The stream is this GPU's, and the module stays attached until the kernel has ended.
    pub unsafe fn quiet_on(&self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the kernel takes one word, and the caller vouches for the rest.
        unsafe { self.program.enqueue(stream, c"farput_nvshmem_quiet", Grid::new(1, 1), &[0]) }
    }

    /// Queues a kernel that waits.
    ///
    /// # Safety
    ///
    /// As for [`quiet_on`](Self::quiet_on), and the GPU reaches the arrays that `wait` names.
    pub unsafe fn wait_on(&self, stream: *mut c_void, wait: Wait) -> Result<()> {
        let words: [u64; 8] = bytemuck::cast(wait);
        // SAFETY: the kernel takes a `Wait`, and the caller vouches for the rest.
        unsafe { self.program.enqueue(stream, c"farput_nvshmem_wait", Grid::new(1, 1), &words) }
    }

    fn set_state(&self, state: &[u8]) -> Result<()> {
        assert_eq!(state.len() as u64, self.needs.state_bytes);
        // SAFETY: `open` saw that the constant is this long.
        unsafe { self.program.gpu().upload(self.state, NonNull::from(state).cast(), state.len()) }
    }
}

impl Drop for Module {
    /// Clears NVSHMEM's state. If the code stays loaded, its kernels then fault instead of touching
    /// freed memory.
    fn drop(&mut self) {
        if self.attached {
            let _ = self.set_state(&vec![0; self.needs.state_bytes as usize]);
        }
    }
}
