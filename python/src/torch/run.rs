//! Runs a call on the host's communicator, or queues it on the GPU's.

use farput::untyped::{communicator, host_communicator};
use farput::{CommunicatorOnStream, GpuArray, Result};

use super::block::Block;
use super::call::Call;
use super::call::Collective::*;

impl Call {
    pub(super) fn run_on_host(&self) -> Result<()> {
        let (all, (number, reduction)) = (&self.group.get().on_host, self.arithmetic);
        let (rank, root) = (all.rank(), self.root);
        let is_reduction = matches!(self.collective, ReduceScatter | ReduceScatterTensor);
        let (mut to, mut from) = (self.to.clone(), self.from.clone());
        // A block that is in place must not be behind two references.
        if from.get(rank).is_some_and(|&own| own == to[rank]) {
            from[rank] = Block::default();
            if !is_reduction {
                to[rank] = Block::default();
            }
        }
        // SAFETY: the call keeps its tensors alive, and PyTorch forbids using them until it has ended.
        // No output overlaps another, or any input that is left.
        let (mut to, from): (Vec<_>, Vec<_>) = unsafe {
            (
                to.iter().map(|block| block.bytes_mut()).collect(),
                from.iter().map(|block| block.bytes()).collect(),
            )
        };
        match self.collective {
            Barrier => all.barrier(),
            Broadcast => all.broadcast(to[0], root),
            AllReduce => host_communicator::all_reduce(all, to[0], number, reduction),
            Reduce => host_communicator::reduce(all, to[0], number, reduction, root),
            _ if is_reduction => {
                host_communicator::reduce_scatter(all, to[rank], &from, number, reduction)
            }
            _ => all.all_to_all(&mut to, &from),
        }
    }

    pub(super) fn queue(&self, gpu: usize, stream: usize) -> Result<()> {
        self.group.get().on_gpu(gpu, |communicator| {
            // SAFETY: the stream and the tensors are PyTorch's, on this GPU. The caller orders the
            // streams that it uses, and keeps the tensors from being reused before the kernels end.
            let on =
                unsafe { communicator.on_stream(std::ptr::with_exposed_provenance_mut(stream)) };
            self.queue_on(&on, communicator.rank(), communicator.size())
        })
    }

    /// Tensors in a list lie anywhere, so those forms take a kernel for each rank.
    fn queue_on(&self, on: &CommunicatorOnStream<'_>, rank: usize, size: usize) -> Result<()> {
        let (Self { to, from, root, .. }, (number, reduction)) = (self, self.arithmetic);
        // Only blocks that follow each other in one tensor are joined.
        let join = |blocks: &[Block]| {
            let len = blocks.iter().map(|block| block.len).sum();
            // SAFETY: they are a tensor's bytes on the GPU.
            unsafe { GpuArray::<u8>::from_raw(blocks[0].address as u64, len) }
        };
        let array = |block| join(&[block]);
        let lengths = |blocks: &[Block]| blocks.iter().map(|block| block.len).collect::<Vec<_>>();
        match self.collective {
            Barrier => on.barrier(),
            Broadcast => on.broadcast(join(to), join(to), *root),
            AllReduce => communicator::all_reduce(on, join(to), join(to), number, reduction),
            Reduce => communicator::reduce(on, join(to), join(to), number, reduction, *root),
            ReduceScatterTensor => {
                communicator::reduce_scatter(on, array(to[rank]), join(from), number, reduction)
            }
            AllGatherIntoTensor => on.all_gather(join(to), array(from[rank])),
            AllToAllSingle => {
                on.all_to_all_uneven(join(to), &lengths(to), join(from), &lengths(from))
            }
            ReduceScatter => (0..size).try_for_each(|root| {
                communicator::reduce(
                    on,
                    array(to[rank]),
                    array(from[root]),
                    number,
                    reduction,
                    root,
                )
            }),
            AllGather => (0..size).try_for_each(|root| {
                on.broadcast(
                    array(to[root]),
                    array(if root == rank { from[rank] } else { to[root] }),
                    root,
                )
            }),
            Gather | Scatter | AllToAll => (0..size).try_for_each(|distance| {
                let (above, below) = ((rank + distance) % size, (rank + size - distance) % size);
                on.send_receive(array(from[above]), above, array(to[below]), below)
            }),
        }
    }
}
