//! The host's half of `farput/nvshmem.cuh`.

use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable};
use farput_core::{Error, Result};
use farput_gpu::Platform;
use farput_gpu::cuda::{Program, Stream};

use crate::Version;

/// Must equal `INTERFACE` in the header.
const INTERFACE: u64 = 2;

/// What a module needs. The header explains the fields.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Needs {
    interface: u64,
    version: [u64; 3],
    state_bytes: u64,
    table_bytes: u64,
    sync_words: u64,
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

const NOT_PREPARED: Error = Error::Invalid {
    rule: "this module cannot be attached: compile it with -rdc=true and -include farput/nvshmem.cuh, \
           and link it with -lnvshmem_device",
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

    /// How many words of symmetric memory its collectives need.
    pub fn sync_words(&self) -> usize {
        self.needs.sync_words as usize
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
        // SAFETY: the kernel takes the resources, and leaves the state at the start of the tables.
        unsafe {
            stream.launch(&self.program, "farput_nvshmem_describe", (1, 1), &arguments)?;
            stream.synchronize()?;
            let copy = NonNull::from(&mut state[..]).cast();
            self.program.gpu().download(copy, resources.tables, state.len())?;
        }
        self.attached = true;
        self.set_state(&state)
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
