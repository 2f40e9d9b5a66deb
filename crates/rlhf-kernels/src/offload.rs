//! Moving tensors between the host and the kernels' device, whichever that is.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};

use crate::Kernels;
use crate::device::Upload;

/// `x` on the host. candle would download the whole storage of a view, so a view is first copied on its device.
pub fn to_host(x: &Tensor) -> candle_core::Result<Tensor> {
    if x.device().is_cpu() { Ok(x.clone()) } else { x.force_contiguous()?.to_device(&Device::Cpu) }
}

/// Tensors on their way to the device.
pub struct Fetching {
    /// `None` for each that is in the upload.
    present: Vec<Option<Tensor>>,
    upload: Option<Box<dyn Upload>>,
}

impl Fetching {
    pub fn finish(self) -> Result<Vec<Tensor>> {
        let mut arrived = self.upload.map_or(Ok(Vec::new()), Upload::finish)?.into_iter();
        self.present.into_iter().map(|x| x.or_else(|| arrived.next()).context("an upload lost a tensor")).collect()
    }
}

impl dyn Kernels + '_ {
    /// Starts to copy those that are not on the device. Work that is launched meanwhile does not wait for that.
    pub fn start_fetching(&self, tensors: &[&Tensor]) -> Result<Fetching> {
        let is_present = |x: &Tensor| x.device().same_device(self.device());
        let absent: Vec<&Tensor> = tensors.iter().copied().filter(|x| !is_present(x)).collect();
        Ok(Fetching {
            present: tensors.iter().map(|&x| is_present(x).then(|| x.clone())).collect(),
            upload: self.gpu().filter(|_| !absent.is_empty()).map(|gpu| gpu.upload(&absent)).transpose()?,
        })
    }

    /// `x` if it is on the device, or else a copy that is.
    pub fn fetch(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.start_fetching(&[x])?.finish()?.swap_remove(0))
    }

    /// A copy of `x` that is offloaded: in pinned host memory, if there is a GPU.
    pub fn park(&self, x: &Tensor) -> Result<Tensor> {
        let Some(gpu) = self.gpu() else { return Ok(x.clone()) };
        let parked = gpu.pinned(x)?;
        self.assign(&parked, x).map(|()| parked)
    }

    /// Gives `to` the values of `from`, wherever each is.
    pub fn assign(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        match (self.gpu(), to.device().is_cpu(), from.device().is_cpu()) {
            _ if to.id() == from.id() => Ok(()),
            (Some(gpu), true, false) => gpu.download(to, from),
            // An upload may still be reading `to`.
            (Some(gpu), true, true) => gpu.synchronize().and_then(|()| Ok(to.slice_set(from, 0, 0)?)),
            _ => Ok(to.slice_set(&self.fetch(from)?, 0, 0)?),
        }
    }
}
