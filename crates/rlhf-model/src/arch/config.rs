//! A model's `config.json`, as transformers 4 or 5 writes it. What the decoder cannot honour is refused by name.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rlhf_kernels::{Activation, Heads};
use serde_json::{Map, Value};

use crate::arch::rope;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Gpt2,
}

impl Family {
    /// How transformers' class names begin.
    pub fn class_prefix(self) -> &'static str {
        match self {
            Self::Llama => "Llama",
            Self::Qwen2 => "Qwen2",
            Self::Qwen3 => "Qwen3",
            Self::Gpt2 => "GPT2",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    /// Rows of the embedding, which may outnumber the tokenizer's tokens.
    pub vocabulary: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
    pub(crate) family: Family,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub layers: usize,
    pub heads: Heads,
    pub(crate) activation: Activation,
    pub(crate) epsilon: f32,
    /// `[head size / 2]`, in radians for each position; `None` where positions are learned.
    pub(crate) rope: Option<Vec<f32>>,
    pub(crate) tied: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    /// Whether it was saved with a classification head in place of the language-model head.
    pub(crate) is_classifier: bool,
    pub(crate) stored_in_half: bool,
    pub(crate) json: Map<String, Value>,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let read = || Self::parse(serde_json::from_slice(&std::fs::read(&path)?)?);
        read().with_context(|| format!("cannot use the model in {}", path.display()))
    }

    pub fn parse(json: Map<String, Value>) -> Result<Self> {
        let spelt_out = with_aliases(&json);
        let fields = Fields(&spelt_out);
        let family = match fields.text("model_type")?.context("it has no `model_type`")? {
            "llama" => Family::Llama,
            "qwen2" => Family::Qwen2,
            "qwen3" => Family::Qwen3,
            "gpt2" => Family::Gpt2,
            other => {
                bail!("the architecture `{other}` is not supported; `model_type` must be llama, qwen2, qwen3 or gpt2")
            }
        };
        refuse_unsupported(fields, family)?;

        let is_gpt2 = family == Family::Gpt2;
        let size = |llama: &str, gpt2: &str| fields.required_size(if is_gpt2 { gpt2 } else { llama });
        let (hidden, query) = (size("hidden_size", "n_embd")?, size("num_attention_heads", "n_head")?);
        let unless_gpt2 = |key: &str| if is_gpt2 { Ok(None) } else { fields.size(key) };
        let head_size = unless_gpt2("head_dim")?.unwrap_or(if family == Family::Qwen3 { 128 } else { hidden / query });
        let heads = Heads { query, key: unless_gpt2("num_key_value_heads")?.unwrap_or(query), size: head_size };
        ensure!(query.is_multiple_of(heads.key), "`num_key_value_heads` does not divide `num_attention_heads`");
        ensure!(head_size > 0 && (is_gpt2 || head_size.is_multiple_of(2)), "the head size {head_size} must be even");

        let (activation_key, epsilon) = match family {
            Family::Gpt2 => ("activation_function", fields.number("layer_norm_epsilon")?.unwrap_or(1e-5)),
            _ => ("hidden_act", fields.number("rms_norm_eps")?.unwrap_or(1e-6)),
        };
        let activation = match fields.text(activation_key)?.unwrap_or(if is_gpt2 { "gelu_new" } else { "silu" }) {
            "silu" | "swish" => Activation::Silu,
            "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            other => bail!("`{activation_key}` is `{other}`, which is not supported; silu and gelu_new are"),
        };
        let attention_bias = family != Family::Qwen2 && fields.flag("attention_bias")?.unwrap_or(false);
        let dtype = fields.text("dtype")?.or(fields.text("torch_dtype")?);
        let is_classifier = fields.architectures().any(|class| class.ends_with("Classification"));
        let context = match family {
            Family::Gpt2 => fields.size("n_positions")?.unwrap_or(1024),
            Family::Llama => fields.size("max_position_embeddings")?.unwrap_or(2048),
            _ => fields.size("max_position_embeddings")?.unwrap_or(32768),
        };
        let layers = size("num_hidden_layers", "n_layer")?;
        refuse_windows(fields, family, layers, context)?;
        Ok(Self {
            vocabulary: fields.required_size("vocab_size")?,
            context,
            family,
            hidden,
            intermediate: match family {
                Family::Gpt2 => fields.size("n_inner")?.unwrap_or(4 * hidden),
                _ => fields.required_size("intermediate_size")?,
            },
            layers,
            heads,
            activation,
            epsilon: epsilon as f32,
            rope: (!is_gpt2).then(|| rope::frequencies(fields, head_size, context)).transpose()?,
            tied: fields.flag("tie_word_embeddings")?.unwrap_or(is_gpt2),
            qkv_bias: is_gpt2 || family == Family::Qwen2 || attention_bias,
            output_bias: is_gpt2 || attention_bias,
            mlp_bias: is_gpt2 || (family == Family::Llama && fields.flag("mlp_bias")?.unwrap_or(false)),
            is_classifier,
            stored_in_half: matches!(dtype, Some("bfloat16" | "float16")),
            json,
        })
    }
}

fn refuse_unsupported(fields: Fields, family: Family) -> Result<()> {
    let classes = ["ForCausalLM", "LMHeadModel", "Model", "ForTokenClassification", "ForSequenceClassification"];
    for class in fields.architectures() {
        let known =
            classes.iter().any(|suffix| class.eq_ignore_ascii_case(&format!("{}{suffix}", family.class_prefix())));
        ensure!(known, "the architecture `{class}` is not supported; use a causal language model");
    }
    refuse_other_weights(fields)?;
    fields.require("is_causal", true)?;
    if family == Family::Gpt2 {
        fields.require("add_cross_attention", false)?;
        fields.require("scale_attn_by_inverse_layer_idx", false)?;
        fields.require("scale_attn_weights", true)?;
    }
    Ok(())
}

/// What says that the weights are not plain tensors in the usual files.
pub(crate) fn refuse_other_weights(fields: Fields) -> Result<()> {
    for key in ["quantization_config", "compression_config"] {
        ensure!(fields.get(key).is_none(), "`{key}` is not supported; use unquantised weights");
    }
    let file = fields.text("transformers_weights")?;
    ensure!(
        file.is_none_or(|file| ["model.safetensors", "model.safetensors.index.json"].contains(&file)),
        "`transformers_weights` names other weights than model.safetensors; save the model again with save_pretrained"
    );
    Ok(())
}

/// A sliding window matters only if a layer has it, and a sequence can be longer.
fn refuse_windows(fields: Fields, family: Family, layers: usize, context: usize) -> Result<()> {
    let is_qwen = matches!(family, Family::Qwen2 | Family::Qwen3);
    let mut window = None;
    if is_qwen && fields.flag("use_sliding_window")? == Some(true) {
        window = if fields.0.contains_key("sliding_window") { fields.size("sliding_window")? } else { Some(4096) };
    }
    let Some(kinds) = fields.typed("layer_types", "a list", Value::as_array)? else {
        let first = fields.typed("max_window_layers", "a whole number", Value::as_i64)?.unwrap_or(28);
        ensure!(
            window.is_none_or(|window| window >= context) || first >= layers as i64,
            "`use_sliding_window` gives the layers from {first} on a window, and only full attention is supported"
        );
        return Ok(());
    };
    for kind in kinds {
        ensure!(
            kind == "full_attention" || (kind == "sliding_attention" && window.is_some_and(|window| window >= context)),
            "`layer_types` holds {kind}, and only full_attention is supported"
        );
    }
    Ok(())
}

/// To transformers, a family's own name for a size yields to the common one.
pub(crate) fn with_aliases(json: &Map<String, Value>) -> Map<String, Value> {
    let own: &[&str] = match json.get("model_type").and_then(Value::as_str) {
        Some("gpt2") => &["n_embd", "n_head", "n_layer", "n_positions"],
        Some("distilbert") => &["dim", "n_heads", "n_layers"],
        _ => &[],
    };
    let common = ["hidden_size", "num_attention_heads", "num_hidden_layers", "max_position_embeddings"];
    let given =
        own.iter().zip(common).filter_map(|(own, common)| Some((own.to_string(), Fields(json).get(common)?.clone())));
    json.clone().into_iter().chain(given).collect()
}

/// Typed access to a JSON object, in which `null` counts as absent.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn typed<T>(self, key: &str, kind: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.get(key).map(|value| convert(value).with_context(|| format!("`{key}` is {value}, not {kind}"))).transpose()
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "text", Value::as_str)
    }

    pub fn number(self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    pub fn object(self, key: &str) -> Result<Option<Self>> {
        self.typed(key, "an object", |value| value.as_object().map(Self))
    }

    fn flag(self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    /// Refuses a flag that is set otherwise.
    pub fn require(self, key: &str, supported: bool) -> Result<()> {
        ensure!(self.flag(key)?.unwrap_or(supported) == supported, "`{key}`: {} is not supported", !supported);
        Ok(())
    }

    pub fn size(self, key: &str) -> Result<Option<usize>> {
        let in_range =
            |value: &Value| value.as_u64().filter(|size| (1..=1 << 26).contains(size)).map(|size| size as usize);
        self.typed(key, "a positive whole number of a likely size", in_range)
    }

    pub fn required_size(self, key: &str) -> Result<usize> {
        self.size(key)?.with_context(|| format!("it has no `{key}`"))
    }

    pub fn architectures(self) -> impl Iterator<Item = &'a str> {
        self.get("architectures").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }
}
