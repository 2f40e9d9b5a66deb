//! Reads a LoRA adapter in peft's format, which is also the format that rlhf writes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use rlhf_kernels::Quantization;
use safetensors::tensor::Metadata;
use serde_json::Value;

use crate::arch::lora::{AdapterSize, Lora, is_inside, is_named};
use crate::names::{
    ADAPTER_CONFIG as CONFIG, ADAPTER_FILE, ADAPTER_PREFIX, BASE_QUANTIZATION, EXPERT_ADAPTERS, adapter_key,
};

/// The peft options that change what an adapter computes, and that are not implemented here.
const UNSUPPORTED_OPTIONS: &str = "use_dora use_qalora use_bdlora lora_bias layer_replication \
    trainable_token_indices alora_invocation_tokens arrow_config";
/// The named initialization methods that leave the base model unchanged. PiSSA and most others change it.
const PLAIN_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// A classifier's head, which peft saves in full.
const HEAD: &str = "score.weight";
/// The remedy for an adapter that cannot be used.
const MERGE: &str = "merge it into its base, and name that";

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
            let config = read_config(folder)?;
            require_plain_lora(&config)?;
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
                "its `task_type` is {}, and a `{HEAD}` belongs with SEQ_CLS alone; {MERGE}",
                config["task_type"]
            );
            let names = TensorNames::new(&config, shapes.keys());
            let lora = read_lora(&config, &names, &Vec::from_iter(shapes.keys()))?;
            let base = base_model(&config);
            anyhow::Ok(Self { folder: std::path::absolute(folder)?, base, lora, labels, base_quantization })
        };
        open().with_context(|| format!("cannot use the adapter in {}", folder.display()))
    }

    pub fn files(&self) -> [PathBuf; 2] {
        [CONFIG, ADAPTER_FILE].map(|name| self.folder.join(name))
    }
}

fn read_config(folder: &Path) -> Result<Value> {
    let config = std::fs::read(folder.join(CONFIG)).with_context(|| format!("cannot read its {CONFIG}"))?;
    serde_json::from_slice(&config).with_context(|| format!("its {CONFIG} is damaged"))
}

/// Translates the names of an adapter's tensors. peft wraps the experts' module once for each parameter that it adapts,
/// and the names say only how deeply a tensor is wrapped.
pub(super) struct TensorNames {
    /// The modules of experts that are wrapped twice, by their keys.
    wrapped_twice: BTreeSet<String>,
    /// The config's `target_parameters`, which say what experts that are wrapped once have adapted.
    target_parameters: Vec<String>,
}

impl TensorNames {
    fn new<'a>(config: &Value, tensors: impl Iterator<Item = &'a String>) -> Self {
        let wrapped = |name: &String| Some(adapter_key(name).split_once("experts.base_layer.lora_")?.0.to_owned());
        let target_parameters = texts(&config["target_parameters"]).map(adapter_key).collect();
        Self { wrapped_twice: tensors.filter_map(wrapped).collect(), target_parameters }
    }

    fn is_target_parameter(&self, parameter: &str) -> bool {
        self.target_parameters.iter().any(|target| is_named(&adapter_key(parameter), target))
    }

    /// Returns the name that peft's patterns are matched against: the parameter's if that is the target, and otherwise
    /// the module's. `key` is the module's key, which tells the two adapters of a layer's experts apart.
    fn name_for_patterns(&self, module: &str, key: &str) -> String {
        let parameters: &[&str] = match key.rsplit_once("experts.") {
            Some((_, "down_proj")) => &["down_proj"],
            Some((_, "gate_up_proj")) => &["gate_up_proj", "up_proj"],
            _ => &["weight"],
        };
        let mut names = parameters.iter().map(|parameter| format!("{module}.{parameter}"));
        names.find(|name| self.is_target_parameter(name)).unwrap_or_else(|| module.into())
    }

    pub fn read(folder: &Path) -> Result<Self> {
        Ok(Self::new(&read_config(folder)?, read_header(folder)?.tensors().keys()))
    }

    /// Returns the [`adapter_key`] of the parameter that a stored tensor holds.
    pub fn key(&self, name: &str) -> String {
        let [gate_up, down] = EXPERT_ADAPTERS;
        let key = adapter_key(name);
        if let Some((layer, matrix)) = key.split_once("experts.base_layer.lora_") {
            return format!("{layer}{gate_up}.lora_{matrix}");
        }
        match key.split_once(".experts.lora_") {
            Some((layer, matrix)) => {
                let is_down = self.wrapped_twice.contains(&format!("{layer}."))
                    || self.is_target_parameter(&format!("{layer}.{down}"));
                format!("{layer}.{}.lora_{matrix}", if is_down { down } else { gate_up })
            }
            None => key.replace(".base_layer.", "."),
        }
    }
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Describes the adapter that has these `tensors`.
fn read_lora(config: &Value, names: &TensorNames, tensors: &[&String]) -> Result<Lora> {
    let sizes = Sizes::read(config)?;
    let default = sizes.of(None)?;
    let separate_expert = Regex::new(r"^(.*)experts\.\d+\.(\w+)$")?;
    let mut modules = BTreeMap::new();
    let mut adapted = BTreeSet::new();
    let mut separate_sizes = BTreeMap::new();
    for name in tensors.iter().filter(|name| name.contains(".lora_")) {
        let key = names.key(name);
        let module = key.strip_suffix(".lora_A.weight").or(key.strip_suffix(".lora_B.weight"));
        let module =
            module.with_context(|| format!("its tensor `{name}` is no linear layer's LoRA matrix; {MERGE}"))?;
        let own = name.trim_start_matches(ADAPTER_PREFIX).split(".lora_").next().unwrap_or(module);
        let own = own.trim_end_matches(".base_layer");
        let is_stacked = own.ends_with(".experts");
        let size = sizes.of(Some(&names.name_for_patterns(own, module)))?;
        let Some(parts) = separate_expert.captures(module) else {
            adapted.insert(if is_stacked { module } else { own }.to_owned());
            modules.insert(module.to_owned(), size);
            continue;
        };
        // Experts that were separate modules load into one adapter, which holds a gate's beside the up projection's.
        let stacked = format!("{}{}", &parts[1], EXPERT_ADAPTERS[usize::from(&parts[2] == "down_proj")]);
        adapted.extend(stacked.rsplit('.').next().map(String::from));
        ensure!(
            *separate_sizes.entry(stacked.clone()).or_insert(size) == size,
            "its patterns give the parts of `{stacked}` different ranks or alphas; {MERGE}"
        );
        if &parts[2] == "gate_proj" {
            modules.insert(stacked, size.fused(2));
        } else {
            modules.entry(stacked).or_insert(size);
        }
    }
    ensure!(!modules.is_empty(), "it holds no LoRA matrix");
    let lora = Lora::new(default.rank, default.alpha, targets(config, &adapted), 0);
    Ok(Lora { modules_to_save: saved_modules(config, tensors), stored_modules: Some(modules), ..lora })
}

/// Returns the modules that an adapter with these `tensors` has trained whole.
fn saved_modules(config: &Value, tensors: &[&String]) -> Vec<String> {
    let listed = || texts(&config["modules_to_save"]);
    // peft lists modules that a model lacks too, such as other families' classification heads.
    let is_saved = |module: &&str| tensors.iter().any(|tensor| is_inside(tensor, module));
    let mut modules = Vec::from_iter(listed().filter(is_saved).map(String::from));
    for tensor in tensors.iter().filter(|tensor| !tensor.contains(".lora_")) {
        let Some((module, _)) = tensor.trim_start_matches(ADAPTER_PREFIX).rsplit_once('.') else { continue };
        // Earlier versions of peft needed no dot before a listed name, so that `norm` also selected `input_layernorm`.
        let ends_like_listed = listed().any(|suffix| module.ends_with(suffix));
        let is_tied_to_listed = module == "lm_head" && config["ensure_weight_tying"] == true;
        if (ends_like_listed || is_tied_to_listed) && !modules.iter().any(|saved| is_inside(tensor, saved)) {
            modules.push(module.into());
        }
    }
    modules
}

/// An adapter's ranks and alphas. peft's patterns override the default for the modules that they match.
struct Sizes<'a> {
    config: &'a Value,
    ranks: Vec<(Regex, &'a Value)>,
    alphas: Vec<(Regex, &'a Value)>,
}

impl<'a> Sizes<'a> {
    fn read(config: &'a Value) -> Result<Self> {
        let patterns = |field: &str| {
            let compile = |(pattern, value)| Ok((Regex::new(&format!(r"^(.*\.)?({pattern})$"))?, value));
            let compiled = config[field].as_object().into_iter().flatten().map(compile).collect::<Result<Vec<_>>>();
            compiled.with_context(|| {
                format!("its `{field}` has a key that rlhf cannot read as a regular expression; {MERGE}")
            })
        };
        Ok(Self { config, ranks: patterns("rank_pattern")?, alphas: patterns("alpha_pattern")? })
    }

    /// Returns the size of the module with this name, or else the default.
    fn of(&self, name: Option<&str>) -> Result<AdapterSize> {
        let config = self.config;
        let value = |default: &str, patterns: &[(Regex, &'a Value)]| {
            let matching = patterns.iter().find(|(pattern, _)| name.is_some_and(|name| pattern.is_match(name)));
            matching.map_or(&config[default], |(_, value)| *value)
        };
        let rank = value("r", &self.ranks).as_u64().filter(|rank| (1..1 << 20).contains(rank));
        let rank = rank.context("its `r` is no rank")?;
        let alpha = value("lora_alpha", &self.alphas).as_f64().filter(|alpha| *alpha > 0.0);
        let alpha = alpha.context("its `lora_alpha` is not a number above 0")?;
        // rsLoRA scales by `alpha / sqrt(rank)` instead of `alpha / rank`.
        let alpha = if config["use_rslora"] == true { alpha * (rank as f64).sqrt() } else { alpha };
        Ok(AdapterSize { rank: rank as usize, alpha })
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
    let others = [
        ("peft_type", is_not("peft_type", "LORA")),
        ("task_type", is_not("task_type", "CAUSAL_LM") && !is_classifier),
        ("bias", is_not("bias", "none")),
        ("init_lora_weights", changes_base),
    ];
    let mut options =
        others.into_iter().chain(UNSUPPORTED_OPTIONS.split_whitespace().map(|name| (name, is_on(&config[name]))));
    match options.find(|(_, is_unsupported)| *is_unsupported) {
        Some((name, _)) => bail!("its `{name}` is {}, and only a plain LoRA is run; {MERGE}", config[name]),
        None => Ok(()),
    }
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

/// The LoRA targets that describe an adapter in the settings. These are the config's `target_modules` if that is a list
/// that applies to every layer. Otherwise, every module is listed by its full name.
fn targets(config: &Value, modules: &BTreeSet<String>) -> Vec<String> {
    let covers_all_layers = ["layers_to_transform", "exclude_modules"].iter().all(|name| config[name].is_null());
    let is_used = |target: &&str| modules.iter().any(|module| module.ends_with(target));
    let used: BTreeSet<&str> = texts(&config["target_modules"]).filter(is_used).collect();
    if covers_all_layers && !used.is_empty() {
        used.into_iter().map(Into::into).collect()
    } else {
        modules.iter().cloned().collect()
    }
}
