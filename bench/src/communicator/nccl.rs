//! NCCL, loaded at run time from wherever `LD_LIBRARY_PATH` leads: its wheel's `lib` folder will do.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use anyhow::{Result, ensure};
use libloading::Library;

use super::case::{Call, Case, Type};

/// What NCCL needs to run several ranks on one GPU, at its best, with no network.
pub const ENVIRONMENT: [(&str, &str); 6] = [
    ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
    ("NCCL_RUNTIME_CONNECT", "0"),
    ("NCCL_GRAPH_MIXING_SUPPORT", "0"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_RAS_ENABLE", "0"),
    ("NCCL_SOCKET_IFNAME", "lo"),
];

/// The first version that takes several ranks on one GPU.
const OLDEST: c_int = 23000;
const SUM: c_int = 0;

type Handle = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId([u8; 128]);

/// `ncclConfig_t` as version 2.18 has it. Later ones fill in the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
    least_blocks: c_int,
    most_blocks: c_int,
    network: *const c_char,
    split_share: c_int,
}

/// Calls a function of the library, whose arguments must have exactly the types that it takes.
macro_rules! call {
    ($nccl:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let function = $nccl.library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name).as_bytes())?;
        let code = function($($argument),*);
        ensure!(code == 0, "{} failed with code {code}", stringify!($name));
    }};
}

pub struct Nccl {
    library: Library,
    version: c_int,
}

impl Nccl {
    pub fn load() -> Result<Self> {
        // SAFETY: loading NCCL runs only its own initialisers.
        let mut nccl = Self { library: unsafe { Library::new("libnccl.so.2") }?, version: 0 };
        // SAFETY: that is the function's type.
        unsafe { call!(nccl, ncclGetVersion(&raw mut nccl.version => *mut c_int)) };
        ensure!(
            nccl.version >= OLDEST,
            "{} takes only one rank on a GPU: use 2.30 or later",
            nccl.name()
        );
        Ok(nccl)
    }

    pub fn name(&self) -> String {
        format!("NCCL {}.{}.{}", self.version / 10000, self.version / 100 % 100, self.version % 100)
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: that is the function's type.
        unsafe { call!(self, ncclGetUniqueId(&raw mut id => *mut UniqueId)) };
        Ok(id)
    }

    /// All ranks call it together, each on a thread whose current GPU is the one to use.
    pub fn join(&self, id: UniqueId, rank: usize, size: usize) -> Result<Rank<'_>> {
        const UNSET: c_int = c_int::MIN;
        let (rank, size, mut handle) = (rank as c_int, size as c_int, ptr::null_mut());
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21800,
            blocking: UNSET,
            cluster_size: UNSET,
            least_blocks: UNSET,
            // All ranks' blocks must fit on the GPU at once.
            most_blocks: 128 / size,
            network: ptr::null(),
            split_share: UNSET,
        };
        // SAFETY: that is the function's type.
        unsafe {
            call!(self, ncclCommInitRankConfig(&raw mut handle => *mut Handle, size => c_int, id => UniqueId, rank => c_int, &raw mut config => *mut Config));
        }
        Ok(Rank { nccl: self, handle, rank, size })
    }
}

/// One rank's communicator.
pub struct Rank<'a> {
    nccl: &'a Nccl,
    handle: Handle,
    rank: c_int,
    size: c_int,
}

impl Rank<'_> {
    /// # Safety
    ///
    /// The arrays have `case.bytes` each, and they and the stream outlive the call's kernel.
    pub unsafe fn enqueue(&self, case: &Case, [to, from]: [u64; 2], stream: Handle) -> Result<()> {
        let Self { nccl, handle, rank, size } = *self;
        let kind: c_int = match case.element {
            Type::U8 => 1,
            Type::F32 => 7,
            Type::Bfloat16 => 9,
        };
        let count = case.count(size as usize);
        // SAFETY: these are the functions' types, and the caller vouches for the rest.
        unsafe {
            macro_rules! collective {
                ($name:ident $(, $number:expr)*) => {
                    call!(nccl, $name(from => u64, to => u64, count => usize, kind => c_int, $($number => c_int,)* handle => Handle, stream => Handle))
                };
            }
            match case.call {
                Call::AllReduce => collective!(ncclAllReduce, SUM),
                Call::Reduce => collective!(ncclReduce, SUM, 0),
                Call::ReduceScatter => collective!(ncclReduceScatter, SUM),
                Call::AllGather => collective!(ncclAllGather),
                Call::Broadcast => collective!(ncclBroadcast, 0),
                Call::AllToAll => collective!(ncclAlltoAll),
                Call::SendReceive => {
                    let [next, previous] = [1, size - 1].map(|step| (rank + step) % size);
                    call!(nccl, ncclGroupStart());
                    call!(nccl, ncclSend(from => u64, count => usize, kind => c_int, next => c_int, handle => Handle, stream => Handle));
                    call!(nccl, ncclRecv(to => u64, count => usize, kind => c_int, previous => c_int, handle => Handle, stream => Handle));
                    call!(nccl, ncclGroupEnd());
                }
            }
        }
        Ok(())
    }

    pub fn leave(self) -> Result<()> {
        // SAFETY: that is the function's type, and the handle is not used again.
        unsafe { call!(self.nccl, ncclCommDestroy(self.handle => Handle)) };
        Ok(())
    }
}
