//! Offloading's copies. Each direction has a stream of its own, so they overlap each other and the computation.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, sys};
use candle_core::{CpuStorage, CudaDevice, Device, InplaceOp1, Layout, Storage, Tensor, bail};

use super::launch::address;
use crate::device::Upload;

/// A multiple of any host's page.
const PAGE_BYTES: usize = 1 << 16;

pub struct Transfers {
    device: CudaDevice,
    compute: Arc<CudaStream>,
    uploads: Arc<CudaStream>,
    downloads: Arc<CudaStream>,
    /// With the address at which each is locked.
    pinned: Mutex<Vec<(Tensor, usize)>>,
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// Lends the address of a contiguous tensor on the host, under its read lock.
fn reading<T>(tensor: &Tensor, read: impl FnOnce(*const c_void) -> T) -> Result<T> {
    let (storage, layout) = tensor.storage_and_layout();
    ensure!(layout.is_contiguous(), "cannot copy {tensor:?}, which is not contiguous");
    Ok(read(match &*storage {
        Storage::Cpu(CpuStorage::F32(all)) => all[layout.start_offset()..].as_ptr().cast(),
        Storage::Cpu(CpuStorage::BF16(all)) => all[layout.start_offset()..].as_ptr().cast(),
        _ => anyhow::bail!("expected float32 or bfloat16 on the host, not {tensor:?}"),
    }))
}

/// The same under its write lock, which candle gives only to an operation.
struct Writing<F>(Cell<Option<F>>);

impl<F: FnOnce(*mut c_void) -> candle_core::Result<()>> InplaceOp1 for Writing<F> {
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

    pub fn pinned(&self, like: &Tensor) -> Result<Tensor> {
        // Whole pages of its own, since the driver will not lock one twice.
        let width = like.dtype().size_in_bytes();
        let bytes = bytes_of(like).next_multiple_of(PAGE_BYTES);
        let room = Tensor::zeros((bytes + PAGE_BYTES) / width, like.dtype(), &Device::Cpu)?;
        let skipped = reading(&room, |start| start.addr().wrapping_neg() % PAGE_BYTES / width)?;
        let tensor = room.narrow(0, skipped, like.elem_count())?.reshape(like.shape())?;
        let start = reading(&tensor, |start| start.expose_provenance())?;
        self.compute.context().bind_to_thread()?;
        // SAFETY: the pages lie within `room`, which `self.pinned` keeps until they are unlocked.
        unsafe { sys::cuMemHostRegister_v2(start as _, bytes, 0) }.result().map_err(|error| {
            anyhow::anyhow!("cannot pin host memory for offloading (code {}); offload less", error.0 as u32)
        })?;
        self.pinned.lock().unwrap_or_else(PoisonError::into_inner).push((tensor.clone(), start));
        Ok(tensor)
    }

    pub fn upload(&self, tensors: &[&Tensor]) -> Result<Box<dyn Upload>> {
        let device = Device::Cuda(self.device.clone());
        // SAFETY: it is device memory, and any bits are a number.
        let room = |x: &&Tensor| unsafe { Tensor::empty(x.shape(), x.dtype(), &device) };
        let arriving = Arriving {
            tensors: tensors.iter().map(room).collect::<Result<_, _>>()?,
            done: self.compute.context().new_event(None)?,
            compute: self.compute.clone(),
        };
        // The memory is allocated in the computation's order.
        self.uploads.wait(&self.compute.record_event(None)?)?;
        let start = |(to, from): (&Tensor, &&Tensor)| {
            let target = address(to)?;
            let stream = self.uploads.cu_stream();
            // SAFETY: both have so many bytes, and `arriving` outlasts the copy on the GPU. A pinned source lasts as
            // long as this stream does. The driver has staged a pageable one when it returns, as cudarc also assumes.
            // CUDA does not promise that, so `rlhf doctor` checks it.
            reading(from, |source| unsafe { sys::cuMemcpyHtoDAsync_v2(target, source, bytes_of(to), stream) })?
                .result()?;
            anyhow::Ok(())
        };
        let started = arriving.tensors.iter().zip(tensors).try_for_each(start);
        arriving.done.record(&self.uploads)?;
        started.map(|()| Box::new(arriving) as _)
    }

    pub fn download(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        ensure!(to.dims() == from.dims() && to.dtype() == from.dtype(), "cannot copy {from:?} to {to:?}");
        let source = address(from)?;
        let bytes = bytes_of(to);
        let stream = self.downloads.cu_stream();
        self.downloads.wait(&self.compute.record_event(None)?)?;
        let copy = |target| {
            // SAFETY: both have so many bytes, and the copy ends while `to` is still locked.
            unsafe { sys::cuMemcpyDtoHAsync_v2(target, source, bytes, stream) }.result().w()?;
            self.downloads.synchronize().w()
        };
        Ok(to.inplace_op1(&Writing(Cell::new(Some(copy))))?)
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // These fail only if the GPU has, which was reported.
        let _ = self.uploads.synchronize();
        for (_, start) in self.pinned.get_mut().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: `pinned` locked the pages at this address.
            let _ = unsafe { sys::cuMemHostUnregister(*start as _) };
        }
    }
}

struct Arriving {
    tensors: Vec<Tensor>,
    done: CudaEvent,
    compute: Arc<CudaStream>,
}

impl Upload for Arriving {
    fn finish(self: Box<Self>) -> Result<Vec<Tensor>> {
        Ok(self.tensors.clone())
    }
}

impl Drop for Arriving {
    /// Whether they are then used or freed, that is in the computation's order.
    fn drop(&mut self) {
        self.compute.context().record_err(self.compute.wait(&self.done));
    }
}
