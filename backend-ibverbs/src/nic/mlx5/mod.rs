//! Queue pairs whose memory `mlx5dv` maps for direct use. Not run on a NIC.

pub(crate) mod library;

use std::ptr::NonNull;
use std::sync::Arc;

use farput_core::{Error, Result};
use library::{Library, Mlx5Cq, Mlx5Obj, Mlx5Qp, Mlx5QpInitAttr};
use rdma_sys::*;

use super::domain::{Domain, Owned, check};
use super::library::verbs;
use super::queues::{connect_pair, stop};
use super::{Mlx5Queue, Mlx5Queues, Path, extended, zeroed};

/// The driver gives each request room for the longest that verbs has, so this makes 1024 slots.
const REQUESTS: u32 = 256;
/// The driver adds 1, which makes twice as many as there are slots.
const COMPLETIONS: usize = 2047;
/// The bytes of a slot in either queue.
const SLOT: u32 = 64;

/// The fields drop in this order.
pub(super) struct Mlx5QueuePairs {
    pairs: Vec<(Owned<ibv_qp>, Owned<ibv_cq>)>,
    parent: Owned<ibv_pd>,
    /// A thread domain gives its pairs a doorbell register of their own. The others are shared with
    /// CPU threads, whose 64-byte writes a kernel's doorbell could land within.
    _threads: Owned<ibv_td>,
    queues: Vec<Mlx5Queue>,
    domain: Arc<Domain>,
}

impl Mlx5QueuePairs {
    pub(super) fn new(domain: Arc<Domain>, pes: usize) -> Result<Self> {
        let (library, context) = (Library::get()?, domain.context.get());
        // SAFETY: the device is open.
        if !unsafe { (library.is_supported)((*context).device) } {
            return Err(super::NOT_MLX5);
        }
        // SAFETY: locals and fields both drop each object before what it uses.
        let (threads, parent) = unsafe {
            let threads = extended::thread_domain(context)?;
            let parent = extended::parent_domain(context, domain.protection.get(), threads.get())?;
            (threads, parent)
        };
        let mut this =
            Self { pairs: Vec::new(), parent, _threads: threads, queues: Vec::new(), domain };
        (0..pes).try_for_each(|_| this.add_pair(library))?;
        Ok(this)
    }

    fn add_pair(&mut self, library: &Library) -> Result<()> {
        let context = self.domain.context.get();
        // SAFETY: plain structures, and calls on live objects. The completion queue and the domains
        // outlive the queue pair.
        unsafe {
            let completions = self.domain.completion_queue(COMPLETIONS)?;
            let mut wanted = ibv_qp_init_attr_ex {
                send_cq: completions.get(),
                recv_cq: completions.get(),
                cap: ibv_qp_cap { max_send_wr: REQUESTS, max_send_sge: 1, ..zeroed() },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                comp_mask: ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0,
                pd: self.parent.get(),
                ..zeroed()
            };
            // Otherwise a small read could land in its completion, for the poller to copy out.
            let mut mlx5_attr = Mlx5QpInitAttr {
                comp_mask: library::WITH_CREATE_FLAGS,
                create_flags: library::NO_SCATTER_TO_COMPLETION,
                ..Mlx5QpInitAttr::default()
            };
            let pair = (library.create_qp)(context, &mut wanted, &mut mlx5_attr);
            let pair = Owned::new("mlx5dv_create_qp", pair, verbs().ibv_destroy_qp)?;
            let (mut sends, mut completes) = (zeroed(), zeroed());
            let mut objects = Mlx5Obj {
                qp_in: pair.get(),
                qp_out: &mut sends,
                cq_in: completions.get(),
                cq_out: &mut completes,
            };
            let code = (library.init_obj)(&mut objects, library::PAIR_AND_COMPLETIONS);
            check("mlx5dv_init_obj", code)?;
            self.queues.push(describe((*pair.get()).qp_num, &sends, &completes)?);
            self.pairs.push((pair, completions));
        }
        Ok(())
    }
}

/// Checks that the queues have the format that kernels produce.
pub(crate) fn describe(number: u32, pair: &Mlx5Qp, completions: &Mlx5Cq) -> Result<Mlx5Queue> {
    fn present<T>(address: *mut T) -> Result<NonNull<T>> {
        let what = "posting from kernels with a driver that hides a queue or its doorbell";
        NonNull::new(address).ok_or(Error::Unsupported { what, remedy: "set FARPUT_MLX5=off" })
    }
    if (pair.sq.stride, completions.cqe_size) != (SLOT, SLOT) {
        return Err(Error::Unsupported {
            what: "posting from kernels to queues whose entries do not have 64 bytes",
            remedy: "unset MLX5_CQE_SIZE, or set FARPUT_MLX5=off",
        });
    }
    Ok(Mlx5Queue {
        number,
        entries: (present(pair.sq.buf)?, pair.sq.wqe_cnt),
        completions: (present(completions.buf)?, completions.cqe_cnt),
        send_record: present(present(pair.dbrec)?.as_ptr().wrapping_add(library::SEND_RECORD))?,
        completion_record: present(completions.dbrec)?,
        doorbell: (present(pair.bf.reg)?, pair.bf.size),
    })
}

impl Mlx5Queues for Mlx5QueuePairs {
    fn queues(&self) -> &[Mlx5Queue] {
        &self.queues
    }

    fn connect(&self, paths: &[Path]) -> Result<()> {
        let mut pairs = self.pairs.iter().zip(paths);
        pairs.try_for_each(|((pair, _), path)| connect_pair(&self.domain, pair, path))
    }

    fn fail(&self, pe: usize) {
        stop(&self.pairs[pe].0, pe, ibv_qp_state::IBV_QPS_ERR);
    }
}
