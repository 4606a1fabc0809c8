//! Real queue pairs: creating them, taking them through their states, and the two calls that use them.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use farput_core::{Error, Result};
use rdma_sys::ibv_qp_attr_mask as mask;
use rdma_sys::*;

use super::domain::{Domain, Owned, check};
use super::library::verbs;
use super::{DEPTH, NO_ROUTE, Path, Queues, RETRIES, zeroed};

/// Sizes of inline data to ask for, in turn: no call says what a NIC allows.
const INLINE: [u32; 3] = [64, 16, 0];

/// The fields drop in this order.
pub(super) struct QueuePairs {
    pairs: Vec<Option<Owned<ibv_qp>>>,
    completions: Owned<ibv_cq>,
    domain: Arc<Domain>,
    inline: u32,
}

impl QueuePairs {
    pub(super) fn new(domain: Arc<Domain>, pes: usize) -> Result<Self> {
        // A failing queue pair completes every request, asked for or not, so all must fit.
        let limit = domain.attributes.max_cqe as usize / DEPTH;
        if pes > limit {
            let (need, limit) = (pes as u64, limit as u64);
            return Err(Error::Limit {
                what: "PEs on this NIC",
                need,
                limit,
                remedy: "start fewer",
            });
        }
        // SAFETY: locals and fields both drop the queue first.
        let completions = unsafe { domain.completion_queue(pes * DEPTH) }?;
        let mut queues = Self { pairs: Vec::new(), completions, domain, inline: 0 };
        queues.inline =
            INLINE.into_iter().find(|&inline| queues.create_pair(inline).is_ok()).unwrap_or(0);
        Ok(queues)
    }

    #[inline]
    fn pair(&self, pe: usize) -> &Owned<ibv_qp> {
        self.pairs[pe].as_ref().expect("a queue pair is made before it is used")
    }

    fn create_pair(&self, inline: u32) -> Result<Owned<ibv_qp>> {
        // SAFETY: a plain structure. The completion queue and the domain outlive the queue pair.
        unsafe {
            let mut wanted = ibv_qp_init_attr {
                send_cq: self.completions.get(),
                recv_cq: self.completions.get(),
                cap: ibv_qp_cap {
                    max_send_wr: DEPTH as u32,
                    max_recv_wr: 1,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: inline,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                ..zeroed()
            };
            let pair = (verbs().ibv_create_qp)(self.domain.protection.get(), &mut wanted);
            Owned::new("ibv_create_qp", pair, verbs().ibv_destroy_qp)
        }
    }
}

/// Moves a queue pair to `state`, with those of `attributes` that `fields` names.
fn modify(
    what: &'static str,
    pair: &Owned<ibv_qp>,
    state: ibv_qp_state::Type,
    attributes: &mut ibv_qp_attr,
    fields: &[mask],
) -> Result<()> {
    attributes.qp_state = state;
    let fields = fields.iter().fold(mask::IBV_QP_STATE, |all, &field| all | field);
    // SAFETY: the queue pair is live.
    check(what, unsafe { (verbs().ibv_modify_qp)(pair.get(), attributes, fields.0 as c_int) })
}

/// Moves the queue pair to `pe` to `state`, which is RESET or ERR. Every state may move to those, so
/// only a NIC that has died refuses.
pub(super) fn stop(pair: &Owned<ibv_qp>, pe: usize, state: ibv_qp_state::Type) {
    // SAFETY: a plain structure.
    if let Err(error) = modify("ibv_modify_qp", pair, state, &mut unsafe { zeroed() }, &[]) {
        log::warn!("stopping a queue pair to PE {pe}: {error}");
    }
}

/// Connects a new queue pair.
pub(super) fn connect_pair(domain: &Domain, pair: &Owned<ibv_qp>, path: &Path) -> Result<()> {
    let all = &mut ibv_qp_attr {
        port_num: domain.port,
        pkey_index: path.partition,
        qp_access_flags: domain.remote_access(),
        ah_attr: path.address,
        path_mtu: (path.mtu / 128).ilog2(),
        dest_qp_num: path.queue_pair,
        sq_psn: path.sequence.0,
        rq_psn: path.sequence.1,
        max_rd_atomic: path.fetches,
        max_dest_rd_atomic: path.fetches,
        timeout: path.timeout,
        retry_cnt: RETRIES,
        // SAFETY: a plain structure.
        ..unsafe { zeroed() }
    };
    let init = [mask::IBV_QP_PKEY_INDEX, mask::IBV_QP_PORT, mask::IBV_QP_ACCESS_FLAGS];
    modify("ibv_modify_qp to INIT", pair, ibv_qp_state::IBV_QPS_INIT, all, &init)?;
    let receive = [
        mask::IBV_QP_AV,
        mask::IBV_QP_PATH_MTU,
        mask::IBV_QP_DEST_QPN,
        mask::IBV_QP_RQ_PSN,
        mask::IBV_QP_MAX_DEST_RD_ATOMIC,
        mask::IBV_QP_MIN_RNR_TIMER,
    ];
    modify(NO_ROUTE, pair, ibv_qp_state::IBV_QPS_RTR, all, &receive)?;
    let send = [
        mask::IBV_QP_TIMEOUT,
        mask::IBV_QP_RETRY_CNT,
        mask::IBV_QP_RNR_RETRY,
        mask::IBV_QP_SQ_PSN,
        mask::IBV_QP_MAX_QP_RD_ATOMIC,
    ];
    modify("ibv_modify_qp to RTS", pair, ibv_qp_state::IBV_QPS_RTS, all, &send)
}

impl Queues for QueuePairs {
    fn create(&mut self, pe: usize) -> Result<u32> {
        let pair = self.create_pair(self.inline)?;
        // SAFETY: the queue pair is live.
        let number = unsafe { (*pair.get()).qp_num };
        self.pairs.resize_with(self.pairs.len().max(pe + 1), || None);
        self.pairs[pe] = Some(pair);
        Ok(number)
    }

    fn connect(&mut self, pe: usize, path: &Path) -> Result<()> {
        connect_pair(&self.domain, self.pair(pe), path)
    }

    fn max_inline(&self) -> usize {
        self.inline as usize
    }

    unsafe fn post(&mut self, pe: usize, chain: *mut ibv_send_wr) -> Result<()> {
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is live, and the caller vouches for the chain.
        check("ibv_post_send", unsafe { ibv_post_send(self.pair(pe).get(), chain, &mut refused) })
    }

    fn poll(&mut self, completions: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        let (room, first) = (completions.len() as c_int, completions.as_mut_ptr().cast());
        // SAFETY: the queue is live, and there is room for that many.
        let count = unsafe { ibv_poll_cq(self.completions.get(), room, first) };
        usize::try_from(count).or(Err(Error::os("ibv_poll_cq", -count)))
    }

    fn reset(&mut self, pe: usize) {
        if let Some(Some(pair)) = self.pairs.get(pe) {
            stop(pair, pe, ibv_qp_state::IBV_QPS_RESET);
        }
    }
}
