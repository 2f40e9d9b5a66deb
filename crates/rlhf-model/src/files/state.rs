//! Saves and restores the trainable weights: in memory for a rollback, and on disk for a checkpoint.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};

use crate::arch::builder::Training;
use crate::files::reader::TensorReader;
use crate::model::Model;
use crate::names::{ADAPTER_FILE, ADAPTER_PREFIX};
use crate::params::{ParamStore, Parameter};

/// A copy of a model's trainable weights.
pub struct WeightSnapshot(Vec<Tensor>);

impl Model {
    pub fn has_adapters(&self) -> bool {
        matches!(self.training, Training::Lora(_))
    }

    /// The name of a trainable tensor that holds a NaN or has overflowed on any rank. Every rank calls this together.
    pub fn first_not_finite(&self) -> Result<Option<String>> {
        let mut found = None;
        for parameter in self.params.trainable() {
            let value = self.kernels().fetch(&parameter.value)?;
            if !self.kernels().sum_squares(&[&value])?[0].is_finite() {
                found = Some(parameter.name.clone());
                break;
            }
        }
        Ok(self.params.ranks.world.all_gather_object(found)?.into_iter().flatten().next())
    }

    pub fn snapshot(&self) -> Result<WeightSnapshot> {
        Ok(WeightSnapshot(self.params.trainable().map(|parameter| parameter.value.copy()).collect::<Result<_, _>>()?))
    }

    pub fn restore(&mut self, snapshot: WeightSnapshot) -> Result<()> {
        self.params.invalidate_copies();
        for (parameter, value) in self.params.trainable().zip(snapshot.0) {
            self.kernels().assign(&parameter.value, &value)?;
        }
        Ok(())
    }

    /// Writes the trainable weights without rounding, in a form that transformers or peft can load. `base` names the
    /// starting model.
    pub fn save_trained(&self, folder: &Path, base: &str) -> Result<()> {
        if self.has_adapters() { self.save_adapter(folder, base) } else { self.save(folder, DType::F32) }
    }

    /// Reads what [`save_trained`](Self::save_trained) wrote, one tensor at a time.
    pub fn load_trained(&mut self, folder: &Path) -> Result<()> {
        let (file, prefix) =
            if self.has_adapters() { (ADAPTER_FILE, ADAPTER_PREFIX) } else { ("model.safetensors", "") };
        let mut weights = TensorReader::of_files([folder.join(file)])?;
        self.params.invalidate_copies();
        weights.mark_unused(&self.config.unused_prefixes()?);
        let ParamStore { all, places, .. } = &self.params;
        for (index, Parameter { name, value, trainable }) in all.iter().enumerate() {
            let mut load = || {
                let is_head = self.has_adapters() && !name.contains(".lora_");
                let alias = (is_head && name.ends_with("weight")).then_some("score.weight");
                let stored =
                    weights.take_parameter(&format!("{prefix}{name}"), alias, &places[index], &self.forms[index])?;
                // A reward model can start from a language model's adapter, which has no such head.
                if stored.is_none() && is_head {
                    return Ok(());
                }
                let stored = stored.with_context(|| format!("the tensor `{prefix}{name}` is missing"))?;
                self.kernels().assign(value, &stored.to_dtype(DType::F32)?)
            };
            // The file of a fully trained model also has its buffers, which are not trainable.
            if *trainable || !self.has_adapters() {
                load().with_context(|| format!("cannot load {}", folder.join(file).display()))?;
            }
        }
        let remaining = weights.remaining();
        let file = folder.join(file);
        ensure!(
            remaining == 0,
            "{} has {remaining} tensors with no place in the model; is it this model's?",
            file.display()
        );
        Ok(())
    }
}
