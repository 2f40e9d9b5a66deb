//! Writes a model as transformers loads it, and its LoRA adapter as peft does.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_kernels::{Cpu, Kernels};
use serde_json::{Value, json};

use crate::arch::builder::{Head, Training};
use crate::classifier::ClassifierConfig;
use crate::files::writer::{Holding, TensorEntry, write_tensors};
use crate::layers::{Adapter, Linear};
use crate::model::Model;
use crate::params::form::{Form, Part, Stacked};
use crate::params::{Id, Parameter, Params};

pub(crate) const ADAPTER_FILE: &str = "adapter_model.safetensors";
/// Beside a reward model's adapter: the fields of `config.json` that training has set.
pub(crate) const REWARD_FIELDS: &str = "reward_config.json";
/// What peft puts before a tensor's name.
pub(crate) const ADAPTER_PREFIX: &str = "base_model.model.";

impl Model {
    /// Writes `config.json` and `model.safetensors` into `folder`, with any adapters merged into the weights.
    pub fn save(&self, folder: &Path, dtype: DType) -> Result<()> {
        let linears = self.decoder.blocks.iter().flat_map(|block| block.linears());
        let adapted: HashMap<usize, &Linear> =
            linears.filter(|it| it.adapter.is_some()).map(|it| (it.weight.0, it)).collect();
        let adapters: BTreeSet<usize> =
            adapted.values().flat_map(|it| it.adapter).flat_map(|it| [it.a.0, it.b.0]).collect();
        let Params { all, places, ranks, .. } = &self.params;
        let mut entries = Vec::new();
        for (at, Parameter { name, value, .. }) in all.iter().enumerate().filter(|(at, _)| !adapters.contains(at)) {
            let form = &self.forms[at][0];
            let linear = adapted.get(&at).copied();
            let mut entry = TensorEntry::new(name.clone(), &places[at], value, Sharded::Parameters);
            entry.tensors = form.tensors(name, &places[at].whole);
            entry.tensors.iter_mut().for_each(|(name, _)| *name = self.config.family.stored_name(name));
            entry.dtype = if *form == Form::Buffer { DType::F32 } else { dtype };
            match form {
                // The second of two that share a tensor is written with the first.
                Form::Stacked(Stacked { part: Part::Half(1) | Part::EverySecond(1), .. }) => continue,
                Form::Stacked(stacked) => entry.part = Box::new(|| self.restacked(stacked).map(Holding::Whole)),
                _ if linear.is_none() && !self.params.is_quantized(Id(at)) => {}
                _ => entry.part = Box::new(move || self.merged(Id(at), linear).map(Holding::Whole)),
            }
            entries.push(entry);
        }
        write_tensors(&folder.join("model.safetensors"), entries, &self.carried, ranks.world)?;
        self.write_json(&folder.join("config.json"), &self.exported_config(dtype))
    }

    /// The stored tensor of the parameters that have its name.
    fn restacked(&self, stacked: &Stacked) -> Result<Tensor> {
        let shares = |&at: &usize| matches!(&self.forms[at][0], Form::Stacked(own) if own.name == stacked.name);
        stacked.join(
            &(0..self.forms.len()).filter(shares).map(|at| self.params.whole(Id(at))).collect::<Result<Vec<_>>>()?,
        )
    }

    /// With its layer's adapter. On the host, in float32, whatever precision it was trained in.
    fn merged(&self, weight: Id, linear: Option<&Linear>) -> Result<Tensor> {
        let merged = Cpu.convert(&self.params.whole(weight)?, DType::F32)?;
        let Some(&Linear { adapter: Some(Adapter { a, b, scale }), inputs_first, .. }) = linear else {
            return Ok(merged);
        };
        let first = self.params.whole(a)?;
        let second = self.params.whole(b)?;
        let (left, right) = if inputs_first { (first.t()?, second.t()?) } else { (second, first) };
        Cpu.matmul_add(&merged, scale, &left, &right.into())?;
        Ok(merged)
    }

    /// Writes `adapter_config.json` and `adapter_model.safetensors`. `base` names the model that they apply to.
    pub fn save_adapter(&self, folder: &Path, base: &str) -> Result<()> {
        let Training::Lora(lora) = &self.training else { bail!("the model has no adapter") };
        // For this task peft loads Qwen3.5 as its language model alone, and passes over tensors with any other names.
        let is_text_alone = self.head == Head::Language && self.config.family.model_type.starts_with("qwen3_5");
        let for_peft = |name: &str| if is_text_alone { name.replace("language_model.", "") } else { name.into() };
        let entries = self.params.trainable_places().map(|(Parameter { name, value, .. }, place)| {
            TensorEntry::new(format!("{ADAPTER_PREFIX}{}", for_peft(name)), place, value, Sharded::Parameters)
        });
        write_tensors(&folder.join(ADAPTER_FILE), entries.collect(), &[], self.params.ranks.world)?;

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
            "target_modules": Vec::from_iter(targets.into_iter().map(for_peft)),
            "fan_in_fan_out": self.decoder.blocks[0].linears().any(|linear| linear.inputs_first),
            "bias": "none",
        });
        if let Some(trained_on) = self.config.json.get(ClassifierConfig::TRAINED_ON) {
            let fields = json!({ClassifierConfig::TRAINED_ON: trained_on, "pad_token_id": self.config.pad_token()});
            self.write_json(&folder.join(REWARD_FIELDS), &fields)?;
        }
        self.write_json(&folder.join("adapter_config.json"), &config)
    }

    fn exported_config(&self, dtype: DType) -> Value {
        let mut config = self.config.json.clone();
        // They describe files that the export does not have, or count labels that `id2label` does.
        config.retain(|key, _| {
            !["auto_map", "transformers_weights", "quantization_config", "num_labels"].contains(&&**key)
        });
        let mut config = Value::Object(config);
        let [family, language] = self.config.family.class;
        let class = match self.head {
            Head::Language => language,
            Head::Score => "ForSequenceClassification",
            _ => "ForTokenClassification",
        };
        let is_text = self.head == Head::Score && self.config.model_type().ends_with("_text");
        config["architectures"] = json!([format!("{family}{}{class}", if is_text { "Text" } else { "" })]);
        // transformers 4 reads the first, and 5 the second.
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

    /// It also waits for every rank's tensors.
    fn write_json(&self, path: &Path, json: &Value) -> Result<()> {
        let write =
            || std::fs::write(path, format!("{json:#}\n")).with_context(|| format!("cannot write {}", path.display()));
        self.params.ranks.world.lead(write)
    }
}
