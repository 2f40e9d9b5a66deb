//! Collectives on a GPU's tensors, through NCCL.
//!
//! They run on a stream of their own, beside the computation. All groups share that one stream, so every rank runs its
//! collectives in the order that it started them, and two communicators cannot wait for each other.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, DevicePtr};
use candle_core::cuda::cudarc::nccl::result::{self as nccl, NcclError};
use candle_core::cuda::cudarc::nccl::sys::{self, ncclDataType_t as Type, ncclRedOp_t::ncclSum};
use candle_core::{CudaDevice, Storage, Tensor};

use super::Group;
use crate::mpi::Operation;

pub(crate) struct Link {
    /// `ncclComm_t`
    communicator: usize,
    stream: Arc<CudaStream>,
}

/// By their ranks in the world. A link takes much of the GPU's memory, so groups of the same ranks share one, for good.
static LINKS: Mutex<BTreeMap<Vec<usize>, &'static Link>> = Mutex::new(BTreeMap::new());

fn failed(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL failed with {:?}; NCCL_DEBUG=WARN shows why", error.0)
}

pub(crate) fn connect(group: Group, device: &CudaDevice) -> Result<&'static Link> {
    let (members, mut links) = (
        group.exchange(group.mpi.map_or(0, |all| all.world_rank))?,
        LINKS.lock().unwrap_or_else(PoisonError::into_inner),
    );
    let context = device.cuda_stream().context().clone();
    if let Some(link) = links.get(&members) {
        ensure!(link.stream.context().ordinal() == context.ordinal(), "the runs of one command must use the same GPUs");
        return Ok(link);
    }
    let stream = links.values().next().map_or_else(|| context.new_stream(), |link| Ok(link.stream.clone()))?;
    context.bind_to_thread()?;
    let id: Vec<c_char> = group.lead(|| Ok(nccl::get_uniqueid().map_err(failed)?.internal.into()))?;
    let (id, mut communicator) = (sys::ncclUniqueId { internal: id[..].try_into()? }, std::ptr::null_mut());
    // SAFETY: it writes one handle, for the device that is bound.
    unsafe { nccl::comm_init_rank(&mut communicator, group.size() as i32, id, group.rank() as i32) }.map_err(failed)?;
    let link = Box::leak(Box::new(Link { communicator: communicator as usize, stream }));
    Ok(links.entry(members).or_insert(link))
}

/// A flat tensor's address and type.
fn buffer(tensor: &Tensor) -> Result<(*mut c_void, Type)> {
    let (storage, layout) = tensor.storage_and_layout();
    let (start, kind) = match &*storage {
        Storage::Cuda(storage) if layout.is_contiguous() => match &storage.slice {
            CudaStorageSlice::F32(slice) => (slice.device_ptr(slice.stream()).0, Type::ncclFloat32),
            CudaStorageSlice::BF16(slice) => (slice.device_ptr(slice.stream()).0, Type::ncclBfloat16),
            _ => bail!("NCCL is not given {tensor:?}"),
        },
        _ => bail!("NCCL is not given {tensor:?}"),
    };
    Ok(((start as usize + layout.start_offset() * tensor.dtype().size_in_bytes()) as _, kind))
}

pub(crate) fn start(group: Group, operation: Operation, sent: Tensor) -> Result<InFlight> {
    let link = group.nccl.context("the group has not been connected to its GPUs")?;
    let ([sent_blocks, received_blocks], compute) =
        (operation.blocks(group.size()), sent.device().as_cuda_device()?.cuda_stream());
    let block = sent.elem_count() / sent_blocks;
    ensure!(block * sent_blocks == sent.elem_count(), "a message does not divide among the ranks");
    // SAFETY: the collective writes all of it.
    let received = unsafe { Tensor::empty(block * received_blocks, sent.dtype(), sent.device()) }?;
    let ((from, kind), (to, _)) = (buffer(&sent)?, buffer(&received)?);

    link.stream.wait(&compute.record_event(None)?)?;
    let (communicator, stream) = (link.communicator as sys::ncclComm_t, link.stream.cu_stream().cast());
    // SAFETY: both buffers have the blocks that the operation calls for. They are ready, since the stream has waited
    // for the computation, and `InFlight` makes that wait in turn before they are used or freed.
    let started = unsafe {
        match operation {
            Operation::AllReduce => nccl::all_reduce(from, to, block, kind, ncclSum, communicator, stream),
            Operation::ReduceScatter => nccl::reduce_scatter(from, to, block, kind, ncclSum, communicator, stream),
            Operation::AllGather => nccl::all_gather(from, to, block, kind, communicator, stream),
            Operation::AllToAll => nccl::group_start().and_then(|_| {
                for peer in 0..group.size() {
                    let offset = peer * block * sent.dtype().size_in_bytes();
                    nccl::send(from.wrapping_byte_add(offset), block, kind, peer as i32, communicator, stream)?;
                    nccl::recv(to.wrapping_byte_add(offset), block, kind, peer as i32, communicator, stream)?;
                }
                nccl::group_end()
            }),
        }
    };
    started.map_err(failed)?;
    Ok(InFlight { done: link.stream.record_event(None)?, compute, received, _sent: sent })
}

pub(crate) struct InFlight {
    done: CudaEvent,
    compute: Arc<CudaStream>,
    received: Tensor,
    _sent: Tensor,
}

impl InFlight {
    pub fn is_done(&self) -> bool {
        self.done.is_complete()
    }

    pub fn wait(self) -> Result<Tensor> {
        self.compute.wait(&self.done)?;
        Ok(self.received.clone())
    }
}

impl Drop for InFlight {
    /// For one that is abandoned: its buffers are freed in the computation's order.
    fn drop(&mut self) {
        self.compute.context().record_err(self.compute.wait(&self.done));
    }
}
