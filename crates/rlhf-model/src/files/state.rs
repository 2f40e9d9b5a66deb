//! Saves and restores the trainable weights: in memory for a rollback, and on disk for a checkpoint.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};
use rlhf_kernels::to_host;

use crate::arch::builder::{Head, Training};
use crate::files::adapter::TensorNames;
use crate::files::reader::TensorReader;
use crate::model::Model;
use crate::names::ADAPTER_FILE;
use crate::params::{ParamId, Parameter};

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

    /// Reads what [`save_trained`](Self::save_trained) wrote, or an adapter from peft, one tensor at a time.
    pub fn load_trained(&mut self, folder: &Path) -> Result<()> {
        let file = folder.join(if self.has_adapters() { ADAPTER_FILE } else { "model.safetensors" });
        let mut weights = if self.has_adapters() {
            let names = TensorNames::read(folder)?;
            TensorReader::of_adapter(file.clone(), |name| names.key(name))?
        } else {
            TensorReader::of_files([file.clone()])?
        };
        self.params.invalidate_copies();
        weights.mark_unused(&self.config.unused_prefixes()?);
        if self.head != Head::Language {
            weights.mark_unused(&["lm_head.".into()]);
        }
        for index in 0..self.params.all.len() {
            self.load_parameter(&mut weights, index).with_context(|| format!("cannot load {}", file.display()))?;
        }
        let remaining = weights.remaining();
        ensure!(
            remaining == 0,
            "{} has {remaining} tensors with no place in the model; is it this model's?",
            file.display()
        );
        Ok(())
    }

    fn load_parameter(&self, weights: &mut TensorReader, index: usize) -> Result<()> {
        let Parameter { name, value, trainable } = &self.params.all[index];
        let head = &self.decoder.head;
        let is_value_head =
            self.head != Head::Language && [Some(head.weight), head.bias].contains(&Some(ParamId(index)));
        let alias = (is_value_head && name.ends_with("weight")).then_some("score.weight");
        match weights.take_parameter(name, alias, &self.params.places[index], &self.forms[index])? {
            Some(stored) if *trainable => self.kernels().assign(value, &stored.to_dtype(DType::F32)?),
            // peft also saves the embedding and the head when it adapts either, in case they were resized.
            Some(stored) if self.has_adapters() => {
                let own = to_host(value)?.to_dtype(stored.dtype())?;
                let is_same = stored.eq(&own)?.min_all()?.to_scalar::<u8>()? == 1;
                ensure!(is_same, "its `{name}` is not the base model's; merge it into its own base, and name that");
                Ok(())
            }
            // A reward model can start from a language model's adapter, which has no such head.
            None if *trainable && !(is_value_head && self.has_adapters()) => bail!("the tensor `{name}` is missing"),
            _ => Ok(()),
        }
    }
}
