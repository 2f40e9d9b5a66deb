//! Collectives on tensors: through MPI for those on the host, and NCCL for those on a GPU. Results are flat.
//!
//! On the host, most sums are an all-to-all whose blocks are added up here, in float32 and in the ranks' order. MPI's
//! own know no bfloat16, round an element by its place in the message, and may send half as much again.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use safetensors::View;

use super::{Group, end_to_end};
use crate::mpi::{Operation, Pending};

impl Group {
    /// The sum of every rank's `values`.
    pub fn all_reduce(self, values: &Tensor) -> Result<Transfer> {
        match values.dtype() {
            DType::BF16 if self.is_through_mpi(values) => self.add_in_order(values, true),
            _ => self.transfer(Operation::AllReduce, values),
        }
    }

    /// `values` is a block for each rank, and each gets the sum of those for it.
    pub fn reduce_scatter(self, values: &Tensor) -> Result<Transfer> {
        if self.is_through_mpi(values) {
            self.add_in_order(values, false)
        } else {
            self.transfer(Operation::ReduceScatter, values)
        }
    }

    /// Every rank's `block`, which are of one length, end to end.
    pub fn all_gather(self, block: &Tensor) -> Result<Transfer> {
        self.transfer(Operation::AllGather, block)
    }

    /// `values` is a block for each rank, and each gets those for it, end to end.
    pub fn all_to_all(self, values: &Tensor) -> Result<Transfer> {
        self.transfer(Operation::AllToAll, values)
    }

    /// Makes contiguous `x` the sum of every rank's. A graph can record it.
    pub fn sum_in_place(self, x: &Tensor) -> Result<()> {
        match x.device() {
            _ if self.size() == 1 => Ok(()),
            #[cfg(feature = "cuda")]
            Device::Cuda(_) => super::nccl::run(self, Operation::AllReduce, &[[x, x]]),
            _ => Ok(x.flatten_all()?.slice_set(&self.add_in_order(x, true)?.wait()?, 0, 0)?),
        }
    }

    /// [`all_gather`](Self::all_gather) of each message's first tensor into its second. A graph can record it.
    pub fn all_gather_into(self, messages: &[[&Tensor; 2]]) -> Result<()> {
        #[cfg(feature = "cuda")]
        if self.nccl.is_some() {
            return super::nccl::run(self, Operation::AllGather, messages);
        }
        for [block, to] in messages {
            to.flatten_all()?.slice_set(&self.all_gather(block)?.wait()?, 0, 0)?;
        }
        Ok(())
    }

    /// [`reduce_scatter`](Self::reduce_scatter) into a contiguous tensor. A graph can record it.
    pub fn reduce_scatter_into(self, values: &Tensor, to: &Tensor) -> Result<()> {
        #[cfg(feature = "cuda")]
        if self.nccl.is_some() {
            return super::nccl::run(self, Operation::ReduceScatter, &[[values, to]]);
        }
        Ok(to.flatten_all()?.slice_set(&self.reduce_scatter(values)?.wait()?.to_dtype(to.dtype())?, 0, 0)?)
    }

    /// Launches a graph that holds some of this group's `collectives`, and has the watchdog time it.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn watch_graph(self, device: &Device, collectives: &str, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) if self.size() > 1 => super::nccl::watch_graph(self, gpu, collectives, launch),
            _ => launch(),
        }
    }

    /// Sends runs of the first rows of `x` to each rank in turn, and gives those that came, end to end. `rows` says how
    /// many go from one rank to another. Where none came, the result has one row of zeros.
    pub fn trade_rows(self, x: &Tensor, rows: impl Fn(usize, usize) -> usize) -> Result<Tensor> {
        let ranks = 0..self.size();
        let width = x.dim(1)?;
        let bytes = |from: usize, to: usize| rows(from, to) * width * x.dtype().size_in_bytes();
        let sent = end_to_end(&Vec::from_iter(ranks.clone().map(|to| bytes(self.rank(), to))));
        let lengths = Vec::from_iter(ranks.clone().map(|from| bytes(from, self.rank())));
        let height = ranks.clone().map(|from| rows(from, self.rank())).sum::<usize>().max(1);
        #[cfg(feature = "cuda")]
        if x.device().is_cuda() {
            let received = Tensor::zeros((height, width), x.dtype(), x.device())?;
            return super::nccl::trade(self, [x, &received], [&sent, &end_to_end(&lengths)]).map(|()| received);
        }
        let longest = ranks.clone().flat_map(|from| ranks.clone().map(move |to| bytes(from, to))).max();
        let mut received = self.trade(x.data().into_owned(), &sent, &lengths, longest.unwrap_or(0))?;
        received.resize(height * width * x.dtype().size_in_bytes(), 0);
        Ok(Tensor::from_raw_buffer(&received, x.dtype(), &[height, width], &Device::Cpu)?)
    }

    fn is_through_mpi(self, values: &Tensor) -> bool {
        self.size() > 1 && values.device().is_cpu()
    }

    /// Each rank adds up its block. If it `gathers`, all then get every block.
    fn add_in_order(self, values: &Tensor, gathers: bool) -> Result<Transfer> {
        let count = values.elem_count();
        let padded = values.flatten_all()?.pad_with_zeros(0, 0, count.next_multiple_of(self.size()) - count)?;
        let terms = self.all_to_all(&padded)?.into();
        Ok(Transfer(Route::Terms { terms, group: self, gathered: gathers.then_some(count) }))
    }

    fn transfer(self, operation: Operation, values: &Tensor) -> Result<Transfer> {
        let flat = values.flatten_all()?;
        Ok(Transfer(match (flat.device(), flat.dtype()) {
            #[cfg(feature = "cuda")]
            (Device::Cuda(_), _) if self.size() > 1 || self.nccl.is_some() => {
                Route::Gpu(super::nccl::start(self, operation, flat)?)
            }
            _ if self.size() == 1 => Route::Alone(flat),
            (_, DType::F32) => Route::Floats(self.start(operation, flat.to_vec1()?)?),
            (_, dtype) => Route::Bytes(self.start(operation, flat.data().into_owned())?, dtype),
        }))
    }
}

/// A collective that is under way.
pub struct Transfer(Route);

enum Route {
    Alone(Tensor),
    Floats(Pending<f32>),
    Bytes(Pending<u8>, DType),
    /// With the length of the whole sum, if that is wanted.
    Terms {
        terms: Box<Transfer>,
        group: Group,
        gathered: Option<usize>,
    },
    #[cfg(feature = "cuda")]
    Gpu(super::nccl::InFlight),
}

impl Transfer {
    /// Whether [`wait`](Self::wait) would hold nothing up. MPI makes progress only within its calls, so ask now and
    /// then.
    pub fn is_done(&mut self) -> Result<bool> {
        match &mut self.0 {
            Route::Alone(_) => Ok(true),
            Route::Floats(pending) => pending.is_done(),
            Route::Bytes(pending, _) => pending.is_done(),
            // Waiting would start another collective, which every rank must do at the same point.
            Route::Terms { terms, gathered, .. } => Ok(terms.is_done()? && gathered.is_none()),
            #[cfg(feature = "cuda")]
            Route::Gpu(in_flight) => Ok(in_flight.is_done()),
        }
    }

    /// On a GPU it is the stream that waits, and the host goes on.
    pub fn wait(self) -> Result<Tensor> {
        Ok(match self.0 {
            Route::Alone(values) => values,
            Route::Floats(pending) => {
                let values = pending.wait()?;
                let count = values.len();
                Tensor::from_vec(values, count, &Device::Cpu)?
            }
            Route::Bytes(pending, dtype) => {
                let bytes = pending.wait()?;
                Tensor::from_raw_buffer(&bytes, dtype, &[bytes.len() / dtype.size_in_bytes()], &Device::Cpu)?
            }
            Route::Terms { terms, group, gathered } => {
                let terms = terms.wait()?.reshape((group.size(), ()))?;
                let term = |rank: usize| terms.get(rank)?.to_dtype(DType::F32);
                let sum = (1..group.size()).try_fold(term(0)?, |sum, rank| sum + term(rank)?)?;
                match gathered {
                    Some(count) => group.all_gather(&sum.to_dtype(terms.dtype())?)?.wait()?.narrow(0, 0, count)?,
                    None => sum,
                }
            }
            #[cfg(feature = "cuda")]
            Route::Gpu(in_flight) => in_flight.wait()?,
        })
    }
}
