//! Checks a collective's tensors, and cuts them into a block for each rank. That is the same for
//! the host and for a GPU.

use farput::Reduction;
use farput::untyped::DataType;
use pyo3::prelude::*;

use super::block::Block;
use super::group::Group;
use crate::blocking::blocking;
use crate::dtype::Dtype;
use crate::error::{Result, wrong_type, wrong_value};
use crate::tensor::Tensor;

/// A collective, by its name in `torch.distributed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Collective {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterTensor,
    AllGather,
    AllGatherIntoTensor,
    Gather,
    Scatter,
    AllToAll,
    AllToAllSingle,
}

impl Collective {
    fn named(name: &str) -> Result<Self> {
        Ok(match name {
            "barrier" => Self::Barrier,
            "broadcast" => Self::Broadcast,
            "all_reduce" => Self::AllReduce,
            "reduce" => Self::Reduce,
            "reduce_scatter" => Self::ReduceScatter,
            "reduce_scatter_tensor" => Self::ReduceScatterTensor,
            "all_gather" => Self::AllGather,
            "all_gather_into_tensor" => Self::AllGatherIntoTensor,
            "gather" => Self::Gather,
            "scatter" => Self::Scatter,
            "all_to_all" => Self::AllToAll,
            "all_to_all_single" => Self::AllToAllSingle,
            _ => return Err(wrong_value("collective", "is not known")),
        })
    }
}

/// The element type and the operator by which farput does PyTorch's `op` on `dtype`. An average and
/// a scaled sum are sums here: the caller multiplies or divides.
fn arithmetic(op: &str, dtype: Dtype) -> Result<(DataType, Reduction)> {
    let is_integer = matches!(dtype.code, Dtype::INT | Dtype::UINT | Dtype::BOOL);
    let reduction = match (op, dtype.code) {
        ("SUM", Dtype::BOOL) | ("MAX", _) => Some(Reduction::Max),
        ("PRODUCT", Dtype::BOOL) | ("MIN", _) => Some(Reduction::Min),
        ("AVG", Dtype::BOOL) => None,
        ("SUM" | "AVG", _) => Some(Reduction::Sum),
        ("PREMUL_SUM", _) if !is_integer => Some(Reduction::Sum),
        ("PRODUCT", _) => Some(Reduction::Product),
        ("BAND", _) if is_integer => Some(Reduction::And),
        ("BOR", _) if is_integer => Some(Reduction::Or),
        ("BXOR", _) if is_integer => Some(Reduction::Xor),
        _ => None,
    };
    let number = match dtype.code {
        Dtype::BOOL => Some(DataType::U8),
        Dtype::COMPLEX if reduction == Some(Reduction::Sum) => {
            Dtype::new(Dtype::FLOAT, dtype.bits / 2).number()
        }
        _ => dtype.number(),
    };
    number
        .zip(reduction)
        .ok_or_else(|| wrong_type("op", format!("cannot be {op} for tensors of {dtype}")))
}

/// The outputs or the inputs of a call.
struct Side<'a> {
    name: &'static str,
    tensors: &'a [Tensor],
    /// How many ranks the group has.
    size: usize,
}

impl Side<'_> {
    fn list(&self, count: usize) -> Result<Vec<Block>> {
        if self.tensors.len() != count {
            let problem = format!("must have {count} tensors, not {}", self.tensors.len());
            return Err(wrong_value(self.name, problem));
        }
        Ok(self.tensors.iter().map(Block::of).collect())
    }

    fn one(&self) -> Result<Block> {
        Ok(self.list(1)?[0])
    }

    /// Its one tensor for `rank`, and nothing for the others.
    fn only_for(&self, rank: usize) -> Result<Vec<Block>> {
        let mut blocks = vec![Block::default(); self.size];
        blocks[rank] = self.one()?;
        Ok(blocks)
    }

    /// A tensor for each rank if `is_root`, and otherwise nothing for any.
    fn list_at_root(&self, is_root: bool) -> Result<Vec<Block>> {
        if is_root { self.list(self.size) } else { Ok(vec![Block::default(); self.size]) }
    }

    /// Cuts its one tensor into blocks of these numbers of rows, or into equal ones.
    fn cut(&self, rows: &[usize]) -> Result<Vec<Block>> {
        let (Block { mut address, len }, tensor, size) = (self.one()?, &self.tensors[0], self.size);
        let next = |len| {
            address += len;
            Block { address: address - len, len }
        };
        if rows.is_empty() {
            if !tensor.len.is_multiple_of(size) {
                let problem =
                    format!("has {} elements, which {size} ranks cannot share equally", tensor.len);
                return Err(wrong_value(self.name, problem));
            }
            return Ok(std::iter::repeat_n(len / size, size).map(next).collect());
        }
        let all = tensor.shape().first().map_or(1, |&all| all as usize);
        if rows.len() != size || rows.iter().copied().try_fold(0, usize::checked_add) != Some(all) {
            let problem =
                format!("needs {size} split sizes that add up to its {all} rows, not {rows:?}");
            return Err(wrong_value(self.name, problem));
        }
        Ok(rows.iter().map(|rows| rows * (len / all.max(1))).map(next).collect())
    }
}

/// A collective whose arguments have been checked. It keeps its tensors alive.
#[pyclass(frozen, module = "farput._torch")]
#[derive(Debug)]
pub struct Call {
    pub(super) group: Py<Group>,
    pub(super) collective: Collective,
    /// The block from each rank, and the block for each. No two of `to` overlap. A collective that
    /// works in place has its tensor in `to`, and nothing in `from`.
    pub(super) to: Vec<Block>,
    pub(super) from: Vec<Block>,
    pub(super) arithmetic: (DataType, Reduction),
    pub(super) root: usize,
    #[pyo3(get)]
    gpu: Option<usize>,
    #[pyo3(get)]
    tensors: Vec<Py<PyAny>>,
}

impl Call {
    /// Whether writing the outputs would change an input. A rank's block for itself may be in place.
    fn overwrites_inputs(&self, rank: usize) -> bool {
        let is_reduction =
            matches!(self.collective, Collective::ReduceScatter | Collective::ReduceScatterTensor);
        self.from.iter().enumerate().any(|(receiver, &from)| {
            let stays = from == self.to[rank]
                && from == self.from[rank]
                && (receiver == rank || !is_reduction);
            !stays && self.to.iter().any(|to| to.overlaps(from))
        })
    }
}

#[pymethods]
impl Call {
    #[new]
    fn new<'py>(
        group: Bound<'py, Group>,
        collective: &str,
        outputs: Vec<Bound<'py, PyAny>>,
        inputs: Vec<Bound<'py, PyAny>>,
        op: Option<&str>,
        root: usize,
        splits: Option<(Vec<usize>, Vec<usize>)>,
    ) -> Result<Self> {
        use Collective::*;
        let (rank, size) = (group.get().on_host.rank(), group.get().on_host.size());
        if root >= size {
            return Err(wrong_value("root", format!("must be below the group's size of {size}")));
        }
        let borrowed = outputs.iter().map(|tensor| Tensor::output("output", tensor));
        let borrowed = borrowed.chain(inputs.iter().map(|tensor| Tensor::input("input", tensor)));
        let tensors = borrowed.collect::<Result<Vec<_>>>()?;
        let (arithmetic, gpu) = match tensors.split_first() {
            Some((first, others)) => {
                others.iter().try_for_each(|other| check_alike(first, other))?;
                (op.map(|op| arithmetic(op, first.dtype)).transpose()?, gpu_of(first))
            }
            None => (None, None),
        };
        let to = Side { name: "output", tensors: &tensors[..outputs.len()], size };
        let from = Side { name: "input", tensors: &tensors[outputs.len()..], size };
        let (kind, (to_rows, from_rows)) =
            (Collective::named(collective)?, splits.unwrap_or_default());
        let (to, from) = match kind {
            Barrier => (Vec::new(), Vec::new()),
            Broadcast | AllReduce | Reduce => (to.list(1)?, Vec::new()),
            ReduceScatter => (to.only_for(rank)?, from.list(size)?),
            ReduceScatterTensor => (to.only_for(rank)?, from.cut(&[])?),
            AllGather => (to.list(size)?, vec![from.one()?; size]),
            AllGatherIntoTensor => (to.cut(&[])?, vec![from.one()?; size]),
            Gather => (to.list_at_root(rank == root)?, from.only_for(root)?),
            Scatter => (to.only_for(root)?, from.list_at_root(rank == root)?),
            AllToAll => (to.list(size)?, from.list(size)?),
            AllToAllSingle => (to.cut(&to_rows)?, from.cut(&from_rows)?),
        };
        if let Some(own) = from.get(rank).filter(|own| own.len != to[rank].len) {
            let problem = format!(
                "has {} bytes for this rank's own block, which has {}",
                to[rank].len, own.len
            );
            return Err(wrong_value("output", problem));
        }
        if (1..to.len()).any(|nth| to[..nth].iter().any(|earlier| earlier.overlaps(to[nth]))) {
            return Err(wrong_value(
                "output",
                "has tensors that share memory: make each by itself",
            ));
        }
        let arithmetic = arithmetic.unwrap_or((DataType::U8, Reduction::Sum));
        let tensors = outputs.iter().chain(&inputs).map(|tensor| tensor.clone().unbind()).collect();
        let call = Self {
            group: group.clone().unbind(),
            collective: kind,
            to,
            from,
            arithmetic,
            root,
            gpu,
            tensors,
        };
        if !call.overwrites_inputs(rank) {
            return Ok(call);
        }
        let copies =
            inputs.iter().map(|tensor| tensor.call_method0("clone")).collect::<PyResult<_>>()?;
        Self::new(group, collective, outputs, copies, op, root, Some((to_rows, from_rows)))
    }

    fn run(&self, py: Python<'_>, stream: usize) -> Result<()> {
        blocking(py, || match self.gpu {
            Some(gpu) => self.queue(gpu, stream),
            None => self.run_on_host(),
        })
    }
}

fn gpu_of(tensor: &Tensor) -> Option<usize> {
    tensor.device.is_gpu().then_some(tensor.device.id as usize)
}

fn check_alike(first: &Tensor, other: &Tensor) -> Result<()> {
    if gpu_of(first) != gpu_of(other) {
        return Err(wrong_value(other.name, "must be on the same device as the other tensors"));
    }
    if first.dtype != other.dtype {
        return Err(wrong_type(
            other.name,
            format!("must hold {}, not {}", first.dtype, other.dtype),
        ));
    }
    Ok(())
}
