//! Collectives on tensors: through MPI for those on the host, and NCCL for those on a GPU. Results are flat.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use safetensors::View;

use super::Group;
use crate::mpi::{Operation, Pending};

impl Group {
    /// The sum of every rank's float32 `values`.
    pub fn all_reduce(self, values: &Tensor) -> Result<Transfer> {
        self.transfer(Operation::AllReduce, values)
    }

    /// `values` is a float32 block for each rank, and each gets the sum of those for it.
    pub fn reduce_scatter(self, values: &Tensor) -> Result<Transfer> {
        self.transfer(Operation::ReduceScatter, values)
    }

    /// Every rank's `block`, which are of one length, end to end.
    pub fn all_gather(self, block: &Tensor) -> Result<Transfer> {
        self.transfer(Operation::AllGather, block)
    }

    /// `values` is a block for each rank, and each gets those for it, end to end.
    pub fn all_to_all(self, values: &Tensor) -> Result<Transfer> {
        self.transfer(Operation::AllToAll, values)
    }

    fn transfer(self, operation: Operation, values: &Tensor) -> Result<Transfer> {
        let (flat, is_sum) =
            (values.flatten_all()?, matches!(operation, Operation::AllReduce | Operation::ReduceScatter));
        ensure!(flat.dtype() == DType::F32 || !is_sum, "only float32 is added up over ranks");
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
            #[cfg(feature = "cuda")]
            Route::Gpu(in_flight) => in_flight.wait()?,
        })
    }
}
