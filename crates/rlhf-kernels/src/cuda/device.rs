//! Opens a GPU, configures its memory pool, and implements [`Gpu`].

use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use candle_core::cuda::cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUmemPool_attribute as PoolAttribute,
};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaModule, result};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::{CudaDevice, DType, Device, Tensor};

use super::launch::address;
use super::transfer::Transfers;
use super::{Cuda, batch, blas, graph};
use crate::decode::{Download, Graph};
use crate::device::{Gpu, GpuInfo, GpuMemory, Upload};
use crate::{DecodeBatch, Heads, Kernels, Op, Reference};

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));

/// Returns the number of visible GPUs, and fails if there is none.
pub fn count() -> Result<usize> {
    let count = CudaContext::device_count().context("the NVIDIA driver does not start; see what `nvidia-smi` says")?;
    ensure!(count > 0, "the NVIDIA driver shows no GPU; see `nvidia-smi` and CUDA_VISIBLE_DEVICES");
    Ok(count as usize)
}

impl Cuda {
    /// Opens GPU `ordinal`. `image` is a fatbin of the kernels to load instead of the embedded one.
    pub fn open(ordinal: usize, precision: DType, image: Option<&Path>) -> Result<Self> {
        // The default stream cannot be captured in a CUDA graph, so we use a stream of our own.
        let candle = CudaDevice::new_with_stream(ordinal)?;
        // SAFETY: the only other streams are those of offloading and NCCL, which order themselves with their own
        // events.
        unsafe { candle.disable_event_tracking() };
        let stream = candle.cuda_stream();
        let device = Device::Cuda(candle.clone());
        let context = stream.context();
        let name = context.name()?;
        let capability = context.compute_capability()?;
        ensure!(
            capability >= (8, 0) && context.has_async_alloc(),
            "the {name} has compute capability {}.{}, and rlhf needs 8.0 (Ampere) or later, with memory pools",
            capability.0,
            capability.1
        );
        let id = context.uuid()?.bytes.map(|byte| byte as u8);
        let bytes = context.total_mem()? as u64;
        let attribute = |attribute| context.attribute(attribute).map_or(0.0, f64::from);
        let clock_khz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
        let bus_bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
        // The bus transfers twice in each cycle, and a byte has 8 bits.
        let bytes_per_second = clock_khz * 1e3 * bus_bits / 4.0;
        let bandwidth = (bytes_per_second > 0.0).then_some(bytes_per_second);
        let cuda = Self {
            module: load_kernels(context, image)?,
            transfers: Transfers::new(&candle)?,
            _blas_workspace: blas::configure(&candle)?,
            reference: Reference { device, precision },
            description: GpuInfo { ordinal, name, id, capability, bytes, bandwidth },
            functions: Mutex::default(),
            is_marked: false.into(),
            candle,
            stream,
        };
        // By default the pool releases its memory at every synchronisation, and each micro-batch would have to map it
        // again.
        cuda.set_pool_attribute(PoolAttribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
        // To reuse memory that another stream has freed, the pool may make this stream wait for that one. With
        // asynchronous rollouts, the sampler would then wait for the trainer's collectives.
        cuda.set_pool_attribute(PoolAttribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0)?;
        // An earlier run in this process may have raised the peak.
        cuda.set_pool_attribute(PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)?;
        Ok(cuda)
    }

    fn pool(&self) -> Result<sys::CUmemoryPool> {
        self.stream.context().bind_to_thread()?;
        // SAFETY: the device is open.
        Ok(unsafe { result::device::get_mem_pool(self.stream.context().cu_device()) }?)
    }

    fn set_pool_attribute(&self, attribute: PoolAttribute, mut value: u64) -> Result<()> {
        // SAFETY: no attribute is wider than 64 bits. A flag is an `int`, which is read from the low half of `value`.
        Ok(unsafe { result::mem_pool::set_attribute(self.pool()?, attribute, (&raw mut value).cast()) }?)
    }

    fn pool_attribute(&self, attribute: PoolAttribute) -> Result<u64> {
        let mut bytes = 0_u64;
        // SAFETY: no attribute is wider than 64 bits.
        unsafe { result::mem_pool::get_attribute(self.pool()?, attribute, (&raw mut bytes).cast()) }?;
        Ok(bytes)
    }
}

fn load_kernels(context: &Arc<CudaContext>, image: Option<&Path>) -> Result<Arc<CudaModule>> {
    let load = |image: Vec<u8>| {
        // The driver would parse anything but a fatbin as text, and read on until it found a zero byte.
        ensure!(image.starts_with(&IMAGE[..4]), "it is not a fatbin");
        Ok(context.load_module(Ptx::from_binary(image))?)
    };
    match image {
        None => load(IMAGE.into()).context("the driver cannot load rlhf's kernels"),
        Some(path) => std::fs::read(path).map_err(Into::into).and_then(load).with_context(|| {
            format!("cannot load the kernels in {}; build them with the options in cuda/nvcc-options", path.display())
        }),
    }
}

impl Gpu for Cuda {
    fn description(&self) -> &GpuInfo {
        &self.description
    }

    fn memory(&self) -> Result<GpuMemory> {
        self.synchronize()?;
        let reserved = self.pool_attribute(PoolAttribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        let unused = reserved.saturating_sub(self.pool_attribute(PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?);
        Ok(GpuMemory {
            free: self.stream.context().mem_get_info()?.0 as u64 + unused,
            peak_used: self.pool_attribute(PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
            peak_reserved: self.pool_attribute(PoolAttribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
        })
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    fn mark_phase(&self, phase: Option<&str>) {
        if self.is_marked.swap(phase.is_some(), Ordering::Relaxed) {
            nvtx::range_pop!();
        }
        if let Some(phase) = phase {
            nvtx::range_push!("{phase}");
        }
    }

    fn pinned(&self, like: &Tensor) -> Result<Tensor> {
        self.transfers.pinned(like)
    }

    fn upload(&self, tensors: &[&Tensor]) -> Result<Box<dyn Upload>> {
        self.transfers.upload(tensors)
    }

    fn download(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        self.transfers.download(to, from)
    }

    fn copy_from_other_stream(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        ensure!(to.dims() == from.dims() && to.dtype() == from.dtype(), "cannot copy {from:?} to {to:?}");
        let bytes = to.elem_count() * to.dtype().size_in_bytes();
        self.stream.context().bind_to_thread()?;
        // SAFETY: both tensors are contiguous, are on this GPU, and have `bytes` bytes.
        Ok(unsafe { result::memcpy_dtod_async(address(to)?, address(from)?, bytes, self.stream.cu_stream()) }?)
    }

    /// candle creates the stream without a priority, so it is set afterwards.
    fn raise_priority(&self) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        let (_lowest, highest) = result::stream::get_priority_range()?;
        let mut value = sys::CUstreamAttrValue { pad: [0; 64] };
        value.priority = highest;
        let attribute = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PRIORITY;
        // SAFETY: the stream is live, and `priority` is the union's field for this attribute.
        Ok(unsafe { sys::cuStreamSetAttribute(self.stream.cu_stream(), attribute, &value) }.result()?)
    }

    fn upload_batch(&self, batch: &DecodeBatch) -> candle_core::Result<()> {
        batch::upload(self, batch)
    }

    fn download_batch(&self, batch: &DecodeBatch) -> candle_core::Result<Box<dyn Download>> {
        batch::download(self, batch)
    }

    fn capture(&self, ops: &[Op], batch: &DecodeBatch) -> Result<Box<dyn Graph>> {
        graph::record(self, ops, batch)
    }

    fn slow_attention(&self, heads: Heads) -> Option<String> {
        match heads.size {
            _ if self.precision() != DType::BF16 => Some("its fast kernels are for bfloat16".into()),
            size if !self.suits_tensor_cores(heads) => {
                Some(format!("its fast kernels are for heads of 64, 128 and 256, not {size}"))
            }
            _ => None,
        }
    }
}
