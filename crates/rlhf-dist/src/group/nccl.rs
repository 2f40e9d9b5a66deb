//! Collectives on a GPU's tensors, through NCCL.
//!
//! Those that can overlap the computation run on a stream that all groups share, and the others wait for it. One thread
//! launches them all, so every rank runs them in one order and no two can wait for each other. The watchdog times each.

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
use crate::watchdog;

pub(crate) struct Link {
    /// `ncclComm_t`
    communicator: usize,
    stream: Arc<CudaStream>,
    /// In the world.
    ranks: Vec<usize>,
}

/// By their ranks. A link takes much of the GPU's memory, so groups of the same ranks share one, for good.
static LINKS: Mutex<BTreeMap<Vec<usize>, &'static Link>> = Mutex::new(BTreeMap::new());

fn failed(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL failed with {:?}; NCCL_DEBUG=WARN shows why", error.0)
}

pub(crate) fn connect(group: Group, device: &CudaDevice) -> Result<&'static Link> {
    let ranks = group.exchange(group.mpi.map_or(0, |all| all.world_rank))?;
    let mut links = LINKS.lock().unwrap_or_else(PoisonError::into_inner);
    let context = device.cuda_stream().context().clone();
    if let Some(link) = links.get(&ranks) {
        ensure!(link.stream.context().ordinal() == context.ordinal(), "the runs of one command must use the same GPUs");
        return Ok(link);
    }
    let stream = links.values().next().map_or_else(|| context.new_stream(), |link| Ok(link.stream.clone()))?;
    context.bind_to_thread()?;
    let id: Vec<c_char> = group.lead(|| Ok(nccl::get_uniqueid().map_err(failed)?.internal.into()))?;
    let id = sys::ncclUniqueId { internal: id[..].try_into()? };
    let mut communicator = std::ptr::null_mut();
    // SAFETY: it writes one handle, for the device that is bound.
    let start = || unsafe { nccl::comm_init_rank(&mut communicator, group.size() as i32, id, group.rank() as i32) };
    watchdog::watch(format!("NCCL's start among ranks {ranks:?}"), start).map_err(failed)?;
    let link = Box::leak(Box::new(Link { communicator: communicator as usize, stream, ranks: ranks.clone() }));
    Ok(links.entry(ranks).or_insert(link))
}

impl Link {
    /// Launches collectives on `stream`, and has the watchdog time both the call and the work. The call itself blocks
    /// while NCCL connects to a peer.
    fn watched(&'static self, name: &str, stream: &CudaStream, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let what = format!("NCCL's {name} among ranks {:?}", self.ranks);
        watchdog::watch(what.clone(), launch)?;
        // What is being captured does not run now. `Group::watch_graph` times it when it does.
        if is_capturing(stream)? {
            return Ok(());
        }
        let done = stream.record_event(None)?;
        watchdog::watch_until(what, move || {
            done.context().bind_to_thread()?;
            // An error of the GPU's own reaches the thread that launched, which can say more about it.
            Ok(done.try_is_complete().unwrap_or(true) || self.check().map(|()| false)?)
        });
        Ok(())
    }

    /// A network's errors come long after the call that they belong to, and leave its kernel waiting.
    fn check(&self) -> Result<()> {
        let mut state = sys::ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is never destroyed, any thread may ask, and the call writes one result.
        unsafe { sys::ncclCommGetAsyncError(self.communicator as _, &mut state) }.result().map_err(failed)?;
        state.result().map(drop).map_err(failed)
    }
}

fn is_capturing(stream: &CudaStream) -> Result<bool> {
    Ok(stream.capture_status()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Makes the calls of `launch` one NCCL operation.
fn fused(launch: impl FnOnce() -> Result<()>) -> Result<()> {
    nccl::group_start().map_err(failed)?;
    launch()?;
    nccl::group_end().map(drop).map_err(failed)
}

/// A flat tensor's address and type.
fn buffer(tensor: &Tensor) -> Result<(*mut c_void, Type)> {
    let (storage, layout) = tensor.storage_and_layout();
    let (start, kind) = match &*storage {
        Storage::Cuda(storage) if layout.is_contiguous() => match &storage.slice {
            CudaStorageSlice::F32(slice) => (slice.device_ptr(slice.stream()).0, Type::ncclFloat32),
            CudaStorageSlice::BF16(slice) => (slice.device_ptr(slice.stream()).0, Type::ncclBfloat16),
            CudaStorageSlice::U32(slice) => (slice.device_ptr(slice.stream()).0, Type::ncclUint32),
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
    let link = link_of(group)?;
    let compute = sent.device().as_cuda_device()?.cuda_stream();
    let [sent_blocks, received_blocks] = operation.blocks(group.size());
    // SAFETY: the collective writes all of it.
    let received =
        unsafe { Tensor::empty(sent.elem_count() / sent_blocks * received_blocks, sent.dtype(), sent.device()) }?;
    link.stream.wait(&compute.record_event(None)?)?;
    // SAFETY: the stream has waited for the computation, and `InFlight` makes that wait in turn.
    link.watched(operation.name(), &link.stream, || unsafe {
        launch(group, operation, [&sent, &received], &link.stream)
    })?;
    Ok(InFlight { done: link.stream.record_event(None)?, compute, received, _sent: sent })
}

/// As a part of the computation. Each message is what is sent and what is received, and all go in one launch.
pub(crate) fn run(group: Group, operation: Operation, messages: &[[&Tensor; 2]]) -> Result<()> {
    let stream = in_turn(group, messages[0][0])?;
    // SAFETY: it is the computation's own stream.
    let launch_all = || messages.iter().try_for_each(|&message| unsafe { launch(group, operation, message, &stream) });
    link_of(group)?.watched(operation.name(), &stream, || fused(launch_all))
}

/// Likewise. Each rank gets its span of the first tensor's bytes, and fills its span of the second's.
pub(crate) fn trade(group: Group, tensors: [&Tensor; 2], spans: [&[Range<usize>]; 2]) -> Result<()> {
    let stream = in_turn(group, tensors[0])?;
    // SAFETY: as in `run`.
    let launch = || unsafe { launch_trade(group, tensors, spans, &stream) };
    link_of(group)?.watched(Operation::AllToAll.name(), &stream, launch)
}

pub(crate) fn watch_graph(
    group: Group,
    device: &CudaDevice,
    collectives: &str,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    link_of(group)?.watched(&format!("{collectives} in a decoding step"), &device.cuda_stream(), launch)
}

/// The computation's stream, behind the collectives that are under way. None is while a graph is recorded or replayed.
fn in_turn(group: Group, tensor: &Tensor) -> Result<Arc<CudaStream>> {
    let compute = tensor.device().as_cuda_device()?.cuda_stream();
    if !is_capturing(&compute)? {
        compute.wait(&link_of(group)?.stream.record_event(None)?)?;
    }
    Ok(compute)
}

/// # Safety
/// Both tensors are ready when `stream` gets here, and are neither used nor freed until it has passed.
unsafe fn launch(group: Group, operation: Operation, tensors: [&Tensor; 2], stream: &CudaStream) -> Result<()> {
    let blocks = operation.blocks(group.size());
    let (from, kind) = buffer(tensors[0])?;
    let (to, other) = buffer(tensors[1])?;
    let block = tensors[0].elem_count() / blocks[0];
    let agrees = kind == other && tensors.map(Tensor::elem_count) == blocks.map(|count| count * block);
    ensure!(agrees, "a message does not divide among the ranks");
    let communicator = link_of(group)?.communicator as sys::ncclComm_t;
    let on = stream.cu_stream().cast();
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
    let (from, _) = buffer(tensors[0])?;
    let (to, _) = buffer(tensors[1])?;
    let kind = Type::ncclUint8;
    let communicator = link_of(group)?.communicator as sys::ncclComm_t;
    let on = stream.cu_stream().cast();
    fused(|| {
        for (peer, (sent, received)) in (0..).zip(spans[0].iter().zip(spans[1])) {
            let source = from.wrapping_byte_add(sent.start);
            let target = to.wrapping_byte_add(received.start);
            // SAFETY: the spans are checked above, and the caller promises the rest.
            unsafe {
                nccl::send(source, sent.len(), kind, peer, communicator, on).map_err(failed)?;
                nccl::recv(target, received.len(), kind, peer, communicator, on).map_err(failed)?;
            }
        }
        Ok(())
    })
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
