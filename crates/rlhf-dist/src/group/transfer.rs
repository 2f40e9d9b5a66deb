//! Collectives on tensors, through MPI on the host and NCCL on a GPU. Results are one-dimensional.
//!
//! On the host, most reductions are an all-to-all followed by a local sum, in float32 and in rank order. MPI's own
//! reductions do not support bfloat16, round an element differently depending on its position in the message, and may
//! send 50% more bytes.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use safetensors::View;

use super::{ProcessGroup, consecutive_spans};
use crate::mpi::{Collective, Request};

impl ProcessGroup {
    /// Starts summing `values` over all ranks.
    pub fn all_reduce(self, values: &Tensor) -> Result<PendingCollective> {
        match values.dtype() {
            DType::BF16 if self.uses_mpi(values) => self.all_reduce_in_rank_order(values),
            _ => self.start_on_tensor(Collective::AllReduce, values),
        }
    }

    /// Starts a reduce-scatter. `values` has one equal block for each rank, and rank `r` receives the sum of every
    /// rank's block `r`.
    pub fn reduce_scatter(self, values: &Tensor) -> Result<PendingCollective> {
        if self.uses_mpi(values) {
            self.reduce_in_rank_order(values, None)
        } else {
            self.start_on_tensor(Collective::ReduceScatter, values)
        }
    }

    /// Starts concatenating every rank's `block`, in rank order. All blocks must have the same length.
    pub fn all_gather(self, block: &Tensor) -> Result<PendingCollective> {
        self.start_on_tensor(Collective::AllGather, block)
    }

    /// Starts an all-to-all. `values` has one equal block for each rank, and rank `r` receives every rank's block `r`,
    /// in rank order.
    pub fn all_to_all(self, values: &Tensor) -> Result<PendingCollective> {
        self.start_on_tensor(Collective::AllToAll, values)
    }

    /// Replaces the contiguous tensor `x` with its sum over all ranks. A CUDA graph can capture this.
    pub fn all_reduce_in_place(self, x: &Tensor) -> Result<()> {
        match x.device() {
            _ if self.size() == 1 => Ok(()),
            #[cfg(feature = "cuda")]
            Device::Cuda(_) => super::nccl::run(self, Collective::AllReduce, &[[x, x]]),
            _ => {
                let sum = self.all_reduce_in_rank_order(x)?.wait()?;
                Ok(x.flatten_all()?.slice_set(&sum, 0, 0)?)
            }
        }
    }

    /// For each `[block, output]` in `messages`, all-gathers `block` into `output`. A CUDA graph can capture this.
    pub fn all_gather_into(self, messages: &[[&Tensor; 2]]) -> Result<()> {
        #[cfg(feature = "cuda")]
        if self.nccl.is_some() {
            return super::nccl::run(self, Collective::AllGather, messages);
        }
        for [block, output] in messages {
            let gathered = self.all_gather(block)?.wait()?;
            output.flatten_all()?.slice_set(&gathered, 0, 0)?;
        }
        Ok(())
    }

    /// Reduce-scatters `values` into the contiguous tensor `output`. A CUDA graph can capture this.
    pub fn reduce_scatter_into(self, values: &Tensor, output: &Tensor) -> Result<()> {
        #[cfg(feature = "cuda")]
        if self.nccl.is_some() {
            return super::nccl::run(self, Collective::ReduceScatter, &[[values, output]]);
        }
        let sum = self.reduce_scatter(values)?.wait()?.to_dtype(output.dtype())?;
        Ok(output.flatten_all()?.slice_set(&sum, 0, 0)?)
    }

    /// Calls `launch` to replay a CUDA graph that contains collectives of this group, and has the watchdog time it.
    /// `collectives` names them in the timeout's message.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn watch_graph(self, device: &Device, collectives: &str, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) if self.size() > 1 => super::nccl::watch_graph(self, gpu, collectives, launch),
            _ => launch(),
        }
    }

    /// An all-to-all of the rows of `x` (`[rows, width]`), with uneven splits.
    ///
    /// `row_count(from, to)` is the number of rows that rank `from` sends to rank `to`. They are taken from the start
    /// of `x`, in rank order. Returns the received rows in rank order, or one row of zeros if none was received.
    pub fn all_to_all_rows(self, x: &Tensor, row_count: impl Fn(usize, usize) -> usize) -> Result<Tensor> {
        let width = x.dim(1)?;
        let row_bytes = width * x.dtype().size_in_bytes();
        let send_lengths: Vec<usize> = (0..self.size()).map(|to| row_count(self.rank(), to) * row_bytes).collect();
        let send_spans = consecutive_spans(&send_lengths);
        let receive_counts: Vec<usize> = (0..self.size()).map(|from| row_count(from, self.rank())).collect();
        let receive_lengths: Vec<usize> = receive_counts.iter().map(|rows| rows * row_bytes).collect();
        let height = receive_counts.iter().sum::<usize>().max(1);
        #[cfg(feature = "cuda")]
        if x.device().is_cuda() {
            use super::nccl::{self, SplitTensor};
            let output = Tensor::zeros((height, width), x.dtype(), x.device())?;
            let receive_spans = consecutive_spans(&receive_lengths);
            let sent = SplitTensor { tensor: x, spans: &send_spans };
            let received = SplitTensor { tensor: &output, spans: &receive_spans };
            nccl::all_to_all(self, sent, received)?;
            return Ok(output);
        }
        let mut max_rows = 0;
        for from in 0..self.size() {
            for to in 0..self.size() {
                max_rows = max_rows.max(row_count(from, to));
            }
        }
        let mut received =
            self.all_to_all_bytes(x.data().into_owned(), &send_spans, &receive_lengths, max_rows * row_bytes)?;
        received.resize(height * row_bytes, 0);
        Ok(Tensor::from_raw_buffer(&received, x.dtype(), &[height, width], &Device::Cpu)?)
    }

    fn uses_mpi(self, values: &Tensor) -> bool {
        self.size() > 1 && values.device().is_cpu()
    }

    fn all_reduce_in_rank_order(self, values: &Tensor) -> Result<PendingCollective> {
        self.reduce_in_rank_order(values, Some(values.elem_count()))
    }

    /// Starts a reduce-scatter as an all-to-all, whose blocks are summed when it is waited for. With `gather_len`, an
    /// all-gather follows, which makes it an all-reduce of that many elements.
    fn reduce_in_rank_order(self, values: &Tensor, gather_len: Option<usize>) -> Result<PendingCollective> {
        let count = values.elem_count();
        let padding = count.next_multiple_of(self.size()) - count;
        let padded = values.flatten_all()?.pad_with_zeros(0, 0, padding)?;
        let terms = Box::new(self.all_to_all(&padded)?);
        Ok(PendingCollective(CollectiveState::OrderedSum { terms, group: self, gather_len }))
    }

    fn start_on_tensor(self, collective: Collective, values: &Tensor) -> Result<PendingCollective> {
        let flat = values.flatten_all()?;
        Ok(PendingCollective(match (flat.device(), flat.dtype()) {
            #[cfg(feature = "cuda")]
            (Device::Cuda(_), _) if self.size() > 1 || self.nccl.is_some() => {
                CollectiveState::Nccl(super::nccl::start(self, collective, flat)?)
            }
            _ if self.size() == 1 => CollectiveState::Ready(flat),
            (_, DType::F32) => CollectiveState::Floats(self.start(collective, flat.to_vec1()?)?),
            (_, dtype) => CollectiveState::Bytes(self.start(collective, flat.data().into_owned())?, dtype),
        }))
    }
}

/// A collective in flight, like the `Work` handle of `torch.distributed`.
pub struct PendingCollective(CollectiveState);

enum CollectiveState {
    /// The result in a group of one rank, which needs no communication.
    Ready(Tensor),
    Floats(Request<f32>),
    Bytes(Request<u8>, DType),
    /// A reduction on the host, started by `reduce_in_rank_order`.
    OrderedSum {
        /// The all-to-all that brings each rank's term of the sum.
        terms: Box<PendingCollective>,
        group: ProcessGroup,
        /// The length of the full result for an all-reduce, or `None` for a reduce-scatter.
        gather_len: Option<usize>,
    },
    #[cfg(feature = "cuda")]
    Nccl(super::nccl::NcclRequest),
}

impl PendingCollective {
    /// Whether [`wait`](Self::wait) would return without blocking. MPI makes progress only inside its own calls, so
    /// call this from time to time.
    pub fn is_done(&mut self) -> Result<bool> {
        match &mut self.0 {
            CollectiveState::Ready(_) => Ok(true),
            CollectiveState::Floats(request) => request.is_done(),
            CollectiveState::Bytes(request, _) => request.is_done(),
            // An all-reduce is never reported as done: waiting for it starts its all-gather, which every rank must do
            // at the same point.
            CollectiveState::OrderedSum { terms, gather_len, .. } => Ok(terms.is_done()? && gather_len.is_none()),
            #[cfg(feature = "cuda")]
            CollectiveState::Nccl(request) => Ok(request.is_done()),
        }
    }

    /// Waits for the result. On a GPU only the compute stream waits, and the host continues.
    pub fn wait(self) -> Result<Tensor> {
        Ok(match self.0 {
            CollectiveState::Ready(values) => values,
            CollectiveState::Floats(request) => {
                let values = request.wait()?;
                let count = values.len();
                Tensor::from_vec(values, count, &Device::Cpu)?
            }
            CollectiveState::Bytes(request, dtype) => {
                let bytes = request.wait()?;
                Tensor::from_raw_buffer(&bytes, dtype, &[bytes.len() / dtype.size_in_bytes()], &Device::Cpu)?
            }
            CollectiveState::OrderedSum { terms, group, gather_len } => {
                let terms = terms.wait()?.reshape((group.size(), ()))?;
                let term = |rank: usize| terms.get(rank)?.to_dtype(DType::F32);
                let mut sum = term(0)?;
                for rank in 1..group.size() {
                    sum = (sum + term(rank)?)?;
                }
                match gather_len {
                    Some(count) => group.all_gather(&sum.to_dtype(terms.dtype())?)?.wait()?.narrow(0, 0, count)?,
                    None => sum,
                }
            }
            #[cfg(feature = "cuda")]
            CollectiveState::Nccl(request) => request.wait()?,
        })
    }
}
