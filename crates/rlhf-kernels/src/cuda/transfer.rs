//! Copies between the host and the GPU for offloading. Each direction has its own stream, so uploads, downloads and
//! computation all overlap.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, sys};
use candle_core::{CpuStorage, CudaDevice, Device, InplaceOp1, Layout, Storage, Tensor, bail};

use super::launch::address;
use crate::device::Upload;

/// A multiple of the page size of any host.
const PAGE_BYTES: usize = 1 << 16;

pub struct Transfers {
    device: CudaDevice,
    compute: Arc<CudaStream>,
    uploads: Arc<CudaStream>,
    downloads: Arc<CudaStream>,
    /// Every pinned tensor, with the address at which its pages are registered.
    pinned: Mutex<Vec<(Tensor, usize)>>,
}

fn size_in_bytes(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// Calls `read` with the address of a contiguous host tensor, while holding its read lock.
fn with_host_pointer<T>(tensor: &Tensor, read: impl FnOnce(*const c_void) -> T) -> Result<T> {
    let (storage, layout) = tensor.storage_and_layout();
    ensure!(layout.is_contiguous(), "cannot copy {tensor:?}, which is not contiguous");
    Ok(read(match &*storage {
        Storage::Cpu(CpuStorage::F32(all)) => all[layout.start_offset()..].as_ptr().cast(),
        Storage::Cpu(CpuStorage::BF16(all)) => all[layout.start_offset()..].as_ptr().cast(),
        _ => anyhow::bail!("expected float32 or bfloat16 on the host, not {tensor:?}"),
    }))
}

/// Calls a function with the address of a host tensor, while holding its write lock. candle gives that lock only to an
/// in-place operation.
struct HostWriteOp<F>(Cell<Option<F>>);

impl<F: FnOnce(*mut c_void) -> candle_core::Result<()>> InplaceOp1 for HostWriteOp<F> {
    fn name(&self) -> &'static str {
        "rlhf-download"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        match (storage, layout.contiguous_offsets(), self.0.take()) {
            (CpuStorage::F32(all), Some((start, end)), Some(write)) => write(all[start..end].as_mut_ptr().cast()),
            (CpuStorage::BF16(all), Some((start, end)), Some(write)) => write(all[start..end].as_mut_ptr().cast()),
            _ => bail!("only contiguous float32 or bfloat16 can be downloaded"),
        }
    }
}

impl Transfers {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        let compute = device.cuda_stream();
        let uploads = compute.context().new_stream()?;
        let downloads = compute.context().new_stream()?;
        Ok(Self { device: device.clone(), compute, uploads, downloads, pinned: Mutex::default() })
    }

    /// Allocates a zeroed tensor in pinned host memory, with the shape and type of `like`.
    pub fn pinned(&self, like: &Tensor) -> Result<Tensor> {
        // The tensor gets whole pages of its own, because the driver refuses to register a page twice.
        let width = like.dtype().size_in_bytes();
        let bytes = size_in_bytes(like).next_multiple_of(PAGE_BYTES);
        let allocation = Tensor::zeros((bytes + PAGE_BYTES) / width, like.dtype(), &Device::Cpu)?;
        let skipped = with_host_pointer(&allocation, |start| start.addr().wrapping_neg() % PAGE_BYTES / width)?;
        let tensor = allocation.narrow(0, skipped, like.elem_count())?.reshape(like.shape())?;
        let start = with_host_pointer(&tensor, |start| start.expose_provenance())?;
        self.compute.context().bind_to_thread()?;
        // SAFETY: the pages lie within `allocation`, which `self.pinned` keeps alive until they are unregistered.
        unsafe { sys::cuMemHostRegister_v2(start as _, bytes, 0) }.result().map_err(|error| {
            anyhow::anyhow!("cannot pin host memory for offloading (code {}); offload less", error.0 as u32)
        })?;
        self.pinned.lock().unwrap_or_else(PoisonError::into_inner).push((tensor.clone(), start));
        Ok(tensor)
    }

    /// Starts copying host tensors to new tensors on the GPU.
    pub fn upload(&self, tensors: &[&Tensor]) -> Result<Box<dyn Upload>> {
        let device = Device::Cuda(self.device.clone());
        // SAFETY: this is device memory, and any bits are a valid number.
        let allocate = |x: &&Tensor| unsafe { Tensor::empty(x.shape(), x.dtype(), &device) };
        let pending = PendingUpload {
            tensors: tensors.iter().map(allocate).collect::<Result<_, _>>()?,
            done: self.compute.context().new_event(None)?,
            compute: self.compute.clone(),
        };
        // The memory is allocated on the compute stream, so the upload must wait for that stream.
        self.uploads.wait(&self.compute.record_event(None)?)?;
        let start = |(to, from): (&Tensor, &&Tensor)| {
            let target = address(to)?;
            let stream = self.uploads.cu_stream();
            // SAFETY: both tensors have this many bytes, and `pending` keeps the target alive until the copy has
            // finished. A pinned source lives as long as this stream. A pageable source has been staged by the time the
            // driver returns, as cudarc also assumes. CUDA does not guarantee that, so `rlhf doctor` checks it.
            with_host_pointer(from, |source| unsafe {
                sys::cuMemcpyHtoDAsync_v2(target, source, size_in_bytes(to), stream)
            })?
            .result()?;
            anyhow::Ok(())
        };
        let started = pending.tensors.iter().zip(tensors).try_for_each(start);
        pending.done.record(&self.uploads)?;
        started.map(|()| Box::new(pending) as _)
    }

    /// Copies a GPU tensor to a host tensor, and waits for the copy.
    pub fn download(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        ensure!(to.dims() == from.dims() && to.dtype() == from.dtype(), "cannot copy {from:?} to {to:?}");
        let source = address(from)?;
        let bytes = size_in_bytes(to);
        let stream = self.downloads.cu_stream();
        self.downloads.wait(&self.compute.record_event(None)?)?;
        let copy = |target| {
            // SAFETY: both tensors have `bytes` bytes, and the copy finishes while `to` is still locked.
            unsafe { sys::cuMemcpyDtoHAsync_v2(target, source, bytes, stream) }.result().w()?;
            self.downloads.synchronize().w()
        };
        Ok(to.inplace_op1(&HostWriteOp(Cell::new(Some(copy))))?)
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // These calls fail only if the GPU has failed, which has already been reported.
        let _ = self.uploads.synchronize();
        for (_, start) in self.pinned.get_mut().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: `pinned` registered the pages at this address.
            let _ = unsafe { sys::cuMemHostUnregister(*start as _) };
        }
    }
}

/// An upload in flight. Finishing or dropping it makes the compute stream wait for the copies.
struct PendingUpload {
    tensors: Vec<Tensor>,
    done: CudaEvent,
    compute: Arc<CudaStream>,
}

impl Upload for PendingUpload {
    fn finish(self: Box<Self>) -> Result<Vec<Tensor>> {
        Ok(self.tensors.clone())
    }
}

impl Drop for PendingUpload {
    /// The tensors are used or freed on the compute stream, so that stream must wait for the upload in either case.
    fn drop(&mut self) {
        self.compute.context().record_err(self.compute.wait(&self.done));
    }
}
