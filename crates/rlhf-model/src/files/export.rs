//! Writes a model as transformers loads it, and its LoRA adapter as peft does.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Tensor};
use rlhf_core::Sharded;
use rlhf_kernels::{Cpu, Kernels};
use serde_json::{Value, json};

use crate::arch::builder::{Head, Training};
use crate::files::writer::{Holding, TensorEntry, write_tensors};
use crate::layers::{Adapter, Linear};
use crate::model::Model;
use crate::params::Parameter;

pub(crate) const ADAPTER_FILE: &str = "adapter_model.safetensors";
/// What peft puts before a tensor's name.
pub(crate) const ADAPTER_PREFIX: &str = "base_model.model.";

impl Model {
    /// Writes `config.json` and `model.safetensors` into `folder`, with any adapters merged into the weights.
    pub fn save(&self, folder: &Path, dtype: DType) -> Result<()> {
        let entry = |(p, shape): (&Parameter, _)| {
            Some(TensorEntry::new(p.name.clone(), shape, &p.value, Sharded::Parameters, &self.params.ranks))
        };
        let mut entries: Vec<Option<TensorEntry>> =
            self.params.all.iter().zip(self.params.shapes.iter().map(Vec::as_slice)).map(entry).collect();
        for linear in self.decoder.blocks.iter().flat_map(|block| block.linears()) {
            if let Some(Adapter { a, b, .. }) = linear.adapter {
                (entries[a.0], entries[b.0]) = (None, None);
            }
            let is_as_held = linear.adapter.is_none() && self.params.all[linear.weight.0].value.dtype() != DType::U8;
            if let Some(entry) = entries[linear.weight.0].as_mut().filter(|_| !is_as_held) {
                entry.part = Box::new(move || self.merged(linear).map(Holding::Whole));
            }
        }
        write_tensors(
            &folder.join("model.safetensors"),
            entries.into_iter().flatten().collect(),
            dtype,
            &self.params.ranks,
        )?;
        self.write_json(&folder.join("config.json"), &self.exported_config(dtype))
    }

    /// On the host, in float32, whatever precision it was trained in.
    fn merged(&self, linear: &Linear) -> Result<Tensor> {
        let whole = |id| anyhow::Ok(self.params.whole(id)?.to_device(&Device::Cpu)?);
        let merged = Cpu.convert(&whole(linear.weight)?, DType::F32)?;
        let Some(Adapter { a, b, scale }) = linear.adapter else { return Ok(merged) };
        let (first, second) = (whole(a)?, whole(b)?);
        let (left, right) = if linear.inputs_first { (first.t()?, second.t()?) } else { (second, first) };
        Cpu.matmul_add(&merged, scale, &left, &right)?;
        Ok(merged)
    }

    /// Writes `adapter_config.json` and `adapter_model.safetensors`. `base` names the model that they apply to.
    pub fn save_adapter(&self, folder: &Path, base: &str) -> Result<()> {
        let Training::Lora(lora) = &self.training else { bail!("the model has no adapter") };
        let entry = |(p, shape): (&Parameter, _)| {
            TensorEntry::new(
                format!("{ADAPTER_PREFIX}{}", p.name),
                shape,
                &p.value,
                Sharded::Parameters,
                &self.params.ranks,
            )
        };
        write_tensors(
            &folder.join(ADAPTER_FILE),
            self.params.trainable_shapes().map(entry).collect(),
            DType::F32,
            &self.params.ranks,
        )?;

        let mut targets: BTreeSet<&str> = lora.targets.iter().map(String::as_str).collect();
        if targets.remove("all-linear") {
            targets.extend(
                self.params.trainable().filter_map(|p| p.name.strip_suffix(".lora_A.weight")?.rsplit('.').next()),
            );
        }
        let on_the_hub = base.trim_start_matches("hf://");
        let named = on_the_hub.split_once('@').filter(|_| Path::new(base).is_relative());
        let (base, revision) = named.map_or((on_the_hub, None), |(base, revision)| (base, Some(revision)));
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
            "target_modules": targets,
            "fan_in_fan_out": self.decoder.blocks[0].linears().any(|linear| linear.inputs_first),
            "bias": "none",
        });
        self.write_json(&folder.join("adapter_config.json"), &config)
    }

    fn exported_config(&self, dtype: DType) -> Value {
        let mut config = self.config.json.clone();
        // They name files that the export does not have, or count labels that `id2label` does.
        config.retain(|key, _| !["auto_map", "transformers_weights", "num_labels"].contains(&&**key));
        let mut config = Value::Object(config);
        let [family, language] = self.config.family.class;
        let class = match self.head {
            Head::Language => language,
            Head::Score => "ForSequenceClassification",
            _ => "ForTokenClassification",
        };
        config["architectures"] = json!([format!("{family}{class}")]);
        // transformers 4 reads the first, and 5 the second.
        for key in ["torch_dtype", "dtype"] {
            config[key] = json!(match dtype {
                DType::BF16 => "bfloat16",
                DType::F16 => "float16",
                _ => "float32",
            });
        }
        if self.head != Head::Language {
            config["id2label"] = json!({"0": "LABEL_0"});
            config["label2id"] = json!({"LABEL_0": 0});
        }
        config
    }

    /// It also waits for every rank's tensors.
    fn write_json(&self, path: &Path, json: &Value) -> Result<()> {
        let write =
            || std::fs::write(path, format!("{json:#}\n")).with_context(|| format!("cannot write {}", path.display()));
        self.params.ranks.world.lead(write)
    }
}
