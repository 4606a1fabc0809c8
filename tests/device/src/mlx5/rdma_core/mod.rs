//! A stand-in for rdma-core's `libibverbs` and `libmlx5`, on the model of the NIC. The program
//! defines their functions itself, so farput's real set-up code runs.
//!
//! It behaves as rdma-core does, with two exceptions. Each queue pair has a doorbell of its own,
//! since ordinary memory would lose doorbell writes that come close together. And there is no
//! sysfs, so ports have no speed, no place and no RoCE version.

pub mod cases;
mod devices;
mod mlx5dv;
mod objects;
mod posting;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;
use std::sync::{Mutex, MutexGuard};

use objects::QueuePair;

use super::model::Model;
use super::queue::Behaviour;
use crate::{Outcome, ensure};

/// A NIC with one port.
#[derive(Clone, Debug)]
pub struct Nic {
    pub machine: usize,
    pub name: &'static str,
    /// Packets pass only between the ports of one network.
    pub network: usize,
    pub ethernet: bool,
    /// On InfiniBand, bytes 6 and 7 of the first name the subnet.
    pub gids: Vec<Ipv6Addr>,
    pub lid: u16,
    pub partition_keys: Vec<u16>,
    pub max_qp: i32,
    pub max_cqe: i32,
    pub is_mlx5: bool,
    /// Whether its provider is new enough for them.
    pub has_thread_domains: bool,
}

impl Nic {
    /// An InfiniBand port, on network 0, whose addresses come from `lid`.
    pub fn new(machine: usize, name: &'static str, lid: u16) -> Self {
        Self {
            machine,
            name,
            network: 0,
            ethernet: false,
            gids: vec![Ipv6Addr::new(0xfe80, 0, 0, 0, 0xc42, 0, machine as u16, lid)],
            lid,
            partition_keys: vec![0xffff],
            max_qp: 1 << 17,
            max_cqe: (1 << 22) - 1,
            is_mlx5: true,
            has_thread_domains: true,
        }
    }
}

/// All that the libraries and the kernel's driver know.
struct Cluster {
    nics: Vec<Nic>,
    model: Model,
    /// The handles of the live objects, each with those that it uses.
    objects: BTreeMap<u32, Vec<u32>>,
    last_handle: u32,
    pairs: BTreeMap<u32, QueuePair>,
    /// The completion queues that `mlx5dv_init_obj` has handed over.
    exposed: BTreeSet<u32>,
    /// The kernel lacks copy-on-fork, so `ibv_fork_init` must come before the first registration.
    is_fork_safe: bool,
    has_registered: bool,
    /// How many registrations have been of a dma-buf.
    dma_bufs: usize,
}

static CLUSTER: Mutex<Option<Cluster>> = Mutex::new(None);

thread_local! {
    /// The machine whose NICs this thread finds.
    static MACHINE: Cell<usize> = const { Cell::new(0) };
}

fn lock() -> MutexGuard<'static, Option<Cluster>> {
    CLUSTER.lock().expect("a panic in the libraries ends the program")
}

fn with_cluster<T>(action: impl FnOnce(&mut Cluster) -> T) -> T {
    action(lock().as_mut().expect("verbs is called only within `run_on`"))
}

impl Cluster {
    /// Notes a new object, which keeps those that it `uses` from being destroyed.
    fn create(&mut self, uses: &[u32]) -> u32 {
        self.last_handle += 1;
        self.objects.insert(self.last_handle, uses.into());
        self.last_handle
    }

    /// Frees an object, or says `EBUSY`.
    ///
    /// # Safety
    ///
    /// `object` is from `Box::into_raw`, and `handle` is its handle.
    unsafe fn destroy<T>(&mut self, object: *mut T, handle: u32) -> i32 {
        if self.objects.values().any(|uses| uses.contains(&handle)) {
            return libc::EBUSY;
        }
        self.objects.remove(&handle);
        // SAFETY: the caller vouches for it.
        drop(unsafe { Box::from_raw(object) });
        0
    }
}

/// One of rdma-core's plain structures, with all fields zero.
fn blank<T>() -> T {
    // SAFETY: this module uses it only for C structures, in which zero is valid everywhere.
    unsafe { std::mem::zeroed() }
}

/// How a call that makes an object fails.
fn refuse<T>(errno: i32) -> *mut T {
    // SAFETY: it is this thread's.
    unsafe { *libc::__errno_location() = errno };
    std::ptr::null_mut()
}

/// Runs `case` while these NICs exist. It must break no rule of theirs, and leave no object behind.
pub fn run_on(
    nics: Vec<Nic>,
    behaviour: Behaviour,
    case: impl FnOnce(&Model) -> Outcome,
) -> Outcome {
    let model = Model::new(Behaviour { largest: 1 << 30, ..behaviour });
    model.state().memory.use_real_addresses();
    *lock() = Some(Cluster {
        nics,
        model: model.clone(),
        objects: BTreeMap::new(),
        last_handle: 0,
        pairs: BTreeMap::new(),
        exposed: BTreeSet::new(),
        is_fork_safe: false,
        has_registered: false,
        dma_bufs: 0,
    });
    let outcome = case(&model);
    let left = lock().take().map_or(0, |cluster| cluster.objects.len());
    model.verdict().and(outcome).and(ensure(left == 0, "every object of verbs is destroyed"))
}
