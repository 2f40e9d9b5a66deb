//! Reads a LoRA adapter in peft's format, which is also the format that rlhf writes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rlhf_kernels::Quantization;
use safetensors::tensor::Metadata;
use serde_json::Value;

use crate::arch::builder::Lora;
use crate::names::{ADAPTER_FILE, ADAPTER_PREFIX, BASE_QUANTIZATION};

const CONFIG: &str = "adapter_config.json";
/// The peft options that change what an adapter computes, and that are not implemented here.
const UNSUPPORTED_OPTIONS: &str = "use_dora use_qalora use_bdlora lora_bias rank_pattern alpha_pattern \
    layer_replication trainable_token_indices target_parameters alora_invocation_tokens arrow_config";
/// The named initialization methods that leave the base model unchanged. PiSSA and most others change it.
const PLAIN_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// A classifier's head, which peft saves in full.
const HEAD: &str = "score.weight";

#[derive(Clone)]
pub struct StoredAdapter {
    pub folder: PathBuf,
    /// The model that the adapter applies to, if its config names one.
    pub base: Option<String>,
    pub lora: Lora,
    /// The number of outputs of the head, if this is a classifier's adapter.
    pub labels: Option<usize>,
    /// The format of the base model that rlhf trained the adapter on, if that was quantized.
    pub base_quantization: Option<Quantization>,
}

impl StoredAdapter {
    /// Whether a folder holds an adapter rather than a full model.
    pub fn is_in(folder: &Path) -> bool {
        let has = |name: &str| folder.join(name).exists();
        // Some trainers leave the base model's config next to an adapter, so the config alone does not decide.
        let has_model = has("config.json") && (has("model.safetensors") || has("model.safetensors.index.json"));
        has(CONFIG) && !has_model
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let open = || {
            let config = std::fs::read(folder.join(CONFIG)).with_context(|| format!("cannot read its {CONFIG}"))?;
            let config: Value = serde_json::from_slice(&config).with_context(|| format!("its {CONFIG} is damaged"))?;
            require_plain_lora(&config)?;
            let rank = config["r"].as_u64().filter(|rank| (1..1 << 20).contains(rank)).context("its `r` is no rank")?;
            let alpha = config["lora_alpha"].as_f64().filter(|alpha| *alpha > 0.0);
            let alpha = alpha.context("its `lora_alpha` is not a number above 0")?;
            // rsLoRA scales by `alpha / sqrt(rank)` instead of `alpha / rank`.
            let alpha = if config["use_rslora"] == true { alpha * (rank as f64).sqrt() } else { alpha };
            let header = read_header(folder)?;
            let mut shapes: BTreeMap<String, Vec<usize>> =
                header.tensors().into_iter().map(|(name, info)| (name, info.shape.clone())).collect();
            let format_name = header.metadata().as_ref().and_then(|metadata| metadata.get(BASE_QUANTIZATION));
            let base_quantization =
                Quantization::ALL.into_iter().find(|format| format_name.is_some_and(|name| name == format.name()));
            let head = shapes.remove(&format!("{ADAPTER_PREFIX}{HEAD}"));
            let labels = head.and_then(|shape| shape.first().copied());
            ensure!(
                labels.is_some() == (config["task_type"] == "SEQ_CLS"),
                "its `task_type` is {}, and a `{HEAD}` belongs with SEQ_CLS alone; merge it into its base, and \
                 name that",
                config["task_type"]
            );
            let lora = Lora { rank: rank as usize, alpha, targets: targets(&config, &modules(&shapes)?), seed: 0 };
            let base = base_model(&config);
            anyhow::Ok(Self { folder: std::path::absolute(folder)?, base, lora, labels, base_quantization })
        };
        open().with_context(|| format!("cannot use the adapter in {}", folder.display()))
    }

    pub fn files(&self) -> [PathBuf; 2] {
        [CONFIG, ADAPTER_FILE].map(|name| self.folder.join(name))
    }
}

/// The base model's name, as `name@revision` if it is on the hub and the config gives a revision.
fn base_model(config: &Value) -> Option<String> {
    let base = config["base_model_name_or_path"].as_str().filter(|base| !base.is_empty())?;
    match config["revision"].as_str() {
        Some(revision) if !Path::new(base).exists() => Some(format!("{base}@{revision}")),
        _ => Some(base.into()),
    }
}

fn require_plain_lora(config: &Value) -> Result<()> {
    let is_on = |value: &Value| match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        other => !other.is_null() && *other != false,
    };
    let is_not = |name: &str, plain: &str| !config[name].is_null() && config[name] != plain;
    let changes_base = config["init_lora_weights"].as_str().is_some_and(|method| !PLAIN_INITS.contains(&method));
    let is_classifier = config["task_type"] == "SEQ_CLS";
    let is_head = |name: &Value| is_classifier && (name == "score" || name == "classifier");
    let others = [
        ("peft_type", is_not("peft_type", "LORA")),
        ("task_type", is_not("task_type", "CAUSAL_LM") && !is_classifier),
        ("modules_to_save", config["modules_to_save"].as_array().is_some_and(|all| !all.iter().all(is_head))),
        ("bias", is_not("bias", "none")),
        ("init_lora_weights", changes_base),
    ];
    let mut options =
        others.into_iter().chain(UNSUPPORTED_OPTIONS.split_whitespace().map(|name| (name, is_on(&config[name]))));
    match options.find(|(_, is_unsupported)| *is_unsupported) {
        Some((name, _)) => bail!(
            "its `{name}` is {}, and only a plain LoRA is run; merge it into its base, and name that",
            config[name]
        ),
        None => Ok(()),
    }
}

/// The names of the modules that the file has adapters for.
fn modules(shapes: &BTreeMap<String, Vec<usize>>) -> Result<BTreeSet<String>> {
    let module = |name: &String| {
        let ends = [".lora_A.weight", ".lora_B.weight"];
        let module = ends.iter().find_map(|end| name.strip_prefix(ADAPTER_PREFIX)?.strip_suffix(end));
        module.map(Into::into).with_context(|| format!("its tensor `{name}` is no linear layer's LoRA matrix"))
    };
    let modules: BTreeSet<String> = shapes.keys().map(module).collect::<Result<_>>()?;
    ensure!(!modules.is_empty(), "it holds no tensor");
    Ok(modules)
}

fn read_header(folder: &Path) -> Result<Metadata> {
    let file = &folder.join(ADAPTER_FILE);
    ensure!(file.is_file(), "it has no {ADAPTER_FILE}; pickle weights (.bin) are not read, so save it again with peft");
    let read = || {
        let mut file = std::fs::File::open(file)?;
        let mut length = [0; 8];
        file.read_exact(&mut length)?;
        let header = std::io::BufReader::new(file.take(u64::from_le_bytes(length).min(100 << 20)));
        anyhow::Ok(serde_json::from_reader(header)?)
    };
    read().with_context(|| format!("its {ADAPTER_FILE} is damaged"))
}

/// The LoRA targets. These are the config's `target_modules` if that is a list that applies to every layer. For a
/// pattern or a selection of layers, every module is listed by its full name.
fn targets(config: &Value, modules: &BTreeSet<String>) -> Vec<String> {
    let covers_all_layers = ["layers_to_transform", "exclude_modules"].iter().all(|name| config[name].is_null());
    let listed = match config["target_modules"].as_array() {
        Some(listed) if covers_all_layers => listed,
        _ => return modules.iter().cloned().collect(),
    };
    let is_used = |target: &&str| modules.iter().any(|module| module.ends_with(target));
    let used: BTreeSet<&str> = listed.iter().filter_map(Value::as_str).filter(is_used).collect();
    used.into_iter().map(Into::into).collect()
}
