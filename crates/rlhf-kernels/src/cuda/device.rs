//! Opening a GPU, and its memory.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use candle_core::cuda::cudarc::driver::sys::{self, CUmemPool_attribute as Pool};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaFunction, CudaModule, CudaStream, result};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::{CpuStorage, CudaDevice, DType, Device, Shape, Storage, Tensor};

use super::blas;
use super::launch::address;
use crate::gpu::{Description, Gpu, HAS_FLASH_ATTN, Memory};
use crate::{Heads, Kernels, Reference};

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));

/// A multiple of any host's page.
const PAGE_BYTES: usize = 1 << 16;

pub struct Cuda {
    pub(super) reference: Reference,
    pub(super) candle: CudaDevice,
    pub(super) stream: Arc<CudaStream>,
    pub(super) module: Arc<CudaModule>,
    pub(super) functions: Mutex<HashMap<&'static str, CudaFunction>>,
    description: Description,
    pinned: Mutex<Vec<Tensor>>,
    is_marked: AtomicBool,
    _blas_workspace: Tensor,
}

pub fn count() -> Result<usize> {
    let count = CudaContext::device_count().context("the NVIDIA driver does not start; see what `nvidia-smi` says")?;
    ensure!(count > 0, "the NVIDIA driver shows no GPU; see `nvidia-smi` and CUDA_VISIBLE_DEVICES");
    Ok(count as usize)
}

impl Cuda {
    pub fn open(ordinal: usize, precision: DType) -> Result<Self> {
        // A stream of its own, since the default one cannot be recorded.
        let candle = CudaDevice::new_with_stream(ordinal)?;
        // SAFETY: the only other stream is NCCL's, which rlhf-dist orders with events of its own.
        unsafe { candle.disable_event_tracking() };
        let (stream, device) = (candle.cuda_stream(), Device::Cuda(candle.clone()));
        let context = stream.context();
        let (name, capability) = (context.name()?, context.compute_capability()?);
        ensure!(
            capability >= (8, 0) && context.has_async_alloc(),
            "the {name} has compute capability {}.{}, and rlhf needs 8.0 (Ampere) or later, with memory pools",
            capability.0,
            capability.1
        );
        let (id, bytes) = (context.uuid()?.bytes.map(|byte| byte as u8), context.total_mem()? as u64);
        let cuda = Self {
            module: context
                .load_module(Ptx::from_binary(IMAGE.into()))
                .context("the driver cannot load rlhf's kernels")?,
            _blas_workspace: blas::configure(&candle)?,
            reference: Reference { device, precision },
            description: Description { ordinal, name, id, capability, bytes },
            functions: Mutex::default(),
            pinned: Mutex::default(),
            is_marked: false.into(),
            candle,
            stream,
        };
        // By default the pool hands its memory back at every synchronisation, and each pass would map it again.
        cuda.set_pool(Pool::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
        // An earlier run in this process may have set the peaks.
        cuda.set_pool(Pool::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)?;
        Ok(cuda)
    }

    /// Room for a result that a kernel will write whole.
    pub(super) fn empty(&self, shape: impl Into<Shape>, dtype: DType) -> candle_core::Result<Tensor> {
        // SAFETY: it is device memory, and any bits are a number.
        unsafe { Tensor::empty(shape, dtype, self.device()) }
    }

    fn pool(&self) -> Result<sys::CUmemoryPool> {
        self.stream.context().bind_to_thread()?;
        // SAFETY: the device is open.
        Ok(unsafe { result::device::get_mem_pool(self.stream.context().cu_device()) }?)
    }

    fn set_pool(&self, attribute: Pool, mut bytes: u64) -> Result<()> {
        // SAFETY: the attributes that count bytes are 64 bits.
        Ok(unsafe { result::mem_pool::set_attribute(self.pool()?, attribute, (&raw mut bytes).cast()) }?)
    }

    fn of_pool(&self, attribute: Pool) -> Result<u64> {
        let mut bytes = 0_u64;
        // SAFETY: as for `set_pool`.
        unsafe { result::mem_pool::get_attribute(self.pool()?, attribute, (&raw mut bytes).cast()) }?;
        Ok(bytes)
    }
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// Of a contiguous tensor's first element.
fn host_address(tensor: &Tensor) -> Result<*mut c_void> {
    let (storage, layout) = tensor.storage_and_layout();
    ensure!(layout.is_contiguous(), "cannot copy {tensor:?}, which is not contiguous");
    Ok(match &*storage {
        Storage::Cpu(CpuStorage::F32(all)) => all[layout.start_offset()..].as_ptr() as _,
        Storage::Cpu(CpuStorage::BF16(all)) => all[layout.start_offset()..].as_ptr() as _,
        _ => anyhow::bail!("expected float32 or bfloat16 on the host, not {tensor:?}"),
    })
}

impl Gpu for Cuda {
    fn description(&self) -> &Description {
        &self.description
    }

    fn memory(&self) -> Result<Memory> {
        self.synchronize()?;
        let kept = self.of_pool(Pool::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        let unused = kept.saturating_sub(self.of_pool(Pool::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?);
        Ok(Memory {
            free: self.stream.context().mem_get_info()?.0 as u64 + unused,
            peak_used: self.of_pool(Pool::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
            peak_reserved: self.of_pool(Pool::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
        })
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    fn mark(&self, phase: Option<&str>) {
        if self.is_marked.swap(phase.is_some(), Ordering::Relaxed) {
            nvtx::range_pop!();
        }
        if let Some(phase) = phase {
            nvtx::range_push!("{phase}");
        }
    }

    fn pinned(&self, like: &Tensor) -> Result<Tensor> {
        // Whole pages of its own, since the driver will not lock one twice.
        let (width, bytes) = (like.dtype().size_in_bytes(), bytes_of(like).next_multiple_of(PAGE_BYTES));
        let room = Tensor::zeros((bytes + PAGE_BYTES) / width, like.dtype(), &Device::Cpu)?;
        let skipped = host_address(&room)?.addr().wrapping_neg() % PAGE_BYTES / width;
        let tensor = room.narrow(0, skipped, like.elem_count())?.reshape(like.shape())?;
        self.stream.context().bind_to_thread()?;
        // SAFETY: the pages lie within `room`, which `self.pinned` keeps until they are unlocked.
        unsafe { sys::cuMemHostRegister_v2(host_address(&tensor)?, bytes, 0) }.result().map_err(|error| {
            anyhow::anyhow!("cannot pin host memory for offloading (code {}); offload less", error.0 as u32)
        })?;
        self.pinned.lock().unwrap_or_else(PoisonError::into_inner).push(tensor.clone());
        Ok(tensor)
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        ensure!(to.dims() == from.dims() && to.dtype() == from.dtype(), "cannot copy {from:?} to {to:?}");
        let (bytes, stream) = (bytes_of(to), self.stream.cu_stream());
        self.stream.context().bind_to_thread()?;
        // SAFETY: both have so many bytes, the copy ends before they are given back, and a model's tensors are used by
        // one thread.
        let started = unsafe {
            if to.device().is_cpu() {
                sys::cuMemcpyDtoHAsync_v2(host_address(to)?, address(from)?, bytes, stream)
            } else {
                sys::cuMemcpyHtoDAsync_v2(address(to)?, host_address(from)?, bytes, stream)
            }
        };
        started.result()?;
        self.synchronize()
    }

    fn slow_attention(&self, heads: Heads) -> Option<String> {
        match heads.size {
            _ if self.precision() != DType::BF16 => Some("its fast kernels are for bfloat16".into()),
            size if !self.suits_tensor_cores(heads) => {
                Some(format!("its fast kernels are for heads of 64 and 128, not {size}"))
            }
            _ => (!HAS_FLASH_ATTN).then(|| "this build has no flash-attn, so only its backward pass is fast".into()),
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // These fail only if the GPU has, which was reported.
        let _ = self.synchronize();
        for tensor in self.pinned.get_mut().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: `pinned` locked the pages at this address.
            let _ = host_address(tensor).map(|start| unsafe { sys::cuMemHostUnregister(start) });
        }
    }
}
