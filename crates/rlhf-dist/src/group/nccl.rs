//! Collectives on a GPU's tensors, through NCCL.
//!
//! Those that can overlap the computation run on a stream that all groups of a lane share, and the others wait for it.
//! So every rank runs a lane's collectives in the order that it started them, and no two can wait for each other.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, DevicePtr};
use candle_core::cuda::cudarc::nccl::result::{self as nccl, NcclError};
use candle_core::cuda::cudarc::nccl::sys::{self, ncclDataType_t as Type, ncclRedOp_t::ncclSum};
use candle_core::{CudaDevice, Storage, Tensor};

use super::{Group, end_to_end};
use crate::mpi::Operation;

pub(crate) struct Link {
    /// `ncclComm_t`
    communicator: usize,
    stream: Arc<CudaStream>,
}

/// By their lane, and their ranks in the world. A link takes much of the GPU's memory, so such groups share one, for
/// good.
static LINKS: Mutex<BTreeMap<(usize, Vec<usize>), &'static Link>> = Mutex::new(BTreeMap::new());

fn failed(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL failed with {:?}; NCCL_DEBUG=WARN shows why", error.0)
}

pub(crate) fn connect(group: Group, device: &CudaDevice) -> Result<&'static Link> {
    let (members, mut links) = (
        (group.lane, group.exchange(group.mpi.map_or(0, |all| all.world_rank))?),
        LINKS.lock().unwrap_or_else(PoisonError::into_inner),
    );
    let context = device.cuda_stream().context().clone();
    if let Some(link) = links.get(&members) {
        ensure!(link.stream.context().ordinal() == context.ordinal(), "the runs of one command must use the same GPUs");
        return Ok(link);
    }
    let of_lane = links.iter().find(|((lane, _), _)| *lane == group.lane);
    let stream = of_lane.map_or_else(|| context.new_stream(), |(_, link)| Ok(link.stream.clone()))?;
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

fn link_of(group: Group) -> Result<&'static Link> {
    group.nccl.context("the group has not been connected to its GPUs")
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// On the group's stream, beside the computation.
pub(crate) fn start(group: Group, operation: Operation, sent: Tensor) -> Result<InFlight> {
    let (link, compute) = (link_of(group)?, sent.device().as_cuda_device()?.cuda_stream());
    let [sent_blocks, received_blocks] = operation.blocks(group.size());
    // SAFETY: the collective writes all of it.
    let received =
        unsafe { Tensor::empty(sent.elem_count() / sent_blocks * received_blocks, sent.dtype(), sent.device()) }?;
    link.stream.wait(&compute.record_event(None)?)?;
    // SAFETY: the stream has waited for the computation, and `InFlight` makes that wait in turn.
    unsafe { launch(group, operation, [&sent, &received], &link.stream) }?;
    Ok(InFlight { done: link.stream.record_event(None)?, compute, received, _sent: sent })
}

/// As a part of the computation.
pub(crate) fn run(group: Group, operation: Operation, sent: &Tensor, received: &Tensor) -> Result<()> {
    // SAFETY: it is the computation's own stream.
    unsafe { launch(group, operation, [sent, received], &*in_turn(group, sent)?) }
}

/// Likewise. Each rank gets its span of the first tensor's bytes, and fills its span of the second's.
pub(crate) fn trade(group: Group, tensors: [&Tensor; 2], spans: [&[Range<usize>]; 2]) -> Result<()> {
    // SAFETY: as in `run`.
    unsafe { launch_trade(group, tensors, spans, &*in_turn(group, tensors[0])?) }
}

/// The computation's stream, behind the collectives that are under way. None is while a graph is recorded or replayed.
fn in_turn(group: Group, tensor: &Tensor) -> Result<Arc<CudaStream>> {
    let compute = tensor.device().as_cuda_device()?.cuda_stream();
    if compute.capture_status()? == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        compute.wait(&link_of(group)?.stream.record_event(None)?)?;
    }
    Ok(compute)
}

/// # Safety
/// Both tensors are ready when `stream` gets here, and are neither used nor freed until it has passed.
unsafe fn launch(group: Group, operation: Operation, tensors: [&Tensor; 2], stream: &CudaStream) -> Result<()> {
    let (blocks, ((from, kind), (to, other))) =
        (operation.blocks(group.size()), (buffer(tensors[0])?, buffer(tensors[1])?));
    let block = tensors[0].elem_count() / blocks[0];
    let agrees = kind == other && tensors.map(Tensor::elem_count) == blocks.map(|count| count * block);
    ensure!(agrees, "a message does not divide among the ranks");
    let (communicator, on) = (link_of(group)?.communicator as sys::ncclComm_t, stream.cu_stream().cast());
    // SAFETY: both buffers have the blocks that the operation calls for, and the caller promises the rest.
    let started = unsafe {
        match operation {
            Operation::AllReduce => nccl::all_reduce(from, to, block, kind, ncclSum, communicator, on),
            Operation::ReduceScatter => nccl::reduce_scatter(from, to, block, kind, ncclSum, communicator, on),
            Operation::AllGather => nccl::all_gather(from, to, block, kind, communicator, on),
            Operation::AllToAll => {
                let spans = end_to_end(&vec![bytes_of(tensors[0]) / group.size(); group.size()]);
                return launch_trade(group, tensors, [&spans; 2], stream);
            }
        }
    };
    started.map(drop).map_err(failed)
}

/// # Safety
/// As for [`launch`].
unsafe fn launch_trade(
    group: Group,
    tensors: [&Tensor; 2],
    spans: [&[Range<usize>]; 2],
    stream: &CudaStream,
) -> Result<()> {
    let fits = |at: usize| spans[at].iter().all(|span| span.end <= bytes_of(tensors[at]));
    ensure!(fits(0) && fits(1), "a message is not within its tensor");
    let ((from, _), (to, _), kind) = (buffer(tensors[0])?, buffer(tensors[1])?, Type::ncclUint8);
    let (communicator, on) = (link_of(group)?.communicator as sys::ncclComm_t, stream.cu_stream().cast());
    nccl::group_start().map_err(failed)?;
    for (peer, (sent, received)) in (0..).zip(spans[0].iter().zip(spans[1])) {
        // SAFETY: the spans are checked above, and the caller promises the rest.
        unsafe {
            nccl::send(from.wrapping_byte_add(sent.start), sent.len(), kind, peer, communicator, on).map_err(failed)?;
            nccl::recv(to.wrapping_byte_add(received.start), received.len(), kind, peer, communicator, on)
                .map_err(failed)?;
        }
    }
    nccl::group_end().map(drop).map_err(failed)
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
