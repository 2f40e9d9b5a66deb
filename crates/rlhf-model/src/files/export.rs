//! Exports a model in transformers' format, and a LoRA adapter in peft's format.

use std::path::Path;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_kernels::{Cpu, Kernels};
use serde_json::{Value, json};

use crate::arch::builder::{Head, Training};
use crate::arch::config::Family;
use crate::arch::lora::AdaptedModule;
use crate::files::adapter_export::{PeftNames, adapter_config};
use crate::files::writer::{Holding, TensorEntry, write_tensors};
use crate::model::Model;
use crate::names::{ADAPTER_CONFIG, ADAPTER_FILE, BASE_QUANTIZATION, REWARD_FIELDS, TRAINED_ON};
use crate::params::form::{Stacked, StackedPart, StoredForm};
use crate::params::{ParamId, Parameter};

impl Model {
    /// Writes `config.json` and `model.safetensors` into `folder`, with any adapters merged into the weights.
    pub fn save(&self, folder: &Path, dtype: DType) -> Result<()> {
        let mut entries = Vec::new();
        for (index, parameter) in self.params.all.iter().enumerate() {
            if !parameter.name.contains(".lora_") {
                entries.extend(self.entry(ParamId(index), dtype, &|name| self.config.family.stored_name(name)));
            }
        }
        write_tensors(&folder.join("model.safetensors"), entries, &self.carried, &[], self.params.ranks.world)?;
        self.write_json(&folder.join("config.json"), &self.exported_config(dtype))
    }

    /// Returns the entry that writes a parameter in its first form, unless another parameter's entry covers it.
    fn entry(&self, id: ParamId, dtype: DType, rename: &dyn Fn(&str) -> String) -> Option<TensorEntry<'_>> {
        let Parameter { name, value, .. } = &self.params.all[id.0];
        let place = &self.params.places[id.0];
        let form = &self.forms[id.0][0];
        let mut entry = TensorEntry::new(name.clone(), place, value, Sharded::Parameters);
        entry.tensors = form.tensors(name, &place.full_shape);
        for (name, _) in &mut entry.tensors {
            *name = rename(name);
        }
        entry.dtype = if *form == StoredForm::Buffer { DType::F32 } else { dtype };
        match form {
            // When two parameters share a fused tensor, the first one's entry writes both.
            StoredForm::Stacked(Stacked { part: StackedPart::Half(1) | StackedPart::EverySecond(1), .. }) => {
                return None;
            }
            StoredForm::Unstored => return None,
            StoredForm::Stacked(stacked) => entry.part = Box::new(|| self.stacked_tensor(stacked).map(Holding::Whole)),
            _ if self.adapter_of(id).is_none() && !self.params.is_quantized(id) => {}
            _ => entry.part = Box::new(move || self.merged(id).map(Holding::Whole)),
        }
        Some(entry)
    }

    /// Joins the parameters that are stored in one stacked tensor.
    fn stacked_tensor(&self, stacked: &Stacked) -> Result<Tensor> {
        let shares =
            |&index: &usize| matches!(&self.forms[index][0], StoredForm::Stacked(own) if own.name == stacked.name);
        let parts = (0..self.forms.len()).filter(shares).map(|index| self.merged(ParamId(index)));
        stacked.join(&parts.collect::<Result<Vec<_>>>()?)
    }

    /// Returns the module that adapts a weight, and the weight's `B` matrix.
    fn adapter_of(&self, weight: ParamId) -> Option<(&AdaptedModule, ParamId)> {
        self.adapted.iter().find_map(|module| {
            let [_, b] = module.weights_and_b.iter().find(|[own, _]| *own == weight)?;
            Some((module, *b))
        })
    }

    /// A weight with any adapter merged in. The result is float32 on the host, whatever the training precision.
    fn merged(&self, weight: ParamId) -> Result<Tensor> {
        let merged = Cpu.convert(&self.params.full_tensor(weight)?, DType::F32)?;
        let Some((module, b)) = self.adapter_of(weight) else { return Ok(merged) };
        let all_a = self.params.full_tensor(module.a)?.chunk(module.experts, 0)?;
        let all_b = self.params.full_tensor(b)?.chunk(module.experts, 0)?;
        for ((rows, a), b) in merged.chunk(module.experts, 0)?.iter().zip(all_a).zip(all_b) {
            let (left, right) = if module.inputs_first { (a.t()?, b.t()?) } else { (b, a) };
            Cpu.matmul_add(rows, module.size.scale(), &left, &right.into())?;
        }
        Ok(merged)
    }

    /// Writes `adapter_config.json` and `adapter_model.safetensors`. `base` names the model that they apply to.
    pub fn save_adapter(&self, folder: &Path, base: &str) -> Result<()> {
        let Training::Lora(lora) = &self.training else { bail!("the model has no adapter") };
        let names = PeftNames::new(&self.config, self.head, &self.adapted);
        let trainable = (0..self.params.all.len()).filter(|&index| self.params.all[index].trainable);
        let entries = trainable.filter_map(|index| self.entry(ParamId(index), DType::F32, &|name| names.tensor(name)));
        let metadata = self.params.quantization().map(|format| (BASE_QUANTIZATION, format.name()));
        write_tensors(
            &folder.join(ADAPTER_FILE),
            entries.collect(),
            &[],
            metadata.as_slice(),
            self.params.ranks.world,
        )?;
        if let Some(trained_on) = self.config.json.get(TRAINED_ON) {
            let fields = json!({TRAINED_ON: trained_on, "pad_token_id": self.config.pad_token()});
            self.write_json(&folder.join(REWARD_FIELDS), &fields)?;
        }
        let trained = self.params.all.iter().filter(|parameter| parameter.trainable);
        let trained = Vec::from_iter(trained.map(|parameter| parameter.name.as_str()));
        self.write_json(&folder.join(ADAPTER_CONFIG), &adapter_config(lora, &names, &trained, self.head, base))
    }

    fn exported_config(&self, dtype: DType) -> Value {
        let mut config = self.config.json.clone();
        // These fields describe files that the export lacks, or repeat the number of labels in `id2label`.
        config.retain(|key, _| {
            !["auto_map", "transformers_weights", "quantization_config", "num_labels"].contains(&&**key)
        });
        let mut config = Value::Object(config);
        let Family { class_prefix, language_class_suffix, .. } = *self.config.family;
        let class = match self.head {
            Head::Language => language_class_suffix,
            Head::Score => "ForSequenceClassification",
            _ => "ForTokenClassification",
        };
        let is_text = self.head == Head::Score && self.config.model_type().ends_with("_text");
        config["architectures"] = json!([format!("{class_prefix}{}{class}", if is_text { "Text" } else { "" })]);
        // transformers 4 reads `torch_dtype`, and transformers 5 reads `dtype`.
        for key in ["torch_dtype", "dtype"] {
            config[key] = json!(match dtype {
                DType::BF16 => "bfloat16",
                DType::F16 => "float16",
                _ => "float32",
            });
            if config.get("text_config").is_some_and(|text| text.get(key).is_some()) {
                config["text_config"][key] = config[key].clone();
            }
        }
        if self.config.tied && self.head == Head::Language && !self.decoder.is_tied() {
            config["tie_word_embeddings"] = false.into();
            for pointer in ["/text_config/tie_word_embeddings", "/tie_embedding"] {
                if let Some(flag) = config.pointer_mut(pointer) {
                    *flag = false.into();
                }
            }
        }
        // Mamba's upper limit may be Python's `Infinity`, which was read as `null`.
        for pointer in ["/time_step_limit/1", "/mamba_dt_limit/1"] {
            if let Some(limit) = config.pointer_mut(pointer).filter(|limit| limit.is_null()) {
                *limit = f32::MAX.into();
            }
        }
        if self.head != Head::Language {
            config["id2label"] = json!({"0": "LABEL_0"});
            config["label2id"] = json!({"LABEL_0": 0});
        }
        config
    }

    /// Writes the file on the first rank. It also acts as a barrier, so every rank's tensors are written when it
    /// returns.
    fn write_json(&self, path: &Path, json: &Value) -> Result<()> {
        let write =
            || std::fs::write(path, format!("{json:#}\n")).with_context(|| format!("cannot write {}", path.display()));
        self.params.ranks.world.broadcast_from_leader(write)
    }
}
