//! Moves tensors between the host and the kernels' device. On the CPU, nothing needs to move.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};

use crate::Kernels;
use crate::device::Upload;

/// Returns `x` on the host. candle would download the whole storage behind a view, so a view is first copied on its
/// device.
pub fn to_host(x: &Tensor) -> candle_core::Result<Tensor> {
    if x.device().is_cpu() { Ok(x.clone()) } else { x.force_contiguous()?.to_device(&Device::Cpu) }
}

/// Tensors that are being copied to the device.
pub struct PendingFetch {
    /// Each tensor that was already on the device, or `None` for one that is in `upload`.
    present: Vec<Option<Tensor>>,
    upload: Option<Box<dyn Upload>>,
}

impl PendingFetch {
    /// Returns the tensors on the device, in the order in which they were requested.
    pub fn finish(self) -> Result<Vec<Tensor>> {
        let uploaded = match self.upload {
            Some(upload) => upload.finish()?,
            None => Vec::new(),
        };
        let mut uploaded = uploaded.into_iter();
        self.present.into_iter().map(|x| x.or_else(|| uploaded.next()).context("an upload lost a tensor")).collect()
    }
}

impl dyn Kernels + '_ {
    /// Starts to copy the tensors that are not on the device yet. Work that is launched meanwhile does not wait for the
    /// copy.
    pub fn start_fetching(&self, tensors: &[&Tensor]) -> Result<PendingFetch> {
        let is_present = |x: &Tensor| x.device().same_device(self.device());
        let present = tensors.iter().map(|&x| is_present(x).then(|| x.clone())).collect();
        let absent: Vec<&Tensor> = tensors.iter().copied().filter(|x| !is_present(x)).collect();
        let upload = match self.gpu() {
            Some(gpu) if !absent.is_empty() => Some(gpu.upload(&absent)?),
            _ => None,
        };
        Ok(PendingFetch { present, upload })
    }

    /// Returns `x` if it is on the device, and a copy on the device otherwise.
    pub fn fetch(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.start_fetching(&[x])?.finish()?.swap_remove(0))
    }

    /// Returns a copy of `x` in pinned host memory, or `x` itself if there is no GPU.
    pub fn offload(&self, x: &Tensor) -> Result<Tensor> {
        let Some(gpu) = self.gpu() else { return Ok(x.clone()) };
        let pinned = gpu.pinned(x)?;
        self.assign(&pinned, x)?;
        Ok(pinned)
    }

    /// Copies `from` into `to`. Each may be on the host or on the device.
    pub fn assign(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        if to.id() == from.id() {
            return Ok(());
        }
        if let Some(gpu) = self.gpu()
            && to.device().is_cpu()
        {
            if !from.device().is_cpu() {
                return gpu.download(to, from);
            }
            // An upload may still be reading `to`.
            gpu.synchronize()?;
            return Ok(to.slice_set(from, 0, 0)?);
        }
        Ok(to.slice_set(&self.fetch(from)?, 0, 0)?)
    }
}
