//! Writes a model as transformers loads it, and its LoRA adapter as peft does.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Tensor};
use serde_json::{Value, json};

use crate::config::Family;
use crate::layers::Adapter;
use crate::{Head, Model, Training};

pub(crate) const ADAPTER_FILE: &str = "adapter_model.safetensors";
/// What peft puts before a tensor's name.
pub(crate) const ADAPTER_PREFIX: &str = "base_model.model.";

impl Model {
    /// Writes `config.json` and `model.safetensors` into `folder`, with any adapters merged into the weights.
    pub fn save(&self, folder: &Path, dtype: DType) -> Result<()> {
        let mut tensors: Vec<Option<Tensor>> = self.parameters().iter().map(|p| Some(p.value.clone())).collect();
        for linear in self.decoder.blocks.iter().flat_map(|block| block.linears()) {
            let Some(Adapter { a, b, scale }) = linear.adapter else { continue };
            let (first, second) = (self.tensor(a), self.tensor(b));
            let (left, right) =
                if linear.inputs_first { (first.t()?, second.t()?) } else { (second.clone(), first.clone()) };
            let merged = self.tensor(linear.weight).to_dtype(DType::F32)?.copy()?;
            self.kernels.matmul_add(&merged, scale, &left, &right)?;
            (tensors[linear.weight.0], tensors[a.0], tensors[b.0]) = (Some(merged), None, None);
        }
        let mut named = BTreeMap::new();
        for (parameter, tensor) in self.parameters().iter().zip(tensors) {
            named.extend(tensor.map(|tensor| tensor.to_dtype(dtype)).transpose()?.map(|t| (parameter.name.clone(), t)));
        }
        write_tensors(&folder.join("model.safetensors"), &named)?;
        write_json(&folder.join("config.json"), &self.exported_config(dtype))
    }

    /// Writes `adapter_config.json` and `adapter_model.safetensors`. `base` names the model that they apply to.
    pub fn save_adapter(&self, folder: &Path, base: &str) -> Result<()> {
        let Training::Lora(lora) = &self.training else { bail!("the model has no adapter") };
        let tensors = self.trainable().map(|p| (format!("{ADAPTER_PREFIX}{}", p.name), p.value.clone())).collect();
        write_tensors(&folder.join(ADAPTER_FILE), &tensors)?;

        let mut targets: BTreeSet<&str> = lora.targets.iter().map(String::as_str).collect();
        if targets.remove("all-linear") {
            targets.extend(self.trainable().filter_map(|p| p.name.strip_suffix(".lora_A.weight")?.rsplit('.').next()));
        }
        let config = json!({
            "peft_type": "LORA",
            "task_type": if self.head == Head::Value { "TOKEN_CLS" } else { "CAUSAL_LM" },
            "base_model_name_or_path": base,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": 0.0,
            "target_modules": targets,
            "fan_in_fan_out": self.config.family == Family::Gpt2,
            "bias": "none",
        });
        write_json(&folder.join("adapter_config.json"), &config)
    }

    fn exported_config(&self, dtype: DType) -> Value {
        let mut config = Value::Object(self.config.json.clone());
        let class = match (self.head, self.config.family) {
            (Head::Value | Head::Labels(_), _) => "ForTokenClassification",
            (Head::Language, Family::Gpt2) => "LMHeadModel",
            (Head::Language, _) => "ForCausalLM",
        };
        config["architectures"] = json!([format!("{}{class}", self.config.family.class_prefix())]);
        // transformers 4 reads the first, and 5 the second.
        for key in ["torch_dtype", "dtype"] {
            config[key] = json!(match dtype {
                DType::BF16 => "bfloat16",
                DType::F16 => "float16",
                _ => "float32",
            });
        }
        if self.head == Head::Value {
            config["id2label"] = json!({"0": "LABEL_0"});
            config["label2id"] = json!({"LABEL_0": 0});
        }
        config
    }
}

pub(crate) fn write_tensors(path: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let write = || {
        // safetensors makes a file that only its owner can read, so it is given the permissions of an ordinary one.
        let permissions = std::fs::File::create(path)?.metadata()?.permissions();
        safetensors::serialize_to_file(tensors, Some(metadata), path)?;
        anyhow::Ok(std::fs::set_permissions(path, permissions)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn write_json(path: &Path, json: &Value) -> Result<()> {
    std::fs::write(path, format!("{json:#}\n")).with_context(|| format!("cannot write {}", path.display()))
}
