//! What training changes, kept so that it can be put back: in memory for a rollback, and on disk for a checkpoint.

use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};

use crate::export::{ADAPTER_FILE, ADAPTER_PREFIX};
use crate::weights::Weights;
use crate::{Model, Parameter, Training};

/// A copy of a model's trainable weights.
pub struct Snapshot(Vec<Tensor>);

impl Model {
    pub(crate) fn trainable(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().filter(|parameter| parameter.trainable)
    }

    pub fn has_adapters(&self) -> bool {
        matches!(self.training, Training::Lora(_))
    }

    /// The name of a trainable tensor that holds a NaN or has overflowed.
    pub fn first_not_finite(&self) -> Result<Option<&str>> {
        for parameter in self.trainable() {
            if !self.kernels.sum_squares(&parameter.value)?.is_finite() {
                return Ok(Some(&parameter.name));
            }
        }
        Ok(None)
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot(self.trainable().map(|parameter| parameter.value.copy()).collect::<Result<_, _>>()?))
    }

    pub fn restore(&mut self, snapshot: Snapshot) {
        for (parameter, value) in self.parameters.iter_mut().filter(|parameter| parameter.trainable).zip(snapshot.0) {
            parameter.value = value;
        }
    }

    /// Writes the trainable weights exactly, as transformers or peft loads them. `base` names the starting model.
    pub fn save_trained(&self, folder: &Path, base: &str) -> Result<()> {
        if self.has_adapters() { self.save_adapter(folder, base) } else { self.save(folder, DType::F32) }
    }

    /// Reads what [`save_trained`](Self::save_trained) wrote, a tensor at a time.
    pub fn load_trained(&mut self, folder: &Path) -> Result<()> {
        let (file, prefix) =
            if self.has_adapters() { (ADAPTER_FILE, ADAPTER_PREFIX) } else { ("model.safetensors", "") };
        let mut weights = Weights::of_files([folder.join(file)])?;
        for parameter in self.parameters.iter_mut().filter(|parameter| parameter.trainable) {
            let stored = weights.take_like(&format!("{prefix}{}", parameter.name), &parameter.value);
            parameter.value = stored.with_context(|| format!("cannot load {}", folder.join(file).display()))?;
        }
        Ok(())
    }
}
