//! What training changes, kept so that it can be put back: in memory for a rollback, and on disk for a checkpoint.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};

use crate::arch::builder::Training;
use crate::files::export::{ADAPTER_FILE, ADAPTER_PREFIX};
use crate::files::reader::TensorReader;
use crate::model::Model;
use crate::params::{Parameter, Params};

/// A copy of a model's trainable weights.
pub struct Snapshot(Vec<Tensor>);

impl Model {
    pub fn has_adapters(&self) -> bool {
        matches!(self.training, Training::Lora(_))
    }

    /// The name of a trainable tensor that holds a NaN or has overflowed, on any rank.
    pub fn first_not_finite(&self) -> Result<Option<String>> {
        let mut found = None;
        for parameter in self.params.trainable() {
            if found.is_none()
                && !self.kernels().sum_squares(&[&self.kernels().fetch(&parameter.value)?])?[0].is_finite()
            {
                found = Some(parameter.name.clone());
            }
        }
        Ok(self.params.ranks.world.exchange(found)?.into_iter().flatten().next())
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot(self.params.trainable().map(|parameter| parameter.value.copy()).collect::<Result<_, _>>()?))
    }

    pub fn restore(&mut self, snapshot: Snapshot) -> Result<()> {
        self.params.outdate_copies();
        self.params
            .trainable()
            .zip(snapshot.0)
            .try_for_each(|(parameter, value)| self.kernels().assign(&parameter.value, &value))
    }

    /// Writes the trainable weights exactly, as transformers or peft loads them. `base` names the starting model.
    pub fn save_trained(&self, folder: &Path, base: &str) -> Result<()> {
        if self.has_adapters() { self.save_adapter(folder, base) } else { self.save(folder, DType::F32) }
    }

    /// Reads what [`save_trained`](Self::save_trained) wrote, a tensor at a time.
    pub fn load_trained(&mut self, folder: &Path) -> Result<()> {
        let (file, prefix) =
            if self.has_adapters() { (ADAPTER_FILE, ADAPTER_PREFIX) } else { ("model.safetensors", "") };
        let mut weights = TensorReader::of_files([folder.join(file)])?;
        self.params.outdate_copies();
        weights.set_aside(&self.config.carried()?);
        let Params { all, places, .. } = &self.params;
        for (at, Parameter { name, value, trainable }) in all.iter().enumerate() {
            let mut load = || {
                let is_head = self.has_adapters() && !name.contains(".lora_");
                let alias = (is_head && name.ends_with("weight")).then_some("score.weight");
                let stored = weights.take_parameter(&format!("{prefix}{name}"), alias, &places[at], &self.forms[at])?;
                // A language model's adapter can start a reward model, whose head is then new.
                if stored.is_none() && is_head {
                    return Ok(());
                }
                let stored = stored.with_context(|| format!("the tensor `{prefix}{name}` is missing"))?;
                self.kernels().assign(value, &stored.to_dtype(DType::F32)?)
            };
            // A whole model has its buffers too.
            if *trainable || !self.has_adapters() {
                load().with_context(|| format!("cannot load {}", folder.join(file).display()))?;
            }
        }
        let left = weights.left();
        let file = folder.join(file);
        ensure!(left == 0, "{} has {left} tensors with no place in the model; is it this model's?", file.display());
        Ok(())
    }
}
