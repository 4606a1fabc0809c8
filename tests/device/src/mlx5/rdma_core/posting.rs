//! The provider's two hot calls: requests become mlx5 entries, which the model executes.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use farput::gpu::mlx5::Pair;
use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::*;

use super::objects::QueuePair;
use super::{blank, with_cluster};
use crate::mlx5::queue::{FLUSHED, RETRIES_EXCEEDED};

/// The entry for `request`, as number `index` of its queue. Each asks for a completion, as the model
/// wants; [`poll_cq`] drops those that the request did not ask for.
///
/// # Safety
///
/// The request is well formed.
unsafe fn entry(request: &ibv_send_wr, index: u64, number: u32) -> [u8; 64] {
    let has = |flag: ibv_send_flags| request.send_flags & flag.0 != 0;
    // SAFETY: the opcode says which part of the union is in use.
    let (rdma, atomic, buffer) = unsafe {
        (
            request.wr.rdma,
            request.wr.atomic,
            request.sg_list.as_ref().filter(|_| request.num_sge > 0),
        )
    };
    let (opcode, key, operands): (u8, _, &[u64]) = match request.opcode {
        IBV_WR_RDMA_WRITE => (0x08, rdma.rkey, &[]),
        IBV_WR_RDMA_READ => (0x10, rdma.rkey, &[]),
        IBV_WR_ATOMIC_CMP_AND_SWP => (0x11, atomic.rkey, &[atomic.swap, atomic.compare_add]),
        _ => (0x12, atomic.rkey, &[atomic.compare_add, 0]),
    };
    let flags: u64 = if has(ibv_send_flags::IBV_SEND_FENCE) { 0x88 } else { 0x08 };
    let control = (index & 0xffff) << 40 | u64::from(opcode) << 32 | u64::from(number) << 8;
    let words = [control, flags << 32, rdma.remote_addr, u64::from(key) << 32];
    let mut bytes: Vec<u8> =
        words.iter().chain(operands).flat_map(|word| word.to_be_bytes()).collect();
    match buffer {
        Some(&ibv_sge { addr, length, .. }) if has(ibv_send_flags::IBV_SEND_INLINE) => {
            bytes.extend((1 << 31 | length).to_be_bytes());
            let data = ptr::with_exposed_provenance::<u8>(addr as usize);
            // SAFETY: the caller vouches for the buffer.
            bytes.extend(unsafe { std::slice::from_raw_parts(data, length as usize) });
        }
        Some(&ibv_sge { addr, length, lkey }) => {
            bytes.extend(
                [u64::from(length) << 32 | u64::from(lkey), addr].map(u64::to_be_bytes).concat(),
            );
        }
        None => {}
    }
    bytes[7] = bytes.len().div_ceil(16) as u8;
    bytes.resize(64, 0);
    bytes.try_into().expect("it has 64 bytes")
}

pub(super) unsafe extern "C" fn post_send(
    public: *mut ibv_qp,
    mut chain: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the pair is live, and the chain is well formed. The model reads a slot only after the
    // doorbell, and is done with it once its completion has been taken.
    with_cluster(|cluster| unsafe {
        let number = (*public).qp_num;
        let pair = cluster.pairs.get_mut(&number).expect("it is live");
        let queue = cluster.model.state().queues[&number].pair;
        let mut doorbell = 0;
        while let Some(request) = chain.as_ref() {
            let is_inline = request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 != 0;
            if pair.requests.len() == pair.capacity.max_send_wr as usize
                || is_inline && (*request.sg_list).length > pair.capacity.max_inline_data
                || pair.attributes.qp_state < ibv_qp_state::IBV_QPS_RTS
            {
                *refused = chain;
                return libc::ENOMEM;
            }
            let words: [u64; 8] = bytemuck::cast(entry(request, pair.posted, number));
            queue.entries.cast().add((pair.posted % u64::from(queue.slots)) as usize).write(words);
            let is_signalled = request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0;
            pair.requests.push_back((request.wr_id, is_signalled));
            (pair.posted, doorbell, chain) = (pair.posted + 1, words[0], request.next);
        }
        let record = (pair.posted as u32 & 0xffff).to_be();
        AtomicU32::from_ptr(queue.send_record.as_ptr()).store(record, Release);
        AtomicU64::from_ptr(queue.doorbell.as_ptr()).store(doorbell, Release);
        0
    })
}

/// Takes the pair's next completion that a request asked for, or that tells of a failure.
fn take(pair: &mut QueuePair, queue: &Pair) -> Option<ibv_wc> {
    let (first, slots) =
        (pair.posted - pair.requests.len() as u64, u64::from(queue.completion_slots));
    for (index, &(wr_id, is_signalled)) in (first..).zip(&pair.requests) {
        // SAFETY: the word is within the completion queue.
        let last_byte = |word: u64| unsafe {
            let word = queue.completions.add((8 * (index % slots) + word) as usize);
            AtomicU64::from_ptr(word.as_ptr()).load(Acquire).to_ne_bytes()[7]
        };
        let mark = last_byte(7);
        let status = match (mark >> 4, last_byte(6)) {
            (opcode, _) if opcode == 15 || u64::from(mark & 1) != index / slots % 2 => return None,
            (0, _) if !is_signalled => continue,
            (0, _) => ibv_wc_status::IBV_WC_SUCCESS,
            (_, FLUSHED) => ibv_wc_status::IBV_WC_WR_FLUSH_ERR,
            (_, RETRIES_EXCEEDED) => ibv_wc_status::IBV_WC_RETRY_EXC_ERR,
            _ => ibv_wc_status::IBV_WC_LOC_QP_OP_ERR,
        };
        pair.requests.drain(..=(index - first) as usize);
        // SAFETY: the record lives as long as the pair.
        unsafe { AtomicU32::from_ptr(queue.completion_record.as_ptr()) }
            .store(((index as u32 + 1) & 0xff_ffff).to_be(), Release);
        return Some(ibv_wc { wr_id, status, ..blank() });
    }
    None
}

pub(super) unsafe extern "C" fn poll_cq(
    public: *mut ibv_cq,
    room: c_int,
    out: *mut ibv_wc,
) -> c_int {
    // SAFETY: the queue is live, and `out` has room.
    with_cluster(|cluster| unsafe {
        let (handle, mut count) = ((*public).handle, 0);
        assert!(!cluster.exposed.contains(&handle), "verbs polls a queue that it has handed over");
        // On a busy machine the model's own thread may not run for long.
        cluster.model.step();
        for (number, pair) in
            cluster.pairs.iter_mut().filter(|(_, pair)| pair.completions == handle)
        {
            let queue = cluster.model.state().queues[number].pair;
            while count < room
                && let Some(completion) = take(pair, &queue)
            {
                out.add(count as usize).write(completion);
                count += 1;
            }
        }
        count
    })
}
