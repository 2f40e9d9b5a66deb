//! Exports a model in transformers' format, and a LoRA adapter in peft's format.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_kernels::{Cpu, Kernels};
use serde_json::{Value, json};

use crate::arch::builder::{Head, Training};
use crate::arch::config::Family;
use crate::files::writer::{Holding, TensorEntry, write_tensors};
use crate::layers::{Adapter, Linear};
use crate::model::Model;
use crate::names::{ADAPTER_FILE, ADAPTER_PREFIX, BASE_QUANTIZATION, REWARD_FIELDS, TRAINED_ON};
use crate::params::form::{Stacked, StackedPart, StoredForm};
use crate::params::{ParamId, ParamStore, Parameter};

impl Model {
    /// Writes `config.json` and `model.safetensors` into `folder`, with any adapters merged into the weights.
    pub fn save(&self, folder: &Path, dtype: DType) -> Result<()> {
        // The layers that have adapters, by the index of their weight, and the indices of the adapters' own parameters.
        let mut adapted_layers: HashMap<usize, &Linear> = HashMap::new();
        let mut adapters = BTreeSet::new();
        for linear in self.decoder.blocks.iter().flat_map(|block| block.linears()) {
            if let Some(adapter) = linear.adapter {
                adapted_layers.insert(linear.weight.0, linear);
                adapters.extend([adapter.a.0, adapter.b.0]);
            }
        }
        let ParamStore { all, places, ranks, .. } = &self.params;
        let mut entries = Vec::new();
        for (index, Parameter { name, value, .. }) in
            all.iter().enumerate().filter(|(index, _)| !adapters.contains(index))
        {
            let form = &self.forms[index][0];
            let linear = adapted_layers.get(&index).copied();
            let mut entry = TensorEntry::new(name.clone(), &places[index], value, Sharded::Parameters);
            entry.tensors = form.tensors(name, &places[index].full_shape);
            for (name, _) in &mut entry.tensors {
                *name = self.config.family.stored_name(name);
            }
            entry.dtype = if *form == StoredForm::Buffer { DType::F32 } else { dtype };
            match form {
                // When two parameters share a fused tensor, the first one's entry writes both.
                StoredForm::Stacked(Stacked { part: StackedPart::Half(1) | StackedPart::EverySecond(1), .. }) => {
                    continue;
                }
                StoredForm::Stacked(stacked) => {
                    entry.part = Box::new(|| self.stacked_tensor(stacked).map(Holding::Whole))
                }
                _ if linear.is_none() && !self.params.is_quantized(ParamId(index)) => {}
                _ => entry.part = Box::new(move || self.merged(ParamId(index), linear).map(Holding::Whole)),
            }
            entries.push(entry);
        }
        write_tensors(&folder.join("model.safetensors"), entries, &self.carried, &[], ranks.world)?;
        self.write_json(&folder.join("config.json"), &self.exported_config(dtype))
    }

    /// Joins the parameters that are stored in one stacked tensor.
    fn stacked_tensor(&self, stacked: &Stacked) -> Result<Tensor> {
        let shares =
            |&index: &usize| matches!(&self.forms[index][0], StoredForm::Stacked(own) if own.name == stacked.name);
        let parts = (0..self.forms.len()).filter(shares).map(|index| self.params.full_tensor(ParamId(index)));
        stacked.join(&parts.collect::<Result<Vec<_>>>()?)
    }

    /// A weight with its layer's adapter merged in. The result is float32 on the host, whatever the training precision.
    fn merged(&self, weight: ParamId, linear: Option<&Linear>) -> Result<Tensor> {
        let merged = Cpu.convert(&self.params.full_tensor(weight)?, DType::F32)?;
        let Some(&Linear { adapter: Some(Adapter { a, b, scale }), inputs_first, .. }) = linear else {
            return Ok(merged);
        };
        let first = self.params.full_tensor(a)?;
        let second = self.params.full_tensor(b)?;
        let (left, right) = if inputs_first { (first.t()?, second.t()?) } else { (second, first) };
        Cpu.matmul_add(&merged, scale, &left, &right.into())?;
        Ok(merged)
    }

    /// Writes `adapter_config.json` and `adapter_model.safetensors`. `base` names the model that they apply to.
    pub fn save_adapter(&self, folder: &Path, base: &str) -> Result<()> {
        let Training::Lora(lora) = &self.training else { bail!("the model has no adapter") };
        // For `CAUSAL_LM`, peft loads only the language model of Qwen3.5, and ignores tensors with any other names.
        let is_text_only = self.head == Head::Language && self.config.family.model_type.starts_with("qwen3_5");
        let for_peft = |name: &str| if is_text_only { name.replace("language_model.", "") } else { name.into() };
        let entries = self.params.trainable_places().map(|(Parameter { name, value, .. }, place)| {
            TensorEntry::new(format!("{ADAPTER_PREFIX}{}", for_peft(name)), place, value, Sharded::Parameters)
        });
        let metadata = self.params.quantization().map(|format| (BASE_QUANTIZATION, format.name()));
        write_tensors(
            &folder.join(ADAPTER_FILE),
            entries.collect(),
            &[],
            metadata.as_slice(),
            self.params.ranks.world,
        )?;

        let mut targets: BTreeSet<&str> = lora.targets.iter().map(String::as_str).collect();
        if targets.remove("all-linear") {
            targets.extend(
                self.params.trainable().filter_map(|p| p.name.strip_suffix(".lora_A.weight")?.rsplit('.').next()),
            );
        }
        let hub_name = base.trim_start_matches("hf://");
        let (base, revision) = match hub_name.split_once('@') {
            Some((name, revision)) if Path::new(base).is_relative() => (name, Some(revision)),
            _ => (hub_name, None),
        };
        let task = match self.head {
            Head::Language => "CAUSAL_LM",
            Head::Score => "SEQ_CLS",
            _ => "TOKEN_CLS",
        };
        let config = json!({
            "peft_type": "LORA",
            "task_type": task,
            "base_model_name_or_path": base,
            "revision": revision,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": 0.0,
            "target_modules": Vec::from_iter(targets.into_iter().map(for_peft)),
            "fan_in_fan_out": self.decoder.blocks[0].linears().any(|linear| linear.inputs_first),
            "bias": "none",
        });
        if let Some(trained_on) = self.config.json.get(TRAINED_ON) {
            let fields = json!({TRAINED_ON: trained_on, "pad_token_id": self.config.pad_token()});
            self.write_json(&folder.join(REWARD_FIELDS), &fields)?;
        }
        self.write_json(&folder.join("adapter_config.json"), &config)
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
