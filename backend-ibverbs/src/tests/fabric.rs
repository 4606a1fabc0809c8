//! A fabric in this process that does the worst that verbs allows, and panics on misuse.
//!
//! Nothing moves until the sender polls. Then writes pass every earlier request that they may, as
//! under adaptive routing, and a write's bytes are read only at that moment unless they are inline.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, Mutex};

use farput_core::{Error, Result};
use rdma_sys::ibv_wc_status::*;
use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::{ibv_send_flags, ibv_send_wr, ibv_wc};

use crate::lock;
use crate::nic::{DEPTH, Keys, Memory, Mlx5Queues, NOT_MLX5, Nic, NicLimits, Path, Queues, zeroed};

#[derive(Clone, Copy, Debug)]
pub struct Registered {
    pub pe: usize,
    pub address: u64,
    pub len: usize,
    pub remote: bool,
    pub dma_buf: bool,
}

#[derive(Default)]
pub struct Fabric {
    pub memory: HashMap<u32, Registered>,
    last_key: u32,
    pub queue_sets: usize,
    /// Every queue pair that has been made, by number: its PE, and the number of its partner.
    pub pairs: Vec<(usize, Option<usize>)>,
    /// Requests to these PEs wait.
    pub stalled: HashSet<usize>,
    /// Requests to these PEs end with the status.
    pub broken: HashMap<usize, u32>,
    /// These PEs cannot register memory.
    pub refusing: HashSet<usize>,
    pub refuses_dma_buf: bool,
    /// The NIC has died, so that posting, or polling, gives this error.
    pub post_error: Option<Error>,
    pub poll_error: Option<Error>,
    pub without_atomics: HashSet<usize>,
    pub max_inline: usize,
    /// Whether writes are placed in order.
    pub ordered_writes: bool,
    /// These PEs can expose queue pairs; and the number that each such pair is connected to.
    pub mlx5: HashSet<usize>,
    pub partners: HashMap<u32, u32>,
    /// All that was posted.
    pub log: Vec<Posted>,
}

impl Fabric {
    fn allows(&self, key: u32, pe: usize, address: u64, len: usize, remote: bool) -> bool {
        self.memory.get(&key).is_some_and(|m| {
            let within = address >= m.address && address + len as u64 <= m.address + m.len as u64;
            m.pe == pe && within && (m.remote || !remote)
        })
    }
}

#[derive(Clone, Debug)]
pub struct Posted {
    id: u64,
    pub opcode: u32,
    pub fenced: bool,
    signalled: bool,
    pub inline: Option<Vec<u8>>,
    pub local: (u64, u32),
    remote: (u64, u32),
    pub len: usize,
    operands: [u64; 2],
}

impl Posted {
    unsafe fn read(request: &ibv_send_wr) -> Self {
        let has = |flag: ibv_send_flags| request.send_flags & flag.0 != 0;
        // SAFETY: the request is well formed, and its opcode says which part of the union is in use.
        unsafe {
            let buffer = if request.num_sge == 0 { zeroed() } else { *request.sg_list };
            let (rdma, atomic) = (request.wr.rdma, request.wr.atomic);
            let transfers = matches!(request.opcode, IBV_WR_RDMA_WRITE | IBV_WR_RDMA_READ);
            let data =
                || std::slice::from_raw_parts(at(buffer.addr), buffer.length as usize).to_vec();
            Self {
                id: request.wr_id,
                opcode: request.opcode,
                fenced: has(ibv_send_flags::IBV_SEND_FENCE),
                signalled: has(ibv_send_flags::IBV_SEND_SIGNALED),
                inline: has(ibv_send_flags::IBV_SEND_INLINE).then(data),
                local: (buffer.addr, buffer.lkey),
                remote: (rdma.remote_addr, if transfers { rdma.rkey } else { atomic.rkey }),
                len: buffer.length as usize,
                operands: [atomic.compare_add, atomic.swap],
            }
        }
    }

    fn execute(&self) {
        let (local, remote) = (at(self.local.0), at(self.remote.0));
        // SAFETY: both sides were found to be registered.
        unsafe {
            match self.opcode {
                _ if self.len == 0 => {}
                IBV_WR_RDMA_WRITE => {
                    ptr::copy(self.inline.as_ref().map_or(local, |d| d.as_ptr()), remote, self.len)
                }
                IBV_WR_RDMA_READ => ptr::copy(remote, local, self.len),
                _ => {
                    assert_eq!(self.len, 8);
                    let (word, [first, second]) = (remote.cast::<u64>(), self.operands);
                    local.cast::<u64>().write(*word);
                    if self.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD {
                        *word = first.wrapping_add(*word);
                    } else if *word == first {
                        *word = second;
                    }
                }
            }
        }
    }
}

fn at(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

#[derive(Clone)]
pub struct FakeNic {
    pub fabric: Arc<Mutex<Fabric>>,
    pub pe: usize,
}

struct Deregister(FakeNic, u32);

impl Drop for Deregister {
    fn drop(&mut self) {
        lock(&self.0.fabric).memory.remove(&self.1);
    }
}

impl Nic for FakeNic {
    fn limits(&self) -> NicLimits {
        let atomics = !lock(&self.fabric).without_atomics.contains(&self.pe);
        NicLimits { atomics, fetches: 16, queue_pairs: u64::MAX }
    }

    unsafe fn register(
        &self,
        Memory { address, len, dma_buf, remote }: Memory<'_>,
    ) -> Result<Keys> {
        let (mut fabric, dma_buf) = (lock(&self.fabric), dma_buf.is_some());
        if fabric.refusing.contains(&self.pe) || dma_buf && fabric.refuses_dma_buf {
            return Err(Error::os("ibv_reg_mr", 14));
        }
        fabric.last_key += 1;
        let key = fabric.last_key;
        fabric.memory.insert(key, Registered { pe: self.pe, address, len, remote, dma_buf });
        Ok(Keys { local: key, remote: key, _registration: Box::new(Deregister(self.clone(), key)) })
    }

    fn create_queues(&self, pes: usize) -> Result<Box<dyn Queues>> {
        lock(&self.fabric).queue_sets += 1;
        let pairs = (0..pes).map(|_| Pair::default()).collect();
        Ok(Box::new(FakeQueues { nic: self.clone(), pairs, completions: VecDeque::new() }))
    }

    fn create_mlx5_queues(&self, pes: usize) -> Result<Box<dyn Mlx5Queues>> {
        lock(&self.fabric).mlx5.get(&self.pe).ok_or(NOT_MLX5)?;
        Ok(Box::new(super::mlx5::FakePairs::new(&self.fabric, self.pe, pes)))
    }
}

#[derive(Default)]
struct Pair {
    number: usize,
    waiting: Vec<Posted>,
    /// The ids of the requests that take up room: they do until a completion at or after them is taken.
    occupied: VecDeque<u64>,
    reset: bool,
}

struct FakeQueues {
    nic: FakeNic,
    pairs: Vec<Pair>,
    completions: VecDeque<(usize, u64, u32)>,
}

impl Drop for FakeQueues {
    fn drop(&mut self) {
        lock(&self.nic.fabric).queue_sets -= 1;
    }
}

impl FakeQueues {
    fn run(&mut self, pe: usize) {
        let fabric = lock(&self.nic.fabric);
        if fabric.stalled.contains(&pe) {
            return;
        }
        let (mut passed, mut failed) = (Vec::<Posted>::new(), false);
        for request in std::mem::take(&mut self.pairs[pe].waiting) {
            let Posted { local, remote, len, .. } = request;
            let status = match fabric.broken.get(&pe) {
                _ if failed => IBV_WC_WR_FLUSH_ERR,
                Some(&status) => status,
                None if len == 0 => IBV_WC_SUCCESS,
                None if !fabric.allows(local.1, self.nic.pe, local.0, len, false) => {
                    IBV_WC_LOC_PROT_ERR
                }
                None if !fabric.allows(remote.1, pe, remote.0, len, true) => IBV_WC_REM_ACCESS_ERR,
                None => IBV_WC_SUCCESS,
            };
            failed = status != IBV_WC_SUCCESS;
            if request.signalled || failed {
                self.completions.push_back((pe, request.id, status));
            }
            if request.fenced {
                // The flag waits for reads and atomics, and so only for the writes before those.
                let end = passed.iter().rposition(|earlier| earlier.opcode != IBV_WR_RDMA_WRITE);
                execute_backwards(passed.drain(..end.map_or(0, |last| last + 1)).collect());
            }
            match request.opcode {
                _ if failed => {}
                IBV_WR_RDMA_WRITE if fabric.ordered_writes => request.execute(),
                _ => passed.push(request),
            }
        }
        execute_backwards(passed);
    }
}

/// Writes pass all else, and each other; no read or atomic passes a write.
fn execute_backwards(mut requests: Vec<Posted>) {
    requests.sort_by_key(|request| request.opcode == IBV_WR_RDMA_WRITE);
    requests.iter().rev().for_each(Posted::execute);
}

impl Queues for FakeQueues {
    fn create(&mut self, pe: usize) -> Result<u32> {
        let mut fabric = lock(&self.nic.fabric);
        self.pairs.resize_with(self.pairs.len().max(pe + 1), Pair::default);
        self.pairs[pe].number = fabric.pairs.len();
        fabric.pairs.push((self.nic.pe, None));
        Ok(self.pairs[pe].number as u32)
    }

    fn connect(&mut self, pe: usize, path: &Path) -> Result<()> {
        lock(&self.nic.fabric).pairs[self.pairs[pe].number].1 = Some(path.queue_pair as usize);
        Ok(())
    }

    fn max_inline(&self) -> usize {
        lock(&self.nic.fabric).max_inline
    }

    unsafe fn post(&mut self, pe: usize, mut chain: *mut ibv_send_wr) -> Result<()> {
        let (pair, mut fabric) = (&mut self.pairs[pe], lock(&self.nic.fabric));
        fabric.post_error.map_or(Ok(()), Err)?;
        assert!(!pair.reset, "a post to a queue pair that was reset");
        let partner = fabric.pairs[pair.number].1.expect("a post before the connection");
        assert_eq!(fabric.pairs[partner], (pe, Some(pair.number)), "a crossed connection");
        while !chain.is_null() {
            // SAFETY: the chain is well formed.
            let (request, next) = unsafe { (Posted::read(&*chain), (*chain).next) };
            assert!(request.inline.as_ref().is_none_or(|data| data.len() <= fabric.max_inline));
            pair.occupied.push_back(request.id);
            assert!(pair.occupied.len() <= DEPTH, "the send queue overran");
            fabric.log.push(request.clone());
            pair.waiting.push(request);
            chain = next;
        }
        Ok(())
    }

    fn poll(&mut self, completions: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        lock(&self.nic.fabric).poll_error.map_or(Ok(()), Err)?;
        (0..self.pairs.len()).for_each(|pe| self.run(pe));
        let count = self.completions.len().min(completions.len());
        for (out, (pe, wr_id, status)) in
            completions.iter_mut().zip(self.completions.drain(..count))
        {
            while self.pairs[pe].occupied.pop_front().is_some_and(|id| id != wr_id) {}
            // SAFETY: a plain structure.
            out.write(ibv_wc { wr_id, status, ..unsafe { zeroed() } });
        }
        Ok(count)
    }

    fn reset(&mut self, pe: usize) {
        self.pairs[pe] = Pair { reset: true, ..Pair::default() };
    }
}
