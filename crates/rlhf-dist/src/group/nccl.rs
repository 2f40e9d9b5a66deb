//! Collectives on GPU tensors, through NCCL.
//!
//! Collectives that can overlap with computation run on one communication stream, which all groups share. The others
//! run on the compute stream, after it has waited for the communication stream. One thread launches them all, so every
//! rank runs them in the same order and they cannot deadlock. The watchdog times each of them.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, DevicePtr};
use candle_core::cuda::cudarc::nccl::result::{self as nccl, NcclError};
use candle_core::cuda::cudarc::nccl::sys::{self, ncclDataType_t as NcclType, ncclRedOp_t::ncclSum};
use candle_core::{CudaDevice, Storage, Tensor};

use super::{ProcessGroup, consecutive_spans};
use crate::mpi::Collective;
use crate::watchdog;

pub(crate) struct NcclCommunicator {
    /// The `ncclComm_t`, stored as an integer so that threads can share it.
    handle: usize,
    /// The communication stream.
    stream: Arc<CudaStream>,
    /// The world rank of each member.
    ranks: Vec<usize>,
}

/// Every communicator, keyed by its members' world ranks. A communicator takes a lot of GPU memory, so groups of the
/// same ranks share one, and it is never destroyed.
static COMMUNICATORS: Mutex<BTreeMap<Vec<usize>, &'static NcclCommunicator>> = Mutex::new(BTreeMap::new());

fn nccl_error(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL failed with {:?}; NCCL_DEBUG=WARN shows why", error.0)
}

/// Returns the NCCL communicator of `group`, and creates it on first use. Every rank of the group must call this.
pub(crate) fn connect(group: ProcessGroup, device: &CudaDevice) -> Result<&'static NcclCommunicator> {
    let ranks = group.all_gather_object(group.mpi.map_or(0, |all| all.world_rank))?;
    let mut communicators = COMMUNICATORS.lock().unwrap_or_else(PoisonError::into_inner);
    let context = device.cuda_stream().context().clone();
    if let Some(comm) = communicators.get(&ranks) {
        ensure!(comm.stream.context().ordinal() == context.ordinal(), "the runs of one command must use the same GPUs");
        return Ok(comm);
    }
    let stream = match communicators.values().next() {
        Some(existing) => existing.stream.clone(),
        None => context.new_stream()?,
    };
    context.bind_to_thread()?;
    let id: Vec<c_char> =
        group.broadcast_from_leader(|| Ok(nccl::get_uniqueid().map_err(nccl_error)?.internal.into()))?;
    let id = sys::ncclUniqueId { internal: id[..].try_into()? };
    let mut handle = std::ptr::null_mut();
    // SAFETY: the call writes one handle, and the device's context is bound to this thread.
    let start = || unsafe { nccl::comm_init_rank(&mut handle, group.size() as i32, id, group.rank() as i32) };
    watchdog::watch(format!("NCCL's start among ranks {ranks:?}"), start).map_err(nccl_error)?;
    let comm = Box::leak(Box::new(NcclCommunicator { handle: handle as usize, stream, ranks: ranks.clone() }));
    Ok(communicators.entry(ranks).or_insert(comm))
}

impl NcclCommunicator {
    /// Calls `launch`, which enqueues collectives on `stream`. The watchdog times both the call, which blocks while
    /// NCCL connects to a peer, and the work on the GPU.
    fn launch_watched(
        &'static self,
        name: &str,
        stream: &CudaStream,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let description = format!("NCCL's {name} among ranks {:?}", self.ranks);
        watchdog::watch(description.clone(), launch)?;
        // Nothing runs during CUDA graph capture. `ProcessGroup::watch_graph` times the graph when it is replayed.
        if is_capturing(stream)? {
            return Ok(());
        }
        let done = stream.record_event(None)?;
        watchdog::watch_until(description, move || {
            done.context().bind_to_thread()?;
            // A CUDA error counts as finished, because it also reaches the launching thread, which can report it
            // better.
            if done.try_is_complete().unwrap_or(true) {
                return Ok(true);
            }
            self.check_async_error()?;
            Ok(false)
        });
        Ok(())
    }

    /// Fails if NCCL has had a network error. Such an error arrives long after the call that caused it, and leaves the
    /// collective's kernel waiting.
    fn check_async_error(&self) -> Result<()> {
        let mut state = sys::ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is never destroyed, any thread may query it, and the call writes one result.
        unsafe { sys::ncclCommGetAsyncError(self.handle as _, &mut state) }.result().map_err(nccl_error)?;
        state.result().map(drop).map_err(nccl_error)
    }
}

fn is_capturing(stream: &CudaStream) -> Result<bool> {
    Ok(stream.capture_status()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Runs `launch` between `ncclGroupStart` and `ncclGroupEnd`, so that its calls become one operation.
fn grouped(launch: impl FnOnce() -> Result<()>) -> Result<()> {
    nccl::group_start().map_err(nccl_error)?;
    launch()?;
    nccl::group_end().map(drop).map_err(nccl_error)
}

/// Returns the device address and the NCCL type of a contiguous tensor.
fn raw_buffer(tensor: &Tensor) -> Result<(*mut c_void, NcclType)> {
    let (storage, layout) = tensor.storage_and_layout();
    let (start, dtype) = match &*storage {
        Storage::Cuda(storage) if layout.is_contiguous() => match &storage.slice {
            CudaStorageSlice::F32(slice) => (slice.device_ptr(slice.stream()).0, NcclType::ncclFloat32),
            CudaStorageSlice::BF16(slice) => (slice.device_ptr(slice.stream()).0, NcclType::ncclBfloat16),
            CudaStorageSlice::U32(slice) => (slice.device_ptr(slice.stream()).0, NcclType::ncclUint32),
            _ => bail!("NCCL needs a float32, bfloat16 or u32 tensor, and was given {tensor:?}"),
        },
        _ => bail!("NCCL needs a contiguous tensor on a GPU, and was given {tensor:?}"),
    };
    let address = start as usize + layout.start_offset() * tensor.dtype().size_in_bytes();
    Ok((address as _, dtype))
}

fn communicator_of(group: ProcessGroup) -> Result<&'static NcclCommunicator> {
    group.nccl.context("the process group has no NCCL communicator")
}

fn size_in_bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// Starts a collective on the communication stream, where it overlaps with computation.
pub(crate) fn start(group: ProcessGroup, collective: Collective, sent: Tensor) -> Result<NcclRequest> {
    let comm = communicator_of(group)?;
    let compute = sent.device().as_cuda_device()?.cuda_stream();
    let [sent_blocks, received_blocks] = collective.block_counts(group.size());
    let received_len = sent.elem_count() / sent_blocks * received_blocks;
    // SAFETY: the collective writes every element.
    let received = unsafe { Tensor::empty(received_len, sent.dtype(), sent.device()) }?;
    comm.stream.wait(&compute.record_event(None)?)?;
    // SAFETY: the communication stream has waited for the compute stream. `NcclRequest` makes the compute stream wait
    // for the collective before either tensor is used or freed.
    comm.launch_watched(collective.name(), &comm.stream, || unsafe {
        launch(group, collective, &sent, &received, &comm.stream)
    })?;
    Ok(NcclRequest { done: comm.stream.record_event(None)?, compute, received, _sent: sent })
}

/// Runs collectives on the compute stream, as one NCCL operation. Each message is `[sent, received]`.
pub(crate) fn run(group: ProcessGroup, collective: Collective, messages: &[[&Tensor; 2]]) -> Result<()> {
    let stream = compute_stream_after_collectives(group, messages[0][0])?;
    let launch_all = || {
        for [sent, received] in messages {
            // SAFETY: this is the compute stream, which orders every use of the tensors.
            unsafe { launch(group, collective, sent, received, &stream) }?;
        }
        Ok(())
    };
    communicator_of(group)?.launch_watched(collective.name(), &stream, || grouped(launch_all))
}

/// The input or the output of an all-to-all with uneven splits.
#[derive(Clone, Copy)]
pub(crate) struct SplitTensor<'a> {
    pub tensor: &'a Tensor,
    /// For each rank, the bytes of the tensor that go to it or come from it.
    pub spans: &'a [Range<usize>],
}

impl SplitTensor<'_> {
    fn is_in_bounds(self) -> bool {
        self.spans.iter().all(|span| span.end <= size_in_bytes(self.tensor))
    }
}

/// Runs an all-to-all with uneven splits on the compute stream.
pub(crate) fn all_to_all(group: ProcessGroup, sent: SplitTensor, received: SplitTensor) -> Result<()> {
    let stream = compute_stream_after_collectives(group, sent.tensor)?;
    // SAFETY: this is the compute stream, which orders every use of the tensors.
    let launch = || unsafe { launch_all_to_all(group, sent, received, &stream) };
    communicator_of(group)?.launch_watched(Collective::AllToAll.name(), &stream, launch)
}

pub(crate) fn watch_graph(
    group: ProcessGroup,
    device: &CudaDevice,
    collectives: &str,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    communicator_of(group)?.launch_watched(&format!("{collectives} in a decoding step"), &device.cuda_stream(), launch)
}

/// Returns the compute stream, after making it wait for the collectives in flight. None is in flight while a CUDA graph
/// is captured or replayed.
fn compute_stream_after_collectives(group: ProcessGroup, tensor: &Tensor) -> Result<Arc<CudaStream>> {
    let compute = tensor.device().as_cuda_device()?.cuda_stream();
    if !is_capturing(&compute)? {
        compute.wait(&communicator_of(group)?.stream.record_event(None)?)?;
    }
    Ok(compute)
}

/// Enqueues one collective on `stream`.
///
/// # Safety
/// Both tensors must be ready when `stream` reaches the collective, and must not be used or freed until it finishes.
unsafe fn launch(
    group: ProcessGroup,
    collective: Collective,
    sent: &Tensor,
    received: &Tensor,
    stream: &CudaStream,
) -> Result<()> {
    let [sent_blocks, received_blocks] = collective.block_counts(group.size());
    let (source, dtype) = raw_buffer(sent)?;
    let (target, received_dtype) = raw_buffer(received)?;
    let count = sent.elem_count() / sent_blocks;
    let sizes_match = sent.elem_count() == sent_blocks * count && received.elem_count() == received_blocks * count;
    ensure!(dtype == received_dtype && sizes_match, "a message does not divide among the ranks");
    let comm = communicator_of(group)?.handle as sys::ncclComm_t;
    let raw_stream = stream.cu_stream().cast();
    // SAFETY: both buffers have the sizes that the collective needs, and the caller guarantees the rest.
    let started = unsafe {
        match collective {
            Collective::AllReduce => nccl::all_reduce(source, target, count, dtype, ncclSum, comm, raw_stream),
            Collective::ReduceScatter => nccl::reduce_scatter(source, target, count, dtype, ncclSum, comm, raw_stream),
            Collective::AllGather => nccl::all_gather(source, target, count, dtype, comm, raw_stream),
            Collective::AllToAll => {
                let spans = consecutive_spans(&vec![size_in_bytes(sent) / group.size(); group.size()]);
                let sent = SplitTensor { tensor: sent, spans: &spans };
                let received = SplitTensor { tensor: received, spans: &spans };
                return launch_all_to_all(group, sent, received, stream);
            }
        }
    };
    started.map(drop).map_err(nccl_error)
}

/// Enqueues an all-to-all on `stream`, as one send and one receive for each rank.
///
/// # Safety
/// The requirements are those of [`launch`].
unsafe fn launch_all_to_all(
    group: ProcessGroup,
    sent: SplitTensor,
    received: SplitTensor,
    stream: &CudaStream,
) -> Result<()> {
    ensure!(sent.is_in_bounds() && received.is_in_bounds(), "a message is not within its tensor");
    let (sent_address, _) = raw_buffer(sent.tensor)?;
    let (received_address, _) = raw_buffer(received.tensor)?;
    let dtype = NcclType::ncclUint8;
    let comm = communicator_of(group)?.handle as sys::ncclComm_t;
    let raw_stream = stream.cu_stream().cast();
    grouped(|| {
        for (peer, (send_span, receive_span)) in (0..).zip(sent.spans.iter().zip(received.spans)) {
            let source = sent_address.wrapping_byte_add(send_span.start);
            let target = received_address.wrapping_byte_add(receive_span.start);
            // SAFETY: the spans are checked above, and the caller guarantees the rest.
            unsafe {
                nccl::send(source, send_span.len(), dtype, peer, comm, raw_stream).map_err(nccl_error)?;
                nccl::recv(target, receive_span.len(), dtype, peer, comm, raw_stream).map_err(nccl_error)?;
            }
        }
        Ok(())
    })
}

/// A collective in flight on the communication stream. It keeps both tensors alive.
pub(crate) struct NcclRequest {
    done: CudaEvent,
    compute: Arc<CudaStream>,
    received: Tensor,
    _sent: Tensor,
}

impl NcclRequest {
    pub fn is_done(&self) -> bool {
        self.done.is_complete()
    }

    /// Makes the compute stream wait for the collective, and returns its result. The host does not block.
    pub fn wait(self) -> Result<Tensor> {
        self.compute.wait(&self.done)?;
        Ok(self.received.clone())
    }
}

impl Drop for NcclRequest {
    /// The buffers are freed on the compute stream, so it must wait for the collective even if the result is never
    /// used.
    fn drop(&mut self) {
        self.compute.context().record_err(self.compute.wait(&self.done));
    }
}
