//! Domains, registrations and queues, and which queue pairs reach each other.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use farput::farput_core::Region;
use farput::gpu::mlx5::Keyed;
use rdma_sys::ibv_qp_state::*;
use rdma_sys::*;

use super::devices::nic_of;
use super::{Cluster, Nic, blank, refuse, with_cluster};
use crate::mlx5::queue::{Behaviour, Queue};

/// The stand-in's requests fill one slot, where mlx5's may fill several.
const MOST_INLINE: u32 = 28;

/// A protection domain, or a parent domain, whose memory is that of the one that it is built on.
#[repr(C)]
struct Domain {
    public: ibv_pd,
    protection: u32,
}

/// What the driver knows of a queue pair. The model has its memory, under the same number.
pub(super) struct QueuePair {
    nic: usize,
    protection: u32,
    pub completions: u32,
    pub capacity: ibv_qp_cap,
    /// Its state, and what each change of state has given.
    pub attributes: ibv_qp_attr,
    /// The id of each request whose completion has not been taken, and whether it asked for one.
    pub requests: VecDeque<(u64, bool)>,
    pub posted: u64,
}

// SAFETY: its structures hold no pointers.
unsafe impl Send for QueuePair {}

fn new_domain(context: *mut ibv_context, uses: &[u32], protection: Option<u32>) -> *mut ibv_pd {
    let handle = with_cluster(|cluster| cluster.create(uses));
    let protection = protection.unwrap_or(handle);
    Box::into_raw(Box::new(Domain { public: ibv_pd { context, handle }, protection })).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the device is open.
    new_domain(context, &[unsafe { (*context).cmd_fd } as u32], None)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(domain: *mut Domain) -> c_int {
    // SAFETY: `new_domain` made it.
    with_cluster(|cluster| unsafe { cluster.destroy(domain, (*domain).public.handle) })
}

#[repr(C)]
struct ThreadDomain(ibv_td, u32);

pub(super) unsafe extern "C" fn alloc_td(
    context: *mut ibv_context,
    wanted: *mut ibv_td_init_attr,
) -> *mut ibv_td {
    // SAFETY: both are valid.
    let (device, mask) = unsafe { ((*context).cmd_fd as u32, (*wanted).comp_mask) };
    if mask != 0 {
        return refuse(libc::EINVAL);
    }
    let handle = with_cluster(|cluster| cluster.create(&[device]));
    Box::into_raw(Box::new(ThreadDomain(ibv_td { context }, handle))).cast()
}

pub(super) unsafe extern "C" fn dealloc_td(domain: *mut ibv_td) -> c_int {
    let domain = domain.cast::<ThreadDomain>();
    // SAFETY: `alloc_td` made it.
    with_cluster(|cluster| unsafe { cluster.destroy(domain, (*domain).1) })
}

pub(super) unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    wanted: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the attributes name live domains.
    let (base, threads) =
        unsafe { ((*(*wanted).pd).handle, (*(*wanted).td.cast::<ThreadDomain>()).1) };
    new_domain(context, &[base, threads], Some(base))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(
    domain: &Domain,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *mut ibv_mr {
    let Some(host) = NonNull::new(addr.cast::<u8>()) else { return refuse(libc::EFAULT) };
    with_cluster(|cluster| {
        if cluster.is_fork_safe {
            let within = addr.addr() % crate::mlx5::page_size();
            // SAFETY: it changes only what a child inherits.
            unsafe { libc::madvise(addr.byte_sub(within), within + length, libc::MADV_DONTFORK) };
        }
        cluster.has_registered = true;
        let handle = cluster.create(&[domain.public.handle]);
        let (memory, owner) = (&mut cluster.model.state().memory, domain.protection as usize);
        let mut key = |remote| memory.register(owner, &Region::on_host(host, length), remote).key;
        let open = access & ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0 != 0;
        let (lkey, rkey) = (key(false), if open { key(true) } else { 0 });
        Box::into_raw(Box::new(ibv_mr { addr, length, handle, lkey, rkey, ..blank() }))
    })
}

/// The GPU's memory is the host's here, so the NIC reaches it at the address that it is named by.
#[unsafe(no_mangle)]
extern "C" fn ibv_reg_dmabuf_mr(
    domain: &Domain,
    _offset: u64,
    length: usize,
    address: u64,
    _file: c_int,
    access: u32,
) -> *mut ibv_mr {
    with_cluster(|cluster| cluster.dma_bufs += 1);
    ibv_reg_mr(domain, ptr::with_exposed_provenance_mut(address as usize), length, access)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int {
    // SAFETY: `ibv_reg_mr` made it.
    with_cluster(|cluster| unsafe {
        let ibv_mr { addr, length, handle, lkey, rkey, .. } = *region;
        let within = addr.addr() % crate::mlx5::page_size();
        libc::madvise(addr.byte_sub(within), within + length, libc::MADV_DOFORK);
        for key in [lkey, rkey].into_iter().filter(|&key| key != 0) {
            cluster.model.state().memory.deregister(key);
        }
        cluster.destroy(region, handle)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    entries: c_int,
    _: *mut c_void,
    _: *mut ibv_comp_channel,
    _: c_int,
) -> *mut ibv_cq {
    // SAFETY: the device is open.
    let handle = with_cluster(|cluster| cluster.create(&[unsafe { (*context).cmd_fd } as u32]));
    let cqe = (entries as u32 + 1).next_power_of_two() as c_int - 1;
    Box::into_raw(Box::new(ibv_cq { context, handle, cqe, ..blank() }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int {
    // SAFETY: `ibv_create_cq` made it.
    with_cluster(|cluster| unsafe { cluster.destroy(queue, (*queue).handle) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(domain: *mut ibv_pd, wanted: &ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the objects are live.
    unsafe { create_pair(domain, wanted.send_cq, wanted.cap, wanted.qp_type) }
}

/// # Safety
///
/// The objects are live.
pub(super) unsafe fn create_pair(
    pd: *mut ibv_pd,
    send_cq: *mut ibv_cq,
    capacity: ibv_qp_cap,
    qp_type: ibv_qp_type::Type,
) -> *mut ibv_qp {
    // SAFETY: the caller vouches for them.
    let (Domain { public: ibv_pd { context, handle }, protection }, completions, nic) =
        unsafe { (pd.cast::<Domain>().read(), (*send_cq).handle, nic_of((*(*pd).context).device)) };
    if qp_type != ibv_qp_type::IBV_QPT_RC || capacity.max_inline_data > MOST_INLINE {
        return refuse(libc::EINVAL);
    }
    with_cluster(|cluster| {
        let in_use = cluster.pairs.values().filter(|pair| pair.nic == nic).count();
        if in_use >= cluster.nics[nic].max_qp as usize {
            return refuse(libc::ENOMEM);
        }
        let qp_num = cluster.create(&[handle, completions]);
        // mlx5 gives each request four slots, which the longest that verbs has would fill.
        let slots = (4 * capacity.max_send_wr).next_power_of_two();
        let (from, behaviour) = (protection as usize, Behaviour { slots, ..Behaviour::default() });
        let mut queue =
            Queue::new(from, from, qp_num, Keyed::default(), &behaviour).expect("it is small");
        queue.is_cut = true;
        cluster.model.state().queues.insert(qp_num, queue);
        let (attributes, requests) = (blank(), VecDeque::new());
        let pair =
            QueuePair { nic, protection, completions, capacity, attributes, requests, posted: 0 };
        cluster.pairs.insert(qp_num, pair);
        Box::into_raw(Box::new(ibv_qp { context, pd, send_cq, qp_num, qp_type, ..blank() }))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(pair: *mut ibv_qp) -> c_int {
    // SAFETY: `create_pair` made it.
    with_cluster(|cluster| unsafe {
        let number = (*pair).qp_num;
        cluster.pairs.remove(&number);
        cluster.model.state().queues.remove(&number);
        cluster.rewire();
        cluster.destroy(pair, number)
    })
}

/// The attributes that a change of state must give, if it is allowed.
fn required(from: ibv_qp_state::Type, to: ibv_qp_state::Type) -> Option<u32> {
    use ibv_qp_attr_mask as Mask;
    let attributes: &[Mask] = match (from, to) {
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => &[],
        (IBV_QPS_RESET, IBV_QPS_INIT) => {
            &[Mask::IBV_QP_PKEY_INDEX, Mask::IBV_QP_PORT, Mask::IBV_QP_ACCESS_FLAGS]
        }
        (IBV_QPS_INIT, IBV_QPS_RTR) => &[
            Mask::IBV_QP_AV,
            Mask::IBV_QP_PATH_MTU,
            Mask::IBV_QP_DEST_QPN,
            Mask::IBV_QP_RQ_PSN,
            Mask::IBV_QP_MAX_DEST_RD_ATOMIC,
            Mask::IBV_QP_MIN_RNR_TIMER,
        ],
        (IBV_QPS_RTR, IBV_QPS_RTS) => &[
            Mask::IBV_QP_TIMEOUT,
            Mask::IBV_QP_RETRY_CNT,
            Mask::IBV_QP_RNR_RETRY,
            Mask::IBV_QP_SQ_PSN,
            Mask::IBV_QP_MAX_QP_RD_ATOMIC,
        ],
        _ => return None,
    };
    Some(attributes.iter().fold(Mask::IBV_QP_STATE.0, |all, one| all | one.0))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(public: &ibv_qp, given: &ibv_qp_attr, mask: u32) -> c_int {
    with_cluster(|cluster| {
        let pair = cluster.pairs.get_mut(&public.qp_num).expect("it is live");
        let (known, nic) = (&mut pair.attributes, &cluster.nics[pair.nic]);
        if required(known.qp_state, given.qp_state) != Some(mask) {
            return libc::EINVAL;
        }
        match given.qp_state {
            IBV_QPS_INIT => known.pkey_index = given.pkey_index,
            IBV_QPS_RTR => {
                // On RoCE the kernel looks for the peer's MAC address now.
                let is_peer =
                    |other: &Nic| other.network == nic.network && is_named(other, &given.ah_attr);
                if nic.ethernet && !cluster.nics.iter().any(is_peer) {
                    return libc::ENETUNREACH;
                }
                (known.ah_attr, known.dest_qp_num) = (given.ah_attr, given.dest_qp_num);
                known.rq_psn = given.rq_psn;
            }
            IBV_QPS_RTS => known.sq_psn = given.sq_psn,
            _ => {
                cluster.model.state().queues.get_mut(&public.qp_num).expect("it is live").failed =
                    true
            }
        }
        known.qp_state = given.qp_state;
        cluster.rewire();
        0
    })
}

/// Whether `address` has a global header that names `nic`.
fn is_named(nic: &Nic, address: &ibv_ah_attr) -> bool {
    // SAFETY: any bytes are a GID.
    address.is_global != 0 && nic.gids.contains(&unsafe { address.grh.dgid.raw }.into())
}

impl Cluster {
    /// Whether packets of `from` are addressed so that they get to the port of `to`.
    fn delivers(&self, from: &QueuePair, to: &QueuePair) -> bool {
        let (here, there, address) =
            (&self.nics[from.nic], &self.nics[to.nic], &from.attributes.ah_attr);
        let key = |nic: &Nic, pair: &QueuePair| {
            nic.partition_keys[usize::from(pair.attributes.pkey_index)]
        };
        let (mine, theirs) = (key(here, from), key(there, to));
        let subnet = |nic: &Nic| nic.gids[0].segments()[3];
        let arrives = if here.ethernet {
            is_named(there, address)
        } else if subnet(here) == subnet(there) {
            address.dlid == there.lid
        } else {
            let router_lid = there.gids.get(1).map(|gid| gid.segments()[2]);
            is_named(there, address) && Some(address.dlid) == router_lid
        };
        let same_partition = (mine ^ theirs) & 0x7fff == 0 && (mine | theirs) & 0x8000 != 0;
        here.network == there.network && arrives && same_partition
    }

    /// Tells the model where each queue pair now leads, if anywhere.
    fn rewire(&self) {
        let mut model = self.model.state();
        for (number, pair) in &self.pairs {
            let partner = self.pairs.get(&pair.attributes.dest_qp_num).filter(|partner| {
                let theirs = &partner.attributes;
                matches!(theirs.qp_state, IBV_QPS_RTR | IBV_QPS_RTS)
                    && (theirs.dest_qp_num, theirs.rq_psn) == (*number, pair.attributes.sq_psn)
                    && self.delivers(pair, partner)
                    && self.delivers(partner, pair)
            });
            let queue = model.queues.get_mut(number).expect("each pair has one");
            queue.is_cut = partner.is_none();
            queue.to = partner.map_or(queue.to, |partner| partner.protection as usize);
        }
    }
}
